"""Reads the cells of a raw table: a pandas, polars or Arrow frame through narwhals, one row, or an array's column."""

import datetime
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import checks

_TIMES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)


def read_columns(X: Any, names: Sequence[str] | None = None) -> dict[str, Any]:
    """The cells of a pandas, polars or Arrow frame's columns `names`, or of all, for `find_column` and `Column.encode`.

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
        frame = nw.from_native(_as_eager(X), eager_only=True, pass_through=True)
    except nw.exceptions.DuplicateError:
        labels = [str(label) for label in X.columns]
        raise repeated_column(max(labels, key=labels.count)) from None
    if not isinstance(frame, nw.DataFrame):
        return None
    return [(str(series.name), series) for series in frame.iter_columns()]


def _as_eager(X: Any) -> Any:
    """An Arrow batch as a table, so that its columns are found by name. A lazy frame is refused, and all else stays."""
    import narwhals as nw

    arrow = nw.dependencies.get_pyarrow()
    if arrow is not None and isinstance(X, arrow.RecordBatch):
        return arrow.Table.from_batches([X])
    if nw.dependencies.is_polars_lazyframe(X):
        raise ValueError("X must hold its rows, got a LazyFrame: pass X.collect()")
    return X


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


def _wrapped(cells: Any) -> Any:
    """A Series of any library as one of narwhals. Anything else stays as it is."""
    if isinstance(cells, np.ndarray | list | tuple):
        return cells
    import narwhals as nw

    return nw.from_native(cells, series_only=True, pass_through=True)


def has_plain_numbers(cells: Any) -> bool:
    """Whether it is a Series of numbers that NumPy holds as they are. Of any other, `to_numpy` fails or loses gaps."""
    if not hasattr(cells, "to_native"):
        return False
    import narwhals as nw

    return (cells.dtype.is_integer() or cells.dtype.is_float()) and cells.dtype not in (nw.Int128, nw.UInt128)


def declared_categories(series: Any) -> tuple[list[Any], bool] | None:
    """Of a narwhals Series: the categories that its dtype lists, and whether they are ordered. None for other dtypes.

    The list is empty where it would only say in which order the rows came.
    """
    import narwhals as nw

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
    cells = _wrapped(cells)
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
