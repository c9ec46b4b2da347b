"""The search for the tree of least exact loss whose splits keep to `max_features_per_split`.

Gradient descent moves weights well, but it is poor at choosing a few columns, and cannot choose a set of levels. So
this search starts from the tree of CART, and proposes others. Each is improved split by split, and kept if it wins.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ..data import splits
from ..data.problem import Problem
from ..result import Candidate
from ..runner import Runner
from ..search.search import Plan, Search
from .lookahead import Lookahead
from .moves import MIN_GAIN, Moves
from .nodes import Node, from_dense, leaf_node, refitted, to_dense
from .rows import ColumnTable

_PERFECT_LOSS = 1e-12  # a mean loss below this is a rounding error

# Trees are proposed on a sample. Its size grows with the leaves, and with the root of the effort.
_SAMPLE_ROWS = 10_000
_SAMPLE_ROWS_PER_LEAF = 150

_SWEEPS = 3  # the most that a proposal gets
_FINAL_SWEEPS = 3  # on all rows, for each unit of effort, after the first

# The splits that are regrown for each unit of effort. Those between linear leaves cost more.
_REGROWN_SPLITS = 80
_REGROWN_LINEAR_SPLITS = 30
_SPARE_SHARE = 0.25  # of the leaves. So many more are grown, to see past a weak split, and pruned again.
_MAX_SEARCHED_LEAVES = 64  # for a larger oblique tree, gradient descent does as well on new rows, in far less time
_MAX_ANNEALED_LEVELS = 64  # gradient descent takes each level as a feature of its own


class LimitedSearch(Search):
    """It differs from `Search` in how it finds trees. `alphas` and `starts` play no part."""

    def __init__(self, problem: Problem, plan: Plan, runner: Runner, rng: np.random.Generator) -> None:
        super().__init__(problem, plan, runner, rng)
        self._depth = plan.depth or 0
        self._max_leaves = min(plan.max_leaves or len(problem), 2**self._depth)
        self._rng = rng

    def run(self) -> None:
        self.run_quickly(0.0, lambda: None)

    def run_quickly(self, negligible_loss: float, started: Callable[[], None]) -> None:
        moves = self._moves(negligible_loss)
        try:
            best = self._first_tree(moves)
        finally:
            if self.history:
                started()
        sample = self._sample(len(moves.table))
        on_sample = replace(moves, negligible=moves.negligible * len(sample) / len(moves.table))
        for found in self._better_trees(on_sample, refitted(best, moves.table, sample)):
            found = refitted(found, moves.table, best.rows)
            if found.loss < best.loss:
                best = found
                self._offer_tree(moves, best, "search")
            self.runner.advance(0.1)
        best = moves.improved(best, 1 + int(self.plan.effort * _FINAL_SWEEPS))
        self._offer_tree(moves, moves.simplest(best), "search")

    def start(self, depth: int, starts: int, steps: int, share: float) -> None:
        """Only the first tree."""
        self._first_tree(self._moves(0.0))

    def _moves(self, negligible_loss: float) -> Moves:
        negligible = max(negligible_loss, _PERFECT_LOSS * self.problem.mass)
        return Moves(ColumnTable(self.problem), self._rng, self.runner.check, negligible)

    def _first_tree(self, moves: Moves) -> Node:
        """`init` grown on, or the tree of CART. If the time is up, it is kept as far as it has grown."""
        root = from_dense(self.root.node, moves.table, np.arange(len(moves.table)))
        try:
            moves.grow(root, self._max_leaves, self._depth, oblique=False)
        finally:
            self._offer_tree(moves, root, "start")
        return root

    def _sample(self, n_rows: int) -> np.ndarray:
        size = int(_SAMPLE_ROWS * self.plan.effort**0.5) + _SAMPLE_ROWS_PER_LEAF * self._max_leaves
        return np.arange(n_rows) if n_rows <= size else np.sort(self._rng.choice(n_rows, size, replace=False))

    def _better_trees(self, moves: Moves, root: Node) -> Iterator[Node]:
        """Each is better on the root's rows than the one before."""
        root = moves.improved(root, _SWEEPS)
        yield root
        if self.plan.effort == 0:
            return
        for propose in self._openings(moves.table):
            if root.fork is None:
                return
            trial = moves.improved(moves.resized(propose(moves, root), self._max_leaves, self._depth), _SWEEPS)
            if (trial.loss, trial.n_leaves) < (root.loss, root.n_leaves):
                root = trial
                yield root
        budget = self.plan.effort * (_REGROWN_LINEAR_SPLITS if moves.table.model.linear else _REGROWN_SPLITS)
        while budget > 0 and root.fork is not None and root.loss > moves.negligible:
            node, trial = self._random_change(moves, root)
            trial = moves.improved(trial, _SWEEPS)
            budget -= node.n_leaves - 1
            if trial.loss < node.loss * (1 - MIN_GAIN):
                node.become(trial)
                yield root

    def _openings(self, table: ColumnTable) -> list[Callable[[Moves, Node], Node]]:
        """The ways to propose a whole tree, given the best so far. Each is tried once."""
        openings: list[Callable[[Moves, Node], Node]] = []
        if not table.model.linear:
            openings.append(lambda moves, root: Lookahead(moves, root).grow(self._max_leaves, self._depth))
        if table.limit > 1:
            openings.append(lambda moves, root: leaf_node(table, root.rows))  # to be grown with oblique splits
        if _can_anneal(table):
            openings.append(Moves.annealed)
        return openings

    def _random_change(self, moves: Moves, root: Node) -> tuple[Node, Node]:
        """A node, and a subtree that could take its place. Nodes with more loss are likelier."""
        forks = [(node, level) for node, level in root.walk() if node.fork is not None]
        losses = np.array([node.loss for node, _ in forks])
        node, level = forks[self._rng.choice(len(forks), p=losses / losses.sum())]
        max_leaves = self._max_leaves - root.n_leaves + node.n_leaves
        depth = self._depth - level
        if node.n_leaves > 2 and self._rng.random() < 1 / 3:
            trial = refitted(node, moves.table, node.rows)
            moves.grow(trial, max_leaves + math.ceil(_SPARE_SHARE * max_leaves), depth)
            trial = moves.improved(trial, 1)
        else:
            trial = moves.regrown(node, max_leaves, depth)
        if trial.fork is not None and _can_anneal(moves.table) and self._rng.random() < 1 / 2:
            trial = moves.annealed(trial)
        return node, moves.resized(trial, max_leaves, depth)

    def _offer_tree(self, moves: Moves, root: Node, step: str) -> None:
        """Prune it in place, and make it the tree unless its exact loss is higher."""
        moves.prune(root, self._max_leaves)
        dense = to_dense(root, moves.table)
        loss = _mean_loss(self.problem, dense)
        if all(loss <= candidate.exact_loss * (1 + MIN_GAIN) for candidate in self.history):
            self.root.node.split = dense.split
        self.history.append(Candidate(0, math.nan, math.nan, loss, step))
        self._announce()


