"""Sorting rows by their leaf, so that the groups of `sweep` share their work. No result depends on the order."""

import numpy as np

from ..jit import kernel
from ..layout import CHUNK, Parameters
from ..simd import fma, load_chunk, pointer, splat_chunk, total

_BLOCK = 16  # rows that go down together, so that their memory loads overlap


@kernel
def _descend(x: np.ndarray, children: np.ndarray, weight: np.ndarray, bias: np.ndarray, out: np.ndarray) -> None:
    """Move each row's node in `out` from the root to its leaf. As in `hard`, but in float32 and without checks."""
    n_splits, stride = weight.shape
    child = pointer(children, 0)
    shift = pointer(bias, 0)
    nodes = pointer(out, 0)
    for start in range(0, len(x), _BLOCK):
        moving = True
        while moving:
            moving = False
            for i in range(start, min(start + _BLOCK, len(x))):
                node = nodes[i]
                if node < n_splits:
                    row = pointer(x, i * stride)
                    plane = pointer(weight, node * stride)
                    sums = splat_chunk(0.0)
                    for f in range(0, stride, CHUNK):
                        sums = fma(load_chunk(row, f), load_chunk(plane, f), sums)
                    margin = np.float32(total(sums)) + shift[node]
                    nodes[i] = child[2 * node + (margin > 0)]
                    moving |= nodes[i] < n_splits


@kernel
def _counting_sort(rows: np.ndarray, leaf: np.ndarray, counts: np.ndarray, order: np.ndarray) -> None:
    """Write `rows` to `order`, sorted stably by their leaf. `counts` is working memory of leaves + 1 zeros."""
    for i in range(len(leaf)):
        counts[leaf[i] + 1] += 1
    for t in range(1, len(counts)):
        counts[t] += counts[t - 1]
    for row in rows:
        order[counts[leaf[row]]] = row
        counts[leaf[row]] += 1


def by_leaf(x: np.ndarray, children: np.ndarray, parameters: Parameters, rows: np.ndarray) -> np.ndarray:
    """Sort `rows`, a permutation of the padded x's rows, from the leftmost leaf to the rightmost. Ties keep order."""
    n_splits = len(children)
    node = np.zeros(len(x), np.int64)
    _descend(x, children, parameters.split_weight, parameters.split_bias, node)
    order = np.empty(len(x), np.int64)
    _counting_sort(rows, node - n_splits, np.zeros(n_splits + 2, np.int64), order)
    return order
