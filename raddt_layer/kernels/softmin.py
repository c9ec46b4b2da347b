"""Pruned Softmin, forward and backward, on groups of 16 rows.

exp(-α U) is a product along a path in which the near side of each split has the factor 1. The walk goes down level by
level with one vector of these weights per node, sets those below a floor to 0, and leaves out the nodes in which all
16 are 0. So a row's result does not depend on its group; the group only decides how much work is shared. At small α
this is a dense pass, vectorised across rows. At large α it pays to put rows of nearby leaves into one group.

Trees may have any shape: see `raddt_layer.topology` for `children`.
"""

import threading
from typing import Any, NamedTuple

import numpy as np

from ..losses import BLEND, CROSS_ENTROPY, INNER_PRODUCT, SQUARED_ERROR
from .affine import Group, Maps, apply, backpropagate
from .jit import kernel, subroutine
from .simd import (
    CHUNK,
    LANES,
    Pointer,
    Vec,
    absolute,
    any_nonzero,
    exp,
    fma,
    if_greater,
    load,
    load_chunk,
    log,
    pointer,
    short_loops,
    splat,
    store,
    total,
    transpose,
)

_VALUES_PER_PASS = 64  # leaves are evaluated in passes that stay in the first-level cache
_local = threading.local()


class Parameters(NamedTuple):
    """A tree's float32 parameters, or their gradients. Rows are zero-padded to whole chunks."""

    split_weight: np.ndarray  # (splits, stride)
    split_bias: np.ndarray  # (splits,): minus the threshold
    leaf_weight: np.ndarray  # (leaves * outputs, stride), or (leaves * outputs, 0) for constant leaves
    leaf_bias: np.ndarray  # (leaves * outputs,)

    def copy(self) -> "Parameters":
        return Parameters(*(array.copy() for array in self))

    def zeros(self) -> "Parameters":
        return Parameters(*(np.zeros(array.shape, np.float32) for array in self))


class Settings(NamedTuple):
    width: int  # features, without the padding
    alpha: float
    cutoff: float  # τ: a leaf is dropped where α U > τ
    objective: int
    softmax: bool  # the leaves give logits. CROSS_ENTROPY needs it.
    backward: bool
    blended: bool = False  # take the loss of the blended values or logits, not the expected loss. Needs no softmax.


class _Walk(NamedTuple):
    """The live part of the tree. The children of the i-th live split have the slots 2i + 1 and 2i + 2."""

    split_ids: Pointer
    split_slots: Pointer
    leaf_ids: Pointer
    leaf_slots: Pointer
    value_ids: Pointer
    slots: Pointer  # going down, a node's weight; going up, the sum of S_t (cost_t - mean cost) under it
    margins: Pointer
    costs: Pointer
    values: Pointer
    targets: Pointer


def pad(rows: np.ndarray) -> np.ndarray:
    """A 2-d array as writable, contiguous float32, with its width rounded up to whole chunks."""
    if rows.shape[1] % CHUNK == 0:
        array = np.ascontiguousarray(rows, np.float32)
        return array if array.flags.writeable else array.copy()
    padded = np.zeros((len(rows), rows.shape[1] + -rows.shape[1] % CHUNK), np.float32)
    padded[:, : rows.shape[1]] = rows
    return padded


