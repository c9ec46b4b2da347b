"""Pruning a fitted tree: to a number of leaves, or to what helps on held-out rows."""

from typing import NamedTuple

import numpy as np

from ... import topology
from ...trees.leaf_fits import LeafFits
from ...trees.pruning import leaves_after_pruning, stops_by_count, stops_by_price
from ..data.problem import Problem, RowSource
from ..data.splits import Node, Splits

# The weight, in rows, with which a node's fit is shrunk.
_SHRINKAGE = 3.0
_SLIGHT_SHRINKAGE = 1e-4  # nearly collinear columns can carry a signal that any real ridge erases

_LEAF_PRICES = np.geomspace(1e-4, 10, 40)  # in units of the tolerance: from hardly any pruning to more than is wanted


class Pruned(NamedTuple):
    splits: Splits
    leaves: LeafFits
    shrinkage: float  # with which the leaves were fitted


def prune_on_held_out(
    splits: Splits, rows: RowSource, held_out: RowSource, tolerance: float, leaf_price: float = 0.0
) -> Pruned:
    """The smallest of the optimally pruned trees whose score is within `tolerance` of their best.

    The score is the mean held-out loss, plus `leaf_price` for each leaf.
    """
    node_fits, held_out_losses, shrinkage = _fit_nodes(splits, rows, held_out)
    losses = rows.node_losses(splits, node_fits) / rows.mass
    prunings, _ = stops_by_price(splits.children, losses, tolerance * _LEAF_PRICES)
    candidates = [leaves_after_pruning(splits.children, stops) for stops in prunings]  # the largest first
    scores = np.array([held_out_losses[leaves].sum() + leaf_price * len(leaves) for leaves in candidates])
    good_enough = np.flatnonzero(scores <= scores.min() + tolerance)
    leaves = candidates[good_enough[-1]]
    return Pruned(_cut_at(splits, leaves), node_fits.take(leaves), shrinkage)


def limit_leaves(splits: Splits, rows: RowSource, limit: int | None) -> Splits:
    """The pruned tree of least loss with at most `limit` leaves."""
    if limit is None or len(splits.children) < limit:
        return splits
    losses = rows.node_losses(splits, rows.fit_nodes(splits, 0.0))
    stops = stops_by_count(splits.children, losses, limit)
    return _cut_at(splits, leaves_after_pruning(splits.children, stops))


def without_small_leaves(splits: Splits, rows: RowSource, least: int) -> Splits:
    """As `with_room_for_leaves`, for a stream: a small leaf is removed, and its rows go to the other side."""
    while splits.n_splits:
        counts = rows.count_rows(splits)
        sides = topology.sum_up(splits.children, counts)[splits.children]
        smaller = splits.children[np.arange(splits.n_splits), sides.argmin(axis=1)]  # the other may then have enough
        doomed = smaller[(sides.min(axis=1) < least) & (smaller >= splits.n_splits)] - splits.n_splits
        if len(doomed) == 0 and counts.min() >= least:
            break
        keep = np.ones(splits.n_leaves, bool)
        keep[doomed if len(doomed) else counts.argmin()] = False
        splits = splits.keep(keep)
    return splits


def with_room_for_leaves(splits: Splits, rows: Problem, least: int) -> Splits:
    """The tree whose leaves all have `least` rows. From the root down, thresholds are moved as far as that takes.

    A split that cannot give both sides so many, as a test of a rare level cannot, is replaced by its larger side.
    """
    from ...kernels.fitting.cuts import MIN_GAP

    def with_room(node: Node, problem: Problem) -> Node:
        split = node.split
        if split is None or len(problem) < 2 * least:
            return Node()
        position = np.sort(problem.x @ split.weight)
        n_left = int(np.searchsorted(position, split.threshold, side="right"))
        if not least <= n_left <= len(problem) - least:
            cuts = 1 + np.flatnonzero(np.diff(position) > MIN_GAP)  # each as the number of rows to its left
            cuts = cuts[(cuts >= least) & (cuts <= len(problem) - least)]
            if len(cuts) == 0 or n_left in (0, len(problem)):
                return with_room(split.right if n_left < least else split.left, problem)
            cut = cuts[np.abs(cuts - n_left).argmin()]
            split = split._replace(threshold=position[cut - 1 : cut + 1].mean())
        left_rows, right_rows = problem.sides(split)
        return Node(split._replace(left=with_room(split.left, left_rows), right=with_room(split.right, right_rows)))

    if least <= 1:
        return splits.occupied(rows.x)
    return with_room(splits.nest(), rows).flatten(rows.n_features)


def _fit_nodes(splits: Splits, rows: RowSource, held_out: RowSource) -> tuple[LeafFits, np.ndarray, float]:
    """Every node fitted as a leaf, its part (nodes,) of the mean held-out loss, and the shrinkage of the fits.

    Least-squares slopes are cheap, so they are fitted with two shrinkages, and the unpruned tree's better one is used.
    """
    model = rows.leaf_model
    shrinkages = [_SHRINKAGE]
    if model.linear and model.loss.fits_by_sums(linear=True):
        shrinkages.append(_SLIGHT_SHRINKAGE)
    fits = [rows.fit_nodes(splits, shrinkage) for shrinkage in shrinkages]
    losses = [held_out.node_losses(splits, node_fits) / held_out.mass for node_fits in fits]
    first_leaf = len(splits.children)
    best = int(np.argmin([node_losses[first_leaf:].sum() for node_losses in losses]))
    return fits[best], losses[best], shrinkages[best]


def _cut_at(splits: Splits, nodes: np.ndarray) -> Splits:
    """The tree whose leaves are these nodes. Keeping just one leaf under each of them removes the splits below it."""
    leftmost, _ = topology.leaf_ranges(splits.children)
    keep = np.zeros(len(splits.children) + 1, bool)
    keep[leftmost[nodes]] = True
    return splits.keep(keep)
