"""Reads the cells of a raw table: a pandas, polars or Arrow frame through narwhals, one row, or an array's column."""

import datetime
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import narwhals as nw
import numpy as np

from .. import checks

_TIMES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)


def read_columns(X: Any, names: Sequence[str] | None = None) -> dict[str, Any]:
    """The cells of a pandas, polars or Arrow frame's columns `names`, or of all, for `find_column` and `Column.encode`.

    They come as a dict by label. A label that is not text, such as a year, is known by its text.
    """
    by_label = labelled_columns(X)
    if by_label is None:
        raise ValueError(f"X must be a DataFrame, got {type(X).__name__}")
    return by_label if names is None else dict(zip(names, by_name(by_label, names), strict=True))


def labelled_columns(X: Any) -> dict[str, Any] | None:
    """The cells by label, as text, of a frame, or of one row in a pandas Series or a dict. Else None."""
    if is_row(X):
        pairs = [(str(label), [cell]) for label, cell in X.items()]
    elif (frame := as_frame(X)) is not None:
        pairs = [(str(series.name), series) for series in frame.iter_columns()]
    else:
        return None
    if len(by_label := dict(pairs)) < len(pairs):
        raise _repeated_column([label for label, _ in pairs])
    return by_label


def as_frame(X: Any) -> Any:
    """A frame of any library as one of narwhals; None for anything else."""
    if isinstance(X, np.ndarray | list | tuple):
        return None
    if nw.dependencies.is_polars_lazyframe(X):
        raise ValueError("X must hold its rows, got a LazyFrame: pass X.collect()")
    arrow = nw.dependencies.get_pyarrow()
    if arrow is not None and isinstance(X, arrow.RecordBatch):
        X = arrow.Table.from_batches([X])
    try:
        frame = nw.from_native(X, eager_only=True, pass_through=True)
    except nw.exceptions.DuplicateError:
        raise _repeated_column([str(label) for label in X.columns]) from None
    return frame if isinstance(frame, nw.DataFrame) else None


def _repeated_column(labels: list[str]) -> ValueError:
    name = max(labels, key=labels.count)
    return ValueError(f"X has more than one column named {name!r}: rename or drop all but one")


def is_row(X: Any) -> bool:
    """Whether X is one row with labels: a dict, or a pandas Series."""
    return isinstance(X, Mapping) or (hasattr(X, "iloc") and X.ndim == 1)


def by_name(by_label: dict[str, Any], names: Sequence[str]) -> list[Any]:
    """The cells of the columns `names`, in that order."""
    if lacking := [name for name in names if name not in by_label]:
        raise ValueError(
            f"X lacks the column{'s' * (len(lacking) > 1)} {', '.join(map(repr, lacking))}, and has "
            f"{reprlib.repr(list(by_label))}: add or rename what is lacking. A column of gaps stands for unknown values"
        )
    return [by_label[name] for name in names]


def has_plain_numbers(cells: Any) -> bool:
    """Whether it is a Series of numbers that NumPy holds as they are. Of any other, `to_numpy` fails or loses gaps."""
    is_number = isinstance(cells, nw.Series) and (cells.dtype.is_integer() or cells.dtype.is_float())
    return is_number and cells.dtype not in (nw.Int128, nw.UInt128)


def declared_categories(series: Any) -> tuple[list[Any], bool] | None:
    """Of a narwhals Series: the categories that its dtype lists, and whether they are ordered. None for other dtypes.

    The list is empty where it would only say in which order the rows came.
    """
    native = series.to_native()
    if series.dtype not in (nw.Categorical, nw.Enum):
        return None
    if hasattr(native, "iloc") and native.dtype == "category":
        return native.cat.categories.to_list(), native.cat.ordered
    if series.dtype == nw.Enum:
        return list(series.dtype.categories), True
    if series.implementation.is_polars():
        return [], False
    array = series.to_arrow()
    if hasattr(array, "combine_chunks"):  # each chunk has its own dictionary
        array = array.combine_chunks()
    return (array.dictionary.to_pylist(), True) if array.type.ordered else ([], False)


def as_numbers(name: str, cells: Any) -> np.ndarray:
    """(rows,) float64, with NaN for a gap."""
    if not isinstance(cells, np.ndarray | list | tuple):
        cells = nw.from_native(cells, series_only=True, pass_through=True)
    array = cells.to_numpy() if has_plain_numbers(cells) else cells
    if isinstance(array, np.ndarray) and array.dtype.kind in "biuf":
        return np.ma.filled(array.astype(np.float64, copy=False), np.nan)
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
    objects = _as_list(cells)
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


def _as_list(cells: Any) -> list[Any]:
    if isinstance(cells, np.ndarray) and cells.dtype.kind not in "mM":
        return cells.tolist()
    native = cells.to_native() if hasattr(cells, "to_native") else cells
    if hasattr(native, "iloc") and native.dtype == "category":  # for one gap, pandas would give all in another type
        categories = [*native.cat.categories, None]
        return [categories[code] for code in native.cat.codes.tolist()]
    if hasattr(native, "to_pylist"):
        return native.to_pylist()
    return cells.to_list() if hasattr(cells, "to_list") else list(cells)
