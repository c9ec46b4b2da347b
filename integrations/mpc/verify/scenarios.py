"""Runs of the whole loop, with its filter and its target, through steps of setpoints and disturbances, and noise.

A run has an eventful part, which is drawn here. After it the last values hold and the noise ends, so that the loop can
settle and show its offset.
"""

from typing import NamedTuple

import numpy as np

from ..controller.controller import PiecewiseAffineController, law_of
from ..loop.loop import BatchLoop
from ..problem.formulation import VIOLATION, Feedback, Formulation, uniform
from ..problem.plant import Plant
from .runs import ClosedLoop, Runs, Simulation
from .starts import StartTrial
from .trial import Blame, Trial
from .true_plant import TruePlant, true_plant
from .verdict import MAX_OFFSET

BEYOND = 0.125  # of a range: values are drawn so far beyond each end and clipped, since the ends are the hardest
_NOISE = 0.001  # of a sensor's half-width in the sample box: its noise, unless the problem states that

_PACES = 4  # the length of the eventful part
_HOLDS = (0.2, 2)  # in paces: a value is held for a time between these, so some changes come in mid-motion
_START_SHARE = 0.5  # of a feasible state: on the edge of the feasible set, luck would decide what noise does

_PACE_LIMITS = (10, 30)  # in steps: long enough for a change to show, and short enough to simulate
_RUNS_PER_SCENARIO_RUN = 4  # a scenario has one run for so many sampled runs of the exact controller
_RUN_LIMITS = (4, 2500)  # of a scenario. All steps of all runs are kept, so more would take gigabytes
_FUNCTION_SLOWNESS = 20  # a plant that is called run by run gets so many times fewer
_SPARE_TIME = 1.5  # a controller may take so many times the steps after which the exact one is at rest
_RUNS_PER_OWN_RUN = 5  # for a verdict, the controller alone runs each scenario once for so many of its sampled runs
_OWN_RUN_LIMITS = (600, 10_000)  # of a scenario. The first shows a fault that comes once in 200, with 95 % confidence
_OWN_FUNCTION_SLOWNESS = 3  # with a plant that is called run by run it makes so many times fewer, and has no floor

# For a `ControlLaw`, whose exact runs are dear and whose rests are not known.
_RUNS_PER_DEAR_RUN = 2  # in the place of `_RUNS_PER_SCENARIO_RUN`
_RESTS = 200  # runs that look for states of rest, from which all scenarios start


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

    A `ControlLaw` with references gets the first two. Its offset counts from where the law's run comes to rest. That
    and the cost are known only in the few runs that the law can afford, while `runs` are the controller's own. What is
    not known is NaN.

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


