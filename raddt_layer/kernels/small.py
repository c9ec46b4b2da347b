"""Softmin of a small job, over all leaves: one call on the tensors as they lie, and quick to compile.

`sweep` skips leaves and needs padded copies, which pays only for more work. As there, each vector holds one value for a
group of LANES rows, and a `span` is the length of one vector for each leaf.
The backward pass computes the forward pass again.
"""

import numpy as np

from ..losses import BLEND, SQUARED_ERROR
from .calls import LOG_BLEND, LOG_SHARES, Arrays, Job
from .jit import kernel, subroutine
from .layout import LANES, NO_ROWS, UNIT_WEIGHTS
from .loops import steps
from .simd import Pointer, Vec, ahead, exp, fma, if_greater, load, log, pointer, short_loops, splat, store, total

_NO_SLOPES = np.empty((0, 0, 0), np.float32)


@subroutine
def _gather(table: Pointer, width: int, size: int, columns: Pointer) -> None:
    """The first `size` rows of a table, as one vector for each column. The other lanes are 0."""
    short_loops()
    for k in steps(0, width):
        store(columns, k * LANES, splat(0.0))
        for lane in steps(0, size):
            columns[k * LANES + lane] = table[lane * width + k]


@subroutine
def _scatter(columns: Pointer, width: int, size: int, table: Pointer) -> None:
    short_loops()
    for k in steps(0, width):
        for lane in steps(0, size):
            table[lane * width + k] = columns[k * LANES + lane]


@subroutine
def _apply(weight: Pointer, bias: Pointer, sign: float, count: int, width: int, x: Pointer, values: Pointer) -> None:
    """values[i] = weight[i] · x + sign · bias[i]."""
    short_loops()
    for i in steps(0, count):
        value = splat(sign * bias[i])
        for f in steps(0, width):
            value = fma(splat(weight[i * width + f]), load(x, f * LANES), value)
        store(values, i * LANES, value)


@subroutine
def _backpropagate(
    weight: Pointer,
    grad_weight: Pointer,
    grad_bias: Pointer,
    sign: float,
    count: int,
    width: int,
    x: Pointer,
    grad_x: Pointer,
    grads: Pointer,
) -> None:
    """Add to the gradients of `_apply`'s arguments, given those of its values."""
    short_loops()
    for i in steps(0, count):
        grad = load(grads, i * LANES)
        grad_bias[i] += sign * total(grad)
        for f in steps(0, width):
            grad_weight[i * width + f] += total(grad * load(x, f * LANES))
            store(grad_x, f * LANES, fma(splat(weight[i * width + f]), grad, load(grad_x, f * LANES)))


@subroutine
def _go_down(margins: Pointer, n_splits: int, sharpness: Vec, floor: Vec, nodes: Pointer, shares: Pointer) -> Vec:
    """Write -α U for each node, and S for each leaf. Returns Softmin's denominator."""
    short_loops()
    zero = splat(0.0)
    first_leaf = n_splits * LANES
    store(nodes, 0, zero)
    for j in steps(0, first_leaf, LANES):
        margin = load(margins, j) * sharpness
        near = load(nodes, j)
        store(nodes, 2 * j + LANES, if_greater(margin, zero, near - margin, near))
        store(nodes, 2 * j + 2 * LANES, if_greater(margin, zero, near, near + margin))
    norm = zero
    for t in steps(0, first_leaf + LANES, LANES):
        logit = load(nodes, first_leaf + t)  # 0 for a row's own leaf, so nothing overflows
        weight = if_greater(floor, logit, zero, exp(logit))
        store(shares, t, weight)
        norm = norm + weight
    inverse = splat(1.0) / norm
    for t in steps(0, first_leaf + LANES, LANES):
        store(shares, t, load(shares, t) * inverse)
    return norm


