"""Dividing the levels of a categorical column into two sets, as CART does: order them, and cut the order."""

from typing import NamedTuple

import numpy as np

from .rows import ColumnTable

_MAX_PRIOR_ROWS = 20.0  # the strongest pull toward the node's mean
_MIN_POOLED_LEVELS = 5  # fewer give noise little to choose from, and pooling them could leave nothing to cut
_MAX_ORDERS = 8  # by single targets, beside the one by their main direction


class LevelMeans(NamedTuple):
    """Of the levels that the rows have."""

    codes: np.ndarray  # (levels,)
    mass: np.ndarray  # (levels,)
    means: np.ndarray  # (levels, targets)

    def orders(self) -> np.ndarray:
        """(orders, levels): each level's place by the main direction of the means, and by those that vary most."""
        centered = self.means - self.mass @ self.means / self.mass.sum()
        keys = centered.T
        if len(keys) > 1:
            weighted = keys * np.sqrt(self.mass)
            main = np.linalg.svd(weighted, full_matrices=False)[0][:, 0]
            varied = np.argsort(-np.square(weighted).sum(axis=1), kind="stable")[:_MAX_ORDERS]
            keys = np.vstack([main @ keys, keys[varied]])
        keys = keys.astype(np.float32)  # equal means get equal places, whatever the rounding of the product
        return np.array([np.searchsorted(np.sort(key), key) for key in keys])


def level_means(
    table: ColumnTable, column: int, rows: np.ndarray, targets: np.ndarray, weight: np.ndarray
) -> LevelMeans:
    """The mean of `targets` (rows, targets) for each level, pulled toward their common mean.

    The pull is that of empirical Bayes: the more rows vary within levels, beside between them, the less a level with
    few rows is trusted. Levels whose own rows would count for less than the pull are pooled, and so stay together.
    """
    from ...kernels.fitting.sums import leaf_sums

    sums = leaf_sums(targets, 0, targets, weight, table.codes[column].take(rows), table.n_codes(column))[:, 0]
    codes = np.flatnonzero(sums[:, 0])
    mass = sums[codes, 0]
    total_mass = mass.sum()
    common = sums[:, 1:].sum(axis=0) / total_mass
    deviations = sums[codes, 1:] / mass[:, None] - common

    between = mass @ np.square(deviations).sum(axis=1)
    within = weight @ np.einsum("ik,ik->i", targets, targets) - total_mass * common @ common - between
    noise = max(within, 0.0) / max(total_mass - len(codes), 1.0)
    signal = (between - (len(codes) - 1) * noise) / total_mass
    prior_rows = _MAX_PRIOR_ROWS if noise >= _MAX_PRIOR_ROWS * signal else noise / signal

    evidence = mass.copy()
    is_rare = mass < prior_rows
    if np.count_nonzero(is_rare) >= _MIN_POOLED_LEVELS:
        evidence[is_rare] = mass[is_rare].sum()
        deviations[is_rare] = np.average(deviations[is_rare], axis=0, weights=mass[is_rare])
    return LevelMeans(codes, mass, common + deviations * (evidence / (evidence + prior_rows))[:, None])


def best_set(levels: LevelMeans, n_codes: int, criterion: int) -> tuple[float, np.ndarray]:
    """The gain of the best cut, or -1 if there is a single level; and the codes (n_codes,) on one side of it."""
    from ...kernels.fitting.binned_cuts import binned_cuts

    orders = levels.orders()
    statistics = np.column_stack([levels.mass, levels.means * levels.mass[:, None]])
    gains, thresholds = binned_cuts(orders, statistics, criterion, passes=2)
    best = gains.argmax()
    members = np.zeros(n_codes, bool)
    members[levels.codes] = orders[best] > thresholds[best]
    return float(gains[best]), members
