"""The search for the tree of least exact loss whose splits keep to `max_features_per_split`.

Gradient descent moves weights, but it cannot choose a few columns or a set of levels. So this search grows the tree
best leaf first, improves its splits one at a time, and then regrows subtrees from other first cuts.
"""

import math
from collections.abc import Callable

import numpy as np

from ..data.problem import Problem
from ..result import Candidate
from ..runner import Runner
from ..search.search import Plan, Search
from .moves import MIN_GAIN, Moves
from .nodes import Node, from_dense, refitted, to_dense
from .rows import ColumnTable

_PERFECT_LOSS = 1e-12  # a mean loss below this is a rounding error

# The structure is searched on a sample. Its size grows with the leaves, and with the root of the effort.
_SAMPLE_ROWS = 10_000
_SAMPLE_ROWS_PER_LEAF = 200

_SWEEPS = 6  # the most in a row
_FINAL_SWEEPS = 2  # on all rows, after a search on a sample
_REGROWN_SPLITS = 100  # in all, for each unit of effort
_SPARE_SHARE = 0.25  # of the leaves. So many more are grown, to see past a weak split, and pruned again.


class LimitedSearch(Search):
    """It differs from `Search` in how it finds trees. `alphas`, `starts` and `l1` play no part."""

    def __init__(self, problem: Problem, plan: Plan, runner: Runner, rng: np.random.Generator) -> None:
        super().__init__(problem, plan, runner, rng)
        self._depth = plan.depth or 0
        self._max_leaves = min(plan.max_leaves or len(problem), 2**self._depth)
        self._rng = rng

    def run(self) -> None:
        self.run_quickly(0.0, lambda: None)

    def run_quickly(self, negligible_loss: float, started: Callable[[], None]) -> None:
        table = ColumnTable(self.problem)
        negligible = max(negligible_loss, _PERFECT_LOSS * self.problem.mass)
        moves = Moves(table, self._rng, self.runner.check, negligible)
        first = self._first_tree(moves)
        started()
        self.runner.advance(0.1)

        sample = self._sample(len(table))
        on_sample = Moves(table, self._rng, self.runner.check, negligible * len(sample) / len(table))
        found = self._search(on_sample, first, sample)
        if len(sample) < len(table):
            found = moves.improved(refitted(found, table, first.rows), _FINAL_SWEEPS)
        if first.loss < found.loss:
            found = moves.improved(first, _FINAL_SWEEPS)
        self._offer_tree(moves, moves.simplest(found), "search")

    def start(self, depth: int, starts: int, steps: int, share: float) -> None:
        """Only the first tree."""
        table = ColumnTable(self.problem)
        self._first_tree(Moves(table, self._rng, self.runner.check, _PERFECT_LOSS * self.problem.mass))

    def _first_tree(self, moves: Moves) -> Node:
        """`init` grown on, or the tree of CART. It is grown until the time is up, and then kept as it is."""
        root = from_dense(self.root.node, moves.table)
        try:
            moves.grow(root, self._max_leaves, self._depth, oblique=False)
        finally:
            self._offer_tree(moves, root, "start")
        return root

    def _sample(self, n_rows: int) -> np.ndarray:
        size = int(_SAMPLE_ROWS * self.plan.effort**0.5) + _SAMPLE_ROWS_PER_LEAF * self._max_leaves
        return np.arange(n_rows) if n_rows <= size else np.sort(self._rng.choice(n_rows, size, replace=False))

    def _search(self, moves: Moves, first: Node, rows: np.ndarray) -> Node:
        root = moves.improved(refitted(first, moves.table, rows), _SWEEPS)
        budget = self.plan.effort * _REGROWN_SPLITS
        tries = 0
        while budget > 0 and root.loss > moves.negligible:
            forks = [(node, level) for node, level in root.walk() if node.fork is not None]
            if not forks:
                break
            if tries % 3 == 1 and self._max_leaves > 2:
                node = root
                spare = math.ceil(_SPARE_SHARE * self._max_leaves)
                trial = refitted(root, moves.table, rows)
                moves.grow(trial, self._max_leaves + spare, self._depth)
                trial = moves.improved(trial, 1)
                moves.prune(trial, self._max_leaves)
            else:
                stakes = np.array([node.loss for node, _ in forks]) + 1e-300
                node, level = forks[0 if tries == 0 else self._rng.choice(len(forks), p=stakes / stakes.sum())]
                n_leaves = self._max_leaves - root.n_leaves + node.n_leaves
                if tries == 0:
                    trial = Node(rows, moves.table.fit_leaf(rows))
                    moves.grow(trial, n_leaves, self._depth)
                else:
                    trial = moves.regrown(node, n_leaves, self._depth - level)
            trial = moves.improved(trial, _SWEEPS)
            if trial.loss < node.loss * (1 - MIN_GAIN):
                node.become(trial)
            budget -= max(trial.n_leaves - 1, 1)
            tries += 1
        return root

    def _offer_tree(self, moves: Moves, root: Node, step: str) -> None:
        """Make it the tree, unless its exact loss is higher."""
        moves.prune(root, self._max_leaves)
        dense = to_dense(root, moves.table)
        loss = self.problem.loss(dense.flatten(self.problem.n_features)) / self.problem.mass
        if all(loss <= candidate.exact_loss * (1 + MIN_GAIN) for candidate in self.history):
            self.root.node.split = dense.split
        self.history.append(Candidate(0, math.nan, math.nan, loss, step))
        self._announce()


def search_for(problem: Problem, plan: Plan, runner: Runner, rng: np.random.Generator) -> Search:
    """The kind of search that suits the problem."""
    kind = Search if problem.split_features is None else LimitedSearch
    return kind(problem, plan, runner, rng)
