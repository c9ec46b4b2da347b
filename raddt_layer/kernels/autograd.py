"""The Softmin kernels as differentiable torch functions, for float32 on the CPU.

Their last arguments are the five tensors that can have gradients, in the order of `calls.Arrays`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..losses import BLEND, INNER_PRODUCT
from .calls import LOG_BLEND, Arrays, Call, Job, contiguous, is_small
from .eligibility import is_plain_single
from .layout import NO_ROWS, UNIT_WEIGHTS
from .reference import reference_gradients
from .scaling import Scaling, unit_splits, unit_splits_backward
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
            self._splits = weight, threshold
            self._rows = scaling.forward(x)
            arrays = Arrays(self._rows, *unit_splits(weight, threshold), bias, slopes)
        takes_small = job.objective == LOG_BLEND or (not job.softmax and is_small(*arrays.sizes))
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
            unit_splits_backward(*self._splits, grads[1], grads[2])
            if needed[0]:
                self._scaling.backward(self._rows, grads[0])
        return results, [torch.from_numpy(grad) if need else None for grad, need in zip(grads, needed, strict=True)]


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
            return None, *reference_gradients(step.reference, ctx.saved_tensors, ctx.needs_input_grad[1:], grad)
        _ = ctx.saved_tensors  # raises if one was changed in place: the step shares their memory
        objective = INNER_PRODUCT if step.objective == BLEND else step.objective
        _, grads = step.gradients(objective, contiguous(grad), UNIT_WEIGHTS, ctx.needs_input_grad[1:])
        return None, *grads


# `apply` without its steps for `torch.func`, which never comes here. They would be a tenth of a small step.
_apply_for_each_row = super(torch.autograd.Function, _ForEachRow).apply


def for_each_row(step: Step, *tensors: Tensor | None) -> Tensor:
    """Σ_t S_t · leaf_t for BLEND, or what LOG_BLEND or LOG_SHARES gives."""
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
            grads = reference_gradients(ctx.reference, ctx.saved_tensors, ctx.needs_input_grad[-_N_TENSORS:], grad)
        else:
            grads = [None if stored is None else stored * grad for stored in ctx.grads]
        return None, None, None, None, *grads
