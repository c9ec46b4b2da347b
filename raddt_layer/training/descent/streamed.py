"""`Descent` on a stream.

Each rank takes a share of every minibatch, and divides it into *parts* for its threads. A step's gradient is the sum
over all parts of all ranks, so the ranks' trees stay equal. Rows are drawn for a *window* of several steps at a time.
While one thread takes a window's steps, of which the optimiser's part is serial, the others read the next window.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from ...functional import Shape
from ...kernels.fitting.descent import Optimizer, change_basis, step
from ...kernels.layout import Parameters, Settings, SweepOutputs, pad
from ...kernels.softmin.sweep import sweep
from ...kernels.softmin.walk import scratch_for
from ...layer.backends import frontier
from ...layer.leaves import Leaves
from ...layer.router import Router
from ...losses import INNER_PRODUCT, SquaredError
from ...trees.leaf_fits import TINY
from ...trees.problem import Problem
from ...trees.splits import Splits
from ..table import Stream
from .descent import Descent, kernel_inputs

_ROWS_PER_THREAD = 2048  # of a step. The parts do not depend on `n_jobs`, so neither does their sum.
_WINDOW_CELLS = 2**21  # of the rows of one part
_MAX_WINDOW_STEPS = 64  # a fit can be stopped only between windows

# The leaves start from a fit to a sample. A larger one would give a better start, and take longer to read.
_START_ROWS_PER_SPLIT = 60
_MIN_START_ROWS = 20_000

# Whitening costs features² for each row that is summed, and keeps a few matrices of that size for each split.
_MAX_WHITENED_FEATURES = 128
_MAX_WHITENED_CELLS = 2**24
_VARIANCE_FLOOR = 1e-3  # of the scaled features. It limits how far the thin directions of a node's rows are stretched.

# See `_rate_factors`. Both were found by trial: lower rates give less noise, and slower progress.
_FEW_ROWS_PER_SPLIT = 4
_LEAF_RATE_EXPONENT = -0.4


def can_whiten(problem: Problem, n_nodes: int) -> bool:
    """Whether so many nodes can each have whitened coordinates. Sparse splits need the original columns."""
    width = problem.n_features
    return width <= _MAX_WHITENED_FEATURES and n_nodes * width**2 <= _MAX_WHITENED_CELLS and not problem.sparse


class SplitWhitening:
    """Coordinates of its own for each split, in which the rows that reach it are uncorrelated and of unit variance.

    It holds the splits twice: the optimiser steps on whitened ones, and the kernel reads the original `parameters`.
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
        self._whitened = parameters._replace(split_weight=pad(weight / norm[:, None]))  # the other arrays are shared
        self._gradient = np.zeros_like(self._whitened.split_weight)
        change_basis(self._to_original, self._whitened.split_weight, self._original.split_weight)

    def step(self, grads: Parameters, objective: int, optimizer: Optimizer, *rates: float) -> None:
        """The kernel's `step` in these coordinates, given the gradients by the original parameters."""
        change_basis(self._to_whitened, grads.split_weight, self._gradient)
        step(self._whitened, grads._replace(split_weight=self._gradient), objective, optimizer, *rates)
        change_basis(self._to_original, self._whitened.split_weight, self._original.split_weight)


class Part:
    """One part's `rows` for a window, dealt into `count` minibatches for the tree of `descent` as it is now.

    With a `device`, its gradients are taken there by the pruned frontier. The parameters stay on the CPU.
    """

    def __init__(
        self,
        rows: Problem,
        count: int,
        descent: Descent,
        settings: Settings,
        rng: np.random.Generator,
        device: torch.device | None,
    ) -> None:
        self._descent = descent
        self._settings = settings
        self._device = device
        self._inputs = kernel_inputs(rows, settings)
        self._losses = np.zeros((len(rows), 1), np.float32)
        order = descent.grouped_order(self._inputs.x, rng) if device is None else rng.permutation(len(rows))
        self._batches = np.array_split(order, count)

    def add_gradient(self, index: int, grads: Parameters) -> None:
        """Add to `grads` the gradient of the weighted loss, summed over minibatch number `index`."""
        rows, children, tree = self._batches[index], self._descent.children, self._descent.parameters
        if self._device is None:
            outputs = SweepOutputs(self._losses, grads)
            sweep(rows, self._inputs, children, tree, self._settings, outputs, scratch_for(tree))
        else:
            self._sweep_on_device(rows, grads)

    def loss_and_mass(self) -> np.ndarray:
        """The sum of the weighted losses that `add_gradient` met, and that of the rows' weights."""
        weight = self._inputs.row_weight
        return np.array([weight @ self._losses[:, 0], weight.sum()], np.float64)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _sweep_on_device(self, rows: np.ndarray, grads: Parameters) -> None:
        descent, settings, loss = self._descent, self._settings, self._descent.problem.model.loss
        send = partial(torch.tensor, device=self._device)
        x, target, weight = (send(array[rows]) for array in self._inputs)
        tensors = [send(array, requires_grad=True) for array in descent.parameters]
        split_weight, split_bias, leaf_weight, leaf_bias = tensors
        router = Router(split_weight, -split_bias, Shape(descent.children), torch.tensor(settings.alpha), False)
        bias = leaf_bias.reshape(-1, target.shape[1])
        slopes = leaf_weight.reshape(*bias.shape, -1) if leaf_weight.numel() else None
        is_linked = settings.objective == INNER_PRODUCT  # the leaves are stored as outputs, and the step sees to that
        leaves = Leaves(bias, slopes, SquaredError() if is_linked else loss)
        row, share, outputs = frontier.live_leaves(x, router, leaves, settings.cutoff)
        costs = (outputs * target[row]).sum(dim=-1) if is_linked else loss.tensor_value(outputs, target[row])
        row_losses = torch.zeros_like(weight).index_add(0, row, share * costs)
        found = torch.autograd.grad(row_losses @ weight, tensors, materialize_grads=True)
        for total, gradient in zip(grads, found, strict=True):
            total += gradient.numpy(force=True)
        self._losses[rows, 0] = row_losses.numpy(force=True)