@subroutine
def _go_up(margins: Pointer, n_splits: int, sharpness: Vec, nodes: Pointer) -> None:
    """Replace the margins by their gradients, given those of -α U at the leaves: a sum over each split's far side."""
    short_loops()
    zero = splat(0.0)
    for j in steps((n_splits - 1) * LANES, -1, -LANES):
        left = load(nodes, 2 * j + LANES)
        right = load(nodes, 2 * j + 2 * LANES)
        store(nodes, j, left + right)
        store(margins, j, sharpness * if_greater(load(margins, j), zero, zero - left, right))


@subroutine
def _blend(shares: Pointer, values: Pointer, span: int, n_outputs: int, out: Pointer) -> None:
    short_loops()
    for k in steps(0, n_outputs * LANES, LANES):
        blend = splat(0.0)
        for t in steps(0, span, LANES):
            blend = fma(load(shares, t), load(values, t * n_outputs + k), blend)
        store(out, k, blend)


@subroutine
def _log_shares(shares: Pointer, norm: Vec, span: int, backward: bool, grads: Pointer, logits: Pointer) -> None:
    """Replace the leaves' `logits` by log S. With `backward`, by their gradients instead, given those of log S."""
    short_loops()
    shift = splat(0.0) if backward else log(norm)
    for t in steps(0, span if backward else 0, LANES):
        shift = shift + load(grads, t)
    for t in steps(0, span, LANES):
        store(logits, t, load(grads, t) - shift * load(shares, t) if backward else load(logits, t) - shift)


@subroutine
def _exp_from_top(logits: Pointer, stop: int, step: int, floor: Vec) -> Vec:
    """Replace `logits[:stop:step]` by e**(logit - top), or by 0 below the `floor`. Returns the top logit."""
    short_loops()
    top = load(logits, 0)
    for at in steps(step, stop, step):
        top = if_greater(load(logits, at), top, load(logits, at), top)
    for at in steps(0, stop, step):
        logit = load(logits, at) - top
        store(logits, at, if_greater(floor, logit, splat(0.0), exp(logit)))
    return top


@subroutine
def _sum(vectors: Pointer, stop: int) -> Vec:
    short_loops()
    result = splat(0.0)
    for at in steps(0, stop, LANES):
        result = result + load(vectors, at)
    return result


@subroutine
def _log_blend(
    shares: Pointer,
    norm: Vec,
    floor: Vec,
    span: int,
    n_classes: int,
    backward: bool,
    values: Pointer,
    terms: Pointer,
    logits: Pointer,
    out: Pointer,
) -> None:
    """Write log Σ_t S_t · softmax(values_t) to `out`, given the leaves' `logits` -α U.

    With `backward`, `out` holds its gradients instead, and `values` and `logits` get theirs. Each class's terms are
    taken relative to the largest of them, so that the least likely class is as exact as any other.
    """
    short_loops()
    stride = n_classes * LANES
    for t in steps(0, span, LANES):
        own_values = ahead(values, t * n_classes)
        own_terms = ahead(terms, t * n_classes)
        for k in steps(0, stride, LANES):
            store(own_terms, k, load(own_values, k))
        top = _exp_from_top(own_values, stride, np.int64(LANES), floor)
        for k in steps(0, stride, LANES):
            store(own_terms, k, (load(own_terms, k) - top) + load(logits, t))
        store(logits, t, splat(1.0) / _sum(own_values, stride))  # what makes probabilities of the leaf's values

    for k in steps(0, stride, LANES):
        top = _exp_from_top(ahead(terms, k), span * n_classes, stride, floor)
        blend = splat(0.0)
        for t in steps(0, span, LANES):
            blend = fma(load(terms, t * n_classes + k), load(logits, t), blend)
        if not backward:
            store(out, k, top + log(blend / norm))
            continue
        scale = load(out, k) / blend
        for t in steps(0, span, LANES):  # each term becomes the gradient of its logarithm
            store(terms, t * n_classes + k, load(terms, t * n_classes + k) * load(logits, t) * scale)

    whole_grad = _sum(out, stride)
    for t in steps(0, span if backward else 0, LANES):
        leaf_grad = _sum(ahead(terms, t * n_classes), stride)
        per_value = leaf_grad * load(logits, t)
        for at in steps(t * n_classes, t * n_classes + stride, LANES):
            store(values, at, load(terms, at) - load(values, at) * per_value)
        store(logits, t, leaf_grad - load(shares, t) * whole_grad)


