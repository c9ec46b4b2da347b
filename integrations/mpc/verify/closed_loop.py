"""Runs of a controller on the plant, and how they compare with those of the exact one.

A run starts at one state, and ends when it arrives near the equilibrium, diverges, or has used up its steps.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..problem.formulation import VIOLATION, Budget, Formulation
from ..problem.guard import Guard
from ..problem.model import FAR, Constraints
from ..problem.qp import Labels
from .comparison import Blame, Outcomes, compare, excess_cost, upper_confidence_bound
from .failure_search import as_found, search_failures
from .verdict import ROUNDING, Faults, Tolerance

Feedback = Callable[[np.ndarray], np.ndarray]  # from states (rows, states) to inputs (rows, inputs)

AT_REST = 1e-4  # of the range: a run that moves less in its last steps has come to rest

_DIVERGED = 100  # a run has diverged once a state is this many times its usual size
_ASTRAY = 1  # or if it ends still moving, and beyond a bound by this much of its scale
_LAST_STEPS = 10  # in which a run that does not arrive shows whether it is at rest
_HUGE = 1e100  # stands in for an infinite state, as infinity times a constraint's 0 would be NaN
_FIRST_DRAWS = 10_000  # of initial states, before the feasible set may be called too small
_DRAWS_PER_FEASIBLE = 1000  # so at least 0.1 % of the sample box must be feasible
_SPARE_STEPS = 20  # a run may take twice the steps of the exact controller's longest, and this many more
_VERDICT_RUNS = 3000  # at least, whatever the effort: they show a fault that comes once in 1,000, with 95 % confidence
_MOSTLY_FEASIBLE = 0.9  # of the sample box: then the solver is asked whether a start is feasible only if its run fails

# How many runs of the exact controller are made beside the controller's.
_FEWEST_COMPARED = 6  # at a time
_AMPLE_COMPARED = 600  # so many show that under 0.5 % are to blame, even if all runs fail
_MOST_COMPARED = 50  # times the budget's, beside runs that fail
_MOST_COSTED = 8  # times the budget's, while the excess cost is in doubt


class Visits(NamedTuple):
    """One entry for each step of each run."""

    run: np.ndarray
    x: np.ndarray
    u: np.ndarray
    late: np.ndarray  # the run has passed a bound before


@dataclass(frozen=True)
class Runs(Outcomes):
    """From initial states. The offset of a run that arrives is 0."""

    steps: int  # of the longest run
    visits: Visits  # empty unless recorded


class Measures(NamedTuple):
    """A controller's results on runs from sampled initial states. All but `runs` are shares of 1.

    The states are uniform over the feasible part of the sample box, which must be at least 0.1 % of that box. The law
    gets the true state. Where exact MPC becomes infeasible on the way, it goes on by passing its bounds as little as it
    can, and the controller has learned that too.

    Attributes:
        runs: their number.
        rmse: of the first move against the exact controller's, over the input's range. For an input without bounds,
            that is the range which the exact controller uses.
        excess_cost: the summed cost over the exact controller's from the same states, less 1.
        violating: the runs that pass a constraint by more than 1 % of its *scale*. The scale is the constraint's
            half-width over the sample box, or the distance of its bound from the operating point if that is less.
        violating_bound: with 95 % confidence, the true share of violating runs is below this.
        overshoot: the most by which a run that does not diverge passes a constraint, over its scale.
        diverged: the runs that grow to 100 times their usual size. A run that ends still moving counts too, if it is
            then at four times that size or past a bound by its whole scale.
        unsettled: the other runs that never arrive in the guard, because of an offset or a limit cycle.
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
    cost = np.zeros(len(starts))
    peaks = no_peaks(model.rows, len(starts))
    offset = np.zeros(len(starts))
    diverged = np.zeros(len(starts), bool)
    ends = starts.copy()
    frame = formulation.frame
    ranges = 2 * formulation.half_width[frame.bounded]
    passed = np.zeros(len(starts))  # the overshoot of the latest step
    movement = np.zeros(len(starts))  # summed over the last steps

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
            visits.append(Visits(active, x, u, late=(peaks[active] > VIOLATION).any(axis=1)))

        after = formulation.step(x, u)
        state_and_input = np.hstack([x, u])
        cost[active] += np.einsum("ij,ij->i", state_and_input @ model.stage, state_and_input)
        beyond = passed_by(formulation, model.rows, x, u, after)
        peaks[active] = np.maximum(peaks[active], beyond)
        if step > steps - _LAST_STEPS:
            errors = frame.errors(after) / ranges
            passed[active] = beyond.max(axis=1, initial=0)
            movement[active] += np.abs(errors - frame.errors(x) / ranges).max(axis=1)
            offset[active] = np.maximum(offset[active], np.abs(errors).max(axis=1))

        near = ~has_left(formulation, after)
        diverged[active[~near]] = True
        x = after[near]
        active = active[near]

    ends[active] = x
    unsettled = np.isin(np.arange(len(starts)), active)
    at_rest = unsettled & (movement < AT_REST)
    diverged |= unsettled & ~at_rest & is_astray(formulation, ends, passed)
    columns = (np.concatenate(column) for column in zip(*visits, strict=True))
    return Runs(
        cost=np.where(diverged, np.inf, cost + formulation.remaining_cost(ends, guard)),
        peaks=peaks,
        diverged=diverged,
        unsettled=unsettled & ~diverged,
        at_rest=at_rest,
        offset=np.where(unsettled, offset, 0),
        steps=step,
        visits=Visits(*columns),
    )


