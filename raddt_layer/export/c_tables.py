"""A tree as constant C arrays."""

from typing import Any, NamedTuple

import numpy as np

from ..frozen import FrozenTree
from .precision import narrow

_C_TYPES = {"float32": "float", "float64": "double", "uint8": "uint8_t", "uint16": "uint16_t", "uint32": "uint32_t"}
_PER_LINE = 8


class CCost(NamedTuple):
    """What the C of a tree needs.

    Attributes:
        table_bytes: of all constant tables.
        multiply_adds: the most that one call does, in splits and the leaf.
        comparisons: the most splits that one call passes.
    """

    table_bytes: int
    multiply_adds: int
    comparisons: int


def tables(tree: FrozenTree, dtype: type[np.floating[Any]]) -> dict[str, np.ndarray]:
    """Flat arrays by name. Weights come with `_start` and `_column` where compressed rows are smaller."""
    found = {}
    if len(tree.left):
        found["child"] = _indices(tree._children)
        found["threshold"] = narrow("split_threshold", tree.split_threshold, dtype)
        found |= _weights("split", narrow("split_weight", tree.split_weight, dtype))
    found["bias"] = narrow("leaf_bias", tree.leaf_bias, dtype)
    if tree.leaf_weight is not None and tree.leaf_weight.any():
        found |= _weights("leaf", narrow("leaf_weight", tree.leaf_weight.reshape(-1, tree.n_features), dtype))
    mapping = tree.output_map
    output_bounds = None if mapping is None or mapping.low is None else (mapping.low, mapping.high)
    for name, bounds in {"input": tree.input_clip, "leaf": tree.leaf_bounds, "output": output_bounds}.items():
        if bounds is not None:
            found[f"{name}_low"], found[f"{name}_high"] = narrow(name, bounds, dtype, bounds=True)
    return {name: array.ravel() for name, array in found.items()}


def cost(tree: FrozenTree, arrays: dict[str, np.ndarray]) -> CCost:
    def terms(prefix: str, n_rows: int) -> np.ndarray:
        if f"{prefix}_start" in arrays:
            return np.diff(arrays[f"{prefix}_start"].astype(np.int64))
        return np.full(n_rows, tree.n_features * (f"{prefix}_weight" in arrays))

    work = [
        *terms("split", len(tree.left)).tolist(),
        *terms("leaf", tree.leaf_bias.size).reshape(tree.n_leaves, -1).sum(axis=1).tolist(),
    ]
    for split, (left, right) in reversed(list(enumerate(tree._children.tolist()))):
        work[split] += max(work[left], work[right])
    return CCost(sum(array.nbytes for array in arrays.values()), work[0], tree.depth)


def literal(value: float, dtype: Any) -> str:
    """Digits that read back to the same bits."""
    text = f"{value:.9g}" if dtype == np.float32 else repr(float(value))
    return (text if "." in text or "e" in text else text + ".0") + "f" * (dtype == np.float32)


def definition(name: str, array: np.ndarray) -> str:
    single = array.dtype.type
    items = [str(v) if array.dtype.kind == "u" else literal(v, single) for v in array.tolist()]
    lines = (", ".join(items[i : i + _PER_LINE]) for i in range(0, len(items), _PER_LINE))
    return f"static const {_C_TYPES[array.dtype.name]} {name}[{len(items)}] = {{\n    " + ",\n    ".join(lines) + "\n};"


def _indices(values: np.ndarray) -> np.ndarray:
    return values.astype(np.min_scalar_type(int(values.max(initial=0))))


def _weights(prefix: str, matrix: np.ndarray) -> dict[str, np.ndarray]:
    rows, columns = np.nonzero(matrix)
    compressed = {
        f"{prefix}_weight": matrix[rows, columns],
        f"{prefix}_column": _indices(columns),
        f"{prefix}_start": _indices(np.searchsorted(rows, np.arange(len(matrix) + 1))),
    }
    # C has no empty array, so a matrix of zeros stays dense.
    smaller = len(rows) > 0 and sum(array.nbytes for array in compressed.values()) < matrix.nbytes
    return compressed if smaller else {f"{prefix}_weight": matrix}
