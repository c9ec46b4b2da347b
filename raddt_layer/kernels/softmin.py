"""The objectives of pruned Softmin, and `sweep`, which evaluates them forward and backward on groups of rows.

`walk` finds the live leaves of a group and their weights. This module evaluates those leaves and their costs.
A `span` is the length of one leaf's values in a buffer: outputs × LANES.
"""

import numpy as np

from ..losses import BLEND, CROSS_ENTROPY, INNER_PRODUCT, SQUARED_ERROR
from .affine import Group, Maps, apply, backpropagate, load_group, store_row_gradients
from .jit import kernel, subroutine
from .layout import LANES, Parameters, Settings, SweepInputs, SweepOutputs
from .simd import Pointer, Vec, exp, fma, if_greater, load, log, pointer, short_loops, splat, store, total
from .walk import VALUES_PER_PASS, Scratch, Walk, go_down, go_up, walk_in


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
            loss = loss - load(targets, k) * logit
            mass = mass + load(targets, k)
        store(values, at + k, exp(logit))
        norm = norm + load(values, at + k)
    inverse = splat(1.0) / norm
    for k in range(at, at + span, LANES):
        store(values, k, load(values, k) * inverse)
    return fma(mass, log(norm), loss) if with_loss else loss


@subroutine
def _costs(
    first: int, last: int, span: int, objective: int, softmax: bool, values: Pointer, targets: Pointer, walk: Walk
) -> None:
    """Store the costs of live leaves first:last, and replace their values by share · the gradient of the cost.

    Each objective has one branch here, which serves the expected loss and the loss of the blend alike.
    """
    short_loops()
    for t in range(first, last):
        at = (t - first) * span
        share = load(walk.shares, t * LANES)
        cost = splat(0.0)
        if softmax or objective == CROSS_ENTROPY:
            cost = _softmax(values, at, span, targets, objective == CROSS_ENTROPY)
        if objective == SQUARED_ERROR:
            for k in range(0, span, LANES):
                error = load(values, at + k) - load(targets, k)
                cost = fma(error, error, cost)
                store(values, at + k, (error + error) * share)
        elif objective == CROSS_ENTROPY:
            mass = splat(0.0)
            for k in range(0, span, LANES):
                mass = mass + load(targets, k)
            for k in range(0, span, LANES):
                store(values, at + k, (load(values, at + k) * mass - load(targets, k)) * share)
        elif objective == INNER_PRODUCT:
            for k in range(0, span, LANES):
                cost = fma(load(values, at + k), load(targets, k), cost)
            for k in range(0, span, LANES):
                grad = load(targets, k)
                if softmax:
                    grad = (grad - cost) * load(values, at + k)
                store(values, at + k, grad * share)
        else:
            raise ValueError("this objective has no branch in _costs, in kernels/softmin.py")
        store(walk.costs, t * LANES, cost)


@subroutine
def _blend(first: int, last: int, span: int, softmax: bool, walk: Walk) -> None:
    """Add share · values of live leaves first:last to `walk.targets`."""
    for t in range(first, last):
        at = (t - first) * span
        share = load(walk.shares, t * LANES)
        if softmax:
            _softmax(walk.values, at, span, walk.targets, np.bool_(False))
        for k in range(0, span, LANES):
            store(walk.targets, k, fma(share, load(walk.values, at + k), load(walk.targets, k)))


@subroutine
def _visit_scalar_leaves(leaves: Maps, live: int, objective: int, backward: bool, scale: Vec, walk: Walk) -> bool:
    """A shortcut for the commonest case, one constant per leaf. Returns False for an objective that it lacks."""
    short_loops()
    if objective != BLEND and objective != SQUARED_ERROR and objective != INNER_PRODUCT:
        return False
    target = load(walk.targets, 0)
    for t in range(live):
        leaf = walk.leaf_ids[t]
        share = load(walk.slots, walk.leaf_slots[t] * LANES) * scale
        value = splat(leaves.bias[leaf])
        if objective == BLEND:
            target = fma(share, value, target)
            continue
        if objective == SQUARED_ERROR:
            error = value - target
            cost = error * error
            grad = error + error
        else:
            cost = value * target
            grad = target
        store(walk.costs, t * LANES, cost)
        if backward:
            leaves.grad_bias[leaf] += total(grad * share)
    store(walk.targets, 0, target)
    return True


