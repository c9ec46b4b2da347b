"""Softmin of a small job, over all leaves: one call on the tensors as they lie, and quick to compile.

`sweep` skips leaves and needs padded copies, which pays only for more work. As there, each vector holds one value for a
group of LANES rows. The backward pass computes the forward pass again.
"""

import numpy as np

from ..losses import BLEND, SQUARED_ERROR
from .calls import LOG_SHARES, Arrays, Job
from .jit import kernel, subroutine
from .layout import LANES, NO_ROWS, UNIT_WEIGHTS
from .simd import Pointer, exp, fma, if_greater, load, log, pointer, short_loops, splat, store, total

_NO_SLOPES = np.empty((0, 0, 0), np.float32)


@subroutine
def _gather(table: Pointer, width: int, size: int, columns: Pointer) -> None:
    """The first `size` rows of a table, as one vector for each column. The other lanes are 0."""
    short_loops()
    for k in range(width):
        store(columns, k * LANES, splat(0.0))
        for lane in range(size):
            columns[k * LANES + lane] = table[lane * width + k]


@subroutine
def _scatter(columns: Pointer, width: int, size: int, table: Pointer) -> None:
    short_loops()
    for k in range(width):
        for lane in range(size):
            table[lane * width + k] = columns[k * LANES + lane]


