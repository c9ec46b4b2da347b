"""What the estimators add to the tree of `fit_tree`: a place for new categories, and the columns' importances."""

from collections.abc import Sequence

import numpy as np

from raddt_layer import Column, FrozenTree
from raddt_layer.frozen.columns import feature_ranges

_DECIMALS = 10  # weights that agree so far, relative to the column's largest, differ only by rounding
_IMPORTANCE_ROWS = 2000  # each used column costs one prediction of so many rows


def with_reference_levels(tree: FrozenTree, columns: Sequence[Column]) -> FrozenTree:
    """The same tree on its training rows, with a defined place for a new value in a column that has no pool.

    Such a value is 0 in all of the column's features, which no training row is. So the fit leaves one number open in
    each sum: what is added to the weights of all levels can be taken from the constant. It is chosen so that most
    levels have the weight 0, and among equals those with most rows. A new value then goes with them, and the rules need
    not name them.
    """
    assert tree.feature_center is not None  # of a level, its share of the rows
    names = ("split_weight", "split_threshold", "leaf_weight", "leaf_bias", "input_clip", "leaf_share")
    arrays = {name: getattr(tree, name).copy() for name in names if getattr(tree, name) is not None}
    for column, features in zip(columns, feature_ranges(columns), strict=True):
        if column.kind != "category" or column.has_pool:
            continue
        own = slice(features.start, features.stop)  # so that it gives views
        arrays["split_threshold"] -= _subtract_references(arrays["split_weight"][:, own], tree.feature_center[own])
        if "leaf_weight" in arrays:
            arrays["leaf_bias"] += _subtract_references(arrays["leaf_weight"][:, :, own], tree.feature_center[own])
        if "input_clip" in arrays:  # a fit bounds every summed feature, and any level may now be one
            arrays["input_clip"][:, own] = [[0], [1]]
    return tree.replace(**arrays)


def _subtract_references(weights: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Subtract its reference weight from each row of `weights` (..., levels), in place. Returns those, as (...,)."""
    references = np.zeros(weights.shape[:-1])
    for place in map(tuple, np.argwhere(weights.any(axis=-1))):
        row = weights[place]
        _, group = np.unique(np.round(row / np.abs(row).max(), _DECIMALS), return_inverse=True)
        is_reference = group == np.bincount(group, 1 + shares / 2).argmax()  # rows only break a tie of levels
        references[place] = row[is_reference][0]
        weights[place] = np.where(is_reference, 0, row - references[place])
    return references


def permutation_importances(
    tree: FrozenTree, columns: Sequence[Column], features: np.ndarray, weight: np.ndarray, seed: int
) -> np.ndarray:
    """(columns,) each one's share of the mean squared change in the predictions when it is taken from another row.

    `features` and `weight` are the training rows'. The tree's own weights would mislead: those of correlated columns
    can be large and cancel.
    """
    classifies = tree.output_map is not None and tree.output_map.kind == "log_softmax"

    def predict(rows: np.ndarray) -> np.ndarray:
        return np.exp(tree.predict(rows)) if classifies else tree.predict(rows)

    counted = np.flatnonzero(weight > 0)
    drawn = np.random.default_rng(seed).choice(counted, (2, _IMPORTANCE_ROWS), p=weight[counted] / weight.sum())
    rows = features[drawn[0]]
    predictions = predict(rows)
    ranges = np.ptp(predictions, axis=0)
    unit = 1 if classifies else np.where(ranges > 0, ranges, 1)  # probabilities are comparable as they are
    changes = np.zeros(len(columns))
    for index, own in enumerate(feature_ranges(columns)):
        if tree.split_weight[:, own].any() or (tree.leaf_weight is not None and tree.leaf_weight[..., own].any()):
            rows[:, own] = features[np.ix_(drawn[1], own)]
            changes[index] = np.mean(((predict(rows) - predictions) / unit) ** 2)
            rows[:, own] = features[np.ix_(drawn[0], own)]
    return changes / changes.sum() if changes.any() else changes
