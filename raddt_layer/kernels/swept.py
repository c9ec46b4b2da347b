"""A layer's batch, laid out for the Softmin kernel and shared among threads."""

import numpy as np

from ..losses import BLEND
from . import ordering
from .calls import Arrays, Job, heap_children
from .jit import map_rows
from .layout import NO_ROWS, UNIT_WEIGHTS, Parameters, Settings, SweepInputs, SweepOutputs, pad
from .softmin import sweep
from .walk import scratch_for

# Below any of these, sorting the rows by their leaf costs more than it saves.
_MIN_SORTED_LEAVES = 64
_MIN_SORTED_ROWS = 64
_MIN_SORTED_ALPHA = 4

# Rough figures, which only decide how many threads are used.
_LIVE_LEAVES_PER_LEVEL = 8  # of a group, however large α is
_WORK_PER_SPLIT = 16  # in multiply-adds, apart from those of its margin
_WORK_PER_OUTPUT = 2  # the same for a leaf's value


class SweptCall:
    """A `Call` whose backward pass walks the tree again, so that nothing of size rows × leaves is kept."""

    def __init__(self, arrays: Arrays, job: Job) -> None:
        x, weight, threshold, bias, slopes = arrays
        self.job = job
        self.is_linear = slopes is not None
        slopes = np.empty((bias.size, 0), np.float32) if slopes is None else pad(slopes.reshape(bias.size, -1))
        self.width = x.shape[1]
        self.n_leaves, self.n_outputs = bias.shape
        self.x = pad(x)
        self.children = heap_children(len(threshold))
        self.parameters = Parameters(pad(weight), -threshold, slopes, bias.ravel())
        self.order = np.arange(len(x))
        if self.n_leaves >= _MIN_SORTED_LEAVES and len(x) >= _MIN_SORTED_ROWS and job.alpha >= _MIN_SORTED_ALPHA:
            self.order = ordering.by_leaf(self.x, self.children, self.parameters, self.order)

    def results(self, objective: int, target: np.ndarray) -> np.ndarray:
        results, _ = self._run(objective, SweepInputs(self.x, target, UNIT_WEIGHTS), NO_ROWS, backward=False)
        return results

    def gradients(
        self, objective: int, target: np.ndarray, row_weight: np.ndarray, of_rows: bool
    ) -> tuple[np.ndarray, Arrays]:
        grad_x = np.empty_like(self.x) if of_rows else NO_ROWS
        results, grads = self._run(objective, SweepInputs(self.x, target, row_weight), grad_x, backward=True)
        leaves = (self.n_leaves, self.n_outputs)
        return results, Arrays(
            x=np.ascontiguousarray(grad_x[:, : self.width]),
            split_weight=np.ascontiguousarray(grads.split_weight[:, : self.width]),
            split_threshold=-grads.split_bias,
            leaf_bias=grads.leaf_bias.reshape(leaves),
            leaf_weight=grads.leaf_weight.reshape(*leaves, -1)[:, :, : self.width] if self.is_linear else None,
        )

    def _run(
        self, objective: int, inputs: SweepInputs, grad_x: np.ndarray, backward: bool
    ) -> tuple[np.ndarray, Parameters]:
        job = self.job
        settings = Settings(self.width, job.alpha, job.cutoff, objective, job.softmax, backward)
        results = np.empty((len(self.x), self.n_outputs if objective == BLEND else 1), np.float32)

        def sweep_rows(start: int, stop: int) -> Parameters:
            """Threads write to different rows of `results` and `grad_x`, but each needs its own `grads`."""
            grads = self.parameters.zeros() if backward else self.parameters
            outputs = SweepOutputs(results, grads, grad_x)
            scratch = scratch_for(self.parameters)
            sweep(self.order[start:stop], inputs, self.children, self.parameters, settings, outputs, scratch)
            return grads

        grads, *others = map_rows(sweep_rows, len(self.x), self._work_per_row())
        for other in others if backward else ():
            for array, addend in zip(grads, other, strict=True):
                array += addend
        return results, grads

    def _work_per_row(self) -> float:
        """An estimate, in multiply-adds. There are about as many live splits as live leaves."""
        live_leaves = _LIVE_LEAVES_PER_LEVEL * self.n_leaves.bit_length() + self.n_leaves / max(self.job.alpha, 1)
        split_work = self.width + _WORK_PER_SPLIT
        leaf_work = self.n_outputs * (self.parameters.leaf_weight.shape[1] + _WORK_PER_OUTPUT)
        return min(self.n_leaves, live_leaves) * (split_work + leaf_work)
