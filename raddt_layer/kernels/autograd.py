"""The Softmin kernel as differentiable torch functions, for float32 on the CPU.

Both take, as their last arguments, the five tensors that can have gradients:

    x (rows, features), split_weight (splits, features), split_threshold (splits,), leaf_bias (leaves, outputs),
    and leaf_weight (leaves, outputs, features), which is None for constant leaves.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import topology
from ..losses import BLEND, INNER_PRODUCT
from . import ordering
from .eligibility import is_plain
from .jit import map_rows
from .layout import NO_ROWS, UNIT_WEIGHTS, Parameters, Settings, SweepInputs, SweepOutputs, pad
from .softmin import sweep
from .walk import scratch_for

_N_TENSORS = 5
_NO_GRADIENTS = (False,) * _N_TENSORS

# Below any of these, sorting the rows by their leaf costs more than it saves.
_MIN_SORTED_LEAVES = 64
_MIN_SORTED_ROWS = 64
_MIN_SORTED_ALPHA = 4

# Rough figures, which only decide how many threads are used.
_LIVE_LEAVES_PER_LEVEL = 8  # of a group, however large α is
_WORK_PER_SPLIT = 16  # in multiply-adds, apart from those of its margin
_WORK_PER_OUTPUT = 2  # the same for a leaf's value


class Job(NamedTuple):
    """What to compute, apart from the tensors that take gradients. See `Settings` for the first four."""

    alpha: float
    cutoff: float
    objective: int
    softmax: bool
    reference: Callable[..., Tensor]  # the same function of the same five tensors, in plain torch


@lru_cache(maxsize=8)
def heap_children(n_splits: int) -> np.ndarray:
    """The `children` of the complete tree with so many splits."""
    return topology.heap(n_splits.bit_length())


class _Call:
    """The five tensors in the kernel's layout, on which it can run forward and then backward."""

    def __init__(self, tensors: Sequence[Any], alpha: float) -> None:
        x, weight, threshold, bias = (tensor.numpy(force=True) for tensor in tensors[:-1])
        if tensors[-1] is None:
            slopes = np.empty((bias.size, 0), np.float32)
        else:
            slopes = tensors[-1].numpy(force=True).reshape(bias.size, -1)
        self.width = x.shape[1]
        self.n_leaves, self.n_outputs = bias.shape
        self.x = pad(x)
        self.children = heap_children(len(threshold))
        self.parameters = Parameters(pad(weight), -threshold, pad(slopes), bias.ravel())
        self.order = np.arange(len(x))
        if self.n_leaves >= _MIN_SORTED_LEAVES and len(x) >= _MIN_SORTED_ROWS and alpha >= _MIN_SORTED_ALPHA:
            self.order = ordering.by_leaf(self.x, self.children, self.parameters, self.order)

    def run(
        self, job: Job, target: np.ndarray, row_weight: np.ndarray, needed: Sequence[bool]
    ) -> tuple[np.ndarray, list[Tensor | None]]:
        """The rows' results, and for each of the five tensors its gradient if that is `needed`."""
        backward = any(needed)
        settings = Settings(self.width, job.alpha, job.cutoff, job.objective, job.softmax, backward)
        inputs = SweepInputs(self.x, target, row_weight)
        results = np.empty((len(self.x), self.n_outputs if job.objective == BLEND else 1), np.float32)
        grad_x = np.empty_like(self.x) if needed[0] else NO_ROWS

        def sweep_rows(start: int, stop: int) -> Parameters:
            """Threads write to different rows of `results` and `grad_x`, but each needs its own `grads`."""
            grads = self.parameters.zeros() if backward else self.parameters
            outputs = SweepOutputs(results, grads, grad_x)
            scratch = scratch_for(self.parameters)
            sweep(self.order[start:stop], inputs, self.children, self.parameters, settings, outputs, scratch)
            return grads

        grads, *others = map_rows(sweep_rows, len(self.x), self._work_per_row(job.alpha))
        if not backward:
            return results, [None] * _N_TENSORS
        for other in others:
            for array, addend in zip(grads, other, strict=True):
                array += addend
        return results, self._as_tensors(grad_x, grads, needed)

    def _work_per_row(self, alpha: float) -> float:
        """An estimate, in multiply-adds. There are about as many live splits as live leaves."""
        live_leaves = _LIVE_LEAVES_PER_LEVEL * self.n_leaves.bit_length() + self.n_leaves / max(alpha, 1)
        split_work = self.width + _WORK_PER_SPLIT
        leaf_work = self.n_outputs * (self.parameters.leaf_weight.shape[1] + _WORK_PER_OUTPUT)
        return min(self.n_leaves, live_leaves) * (split_work + leaf_work)

    def _as_tensors(self, grad_x: np.ndarray, grads: Parameters, needed: Sequence[bool]) -> list[Tensor | None]:
        """From the kernel's layout back to that of the five tensors."""
        arrays = (
            grad_x[:, : self.width],
            grads.split_weight[:, : self.width],
            -grads.split_bias,
            grads.leaf_bias.reshape(self.n_leaves, self.n_outputs),
            grads.leaf_weight.reshape(self.n_leaves, self.n_outputs, -1)[:, :, : self.width],
        )
        return [torch.from_numpy(array) if need else None for array, need in zip(arrays, needed, strict=True)]


