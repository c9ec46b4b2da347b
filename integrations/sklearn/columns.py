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

_NUMERIC_KINDS = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")  # pandas' words
_CATEGORICAL_KINDS = ("categorical", "string")

# Two signs of a column that was not meant to be categorical. They only decide on a warning.
# Numbers as text: many different texts, nearly all of which are numbers. A few may be codes, or marks such as "n/a".
_MANY_TEXTS = 20
_NUMERIC_SHARE = 0.9
# An identifier: very many categories, with few rows each.
_MANY_CATEGORIES = 100
_FEW_ROWS_PER_CATEGORY = 5

_CATEGORIES_SHOWN = 5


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


def warn_if_relabelled(X: Any, labels: list[str]) -> None:
    """scikit-learn compares labels that are text. Others, such as years, it would take by position in silence."""
    if not is_frame(X) or all(isinstance(label, str) for label in X.columns):
        return
    given = [str(label) for label in X.columns]
    if given != labels:
        warnings.warn(f"X has the columns {given}, which are taken for the {labels} that fit saw", stacklevel=4)


def find_categories(X: Any, counted: np.ndarray) -> Categories:
    """The categories that occur in the rows marked in `counted`. Text columns are categorical too."""
    if not is_frame(X):
        return [None] * X.shape[1]
    found: Categories = []
    for name, column in X.items():
        found.append(_column_categories(name, column, counted))
    return found


def _column_categories(name: Any, column: Any, counted: np.ndarray) -> list[Any] | None:
    import pandas as pd

    kind = pd.api.types.infer_dtype(column)
    if kind in _NUMERIC_KINDS:
        return None
    if kind not in _CATEGORICAL_KINDS:
        one_of_each_type = list({type(cell): cell for cell in column.dropna()}.values())
        raise ValueError(
            f"column {name!r} must hold numbers, booleans, text or categories, "
            f"got {kind} values such as {one_of_each_type}: convert it"
        )
    categories = column[counted].astype("category").cat.remove_unused_categories().cat.categories.tolist()
    if kind == "string" and len(categories) > _MANY_TEXTS:
        numeric_share = np.isfinite(pd.to_numeric(categories, errors="coerce")).mean()
        if numeric_share > _NUMERIC_SHARE:
            _warn(f"column {name!r} holds numbers as text, which count as categories: see pd.to_numeric")
    if len(categories) > MAX_CATEGORIES:
        raise ValueError(
            f"column {name!r} has {len(categories):,} categories, and at most {MAX_CATEGORIES:,} are accepted: "
            "drop it if it is an identifier, convert it if it holds numbers, or merge the rare ones"
        )
    if len(categories) > max(_MANY_CATEGORIES, np.count_nonzero(counted) / _FEW_ROWS_PER_CATEGORY):
        _warn(
            f"column {name!r} has {len(categories)} categories, each of which becomes a feature: "
            "drop it if it is an identifier"
        )
    return categories


def feature_names(names: Sequence[str], categories: Categories) -> list[str]:
    """A numeric column's own name, and `column=category` for each category."""
    features = []
    for name, values in zip(names, categories, strict=True):
        features += [name] if values is None else [f"{name}={value}" for value in values]
    return features


def feature_levels(names: Sequence[str], categories: Categories) -> list[tuple[str, str] | None]:
    """As `FrozenTree.feature_levels`."""
    levels: list[tuple[str, str] | None] = []
    for name, values in zip(names, categories, strict=True):
        levels += [None] if values is None else [(name, f"{value}") for value in values]
    return levels


def sources(categories: Categories) -> np.ndarray:
    """For each feature, the column that it comes from."""
    widths = [1 if values is None else len(values) for values in categories]
    return np.repeat(np.arange(len(categories)), widths)


def encode(X: Any, names: Sequence[str], categories: Categories, warn: bool = True) -> np.ndarray:
    """(rows, features) finite numbers, with a feature of 0 and 1 for each known category. `warn` is of unknown ones."""
    if is_frame(X):
        blocks = []
        for name, (_, column), values in zip(names, X.items(), categories, strict=True):
            if column.isna().any():
                raise _not_finite(name, column.isna().to_numpy().argmax(), "NaN")
            blocks.append(_numbers(name, column) if values is None else _one_hot(name, column, values, warn))
        features = np.column_stack(blocks)
    elif any(values is not None for values in categories):
        raise ValueError(f"X must be a DataFrame, as it was in fit with categorical columns, got {type(X).__name__}")
    else:
        features = X if X.dtype.kind in "iuf" else X.astype(np.float64)
    if not np.isfinite([features.min(), features.max()]).all():
        row, feature = np.argwhere(~np.isfinite(features))[0]
        name = names[sources(categories)[feature]]
        raise _not_finite(name, row, "NaN" if np.isnan(features[row, feature]) else "inf")
    return features


def _numbers(name: str, column: Any) -> np.ndarray:
    try:
        return column.to_numpy(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"column {name!r} must hold numbers, as it did in fit: {error}") from None


def _one_hot(name: str, column: Any, categories: list[Any], warn: bool) -> np.ndarray:
    import pandas as pd

    codes = pd.Index(categories).get_indexer(column)  # -1 for a value that is none of them
    unseen = column[codes < 0].tolist()
    if unseen and warn:
        more = " and more" if len(categories) > _CATEGORIES_SHOWN else ""
        _warn(
            f"column {name!r} has {len(unseen)} values that fit did not see, such as {unseen[0]!r}; "
            f"it saw {categories[:_CATEGORIES_SHOWN]}{more}"
        )
    return (codes[:, None] == np.arange(len(categories))).astype(np.float64)


def _warn(message: str) -> None:
    """At the user's call of `fit` or `predict`. Between that and here lie three functions in either case."""
    warnings.warn(message, stacklevel=6)


def _not_finite(name: str, row: int, what: str) -> ValueError:
    return ValueError(
        f"X contains {what} in column {name!r}, first in row {row}; only finite values are accepted. "
        "Drop such rows or fill them in: X.isna().sum() counts them, and X.fillna({column: value}) takes any dtype"
    )
