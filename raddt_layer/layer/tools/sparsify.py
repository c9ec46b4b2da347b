"""Limits on the number of a layer's leaves, and on the features that its splits and leaves use."""

import warnings
from typing import Any, cast

import numpy as np
import torch

from ... import checks, losses
from ...trees.imitation import Imitation, closest_map
from ...trees.leaf_fits import LeafFits
from ...trees.splits import Splits
from ..experts.router import TreeRouter, fold_balance
from ..state import calibration, parameters
from ..tree import HardObliqueTree
from .samples import Sample, check_layer, checked_rows, finite_array, rows_on_device


@torch.no_grad()
def sparsify(
    tree: HardObliqueTree | TreeRouter,
    max_features_per_split: int | None = None,
    max_features_per_leaf: int | None = None,
    *,
    max_leaf_nodes: int | None = None,
    x: Any = None,
) -> None:
    """Limit the leaves of a trained `tree`, and the features that each split and leaf uses, in place. Then train on.

    The sparse tree is fitted to give what the dense one gave in `eval()`. With constant leaves it may ask other
    questions and number its leaves otherwise. The fit takes seconds on a table, and up to a minute for hundreds of
    features at depth 6.

    The other weights are exactly 0, and the other leaves are gone. That lasts under any optimiser, also one from
    before the call, and through `refit_leaves`, `adjust_margins` and `freeze`. The tensors `split_mask`, `leaf_mask`
    and `leaf_kept` hold it, which `load_state_dict` and `from_pretrained` bring into a fresh layer. The parameters keep
    their sizes, so read a smaller tree by its methods or by `freeze()`. A further call chooses among what is left.
    `reset_parameters`, or loading a dense `state_dict`, lifts all limits. A weight average that was made before the
    call has none, so start a new one.

    Args:
        tree: a `HardObliqueTree`, or a `TreeRouter`, such as a block's `router`, whose rows are to keep their leaves.
        max_features_per_split: the most features that one split may use, or None for no limit.
        max_features_per_leaf: the same for a linear leaf, counted over all its outputs. A constant leaf uses none.
        max_leaf_nodes: the most leaves, or None for no limit. It needs rows, and a `HardObliqueTree`.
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
    check_layer(tree, HardObliqueTree, TreeRouter)
    split_limit = checks.limit("max_features_per_split", max_features_per_split)
    leaf_limit = checks.limit("max_features_per_leaf", max_features_per_leaf)
    max_leaves = checks.limit("max_leaf_nodes", max_leaf_nodes)
    for name, value in (("max_features_per_leaf", leaf_limit), ("max_leaf_nodes", max_leaves)):
        if value is not None and isinstance(tree, TreeRouter):
            raise ValueError(f"{name} must be None for a TreeRouter, whose leaves are not its own, got {value}")
    for name, parameter in tree.named_parameters():
        finite_array(name, parameter)
    if x is not None:
        x = checked_rows(tree, x)
    elif not tree.recent_rows.is_of_one_rank:  # or each rank would choose other features, and their trees would differ
        x = tree.recent_rows.rows()
    if x is None and max_leaves is not None and max_leaves < tree.n_leaves:
        raise ValueError("max_leaf_nodes needs rows to choose the leaves by, got none: pass x=, the tree's own input")
    if x is None and (split_limit or leaf_limit):
        warnings.warn(
            "sparsify has no rows to fit on, and keeps the largest weights, which loses accuracy: "
            "pass x=, some rows of the tree's own input",
            stacklevel=3,
        )
    parameters.refresh(tree)
    examples = None  # rows and their log-probabilities, for a tree whose leaves alone are too sure
    if x is not None and (offsets := calibration.of(tree)) is not None and offsets.any():
        rows = rows_on_device(tree, x)
        examples = rows, cast(HardObliqueTree, tree).soft_outputs(rows)
    with parameters.all_or_nothing(tree):
        if split_limit is not None or max_leaves is not None:
            _limit_splits(tree, x, split_limit, max_leaves or tree.n_leaves)
        if leaf_limit is not None and isinstance(tree, HardObliqueTree) and tree.leaf_weight is not None:
            _limit_leaves(tree, x, leaf_limit)
        if examples is not None:
            calibration.measure(tree, *examples)
    parameters.refresh(tree)


def _limit_splits(tree: HardObliqueTree | TreeRouter, x: Any, max_features: int | None, max_leaves: int) -> None:
    if isinstance(tree, TreeRouter):
        fold_balance(tree)
    sample, size = Sample(tree, x), max_features or tree.in_features
    children, weight, threshold = sample.splits
    if (np.count_nonzero(weight, axis=1) > size).any() or max_leaves < tree.n_leaves:
        dense = Splits(children, weight * sample.scale, threshold - weight @ sample.center)
        leaves = sample.leaves() if isinstance(tree, HardObliqueTree) else None
        loss = losses.for_task(tree.task if isinstance(tree, HardObliqueTree) else "regression")
        small = Imitation(sample.rows, dense, leaves, loss, _allowed(tree, "split_weight"), size)
        small.fit(max_leaves, None if leaves is None or leaves.weight is None else _allowed(tree, "leaf_weight"))

        old_splits, old_leaves = np.split(small.old_nodes, [small.splits.n_splits])
        is_pruned = len(old_leaves) < dense.n_leaves
        if is_pruned:
            leaf_rows = np.arange(len(tree.split_threshold) + 1)
            kept = leaf_rows[parameters.rows_of(tree, "leaf_bias")][old_leaves - dense.n_splits]
            tree.leaf_kept = torch.from_numpy(np.isin(leaf_rows, kept))
        weight, threshold = _as_sharp_as(dense.weight[old_splits], small.splits)
        weight = weight / sample.scale
        parameters.assign(tree, split_weight=weight, split_threshold=threshold + weight @ sample.center)
        if leaves is not None and (leaves.weight is None or is_pruned):
            sample.assign_leaves(small.leaves)
    if max_features is not None:
        parameters.allow_features(tree, "split_weight", weight != 0)


def _limit_leaves(tree: HardObliqueTree, x: Any, limit: int) -> None:
    sample, allowed = Sample(tree, x), _allowed(tree, "leaf_weight")
    bias, slopes = sample.leaves()
    assert slopes is not None
    leaf_rows = sample.rows_by_node()[-len(bias) :]
    too_wide = np.flatnonzero(slopes.any(axis=1).sum(axis=1) > limit)
    for leaf in too_wide:
        dense = slopes[leaf].T
        if losses.for_task(tree.task).has_classes:  # what a feature adds to all logits alike changes no probability
            dense = dense - dense.mean(axis=1, keepdims=True)
        sparse, shift = closest_map(sample.rows[leaf_rows[leaf]], dense, allowed[leaf], limit)
        slopes[leaf] = sparse.T
        bias[leaf] += shift
    if len(too_wide):
        sample.assign_leaves(LeafFits(bias, slopes))
    parameters.allow_features(tree, "leaf_weight", np.count_nonzero(slopes, axis=1) > 0)


def _allowed(tree: HardObliqueTree | TreeRouter, name: str) -> np.ndarray:
    """(splits or leaves, features): what earlier calls have left."""
    allowed = parameters.allowed_features(tree, name)
    n_rows = tree.n_leaves - (name == "split_weight")
    return np.ones((n_rows, tree.in_features), bool) if allowed is None else allowed


def _as_sharp_as(old_weight: np.ndarray, new: Splits) -> tuple[np.ndarray, np.ndarray]:
    """The new weights and thresholds at the old norms, so that α and the learning rate keep their meaning."""
    old_norm = np.linalg.norm(old_weight, axis=1)
    new_norm = np.linalg.norm(new.weight, axis=1)
    factor = np.divide(old_norm, new_norm, out=np.ones(new.n_splits), where=(old_norm > 0) & (new_norm > 0))
    return new.weight * factor[:, None], new.threshold * factor
