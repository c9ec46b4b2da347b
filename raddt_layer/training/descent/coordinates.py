"""Coordinates in which gradient descent is well conditioned."""

from dataclasses import replace

import numpy as np

from ...kernels.layout import pad
from ...trees.problem import Problem
from ...trees.splits import Splits

_CONSTANT_VARIANCE = 1e-14  # a column that varies less is not scaled, for that would only magnify rounding errors
_MIN_RELATIVE_VARIANCE = 1e-10  # of the largest. Directions with less come from collinear columns, and are dropped.


class Coordinates:
    """A problem's rows, centred and whitened, with weights of mean 1. A target without classes is standardised.

    Whitening mixes the columns, so where splits are to be sparse they are only scaled.

    Attributes:
        problem: the rows in these coordinates: `(x - center) @ basis` and `(y - y_center) / √y_variance`.
        basis: (features, directions).
        axes: (features, directions). Row j is the split along the original column j, in these coordinates.
        x32, y32, weight32: the arrays of `problem`, as the kernel takes them.
    """

    def __init__(self, problem: Problem, whiten: bool = True) -> None:
        share = problem.weight / problem.weight.sum()
        self.center = share @ problem.x
        x = problem.x - self.center
        if whiten and not problem.sparse:
            variances, directions = _principal_directions(x, share)
        else:
            variances, directions = _column_directions(x, share)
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
        self.x32 = pad(self.problem.x)
        self.y32 = self.problem.y.astype(np.float32, order="C")
        self.weight32 = self.problem.weight.astype(np.float32, order="C")

    def inward(self, splits: Splits) -> Splits:
        """The same planes, from the original coordinates into these."""
        return Splits(splits.children, splits.weight @ self.axes, splits.threshold - splits.weight @ self.center)

    def outward(self, splits: Splits) -> Splits:
        """The inverse of `inward`."""
        weight = splits.weight @ self.basis.T
        return Splits(splits.children, weight, splits.threshold + weight @ self.center)


def _principal_directions(x: np.ndarray, share: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The variances of the centred rows along their principal directions, and those as columns. One at least."""
    variances, directions = np.linalg.eigh((x.T * share) @ x)
    largest = variances[-1]  # which rounding can make negative
    varying = variances >= min(_MIN_RELATIVE_VARIANCE * largest, largest)
    return variances[varying].clip(1e-20), directions[:, varying]


def _column_directions(x: np.ndarray, share: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same along the columns themselves."""
    variances = share @ x**2
    variances[variances < _CONSTANT_VARIANCE] = 1
    return variances, np.eye(x.shape[1])
