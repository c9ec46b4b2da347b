"""Where a tree's rows lie, for judging rounding and for choosing the limits of a plot."""

from typing import Any

import numpy as np

from .. import checks
from ..frozen.tree import FrozenTree, clipped_rows


def typical(tree: FrozenTree) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's centre and spread. If the tree does not say: the point nearest to its splits, and 1."""
    center = tree.feature_center
    if center is None:
        weight, threshold = tree.split_weight[:1000], tree.split_threshold[:1000]
        size = np.abs(weight).max(axis=1)
        center = np.linalg.lstsq(weight[size > 0] / size[size > 0, None], threshold[size > 0] / size[size > 0])[0]
    return center, np.ones(tree.n_features) if tree.feature_scale is None else tree.feature_scale


def sample_rows(tree: FrozenTree, x: Any) -> np.ndarray:
    """The rows `x`, checked; without them, normal rows of typical size."""
    if x is None:
        center, scale = typical(tree)
        return np.random.default_rng(0).normal(center, scale, (max(min(2000, 10**7 // len(center)), 10), len(center)))
    try:
        clipped_rows(tree, x)  # checks the width and the column names
    except ValueError as error:
        raise ValueError(
            f"the rows do not fit the tree (an estimator's tree takes estimator.encode(X)): {error}"
        ) from None
    rows = checks.floats("x", x).reshape(-1, tree.n_features).astype(np.float64)
    if len(rows) == 0:
        raise ValueError(f"x must have at least one row, got shape {rows.shape}")
    return checks.finite("x", rows, tree.feature_names)
