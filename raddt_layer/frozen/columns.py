"""A tree's input stage: how each column of a raw table becomes the tree's features.

The columns fill the features from left to right, each as many as it has `feature_names`: see `feature_ranges`.
`Column` says what they are. For a categorical column, an exporter can look them up in `table_of`.
"""

import datetime
import inspect
import reprlib
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from .. import checks
from . import spellings
from .cells import as_numbers, as_objects, by_name, labelled_columns
from .spellings import Form, Value, as_value, is_value, spelling

KINDS = ("number", "flag", "category", "ordered")

_NEW = -1  # the place of a value that training did not see
_GAP = -2
_TIMES = (datetime.date, datetime.time, np.datetime64)

# A column that is almost wholly pooled gets a warning, as the tree cannot tell its rows apart. That guesses at no
# format: in training it names identifiers, and numbers or dates held as text; later, a batch spelt in another way.
_LEAST_CELLS = 5  # fewer say nothing about their column
_ALMOST_ALL = 0.8


@dataclass(frozen=True)
class Column:
    """One column of a raw table, and how it becomes features of a `FrozenTree`.

    | kind | its features | a gap | a value that is none of `categories` |
    |---|---|---|---|
    | `"number"`, `"flag"` | the value, with true as 1 | counts as `fill` | |
    | `"ordered"` | `rank(name)`: the place in `categories`, from 0 | counts as the rank `fill` | is a gap |
    | `"category"` | `name=value`, 0 or 1, for each category | is such a value, unless marked | see `has_pool` |

    None, NaN, `pd.NA` and a polars null are all gaps. If a real category is called "missing" or "other", the added
    feature of that name has the word in parentheses.

    A cell whose type a reader has changed is still its category: the number 7 is "007", and True is "yes". If it could
    be either of two, such as "07" and "007", it is refused.

    Attributes:
        name: its label, by which it is found in a frame.
        kind: "number", "flag" (true or false), "category" or "ordered" (categories with an order).
        categories: those with a feature of their own; or, if it is ordered, all of them from the lowest.
            They are texts, numbers or booleans. 1, 1.0 and "1" are the same category.
        fill: what a gap counts as: a number, 0 or 1 for a flag, or a place in `categories` if it is ordered.
            A column of the kind "category" has none.
        marks_gaps: whether a gap has a feature of its own, `name=missing`, which is 1 for a gap and else 0.
        has_pool: whether a "category" has a last feature, `name=other`, for all other values and for gaps that are
            not marked. Without it, these are 0 in all of the column's features.
        pooled: up to 1,000 of the rare categories that training put in the pool. They tell a rare value from a new one.

    >>> Column("age", "number", fill=28, marks_gaps=True).encode([40, None])
    array([[40.,  0.],
           [28.,  1.]])
    """

    name: str
    kind: str
    categories: tuple[Value, ...] = ()
    _: KW_ONLY
    fill: float | None = None
    marks_gaps: bool = False
    has_pool: bool = False
    pooled: tuple[Value, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise ValueError(f"a column's name must be text, got {reprlib.repr(self.name)}")
        checks.choice(self._part("kind"), self.kind, KINDS)
        checks.choice(self._part("marks_gaps"), self.marks_gaps, (False, True))
        checks.choice(self._part("has_pool"), self.has_pool, (False, True) if self.kind == "category" else (False,))
        object.__setattr__(self, "categories", self._checked_values("categories", allowed=self.is_categorical))
        object.__setattr__(self, "pooled", self._checked_values("pooled", allowed=self.has_pool))
        texts = [spelling(value) for value in self._known]
        if len(set(texts)) < len(texts):
            raise ValueError(f"{self._part('categories')} must differ, got {max(texts, key=texts.count)!r} twice")
        if self.is_categorical and not (self.categories or self.has_pool or self.marks_gaps):
            raise ValueError(f"{self._part('categories')} must not be empty")
        object.__setattr__(self, "fill", self._checked_fill())

    def _part(self, attribute: str) -> str:
        return f"{attribute} of column {self.name!r}"

    def _checked_values(self, attribute: str, allowed: bool) -> tuple[Value, ...]:
        values = getattr(self, attribute)
        if not (isinstance(values, list | tuple) and all(map(is_value, values))):
            accepted = "a list of texts, finite numbers or booleans"
            raise ValueError(f"{self._part(attribute)} must be {accepted}, got {reprlib.repr(values)}")
        if values and not allowed:
            raise ValueError(f"{self._part(attribute)} must be empty for such a column, got {reprlib.repr(values)}")
        return tuple(values)

    def _checked_fill(self) -> float | None:
        fill: Any = self.fill
        name = self._part("fill")
        if self.kind == "category":
            return checks.choice(name, fill, (None,))
        if np.ndim(fill) or isinstance(fill, str | None) or not np.isfinite(checks.floats(name, fill)):
            raise ValueError(f"{name} must be a finite number, got {reprlib.repr(fill)}")
        n_places = 2 if self.kind == "flag" else len(self.categories)
        if self.kind != "number" and fill not in range(n_places):
            raise ValueError(f"{name} must be a whole number from 0 to {n_places - 1}, got {fill}")
        return float(fill)

    @property
    def is_categorical(self) -> bool:
        """Whether its cells are categories, in an order or not."""
        return self.kind in ("category", "ordered")

    @cached_property
    def feature_levels(self) -> tuple[tuple[str, str] | None, ...]:
        """Its part of `FrozenTree.feature_levels`."""
        if self.kind != "category":
            return (None, (self._value_name, "missing")) if self.marks_gaps else (None,)
        levels = [str(value) for value in self.categories]
        for word in ["missing"] * self.marks_gaps + ["other"] * self.has_pool:
            while word in levels:  # a real category has that name
                word = f"({word})"
            levels.append(word)
        return tuple((self.name, level) for level in levels)

    @cached_property
    def feature_names(self) -> tuple[str, ...]:
        """Its part of `FrozenTree.feature_names`."""
        return tuple(self._value_name if pair is None else "=".join(pair) for pair in self.feature_levels)

    @property
    def _value_name(self) -> str:
        return f"rank({self.name})" if self.kind == "ordered" else self.name

    def codes(self, cells: Any) -> np.ndarray:
        """(rows,) each cell's place in `categories`. With n categories, any other value gets n, and a gap n + 1."""
        return self._codes(cells, warn=False)

    def encode(self, cells: Any, *, warn: bool = True) -> np.ndarray:
        """(rows, its features) float64, for a Series, an array or a list of this column's cells.

        With `warn`, values that training did not see get a warning if the column has no pool, or if they are almost
        all of the batch: at least 5, and four fifths of the cells that are no gaps.
        """
        if self.is_categorical:
            return self._features_of_codes(self._codes(cells, warn))
        return self._features_of_numbers(as_numbers(self.name, cells))

    def _codes(self, cells: Any, warn: bool) -> np.ndarray:
        objects = as_objects(self.name, cells, allow_times=True)
        places = np.array([_GAP if cell is None else self._place_of(cell) for cell in objects], np.int64)
        new = np.flatnonzero(places == _NEW)
        n_cells = int(np.count_nonzero(places != _GAP))
        other = len(self.categories)  # if that is 0, no spelling would change a prediction
        if warn and other and len(new) and (is_almost_all(len(new), n_cells) or not self.has_pool):
            warn_user(
                f"column {self.name!r} has {len(new)} values that fit did not see, such as {objects[new[0]]!r}, among "
                f"{n_cells}. The tree cannot tell them apart: check their spelling against "
                f"{reprlib.repr(list(self.categories))}"
            )
        return np.where(places >= 0, np.minimum(places, other), other + (places == _GAP))

    def _place_of(self, cell: Any) -> int:
        """Its place in `categories + pooled`, or _NEW."""
        by_text, by_form, has_numbers = self._lookup
        value = cell if isinstance(cell, str) else as_value(cell)
        place = by_text.get(spelling(value), _NEW)
        if place != _NEW and (isinstance(value, str) or not isinstance(self._known[place], str)):
            return place
        if isinstance(cell, _TIMES) and (text := spellings.first_in_other_notation(cell, self.categories)):
            raise self._unclear(f"the date or time {cell}, but its categories are written as {text!r}")
        if isinstance(value, str) and has_numbers:
            with suppress(ValueError):
                value = float(value)
        if isinstance(value, str):
            return _NEW
        places = by_form.get(value if isinstance(value, float) else str(value).lower(), [_NEW])
        if len(places) > 1 and places[0] < len(self.categories):  # among pooled ones it does not matter
            candidates = reprlib.repr([self._known[place] for place in places])
            raise self._unclear(f"{value!r}, which could be any of its categories {candidates}")
        return places[0]

    def _unclear(self, cell: str) -> ValueError:
        remedy = "read the column in the type that it had in fit, as with dtype=str"
        return ValueError(f"column {self.name!r} holds {cell}: {remedy}")

    @cached_property
    def _known(self) -> tuple[Value, ...]:
        return self.categories + self.pooled

    @cached_property
    def _lookup(self) -> tuple[dict[str, int], dict[Form, list[int]], bool]:
        known = self._known
        return spellings.places_by_text(known), spellings.places_by_form(known), spellings.are_numbers(known)

    def _features_of_numbers(self, values: np.ndarray) -> np.ndarray:
        assert self.fill is not None
        is_gap = np.isnan(values)
        filled = np.where(is_gap, self.fill, values)
        return np.column_stack([filled, is_gap]) if self.marks_gaps else filled[:, None]

    def _features_of_codes(self, codes: np.ndarray) -> np.ndarray:
        n_known = len(self.categories)
        if self.kind == "ordered":
            return self._features_of_numbers(np.where(codes < n_known, codes, np.nan))
        pool = n_known + self.marks_gaps  # without a pool, this is past the last feature
        feature_of_code = np.array([*range(n_known), pool, n_known if self.marks_gaps else pool])
        return (feature_of_code[codes, None] == np.arange(len(self.feature_names))).astype(np.float64)


def is_almost_all(n_pooled: int, n_cells: int) -> bool:
    """Whether so many of a column's cells, gaps aside, are too many to be its rare values."""
    return n_pooled >= max(_LEAST_CELLS, _ALMOST_ALL * n_cells)


def warn_user(message: str) -> None:
    """Calls of many depths lead here, and the warning should point at the user's line."""
    frame = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("raddt_layer.", "raddt_integrations.")):
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)


