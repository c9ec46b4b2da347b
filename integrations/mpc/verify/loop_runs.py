"""Runs of the whole loop, with its estimator and its target, through the scenarios and beside exact MPC."""

from typing import NamedTuple

import numpy as np

from ..problem.formulation import VIOLATION, Formulation
from ..problem.loop import BatchLoop
from ..problem.loop_design import LoopDesign
from .closed_loop import AT_REST, Feedback, Trial, has_left, is_astray, passed_by
from .scenarios import Scenarios, draw_scenarios
from .true_plant import TruePlant, true_plant
from .verdict import MAX_OFFSET, Faults

_PACE_LIMITS = (10, 30)  # in steps: long enough for a change to show, and short enough to simulate
_RUNS_PER_SCENARIO_RUN = 4  # a scenario has one run for so many sampled runs of the exact controller
_RUN_LIMITS = (4, 2500)  # of a scenario. All steps of all runs are kept, so more would take gigabytes
_FUNCTION_SLOWNESS = 20  # a plant that is called run by run gets so many times fewer
_SPARE_TIME = 1.5  # a controller may take so many times the steps after which the exact one is at rest
_SIMILAR_OFFSET = 1.1  # where the exact controller has an offset too, one within this factor of it is as good


class Signals(NamedTuple):
    """Each is (steps, runs, size). `x` and `u` are absolute, and `state` is the longer state that the law was given."""

    x: np.ndarray
    u: np.ndarray
    state: np.ndarray


