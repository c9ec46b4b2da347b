"""Chosen rows of an affine map, applied to a group of LANES data rows: the arithmetic of splits and of leaves.

Each vector holds one value for all rows of the group. The maps are taken four at a time, as a, b, c and d, so
`ids` and the value buffers need room for three more entries than are asked for.
"""

from typing import NamedTuple

from .jit import subroutine
from .layout import CHUNK, LANES
from .simd import Pointer, fma, load, load_chunk, short_loops, splat, splat_chunk, store, total, transpose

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
def backpropagate(maps: Maps, group: Group, ids: Pointer, count: int, grads: Pointer) -> None:
    """Add the gradients of the maps, and of the rows if needed, given those of the first `count` values."""
    weight = maps.weight
    grad_weight = maps.grad_weight
    stride = maps.stride
    for i in range(count):
        maps.grad_bias[ids[i]] += total(load(grads, i * LANES))
    if stride == 0:
        return
    for i in range(count, count + MAPS_AT_ONCE - 1):
        ids[i] = 0
        store(grads, i * LANES, splat(0.0))
    for i in range(0, count, MAPS_AT_ONCE):
        a, b, c, d = ids[i] * stride, ids[i + 1] * stride, ids[i + 2] * stride, ids[i + 3] * stride
        at = i * LANES
        for f in range(0, stride, CHUNK):
            sum_a = sum_b = sum_c = sum_d = splat_chunk(0.0)
            for lane in range(LANES):
                row = load_chunk(group.rows, lane * stride + f)
                sum_a = fma(splat_chunk(grads[at + lane]), row, sum_a)
                sum_b = fma(splat_chunk(grads[at + LANES + lane]), row, sum_b)
                sum_c = fma(splat_chunk(grads[at + 2 * LANES + lane]), row, sum_c)
                sum_d = fma(splat_chunk(grads[at + 3 * LANES + lane]), row, sum_d)
            store(grad_weight, a + f, load_chunk(grad_weight, a + f) + sum_a)
            store(grad_weight, b + f, load_chunk(grad_weight, b + f) + sum_b)
            store(grad_weight, c + f, load_chunk(grad_weight, c + f) + sum_c)
            store(grad_weight, d + f, load_chunk(grad_weight, d + f) + sum_d)
        if group.needs_grad:
            grad_a = load(grads, at)
            grad_b = load(grads, at + LANES)
            grad_c = load(grads, at + 2 * LANES)
            grad_d = load(grads, at + 3 * LANES)
            for f in range(maps.width):
                column = fma(splat(weight[a + f]), grad_a, load(group.grad_columns, f * LANES))
                column = fma(splat(weight[b + f]), grad_b, column)
                column = fma(splat(weight[c + f]), grad_c, column)
                store(group.grad_columns, f * LANES, fma(splat(weight[d + f]), grad_d, column))
