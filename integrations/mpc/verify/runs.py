"""Closed-loop runs: the one simulation that makes them, and the scores that it keeps of each.

A `ClosedLoop` says how a law and a plant are joined. There are two ways: `starts.py` gives the law the true state, and
`scenarios.py` puts it into the whole loop, with its sensors, filter and setpoints. Both are scored alike.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import numpy as np

from ..problem.formulation import VIOLATION, Formulation
from ..problem.model import FAR, Constraints

HUGE = 1e100  # stands in for infinity, which times a constraint's 0 would be NaN
SHORT_WINDOW = 5  # a `ClosedLoop.window` without an equilibrium

_AT_REST = 1e-4  # of the range: a run that moves less in its last steps has come to rest
_NEARLY_AT_REST = 1e-3  # the same without an equilibrium, where each step that a solver waits for rest is dear
_DIVERGED = 100  # a run has diverged once a state is this many times its usual size
_ASTRAY = 1  # or if it ends still moving, and beyond a bound by this much of its scale


class Summary(NamedTuple):
    """Of many runs, as `Measures` and `ScenarioMeasures` define these."""

    violating: float
    overshoot: float
    offset: float
    diverged: float


@dataclass(frozen=True)
class Outcomes:
    """One entry for each run."""

    cost: np.ndarray
    peaks: np.ndarray  # (runs, bounds): the most by which each is passed, over its scale. Below 0 it is the room left
    offset: np.ndarray  # the largest error in the last steps, as a share of the range. It is 0 for a run that ends
    diverged: np.ndarray  # or the controller gave no answer
    unsettled: np.ndarray  # it did not diverge, but did not arrive either
    at_rest: np.ndarray  # it no longer moves. If it is unsettled, it has an offset
    ends: np.ndarray  # (runs, 2, errors): the lowest and the highest of `ClosedLoop.errors` in the last steps
    last_cost: np.ndarray  # of one of those steps

    @property
    def overshoot(self) -> np.ndarray:
        return np.asarray(self.peaks.max(axis=1, initial=0))

    @property
    def violated(self) -> np.ndarray:
        return self.overshoot > VIOLATION

    @property
    def failed(self) -> np.ndarray:
        return np.asarray(self.violated | self.diverged | self.unsettled)

    @property
    def summary(self) -> Summary:
        if len(self.cost) == 0:
            return Summary(np.nan, np.nan, np.nan, np.nan)
        return Summary(
            violating=float(self.violated.mean()),
            overshoot=float(self.overshoot[~self.diverged].max(initial=0)),
            offset=float(self.offset[~self.diverged].max(initial=0)),
            diverged=float(self.diverged.mean()),
        )

    def columns(self) -> list[np.ndarray]:
        return [getattr(self, field.name) for field in fields(Outcomes)]

    def take(self, which: np.ndarray) -> "Outcomes":
        return Outcomes(*(column[which] for column in self.columns()))

    def worst_first(self) -> np.ndarray:
        """The indices of the runs. Cost, offset and each bound take turns, so that none hides behind another."""
        offset = self.offset if self.offset.any() else self.last_cost  # without an equilibrium, only that shows one
        harms = np.column_stack([self.cost, offset, self.peaks])
        ranks = np.argsort(np.argsort(-harms, axis=0, kind="stable"), axis=0)
        ranks[~self.unsettled, 1] = len(ranks)
        return np.lexsort((-self.overshoot, ranks.min(axis=1)))


class Visits(NamedTuple):
    """One entry for each step of each run. States are augmented, and all are deviations."""

    run: np.ndarray
    x: np.ndarray  # the true state
    given: np.ndarray  # the state that the law was given
    u: np.ndarray
    late: np.ndarray  # the run has passed a bound before


@dataclass(frozen=True)
class Runs(Outcomes):
    """The outcomes of one simulation, and the way there."""

    steps: int  # of the longest run
    last: np.ndarray  # (runs, states): where they end
    visits: Visits  # empty unless recorded

    def join(self, other: "Runs") -> "Runs":
        """These runs, and then the other's."""
        by_run = [field.name for field in fields(Outcomes)] + ["last"]
        later = other.visits._replace(run=other.visits.run + len(self.cost))
        return Runs(
            **{name: np.concatenate([getattr(self, name), getattr(other, name)]) for name in by_run},
            steps=max(self.steps, other.steps),
            visits=Visits(*map(np.concatenate, zip(self.visits, later, strict=True))),
        )

    def path(self, run: int) -> np.ndarray:
        """(steps, states + inputs), of a recorded run."""
        own = self.visits.run == run
        return np.hstack([self.visits.x[own], self.visits.u[own]])


