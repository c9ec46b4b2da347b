"""The kinds of the teacher's members: soft trees, linear models and boosted trees."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...kernels.fitting.boosting import BINS, add_trees, choose_cuts
from ...kernels.fitting.sums import leaf_sums
from ...kernels.layout import Parameters
from ...trees.leaf_fits import LeafModel
from ...trees.problem import Problem
from ...trees.search import Check
from ...trees.splits import Splits
from ..descent.descent import Coordinates, MemoryDescent
from ..search.starts import Annealing

_ALPHA = 1.2  # never raised: the tree is not going to be hardened, and a soft one is smoother
_MOST_SLOPES = 64  # of a leaf, features × outputs. Beyond that the leaves are constant, which is much cheaper.
_ROWS_PER_SOFT_LEAF = 8  # at the least

# Training comes in cycles, each with twice the steps of the one before.
_FIRST_CYCLE = 25
_LONGEST_CYCLE = (100, 1600)  # the least and the most that the limit below may come to
_WORK_PER_ROW = 500  # steps of the longest cycle × parameters: a small table is fitted quickly, however wide
_OVERFITTED = 1.03  # a held-out loss this many times the least is taken for overfitting, not noise
_NEGLIGIBLE_LOSS = 1e-5  # for each row

# The linear model.
_RIDGES = (3000.0, 500.0, 80.0, 10.0, 1.0)  # in rows of curvature 1
_INTERCEPT = 10.0  # its column in the design: large, so that the ridge hardly holds it back

# Boosting.
_RATE = 0.2  # the share of each tree's correction that is taken: a high one, so that few rounds are needed
_SAMPLED = 0.7  # the share of rows, and of columns, on which a tree's cuts are chosen
_MAX_COLUMNS = 32  # for one tree, which bounds its time on a wide table
_BINNING_ROWS = 20_000
_LEAST_OUTLIERS = 3  # that are worth a bin
_OUTLIER_GAP = 0.1  # of a column's range: about so far do they lie from the rest on the teacher's log scale

_ROWS_PER_BOOSTED_LEAF = 16
_DEPTHS = (2, 7)  # the kernels hold a leaf's number in a byte
_ROWS_PER_ROUND = 4
_ROUNDS = (400, 600)

# Added to a leaf's curvature, to shrink the leaves with few rows.
_RIDGE = 3.0  # rows
_LOGIT_RIDGE = 1.0  # a row adds at most 1/4 to the curvature of a logit
_LARGEST_LOG_STEP = 0.5  # Newton's step overshoots where a count is far above its prediction
_LEAST_PROBABILITY = 1e-3  # keeps the first logits finite

# Boosting stops when this many rounds, and a tenth of the useful ones, have not lowered the held-out loss.
_PATIENCE = 25
_PATIENCE_FACTOR = 1.1
_LEAST_GAIN = 1e-5  # of a usual row's first loss, for each row

Member = Callable[[np.ndarray], np.ndarray]  # from features (rows, columns) to values (rows, outputs)


def soft_tree(train: Problem, held_out: Problem, rng: np.random.Generator, check: Check, whiten: bool) -> Member:
    """It predicts the blend of its leaves, and is trained on that blend's loss until that on `held_out` stops falling.

    With `whiten`, the tree is trained on decorrelated features.
    """
    n_outputs = train.y.shape[1]
    model = LeafModel(train.model.loss, linear=train.n_features * n_outputs <= _MOST_SLOPES)
    coordinates = Coordinates(replace(train, model=model), whiten)
    wanted_depth = 5 + (n_outputs > 4) + (n_outputs > 16)  # more outputs, such as classes, need more leaves
    depth = min(wanted_depth, max(int(np.log2(len(train) / _ROWS_PER_SOFT_LEAF)), 1))
    start = Annealing(coordinates, rng, check).extended(Splits.leaf(train.n_features), depth, "guided")
    descent = MemoryDescent(coordinates, start, rng, check, blended=True)

    def predict(x: np.ndarray) -> np.ndarray:
        values = descent.blend((x - coordinates.center) @ coordinates.basis, _ALPHA)
        return values * coordinates.y_variance**0.5 + coordinates.y_center

    best, least_loss = descent.parameters, np.inf
    most_steps = np.clip(_WORK_PER_ROW * len(train) / best.size, *_LONGEST_CYCLE)
    steps = _FIRST_CYCLE
    while steps <= most_steps and least_loss > _NEGLIGIBLE_LOSS * held_out.mass:
        descent.run(_ALPHA, steps)
        loss = held_out.row_losses(predict(held_out.x)).sum()
        if loss < least_loss:
            best, least_loss = Parameters(*map(np.copy, descent.parameters)), loss
        elif loss > _OVERFITTED * least_loss:
            break
        steps *= 2
    descent.parameters = best
    return predict


def linear_model(train: Problem, held_out: Problem, _rng: np.random.Generator, check: Check) -> Member:
    """Ridge or logistic regression, with the ridge that is best on `held_out`. Little beats it on small tables."""
    loss = train.model.loss
    center = train.weight @ train.x / train.mass
    bias = loss.best_constant((train.weight @ train.y / train.mass)[None], np.full((1, 1), train.mass))[0]

    def design(x: np.ndarray) -> np.ndarray:
        return np.column_stack([np.full(len(x), _INTERCEPT), x - center])

    least_loss = np.inf
    for ridge in _RIDGES:
        check()
        coefficients = loss.fit_leaf(design(train.x), train.y, train.weight, bias, ridge * loss.curvature)
        held_out_loss = held_out.row_losses(bias + design(held_out.x) @ coefficients).sum()
        if held_out_loss >= least_loss:
            break
        best, least_loss = coefficients, held_out_loss
    return lambda x: bias + design(x) @ best


class Booster:
    """Gradient boosting. It ranks the columns, and covers what soft oblique trees fit badly: steps along axes.

    Each round adds a small axis-aligned tree that corrects the ones before, until the loss on `held_out` stops falling.
    To rank the columns, a few `ranking_rounds` are enough, and their trees see most of the columns.
    """

    def __init__(
        self, train: Problem, held_out: Problem, rng: np.random.Generator, check: Check, ranking_rounds: int = 0
    ) -> None:
        loss, n_outputs = train.model.loss, train.y.shape[1]
        rounds = ranking_rounds or int(np.clip(len(train) / _ROWS_PER_ROUND, *_ROUNDS))
        depth = int(np.clip(np.log2(len(train) / _ROWS_PER_BOOSTED_LEAF), *_DEPTHS))
        column_share = _SAMPLED if ranking_rounds else min(_SAMPLED, _MAX_COLUMNS / train.n_features)
        self.gains = np.zeros(train.n_features)  # how much the cuts on each column have lowered the error
        self._edges = [_bin_edges(column, BINS) for column in train.sample(_BINNING_ROWS, rng).x.T]
        if loss.has_classes:
            self._offset = np.log(train.weight @ train.y / train.mass + _LEAST_PROBABILITY)
        else:
            self._offset = loss.best_shift(np.zeros_like(train.y), train.y, train.weight)

        n_bins = np.array([len(edges) + 1 for edges in self._edges])
        (bins, values), (held_out_bins, held_out_values) = self._start(train.x), self._start(held_out.x)
        cuts, leaf_values = np.zeros((rounds, depth, 2), np.int64), np.zeros((rounds, 2**depth, n_outputs))
        first_losses = held_out.row_losses(held_out_values)
        least_loss, n_useful = first_losses.sum(), 0
        least_gain = _LEAST_GAIN * np.median(first_losses) * len(held_out)
        for tree in range(rounds):
            check()
            # The cuts fit a random part of the rows and the columns, and of many outputs one random mix.
            residuals, curvature = loss.newton_step(values, train.y)
            weight = np.where(rng.random(len(train)) < _SAMPLED, train.weight, 0)
            residual = residuals[:, 0] if n_outputs == 1 else residuals @ rng.normal(size=n_outputs)
            usable_bins = np.where(rng.random(train.n_features) < column_share, n_bins, 0)
            weighted = (residual * weight).astype(np.float32)
            leaf = choose_cuts(bins, usable_bins, weighted, weight.astype(np.float32), _RIDGE, cuts[tree], self.gains)
            leaf_values[tree] = _leaf_steps(train, leaf.astype(np.int64), 2**depth, residuals, curvature)

            newest = cuts[tree : tree + 1], leaf_values[tree : tree + 1]
            add_trees(bins, *newest, values)
            add_trees(held_out_bins, *newest, held_out_values)
            held_out_loss = held_out.row_losses(held_out_values).sum()
            if held_out_loss < least_loss - least_gain:
                least_loss, n_useful = held_out_loss, tree + 1
            if tree > n_useful * _PATIENCE_FACTOR + _PATIENCE:
                break
        self._trees = cuts[:n_useful], leaf_values[:n_useful]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        bins, values = self._start(x)
        add_trees(bins, *self._trees, values)
        return values

    def _start(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each entry's bin as a byte, (columns, rows); and the values before the first tree, (rows, outputs)."""
        bins = [np.searchsorted(edges, column) for edges, column in zip(self._edges, x.T, strict=True)]
        return np.array(bins, np.uint8), np.tile(self._offset, (len(x), 1))


def _leaf_steps(
    train: Problem, leaf: np.ndarray, n_leaves: int, residuals: np.ndarray, curvature: np.ndarray
) -> np.ndarray:
    """(leaves, outputs): for each leaf of one tree, a shrunken Newton step. The last two are (rows, outputs)."""
    terms = np.concatenate([residuals, curvature], axis=1)
    sums = leaf_sums(train.x, 0, terms, train.weight, leaf, n_leaves)[:, 0, 1:]
    residual_sums, curvature_sums = sums[:, : residuals.shape[1]], sums[:, residuals.shape[1] :]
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
