"""The rows from which a tree learns to predict new data: the real ones, and many more that a teacher labels."""

import math
from dataclasses import replace

import numpy as np

from ...losses import SquaredError
from ...trees.leaf_fits import LeafModel
from ...trees.problem import Problem
from ...trees.search import Check
from ..options import Options
from ..runner import Runner
from .coding import Coding, coded_problem, with_scores
from .ensemble import deal_folds
from .screening import best_teacher

MIN_ROWS = 10  # fewer cannot be dealt into folds that say anything

# The number of mixed rows at an effort of 1. More of them bring the tree nearer to its teacher, and take longer.
_MIXED_PER_REAL_ROW = 45
_LEAST_MIXED_ROWS = 3000
_MOST_MIXED_ROWS = 60_000
_MOST_MIXED_CELLS = 4_000_000  # rows × (columns + outputs)
_ROWS_BEYOND_CELLS = 1000  # which even the widest table gets
_LEAST_EFFORT = 0.1
_MOST_GROWTH = 10  # of those limits with effort: passes over the rows cannot be cut short, and they must fit in memory
_TRAINING_PER_HELD_OUT_ROW = 5
_NEIGHBOURS_LEVELS = 0.3  # the chance that a mixed row takes a category from its neighbour

_NEIGHBOURS = 2  # toward which a row is moved
# Neighbours are sought in a random block of rows. That is cheap, and gives a row other neighbours each time.
_MOST_BLOCK_ROWS = 512
_LEAST_BLOCKS = 4  # a block has at most one in this many of the rows

# A row moves by a normally distributed share of the way to a neighbour. Negative shares reach past the real rows.
_STEP_MEAN = 0.1
_STEP_SPREAD = 0.5

# A *crossed* row takes this share of its values from a neighbour. That invents no value, but breaks linear relations.
_NEIGHBOURS_VALUES = 0.4

_FEW_VALUES = 32  # a column with no more is taken to be discrete

# These two hold for a teacher that is all boosted trees, and fall with the share of those.
_CROSSED_ROWS = 0.5
_REAL_ROWS_WEIGHT = 0.4  # of the mixed rows' together

# The parts of the tolerance. A larger one trades accuracy for a smaller tree.
_TOLERATED_SHARE = 0.005  # of the teacher's error, or of what it explains if that is less
_TOLERANCE_PER_OUTPUT = 2e-4  # of the variance of a standardised target
_TOLERANCE_WITH_CLASSES = 5e-4  # nats for each row
_TOTAL_TOLERANCE_WITH_CLASSES = 0.5  # nats for all real rows together, which matters when they are few
_NEGLIGIBLE_PARTS = 100  # this many negligible losses add up to the tolerance

# Estimating a weight from n rows adds about 1 / n of the noise to the error. The teacher has removed some of that.
_PRICE_OF_A_WEIGHT = 0.3
_LEAST_ERROR = 1e-12

_LEAST_PROBABILITY = 1e-3  # keeps the log-odds finite

# What bounds the depth. Linear leaves need fewer levels, and logistic ones are slow to fit.
_ROWS_PER_CONSTANT_LEAF = 15
_ROWS_PER_COEFFICIENT = 5
_CONSTANT_DEPTHS = (2, 12)
_LINEAR_DEPTHS = (1, 8)
_LOGISTIC_DEPTHS = (1, 4)


