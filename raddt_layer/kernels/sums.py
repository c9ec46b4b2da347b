"""Per-leaf sums, from which exact leaf fits follow."""

import numpy as np

from .jit import kernel
from .loops import steps


@kernel
def _accumulate(
    x: np.ndarray, y: np.ndarray, weight: np.ndarray, leaf: np.ndarray, row: np.ndarray, out: np.ndarray
) -> None:
    """`row` is working memory for [1, x, y], and starts as ones."""
    width = out.shape[1] - 1
    for i in steps(0, len(leaf)):
        for f in steps(0, width):
            row[1 + f] = x[i, f]
        for k in steps(0, y.shape[1]):
            row[1 + width + k] = y[i, k]
        t = leaf[i]
        for a in steps(0, width + 1):
            factor = weight[i] * row[a]
            for b in steps(0, len(row)):
                out[t, a, b] += factor * row[b]


def leaf_sums(
    x: np.ndarray, width: int, y: np.ndarray, weight: np.ndarray, leaf: np.ndarray, n_leaves: int
) -> np.ndarray:
    """For each leaf, Σ weight · [1, x]ᵀ [1, x, y] over its rows, with the first `width` columns of x."""
    out = np.zeros((n_leaves, width + 1, width + 1 + y.shape[1]))
    _accumulate(np.ascontiguousarray(x), np.ascontiguousarray(y), weight, leaf, np.ones(out.shape[2]), out)
    return out
