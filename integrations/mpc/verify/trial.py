"""A trial: fresh cases, in which any law is run and compared with the exact controller.

A *case* is one row of numbers that decides a run, such as its start. A law's runs are cheap, so there are many. The
exact controller's are dear. It runs the first few cases, which give the costs, and others only where a law has failed.
No run of it is made twice, and none for which too few solves are left: the verdict then says what is not known.

A kind of trial draws its cases and says how its loop is closed: see `starts.py` and `scenarios.py`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..problem.formulation import Budget, Feedback, Formulation
from ..problem.model import FAR
from .runs import ClosedLoop, Outcomes, Runs, Simulation
from .verdict import ROUNDING, Blame, Faults, Tolerance, compare, excess_cost

# How many runs of the exact controller are made beside those of a law that fail.
_FEWEST_COMPARED = 6  # at a time
_AMPLE_COMPARED = 600  # so many show that under 0.5 % are to blame, even if all runs fail
_MOST_COMPARED = 50  # times the budget's

_MOST_COSTED = 8  # times the budget's, while the excess cost is in doubt

# Shares of the solves that a verdict may make. The others go to the runs that fail.
_COST_SOLVES = 0.4  # if any run fails
_SEARCH_SOLVES = 0.2  # at least

_NEGLIGIBLE_COST = 1e-3  # of the cost's spread: about what an offset of 1 % of the ranges adds to a quadratic one

# The search for failures.
_GENERATIONS = 4
_MOST_PARENTS = 24
_CHILDREN = 12  # of each parent
_STEP_DECADES = (-2.5, 0)  # so many powers of 10, since a tree has leaves of many sizes


class Verdict(NamedTuple):
    """The many runs that a verdict rests on, and the faults in each group of them and in a search, by name."""

    cases: np.ndarray
    runs: Outcomes
    faults: dict[str, Faults]
    searched_cases: np.ndarray
    searched_runs: Outcomes


class Trial(ABC):
    """Its constructor makes the exact controller's first runs.

    Attributes:
        cases: (cases, size).
        group_names: the cases come in so many groups of one size, each of which is judged by itself.
        search_name: the name of the runs that a search finds.
        in_one_batch: whether a batch of runs takes so long, however few they are, that all are compared at once.
        verdict_has_cost: whether a verdict costs its runs. The first of each group must then be the trial's own.
        exact: the exact controller's recorded runs, of the first cases. There may be none.
        steps: the most that any later run takes. Without an equilibrium, every run is costed over so many.
    """

    group_names: tuple[str, ...]
    search_name: str
    in_one_batch = False
    verdict_has_cost = False

    def __init__(self, formulation: Formulation, budget: Budget, cases: np.ndarray) -> None:
        self.formulation = formulation
        self.budget = budget
        self.cases = cases
        self.exact_law = formulation.exact_law()
        self._dearest_rest = np.inf
        self._reach: np.ndarray | float = np.inf
        self.exact, self.steps = self._first_exact_runs()
        if not formulation.rests:
            self._learn_where_runs_end()

        self._first_compared = max(budget.exact_runs // 10, _FEWEST_COMPARED)
        self._known: dict[bytes, tuple[np.ndarray, ...]] = {}  # by its case, the `Outcomes` of an exact run
        self._remember(cases[: len(self.exact.cost)], self.exact)

    @abstractmethod
    def closed_loop(self, law: Feedback, cases: np.ndarray) -> ClosedLoop: ...

    @abstractmethod
    def _first_exact_runs(self) -> tuple[Runs, int]:
        """The attributes `exact` and `steps`."""

    @abstractmethod
    def _run_many(self, law: Feedback, rng: np.random.Generator) -> tuple[np.ndarray, Outcomes]:
        """Enough cases for a verdict, and their runs."""

    @abstractmethod
    def _run_moved(
        self, law: Feedback, cases: np.ndarray, moves: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, Outcomes]:
        """The cases that these `moves` lead to, as far as they are feasible, and their runs."""

    @abstractmethod
    def _blame(self, law: Feedback, cases: np.ndarray, own: Outcomes, exact: Outcomes | None) -> Blame:
        """`plain_blame`, but for what is only due to the length of the runs."""

    def run(
        self, law: Feedback, cases: np.ndarray | None = None, record: bool = False, steps: int | None = None
    ) -> Runs:
        """By default the trial's own cases, for its own number of steps."""
        loop = self.closed_loop(law, self.cases if cases is None else cases)
        stops_at_rest = law is self.exact_law and not self.formulation.rests
        runs = Simulation(loop, record, stops_at_rest).advance(steps or self.steps).result()
        if self.formulation.rests:
            return runs
        # A run that ends dearer than all of the exact controller's is only a suspect, until that is run beside it.
        diverged = runs.diverged | (~runs.at_rest & (np.abs(runs.ends) > FAR * self._reach).any(axis=(1, 2)))
        unsettled = ~diverged & (runs.last_cost > self._dearest_rest + self._negligible_cost)
        return replace(runs, cost=np.where(diverged, np.inf, runs.cost), diverged=diverged, unsettled=unsettled)

    def plain_blame(self, own: Outcomes, exact: Outcomes | None) -> Blame:
        """Beside the `exact` controller's runs of the same cases, if there is such a controller."""
        if exact is None:
            return Blame.alone(own)
        return Blame.of(own, exact) if self.formulation.rests else Blame.of_ends(own, exact, self._negligible_cost)

    @property
    def n_exact_runs(self) -> int:
        """So far."""
        return len(self._known)

    def groups(self, n_cases: int) -> dict[str, np.ndarray]:
        """By name, the indices of each group among so many cases."""
        return dict(zip(self.group_names, np.split(np.arange(n_cases), len(self.group_names)), strict=True))

    def first_excess_cost(self, runs: Outcomes, which: np.ndarray) -> tuple[float, float]:
        """`excess_cost` in the trial's own cases with these indices, as far as `exact` has them."""
        which = which[which < len(self.exact.cost)]
        return excess_cost(runs.cost[which], self.exact.cost[which])

    def faults(self, law: Feedback, runs: Outcomes, tolerance: Tolerance) -> dict[str, Faults]:
        """By group, in the law's `runs` of the trial's own cases. How sure the shares are is left to `verdict`."""
        faults = {}
        most = len(self.exact.cost) // len(self.group_names)
        for name, which in self.groups(len(self.cases)).items():
            found = self._compare(law, self.cases[which], runs.take(which), tolerance, most)
            cost, bound = self.first_excess_cost(runs, which)
            faults[name] = found._replace(excess_cost=cost, cost_bound=bound, violating_bound=0, unseen=0)
        return faults

    def verdict(self, law: Feedback, tolerance: Tolerance, rng: np.random.Generator) -> Verdict:
        """The faults but for the cost, in many more cases and in the worst that a search finds."""
        exact_runs = self.budget.exact_runs
        most = min(max(exact_runs, _AMPLE_COMPARED), _MOST_COMPARED * exact_runs)
        formulation = self.formulation
        cases, runs = self._run_many(law, rng)

        faults: dict[str, Faults] = {}
        for name, which in self.groups(len(cases)).items():
            group = cases[which], runs.take(which)
            solves = formulation.solves_left / (len(self.group_names) - len(faults))
            with formulation.spending((1 - _SEARCH_SOLVES) * solves):
                with formulation.spending((_COST_SOLVES if group[1].failed.any() else 1) * solves):
                    cost, bound = self._excess_cost(*group, tolerance) if self.verdict_has_cost else (0.0, 0.0)
                faults[name] = self._compare(law, *group, tolerance, most)._replace(excess_cost=cost, cost_bound=bound)

        found_cases, found_runs = self.search(law, cases, runs, rng)
        is_unchecked = formulation.has_law and formulation.solves_left < self.steps and found_runs.failed.any()
        searched = self._compare(law, found_cases, found_runs, tolerance, exact_runs)
        faults[self.search_name] = searched.as_found()._replace(unseen=searched.unseen if is_unchecked else 0)
        return Verdict(cases, runs, faults, found_cases, found_runs)

    def search(
        self, law: Feedback, cases: np.ndarray, runs: Outcomes, rng: np.random.Generator
    ) -> tuple[np.ndarray, Outcomes]:
        """Cases near the worst of these, then near the worst of those, and so on; and the last ones' runs.

        It finds failures that are too rare for random cases, with about as many runs as it was given, at most. A run
        that does not fail is the worse the more it costs, and the nearer it comes to a bound.
        """
        n_parents = min(math.ceil(len(cases) / (_GENERATIONS * _CHILDREN)), _MOST_PARENTS)
        found = cases
        for _ in range(_GENERATIONS):
            worst = found[runs.worst_first()[:n_parents]]
            shares = 10 ** rng.uniform(*_STEP_DECADES, (_CHILDREN, len(worst)))  # of the way to a random case
            shares[0] = 0  # the parents themselves stay
            parents = np.tile(worst, (_CHILDREN, 1))
            moves = shares.reshape(-1, 1) * (rng.choice(cases, len(parents)) - parents)
            found, runs = self._run_moved(law, parents, moves, rng)
        return found, runs

    def _compare(self, law: Feedback, cases: np.ndarray, runs: Outcomes, tolerance: Tolerance, most: int) -> Faults:
        def blame_of(which: np.ndarray) -> tuple[np.ndarray, Blame]:
            exact = None
            if self.formulation.has_law:
                is_known, exact = self._exact_in(cases[which])
                which = which[is_known]
            return which, self._blame(law, cases[which], runs.take(which), exact)

        if not self.formulation.has_law:
            return compare(runs, blame_of, tolerance, len(cases), len(cases))
        if not self.formulation.rests:
            runs = replace(runs, unsettled=self._may_end_badly(cases, runs))
        first = max(most, self._first_compared) if self.in_one_batch else self._first_compared
        return compare(runs, blame_of, tolerance, first, most)

    def _may_end_badly(self, cases: np.ndarray, runs: Outcomes) -> np.ndarray:
        """(runs,): without an equilibrium, those that are worth comparing for where they end.

        The runs whose exact ones are known are compared at no cost. Those that pass show how dear a good end may be.
        """
        is_known = self._is_known(cases)
        own, exact = runs.take(is_known), self._exact_in(cases[is_known])[1]
        is_blamed = self.plain_blame(own, exact).unsettled
        is_good = exact.at_rest & ~(is_blamed | exact.diverged | own.diverged)
        is_dearer = runs.last_cost > own.last_cost[is_good].max(initial=-np.inf) + self._negligible_cost
        may_end_badly = runs.unsettled & is_dearer
        may_end_badly[is_known] = is_blamed
        return np.asarray(may_end_badly)

    def _excess_cost(self, cases: np.ndarray, runs: Outcomes, tolerance: Tolerance) -> tuple[float, float]:
        """As `excess_cost`. The dearest runs count for themselves, and a sample of the others stands for the rest.

        Without an equilibrium exact runs are long, and so few that all go to the sample. A miss is then made sure of.
        """
        rests = self.formulation.rests
        dearest = np.argsort(np.where(runs.diverged, 0, -runs.cost), kind="stable")[: self._first_compared * rests]
        dearest = dearest[self._exact_in(cases[dearest])[0]]
        others = np.delete(np.arange(len(cases)), dearest)
        size = min(self.budget.exact_runs, len(self.cases) // len(self.group_names))
        while True:
            costed = np.append(dearest, others[:size])
            is_known, exact = self._exact_in(cases[costed])
            weights = np.full(len(exact.cost), len(others) / max(len(exact.cost) - len(dearest), 1))
            weights[: len(dearest)] = 1
            cost, bound = excess_cost(runs.cost[costed[is_known]], exact.cost, weights)
            is_in_doubt = (cost if rests else 2 * cost - bound) <= tolerance.excess_cost + ROUNDING < bound
            if not (is_in_doubt and is_known.all()) or size >= _MOST_COSTED * self.budget.exact_runs:
                return cost, bound
            size *= 2

    @property
    def _negligible_cost(self) -> float:
        return _NEGLIGIBLE_COST * self.formulation.cost_spread

    def _learn_where_runs_end(self) -> None:
        """Without an equilibrium, the exact controller's first runs show how far out, and how dear, an end may be."""
        exact = self.exact.take(~self.exact.diverged)
        self._reach = np.abs(exact.ends).max(axis=(0, 1), initial=0.5)  # the sample box reaches half of its range
        if exact.at_rest.any():
            self._dearest_rest = exact.last_cost[exact.at_rest].max()

    def _exact_runs(self, cases: np.ndarray, steps: int, record: bool = False) -> Runs:
        """Those of the first cases, as many as the solves that are left will pay for."""
        runs = self.run(self.exact_law, cases[:0], record, steps)
        while len(runs.cost) < len(cases) and (solves := self.formulation.solves_left) > 0:
            count = int(np.clip(solves / steps, 1, len(cases)))  # most need fewer steps, and leave enough for more
            more = self.run(self.exact_law, cases[len(runs.cost) :][:count], record, steps)
            if solves < steps and self.formulation.solves_left == 0:  # it was cut short
                break
            runs = runs.join(more)
        return runs

    def _exact_in(self, cases: np.ndarray) -> tuple[np.ndarray, Outcomes]:
        """For which of the cases the exact controller's run can be afforded, (cases,), and those runs."""
        new = cases[~self._is_known(cases)]
        if len(new):
            runs = self._exact_runs(new, self.steps)
            self._remember(new[: len(runs.cost)], runs)
        is_known = self._is_known(cases)
        rows = [self._known[case.tobytes()] for case in cases[is_known]]
        if not rows:
            return is_known, self.exact.take(np.arange(0))
        return is_known, Outcomes(*(np.array(column) for column in zip(*rows, strict=True)))

    def _is_known(self, cases: np.ndarray) -> np.ndarray:
        return np.array([case.tobytes() in self._known for case in cases], bool)

    def _remember(self, cases: np.ndarray, exact: Outcomes) -> None:
        rows = zip(*exact.columns(), strict=True)
        self._known.update(zip((case.tobytes() for case in cases), rows, strict=True))
