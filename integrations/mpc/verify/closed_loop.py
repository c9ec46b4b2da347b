"""Runs of a controller on the plant, and how they compare with those of the exact one."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from ..problem.formulation import VIOLATION, Budget, Problem, uniform
from ..problem.guard import Guard
from ..problem.qp import Labels

Law = Callable[[np.ndarray], np.ndarray]

_DIVERGED = 100  # half-widths of the sample box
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
    steps: int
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
    problem: Problem, law: Law, starts: np.ndarray, guard: Guard | None, steps: int, record: bool = False
) -> Runs:
    """A run ends where `problem._settled` says, and its cost is completed from there."""
    model, rows = problem._model, problem._model.rows
    cost, overshoot, diverged = np.zeros(len(starts)), np.zeros(len(starts)), np.zeros(len(starts), bool)
    ends, active, x = starts.copy(), np.arange(len(starts)), starts
    visits, step = [Visits(active[:0], x[:0], np.empty((0, problem.n_inputs)), diverged[:0])], 0
    reach = _DIVERGED * np.maximum(problem._half_width, np.abs(model.sample_box).max(axis=0))
    while True:
        done = problem._settled(x, guard)
        ends[active[done]] = x[done]
        x, active = x[~done], active[~done]
        if step == steps or len(x) == 0:
            break
        u, step = law(x), step + 1
        if not (answered := np.isfinite(u).all(axis=1)).all():
            diverged[active[~answered]] = True
            x, u, active = x[answered], u[answered], active[answered]
        after, both = problem.step(x, u), np.hstack([x, u])
        visits += [Visits(active, x, u, overshoot[active] > VIOLATION)] if record else []
        cost[active] += np.einsum("ij,ij->i", both @ model.stage, both)
        near = (np.abs(after) < reach).all(axis=1)
        values = x @ rows.now.T + u @ rows.input.T + np.nan_to_num(after, posinf=1e100, neginf=-1e100) @ rows.after.T
        overshoot[active] = np.maximum(overshoot[active], problem._excess(values).max(axis=1, initial=0))
        diverged[active[~near]] = True
        x, active = after[near], active[near]
    ends[active] = x
    cost = np.where(diverged, np.inf, cost + problem._remaining_cost(ends, guard))
    unsettled = np.isin(np.arange(len(starts)), active)
    return Runs(cost, overshoot, diverged, unsettled, step, Visits(*map(np.concatenate, zip(*visits, strict=True))))


def feasible_starts(problem: Problem, count: int, rng: np.random.Generator) -> Labels:
    """Uniform over the states in the sample box at which the exact controller has an answer."""
    expert, box, found, drawn = problem._expert(), problem._model.sample_box, list[Labels](), 0
    while (have := sum(len(labels.x) for labels in found)) < count:
        if drawn >= 1000 + 100 * have:
            raise ValueError(
                f"sample_min and sample_max must hold feasible states, at least 1 %, but there was an answer at "
                f"{have} of {drawn:,} from {box.tolist()}: the feasible set is empty there, or too small"
            )
        size = min(count - have, 10 * have + 1000)
        labels, drawn = expert(uniform(box, size, rng), False), drawn + size
        found.append(labels.take(labels.solved))
    return Labels.join(found)


class Trial:
    """Fresh initial states, with the exact controller's runs from the first of them."""

    def __init__(self, problem: Problem, guard: Guard | None, budget: Budget, rng: np.random.Generator) -> None:
        self.problem, self.guard, self.budget = problem, guard, budget
        self.starts, recovering = feasible_starts(problem, budget.runs, rng), problem._expert(recover=True)
        self.exact_law: Law = lambda x: recovering(x, False).u
        self.exact = simulate(problem, self.exact_law, self.starts.x[: budget.exact_runs], guard, budget.steps, True)
        if self.exact.diverged.all():
            raise ValueError("the exact controller must bring the plant to 0, but all of its runs diverged or failed")
        self.steps = min(2 * self.exact.steps + 20, budget.steps)
        # What is known of the exact controller's run from each start: whether it was made, and how it failed.
        self._compared = np.zeros(len(self.starts.x), bool)
        self._exact_violated = self._compared.copy()
        self._exact_diverged = self._compared.copy()
        self._exact_unsettled = self._compared.copy()
        self._note(np.arange(len(self.exact.cost)), self.exact)
        self._targets = {0.0: self.starts}

    def run(self, law: Law, count: int | None = None, record: bool = False) -> Runs:
        return simulate(self.problem, law, self.starts.x[:count], self.guard, self.steps, record)

    def rmse(self, law: Law, tightening: float = 0.0) -> float:
        if tightening not in self._targets:
            labels = self.problem._expert(tightening)(self.starts.x, False)
            self._targets[tightening] = labels.take(labels.solved)
        x, u, _ = self._targets[tightening]
        return float(np.sqrt(np.mean(np.square((law(x) - u) / self.problem._input_range))))

    def measures(self, runs: Runs, rmse: float) -> Measures:
        count, violating, compared = len(runs.cost), int(runs.violated.sum()), np.flatnonzero(~self.exact.diverged)
        ours, theirs = float(runs.cost[compared].sum()), float(self.exact.cost[compared].sum())
        bound = 1.0 if violating == count else float(betaincinv(violating + 1, count - violating, 0.95))
        overshoot = float(runs.overshoot[~runs.diverged].max(initial=0))
        shares = violating / count, bound, overshoot, float(runs.diverged.mean()), float(runs.unsettled.mean())
        return Measures(count, rmse, ours / theirs - 1 if theirs else 0.0, *shares)

    def avoidable(self, law: Law, runs: Runs, max_violating: float | None = None) -> tuple[float, float]:
        """The shares of runs that violate, and that do not arrive, where the exact controller's do not fail so.

        A run is blamed only once it has been compared. For a verdict, pass `max_violating`: failed runs are then
        compared until none is left or a miss is certain. Without it the shares are estimated from a sample.
        """

        def violates_alone(which: np.ndarray) -> np.ndarray:
            return ~self._exact_violated[which]

        def is_lost_alone(which: np.ndarray) -> np.ndarray:
            lost = ~self._exact_diverged[which] & (runs.diverged[which] | ~self._exact_unsettled[which])
            slow = lost & runs.unsettled[which]  # the exact controller may have arrived in its last steps
            again = simulate(self.problem, law, self.starts.x[which[slow]], self.guard, 2 * self.steps)
            lost[slow] = again.unsettled | again.diverged
            return lost

        thorough = max_violating is not None
        allowed = int((max_violating or 0) * len(runs.cost))
        violating = self._blamed_share(runs.violated, violates_alone, allowed, thorough)
        lost = self._blamed_share(runs.diverged | runs.unsettled, is_lost_alone, 0, thorough)
        return violating, lost

    def _blamed_share(
        self, failed: np.ndarray, is_blamed: Callable[[np.ndarray], np.ndarray], allowed: int, thorough: bool
    ) -> float:
        """The share of all runs that have `failed` and are blamed for it. Those not compared count as the others."""
        suspects = np.flatnonzero(failed)
        batch = max(self.budget.exact_runs // 10, _FEWEST_COMPARED)
        compared = blamed = 0
        while compared < len(suspects) and blamed < max(allowed + 1, batch // 2):
            if not thorough and compared >= self.budget.exact_runs:
                break
            which = suspects[compared : 2 * compared + batch]
            new = which[~self._compared[which]]
            self._note(new, simulate(self.problem, self.exact_law, self.starts.x[new], self.guard, self.steps))
            compared += len(which)
            blamed += int(is_blamed(which).sum())
        return blamed / max(compared, 1) * len(suspects) / len(failed)

    def _note(self, which: np.ndarray, exact: Runs) -> None:
        self._compared[which] = True
        self._exact_violated[which] = exact.violated
        self._exact_diverged[which] = exact.diverged
        self._exact_unsettled[which] = exact.unsettled
