"""What one row holds in each column, in words."""

from typing import Any, NamedTuple

import numpy as np

from ..frozen.cells import as_objects
from ..frozen.columns import raw_cells
from .categories import Category
from .names import printable
from .raw_columns import columns_with_features, level_text
from .wording import Wording


class Cell(NamedTuple):
    features: np.ndarray  # those that its column fills
    text: str  # such as `age = 30` or `age is missing`
    is_gap: bool = False


def cells_of(words: Wording, row: Any, x: np.ndarray, names: list[str]) -> list[Cell]:
    """One for each column. `x` (features,) is what the splits see of the `row`, and `names` are its features'."""
    return _encoded_cells(words, x, names) if words.tree.columns is None else _raw_cells(words, row, x, names)


def cells_with_weight(cells: list[Cell], weight: np.ndarray) -> list[Cell]:
    return [cell for cell in cells if weight[cell.features].any()]


def _encoded_cells(words: Wording, x: np.ndarray, names: list[str]) -> list[Cell]:
    """Of a tree without an input stage. `names` are those of the features."""
    return [
        Cell(column.features if isinstance(column, Category) else np.array([column]), _text(words, column, x, names))
        for column in words.columns(np.arange(len(x)))
    ]


def _text(words: Wording, column: Category | int, x: np.ndarray, names: list[str]) -> str:
    """What the features `x` hold in this column."""
    if not isinstance(column, Category):
        return f"{names[column]} = {words.cell_value(column, x[column])}"
    own = column.features[x[column.features] != 0]
    if len(own) == 0:
        return f"{column.name} has none of the known levels"
    if len(own) == 1 and x[own[0]] == 1:
        return f"{column.name} = {words.level(own[0], in_set=True)}"
    return ", ".join(_text(words, feature, x, names) for feature in own.tolist())


def _raw_cells(words: Wording, row: Any, x: np.ndarray, names: list[str]) -> list[Cell]:
    """Of a tree with an input stage. If the `row` is raw, it also shows gaps that are not marked, and pooled values."""
    assert words.tree.columns is not None
    raw = raw_cells(words.tree.columns, row)
    measures = {measure.value: measure for measure in words.measures}
    categories = {category.features[0]: category for category in words.categories}
    cells = []
    for index, (column, features) in enumerate(columns_with_features(words.tree)):
        name = printable(column.name)
        given = "" if raw is None else as_objects(name, raw[index], allow_times=True)[0]
        measure = measures.get(features[0])
        is_gap = given is None or (measure is not None and measure.gap is not None and x[measure.gap] == 1)
        if column.kind == "ordered" and raw is not None and given is not None:
            is_gap = column.codes([given])[0] == len(column.categories)
        if is_gap:
            text = f"{name} is missing"
            if measure is not None:
                text += f" and counts as {measure.fill_text(words.cell_value)}"
        elif measure is not None:
            word = measure.word_for(x[measure.value])
            text = _text(words, measure.value, x, names) if word is None else f"{name} = {word}"
        elif raw is None:
            text = _text(words, categories[features[0]], x, names)
        else:
            text = f"{name} = {level_text(given)}"
        cells.append(Cell(np.array(features), text, bool(is_gap)))
    return cells
