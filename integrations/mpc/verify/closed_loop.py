"""Runs of a controller on the plant, and how they compare with those of the exact one.

A run starts at one state, and ends when it arrives near the equilibrium, diverges, or has used up its steps.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from ..controller.safeguards import Safeguards
from ..problem.formulation import VIOLATION, Budget, Formulation
from ..problem.guard import Guard
from ..problem.loop import NO_SAFE_MOVE
from ..problem.model import FAR, Constraints
from ..problem.qp import Labels
from .verdict import ROUNDING, Faults, Tolerance

Feedback = Callable[[np.ndarray], np.ndarray]  # from states (rows, states) to inputs (rows, inputs)

AT_REST = 1e-4  # of the range: a run that moves less in its last steps has come to rest

_DIVERGED = 100  # a run has diverged once a state is this many times its usual size
_ASTRAY = 1  # or if it ends still moving, and beyond a bound by this much of its scale
_LAST_STEPS = 10  # in which a run that does not arrive shows whether it is at rest
_HUGE = 1e100  # stands in for an infinite state, as infinity times a constraint's 0 would be NaN
_CONFIDENCE = 0.95
_MOST_FLAGGED = 0.05  # of the starts: a shield that leaves out more excuses none
_FIRST_DRAWS = 10_000  # of initial states, before the feasible set may be called too small
_DRAWS_PER_FEASIBLE = 1000  # so at least 0.1 % of the sample box must be feasible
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
    at_rest: np.ndarray  # it is unsettled, but no longer moves: it has an offset
    offset: np.ndarray  # its largest error at the end, over that state's range in the sample box
    steps: int  # of the longest run
    visits: Visits  # empty unless recorded

    @property
    def violated(self) -> np.ndarray:
        return self.overshoot > VIOLATION

    @property
    def failed(self) -> np.ndarray:
        return self.violated | self.diverged | self.unsettled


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
    overshoot = np.zeros(len(starts))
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
            visits.append(Visits(active, x, u, late=overshoot[active] > VIOLATION))

        after = formulation.step(x, u)
        state_and_input = np.hstack([x, u])
        cost[active] += np.einsum("ij,ij->i", state_and_input @ model.stage, state_and_input)
        passed[active] = passed_by(formulation, model.rows, x, u, after)
        overshoot[active] = np.maximum(overshoot[active], passed[active])
        if step > steps - _LAST_STEPS:
            movement[active] += (np.abs(frame.errors(after) - frame.errors(x)) / ranges).max(axis=1)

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
        overshoot=overshoot,
        diverged=diverged,
        unsettled=unsettled & ~diverged,
        at_rest=at_rest,
        offset=(np.abs(frame.errors(ends)) / ranges).max(axis=1),
        steps=step,
        visits=Visits(*columns),
    )


def passed_by(
    formulation: Formulation, rows: Constraints, x: np.ndarray, u: np.ndarray, after: np.ndarray
) -> np.ndarray:
    """(runs,): the most by which the step from `x` to `after` passes a bound, over that bound's scale."""
    after = np.nan_to_num(after, posinf=_HUGE, neginf=-_HUGE)
    values = x @ rows.now.T + u @ rows.input.T + after @ rows.after.T
    return formulation.excess(values).max(axis=1, initial=0)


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
        feasible_share: of the sample box, about.
        exact_law: the exact controller, which passes its bounds as little as it can where it cannot keep them.
        exact: its recorded runs from the first `budget.exact_runs` states.
        steps: the most that any later run may take.
    """

    def __init__(self, formulation: Formulation, guard: Guard | None, budget: Budget, rng: np.random.Generator) -> None:
        self.formulation = formulation
        self.guard = guard
        self.budget = budget
        self.starts, self.feasible_share = _draw_feasible(formulation, budget.runs, rng)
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
        self._exact_overshoot = np.zeros(len(self.starts.x))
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
        return Measures(
            runs=count,
            rmse=rmse,
            excess_cost=self._excess_cost(runs),
            violating=violating / count,
            violating_bound=_upper_confidence_bound(violating, count),
            overshoot=float(runs.overshoot[~runs.diverged].max(initial=0)),
            diverged=float(runs.diverged.mean()),
            unsettled=float(runs.unsettled.mean()),
        )

    def faults(
        self, law: Feedback, runs: Runs, tolerance: Tolerance, thorough: bool, flagged: np.ndarray | None = None
    ) -> Faults:
        """How the `runs` of this law fail where the exact controller's do not fail so.

        A run is blamed only once it has been compared. For a verdict, be `thorough`: failed runs are then compared
        until none is left or a miss is certain. Otherwise the shares are estimated from a sample. The runs
        under the mask `flagged`, from `flagged_starts`, count in all but the size of a violation.
        """

        def violates_alone(which: np.ndarray) -> np.ndarray:
            return self._exact_overshoot[which] <= VIOLATION

        def diverges_alone(which: np.ndarray) -> np.ndarray:
            return ~self._exact_diverged[which]

        def is_unsettled_alone(which: np.ndarray) -> np.ndarray:
            alone = ~self._exact_diverged[which] & ~self._exact_unsettled[which]
            # The exact controller may have arrived in its last steps, so a run that is merely slow gets more time.
            longer = simulate(self.formulation, law, self.starts.x[which[alone]], self.guard, 2 * self.steps)
            alone[alone.copy()] = longer.unsettled | longer.diverged
            return alone

        sized = runs if flagged is None else runs._replace(overshoot=np.where(flagged, 0, runs.overshoot))
        allowed = int(tolerance.violating * len(runs.cost)) if thorough else 0
        return Faults(
            excess_cost=self._excess_cost(runs),
            violating=self._blamed_share(runs.violated, violates_alone, allowed, thorough),
            overshoot=self._blamed_overshoot(sized, tolerance, thorough),
            diverged=self._blamed_share(runs.diverged, diverges_alone, 0, thorough),
            restless=self._blamed_share(runs.unsettled & ~runs.at_rest, is_unsettled_alone, 0, thorough),
            displaced=self._blamed_share(runs.at_rest, is_unsettled_alone, 0, thorough),
            offset=float(runs.offset[runs.at_rest].max(initial=0)),
        )

    def flagged_starts(self, safeguards: Safeguards) -> np.ndarray:
        """(runs,): the starts outside the set of a proved shield, if they are few. The status warns of each at once.

        They lie on the very edge of the feasible set, where only an exact move keeps the bounds.
        """
        outside = safeguards.status(self.starts.x) == NO_SAFE_MOVE
        return outside & (outside.mean() <= _MOST_FLAGGED)

    def _excess_cost(self, runs: Runs) -> float:
        """Over the starts that the exact controller saves. From the others, it buys its cost with a hard bound."""
        saved = ~self.exact.diverged
        if self.formulation.can_tighten and not self.exact.failed.all():
            saved &= ~self.exact.violated
        costed = np.flatnonzero(saved)
        exact_cost = float(self.exact.cost[costed].sum())
        return float(runs.cost[costed].sum()) / exact_cost - 1 if exact_cost else 0.0

    def _blamed_overshoot(self, runs: Runs, tolerance: Tolerance, thorough: bool) -> float:
        """The most by which a run passes a bound farther than the exact controller's, where that does not violate.

        The runs are compared from the worst down, until no other can be worse, or matter to the tolerance.
        """
        least = min(VIOLATION, tolerance.overshoot + ROUNDING)
        suspects = np.flatnonzero((runs.overshoot > least) & ~runs.diverged)
        suspects = suspects[np.argsort(-runs.overshoot[suspects], kind="stable")]
        worst = 0.0
        for batch in self._compared_batches(suspects, thorough):
            exact = self._exact_overshoot[batch]
            saved = (exact <= VIOLATION) & ~self._exact_diverged[batch]
            worst = (runs.overshoot[batch] - exact)[saved].max(initial=worst)
            if worst + ROUNDING >= runs.overshoot[batch[-1]]:
                break
        return float(worst)

    def _blamed_share(
        self, failed: np.ndarray, is_blamed: Callable[[np.ndarray], np.ndarray], allowed: int, thorough: bool
    ) -> float:
        """The share of all runs that have `failed` and are blamed for it.

        The failed runs are compared in batches that grow, until more than `allowed` are blamed. Of those that are not
        compared, the same share is taken to be blamed.
        """
        suspects = np.flatnonzero(failed)
        enough_blamed = max(allowed + 1, self._first_batch // 2)  # the second keeps the share from resting on one run
        compared = 0
        blamed = 0
        for batch in self._compared_batches(suspects, thorough):
            compared += len(batch)
            blamed += int(is_blamed(batch).sum())
            if blamed >= enough_blamed:
                break
        return blamed / max(compared, 1) * len(suspects) / len(failed)

    @property
    def _first_batch(self) -> int:
        return max(self.budget.exact_runs // 10, _FEWEST_COMPARED)

    def _compared_batches(self, suspects: np.ndarray, thorough: bool) -> Iterator[np.ndarray]:
        """These runs in batches that grow, each once the exact controller has been run from its starts."""
        limit = len(suspects) if thorough else min(len(suspects), self.budget.exact_runs)
        compared = 0
        while compared < limit:
            batch = suspects[compared : 2 * compared + self._first_batch]
            new = batch[~self._compared[batch]]
            exact = simulate(self.formulation, self.exact_law, self.starts.x[new], self.guard, self.steps)
            self._note_exact_runs(new, exact)
            compared += len(batch)
            yield batch

    def _note_exact_runs(self, which: np.ndarray, exact: Runs) -> None:
        self._compared[which] = True
        self._exact_overshoot[which] = exact.overshoot
        self._exact_diverged[which] = exact.diverged
        self._exact_unsettled[which] = exact.unsettled
