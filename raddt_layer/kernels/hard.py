"""Exact routing and linear leaves, summed in float64 in an order that does not depend on the batch."""

import math

import numpy as np

from ..threads import map_rows
from .jit import kernel, subroutine
from .simd import Pointer, always_inline, fma, larger, load_double, pointer, short_loops, smaller, splat_double, total
from .softmin.scaling import stored_scaling

_BLOCK = 64  # rows that go down together, so that their memory loads overlap
_WIDE_BLOCK = 8  # the same for rows that are standardised first: at 384 features they fill a first-level cache

# Rough costs in float32 multiply-adds, which only decide how many threads are used.
_WORK_PER_FEATURE = 4
_WORK_PER_LEVEL = 64


@subroutine
def _dot(a: Pointer, b: Pointer, width: int) -> float:
    always_inline()
    whole = width & ~3  # rounded down to whole vectors of four
    unrolled = width & ~15
    sums = splat_double(0.0)
    if unrolled:  # four sums at once, since each multiply-add waits for the one before it
        second = third = fourth = sums
        for f in range(0, unrolled, 16):
            sums = fma(load_double(a, f), load_double(b, f), sums)
            second = fma(load_double(a, f + 4), load_double(b, f + 4), second)
            third = fma(load_double(a, f + 8), load_double(b, f + 8), third)
            fourth = fma(load_double(a, f + 12), load_double(b, f + 12), fourth)
        sums = (sums + second) + (third + fourth)
    for f in range(unrolled, whole, 4):
        sums = fma(load_double(a, f), load_double(b, f), sums)
    result = total(sums)
    for f in range(whole, width):
        result += np.float64(a[f]) * b[f]
    return result


@subroutine
def _is_finite(row: Pointer, width: int) -> bool:
    short_loops()
    finite = True
    for f in range(width):
        finite &= abs(row[f]) < np.inf
    return finite


@subroutine
def _walk_down(
    x: Pointer, n_rows: int, children: np.ndarray, weight: np.ndarray, threshold: np.ndarray, nodes: Pointer
) -> None:
    """Write each row's leaf, or -1, to `nodes`. On the way down it holds the row's node."""
    short_loops()
    n_splits, width = weight.shape
    child = pointer(children, 0)
    limit = pointer(threshold, 0)
    invalid = 2 * n_splits + 1  # one past the last node

    # A value that is not finite shows in the root's margin, so only a tree without splits must look for one.
    for i in range(n_rows):
        nodes[i] = 0 if n_splits or _is_finite(pointer(x, i * width), width) else invalid
    moving = True
    while moving:
        moving = False
        for i in range(n_rows):
            node = nodes[i]
            if node < n_splits:
                row = pointer(x, i * width)
                margin = _dot(row, pointer(weight, node * width), width) - limit[node]
                node = child[2 * node + (margin > 0)]
                if not abs(margin) < np.inf and (math.isnan(margin) or not _is_finite(row, width)):
                    node = invalid
                nodes[i] = node
                moving |= node < n_splits
    for i in range(n_rows):
        nodes[i] = -1 if nodes[i] == invalid else nodes[i] - n_splits


@kernel
def _descend(x: np.ndarray, children: np.ndarray, weight: np.ndarray, threshold: np.ndarray, out: np.ndarray) -> None:
    n_rows, width = x.shape
    for start in range(0, n_rows, _BLOCK):
        count = smaller(_BLOCK, n_rows - start)
        _walk_down(pointer(x, start * width), count, children, weight, threshold, pointer(out, start))


def leaf_index(x: np.ndarray, children: np.ndarray, weight: np.ndarray, threshold: np.ndarray) -> np.ndarray:
    """Each row's leaf; -1 where the row is not finite or a margin is NaN. Takes contiguous float32 or float64."""
    out = np.empty(len(x), np.int64)
    if len(x) <= _BLOCK:
        _descend(x, children, weight, threshold, out)
        return out

    def route(start: int, stop: int) -> None:
        _descend(x[start:stop], children, weight, threshold, out[start:stop])

    map_rows(route, len(x), _routing_work(children, x.shape[1]))
    return out


def _routing_work(children: np.ndarray, width: int) -> int:
    return len(children).bit_length() * (_WORK_PER_FEATURE * width + _WORK_PER_LEVEL)


@kernel
def _standardize_and_descend(
    x: np.ndarray,
    statistics: tuple[np.ndarray, ...],
    children: np.ndarray,
    weight: np.ndarray,
    threshold: np.ndarray,
    leaf: np.ndarray,
    rows: np.ndarray,
    block: np.ndarray,
) -> int:
    """A few rows at a time are standardised into the float64 `block`, and sent down while they are in the cache."""
    width = x.shape[1]
    stored_scaling(statistics[0], statistics[1], statistics[2], block)
    mean, inverse_scale, scaled = pointer(block, 0), pointer(block, width), pointer(block, 2 * width)
    n_lost = 0
    for start in range(0, len(x), _WIDE_BLOCK):
        count = smaller(_WIDE_BLOCK, len(x) - start)
        for i in range(count):
            for f in range(width):
                scaled[i * width + f] = (x[start + i, f] - mean[f]) * inverse_scale[f]
        _walk_down(scaled, count, children, weight, threshold, pointer(leaf, start))
        for i in range(count):
            has_leaf = leaf[start + i] >= 0
            n_lost += not has_leaf
            for f in range(width if len(rows) else 0):
                rows[start + i, f] = scaled[i * width + f] if has_leaf else 0.0
    return n_lost


def route(
    x: np.ndarray,
    statistics: tuple[np.ndarray, ...],
    children: np.ndarray,
    weight: np.ndarray,
    threshold: np.ndarray,
    rows: np.ndarray,
) -> tuple[np.ndarray, int]:
    """`leaf_index` of the rows as a layer's stored `statistics` standardise them, and the number that have the leaf -1.

    Unless `rows` is empty, the standardised rows are written to it, with zeros for those.
    """
    leaf = np.empty(len(x), np.int64)

    def route_share(start: int, stop: int) -> int:
        block = np.empty((2 + _WIDE_BLOCK, x.shape[1]))  # the mean and 1 / scale come first
        share = slice(start, stop)
        return _standardize_and_descend(
            x[share], statistics, children, weight, threshold, leaf[share], rows[share], block
        )

    return leaf, sum(map_rows(route_share, len(x), _routing_work(children, x.shape[1])))


@kernel
def _clip(x: np.ndarray, bounds: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(x)):
        for f in range(x.shape[1]):
            out[i, f] = smaller(larger(x[i, f], bounds[0, f]), bounds[1, f]) if abs(x[i, f]) < np.inf else np.nan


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
