"""Runs from sampled states, in which the law gets the true state. Each ends when it arrives near the equilibrium."""

from typing import NamedTuple

import numpy as np

from ..problem.formulation import Budget, Feedback, Formulation
from ..problem.guard import Guard
from ..problem.qp import Labels
from .runs import HUGE, ClosedLoop, Runs
from .trial import Blame, Trial
from .verdict import ROUNDING, Faults, Tolerance, upper_confidence_bound

SAMPLED = "from sampled states"  # the name of these runs in a miss

_FIRST_DRAWS = 10_000  # of initial states, before the feasible set may be called too small
_DRAWS_PER_FEASIBLE = 1000  # so at least 0.1 % of the sample box must be feasible
_SPARE_STEPS = 20  # a run may take twice the steps of the exact controller's longest, and this many more
_VERDICT_RUNS = 3000  # at least, whatever the effort: they show a fault that comes once in 1,000, with 95 % confidence
_MOSTLY_FEASIBLE = 0.9  # of the sample box: then the solver is asked whether a start is feasible only if its run fails
_FEASIBILITY_SOLVES = 0.25  # of those that are left: so many may go to the question which starts are feasible
_HOPELESS_DRAWS = 100  # if they run out after so many without an answer, the feasible set counts as too small


class Measures(NamedTuple):
    """A controller's results on runs from sampled initial states. All but `runs` are shares of 1, or NaN if not known.

    The states are uniform over the feasible part of the sample box, which must be at least 0.1 % of that box. The law
    gets the true state. Where exact MPC becomes infeasible on the way, it goes on by passing its bounds as little as it
    can, and the controller has learned that too.

    Attributes:
        runs: their number.
        rmse: of the first move against the exact controller's, over the input's range. For an input without bounds,
            that is the range which the exact controller uses. Without a `law` it is against the `log`.
        excess_cost: the summed cost over the exact controller's from the same states, less 1.
        violating: the runs that pass a constraint by more than 1 % of its *scale*. The scale is the constraint's
            half-width over the sample box, or the distance of its bound from the operating point if that is less.
            With a `cost`, it is half the distance between its bounds if that is less.
        violating_bound: with 95 % confidence, the true share of violating runs is below this.
        overshoot: the most by which a run that does not diverge passes a constraint, over its scale.
        diverged: the runs that grow to 100 times their usual size. A run that ends still moving counts too, if it is
            then at four times that size or past a bound by its whole scale.
        unsettled: the other runs that never arrive in the guard, because of an offset or a limit cycle. With a
            `cost`, they are those that end elsewhere than the exact controller's rest, and at a higher cost.
    """

    runs: int
    rmse: float
    excess_cost: float
    violating: float
    violating_bound: float
    overshoot: float
    diverged: float
    unsettled: float


