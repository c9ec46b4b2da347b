"""What the exports of raw columns share: a tree's columns, and the texts by which a category may arrive."""

import numpy as np

from ..frozen.cells import spelling
from ..frozen.columns import Column, table_of
from ..frozen.tree import FrozenTree


def columns_of(tree: FrozenTree) -> tuple[Column, ...]:
    """The input stage. Without one, each feature is a column of numbers; their `fill` then has no meaning."""
    if tree.columns is not None:
        return tree.columns
    names = tree.feature_names or [f"x{feature}" for feature in range(tree.n_features)]
    return tuple(Column(name, "number", fill=0) for name in names)


def other_spellings(column: Column) -> dict[str, int]:
    """Texts that stand for a category once a table's cells are turned into text, each with that category's place.

    A whole number is written 1.0 if its column holds floats, as one with gaps often does.
    """
    found = {}
    for place, category in enumerate(column.categories):
        text = spelling(category)
        if text.removeprefix("-").isdecimal():
            found[f"{text}.0"] = place
    return without_real_categories(column, found)


def without_real_categories(column: Column, codes: dict[str, int]) -> dict[str, int]:
    """A text that training saw as a category means that category, and nothing else."""
    real = {spelling(category) for category in column.categories + column.pooled}
    return {text: code for text, code in codes.items() if text not in real}


def feature_of_code(column: Column) -> np.ndarray:
    """(categories + 2,) which of an unordered column's own features is 1 for each of `Column.codes`; -1 for none."""
    table = table_of(column)
    return np.where(table.any(axis=1), table.argmax(axis=1), -1)
