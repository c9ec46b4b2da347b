"""The best threshold along given directions, as in CART."""

import numpy as np

from .jit import kernel


@kernel
def _scan(values: np.ndarray, order: np.ndarray, weighted_y: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
    left, count = np.empty(weighted_y.shape[1]), 0.0
    for i in range(len(weight)):
        count += weight[i]
    for j in range(len(values)):
        left[:] = 0
        left_count = 0.0
        for position in range(len(weight) - 1):
            row, square = order[j, position], 0.0
            left_count += weight[row]
            for k in range(len(left)):
                left[k] += weighted_y[row, k]
                square += left[k] * left[k]
            low, high = values[j, row], values[j, order[j, position + 1]]
            gain = square * count / (left_count * max(count - left_count, 1e-12 * count))
            if gain > out[j, 0] and high - low > 1e-9:
                out[j, 0], out[j, 1] = gain, (low + high) / 2


def best_cuts(values: np.ndarray, y: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row of `values` (directions, rows): the largest fall in squared error, or -1, and its threshold."""
    values, out = np.ascontiguousarray(values, np.float64), np.full((len(values), 2), -1.0)
    centered = y - weight @ y / weight.sum()
    _scan(values, np.argsort(values, axis=1), np.ascontiguousarray(centered * weight[:, None]), weight, out)
    return out[:, 0], out[:, 1]
