"""Runs of the whole loop, with its estimator and its target, through the scenarios and beside exact MPC."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..problem.formulation import VIOLATION, Formulation
from ..problem.loop import BatchLoop
from ..problem.loop_design import LoopDesign
from .closed_loop import AT_REST, Feedback, Trial, has_left, is_astray, no_peaks, passed_by
from .comparison import Blame, Outcomes, compare, excess_cost
from .failure_search import as_found, search_failures
from .scenarios import Scenarios, draw_scenarios
from .true_plant import TruePlant, true_plant
from .verdict import MAX_OFFSET, Faults, Tolerance

_PACE_LIMITS = (10, 30)  # in steps: long enough for a change to show, and short enough to simulate
_RUNS_PER_SCENARIO_RUN = 4  # a scenario has one run for so many sampled runs of the exact controller
_RUN_LIMITS = (4, 2500)  # of a scenario. All steps of all runs are kept, so more would take gigabytes
_FUNCTION_SLOWNESS = 20  # a plant that is called run by run gets so many times fewer
_SPARE_TIME = 1.5  # a controller may take so many times the steps after which the exact one is at rest
_RUNS_PER_OWN_RUN = 5  # for a verdict, the controller alone runs each scenario once for so many of its sampled runs
_OWN_RUN_LIMITS = (600, 10_000)  # of a scenario. The first shows a fault that comes once in 200, with 95 % confidence
_OWN_FUNCTION_SLOWNESS = 3  # with a plant that is called run by run it makes so many times fewer, and has no floor


class Signals(NamedTuple):
    """Each is (steps, runs, size). `x` and `u` are absolute, and `state` is the longer state that the law was given."""

    x: np.ndarray
    u: np.ndarray
    state: np.ndarray


@dataclass(frozen=True)
class LoopRuns(Outcomes):
    """Through scenarios. A run is unsettled if its offset is above `MAX_OFFSET`."""

    signals: Signals


class ScenarioMeasures(NamedTuple):
    """A controller's results in one scenario, and exact MPC's in the same runs. All but `runs` are shares of 1.

    A problem gets the scenarios that it has the parts for:

    - "setpoint steps": one step from rest, at the operating point or at an earlier setpoint.
    - "changing setpoints": a new setpoint at regular intervals, often while the plant still moves.
    - "return to rest": for a problem without setpoints, from half of a feasible sample state.
    - "measured disturbances" and "unmeasured disturbances": steps within their ranges.
    - "sensor noise": all of these changes together, with noise. Its size is the problem's `sensor_noise`, or else
      0.1 % of half of each sensor's range.

    After the changes, the last values hold and the noise ends, so that the final offset can be measured.

    Attributes:
        runs: their number.
        excess_cost: the summed cost of the plant's true states and inputs over exact MPC's, less 1.
        violating, overshoot, diverged: as in `Measures`.
        offset: the largest final distance of a tracked output from its setpoint, over the setpoint's range. Without
            setpoints it is that of a weighted state from the operating point, over its range in the sample box.
        exact_violating, exact_overshoot, exact_offset, exact_diverged: the same for exact MPC.
    """

    runs: int
    excess_cost: float
    violating: float
    overshoot: float
    offset: float
    diverged: float
    exact_violating: float
    exact_overshoot: float
    exact_offset: float
    exact_diverged: float


class _Simulation:
    """A law in its loop, in all runs of the scenarios at once.

    Rest and offset are judged over the last `window` steps, so that an oscillation cannot hide at its zero.
    """

    def __init__(
        self,
        formulation: Formulation,
        plant: TruePlant,
        scenarios: Scenarios,
        design: LoopDesign,
        law: Feedback,
        window: int,
        record: bool,
    ) -> None:
        assert formulation.plant is not None
        self._formulation = formulation
        self._model = formulation.plant
        self._plant = plant
        self._scenarios = scenarios
        n_runs = len(scenarios.x0)
        self._loop = BatchLoop(design, law, n_runs, scenarios.x0, scenarios.u0)
        self._x = scenarios.x0
        self._cost = np.zeros(n_runs)
        self._peaks = no_peaks(plant.rows, n_runs)
        self._diverged = np.zeros(n_runs, bool)
        self._astray = np.zeros(n_runs, bool)
        self._signals: deque[Signals] = deque(maxlen=None if record else 1)
        self._errors: deque[np.ndarray] = deque(maxlen=window)
        self.steps = 0

    def advance(self, steps: int) -> None:
        for _ in range(steps):
            self._step()
            self.steps += 1

    def at_rest(self) -> np.ndarray:
        """(runs,): which hardly move. Those that diverged move no more."""
        movement = np.ptp(np.array(self._errors), axis=0).max(axis=1, initial=0)
        return self._diverged | (movement < AT_REST)

    def result(self) -> LoopRuns:
        at_rest = self.at_rest()
        diverged = self._diverged | (self._astray & ~at_rest)
        offset = np.abs(np.array(self._errors)).max(axis=(0, 2), initial=0)
        return LoopRuns(
            cost=np.where(diverged, np.inf, self._cost),
            peaks=self._peaks,
            offset=offset,
            unsettled=(offset > MAX_OFFSET) & ~diverged,
            at_rest=at_rest,
            diverged=diverged,
            signals=Signals(*(np.array(signal) for signal in zip(*self._signals, strict=True))),
        )

    def _step(self) -> None:
        scenarios = self._scenarios
        eventful_steps = len(scenarios.reference)
        now = min(self.steps, eventful_steps - 1)
        y = self._x @ self._plant.sensors.T
        if self.steps < eventful_steps:
            y = y + scenarios.noise[now]
        u = self._loop.step(y, scenarios.reference[now], scenarios.measured[now])
        self._signals.append(Signals(self._x, u, self._loop.state))

        # A run that has diverged stands still, so that its numbers stay finite and a function is not called with them.
        live = ~self._diverged
        after = self._x.copy()
        if live.any():
            disturbances = (scenarios.measured[now, live], scenarios.unmeasured[now, live])
            after[live] = self._plant.step(self._x[live], u[live], *disturbances)
        self._diverged |= has_left(self._formulation, self._true_state(after))
        after[self._diverged] = self._x[self._diverged]

        self._charge(self._true_state(self._x), u - self._model.u_op, self._true_state(after))
        self._errors.append(self._error(after, scenarios.reference[now]))
        self._x = after

    def _true_state(self, x: np.ndarray) -> np.ndarray:
        """The loop's longer state, with the plant's states `x` in place of their estimate."""
        return np.hstack([x - self._model.x_op, self._loop.state[:, x.shape[1] :]])

    def _charge(self, state: np.ndarray, u: np.ndarray, after: np.ndarray) -> None:
        """Count the cost and the violations of one step. All three are deviations."""
        state_and_input = np.hstack([state, u])
        self._cost += np.einsum("ij,ij->i", state_and_input @ self._formulation.model.stage, state_and_input)
        passed = passed_by(self._formulation, self._plant.rows, state, u, after)
        self._peaks = np.fmax(self._peaks, passed)
        self._astray = is_astray(self._formulation, after, passed.max(axis=1, initial=0))

    def _error(self, x: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """(runs, size): the distances of which `ScenarioMeasures.offset` is the largest."""
        ranges = 2 * self._formulation.half_width
        n_references = reference.shape[1]
        if n_references:
            return (x @ self._plant.tracked.T - reference) / ranges[-n_references:]
        n_states = x.shape[1]
        weighted = self._formulation.model.stage.diagonal()[:n_states] > 0
        return ((x - self._model.x_op) / ranges[:n_states])[:, weighted]


class LoopTrial:
    """Fresh scenarios, in which controllers are compared with exact MPC in the same loop and on the same plant.

    Args:
        to_rest: whether runs last until all of exact MPC's are at rest, and a while longer. Otherwise they end soon
            after the last change, which is quicker but shows no offset.

    Attributes:
        plant: what the loops are run against; by default the problem's model.
        exact: exact MPC's runs. All later runs are as long.
    """

    def __init__(
        self, trial: Trial, rng: np.random.Generator, plant: TruePlant | None = None, to_rest: bool = True
    ) -> None:
        self.formulation = trial.formulation
        self.plant = plant or true_plant(trial.formulation)
        self._trial = trial
        self._to_rest = to_rest
        steps_taken = np.bincount(trial.exact.visits.run, minlength=len(trial.exact.cost))
        self._pace = int(np.clip(np.median(steps_taken), *_PACE_LIMITS))
        self.scenarios = self.draw(rng)

        exact = self._simulation(trial.exact_law, self.scenarios)
        eventful_steps = len(self.scenarios.reference)
        exact.advance(eventful_steps + self._pace)
        if to_rest:
            while not exact.at_rest().all() and exact.steps < eventful_steps + trial.steps:
                exact.advance(self._pace)
            exact.advance(round((_SPARE_TIME - 1) * (exact.steps - eventful_steps)))
        self._steps = exact.steps
        self.exact = exact.result()

    def draw(self, rng: np.random.Generator) -> Scenarios:
        """Other runs of the same scenarios."""
        count = self._trial.budget.exact_runs // _RUNS_PER_SCENARIO_RUN
        if self.plant.is_function:
            count //= _FUNCTION_SLOWNESS
        count = int(np.clip(count, *_RUN_LIMITS))
        return draw_scenarios(self.formulation, self._trial.starts.x, count, self._pace, rng)

    def run(self, law: Feedback, design: LoopDesign | None = None) -> LoopRuns:
        """The `law` in the trial's scenarios, inside the loop of this `design`, or else of the problem's."""
        return self._run(law, self.scenarios, design, record=True)

    def visits(self, law: Feedback, rng: np.random.Generator) -> np.ndarray:
        """(rows, states): the longer states that the `law` is given in fresh scenarios, in runs that do not diverge."""
        scenarios = self.draw(rng)
        simulation = self._simulation(law, scenarios)
        simulation.advance(len(scenarios.reference) + self._pace)
        runs = simulation.result()
        return runs.signals.state[:, ~runs.diverged].reshape(-1, self.formulation.n_states)

    def measures(self, runs: LoopRuns) -> dict[str, ScenarioMeasures]:
        return {
            name: ScenarioMeasures(
                len(which), self._excess_cost(runs, which)[0], *_shares(runs, which), *_shares(self.exact, which)
            )
            for name, which in self.scenarios.runs.items()
        }

    def faults(self, runs: LoopRuns, tolerance: Tolerance) -> dict[str, Faults]:
        """By scenario, in the trial's own runs. How sure its shares are is left to `verdict`."""
        blame = self._blame(runs, self.exact)

        def faults_in(which: np.ndarray) -> Faults:
            def blame_of(some: np.ndarray) -> Blame:
                return Blame(*(column[which[some]] for column in blame))

            faults = compare(runs.take(which), blame_of, tolerance, len(which), len(which))
            cost, bound = self._excess_cost(runs, which)
            return faults._replace(excess_cost=cost, cost_bound=bound, violating_bound=0, unseen=0)

        return {name: faults_in(which) for name, which in self.scenarios.runs.items()}

    def verdict(
        self, law: Feedback, design: LoopDesign | None, tolerance: Tolerance, rng: np.random.Generator
    ) -> tuple[dict[str, Faults], Faults]:
        """The faults in many more runs of each scenario, and those that a search finds. Neither has a cost."""
        trial = self._trial
        fewest, most = _OWN_RUN_LIMITS
        count = min(trial.budget.runs // _RUNS_PER_OWN_RUN, most)
        count = max(count // _OWN_FUNCTION_SLOWNESS, _RUN_LIMITS[0]) if self.plant.is_function else max(count, fewest)
        many = draw_scenarios(self.formulation, trial.starts.x, count, self._pace, rng)
        runs = self._run(law, many, design)

        def faults_in(scenarios: Scenarios, own: Outcomes, most_compared: int) -> Faults:
            def blame_of(which: np.ndarray) -> Blame:
                return self._blame(own.take(which), self._run(trial.exact_law, scenarios.take(which)))

            return compare(own, blame_of, tolerance, most_compared, most_compared)

        def vary(scenarios: Scenarios, parents: np.ndarray, steps: np.ndarray) -> tuple[Scenarios, Outcomes]:
            others = many.take(rng.integers(len(many.x0), size=len(parents)))
            children = scenarios.take(parents).toward(others, steps)
            return children, self._run(law, children, design)

        sampled = {
            name: faults_in(many.take(which), runs.take(which), trial.most_compared)
            for name, which in many.runs.items()
        }
        return sampled, as_found(faults_in(*search_failures(many, runs, vary, rng), trial.first_compared))

    def harm(self, runs: LoopRuns) -> np.ndarray:
        """(runs,): above 0 for those that `faults` counts, and the larger the worse."""
        blame = self._blame(runs, self.exact)
        violation = np.where(blame.overshoot > VIOLATION, blame.overshoot, 0)
        return np.where(blame.diverged, np.inf, violation + np.where(blame.unsettled, runs.offset, 0))

    def _blame(self, runs: Outcomes, exact: Outcomes) -> Blame:
        """Runs that are cut short show an offset only where exact MPC's have come to rest."""
        blame = Blame.of(runs, exact)
        return blame._replace(unsettled=blame.unsettled & (exact.at_rest | self._to_rest))

    def _excess_cost(self, runs: LoopRuns, which: np.ndarray) -> tuple[float, float]:
        return excess_cost(runs.cost[which], self.exact.cost[which])

    def _run(
        self, law: Feedback, scenarios: Scenarios, design: LoopDesign | None = None, record: bool = False
    ) -> LoopRuns:
        simulation = self._simulation(law, scenarios, design, record)
        simulation.advance(self._steps)
        return simulation.result()

    def _simulation(
        self, law: Feedback, scenarios: Scenarios, design: LoopDesign | None = None, record: bool = True
    ) -> _Simulation:
        design = self.formulation.loop_design if design is None else design
        return _Simulation(self.formulation, self.plant, scenarios, design, law, self._pace, record)


def _shares(runs: LoopRuns, which: np.ndarray) -> tuple[float, float, float, float]:
    """Violating runs, overshoot, offset and diverged runs, as in `ScenarioMeasures`."""
    stayed = which[~runs.diverged[which]]
    return (
        float(np.mean(runs.overshoot[which] > VIOLATION)),
        float(runs.overshoot[stayed].max(initial=0)),
        float(runs.offset[stayed].max(initial=0)),
        float(runs.diverged[which].mean()),
    )
