"""Standardised rows and unit-norm splits, with their gradients, for contiguous float32 arrays.

As torch operations they would be some forty calls and a dozen nodes of the graph: most of a small batch's step,
and many more passes over a large one. The inner loops run along a row, so that LLVM vectorises them.
"""

import math

import numpy as np

from .calls import LEAST_MEAN_VARIANCE, LEAST_VARIANCE, ROUNDING_NOISE, VARIANCE_FLOOR
from .jit import kernel, subroutine
from .layout import LANES
from .loops import steps
from .simd import Pointer, fma, load, pointer, short_loops, splat, store, total

STORED = -1.0  # as the `share` of `standardize`


@subroutine
def _dot(a: Pointer, b: Pointer, size: int) -> float:
    """In float32."""
    short_loops()
    whole = size & -LANES  # rounded down to whole vectors
    sums = splat(0.0)
    for at in steps(0, whole, LANES):
        sums = fma(load(a, at), load(b, at), sums)
    result = total(sums)
    for at in steps(whole, size):
        result += a[at] * b[at]
    return result


@kernel
def sum_of_squares(flat: np.ndarray) -> float:
    """`np.vdot`, whose calls would show in a small step."""
    values = pointer(flat, 0)
    return _dot(values, values, flat.size)


@subroutine
def _finish_statistics(
    first_row: Pointer,
    n_rows: int,
    width: int,
    stored_mean: Pointer,
    stored_var: Pointer,
    peak_var: Pointer,
    share: float,
    means: Pointer,
    factors: Pointer,
) -> None:
    """Replace the sums of `standardize` by the mean and 1 / scale, and add the batch to the stored statistics."""
    short_loops()
    total_var = 0.0
    for f in steps(0, width):
        mean = np.float64(stored_mean[f])
        var = np.float64(stored_var[f])
        if share != STORED:
            offset = means[f] / n_rows
            batch_var = factors[f] / n_rows - offset * offset
            shift = first_row[f] + offset - mean
            stored_mean[f] = mean + share * shift
            stored_var[f] = (1 - share) * var + share * (batch_var + (1 - share) * shift * shift)
            if stored_var[f] > max(peak_var[f], (ROUNDING_NOISE * stored_mean[f]) ** 2 + LEAST_VARIANCE):
                peak_var[f] = min(stored_var[f], 1)
            mean = first_row[f] + offset
            var = batch_var
        means[f] = mean
        factors[f] = var
        total_var += var
    mean_var = total_var / width
    mean_var = 1.0 if mean_var > 1 else LEAST_MEAN_VARIANCE if mean_var < LEAST_MEAN_VARIANCE else mean_var
    for f in steps(0, width):
        usual_var = peak_var[f] if 0 < peak_var[f] < mean_var else mean_var
        factors[f] = 1 / math.sqrt(factors[f] + VARIANCE_FLOOR * usual_var)