def table_of(column: Column) -> np.ndarray:
    """(categories + 2, its features) of a categorical column: a row for each category, any other value, and a gap."""
    return column._features_of_codes(np.arange(len(column.categories) + 2))


def feature_ranges(columns: Sequence[Column]) -> list[range]:
    """For each column, the tree's features that it fills."""
    ends = accumulate((len(column.feature_names) for column in columns), initial=0)
    return [range(start, stop) for start, stop in pairwise(ends)]


def names_and_levels(columns: Sequence[Column]) -> dict[str, Any]:
    """The `feature_names` and `feature_levels` of a tree with these columns."""
    levels = tuple(pair for column in columns for pair in column.feature_levels)
    return {
        "feature_names": tuple(name for column in columns for name in column.feature_names),
        "feature_levels": levels if any(levels) else None,
    }


def renamed(columns: Sequence[Column], feature_names: Sequence[str] | None) -> tuple[Column, ...] | None:
    """The columns, with numbers and flags named as their features. None if `feature_names` differ in more than that."""
    if feature_names is None:
        return None
    found = []
    for old, features in zip(columns, feature_ranges(columns), strict=True):
        new = old if old.is_categorical else replace(old, name=feature_names[features[0]])
        names = zip(feature_names[features.start : features.stop], old.feature_names, new.feature_names, strict=True)
        if any(given not in accepted for given, *accepted in names):
            return None
        found.append(new)
    return tuple(found) if len({column.name for column in found}) == len(found) else None


