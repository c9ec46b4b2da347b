"""All that knows an earlier release: how to open an estimator that it pickled."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from raddt_layer import Column, FrozenTree

# The parameters that 0.1.0 lacked.
ADDED_PARAMETERS = {"min_samples_leaf": None}
ADDED_REGRESSOR_PARAMETERS = {"loss": "squared_error", "quantile": None}


def columns_from_categories(names: Sequence[str], found: Sequence[Any], tree: FrozenTree) -> tuple[Column, ...]:
    """The columns of an estimator of 0.1.0, which kept only its `categories_`. A gap counts as the mean."""
    columns = []
    feature = 0
    for name, values in zip(names, found, strict=True):
        if values is None:
            fill = 0 if tree.feature_center is None else tree.feature_center[feature]
            columns.append(Column(name, "number", fill=fill))
        else:
            plain = [value if isinstance(value, str | int) or _is_float(value) else str(value) for value in values]
            columns.append(Column(name, "category", tuple(plain)))
        feature += len(columns[-1].feature_names)
    return tuple(columns)


def _is_float(value: Any) -> bool:
    return isinstance(value, float) and bool(np.isfinite(value))
