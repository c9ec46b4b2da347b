"""A trial: fresh cases, in which any law is run and compared with the exact controller.

A *case* is one row of numbers that decides a run, such as its start. A law's runs are cheap, so there are many. The
exact controller's are dear. It runs the first few cases, which give the costs, and others only where a law has failed.
No run of it is made twice, and none for which too few solves are left: the verdict then says what is not known.

A run is blamed for whatever it does worse than the exact controller's of the same case, however badly that does itself.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from ..problem.formulation import VIOLATION, Budget, Feedback, Formulation
from ..problem.model import FAR
from .runs import ClosedLoop, Runs, Simulation
from .verdict import MAX_OFFSET, ROUNDING, Faults, Tolerance, excess_cost, upper_confidence_bound

# How many runs of the exact controller are made beside those of a law that fail.
_FEWEST_COMPARED = 6  # at a time
_BATCH_GROWTH = 4
_AMPLE_COMPARED = 600  # so many show that under 0.5 % are to blame, even if all runs fail
_MOST_COMPARED = 50  # times the budget's
_MOST_COSTED = 8  # times the budget's, while the excess cost is in doubt

# Shares of the solves that a verdict may make. The others go to the runs that fail.
_COST_SOLVES = 0.4  # if any run fails
_SEARCH_SOLVES = 0.2  # at least

_SIMILAR_OFFSET = 1.1  # where the exact controller has an offset too, one within this factor of it is as good
_SAME_END = 0.01  # of the ranges: without an equilibrium, a run that ends so near the exact controller's is as good
_NEGLIGIBLE_COST = 1e-3  # of the cost's spread: about what an offset of 1 % of the ranges adds to a quadratic one

# The search for failures.
_GENERATIONS = 4
_MOST_PARENTS = 24
_CHILDREN = 12  # of each parent
_STEP_DECADES = (-2.5, 0)  # so many powers of 10, since a tree has leaves of many sizes


class Blame(NamedTuple):
    """What each run does worse than the exact controller's."""

    overshoot: np.ndarray  # the most by which it passes any bound farther. It is 0 for a run that diverges
    diverged: np.ndarray
    unsettled: np.ndarray
    offset: np.ndarray  # how far it ends from where it should, whether or not it is blamed for that


class Verdict(NamedTuple):
    faults: dict[str, Faults]  # in each group of the runs, and in the search, by name
    runs: Runs  # of random cases
    searched: Runs


