"""Runs of a controller on the plant, and how they compare with those of the exact one.

A run starts at one state, and ends when it arrives near the equilibrium, diverges, or has used up its steps.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from ..problem.formulation import VIOLATION, Budget, Formulation
from ..problem.guard import Guard
from ..problem.qp import Labels

Feedback = Callable[[np.ndarray], np.ndarray]  # from states (rows, states) to inputs (rows, inputs)

_DIVERGED = 100  # a run has diverged once a state is this many times as large as in the sample box
_HUGE = 1e100  # stands in for an infinite state, as infinity times a constraint's 0 would be NaN
_CONFIDENCE = 0.95
_FIRST_DRAWS = 1000  # of initial states, before the feasible set may be called too small
_DRAWS_PER_FEASIBLE = 100  # so at least 1 % of the sample box must be feasible
_SPARE_STEPS = 20  # a run may take twice the steps of the exact controller's longest, and this many more
_FEWEST_COMPARED = 6  # failed runs that are compared with the exact controller's at a time


class Visits(NamedTuple):
    """One entry for each step of each run."""

    run: np.ndarray
    x: np.ndarray
    u: np.ndarray
    late: np.ndarray  # the run has passed a bound before


class Runs(NamedTuple):
    """One entry for each initial state."""

    cost: np.ndarray
    overshoot: np.ndarray  # the most by which a bound is passed, over its scale
    diverged: np.ndarray  # or the controller gave no answer
    unsettled: np.ndarray  # it did not diverge, but did not arrive either
    steps: int  # of the longest run
    visits: Visits  # empty unless recorded

    @property
    def violated(self) -> np.ndarray:
        return self.overshoot > VIOLATION

    @property
    def failed(self) -> np.ndarray:
        return self.violated | self.diverged | self.unsettled


class Measures(NamedTuple):
    """A controller's results on sampled initial states. All but `runs` are shares of 1.

    Attributes:
        runs: their number.
        rmse: of the first move against the exact controller's, over the input range.
        excess_cost: the summed cost over the exact controller's from the same states, less 1.
        violating: the runs that pass a constraint by more than 1 % of its scale: its half-width over the sample box,
            or its limit if that is less.
        violating_bound: with 95 % confidence the true share is below this.
        overshoot: the most by which a run that does not diverge passes a constraint, over its scale.
        diverged: the runs that leave for good.
        unsettled: the other runs that never arrive: an offset, or a limit cycle.
    """

    runs: int
    rmse: float
    excess_cost: float
    violating: float
    violating_bound: float
    overshoot: float
    diverged: float
    unsettled: float


def simulate(
    formulation: Formulation, law: Feedback, starts: np.ndarray, guard: Guard | None, steps: int, record: bool = False
) -> Runs:
    """Run `law` on the plant from all `starts` (runs, states) at once, for at most `steps` steps.

    A run ends where `formulation.settled` says, and the cost of the rest of its way is added from there.
    """
    model = formulation.model
    farthest = _DIVERGED * np.maximum(formulation.half_width, np.abs(model.sample_box).max(axis=0))
    cost = np.zeros(len(starts))
    overshoot = np.zeros(len(starts))
    diverged = np.zeros(len(starts), bool)
    ends = starts.copy()

    active = np.arange(len(starts))  # the runs that go on; x has a row for each
    x = starts
    visits = [Visits(active[:0], x[:0], np.empty((0, formulation.n_inputs)), diverged[:0])]
    step = 0
    while True:
        arrived = formulation.settled(x, guard)
        ends[active[arrived]] = x[arrived]
        x = x[~arrived]
        active = active[~arrived]
        if step == steps or len(x) == 0:
            break
        step += 1

        u = law(x)
        answered = np.isfinite(u).all(axis=1)
        if not answered.all():
            diverged[active[~answered]] = True
            x = x[answered]
            u = u[answered]
            active = active[answered]
        if record:
            visits.append(Visits(active, x, u, late=overshoot[active] > VIOLATION))

        after = formulation.step(x, u)
        state_and_input = np.hstack([x, u])
        cost[active] += np.einsum("ij,ij->i", state_and_input @ model.stage, state_and_input)
        overshoot[active] = np.maximum(overshoot[active], _overshoot(formulation, x, u, after))

        near = (np.abs(after) < farthest).all(axis=1)
        diverged[active[~near]] = True
        x = after[near]
        active = active[near]

    ends[active] = x
    cost = np.where(diverged, np.inf, cost + formulation.remaining_cost(ends, guard))
    unsettled = np.isin(np.arange(len(starts)), active)
    columns = (np.concatenate(column) for column in zip(*visits, strict=True))
    return Runs(cost, overshoot, diverged, unsettled, step, Visits(*columns))


def _overshoot(formulation: Formulation, x: np.ndarray, u: np.ndarray, after: np.ndarray) -> np.ndarray:
    """(runs,): the most by which the step from `x` to `after` passes a bound, over that bound's scale."""
    constraints = formulation.model.rows
    after = np.nan_to_num(after, posinf=_HUGE, neginf=-_HUGE)
    values = x @ constraints.now.T + u @ constraints.input.T + after @ constraints.after.T
    return formulation.excess(values).max(axis=1, initial=0)