def scratch_for(parameters: Parameters) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The calling thread's working memory for `sweep`. Its size does not depend on the number of rows."""
    n_splits, stride = parameters.split_weight.shape
    length = max(n_splits + 1, len(parameters.leaf_bias) // (n_splits + 1), _VALUES_PER_PASS) + 4
    if getattr(_local, "size", None) != (length, stride):
        _local.scratch = np.empty((6, length), np.int64), _aligned(6, length * LANES), _aligned(3, stride * LANES)
        _local.size = length, stride
    return _local.scratch


def _aligned(n_rows: int, length: int) -> np.ndarray:
    block = np.empty(n_rows * length + LANES, np.float32)
    start = -block.ctypes.data // 4 % LANES
    return block[start : start + n_rows * length].reshape(n_rows, length)


@subroutine
def _enter(node: int, slot: int, n_splits: int, live_splits: int, live_leaves: int, walk: _Walk) -> tuple[int, int]:
    live = any_nonzero(load(walk.slots, slot * LANES))  # counted, not branched on: it cannot be predicted
    if node < n_splits:
        walk.split_ids[live_splits], walk.split_slots[live_splits] = node, slot
        return live_splits + live, live_leaves
    walk.leaf_ids[live_leaves], walk.leaf_slots[live_leaves] = node - n_splits, slot
    return live_splits, live_leaves + live


@subroutine
def _route(
    splits: Maps, group: Group, children: Pointer, n_splits: int, alpha: float, floor: Vec, walk: _Walk
) -> tuple[int, int]:
    """List the live splits and leaves with their weights, and return their numbers."""
    short_loops()
    zero, slope = splat(0.0), splat(-alpha)
    walk.split_ids[0] = walk.split_slots[0] = walk.leaf_ids[0] = walk.leaf_slots[0] = 0
    store(walk.slots, 0, splat(1.0))
    done, live_splits = 0, min(n_splits, 1)
    live_leaves = 1 - live_splits
    while done < live_splits:
        level_end = live_splits
        apply(splits, group, walk.split_ids, done, level_end, walk.margins)
        for i in range(done, level_end):
            margin, near = load(walk.margins, i * LANES), load(walk.slots, walk.split_slots[i] * LANES)
            far = near * exp(slope * absolute(margin))
            far = if_greater(floor, far, zero, far)
            store(walk.slots, (2 * i + 1) * LANES, if_greater(margin, zero, far, near))
            store(walk.slots, (2 * i + 2) * LANES, if_greater(margin, zero, near, far))
        for i in range(done, level_end):
            first = 2 * walk.split_ids[i]
            live_splits, live_leaves = _enter(children[first], 2 * i + 1, n_splits, live_splits, live_leaves, walk)
            live_splits, live_leaves = _enter(children[first + 1], 2 * i + 2, n_splits, live_splits, live_leaves, walk)
        done = level_end
    return live_splits, live_leaves


@subroutine
def _softmax(values: Pointer, at: int, span: int, targets: Pointer, with_loss: bool) -> Vec:
    """Turn one leaf's logits into probabilities, in place. Returns their cross-entropy if asked."""
    top = load(values, at)
    for k in range(LANES, span, LANES):
        top = if_greater(load(values, at + k), top, load(values, at + k), top)
    norm = loss = mass = splat(0.0)
    for k in range(0, span, LANES):
        logit = load(values, at + k) - top
        if with_loss:
            loss, mass = loss - load(targets, k) * logit, mass + load(targets, k)
        store(values, at + k, exp(logit))
        norm = norm + load(values, at + k)
    inverse = splat(1.0) / norm
    for k in range(at, at + span, LANES):
        store(values, k, load(values, k) * inverse)
    return fma(mass, log(norm), loss) if with_loss else loss


@subroutine
def _blend(first: int, last: int, span: int, softmax: bool, inverse_norm: Vec, walk: _Walk) -> None:
    """Add the shares of live leaves first:last to `walk.targets`."""
    for t in range(first, last):
        at, share = (t - first) * span, load(walk.slots, walk.leaf_slots[t] * LANES) * inverse_norm
        if softmax:
            _softmax(walk.values, at, span, walk.targets, np.bool_(False))
        for k in range(0, span, LANES):
            store(walk.targets, k, fma(share, load(walk.values, at + k), load(walk.targets, k)))


@subroutine
def _costs(first: int, last: int, span: int, settings: Settings, scale: Vec, walk: _Walk) -> None:
    """Store the costs of live leaves first:last, and replace their values by the objective's gradient."""
    short_loops()
    values, targets = walk.values, walk.targets
    for t in range(first, last):
        at, share = (t - first) * span, load(walk.slots, walk.leaf_slots[t] * LANES) * scale
        cost = splat(0.0)
        if settings.softmax:
            cost = _softmax(values, at, span, targets, settings.objective == CROSS_ENTROPY)
        if settings.objective == SQUARED_ERROR:
            for k in range(0, span, LANES):
                error = load(values, at + k) - load(targets, k)
                cost = fma(error, error, cost)
                store(values, at + k, (error + error) * share)
        elif settings.objective == CROSS_ENTROPY:
            mass = splat(0.0)
            for k in range(0, span, LANES):
                mass = mass + load(targets, k)
            for k in range(0, span, LANES):
                store(values, at + k, (load(values, at + k) * mass - load(targets, k)) * share)
        else:
            for k in range(0, span, LANES):
                cost = fma(load(values, at + k), load(targets, k), cost)
            for k in range(0, span, LANES):
                grad = load(targets, k)
                store(values, at + k, ((grad - cost) * load(values, at + k) if settings.softmax else grad) * share)
        store(walk.costs, t * LANES, cost)


@subroutine
def _visit_scalar_leaves(leaves: Maps, live: int, settings: Settings, scale: Vec, walk: _Walk) -> None:
    """`_visit_leaves` for the commonest case, one constant per leaf, which needs no buffer of values."""
    short_loops()
    target = load(walk.targets, 0)
    for t in range(live):
        leaf, share = walk.leaf_ids[t], load(walk.slots, walk.leaf_slots[t] * LANES) * scale
        value = splat(leaves.bias[leaf])
        if settings.objective == BLEND:
            target = fma(share, value, target)
            continue
        error = value - target
        cost, grad = (error * error, error + error) if settings.objective == SQUARED_ERROR else (value * target, target)
        store(walk.costs, t * LANES, cost)
        if settings.backward:
            leaves.grad_bias[leaf] += total(grad * share)
    store(walk.targets, 0, target)


@subroutine
def _visit_leaves(
    leaves: Maps, group: Group, live: int, n_outputs: int, settings: Settings, scale: Vec, walk: _Walk
) -> None:
    short_loops()
    if n_outputs == 1 and leaves.stride == 0:
        _visit_scalar_leaves(leaves, live, settings, scale, walk)
        return
    per_pass = max(1, _VALUES_PER_PASS // n_outputs)
    for first in range(0, live, per_pass):
        last = min(first + per_pass, live)
        count = (last - first) * n_outputs
        for k in range(n_outputs):
            for t in range(first, last):
                walk.value_ids[(t - first) * n_outputs + k] = walk.leaf_ids[t] * n_outputs + k
        apply(leaves, group, walk.value_ids, np.int64(0), count, walk.values)
        if settings.objective == BLEND:
            _blend(first, last, n_outputs * LANES, settings.softmax, scale, walk)
        else:
            _costs(first, last, n_outputs * LANES, settings, scale, walk)
            if settings.backward:
                backpropagate(leaves, group, walk.value_ids, count, walk.values)


@subroutine
def _blended_loss(n_outputs: int, objective: int, walk: _Walk) -> Vec:
    """Given the blend in `walk.targets` and the targets in `walk.values`, put the loss's gradient in the former."""
    span, blend, targets = n_outputs * LANES, walk.targets, walk.values
    loss, factor = splat(0.0), splat(2.0)
    if objective == CROSS_ENTROPY:
        loss, factor = _softmax(blend, np.int64(0), span, targets, np.bool_(True)), splat(1.0)
    for k in range(0, span, LANES):
        error = load(blend, k) - load(targets, k)
        store(blend, k, factor * error)
        if objective == SQUARED_ERROR:
            loss = fma(error, error, loss)
    return loss


@subroutine
def _gather(labels: Pointer, rows: Pointer, n_outputs: int, out: Pointer) -> None:
    for k in range(n_outputs):
        for lane in range(LANES):
            out[k * LANES + lane] = labels[rows[lane] * n_outputs + k]


@subroutine
def _margin_gradients(live_splits: int, live_leaves: int, mean_cost: Vec, scale: Vec, walk: _Walk) -> None:
    """Replace the margins by their gradients: a margin is part of U for every leaf on the split's far side."""
    short_loops()
    zero = splat(0.0)
    for t in range(live_leaves):
        at = walk.leaf_slots[t] * LANES
        store(walk.slots, at, load(walk.slots, at) * (load(walk.costs, t * LANES) - mean_cost))
    for i in range(live_splits - 1, -1, -1):
        left, right = load(walk.slots, (2 * i + 1) * LANES), load(walk.slots, (2 * i + 2) * LANES)
        store(walk.slots, walk.split_slots[i] * LANES, left + right)
        store(walk.margins, i * LANES, scale * if_greater(load(walk.margins, i * LANES), zero, zero - left, right))


@kernel
def sweep(
    order: np.ndarray,
    x: np.ndarray,
    target: np.ndarray,
    row_weight: np.ndarray,
    children: np.ndarray,
    parameters: Parameters,
    settings: Settings,
    out: np.ndarray,
    grads: Parameters,
    grad_x: np.ndarray,
    scratch: Any,
) -> None:
    """Evaluate the objective on the rows `order` of the padded `x`, 16 consecutive ones at a time.

    Writes each row's result to `out`: (rows, outputs) for BLEND, else (rows, 1). With `settings.backward`, adds the
    gradient of Σ row_weight · result to `grads`, and writes it to `grad_x`. An empty `out` or `grad_x` is not written,
    an empty `row_weight` means 1, and BLEND reads no target.
    """
    n_splits, stride, leaf_stride = len(children), x.shape[1], parameters.leaf_weight.shape[1]
    n_outputs = len(parameters.leaf_bias) // (n_splits + 1)
    splits = Maps(
        pointer(parameters.split_weight, 0),
        pointer(parameters.split_bias, 0),
        pointer(grads.split_weight, 0),
        pointer(grads.split_bias, 0),
        settings.width,
        stride,
    )
    leaves = Maps(
        pointer(parameters.leaf_weight, 0),
        pointer(parameters.leaf_bias, 0),
        pointer(grads.leaf_weight, 0),
        pointer(grads.leaf_bias, 0),
        min(settings.width, leaf_stride),
        leaf_stride,
    )
    integers, vectors, block = scratch
    n, m = integers.shape[1], vectors.shape[1]
    walk = _Walk(
        pointer(integers, 0),
        pointer(integers, n),
        pointer(integers, 2 * n),
        pointer(integers, 3 * n),
        pointer(integers, 4 * n),
        pointer(vectors, 0),
        pointer(vectors, 2 * m),
        pointer(vectors, 3 * m),
        pointer(vectors, 4 * m),
        pointer(vectors, 5 * m),
    )
    group = Group(
        pointer(block, 0), pointer(block, stride * LANES), pointer(block, 2 * stride * LANES), len(grad_x) > 0
    )
    source, labels, result, sink = pointer(x, 0), pointer(target, 0), pointer(out, 0), pointer(grad_x, 0)
    weights, floor, blend = pointer(row_weight, 0), splat(np.exp(-settings.cutoff)), settings.objective == BLEND
    width, alpha, cutoff, objective, softmax, backward, blended = settings
    blending = Settings(width, alpha, cutoff, np.int64(BLEND), softmax, backward, blended)  # type: ignore[arg-type]
    costing = Settings(width, alpha, cutoff, INNER_PRODUCT if blended else objective, softmax, backward, blended)

    for start in range(0, len(order), LANES):
        rows, size = pointer(order, start), min(LANES, len(order) - start)
        if size < LANES:  # a short group repeats its last row, with weight 0
            rows = pointer(integers, 5 * n)
            for lane in range(LANES):
                rows[lane] = order[start + min(lane, size - 1)]
        for lane in range(LANES):
            walk.costs[lane] = (weights[rows[lane]] if len(row_weight) else np.float32(1)) * np.float32(lane < size)
        for f in range(0, stride, CHUNK):
            for lane in range(LANES):
                store(group.rows, lane * stride + f, load_chunk(source, rows[lane] * stride + f))
            for lane in range(0, LANES, CHUNK):
                transpose(group.rows, lane * stride + f, stride, group.columns, f * LANES + lane, LANES)
        for f in range(stride if group.needs_grad else 0):
            store(group.grad_columns, f * LANES, splat(0.0))

        live_splits, live_leaves = _route(splits, group, pointer(children, 0), n_splits, settings.alpha, floor, walk)
        norm = splat(0.0)
        for t in range(live_leaves):
            norm = norm + load(walk.slots, walk.leaf_slots[t] * LANES)
        scale = load(walk.costs, 0) / norm
        loss = splat(0.0)
        if blend or settings.blended:
            for k in range(n_outputs):
                store(walk.targets, k * LANES, splat(0.0))
            _visit_leaves(leaves, group, live_leaves, n_outputs, blending, splat(1.0) / norm, walk)
        if not blend:
            _gather(labels, rows, n_outputs, walk.values if settings.blended else walk.targets)
            if settings.blended:
                loss = _blended_loss(n_outputs, settings.objective, walk)
            _visit_leaves(leaves, group, live_leaves, n_outputs, costing, scale, walk)
            mean_cost = splat(0.0)
            for t in range(live_leaves):
                mean_cost = fma(load(walk.slots, walk.leaf_slots[t] * LANES), load(walk.costs, t * LANES), mean_cost)
            mean_cost = mean_cost / norm
            store(walk.targets, 0, loss if settings.blended else mean_cost)
            if settings.backward:
                _margin_gradients(live_splits, live_leaves, mean_cost, scale * splat(settings.alpha), walk)
                backpropagate(splits, group, walk.split_ids, live_splits, walk.margins)

        for k in range(out.shape[1]):
            for lane in range(size):
                result[rows[lane] * out.shape[1] + k] = walk.targets[k * LANES + lane]
        for f in range(0, stride if group.needs_grad else 0, CHUNK):
            for lane in range(0, LANES, CHUNK):
                transpose(group.grad_columns, f * LANES + lane, LANES, group.rows, lane * stride + f, stride)
            for lane in range(size):
                store(sink, rows[lane] * stride + f, load_chunk(group.rows, lane * stride + f))
