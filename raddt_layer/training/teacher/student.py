"""Finishing the *student*: the tree that a search found on a teacher's rows.

It is pruned, and *thinned*: each feature has a price, and a weight stays only if it lowers the loss by more.
"""

import numpy as np

from ... import topology
from ...kernels.fitting.sums import leaf_sums
from ...trees.improver import Improver
from ...trees.leaf_fits import LeafFits, center_sums
from ...trees.nodes import Dataset, Node, Split
from ...trees.problem import Problem, ScaledTree
from ...trees.pruning import prune_on_held_out, with_room_for_leaves
from ...trees.selection import backward_elimination
from ...trees.splits import Splits, widen
from ..options import Options
from .taught_rows import TaughtRows

_WEIGHTS_PER_LEAF = 2  # the price of one more leaf, in that of a weight
_CLEAR_RISE = 10  # tolerances: the held-out loss that is worth a much longer tree
_MOST_JUDGED_ROWS = 6000  # of one split
_RIDGE = 1e-6  # relative to a leaf's weight: settles collinear columns


def finish_student(splits: Splits, taught: TaughtRows, options: Options) -> ScaledTree:
    """With only the leaves and weights that earn their place, and for the features and targets of the real rows."""
    least_rows = options.min_samples_leaf
    if least_rows > 1:  # before the pruning too, which then judges the splits where they will be
        splits = with_room_for_leaves(splits, taught.real, least_rows)
    leaf_price = _WEIGHTS_PER_LEAF * taught.price
    splits, leaves, shrinkage = prune_on_held_out(splits, taught.problem, taught.held_out, taught.tolerance, leaf_price)
    rows = taught.problem.joined(taught.held_out)
    n_levels = np.count_nonzero(taught.coding.matrix, axis=0)  # a score is printed as lists of levels
    prices = taught.price * rows.mass * np.sqrt(n_levels)
    is_limited = rows.split_features is not None  # such splits are thin already, and their sets must stay whole
    if not is_limited:
        splits = _thin_splits(splits, leaves, rows, prices)
    # Few real rows reach a deep split, so new rows may miss a leaf or a term that just those can do without.
    whole = with_room_for_leaves(splits, taught.real if least_rows else rows, least_rows)
    splits = _without_idle_terms(with_room_for_leaves(splits, taught.real, least_rows), taught.real)
    if not is_limited and options.max_leaf_nodes is None:
        rise = _held_out_loss(splits, taught, shrinkage) - _held_out_loss(whole, taught, shrinkage)
        splits = whole if rise > _CLEAR_RISE * taught.tolerance else splits

    leaves = rows.fit_shrunk_leaves(splits, shrinkage)
    if leaves.weight is not None:
        allowed = _thin_leaves(splits, rows, np.count_nonzero(leaves.weight, axis=1) > 0, prices)
        leaves = rows.fit_shrunk_leaves(splits, shrinkage, allowed)
    bounds = rows.leaf_bounds(splits)
    if options.margins is not None:
        splits = widen(splits, rows.x, splits.route(rows.x), "midpoint")

    bias, slopes = leaves.bias, None if leaves.weight is None else taught.coding.decode(leaves.weight)
    if taught.has_log_odds:  # of the second class. They become a value for each class, of which the first is 0.
        assert slopes is not None
        assert bounds is not None
        bias, slopes = np.insert(bias, 0, 0, axis=1), np.insert(slopes, 0, 0, axis=1)
        bounds = np.insert(bounds, 0, [[-np.inf], [np.inf]], axis=2)
    return ScaledTree(splits._replace(weight=taught.coding.decode(splits.weight)), LeafFits(bias, slopes), bounds)


def _thin_splits(splits: Splits, leaves: LeafFits, problem: Problem, prices: np.ndarray) -> Splits:
    """From the root down, each split is replaced by the likeness of it whose loss plus price is least."""

    def cheapest(node: Node, split: Split, rows: np.ndarray) -> Split:
        if len(split.columns) < 2 or len(rows) < 2:
            return split
        stride = -(-len(rows) // _MOST_JUDGED_ROWS)
        return Improver(node, rows[::stride]).cheapest(split, prices / stride)

    return Node.from_splits(splits, Dataset(problem, keeps_shape=True), leaves=leaves).resplit(cheapest).to_splits()


def _thin_leaves(splits: Splits, rows: Problem, allowed: np.ndarray, prices: np.ndarray) -> np.ndarray:
    """(leaves, features): those of the `allowed` features that are worth their price to a linear leaf."""
    width = rows.n_features
    sums = leaf_sums(rows.x, width, rows.y, rows.weight, splits.route(rows.x), len(allowed))
    mass, mean, centered = center_sums(sums)
    gram = centered[:, :, :width] + _RIDGE * (mass + 1) * np.eye(width)
    order, rises = backward_elimination(gram, centered[:, :, width:], allowed, prices / prices.min())
    if rows.model.loss.has_classes:  # from the squared error of probabilities to their log loss, to second order
        probabilities = mean[:, 0, width:]
        rises = rises / (2 * (probabilities * (1 - probabilities)).sum(axis=1, keepdims=True) + _RIDGE)
    saved = np.cumsum(np.take_along_axis(prices * allowed, order, axis=1) - rises, axis=1)
    n_dropped = np.where(saved.max(axis=1) > 0, saved.argmax(axis=1) + 1, 0)
    return allowed & (np.argsort(order, axis=1) >= n_dropped[:, None])


def _without_idle_terms(splits: Splits, real: Problem) -> Splits:
    """Each split without the columns that move no real row: those that could as well be held at their mean."""
    columns = real.columns
    weight = splits.weight.copy()
    threshold = splits.threshold.copy()
    node_rows = topology.rows_by_node(splits.children, splits.route(real.x))
    for split in range(splits.n_splits):
        x = real.x[node_rows[split]]
        center = x.mean(axis=0)
        margin = x @ weight[split] - threshold[split]
        by_column = weight[split] * (columns == np.unique(columns[weight[split] != 0])[:, None])  # (terms, features)
        terms = by_column @ (x - center).T
        while True:
            is_idle = by_column.any(axis=1) & (np.sign(margin - terms) == np.sign(margin)).all(axis=1)
            if not is_idle.any():
                break
            term = np.where(is_idle, np.abs(terms).sum(axis=1), np.inf).argmin()  # the smallest first
            margin -= terms[term]
            threshold[split] -= by_column[term] @ center
            weight[split] -= by_column[term]
            by_column[term] = 0
    return Splits(splits.children, weight, threshold)


def _held_out_loss(splits: Splits, taught: TaughtRows, shrinkage: float) -> float:
    """The mean, with leaves that were fitted to the other rows."""
    tree = ScaledTree(splits, taught.problem.fit_shrunk_leaves(splits, shrinkage))
    return taught.held_out.leaf_scores(tree)[1] / taught.held_out.mass
