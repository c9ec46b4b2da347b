"""A picture of the loop's responses in the plant's units: a column for each scenario, and a row for each signal."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..problem.plant import Plant
from .loop_runs import LoopRuns, LoopTrial
from .trajectories import BOUND_STYLE, PLAIN_TEXT, RUN_STYLES, new_figure, time_axis

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_MIXED_ROWS = 6  # a polytope may have hundreds
_MOVING = 0.01  # of a signal's largest swing: the picture ends soon after all are nearer to their last values
_TAIL = 1.25  # by this factor
_FAR_BOUND = 2  # a bound is left out of the picture if it lies this many times the signal's span beyond it
_STYLES = RUN_STYLES | {"setpoint": ("tab:green", "--"), "disturbance": ("tab:orange", "-")}


class Panel(NamedTuple):
    """One signal in one run."""

    title: str
    lines: dict[str, np.ndarray]  # by the key of their style, each (steps,)
    bounds: np.ndarray  # (2,), which may be infinite
    is_held: bool  # from one sample to the next, as an input is


class Responses(NamedTuple):
    """Plain data, so that a report can be stored without the plant that it was made on."""

    columns: dict[str, list[Panel]]  # by scenario
    sample_time: float | None


class _Signal(NamedTuple):
    """weights @ [x, u], in absolute units."""

    name: str
    weights: np.ndarray
    bounds: np.ndarray
    reference: int | None = None  # the index of its setpoint


def responses(trial: LoopTrial, runs: LoopRuns) -> Responses:
    """One run of each scenario: one that is blamed if there is any, or else the first."""
    model = trial.formulation.plant
    assert model is not None
    signals = _signals(trial, model)
    harm = trial.harm(runs)
    columns = {
        name: _column(trial, runs, int(which[harm[which].argmax()]), signals, model)
        for name, which in trial.scenarios.runs.items()
    }
    return Responses(columns, model.sample_time)


def plot_responses(shown: Responses) -> "Figure":
    n_rows = len(next(iter(shown.columns.values())))
    n_columns = len(shown.columns)
    figure, grid = new_figure(n_rows, n_columns, (1 + 3.2 * n_columns, 1 + 1.6 * n_rows), sharex="col")
    step, time_label = time_axis(shown.sample_time)
    for column, (name, panels) in zip(grid.T, shown.columns.items(), strict=True):
        for axes, panel in zip(column, panels, strict=True):
            _draw(axes, panel, step)
        column[0].set_title(name, fontsize="medium")
        column[-1].set_xlabel(time_label)
    for axes, panel in zip(grid[:, 0], panels, strict=True):
        axes.set_ylabel(panel.title, **PLAIN_TEXT)

    legend = {line.get_label(): line for axes in grid.flat for line in axes.lines}
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=len(legend))
    return figure


def _signals(trial: LoopTrial, model: Plant) -> list[_Signal]:
    """The outputs, whatever else has a setpoint or a bound, and the inputs. None comes twice."""
    n_states, n_inputs = model.B.shape
    operating_point = np.append(model.x_op, model.u_op)
    signals: list[_Signal] = []

    def place_of(name: str, weights: np.ndarray) -> int:
        """The index of the signal with these weights, which is added if it is new."""
        weights = np.pad(weights, (0, n_states + n_inputs - len(weights)))
        for i, signal in enumerate(signals):
            if np.array_equal(signal.weights, weights):
                return i
        signals.append(_Signal(name, weights, np.array([-np.inf, np.inf])))
        return len(signals) - 1

    def add_bounds(name: str, weights: np.ndarray, deviations: np.ndarray) -> None:
        i = place_of(name, weights)
        low, high = deviations + weights @ operating_point
        signals[i].bounds[:] = max(low, signals[i].bounds[0]), min(high, signals[i].bounds[1])

    for name, row in zip(model.output_names, trial.plant.outputs, strict=True):
        place_of(name, row)
    for reference, (name, row) in enumerate(zip(model.tracked_names, trial.plant.tracked, strict=True)):
        i = place_of(name, row)
        signals[i] = signals[i]._replace(reference=reference)

    rows = trial.plant.rows
    is_mixed = ~np.isin(rows.names, model.state_names + model.output_names)
    for i in np.flatnonzero(~is_mixed | (is_mixed.cumsum() <= _MAX_MIXED_ROWS)).tolist():
        on_states = (rows.now[i] + rows.after[i])[:n_states]
        add_bounds(rows.names[i], np.append(on_states, rows.input[i]), rows.bounds[i])
    for j, name in enumerate(model.input_names):
        add_bounds(name, np.eye(n_states + n_inputs)[n_states + j], trial.formulation.model.u_bounds[:, j])
    return signals


def _column(trial: LoopTrial, runs: LoopRuns, run: int, signals: list[_Signal], model: Plant) -> list[Panel]:
    scenarios = trial.scenarios
    paths = {
        name: np.hstack([result.signals.x[:, run], result.signals.u[:, run]])
        for name, result in (("controller", runs), ("exact", trial.exact))
    }
    steps = _steps_of_interest([path @ signal.weights for path in paths.values() for signal in signals])
    event_steps = np.minimum(np.arange(steps), len(scenarios.reference) - 1)

    panels = []
    for signal in signals:
        lines = {name: path[:steps] @ signal.weights for name, path in paths.items()}
        if signal.reference is not None:
            lines["setpoint"] = scenarios.reference[event_steps, run, signal.reference]
        panels.append(Panel(signal.name, lines, signal.bounds, is_held=not signal.weights[: len(model.A)].any()))

    unmeasured_names = [f"unmeasured {i}" for i in range(model.B_unmeasured.shape[1])]
    disturbances = np.hstack([scenarios.measured[event_steps, run], scenarios.unmeasured[event_steps, run]])
    for name, values in zip([*model.measured_names, *unmeasured_names], disturbances.T, strict=True):
        panels.append(Panel(name, {"disturbance": values}, np.array([-np.inf, np.inf]), is_held=True))
    return panels


def _steps_of_interest(lines: list[np.ndarray]) -> int:
    """How many steps to show of these lines, each (steps,), so that a long rest does not squeeze the response."""
    distance = np.abs(np.array(lines) - np.array(lines)[:, -1:])
    moving = (distance > _MOVING * distance.max(axis=1, keepdims=True)).any(axis=0)
    last_moving = int(np.flatnonzero(moving).max(initial=0))
    return min(round(_TAIL * last_moving) + 2, len(moving))


def _draw(axes: "Axes", panel: Panel, step: float) -> None:
    for name, values in panel.lines.items():
        colour, style = _STYLES[name]
        held = panel.is_held or name == "setpoint"
        time = step * np.arange(len(values))
        axes.plot(time, values, style, color=colour, lw=1.2, label=name, drawstyle="steps-post" if held else "default")

    values = np.concatenate(list(panel.lines.values()))
    reach = _FAR_BOUND * np.ptp(values)
    for bound in panel.bounds:
        if values.min() - reach <= bound <= values.max() + reach:
            axes.axhline(bound, label="bound", **BOUND_STYLE)
    axes.ticklabel_format(useOffset=False)
