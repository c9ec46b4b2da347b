"""The X and y that an estimator is given: their checks, and the way from X to the tree's features."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.utils import check_array

from raddt_layer import Column, checks, read_columns
from raddt_layer.frozen.cells import as_frame


def read_table(X: Any, estimator: Any) -> tuple[Any, dict[str, Any] | None]:
    """A frame that scikit-learn can validate, and its cells by label; or an array in which NaN is a gap, and None."""
    frame = as_frame(X)
    if frame is not None and 0 not in frame.shape:
        return frame.to_native(), read_columns(frame.to_native())
    if isinstance(X, np.ndarray) and X.dtype == object and any(isinstance(cell, str) for cell in X[:1].flat):
        raise ValueError(
            "X must be a DataFrame to have text columns, got an array. "
            "In a Pipeline, call set_output(transform='pandas')"
        )
    if np.ma.is_masked(X):
        raise ValueError("X has masked values: make them gaps with X.filled(np.nan)")
    array = check_array(X, dtype="numeric", ensure_all_finite=False, estimator=estimator, input_name="X")
    return array if array.dtype.kind in "iuf" else array.astype(np.float64), None


def column_names(labels: list[str] | None, n_columns: int, were_text: bool) -> list[str]:
    """A table's labels as text, or x0, x1, … if it has none but the positions."""
    positions = [str(position) for position in range(n_columns)]
    return labels if labels and (were_text or labels != positions) else [f"x{position}" for position in positions]


def encode(columns: Sequence[Column], cells: Any, *, warn: bool = True) -> np.ndarray:
    """(rows, features) finite numbers. `cells` has an entry for each column: it is a list, or an array's transpose."""
    adds_features = any(column.marks_gaps or column.has_pool for column in columns)
    if isinstance(cells, np.ndarray) and not adds_features and checks.is_finite(cells):
        return cells.T  # a large array is not copied, and a single row is quick
    blocks = [column.encode(own, warn=warn) for column, own in zip(columns, cells, strict=True)]
    for column, block in zip(columns, blocks, strict=True):
        if not checks.is_finite(block):
            raise ValueError(
                f"X contains inf in column {column.name!r}, first in row {np.isinf(block[:, 0]).argmax()}: "
                "replace it by a finite number, or by NaN for a gap"
            )
    return np.hstack(blocks)


def check_target(y: Any, estimator: Any) -> None:
    if y is None:
        raise ValueError(f"{type(estimator).__name__} requires y to be passed, but the target y is None")
    checks.labels_present(y)


def row_weights(sample_weight: Any, n_rows: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(n_rows)
    weight = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    return checks.sample_weight(weight, n_rows)
