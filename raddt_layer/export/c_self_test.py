"""A test of `NAME_predict_columns` that runs on the chip, where the compiler's options may break the handling of gaps.

In the template, @ stands for the model's name and REAL for float or double, as in c_functions.py.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..frozen.columns import Column, feature_ranges, table_of
from ..frozen.tree import FrozenTree
from . import c_tables
from .c_columns import OTHER_CODE
from .precision import in_band, narrow
from .samples import typical

_N_ROWS = 8
_GAP_SHARE = 0.25
_TOLERANCE = 1e-3  # of an output's largest size
_NAN_BITS = {"float": "uint32_t gap = 0x7fc00000u", "double": "uint64_t gap = 0x7ff8000000000000u"}

_SELF_TEST = """\
int @_self_test(void)
{{
    const {nan_bits};
    REAL columns[{n_columns}], y[{n_outputs}];
    int failures = 0;
    for (uint32_t row = 0; row < {n_rows}u; ++row) {{
        for (uint32_t i = 0; i < {n_columns}u; ++i) {{
            columns[i] = @_test_cell[row * {n_columns}u + i];
            if (@_test_is_gap[row * {n_columns}u + i])
                memcpy(&columns[i], &gap, sizeof gap);
        }}
        int wrong = @_predict_columns(columns, y) != 0;
        for (uint32_t k = 0; k < {n_outputs}u; ++k) {{
            wrong |= y[k] < @_test_low[row * {n_outputs}u + k];
            wrong |= y[k] > @_test_high[row * {n_outputs}u + k];
        }}
        failures += wrong;
    }}
    return failures;
}}"""


def self_test(tree: FrozenTree, columns: Sequence[Column], real: Any) -> str:
    """`@_self_test` and its tables, compiled only with -D@_SELF_TEST. It returns the number of rows that fail."""
    cells, features = _test_rows(tree, columns, real)
    outputs = tree.predict(features)
    slack = _TOLERANCE * np.abs(outputs).max(axis=0)
    low, high = narrow("an output", [outputs - slack, outputs + slack], real, bounds=True)
    arrays = {
        "test_cell": np.nan_to_num(cells).astype(real).ravel(),
        "test_is_gap": np.isnan(cells).astype(np.uint8).ravel(),
        "test_low": low.ravel(),
        "test_high": high.ravel(),
    }
    real_name = c_tables.c_type(real)
    code = _SELF_TEST.format(
        nan_bits=_NAN_BITS[real_name], n_rows=len(cells), n_columns=len(columns), n_outputs=tree.n_outputs
    )
    parts = [
        *(c_tables.definition(table, array) for table, array in arrays.items()),
        c_tables.with_reads(code, arrays).replace("REAL", real_name),
    ]
    return "#ifdef @_SELF_TEST\n" + "\n\n".join(parts) + "\n#endif"


def _test_rows(tree: FrozenTree, columns: Sequence[Column], real: Any) -> tuple[np.ndarray, np.ndarray]:
    """Cells (rows, columns) and their features: random rows, always the same, of which the first has only gaps.

    Those in the rounding band come last, so that they are left out if there are enough others.
    """
    n_drawn = 8 * _N_ROWS
    rng = np.random.default_rng(0)
    center, scale = typical(tree)
    is_gap = rng.random((len(columns), n_drawn)) < _GAP_SHARE
    is_gap[:, 0] = True
    cells = []
    features = []
    for column, own, gaps in zip(columns, feature_ranges(columns), is_gap, strict=True):
        if column.is_categorical:
            n_known = len(column.categories)
            codes = rng.integers(n_known + 1, size=n_drawn)
            cells.append(np.where(gaps, np.nan, np.where(codes < n_known, codes, OTHER_CODE)))
            features.append(table_of(column)[np.where(gaps, n_known + 1, codes)])
        else:
            numbers = rng.normal(center[own.start], scale[own.start], n_drawn)
            values = rng.integers(2, size=n_drawn) if column.kind == "flag" else numbers
            cells.append(np.where(gaps, np.nan, narrow("a cell", values, real, bounds=True)))
            features.append(column.encode(cells[-1]))
    rows = np.hstack(features)
    chosen = np.argsort(in_band(tree, rows, real), kind="stable")[:_N_ROWS]
    return np.column_stack(cells)[chosen], rows[chosen]
