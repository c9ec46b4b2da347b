"""Pictures of runs beside the exact controller's, in the plant's own units, with a panel for each signal."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from raddt_layer.export.plot import canvas

from ..problem.formulation import Feedback, Formulation
from ..problem.model import Constraints
from .runs import Runs
from .scenarios import Events, ScenarioTrial
from .starts import StartTrial

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Paths = dict[str, list[np.ndarray]]  # for each of two controllers, by name: its runs, each as `Runs.path` gives it

_SHOWN_RUNS = 5  # from sampled states
_COLUMNS = 3  # of the grid that shows them
# A polytope may have hundreds of rows. So many get a panel in that grid, and so many in the column of a scenario.
_MOST_MIXED_IN_GRID = 12
_MOST_MIXED_IN_COLUMN = 6
_MOVING = 0.01  # of a signal's largest swing: a scenario's picture ends soon after all are nearer to their last values
_TAIL = 1.25  # by this factor
_TRACKING = 0.05  # of a reference's range: a state that mostly ends so near to it is drawn with it
_FAR_BOUND = 2  # a bound is left out of the picture if it lies this many times the signal's span beyond it

_STYLES = {  # colour and line
    "controller": ("tab:blue", "-"),
    "exact": ("black", ":"),
    "setpoint": ("tab:green", "--"),
    "disturbance": ("tab:orange", "-"),
}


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


class _Signals:
    """What a picture shows, each as weights on [augmented state, input]. None comes twice.

    First come the `leading` ones, each a name and its weights on the states. Then whatever has a bound, and the inputs.
    """

    def __init__(
        self, formulation: Formulation, leading: Iterable[tuple[str, np.ndarray]], rows: Constraints, most_mixed: int
    ) -> None:
        self._origin, self._n_plant_states = formulation.operating_point, formulation.model.n_plant_states
        self._signals: list[tuple[str, np.ndarray, np.ndarray]] = []  # name, weights and bounds
        for name, weights in leading:
            self.add(name, weights)
        is_mixed = ~np.isin(rows.names, [*formulation.state_names, *(name for name, *_ in self._signals)])
        for i in np.flatnonzero(~is_mixed | (is_mixed.cumsum() <= most_mixed)).tolist():
            self.add(rows.names[i], np.append(rows.now[i] + rows.after[i], rows.input[i]), *rows.bounds[i])
        on_inputs = np.eye(len(self._origin))[formulation.n_states :]
        for signal in zip(formulation.input_names, on_inputs, *formulation.model.u_bounds, strict=True):
            self.add(*signal)

    def add(self, name: str, weights: np.ndarray, low: float = -np.inf, high: float = np.inf) -> int:
        """Returns its index. A signal that is there already only gets the bounds, which are deviations."""
        weights = np.pad(weights, (0, len(self._origin) - len(weights)))
        for i, (_, known, bounds) in enumerate(self._signals):
            if np.array_equal(known, weights):
                bounds[:] = max(low, bounds[0]), min(high, bounds[1])
                return i
        self._signals.append((name, weights, np.array([low, high])))
        return len(self._signals) - 1

    def panels(self, paths: dict[str, np.ndarray]) -> list[Panel]:
        """One for each signal, with a line for each of the `paths`."""
        panels = []
        for title, weights, bounds in self._signals:
            lines = {name: (path + self._origin) @ weights for name, path in paths.items()}
            is_held = not weights[: self._n_plant_states].any()
            panels.append(Panel(title, lines, bounds + self._origin @ weights, is_held))
        return panels


def shown_paths(trial: StartTrial, controller: Feedback) -> Paths:
    """A few runs, failed ones first, from states where the exact controller's were recorded, if any were."""
    runs = trial.run(controller, trial.cases[: trial.exact.size or trial.budget.runs], record=True)
    shown = np.argsort(~runs.failed, kind="stable")[:_SHOWN_RUNS]
    both = {"controller": runs, "exact": trial.exact}
    return {name: [own.path(run) for run in shown] for name, own in both.items() if own.size}


def shown_responses(trial: ScenarioTrial, runs: Runs) -> Responses:
    """Of a controller's recorded `runs`, the worst of each scenario."""
    model, plant = trial.model, trial.plant
    followers = plant.tracked if trial.formulation.rests else _followers(trial.formulation, runs)
    tracked = list(zip(model.tracked_names, followers, strict=True))
    outputs = [*zip(model.output_names, plant.outputs, strict=True), *tracked]
    signals = _Signals(trial.formulation, outputs, plant.rows, _MOST_MIXED_IN_COLUMN)
    disturbance_names = [*model.measured_names, *(f"unmeasured {i}" for i in range(model.B_unmeasured.shape[1]))]
    events = Events.of_cases(trial.cases, model)

    def column(run: int) -> list[Panel]:
        paths = {"controller": runs.path(run), "exact": trial.exact.path(run)}
        paths = {name: path for name, path in paths.items() if len(path) or name == "controller"}
        steps = max(_steps_of_interest(line) for panel in signals.panels(paths) for line in panel.lines.values())
        panels = signals.panels({name: path[:steps] for name, path in paths.items()})
        times = np.minimum(np.arange(steps), len(events.reference) - 1)
        for output, setpoints in zip(tracked, events.reference[times, run].T, strict=True):
            panels[signals.add(*output)].lines["setpoint"] = setpoints
        disturbances = np.hstack([events.measured[times, run], events.unmeasured[times, run]])
        for name, values in zip(disturbance_names, disturbances.T, strict=True):
            panels.append(Panel(name, {"disturbance": values}, np.array([-np.inf, np.inf]), is_held=True))
        return panels

    return Responses({name: column(run) for name, run in trial.worst_runs(runs).items()}, model.sample_time)