class TaughtRows:
    """Fits a `Teacher` to the `real` rows, mixes new rows from them, and lets it label those.

    The tree gets the scores of `coding.py`, unless `init` or a limit on its splits needs the one-hot features.

    Attributes:
        coding: from the real problem's features to the relevant ones, which the rows here have.
        real: the real rows.
        problem: the real rows, followed by mixed ones.
        held_out: further mixed rows, on which to prune.
        has_log_odds: whether the target of those two is the log-odds of the second of two classes.
        tolerance: a rise in the mean loss that is too small to matter, given the teacher's own error.
        negligible_loss: a subtree whose summed loss is below this would only be pruned again.
        price: what a weight of the tree must gain in the mean loss.
        fitted, out_of_fold: (real rows, outputs), the teacher's prediction; and that of the members that did not see
            the row, or NaN if all did.
    """

    def __init__(self, real: Problem, options: Options, runner: Runner, rng: np.random.Generator) -> None:
        fold_of_row = deal_folds(real, rng)
        teachers_coding, out_of_fold_x = with_scores(real, fold_of_row)
        teacher = best_teacher(coded_problem(real, teachers_coding, out_of_fold_x), fold_of_row, runner, rng)
        teachers_coding = teachers_coding.take(teacher.columns)
        teachers_x = teachers_coding.encode(real.x)
        self.fitted = teacher(teachers_x)
        self.out_of_fold = teacher.out_of_fold(out_of_fold_x[:, teacher.columns], fold_of_row)
        if options.init is not None or real.split_features is not None:
            plain = Coding.plain(real)
            features = np.flatnonzero(np.isin(plain.column, teachers_coding.column))
            self.coding = plain.take(features)
            self.real = real.narrowed(features)
        else:
            self.coding = teachers_coding
            self.real = coded_problem(real, teachers_coding, teachers_x)

        n_train = _n_mixed_rows(len(real), self.real.n_features + real.y.shape[1], options.effort)
        n_mixed = n_train + n_train // _TRAINING_PER_HELD_OUT_ROW
        x, source, neighbour = mix_rows(teachers_x, n_mixed, _CROSSED_ROWS * teacher.boosted_share, rng, runner.check)
        trees_x = self.real.x[source]
        trees_x[:, self.coding.is_number] = x[:, teachers_coding.is_number]
        for column in np.unique(self.coding.column[~self.coding.is_number]):  # levels cannot be blended, only copied
            donor = np.where(rng.random(n_mixed) < _NEIGHBOURS_LEVELS, neighbour, source)
            _copy_levels(x, teachers_x, teachers_coding, column, donor)
            _copy_levels(trees_x, self.real.x, self.coding, column, donor)
        mixed = replace(self.real, x=trees_x, y=teacher(x), weight=self.real.weight[source])

        signal = _signal(mixed)
        self.tolerance = _TOLERATED_SHARE * min(teacher.error, signal) + _least_tolerance(real)
        self.price = _PRICE_OF_A_WEIGHT * max(teacher.error, _LEAST_ERROR) / len(real)

        # Held-out rows have shown how noisy the targets are, and how far the table is made of steps. With steps, rows
        # between the real ones mislead, so the real ones count for more. With noise, their targets are the teacher's.
        reliability = signal / (signal + teacher.error + _LEAST_ERROR)
        targets = self.fitted + reliability * (real.y - self.fitted)
        boost = max(_REAL_ROWS_WEIGHT * teacher.boosted_share * n_train / len(real), 1)
        self.problem = replace(self.real, y=targets, weight=boost * real.weight).joined(mixed.subset(slice(n_train)))
        self.held_out = mixed.subset(np.arange(n_train, n_mixed))

        self.has_log_odds = real.model.linear and real.model.loss.has_classes and real.y.shape[1] == 2
        if self.has_log_odds:
            self._turn_to_log_odds()
        self.negligible_loss = self.tolerance / _NEGLIGIBLE_PARTS * self.problem.mass

    @property
    def depth(self) -> int:
        """As deep as the rows can support."""
        problem = self.problem
        if problem.model.linear:
            n_leaves = len(problem) / _ROWS_PER_COEFFICIENT / (problem.n_features + 1)
            depths = _LINEAR_DEPTHS if problem.model.fits_by_sums else _LOGISTIC_DEPTHS
        else:
            n_leaves = len(problem) / _ROWS_PER_CONSTANT_LEAF
            depths = _CONSTANT_DEPTHS
        return int(np.clip(np.log2(n_leaves), *depths))

    def _turn_to_log_odds(self) -> None:
        """Logistic leaves are slow to fit. Least squares on the teacher's log-odds is quick, and nearly the same.

        A row's weight is the curvature of its log loss at a probability of a half. It falls off more slowly than that
        curvature does, so that a large error on a row that seems certain is not free.
        """

        def converted(rows: Problem) -> Problem:
            probabilities = rows.y.clip(_LEAST_PROBABILITY)
            log_odds = np.log(probabilities[:, 1:] / probabilities[:, :1])
            weight = rows.weight * np.sqrt(probabilities.prod(axis=1)) / 4 / mean_weight
            return replace(rows, y=log_odds, weight=weight, model=rows.model._replace(loss=SquaredError()))

        mean_weight = np.sqrt(self.problem.y.clip(_LEAST_PROBABILITY).prod(axis=1)).mean() / 4
        self.problem.y[: len(self.real)] = self.fitted  # the log-odds of a real label would be infinite
        self.problem = converted(self.problem)
        self.held_out = converted(self.held_out)
        self.tolerance /= mean_weight
        self.price /= mean_weight


