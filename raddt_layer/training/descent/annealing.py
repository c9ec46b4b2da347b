"""The paper's optimisation: Adam on the expected loss, in warm-started stages of rising α."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ... import topology
from ...trees.leaf_fits import LeafFits, center_sums
from ...trees.selection import solve_sparse
from ..data.problem import Problem, RowSource
from ..data.splits import Splits
from .coordinates import Coordinates

BATCH_SIZE = 256

_CUTOFF = 6.0  # the dropped leaves move a gradient by far less than the noise of a minibatch
_SPLIT_RATE = 0.12  # at α = 1. It falls with 1 / √α, as the band of rows that give a split its gradient narrows.
_LEAF_RATE = 0.02
_LOGIT_RATE = 0.1
_BLENDED_RATES = (0.03, 0.5)  # that of the splits, and the factor on that of the leaves
_BLENDED_DECAY = (0.03, 0.2)  # of the weights of splits and of leaves, as in AdamW
_START_SHRINKAGE = 10.0
_WORK_PER_CALL = 2e9  # multiply-adds between two chances to stop


class Descent(ABC):
    """A soft tree in training. Its leaves start from an exact fit to `rows`; `problem` says how to fit.

    With `blended`, it minimises the loss of its blended output and its splits may have any norm. That makes a far
    better soft model, and a worse hard one.
    """

    def __init__(
        self, rows: RowSource, problem: Problem, start: Splits, rng: np.random.Generator, blended: bool = False
    ) -> None:
        from ...kernels import softmin

        self.rows, self.problem, self.children, self.rng, self.blended = rows, problem, start.children, rng, blended
        self.leaf_width = problem.n_features * problem.model.linear
        bias, slopes = RowSource.fit_nodes(rows, start, _START_SHRINKAGE).take(slice(len(start.children), None))
        self.split_mask = self.leaf_mask = np.ones(1, bool)
        norm = np.linalg.norm(start.weight, axis=1).clip(1e-30)
        self.parameters = softmin.Parameters(
            softmin.pad(start.weight / norm[:, None]),
            (-start.threshold / norm).astype(np.float32),
            softmin.pad(np.zeros((bias.size, 0)) if slopes is None else slopes.reshape(bias.size, -1)),
            bias.astype(np.float32).ravel(),
        )

    @abstractmethod
    def run(self, alpha: float, steps: int, batch_size: int) -> float:
        """One stage, with a new optimiser and cosine cycle. Returns the mean soft loss of the last rows visited."""

    def stages(self, alphas: Sequence[float], steps: int, batch_size: int) -> Iterator[tuple[float, float]]:
        """Each α and its soft loss. Limits on the features are approached in steps: none in the first stage, and
        doubled in the second."""
        limits = self.problem.split_features, self.problem.model.max_features
        for stage, alpha in enumerate(alphas):
            if limits != (None, None) and (stage > 0 or len(alphas) < 3):
                slack = 2 if stage == 1 and len(alphas) > 3 else 1
                self.sparsify(*(limit and slack * limit for limit in limits))
            yield alpha, self.run(alpha, steps, batch_size)

    @property
    def leaves(self) -> LeafFits:
        bias = self.parameters.leaf_bias.astype(np.float64).reshape(len(self.children) + 1, -1)
        slopes = self.parameters.leaf_weight[:, : self.leaf_width].astype(np.float64)
        return LeafFits(bias, slopes.reshape(*bias.shape, -1) if self.leaf_width else None)

    @property
    def splits(self) -> Splits:
        weight = self.parameters.split_weight[:, : self.problem.n_features].astype(np.float64)
        if self.problem.l1 > 0:  # minibatch noise keeps lifting penalised weights just off zero
            weight[np.abs(weight) < 0.02 * np.abs(weight).max(axis=1, keepdims=True)] = 0
        return Splits(self.children, weight, -self.parameters.split_bias.astype(np.float64))

    def sparsify(self, split_features: int | None, leaf_features: int | None) -> None:
        """Replace each split and leaf by its best imitation on its own rows with so many columns, and keep to those."""
        parameters, n_splits, width = self.parameters, len(self.children), self.problem.n_features
        _, means, grams = center_sums(self._node_sums(width, 0))
        grams += 1e-3 * np.eye(width)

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

    def _node_sums(self, squared: int, summed: int) -> np.ndarray:
        """For each node, Σ weight · [1, a]ᵀ [1, a, b], where a and b are the first `squared` and `summed` features."""
        from ...kernels.sums import leaf_sums

        splits, n_leaves = self.splits, len(self.children) + 1

        def sums(rows: Problem) -> np.ndarray:
            return leaf_sums(rows.x, squared, rows.x[:, :summed], rows.weight, splits.route(rows.x), n_leaves)

        return topology.sum_up(self.children, self.rows.total(sums))

    def _optimizers(self, centers: np.ndarray) -> tuple[Any, Any]:
        """For the splits and the leaves, given the centre of each node's rows."""
        from ...kernels.descent import Adam

        leaf_centers = centers[len(self.children) :, : self.leaf_width].repeat(self.problem.y.shape[1], axis=0)
        return Adam.around(centers[: len(self.children)], self.split_mask), Adam.around(leaf_centers, self.leaf_mask)

    def _rates(self, alpha: float, steps: int) -> np.ndarray:
        """(steps, 2): of the splits and the leaves."""
        cycle = (1 + np.cos(np.pi * np.arange(steps) / steps)) / 2
        split_rate, leaf_factor = _BLENDED_RATES if self.blended else (_SPLIT_RATE / max(alpha, 1) ** 0.5, 1.0)
        return cycle[:, None] * [split_rate, leaf_factor * (_LOGIT_RATE if self.problem.model.classify else _LEAF_RATE)]

    def _settings(self, alpha: float) -> Any:
        from ...kernels import softmin

        model = self.problem.model
        objective = softmin.CROSS_ENTROPY if model.classify else softmin.SQUARED_ERROR
        if model.classify and not (model.linear or self.blended):
            objective = softmin.INNER_PRODUCT  # its target is minus the probabilities
        softmax = objective == softmin.CROSS_ENTROPY and not self.blended
        return softmin.Settings(self.problem.n_features, float(alpha), _CUTOFF, objective, softmax, True, self.blended)


