"""The paper's optimisation: Adam on the expected loss, in warm-started stages of rising α."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .. import topology
from .frame import Frame
from .nodes import Splits

BATCH_SIZE = 256

_CUTOFF = 6.0  # the dropped leaves move a gradient by far less than the noise of a minibatch
_SPLIT_RATE = 0.12  # at α = 1. It falls with 1 / √α, as the band of rows that give a split its gradient narrows.
_LEAF_RATE = 0.02
_LOGIT_RATE = 0.1
_START_SHRINKAGE = 10.0
_WORK_PER_CALL = 2e9  # multiply-adds between two chances to stop


class Descent:
    """A soft tree in training, in the coordinates of `frame`. Its leaves start from an exact fit."""

    def __init__(self, frame: Frame, start: Splits, rng: np.random.Generator, check: Callable[[], None]) -> None:
        from ..kernels import softmin

        self.frame, self.children, self.rng, self.check = frame, start.children, rng, check
        problem = frame.problem
        self.leaf_width = problem.n_features * problem.linear
        exact = replace(problem, linear=False) if problem.classify else problem  # logistic fits are slow
        bias, slopes = exact.fit_leaves(start, start.route(problem.x), _START_SHRINKAGE)
        norm = np.linalg.norm(start.weight, axis=1).clip(1e-30)
        self.parameters = softmin.Parameters(
            softmin.pad(start.weight / norm[:, None]),
            (-start.threshold / norm).astype(np.float32),
            softmin.pad(np.zeros((bias.size, self.leaf_width)) if slopes is None else slopes.reshape(bias.size, -1)),
            bias.astype(np.float32).ravel(),
        )

    @property
    def splits(self) -> Splits:
        weight = self.parameters.split_weight[:, : self.frame.problem.n_features].astype(np.float64)
        if self.frame.problem.l1 > 0:  # minibatch noise keeps lifting penalised weights just off zero
            weight[np.abs(weight) < 0.02 * np.abs(weight).max(axis=1, keepdims=True)] = 0
        return Splits(self.children, weight, -self.parameters.split_bias.astype(np.float64))

    def run(self, alpha: float, steps: int, batch_size: int = BATCH_SIZE) -> float:
        """One stage, with a new optimiser and cosine cycle. Returns the mean soft loss of the rows' last visits."""
        from ..kernels import descent, softmin
        from ..kernels.sums import leaf_sums

        frame, problem, n_splits = self.frame, self.frame.problem, len(self.children)
        leaf, batch_size = self.splits.route(problem.x), min(batch_size, len(problem))
        sums = leaf_sums(problem.x, 0, problem.x, problem.weight, leaf, n_splits + 1)[:, 0]
        sums = topology.sum_up(self.children, sums)
        centers = sums[:, 1:] / (sums[:, :1] + 1e-9)
        leaf_centers = centers[n_splits:, : self.leaf_width].repeat(problem.y.shape[1], axis=0)
        optimizers = descent.Adam.around(centers[:n_splits]), descent.Adam.around(leaf_centers)

        order = self._row_order(leaf, batch_size)
        starts, order = np.arange(steps) * batch_size % len(order), np.concatenate([order, order[:batch_size]])
        cycle = (1 + np.cos(np.pi * np.arange(steps) / steps)) / 2
        rates = cycle[:, None] * [_SPLIT_RATE / max(alpha, 1) ** 0.5, _LOGIT_RATE if problem.classify else _LEAF_RATE]
        objective = softmin.CROSS_ENTROPY if problem.classify else softmin.SQUARED_ERROR
        settings = softmin.Settings(problem.n_features, float(alpha), _CUTOFF, objective, problem.classify, True)
        losses = np.full((len(problem), 1), np.nan, np.float32)
        rest = (problem.l1 * batch_size, frame.x32, frame.y32, frame.weight32, self.children, self.parameters, settings)
        state = (losses, self.parameters.zeros(), *optimizers, softmin.scratch_for(self.parameters))
        chunk = max(1, int(_WORK_PER_CALL / (batch_size * sum(array.size for array in self.parameters))))
        for i in range(0, steps, chunk):
            self.check()
            descent.descend(order, starts[i : i + chunk], batch_size, rates[i : i + chunk], *rest, *state)
        seen = ~np.isnan(losses[:, 0])
        return (
            float(problem.weight[seen] @ losses[seen, 0] / max(problem.weight[seen].sum(), 1e-300)) * frame.y_variance
        )

    def _row_order(self, leaf: np.ndarray, batch_size: int) -> np.ndarray:
        """Shuffled; for a large tree in groups of rows from nearby leaves, which share the kernel's work."""
        from ..kernels.simd import LANES

        order = self.rng.permutation(len(leaf))
        if len(self.children) < 32 or len(leaf) <= 2 * batch_size:
            return order
        order = order[np.argsort(leaf[order], kind="stable")]
        return self.rng.permutation(np.resize(order, (-(-len(order) // LANES), LANES))).ravel()
