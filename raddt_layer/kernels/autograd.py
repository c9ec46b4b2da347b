"""The Softmin kernels as differentiable torch functions, for float32 on the CPU.

Their last arguments are the five tensors that can have gradients, in the order of `calls.Arrays`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..losses import BLEND, INNER_PRODUCT
from .calls import Arrays, Call, Job, contiguous, is_small
from .eligibility import is_plain_single
from .layout import NO_ROWS, UNIT_WEIGHTS
from .scaling import Scaling
from .small import SmallCall
from .swept import SweptCall

_N_TENSORS = len(Arrays._fields)


class Step:
    """One batch's way through the kernels.

    Args:
        arrays: those of the five tensors.
        scaling: scales the rows and the splits first.
        reference: the same function of the same five tensors, in plain torch.
    """

    def __init__(self, arrays: Arrays, job: Job, scaling: Scaling | None, reference: Callable[..., Tensor]) -> None:
        x, weight, threshold, bias, slopes = arrays
        if scaling is not None:
            x, weight, threshold = scaling.forward(x, weight, threshold)
            arrays = Arrays(x, weight, threshold, bias, slopes)
        takes_small = not job.softmax and is_small(len(x), x.shape[1], len(bias), bias.shape[1], slopes is not None)
        self.call: Call = SmallCall(arrays, job) if takes_small else SweptCall(arrays, job)
        self.objective = job.objective
        self.reference = reference
        self._scaling = scaling

    def gradients(
        self, objective: int, target: np.ndarray, row_weight: np.ndarray, needed: Sequence[bool]
    ) -> tuple[np.ndarray, list[Tensor | None]]:
        """The rows' results, and for each of the five tensors its gradient if that is `needed`."""
        grads: Sequence[Any]
        results, grads = self.call.gradients(objective, target, row_weight, needed[0])
        if self._scaling is not None:
            self._scaling.backward(*grads[:3])
        return results, [torch.from_numpy(grad) if need else None for grad, need in zip(grads, needed, strict=True)]


def _reference_gradients(ctx: Any, reference: Callable[..., Tensor], grad: Tensor) -> list[Tensor | None]:
    """For double backward and batched gradients, which only torch can do."""
    needed = ctx.needs_input_grad[-_N_TENSORS:]
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Views keep a path from one input to another, such as a shared parameter, from being counted twice.
        inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in ctx.saved_tensors]
        wanted: list[Any] = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
        result = reference(*inputs)
        found = iter(torch.autograd.grad(result, wanted, grad, create_graph=create_graph, allow_unused=True))
    return [next(found) if need else None for need in needed]


class _ForEachRow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, *tensors: Tensor | None) -> Tensor:
        ctx.step = step
        ctx.save_for_backward(*tensors)
        return torch.from_numpy(step.call.results(step.objective, NO_ROWS))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        step = ctx.step
        if torch.is_grad_enabled() or not is_plain_single(grad):
            return None, *_reference_gradients(ctx, step.reference, grad)
        _ = ctx.saved_tensors  # raises if one was changed in place: the step shares their memory
        objective = INNER_PRODUCT if step.objective == BLEND else step.objective
        _, grads = step.gradients(objective, contiguous(grad), UNIT_WEIGHTS, ctx.needs_input_grad[1:])
        return None, *grads


# `apply` without its steps for `torch.func`, which never comes here. They would be a tenth of a small step.
_apply_for_each_row = super(torch.autograd.Function, _ForEachRow).apply


def for_each_row(step: Step, *tensors: Tensor | None) -> Tensor:
    """Σ_t S_t · leaf_t for BLEND, and log S for LOG_SHARES."""
    if torch.is_grad_enabled():
        return _apply_for_each_row(step, *tensors)
    return torch.from_numpy(step.call.results(step.objective, NO_ROWS))


class WeightedLoss(torch.autograd.Function):
    """Σ_rows weight · Σ_t S_t · cost. The result is a scalar, so one walk gives it and, if `backward`, its gradient."""

    @staticmethod
    def forward(ctx: Any, step: Step, target: Tensor, weight: Tensor, backward: bool, *tensors: Any) -> Tensor:
        needed = ctx.needs_input_grad[-_N_TENSORS:]
        row_weight = contiguous(weight)
        if backward and any(needed):
            losses, ctx.grads = step.gradients(step.objective, contiguous(target), row_weight, needed)
        else:
            losses = step.call.results(step.objective, contiguous(target))
        ctx.reference = step.reference
        ctx.save_for_backward(*tensors)
        return torch.from_numpy(np.asarray((losses[:, 0] * row_weight).sum()))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            grads = _reference_gradients(ctx, ctx.reference, grad)
        else:
            grads = [None if stored is None else stored * grad for stored in ctx.grads]
        return None, None, None, None, *grads
