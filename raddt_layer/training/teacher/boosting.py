"""Gradient boosting. It ranks the columns, and covers what soft oblique trees fit badly: steps along axes.

Each round adds a small axis-aligned tree that corrects the ones before. All nodes of a level share one *cut*: a column,
and the last of its bins that goes left.
"""

from collections.abc import Callable

import numpy as np

from ...trees.problem import Problem

_RATE = 0.2  # the share of each tree's correction that is taken: a high one, so that few rounds are needed
_SAMPLED = 0.7  # the share of rows, and of columns, on which a tree's cuts are chosen
_MAX_COLUMNS = 32  # for one tree, which bounds its time on a wide table
_BINNING_ROWS = 20_000
_LEAST_OUTLIERS = 3  # that are worth a bin
_OUTLIER_GAP = 0.1  # of a column's range: about so far do they lie from the rest on the teacher's log scale

_ROWS_PER_LEAF = 16
_DEPTHS = (2, 7)  # the kernels hold a leaf's number in a byte
_ROWS_PER_ROUND = 4
_ROUNDS = (400, 600)
_RANKING_ROUNDS = 50  # the relevant columns show in the first trees

# Added to a leaf's curvature, to shrink the leaves with few rows.
_RIDGE = 3.0  # rows
_LOGIT_RIDGE = 1.0  # a row adds at most 1/4 to the curvature of a logit
_LARGEST_LOG_STEP = 0.5  # Newton's step overshoots where a count is far above its prediction
_LEAST_PROBABILITY = 1e-3  # keeps the first logits finite

# Boosting stops when this many rounds, and a tenth of the useful ones, have not lowered the held-out loss.
_PATIENCE = 25
_PATIENCE_FACTOR = 1.1
_LEAST_GAIN = 1e-5  # of a usual row's first loss, for each row


def column_gains(train: Problem, held_out: Problem, rng: np.random.Generator, check: Callable[[], None]) -> np.ndarray:
    """(columns,): how much the cuts on each column lower the error, in a few trees that see most of the columns."""
    return Booster(train, held_out, rng, check, rounds=_RANKING_ROUNDS, most_columns=train.n_features).gains


