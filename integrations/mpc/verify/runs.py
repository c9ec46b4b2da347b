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

_AT_REST = 1e-4  # of the range: a run that moves less in its last steps has come to rest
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
        harms = np.column_stack([self.cost, self.offset, self.peaks])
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
    visits: Visits  # empty unless recorded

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

    @abstractmethod
    def errors(self, live: np.ndarray, x: np.ndarray, time: int) -> np.ndarray:
        """(live runs, size): how far they are from where they should come to rest, as shares of the ranges."""

    def has_arrived(self, x: np.ndarray) -> np.ndarray:
        """(rows,): at which of these states a run ends early."""
        return np.zeros(len(x), bool)

    def remaining_cost(self, x: np.ndarray) -> np.ndarray:
        """(rows,): what a run that ends at each of these states is charged for the rest of its way."""
        return np.zeros(len(x))


class Simulation:
    """Steps a closed loop, and keeps the scores. A run ends early if it arrives, diverges, or gets no input."""

    def __init__(self, loop: ClosedLoop, record: bool = False) -> None:
        self._loop = loop
        self._formulation = loop.formulation
        self._record = record
        self._time = 0
        self._x = loop.x0.copy()  # that of a run that has ended stays as it was
        self._live = np.flatnonzero(~loop.has_arrived(loop.x0))

        n_runs = len(loop.x0)
        self._bounds = np.nonzero(np.isfinite(loop.constraints.bounds))  # the row of each, and whether it is the upper
        self._cost = np.zeros(n_runs)
        self._peaks = np.full((n_runs, len(self._bounds[0])), -np.inf)
        self._diverged = np.zeros(n_runs, bool)
        self._last_overshoot = np.zeros(n_runs)
        none, no_states = self._live[:0], self._x[:0]
        self._last_errors = np.zeros((loop.window, n_runs, loop.errors(none, no_states, 0).shape[1]))
        no_inputs = np.empty((0, loop.formulation.n_inputs))
        self._visits = [Visits(none, no_states, no_states, no_inputs, late=self._diverged[:0])]

    def advance(self, steps: int) -> Self:
        """Take so many more steps, unless all runs end before."""
        for steps_left in reversed(range(steps)):
            if len(self._live) == 0:
                break
            self._step(is_in_window=steps_left < self._loop.window)
            self._time += 1
        return self

    def at_rest(self) -> np.ndarray:
        """(runs,): which have ended, or hardly move."""
        movement = np.zeros(len(self._x))
        movement[self._live] = np.ptp(self._last_errors[:, self._live], axis=0).max(axis=1, initial=0)
        return movement < _AT_REST

    def result(self) -> Runs:
        at_rest = self.at_rest()
        is_far = (np.abs(self._x) > FAR * self._formulation.usual_size).any(axis=1)
        diverged = self._diverged | (~at_rest & (is_far | (self._last_overshoot > _ASTRAY)))
        offset = np.zeros(len(self._x))
        offset[self._live] = np.abs(self._last_errors[:, self._live]).max(axis=(0, 2), initial=0)
        return Runs(
            cost=np.where(diverged, np.inf, self._cost + self._loop.remaining_cost(self._x)),
            peaks=self._peaks,
            offset=offset,
            diverged=diverged,
            unsettled=(offset > self._loop.allowed_offset) & ~diverged,
            at_rest=at_rest,
            steps=self._time,
            visits=Visits(*(np.concatenate(column) for column in zip(*self._visits, strict=True))),
        )

    def _step(self, is_in_window: bool) -> None:
        loop, time = self._loop, self._time
        x, given, u = loop.control(self._live, self._x[self._live], time)
        live, x, given, u = self._without_lost(~np.isfinite(u).all(axis=1), self._live, x, given, u)
        if self._record:
            self._visits.append(Visits(live, x, given, u, late=(self._peaks[live] > VIOLATION).any(axis=1)))

        after = loop.respond(live, x, u, time)
        self._cost[live] += self._formulation.stage_cost(x, u)
        passed = self._passed_by(x, u, after)
        self._peaks[live] = np.maximum(self._peaks[live], passed)

        has_left = ~(np.abs(after) < _DIVERGED * self._formulation.usual_size).all(axis=1)  # or is NaN
        live, after, passed = self._without_lost(has_left, live, after, passed)
        if is_in_window:
            self._last_errors[time % loop.window, live] = loop.errors(live, after, time)
            self._last_overshoot[live] = passed.max(axis=1, initial=0)
        self._x[live] = after
        self._live = live[~loop.has_arrived(after)]

    def _without_lost(self, is_lost: np.ndarray, live: np.ndarray, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        """Count the lost runs as diverged, and drop their rows, so that no function is called with their numbers."""
        if not is_lost.any():
            return live, *arrays
        self._diverged[live[is_lost]] = True
        return tuple(array[~is_lost] for array in (live, *arrays))

    def _passed_by(self, x: np.ndarray, u: np.ndarray, after: np.ndarray) -> np.ndarray:
        """(rows, bounds): by how much of its scale the step from `x` to `after` passes each finite bound."""
        constraints = self._loop.constraints
        after = np.where(np.isnan(after), 0, after.clip(-HUGE, HUGE))
        values = x @ constraints.now.T + u @ constraints.input.T + after @ constraints.after.T
        row, is_upper = self._bounds
        beyond = (values[:, row] - constraints.bounds[row, is_upper]) * (2 * is_upper - 1)
        return np.asarray(beyond / self._formulation.scales[row])
