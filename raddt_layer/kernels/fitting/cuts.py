"""The best threshold along given directions, as in CART."""

import numpy as np

from ..jit import kernel

MIN_GAP = 1e-9  # rows whose projections are closer than this count as tied, and are not cut apart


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
            right_mass = max(mass - left_mass, 1e-12 * mass)  # rounding could make it 0 or less
            gain = square * mass / (left_mass * right_mass)
            low = values[j, row]
            high = values[j, order[j, position + 1]]
            if gain > out[j, 0] and high - low > MIN_GAP:
                out[j, 0] = gain
                out[j, 1] = (low + high) / 2


def best_cuts(values: np.ndarray, y: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row of `values` (directions, rows): the largest fall in squared error, or -1, and its threshold."""
    values = np.ascontiguousarray(values, np.float64)
    centered = y - weight @ y / weight.sum()
    weighted_y = np.ascontiguousarray(centered * weight[:, None])
    out = np.full((len(values), 2), -1.0)
    _scan(values, np.argsort(values, axis=1), weighted_y, weight, out)
    return out[:, 0], out[:, 1]
