"""A tree as constant C arrays, and what they cost."""

from typing import Any, NamedTuple

import numpy as np

from ...frozen.tree import FrozenTree
from ..precision import inward, narrow
from .writer import Tables, nbytes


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


def tables_of(tree: FrozenTree, dtype: type[np.floating[Any]]) -> Tables:
    """Flat arrays by name. Weights come with `_start` and `_column` where compressed rows are smaller."""
    found = {}
    if len(tree.left):
        found["child"] = indices(tree.children)
        found["threshold"] = narrow("split_threshold", tree.split_threshold, dtype)
        found |= weight_tables("split", narrow("split_weight", tree.split_weight, dtype))
    found["bias"] = narrow("leaf_bias", tree.leaf_bias, dtype)
    if tree.leaf_weight is not None and tree.leaf_weight.any():
        found |= weight_tables("leaf", narrow("leaf_weight", tree.leaf_weight.reshape(-1, tree.n_features), dtype))
    mapping = tree.output_map
    output_bounds = None if mapping is None or mapping.low is None else inward(mapping.low, mapping.high, dtype)
    for name, bounds in {"input": tree.input_clip, "leaf": tree.leaf_bounds, "output": output_bounds}.items():
        if bounds is not None:
            found[f"{name}_low"], found[f"{name}_high"] = narrow(name, bounds, dtype, bounds=True)
    return {name: array.ravel() for name, array in found.items()}


def cost_of(tree: FrozenTree, tables: Tables) -> CCost:
    def terms(prefix: str, n_rows: int) -> np.ndarray:
        if f"{prefix}_start" in tables:
            return np.diff(tables[f"{prefix}_start"].astype(np.int64))
        return np.full(n_rows, tree.n_features if f"{prefix}_weight" in tables else 0)

    # Multiply-adds by node: first its own, then with those of its dearer subtree.
    split_work = terms("split", len(tree.left))
    leaf_work = terms("leaf", tree.leaf_bias.size).reshape(tree.n_leaves, -1).sum(axis=1)
    work = split_work.tolist() + leaf_work.tolist()
    for split, (left, right) in reversed(list(enumerate(tree.children.tolist()))):
        work[split] += max(work[left], work[right])
    return CCost(nbytes(tables), work[0], tree.depth)


def indices(values: np.ndarray) -> np.ndarray:
    return values.astype(np.min_scalar_type(int(values.max(initial=0))))


def weight_tables(prefix: str, matrix: np.ndarray) -> Tables:
    rows, columns = np.nonzero(matrix)
    compressed = {
        f"{prefix}_weight": matrix[rows, columns],
        f"{prefix}_column": indices(columns),
        f"{prefix}_start": indices(np.searchsorted(rows, np.arange(len(matrix) + 1))),
    }
    # C has no empty array, so a matrix of zeros stays dense.
    smaller = len(rows) > 0 and nbytes(compressed) < matrix.nbytes
    return compressed if smaller else {f"{prefix}_weight": matrix}
