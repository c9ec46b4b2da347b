"""A tree as constant C arrays, and what they cost."""

from typing import NamedTuple

import numpy as np

from ...frozen.tree import FrozenTree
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


def tables_of(tree: FrozenTree, numbers: Tables) -> Tables:
    """The tree's children and these arrays, all flat. C has no empty array, so a tree of one leaf has no splits'."""
    found = {"child": _indices(tree.children)}
    for name, array in numbers.items():
        prefix, is_weight, _ = name.partition("_weight")
        found |= _weight_tables(prefix, array.reshape(-1, tree.n_features)) if is_weight else {name: array}
    return {name: array.ravel() for name, array in found.items() if array.size}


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


def _indices(values: np.ndarray) -> np.ndarray:
    return values.astype(np.min_scalar_type(int(values.max(initial=0))))


def _weight_tables(prefix: str, matrix: np.ndarray) -> Tables:
    """As compressed rows, with `_start` and `_column`, where that is smaller and not empty."""
    rows, columns = np.nonzero(matrix)
    compressed = {
        f"{prefix}_weight": matrix[rows, columns],
        f"{prefix}_column": _indices(columns),
        f"{prefix}_start": _indices(np.searchsorted(rows, np.arange(len(matrix) + 1))),
    }
    return compressed if len(rows) and nbytes(compressed) < matrix.nbytes else {f"{prefix}_weight": matrix}