@subroutine
def _visit_leaves(
    leaves: Maps, group: Group, live: int, n_outputs: int, objective: int, settings: Settings, scale: Vec, walk: Walk
) -> None:
    """Evaluate the live leaves, each with the share `scale` · its weight.

    BLEND adds their values to `walk.targets`. Other objectives store their costs, and add to their gradients.
    """
    short_loops()
    is_scalar = n_outputs == 1 and leaves.stride == 0 and not settings.softmax
    if is_scalar and _visit_scalar_leaves(leaves, live, objective, settings.backward, scale, walk):
        return
    span = n_outputs * LANES
    per_pass = max(1, VALUES_PER_PASS // n_outputs)
    for first in range(0, live, per_pass):
        last = min(first + per_pass, live)
        n_values = (last - first) * n_outputs
        for t in range(first, last):
            store(walk.shares, t * LANES, load(walk.slots, walk.leaf_slots[t] * LANES) * scale)
        for k in range(n_outputs):
            for t in range(first, last):
                walk.value_ids[(t - first) * n_outputs + k] = walk.leaf_ids[t] * n_outputs + k
        apply(leaves, group, walk.value_ids, np.int64(0), n_values, walk.values)
        if objective == BLEND:
            _blend(first, last, span, settings.softmax, walk)
        else:
            _costs(first, last, span, objective, settings.softmax, walk.values, walk.targets, walk)
            if settings.backward:
                backpropagate(leaves, group, walk.value_ids, n_values, walk.values)


@subroutine
def _gather(source: Pointer, rows: Pointer, width: int, out: Pointer) -> None:
    """The group's rows of a (rows, width) array, as one vector for each column."""
    for k in range(width):
        for lane in range(LANES):
            out[k * LANES + lane] = source[rows[lane] * width + k]


@kernel
def sweep(
    order: np.ndarray,
    inputs: SweepInputs,
    children: np.ndarray,
    parameters: Parameters,
    settings: Settings,
    outputs: SweepOutputs,
    scratch: Scratch,
) -> None:
    """Evaluate the objective on the rows that `order` lists. Each LANES consecutive ones form a group.

    Constants are passed on as NumPy scalars, or numba would compile the subroutine anew for each value.
    """
    x, target, row_weight = inputs
    results, grads, grad_x = outputs
    n_splits = len(children)
    n_outputs = len(parameters.leaf_bias) // (n_splits + 1)
    n_results = results.shape[1]
    stride = x.shape[1]
    leaf_stride = parameters.leaf_weight.shape[1]
    floor = splat(np.exp(-settings.cutoff))
    splits = Maps(
        weight=pointer(parameters.split_weight, 0),
        bias=pointer(parameters.split_bias, 0),
        grad_weight=pointer(grads.split_weight, 0),
        grad_bias=pointer(grads.split_bias, 0),
        width=settings.width,
        stride=stride,
    )
    leaves = Maps(
        weight=pointer(parameters.leaf_weight, 0),
        bias=pointer(parameters.leaf_bias, 0),
        grad_weight=pointer(grads.leaf_weight, 0),
        grad_bias=pointer(grads.leaf_bias, 0),
        width=min(settings.width, leaf_stride),
        stride=leaf_stride,
    )
    group = Group(
        rows=pointer(scratch.group, 0),
        columns=pointer(scratch.group, stride * LANES),
        grad_columns=pointer(scratch.group, 2 * stride * LANES),
        needs_grad=len(grad_x) > 0,
    )
    walk = walk_in(scratch.integers, scratch.vectors)
    x_at = pointer(x, 0)
    target_at = pointer(target, 0)
    row_weight_at = pointer(row_weight, 0)
    children_at = pointer(children, 0)
    results_at = pointer(results, 0)
    grad_x_at = pointer(grad_x, 0)

    for start in range(0, len(order), LANES):
        # Load the group. A short one repeats its last row, with weight 0.
        rows = pointer(order, start)
        size = min(LANES, len(order) - start)
        if size < LANES:
            rows = walk.short_group
            for lane in range(LANES):
                rows[lane] = order[start + min(lane, size - 1)]
        for lane in range(LANES):
            weight = row_weight_at[rows[lane]] if len(row_weight) else np.float32(1)
            walk.shares[lane] = weight * np.float32(lane < size)
        load_group(x_at, rows, stride, group)

        # Find the live leaves. S_t is a leaf's weight divided by `norm`.
        live_splits, live_leaves = go_down(splits, group, children_at, n_splits, settings.alpha, floor, walk)
        norm = splat(0.0)
        for t in range(live_leaves):
            norm = norm + load(walk.slots, walk.leaf_slots[t] * LANES)
        scale = load(walk.shares, 0) / norm

        # Blend their values into `walk.targets`.
        if settings.objective == BLEND or settings.blended:
            for k in range(n_outputs):
                store(walk.targets, k * LANES, splat(0.0))
            _visit_leaves(leaves, group, live_leaves, n_outputs, np.int64(BLEND), settings, splat(1.0) / norm, walk)

        if settings.objective != BLEND:
            objective = settings.objective
            blend_loss = splat(0.0)
            _gather(target_at, rows, n_outputs, walk.values if settings.blended else walk.targets)
            if settings.blended:
                # Cost the blend as a single leaf of share 1, which leaves the loss's gradient in `walk.targets`.
                # By the chain rule, the inner product with that has the same gradients as the loss.
                store(walk.shares, 0, splat(1.0))
                span = n_outputs * LANES
                _costs(np.int64(0), np.int64(1), span, objective, settings.softmax, walk.targets, walk.values, walk)
                blend_loss = load(walk.costs, 0)
                objective = INNER_PRODUCT

            # Cost the leaves, and take the gradients of the leaves and then of the splits.
            _visit_leaves(leaves, group, live_leaves, n_outputs, objective, settings, scale, walk)
            mean_cost = splat(0.0)
            for t in range(live_leaves):
                mean_cost = fma(load(walk.slots, walk.leaf_slots[t] * LANES), load(walk.costs, t * LANES), mean_cost)
            mean_cost = mean_cost / norm
            store(walk.targets, 0, blend_loss if settings.blended else mean_cost)
            if settings.backward:
                go_up(live_splits, live_leaves, mean_cost, scale * splat(settings.alpha), walk)
                backpropagate(splits, group, walk.split_ids, live_splits, walk.margins)

        # Write out what belongs to each row.
        for k in range(n_results):
            for lane in range(size):
                results_at[rows[lane] * n_results + k] = walk.targets[k * LANES + lane]
        if group.needs_grad:
            store_row_gradients(group, rows, size, stride, grad_x_at)