class StreamedDescent(Descent):
    """Deep nodes hold thin slices of the rows. With `SplitWhitening`, α has the same meaning at every depth."""

    def __init__(self, stream: Stream, start: Splits, rng: np.random.Generator, device: torch.device | None) -> None:
        self._stream = stream
        self._runner = stream.table.runner
        self._device = device
        sample = stream.sample(max(_START_ROWS_PER_SPLIT * len(start.children), _MIN_START_ROWS), rng)
        super().__init__(sample, stream.table.blank, start, rng)

    def run(self, alpha: float, steps: int, batch_size: int) -> float:
        whitens = self.n_splits > 0 and can_whiten(self.problem, self.n_splits)
        mass, centers, grams = self._node_moments(squares=whitens)
        take_step: Callable[..., None] = partial(step, self.parameters)
        if whitens:
            splits = slice(self.n_splits)
            whitening = SplitWhitening(self.parameters, mass[splits], grams[splits])
            centers[splits] = centers[splits] @ whitening.inverse_roots.mT
            take_step = whitening.step
        optimizer = self._optimizer(centers[:, 0], batch_size)
        settings = self.settings(alpha)
        rates = self._rates(alpha, steps) * self._rate_factors(batch_size)

        # The windows do not depend on this rank's share of the rows, for all ranks meet between two of them.
        cells_per_step = (self.problem.n_features + self.problem.y.shape[1]) * min(batch_size, _ROWS_PER_THREAD)
        window_steps = np.clip(_WINDOW_CELLS // cells_per_step, 1, _MAX_WINDOW_STEPS)
        windows = np.array_split(rates, math.ceil(steps / window_steps))

        for window, parts in zip(windows, self._deal([*map(len, windows)], batch_size, settings), strict=True):
            for grads, (split_rate, leaf_rate) in zip(self._gradients(parts, len(window)), window, strict=True):
                take_step(grads, settings.objective, optimizer, split_rate, leaf_rate)
        loss, weight = self._runner.ranks.total(sum((part.loss_and_mass() for part in parts), np.zeros(2)))
        return float(loss / max(weight, TINY))

    def _rate_factors(self, batch_size: int) -> list[float]:
        """The factors by which a large tree slows down its splits and its leaves.

        The more splits, the fewer rows of a step reach each, and the noisier its gradient. And the finer a regression
        tree, the closer the values of neighbouring leaves. That is not so for logits.
        """
        split_factor = (1 + _FEW_ROWS_PER_SPLIT * self.n_splits / batch_size) ** -0.5
        leaf_factor = 1.0 if self.problem.model.loss.has_classes else (self.n_splits + 1) ** _LEAF_RATE_EXPONENT
        return [split_factor, leaf_factor]

    def _deal(self, lengths: list[int], batch_size: int, settings: Settings) -> Iterator[list[Part]]:
        """The parts of each window of so many steps. A device takes all of this rank's rows as one part.

        Rows are read one window ahead. They are dealt into minibatches only when their window starts, as that groups
        them by the leaves of the tree as it is then.
        """
        own_rows = self._stream.own_share(batch_size)
        n_parts = math.ceil(own_rows / (_ROWS_PER_THREAD if self._device is None else batch_size))

        def read(steps: int, rng: np.random.Generator) -> Callable[[], Part]:
            rows = self._stream.draw(steps * math.ceil(own_rows / n_parts), rng)
            return partial(Part, rows, steps, self, settings, rng, self._device)

        readings = (self._runner.begin([partial(read, n, rng) for rng in self.rng.spawn(n_parts)]) for n in lengths)
        finish_reading = next(readings, None)
        while finish_reading is not None:
            self._runner.check_on_all_ranks()
            parts = self._runner.call_all(finish_reading())
            finish_reading = next(readings, None)
            yield parts

    def _gradients(self, parts: list[Part], steps: int) -> Iterator[Parameters]:
        """That of each step of a window, summed over all parts of all ranks. Each is valid until the next.

        The parts' gradients are views of the rows of one array, so that they are added up and sent as a whole.
        """
        flat = np.zeros((max(len(parts), 1), self.parameters.size), np.float32)  # a rank without rows needs the sum too
        grads = [self.parameters.views_of(row) for row in flat]
        for index in range(steps):
            pairs = zip(parts, grads, strict=False)
            self._runner.call_all([partial(part.add_gradient, index, own) for part, own in pairs])
            for other in flat[1:]:
                flat[0] += other
            if self._runner.ranks.count > 1:
                flat[0] = self._runner.ranks.total(flat[0])
            yield grads[0]
            flat[:] = 0
