"""What a cut is worth once a greedy tree has grown under it. Those trees are scored, and never built.

A tree's *worth* is the squared error that it saves, less a price for each split, after optimal pruning.
"""

from typing import NamedTuple

import numpy as np

from ..jit import kernel, subroutine

BINS = 16  # the most that a column has


class BinnedRows(NamedTuple):
    bins: np.ndarray  # (rows, columns) of uint8
    is_unordered: np.ndarray  # (columns,): whether a single bin may be cut from all others too
    statistics: np.ndarray  # (rows, 1 + targets): the weight, and the weighted targets
    squares: np.ndarray  # (rows,): the weighted sum of the squared targets


@subroutine
def _explained(sums: np.ndarray) -> float:
    """How much less squared error the mean has than 0."""
    square = 0.0
    for k in range(1, len(sums)):
        square += sums[k] * sums[k]
    return square / sums[0]


@subroutine
def _saved(left: np.ndarray, total: np.ndarray) -> float:
    """The squared error that a cut with these sums on its left saves; -1 if a side is empty."""
    right_mass = total[0] - left[0]
    if left[0] <= 0 or right_mass <= 1e-12 * total[0]:
        return -1.0
    square = 0.0
    for k in range(1, len(total)):
        square += (left[k] * total[0] - left[0] * total[k]) ** 2
    return square / (left[0] * right_mass * total[0])


@subroutine
def _add_up(table: BinnedRows, rows: np.ndarray, total: np.ndarray) -> float:
    """Fill `total` with the rows' sums. Returns their squared error."""
    total[:] = 0
    squares = 0.0
    for row in rows:
        squares += table.squares[row]
        for k in range(len(total)):
            total[k] += table.statistics[row, k]
    return squares - _explained(total)


@subroutine
def _best_cut(
    table: BinnedRows, rows: np.ndarray, total: np.ndarray, sums: np.ndarray, left: np.ndarray
) -> tuple[float, int, int, int]:
    """What it saves, its column, and the first and last bin of its left side. `sums` and `left` are scratch."""
    bins = table.bins
    statistics = table.statistics
    sums[:] = 0
    for row in rows:
        for column in range(len(sums)):
            index = bins[row, column]
            for k in range(len(total)):
                sums[column, index, k] += statistics[row, k]
    best = (-1.0, 0, 0, 0)
    for column in range(len(sums)):
        left[:] = 0
        for index in range(BINS):
            if sums[column, index, 0] == 0:
                continue
            for k in range(len(total)):
                left[k] += sums[column, index, k]
            saved = _saved(left, total)
            if saved > best[0]:
                best = (saved, column, 0, index)
            if table.is_unordered[column]:
                saved = _saved(sums[column, index], total)
                if saved > best[0]:
                    best = (saved, column, index, index)
    return best


@subroutine
def _partition(bins: np.ndarray, rows: np.ndarray, first: int, last: int) -> int:
    """Move the rows of the bins `first` to `last` to the front, and count them."""
    count = 0
    for position in range(len(rows)):
        row = rows[position]
        rows[position] = rows[count]
        rows[count] = row
        count += first <= bins[row] <= last
    return count


@kernel
def greedy_worth(table: BinnedRows, rows: np.ndarray, price: float, depth: int) -> tuple[float, int]:
    """The worth of the greedy tree on these rows, of which there must be one at least, and its number of splits."""
    rows = rows.copy()
    total = np.empty(table.statistics.shape[1])
    left = np.empty_like(total)
    sums = np.empty((table.bins.shape[1], BINS, len(total)))
    nodes = [(0, len(rows), depth, 0)]  # its stretch of `rows`, the levels that it may have, and its parent
    worth = np.zeros(2 * len(rows))
    n_splits = np.ones(2 * len(rows), np.int64)
    node = 0
    while node < len(nodes):
        start, stop, levels, _ = nodes[node]
        own = rows[start:stop]
        if levels > 0 and _add_up(table, own, total) > price:
            saved, column, first, last = _best_cut(table, own, total, sums, left)
            if saved >= 0:
                middle = start + _partition(table.bins[:, column], own, first, last)
                worth[node] = saved - price
                nodes.append((start, middle, levels - 1, node))
                nodes.append((middle, stop, levels - 1, node))
        node += 1
    for node in range(len(nodes) - 1, 0, -1):
        if worth[node] > 0:
            worth[nodes[node][3]] += worth[node]
            n_splits[nodes[node][3]] += n_splits[node]
    return (worth[0], n_splits[0]) if worth[0] > 0 else (0.0, 0)
