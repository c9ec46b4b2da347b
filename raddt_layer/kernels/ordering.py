"""Sorting rows by their leaf, so that the groups of `softmin` share their work. No result depends on the order."""

import numpy as np

from .jit import kernel
from .simd import CHUNK, fma, load_chunk, pointer, splat_chunk, total

_BLOCK = 16  # rows that go down together, so that their memory loads overlap


@kernel
def _descend(x: np.ndarray, children: np.ndarray, weight: np.ndarray, bias: np.ndarray, out: np.ndarray) -> None:
    """As `hard`'s, but in float32 and without checks."""
    n_splits, stride = weight.shape
    child, shift, nodes = pointer(children, 0), pointer(bias, 0), pointer(out, 0)
    for start in range(0, len(x), _BLOCK):
        moving = True
        while moving:
            moving = False
            for i in range(start, min(start + _BLOCK, len(x))):
                node = nodes[i]
                if node < n_splits:
                    row, plane, sums = pointer(x, i * stride), pointer(weight, node * stride), splat_chunk(0.0)
                    for f in range(0, stride, CHUNK):
                        sums = fma(load_chunk(row, f), load_chunk(plane, f), sums)
                    margin = np.float32(total(sums)) + shift[node]
                    nodes[i] = child[2 * node + (margin > 0)]
                    moving |= nodes[i] < n_splits


@kernel
def _counting_sort(rows: np.ndarray, leaf: np.ndarray, counts: np.ndarray, order: np.ndarray) -> None:
    """Stable. `counts` holds leaves + 1 zeros."""
    for i in range(len(leaf)):
        counts[leaf[i] + 1] += 1
    for t in range(1, len(counts)):
        counts[t] += counts[t - 1]
    for row in rows:
        order[counts[leaf[row]]] = row
        counts[leaf[row]] += 1


def by_leaf(x: np.ndarray, children: np.ndarray, weight: np.ndarray, bias: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """All `rows` of the padded float32 `x` from the leftmost leaf to the rightmost, and else as they were."""
    node, order = np.zeros(len(x), np.int64), np.empty(len(x), np.int64)
    _descend(x, children, weight, bias, node)
    _counting_sort(rows, node - len(children), np.zeros(len(children) + 2, np.int64), order)
    return order
