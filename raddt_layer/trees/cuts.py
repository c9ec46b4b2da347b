"""Splits of one column that divide a node's rows well, as in CART. A category's levels are put in order, and cut."""

from typing import NamedTuple

import numpy as np

from ..kernels.layout import LEAST_ENTROPY, LEAST_SQUARES, MIN_GAP
from .leaf_fits import fit_separately
from .nodes import Dataset, Node, Split

EXACT_PASSES = 3  # of `binned_cuts`, after which its bins hold single rows

# A cut for linear leaves takes two fits, so few thresholds are tried, on a sample.
_LINEAR_BINS = 8
_LINEAR_ROWS = 1000
_MAX_LINEAR_COLUMNS = 10

_MAX_PRIOR_ROWS = 20.0  # the strongest pull of a level toward the node's mean
_MIN_POOLED_LEVELS = 5  # fewer give noise little to choose from, and pooling them could leave nothing to cut
_MAX_ORDERS = 8  # of the levels by single targets, beside the one by their main direction


def binned_cuts(
    values: np.ndarray, statistics: np.ndarray, criterion: int, passes: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """For each row of `values` (directions, rows): the largest gain, or -1 if the rows are tied, and its threshold.

    `statistics` are each row's weight, followed by its weighted targets. One pass tries evenly spaced thresholds, and
    each further one looks closer around the best. The gain is exact for the threshold, which is midway between rows.
    """
    from ..kernels.fitting.cuts import scan_bins

    out = np.full((len(values), 2), -1.0)
    scan_bins(np.ascontiguousarray(values, np.float64), np.ascontiguousarray(statistics), criterion, passes, out)
    return out[:, 0], out[:, 1]


def single_cuts(node: Node, count: int, rng: np.random.Generator) -> list[Split]:
    """The best cut of each of the `count` best columns, best first, for a leaf on each side."""
    data, rows = node.data, node.rows
    if data.model.linear:
        sample = rows if len(rows) <= _LINEAR_ROWS else rng.choice(rows, _LINEAR_ROWS, replace=False)
        return _linear_cuts(node, sample, count)
    criterion = LEAST_ENTROPY if data.model.loss.has_classes else LEAST_SQUARES
    return best_cuts(data, rows, data.problem.y.take(rows, axis=0), criterion, count, node.allowed)


def best_cuts(
    data: Dataset, rows: np.ndarray, targets: np.ndarray, criterion: int, count: int, allowed: np.ndarray | None
) -> list[Split]:
    """The `count` best cuts for `targets` (rows, targets) by a criterion of `binned_cuts`, each of another column."""
    weight = data.problem.weight.take(rows)
    statistics = np.column_stack([weight, targets * weight[:, None]])
    ranks = data.ranks.take(rows, axis=1)
    rough_gains, _ = binned_cuts(ranks, statistics, criterion)
    likely = np.argsort(-rough_gains, kind="stable")
    likely = (likely if allowed is None else likely[allowed[likely]])[: count + 1]
    gains, cut_ranks = binned_cuts(ranks[likely], statistics, criterion, EXACT_PASSES)
    found = []
    for column, gain, rank in zip(likely.tolist(), gains, cut_ranks, strict=True):
        if gain >= 0:
            values, right = data.values[column].take(rows), ranks[column] > rank
            highest_left = np.where(right, -np.inf, values).max()
            lowest_right = np.where(right, values, np.inf).min()
            found.append((gain, data.cut(column, (highest_left + lowest_right) / 2)))
    for column in data.codes:
        gain, members = best_set(level_means(data, column, rows, targets), data.n_codes(column), criterion)
        if gain >= 0:
            found.append((gain, data.cut(column, members)))
    return _best_first(found, count)


def _best_first(found: list[tuple[float, Split]], count: int) -> list[Split]:
    return [split for _, split in sorted(found, key=lambda pair: -pair[0])[:count]]


def _linear_cuts(node: Node, rows: np.ndarray, count: int) -> list[Split]:
    """By the squared error of a linear fit on each side, for these of the node's rows."""
    data = node.data
    sample = data.for_leaves.subset(rows)
    pulls = _pulls(sample.x, sample.y - data.predict(node.leaf.fit, rows))
    # The likely columns are those along which the rows' pulls differ most, which is far cheaper to find than the fits.
    statistics = np.column_stack([sample.weight, pulls * sample.weight[:, None]])
    gains, _ = binned_cuts(data.ranks.take(rows, axis=1), statistics, LEAST_SQUARES)
    found = []
    for column in [*np.argsort(-gains, kind="stable")[:_MAX_LINEAR_COLUMNS].tolist(), *data.codes]:
        if column in data.codes:
            levels = level_means(data, column, rows, pulls)
            places = np.full(data.n_codes(column), -1)
            places[levels.codes] = levels.orders()[0]
            bins, edges = even_bins(places[data.codes[column][rows]], _LINEAR_BINS)
        else:
            bins, edges = even_bins(data.values[column].take(rows), _LINEAR_BINS)
        if len(edges) == 0:
            continue
        below = sample.leaf_sums(bins, len(edges) + 1).cumsum(axis=0)
        sums = np.concatenate([below[:-1], below[-1] - below[:-1]])  # of the left sides, and of the right ones
        bias, slopes = fit_separately(data.model, sums)
        assert slopes is not None
        # Least squares saves, of the sum of y², the product of its coefficients with the sums of [1, x]ᵀ y.
        products = np.concatenate([bias[:, None], slopes.mT], axis=1) * sums[:, :, sums.shape[1] :]
        saved = products.sum(axis=(1, 2)).reshape(2, -1).sum(axis=0)
        edge = edges[saved.argmax()]
        found.append((saved.max(), data.cut(column, places > edge if column in data.codes else edge)))
    return _best_first(found, count)


def _pulls(x: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """(rows, 1 + features): how each row would change the leaf's bias and slopes, in the output that errs most."""
    main = np.linalg.eigh(residuals.T @ residuals).eigenvectors[:, -1]
    centered = x - x.mean(axis=0)
    standardised = centered / np.sqrt(np.square(centered).mean(axis=0) + 1e-12)
    return np.column_stack([np.ones(len(x)), standardised]) * (residuals @ main)[:, None]


def even_bins(values: np.ndarray, n_bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Each value's bin, and the edges between the bins. They lie midway between values, and no bin is empty."""
    ordered = np.sort(values)
    gaps = np.flatnonzero(np.diff(ordered) > MIN_GAP)
    if len(gaps) >= n_bins:
        quantiles = np.arange(1, n_bins) * len(values) // n_bins
        gaps = np.unique(gaps[np.searchsorted(gaps, quantiles).clip(max=len(gaps) - 1)])
    edges = (ordered[gaps] + ordered[gaps + 1]) / 2
    return np.searchsorted(edges, values), edges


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


def level_means(data: Dataset, column: int, rows: np.ndarray, targets: np.ndarray) -> LevelMeans:
    """The mean of `targets` (rows, targets) for each level, pulled toward their common mean.

    The pull is that of empirical Bayes: the more rows vary within levels, beside between them, the less a level with
    few rows is trusted. Levels whose own rows would count for less than the pull are pooled, and so stay together.
    """
    from ..kernels.fitting.sums import leaf_sums

    weight = data.problem.weight.take(rows)
    sums = leaf_sums(targets, 0, targets, weight, data.codes[column].take(rows), data.n_codes(column))[:, 0]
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
    orders = levels.orders()
    statistics = np.column_stack([levels.mass, levels.means * levels.mass[:, None]])
    gains, thresholds = binned_cuts(orders, statistics, criterion, passes=2)
    best = gains.argmax()
    members = np.zeros(n_codes, bool)
    members[levels.codes] = orders[best] > thresholds[best]
    return float(gains[best]), members
