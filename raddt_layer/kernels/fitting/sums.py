"""Per-leaf sums, from which exact leaf fits follow."""

import numpy as np

from ..jit import kernel
from ..simd import add_to, load_double, pointer, short_loops, splat_double


@kernel
def _accumulate(
    x: np.ndarray, y: np.ndarray, weight: np.ndarray, leaf: np.ndarray, row: np.ndarray, out: np.ndarray
) -> None:
    """`row` is working memory for [1, x, y], and starts as ones."""
    short_loops()
    width = out.shape[1] - 1
    length = len(row)
    whole = length & ~3  # rounded down to whole vectors of four
    values = pointer(row, 0)
    for i in range(len(leaf)):
        for f in range(width):
            values[1 + f] = x[i, f]
        for k in range(y.shape[1]):
            values[1 + width + k] = y[i, k]
        for a in range(width + 1):
            factor = weight[i] * values[a]
            sums = pointer(out, (leaf[i] * (width + 1) + a) * length)
            for b in range(0, whole, 4):
                add_to(sums, b, splat_double(factor) * load_double(values, b))
            for b in range(whole, length):
                sums[b] += factor * values[b]


def leaf_sums(
    x: np.ndarray, width: int, y: np.ndarray, weight: np.ndarray, leaf: np.ndarray, n_leaves: int
) -> np.ndarray:
    """For each leaf, Σ weight · [1, x]ᵀ [1, x, y] over its rows, with the first `width` columns of x."""
    out = np.zeros((n_leaves, width + 1, width + 1 + y.shape[1]))
    _accumulate(np.ascontiguousarray(x), np.ascontiguousarray(y), weight, leaf, np.ones(out.shape[2]), out)
    return out
