"""From a frozen tree of any shape to the arrays of a complete one."""

import numpy as np

from .. import checks
from ..frozen.tree import FrozenTree, check_frozen, children_of, has_drift_clip


def check_reproducible(frozen: FrozenTree) -> bool:
    """Raise unless a layer can predict as `frozen` does. Returns whether it is a classifier."""
    check_frozen(frozen)
    classify = frozen.output_map is not None and frozen.output_map.kind == "log_softmax"
    parts = ([] if has_drift_clip(frozen) else ["input_clip"]) + ["leaf_bounds"] + ([] if classify else ["output_map"])
    if present := [part for part in parts if getattr(frozen, part) is not None]:
        raise ValueError(
            f"a layer cannot reproduce the tree's {' and '.join(present)}: "
            f"to do without, pass frozen.replace({', '.join(f'{part}=None' for part in present)})"
        )
    if frozen.depth > checks.MAX_COMPLETE_DEPTH:
        raise ValueError(
            f"frozen must have a depth of at most {checks.MAX_COMPLETE_DEPTH} to be padded, got {frozen.depth}"
        )
    return classify


def complete(frozen: FrozenTree, unit_norm: bool) -> dict[str, np.ndarray | None]:
    """The layer's parameters, by name.

    A leaf above the last level becomes a subtree of its copies. The new splits are random planes through the centre of
    the data and not zeros: the copies then see different rows, so that training can tell them apart.
    """
    n_splits, nodes, sources = frozen.n_leaves - 1, np.zeros(1, np.int64), [np.zeros(0, np.int64)]
    for _ in range(frozen.depth):
        sources.append(nodes)
        children, is_split = np.stack([nodes, nodes], axis=1), nodes < n_splits
        children[is_split] = children_of(frozen)[nodes[is_split]]
        nodes = children.ravel()
    source, leaf = np.concatenate(sources), nodes - n_splits
    added = source >= n_splits
    weight, threshold = frozen.split_weight[source * ~added], frozen.split_threshold[source * ~added]

    planes = np.random.default_rng(0).normal(size=(added.sum(), frozen.n_features)) / frozen.n_features**0.5
    weight[added] = planes if frozen.feature_scale is None else planes / frozen.feature_scale
    threshold[added] = 0 if frozen.feature_center is None else weight[added] @ frozen.feature_center
    if unit_norm:
        norm = np.linalg.norm(weight, axis=1)
        norm[norm == 0] = 1
        weight, threshold = weight / norm[:, None], threshold / norm
    return {
        "split_weight": weight,
        "split_threshold": threshold,
        "leaf_bias": frozen.leaf_bias[leaf],
        "leaf_weight": None if frozen.leaf_weight is None else frozen.leaf_weight[leaf],
    }
