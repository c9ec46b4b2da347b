"""The best threshold along given directions: by sorting, as in CART, or by histograms, which take linear time."""

import numpy as np

from ..jit import kernel, subroutine
from ..layout import LARGEST_DIFFERENCE, LEAST_SQUARES, MIN_GAP

_BINS = 128
_LEAST_MASS = 1e-12  # as a share of the whole. Rounding could make a side's weight 0 or less.


@subroutine
def _fill(
    values: np.ndarray, statistics: np.ndarray, low: float, high: float, sums: np.ndarray, ends: np.ndarray
) -> None:
    """Each bin's `sums`, and its least and greatest value. Rows outside of `low` to `high` join the outer bins."""
    sums[:] = 0
    ends[:, 0] = np.inf
    ends[:, 1] = -np.inf
    bins_per_unit = (_BINS - 3) / (high - low)
    for row in range(len(values)):
        value = values[row]
        index = np.uint64(min(max((value - low) * bins_per_unit + 1, 0.0), _BINS - 1.0))
        ends[index, 0] = min(ends[index, 0], value)
        ends[index, 1] = max(ends[index, 1], value)
        for k in range(statistics.shape[1]):
            sums[index, k] += statistics[row, k]


@subroutine
def _gain(left: np.ndarray, total: np.ndarray, criterion: int) -> float:
    """Of the cut whose left side has these sums, over no cut."""
    if criterion == LARGEST_DIFFERENCE:
        return abs(total[1] - 2 * left[1])
    left_mass = max(left[0], _LEAST_MASS * total[0])
    right_mass = max(total[0] - left[0], _LEAST_MASS * total[0])
    gain = 0.0
    for k in range(1, len(total)):
        mean = total[k] / total[0]
        if criterion == LEAST_SQUARES:
            gain += (left[k] - left[0] * mean) ** 2 * total[0] / (left_mass * right_mass)
            continue
        right = total[k] - left[k]
        if left[k] > 0:
            gain += left[k] * np.log(left[k] / (left_mass * mean))
        if right > 0:
            gain += right * np.log(right / (right_mass * mean))
    return gain


@kernel
def scan_bins(values: np.ndarray, statistics: np.ndarray, criterion: int, passes: int, out: np.ndarray) -> None:
    """Keep the best (gain, threshold) of direction j in `out[j]`. Each pass spreads the two bins around it over all."""
    width = statistics.shape[1]
    sums = np.empty((_BINS, width))
    ends = np.empty((_BINS, 2))
    left = np.empty(width)
    total = np.zeros(width)
    for row in range(len(statistics)):
        for k in range(width):
            total[k] += statistics[row, k]
    for j in range(len(values)):
        low = np.inf
        high = -np.inf
        for value in values[j]:
            low = min(low, value)
            high = max(high, value)
        for _ in range(passes):
            if high - low <= MIN_GAP:
                break
            _fill(values[j], statistics, low, high, sums, ends)
            left[:] = 0
            previous = -1
            for index in range(_BINS):
                if ends[index, 0] == np.inf:
                    continue
                if previous >= 0 and ends[index, 0] - ends[previous, 1] > MIN_GAP:
                    gain = _gain(left, total, criterion)
                    if gain >= out[j, 0]:
                        out[j, 0] = gain
                        out[j, 1] = (ends[previous, 1] + ends[index, 0]) / 2
                        low = ends[previous, 0]
                        high = ends[index, 1]
                for k in range(width):
                    left[k] += sums[index, k]
                previous = index


@kernel
def _scan(values: np.ndarray, order: np.ndarray, weighted_y: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
    """Move the rows to the left side one by one, and keep the best (gain, threshold) of direction j in `out[j]`.

    The targets are centred, so the right side's sum is minus the left side's, and the gain follows from that alone.
    """
    left_sum = np.empty(weighted_y.shape[1])
    mass = 0.0
    for i in range(len(weight)):
        mass += weight[i]
    for j in range(len(values)):
        left_sum[:] = 0
        left_mass = 0.0
        for position in range(len(weight) - 1):
            row = order[j, position]
            left_mass += weight[row]
            square = 0.0
            for k in range(len(left_sum)):
                left_sum[k] += weighted_y[row, k]
                square += left_sum[k] * left_sum[k]
            right_mass = max(mass - left_mass, _LEAST_MASS * mass)
            gain = square * mass / (left_mass * right_mass)
            low = values[j, row]
            high = values[j, order[j, position + 1]]
            if gain > out[j, 0] and high - low > MIN_GAP:
                out[j, 0] = gain
                out[j, 1] = (low + high) / 2


def sorted_cuts(values: np.ndarray, y: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row of `values` (directions, rows): the largest fall in squared error, or -1, and its threshold."""
    values = np.ascontiguousarray(values, np.float64)
    centered = y - weight @ y / weight.sum()
    weighted_y = np.ascontiguousarray(centered * weight[:, None])
    out = np.full((len(values), 2), -1.0)
    _scan(values, np.argsort(values, axis=1), weighted_y, weight, out)
    return out[:, 0], out[:, 1]