class ClosedLoop(ABC):
    """A law and a plant, in many runs at once.

    The methods get the indices `live` of the runs that go on, their true augmented states `x`, (live runs, states),
    and the number of the step, `time`. States and inputs are deviations.

    Attributes:
        x0: (runs, states), where the runs start.
        constraints: those that the plant must keep.
        window: rest and offset are judged over so many last steps, so that an oscillation cannot hide at its zero.
        allowed_offset: a run that lasts to the end is unsettled if its offset is above this.
    """

    formulation: Formulation
    x0: np.ndarray
    constraints: Constraints
    window: int
    allowed_offset: float

    @abstractmethod
    def control(self, live: np.ndarray, x: np.ndarray, time: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The true states with this step's references, the states that the law is given, and its inputs or NaN."""

    @abstractmethod
    def respond(self, live: np.ndarray, x: np.ndarray, u: np.ndarray, time: int) -> np.ndarray:
        """The plant's next states."""

    def errors(self, live: np.ndarray, x: np.ndarray, time: int) -> np.ndarray:
        """(live runs, size): how far they are from where they should come to rest, as shares of the ranges.

        Without an equilibrium nothing says where that is, and they count from the middle of the sample box.
        """
        formulation = self.formulation
        frame = formulation.frame
        return frame.errors(x - formulation.center) / (2 * formulation.half_width[frame.bounded])

    def last_change(self, live: np.ndarray) -> np.ndarray | int:
        """(live runs,): the step from which nothing changes any more but the plant."""
        return 0

    def has_arrived(self, x: np.ndarray) -> np.ndarray:
        """(rows,): at which of these states a run ends early."""
        return np.zeros(len(x), bool)

    def remaining_cost(self, x: np.ndarray) -> np.ndarray:
        """(rows,): what a run that ends at each of these states is charged for the rest of its way."""
        return np.zeros(len(x))


class Simulation:
    """Steps a closed loop, and keeps the scores. A run ends early if it arrives, diverges, or gets no input.

    Args:
        stops_at_rest: whether a run also ends once it no longer moves. Each step that is left costs as its last did.
    """

    def __init__(self, loop: ClosedLoop, record: bool = False, stops_at_rest: bool = False) -> None:
        self._loop = loop
        self._formulation = loop.formulation
        self._record = record
        self._stops_at_rest = stops_at_rest
        self._time = 0
        self._planned_steps = 0
        self._x = loop.x0.copy()  # that of a run that has ended stays as it was
        self._live = np.flatnonzero(~loop.has_arrived(loop.x0))

        n_runs = len(loop.x0)
        self._cost = np.zeros(n_runs)
        self._peaks = np.full((n_runs, np.isfinite(loop.constraints.bounds).sum()), -np.inf)
        self._diverged = np.zeros(n_runs, bool)
        self._stopped_at = np.full(n_runs, np.inf)  # the step, for a run that stops at rest
        self._last_overshoot = np.zeros(n_runs)
        self._last_costs = np.zeros((loop.window, n_runs))
        none, no_states = self._live[:0], self._x[:0]
        self._last_errors = np.zeros((loop.window, n_runs, loop.errors(none, no_states, 0).shape[1]))
        no_inputs = np.empty((0, loop.formulation.n_inputs))
        self._visits = [Visits(none, no_states, no_states, no_inputs, late=self._diverged[:0])]

    def advance(self, steps: int) -> Self:
        """Take so many more steps, unless all runs end before."""
        self._planned_steps += steps
        for steps_left in reversed(range(steps)):
            if len(self._live) == 0:
                break
            self._step(is_in_window=self._stops_at_rest or steps_left < self._loop.window)
            self._time += 1
            if self._stops_at_rest:
                self._stop_at_rest()
        return self

    def at_rest(self) -> np.ndarray:
        """(runs,): which have ended, or hardly move."""
        movement = np.zeros(len(self._x))
        movement[self._live] = np.ptp(self._last_errors[:, self._live], axis=0).max(axis=1, initial=0)
        return movement < (_AT_REST if self._formulation.rests else _NEARLY_AT_REST)

    def result(self) -> Runs:
        """Without an equilibrium, only a `Trial` can tell that a run ends too far out, or with an offset."""
        rests = self._formulation.rests
        at_rest = self.at_rest()
        is_far = rests & (np.abs(self._x) > FAR * self._formulation.usual_size).any(axis=1)
        diverged = self._diverged | (~at_rest & (is_far | (self._last_overshoot > _ASTRAY)))
        offset = np.zeros(len(self._x))
        if rests:
            offset[self._live] = np.abs(self._last_errors[:, self._live]).max(axis=(0, 2), initial=0)
        last_cost = self._last_costs.mean(axis=0)
        while_stopped = last_cost * (self._planned_steps - self._stopped_at).clip(0)
        return Runs(
            cost=np.where(diverged, np.inf, self._cost + while_stopped + self._loop.remaining_cost(self._x)),
            peaks=self._peaks,
            offset=offset,
            diverged=diverged,
            unsettled=(offset > self._loop.allowed_offset) & ~diverged,
            at_rest=at_rest,
            ends=np.stack([self._last_errors.min(axis=0), self._last_errors.max(axis=0)], axis=1),
            last_cost=last_cost,
            steps=self._time,
            last=self._x.copy(),
            visits=Visits(*(np.concatenate(column) for column in zip(*self._visits, strict=True))),
        )

    def _step(self, is_in_window: bool) -> None:
        loop, time = self._loop, self._time
        x, given, u = loop.control(self._live, self._x[self._live], time)
        live, x, given, u = self._without_lost(~np.isfinite(u).all(axis=1), self._live, x, given, u)
        if self._record:
            self._visits.append(Visits(live, x, given, u, late=(self._peaks[live] > VIOLATION).any(axis=1)))

        after = loop.respond(live, x, u, time)
        cost = self._formulation.stage_cost(x, u)
        passed = passed_by(loop.constraints, self._formulation.scales, x, u, after)
        self._peaks[live] = np.maximum(self._peaks[live], passed)

        is_near = np.abs(after - self._formulation.center) < _DIVERGED * self._formulation.usual_size  # and not NaN
        has_left = ~(is_near.all(axis=1) & np.isfinite(cost))
        live, after, passed, cost = self._without_lost(has_left, live, after, passed, cost)
        self._cost[live] += cost
        if is_in_window:
            self._last_costs[time % loop.window, live] = cost
            self._last_errors[time % loop.window, live] = loop.errors(live, after, time)
            self._last_overshoot[live] = passed.max(axis=1, initial=0)
        self._x[live] = after
        self._live = live[~loop.has_arrived(after)]

    def _stop_at_rest(self) -> None:
        live = self._live
        stops = self.at_rest()[live] & (self._time >= self._loop.last_change(live) + self._loop.window)
        self._stopped_at[live[stops]] = self._time
        self._last_costs[:, live[stops]] = self._last_costs[(self._time - 1) % self._loop.window, live[stops]]
        self._live = live[~stops]

    def _without_lost(self, is_lost: np.ndarray, live: np.ndarray, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        """Count the lost runs as diverged, and drop their rows, so that no function is called with their numbers."""
        if not is_lost.any():
            return live, *arrays
        self._diverged[live[is_lost]] = True
        return tuple(array[~is_lost] for array in (live, *arrays))


def passed_by(rows: Constraints, scales: np.ndarray, x: np.ndarray, u: np.ndarray, after: np.ndarray) -> np.ndarray:
    """(runs, bounds): by how much of its scale the step from `x` to `after` passes each finite bound."""
    after = np.where(np.isnan(after), 0, after.clip(-HUGE, HUGE))
    values = x @ rows.now.T + u @ rows.input.T + after @ rows.after.T
    row, is_upper = np.nonzero(np.isfinite(rows.bounds))
    return np.asarray((values[:, row] - rows.bounds[row, is_upper]) * (2 * is_upper - 1) / scales[row])
