"""Runs from sampled states, in which the law gets the true state. Each ends when it arrives near the equilibrium."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..problem.formulation import Budget, Feedback, Formulation
from ..problem.guard import Guard
from ..problem.qp import Labels
from .runs import HUGE, ClosedLoop, Outcomes, Runs
from .trial import Trial, Verdict
from .verdict import ROUNDING, Blame, Faults, Tolerance, excess_cost, upper_confidence_bound

SAMPLED = "from sampled states"  # the name of these runs in a miss

_FIRST_DRAWS = 10_000  # of initial states, before the feasible set may be called too small
_DRAWS_PER_FEASIBLE = 1000  # so at least 0.1 % of the sample box must be feasible
_SPARE_STEPS = 20  # a run may take twice the steps of the exact controller's longest, and this many more
_VERDICT_RUNS = 3000  # at least, whatever the effort: they show a fault that comes once in 1,000, with 95 % confidence
_MOSTLY_FEASIBLE = 0.9  # of the sample box: then the solver is asked whether a start is feasible only if its run fails
_MOST_COSTED = 8  # times the budget's runs of the exact controller, while the excess cost is in doubt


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


class StateFeedback(ClosedLoop):
    """The law on the plant's true state. A run arrives where `Formulation.settled` says, given the `guard`."""

    window = 10
    allowed_offset = 0.0  # a run that has not arrived is unsettled

    def __init__(self, formulation: Formulation, law: Feedback, starts: np.ndarray, guard: Guard | None) -> None:
        self.formulation = formulation
        self.x0 = starts
        self.constraints = formulation.model.rows
        self._law = law
        self._guard = guard

    def control(self, live: np.ndarray, x: np.ndarray, time: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return x, x, self._law(x)

    def respond(self, live: np.ndarray, x: np.ndarray, u: np.ndarray, time: int) -> np.ndarray:
        return self.formulation.step(x, u)

    def errors(self, live: np.ndarray, x: np.ndarray, time: int) -> np.ndarray:
        frame = self.formulation.frame
        return frame.errors(x) / (2 * self.formulation.half_width[frame.bounded])

    def has_arrived(self, x: np.ndarray) -> np.ndarray:
        return self.formulation.settled(x, self._guard)

    def remaining_cost(self, x: np.ndarray) -> np.ndarray:
        return self.formulation.remaining_cost(x, self._guard)


class StartTrial(Trial):
    """Its cases are feasible states of the sample box.

    Args:
        judges_rest: whether a verdict counts the cost, and where runs end. Both are unfair to a controller whose
            estimator would make up for a wrong model, as these runs have none.

    Attributes:
        feasible_share: of the sample box, about.
    """

    group_names = (SAMPLED,)
    search_name = "in a search for the worst starts"

    def __init__(
        self,
        formulation: Formulation,
        guard: Guard | None,
        budget: Budget,
        rng: np.random.Generator,
        judges_rest: bool = True,
    ) -> None:
        self.guard = guard
        self.judges_rest = judges_rest
        starts, self.feasible_share = feasible_starts(formulation, budget.runs, rng)
        self._first_moves = starts
        self._solve = formulation.expert()
        super().__init__(formulation, budget, starts.x)

    def closed_loop(self, law: Feedback, cases: np.ndarray) -> ClosedLoop:
        return StateFeedback(self.formulation, law, cases, self.guard)

    def rmse(self, law: Feedback) -> float:
        """Of the first move, over the input range, against the exact controller."""
        exact = self._first_moves
        errors = (law(exact.x) - exact.u) / self.formulation.input_range
        return float(np.sqrt(np.mean(np.square(errors))))

    def measures(self, runs: Outcomes, rmse: float, cost: float | None = None) -> Measures:
        """The excess `cost` is by default that of the first runs, which must be those of the trial's own cases."""
        count = len(runs.cost)
        summary = runs.summary
        return Measures(
            runs=count,
            rmse=rmse,
            excess_cost=self.first_excess_cost(runs, np.arange(count))[0] if cost is None else cost,
            violating=summary.violating,
            violating_bound=upper_confidence_bound(int(runs.violated.sum()), count),
            overshoot=summary.overshoot,
            diverged=summary.diverged,
            unsettled=float(runs.unsettled.mean()),
        )

    def verdict(self, law: Feedback, tolerance: Tolerance, rng: np.random.Generator) -> Verdict:
        """With the cost too, if it `judges_rest`."""
        verdict = super().verdict(law, tolerance, rng)
        if self.judges_rest:
            cost, bound = self._excess_cost(verdict.cases, verdict.runs, tolerance)
            verdict.faults[SAMPLED] = verdict.faults[SAMPLED]._replace(excess_cost=cost, cost_bound=bound)
        return verdict

    def _first_exact_runs(self) -> tuple[Runs, int]:
        budget = self.budget
        exact = self.run(self.exact_law, self.cases[: budget.exact_runs], record=True, steps=budget.steps)
        if exact.diverged.all():
            raise ValueError("the exact controller must bring the plant to 0, but all of its runs diverged or failed")
        return exact, min(2 * exact.steps + _SPARE_STEPS, budget.steps)

    def _run_many(self, law: Feedback, rng: np.random.Generator) -> tuple[np.ndarray, Outcomes]:
        """The first are the trial's own."""
        missing = _VERDICT_RUNS - len(self.cases)
        if missing <= 0:
            more = self.cases[:0]
        elif self.feasible_share < _MOSTLY_FEASIBLE:
            more = feasible_starts(self.formulation, missing, rng)[0].x
        else:
            more = self.formulation.draw_starts(round(missing / self.feasible_share), rng)
        return self._run_feasible(law, np.vstack([self.cases, more]), n_known=len(self.cases))

    def _run_moved(
        self, law: Feedback, cases: np.ndarray, moves: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, Outcomes]:
        """Half of the moves are turned outward. References only move inward, where the plant can hold them."""
        model = self.formulation.model
        moves[rng.random(len(cases)) < 0.5, : model.n_errors] *= -1
        return self._run_feasible(law, (cases + moves).clip(*model.sample_box), n_known=0)

    def _run_feasible(self, law: Feedback, starts: np.ndarray, n_known: int) -> tuple[np.ndarray, Outcomes]:
        """The runs, but for those that go wrong from a start that is not feasible. The first `n_known` starts are."""
        runs = self.run(law, starts)
        doubtful = n_known + np.flatnonzero((runs.failed | (runs.overshoot > ROUNDING))[n_known:])
        kept = np.delete(np.arange(len(starts)), doubtful[~self._solve(starts[doubtful], False).solved])
        return starts[kept], runs.take(kept)

    def _compare(self, law: Feedback, cases: np.ndarray, runs: Outcomes, tolerance: Tolerance, most: int) -> Faults:
        if not self.judges_rest:
            runs = replace(runs, unsettled=np.zeros_like(runs.unsettled))
        return super()._compare(law, cases, runs, tolerance, most)

    def _blame(self, law: Feedback, cases: np.ndarray, own: Outcomes, exact: Outcomes) -> Blame:
        """The exact controller may have arrived in its last steps, so a run that is merely slow gets more time."""
        blame = Blame.of(own, exact)
        late = blame.unsettled | (own.unsettled & ~exact.unsettled & ~exact.diverged)
        longer = self.run(law, cases[late], steps=2 * self.steps)
        blame.unsettled[late] = longer.unsettled | longer.diverged
        return blame

    def _excess_cost(self, starts: np.ndarray, runs: Outcomes, tolerance: Tolerance) -> tuple[float, float]:
        """As `excess_cost`. The dearest runs count for themselves, and a sample of the others stands for the rest."""
        dearest = np.argsort(np.where(runs.diverged, 0, -runs.cost), kind="stable")[: self._first_compared]
        others = np.delete(np.arange(len(starts)), dearest)
        size = self.budget.exact_runs
        while True:
            drawn = others[:size]
            costed = np.append(dearest, drawn)
            weights = np.append(np.ones(len(dearest)), np.full(len(drawn), len(others) / len(drawn)))
            cost, bound = excess_cost(runs.cost[costed], self._exact_in(starts[costed]).cost, weights)
            if not cost <= tolerance.excess_cost + ROUNDING < bound or size >= _MOST_COSTED * self.budget.exact_runs:
                return cost, bound
            size *= 2


def feasible_starts(formulation: Formulation, count: int, rng: np.random.Generator) -> tuple[Labels, float]:
    """Uniform over the states in the sample box at which the exact controller has an answer; and their share of it."""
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
    if not formulation.has_hard_bounds:
        return np.ones(len(x), bool)
    model = formulation.model
    on_x, on_u = model.on_step(model.rows)
    largest_input = np.abs(model.u_bounds).max(axis=0).clip(max=HUGE)
    reach = np.abs(on_u) @ largest_input / formulation.scales
    return (formulation.excess(x @ on_x.T) <= reach + ROUNDING).all(axis=1)
