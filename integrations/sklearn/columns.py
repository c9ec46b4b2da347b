"""From a table with numeric, boolean and categorical columns to the tree's features.

The encoding is a list with, for each column, its categories or None. It is plain data, so pickles name no class for it.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.utils import check_array

Categories = list[list[Any] | None]

MAX_CATEGORIES = 1000


def is_frame(X: Any) -> bool:
    return hasattr(X, "iloc") and X.ndim == 2


def as_table(X: Any, estimator: Any) -> Any:
    """A pandas DataFrame as it is, and anything else as a 2-d array of numbers."""
    if is_frame(X) and X.size:
        return X
    if isinstance(X, np.ndarray) and X.dtype == object and any(isinstance(cell, str) for cell in X[:1].flat):
        raise ValueError(
            "X must be a DataFrame to have text columns, got an array. "
            "In a Pipeline, call set_output(transform='pandas')"
        )
    if np.ma.is_masked(X):
        raise ValueError("X has masked values: fill them, or drop their rows")
    return check_array(X, dtype="numeric", ensure_all_finite=False, estimator=estimator, input_name="X")


def find_categories(X: Any, counted: np.ndarray) -> Categories:
    """The categories that the `counted` rows have. Text columns are categorical too."""
    if not is_frame(X):
        return [None] * X.shape[1]
    import pandas as pd

    found: Categories = []
    for name, column in X.items():
        kind = pd.api.types.infer_dtype(column)
        if kind in ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"):
            found.append(None)
            continue
        if kind not in ("categorical", "string"):
            examples = list({type(cell): cell for cell in column.dropna()}.values())
            raise ValueError(
                f"column {name!r} must hold numbers, booleans, text or categories, "
                f"got {kind} values such as {examples}: convert it"
            )
        found.append(
            categories := column[counted].astype("category").cat.remove_unused_categories().cat.categories.tolist()
        )
        if (
            kind == "string"
            and len(categories) > 20
            and np.isfinite(pd.to_numeric(categories, errors="coerce")).mean() > 0.9
        ):
            warnings.warn(
                f"column {name!r} holds numbers as text, which count as categories: see pd.to_numeric", stacklevel=4
            )
        if len(categories) > MAX_CATEGORIES:
            raise ValueError(
                f"column {name!r} has {len(categories):,} categories, and at most {MAX_CATEGORIES:,} are accepted: "
                "drop it if it is an identifier, convert it if it holds numbers, or merge the rare ones"
            )
        if len(categories) > max(100, np.count_nonzero(counted) / 5):
            message = f"column {name!r} has {len(categories)} categories, each of which becomes a feature"
            warnings.warn(f"{message}: drop it if it is an identifier", stacklevel=4)
    return found


def feature_names(names: Sequence[str], categories: Categories) -> list[str]:
    pairs = zip(names, categories, strict=True)
    return [f for name, values in pairs for f in ([name] if values is None else [f"{name}={v}" for v in values])]


def feature_levels(names: Sequence[str], categories: Categories) -> list[tuple[str, str] | None]:
    levels: list[tuple[str, str] | None] = []
    for name, values in zip(names, categories, strict=True):
        levels += [None] if values is None else [(name, f"{value}") for value in values]
    return levels


def sources(categories: Categories) -> np.ndarray:
    """For each feature, the column that it comes from."""
    return np.repeat(np.arange(len(categories)), [1 if values is None else len(values) for values in categories])


def encode(X: Any, names: Sequence[str], categories: Categories, warn: bool = True) -> np.ndarray:
    """Finite floats, with one column of 0 and 1 for each known category."""
    if is_frame(X):
        columns = zip(names, X.items(), categories, strict=True)
        features = np.column_stack(
            [_encode_column(name, column, values, warn) for name, (_, column), values in columns]
        )
    elif any(values is not None for values in categories):
        raise ValueError(f"X must be a DataFrame, as it was in fit with categorical columns, got {type(X).__name__}")
    else:
        features = X if X.dtype.kind in "iuf" else X.astype(np.float64)
    if not np.isfinite([features.min(), features.max()]).all():
        row, feature = np.argwhere(~np.isfinite(features))[0]
        raise _missing(names[sources(categories)[feature]], row, "NaN" if np.isnan(features[row, feature]) else "inf")
    return features


def _encode_column(name: str, column: Any, categories: list[Any] | None, warn: bool) -> np.ndarray:
    import pandas as pd

    if column.isna().any():
        raise _missing(name, column.isna().to_numpy().argmax(), "NaN")
    if categories is not None:
        codes = pd.Index(categories).get_indexer(column)
        if len(unseen := column[codes < 0].tolist()) and warn:
            message = f"column {name!r} has {len(unseen)} values that fit did not see, such as {unseen[0]!r}"
            warnings.warn(f"{message}; it saw {categories[:5]}{' and more' * (len(categories) > 5)}", stacklevel=5)
        return (codes[:, None] == np.arange(len(categories))).astype(np.float64)
    try:
        return column.to_numpy(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"column {name!r} must hold numbers, as it did in fit: {error}") from None


def _missing(name: str, row: int, what: str) -> ValueError:
    return ValueError(
        f"X contains {what} in column {name!r}, first in row {row}; only finite values are accepted. "
        "Drop such rows or fill them in: X.isna().sum() counts them, and X.fillna({column: value}) takes any dtype"
    )
