"""Where a tree's rows lie, for judging rounding and for choosing the limits of a plot."""

from typing import Any

import numpy as np

from .. import checks
from ..frozen.tree import FrozenTree
from .inputs import inputs_of

# These bound the time and memory that a very large or very wide tree takes.
_MAX_SPLITS_FOR_CENTER = 1000
_MAX_RANDOM_NUMBERS = 10**7
_MIN_RANDOM_ROWS = 10
_MAX_RANDOM_ROWS = 2000


def typical(tree: FrozenTree) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's centre and spread. If the tree does not say: the point nearest to its top splits, and 1."""
    scale = np.ones(tree.n_features) if tree.feature_scale is None else tree.feature_scale
    if tree.feature_center is not None:
        return tree.feature_center, scale
    planes = np.flatnonzero(tree.split_weight[:_MAX_SPLITS_FOR_CENTER].any(axis=1))
    size = np.abs(tree.split_weight[planes]).max(axis=1)
    return np.linalg.lstsq(tree.split_weight[planes] / size[:, None], tree.split_threshold[planes] / size)[0], scale


def sample_rows(tree: FrozenTree, x: Any) -> np.ndarray:
    """(rows, features) float64: the rows `x`, checked; without them, random rows of typical size, always the same."""
    if x is None:
        n_rows = np.clip(_MAX_RANDOM_NUMBERS // tree.n_features, _MIN_RANDOM_ROWS, _MAX_RANDOM_ROWS)
        rng = np.random.default_rng(0)
        rows = rng.normal(*typical(tree), (n_rows, tree.n_features))
        for own in inputs_of(tree):
            if n_levels := len(own.levels):
                level = rng.integers(n_levels if own.is_complete else n_levels + 1, size=(n_rows, 1))
                rows[:, own.levels] = level == np.arange(n_levels)
            if own.words:
                rows[:, own.value] = rows[:, own.value].round().clip(0, len(own.words) - 1)
            if own.gap is not None:
                rows[rows[:, own.gap] == 1, own.value] = own.fill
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
