"""How much a fitted tree's predictions depend on each column."""

import numpy as np

from raddt_layer import FrozenTree

_ROWS = 2000  # drawn for the estimate; each used column costs one prediction of so many rows


def permutation_importances(
    tree: FrozenTree, features: np.ndarray, weight: np.ndarray, sources: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """(columns,) each one's share of the mean squared change in the predictions when it is taken from another row.

    The tree's weights alone would mislead: those of correlated columns can be large and cancel.

    Args:
        features, weight: the encoded training rows (rows, features), and their weights (rows,).
        sources: (features,) the column that each feature comes from. A column's features are swapped together.
    """
    counted = weight > 0
    drawn = rng.choice(np.flatnonzero(counted), (2, _ROWS), p=weight[counted] / weight.sum())
    rows = features[drawn[0]]
    other_rows = features[drawn[1]]
    predictions = _predict(tree, rows)
    unit = _output_units(tree, predictions)
    changes = np.zeros(sources[-1] + 1)
    for column in np.unique(sources[_used_features(tree)]):
        change = _predict(tree, np.where(sources == column, other_rows, rows)) - predictions
        changes[column] = np.mean((change / unit) ** 2)
    return changes / changes.sum() if changes.any() else changes


def _predict(tree: FrozenTree, rows: np.ndarray) -> np.ndarray:
    """Values, or a classifier's probabilities."""
    return tree.predict(rows) if tree.output_map is None else np.exp(tree.predict(rows))


def _output_units(tree: FrozenTree, predictions: np.ndarray) -> np.ndarray:
    """(outputs,) what makes changes comparable: a value's range. Probabilities are comparable as they are."""
    if tree.output_map is not None:
        return np.ones(tree.n_outputs)
    ranges = np.ptp(predictions, axis=0)
    return np.where(ranges > 0, ranges, 1)


def _used_features(tree: FrozenTree) -> np.ndarray:
    in_splits = np.asarray(tree.split_weight.any(axis=0))
    return in_splits if tree.leaf_weight is None else in_splits | tree.leaf_weight.any(axis=(0, 1))
