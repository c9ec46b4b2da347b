"""From the cells of a training table to its `Column`s: their kinds, which categories are rare, and what fills a gap."""

import numbers
import reprlib
from collections import Counter
from decimal import Decimal
from typing import Any

import numpy as np

from .cells import as_numbers, as_objects, declared_categories, has_plain_numbers
from .columns import Column, is_almost_all, warn_user
from .spellings import Value, as_value, spelling

# A category, or a column's gaps, needs so many rows to have a feature of its own. A small table asks for its share.
_ENOUGH_ROWS = 10
_ENOUGH_SHARE = 1 / 30
_ENOUGH_IF_MOST_ARE_RARE = 3
_MAX_CATEGORIES = 500
_MAX_POOLED_ON_RECORD = 1000  # more would only copy a column of identifiers into the tree's file

# Numbers among which some text has strayed: many different texts, nearly all of which are numbers.
_MANY_TEXTS = 20
_NUMERIC_SHARE = 0.9


def find_column(name: str, cells: Any, rows: np.ndarray | None = None) -> Column:
    """The `Column` for these training cells, as the scikit-learn estimators find it.

    A gap is filled with the median. Gaps are marked, and a category has a feature, if enough rows show them: 10, or one
    row in thirty if there are fewer than 300. Rarer categories are pooled, and so are all but the 500 commonest. If
    that would pool most rows, three rows are enough. A warning names a column of which the first limits pool four
    fifths, unless the lower one saves as much: it may hold identifiers, or numbers or dates as text.

    Dates and times are refused. So are numbers with stray text among them: over 20 different texts, of which over 90%
    but not all are numbers. Use `pd.to_numeric(column, errors="coerce")`, or `astype("category")` if they are codes.

    Args:
        name: the column's label.
        cells: one of the columns that `read_columns` gives, or a 1-d array of numbers.
        rows: (rows,) booleans that mark the rows to learn from; by default all.

    >>> find_column("age", np.array([20, 30, 70, np.nan])).fill
    30.0
    """
    counted = np.arange(len(cells)) if rows is None else np.flatnonzero(rows)
    if isinstance(cells, np.ndarray):
        return _numeric(name, "flag" if cells.dtype == bool else "number", as_numbers(name, cells)[counted])
    if has_plain_numbers(cells) and not np.isnan(values := as_numbers(name, cells)[counted]).all():
        return _numeric(name, "number", values)

    declared = declared_categories(cells)
    all_objects = as_objects(name, cells, allow_times=declared is not None)
    objects = [all_objects[row] for row in counted]
    one_of_each_type = list({type(cell): cell for cell in objects if cell is not None}.values())
    if not one_of_each_type:  # nothing tells its kind, so it takes whatever comes later
        return Column(name, "category", has_pool=True)
    if declared is not None:
        categories, is_ordered = declared
        if is_ordered:
            order = tuple(as_value(category) for category in categories if category is not None)
            codes = Column(name, "ordered", order, fill=0).codes(objects)
            return _numeric(name, "ordered", np.where(codes < len(order), codes, np.nan), order)
        seen = set(objects) - {None}
        return _category(name, [category for category in categories if category in seen] or sorted(seen), objects)
    if all(isinstance(cell, str) for cell in one_of_each_type):
        texts = sorted(set(objects) - {None})
        _refuse_stray_text(name, texts)
        return _category(name, texts, objects)
    if all(isinstance(cell, bool | np.bool_) for cell in one_of_each_type):
        return _numeric(name, "flag", as_numbers(name, objects))
    if all(isinstance(cell, numbers.Real | Decimal) for cell in one_of_each_type):
        return _numeric(name, "number", as_numbers(name, objects))
    raise ValueError(
        f"column {name!r} must hold numbers, booleans or text, and only one of these, got values such as "
        f"{reprlib.repr(one_of_each_type)}: convert it, as by pd.to_numeric(column, errors='coerce') or astype(str)"
    )


def _enough_rows(n_rows: int) -> int:
    return min(max(int(_ENOUGH_SHARE * n_rows), 1), _ENOUGH_ROWS)


def _numeric(name: str, kind: str, values: np.ndarray, categories: tuple[Value, ...] = ()) -> Column:
    """The fill is the lower median, so that it is a value that occurs: of a flag, the commoner."""
    present = values[np.isfinite(values)]
    if len(present) == 0:
        return Column(name, kind, categories, fill=0)
    marks_gaps = bool(np.count_nonzero(np.isnan(values)) >= _enough_rows(len(values)))
    return Column(name, kind, categories, fill=np.quantile(present, 0.5, method="lower"), marks_gaps=marks_gaps)


def _category(name: str, seen: list[Any], objects: list[Any]) -> Column:
    """`seen` has each of the `objects` once, in the order that the features take."""
    values = {spelling(cell): as_value(cell) for cell in seen}
    counts = Counter(spelling(cell) for cell in objects if cell is not None)
    n_gaps = len(objects) - counts.total()
    enough = _enough_rows(len(objects))
    common = _commonest(counts, enough)
    if common.total() < counts.total() / 2:  # pooling would erase the column
        common = _commonest(counts, min(enough, _ENOUGH_IF_MOST_ARE_RARE))
    rare = [value for text, value in values.items() if text not in common]
    _warn_if_pooled_away(name, counts, enough)
    return Column(
        name,
        "category",
        tuple(value for text, value in values.items() if text in common),
        marks_gaps=n_gaps >= enough,
        has_pool=bool(rare) or 0 < n_gaps < enough,
        pooled=tuple(rare[:_MAX_POOLED_ON_RECORD]),
    )


def _commonest(counts: Counter[str], least_rows: int) -> Counter[str]:
    return Counter({text: count for text, count in counts.most_common(_MAX_CATEGORIES) if count >= least_rows})


def _warn_if_pooled_away(name: str, counts: Counter[str], enough: int) -> None:
    """Names a column that the usual limit pools almost wholly, unless the lower limit saves almost all of it.

    The lower limit alone would hide dates and prices, of which many come three times by chance.
    """
    enough = max(enough, 2)  # a tiny table pools nothing, but learns no more from a category of one row
    rare = counts - _commonest(counts, enough)
    n_saved = _commonest(counts, min(enough, _ENOUGH_IF_MOST_ARE_RARE)).total()
    if is_almost_all(rare.total(), counts.total()) and not is_almost_all(n_saved, counts.total()):
        warn_user(
            f"column {name!r} is almost wholly pooled or rare: {rare.total()} of its {counts.total()} values, such as "
            f"{reprlib.repr(next(iter(rare)))}, are too rare to learn from. If they are numbers or dates held as text, "
            "turn them into numbers; if they are identifiers, drop the column"
        )


def _refuse_stray_text(name: str, texts: list[str]) -> None:
    """One "n/a" makes a CSV reader take a whole column of numbers for text, whose values would all be pooled."""
    strays = [text for text in texts if not _is_number(text)]
    if len(texts) > _MANY_TEXTS and 0 < len(strays) < (1 - _NUMERIC_SHARE) * len(texts):
        raise ValueError(
            f"column {name!r} holds numbers, but also text such as {reprlib.repr(strays[0])}: make that a gap, as "
            "pd.to_numeric(column, errors='coerce') does. If they are codes, say so with astype('category')"
        )


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
