"""The kernels of `scaling` as differentiable torch functions, for a batch that torch then blends.

Each takes a `reference`: the same function of the same tensors, in plain torch.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .calls import contiguous
from .eligibility import is_plain_single
from .reference import reference_gradients
from .scaling import Scaling, unit_splits, unit_splits_backward


class StandardizedRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reference: Callable[..., Tensor], scaling: Scaling, x: Tensor) -> Tensor:
        rows = torch.from_numpy(scaling.forward(contiguous(x)))
        ctx.reference = reference
        ctx.scaling = scaling
        ctx.save_for_backward(x, rows)
        return rows

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, rows = ctx.saved_tensors
        if torch.is_grad_enabled() or not is_plain_single(grad):
            return None, None, *reference_gradients(ctx.reference, [x], [True], grad)
        grad_x = _copy(grad)
        ctx.scaling.backward(contiguous(rows), grad_x)
        return None, None, torch.from_numpy(grad_x)


class UnitSplits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reference: Callable[..., Any], weight: Tensor, threshold: Tensor) -> tuple[Tensor, ...]:
        ctx.reference = reference
        ctx.save_for_backward(weight, threshold)
        return tuple(map(torch.from_numpy, unit_splits(contiguous(weight), contiguous(threshold))))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        splits = ctx.saved_tensors
        if torch.is_grad_enabled() or not is_plain_single(*grads):
            return None, *reference_gradients(ctx.reference, splits, ctx.needs_input_grad[1:], *grads)
        arrays = [_copy(grad) for grad in grads]
        unit_splits_backward(*map(contiguous, splits), *arrays)
        return None, *map(torch.from_numpy, arrays)


def _copy(grad: Tensor) -> np.ndarray:
    """The kernels work in place, and another node of the graph may hold the same gradient."""
    return grad.numpy(force=True).copy(order="C")
