"""A linear model as a member of the teacher. On a small or noisy table, little predicts better."""

from collections.abc import Callable

import numpy as np

from ..data.problem import Problem

_RIDGES = (3000.0, 500.0, 80.0, 10.0, 1.0)  # in rows of curvature 1
_INTERCEPT = 10.0  # its column in the design: large, so that the ridge hardly holds it back


class LinearModel:
    """Ridge or logistic regression on `train`, with the ridge that is best on `held_out`. Calling it gives values."""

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
