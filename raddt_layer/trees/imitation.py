"""A tree with few leaves, and few features in each split, which gives on sample rows what a dense one gives.

Cutting each split by itself loses much, since the dense tree chose its questions with all features at hand. So each
split is fitted to the subtrees below it, as in tree alternating optimisation. Above constant leaves, subtrees are also
grown anew, which finds questions that few features can answer and puts unused leaves to work.
"""

from collections.abc import Iterator

import numpy as np

from .. import topology
from ..losses import Loss
from .leaf_fits import LeafFits, LeafModel, refine_on_rows
from .pruning import leaves_after_pruning, stops_by_count
from .sparse_splits import Split, best_constant, best_split, closest_map, dividing_split

_PASSES = 3  # over all splits. Later ones change little.
_REGROWN_SPLITS = 7  # the upper three levels. Each takes as long as growing the whole tree, and they matter most


class Imitation:
    """A tree that starts as the dense one, and that `fit` brings within the limits. `rows` are indices into `x`.

    Args:
        x: (rows, features), standardised. Without rows, each split keeps its largest weights.
        leaves: None if nothing is known of them. Then each row is to keep its leaf.
        allowed: (splits, features), the features that each split may choose from.
        size: the most features in a split.

    Attributes:
        old_nodes: for each node, the one of the dense tree in whose place it stands.
    """

    def __init__(
        self,
        x: np.ndarray,
        children: np.ndarray,
        splits: list[Split],
        leaves: LeafFits | None,
        loss: Loss,
        allowed: np.ndarray,
        size: int,
    ) -> None:
        self.x = x
        self.children = children
        self.splits = list(splits)
        self.leaves = None if leaves is None else LeafFits(leaves.bias.copy(), leaves.weight)
        self.old_nodes = np.arange(2 * len(splits) + 1)
        self.has_constant_leaves = leaves is not None and leaves.weight is None
        self.loss = loss
        self.allowed = allowed
        self.size = size
        self.all_rows = np.arange(len(x))

        # What the dense tree gives for each row: the mean of its prediction, or else its leaf.
        self.target = np.zeros((len(x), 1 if leaves is None else leaves.bias.shape[1]))
        for leaf, rows in self._reached_leaves(0, self.all_rows):
            self.target[rows] = leaf if leaves is None else loss.mean(self._values(leaf, rows))

    def fit(self, max_leaves: int, leaf_features: np.ndarray | None) -> None:
        """Linear leaves change only if some must go. They then keep to their `leaf_features` (leaves, features)."""
        if any(np.count_nonzero(split.weight) > self.size for split in self.splits):
            self.cut()
            self.improve()
        if max_leaves <= len(self.splits):
            self.prune(max_leaves, leaf_features)
            self.improve()

    def improve(self) -> None:
        self.polish()
        if self.has_constant_leaves:
            self.regrow()
            self.polish()

    def prune(self, max_leaves: int, leaf_features: np.ndarray | None) -> None:
        """Keep the subtree of least loss. A merged leaf is the *heir* of the old one that had the most rows."""
        assert self.leaves is not None
        n_splits = len(self.splits)
        node_rows = [self.all_rows[:0]] * (2 * n_splits + 1)
        for node, rows in self._walk(0, self.all_rows):
            node_rows[node] = rows
        counts = np.array([len(rows) for rows in node_rows[n_splits:]])
        ranges = zip(*topology.leaf_ranges(self.children), strict=True)
        heirs = np.array([first + counts[first:stop].argmax() for first, stop in ranges])

        fits = self.leaves.take(heirs)
        merged = np.flatnonzero(topology.sum_up(self.children, counts) > counts[heirs])
        fits.bias[merged] = np.reshape(
            [best_constant(self.loss, self.target[node_rows[node]]) for node in merged], (-1, fits.bias.shape[1])
        )
        if fits.weight is not None and leaf_features is not None:
            rows_of_merged, allowed = [node_rows[node] for node in merged], leaf_features[heirs[merged]]
            model, ones = LeafModel(self.loss, linear=True), np.ones(len(self.x))
            linear = refine_on_rows(model, fits.take(merged), rows_of_merged, self.x, self.target, ones, 0.0, allowed)
            fits.bias[merged], fits.weight[merged] = linear

        self.leaves = fits  # for the moment, one for each node
        losses = [
            self.loss.value(self._values(node, rows), self.target[rows]).sum() for node, rows in enumerate(node_rows)
        ]
        ends = leaves_after_pruning(self.children, stops_by_count(self.children, np.array(losses), max_leaves))
        self.children, self.old_nodes = topology.renumber(self.children, np.isin(np.arange(n_splits + 1), heirs[ends]))
        old_splits = self.old_nodes[: len(self.children)]
        self.splits, self.allowed = [self.splits[old] for old in old_splits], self.allowed[old_splits]
        self.leaves = fits.take(ends)

    def cut(self) -> None:
        """Bring every split within the limit, from the root down, on the rows that then reach it."""
        for node, rows in self._walk(0, self.all_rows, with_empty=True):
            if node < len(self.splits):
                dense = self.splits[node]
                slopes, bias = closest_map(self.x[rows], dense.weight[:, None], self.allowed[node], self.size)
                self.splits[node] = Split(slopes[:, 0], dense.threshold - bias[0])
                self._refit_split(node, rows)

    def polish(self) -> None:
        for _ in range(_PASSES):
            self._refit_subtree(0, self.all_rows)

    def regrow(self) -> None:
        """Replace each of the upper subtrees by a greedily grown one, if that is closer to the dense tree."""
        n_regrown = min(_REGROWN_SPLITS, len(self.splits))
        for node, rows in self._walk(0, self.all_rows):
            if node >= n_regrown:
                continue
            assert self.leaves is not None
            old_splits = list(self.splits)
            old_bias = self.leaves.bias.copy()
            old_cost = self._costs(node, rows).sum()
            self._grow_subtree(node, rows)
            self._refit_subtree(node, rows)
            if self._costs(node, rows).sum() >= old_cost:
                self.splits = old_splits
                self.leaves.bias[:] = old_bias

    def _grow_subtree(self, root: int, root_rows: np.ndarray) -> None:
        for node, rows in self._walk(root, root_rows):
            if node >= len(self.splits):
                continue
            self._fill_leaves(node, rows)  # a leaf that ends without rows keeps its nearest ancestor's value
            split = dividing_split(self.x[rows], self.target[rows], self.loss, self.allowed[node], self.size)
            if split is not None:
                self.splits[node] = split
        for leaf, rows in self._reached_leaves(root, root_rows):
            self._fill_leaves(len(self.splits) + leaf, rows)

    def _refit_subtree(self, root: int, root_rows: np.ndarray) -> None:
        for node, rows in self._walk(root, root_rows):
            if node < len(self.splits):
                self._refit_split(node, rows)
            elif self.has_constant_leaves:
                self._fill_leaves(node, rows)

    def _refit_split(self, node: int, rows: np.ndarray) -> None:
        left, right = self.children[node]
        gain = self._costs(left, rows) - self._costs(right, rows)
        self.splits[node] = best_split(self.x[rows], gain, self.splits[node], self.allowed[node], self.size)

    def _fill_leaves(self, node: int, rows: np.ndarray) -> None:
        """Give all leaves under `node` the best constant for `rows`."""
        assert self.leaves is not None
        first = last = node
        while first < len(self.splits):
            first = self.children[first, 0]
        while last < len(self.splits):
            last = self.children[last, 1]
        under = slice(first - len(self.splits), last - len(self.splits) + 1)
        self.leaves.bias[under] = best_constant(self.loss, self.target[rows])

    def _costs(self, node: int, rows: np.ndarray) -> np.ndarray:
        """(rows,): each row's loss against the dense tree, if it is sent to `node`."""
        costs = np.zeros(len(self.x))
        for leaf, own in self._reached_leaves(node, rows):
            if self.leaves is None:
                costs[own] = self.target[own, 0] != leaf
            else:
                costs[own] = self.loss.value(self._values(leaf, own), self.target[own])
        return costs[rows]

    def _values(self, leaf: int, rows: np.ndarray) -> np.ndarray:
        assert self.leaves is not None
        bias = np.tile(self.leaves.bias[leaf], (len(rows), 1))
        return bias if self.leaves.weight is None else bias + self.x[rows] @ self.leaves.weight[leaf].T

    def _reached_leaves(self, root: int, root_rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        for node, rows in self._walk(root, root_rows):
            if node >= len(self.splits):
                yield node - len(self.splits), rows

    def _walk(self, node: int, rows: np.ndarray, with_empty: bool = False) -> Iterator[tuple[int, np.ndarray]]:
        """Each node from `node` down, with its rows. A split that the caller changes routes the rows below it."""
        if len(rows) == 0 and not with_empty:
            return
        yield node, rows
        if node < len(self.splits):
            right = self.splits[node].goes_right(self.x[rows])
            yield from self._walk(self.children[node, 0], rows[~right], with_empty)
            yield from self._walk(self.children[node, 1], rows[right], with_empty)
