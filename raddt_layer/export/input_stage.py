"""What the exports of raw columns share: a tree's columns, and the texts by which a category may arrive."""

import numpy as np

from ..frozen.columns import Column, table_of
from ..frozen.spellings import places_by_text
from ..frozen.tree import FrozenTree


def columns_of(tree: FrozenTree) -> tuple[Column, ...]:
    """The input stage. Without one, each feature is a column of numbers; their `fill` then has no meaning."""
    if tree.columns is not None:
        return tree.columns
    names = tree.feature_names or [f"x{feature}" for feature in range(tree.n_features)]
    return tuple(Column(name, "number", fill=0) for name in names)


def codes_by_text(column: Column) -> dict[str, int]:
    """From each text that stands for a category, with a feature or pooled, to what `Column.codes` gives it."""
    places = places_by_text(column.categories + column.pooled)
    return {text: min(place, len(column.categories)) for text, place in places.items()}


def feature_of_code(column: Column) -> np.ndarray:
    """(categories + 2,) which of an unordered column's own features is 1 for each of `Column.codes`; -1 for none."""
    table = table_of(column)
    return np.where(table.any(axis=1), table.argmax(axis=1), -1)