@subroutine
def _expected_cost(
    shares: Pointer,
    values: Pointer,
    span: int,
    n_outputs: int,
    squared: bool,
    targets: Pointer,
    scale: Vec,
    logits: Pointer,
) -> Vec:
    """Σ_t S_t · squared error or inner product. `values` and `logits` get `scale` times its gradients."""
    short_loops()
    mean = splat(0.0)
    for t in steps(0, span, LANES):
        share = load(shares, t)
        cost = splat(0.0)
        for k in steps(0, n_outputs * LANES, LANES):
            value = load(values, t * n_outputs + k)
            slope = load(targets, k)
            if squared:
                error = value - slope
                cost = fma(error, error, cost)
                slope = error + error
            else:
                cost = fma(value, slope, cost)
            store(values, t * n_outputs + k, slope * share * scale)
        store(logits, t, cost)
        mean = fma(share, cost, mean)
    for t in steps(0, span, LANES):
        store(logits, t, (load(logits, t) - mean) * load(shares, t) * scale)
    return mean


@kernel
def _softmin(
    x: np.ndarray,
    weight: np.ndarray,
    threshold: np.ndarray,
    bias: np.ndarray,
    slopes: np.ndarray,
    alpha: float,
    cutoff: float,
    objective: int,
    target: np.ndarray,
    row_weight: np.ndarray,
    results: np.ndarray,
    grad_x: np.ndarray,
    grads: np.ndarray,
    scratch: np.ndarray,
    terms: np.ndarray | None,
) -> None:
    """Write `results`. Unless `grads` is empty, add the gradients of the four parameters to it, one after the other.

    For LOG_SHARES there are no leaves. `terms` is more scratch for LOG_BLEND, and else None, so that numba compiles
    only the branches that a layer needs. See `SmallCall` for the rest.
    """
    short_loops()
    n_rows, width = x.shape
    n_splits = threshold.size
    n_leaves = n_splits + 1
    n_outputs = bias.shape[1]
    n_targets = target.shape[1]
    n_results = results.shape[1]
    leaf_width = slopes.shape[2]
    columns = pointer(scratch, 0)
    grad_columns = pointer(scratch, width * LANES)
    at = 2 * width * LANES
    span = n_leaves * LANES
    margins = pointer(scratch, at)  # then their gradients
    shares = pointer(scratch, at + span)
    nodes = pointer(scratch, at + 2 * span)  # -α U; then its gradients
    leaf_nodes = pointer(scratch, at + 3 * span - LANES)
    values = pointer(scratch, at + 4 * span)  # for each output of each leaf; then their gradients
    targets = pointer(scratch, at + (4 + n_outputs) * span)
    sharpness = splat(alpha)
    backward = grads.size > 0

    for start in steps(0, n_rows, LANES):
        size = LANES if start + LANES < n_rows else n_rows - start
        _gather(pointer(x, start * width), width, size, columns)
        _gather(pointer(target, start * n_targets), n_targets, size, targets)
        _apply(pointer(weight, 0), pointer(threshold, 0), np.float32(-1), n_splits, width, columns, margins)
        _apply(pointer(slopes, 0), pointer(bias, 0), np.float32(1), bias.size, leaf_width, columns, values)

        norm = _go_down(margins, n_splits, sharpness, splat(-cutoff), nodes, shares)

        if terms is not None:
            buffers = (values, pointer(terms, 0), leaf_nodes, targets)
            _log_blend(shares, norm, splat(-cutoff), span, n_outputs, backward, *buffers)
        elif objective == BLEND:
            _blend(shares, values, span, n_outputs, targets)
        elif objective == LOG_SHARES:
            _log_shares(shares, norm, span, backward, targets, leaf_nodes)
        else:
            weights = grad_columns  # which are free until the backward pass
            for lane in steps(0, LANES):
                weights[lane] = 0 if lane >= size else pointer(row_weight, start)[lane] if row_weight.size else 1
            squared = objective == SQUARED_ERROR
            cost = _expected_cost(shares, values, span, n_outputs, squared, targets, load(weights, 0), leaf_nodes)
            store(targets, 0, cost)
        outputs = leaf_nodes if objective == LOG_SHARES else targets
        _scatter(outputs, n_results, size, pointer(results, start * n_results))
        if not backward:
            continue

        _go_up(margins, n_splits, sharpness, nodes)
        for f in steps(0, width):
            store(grad_columns, f * LANES, splat(0.0))
        grad_threshold = pointer(grads, weight.size)
        grad_bias = pointer(grads, weight.size + n_splits)
        grad_slopes = pointer(grads, weight.size + n_splits + bias.size)
        rows = (columns, grad_columns)
        _backpropagate(
            pointer(weight, 0), pointer(grads, 0), grad_threshold, np.float32(-1), n_splits, width, *rows, margins
        )
        _backpropagate(pointer(slopes, 0), grad_slopes, grad_bias, np.float32(1), bias.size, leaf_width, *rows, values)
        _scatter(grad_columns, grad_x.shape[1], size, pointer(grad_x, start * width))