class LoopRuns(NamedTuple):
    """One entry for each run."""

    cost: np.ndarray
    overshoot: np.ndarray  # the most by which a bound is passed, over its scale
    offset: np.ndarray  # the largest over the last steps, as a share of the range
    at_rest: np.ndarray
    diverged: np.ndarray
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
    """A law in its loop, in all runs of the scenarios at once."""

    def __init__(
        self, formulation: Formulation, plant: TruePlant, scenarios: Scenarios, design: LoopDesign, law: Feedback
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
        self._overshoot = np.zeros(n_runs)
        self._diverged = np.zeros(n_runs, bool)
        self._astray = np.zeros(n_runs, bool)
        self._signals: list[Signals] = []
        self._errors: list[np.ndarray] = []

    @property
    def steps(self) -> int:
        return len(self._signals)

    def advance(self, steps: int) -> None:
        for _ in range(steps):
            self._step()

    def at_rest(self, window: int) -> np.ndarray:
        """(runs,): which have hardly moved in the last `window` steps. Those that diverged move no more."""
        movement = np.ptp(self._errors[-window:], axis=0).max(axis=1, initial=0)
        return self._diverged | (movement < AT_REST)

    def result(self, window: int) -> LoopRuns:
        """The offset is taken over the last `window` steps, so that an oscillation cannot hide at its zero."""
        at_rest = self.at_rest(window)
        diverged = self._diverged | (self._astray & ~at_rest)
        return LoopRuns(
            cost=np.where(diverged, np.inf, self._cost),
            overshoot=self._overshoot.copy(),
            offset=np.abs(self._errors[-window:]).max(axis=(0, 2), initial=0),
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
        self._overshoot = np.fmax(self._overshoot, passed)
        self._astray = is_astray(self._formulation, after, passed)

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
        steps_taken = np.bincount(trial.exact.visits.run, minlength=len(trial.exact.cost))
        self._pace = int(np.clip(np.median(steps_taken), *_PACE_LIMITS))
        self.scenarios = self.draw(rng)

        exact = self._simulation(trial.exact_law, self.scenarios)
        eventful_steps = len(self.scenarios.reference)
        exact.advance(eventful_steps + self._pace)
        if to_rest:
            while not exact.at_rest(self._pace).all() and exact.steps < eventful_steps + trial.steps:
                exact.advance(self._pace)
            exact.advance(round((_SPARE_TIME - 1) * (exact.steps - eventful_steps)))
        self._steps = exact.steps
        self.exact = exact.result(self._pace)

    def draw(self, rng: np.random.Generator) -> Scenarios:
        """Other runs of the same scenarios."""
        count = self._trial.budget.exact_runs // _RUNS_PER_SCENARIO_RUN
        if self.plant.is_function:
            count //= _FUNCTION_SLOWNESS
        count = int(np.clip(count, *_RUN_LIMITS))
        return draw_scenarios(self.formulation, self._trial.starts.x, count, self._pace, rng)

    def run(self, law: Feedback, design: LoopDesign | None = None) -> LoopRuns:
        """The `law` in the trial's scenarios, inside the loop of this `design`, or else of the problem's."""
        simulation = self._simulation(law, self.scenarios, design)
        simulation.advance(self._steps)
        return simulation.result(self._pace)

    def visits(self, law: Feedback, rng: np.random.Generator) -> np.ndarray:
        """(rows, states): the longer states that the `law` is given in fresh scenarios, in runs that do not diverge."""
        scenarios = self.draw(rng)
        simulation = self._simulation(law, scenarios)
        simulation.advance(len(scenarios.reference) + self._pace)
        runs = simulation.result(self._pace)
        return runs.signals.state[:, ~runs.diverged].reshape(-1, self.formulation.n_states)

    def measures(self, runs: LoopRuns) -> dict[str, ScenarioMeasures]:
        return {
            name: ScenarioMeasures(
                len(which), self._excess_cost(runs, which), *_shares(runs, which), *_shares(self.exact, which)
            )
            for name, which in self.scenarios.runs.items()
        }

    def faults(self, runs: LoopRuns) -> dict[str, Faults]:
        """By scenario. A disturbance may push exact MPC past a bound too, so a run is blamed for going farther."""
        overshoot = self._excess_overshoot(runs)
        diverged = runs.diverged & ~self.exact.diverged
        off = self._has_excess_offset(runs)
        displaced = off & runs.at_rest
        return {
            name: Faults(
                excess_cost=self._excess_cost(runs, which),
                violating=float(np.mean(overshoot[which] > VIOLATION)),
                overshoot=float(overshoot[which].max()),
                diverged=float(diverged[which].mean()),
                restless=float((off & ~displaced)[which].mean()),
                displaced=float(displaced[which].mean()),
                offset=float(np.where(displaced, runs.offset, 0)[which].max()),
            )
            for name, which in self.scenarios.runs.items()
        }

    def blame(self, runs: LoopRuns) -> np.ndarray:
        """(runs,): above 0 for those that `faults` counts, and the larger the worse."""
        overshoot = self._excess_overshoot(runs)
        violation = np.where(overshoot > VIOLATION, overshoot, 0)
        offset = np.where(self._has_excess_offset(runs), runs.offset, 0)
        return np.where(runs.diverged & ~self.exact.diverged, np.inf, violation + offset)

    def _excess_overshoot(self, runs: LoopRuns) -> np.ndarray:
        """(runs,): how much farther than exact MPC's each passes a bound; 0 if either diverges."""
        return np.where(runs.diverged | self.exact.diverged, 0, (runs.overshoot - self.exact.overshoot).clip(0))

    def _has_excess_offset(self, runs: LoopRuns) -> np.ndarray:
        """(runs,): which end clearly farther from the setpoint than exact MPC's, where that has come to rest."""
        comparable = self.exact.at_rest & ~self.exact.diverged & ~runs.diverged
        return comparable & (runs.offset > _SIMILAR_OFFSET * self.exact.offset + MAX_OFFSET)

    def _excess_cost(self, runs: LoopRuns, which: np.ndarray) -> float:
        costed = which[~self.exact.diverged[which]]
        exact_cost = float(self.exact.cost[costed].sum())
        return float(runs.cost[costed].sum()) / exact_cost - 1 if exact_cost else 0.0

    def _simulation(self, law: Feedback, scenarios: Scenarios, design: LoopDesign | None = None) -> _Simulation:
        design = self.formulation.loop_design if design is None else design
        return _Simulation(self.formulation, self.plant, scenarios, design, law)


def _shares(runs: LoopRuns, which: np.ndarray) -> tuple[float, float, float, float]:
    """Violating runs, overshoot, offset and diverged runs, as in `ScenarioMeasures`."""
    stayed = which[~runs.diverged[which]]
    return (
        float(np.mean(runs.overshoot[which] > VIOLATION)),
        float(runs.overshoot[stayed].max(initial=0)),
        float(runs.offset[stayed].max(initial=0)),
        float(runs.diverged[which].mean()),
    )
