"""A complete tree whose splits have few features, and which gives on sample rows what a dense one gives.

Cutting each split by itself loses much, since the dense tree chose its questions with all features at hand. So each
split is fitted to the subtrees below it, as in tree alternating optimisation. Above constant leaves, subtrees are also
grown anew, which finds questions that few features can answer and puts unused leaves to work.
"""

from collections.abc import Iterator

import numpy as np

from ..losses import Loss
from .leaf_fits import LeafFits
from .sparse_splits import Split, best_constant, best_split, closest_map, dividing_split

_PASSES = 3  # over all splits. Later ones change little.
_REGROWN_LEVELS = 3  # each takes as long as growing the whole tree, and the upper questions matter most


def imitate(
    x: np.ndarray, splits: list[Split], leaves: LeafFits | None, loss: Loss, allowed: np.ndarray, size: int
) -> tuple[list[Split], LeafFits | None]:
    """New splits of at most `size` features, in heap order, and their leaves. Only constant leaves change.

    Args:
        x: (rows, features), standardised. Without rows, each split keeps its largest weights.
        leaves: None if nothing is known of them. Then each row is to keep its leaf.
        allowed: (splits, features), the features that each split may choose from.
    """
    tree = _Imitation(x, splits, leaves, loss, allowed, size)
    tree.cut()
    tree.polish()
    if tree.has_constant_leaves:
        tree.regrow()
        tree.polish()
    return tree.splits, tree.leaves


class _Imitation:
    """A tree that starts as the dense one. `rows` are always indices into `x`."""

    def __init__(
        self, x: np.ndarray, splits: list[Split], leaves: LeafFits | None, loss: Loss, allowed: np.ndarray, size: int
    ) -> None:
        self.x = x
        self.splits = list(splits)
        self.leaves = None if leaves is None else LeafFits(leaves.bias.copy(), leaves.weight)
        self.has_constant_leaves = leaves is not None and leaves.weight is None
        self.loss = loss
        self.allowed = allowed
        self.size = size
        self.all_rows = np.arange(len(x))

        # What the dense tree gives for each row: the mean of its prediction, or else its leaf.
        self.target = np.zeros((len(x), 1 if leaves is None else leaves.bias.shape[1]))
        for leaf, rows in self._reached_leaves(0, self.all_rows):
            self.target[rows] = leaf if leaves is None else loss.mean(self._values(leaf, rows))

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
        n_regrown = min(2**_REGROWN_LEVELS - 1, len(self.splits))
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
        gain = self._costs(2 * node + 1, rows) - self._costs(2 * node + 2, rows)
        self.splits[node] = best_split(self.x[rows], gain, self.splits[node], self.allowed[node], self.size)

    def _fill_leaves(self, node: int, rows: np.ndarray) -> None:
        """Give all leaves under `node` the best constant for `rows`."""
        assert self.leaves is not None
        first = last = node
        while first < len(self.splits):
            first = 2 * first + 1
            last = 2 * last + 2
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
            yield from self._walk(2 * node + 1, rows[~right], with_empty)
            yield from self._walk(2 * node + 2, rows[right], with_empty)
