"""Boosted axis-aligned trees in which all nodes of a level share one cut, on features binned to bytes."""

import numpy as np

from ..jit import kernel

BINS = 64


@kernel
def choose_cuts(
    bins: np.ndarray,
    n_bins: np.ndarray,
    residual: np.ndarray,
    weight: np.ndarray,
    ridge: float,
    cuts: np.ndarray,
    gains: np.ndarray,
) -> np.ndarray:
    """Fill `cuts` (levels, 2) with the feature and the bin that lower the squared `residual` most, level by level.

    `bins` is (features, rows), and features with `n_bins` under 2 are skipped. Adds each cut's gain to its feature's.
    Returns each row's leaf.
    """
    n_features, n_rows = bins.shape
    cell = np.zeros(n_rows, np.uint32)
    for level in range(len(cuts)):
        n_cells, best, base = 1 << level, np.float32(-1), np.float32(0)
        sums, counts = np.empty(BINS * n_cells, np.float32), np.empty(BINS * n_cells, np.float32)
        cuts[level, 0], cuts[level, 1] = 0, BINS
        for f in range(n_features):
            if n_bins[f] < 2:
                continue
            size, column, shift = n_bins[f] * n_cells, bins[f], np.uint32(level)
            sums[:size] = 0
            counts[:size] = 0
            for i in range(n_rows):
                at = np.uint64(column[i]) << shift | cell[i]
                sums[at] += residual[i]
                counts[at] += weight[i]
            for at in range(n_cells, size):
                sums[np.uint64(at)] += sums[np.uint64(at - n_cells)]
                counts[np.uint64(at)] += counts[np.uint64(at - n_cells)]
            all_sums, all_counts, r = sums[size - n_cells : size], counts[size - n_cells : size], np.float32(ridge)
            for b in range(n_bins[f]):
                score, low_sums, low_counts = np.float32(0), sums[b * n_cells :], counts[b * n_cells :]
                for c in range(n_cells):
                    low, high = low_sums[c], all_sums[c] - low_sums[c]
                    score += low * low / (low_counts[c] + r) + high * high / (all_counts[c] - low_counts[c] + r)
                if b == n_bins[f] - 1:
                    base = score
                elif score > best:
                    best, cuts[level, 0], cuts[level, 1] = score, f, b
        gains[cuts[level, 0]] += max(best - base, np.float32(0))
        column = bins[cuts[level, 0]]
        for i in range(n_rows):
            cell[i] = 2 * cell[i] + (column[i] > cuts[level, 1])
    return cell


@kernel
def add_trees(bins: np.ndarray, cuts: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    """Add the trees' `values` (trees, leaves, outputs) to `out` (rows, outputs)."""
    cell = np.empty(len(out), np.uint8)
    for tree in range(len(cuts)):
        cell[:] = 0
        for level in range(cuts.shape[1]):
            column, limit = bins[cuts[tree, level, 0]], np.uint8(cuts[tree, level, 1])
            for i in range(len(cell)):
                cell[i] = 2 * cell[i] + (column[i] > limit)
        table = values[tree]
        if out.shape[1] == 1:
            for i in range(len(out)):
                out[i, 0] += table[cell[i], 0]
        else:
            for i in range(len(out)):
                for k in range(out.shape[1]):
                    out[i, k] += table[cell[i], k]