@subroutine
def _apply(weight: Pointer, bias: Pointer, sign: float, count: int, width: int, x: Pointer, values: Pointer) -> None:
    """values[i] = weight[i] · x + sign · bias[i]."""
    short_loops()
    for i in range(count):
        value = splat(sign * bias[i])
        for f in range(width):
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
    for i in range(count):
        grad = load(grads, i * LANES)
        grad_bias[i] += sign * total(grad)
        for f in range(width):
            grad_weight[i * width + f] += total(grad * load(x, f * LANES))
            store(grad_x, f * LANES, fma(splat(weight[i * width + f]), grad, load(grad_x, f * LANES)))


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
) -> None:
    """Write `results`. Unless `grads` is empty, add the gradients of the four parameters to it, one after the other.

    For LOG_SHARES there are no leaves, and `target` is the gradient of the results. See `SmallCall` for the rest.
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
    zero = splat(0.0)
    sharpness = splat(alpha)

    for start in range(0, n_rows, LANES):
        size = LANES if start + LANES < n_rows else n_rows - start
        _gather(pointer(x, start * width), width, size, columns)
        _gather(pointer(target, start * n_targets), n_targets, size, targets)
        _apply(pointer(weight, 0), pointer(threshold, 0), np.float32(-1), n_splits, width, columns, margins)
        _apply(pointer(slopes, 0), pointer(bias, 0), np.float32(1), bias.size, leaf_width, columns, values)

        # Go down. A row's own leaf has the logit 0, so nothing overflows.
        store(nodes, 0, zero)
        for j in range(0, n_splits * LANES, LANES):
            margin = load(margins, j) * sharpness
            near = load(nodes, j)
            store(nodes, 2 * j + LANES, if_greater(margin, zero, near - margin, near))
            store(nodes, 2 * j + 2 * LANES, if_greater(margin, zero, near, near + margin))
        norm = zero
        for t in range(0, span, LANES):
            logit = load(leaf_nodes, t)
            share = if_greater(splat(-cutoff), logit, zero, exp(logit))
            store(shares, t, share)
            norm = norm + share

        # `mean` is Σ_t S_t · cost_t. For LOG_SHARES it is the sum of the results' gradients.
        mean = zero
        outputs = targets
        if objective == BLEND:
            for k in range(0, n_outputs * LANES, LANES):
                blend = zero
                for t in range(0, span, LANES):
                    blend = fma(load(shares, t), load(values, t * n_outputs + k), blend)
                store(targets, k, blend / norm)
        elif objective == LOG_SHARES:
            outputs = margins if grads.size == 0 else leaf_nodes
            log_norm = log(norm)
            for t in range(0, n_targets * LANES, LANES):
                mean = mean + load(targets, t)
            for t in range(0, span, LANES):
                grad = load(targets, t) - mean * load(shares, t) / norm
                store(outputs, t, grad if grads.size else load(leaf_nodes, t) - log_norm)
        else:
            for lane in range(LANES):  # `grad_columns` is free until the backward pass
                grad_columns[lane] = 0 if lane >= size else pointer(row_weight, start)[lane] if row_weight.size else 1
            scale = load(grad_columns, 0) / norm
            for t in range(0, span, LANES):
                share = load(shares, t)
                cost = zero
                for k in range(0, n_outputs * LANES, LANES):
                    value = load(values, t * n_outputs + k)
                    slope = load(targets, k)
                    if objective == SQUARED_ERROR:
                        value = slope = value - slope
                    cost = fma(value, slope, cost)
                    if objective == SQUARED_ERROR:
                        slope = slope + slope
                    store(values, t * n_outputs + k, slope * share * scale)
                store(leaf_nodes, t, cost)
                mean = fma(share, cost, mean)
            mean = mean / norm
            for t in range(0, span, LANES):
                store(leaf_nodes, t, (load(leaf_nodes, t) - mean) * load(shares, t) * scale)
            store(targets, 0, mean)
        _scatter(outputs, n_results, size, pointer(results, start * n_results))
        if grads.size == 0:
            continue

        # Go up. A margin is part of U for every leaf on the split's far side.
        for j in range((n_splits - 1) * LANES, -1, -LANES):
            left = load(nodes, 2 * j + LANES)
            right = load(nodes, 2 * j + 2 * LANES)
            store(nodes, j, left + right)
            store(margins, j, sharpness * if_greater(load(margins, j), zero, zero - left, right))
        for f in range(width):
            store(grad_columns, f * LANES, zero)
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
    """A `Call` for contiguous arrays, without a softmax in the leaves."""

    def __init__(self, arrays: Arrays, job: Job) -> None:
        x, weight, threshold, bias, slopes = self._arrays = arrays
        self._arguments = (x, weight, threshold, bias, _NO_SLOPES if slopes is None else slopes, job.alpha, job.cutoff)
        n_leaves, n_outputs = bias.shape
        self._scratch_size = LANES * (2 * x.shape[1] + (5 + n_outputs) * n_leaves + n_outputs)

    def results(self, objective: int, target: np.ndarray) -> np.ndarray:
        x, _, _, bias, _ = self._arrays
        n_results = bias.shape[1] if objective == BLEND else len(bias) if objective == LOG_SHARES else 1
        results = np.empty((len(x), n_results), np.float32)
        scratch = np.empty(self._scratch_size, np.float32)
        _softmin(*self._arguments, objective, target, UNIT_WEIGHTS, results, NO_ROWS, UNIT_WEIGHTS, scratch)
        return results

    def gradients(
        self, objective: int, target: np.ndarray, row_weight: np.ndarray, of_rows: bool
    ) -> tuple[np.ndarray, Arrays]:
        x, weight, threshold, bias, slopes = self._arrays
        threshold_start = weight.size
        bias_start = threshold_start + threshold.size
        slopes_start = bias_start + bias.size
        flat = np.zeros(slopes_start if slopes is None else slopes_start + slopes.size, np.float32)
        grad_x = np.empty(x.shape, np.float32) if of_rows else NO_ROWS
        results = np.empty((len(x), 1), np.float32)
        scratch = np.empty(self._scratch_size, np.float32)
        _softmin(*self._arguments, objective, target, row_weight, results, grad_x, flat, scratch)
        return results, Arrays(
            grad_x,
            flat[:threshold_start].reshape(weight.shape),
            flat[threshold_start:bias_start],
            flat[bias_start:slopes_start].reshape(bias.shape),
            None if slopes is None else flat[slopes_start:].reshape(slopes.shape),
        )
