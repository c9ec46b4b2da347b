"""How much a fitted tree's predictions depend on each column."""

import numpy as np

from raddt_layer import FrozenTree

_ROWS = 2000  # drawn for the estimate; each used column costs one prediction of so many rows


def permutation_importances(
    tree: FrozenTree, features: np.ndarray, weight: np.ndarray, widths: list[int], rng: np.random.Generator
) -> np.ndarray:
    """(columns,) each one's share of the mean squared change in the predictions when it is taken from another row.

    The tree's weights alone would mislead: those of correlated columns can be large and cancel.

    Args:
        features, weight: the encoded training rows (rows, features), and their weights (rows,).
        widths: how many features each column has. A column's features are swapped together.
    """
    counted = weight > 0
    drawn = rng.choice(np.flatnonzero(counted), (2, _ROWS), p=weight[counted] / weight.sum())
    rows = features[drawn[0]]
    other_rows = features[drawn[1]]
    predictions = _predict(tree, rows)
    unit = _output_units(tree, predictions)
    sources = np.repeat(np.arange(len(widths)), widths)
    changes = np.zeros(len(widths))
    mixed = rows.copy()
    for column in np.unique(sources[_used_features(tree)]):
        own = np.flatnonzero(sources == column)
        mixed[:, own] = other_rows[:, own]
        change = _predict(tree, mixed) - predictions
        mixed[:, own] = rows[:, own]
        changes[column] = np.mean((change / unit) ** 2)
    return changes / changes.sum() if changes.any() else changes


def _classifies(tree: FrozenTree) -> bool:
    return tree.output_map is not None and tree.output_map.kind == "log_softmax"


def _predict(tree: FrozenTree, rows: np.ndarray) -> np.ndarray:
    """Values, or a classifier's probabilities."""
    return np.exp(tree.predict(rows)) if _classifies(tree) else tree.predict(rows)


def _output_units(tree: FrozenTree, predictions: np.ndarray) -> np.ndarray:
    """(outputs,) what makes changes comparable: a value's range. Probabilities are comparable as they are."""
    if _classifies(tree):
        return np.ones(tree.n_outputs)
    ranges = np.ptp(predictions, axis=0)
    return np.where(ranges > 0, ranges, 1)


def _used_features(tree: FrozenTree) -> np.ndarray:
    in_splits = np.asarray(tree.split_weight.any(axis=0))
    return in_splits if tree.leaf_weight is None else in_splits | tree.leaf_weight.any(axis=(0, 1))
