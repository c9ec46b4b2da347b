"""`Descent` on rows in memory, where many steps run in one call of the kernel."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...kernels.layout import NO_ROWS, UNIT_WEIGHTS, Settings, SweepInputs, SweepOutputs, pad
from ...losses import BLEND
from ...trees.leaf_fits import center_sums
from ...trees.splits import Splits
from .base import CUTOFF, Descent, kernel_target
from .coordinates import Coordinates

BATCH_SIZE = 256

_WORK_PER_CALL = 2e9  # multiply-adds between two chances to stop
_MIN_GROUPED_SPLITS = 32  # in a smaller tree, sorting the rows by their leaf saves the kernel little


class MemoryDescent(Descent):
    """`start` and the results are in the given `coordinates`. `check` is called now and then, and raises to stop."""

    def __init__(
        self,
        coordinates: Coordinates,
        start: Splits,
        rng: np.random.Generator,
        check: Callable[[], None],
        blended: bool = False,
    ) -> None:
        problem = coordinates.problem
        with_dense_leaves = replace(problem, model=problem.model._replace(max_features=None))
        super().__init__(with_dense_leaves, problem, start, rng, blended)
        self.coordinates = coordinates
        self.check = check

    def run(self, alpha: float, steps: int, batch_size: int = BATCH_SIZE) -> float:
        from ...kernels.fitting.descent import Minibatches, descend
        from ...kernels.softmin.walk import scratch_for

        coordinates = self.coordinates
        parameters = self.parameters
        batch_size = min(batch_size, len(self.problem))
        order, starts = self._deal(steps, batch_size)
        rates = self._rates(alpha, steps)
        settings = self.settings(alpha)
        _, means, _ = center_sums(self._node_sums(squares=False))
        optimizer = self._optimizer(means[:, 0], batch_size)
        inputs = SweepInputs(coordinates.x32, kernel_target(coordinates.y32, settings), coordinates.weight32)
        losses = np.full((len(self.problem), 1), np.nan, np.float32)
        outputs = SweepOutputs(losses, parameters.zeros())
        scratch = scratch_for(parameters)

        steps_per_call = max(1, int(_WORK_PER_CALL / (batch_size * parameters.size)))
        for first in range(0, steps, steps_per_call):
            self.check()
            call = slice(first, first + steps_per_call)
            batches = Minibatches(order, starts[call], batch_size, rates[call])
            descend(batches, inputs, self.children, parameters, settings, outputs, optimizer, scratch)
        return self._mean_loss(losses[:, 0])

    def blend(self, x: np.ndarray, alpha: float) -> np.ndarray:
        """(rows, outputs): the Softmin-weighted raw values of the leaves. Rows and values are in `coordinates`."""
        from ...kernels.fitting.descent import Minibatches, descend
        from ...kernels.softmin.walk import scratch_for

        parameters = self.parameters
        values = np.empty((len(x), self.problem.y.shape[1]), np.float32)
        settings = Settings(x.shape[1], float(alpha), CUTOFF, BLEND, softmax=False, backward=False)
        inputs = SweepInputs(pad(x), NO_ROWS, UNIT_WEIGHTS)
        outputs = SweepOutputs(values, grads=parameters)  # which a forward pass does not touch
        all_rows = Minibatches(np.arange(len(x)), starts=np.zeros(1, np.int64), size=len(x), rates=np.zeros((1, 2)))
        idle = self._optimizer(np.zeros((2 * self.n_splits + 1, x.shape[1])), len(x))
        descend(all_rows, inputs, self.children, parameters, settings, outputs, idle, scratch_for(parameters))
        return values

    def _deal(self, steps: int, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Shuffle the rows once. Returns their order, and where in it each step's minibatch starts."""
        n_rows = len(self.problem)
        if self.n_splits < _MIN_GROUPED_SPLITS or n_rows <= 2 * batch_size:
            order = self.rng.permutation(n_rows)
        else:
            order = self.grouped_order(self.coordinates.x32, self.rng)
        starts = np.arange(steps) * batch_size % len(order)
        return np.concatenate([order, order[:batch_size]]), starts  # a minibatch may wrap around the end

    def _mean_loss(self, losses: np.ndarray) -> float:
        """In the units of the original problem, over the rows that a step visited. The others' losses are NaN."""
        visited = ~np.isnan(losses)
        weight = self.problem.weight[visited]
        return float(weight @ losses[visited] / max(weight.sum(), 1e-300)) * self.coordinates.y_variance