def _followers(formulation: Formulation, runs: Runs) -> np.ndarray:
    """(references, states): for each of a `ControlLaw`'s references, the state that follows it, or else itself."""
    n = formulation.model.n_errors
    ends = runs.last + formulation.operating_point[: formulation.n_states]
    distances = np.median(np.abs(ends[:, n:, None] - ends[:, None]), axis=0)  # (references, states)
    is_near = distances <= _TRACKING * 2 * formulation.half_width[n:, None]
    return np.asarray(np.eye(formulation.n_states)[is_near.argmax(axis=1)])  # the plant's states come first


def plot_paths(formulation: Formulation, paths: Paths) -> "Figure":
    """A grid, with all runs in each panel."""
    states = zip(formulation.state_names, np.eye(formulation.n_states), strict=True)
    signals = _Signals(formulation, states, formulation.model.rows, _MOST_MIXED_IN_GRID)
    by_run = [signals.panels(dict(zip(paths, pair, strict=True))) for pair in zip(*paths.values(), strict=True)]
    by_signal = list(zip(*by_run, strict=True))
    sample_time = None if formulation.plant is None else formulation.plant.sample_time
    size = (10, 0.6 + 2 * math.ceil(len(by_signal) / _COLUMNS))
    figure = _figure(by_signal, _COLUMNS, sample_time, ", until the guard" * formulation.rests, figsize=size)
    for axes, panel in zip(figure.axes, by_run[0], strict=True):
        axes.set_title(panel.title, fontsize="medium", **canvas.PLAIN_TEXT)
    return figure


def plot_responses(shown: Responses) -> "Figure":
    """A column for each scenario, and a row for each signal."""
    rows, n_columns = list(zip(*shown.columns.values(), strict=True)), len(shown.columns)
    cells, size = [[panel] for row in rows for panel in row], (1 + 3.2 * n_columns, 1 + 1.6 * len(rows))
    figure = _figure(cells, n_columns, shown.sample_time, "", figsize=size, sharex="col")
    for axes, name in zip(figure.axes, shown.columns, strict=False):
        axes.set_title(name, fontsize="medium")
    for axes, row in zip(figure.axes[::n_columns], rows, strict=True):
        axes.set_ylabel(row[0].title, **canvas.PLAIN_TEXT)
    return figure


def _steps_of_interest(line: np.ndarray) -> int:
    """How many of its steps to show, so that a long rest does not squeeze the response."""
    distance = np.abs(line - line[-1])
    last_moving = int(np.flatnonzero(distance > _MOVING * distance.max()).max(initial=0))
    return min(round(_TAIL * last_moving) + 2, len(line))


def _figure(
    cells: Sequence[Sequence[Panel]], n_columns: int, sample_time: float | None, until: str, **options: Any
) -> "Figure":
    """With axes for each of the `cells`, row by row, and a legend."""
    figure, _ = canvas.library().subplots(math.ceil(len(cells) / n_columns), n_columns, layout="constrained", **options)
    for axes in figure.axes[len(cells) :]:
        axes.remove()
    for axes, panels in zip(figure.axes, cells, strict=True):
        _draw(axes, panels, sample_time)
    for axes in figure.axes[-n_columns:]:
        axes.set_xlabel(("step" if sample_time is None else "time") + until)
        axes.locator_params("x", integer=sample_time is None)
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=len(lines))
    return figure


def _draw(axes: "Axes", panels: Sequence[Panel], sample_time: float | None) -> None:
    """One signal, in one or more runs."""
    lines = [line for panel in panels for line in panel.lines.items()]
    for name, values in lines:
        colour, style = _STYLES[name]
        drawstyle = "steps-post" if panels[0].is_held or name == "setpoint" else "default"
        time = (sample_time or 1) * np.arange(len(values))
        axes.plot(time, values, style, color=colour, linewidth=1.2, label=name, drawstyle=drawstyle)

    values = np.concatenate([values for _, values in lines])  # none, if all runs start in the guard
    for bound in panels[0].bounds:
        if values.size and np.abs(bound - bound.clip(values.min(), values.max())) <= _FAR_BOUND * np.ptp(values):
            axes.axhline(bound, label="bound", color="tab:red", linewidth=0.8)
    axes.ticklabel_format(useOffset=False)
