"""What comes before and after the Softmin kernel in a layer's step: standardised rows, unit splits, and a link.

As torch operations these would be some forty calls and a dozen nodes of the graph: most of a small batch's step, and
many more passes over a large one. The inner loops run along a row, so that LLVM vectorises them.
"""

import math

import numpy as np

from ..jit import inlined, kernel, subroutine
from ..layout import (
    BY_BATCH,
    LANES,
    LEAST_MEAN_VARIANCE,
    LEAST_VARIANCE,
    LOG_SOFTMAX,
    MEMORY,
    MIN_BATCH,
    NO_LINK,
    RAW,
    ROUNDING_NOISE,
    VARIANCE_FLOOR,
)
from ..simd import Pointer, exp, fma, larger, load, pointer, short_loops, smaller, splat, store, total

_MAX_SUM_OF_SQUARES = 1e30  # of all parameters. No product of two of them then overflows


@subroutine
def _dot(a: Pointer, b: Pointer, size: int) -> float:
    """In float32."""
    short_loops()
    whole = size & -LANES  # rounded down to whole vectors
    sums = splat(0.0)
    for at in range(0, whole, LANES):
        sums = fma(load(a, at), load(b, at), sums)
    result = total(sums)
    for at in range(whole, size):
        result += a[at] * b[at]
    return result


@inlined
def _add_batch(x: np.ndarray, mean: Pointer, var: Pointer, peak_var: Pointer, seen: Pointer, out: Pointer) -> None:
    """Add the rows to the stored statistics, and write their own mean and variance to `out`, which must hold zeros."""
    n_rows, width = x.shape
    raw = pointer(x, 0)
    for start in range(0, x.size, width):  # sums about the first row lose nothing to a far mean
        for f in range(width):
            deviation = np.float64(raw[start + f]) - raw[f]
            out[f] += deviation
            out[width + f] += deviation * deviation
    share = n_rows / (seen[0] + n_rows)
    seen[0] = smaller(seen[0] + n_rows, MEMORY)
    for f in range(width):
        offset = out[f] / n_rows
        out[f] = raw[f] + offset
        out[width + f] = out[width + f] / n_rows - offset * offset
        shift = out[f] - mean[f]
        mean[f] += share * shift
        var[f] = (1 - share) * var[f] + share * (out[width + f] + (1 - share) * shift * shift)
        noise = ROUNDING_NOISE * mean[f]
        if var[f] > larger(peak_var[f], noise * noise + LEAST_VARIANCE):
            peak_var[f] = smaller(var[f], 1.0)


@subroutine
def _invert_variances(peak_var: Pointer, width: int, var: Pointer) -> None:
    """Replace each variance by 1 / scale, with the floor of the layer's `Statistics.scale`."""
    short_loops()
    total_var = 0.0
    for f in range(width):
        total_var += var[f]
    typical = smaller(larger(total_var / width, LEAST_MEAN_VARIANCE), 1.0)
    for f in range(width):
        var[f] = 1 / math.sqrt(var[f] + VARIANCE_FLOOR * (peak_var[f] if 0 < peak_var[f] < typical else typical))


@subroutine
def stored_scaling(mean: np.ndarray, var: np.ndarray, peak_var: np.ndarray, scaling: np.ndarray) -> None:
    """Write the mean and 1 / scale to the first two rows of the float64 `scaling`. Empty statistics give 0 and 1."""
    short_loops()
    width = scaling.shape[1]
    out = pointer(scaling, 0)
    for f in range(width):
        out[f] = pointer(mean, f)[0] if len(mean) else 0.0
        out[width + f] = pointer(var, f)[0] if len(mean) else 1.0
    if len(mean):
        _invert_variances(pointer(peak_var, 0), width, pointer(scaling, width))


@subroutine
def _link_leaves(logits: np.ndarray, link: int, out: Pointer) -> float:
    """Write each leaf's probabilities, or their logarithms. Returns a bound on minus the least of those.

    `out` needs room for a vector more.
    """
    short_loops()
    n_classes = logits.shape[1]
    raw = pointer(logits, 0)
    spread = 0.0
    for start in range(0, logits.size, n_classes):
        top = np.float64(raw[start])
        for at in range(start, start + n_classes):
            top = larger(top, raw[at])
        for at in range(start, start + n_classes):
            out[at] = raw[at] - top
            spread = larger(spread, top - raw[at])
        for at in range(start, start + n_classes, LANES):
            store(out, at, exp(load(out, at)))
        norm = 0.0
        for at in range(start, start + n_classes):
            norm += out[at]
        shift, factor = top + math.log(norm) if link == LOG_SOFTMAX else 0.0, 1 / norm
        for at in range(start, start + n_classes):
            out[at] = raw[at] - shift if link == LOG_SOFTMAX else out[at] * factor
    return spread + math.log(n_classes)


