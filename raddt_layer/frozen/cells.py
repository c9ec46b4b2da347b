"""Reads the cells of a raw table: a pandas or polars frame through narwhals, a single row, or an array's column."""

import datetime
import numbers
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import checks

Value = str | bool | int | float  # a category, as JSON holds it

_TIMES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)


def read_columns(X: Any, names: Sequence[str] | None = None) -> dict[str, Any]:
    """The cells of a pandas or polars frame's columns `names`, or of all, for `find_column` and `Column.encode`.

    They come as a dict by label. A label that is not text, such as a year, is known by its text.
    """
    labelled = labelled_columns(X)
    if labelled is None:
        raise ValueError(f"X must be a DataFrame, got {type(X).__name__}")
    if names is None:
        names = [label for label, _ in labelled]
    return dict(zip(names, by_name(labelled, names), strict=True))


def labelled_columns(X: Any) -> list[tuple[str, Any]] | None:
    """(label as text, cells) for each column of a frame, or of one row in a pandas Series or a dict. Else None."""
    if isinstance(X, np.ndarray | list | tuple):
        return None
    if is_row(X):
        return [(str(label), [cell]) for label, cell in X.items()]
    import narwhals as nw

    try:
        frame = nw.from_native(X, eager_only=True, pass_through=True)
    except nw.exceptions.DuplicateError:
        labels = [str(label) for label in X.columns]
        raise repeated_column(max(labels, key=labels.count)) from None
    if not isinstance(frame, nw.DataFrame):
        return None
    return [(str(series.name), series) for series in frame.iter_columns()]


def is_row(X: Any) -> bool:
    """Whether X is one row with labels: a dict, or a pandas Series."""
    return isinstance(X, Mapping) or (hasattr(X, "iloc") and X.ndim == 1)


def by_name(labelled: list[tuple[str, Any]], names: Sequence[str]) -> list[Any]:
    """The cells of the columns `names`, in that order."""
    labels = [label for label, _ in labelled]
    cells = dict(labelled)
    lacking = [name for name in names if name not in cells]
    if lacking:
        raise ValueError(
            f"X lacks the column{'s' * (len(lacking) > 1)} {', '.join(map(repr, lacking))}, and has "
            f"{reprlib.repr(labels)}: add or rename what is lacking. A column of gaps stands for unknown values"
        )
    for name in names if len(cells) < len(labels) else ():
        if labels.count(name) > 1:
            raise repeated_column(name)
    return [cells[name] for name in names]


def repeated_column(name: str) -> ValueError:
    return ValueError(f"X has more than one column named {name!r}: rename or drop all but one")


def as_numbers(name: str, cells: Any) -> np.ndarray:
    """(rows,) float64, with NaN for a gap."""
    array = cells.to_numpy() if hasattr(cells, "to_numpy") else cells
    if isinstance(array, np.ndarray) and array.dtype.kind in "biuf":
        return array.astype(np.float64, copy=False)
    found = np.full(len(cells), np.nan)
    for row, cell in enumerate(as_objects(name, cells)):
        try:
            found[row] = np.nan if cell is None else float(cell)
        except (TypeError, ValueError, OverflowError):
            raise ValueError(
                f"column {name!r} must hold numbers, as it did in fit, got {reprlib.repr(cell)} in row {row}: "
                "correct it, or make it a gap, as pd.to_numeric(column, errors='coerce') does"
            ) from None
    return found


def as_objects(name: str, cells: Any, *, allow_times: bool = False) -> list[Any]:
    """The cells as Python's objects, with None for a gap."""
    if isinstance(cells, np.ndarray) and cells.dtype.kind not in "mM":
        cells = cells.tolist()
    objects = cells.to_list() if hasattr(cells, "to_list") else list(cells)
    if set(map(type, objects)) <= {str, type(None)}:
        return objects
    objects = [None if checks.is_missing(cell) else cell for cell in objects]
    for cell in () if allow_times else {type(cell): cell for cell in objects}.values():
        if isinstance(cell, _TIMES):
            raise ValueError(
                f"column {name!r} holds dates or times, such as {cell}: "
                "turn it into numbers, such as the year or the days since an event, or drop it"
            )
    return objects


def as_value(cell: Any) -> Value:
    """A category in a type that JSON holds. Any other, such as an interval of `pd.cut`, is known by its text."""
    if isinstance(cell, bool | np.bool_):
        return bool(cell)
    if isinstance(cell, numbers.Integral):
        return int(cell)
    return float(cell) if isinstance(cell, float | np.floating) and np.isfinite(cell) else str(cell)


def spelling(cell: Any) -> str:
    """The text by which a cell is matched with a category. It is the same for 1, 1.0 and "1"."""
    if isinstance(cell, str):
        return cell
    value = as_value(cell)
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
