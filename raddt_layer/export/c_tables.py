"""A tree as constant C arrays."""

import re
from typing import Any, NamedTuple

import numpy as np

from ..frozen.tree import FrozenTree
from .precision import inward, narrow

# The "least" types, since a chip whose char has 16 bits has no uint8_t.
_C_TYPES = {
    "float32": "float",
    "float64": "double",
    "uint8": "uint_least8_t",
    "uint16": "uint_least16_t",
    "uint32": "uint_least32_t",
}
# As avr-libc's pgm_read_* name them.
_READ_KINDS = {"float32": "float", "float64": "double", "uint8": "byte", "uint16": "word", "uint32": "dword"}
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
        found["child"] = _indices(tree.children)
        found["threshold"] = narrow("split_threshold", tree.split_threshold, dtype)
        found |= _weights("split", narrow("split_weight", tree.split_weight, dtype))
    found["bias"] = narrow("leaf_bias", tree.leaf_bias, dtype)
    if tree.leaf_weight is not None and tree.leaf_weight.any():
        found |= _weights("leaf", narrow("leaf_weight", tree.leaf_weight.reshape(-1, tree.n_features), dtype))
    mapping = tree.output_map
    output_bounds = None if mapping is None or mapping.low is None else inward(mapping.low, mapping.high, dtype)
    for name, bounds in {"input": tree.input_clip, "leaf": tree.leaf_bounds, "output": output_bounds}.items():
        if bounds is not None:
            found[f"{name}_low"], found[f"{name}_high"] = narrow(name, bounds, dtype, bounds=True)
    return {name: array.ravel() for name, array in found.items()}


def cost(tree: FrozenTree, arrays: dict[str, np.ndarray]) -> CCost:
    def terms(prefix: str, n_rows: int) -> np.ndarray:
        if f"{prefix}_start" in arrays:
            return np.diff(arrays[f"{prefix}_start"].astype(np.int64))
        return np.full(n_rows, tree.n_features if f"{prefix}_weight" in arrays else 0)

    # Multiply-adds by node: first its own, then with those of its dearer subtree.
    split_work = terms("split", len(tree.left))
    leaf_work = terms("leaf", tree.leaf_bias.size).reshape(tree.n_leaves, -1).sum(axis=1)
    work = split_work.tolist() + leaf_work.tolist()
    for split, (left, right) in reversed(list(enumerate(tree.children.tolist()))):
        work[split] += max(work[left], work[right])
    return CCost(sum(array.nbytes for array in arrays.values()), work[0], tree.depth)


def c_type(dtype: Any) -> str:
    return _C_TYPES[np.dtype(dtype).name]


def literal(value: float, dtype: Any) -> str:
    """Digits that read back to the same bits."""
    digits = f"{value:.9g}" if dtype == np.float32 else repr(float(value))
    if "." not in digits and "e" not in digits:
        digits += ".0"
    return f"{digits}f" if dtype == np.float32 else digits


def quoted(text: str) -> str:
    """For a comment. Parts each pair that would end the comment, open another, or begin a trigraph."""
    return '"' + re.sub(r"(\*(?=/)|/(?=\*)|\?(?=\?))", r"\1\\", text) + '"'


def definition(table: str, array: np.ndarray) -> str:
    """The array `@_table`, where @ stands for the model's name."""
    items = [str(value) if array.dtype.kind == "u" else literal(value, array.dtype) for value in array.tolist()]
    lines = [", ".join(items[i : i + _PER_LINE]) for i in range(0, len(items), _PER_LINE)]
    body = ",\n    ".join(lines)
    return f"static const {c_type(array.dtype)} @_{table}[{len(items)}] @_TABLE = {{\n    {body}\n}};"


def with_reads(code: str, arrays: dict[str, np.ndarray]) -> str:
    """The code with each `@_table[i]` as a use of the macro `@_READ`. An index may hold no brackets of its own."""

    def read(match: re.Match[str]) -> str:
        table, index = match.groups()
        return f"@_READ({_READ_KINDS[arrays[table].dtype.name]}, @_{table}, {index})"

    return re.sub(r"@_(\w+)\[([^][]+)\]", read, code)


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
