"""Where a tree's rows lie, for judging rounding and for choosing the limits of a plot."""

from typing import Any

import numpy as np

from .. import checks
from ..frozen.tree import FrozenTree
from .input_stage import categories_of, measures_of

# These bound the time and memory that a very large or very wide tree takes.
_MAX_SPLITS_FOR_CENTER = 1000
_MAX_RANDOM_NUMBERS = 10**7
_MIN_RANDOM_ROWS = 10
_MAX_RANDOM_ROWS = 2000


def typical(tree: FrozenTree) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's centre and spread. If the tree does not say: the point nearest to its splits, and 1."""
    center = _nearest_to_splits(tree) if tree.feature_center is None else tree.feature_center
    scale = np.ones(tree.n_features) if tree.feature_scale is None else tree.feature_scale
    return center, scale


def _nearest_to_splits(tree: FrozenTree) -> np.ndarray:
    """Least squares on the top splits' equations, each scaled so that its largest weight is 1."""
    weight = tree.split_weight[:_MAX_SPLITS_FOR_CENTER]
    threshold = tree.split_threshold[:_MAX_SPLITS_FOR_CENTER]
    size = np.abs(weight).max(axis=1)
    is_plane = size > 0
    return np.linalg.lstsq(weight[is_plane] / size[is_plane, None], threshold[is_plane] / size[is_plane])[0]


def sample_rows(tree: FrozenTree, x: Any) -> np.ndarray:
    """(rows, features) float64: the rows `x`, checked; without them, random rows of typical size, always the same."""
    if x is None:
        center, scale = typical(tree)
        n_rows = np.clip(_MAX_RANDOM_NUMBERS // tree.n_features, _MIN_RANDOM_ROWS, _MAX_RANDOM_ROWS)
        rng = np.random.default_rng(0)
        rows = rng.normal(center, scale, (n_rows, tree.n_features))
        for category in categories_of(tree):
            n_levels = len(category.features)
            level = rng.integers(n_levels if category.is_complete else n_levels + 1, size=(n_rows, 1))
            rows[:, category.features] = level == np.arange(n_levels)
        for measure in measures_of(tree):
            values = rows[:, measure.value]
            if measure.n_values is not None:
                values[:] = values.round().clip(0, measure.n_values - 1)
            if measure.gap is not None:
                values[rows[:, measure.gap] == 1] = measure.column.fill
        return rows
    try:
        features = tree.encode(x)
    except ValueError as error:
        hint = " (an estimator's tree takes estimator.encode(X))" if tree.columns is None else ""
        raise ValueError(f"the rows do not fit the tree{hint}: {error}") from None
    rows = features.reshape(-1, tree.n_features).astype(np.float64)
    if len(rows) == 0:
        raise ValueError(f"x must have at least one row, got shape {rows.shape}")
    return checks.finite("x", rows, tree.feature_names)
