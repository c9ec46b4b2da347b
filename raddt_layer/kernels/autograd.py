"""The Softmin kernel as differentiable torch functions, for float32 on the CPU."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import topology
from . import ordering, softmin
from .eligibility import is_plain
from .jit import map_rows
from .softmin import Parameters, Settings

_NOTHING = np.empty((0, 0), np.float32)
_UNIT_WEIGHTS = np.empty(0, np.float32)


class Job(NamedTuple):
    """What to compute, apart from the tensors that take gradients."""

    alpha: float
    cutoff: float
    objective: int
    softmax: bool
    reference: Callable[..., Tensor]  # the same function of the same five tensors, in plain torch


@lru_cache(maxsize=8)
def heap_children(n_splits: int) -> np.ndarray:
    return topology.heap(n_splits.bit_length())


class _Call:
    """The tensors (x, split_weight, split_threshold, leaf_bias, leaf_weight) in the kernel's layout."""

    def __init__(self, tensors: Sequence[Any], alpha: float) -> None:
        x, weight, threshold, bias, slopes = (None if t is None else t.numpy(force=True) for t in tensors)
        assert x is not None and weight is not None and threshold is not None and bias is not None  # noqa: PT018
        self.width, self.leaf_shape = x.shape[1], bias.shape
        self.x, self.children = softmin.pad(x), heap_children(len(threshold))
        slopes = np.empty((bias.size, 0), np.float32) if slopes is None else slopes.reshape(bias.size, -1)
        self.parameters = Parameters(softmin.pad(weight), -threshold, softmin.pad(slopes), bias.ravel())
        self.order = np.arange(len(x))
        if len(bias) >= 64 and len(x) >= 64 and alpha >= 4:  # below these, sorting costs more than it saves
            self.order = ordering.by_leaf(self.x, self.children, *self.parameters[:2], self.order)

    def run(
        self, job: Job, target: np.ndarray, row_weight: np.ndarray, needed: Sequence[bool]
    ) -> tuple[np.ndarray, list[Tensor | None]]:
        """The rows' results, and the gradients that are `needed`."""
        backward, (n_leaves, n_outputs) = any(needed), self.leaf_shape
        settings = Settings(self.width, job.alpha, job.cutoff, job.objective, job.softmax, backward)
        out = np.empty((len(self.x), n_outputs if job.objective == softmin.BLEND else 1), np.float32)
        grad_x = np.empty_like(self.x) if backward and needed[0] else _NOTHING

        def share(start: int, stop: int) -> Parameters:
            grads = self.parameters.zeros() if backward else self.parameters
            scratch = softmin.scratch_for(self.parameters)
            rows = (self.order[start:stop], self.x, target, row_weight)
            softmin.sweep(*rows, self.children, self.parameters, settings, out, grads, grad_x, scratch)
            return grads

        live_leaves = min(n_leaves, 8 * n_leaves.bit_length() + n_leaves / max(job.alpha, 1))
        work = live_leaves * (self.width + 16 + n_outputs * (self.parameters.leaf_weight.shape[1] + 2))
        grads, *others = map_rows(share, len(self.x), work)
        if not backward:
            return out, [None] * 5
        for other in others:
            for array, addend in zip(grads, other, strict=True):
                array += addend
        arrays = (
            grad_x[:, : self.width],
            grads.split_weight[:, : self.width],
            -grads.split_bias,
            grads.leaf_bias.reshape(self.leaf_shape),
            grads.leaf_weight.reshape(n_leaves, n_outputs, -1)[:, :, : self.width],
        )
        return out, [torch.from_numpy(array) if need else None for array, need in zip(arrays, needed, strict=True)]


def _reference_gradients(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    """For double backward and batched gradients, which only torch can do."""
    needed, create_graph = ctx.needs_input_grad[-5:], torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Views keep a path from one input to another, such as a shared parameter, from being counted twice.
        inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in ctx.saved_tensors]
        wanted: list[Any] = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
        found = iter(
            torch.autograd.grad(ctx.job.reference(*inputs), wanted, grad, create_graph=create_graph, allow_unused=True)
        )
    return [next(found) if need else None for need in needed]


def _array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy(force=True))


class Blend(torch.autograd.Function):
    """Σ_t S_t · leaf_t. The backward pass walks the tree again, so nothing of size rows × leaves is kept."""

    @staticmethod
    def forward(ctx: Any, job: Job, *tensors: Tensor | None) -> Tensor:
        ctx.job, ctx.call = job, _Call(tensors, job.alpha)
        ctx.save_for_backward(*tensors)
        return torch.from_numpy(ctx.call.run(job, _NOTHING, _UNIT_WEIGHTS, ())[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or not is_plain(grad):
            return None, *_reference_gradients(ctx, grad)
        _ = ctx.saved_tensors  # raises if one was changed in place: ctx.call shares their memory
        job = ctx.job._replace(objective=softmin.INNER_PRODUCT)
        return None, *ctx.call.run(job, _array(grad), _UNIT_WEIGHTS, ctx.needs_input_grad[1:])[1]


class WeightedLoss(torch.autograd.Function):
    """Σ_rows weight · Σ_t S_t · cost. The result is a scalar, so one walk gives it and its gradient."""

    @staticmethod
    def forward(ctx: Any, job: Job, target: Tensor, weight: Tensor, backward: bool, *tensors: Tensor | None) -> Tensor:
        needed = ctx.needs_input_grad[4:] if backward else ()
        row_weight = _array(weight)
        losses, ctx.grads = _Call(tensors, job.alpha).run(job, _array(target), row_weight, needed)
        ctx.job = job
        ctx.save_for_backward(*tensors)
        return torch.from_numpy(np.asarray((losses[:, 0] * row_weight).sum()))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return None, None, None, None, *_reference_gradients(ctx, grad)
        return None, None, None, None, *(None if unit is None else unit * grad for unit in ctx.grads)