def feasible_starts(formulation: Formulation, count: int, rng: np.random.Generator) -> Labels:
    """Uniform over the states in the sample box at which the exact controller has an answer."""
    expert = formulation.expert()
    box = formulation.model.sample_box
    batches = []
    drawn = 0
    found = 0
    while found < count:
        if drawn >= _FIRST_DRAWS + _DRAWS_PER_FEASIBLE * found:
            raise ValueError(
                f"sample_min and sample_max must hold feasible states, at least 1 %, but there was an answer at "
                f"{found} of {drawn:,} from {box.tolist()}: the feasible set is empty there, or too small"
            )
        size = min(count - found, _FIRST_DRAWS + 10 * found)  # growing with the finds, so a hopeless box fails early
        labels = expert(formulation.draw_starts(size, rng), False)
        batches.append(labels.take(labels.solved))
        drawn += size
        found += len(batches[-1].x)
    return Labels.join(batches)


def _upper_confidence_bound(events: int, trials: int) -> float:
    """On the probability of an event, by Clopper and Pearson's one-sided interval."""
    if events == trials:
        return 1.0
    return float(betaincinv(events + 1, trials - events, _CONFIDENCE))


class Trial:
    """Fresh initial states, on which controllers are compared with the exact one.

    The exact controller is slow. It is run from the first few states, which give the costs, and from the others only
    where a controller has failed.

    Attributes:
        starts: the initial states, with the exact controller's first moves.
        exact_law: the exact controller, which passes its bounds as little as it can where it cannot keep them.
        exact: its recorded runs from the first `budget.exact_runs` states.
        steps: the most that any later run may take.
    """

    def __init__(self, formulation: Formulation, guard: Guard | None, budget: Budget, rng: np.random.Generator) -> None:
        self.formulation = formulation
        self.guard = guard
        self.budget = budget
        self.starts = feasible_starts(formulation, budget.runs, rng)
        self._first_moves = {0.0: self.starts}  # by tightening

        expert = formulation.expert(recover=True)
        self.exact_law: Feedback = lambda x: expert(x, False).u
        costed = self.starts.x[: budget.exact_runs]
        self.exact = simulate(formulation, self.exact_law, costed, guard, budget.steps, record=True)
        if self.exact.diverged.all():
            raise ValueError("the exact controller must bring the plant to 0, but all of its runs diverged or failed")
        self.steps = min(2 * self.exact.steps + _SPARE_STEPS, budget.steps)

        # What is known of the exact controller's run from each start: whether it was made, and how it failed.
        self._compared = np.zeros(len(self.starts.x), bool)
        self._exact_violated = self._compared.copy()
        self._exact_diverged = self._compared.copy()
        self._exact_unsettled = self._compared.copy()
        self._note_exact_runs(np.arange(len(costed)), self.exact)

    def run(self, law: Feedback, count: int | None = None, record: bool = False) -> Runs:
        """From the first `count` initial states, or from all."""
        return simulate(self.formulation, law, self.starts.x[:count], self.guard, self.steps, record)

    def rmse(self, law: Feedback, tightening: float = 0.0) -> float:
        """Of the first move, over the input range, against the exact controller with its state bounds so tightened."""
        if tightening not in self._first_moves:
            labels = self.formulation.expert(tightening)(self.starts.x, False)
            self._first_moves[tightening] = labels.take(labels.solved)
        exact = self._first_moves[tightening]
        errors = (law(exact.x) - exact.u) / self.formulation.input_range
        return float(np.sqrt(np.mean(np.square(errors))))

    def measures(self, runs: Runs, rmse: float) -> Measures:
        count = len(runs.cost)
        violating = int(runs.violated.sum())
        costed = np.flatnonzero(~self.exact.diverged)
        cost = float(runs.cost[costed].sum())
        exact_cost = float(self.exact.cost[costed].sum())
        return Measures(
            runs=count,
            rmse=rmse,
            excess_cost=cost / exact_cost - 1 if exact_cost else 0.0,
            violating=violating / count,
            violating_bound=_upper_confidence_bound(violating, count),
            overshoot=float(runs.overshoot[~runs.diverged].max(initial=0)),
            diverged=float(runs.diverged.mean()),
            unsettled=float(runs.unsettled.mean()),
        )

    def avoidable(self, law: Feedback, runs: Runs, max_violating: float | None = None) -> tuple[float, float]:
        """The shares of runs that violate, and that do not arrive, where the exact controller's do not fail so.

        A run is blamed only once it has been compared. For a verdict, pass `max_violating`: failed runs are then
        compared until none is left or a miss is certain. Without it the shares are estimated from a sample.
        """

        def violates_alone(which: np.ndarray) -> np.ndarray:
            return ~self._exact_violated[which]

        def is_lost_alone(which: np.ndarray) -> np.ndarray:
            exact_does_better = runs.diverged[which] | ~self._exact_unsettled[which]
            lost = ~self._exact_diverged[which] & exact_does_better
            # The exact controller may have arrived in its last steps, so a run that is merely slow gets more time.
            slow = lost & runs.unsettled[which]
            longer = simulate(self.formulation, law, self.starts.x[which[slow]], self.guard, 2 * self.steps)
            lost[slow] = longer.unsettled | longer.diverged
            return lost

        thorough = max_violating is not None
        allowed = int((max_violating or 0) * len(runs.cost))
        violating = self._blamed_share(runs.violated, violates_alone, allowed, thorough)
        lost = self._blamed_share(runs.diverged | runs.unsettled, is_lost_alone, 0, thorough)
        return violating, lost

    def _blamed_share(
        self, failed: np.ndarray, is_blamed: Callable[[np.ndarray], np.ndarray], allowed: int, thorough: bool
    ) -> float:
        """The share of all runs that have `failed` and are blamed for it.

        The failed runs are compared in batches that grow, until more than `allowed` are blamed. Of those that are not
        compared, the same share is taken to be blamed.
        """
        suspects = np.flatnonzero(failed)
        first_batch = max(self.budget.exact_runs // 10, _FEWEST_COMPARED)
        enough_blamed = max(allowed + 1, first_batch // 2)  # the second keeps the share from resting on one run
        compared = 0
        blamed = 0
        while compared < len(suspects) and blamed < enough_blamed:
            if not thorough and compared >= self.budget.exact_runs:
                break
            batch = suspects[compared : 2 * compared + first_batch]
            new = batch[~self._compared[batch]]
            exact = simulate(self.formulation, self.exact_law, self.starts.x[new], self.guard, self.steps)
            self._note_exact_runs(new, exact)
            compared += len(batch)
            blamed += int(is_blamed(batch).sum())
        return blamed / max(compared, 1) * len(suspects) / len(failed)

    def _note_exact_runs(self, which: np.ndarray, exact: Runs) -> None:
        self._compared[which] = True
        self._exact_violated[which] = exact.violated
        self._exact_diverged[which] = exact.diverged
        self._exact_unsettled[which] = exact.unsettled
