"""Finishing the *student*: the tree that a search found on a teacher's rows."""

import numpy as np

from ..trees.leaf_fits import LeafFits
from ..trees.widening import widen
from .data.splits import Splits
from .search.pruning import prune_on_held_out, with_room_for_leaves
from .search.search import Plan
from .search.thinning import thin_leaves, thin_splits, without_idle_terms
from .teacher.taught_rows import TaughtRows
from .units import ScaledTree, bounds_for_new_data

_WEIGHTS_PER_LEAF = 2  # the price of one more leaf, in that of a weight
_CLEAR_RISE = 10  # tolerances: the held-out loss that is worth a much longer tree


def finish_student(splits: Splits, taught: TaughtRows, plan: Plan) -> ScaledTree:
    """With only the leaves and weights that earn their place, and for the features and targets of the real rows."""
    if plan.min_leaf_rows > 1:  # before the pruning too, which then judges the splits where they will be
        splits = with_room_for_leaves(splits, taught.real, plan.min_leaf_rows)
    leaf_price = _WEIGHTS_PER_LEAF * taught.price
    splits, leaves, shrinkage = prune_on_held_out(splits, taught.problem, taught.held_out, taught.tolerance, leaf_price)
    rows = taught.problem.joined(taught.held_out)
    n_levels = np.count_nonzero(taught.coding.matrix, axis=0)  # a score is printed as lists of levels
    prices = taught.price * rows.mass * np.sqrt(n_levels)
    is_limited = rows.split_features is not None  # such splits are thin already, and their sets must stay whole
    if not is_limited:
        splits = thin_splits(splits, leaves, rows, prices)
    # Few real rows reach a deep split, so new rows may miss a leaf or a term that just those can do without.
    whole = with_room_for_leaves(splits, taught.real if plan.min_leaf_rows else rows, plan.min_leaf_rows)
    splits = without_idle_terms(with_room_for_leaves(splits, taught.real, plan.min_leaf_rows), taught.real)
    if not is_limited and plan.max_leaves is None:
        rise = _held_out_loss(splits, taught, shrinkage) - _held_out_loss(whole, taught, shrinkage)
        splits = whole if rise > _CLEAR_RISE * taught.tolerance else splits

    allowed = None
    slopes = rows.fit_shrunk_leaves(splits, shrinkage).weight if rows.model.linear else None
    if slopes is not None:
        allowed = thin_leaves(splits, rows, np.count_nonzero(slopes, axis=1) > 0, prices)
    leaves = rows.fit_nodes(splits, shrinkage, allowed).take(slice(splits.n_splits, None))
    bounds = bounds_for_new_data(rows, splits)
    if plan.margins is not None:
        splits = Splits(splits.children, *widen(*splits, rows.x, splits.route(rows.x), "midpoint"))

    splits = splits._replace(weight=taught.coding.decode(splits.weight))
    if leaves.weight is not None:
        leaves = LeafFits(leaves.bias, taught.coding.decode(leaves.weight))
    tree = ScaledTree(splits, leaves, bounds)
    return _as_two_logits(tree) if taught.has_log_odds else tree


def _held_out_loss(splits: Splits, taught: TaughtRows, shrinkage: float) -> float:
    """The mean, with leaves that were fitted to the other rows."""
    _, summed_loss = taught.held_out.leaf_scores(splits, taught.problem.fit_shrunk_leaves(splits, shrinkage))
    return summed_loss / taught.held_out.mass


def _as_two_logits(tree: ScaledTree) -> ScaledTree:
    """From the log-odds of the second class to a value for each class, of which the first is 0."""
    splits, (bias, slopes), bounds = tree
    assert slopes is not None
    assert bounds is not None
    leaves = LeafFits(np.insert(bias, 0, 0, axis=1), np.insert(slopes, 0, 0, axis=1))
    return ScaledTree(splits, leaves, np.insert(bounds, 0, [[-np.inf], [np.inf]], axis=2))
