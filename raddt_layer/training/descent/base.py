"""The paper's optimisation: Adam on the expected loss, in warm-started stages of rising α.

This module has what does not depend on where the rows are. `annealing` runs it in memory, and `streamed` on a stream.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ... import topology
from ...kernels.layout import LANES, Parameters, Settings, pad
from ...losses import CROSS_ENTROPY, INNER_PRODUCT
from ...trees.leaf_fits import LeafFits, center_sums
from ...trees.problem import Problem, RowSource
from ...trees.selection import solve_sparse
from ...trees.splits import Splits

if TYPE_CHECKING:  # the module loads numba
    from ...kernels.fitting.descent import Optimizer

CUTOFF = 6.0  # τ. The dropped leaves move a gradient by far less than the noise of a minibatch.

_SPLIT_RATE = 0.12  # at α = 1. It falls with 1 / √α, as the band of rows that give a split its gradient narrows.
_START_SHRINKAGE = 10.0  # rows' worth of pull toward the parent, so that a leaf with few rows starts from a sane fit
_NOISE_SHARE = 0.02  # of a split's largest weight. Minibatch noise keeps lifting L1-penalised weights just off zero.
_IMITATION_RIDGE = 1e-3  # keeps the sparse fit solvable at nodes with few rows

# For the loss of the blend, found by trial. The decay, as in AdamW, trades fit for smoothness.
_BLENDED_SPLIT_RATE = 0.03
_BLENDED_LEAF_RATE_FACTOR = 0.5
_BLENDED_SPLIT_DECAY = 0.03
_BLENDED_LEAF_DECAY = 0.2


class Descent(ABC):
    """A soft tree in training. Its leaves start from an exact fit to `rows`; `problem` says how to fit.

    With `blended`, it minimises the loss of its blended output and its splits may have any norm. That makes a far
    better soft model, and a worse hard one.
    """

    def __init__(
        self, rows: RowSource, problem: Problem, start: Splits, rng: np.random.Generator, blended: bool = False
    ) -> None:
        self.rows = rows
        self.problem = problem
        self.children = start.children
        self.rng = rng
        self.blended = blended
        self.n_splits = len(start.children)
        self._leaf_width = problem.n_features if problem.model.linear else 0
        # Which weights may be other than 0. All may, until `_sparsify`.
        self._split_mask = np.ones(1, bool)
        self._leaf_mask = np.ones(1, bool)
        nodes = RowSource.fit_nodes(rows, start, _START_SHRINKAGE)  # by sums alone, even where the rows are at hand
        self.parameters = _as_parameters(start, nodes.take(slice(self.n_splits, None)))

    @abstractmethod
    def run(self, alpha: float, steps: int, batch_size: int) -> float:
        """One stage, with a new optimiser and cosine cycle. Returns the mean soft loss of the last rows visited."""

    def stages(self, alphas: Sequence[float], steps: int, batch_size: int) -> Iterator[tuple[float, float]]:
        """Run a stage at each α, and yield that α and its soft loss."""
        for stage, alpha in enumerate(alphas):
            slack = _feature_slack(stage, len(alphas))
            if slack is not None:
                self._sparsify(slack)
            yield alpha, self.run(alpha, steps, batch_size)

    @property
    def leaves(self) -> LeafFits:
        bias = self.parameters.leaf_bias.astype(np.float64).reshape(self.n_splits + 1, -1)
        if not self._leaf_width:
            return LeafFits(bias, None)
        slopes = self.parameters.leaf_weight[:, : self._leaf_width].astype(np.float64)
        return LeafFits(bias, slopes.reshape(*bias.shape, -1))

    @property
    def splits(self) -> Splits:
        weight = self.parameters.split_weight[:, : self.problem.n_features].astype(np.float64)
        if self.problem.l1 > 0:
            weight[np.abs(weight) < _NOISE_SHARE * np.abs(weight).max(axis=1, keepdims=True)] = 0
        return Splits(self.children, weight, -self.parameters.split_bias.astype(np.float64))

    def settings(self, alpha: float) -> Settings:
        """What the kernel is to compute in a step."""
        model = self.problem.model
        objective = model.loss.objective(model.linear, self.blended)
        return Settings(
            width=self.problem.n_features,
            alpha=float(alpha),
            cutoff=CUTOFF,
            objective=objective,
            softmax=objective == CROSS_ENTROPY and not self.blended,
            backward=True,
            blended=self.blended,
        )

    def grouped_order(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The rows of the padded `x`, shuffled in groups from nearby leaves, which share the kernel's work."""
        from ...kernels.softmin.ordering import by_leaf

        order = by_leaf(x, self.children, self.parameters, rng.permutation(len(x)))
        n_groups = -(-len(order) // LANES)
        groups = np.resize(order, (n_groups, LANES))  # the first rows fill up the last group
        return groups[rng.permutation(n_groups)].ravel()

    def _optimizer(self, centers: np.ndarray, batch_size: int) -> "Optimizer":
        """A new one, given the centre of each node's rows, (nodes, features)."""
        from ...kernels.fitting.adam import Adam
        from ...kernels.fitting.descent import Optimizer

        n_outputs = self.problem.y.shape[1]
        leaf_centers = centers[self.n_splits :, : self._leaf_width].repeat(n_outputs, axis=0)
        splits = Adam.around(
            centers[: self.n_splits],
            self._split_mask,
            l1=self.problem.l1 * batch_size,
            decay=_BLENDED_SPLIT_DECAY if self.blended else 0.0,
            unit_norm=not self.blended,
        )
        leaves = Adam.around(leaf_centers, self._leaf_mask, decay=_BLENDED_LEAF_DECAY if self.blended else 0.0)
        return Optimizer(splits, leaves)

    def _rates(self, alpha: float, steps: int) -> np.ndarray:
        """(steps, 2): the learning rates of the splits and of the leaves, which fall along half a cosine."""
        leaf_rate = self.problem.model.loss.leaf_rate
        if self.blended:
            peaks = [_BLENDED_SPLIT_RATE, _BLENDED_LEAF_RATE_FACTOR * leaf_rate]
        else:
            peaks = [_SPLIT_RATE / max(alpha, 1) ** 0.5, leaf_rate]
        cycle = (1 + np.cos(np.pi * np.arange(steps) / steps)) / 2
        return cycle[:, None] * peaks

    def _node_sums(self, *, squares: bool) -> np.ndarray:
        """For each node, the sum over its rows of weight · [1, x]; with `squares`, of weight · [1, x]ᵀ [1, x]."""
        from ...kernels.fitting.sums import leaf_sums

        splits = self.splits
        squared = self.problem.n_features if squares else 0

        def sums(rows: Problem) -> np.ndarray:
            others = rows.x[:, squared:]  # columns that are summed as if they were targets
            return leaf_sums(rows.x, squared, others, rows.weight, splits.route(rows.x), self.n_splits + 1)

        return topology.sum_up(self.children, self.rows.total(sums))

    def _sparsify(self, slack: int) -> None:
        """Bring the splits and leaves down to `slack` times the features that they may use, and hold them to those."""
        split_limit = self.problem.split_features
        leaf_limit = self.problem.model.max_features
        if split_limit is None and leaf_limit is None:
            return
        _, means, grams = center_sums(self._node_sums(squares=True))
        grams += _IMITATION_RIDGE * np.eye(self.problem.n_features)
        split_weight, split_bias, leaf_weight, leaf_bias = self.parameters
        columns = self.problem.model.columns
        if split_limit is not None and self.n_splits:
            nodes = slice(self.n_splits)
            self._split_mask = _imitate(
                split_weight, split_bias, means[nodes], grams[nodes], slack * split_limit, columns
            )
            norm = np.linalg.norm(split_weight, axis=1).clip(1e-20)
            split_weight /= norm[:, None]
            split_bias /= norm
        if leaf_limit is not None and self._leaf_width:
            nodes = slice(self.n_splits, None)
            self._leaf_mask = _imitate(leaf_weight, leaf_bias, means[nodes], grams[nodes], slack * leaf_limit, columns)


def kernel_target(y: np.ndarray, settings: Settings) -> np.ndarray:
    """The cross-entropy of log-probabilities is their inner product with *minus* the target."""
    return -y if settings.objective == INNER_PRODUCT else y


def _as_parameters(splits: Splits, leaves: LeafFits) -> Parameters:
    """A tree in the kernel's layout, with its splits scaled to unit norm."""
    norm = np.linalg.norm(splits.weight, axis=1).clip(1e-30)
    n_values = leaves.bias.size
    slopes = np.zeros((n_values, 0)) if leaves.weight is None else leaves.weight.reshape(n_values, -1)
    return Parameters(
        split_weight=pad(splits.weight / norm[:, None]),
        split_bias=(-splits.threshold / norm).astype(np.float32),
        leaf_weight=pad(slopes),
        leaf_bias=leaves.bias.astype(np.float32).ravel(),
    )


def _feature_slack(stage: int, n_stages: int) -> int | None:
    """The factor on the limits on features in this stage, or None for no limit.

    Dense weights show which features matter, so the limits are approached in steps, provided that two stages remain
    to train within them.
    """
    remaining = n_stages - stage - 1
    if remaining < 2 or stage > 1:
        return 1
    return None if stage == 0 else 2


def _imitate(
    weight: np.ndarray, bias: np.ndarray, means: np.ndarray, grams: np.ndarray, size: int, columns: np.ndarray | None
) -> np.ndarray:
    """Replace each affine map, in place, by the one of `size` columns that is closest to it on its node's rows.

    `means` (nodes, 1, features) and the centred `grams` (nodes, features, features) describe those rows. A node may
    have several maps. Returns the mask (maps, features) of the features that each uses.
    """
    n_nodes, width, _ = grams.shape
    dense = weight[:, :width].reshape(n_nodes, -1, width).transpose(0, 2, 1)  # (nodes, features, maps of a node)
    sparse = solve_sparse(grams, grams @ dense, size, columns)
    bias += (means @ (dense - sparse)).ravel()
    weight[:, :width] = sparse.transpose(0, 2, 1).reshape(-1, width)
    return weight[:, :width] != 0
