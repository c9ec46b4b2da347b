"""A picture of closed-loop runs, with a panel for each state, each input and each constraint that mixes them."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..problem.formulation import Formulation

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Paths = dict[str, list[np.ndarray]]  # for each of two controllers, by name: its runs, each (steps, states + inputs)

_COLUMNS = 3
_MAX_MIXED_PANELS = 12  # a polytope may have hundreds of rows
_STYLES = (("tab:blue", "-"), ("black", ":"))  # colour and line, for each controller


class _Panel(NamedTuple):
    title: str
    weights: np.ndarray  # it shows weights @ [x, u]
    bounds: np.ndarray


def plot_trajectories(formulation: Formulation, paths: Paths) -> "Figure":
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("this needs matplotlib: install raddt-layer with the extra 'plot'") from error

    panels = _panels(formulation)
    n_rows = math.ceil(len(panels) / _COLUMNS)
    figure, grid = plt.subplots(n_rows, _COLUMNS, figsize=(10, 0.6 + 2 * n_rows), layout="constrained", squeeze=False)
    used = grid.flat[: len(panels)]
    for axes, panel in zip(used, panels, strict=True):
        _draw(axes, panel, paths)
    for axes in used[-_COLUMNS:]:
        axes.set_xlabel("step, until the guard")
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


def _draw(axes: "Axes", panel: _Panel, paths: Paths) -> None:
    for (name, runs), (colour, style) in zip(paths.items(), _STYLES, strict=True):
        for number, run in enumerate(runs):
            label = name if number == 0 else None
            axes.plot(run @ panel.weights, style, color=colour, linewidth=1.2, label=label)
    for bound in panel.bounds[np.isfinite(panel.bounds)]:
        axes.axhline(bound, color="tab:red", linewidth=0.8)
    axes.set_title(panel.title, fontsize="medium", parse_math=False, usetex=False)  # a user's name stays text
