"""Conditions on one column that divide a leaf's rows well."""

import numpy as np

from .conditions import Condition, Term, in_set
from .levels import best_set, level_means
from .rows import ColumnTable, Leaf

EXACT_PASSES = 3  # of `binned_cuts`, after which its bins hold single rows

# A cut for linear leaves takes two fits, so few thresholds are tried, on a sample.
_LINEAR_BINS = 8
_LINEAR_ROWS = 1000
_MAX_LINEAR_COLUMNS = 10


def single_cuts(
    table: ColumnTable, rows: np.ndarray, leaf: Leaf, count: int, rng: np.random.Generator
) -> list[Condition]:
    """The best cut of each of the `count` best columns, best first. `leaf` is the fit to these rows."""
    from ...kernels.fitting.binned_cuts import LEAST_ENTROPY, LEAST_SQUARES

    if table.model.linear:
        sample = rows if len(rows) <= _LINEAR_ROWS else rng.choice(rows, _LINEAR_ROWS, replace=False)
        return _linear_cuts(table, sample, leaf, count)
    criterion = LEAST_ENTROPY if table.has_probabilities else LEAST_SQUARES
    return best_cuts(table, rows, table.y.take(rows, axis=0), table.weight[rows], criterion, count)


def best_cuts(
    table: ColumnTable, rows: np.ndarray, targets: np.ndarray, weight: np.ndarray, criterion: int, count: int
) -> list[Condition]:
    """As `single_cuts`, for `targets` (rows, targets) and a criterion of `binned_cuts`."""
    from ...kernels.fitting.binned_cuts import binned_cuts

    statistics = np.column_stack([weight, targets * weight[:, None]])
    ranks = table.ranks.take(rows, axis=1)
    rough_gains, _ = binned_cuts(ranks, statistics, criterion)
    likely = np.argsort(-rough_gains, kind="stable")[: count + 1]
    found = []
    for column, gain, rank in zip(
        likely, *binned_cuts(ranks[likely], statistics, criterion, EXACT_PASSES), strict=True
    ):
        if gain >= 0:
            found.append((gain, _cut_between(table, int(column), rows, ranks[column] > rank)))
    for column in table.codes:
        gain, members = best_set(level_means(table, column, rows, targets, weight), table.n_codes(column), criterion)
        if gain >= 0:
            found.append((gain, in_set(column, members)))
    return _best_first(found, count)


def _best_first(found: list[tuple[float, Condition]], count: int) -> list[Condition]:
    return [condition for _, condition in sorted(found, key=lambda pair: -pair[0])[:count]]


def _cut_between(table: ColumnTable, column: int, rows: np.ndarray, right: np.ndarray) -> Condition:
    values = table.values[column].take(rows)
    highest_left = np.where(right, -np.inf, values).max()
    lowest_right = np.where(right, values, np.inf).min()
    return Condition((Term(column),), (highest_left + lowest_right) / 2)


def _linear_cuts(table: ColumnTable, rows: np.ndarray, leaf: Leaf, count: int) -> list[Condition]:
    """By the squared error of a linear fit on each side."""
    from ...kernels.fitting.sums import leaf_sums

    assert table.regressors is not None
    x = table.regressors.take(rows, axis=0)
    y = table.y.take(rows, axis=0)
    weight = table.weight[rows]
    pulls = _pulls(x, table.residuals(leaf, rows))
    found = []
    for column in _likely_columns(table, rows, pulls, weight):
        if column in table.codes:
            levels = level_means(table, column, rows, pulls, weight)
            places = np.full(table.n_codes(column), -1)
            places[levels.codes] = levels.orders()[0]
            bins, edges = even_bins(places[table.codes[column][rows]], _LINEAR_BINS)
        else:
            bins, edges = even_bins(table.values[column].take(rows), _LINEAR_BINS)
        if len(edges) == 0:
            continue
        below = leaf_sums(x, x.shape[1], y, weight, bins, len(edges) + 1).cumsum(axis=0)
        both_sides = np.concatenate([below[:-1], below[-1] - below[:-1]])
        explained = table.explained_by_lines(both_sides).reshape(2, -1).sum(axis=0)
        edge = edges[explained.argmax()]
        cut = in_set(column, places > edge) if column in table.codes else Condition((Term(column),), edge)
        found.append((explained.max(), cut))
    return _best_first(found, count)


def _pulls(x: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """(rows, 1 + regressors): how each row would change the leaf's bias and slopes, in the output that errs most."""
    main = np.linalg.eigh(residuals.T @ residuals).eigenvectors[:, -1]
    centered = x - x.mean(axis=0)
    standardised = centered / np.sqrt(np.square(centered).mean(axis=0) + 1e-12)
    return np.column_stack([np.ones(len(x)), standardised]) * (residuals @ main)[:, None]


def _likely_columns(table: ColumnTable, rows: np.ndarray, pulls: np.ndarray, weight: np.ndarray) -> list[int]:
    """Those along which the rows' pulls differ most. That is far cheaper to find than the fits themselves."""
    from ...kernels.fitting.binned_cuts import LEAST_SQUARES, binned_cuts

    statistics = np.column_stack([weight, pulls * weight[:, None]])
    gains, _ = binned_cuts(table.ranks.take(rows, axis=1), statistics, LEAST_SQUARES)
    return [*np.argsort(-gains, kind="stable")[:_MAX_LINEAR_COLUMNS].tolist(), *table.codes]


def even_bins(values: np.ndarray, n_bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Each value's bin, and the edges between the bins. They lie midway between values, and no bin is empty."""
    from ...kernels.fitting.cuts import MIN_GAP

    ordered = np.sort(values)
    gaps = np.flatnonzero(np.diff(ordered) > MIN_GAP)
    if len(gaps) >= n_bins:
        quantiles = np.arange(1, n_bins) * len(values) // n_bins
        gaps = np.unique(gaps[np.searchsorted(gaps, quantiles).clip(max=len(gaps) - 1)])
    edges = (ordered[gaps] + ordered[gaps + 1]) / 2
    return np.searchsorted(edges, values), edges