class MemoryDescent(Descent):
    """On rows in memory, in the coordinates of `frame`. Many steps run in one call of the kernel."""

    def __init__(
        self,
        frame: Coordinates,
        start: Splits,
        rng: np.random.Generator,
        check: Callable[[], None],
        blended: bool = False,
    ) -> None:
        dense = replace(frame.problem, model=frame.problem.model._replace(max_features=None))
        super().__init__(dense, frame.problem, start, rng, blended)
        self.frame, self.check = frame, check

    def run(self, alpha: float, steps: int, batch_size: int = BATCH_SIZE) -> float:
        from ...kernels import descent, softmin

        frame, problem, n_splits = self.frame, self.problem, len(self.children)
        centers, batch_size = (
            center_sums(self._node_sums(0, problem.n_features))[1][:, 0],
            min(batch_size, len(problem)),
        )
        if n_splits < 32 or len(problem) <= 2 * batch_size:
            order = self.rng.permutation(len(problem))
        else:
            order = grouped_order(frame.x32, self.children, self.parameters, self.rng)
        starts, order = np.arange(steps) * batch_size % len(order), np.concatenate([order, order[:batch_size]])
        settings, rates = self._settings(alpha), self._rates(alpha, steps)
        target = -frame.y32 if settings.objective == softmin.INNER_PRODUCT else frame.y32
        losses = np.full((len(problem), 1), np.nan, np.float32)
        penalties = problem.l1 * batch_size, _BLENDED_DECAY if self.blended else (0.0, 0.0)
        model = frame.x32, target, frame.weight32, self.children, self.parameters, settings
        optimizers = self._optimizers(centers)
        state = (losses, self.parameters.zeros(), *optimizers, softmin.scratch_for(self.parameters))
        chunk = max(1, int(_WORK_PER_CALL / (batch_size * sum(array.size for array in self.parameters))))
        for i in range(0, steps, chunk):
            self.check()
            descent.descend(order, starts[i : i + chunk], batch_size, rates[i : i + chunk], *penalties, *model, *state)
        seen = ~np.isnan(losses[:, 0])
        return (
            float(problem.weight[seen] @ losses[seen, 0] / max(problem.weight[seen].sum(), 1e-300)) * frame.y_variance
        )

    def blend(self, x: np.ndarray, alpha: float) -> np.ndarray:
        """The Softmin-weighted values or logits for rows in the frame's coordinates."""
        from ...kernels import softmin

        rows, parameters = softmin.pad(x), self.parameters
        out = np.empty((len(x), self.frame.y32.shape[1]), np.float32)
        settings = softmin.Settings(x.shape[1], float(alpha), _CUTOFF, softmin.BLEND, False, False)
        data = (np.arange(len(x)), rows, out[:0], self.frame.weight32[:0], self.children, parameters)
        softmin.sweep(*data, settings, out, parameters, rows[:0], softmin.scratch_for(parameters))
        return out


def grouped_order(x: np.ndarray, children: np.ndarray, parameters: Any, rng: np.random.Generator) -> np.ndarray:
    """The rows of the padded `x`, shuffled in groups from nearby leaves, which share the kernel's work."""
    from ...kernels.ordering import by_leaf
    from ...kernels.simd import LANES

    order = by_leaf(x, children, parameters.split_weight, parameters.split_bias, rng.permutation(len(x)))
    groups = np.resize(order, (-(-len(order) // LANES), LANES))
    return groups[rng.permutation(len(groups))].ravel()
