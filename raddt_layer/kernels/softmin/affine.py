"""Chosen rows of an affine map, applied to a group of LANES data rows: the arithmetic of splits and of leaves.

Each vector holds one value for all rows of the group. The maps are taken four at a time, as a, b, c and d, so
`ids` and the value buffers need room for three more entries than are asked for.
"""

from typing import NamedTuple

from ..jit import subroutine
from ..layout import CHUNK, LANES
from ..simd import (
    Pointer,
    Vec,
    add_to,
    always_inline,
    any_nonzero,
    fma,
    load,
    load_chunk,
    load_like,
    short_loops,
    splat,
    splat_chunk,
    splat_like,
    store,
    total,
    transpose,
)

MAPS_AT_ONCE = 4  # their sums are independent, so the processor overlaps them


class Maps(NamedTuple):
    """Affine maps and their gradients. Constant leaves are maps of width 0."""

    weight: Pointer  # (maps, stride)
    bias: Pointer
    grad_weight: Pointer
    grad_bias: Pointer
    width: int
    stride: int  # the width, rounded up to whole chunks


class Group(NamedTuple):
    """LANES data rows in both layouts, zero-padded to the stride."""

    rows: Pointer  # (LANES, stride)
    columns: Pointer  # (stride, LANES)
    grad_columns: Pointer
    needs_grad: bool


@subroutine
def load_group(x: Pointer, rows: Pointer, stride: int, group: Group) -> None:
    """Copy LANES `rows` of x into the group, in both layouts, and clear their gradients."""
    short_loops()
    for f in range(0, stride, CHUNK):
        for lane in range(LANES):
            store(group.rows, lane * stride + f, load_chunk(x, rows[lane] * stride + f))
        for lane in range(0, LANES, CHUNK):
            transpose(group.rows, lane * stride + f, stride, group.columns, f * LANES + lane, LANES)
    if group.needs_grad:
        for f in range(stride):
            store(group.grad_columns, f * LANES, splat(0.0))


@subroutine
def store_row_gradients(group: Group, rows: Pointer, count: int, stride: int, grad_x: Pointer) -> None:
    """Copy the gradients of the group's first `count` rows to those `rows` of grad_x. It overwrites `group.rows`."""
    short_loops()
    for f in range(0, stride, CHUNK):
        for lane in range(0, LANES, CHUNK):
            transpose(group.grad_columns, f * LANES + lane, LANES, group.rows, lane * stride + f, stride)
        for lane in range(count):
            store(grad_x, rows[lane] * stride + f, load_chunk(group.rows, lane * stride + f))


@subroutine
def apply(maps: Maps, group: Group, ids: Pointer, start: int, stop: int, values: Pointer) -> None:
    """values[i] = weight[ids[i]] · x + bias[ids[i]], for i in start:stop."""
    short_loops()
    weight = maps.weight
    bias = maps.bias
    ids[stop] = ids[stop + 1] = ids[stop + 2] = 0
    for i in range(start, stop, MAPS_AT_ONCE):
        a, b, c, d = ids[i], ids[i + 1], ids[i + 2], ids[i + 3]
        sum_a, sum_b, sum_c, sum_d = splat(bias[a]), splat(bias[b]), splat(bias[c]), splat(bias[d])
        a, b, c, d = a * maps.stride, b * maps.stride, c * maps.stride, d * maps.stride
        for f in range(maps.width):
            column = load(group.columns, f * LANES)
            sum_a = fma(splat(weight[a + f]), column, sum_a)
            sum_b = fma(splat(weight[b + f]), column, sum_b)
            sum_c = fma(splat(weight[c + f]), column, sum_c)
            sum_d = fma(splat(weight[d + f]), column, sum_d)
        store(values, i * LANES, sum_a)
        store(values, (i + 1) * LANES, sum_b)
        store(values, (i + 2) * LANES, sum_c)
        store(values, (i + 3) * LANES, sum_d)


@subroutine
def _add_weight_gradients(zero: Vec, maps: Maps, rows: Pointer, f: int, ids: Pointer, i: int, grads: Pointer) -> None:
    """For the maps ids[i : i + 4], and as many features from f on as `zero` has lanes."""
    always_inline()
    stride = maps.stride
    sum_a = sum_b = sum_c = sum_d = zero
    for lane in range(LANES):
        row = load_like(zero, rows, lane * stride + f)
        at = i * LANES + lane
        sum_a = fma(splat_like(zero, grads[at]), row, sum_a)
        sum_b = fma(splat_like(zero, grads[at + LANES]), row, sum_b)
        sum_c = fma(splat_like(zero, grads[at + 2 * LANES]), row, sum_c)
        sum_d = fma(splat_like(zero, grads[at + 3 * LANES]), row, sum_d)
    add_to(maps.grad_weight, ids[i] * stride + f, sum_a)
    add_to(maps.grad_weight, ids[i + 1] * stride + f, sum_b)
    add_to(maps.grad_weight, ids[i + 2] * stride + f, sum_c)
    add_to(maps.grad_weight, ids[i + 3] * stride + f, sum_d)


@subroutine
def backpropagate(maps: Maps, group: Group, ids: Pointer, count: int, grads: Pointer) -> None:
    """Add the gradients of the maps, and of the rows if needed, given those of the first `count` values.

    It overwrites `ids` and `grads`, to drop the maps whose gradient is 0 for all rows.
    """
    short_loops()
    weight = maps.weight
    stride = maps.stride
    stop = 0
    for i in range(count):
        grad = load(grads, i * LANES)
        maps.grad_bias[ids[i]] += total(grad)
        ids[stop] = ids[i]
        store(grads, stop * LANES, grad)
        stop += any_nonzero(grad)
    if stride == 0:
        return
    for i in range(stop, stop + MAPS_AT_ONCE - 1):
        ids[i] = 0
        store(grads, i * LANES, splat(0.0))
    in_whole_vectors = stride & -LANES
    for i in range(0, stop, MAPS_AT_ONCE):
        for f in range(0, in_whole_vectors, LANES):
            _add_weight_gradients(splat(0.0), maps, group.rows, f, ids, i, grads)
        if in_whole_vectors < stride:
            _add_weight_gradients(splat_chunk(0.0), maps, group.rows, in_whole_vectors, ids, i, grads)
        if group.needs_grad:
            a, b, c, d = ids[i] * stride, ids[i + 1] * stride, ids[i + 2] * stride, ids[i + 3] * stride
            at = i * LANES
            grad_a = load(grads, at)
            grad_b = load(grads, at + LANES)
            grad_c = load(grads, at + 2 * LANES)
            grad_d = load(grads, at + 3 * LANES)
            for f in range(maps.width):
                column = fma(splat(weight[a + f]), grad_a, load(group.grad_columns, f * LANES))
                column = fma(splat(weight[b + f]), grad_b, column)
                column = fma(splat(weight[c + f]), grad_c, column)
                store(group.grad_columns, f * LANES, fma(splat(weight[d + f]), grad_d, column))
