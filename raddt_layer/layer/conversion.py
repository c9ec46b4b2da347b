"""From a frozen tree of any shape to the arrays of a complete one, which a layer holds."""

import numpy as np

from .. import checks, losses
from ..frozen.tree import FrozenTree, check_frozen, children_of
from ..losses import Loss


def loss_to_reproduce(frozen: FrozenTree) -> Loss:
    """The loss of the layer that predicts as `frozen` does. Raises if there is no such layer."""
    check_frozen(frozen)
    loss = losses.for_link(None if frozen.output_map is None else frozen.output_map.kind)
    if loss is None or (loss.has_classes and frozen.leaf_bounds is not None):
        part = "output_map" if loss is None else "leaf_bounds"
        raise ValueError(f"a layer cannot reproduce the tree's {part}: to do without, pass frozen.replace({part}=None)")
    if frozen.depth > checks.MAX_COMPLETE_DEPTH:
        raise ValueError(
            f"frozen must have a depth of at most {checks.MAX_COMPLETE_DEPTH} to be padded, got {frozen.depth}"
        )
    return loss


def padded(frozen: FrozenTree) -> FrozenTree:
    """The complete tree that predicts the same, apart from its input clip and its output map.

    A leaf above the last level becomes a subtree of its copies.
    The new splits are random planes through the centre of the data and not zeros: the copies then see different rows,
    so that training can tell them apart.
    """
    n_splits = frozen.n_leaves - 1
    split_source, leaf_source = _sources(frozen)
    is_added = split_source >= n_splits
    copied = np.where(is_added, 0, split_source)
    weight = frozen.split_weight[copied]
    threshold = frozen.split_threshold[copied]

    planes = np.random.default_rng(0).normal(size=(is_added.sum(), frozen.n_features)) / frozen.n_features**0.5
    weight[is_added] = planes if frozen.feature_scale is None else planes / frozen.feature_scale
    threshold[is_added] = 0 if frozen.feature_center is None else weight[is_added] @ frozen.feature_center
    leaf = leaf_source - n_splits
    bias = frozen.leaf_bias[leaf]
    bounds = None if frozen.leaf_bounds is None else frozen.leaf_bounds[:, leaf]
    if frozen.leaf_weight is None:
        return FrozenTree.from_arrays(weight, threshold, bias if bounds is None else bias.clip(*bounds))
    return FrozenTree.from_arrays(weight, threshold, bias, frozen.leaf_weight[leaf], leaf_bounds=bounds)


def with_shares(frozen: FrozenTree, rows: np.ndarray) -> FrozenTree:
    """With each leaf's share of the `rows`, and without the leaves that none of them reaches."""
    counts = np.bincount(frozen.leaf_index(rows), minlength=frozen.n_leaves)
    return frozen.replace(leaf_share=counts / counts.sum()).prune(np.flatnonzero(counts == 0))


def with_unit_splits(frozen: FrozenTree) -> FrozenTree:
    norm = np.linalg.norm(frozen.split_weight, axis=1)
    norm[norm == 0] = 1
    return frozen.replace(
        split_weight=frozen.split_weight / norm[:, None], split_threshold=frozen.split_threshold / norm
    )


def _sources(frozen: FrozenTree) -> tuple[np.ndarray, np.ndarray]:
    """For each split and each leaf of the complete tree, the node of `frozen` in whose place it stands."""
    nodes = np.zeros(1, np.int64)
    levels = [np.zeros(0, np.int64)]
    for _ in range(frozen.depth):
        levels.append(nodes)
        children = np.stack([nodes, nodes], axis=1)  # a leaf is both of its own children
        is_split = nodes < frozen.n_leaves - 1
        children[is_split] = children_of(frozen)[nodes[is_split]]
        nodes = children.ravel()
    return np.concatenate(levels), nodes
