"""The live leaves of one group: their values, their costs under each objective, and their gradients.

A `span` is the length of one leaf's values in a buffer: outputs × LANES.
Constants are passed on as NumPy scalars, or numba would compile a subroutine anew for each value.
"""

import numpy as np

from ...losses import BLEND, CROSS_ENTROPY, INNER_PRODUCT, SQUARED_ERROR
from ..jit import inlined, subroutine
from ..layout import LANES, Settings
from ..simd import Pointer, Vec, exp, fma, if_greater, load, log, short_loops, smaller, splat, store, total
from .affine import Group, Maps, apply, backpropagate
from .walk import VALUES_PER_PASS, Walk


@subroutine
def _softmax(values: Pointer, at: int, span: int, targets: Pointer, with_loss: bool) -> Vec:
    """Turn one leaf's logits into probabilities, in place. Returns their cross-entropy if asked."""
    short_loops()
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
            raise ValueError("this objective has no branch in _costs, in kernels/softmin/leaves.py")
        store(walk.costs, t * LANES, cost)


@subroutine
def _blend(first: int, last: int, span: int, softmax: bool, walk: Walk) -> None:
    """Add share · values of live leaves first:last to `walk.results`."""
    short_loops()
    for t in range(first, last):
        at = (t - first) * span
        share = load(walk.shares, t * LANES)
        if softmax:
            _softmax(walk.values, at, span, walk.targets, np.bool_(False))
        for k in range(0, span, LANES):
            store(walk.results, k, fma(share, load(walk.values, at + k), load(walk.results, k)))


@subroutine
def _visit_leaves(
    leaves: Maps, group: Group, live: int, n_outputs: int, objective: int, settings: Settings, scale: Vec, walk: Walk
) -> None:
    """Evaluate the live leaves, each with the share `scale` · its weight.

    BLEND adds their values to `walk.results`. Other objectives store their costs, and add to their gradients.
    """
    short_loops()
    span = n_outputs * LANES
    per_pass = VALUES_PER_PASS // smaller(n_outputs, VALUES_PER_PASS)
    for first in range(0, live, per_pass):
        last = smaller(first + per_pass, live)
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
def _cost_blend(span: int, settings: Settings, walk: Walk) -> Vec:
    """The loss of the blend in `walk.results`, which is costed as a single leaf of share 1.

    The loss's gradient replaces the targets. By the chain rule, the expected inner product with that has the same
    gradients as the loss.
    """
    short_loops()
    store(walk.shares, 0, splat(1.0))
    _costs(np.int64(0), np.int64(1), span, settings.objective, settings.softmax, walk.results, walk.targets, walk)
    for k in range(0, span, LANES):
        store(walk.targets, k, load(walk.results, k))
    return load(walk.costs, 0)


@inlined
def evaluate(leaves: Maps, group: Group, live: int, n_outputs: int, settings: Settings, walk: Walk) -> None:
    """Put the rows' results in `walk.results`, given the live leaves' weights in their slots.

    The rows' weights are in `walk.shares`, and their targets in `walk.targets`.
    With `settings.backward`, add to the leaves' gradients, and replace each weight by the gradient by that leaf's -U.
    """
    short_loops()
    norm = splat(0.0)  # S_t is a leaf's weight divided by this
    for t in range(live):
        norm = norm + load(walk.slots, walk.leaf_slots[t] * LANES)
    scale = load(walk.shares, 0) / norm

    if settings.objective == BLEND or settings.blended:
        for k in range(n_outputs):
            store(walk.results, k * LANES, splat(0.0))
        _visit_leaves(leaves, group, live, n_outputs, np.int64(BLEND), settings, splat(1.0) / norm, walk)
    if settings.objective == BLEND:
        return

    blend_loss = _cost_blend(n_outputs * LANES, settings, walk) if settings.blended else splat(0.0)
    objective = INNER_PRODUCT if settings.blended else settings.objective
    _visit_leaves(leaves, group, live, n_outputs, objective, settings, scale, walk)
    mean_cost = splat(0.0)
    for t in range(live):
        mean_cost = fma(load(walk.slots, walk.leaf_slots[t] * LANES), load(walk.costs, t * LANES), mean_cost)
    mean_cost = mean_cost / norm
    store(walk.results, 0, blend_loss if settings.blended else mean_cost)

    if settings.backward:
        scale = scale * splat(settings.alpha)
        for t in range(live):
            at = walk.leaf_slots[t] * LANES
            store(walk.slots, at, scale * load(walk.slots, at) * (load(walk.costs, t * LANES) - mean_cost))


@inlined
def evaluate_scalars(leaves: Maps, live: int, settings: Settings, walk: Walk) -> None:
    """`evaluate` for the commonest case, one constant a leaf, in one pass forward and one backward.

    The expected squared error is the mean of a term `per_leaf`. The other objectives are functions of the mean value.
    """
    short_loops()
    target = load(walk.targets, 0)
    per_leaf = settings.objective == SQUARED_ERROR and not settings.blended
    norm = mean = splat(0.0)
    for t in range(live):
        weight = load(walk.slots, walk.leaf_slots[t] * LANES)
        value = splat(leaves.bias[walk.leaf_ids[t]])
        norm = norm + weight
        mean = fma(weight, (value - target) * (value - target) if per_leaf else value, mean)
    mean = mean / norm

    if settings.objective == BLEND or per_leaf:
        result = mean
        grad_mean = splat(1.0)
    elif settings.objective == INNER_PRODUCT:
        result = mean * target
        grad_mean = target
    else:
        result = (mean - target) * (mean - target)
        grad_mean = splat(2.0) * (mean - target)
    store(walk.results, 0, result)
    if settings.objective == BLEND or not settings.backward:
        return

    scale = grad_mean * load(walk.shares, 0) / norm
    alpha = splat(settings.alpha)
    for t in range(live):
        at = walk.leaf_slots[t] * LANES
        share = scale * load(walk.slots, at)
        term = splat(leaves.bias[walk.leaf_ids[t]])
        grad = share
        if per_leaf:
            error = term - target
            term = error * error
            grad = share * (error + error)
        store(walk.slots, at, share * alpha * (term - mean))
        leaves.grad_bias[walk.leaf_ids[t]] += total(grad)
