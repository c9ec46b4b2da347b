"""Removing the terms that a fit leaves behind and that mean nothing, such as `3e-15*speed`.

Without a limit on features, a fit gives every feature a weight, even one that the teacher ignores. Such a term is more
to read, and changes next to nothing. It is replaced by its mean, which goes into the threshold or the constant.
"""

import numpy as np
from numpy.typing import ArrayLike

from raddt_layer import FrozenTree

from .directions import states_by_node, value_spreads

# What the dropped terms of one sum may add up to, as a share of a split's usual margin or of the spread of a leaf's
# value. Printing a weight with three digits can change its term by as much.
_NEGLIGIBLE = 0.005
_NEGLIGIBLE_CONSTANT = 1e-4  # of the spread of a leaf's value. It is smaller, since such an error never averages out
_ROUNDING = 1e-7  # of a value's size: the spread that counts for one that is constant
_MOST_REROUTED = 0.005  # of the states that reach a split


def without_negligible_terms(tree: FrozenTree, states: np.ndarray, *, in_splits: bool, in_leaves: bool) -> FrozenTree:
    """The tree without its negligible terms. `states` (rows, features) are those that it visits."""
    states = states.astype(np.float64)
    sizes = _feature_sizes(tree, states)
    n_splits = len(tree.left)
    visitors = [own if len(own) else states for own in states_by_node(tree, states)]

    if in_splits:
        weight = tree.split_weight.copy()
        threshold = tree.split_threshold.copy()
        for split, rows in enumerate(visitors[:n_splits]):
            weight[split], threshold[split] = _tidy_split(weight[split], threshold[split], rows, sizes)
        tree = tree.replace(split_weight=weight, split_threshold=threshold, leaf_share=tree.leaf_share)
    if in_leaves and tree.leaf_weight is not None:
        spreads, value_sizes = value_spreads(tree, states)
        spreads = np.maximum(spreads, _ROUNDING * value_sizes)
        dropped = tree.leaf_weight * _are_negligible(np.abs(tree.leaf_weight) * sizes, spreads)
        means = np.array([rows.mean(axis=0) for rows in visitors[n_splits:]])
        bias = tree.leaf_bias + np.einsum("lvf,lf->lv", dropped, means)
        bias[np.abs(bias) < _NEGLIGIBLE_CONSTANT * spreads] = 0
        tree = tree.replace(leaf_weight=tree.leaf_weight - dropped, leaf_bias=bias)
    return tree


def _tidy_split(weight: np.ndarray, threshold: float, rows: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, float]:
    """The weights and the threshold. They stay as they are if the small terms decide where many of the rows go."""
    margins = rows @ weight - threshold
    dropped = weight * _are_negligible(np.abs(weight) * sizes, np.median(np.abs(margins)))
    new_weight = weight - dropped
    new_threshold = threshold - dropped @ rows.mean(axis=0)
    rerouted = np.mean((rows @ new_weight > new_threshold) != (margins > 0))
    return (new_weight, new_threshold) if rerouted <= _MOST_REROUTED and new_weight.any() else (weight, threshold)


def _feature_sizes(tree: FrozenTree, states: np.ndarray) -> np.ndarray:
    """(features,): how much each varies, here or in the rows of the fit. A feature of zeros and ones counts as 1.

    So a flag or an option keeps its weight however rarely it is set.
    """
    spreads = states.std(axis=0)
    if tree.feature_scale is not None:
        spreads = np.maximum(spreads, tree.feature_scale)
    is_flag = np.isin(states, (0, 1)).all(axis=0)
    return np.where(is_flag, 1.0, spreads)


def _are_negligible(effects: np.ndarray, reference: ArrayLike) -> np.ndarray:
    """(..., features): whether a term, with all that are no larger, is negligible beside the reference (...)."""
    ordered = np.sort(effects, axis=-1)
    matters = ordered.cumsum(axis=-1) > _NEGLIGIBLE * np.expand_dims(reference, -1)
    smallest_that_matters = np.where(matters, ordered, np.inf).min(axis=-1, keepdims=True)
    return effects < smallest_that_matters
