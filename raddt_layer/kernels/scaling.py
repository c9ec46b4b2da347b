"""Standardised rows and unit-norm splits, with their gradients, for contiguous float32 arrays.

As torch operations they would be some forty calls and a dozen nodes of the graph: most of a small batch's step.
"""

import math

import numpy as np

from .calls import LEAST_MEAN_VARIANCE, VARIANCE_FLOOR
from .jit import kernel
from .loops import steps
from .simd import pointer, short_loops

STORED = -1.0  # as the `share` of `standardize`


@kernel
def standardize(
    x: np.ndarray, stored_mean: np.ndarray, stored_var: np.ndarray, share: float, used: np.ndarray, out: np.ndarray
) -> None:
    """Write (x - mean) / scale to `out`, and the mean and 1 / scale to `used`, (2, features). Sums are in float64.

    The statistics are the stored ones for STORED. Else they are the batch's, which becomes that `share` of those.
    """
    short_loops()
    n_rows, width = x.shape
    raw = pointer(x, 0)
    means = pointer(used, 0)
    factors = pointer(used, width)  # the variances, at first
    old_means = pointer(stored_mean, 0)
    old_vars = pointer(stored_var, 0)
    total_var = 0.0
    for f in steps(0, width):
        mean = np.float64(old_means[f])
        var = np.float64(old_vars[f])
        if share != STORED:
            first = np.float64(raw[f])  # sums about it lose nothing to a far mean
            offset = squares = 0.0
            for at in steps(f, x.size, width):
                deviation = raw[at] - first
                offset += deviation
                squares += deviation * deviation
            offset /= n_rows
            batch_var = squares / n_rows - offset * offset
            shift = first + offset - mean
            old_means[f] = mean + share * shift
            old_vars[f] = var + share * (batch_var - var + (1 - share) * shift * shift)
            mean = first + offset
            var = batch_var
        means[f] = mean
        factors[f] = var
        total_var += var
    mean_var = total_var / width
    mean_var = 1.0 if mean_var > 1 else LEAST_MEAN_VARIANCE if mean_var < LEAST_MEAN_VARIANCE else mean_var
    rows = pointer(out, 0)
    for f in steps(0, width):
        mean = means[f]
        factor = factors[f] = 1 / math.sqrt(factors[f] + VARIANCE_FLOOR * mean_var)
        for at in steps(f, x.size, width):
            rows[at] = (raw[at] - mean) * factor


@kernel
def standardize_backward(rows: np.ndarray, used: np.ndarray, by_batch: bool, grad: np.ndarray) -> None:
    """Turn the gradient of the standardised `rows` into that of x. By batch, x moves neither their mean nor spread."""
    short_loops()
    n_rows, width = rows.shape
    values = pointer(rows, 0)
    grads = pointer(grad, 0)
    factors = pointer(used, width)
    for f in steps(0, width):
        shift = stretch = 0.0
        if by_batch:
            for at in steps(f, rows.size, width):
                shift += grads[at]
                stretch += grads[at] * values[at]
        shift /= n_rows
        stretch /= n_rows
        factor = factors[f]
        for at in steps(f, rows.size, width):
            grads[at] = (grads[at] - shift - stretch * values[at]) * factor


@kernel
def unit_splits(
    weight: np.ndarray, threshold: np.ndarray, backward: bool, out_weight: np.ndarray, out_threshold: np.ndarray
) -> None:
    """Write the splits, each divided by the norm of its weights unless that is 0.

    With `backward`, the outputs hold the gradients of those, and become the gradients of the raw splits.
    """
    short_loops()
    n_splits, width = weight.shape
    thresholds = pointer(threshold, 0)
    out_thresholds = pointer(out_threshold, 0)
    for j in steps(0, n_splits):
        raw = pointer(weight, j * width)
        out = pointer(out_weight, j * width)
        squares = 0.0
        stretch = np.float64(out_thresholds[j] * thresholds[j])  # changes nothing, so it is taken out of a gradient
        for f in steps(0, width):
            squares += raw[f] * raw[f]
            stretch += raw[f] * out[f]
        factor = 1 / math.sqrt(squares) if squares > 0 else 1.0
        stretch *= factor * factor
        for f in steps(0, width):
            out[f] = (out[f] - stretch * raw[f] if backward else raw[f]) * factor
        out_thresholds[j] = (out_thresholds[j] if backward else thresholds[j]) * factor


class Scaling:
    """Scales a batch's splits, and its rows if it is given statistics: see `standardize` for the `share`."""

    def __init__(self, statistics: tuple[np.ndarray, np.ndarray] | None = None, share: float = STORED) -> None:
        self.statistics = statistics
        self.by_batch = share != STORED
        self._share = share

    def forward(self, x: np.ndarray, weight: np.ndarray, threshold: np.ndarray) -> tuple[np.ndarray, ...]:
        self._splits = weight, threshold
        unit_weight = np.zeros(weight.shape, np.float32)
        unit_threshold = np.zeros(len(threshold), np.float32)
        unit_splits(weight, threshold, False, unit_weight, unit_threshold)
        if self.statistics is None:
            return x, unit_weight, unit_threshold
        self.used = np.empty((2, x.shape[1]))
        self._rows = np.empty(x.shape, np.float32)
        standardize(x, *self.statistics, self._share, self.used, self._rows)
        return self._rows, unit_weight, unit_threshold

    def backward(self, grad_x: np.ndarray, grad_weight: np.ndarray, grad_threshold: np.ndarray) -> None:
        """Turn the gradients of the results of `forward` into those of its arguments. `grad_x` may be empty."""
        unit_splits(*self._splits, True, grad_weight, grad_threshold)
        if self.statistics is not None and len(grad_x):
            standardize_backward(self._rows, self.used, self.by_batch, grad_x)
