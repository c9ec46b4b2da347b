"""`Descent` on a stream: the gradient of each step is a sum over threads and ranks."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch

from ...trees.leaf_fits import center_sums
from ..data.splits import Splits
from ..data.stream import Stream
from .annealing import Descent
from .gradients import KernelBatches, TorchBatches

if TYPE_CHECKING:
    from ...kernels.softmin import Parameters

_ROWS_PER_THREAD = 2048  # of a step. The parts do not depend on `n_jobs`, so neither does their sum.
_WINDOW_CELLS = 2**21  # of the rows that a thread holds at a time
_MAX_WHITENED = (128, 2**24)  # features, and splits × features²


class StreamedDescent(Descent):
    """Deep nodes hold thin slices of the rows. So each split is trained in coordinates that whiten its own rows, in
    which α has the same meaning at every depth."""

    def __init__(self, stream: Stream, start: Splits, rng: np.random.Generator, device: torch.device | None) -> None:
        self.stream, self.device = stream, device
        sample = stream.sample(max(60 * len(start.children), 20_000), rng)
        super().__init__(sample, stream.blank, start, rng)

    def run(self, alpha: float, steps: int, batch_size: int) -> float:
        from ...kernels import descent

        stream, problem, n_splits = self.stream, self.problem, len(self.children)
        whiten = n_splits > 0 and can_whiten(stream, n_splits)
        widths = (problem.n_features, 0) if whiten else (0, problem.n_features)
        count, means, centered = center_sums(self._node_sums(*widths))
        whitening = (
            _Whitening(self.parameters, count[:n_splits], means[:n_splits], centered[:n_splits]) if whiten else None
        )
        settings, optimizers, rates = self._settings(alpha), self._optimizers(means[:, 0]), self._rates(alpha, steps)
        # A step sees few rows of each node, and neighbouring leaves are the closer the finer the tree.
        rates *= [(1 + 4 * n_splits / batch_size) ** -0.5, 1 if problem.model.classify else (n_splits + 1) ** -0.4]

        mine, runner, ranks = stream.own_share(batch_size), stream.table.runner, stream.table.ranks
        n_parts = min(-(-mine // _ROWS_PER_THREAD), 1 if self.device else mine)
        flat, grads = _gradient_rows(self.parameters, max(n_parts, 1))
        kind = KernelBatches if self.device is None else partial(TorchBatches, device=self.device)
        cells = (problem.n_features + problem.y.shape[1]) * min(batch_size, _ROWS_PER_THREAD)

        def deal(count: int, rng: np.random.Generator) -> KernelBatches:
            return kind(stream.draw(count * -(-mine // n_parts), rng), count, self, settings, rng)

        for window in np.array_split(rates, -(-steps // int(np.clip(_WINDOW_CELLS // cells, 1, 64)))):
            stream.check()
            parts = list(runner.map(partial(deal, len(window)), self.rng.spawn(n_parts)))
            for index, (split_rate, leaf_rate) in enumerate(window):
                pairs = zip(parts, grads, strict=False)
                runner.call_all([partial(part.add_gradient, index, self.parameters, own) for part, own in pairs])
                descent.collect(flat)
                if ranks.count > 1:
                    flat[0] = ranks.total(flat[0])
                trained = (self.parameters, grads[0]) if whitening is None else whitening.inward(grads[0])
                descent.step(
                    *trained, settings, split_rate, leaf_rate, problem.l1 * batch_size, (0.0, 0.0), *optimizers
                )
                flat[0] = 0
                if whitening is not None:
                    whitening.outward()
        loss, mass = ranks.total(sum((part.loss_and_mass() for part in parts), np.zeros(2)))
        return float(loss / max(mass, 1e-300))


class _Whitening:
    """Each split's weights in the coordinates of its own rows, with unit norm there. It moves `means` into them too."""

    def __init__(self, parameters: "Parameters", count: np.ndarray, means: np.ndarray, centered: np.ndarray) -> None:
        from ...kernels.softmin import pad

        n_splits, width, _ = centered.shape
        roots = np.linalg.cholesky(centered / (count + 1e-9) + (1e-3 + 1 / (count + 1)) * np.eye(width))
        basis = np.linalg.inv(roots)
        means[:] = means @ basis.mT
        weight = (parameters.split_weight[:, None, :width] @ roots)[:, 0]
        norm = np.linalg.norm(weight, axis=1).clip(1e-30)
        parameters.split_bias[:] /= norm
        self.outer, self.inner = parameters, parameters._replace(split_weight=pad(weight / norm[:, None]))
        self.gradient = np.zeros_like(self.inner.split_weight)
        self.basis, self.transposed = (
            pad(b.reshape(-1, width)).reshape(n_splits, width, -1) for b in (basis, basis.mT)
        )
        self.outward()

    def inward(self, grads: "Parameters") -> tuple["Parameters", "Parameters"]:
        from ...kernels.descent import turn

        turn(self.transposed, grads.split_weight, self.gradient)
        return self.inner, grads._replace(split_weight=self.gradient)

    def outward(self) -> None:
        from ...kernels.descent import turn

        turn(self.basis, self.inner.split_weight, self.outer.split_weight)


def _gradient_rows(parameters: "Parameters", count: int) -> tuple[np.ndarray, list["Parameters"]]:
    """Gradients that are views of the rows of one array, which is summed and sent as a whole."""
    ends = np.cumsum([array.size for array in parameters])
    flat, shapes = np.zeros((count, ends[-1]), np.float32), [array.shape for array in parameters]
    return flat, [type(parameters)(*map(np.reshape, np.split(row, ends[:-1]), shapes)) for row in flat]


def can_whiten(stream: Stream, n_nodes: int) -> bool:
    width = stream.blank.n_features
    return not stream.blank.sparse and width <= _MAX_WHITENED[0] and n_nodes * width**2 <= _MAX_WHITENED[1]
