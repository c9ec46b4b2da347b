"""Closed-loop runs: the one simulation that makes them, and the scores that it keeps of each."""

from typing import NamedTuple, Self

import numpy as np

from ..problem.formulation import VIOLATION, Feedback, Formulation
from ..problem.guard import Guard
from ..problem.model import FAR, Constraints

HUGE = 1e100  # stands in for infinity, which times a constraint's 0 would be NaN

_AT_REST = 1e-4  # of the range: a run that moves less in its last steps has come to rest
_NEARLY_AT_REST = 1e-3  # the same without an equilibrium, where each step that a solver waits for rest is dear
_WINDOW, _SHORT_WINDOW = 10, 5  # the number of those last steps, in the two cases
_DIVERGED = 100  # a run has diverged once a state is this many times its usual size
_ASTRAY = 1  # or if it ends still moving, and beyond a bound by this much of its scale


class Visits(NamedTuple):
    """One entry for each step of each run. States are augmented, and all are deviations."""

    run: np.ndarray
    x: np.ndarray  # the true state
    given: np.ndarray  # the state that the law was given
    u: np.ndarray
    late: np.ndarray  # the run has passed a bound before


class Runs(NamedTuple):
    """One entry for each run, and the `visits` of all."""

    cases: np.ndarray  # (runs, size): the numbers that decide a run, such as its start
    cost: np.ndarray
    peaks: np.ndarray  # (runs, bounds): the most by which each is passed, over its scale. Below 0 it is the room left
    offset: np.ndarray  # the largest error in the last steps, as a share of the range. It is 0 for a run that arrives
    diverged: np.ndarray  # or the controller gave no answer
    unsettled: np.ndarray  # it did not diverge, but did not arrive either
    at_rest: np.ndarray  # it no longer moves. If it is unsettled, it has an offset
    ends: np.ndarray  # (runs, 2, errors): the lowest and the highest of `ClosedLoop.errors` in the last steps
    last_cost: np.ndarray  # of one of those steps
    last: np.ndarray  # (runs, states): where it ends
    visits: Visits  # empty unless recorded

    @property
    def size(self) -> int:
        return len(self.cost)

    @property
    def overshoot(self) -> np.ndarray:
        return np.asarray(self.peaks.max(axis=1, initial=0))

    @property
    def violated(self) -> np.ndarray:
        return self.overshoot > VIOLATION

    @property
    def failed(self) -> np.ndarray:
        return np.asarray(self.violated | self.diverged | self.unsettled)

    def summary(self) -> tuple[float, float, float, float]:
        """`violating`, `overshoot`, `offset` and `diverged`, as `ScenarioMeasures` defines them."""
        if self.size == 0:
            return np.nan, np.nan, np.nan, np.nan
        overshoot, offset = (float(sizes[~self.diverged].max(initial=0)) for sizes in (self.overshoot, self.offset))
        return float(self.violated.mean()), overshoot, offset, float(self.diverged.mean())

    def take(self, which: np.ndarray | slice) -> "Runs":
        """Without their visits."""
        no_visits = Visits(*(column[:0] for column in self.visits))
        return Runs._make([*(column[which] for column in self[:-1]), no_visits])

    def join(self, other: "Runs") -> "Runs":
        later = other.visits._replace(run=other.visits.run + self.size)
        visits = Visits(*map(np.concatenate, zip(self.visits, later, strict=True)))
        return Runs._make([*map(np.concatenate, zip(self[:-1], other[:-1], strict=True)), visits])

    def worst_first(self) -> np.ndarray:
        """The indices of the runs. Cost, offset and each bound take turns, so that none hides behind another."""
        offset = self.offset if self.offset.any() else self.last_cost  # without an equilibrium, only that shows one
        harms = np.column_stack([self.cost, offset, self.peaks])
        ranks = np.argsort(np.argsort(-harms, axis=0, kind="stable"), axis=0)
        ranks[~self.unsettled, 1] = len(ranks)
        return np.lexsort((-self.overshoot, ranks.min(axis=1)))

    def lengths(self) -> np.ndarray:
        """(runs,): their recorded steps."""
        return np.bincount(self.visits.run, minlength=self.size)

    def path(self, run: int) -> np.ndarray:
        """(steps, states + inputs), of a recorded run."""
        own = self.visits.run == run
        return np.hstack([self.visits.x[own], self.visits.u[own]])