class Booster:
    """Fitted to `train` until the loss on `held_out` stops falling. Calling it gives values (rows, outputs).

    `check` is called before each round, and raises to stop the fit. By default `rounds` grows with the rows.
    """

    def __init__(
        self,
        train: Problem,
        held_out: Problem,
        rng: np.random.Generator,
        check: Callable[[], None],
        *,
        rounds: int | None = None,
        most_columns: int = _MAX_COLUMNS,
    ) -> None:
        from ...kernels.fitting.boosting import BINS

        if rounds is None:
            rounds = int(np.clip(len(train) / _ROWS_PER_ROUND, *_ROUNDS))
        depth = int(np.clip(np.log2(len(train) / _ROWS_PER_LEAF), *_DEPTHS))

        self.gains = np.zeros(train.n_features)
        self._edges = [_bin_edges(column, BINS) for column in train.sample(_BINNING_ROWS, rng).x.T]
        self._n_bins = np.array([len(edges) + 1 for edges in self._edges])
        self._column_share = min(_SAMPLED, most_columns / train.n_features)
        self._offset = _first_values(train)
        self._cuts = np.zeros((rounds, depth, 2), np.int64)
        self._leaf_values = np.zeros((rounds, 2**depth, len(self._offset)))

        n_useful = self._boost(train, held_out, rng, check)
        self._cuts = self._cuts[:n_useful]
        self._leaf_values = self._leaf_values[:n_useful]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        from ...kernels.fitting.boosting import add_trees

        values = np.tile(self._offset, (len(x), 1))
        add_trees(self._bin(x), self._cuts, self._leaf_values, values)
        return values

    def _bin(self, x: np.ndarray) -> np.ndarray:
        """(columns, rows): each entry's bin, as a byte."""
        bins = [np.searchsorted(edges, column) for edges, column in zip(self._edges, x.T, strict=True)]
        return np.array(bins, np.uint8)

    def _boost(self, train: Problem, held_out: Problem, rng: np.random.Generator, check: Callable[[], None]) -> int:
        """Fill in one tree after another. Returns how many of them give the least held-out loss."""
        from ...kernels.fitting.boosting import add_trees

        bins = self._bin(train.x)
        values = np.tile(self._offset, (len(train), 1))
        held_out_bins = self._bin(held_out.x)
        held_out_values = np.tile(self._offset, (len(held_out), 1))
        first_losses = held_out.row_losses(held_out_values)
        least_loss = first_losses.sum()
        least_gain = _LEAST_GAIN * np.median(first_losses) * len(held_out)
        n_useful = 0
        for tree in range(len(self._cuts)):
            check()
            residuals, curvature = train.model.loss.newton_step(values, train.y)
            self._choose_cuts(tree, train, bins, residuals, rng)
            self._leaf_values[tree] = _leaf_steps(train, bins, self._cuts[tree], residuals, curvature)

            newest = slice(tree, tree + 1)
            add_trees(bins, self._cuts[newest], self._leaf_values[newest], values)
            add_trees(held_out_bins, self._cuts[newest], self._leaf_values[newest], held_out_values)
            loss = held_out.row_losses(held_out_values).sum()
            if loss < least_loss - least_gain:
                least_loss = loss
                n_useful = tree + 1
            if tree > n_useful * _PATIENCE_FACTOR + _PATIENCE:
                break
        return n_useful

    def _choose_cuts(
        self, tree: int, train: Problem, bins: np.ndarray, residuals: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Set the tree's cuts to fit `residuals` (rows, outputs) on a random part of the rows and columns."""
        from ...kernels.fitting.boosting import choose_cuts

        weight = np.where(rng.random(len(train)) < _SAMPLED, train.weight, 0)
        # Many outputs choose their cuts by one random mix of them.
        n_outputs = residuals.shape[1]
        residual = residuals[:, 0] if n_outputs == 1 else residuals @ rng.normal(size=n_outputs)
        n_bins = np.where(rng.random(train.n_features) < self._column_share, self._n_bins, 0)  # 0 skips a column
        weighted_residual = (residual * weight).astype(np.float32)
        choose_cuts(bins, n_bins, weighted_residual, weight.astype(np.float32), _RIDGE, self._cuts[tree], self.gains)


def _first_values(train: Problem) -> np.ndarray:
    """(outputs,): the best constant."""
    loss = train.model.loss
    if loss.has_classes:
        return np.log(train.weight @ train.y / train.mass + _LEAST_PROBABILITY)
    return loss.best_shift(np.zeros_like(train.y), train.y, train.weight)


def _leaf_steps(
    train: Problem, bins: np.ndarray, cuts: np.ndarray, residuals: np.ndarray, curvature: np.ndarray
) -> np.ndarray:
    """(leaves, outputs): for each leaf of one tree, a shrunken Newton step. The last two are (rows, outputs)."""
    from ...kernels.fitting.boosting import find_cells
    from ...kernels.fitting.sums import leaf_sums

    leaf = np.empty(len(train), np.uint8)
    find_cells(bins, cuts, leaf)
    terms = np.hstack([residuals, curvature])
    sums = leaf_sums(train.x, 0, terms, train.weight, leaf.astype(np.int64), 2 ** len(cuts))[:, 0, 1:]
    residual_sums, curvature_sums = np.hsplit(sums, 2)
    loss = train.model.loss
    ridge = _LOGIT_RIDGE if loss.has_classes else _RIDGE * curvature_sums.sum(axis=0) / train.mass
    steps = _RATE * residual_sums / (curvature_sums + ridge)
    return steps.clip(-_LARGEST_LOG_STEP, _LARGEST_LOG_STEP) if loss.link == "exp" else steps


def _bin_edges(column: np.ndarray, n_bins: int) -> np.ndarray:
    """Midpoints between distinct values: all of them, if they are few.

    Else half lie at quantiles of the rows, and half at quantiles of the distinct values, which keeps the tails apart.
    Outliers, which were clipped to one value at either end, get a bin of their own however few they are.
    """
    values, counts = np.unique(column, return_counts=True)
    gaps = np.arange(len(values) - 1)  # gap i lies between the values i and i + 1
    if len(values) > n_bins:
        half = n_bins // 2
        quantiles = np.quantile(column, (np.arange(half) + 0.5) / half, method="lower")
        by_rows = np.searchsorted(values, quantiles)
        by_values = (np.linspace(0, 1, half + 1)[1:-1] * len(gaps)).astype(int)
        for end in (0, -1):
            if counts[end] >= _LEAST_OUTLIERS and np.diff(values)[end] > _OUTLIER_GAP * np.ptp(values):
                by_values[end] = gaps[end]
        gaps = np.union1d(by_rows, by_values).clip(max=gaps[-1])
    return (values[gaps] + values[gaps + 1]) / 2