def _can_anneal(table: ColumnTable) -> bool:
    return table.limit > 1 and int(table.categories.is_level.sum()) <= _MAX_ANNEALED_LEVELS


class TidiedSearch(Search):
    """The usual search by gradient descent, after which the splits lose the terms that gain nothing."""

    def run(self) -> None:
        """The tree of CART wins if it does as well."""
        super().run()
        cart = LimitedSearch(self.problem, self.plan._replace(saved=False), self.runner, self.root.rng)
        cart.start(self.root.depth, starts=1, steps=0, share=0.0)
        if cart.history[-1].exact_loss <= _mean_loss(self.problem, self.root.node) + _PERFECT_LOSS:
            self.root.node.split = cart.root.node.split
        self._tidy()

    def run_quickly(self, negligible_loss: float, started: Callable[[], None]) -> None:
        super().run_quickly(negligible_loss, started)
        self._tidy()

    def _tidy(self) -> None:
        table = ColumnTable(self.problem)
        root = from_dense(self.root.node, table, np.arange(len(table)))
        simplest = Moves(table, self.root.rng, self.runner.check, negligible=0.0).simplest(root)
        tidied = to_dense(simplest, table)
        if _mean_loss(self.problem, tidied) > _mean_loss(self.problem, self.root.node) * (1 + MIN_GAIN):
            tidied = to_dense(root, table)  # this still drops the terms that move no row
        self.root.node.split = tidied.split
        self._record("search")


def _mean_loss(problem: Problem, root: splits.Node) -> float:
    return problem.loss(root.flatten(problem.n_features)) / problem.mass


def search_for(problem: Problem, plan: Plan, runner: Runner, rng: np.random.Generator) -> Search:
    """The kind of search that suits the problem."""
    if problem.split_features is None:
        return Search(problem, plan, runner, rng)
    is_large = min(plan.max_leaves or math.inf, 2 ** (plan.depth or 0)) > _MAX_SEARCHED_LEAVES
    if is_large and problem.split_features > 1 and problem.categories is None:
        return TidiedSearch(problem, plan, runner, rng)
    return LimitedSearch(problem, plan, runner, rng)