class ClosedLoop:
    """A law on the plant's true state, from many starts at once. `scenarios.WholeLoop` adds sensors and a filter.

    The methods get the indices `live` of the runs that go on, their true augmented states `x`, (live runs, states),
    and the number of the step, `time`. States and inputs are deviations.
    """

    window: int  # rest and offset are judged over so many last steps, so that an oscillation cannot hide at its zero
    allowed_offset = 0.0  # a run that lasts to the end is unsettled if its offset is above this

    def __init__(self, formulation: Formulation, law: Feedback, starts: np.ndarray, guard: Guard | None) -> None:
        self.formulation, self.law, self.guard = formulation, law, guard
        self.cases = self.x0 = starts
        self.constraints = formulation.model.rows
        self.window = _WINDOW if formulation.rests else _SHORT_WINDOW
        self.last_change = np.zeros(len(starts), int)  # the step from which nothing changes any more but the plant

    def control(self, live: np.ndarray, x: np.ndarray, time: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The true states with this step's references, the states that the law is given, and its inputs or NaN."""
        return x, x, self.law(x)

    def respond(self, live: np.ndarray, x: np.ndarray, u: np.ndarray, time: int) -> np.ndarray:
        """The plant's next states."""
        return self.formulation.step(x, u)

    def errors(self, live: np.ndarray, x: np.ndarray, time: int) -> np.ndarray:
        """(live runs, size): how far they are from their rest, or else from the sample box's middle, in ranges."""
        frame = self.formulation.frame
        return frame.errors(x - self.formulation.center) / (2 * self.formulation.half_width[frame.bounded])

    def has_arrived(self, x: np.ndarray) -> np.ndarray:
        """(rows,): at which of these states a run ends early. The guard's cost then stands for the rest of its way."""
        return self.formulation.settled(x, self.guard)


class Simulation:
    """Steps a closed loop, and keeps the scores. A run ends early if it arrives, diverges, or gets no input.

    With `stops_at_rest` a run also ends once it no longer moves. Each step that is left costs as its last did.
    """

    def __init__(self, loop: ClosedLoop, record: bool = False, stops_at_rest: bool = False) -> None:
        self._loop, self._formulation = loop, loop.formulation
        self._record, self._stops_at_rest = record, stops_at_rest
        self._time = self._planned_steps = 0
        self._x = loop.x0.copy()  # that of a run that has ended stays as it was
        self._live = np.flatnonzero(~loop.has_arrived(loop.x0))

        n_runs = len(loop.x0)
        self._cost = np.zeros(n_runs)
        self._peaks = np.full((n_runs, np.isfinite(loop.constraints.bounds).sum()), -np.inf)
        self._diverged = np.zeros(n_runs, bool)
        self._stopped_at = np.full(n_runs, np.inf)  # the step, for a run that stops at rest
        self._last_overshoot = np.zeros(n_runs)
        self._last_costs = np.zeros((loop.window, n_runs))
        none, no_states, no_inputs = self._live[:0], self._x[:0], np.empty((0, loop.formulation.n_inputs))
        self._last_errors = np.zeros((loop.window, n_runs, loop.errors(none, no_states, 0).shape[1]))
        self._visits = [Visits(none, no_states, no_states, no_inputs, late=self._diverged[:0])]

    def advance(self, steps: int) -> Self:
        """Take so many more steps, unless all runs end before."""
        self._planned_steps += steps
        while self._time < self._planned_steps and len(self._live):
            self._step()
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
        formulation, at_rest = self._formulation, self.at_rest()
        is_far = formulation.rests & (np.abs(self._x) > FAR * formulation.usual_size).any(axis=1)
        diverged = self._diverged | (~at_rest & (is_far | (self._last_overshoot > _ASTRAY)))
        offset = np.zeros(len(self._x))
        if formulation.rests:
            offset[self._live] = np.abs(self._last_errors[:, self._live]).max(axis=(0, 2), initial=0)
        last_cost = self._last_costs.mean(axis=0)
        cost = self._cost + last_cost * (self._planned_steps - self._stopped_at).clip(0)
        return Runs(
            cases=self._loop.cases,
            cost=np.where(diverged, np.inf, cost + formulation.remaining_cost(self._x, self._loop.guard)),
            peaks=self._peaks,
            offset=offset,
            diverged=diverged,
            unsettled=(offset > self._loop.allowed_offset) & ~diverged,
            at_rest=at_rest,
            ends=np.stack([self._last_errors.min(axis=0), self._last_errors.max(axis=0)], axis=1),
            last_cost=last_cost,
            last=self._x.copy(),
            visits=Visits(*map(np.concatenate, zip(*self._visits, strict=True))),
        )

    def _step(self) -> None:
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
        if self._stops_at_rest or time >= self._planned_steps - loop.window:
            self._last_costs[time % loop.window, live] = cost
            self._last_errors[time % loop.window, live] = loop.errors(live, after, time)
            self._last_overshoot[live] = passed.max(axis=1, initial=0)
        self._x[live] = after
        self._live = live[~loop.has_arrived(after)]

    def _stop_at_rest(self) -> None:
        live = self._live
        stops = self.at_rest()[live] & (self._time >= self._loop.last_change[live] + self._loop.window)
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
