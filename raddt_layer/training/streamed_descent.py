"""`Descent` on a stream: the gradient of each step is a sum over threads and ranks."""

from functools import partial

import numpy as np
import torch

from .annealing import Descent
from .gradients import KernelBatches, TorchBatches
from .nodes import Splits
from .stream import Stream

_ROWS_PER_THREAD = 2048  # of a step. The parts do not depend on `n_jobs`, so neither does their sum.
_WINDOW_CELLS = 2**21  # of the rows that a thread holds at a time
_MAX_WHITENED = (128, 2**24)  # features, and splits × features²


class StreamedDescent(Descent):
    """Deep nodes hold thin slices of the rows. So each split is trained in coordinates that whiten its own rows, in
    which α has the same meaning at every depth."""

    rows: Stream

    def __init__(self, stream: Stream, start: Splits, rng: np.random.Generator, device: torch.device | None) -> None:
        self.stream, self.device = stream, device
        sample = stream.sample(max(60 * len(start.children), 20_000), rng)
        super().__init__(sample, stream.blank, start, rng)

    def run(self, alpha: float, steps: int, batch_size: int) -> float:
        from ..kernels import descent, softmin

        stream, shared, n_splits = self.stream, self.parameters, len(self.children)
        means, covariances = self._node_moments(can_whiten(stream, n_splits))
        own, turns = shared, None
        if covariances.size and n_splits:
            roots = np.linalg.cholesky(covariances[:n_splits])
            basis = np.linalg.inv(roots)  # from a row to its whitened form
            weight = (self.splits.weight[:, None] @ roots)[:, 0]
            norm = np.linalg.norm(weight, axis=1).clip(1e-30)
            shared.split_bias[:] /= norm
            own = shared._replace(split_weight=softmin.pad(weight / norm[:, None]))
            means[:n_splits] = (basis @ means[:n_splits, :, None])[..., 0]
            turns = [softmin.pad(b.reshape(-1, b.shape[2])).reshape(*b.shape[:2], -1) for b in (basis, basis.mT)]
            descent.turn(turns[0], own.split_weight, shared.split_weight)
        settings, optimizers, rates = self._settings(alpha), self._optimizers(means), self._rates(alpha, steps)
        # Leaves are as far apart as the tree is fine, and a step sees few rows of each.
        rates *= [(1 + 4 * n_splits / batch_size) ** -0.5, 1 if self.problem.model.classify else (n_splits + 1) ** -0.4]

        mine = stream.own_share(batch_size)
        n_parts = min(-(-mine // _ROWS_PER_THREAD), 1 if self.device else mine)
        ends = np.cumsum([array.size for array in shared])
        flat = np.zeros((max(n_parts, 1), ends[-1]), np.float32)
        grads = [
            softmin.Parameters(*map(np.reshape, np.split(row, ends[:-1]), (a.shape for a in shared))) for row in flat
        ]
        own_grads = grads[0] if turns is None else grads[0]._replace(split_weight=np.zeros_like(own.split_weight))
        kind = KernelBatches if self.device is None else partial(TorchBatches, device=self.device)
        width = self.problem.n_features + self.problem.y.shape[1]
        n_windows = -(-steps // int(np.clip(_WINDOW_CELLS // (width * min(batch_size, _ROWS_PER_THREAD)), 1, 64)))

        def deal(count: int, rng: np.random.Generator) -> KernelBatches:
            return kind(stream.draw(count * -(-mine // n_parts), rng), count, self, settings, rng)

        for window in np.array_split(rates, n_windows):
            stream.check()
            parts = list(stream.table.runner.map(partial(deal, len(window)), self.rng.spawn(n_parts)))
            for index, (split_rate, leaf_rate) in enumerate(window):
                calls = [partial(part.add_gradient, index, shared, g) for part, g in zip(parts, grads, strict=False)]
                stream.table.runner.call_all(calls)
                descent.collect(flat)
                if stream.table.ranks.count > 1:
                    flat[0] = stream.table.ranks.total(flat[0])
                if turns is not None:
                    descent.turn(turns[1], grads[0].split_weight, own_grads.split_weight)
                penalties = self.problem.l1 * batch_size, (0.0, 0.0)
                descent.step(own, own_grads, settings, split_rate, leaf_rate, *penalties, *optimizers)
                flat[0] = 0
                if turns is not None:
                    descent.turn(turns[0], own.split_weight, shared.split_weight)
        loss, mass = stream.table.ranks.total(sum((part.loss_and_mass() for part in parts), np.zeros(2)))
        return float(loss / max(mass, 1e-300))

    def _node_moments(self, squared: bool) -> tuple[np.ndarray, np.ndarray]:
        width = self.problem.n_features
        sums = self._node_sums(width * squared, width * (not squared))
        count = sums[:, :1, :1] + 1e-9
        means = sums[:, :1, 1:] / count
        spread = (sums[:, 1:, 1:] - sums[:, 1:, :1] * means) / count
        return means[:, 0], spread + (1e-3 + 1 / (count + 1)) * np.eye(width) if squared else spread


def can_whiten(stream: Stream, n_nodes: int) -> bool:
    width = stream.blank.n_features
    return not stream.blank.sparse and width <= _MAX_WHITENED[0] and n_nodes * width**2 <= _MAX_WHITENED[1]
