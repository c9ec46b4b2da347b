"""The paper's optimisation: Adam on the expected loss, in warm-started stages of rising α."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .. import topology
from ..leaf_fits import LeafModel
from ..selection import solve_sparse
from .frame import Frame
from .nodes import Splits

BATCH_SIZE = 256

_CUTOFF = 6.0  # the dropped leaves move a gradient by far less than the noise of a minibatch
_SPLIT_RATE = 0.12  # at α = 1. It falls with 1 / √α, as the band of rows that give a split its gradient narrows.
_LEAF_RATE = 0.02
_LOGIT_RATE = 0.1
_BLENDED_RATES = (0.03, 0.5)  # that of the splits, and the factor on that of the leaves
_BLENDED_DECAY = (0.03, 0.2)  # of the weights of splits and of leaves, as in AdamW
_START_SHRINKAGE = 10.0
_WORK_PER_CALL = 2e9  # multiply-adds between two chances to stop


class Descent:
    """A soft tree in training, in the coordinates of `frame`. Its leaves start from an exact fit.

    With `blended`, it minimises the loss of its blended output and its splits may have any norm. That makes a far
    better soft model, and a worse hard one.
    """

    def __init__(
        self, frame: Frame, start: Splits, rng: np.random.Generator, check: Callable[[], None], blended: bool = False
    ) -> None:
        from ..kernels import softmin

        self.frame, self.children, self.rng, self.check = frame, start.children, rng, check
        problem, self.blended = frame.problem, blended
        self.leaf_width = problem.n_features * problem.model.linear
        quick = LeafModel(problem.model.linear and not problem.model.classify, problem.model.classify)  # not logistic
        nodes = replace(problem, model=quick).fit_nodes(start, start.route(problem.x), _START_SHRINKAGE)
        bias, slopes = nodes.take(slice(len(start.children), None))
        self.split_mask = self.leaf_mask = np.ones(1, bool)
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

    def sparsify(self, split_features: int | None, leaf_features: int | None) -> None:
        """Replace each split and leaf by its best imitation on its own rows with so many columns, and keep to those."""
        parameters, n_splits, width = self.parameters, len(self.children), self.frame.problem.n_features
        sums = self._node_sums(self.splits.route(self.frame.problem.x), width, 0)
        means = sums[:, :1, 1:] / (sums[:, :1, :1] + 1e-9)
        grams = sums[:, 1:, 1:] - sums[:, 1:, :1] * means + 1e-3 * np.eye(width)

        def imitate(nodes: slice, weight: np.ndarray, bias: np.ndarray, size: int) -> np.ndarray:
            dense = weight[:, :width].reshape(len(grams[nodes]), -1, width).transpose(0, 2, 1)
            sparse = solve_sparse(grams[nodes], grams[nodes] @ dense, size)
            bias += (means[nodes] @ (dense - sparse)).ravel()
            weight[:, :width] = sparse.transpose(0, 2, 1).reshape(-1, width)
            return weight[:, :width] != 0

        if split_features is not None and n_splits:
            self.split_mask = imitate(slice(n_splits), parameters.split_weight, parameters.split_bias, split_features)
            norm = np.linalg.norm(parameters.split_weight, axis=1).clip(1e-20)
            parameters.split_weight[:] /= norm[:, None]
            parameters.split_bias[:] /= norm
        if leaf_features is not None and self.leaf_width:
            self.leaf_mask = imitate(slice(n_splits, None), parameters.leaf_weight, parameters.leaf_bias, leaf_features)

    def run(self, alpha: float, steps: int, batch_size: int = BATCH_SIZE) -> float:
        """One stage, with a new optimiser and cosine cycle. Returns the mean soft loss of the rows' last visits."""
        from ..kernels import descent, softmin

        frame, problem, n_splits = self.frame, self.frame.problem, len(self.children)
        leaf, batch_size = self.splits.route(problem.x), min(batch_size, len(problem))
        sums = self._node_sums(leaf, 0, problem.n_features)[:, 0]
        centers = sums[:, 1:] / (sums[:, :1] + 1e-9)
        leaf_centers = centers[n_splits:, : self.leaf_width].repeat(problem.y.shape[1], axis=0)
        optimizers = (
            descent.Adam.around(centers[:n_splits], self.split_mask),
            descent.Adam.around(leaf_centers, self.leaf_mask),
        )

        order = self._row_order(leaf, batch_size)
        starts, order = np.arange(steps) * batch_size % len(order), np.concatenate([order, order[:batch_size]])
        cycle = (1 + np.cos(np.pi * np.arange(steps) / steps)) / 2
        split_rate, leaf_factor = _BLENDED_RATES if self.blended else (_SPLIT_RATE / max(alpha, 1) ** 0.5, 1.0)
        rates = cycle[:, None] * [split_rate, leaf_factor * (_LOGIT_RATE if problem.model.classify else _LEAF_RATE)]
        objective, target = softmin.CROSS_ENTROPY if problem.model.classify else softmin.SQUARED_ERROR, frame.y32
        if problem.model.classify and not (problem.model.linear or self.blended):
            objective, target = softmin.INNER_PRODUCT, -target
        softmax = objective == softmin.CROSS_ENTROPY and not self.blended
        settings = softmin.Settings(problem.n_features, float(alpha), _CUTOFF, objective, softmax, True, self.blended)
        losses = np.full((len(problem), 1), np.nan, np.float32)
        rest = (
            problem.l1 * batch_size,
            _BLENDED_DECAY if self.blended else (0.0, 0.0),
            frame.x32,
            target,
            frame.weight32,
            self.children,
            self.parameters,
            settings,
        )
        state = (losses, self.parameters.zeros(), *optimizers, softmin.scratch_for(self.parameters))
        chunk = max(1, int(_WORK_PER_CALL / (batch_size * sum(array.size for array in self.parameters))))
        for i in range(0, steps, chunk):
            self.check()
            descent.descend(order, starts[i : i + chunk], batch_size, rates[i : i + chunk], *rest, *state)
        seen = ~np.isnan(losses[:, 0])
        return (
            float(problem.weight[seen] @ losses[seen, 0] / max(problem.weight[seen].sum(), 1e-300)) * frame.y_variance
        )

    def blend(self, x: np.ndarray, alpha: float) -> np.ndarray:
        """The Softmin-weighted values or logits for rows in the frame's coordinates."""
        from ..kernels import softmin

        rows, parameters = softmin.pad(x), self.parameters
        out = np.empty((len(x), self.frame.y32.shape[1]), np.float32)
        settings = softmin.Settings(x.shape[1], float(alpha), _CUTOFF, softmin.BLEND, False, False)
        data = (np.arange(len(x)), rows, out[:0], self.frame.weight32[:0], self.children, parameters)
        softmin.sweep(*data, settings, out, parameters, rows[:0], softmin.scratch_for(parameters))
        return out

    def _node_sums(self, leaf: np.ndarray, squared: int, summed: int) -> np.ndarray:
        """For each node, Σ weight · [1, a]ᵀ [1, a, b], where a and b are the first `squared` and `summed` features."""
        from ..kernels.sums import leaf_sums

        x, weight = self.frame.problem.x, self.frame.problem.weight
        return topology.sum_up(
            self.children, leaf_sums(x, squared, x[:, :summed], weight, leaf, len(self.children) + 1)
        )

    def _row_order(self, leaf: np.ndarray, batch_size: int) -> np.ndarray:
        """Shuffled; for a large tree in groups of rows from nearby leaves, which share the kernel's work."""
        from ..kernels.simd import LANES

        order = self.rng.permutation(len(leaf))
        if len(self.children) < 32 or len(leaf) <= 2 * batch_size:
            return order
        order = order[np.argsort(leaf[order], kind="stable")]
        return self.rng.permutation(np.resize(order, (-(-len(order) // LANES), LANES))).ravel()
