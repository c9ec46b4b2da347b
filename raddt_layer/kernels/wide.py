"""Wide linear leaves in float32: each row times its own leaf's matrix.

A library's matrix product first copies the matrix to a layout of its own, which costs more than the product when a
leaf has few rows. This kernel reads rows and matrices where they lie, in tiles of four rows by four outputs.
A row's result does not depend on the other rows. With AVX-512, whose registers hold a tile, it takes half torch's time.
"""

import numpy as np

from ..threads import map_rows
from .jit import kernel, subroutine
from .layout import LANES
from .simd import Pointer, Vec, fma, load, pair_sums, pointer, prefetch, short_loops, splat, store

_TILE = 4  # rows, and outputs: its 16 sums fill one vector
_BLOCK = 4 * _TILE  # rows that stay in the first-level cache while their leaf's matrix passes

_FourPointers = tuple[Pointer, Pointer, Pointer, Pointer]
_FourVectors = tuple[Vec, Vec, Vec, Vec]


@subroutine
def _add_products(row: Vec, weights: _FourVectors, sums: _FourVectors) -> _FourVectors:
    return (
        fma(row, weights[0], sums[0]),
        fma(row, weights[1], sums[1]),
        fma(row, weights[2], sums[2]),
        fma(row, weights[3], sums[3]),
    )


@subroutine
def _fold(vectors: _FourVectors) -> Vec:
    """Each vector, summed down to a quarter of its lanes."""
    return pair_sums(pair_sums(vectors[0], vectors[1]), pair_sums(vectors[2], vectors[3]))


@subroutine
def _tile(rows: _FourPointers, slopes: _FourPointers, width: int, upcoming: Pointer) -> Vec:
    """Lane 4 i + k holds rows[i] · slopes[k]. Meanwhile the `upcoming` row of slopes is fetched from memory."""
    zero = splat(0.0)
    first = second = third = fourth = (zero, zero, zero, zero)
    for f in range(0, width, LANES):
        prefetch(upcoming, f)
        weights = (load(slopes[0], f), load(slopes[1], f), load(slopes[2], f), load(slopes[3], f))
        first = _add_products(load(rows[0], f), weights, first)
        second = _add_products(load(rows[1], f), weights, second)
        third = _add_products(load(rows[2], f), weights, third)
        fourth = _add_products(load(rows[3], f), weights, fourth)
    return _fold((_fold(first), _fold(second), _fold(third), _fold(fourth)))


@subroutine
def _four_rows(table: np.ndarray, index: Pointer, start: int, stop: int) -> _FourPointers:
    """The rows `index[start:stop]` of a table, four of them: if there are fewer, the last is repeated."""
    width = table.shape[1]
    last = stop - 1
    return (
        pointer(table, index[start] * width),
        pointer(table, index[min(start + 1, last)] * width),
        pointer(table, index[min(start + 2, last)] * width),
        pointer(table, index[min(start + 3, last)] * width),
    )


@kernel
def _multiply(
    order: np.ndarray, x: np.ndarray, leaf: np.ndarray, weight: np.ndarray, bias: np.ndarray, out: np.ndarray
) -> None:
    """Write the rows `order` of `out`. They are sorted by leaf."""
    short_loops()
    _, n_outputs, width = weight.shape
    outputs = np.arange(n_outputs)
    sums = np.empty((_TILE, _TILE), np.float32)
    start = 0
    while start < len(order):
        own = leaf[order[start]]
        stop = start + 1
        while stop < min(start + _BLOCK, len(order)) and leaf[order[stop]] == own:
            stop += 1
        matrix = weight[own]
        for output in range(0, n_outputs, _TILE):
            slopes = _four_rows(matrix, pointer(outputs, 0), output, n_outputs)
            offsets = pointer(bias, own * n_outputs + output)
            for row in range(start, stop, _TILE):
                rows = _four_rows(x, pointer(order, 0), row, stop)
                # A block's four tiles each fetch one row of the slopes after next.
                upcoming = pointer(matrix, (output + 2 * _TILE + (row - start) // _TILE) * width)
                store(pointer(sums, 0), 0, _tile(rows, slopes, width, upcoming))
                for i in range(min(_TILE, stop - row)):
                    target = pointer(out, order[row + i] * n_outputs + output)
                    for k in range(min(_TILE, n_outputs - output)):
                        target[k] = sums[i, k] + offsets[k]
        start = stop


def linear_leaves(x: np.ndarray, leaf: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """weight[leaf[i]] @ x[i] + bias[leaf[i]] for each row i, for contiguous arrays and a width that LANES divides."""
    order, out = np.argsort(leaf), np.empty((len(x), bias.shape[1]), np.float32)
    map_rows(lambda start, stop: _multiply(order[start:stop], x, leaf, weight, bias, out), len(x), weight[0].size)
    return out
