"""A tree with few leaves, and few features in each split, which gives on sample rows what a dense one gives.

Cutting each split by itself loses much, since the dense tree chose its questions with all features at hand. So this is
a search, whose targets are the dense tree's outputs. Above constant leaves, subtrees are also grown anew, which finds
questions that few features can answer and puts unused leaves to work. A layer's parameters keep their places, so the
shape changes only by pruning.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .. import topology
from ..losses import Loss, SquaredError, log_softmax
from .cuts import single_cuts
from .improver import Improver, improve
from .leaf_fits import LeafFits, LeafModel
from .nodes import Dataset, Fork, Node, Split, as_leaves
from .problem import Problem
from .pruning import best_pruning
from .search import Subtree, sweep
from .selection import solve_sparse
from .splits import Splits

_PASSES = 3  # over all splits. Later ones change little.
_REGROWN_LEVELS = 3  # each takes as long as growing the whole tree, and the upper ones matter most
_FIRST_CUTS = 3  # of single features, from each of which a new split is sought
_STUMP_PASSES = 3
_PRIOR_ROWS = 1.0  # rows' worth of variance in every direction, so that a few rows do not decide which features stay
_SPARE_FEATURES = 32  # beyond the limit, that `closest_map` looks at by each of two measures


class _OtherLeaf(SquaredError):
    """1 for a row that is not in its former leaf, if values and targets are the numbers of leaves."""

    def value(self, values: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (values != y)[:, 0].astype(np.float64)


class Imitation:
    """A tree that starts as the dense one, and that `fit` brings within the limits.

    Args:
        x: (rows, features), standardised. Without rows, each split keeps its largest weights.
        leaves: None if nothing is known of them. Then each row is to keep its leaf.
        allowed: (splits, features), the features that each split may choose from.
        size: the most features in a split.
    """

    def __init__(
        self, x: np.ndarray, splits: Splits, leaves: LeafFits | None, loss: Loss, allowed: np.ndarray, size: int
    ) -> None:
        self._refits_leaves = leaves is not None and leaves.weight is None and len(x) > 0
        if leaves is None:
            leaves, loss = LeafFits(np.arange(float(splits.n_leaves))[:, None], None), _OtherLeaf()
        elif self._refits_leaves and loss.has_classes:  # as a fitted constant is
            leaves = LeafFits(log_softmax(leaves.bias), None)
        self.splits = splits
        self.leaves = leaves
        self.old_nodes = np.arange(splits.n_splits + splits.n_leaves)  # the dense tree's, in whose places they stand
        self._allowed = allowed
        self._rng = np.random.default_rng(0)  # so that several ranks find the same tree

        model = LeafModel(loss, linear=leaves.weight is not None)
        unlabelled = Problem(x, np.empty((len(x), 0)), np.ones(len(x)), model, split_features=size)
        self._rows = replace(unlabelled, y=loss.mean(unlabelled.values(leaves, splits.route(x))))
        self._data = Dataset(self._rows, by_column=True, keeps_shape=True, keeps_leaves=not self._refits_leaves)

    def fit(self, max_leaves: int, leaf_features: np.ndarray | None) -> None:
        """Linear leaves change only if some must go. They then keep to their `leaf_features` (leaves, features)."""
        if not self._rows.allows(self.splits):
            self._search(self._root().resplit(self._within_limit))
        if max_leaves < self.splits.n_leaves:
            self._prune(max_leaves, leaf_features)
            self._search(self._root())

    def _root(self) -> Node:
        root = Node.from_splits(self.splits, self._data, leaves=self.leaves)
        for node, old in zip(root.numbered()[1], self.old_nodes[: self.splits.n_splits], strict=False):
            node.allowed = self._allowed[old]
        return root

    def _within_limit(self, node: Node, dense: Split, rows: np.ndarray) -> Split:
        assert node.allowed is not None
        slopes, bias = closest_map(self._rows.x[rows], dense.weight[:, None], node.allowed, self._data.limit)
        return Improver(node, rows, self._rng).best(Split(slopes[:, 0], dense.threshold - bias[0]))

    def _search(self, root: Node) -> None:
        top = Subtree(root, _REGROWN_LEVELS, root.n_leaves, self._rng)
        improve(top, _PASSES)
        if self._refits_leaves:
            sweep(_regrow, top)
            improve(top, _PASSES)
            self.leaves = LeafFits(np.concatenate([leaf.fit.bias for leaf in as_leaves(root.leaves())]), None)
        self.splits = root.to_splits()

    def _prune(self, max_leaves: int, leaf_features: np.ndarray | None) -> None:
        """Keep the subtree of least loss. A merged leaf is the *heir* of the old one that had the most rows."""
        splits, rows = self.splits, self._rows
        leaf = splits.route(rows.x)
        counts = np.bincount(leaf, minlength=splits.n_leaves)
        ranges = zip(*topology.leaf_ranges(splits.children), strict=True)
        heirs = np.array([first + counts[first:stop].argmax() for first, stop in ranges])

        fits = self.leaves.take(heirs)  # one for each node
        merged = np.flatnonzero(topology.sum_up(splits.children, counts) > counts[heirs])
        fits.bias[merged] = replace(rows, model=LeafModel(rows.model.loss, False)).fit_nodes(splits, 0.0).bias[merged]
        if fits.weight is not None and leaf_features is not None:
            node_rows = topology.rows_by_node(splits.children, leaf)
            own_rows, allowed = [node_rows[node] for node in merged], leaf_features[heirs[merged]]
            fits.bias[merged], fits.weight[merged] = rows.refined(fits.take(merged), own_rows, 0.0, allowed)

        ends = best_pruning(splits.children, rows.node_losses(splits, fits), max_leaves)
        is_kept = np.isin(np.arange(splits.n_leaves), heirs[ends])
        _, self.old_nodes = topology.renumber(splits.children, is_kept)
        self.splits = splits.keep(is_kept)
        self.leaves = fits.take(ends)


def _regrow(subtree: Subtree) -> Iterator[Node]:
    """The move that grows a new subtree greedily, in the shape of the old one."""

    def grown(old: Node, rows: np.ndarray, parent: Node) -> Node:
        node = Node(old.data, rows, allowed=old.allowed)
        if len(rows) == 0:  # new rows may still come here, and get what the nearest ancestor would give
            node.fitted = parent.leaf._replace(loss=0.0)
        if old.fork is not None:
            split = _best_first_split(replace(subtree, node=node), old.fork)
            sides = zip(old.children, old.data.divide(split, rows), strict=True)
            node.fork = Fork(split, *(grown(child, side, node) for child, side in sides))
        return node

    yield improve(replace(subtree, node=grown(subtree.node, subtree.node.rows, subtree.node)), max_passes=1)


def _best_first_split(leaf: Subtree, old: Fork) -> Split:
    """A split within the limit whose two constant sides fit the leaf's rows well; the old one if none can help."""
    cuts = [] if leaf.node.has_one_target() else single_cuts(leaf.node, _FIRST_CUTS, leaf.rng)
    stumps = [improve(replace(leaf, node=leaf.node.stump(cut)), _STUMP_PASSES) for cut in cuts]
    best = min(stumps, key=lambda stump: stump.loss).fork if stumps else None
    if best is None:
        return old.split
    # The side with more loss needs the larger part of the shape.
    is_reversed = (best.left.loss - best.right.loss) * (old.left.n_leaves - old.right.n_leaves) < 0
    return best.split.mirrored() if is_reversed else best.split


def closest_map(x: np.ndarray, slopes: np.ndarray, allowed: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The affine map of at most `size` `allowed` features that is closest to `x @ slopes` on the rows `x`.

    `slopes` is (features, outputs). Returns the new slopes and the bias. Without rows, the largest slopes stay.
    """
    center = x.sum(axis=0) / max(len(x), 1)
    centered = x - center
    cross = centered.T @ (centered @ slopes) + _PRIOR_ROWS * slopes
    spread = np.sqrt(np.square(centered).sum(axis=0) + _PRIOR_ROWS)
    correlation = np.linalg.norm(cross, axis=1) / spread
    heaviness = np.linalg.norm(slopes, axis=1) * spread
    strongest = np.argsort(-np.stack([correlation, heaviness])[:, allowed], kind="stable")[:, : size + _SPARE_FEATURES]
    columns = np.flatnonzero(allowed)[np.unique(strongest)]

    gram = centered[:, columns].T @ centered[:, columns] + _PRIOR_ROWS * np.eye(len(columns))
    sparse = np.zeros_like(slopes)
    sparse[columns] = solve_sparse(gram[None], cross[None, columns], size)[0]
    return sparse, center @ (slopes - sparse)