def _reference_gradients(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    """For double backward and batched gradients, which only torch can do."""
    needed = ctx.needs_input_grad[-_N_TENSORS:]
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Views keep a path from one input to another, such as a shared parameter, from being counted twice.
        inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in ctx.saved_tensors]
        wanted: list[Any] = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
        result = ctx.job.reference(*inputs)
        found = iter(torch.autograd.grad(result, wanted, grad, create_graph=create_graph, allow_unused=True))
    return [next(found) if need else None for need in needed]


def _array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy(force=True))


class Blend(torch.autograd.Function):
    """Σ_t S_t · leaf_t. The backward pass walks the tree again, so nothing of size rows × leaves is kept."""

    @staticmethod
    def forward(ctx: Any, job: Job, *tensors: Tensor | None) -> Tensor:
        ctx.job = job
        ctx.call = _Call(tensors, job.alpha)
        ctx.save_for_backward(*tensors)
        blend, _ = ctx.call.run(job, NO_ROWS, UNIT_WEIGHTS, _NO_GRADIENTS)
        return torch.from_numpy(blend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or not is_plain(grad):
            return None, *_reference_gradients(ctx, grad)
        _ = ctx.saved_tensors  # raises if one was changed in place: ctx.call shares their memory
        job = ctx.job._replace(objective=INNER_PRODUCT)
        _, grads = ctx.call.run(job, _array(grad), UNIT_WEIGHTS, ctx.needs_input_grad[-_N_TENSORS:])
        return None, *grads


class WeightedLoss(torch.autograd.Function):
    """Σ_rows weight · Σ_t S_t · cost. The result is a scalar, so one walk gives it and, if `backward`, its gradient."""

    @staticmethod
    def forward(ctx: Any, job: Job, target: Tensor, weight: Tensor, backward: bool, *tensors: Tensor | None) -> Tensor:
        needed = ctx.needs_input_grad[-_N_TENSORS:] if backward else _NO_GRADIENTS
        row_weight = _array(weight)
        losses, ctx.grads = _Call(tensors, job.alpha).run(job, _array(target), row_weight, needed)
        ctx.job = job
        ctx.save_for_backward(*tensors)
        return torch.from_numpy(np.asarray((losses[:, 0] * row_weight).sum()))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            grads = _reference_gradients(ctx, grad)
        else:
            grads = [None if stored is None else stored * grad for stored in ctx.grads]
        return None, None, None, None, *grads
