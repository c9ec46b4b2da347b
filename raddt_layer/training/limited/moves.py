"""Growing, pruning and improving a tree of limited splits."""

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..descent.annealing import BATCH_SIZE, MemoryDescent
from ..descent.coordinates import Coordinates
from .conditions import Condition
from .cuts import single_cuts
from .improvement import Improvement
from .nodes import Fork, Node, divide, from_dense, leaf_node, stump, to_dense
from .rows import ColumnTable

MIN_GAIN = 1e-7  # the share of the loss that a change must gain, so that rounding errors decide nothing
_WORTH_A_SWEEP = 0.003  # a sweep that gains less than this share of the loss is the last
_STUMP_SWEEPS = 2  # of a new split, before it grows on
_LINEAR_RIVALS = 2  # cuts for linear leaves are ranked on a sample, so the best few are fitted to all rows
_RIVALS = 5  # a regrown subtree starts with a cut of one of so many columns
_UNCHECKED_LEAVES = 16  # so many are grown however late it is, so that there is a tree
_ALPHAS = (4.0, 8.0, 16.0, 40.0, 128.0)
_STEPS = 150  # of gradient descent, at each α
_MAX_DESCENT_ROWS = 50_000


@dataclass(frozen=True)
class Moves:
    """`check` raises when the fit is to stop. A leaf whose loss could fall by less than `negligible` stays a leaf."""

    table: ColumnTable
    rng: np.random.Generator
    check: Callable[[], None]
    negligible: float

    def grow(self, root: Node, max_leaves: int, depth: int, oblique: bool = True) -> None:
        """Split the leaf that gains most, in place, until there are so many.

        `depth` is the most levels of splits. Without `oblique`, each new split stays the cut of one column.
        """
        offers: list[tuple[float, int, Node, Node, int]] = []
        numbers = itertools.count()  # they settle ties
        n_cuts = _LINEAR_RIVALS if self.table.model.linear else 1

        def offer(node: Node, level: int) -> None:
            if node.leaf is not None and level < depth and self._can_gain(node):
                cuts = single_cuts(self.table, node.rows, node.leaf, n_cuts, self.rng)
                if cuts:
                    divided = min((stump(cut, self.table, node.rows) for cut in cuts), key=lambda trial: trial.loss)
                    heapq.heappush(offers, (divided.loss - node.leaf.loss, next(numbers), node, divided, level))

        n_leaves = root.n_leaves
        if n_leaves < max_leaves:
            for node, level in root.walk():
                offer(node, level)
        while offers and n_leaves < max_leaves:
            if n_leaves > _UNCHECKED_LEAVES:
                self.check()
            *_, node, divided, level = heapq.heappop(offers)
            node.become(self._improved_stump(divided) if oblique else divided)
            n_leaves += node.n_leaves - 1
            if node.fork is not None and n_leaves < max_leaves:
                offer(node.fork.left, level + 1)
                offer(node.fork.right, level + 1)

    def prune(self, root: Node, max_leaves: int) -> None:
        """Join the two leaves that gain least, in place, until there are so many, and all splits gain something."""
        joined: dict[Node, tuple[float, Node]] = {}
        parents = {child: node for node, _ in root.walk() if node.fork is not None for child in node.fork[1:]}

        def offer(node: Node | None) -> None:
            if node is not None and node.fork is not None and node.fork.left.fork is node.fork.right.fork is None:
                leaf = leaf_node(self.table, node.rows)
                joined[node] = (leaf.loss * (1 - MIN_GAIN) - node.loss, leaf)

        for node, _ in root.walk():
            offer(node)
        n_leaves = root.n_leaves
        while joined:
            weakest = min(joined, key=lambda node: joined[node][0])
            gain, leaf = joined.pop(weakest)
            if n_leaves <= max_leaves and gain > 0:
                return
            weakest.become(leaf)
            n_leaves -= 1
            offer(parents.get(weakest))

    def resized(self, root: Node, max_leaves: int, depth: int) -> Node:
        """The same tree, pruned or grown in place to so many leaves."""
        self.prune(root, max_leaves)
        self.grow(root, max_leaves, depth)
        return root

    def regrown(self, node: Node, max_leaves: int, depth: int) -> Node:
        """A new subtree for the node's rows. Its first cut is a good one, but seldom the one that growth would take."""
        whole = leaf_node(self.table, node.rows)
        assert whole.leaf is not None
        cuts = single_cuts(self.table, node.rows, whole.leaf, _RIVALS, self.rng)
        cuts += [below.fork.condition for below, level in node.walk() if below.fork is not None and 1 <= level <= 2]
        if not cuts:
            return whole
        root = stump(cuts[self.rng.integers(len(cuts))], self.table, node.rows)
        self.grow(root, max_leaves, depth)
        return root

    def annealed(self, root: Node) -> Node:
        """With all splits trained together by gradient descent, which may also give them other columns."""
        problem = self.table.problem
        coordinates = Coordinates(problem.subset(root.rows).sample(_MAX_DESCENT_ROWS, self.rng))
        start = coordinates.inward(to_dense(root, self.table).flatten(problem.n_features))
        descent = MemoryDescent(coordinates, start, self.rng, self.check)
        list(descent.stages(_ALPHAS, _STEPS, BATCH_SIZE))
        trained = from_dense(coordinates.outward(descent.splits).nest(), self.table, root.rows)
        if not self.table.codes:
            return trained
        return self._sweep(trained, root.rows, Improvement.regrouped)  # descent places rare levels by noise

    def improved(self, root: Node, max_sweeps: int) -> Node:
        """After sweeps, for as long as they gain."""
        for _ in range(max_sweeps):
            swept = self._sweep(root, root.rows, Improvement.best)
            before = root.loss
            if swept.loss <= before:
                root = swept
            if swept.loss >= before * (1 - _WORTH_A_SWEEP):
                break
        return root

    def simplest(self, root: Node) -> Node:
        """Without the terms that gain nothing."""
        return root if self.table.limit == 1 else self._sweep(root, root.rows, Improvement.simplest)

    def _sweep(self, node: Node, rows: np.ndarray, choose: Callable[[Improvement, Condition], Condition]) -> Node:
        """A copy in which each condition, from the top down, is chosen anew for the subtrees under it."""
        if node.fork is None:
            return leaf_node(self.table, rows)
        self.check()
        condition, left, right = node.fork
        saving = left.losses(self.table, rows) - right.losses(self.table, rows)
        condition = choose(Improvement(self.table, rows, saving, self.rng), condition)
        left_rows, right_rows = divide(condition, self.table, rows)
        if len(left_rows) == 0 or len(right_rows) == 0:
            return self._sweep(left if len(left_rows) else right, rows, choose)
        left = self._sweep(left, left_rows, choose)
        right = self._sweep(right, right_rows, choose)
        return Node(rows, fork=Fork(condition, left, right))

    def _improved_stump(self, divided: Node) -> Node:
        is_exact = self.table.limit == 1 and not self.table.model.linear
        return divided if is_exact else self.improved(divided, _STUMP_SWEEPS)

    def _can_gain(self, node: Node) -> bool:
        y = self.table.y.take(node.rows, axis=0)
        if (y == y[0]).all():
            return False
        weight = self.table.weight[node.rows]
        entropy = weight @ self.table.model.loss.least_value(y) if self.table.has_probabilities else 0.0
        return bool(node.loss - entropy > self.negligible)
