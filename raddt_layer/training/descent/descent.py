"""The paper's optimisation: Adam on the expected loss, in warm-started stages of rising α.

`Descent` has what does not depend on where the rows are. `MemoryDescent` runs it in memory, in `Coordinates` in which
it is well conditioned, and `streamed` on a stream.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ... import topology
from ...kernels.fitting.adam import Adam
from ...kernels.fitting.descent import Minibatches, descend
from ...kernels.fitting.sums import leaf_sums
from ...kernels.layout import LANES, NO_ROWS, UNIT_WEIGHTS, Parameters, Settings, SweepInputs, SweepOutputs, pad
from ...kernels.softmin.ordering import by_leaf
from ...kernels.softmin.walk import scratch_for
from ...losses import BLEND, CROSS_ENTROPY, INNER_PRODUCT
from ...trees.leaf_fits import TINY, LeafFits, center_sums
from ...trees.problem import Problem, RowSource
from ...trees.search import Check
from ...trees.selection import solve_sparse
from ...trees.splits import Splits

Stage = tuple[float, float]  # the α of a stage, and the soft loss that it ends with
NO_STAGE = (np.nan, np.nan)

BATCH_SIZE = 256
_CUTOFF = 6.0  # τ. The dropped leaves move a gradient by far less than the noise of a minibatch.

_SPLIT_RATE = 0.12  # at α = 1. It falls with 1 / √α, as the band of rows that give a split its gradient narrows.
_START_SHRINKAGE = 10.0  # rows' worth of pull toward the parent, so that a leaf with few rows starts from a sane fit
_NOISE_SHARE = 0.02  # of a split's largest weight. Minibatch noise keeps lifting L1-penalised weights just off zero.
_IMITATION_RIDGE = 1e-3  # keeps the sparse fit solvable at nodes with few rows
_WORK_PER_CALL = 2e9  # multiply-adds between two chances to stop
_MIN_GROUPED_SPLITS = 32  # in a smaller tree, sorting the rows by their leaf saves the kernel little

# For the loss of the blend, found by trial. The decay, as in AdamW, trades fit for smoothness.
_BLENDED_SPLIT_RATE = 0.03
_BLENDED_LEAF_RATE_FACTOR = 0.5
_BLENDED_SPLIT_DECAY = 0.03
_BLENDED_LEAF_DECAY = 0.2

_CONSTANT_VARIANCE = 1e-14  # a column that varies less is not scaled, for that would only magnify rounding errors
_MIN_RELATIVE_VARIANCE = 1e-10  # of the largest. Directions with less come from collinear columns, and are dropped.


class Descent:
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
        self._split_mask = self._leaf_mask = np.ones(1, bool)
        nodes = RowSource.fit_nodes(rows, start, _START_SHRINKAGE)  # by sums alone, even where the rows are at hand
        bias, slopes = nodes.take(slice(self.n_splits, None))
        norm = np.linalg.norm(start.weight, axis=1).clip(1e-30)
        self.parameters = Parameters(
            split_weight=pad(start.weight / norm[:, None]),
            split_bias=(-start.threshold / norm).astype(np.float32),
            leaf_weight=pad(np.zeros((bias.size, 0)) if slopes is None else slopes.reshape(bias.size, -1)),
            leaf_bias=bias.astype(np.float32).ravel(),
        )

    def run(self, alpha: float, steps: int, batch_size: int) -> float:
        """One stage, with a new optimiser and cosine cycle. Returns the mean soft loss of the last rows visited."""
        raise NotImplementedError

    def stages(self, alphas: Sequence[float], steps: int, batch_size: int) -> Iterator[Stage]:
        """Run a stage at each α.

        Dense weights show which features matter. So the first stage has no limits on them, and the second has twice
        the room, provided that two stages remain to train within the limits.
        """
        for stage, alpha in enumerate(alphas):
            is_early = stage < min(2, len(alphas) - 2)
            if stage > 0 or not is_early:
                self._sparsify(slack=2 if is_early else 1)
            yield alpha, self.run(alpha, steps, batch_size)

    @property
    def leaves(self) -> LeafFits:
        bias = self.parameters.leaf_bias.astype(np.float64).reshape(self.n_splits + 1, -1)
        slopes = self.parameters.leaf_weight[:, : self._leaf_width].astype(np.float64)
        return LeafFits(bias, slopes.reshape(*bias.shape, -1) if self._leaf_width else None)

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
        softmax = objective == CROSS_ENTROPY and not self.blended
        return Settings(self.problem.n_features, float(alpha), _CUTOFF, objective, softmax, blended=self.blended)

    def grouped_order(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The rows of the padded `x`, shuffled in groups from nearby leaves, which share the kernel's work."""
        order = by_leaf(x, self.children, self.parameters, rng.permutation(len(x)))
        n_groups = -(-len(order) // LANES)
        groups = np.resize(order, (n_groups, LANES))  # the first rows fill up the last group
        return groups[rng.permutation(n_groups)].ravel()

    def _optimizer(self, centers: np.ndarray, batch_size: int) -> tuple[Adam, Adam]:
        """A new one for the splits and one for the leaves, given the centre of each node's rows, (nodes, features)."""
        n_outputs = self.problem.y.shape[1]
        leaf_centers = centers[self.n_splits :, : self._leaf_width].repeat(n_outputs, axis=0)
        split_decay, leaf_decay = (_BLENDED_SPLIT_DECAY, _BLENDED_LEAF_DECAY) if self.blended else (0.0, 0.0)
        l1 = self.problem.l1 * batch_size
        splits = Adam.around(centers[: self.n_splits], self._split_mask, split_decay, l1, unit_norm=not self.blended)
        return splits, Adam.around(leaf_centers, self._leaf_mask, leaf_decay)

    def _rates(self, alpha: float, steps: int) -> np.ndarray:
        """(steps, 2): the learning rates of the splits and of the leaves, which fall along half a cosine."""
        leaf_rate = self.problem.model.loss.leaf_rate
        if self.blended:
            peaks = [_BLENDED_SPLIT_RATE, _BLENDED_LEAF_RATE_FACTOR * leaf_rate]
        else:
            peaks = [_SPLIT_RATE / max(alpha, 1) ** 0.5, leaf_rate]
        cycle = (1 + np.cos(np.pi * np.arange(steps) / steps)) / 2
        return cycle[:, None] * peaks

    def _node_moments(self, *, squares: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The `center_sums` of each node's features. Without `squares`, only their weight and their mean."""
        splits = self.splits
        squared = self.problem.n_features if squares else 0

        def sums(rows: Problem) -> np.ndarray:
            others = rows.x[:, squared:]  # columns that are summed as if they were targets
            return leaf_sums(rows.x, squared, others, rows.weight, splits.route(rows.x), self.n_splits + 1)

        return center_sums(topology.sum_up(self.children, self.rows.total(sums)))

    def _sparsify(self, slack: int) -> None:
        """Bring the splits and leaves down to `slack` times the features that they may use, and hold them to those."""
        split_limit = self.problem.split_features
        leaf_limit = self.problem.model.max_features
        if split_limit is None and leaf_limit is None:
            return
        _, means, grams = self._node_moments(squares=True)
        grams += _IMITATION_RIDGE * np.eye(self.problem.n_features)
        split_weight, split_bias, leaf_weight, leaf_bias = self.parameters

        def imitate(weight: np.ndarray, bias: np.ndarray, nodes: slice, limit: int) -> np.ndarray:
            """Replace each of the nodes' maps by the closest on its rows that is within the limit. Returns the mask."""
            n_nodes, width, _ = grams[nodes].shape
            dense = weight[:, :width].reshape(n_nodes, -1, width).mT  # (nodes, features, maps of a node)
            sparse = solve_sparse(grams[nodes], grams[nodes] @ dense, slack * limit, self.problem.model.columns)
            bias += (means[nodes] @ (dense - sparse)).ravel()
            weight[:, :width] = sparse.mT.reshape(-1, width)
            return weight[:, :width] != 0

        if split_limit is not None and self.n_splits:
            self._split_mask = imitate(split_weight, split_bias, slice(self.n_splits), split_limit)
            norm = np.linalg.norm(split_weight, axis=1).clip(1e-20)
            split_weight /= norm[:, None]
            split_bias /= norm
        if leaf_limit is not None and self._leaf_width:
            self._leaf_mask = imitate(leaf_weight, leaf_bias, slice(self.n_splits, None), leaf_limit)


def kernel_inputs(rows: Problem, settings: Settings) -> SweepInputs:
    """The cross-entropy of log-probabilities is their inner product with *minus* the target."""
    target = -rows.y if settings.objective == INNER_PRODUCT else rows.y
    return SweepInputs(pad(rows.x), target.astype(np.float32, order="C"), rows.weight.astype(np.float32, order="C"))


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


class MemoryDescent(Descent):
    """Many steps run in one call of the kernel. `start` and the results are in the given `coordinates`."""

    def __init__(
        self, coordinates: Coordinates, start: Splits, rng: np.random.Generator, check: Check, blended: bool = False
    ) -> None:
        problem = coordinates.problem
        with_dense_leaves = replace(problem, model=problem.model._replace(max_features=None))
        super().__init__(with_dense_leaves, problem, start, rng, blended)
        self._y_variance = coordinates.y_variance
        self._check = check
        self._inputs = kernel_inputs(problem, self.settings(1.0))

    def run(self, alpha: float, steps: int, batch_size: int = BATCH_SIZE) -> float:
        n_rows, parameters = len(self.problem), self.parameters
        batch_size = min(batch_size, n_rows)
        is_grouped = self.n_splits >= _MIN_GROUPED_SPLITS and n_rows > 2 * batch_size
        order = self.grouped_order(self._inputs.x, self.rng) if is_grouped else self.rng.permutation(n_rows)
        starts = np.arange(steps) * batch_size % len(order)
        order = np.concatenate([order, order[:batch_size]])  # a minibatch may wrap around the end
        rates, settings, scratch = self._rates(alpha, steps), self.settings(alpha), scratch_for(parameters)
        self._adam = self._optimizer(self._node_moments(squares=False)[1][:, 0], batch_size)
        losses = np.full(n_rows, np.nan, np.float32)
        outputs = SweepOutputs(losses.reshape(-1, 1), parameters.zeros())

        steps_per_call = max(1, int(_WORK_PER_CALL / (batch_size * parameters.size)))
        for first in range(0, steps, steps_per_call):
            self._check()
            call = slice(first, first + steps_per_call)
            batches = Minibatches(order, starts[call], batch_size, rates[call])
            descend(batches, self._inputs, self.children, parameters, settings, outputs, self._adam, scratch)
        visited = ~np.isnan(losses)
        weight = self.problem.weight[visited]
        return float(weight @ losses[visited] / max(weight.sum(), TINY)) * self._y_variance

    def blend(self, x: np.ndarray, alpha: float) -> np.ndarray:
        """(rows, outputs): the Softmin-weighted raw values of the leaves, after a `run`."""
        tree = self.parameters
        values = np.empty((len(x), self.problem.y.shape[1]), np.float32)
        settings = Settings(x.shape[1], float(alpha), _CUTOFF, BLEND, softmax=False, backward=False)
        inputs = SweepInputs(pad(x), NO_ROWS, UNIT_WEIGHTS)
        outputs = SweepOutputs(values, grads=tree)  # a forward pass touches neither these nor the optimiser
        all_rows = Minibatches(np.arange(len(x)), starts=np.zeros(1, np.int64), size=len(x), rates=np.zeros((1, 2)))
        descend(all_rows, inputs, self.children, tree, settings, outputs, self._adam, scratch_for(tree))
        return values
