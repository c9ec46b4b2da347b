"""A trial: fresh cases, in which any law is run and compared with the exact controller.

A *case* is one row of numbers that decides a run, such as its start. A law's runs are cheap, so there are many. The
exact controller's are dear. It runs the first few cases, which give the costs, and others only where a law has failed.
No run of it is made twice.

A kind of trial draws its cases and says how its loop is closed: see `starts.py` and `scenarios.py`.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from ..problem.formulation import Budget, Feedback, Formulation
from .runs import ClosedLoop, Outcomes, Runs, Simulation
from .verdict import Blame, Faults, Tolerance, compare, excess_cost

# How many runs of the exact controller are made beside those of a law that fail.
_FEWEST_COMPARED = 6  # at a time
_AMPLE_COMPARED = 600  # so many show that under 0.5 % are to blame, even if all runs fail
_MOST_COMPARED = 50  # times the budget's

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


class Trial(ABC):
    """Its constructor makes the exact controller's first runs.

    Attributes:
        cases: (cases, size).
        group_names: the cases come in so many groups of one size, each of which is judged by itself.
        search_name: the name of the runs that a search finds.
        in_one_batch: whether a batch of runs takes so long, however few they are, that all are compared at once.
        exact: the exact controller's recorded runs, of the first cases.
        steps: the most that any later run takes.
    """

    group_names: tuple[str, ...]
    search_name: str
    in_one_batch = False

    def __init__(self, formulation: Formulation, budget: Budget, cases: np.ndarray) -> None:
        self.formulation = formulation
        self.budget = budget
        self.cases = cases
        self.exact_law = formulation.exact_law()
        self.exact, self.steps = self._first_exact_runs()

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
    def _blame(self, law: Feedback, cases: np.ndarray, own: Outcomes, exact: Outcomes) -> Blame:
        """`Blame.of`, but for what is only due to the length of the runs."""

    def run(
        self, law: Feedback, cases: np.ndarray | None = None, record: bool = False, steps: int | None = None
    ) -> Runs:
        """By default the trial's own cases, for its own number of steps."""
        loop = self.closed_loop(law, self.cases if cases is None else cases)
        return Simulation(loop, record).advance(steps or self.steps).result()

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
        cases, runs = self._run_many(law, rng)
        faults = {
            name: self._compare(law, cases[which], runs.take(which), tolerance, most)
            for name, which in self.groups(len(cases)).items()
        }
        searched = self._compare(law, *self.search(law, cases, runs, rng), tolerance, exact_runs)
        return Verdict(cases, runs, faults | {self.search_name: searched.as_found()})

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
        def blame_of(which: np.ndarray) -> Blame:
            return self._blame(law, cases[which], runs.take(which), self._exact_in(cases[which]))

        first = max(most, self._first_compared) if self.in_one_batch else self._first_compared
        return compare(runs, blame_of, tolerance, first, most)

    def _exact_in(self, cases: np.ndarray) -> Outcomes:
        new = cases[[case.tobytes() not in self._known for case in cases]]
        if len(new):
            self._remember(new, self.run(self.exact_law, new))
        rows = [self._known[case.tobytes()] for case in cases]
        return Outcomes(*(np.array(column) for column in zip(*rows, strict=True)))

    def _remember(self, cases: np.ndarray, exact: Outcomes) -> None:
        rows = zip(*exact.columns(), strict=True)
        self._known.update(zip((case.tobytes() for case in cases), rows, strict=True))