@kernel
def prepare(
    raw: tuple[np.ndarray, ...],
    statistics: tuple[np.ndarray, ...],
    mode: int,
    divides_by_norm: bool,
    link: int,
    ready: tuple[np.ndarray, ...],
) -> float:
    """Fill the arrays that the sweep reads. Returns the bound of `_link_leaves`, or NaN if a parameter is huge.

    Args:
        raw: the rows, the splits' weights and thresholds, and the leaves' bias and flat slopes.
        statistics: the mean, the variance, its peak and the number of rows seen. The `mode` BY_BATCH changes them.
        ready: zeros for the scaling (4, features), the padded rows, the split weights and biases, and the leaf values.
    """
    x, weight, threshold, bias, slopes = raw
    mean, var, peak_var, seen = statistics
    scaling, rows, unit_weight, split_bias, values = ready
    n_rows, width = x.shape
    stride = unit_weight.shape[1]

    means, factors = pointer(scaling, 0), pointer(scaling, width)
    if mode == BY_BATCH:
        _add_batch(x, pointer(mean, 0), pointer(var, 0), pointer(peak_var, 0), pointer(seen, 0), means)
    if mode == BY_BATCH and n_rows >= MIN_BATCH:
        _invert_variances(pointer(peak_var, 0), width, factors)
    else:
        stored_scaling(mean, var, peak_var, scaling)
    for i in range(n_rows if mode != RAW or stride != width else 0):  # else `rows` is x
        source, target = pointer(x, i * width), pointer(rows, i * stride)
        for f in range(width):
            target[f] = (source[f] - means[f]) * factors[f]

    squares = _dot(pointer(bias, 0), pointer(bias, 0), bias.size)
    squares += _dot(pointer(slopes, 0), pointer(slopes, 0), slopes.size)
    squares += _dot(pointer(threshold, 0), pointer(threshold, 0), threshold.size)
    for j in range(len(weight)):
        source, target = pointer(weight, j * width), pointer(unit_weight, j * stride)
        square = _dot(source, source, width)
        squares += square
        factor = np.float32(1 / math.sqrt(square) if divides_by_norm and square > 0 else 1.0)
        for f in range(width):
            target[f] = source[f] * factor
        pointer(split_bias, j)[0] = -pointer(threshold, j)[0] * factor

    if not squares < _MAX_SUM_OF_SQUARES:
        return math.nan
    return 0.0 if link == NO_LINK else _link_leaves(bias, link, pointer(values, 0))


@inlined
def _unscale_rows(rows: np.ndarray, scaling: np.ndarray, by_batch: bool, grad: np.ndarray) -> None:
    """By batch, x moves neither the mean nor the spread of the `rows`. The last two rows of `scaling` are scratch."""
    width, stride = scaling.shape[1], rows.shape[1]
    values, grads = pointer(rows, 0), pointer(grad, 0)
    factors, shifts, stretches = pointer(scaling, width), pointer(scaling, 2 * width), pointer(scaling, 3 * width)
    for f in range(2 * width):
        shifts[f] = 0
    for start in range(0, grad.size if by_batch else 0, stride):
        for f in range(width):
            shifts[f] += grads[start + f]
            stretches[f] += grads[start + f] * values[start + f]
    per_row = 1 / len(rows)
    for start in range(0, grad.size, stride):
        for f in range(width):
            common = (shifts[f] + stretches[f] * values[start + f]) * per_row
            grads[start + f] = (grads[start + f] - common) * factors[f]


@kernel
def finish(
    raw: tuple[np.ndarray, ...],
    mode: int,
    divides_by_norm: bool,
    link: int,
    ready: tuple[np.ndarray, ...],
    grads: tuple[np.ndarray, ...],
) -> None:
    """The backward pass of `prepare`, in place, on the padded `grads` of the rows, the splits and the values."""
    _, weight, threshold, bias, _ = raw
    scaling, rows, _, _, values = ready
    grad_rows, grad_weight, grad_split_bias, grad_values = grads
    width, stride = weight.shape[1], grad_weight.shape[1]
    if mode != RAW:
        _unscale_rows(rows, scaling, mode == BY_BATCH and len(rows) >= MIN_BATCH, grad_rows)

    for j in range(len(weight)):
        source, grad = pointer(weight, j * width), pointer(grad_weight, j * stride)
        grad_threshold = pointer(grad_split_bias, j)
        grad_threshold[0] = -grad_threshold[0]
        square = _dot(source, source, width) if divides_by_norm else np.float32(0)
        if square > 0:  # to stretch a split changes nothing, so its gradient has no part in that direction
            stretch = (_dot(source, grad, width) + grad_threshold[0] * pointer(threshold, j)[0]) / square
            factor = np.float32(1 / math.sqrt(square))
            for f in range(width):
                grad[f] = (grad[f] - stretch * source[f]) * factor
            grad_threshold[0] *= factor

    n_classes = bias.shape[1]
    linked, grad = pointer(values, 0), pointer(grad_values, 0)
    for start in range(0, 0 if link == NO_LINK else bias.size, n_classes):
        along = 0.0
        for at in range(start, start + n_classes):
            grad[at] *= 1.0 if link == LOG_SOFTMAX else linked[at]
            along += grad[at]
        for at in range(start, start + n_classes):
            grad[at] -= along * (math.exp(linked[at]) if link == LOG_SOFTMAX else linked[at])
