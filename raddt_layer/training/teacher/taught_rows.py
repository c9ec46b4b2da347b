"""The rows from which a tree learns to predict new data: the real ones, and many more that a teacher labels."""

from dataclasses import replace

import numpy as np

from ..data.problem import Problem
from ..runner import Runner
from .mixing import mix_rows, restore_levels
from .screening import best_teacher

MIN_ROWS = 10  # fewer cannot be dealt into folds that say anything

# The number of mixed rows at an effort of 1. More of them bring the tree nearer to its teacher, and take longer.
_MIXED_PER_REAL_ROW = 30
_LEAST_MIXED_ROWS = 3000
_MOST_MIXED_ROWS = 60_000
_MOST_MIXED_CELLS = 4_000_000  # rows × (columns + outputs)
_ROWS_BEYOND_CELLS = 1000  # which even the widest table gets
_LEAST_EFFORT = 0.1
_MOST_GROWTH = 10  # of those limits with effort: passes over the rows cannot be cut short, and they must fit in memory
_TRAINING_PER_HELD_OUT_ROW = 5

# The parts of the tolerance. A larger one trades accuracy for a smaller tree.
_SHARE_OF_TEACHERS_ERROR = 0.02
_TOLERANCE_PER_OUTPUT = 2e-4  # of the variance of a standardised target
_TOLERANCE_WITH_CLASSES = 4e-3  # nats for each row
_TOTAL_TOLERANCE_WITH_CLASSES = 5  # nats for all real rows together, which matters when they are few
_NEGLIGIBLE_PARTS = 100  # this many negligible losses add up to the tolerance

# What bounds the depth. Linear leaves need fewer levels, and logistic ones are slow to fit.
_ROWS_PER_CONSTANT_LEAF = 15
_ROWS_PER_COEFFICIENT = 5
_CONSTANT_DEPTHS = (2, 12)
_LINEAR_DEPTHS = (1, 8)
_LOGISTIC_DEPTHS = (1, 4)


class TaughtRows:
    """Fits a `Teacher` to the `real` rows, mixes new rows from them, and lets it label those.

    Attributes:
        columns: the columns of the real problem that are relevant. `problem` and `held_out` have only these.
        problem: the real rows, followed by mixed ones.
        held_out: further mixed rows, on which to prune.
        tolerance: a rise in the mean loss that is too small to matter, given the teacher's own error.
    """

    def __init__(self, real: Problem, effort: float, runner: Runner, rng: np.random.Generator) -> None:
        teacher = best_teacher(real, runner, rng)
        self.columns = teacher.columns
        self.tolerance = _SHARE_OF_TEACHERS_ERROR * teacher.error + _least_tolerance(real)

        real = real.narrowed(self.columns)
        x = real.x
        n_train = _n_mixed_rows(len(x), x.shape[1] + real.y.shape[1], effort)
        n_held_out = n_train // _TRAINING_PER_HELD_OUT_ROW
        mixed_x, source = mix_rows(x, n_train + n_held_out, rng, runner.check)
        if real.categories is not None:
            restore_levels(mixed_x, x[source], real.categories.groups())
        mixed = replace(real, x=mixed_x, y=teacher(mixed_x), weight=real.weight[source])

        self.held_out = mixed.subset(np.arange(n_train, len(mixed)))
        self.problem = replace(
            real,
            x=np.concatenate([x, mixed.x[:n_train]]),
            y=np.concatenate([real.y, mixed.y[:n_train]]),
            weight=np.concatenate([real.weight, mixed.weight[:n_train]]),
        )

    @property
    def depth(self) -> int:
        """As deep as the rows can support."""
        problem = self.problem
        if problem.model.linear:
            n_leaves = len(problem) / _ROWS_PER_COEFFICIENT / (problem.n_features + 1)
            depths = _LINEAR_DEPTHS if problem.model.loss.fits_by_sums(linear=True) else _LOGISTIC_DEPTHS
        else:
            n_leaves = len(problem) / _ROWS_PER_CONSTANT_LEAF
            depths = _CONSTANT_DEPTHS
        return int(np.clip(np.log2(n_leaves), *depths))

    @property
    def negligible_loss(self) -> float:
        """A subtree whose summed loss is below this would only be pruned again."""
        return self.tolerance / _NEGLIGIBLE_PARTS * float(self.problem.weight.sum())


def _n_mixed_rows(n_real_rows: int, cells_per_row: int, effort: float) -> int:
    wanted = max(_MIXED_PER_REAL_ROW * n_real_rows, _LEAST_MIXED_ROWS)
    limit = min(_MOST_MIXED_ROWS, _MOST_MIXED_CELLS // cells_per_row + _ROWS_BEYOND_CELLS)
    at_this_effort = int(min(wanted, limit) * max(effort, _LEAST_EFFORT))
    return min(at_this_effort, _MOST_GROWTH * limit)


def _least_tolerance(real: Problem) -> float:
    """The tolerance under a perfect teacher."""
    if real.model.loss.has_classes:
        return _TOLERANCE_WITH_CLASSES + _TOTAL_TOLERANCE_WITH_CLASSES / len(real)
    return _TOLERANCE_PER_OUTPUT * real.y.shape[1]