class SmallCall:
    """A `Call` for contiguous arrays. It takes a softmax in the leaves only for LOG_BLEND."""

    def __init__(self, arrays: Arrays, job: Job) -> None:
        x, weight, threshold, bias, slopes = self._arrays = arrays
        self._arguments = (x, weight, threshold, bias, _NO_SLOPES if slopes is None else slopes, job.alpha, job.cutoff)
        n_leaves, n_outputs = bias.shape
        self._scratch_size = LANES * (2 * x.shape[1] + (5 + n_outputs) * n_leaves + n_outputs)

    def results(self, objective: int, target: np.ndarray) -> np.ndarray:
        bias = self._arrays.leaf_bias
        n_results = bias.shape[1] if objective in (BLEND, LOG_BLEND) else len(bias) if objective == LOG_SHARES else 1
        return self._run(objective, target, UNIT_WEIGHTS, n_results, NO_ROWS, UNIT_WEIGHTS)

    def gradients(
        self, objective: int, target: np.ndarray, row_weight: np.ndarray, of_rows: bool
    ) -> tuple[np.ndarray, Arrays]:
        x, weight, threshold, bias, slopes = self._arrays
        threshold_start = weight.size
        bias_start = threshold_start + threshold.size
        slopes_start = bias_start + bias.size
        flat = np.zeros(slopes_start if slopes is None else slopes_start + slopes.size, np.float32)
        grad_x = np.empty(x.shape, np.float32) if of_rows else NO_ROWS
        results = self._run(objective, target, row_weight, 1, grad_x, flat)
        return results, Arrays(
            grad_x,
            flat[:threshold_start].reshape(weight.shape),
            flat[threshold_start:bias_start],
            flat[bias_start:slopes_start].reshape(bias.shape),
            None if slopes is None else flat[slopes_start:].reshape(slopes.shape),
        )

    def _run(
        self,
        objective: int,
        target: np.ndarray,
        row_weight: np.ndarray,
        n_results: int,
        grad_x: np.ndarray,
        grads: np.ndarray,
    ) -> np.ndarray:
        results = np.empty((len(self._arrays.x), n_results), np.float32)
        scratch = np.empty(self._scratch_size, np.float32)
        terms = np.empty(LANES * self._arrays.leaf_bias.size, np.float32) if objective == LOG_BLEND else None
        _softmin(*self._arguments, objective, target, row_weight, results, grad_x, grads, scratch, terms)
        return results
