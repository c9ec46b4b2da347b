"""A picture of closed-loop runs, with a panel for each state, each input and each constraint that mixes them."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..problem.formulation import Formulation

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Paths = dict[str, list[np.ndarray]]  # for each of two controllers, by name: its runs, each (steps, states + inputs)

_COLUMNS = 3
_MAX_MIXED_PANELS = 12  # a polytope may have hundreds of rows

RUN_STYLES = {"controller": ("tab:blue", "-"), "exact": ("black", ":")}  # colour and line
BOUND_STYLE: dict[str, Any] = {"color": "tab:red", "linewidth": 0.8}
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # a user's name stays text


class _Panel(NamedTuple):
    title: str
    weights: np.ndarray  # it shows weights @ [x, u]
    bounds: np.ndarray


def new_figure(n_rows: int, n_columns: int, size: tuple[float, float], **options: Any) -> tuple["Figure", np.ndarray]:
    """A figure, and its axes (rows, columns)."""
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("this needs matplotlib: install raddt-layer with the extra 'plot'") from error
    return plt.subplots(n_rows, n_columns, figsize=size, layout="constrained", squeeze=False, **options)


def time_axis(sample_time: float | None) -> tuple[float, str]:
    """The length of a step on the axis, and its label."""
    return (1, "step") if sample_time is None else (sample_time, "time")


def plot_trajectories(formulation: Formulation, paths: Paths) -> "Figure":
    plant = formulation.plant
    operating_point = np.zeros(formulation.n_states + formulation.n_inputs)
    if plant is not None:
        previous_input = plant.u_op if plant.has_previous_input else np.zeros(0)
        of_states = np.append(plant.x_op, previous_input)
        operating_point[: len(of_states)] = of_states
        operating_point[formulation.n_states :] = plant.u_op
    step, time_label = time_axis(None if plant is None else plant.sample_time)

    panels = _panels(formulation)
    n_rows = math.ceil(len(panels) / _COLUMNS)
    figure, grid = new_figure(n_rows, _COLUMNS, (10, 0.6 + 2 * n_rows))
    used = grid.flat[: len(panels)]
    for axes, panel in zip(used, panels, strict=True):
        _draw(axes, panel, paths, panel.weights @ operating_point, step)
    for axes in used[-_COLUMNS:]:
        axes.set_xlabel(f"{time_label}, until the guard")
    for axes in grid.flat[len(panels) :]:
        axes.remove()
    handles, labels = used[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=2)
    return figure


def _panels(formulation: Formulation) -> list[_Panel]:
    constraints = formulation.model.rows
    n_states = formulation.n_states
    identity = np.eye(n_states + formulation.n_inputs)
    panels = []
    for i, name in enumerate(formulation.state_names):
        panels.append(_Panel(name, identity[i], constraints.bounds[constraints.names == name].ravel()))
    for j, name in enumerate(formulation.input_names):
        panels.append(_Panel(name, identity[n_states + j], formulation.model.u_bounds[:, j]))

    mixed = np.flatnonzero(~np.isin(constraints.names, formulation.state_names))
    for i in mixed[:_MAX_MIXED_PANELS]:
        weights = np.append(constraints.now[i] + constraints.after[i], constraints.input[i])
        panels.append(_Panel(constraints.names[i], weights, constraints.bounds[i]))
    return panels


def _draw(axes: "Axes", panel: _Panel, paths: Paths, at_rest: float, step: float) -> None:
    """Paths and bounds are deviations from the panel's value `at_rest`."""
    for name, runs in paths.items():
        colour, style = RUN_STYLES[name]
        for number, run in enumerate(runs):
            label = name if number == 0 else None
            time = step * np.arange(len(run))
            axes.plot(time, at_rest + run @ panel.weights, style, color=colour, linewidth=1.2, label=label)
    for bound in panel.bounds[np.isfinite(panel.bounds)]:
        axes.axhline(at_rest + bound, **BOUND_STYLE)
    axes.set_title(panel.title, fontsize="medium", **PLAIN_TEXT)