@kernel
def standardize(
    x: np.ndarray,
    stored_mean: np.ndarray,
    stored_var: np.ndarray,
    peak_var: np.ndarray,
    share: float,
    used: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write (x - mean) / scale to `out`, and the mean and 1 / scale to `used`, (2, features). Sums are in float64.

    The statistics are the stored ones for STORED. Else they are the batch's, which becomes that `share` of those, and
    `used` must hold zeros.
    """
    n_rows, width = x.shape
    raw = pointer(x, 0)
    means = pointer(used, 0)  # at first the sums about the first row, which lose nothing to a far mean
    factors = pointer(used, width)  # at first the sums of their squares, and then the variances
    for start in steps(0, 0 if share == STORED else x.size, width):
        for f in steps(0, width):
            deviation = np.float64(raw[start + f]) - raw[f]
            means[f] += deviation
            factors[f] += deviation * deviation
    _finish_statistics(
        raw, n_rows, width, pointer(stored_mean, 0), pointer(stored_var, 0), pointer(peak_var, 0), share, means, factors
    )
    rows = pointer(out, 0)
    for start in steps(0, x.size, width):
        for f in steps(0, width):
            rows[start + f] = (raw[start + f] - means[f]) * factors[f]


@kernel
def _standardize_backward(
    rows: np.ndarray, used: np.ndarray, by_batch: bool, sums: np.ndarray, grad: np.ndarray
) -> None:
    """Turn the gradient of the standardised `rows` into that of x. By batch, x moves neither their mean nor spread.

    `sums` is scratch, like `used` in shape, and must hold zeros.
    """
    n_rows, width = rows.shape
    values = pointer(rows, 0)
    grads = pointer(grad, 0)
    factors = pointer(used, width)
    shifts = pointer(sums, 0)
    stretches = pointer(sums, width)
    for start in steps(0, rows.size if by_batch else 0, width):
        for f in steps(0, width):
            shifts[f] += grads[start + f]
            stretches[f] += grads[start + f] * values[start + f]
    per_row = 1 / n_rows
    for start in steps(0, rows.size, width):
        for f in steps(0, width):
            common = (shifts[f] + stretches[f] * values[start + f]) * per_row
            grads[start + f] = (grads[start + f] - common) * factors[f]


@kernel
def _unit_splits(
    weight: np.ndarray, threshold: np.ndarray, backward: bool, out_weight: np.ndarray, out_threshold: np.ndarray
) -> None:
    """Write the splits, each divided by the norm of its weights unless that is 0. The outputs must hold zeros.

    With `backward`, they hold the gradients of those instead, and become the gradients of the raw splits.
    """
    short_loops()
    n_splits, width = weight.shape
    whole = width & -LANES
    thresholds = pointer(threshold, 0)
    out_thresholds = pointer(out_threshold, 0)
    for j in steps(0, n_splits):
        raw = pointer(weight, j * width)
        out = pointer(out_weight, j * width)
        squares = _dot(raw, raw, width)
        stretch = _dot(raw, out, width) + out_thresholds[j] * thresholds[j]  # changes nothing, so a gradient has none
        factor = 1 / math.sqrt(squares) if squares > 0 else 1.0
        of_raw = -stretch * factor * factor if backward else 1.0
        for f in steps(0, whole, LANES):
            store(out, f, fma(splat(of_raw), load(raw, f), load(out, f)) * splat(factor))
        for f in steps(whole, width):
            out[f] = (out[f] + of_raw * raw[f]) * factor
        out_thresholds[j] = (out_thresholds[j] if backward else thresholds[j]) * factor


def unit_splits(weight: np.ndarray, threshold: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    unit_weight = np.zeros(weight.shape, np.float32)
    unit_threshold = np.zeros(len(threshold), np.float32)
    _unit_splits(weight, threshold, False, unit_weight, unit_threshold)
    return unit_weight, unit_threshold


def unit_splits_backward(
    weight: np.ndarray, threshold: np.ndarray, grad_weight: np.ndarray, grad_threshold: np.ndarray
) -> None:
    """Turn the gradients of the results of `unit_splits` into those of its arguments."""
    _unit_splits(weight, threshold, True, grad_weight, grad_threshold)


class Scaling:
    """How one batch's rows are standardised: see `standardize` for the `share`. Without statistics they stay raw."""

    def __init__(self, statistics: tuple[np.ndarray, ...] | None = None, share: float = STORED) -> None:
        self.statistics = statistics
        self.by_batch = share != STORED
        self._share = share

    def forward(self, x: np.ndarray) -> np.ndarray:
        if self.statistics is None:
            return x
        self.used = np.zeros((2, x.shape[1]))
        rows = np.empty(x.shape, np.float32)
        standardize(x, *self.statistics, self._share, self.used, rows)
        return rows

    def backward(self, rows: np.ndarray, grad: np.ndarray) -> None:
        """Turn the gradient of the `rows` that `forward` gave into that of its argument."""
        if self.statistics is not None:
            _standardize_backward(rows, self.used, self.by_batch, np.zeros(self.used.shape), grad)
