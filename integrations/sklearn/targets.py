"""Checks of y, whose errors name the target's column."""

from typing import Any

import numpy as np
from sklearn.utils import check_array

from raddt_layer import checks


def output_names(y: Any, n_outputs: int) -> list[str] | None:
    """A DataFrame's columns or a Series' name, if they are text."""
    names: list[Any] = list(y.columns) if hasattr(y, "columns") else [getattr(y, "name", None)]
    are_usable = len(names) == n_outputs and all(isinstance(name, str) and name for name in names)
    return names if are_usable else None


def refuse_gaps(y: Any) -> None:
    cells = np.asarray(y)
    if cells.ndim not in (1, 2) or cells.dtype.kind not in "fOUST" or cells.size == 0:
        return
    if cells.dtype.kind == "f":
        is_gap = np.isnan(cells)
    else:
        cells = np.asarray(y, object)  # NumPy turns a NaN in a list of texts into "nan"
        is_gap = np.vectorize(checks.is_missing)(cells)
    _refuse(y, cells, is_gap, "must have no gap or NaN, got the missing value", "drop the rows that have no target")


def regression_target(y: Any, loss: str) -> np.ndarray:
    """(rows,) or (rows, outputs) float64, within the range that the loss is defined on."""
    refuse_gaps(y)
    try:
        target = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
    except ValueError as error:
        raise ValueError(f"y must hold finite numbers; for labels, use ObliqueTreeClassifier. {error}") from None
    if loss == "poisson":
        remedy = "correct or drop such rows, or use loss='squared_error'"
        _refuse(y, target, target < 0, "must not be negative with loss='poisson', got", remedy)
    if loss == "gamma":
        remedy = "correct or drop such rows, or use loss='poisson', which allows 0"
        _refuse(y, target, target <= 0, "must be positive with loss='gamma', got", remedy)
    return target


def _refuse(y: Any, cells: np.ndarray, is_bad: np.ndarray, complaint: str, remedy: str) -> None:
    if not is_bad.any():
        return
    table = cells.reshape(len(cells), -1)
    row, output = np.argwhere(is_bad.reshape(table.shape))[0]
    names = output_names(y, table.shape[1])
    target = "y" if names is None else f"y, the column {names[output]!r},"
    raise ValueError(f"{target} {complaint} {table[row, output]} in row {row}: {remedy}")
