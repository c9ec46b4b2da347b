"""Exact routing and linear leaves, summed in float64 in an order that does not depend on the batch."""

import numpy as np

from .jit import kernel, map_rows, subroutine
from .simd import Pointer, fma, load_double, pointer, splat_double, total

_BLOCK = 16  # rows that go down together, so that their memory loads overlap

# Rough costs in float32 multiply-adds, which only decide how many threads are used.
_WORK_PER_FEATURE = 4
_WORK_PER_LEVEL = 64


@subroutine
def _dot(a: Pointer, b: Pointer, width: int) -> float:
    whole = width & ~3  # rounded down to whole vectors of four
    sums = splat_double(0.0)
    for f in range(0, whole, 4):
        sums = fma(load_double(a, f), load_double(b, f), sums)
    result = total(sums)
    for f in range(whole, width):
        result += np.float64(a[f]) * b[f]
    return result


@kernel
def _descend(x: np.ndarray, children: np.ndarray, weight: np.ndarray, threshold: np.ndarray, out: np.ndarray) -> None:
    """Write each row's leaf, or -1, to `out`. On the way down it holds the row's node."""
    n_splits, width = weight.shape
    child = pointer(children, 0)
    limit = pointer(threshold, 0)
    nodes = pointer(out, 0)
    invalid = 2 * n_splits + 1  # one past the last node
    for start in range(0, len(x), _BLOCK):
        stop = min(start + _BLOCK, len(x))
        for i in range(start, stop):
            row = pointer(x, i * width)
            nodes[i] = 0
            if not _dot(row, row, width) < np.inf:  # a quick test, which huge finite rows fail too
                for f in range(width):
                    if not abs(row[f]) < np.inf:
                        nodes[i] = invalid
        moving = True
        while moving:
            moving = False
            for i in range(start, stop):
                node = nodes[i]
                if node < n_splits:
                    margin = _dot(pointer(x, i * width), pointer(weight, node * width), width) - limit[node]
                    node = invalid if np.isnan(margin) else child[2 * node + (margin > 0)]
                    nodes[i] = node
                    moving |= node < n_splits
        for i in range(start, stop):
            nodes[i] = -1 if nodes[i] == invalid else nodes[i] - n_splits


def leaf_index(x: np.ndarray, children: np.ndarray, weight: np.ndarray, threshold: np.ndarray) -> np.ndarray:
    """Each row's leaf; -1 where the row is not finite or a margin is NaN. Takes contiguous float32 or float64."""
    out = np.empty(len(x), np.int64)
    if len(x) <= _BLOCK:
        _descend(x, children, weight, threshold, out)
        return out

    def route(start: int, stop: int) -> None:
        _descend(x[start:stop], children, weight, threshold, out[start:stop])

    depth = len(children).bit_length()
    map_rows(route, len(x), depth * (_WORK_PER_FEATURE * x.shape[1] + _WORK_PER_LEVEL))
    return out


@kernel
def _clip(x: np.ndarray, bounds: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(x)):
        for f in range(x.shape[1]):
            out[i, f] = min(max(x[i, f], bounds[0, f]), bounds[1, f]) if abs(x[i, f]) < np.inf else np.nan


def clip(x: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """The rows within `bounds` (2, features), as float64. A value that is not finite stays so."""
    out = np.empty(x.shape)
    _clip(x, bounds, out)
    return out


@kernel
def add_linear_terms(x: np.ndarray, leaf: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
    """out[i] += weight[leaf[i]] @ x[i], where leaf[i] is not -1."""
    _, n_outputs, width = weight.shape
    for i in range(len(x)):
        if leaf[i] < 0:
            continue
        for k in range(n_outputs):
            out[i, k] += _dot(pointer(x, i * width), pointer(weight, (leaf[i] * n_outputs + k) * width), width)