class Events(NamedTuple):
    """What happens to a loop in each of its runs. Values are absolute, but for `unmeasured` and `noise`."""

    x0: np.ndarray  # (runs, states): the plant's first
    u0: np.ndarray  # (runs, inputs): the one before that
    reference: np.ndarray  # (steps, runs, size), as are the others
    measured: np.ndarray
    unmeasured: np.ndarray
    noise: np.ndarray

    def as_cases(self) -> np.ndarray:
        """One row for each run: x0, u0, and then the signals of each step."""
        return np.hstack([self.x0, self.u0, *np.concatenate(self[2:], axis=2)])

    @classmethod
    def of_cases(cls, cases: np.ndarray, plant: Plant) -> "Events":
        x0, u0, signals = np.hsplit(cases, np.cumsum(plant.B.shape))
        sizes = [len(plant.tracked), plant.B_measured.shape[1], plant.B_unmeasured.shape[1], len(plant.sensors)]
        by_step = signals.reshape(len(cases), signals.shape[1] // sum(sizes), sum(sizes)).swapaxes(0, 1)
        return cls(x0, u0, *np.dsplit(by_step, np.cumsum(sizes[:-1])))


class WholeLoop(ClosedLoop):
    """A controller in its own loop, or any other law in the problem's, on the true `plant`. No run arrives."""

    allowed_offset = MAX_OFFSET

    def __init__(self, formulation: Formulation, law: Feedback, cases: np.ndarray, plant: TruePlant, pace: int) -> None:
        super().__init__(formulation, law, cases, guard=None)
        self._model, self._plant = plant.model, plant
        self._events = events = Events.of_cases(cases, self._model)
        self._last_event = len(events.reference) - 1
        self.constraints = plant.rows
        self.window = pace if formulation.rests else self.window
        # Runs stop at rest only for a `ControlLaw`, in whose scenarios only the references change.
        self.last_change = (events.reference != events.reference[-1]).any(axis=2).cumsum(axis=0).argmax(axis=0) + 1

        own_design = law_of(law).loop if isinstance(law, PiecewiseAffineController) else None
        self._loop = BatchLoop(own_design or formulation.loop_design, law, len(cases), events.x0, events.u0)
        # The loop and the plant speak absolute units. The loop steps all runs, so one that has ended stands still.
        self._x, self._u = events.x0.copy(), events.u0
        self.x0 = self._true_state(self._x, self._loop.state)

    def control(self, live: np.ndarray, x: np.ndarray, time: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        events, now = self._events, min(time, self._last_event)
        self._x[live] = x[:, : len(self._model.A)] + self._model.x_op
        y = self._x @ self._plant.sensors.T
        if time == now:
            y += events.noise[now]
        self._u = self._loop.step(y, events.reference[now], events.measured[now])
        given = self._loop.state[live]
        return self._true_state(self._x[live], given), given, self._u[live] - self._model.u_op

    def respond(self, live: np.ndarray, x: np.ndarray, u: np.ndarray, time: int) -> np.ndarray:
        now = min(time, self._last_event)
        disturbances = (self._events.measured[now, live], self._events.unmeasured[now, live])
        return self._true_state(self._plant.step(self._x[live], self._u[live], *disturbances), x)

    def errors(self, live: np.ndarray, x: np.ndarray, time: int) -> np.ndarray:
        """Those of which `ScenarioMeasures.offset` is the largest."""
        if not self.formulation.rests:
            return super().errors(live, x, time)
        n_states, ranges = len(self._model.A), 2 * self.formulation.half_width
        reference = self._events.reference[min(time, self._last_event), live]
        if reference.shape[1]:
            outputs = (x[:, :n_states] + self._model.x_op) @ self._plant.tracked.T
            return (outputs - reference) / ranges[-reference.shape[1] :]
        weighted = np.flatnonzero(self.formulation.model.stage.diagonal()[:n_states] > 0)
        return x[:, weighted] / ranges[weighted]

    def has_arrived(self, x: np.ndarray) -> np.ndarray:
        return np.zeros(len(x), bool)

    def _true_state(self, absolute: np.ndarray, augmented: np.ndarray) -> np.ndarray:
        """The `augmented` states, with the plant's own, which are `absolute`, in place of their estimate."""
        return np.hstack([absolute - self._model.x_op, augmented[:, absolute.shape[1] :]])


class ScenarioTrial(Trial):
    """Its cases are `Events`, in one group for each scenario. Exact MPC runs all that it can afford.

    Args:
        starts: gives feasible states, and shows how quick the plant is.
        plant: what the loops are run against; by default the problem's model.
        to_rest: whether runs last until all of exact MPC's are at rest, and a while longer. Otherwise they end soon
            after the last change, which is quicker but shows no offset.
        controller: for a `ControlLaw`, the runs start where this one rests.
    """

    search_name = "in a search for the worst scenarios"

    def __init__(
        self,
        starts: StartTrial,
        plant: TruePlant | None = None,
        to_rest: bool = True,
        controller: Feedback | None = None,
    ) -> None:
        self.formulation = formulation = starts.formulation
        self.plant, self.rng = plant or true_plant(formulation), starts.rng
        self.model = self.plant.model
        self._changes = _changes(self.model, has_sensors=formulation.plant is not None)
        self.group_names = tuple(self._changes)
        self.in_one_batch, self.verdict_has_cost = formulation.rests, not formulation.rests
        self._calm_steps, self._to_rest = starts.steps, to_rest
        if formulation.rests:  # the pace is about the number of steps in which the loop answers a change
            self._pace = int(np.clip(np.median(starts.exact.lengths()), *_PACE_LIMITS))
            self._origins = starts.cases
            count = starts.budget.exact_runs // _RUNS_PER_SCENARIO_RUN
        else:
            self._pace = _PACE_LIMITS[0]
            self._origins = _rests(starts, controller or starts.exact_law)
            count = starts.budget.exact_runs // _RUNS_PER_DEAR_RUN
        if self.plant.is_function:
            count //= _FUNCTION_SLOWNESS
        self._count = int(np.clip(count, *_RUN_LIMITS))  # of each scenario
        super().__init__(formulation, starts.budget, self._draw(self._count))

    def closed_loop(self, law: Feedback, cases: np.ndarray) -> ClosedLoop:
        return WholeLoop(self.formulation, law, cases, self.plant, self._pace)

    def visits(self, law: Feedback) -> np.ndarray:
        """(rows, states), shuffled: what the `law` is given in fresh runs of each scenario, unless they diverge."""
        runs = self.run(law, self._draw(self._count), record=True, steps=(_PACES + 1) * self._pace)
        return self.rng.permutation(runs.visits.given[~runs.diverged[runs.visits.run]])

    def measures(self, runs: Runs, shown: Runs) -> dict[str, ScenarioMeasures]:
        """By scenario. Cost and offset are of the `runs` of the trial's own cases, and the rest is of the `shown`."""
        measures = {}
        for name, which in self.groups(runs.size).items():
            which = which[which < self.exact.size]
            own, exact = runs.take(which), self.exact.take(which)
            cost, offset = np.nan, np.nan
            if len(which):
                cost = self.first_excess_cost(runs, which)[0]
                offset = float(self.blame(own, exact).offset[~own.diverged].max(initial=0))
            group = shown.take(self.groups(shown.size)[name])
            row = ScenarioMeasures(group.size, cost, *group.summary(), *exact.summary())
            measures[name] = row._replace(offset=offset)
        return measures

    def worst_runs(self, runs: Runs) -> dict[str, int]:
        """By scenario, the run of the trial's own cases that is blamed the most, or else the first."""
        exact = self.exact if self.formulation.has_law else None
        compared = slice(None if exact is None else exact.size)
        blame = self.blame(runs.take(compared), exact)
        violation = np.where(blame.overshoot > VIOLATION, blame.overshoot, 0)
        harm = np.zeros(runs.size)
        harm[compared] = np.where(blame.diverged, np.inf, violation + np.where(blame.unsettled, blame.offset, 0))
        return {name: which[harm[which].argmax()] for name, which in self.groups(runs.size).items()}

    def _first_exact_runs(self) -> tuple[Runs, int]:
        eventful_steps = _PACES * self._pace
        if not self.formulation.rests:
            steps = eventful_steps + self._calm_steps
            return self._exact_runs(self.cases, steps, record=True), steps

        calm_steps = self._pace
        exact = Simulation(self.closed_loop(self.exact_law, self.cases), record=True)
        exact.advance(eventful_steps + calm_steps)
        while self._to_rest and not exact.at_rest().all() and calm_steps < self._calm_steps:
            exact.advance(self._pace)
            calm_steps += self._pace
        spare_steps = round((_SPARE_TIME - 1) * calm_steps) if self._to_rest else 0
        return exact.advance(spare_steps).result(), eventful_steps + calm_steps + spare_steps

    def _run_many(self, law: Feedback) -> Runs:
        fewest, most = _OWN_RUN_LIMITS
        count = min(self.budget.runs // _RUNS_PER_OWN_RUN, most)
        count = max(count // _OWN_FUNCTION_SLOWNESS, _RUN_LIMITS[0]) if self.plant.is_function else max(count, fewest)
        cases = self._draw(max(count, self.budget.verdict_runs))
        if self.verdict_has_cost:
            cases[np.concatenate([which[: self._count] for which in self.groups(len(cases)).values()])] = self.cases
        return self.run(law, cases)

    def _sure_blame(self, law: Feedback, own: Runs, exact: Runs | None) -> Blame:
        """Runs that are cut short show an offset only where exact MPC's have come to rest."""
        blame = self.blame(own, exact)
        return blame if exact is None or self._to_rest else blame._replace(unsettled=blame.unsettled & exact.at_rest)

    def _draw(self, count: int) -> np.ndarray:
        """`count` cases of each scenario."""
        plant, rng, n_runs = self.model, self.rng, count * len(self._changes)

        def if_changing(signal: str, values: np.ndarray, otherwise: np.ndarray | float = 0) -> np.ndarray:
            is_changing = np.repeat([signal in signals for signals in self._changes.values()], count)
            return np.where(is_changing[:, None], values, otherwise)

        reference = self._held_values(plant.reference_box, n_runs)
        reference = if_changing("reference", reference, reference[0])  # the others make one step, at the start
        reference[:, 0] = plant.reference_box[1]  # the first run is the step response that a plot shows
        noise = sensor_noise(self.formulation, plant) * rng.normal(size=(len(reference), n_runs, len(plant.sensors)))
        x0, u0 = self._starts(n_runs)
        return Events(
            x0=plant.x_op + x0,
            u0=plant.u_op + u0,
            reference=plant.tracked @ plant.x_op + reference,
            measured=plant.measured_op + if_changing("measured", self._held_values(plant.measured_box, n_runs)),
            unmeasured=if_changing("unmeasured", self._held_values(plant.unmeasured_box, n_runs)),
            noise=if_changing("noise", noise),
        ).as_cases()

    def _held_values(self, box: np.ndarray, n_runs: int) -> np.ndarray:
        """(steps, runs, size): random values in the `box`. Each run changes them at a regular interval of its own."""
        shortest, longest = np.log(_HOLDS)
        holds = np.round(self._pace * np.exp(self.rng.uniform(shortest, longest, n_runs))).astype(int)
        change = np.arange(_PACES * self._pace)[:, None] // holds  # (steps, runs): how many have come before
        return _with_ends(box, (change.max() + 1) * n_runs, self.rng)[change * n_runs + np.arange(n_runs)]

    def _starts(self, n_runs: int) -> tuple[np.ndarray, np.ndarray]:
        """States and previous inputs, as deviations.

        With setpoints, runs start at rest: every other one at the operating point, and the rest at an earlier setpoint.
        """
        model, plant, origins = self.formulation.model, self.model, self._origins
        n, m = plant.B.shape
        if self.formulation.rests and len(plant.tracked):
            earlier = uniform(plant.reference_box, n_runs, self.rng)
            earlier[::2] = 0
            at_rest = earlier @ model.steady[:, -len(plant.tracked) :].T
            return at_rest[:, :n], at_rest @ model.lqr.T
        starts = self.rng.choice(origins, n_runs)
        if self.formulation.rests:
            starts *= _START_SHARE
        else:
            starts[0] = origins[origins[:, n].argmin()]  # the step response that a plot shows spans the range
        return starts[:, :n], starts[:, n : n + m] if plant.has_previous_input else np.zeros((n_runs, m))


def sensor_noise(formulation: Formulation, plant: Plant) -> np.ndarray:
    """(sensors,): the standard deviations in the scenario with noise."""
    if plant.sensor_noise is not None:
        return plant.sensor_noise
    return _NOISE * np.abs(plant.sensors) @ formulation.half_width[: len(plant.A)]


def _changes(plant: Plant, has_sensors: bool) -> dict[str, set[str]]:
    """For each scenario that the problem has the parts for, the `Events` that keep changing in it."""
    scenarios: list[tuple[str, int, set[str]]] = [
        ("setpoint steps" if plant.reference_box.size else "return to rest", True, set()),
        ("changing setpoints", plant.reference_box.size, {"reference"}),
        ("measured disturbances", plant.measured_box.size, {"measured"}),
        ("unmeasured disturbances", plant.unmeasured_box.size, {"unmeasured"}),
        ("sensor noise", has_sensors, {"reference", "measured", "unmeasured", "noise"}),
    ]
    return {name: signals for name, has_parts, signals in scenarios if has_parts}


def _rests(starts: StartTrial, controller: Feedback) -> np.ndarray:
    """(rows, states): where its runs end within the bounds, at constant references that include the range's ends."""
    formulation, rng = starts.formulation, starts.rng
    x = rng.choice(starts.cases, _RESTS)
    x[:, formulation.model.n_errors :] = _with_ends(formulation.loop_design.reference_box, _RESTS, rng)
    runs = starts.run(controller, x)
    ends = runs.last[~runs.diverged]
    ends = ends[(formulation.excess(ends @ formulation.model.rows.after.T) <= VIOLATION).all(axis=1)]
    return np.asarray(ends if len(ends) else starts.cases)


def _with_ends(box: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """(count, size): random values in the `box`, many of which lie on its ends."""
    return uniform(box + BEYOND * np.ptp(box, axis=0) * [[-1], [1]], count, rng).clip(*box)
