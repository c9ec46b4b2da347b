"""`Descent` on a stream.

Each rank takes a share of every minibatch, and divides it into *parts* for its threads. A step's gradient is the sum
over all parts of all ranks, so the ranks' trees stay equal. Rows are drawn for a *window* of several steps at a time.
While one thread takes a window's steps, of which the optimiser's part is serial, the others read the next window.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import zip_longest

import numpy as np
import torch

from ...kernels.layout import Parameters, Settings
from ...trees.leaf_fits import center_sums
from ...trees.problem import Problem
from ...trees.splits import Splits
from ..data.stream import Stream
from .base import Descent
from .gradients import Batches, KernelBatches, TorchBatches
from .whitening import SplitWhitening

_ROWS_PER_THREAD = 2048  # of a step. The parts do not depend on `n_jobs`, so neither does their sum.
_WINDOW_CELLS = 2**21  # of the rows of one part
_MAX_WINDOW_STEPS = 64  # a fit can be stopped only between windows

# The leaves start from a fit to a sample. A larger one would give a better start, and take longer to read.
_START_ROWS_PER_SPLIT = 60
_MIN_START_ROWS = 20_000

# Whitening costs features² for each row that is summed, and keeps a few matrices of that size for each split.
_MAX_WHITENED_FEATURES = 128
_MAX_WHITENED_CELLS = 2**24

# See `_rate_factors`. Both were found by trial: lower rates give less noise, and slower progress.
_FEW_ROWS_PER_SPLIT = 4
_LEAF_RATE_EXPONENT = -0.4

_Drawn = tuple[Problem, np.random.Generator]  # one part's rows for a window, and its generator


def can_whiten(stream: Stream, n_nodes: int) -> bool:
    """Whether so many nodes can each have whitened coordinates. Sparse splits need the original columns."""
    width = stream.blank.n_features
    affordable = width <= _MAX_WHITENED_FEATURES and n_nodes * width**2 <= _MAX_WHITENED_CELLS
    return affordable and not stream.blank.sparse


class StreamedDescent(Descent):
    """Deep nodes hold thin slices of the rows. So each split is trained in coordinates that whiten its own rows, in
    which α has the same meaning at every depth. With a `device`, the gradients are taken there."""

    def __init__(self, stream: Stream, start: Splits, rng: np.random.Generator, device: torch.device | None) -> None:
        self.stream = stream
        self.device = device
        sample = stream.sample(max(_START_ROWS_PER_SPLIT * len(start.children), _MIN_START_ROWS), rng)
        super().__init__(sample, stream.blank, start, rng)

    def run(self, alpha: float, steps: int, batch_size: int) -> float:
        from ...kernels.fitting.descent import step

        whitening, centers = self._whitening_and_centers()
        optimizer = self._optimizer(centers, batch_size)
        settings = self.settings(alpha)
        rates = self._rates(alpha, steps) * self._rate_factors(batch_size)
        n_parts, part_rows = self._divide(batch_size)
        summed = _SummedGradient(self.parameters, n_parts, self.stream)
        windows = np.array_split(rates, self._count_windows(steps, batch_size))
        dealt = self._deal([len(window) for window in windows], n_parts, part_rows, settings)

        for window, parts in zip(windows, dealt, strict=True):
            for index, (split_rate, leaf_rate) in enumerate(window):
                grads = summed.compute(parts, index)
                if whitening is None:
                    step(self.parameters, grads, settings.objective, optimizer, split_rate, leaf_rate)
                else:
                    grads = whitening.whiten_gradients(grads)
                    step(whitening.whitened, grads, settings.objective, optimizer, split_rate, leaf_rate)
                    whitening.update_original()
        return self._mean_loss(parts)

    def _whitening_and_centers(self) -> tuple[SplitWhitening | None, np.ndarray]:
        """The whitening, if any, and the centre of each node's rows in the coordinates in which it is trained."""
        whiten = self.n_splits > 0 and can_whiten(self.stream, self.n_splits)
        mass, means, grams = center_sums(self._node_sums(squares=whiten))
        if not whiten:
            return None, means[:, 0]
        splits = slice(self.n_splits)
        whitening = SplitWhitening(self.parameters, mass[splits], grams[splits])
        means[splits] = whitening.whiten_points(means[splits])
        return whitening, means[:, 0]

    def _rate_factors(self, batch_size: int) -> list[float]:
        """The factors by which a large tree slows down its splits and its leaves.

        The more splits, the fewer rows of a step reach each, and the noisier its gradient. And the finer a regression
        tree, the closer the values of neighbouring leaves. That is not so for logits.
        """
        split_factor = (1 + _FEW_ROWS_PER_SPLIT * self.n_splits / batch_size) ** -0.5
        leaf_factor = 1.0 if self.problem.model.loss.has_classes else (self.n_splits + 1) ** _LEAF_RATE_EXPONENT
        return [split_factor, leaf_factor]

    def _divide(self, batch_size: int) -> tuple[int, int]:
        """This rank's number of parts, and the rows of each in one step. A device takes all rows as one part."""
        own_rows = self.stream.own_share(batch_size)
        if own_rows == 0:
            return 0, 0
        n_parts = _divide_up(own_rows, _ROWS_PER_THREAD) if self.device is None else 1
        return n_parts, _divide_up(own_rows, n_parts)

    def _count_windows(self, steps: int, batch_size: int) -> int:
        """It does not depend on this rank's share of the rows, for all ranks meet between two windows."""
        cells_per_step = (self.problem.n_features + self.problem.y.shape[1]) * min(batch_size, _ROWS_PER_THREAD)
        window_steps = int(np.clip(_WINDOW_CELLS // cells_per_step, 1, _MAX_WINDOW_STEPS))
        return _divide_up(steps, window_steps)

    def _deal(self, lengths: list[int], n_parts: int, part_rows: int, settings: Settings) -> Iterator[list[Batches]]:
        """The parts of each window of so many steps.

        Rows are read one window ahead. They are dealt into minibatches only when their window starts, as that groups
        them by the leaves of the tree as it is then.
        """
        runner = self.stream.table.runner

        def begin_reading(steps: int) -> Callable[[], list[_Drawn]]:
            return runner.begin([partial(self._draw, steps * part_rows, rng) for rng in self.rng.spawn(n_parts)])

        self.stream.check()
        finish_reading = begin_reading(lengths[0])
        for steps, next_steps in zip_longest(lengths, lengths[1:]):
            parts = runner.call_all([partial(self._batches, *drawn, steps, settings) for drawn in finish_reading()])
            if next_steps is None:
                yield parts
            else:
                finish_reading = begin_reading(next_steps)
                yield parts
                self.stream.check()

    def _draw(self, count: int, rng: np.random.Generator) -> _Drawn:
        return self.stream.draw(count, rng), rng

    def _batches(self, rows: Problem, rng: np.random.Generator, steps: int, settings: Settings) -> Batches:
        if self.device is None:
            return KernelBatches(rows, steps, self, settings, rng)
        return TorchBatches(rows, steps, self, settings, rng, self.device)

    def _mean_loss(self, parts: list[Batches]) -> float:
        """Over one window's rows on all ranks."""
        own = sum((part.loss_and_mass() for part in parts), np.zeros(2))
        loss, mass = self.stream.table.ranks.total(own)
        return float(loss / max(mass, 1e-300))


class _SummedGradient:
    """The parts' gradients are views of the rows of one array, so that they are added up and sent as a whole."""

    def __init__(self, parameters: Parameters, n_parts: int, stream: Stream) -> None:
        self._parameters = parameters
        self._runner = stream.table.runner
        self._ranks = stream.table.ranks
        self._flat = np.zeros((max(n_parts, 1), parameters.size), np.float32)  # a rank without rows needs the sum too
        self._grads = [_shaped_like(parameters, row) for row in self._flat]

    def compute(self, parts: list[Batches], index: int) -> Parameters:
        """The gradient on minibatch `index` of all parts of all ranks. It is valid until the next call."""
        from ...kernels.fitting.descent import collect

        self._flat[0] = 0  # `collect` has cleared the other rows
        pairs = zip(parts, self._grads, strict=False)
        self._runner.call_all([partial(part.add_gradient, index, self._parameters, grads) for part, grads in pairs])
        collect(self._flat)
        if self._ranks.count > 1:
            self._flat[0] = self._ranks.total(self._flat[0])
        return self._grads[0]


def _shaped_like(parameters: Parameters, flat: np.ndarray) -> Parameters:
    """Views of consecutive pieces of `flat`."""
    ends = np.cumsum([array.size for array in parameters])
    pieces = np.split(flat, ends[:-1])
    return Parameters(*(piece.reshape(array.shape) for piece, array in zip(pieces, parameters, strict=True)))


def _divide_up(total: int, size: int) -> int:
    return -(-total // size)
