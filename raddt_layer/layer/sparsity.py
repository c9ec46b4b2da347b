"""Limits on the number of features that a layer's splits and leaves use."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import checks, losses, topology
from ..trees.column_statistics import moments
from ..trees.imitation import imitate
from ..trees.leaf_fits import LeafFits
from ..trees.sparse_splits import Split, closest_map
from . import parameters
from .leaves import assign_leaves, whole_leaves
from .router import Router, fold_offsets, recent_rows, route_sample, sample_rows
from .tree import HardObliqueTree, check_layer


class _Sample(NamedTuple):
    """Rows of mean 0 and variance 1, which the fits are meant for. The parameters act on `center + scale * rows`."""

    rows: np.ndarray
    center: np.ndarray
    scale: np.ndarray


@torch.no_grad()
def sparsify(
    tree: Router,
    max_features_per_split: int | None = None,
    max_features_per_leaf: int | None = None,
    *,
    x: Any = None,
) -> None:
    """Limit the features that each split and each linear leaf of a trained `tree` uses, in place. Then train on.

    The sparse tree is fitted to give what the dense one gave in `eval()`. With constant leaves it may ask other
    questions and number its leaves otherwise. The fit takes seconds on a table, and up to a minute for hundreds of
    features at depth 6.

    The other weights are exactly 0. They stay so under any optimiser, also one from before the call, and through
    `refit_leaves`, `adjust_margins` and `freeze`. The tensors `split_mask` and `leaf_mask` hold them, which
    `load_state_dict` and `from_pretrained` bring into a fresh layer. A further call chooses among the features that are
    left. `reset_parameters`, or loading a dense `state_dict`, frees them all.

    Args:
        tree: a `HardObliqueTree`, or a `TreeRouter`, such as a block's `router`, whose rows are to keep their leaves.
        max_features_per_split: the most features that one split may use, or None for no limit.
        max_features_per_leaf: the same for a linear leaf, counted over all its outputs. A constant leaf uses none.
        x: a few thousand rows of the tree's own input, (..., in_features), on which to fit. With several ranks, pass
            the same rows on each. By default it is the layer's own sample of recent rows.

    Examples:
        >>> tree = HardObliqueTree(10, depth=2)
        >>> sparsify(tree, max_features_per_split=2, x=torch.randn(200, 10))
        >>> (tree.freeze().split_weight != 0).sum(axis=1)
        array([2, 2, 2])

    Note: The sample of recent rows
        A layer keeps up to 4,096 of the rows that it last saw in `train()`, 4 MB at most, outside its `state_dict` and
        its pickles. It has none after it was loaded from a file, nor if it was trained compiled or in
        `DistributedDataParallel`. Without `x`, this function then warns and keeps the largest weights, which is far
        less accurate.
    """
    check_layer(tree, or_router=True)
    split_limit = _limit("max_features_per_split", max_features_per_split)
    leaf_limit = _limit("max_features_per_leaf", max_features_per_leaf)
    if leaf_limit is not None and not isinstance(tree, HardObliqueTree):
        raise ValueError(
            f"max_features_per_leaf must be None for a {type(tree).__name__}, which has no linear leaves, "
            f"got {leaf_limit}"
        )
    x = recent_rows(tree) if x is None else sample_rows(tree, x)
    if x is None and (split_limit or leaf_limit):
        warnings.warn(
            "sparsify has no rows to fit on, and keeps the largest weights, which loses accuracy: "
            "pass x=, some rows of the tree's own input",
            stacklevel=3,
        )
    parameters.refresh(tree)
    with parameters.all_or_nothing(tree):
        if split_limit is not None:
            _limit_splits(tree, x, split_limit)
        if leaf_limit is not None and isinstance(tree, HardObliqueTree) and tree.leaf_weight is not None:
            _limit_leaves(tree, x, leaf_limit)
    parameters.refresh(tree)


def _limit(name: str, value: Any) -> int | None:
    return None if value is None else checks.integer(name, value, 1)


def _limit_splits(tree: Router, x: Any, limit: int) -> None:
    if not isinstance(tree, HardObliqueTree):
        fold_offsets(tree)
    weight = _array("split_weight", parameters.read(tree, "split_weight"))
    threshold = _array("split_threshold", tree.split_threshold)
    if (np.count_nonzero(weight, axis=1) > limit).any():
        sample, _ = _sample(tree, x)
        dense = [Split(*pair) for pair in zip(weight * sample.scale, threshold - weight @ sample.center, strict=True)]
        leaves = _leaves(tree, sample) if isinstance(tree, HardObliqueTree) else None
        loss = losses.for_task(tree.task if isinstance(tree, HardObliqueTree) else "regression")
        sparse, leaves = imitate(sample.rows, dense, leaves, loss, _allowed(tree, "split_weight"), limit)

        sparse = [_as_sharp_as(old, new) for old, new in zip(dense, sparse, strict=True)]
        weight = np.stack([split.weight for split in sparse]) / sample.scale
        threshold = np.array([split.threshold for split in sparse]) + weight @ sample.center
        constants = leaves.bias if leaves is not None and leaves.weight is None else None
        parameters.assign(tree, split_weight=weight, split_threshold=threshold, leaf_bias=constants)
    parameters.set_mask(tree, "split_weight", weight != 0)


def _limit_leaves(tree: HardObliqueTree, x: Any, limit: int) -> None:
    sample, leaf_of_row = _sample(tree, x)
    bias, slopes = _leaves(tree, sample)
    assert slopes is not None
    allowed = _allowed(tree, "leaf_weight")
    leaf_rows = topology.rows_by_node(topology.heap(tree.depth), leaf_of_row)[-len(bias) :]
    too_wide = np.flatnonzero(slopes.any(axis=1).sum(axis=1) > limit)
    for leaf in too_wide:
        dense = slopes[leaf].T
        if losses.for_task(tree.task).has_classes:  # what a feature adds to all logits alike changes no probability
            dense = dense - dense.mean(axis=1, keepdims=True)
        sparse, shift = closest_map(sample.rows[leaf_rows[leaf]], dense, allowed[leaf], limit)
        slopes[leaf] = sparse.T
        bias[leaf] += shift
    if len(too_wide):
        slopes /= sample.scale
        assign_leaves(tree, bias - slopes @ sample.center, slopes)
    parameters.set_mask(tree, "leaf_weight", np.count_nonzero(slopes, axis=1) > 0)


def _sample(tree: Router, x: Any) -> tuple[_Sample, np.ndarray]:
    """The rows `x`, or none, and their leaves."""
    if x is None:
        width = tree.in_features
        return _Sample(np.zeros((0, width)), np.zeros(width), np.ones(width)), np.zeros(0, np.int64)
    inputs, leaf = route_sample(tree, x)
    center, scale, _ = moments(lambda function: [function(inputs, np.ones(len(inputs)))])
    return _Sample((inputs - center) / scale, center, scale), leaf


def _leaves(tree: HardObliqueTree, sample: _Sample) -> LeafFits:
    """As they act on the sample's rows."""
    whole_bias, whole_slopes = whole_leaves(tree)
    bias = _array("leaf_bias", whole_bias)
    if whole_slopes is None:
        return LeafFits(bias, None)
    slopes = _array("leaf_weight", whole_slopes)
    return LeafFits(bias + slopes @ sample.center, slopes * sample.scale)


def _allowed(tree: Router, name: str) -> np.ndarray:
    """(splits or leaves, features): what earlier calls have left."""
    allowed = parameters.allowed_features(tree, name)
    return np.ones((len(getattr(tree, name)), tree.in_features), bool) if allowed is None else allowed


def _as_sharp_as(old: Split, new: Split) -> Split:
    """`new`, with the norm of `old`, so that α and the learning rate keep their meaning."""
    old_norm = np.linalg.norm(old.weight)
    new_norm = np.linalg.norm(new.weight)
    if old_norm == 0 or new_norm == 0:
        return new
    return Split(new.weight * (old_norm / new_norm), new.threshold * (old_norm / new_norm))


def _array(name: str, tensor: Any) -> np.ndarray:
    return checks.finite(name, checks.floats(name, tensor)).astype(np.float64)