def no_peaks(rows: Constraints, n_runs: int) -> np.ndarray:
    """`Outcomes.peaks` before the first step."""
    return np.full((n_runs, np.isfinite(rows.bounds).sum()), -np.inf)


def passed_by(
    formulation: Formulation, rows: Constraints, x: np.ndarray, u: np.ndarray, after: np.ndarray
) -> np.ndarray:
    """(runs, bounds): by how much of its scale the step from `x` to `after` passes each finite bound."""
    after = np.nan_to_num(after, posinf=_HUGE, neginf=-_HUGE)
    values = x @ rows.now.T + u @ rows.input.T + after @ rows.after.T
    row, is_upper = np.nonzero(np.isfinite(rows.bounds))
    return np.asarray((values[:, row] - rows.bounds[row, is_upper]) * (2 * is_upper - 1) / formulation.scales[row])


def has_left(formulation: Formulation, x: np.ndarray) -> np.ndarray:
    """(runs,): which of the states (runs, states) are so far out, or not finite, that their runs end there."""
    return ~(np.abs(x) < _DIVERGED * formulation.usual_size).all(axis=1)


def is_astray(formulation: Formulation, x: np.ndarray, passed: np.ndarray) -> np.ndarray:
    """(runs,): which runs that end at `x`, after a step with the overshoot `passed`, are on their way out."""
    return (passed > _ASTRAY) | (np.abs(x) > FAR * formulation.usual_size).any(axis=1)


def feasible_starts(formulation: Formulation, count: int, rng: np.random.Generator) -> Labels:
    """Uniform over the states in the sample box at which the exact controller has an answer."""
    return _draw_feasible(formulation, count, rng)[0]


def _draw_feasible(formulation: Formulation, count: int, rng: np.random.Generator) -> tuple[Labels, float]:
    """`feasible_starts`, and the share of the draws that were feasible."""
    expert = formulation.expert()
    box = formulation.model.sample_box
    batches = []
    drawn = 0
    found = 0
    while found < count:
        if drawn >= _FIRST_DRAWS + _DRAWS_PER_FEASIBLE * found:
            raise ValueError(
                f"sample_min and sample_max must hold feasible states, at least 0.1 %, but there was an answer at "
                f"{found} of {drawn:,} from {box.tolist()}: the feasible set is empty there, or too small"
            )
        wanted = (count - found) * (drawn + 1) // (found + 1)  # at the share that was feasible so far
        size = min(wanted, _FIRST_DRAWS + 10 * found)  # growing with the finds, so a hopeless box fails early
        states = formulation.draw_starts(size, rng)
        labels = expert(states[_may_be_feasible(formulation, states)], False)
        batches.append(labels.take(labels.solved))
        drawn += size
        found += len(batches[-1].x)
    return Labels.join(batches).take(slice(count)), found / drawn


def _may_be_feasible(formulation: Formulation, x: np.ndarray) -> np.ndarray:
    """(rows,): false where no input keeps some hard constraint even for one step. It saves calls of the solver."""
    if not formulation.can_tighten:
        return np.ones(len(x), bool)
    model = formulation.model
    on_x, on_u = model.on_step(model.rows)
    largest_input = np.abs(model.u_bounds).max(axis=0).clip(max=_HUGE)
    reach = np.abs(on_u) @ largest_input / formulation.scales
    return (formulation.excess(x @ on_x.T) <= reach + ROUNDING).all(axis=1)