def rescaled(columns: Sequence[Column], center: np.ndarray, scale: np.ndarray) -> tuple[Column, ...] | None:
    """The columns for the features `center + scale * x`. None if that changes a feature that is not a number."""
    is_changed = (center != 0) | (scale != 1)
    found = []
    for column, features in zip(columns, feature_ranges(columns), strict=True):
        if column.kind == "number":
            column = replace(column, fill=center[features[0]] + scale[features[0]] * column.fill)
            features = features[1:]
        if is_changed[features].any():
            return None
        found.append(column)
    return tuple(found)


def raw_cells(columns: Sequence[Column], X: Any) -> list[Any] | None:
    """Each column's cells, if X is a raw frame or row. None if it holds features: unlabelled, or under their names."""
    by_label = labelled_columns(X)
    if by_label is None:
        return None
    labels = list(by_label)
    names = [column.name for column in columns]
    if not set(names) <= set(labels):
        positions = [str(position) for position in range(len(labels))]
        if set(labels) == set(positions) and names == [f"x{position}" for position in positions]:
            return by_name(by_label, positions)  # an estimator gave these names to a frame that had none
        if labels == positions and hasattr(X, "iloc"):
            return None
    holds_features = labels != names and tuple(labels) == names_and_levels(columns)["feature_names"]
    return None if holds_features else by_name(by_label, names)