class Trial(ABC):
    """A kind of trial draws its cases and closes its loop: see `starts.py` and `scenarios.py`."""

    group_names: tuple[str, ...]  # the cases come in so many groups of one size, each of which is judged by itself
    search_name: str  # of the runs that a search finds
    in_one_batch = False  # whether a batch of runs takes so long, however few they are, that all are compared at once
    verdict_has_cost: bool  # whether a verdict costs its runs. The first of each group must then be the trial's own
    rng: np.random.Generator  # of the whole distillation or check

    def __init__(self, formulation: Formulation, budget: Budget, cases: np.ndarray) -> None:
        self.formulation, self.budget, self.cases = formulation, budget, cases
        self.exact_law = formulation.exact_law()
        self._first_compared = max(budget.exact_runs // 10, _FEWEST_COMPARED)
        self._negligible_cost = 0.0 if formulation.rests else _NEGLIGIBLE_COST * formulation.cost_spread
        self._reach = self._dearest_rest = np.inf
        self.exact, self.steps = self._first_exact_runs()
        self._all_exact = self.exact.take(slice(None))
        self.known = {case.tobytes(): place for place, case in enumerate(self.exact.cases)}  # in `_all_exact`

        # Without an equilibrium, only these runs show how far out, and how dear, an end may be.
        kept = self.exact.take(~self.exact.diverged)
        self._reach = np.abs(kept.ends).max(axis=(0, 1), initial=0.5)  # the sample box reaches half of its range
        self._dearest_rest = max(kept.last_cost[kept.at_rest], default=np.inf)

    @abstractmethod
    def closed_loop(self, law: Feedback, cases: np.ndarray) -> ClosedLoop: ...

    @abstractmethod
    def _first_exact_runs(self) -> tuple[Runs, int]:
        """`exact`: its recorded runs of the first `cases`, if any. And `steps`: the most that any later run takes.

        Without an equilibrium, every run is costed over so many steps.
        """

    @abstractmethod
    def _run_many(self, law: Feedback) -> Runs:
        """Enough for a verdict."""

    def _run_moved(self, law: Feedback, cases: np.ndarray, moves: np.ndarray) -> Runs:
        """For a search. Each case moves toward another, so all values stay within their ranges."""
        return self.run(law, cases + moves)

    def run(self, law: Feedback, cases: np.ndarray | None = None, record: bool = False, steps: int = 0) -> Runs:
        """By default the trial's own cases, for its own number of steps."""
        loop = self.closed_loop(law, self.cases if cases is None else cases)
        stops_at_rest = law is self.exact_law and not self.formulation.rests
        runs = Simulation(loop, record, stops_at_rest).advance(steps or self.steps).result()
        if self.formulation.rests:
            return runs
        # A run that ends dearer than all of the exact controller's is only a suspect, until that is run beside it.
        diverged = runs.diverged | (~runs.at_rest & (np.abs(runs.ends) > FAR * self._reach).any(axis=(1, 2)))
        unsettled = ~diverged & (runs.last_cost > self._dearest_rest + self._negligible_cost)
        return runs._replace(cost=np.where(diverged, np.inf, runs.cost), diverged=diverged, unsettled=unsettled)

    def exact_in(self, cases: np.ndarray) -> tuple[np.ndarray, Runs]:
        """For which of the cases the exact controller's run can be afforded, (cases,), and those runs."""
        if len(new := cases[self._places(cases) < 0]):
            runs = self._exact_runs(new, self.steps)
            self.known |= {case.tobytes(): place for place, case in enumerate(runs.cases, self._all_exact.size)}
            self._all_exact = self._all_exact.join(runs)
        places = self._places(cases)
        return places >= 0, self._all_exact.take(places[places >= 0])

    def blame(self, own: Runs, exact: Runs | None) -> Blame:
        """Beside the `exact` controller's runs of the same cases. Where there is none, nothing is excused.

        Without an equilibrium, a run should end where the exact controller's rests, or where a step costs no more. So
        another turn of an angle is as good, and so is any value of a state that is free.
        """
        if exact is None:
            return Blame(np.where(own.diverged, 0, own.overshoot), own.diverged, own.unsettled.copy(), own.offset)
        if self.formulation.rests:
            offset = own.offset
            unsettled = own.unsettled & ~exact.diverged & (offset > _SIMILAR_OFFSET * exact.offset + MAX_OFFSET)
        else:
            distance = np.abs(own.ends - exact.ends.mean(axis=1, keepdims=True)).max(axis=(1, 2), initial=0)
            offset = np.where(exact.at_rest & ~exact.diverged & ~own.diverged, distance, 0)
            unsettled = (offset > _SAME_END) & (own.last_cost > exact.last_cost + self._negligible_cost)
        farther = (own.peaks - exact.peaks.clip(0)).max(axis=1, initial=0)
        is_infeasible = exact.diverged & np.isneginf(exact.peaks).all(axis=1)  # it had no first move
        overshoot = np.where(own.diverged | is_infeasible, 0, farther)
        return Blame(overshoot, own.diverged & ~exact.diverged, unsettled, offset)

    @abstractmethod
    def _sure_blame(self, law: Feedback, own: Runs, exact: Runs | None) -> Blame:
        """`blame`, but for what is only due to the length of the runs."""

    def groups(self, n_cases: int) -> dict[str, np.ndarray]:
        """By name, the indices of each group among so many cases."""
        return dict(zip(self.group_names, np.split(np.arange(n_cases), len(self.group_names)), strict=True))

    def first_excess_cost(self, runs: Runs, which: np.ndarray) -> tuple[float, float]:
        """`excess_cost` in the trial's own cases with these indices, as far as `exact` has them."""
        which = which[which < self.exact.size]
        return excess_cost(runs.cost[which], self.exact.cost[which])

    def faults(self, law: Feedback, runs: Runs, tolerance: Tolerance) -> dict[str, Faults]:
        """By group, in the law's `runs` of the trial's own cases. How sure the shares are is left to `verdict`."""
        faults = {}
        for name, which in self.groups(runs.size).items():
            found = self._compare(law, runs.take(which), tolerance, most=self.exact.size // len(self.group_names))
            cost, bound = self.first_excess_cost(runs, which)
            faults[name] = found._replace(excess_cost=cost, cost_bound=bound, violating_bound=0, unseen=0)
        return faults

    def verdict(self, law: Feedback, tolerance: Tolerance) -> Verdict:
        """The faults in many more cases, and in the worst that a search finds."""
        formulation, exact_runs = self.formulation, self.budget.exact_runs
        most = min(max(exact_runs, _AMPLE_COMPARED), _MOST_COMPARED * exact_runs)
        runs = self._run_many(law)

        faults: dict[str, Faults] = {}
        for name, which in self.groups(runs.size).items():
            group = runs.take(which)
            solves = formulation.solves_left / (len(self.group_names) - len(faults))
            with formulation.spending((1 - _SEARCH_SOLVES) * solves):
                with formulation.spending((_COST_SOLVES if group.failed.any() else 1) * solves):
                    cost, bound = self._excess_cost(group, tolerance) if self.verdict_has_cost else (0.0, 0.0)
                faults[name] = self._compare(law, group, tolerance, most)._replace(excess_cost=cost, cost_bound=bound)

        searched = self._search(law, runs)
        is_unchecked = formulation.has_law and formulation.solves_left < self.steps and searched.failed.any()
        found = self._compare(law, searched, tolerance, exact_runs)
        faults[self.search_name] = found.as_found()._replace(unseen=found.unseen if is_unchecked else 0)
        return Verdict(faults, runs, searched)

    def _search(self, law: Feedback, runs: Runs) -> Runs:
        """Runs near the worst of these, then near the worst of those, and so on. Returns the last.

        It finds failures that are too rare for random cases, with about as many runs as it was given, at most. A run
        that does not fail is the worse the more it costs, and the nearer it comes to a bound.
        """
        n_parents = min(math.ceil(runs.size / (_GENERATIONS * _CHILDREN)), _MOST_PARENTS)
        found = runs
        for _ in range(_GENERATIONS):
            worst = found.cases[found.worst_first()[:n_parents]]
            shares = 10 ** self.rng.uniform(*_STEP_DECADES, (_CHILDREN, len(worst)))  # of the way to a random case
            shares[0] = 0  # the parents themselves stay
            parents = np.tile(worst, (_CHILDREN, 1))
            moves = shares.reshape(-1, 1) * (self.rng.choice(runs.cases, len(parents)) - parents)
            found = self._run_moved(law, parents, moves)
        return found

    def _compare(self, law: Feedback, own: Runs, tolerance: Tolerance, most: int) -> Faults:
        """The faults of runs that were drawn at random, all but their cost.

        Of the runs that fail, the worst few are compared, and as many in their order. More follow in their order,
        until a miss is certain, the solves run out, or `most` have been compared.
        """
        has_law = self.formulation.has_law
        size = max(most, self._first_compared) if self.in_one_batch else self._first_compared
        if not has_law:
            size = own.size
        elif not self.formulation.rests:
            own = own._replace(unsettled=self._may_end_badly(own))
        suspects = np.flatnonzero(own.failed | (own.overshoot > tolerance.overshoot + ROUNDING))
        worst = suspects[own.take(suspects).worst_first()[:size]]

        blame = Blame(*(np.zeros(own.size, kind) for kind in (float, bool, bool, float)))
        is_compared = np.zeros(own.size, bool)
        batch = np.append(worst, np.setdiff1d(suspects[:size], worst))
        while len(new := batch[~is_compared[batch]]):
            is_afforded, exact = self.exact_in(own.cases[new]) if has_law else (np.ones(len(new), bool), None)
            new = new[is_afforded]
            is_compared[new] = True
            for column, values in zip(blame, self._sure_blame(law, own.take(new), exact), strict=True):
                column[new] = values
            is_miss = (
                (blame.diverged | blame.unsettled).any()
                or blame.overshoot.max() > tolerance.overshoot + ROUNDING
                or np.mean(blame.overshoot > VIOLATION) > tolerance.violating
            )
            if is_miss or not is_afforded.all():
                break
            size = min(_BATCH_GROWTH * size, most)
            batch = suspects[:size]
        return _faults(own, blame, judged=int(suspects[~is_compared[suspects]].min(initial=own.size)))

    def _may_end_badly(self, runs: Runs) -> np.ndarray:
        """(runs,): without an equilibrium, those that are worth comparing for where they end.

        The runs whose exact ones are known are compared at no cost. Those that pass show how dear a good end may be.
        """
        is_known = self._places(runs.cases) >= 0
        own, exact = runs.take(is_known), self.exact_in(runs.cases[is_known])[1]
        is_blamed = self.blame(own, exact).unsettled
        is_good = exact.at_rest & ~(is_blamed | exact.diverged | own.diverged)
        is_dearer = runs.last_cost > own.last_cost[is_good].max(initial=-np.inf) + self._negligible_cost
        may_end_badly = runs.unsettled & is_dearer
        may_end_badly[is_known] = is_blamed
        return np.asarray(may_end_badly)

    def _excess_cost(self, runs: Runs, tolerance: Tolerance) -> tuple[float, float]:
        """As `excess_cost`. The dearest runs count for themselves, and a sample of the others stands for the rest.

        Without an equilibrium exact runs are long, and so few that all go to the sample. A miss is then made sure of.
        """
        rests = self.formulation.rests
        dearest = np.argsort(np.where(runs.diverged, 0, -runs.cost), kind="stable")[: self._first_compared * rests]
        dearest = dearest[self.exact_in(runs.cases[dearest])[0]]
        others = np.delete(np.arange(runs.size), dearest)
        size = min(self.budget.exact_runs, len(self.cases) // len(self.group_names))
        while True:
            costed = np.append(dearest, others[:size])
            is_known, exact = self.exact_in(runs.cases[costed])
            weights = np.full(exact.size, len(others) / max(exact.size - len(dearest), 1))
            weights[: len(dearest)] = 1
            cost, bound = excess_cost(runs.cost[costed[is_known]], exact.cost, weights)
            is_in_doubt = (cost if rests else 2 * cost - bound) <= tolerance.excess_cost + ROUNDING < bound
            if not (is_in_doubt and is_known.all()) or size >= _MOST_COSTED * self.budget.exact_runs:
                return cost, bound
            size *= 2

    def _exact_runs(self, cases: np.ndarray, steps: int, record: bool = False) -> Runs:
        """Those of the first cases, as many as the solves that are left will pay for."""
        runs = self.run(self.exact_law, cases[:0], record, steps)
        while runs.size < len(cases) and (solves := self.formulation.solves_left) > 0:
            count = int(np.clip(solves / steps, 1, len(cases)))  # most need fewer steps, and leave enough for more
            more = self.run(self.exact_law, cases[runs.size :][:count], record, steps)
            if solves < steps and self.formulation.solves_left == 0:  # it was cut short
                break
            runs = runs.join(more)
        return runs

    def _places(self, cases: np.ndarray) -> np.ndarray:
        """(cases,): among the exact controller's runs, or -1."""
        return np.array([self.known.get(case.tobytes(), -1) for case in cases], int)


def _faults(own: Runs, blame: Blame, judged: int) -> Faults:
    """The first `judged` runs have no suspect left among them, and are a fair sample of the others."""

    def share(blamed: np.ndarray, failing: np.ndarray) -> float:
        """Of the runs that are `failing` in some way, as many are to blame as of the judged ones that are."""
        return float(max(blamed[:judged].sum() / max(failing[:judged].sum(), 1) * failing.mean(), blamed.mean()))

    violating = blame.overshoot > VIOLATION
    displaced = blame.unsettled & own.at_rest
    return Faults(
        violating=share(violating, own.violated),
        overshoot=float(blame.overshoot.max()),
        diverged=share(blame.diverged, own.diverged),
        restless=share(blame.unsettled & ~own.at_rest, own.unsettled & ~own.at_rest),
        displaced=share(displaced, own.unsettled & own.at_rest),
        offset=float(blame.offset[displaced].max(initial=0)),
        violating_bound=upper_confidence_bound(int(violating[:judged].sum()), judged) if own.peaks.size else 0.0,
        unseen=upper_confidence_bound(0, judged),
    )
