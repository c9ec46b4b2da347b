"""The columns behind a tree's features: its categories, and its *measures*, which are numbers, flags and ranks."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..frozen.columns import Column, feature_ranges, table_of
from ..frozen.spellings import places_by_text
from ..frozen.tree import FrozenTree
from .names import kind_of, level_text, printable

_SHARE_ROUNDING = 1e-6  # of the sum of a column's shares of the rows


def columns_of(tree: FrozenTree) -> tuple[Column, ...]:
    """The input stage. Without one, each feature is a column of numbers; their `fill` then has no meaning."""
    if tree.columns is not None:
        return tree.columns
    names = tree.feature_names or [f"x{feature}" for feature in range(tree.n_features)]
    return tuple(Column(name, "number", fill=0) for name in names)


def columns_with_features(tree: FrozenTree) -> list[tuple[Column, range]]:
    """The input stage, if there is one, with the features that each column fills."""
    columns = tree.columns or ()
    return list(zip(columns, feature_ranges(columns), strict=True))


def codes_by_text(column: Column) -> dict[str, int]:
    """From each text that stands for a category, with a feature or pooled, to what `Column.codes` gives it."""
    places = places_by_text(column.categories + column.pooled)
    return {text: min(place, len(column.categories)) for text, place in places.items()}


def feature_of_code(column: Column) -> np.ndarray:
    """(categories + 2,) which of an unordered column's own features is 1 for each of `Column.codes`; -1 for none."""
    table = table_of(column)
    return np.where(table.any(axis=1), table.argmax(axis=1), -1)


class Category(NamedTuple):
    """A categorical column. It is *complete* if every row has exactly one of its levels."""

    name: str
    features: np.ndarray  # (levels,)
    is_complete: bool
    pool: int | None = None  # the feature of the level that all rare and new values have


def categories_of(tree: FrozenTree) -> list[Category]:
    """A column is complete if it has several levels, unless their means show training rows without any.

    An input stage knows better: only a column with a pool has a level for every value, also for a new one.
    """
    if tree.columns is not None:
        return _categories_of_stage(tree)
    by_name: dict[str, list[int]] = {}
    for feature, pair in enumerate(tree.feature_levels or ()):
        if pair is not None:
            by_name.setdefault(pair[0], []).append(feature)
    is_policy = kind_of(tree) in ("argmax", "clip", "tanh")  # its means may be running estimates
    found = []
    for name, features in by_name.items():
        share = 1.0 if tree.feature_center is None or is_policy else tree.feature_center[features].sum()
        is_complete = len(features) > 1 and share > 1 - _SHARE_ROUNDING
        found.append(Category(printable(name), np.array(features), bool(is_complete)))
    return found


def _categories_of_stage(tree: FrozenTree) -> list[Category]:
    """The feature that marks a number's gaps counts as a column with the one level "missing"."""
    found = []
    for column, features in columns_with_features(tree):
        levels = features if column.kind == "category" else features[1:]
        if levels:
            pool = levels[-1] if column.has_pool else None
            found.append(Category(printable(column.name), np.array(levels), column.has_pool, pool))
    return found


class Measure(NamedTuple):
    """A column that becomes one number: a number, a flag or a rank.

    Attributes:
        value: the feature that holds that number.
        gap: the feature that marks its gaps, if it has one.
    """

    column: Column
    value: int
    gap: int | None

    @property
    def features(self) -> list[int]:
        return [self.value] if self.gap is None else [self.value, self.gap]

    @property
    def n_values(self) -> int | None:
        """A flag or a rank is one of 0 … n_values - 1."""
        return {"flag": 2, "ordered": len(self.column.categories)}.get(self.column.kind)

    def word_for(self, value: float) -> str | None:
        """A flag's or a rank's value in words."""
        if self.n_values is None or value not in range(self.n_values):
            return None
        if self.column.kind == "flag":
            return "true" if value else "false"
        return level_text(self.column.categories[int(value)])

    def fill_text(self, number: Callable[[int, float], str]) -> str:
        """What a gap counts as. `number` writes a value of a feature."""
        assert self.column.fill is not None
        return self.word_for(self.column.fill) or number(self.value, self.column.fill)


def measures_of(tree: FrozenTree) -> list[Measure]:
    return [
        Measure(column, features[0], features[1] if column.marks_gaps else None)
        for column, features in columns_with_features(tree)
        if column.kind != "category"
    ]
