"""Coordinates in which gradient descent is well conditioned: for a subtree's rows, or for each split's own."""

from dataclasses import replace

import numpy as np

from ...kernels.fitting.descent import change_basis
from ...kernels.layout import Parameters, pad
from ...trees.problem import Problem
from ...trees.splits import Splits

_CONSTANT_VARIANCE = 1e-14  # a column that varies less is not scaled, for that would only magnify rounding errors
_MIN_RELATIVE_VARIANCE = 1e-10  # of the largest. Directions with less come from collinear columns, and are dropped.
_VARIANCE_FLOOR = 1e-3  # of the scaled features. It limits how far the thin directions of a node's rows are stretched.


class Coordinates:
    """A problem's rows, centred and whitened, with weights of mean 1. A target without classes is standardised.

    Whitening mixes the columns, so where splits are to be sparse they are only scaled.

    Attributes:
        problem: the rows in these coordinates: `(x - center) @ basis` and `(y - y_center) / √y_variance`.
        basis: (features, directions).
        axes: (features, directions). Row j is the split along the original column j, in these coordinates.
    """

    def __init__(self, problem: Problem, whiten: bool = True) -> None:
        share = problem.weight / problem.weight.sum()
        self.center = share @ problem.x
        x = problem.x - self.center
        if whiten and not problem.sparse:
            variances, directions = np.linalg.eigh((x.T * share) @ x)
            largest = variances[-1]  # which rounding can make negative. Its direction always stays.
            varying = variances >= min(_MIN_RELATIVE_VARIANCE * largest, largest)
            variances, directions = variances[varying].clip(1e-20), directions[:, varying]
        else:
            variances, directions = share @ x**2, np.eye(x.shape[1])
            variances[variances < _CONSTANT_VARIANCE] = 1
        self.basis = directions / np.sqrt(variances)
        self.axes = directions * np.sqrt(variances)

        if problem.model.loss.has_classes:
            self.y_center = np.zeros(problem.y.shape[1])
            self.y_variance = 1.0
        else:
            self.y_center = share @ problem.y
            self.y_variance = max(float(share @ ((problem.y - self.y_center) ** 2).sum(axis=1)), 1e-30)
        y = (problem.y - self.y_center) / self.y_variance**0.5

        self.problem = replace(problem, x=x @ self.basis, y=y, weight=share * len(share))

    def inward(self, splits: Splits) -> Splits:
        """The same planes, from the original coordinates into these."""
        return Splits(splits.children, splits.weight @ self.axes, splits.threshold - splits.weight @ self.center)

    def outward(self, splits: Splits) -> Splits:
        """The inverse of `inward`."""
        weight = splits.weight @ self.basis.T
        return Splits(splits.children, weight, splits.threshold + weight @ self.center)


class SplitWhitening:
    """Coordinates of its own for each split, in which the rows that reach it are uncorrelated and of unit variance.

    It holds the splits twice: the optimiser steps on `whitened`, and the kernel reads the original `parameters`.
    Let L Lᵀ be the covariance of a node's rows. Then a row x becomes L⁻¹ x, and the split's weights w become Lᵀ w,
    which leaves the margins as they are. Each split is scaled so that its whitened weights have length 1.

    `mass` (splits, 1, 1) is the summed weight of each split's rows, and `grams` are their centred sums of squares.
    """

    def __init__(self, parameters: Parameters, mass: np.ndarray, grams: np.ndarray) -> None:
        n_splits, width, _ = grams.shape
        floor = _VARIANCE_FLOOR + 1 / (mass + 1)  # a node with few rows stays near the original coordinates
        roots = np.linalg.cholesky(grams / (mass + 1e-9) + floor * np.eye(width))
        self.inverse_roots = np.linalg.inv(roots)
        self._to_original = pad(self.inverse_roots.reshape(-1, width)).reshape(n_splits, width, -1)
        self._to_whitened = pad(self.inverse_roots.mT.reshape(-1, width)).reshape(n_splits, width, -1)

        weight = (parameters.split_weight[:, None, :width] @ roots)[:, 0]
        norm = np.linalg.norm(weight, axis=1).clip(1e-30)
        parameters.split_bias[:] /= norm
        self._original = parameters
        self.whitened = parameters._replace(split_weight=pad(weight / norm[:, None]))  # the other arrays are shared
        self._gradient = np.zeros_like(self.whitened.split_weight)
        self.update_original()

    def whiten_gradients(self, grads: Parameters) -> Parameters:
        """From gradients by the original parameters to gradients by `whitened`."""
        change_basis(self._to_whitened, grads.split_weight, self._gradient)
        return grads._replace(split_weight=self._gradient)

    def update_original(self) -> None:
        """To be called after each change of `whitened`."""
        change_basis(self._to_original, self.whitened.split_weight, self._original.split_weight)
