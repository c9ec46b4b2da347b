"""Coordinates in which gradient descent is well conditioned."""

from dataclasses import replace

import numpy as np

from ..data.problem import Problem
from ..data.splits import Splits


class Coordinates:
    """A problem's rows, centred and whitened, with a target of unit variance and weights of mean 1.

    Whitening mixes the columns, so where splits are to be sparse they are only scaled.
    """

    def __init__(self, problem: Problem, whiten: bool = True) -> None:
        from ...kernels import softmin

        share = problem.weight / problem.weight.sum()
        self.center = share @ problem.x
        x = problem.x - self.center
        if problem.sparse or not whiten:
            variances, directions = share @ x**2, np.eye(problem.n_features)
            variances[variances < 1e-14] = 1
        else:
            variances, directions = np.linalg.eigh((x.T * share) @ x)
            kept = variances >= min(1e-10 * variances[-1], variances[-1])
            variances, directions = variances[kept].clip(1e-20), directions[:, kept]
        self.basis = directions / np.sqrt(variances)
        self.axes = directions * np.sqrt(variances)  # row j is the problem's column j, as a direction in the frame

        self.y_center = (share @ problem.y) * (not problem.model.classify)
        y = problem.y - self.y_center
        self.y_variance = 1.0 if problem.model.classify else max(float(share @ (y**2).sum(axis=1)), 1e-30)
        self.problem = replace(problem, x=x @ self.basis, y=y / self.y_variance**0.5, weight=share * len(share))
        self.x32 = softmin.pad(self.problem.x)
        self.y32, self.weight32 = (a.astype(np.float32, order="C") for a in (self.problem.y, self.problem.weight))

    def inward(self, splits: Splits) -> Splits:
        return Splits(splits.children, splits.weight @ self.axes, splits.threshold - splits.weight @ self.center)

    def outward(self, splits: Splits) -> Splits:
        weight = splits.weight @ self.basis.T
        return Splits(splits.children, weight, splits.threshold + weight @ self.center)