class StartTrial(Trial):
    """Its cases are feasible states of the sample box, as far as there are solves to tell.

    Args:
        judges_rest: whether a verdict counts the cost, and where runs end. Both are unfair to a controller whose
            estimator would make up for a wrong model, as these runs have none.
    """

    group_names = (SAMPLED,)
    search_name = "in a search for the worst starts"
    feasible_share: float  # of the sample box, about

    def __init__(
        self,
        formulation: Formulation,
        guard: Guard | None,
        budget: Budget,
        rng: np.random.Generator,
        judges_rest: bool = True,
    ) -> None:
        self.guard, self.rng, self.verdict_has_cost = guard, rng, judges_rest
        with formulation.spending(_FEASIBILITY_SOLVES * formulation.solves_left):
            starts, self.feasible_share = feasible_starts(formulation, budget.runs, rng)
        cases = starts.x
        if self.feasible_share >= _MOSTLY_FEASIBLE:
            cases = np.vstack([cases, formulation.draw_starts(budget.runs - len(cases), rng)])
        self._first_moves = starts if formulation.has_law or formulation.log is None else formulation.log
        super().__init__(formulation, budget, cases)

    def closed_loop(self, law: Feedback, cases: np.ndarray) -> ClosedLoop:
        return ClosedLoop(self.formulation, law, cases, self.guard)

    def rmse(self, law: Feedback) -> float:
        """Of the first move, over the input range, against the exact controller or else the log. NaN without both."""
        exact = self._first_moves
        if len(exact.x) == 0:
            return np.nan
        errors = (law(exact.x) - exact.u) / self.formulation.input_range
        return float(np.sqrt(np.mean(np.square(errors))))

    def measures(self, runs: Runs, rmse: float) -> Measures:
        """The excess cost is that of the first runs, which must be those of the trial's own cases."""
        if runs.size == 0:
            return Measures(0, *[np.nan] * (len(Measures._fields) - 1))
        cost = self.first_excess_cost(runs, np.arange(runs.size))[0] if self.exact.size else np.nan
        violating, overshoot, _, diverged = runs.summary()
        bound = upper_confidence_bound(int(runs.violated.sum()), runs.size)
        return Measures(runs.size, rmse, cost, violating, bound, overshoot, diverged, float(runs.unsettled.mean()))

    def _first_exact_runs(self) -> tuple[Runs, int]:
        budget = self.budget
        exact = self._exact_runs(self.cases[: budget.exact_runs], budget.steps, record=True)
        if exact.diverged.sum() == budget.exact_runs:
            aim = "bring the plant to 0" if self.formulation.rests else "keep the plant near the sample box"
            raise ValueError(f"the exact controller must {aim}, but all of its runs diverged or failed")
        if exact.diverged.all():
            return exact, budget.steps
        steps = min(2 * int(exact.lengths().max()) + _SPARE_STEPS, budget.steps)
        if not self.formulation.rests:  # if that is fewer steps, all runs have stopped at rest before
            exact = exact._replace(cost=exact.cost - (budget.steps - steps) * exact.last_cost)
        return exact, steps

    def _run_many(self, law: Feedback) -> Runs:
        """The first are the trial's own. The sample ends before the first start whose feasibility stays in doubt."""
        formulation, rng = self.formulation, self.rng
        missing = max(_VERDICT_RUNS, self.budget.verdict_runs, len(self.cases)) - len(self.cases)
        if self.feasible_share >= _MOSTLY_FEASIBLE:
            more = formulation.draw_starts(round(missing / self.feasible_share), rng)
        elif formulation.solves_left == np.inf:
            more = feasible_starts(formulation, missing, rng)[0].x
        else:
            more = formulation.draw_starts(missing, rng)
        runs = self.run(law, np.vstack([self.cases, more]))
        doubtful = np.flatnonzero(self._may_be_infeasible(runs) & (np.arange(runs.size) >= len(self.cases)))
        infeasible, unchecked = self._infeasible(runs, doubtful, _FEASIBILITY_SOLVES)
        return runs.take(np.delete(np.arange(unchecked.min(initial=runs.size)), infeasible))

    def _run_moved(self, law: Feedback, cases: np.ndarray, moves: np.ndarray) -> Runs:
        """Half of the moves are turned outward. References only move inward, where the plant can hold them."""
        model = self.formulation.model
        moves[self.rng.random(len(cases)) < 0.5, : model.n_errors] *= -1
        runs = self.run(law, (cases + moves).clip(*model.sample_box))
        doubtful = np.flatnonzero(self._may_be_infeasible(runs) & moves.any(axis=1))
        worst_first = doubtful[runs.take(doubtful).worst_first()]
        infeasible, unchecked = self._infeasible(runs, worst_first, _FEASIBILITY_SOLVES**2)
        return runs.take(np.delete(np.arange(runs.size), np.append(infeasible, unchecked)))

    def _may_be_infeasible(self, runs: Runs) -> np.ndarray:
        """(runs,): those that go wrong. If solves are dear, a law that has never failed so far is not asked."""
        is_worth_asking = self.feasible_share < 1 or self.formulation.solves_left == np.inf
        return np.asarray((runs.failed | (runs.overshoot > ROUNDING)) & is_worth_asking)

    def _infeasible(self, runs: Runs, doubtful: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
        """Of the `doubtful` indices: those found infeasible, and those that this share of the solves leaves open."""
        checked, unchecked = np.split(doubtful, [int(min(share * self.formulation.solves_left, len(doubtful)))])
        return checked[~self.formulation.solve(runs.cases[checked]).solved], unchecked

    def _compare(self, law: Feedback, own: Runs, tolerance: Tolerance, most: int) -> Faults:
        return super()._compare(law, own._replace(unsettled=own.unsettled & self.verdict_has_cost), tolerance, most)

    def _sure_blame(self, law: Feedback, own: Runs, exact: Runs | None) -> Blame:
        """The exact controller may have arrived in its last steps, so a run that is merely slow gets more time."""
        blame = self.blame(own, exact)
        late = blame.unsettled.copy()
        if exact is not None and self.formulation.rests:
            late |= own.unsettled & ~exact.unsettled & ~exact.diverged
        longer = self.run(law, own.cases[late], steps=2 * self.steps)
        is_lost = longer.unsettled
        if exact is not None and not self.formulation.rests:
            is_lost = self.blame(longer, exact.take(late)).unsettled
        blame.unsettled[late] = is_lost | longer.diverged
        return blame


def feasible_starts(formulation: Formulation, count: int, rng: np.random.Generator) -> tuple[Labels, float]:
    """Uniform over the states in the sample box at which the exact controller has an answer; and their share of it.

    They are fewer than `count` if the solves run out. If too few were left to find any, the share is taken to be 1.
    """
    box = formulation.model.sample_box
    batches = [formulation.solve(box[:0])]
    drawn = found = 0
    while found < count and formulation.solves_left > 0 and drawn < _FIRST_DRAWS + _DRAWS_PER_FEASIBLE * found:
        wanted = (count - found) * (drawn + 1) // (found + 1)  # at the share that was feasible so far
        size = min(wanted, _FIRST_DRAWS + 10 * found)  # growing with the finds, so a hopeless box fails early
        states = formulation.draw_starts(int(min(size, formulation.solves_left)), rng)
        labels = formulation.solve(states[_may_be_feasible(formulation, states)])
        batches.append(labels.take(labels.solved))
        drawn += len(states)
        found += len(batches[-1].x)
    has_given_up = found < count and formulation.solves_left > 0
    if has_given_up or (found == 0 and drawn >= _HOPELESS_DRAWS):
        or_the_law = ", or law fails and returns None or NaN" if formulation.solves_left < np.inf else ""
        raise ValueError(
            f"sample_min and sample_max must hold feasible states, at least 0.1 %, but there was an answer at "
            f"{found} of {drawn:,} from {box.tolist()}: the feasible set is empty there, or too small{or_the_law}"
        )
    return Labels.join(batches).take(slice(count)), found / drawn if found else 1.0


def _may_be_feasible(formulation: Formulation, x: np.ndarray) -> np.ndarray:
    """(rows,): false where no input keeps some hard constraint even for one step. It saves calls of the solver."""
    if not formulation.has_hard_bounds:
        return np.ones(len(x), bool)
    model = formulation.model
    on_x, on_u = model.on_step(model.rows)
    largest_input = np.abs(model.u_bounds).max(axis=0).clip(max=HUGE)
    reach = np.abs(on_u) @ largest_input / formulation.scales
    return (formulation.excess(x @ on_x.T) <= reach + ROUNDING).all(axis=1)