def _n_mixed_rows(n_real_rows: int, cells_per_row: int, effort: float) -> int:
    wanted = max(_MIXED_PER_REAL_ROW * n_real_rows, _LEAST_MIXED_ROWS)
    limit = min(_MOST_MIXED_ROWS, _MOST_MIXED_CELLS // cells_per_row + _ROWS_BEYOND_CELLS)
    at_this_effort = int(min(wanted, limit) * max(effort, _LEAST_EFFORT))
    return min(at_this_effort, _MOST_GROWTH * limit)


def mix_rows(
    x: np.ndarray, n_rows: int, crossed_share: float, rng: np.random.Generator, check: Check = lambda: None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows of `x` that were moved toward or away from near neighbours, or crossed with them.

    Moving whole rows keeps linear relations between columns. Columns stay in their range, and those with few distinct
    values keep to these. Returns the mixed rows, the real row that each came from, and a real row near that one.
    """
    block_rows = min(_MOST_BLOCK_ROWS, max(len(x) // _LEAST_BLOCKS, _NEIGHBOURS + 1))
    blocks = []
    for _ in range(math.ceil(n_rows / block_rows)):
        check()
        source = rng.choice(len(x), block_rows, replace=False)
        block, nearest = _mix_block(x[source], crossed_share, rng)
        blocks.append((block, source, source[nearest]))
    mixed, source, neighbour = (np.concatenate(parts)[:n_rows] for parts in zip(*blocks, strict=True))
    mixed = mixed.clip(x.min(axis=0), x.max(axis=0))
    for column, values in zip(mixed.T, map(np.unique, x.T), strict=True):
        if len(values) <= _FEW_VALUES:
            column[:] = values[np.searchsorted((values[1:] + values[:-1]) / 2, column)]
    return mixed, source, neighbour


def _mix_block(block: np.ndarray, crossed_share: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The mixed rows, and the last neighbour of each."""
    # Squared distances, less each row's own squared length, which does not change its nearest.
    points = block.astype(np.float32)
    distances = (points**2).sum(axis=1) - 2 * points @ points.T
    np.fill_diagonal(distances, np.inf)
    mixed = block.copy()
    for _ in range(_NEIGHBOURS):
        nearest = distances.argmin(axis=1)
        distances[np.arange(len(block)), nearest] = np.inf
        mixed += rng.normal(_STEP_MEAN, _STEP_SPREAD, (len(block), 1)) * (block[nearest] - block)
    crossed = np.where(rng.random(block.shape) < _NEIGHBOURS_VALUES, block[nearest], block)
    mixed = np.where(rng.random((len(block), 1)) < crossed_share, crossed, mixed)
    return mixed, nearest


def _copy_levels(mixed: np.ndarray, real: np.ndarray, coding: Coding, column: int, donor: np.ndarray) -> None:
    """In place, each mixed row gets this category's features from its donor among the real rows."""
    features = np.flatnonzero((coding.column == column) & ~coding.is_number)
    mixed[:, features] = real[:, features][donor]


def _signal(mixed: Problem) -> float:
    """The mean loss that the teacher saves a tree of one constant leaf."""
    constant = replace(mixed, model=LeafModel(mixed.model.loss, linear=False))
    leaf = np.zeros(len(mixed), np.int64)
    loss = float(constant.leaf_losses(constant.values(constant.fit_leaves(leaf, 1), leaf)).sum())
    entropy = float(mixed.weight @ mixed.model.loss.least_value(mixed.y))  # of soft labels, which no tree removes
    return max(loss - entropy, 0.0) / mixed.mass


def _least_tolerance(real: Problem) -> float:
    """The tolerance under a perfect teacher."""
    if real.model.loss.has_classes:
        entropy = real.model.loss.least_value(real.weight[None] @ real.y / real.mass).item()
        per_row = min(_TOLERANCE_WITH_CLASSES, _TOLERATED_SHARE * entropy)  # a rare class has few nats in all
        return per_row + _TOTAL_TOLERANCE_WITH_CLASSES / len(real)
    return _TOLERANCE_PER_OUTPUT * real.y.shape[1]