class Trial:
    """Fresh initial states, on which controllers are compared with the exact one.

    The exact controller is slow. It is run from the first few states, which give the costs, and from the others only
    where a controller has failed. No run of it is made twice.

    Args:
        judges_rest: whether a verdict counts the cost, and where runs end. Both are unfair to a controller whose
            estimator would make up for a wrong model, as these runs have none.

    Attributes:
        starts: the initial states, with the exact controller's first moves.
        feasible_share: of the sample box, about.
        exact_law: the exact controller, which passes its bounds as little as it can where it cannot keep them.
        exact: its recorded runs from the first `budget.exact_runs` states.
        steps: the most that any later run may take.
        first_compared, most_compared: the numbers of exact runs for `compare`, in a verdict.
    """

    def __init__(
        self,
        formulation: Formulation,
        guard: Guard | None,
        budget: Budget,
        rng: np.random.Generator,
        judges_rest: bool = True,
    ) -> None:
        self.formulation = formulation
        self.guard = guard
        self.budget = budget
        self.judges_rest = judges_rest
        self.starts, self.feasible_share = _draw_feasible(formulation, budget.runs, rng)
        self._first_moves = {0.0: self.starts}  # by tightening

        expert = formulation.expert(recover=True)
        self.exact_law: Feedback = lambda x: expert(x, False).u
        costed = self.starts.x[: budget.exact_runs]
        self.exact = simulate(formulation, self.exact_law, costed, guard, budget.steps, record=True)
        if self.exact.diverged.all():
            raise ValueError("the exact controller must bring the plant to 0, but all of its runs diverged or failed")
        self.steps = min(2 * self.exact.steps + _SPARE_STEPS, budget.steps)

        self.first_compared = max(budget.exact_runs // 10, _FEWEST_COMPARED)
        self.most_compared = min(max(budget.exact_runs, _AMPLE_COMPARED), _MOST_COMPARED * budget.exact_runs)

        self._solve = formulation.expert()
        self._known: dict[bytes, tuple[np.ndarray, ...]] = {}  # by its start, the `Outcomes` of an exact run
        self._remember(costed, self.exact)

    def run(self, law: Feedback, starts: np.ndarray | None = None, record: bool = False) -> Runs:
        """From these `starts`, or from the trial's."""
        starts = self.starts.x if starts is None else starts
        return simulate(self.formulation, law, starts, self.guard, self.steps, record)

    def run_many(self, law: Feedback, rng: np.random.Generator) -> tuple[np.ndarray, Outcomes]:
        """Enough starts for a verdict, of which the first are the trial's, and the runs from them."""
        missing = _VERDICT_RUNS - len(self.starts.x)
        if missing <= 0:
            more = self.starts.x[:0]
        elif self.feasible_share < _MOSTLY_FEASIBLE:
            more = feasible_starts(self.formulation, missing, rng).x
        else:
            more = self.formulation.draw_starts(round(missing / self.feasible_share), rng)
        return self._run_feasible(law, np.vstack([self.starts.x, more]), n_known=len(self.starts.x))

    def search(
        self, law: Feedback, starts: np.ndarray, runs: Outcomes, rng: np.random.Generator
    ) -> tuple[np.ndarray, Outcomes]:
        """The worst starts in the sample box that a search finds, which begins with these, and the runs from them."""
        model = self.formulation.model

        def vary(x: np.ndarray, parents: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, Outcomes]:
            moves = steps[:, None] * (rng.choice(starts, len(parents)) - x[parents])
            outward = rng.random(len(parents)) < 0.5
            moves[outward, : model.n_errors] *= -1  # references only move inward, where the plant can hold them
            return self._run_feasible(law, (x[parents] + moves).clip(*model.sample_box), n_known=0)

        return search_failures(starts, runs, vary, rng)

    def rmse(self, law: Feedback, tightening: float = 0.0) -> float:
        """Of the first move, over the input range, against the exact controller with its state bounds so tightened."""
        if tightening not in self._first_moves:
            labels = self.formulation.expert(tightening)(self.starts.x, False)
            self._first_moves[tightening] = labels.take(labels.solved)
        exact = self._first_moves[tightening]
        errors = (law(exact.x) - exact.u) / self.formulation.input_range
        return float(np.sqrt(np.mean(np.square(errors))))

    def measures(self, runs: Outcomes, rmse: float, cost: float | None = None) -> Measures:
        """The excess `cost` is by default that of the first runs."""
        count = len(runs.cost)
        violating = int(runs.violated.sum())
        return Measures(
            runs=count,
            rmse=rmse,
            excess_cost=self._first_excess_cost(runs) if cost is None else cost,
            violating=violating / count,
            violating_bound=upper_confidence_bound(violating, count),
            overshoot=float(runs.overshoot[~runs.diverged].max(initial=0)),
            diverged=float(runs.diverged.mean()),
            unsettled=float(runs.unsettled.mean()),
        )

    def faults(self, law: Feedback, tolerance: Tolerance) -> Faults:
        """An estimate from the trial's own starts, by which to choose among controllers."""
        runs = self.run(law)
        faults = self._compare(law, self.starts.x, runs, tolerance, self.budget.exact_runs)
        return faults._replace(excess_cost=self._first_excess_cost(runs))

    def verdict(
        self, law: Feedback, starts: np.ndarray, runs: Outcomes, tolerance: Tolerance, rng: np.random.Generator
    ) -> tuple[Faults, Faults]:
        """The faults of the runs from `run_many`, and those that a search finds."""
        sampled = self._compare(law, starts, runs, tolerance, self.most_compared)
        if self.judges_rest:
            cost, cost_bound = self._excess_cost(starts, runs, tolerance)
            sampled = sampled._replace(excess_cost=cost, cost_bound=cost_bound)
        searched = self._compare(law, *self.search(law, starts, runs, rng), tolerance, self.budget.exact_runs)
        return sampled, as_found(searched)

    def _run_feasible(self, law: Feedback, starts: np.ndarray, n_known: int) -> tuple[np.ndarray, Outcomes]:
        """The runs, but for those that go wrong from a start that is not feasible. The first `n_known` starts are."""
        runs = self.run(law, starts)
        doubtful = n_known + np.flatnonzero((runs.failed | (runs.overshoot > ROUNDING))[n_known:])
        kept = np.delete(np.arange(len(starts)), doubtful[~self._solve(starts[doubtful], False).solved])
        return starts[kept], runs.take(kept)

    def _compare(self, law: Feedback, starts: np.ndarray, runs: Outcomes, tolerance: Tolerance, most: int) -> Faults:
        if not self.judges_rest:
            runs = replace(runs, unsettled=np.zeros_like(runs.unsettled))

        def blame_of(which: np.ndarray) -> Blame:
            own = runs.take(which)
            exact = self._exact_from(starts[which])
            blame = Blame.of(own, exact)
            # The exact controller may have arrived in its last steps, so a run that is merely slow gets more time.
            late = blame.unsettled | (own.unsettled & ~exact.unsettled & ~exact.diverged)
            longer = simulate(self.formulation, law, starts[which[late]], self.guard, 2 * self.steps)
            blame.unsettled[late] = longer.unsettled | longer.diverged
            return blame

        return compare(runs, blame_of, tolerance, self.first_compared, most)

    def _first_excess_cost(self, runs: Outcomes) -> float:
        return excess_cost(runs.cost[: len(self.exact.cost)], self.exact.cost)[0]

    def _excess_cost(self, starts: np.ndarray, runs: Outcomes, tolerance: Tolerance) -> tuple[float, float]:
        """As `excess_cost`. The dearest runs count for themselves, and a sample of the others stands for the rest."""
        dearest = np.argsort(np.where(runs.diverged, 0, -runs.cost), kind="stable")[: self.first_compared]
        others = np.delete(np.arange(len(starts)), dearest)
        size = self.budget.exact_runs
        while True:
            drawn = others[:size]
            costed = np.append(dearest, drawn)
            weights = np.append(np.ones(len(dearest)), np.full(len(drawn), len(others) / len(drawn)))
            cost, bound = excess_cost(runs.cost[costed], self._exact_from(starts[costed]).cost, weights)
            if not cost <= tolerance.excess_cost + ROUNDING < bound or size >= _MOST_COSTED * self.budget.exact_runs:
                return cost, bound
            size *= 2

    def _exact_from(self, starts: np.ndarray) -> Outcomes:
        new = starts[[start.tobytes() not in self._known for start in starts]]
        self._remember(new, self.run(self.exact_law, new))
        rows = [self._known[start.tobytes()] for start in starts]
        return Outcomes(*(np.array(column) for column in zip(*rows, strict=True)))

    def _remember(self, starts: np.ndarray, exact: Outcomes) -> None:
        rows = zip(*exact.columns(), strict=True)
        self._known.update(zip((start.tobytes() for start in starts), rows, strict=True))
