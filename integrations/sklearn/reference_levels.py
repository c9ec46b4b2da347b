"""Gives a defined place to a value that fit did not see, in a categorical column that has no pool.

Such a value is 0 in all of the column's features, which no training row is. So the fit leaves one number open in each
sum: what is added to the weights of all levels can be taken from the constant. It is chosen so that most levels have
the weight 0, and among equals those with most rows. A new value then goes with them, and the rules need not name them.
"""

from collections.abc import Sequence

import numpy as np

from raddt_layer import Column, FrozenTree
from raddt_layer.frozen.columns import feature_ranges

_DECIMALS = 10  # weights that agree so far, relative to the column's largest, differ only by rounding


def with_reference_levels(tree: FrozenTree, columns: Sequence[Column]) -> FrozenTree:
    """The fitted tree, with the same predictions for its training rows."""
    assert tree.feature_center is not None  # of a level, its share of the rows
    split_weight = tree.split_weight.copy()
    split_threshold = tree.split_threshold.copy()
    leaf_weight = None if tree.leaf_weight is None else tree.leaf_weight.copy()
    leaf_bias = tree.leaf_bias.copy()
    input_clip = None if tree.input_clip is None else tree.input_clip.copy()
    for column, features in zip(columns, feature_ranges(columns), strict=True):
        own = slice(features.start, features.stop)  # so that it gives views
        if column.kind != "category" or column.has_pool:
            continue
        shares = tree.feature_center[own]
        split_threshold -= _shift(split_weight[:, own], shares)
        if leaf_weight is not None:
            leaf_bias += _shift(leaf_weight[:, :, own], shares)
        if input_clip is not None:  # a fit bounds every summed feature, and any level may now be one
            input_clip[:, own] = [[0], [1]]
    return tree.replace(
        split_weight=split_weight,
        split_threshold=split_threshold,
        leaf_weight=leaf_weight,
        leaf_bias=leaf_bias,
        leaf_share=tree.leaf_share,
        input_clip=input_clip,
    )


def _shift(weights: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Subtract its reference weight from each row of `weights` (..., levels), in place. Returns those, as (...,)."""
    references = np.zeros(weights.shape[:-1])
    for place in map(tuple, np.argwhere(weights.any(axis=-1))):
        row = weights[place]
        _, group = np.unique(np.round(row / np.abs(row).max(), _DECIMALS), return_inverse=True)
        is_reference = group == np.bincount(group, 1 + shares / 2).argmax()  # rows only break a tie of levels
        references[place] = row[is_reference][0]
        weights[place] = np.where(is_reference, 0, row - references[place])
    return references
