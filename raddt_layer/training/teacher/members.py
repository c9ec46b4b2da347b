"""Two kinds of the teacher's members: soft trees, and linear models. The boosted trees are in `boosting.py`."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...trees.leaf_fits import LeafModel
from ...trees.problem import Problem
from ...trees.splits import Splits
from ..descent.annealing import MemoryDescent
from ..descent.coordinates import Coordinates
from ..search.starts import grow

_ALPHA = 1.2  # never raised: the tree is not going to be hardened, and a soft one is smoother
_MOST_SLOPES = 64  # of a leaf, features × outputs. Beyond that the leaves are constant, which is much cheaper.

# Training comes in cycles, each with twice the steps of the one before.
_FIRST_CYCLE = 25
_LONGEST_CYCLE = (100, 1600)  # the least and the most that the limit below may come to
_WORK_PER_ROW = 500  # steps of the longest cycle × parameters: a small table is fitted quickly, however wide
_OVERFITTED = 1.03  # a held-out loss this many times the least is taken for overfitting, not noise
_NEGLIGIBLE_LOSS = 1e-5  # for each row

# The linear model.
_RIDGES = (3000.0, 500.0, 80.0, 10.0, 1.0)  # in rows of curvature 1
_INTERCEPT = 10.0  # its column in the design: large, so that the ridge hardly holds it back


class SoftTree:
    """It predicts the blend of its leaves, and is trained on that blend's loss. Calling it gives values.

    It learns from `train` until the loss on `held_out` stops falling.
    `check` is called often, and raises to stop the fit. With `whiten`, the tree is trained on decorrelated features.
    """

    def __init__(
        self, train: Problem, held_out: Problem, rng: np.random.Generator, check: Callable[[], None], whiten: bool
    ) -> None:
        linear = train.n_features * train.y.shape[1] <= _MOST_SLOPES
        self._coordinates = Coordinates(replace(train, model=LeafModel(train.model.loss, linear)), whiten)
        problem = self._coordinates.problem
        start = grow(Splits.leaf(problem.n_features), problem, _depth(train), "guided", rng)
        self._descent = MemoryDescent(self._coordinates, start, rng, check, blended=True)
        self._train(len(train), held_out)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        coordinates = self._coordinates
        values = self._descent.blend((x - coordinates.center) @ coordinates.basis, _ALPHA)
        return values * coordinates.y_variance**0.5 + coordinates.y_center

    def _train(self, n_rows: int, held_out: Problem) -> None:
        """Run ever longer cycles, and keep the parameters with the least held-out loss."""
        best_parameters = self._descent.parameters
        least_loss = np.inf
        n_parameters = sum(array.size for array in best_parameters)
        most_steps = np.clip(_WORK_PER_ROW * n_rows / n_parameters, *_LONGEST_CYCLE)
        steps = _FIRST_CYCLE
        while steps <= most_steps and least_loss > _NEGLIGIBLE_LOSS * held_out.weight.sum():
            self._descent.run(_ALPHA, steps)
            loss = held_out.row_losses(self(held_out.x)).sum()
            if loss < least_loss:
                least_loss = loss
                best_parameters = self._descent.parameters.copy()
            elif loss > _OVERFITTED * least_loss:
                break
            steps *= 2
        self._descent.parameters = best_parameters


def _depth(train: Problem) -> int:
    """More outputs, such as classes, need more leaves. But there are at least 8 rows for each leaf."""
    n_outputs = train.y.shape[1]
    if n_outputs <= 4:
        wanted = 5
    elif n_outputs <= 16:
        wanted = 6
    else:
        wanted = 7
    supported = int(np.log2(len(train) / 8))
    return min(wanted, max(supported, 1))


class LinearModel:
    """Ridge or logistic regression on `train`, with the ridge that is best on `held_out`. Calling it gives values.

    On a small or noisy table, little predicts better.
    """

    def __init__(self, train: Problem, held_out: Problem, rng: np.random.Generator, check: Callable[[], None]) -> None:
        loss = train.model.loss
        self._center = train.weight @ train.x / train.mass
        mean = train.weight @ train.y / train.mass
        self._bias = loss.best_constant(mean[None], np.full((1, 1), train.mass))[0]
        design = self._design(train.x)
        least_loss = np.inf
        for ridge in _RIDGES:
            check()
            coefficients = loss.fit_leaf(design, train.y, train.weight, self._bias, ridge * loss.curvature)
            held_out_loss = held_out.row_losses(self._bias + self._design(held_out.x) @ coefficients).sum()
            if held_out_loss >= least_loss:
                break
            least_loss = held_out_loss
            self._coefficients = coefficients

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self._bias + self._design(x) @ self._coefficients

    def _design(self, x: np.ndarray) -> np.ndarray:
        return np.column_stack([np.full(len(x), _INTERCEPT), x - self._center])
