"""From the X that an estimator is given to its columns' cells, and from those to the tree's features."""

from collections.abc import Sequence
from typing import Any

import narwhals as nw
import numpy as np
from sklearn.utils import check_array

from raddt_layer import Column


def as_table(X: Any) -> Any:
    """An Arrow batch as a table, whose names scikit-learn can read. Anything else stays as it is."""
    arrow = nw.dependencies.get_pyarrow()
    return arrow.table(X) if arrow is not None and isinstance(X, arrow.RecordBatch) else X


def is_frame(X: Any) -> bool:
    if nw.dependencies.is_polars_lazyframe(X):
        return True  # `read_columns` refuses it, and names the remedy
    return not isinstance(X, np.ndarray) and nw.dependencies.is_into_dataframe(X) and 0 not in X.shape


def as_array(X: Any, estimator: Any) -> np.ndarray:
    """A 2-d array of numbers, in which NaN is a gap."""
    if isinstance(X, np.ndarray) and X.dtype == object and any(isinstance(cell, str) for cell in X[:1].flat):
        raise ValueError(
            "X must be a DataFrame to have text columns, got an array. "
            "In a Pipeline, call set_output(transform='pandas')"
        )
    if np.ma.is_masked(X):
        raise ValueError("X has masked values: make them gaps with X.filled(np.nan)")
    array = check_array(X, dtype="numeric", ensure_all_finite=False, estimator=estimator, input_name="X")
    return array if array.dtype.kind in "iuf" else array.astype(np.float64)


def encode(columns: Sequence[Column], cells: Any, *, warn: bool = True) -> np.ndarray:
    """(rows, features) finite numbers. `cells` has an entry for each column: it is a list, or an array's transpose."""
    adds_features = any(column.marks_gaps or column.has_pool for column in columns)
    if isinstance(cells, np.ndarray) and not adds_features and _is_finite(cells):
        return cells.T  # a large array is not copied, and a single row is quick
    blocks = []
    for column, own in zip(columns, cells, strict=True):
        block = column.encode(own, warn=warn)
        if not _is_finite(block):
            raise ValueError(
                f"X contains inf in column {column.name!r}, first in row {np.isinf(block[:, 0]).argmax()}: "
                "replace it by a finite number, or by NaN for a gap"
            )
        blocks.append(block)
    return np.hstack(blocks)


def _is_finite(array: np.ndarray) -> bool:
    return bool(np.isfinite([array.min(), array.max()]).all())  # needs no array of flags
