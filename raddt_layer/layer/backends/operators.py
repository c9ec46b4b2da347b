"""The soft tree as a `torch.library` operator, by which a model keeps the kernel under `torch.compile`.

The compiler cannot see into it. Inside, the tensors have values again, and an eager backend does the work. Only the
rows' statistics stay in the compiled graph, since they change. A hard call needs no operator, as the compiler makes a
quick loop of its one path.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import losses
from ...functional import Shape
from .. import backends
from ..batch import Batch
from ..leaves import Leaves
from ..router import Router
from . import kernel


def blend(batch: Batch, router: Router, leaves: Leaves) -> Tensor:
    return _soft_tree(*_arguments(batch, router, leaves), None, None, None, None, False)[0]


def expected_loss(batch: Batch, router: Router, leaves: Leaves, y: Tensor, row_weight: Tensor) -> Tensor:
    """The sweep that gives the loss gives its gradients too."""
    tensors, *options = _arguments(batch, router, leaves)
    needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return _soft_tree(tensors, *options, y, row_weight, None, None, needs_grad)[0]


def _arguments(batch: Batch, router: Router, leaves: Leaves) -> tuple[list[Tensor], Tensor, Tensor, bool, str]:
    """First the tensors that have gradients. α is a copy, since a scheduler may change it before the backward pass."""
    tensors = [batch.standardized().rows, router.weight, router.threshold, leaves.bias]
    tensors += [] if leaves.slopes is None else [leaves.slopes]
    children = torch.from_numpy(router.shape.children)
    return tensors, children, router.alpha.clone(), router.divides_by_norm, leaves.loss.task


@torch.library.custom_op("raddt_layer::soft_tree", mutates_args=(), device_types="cpu")
def _soft_tree(
    tensors: list[Tensor],
    children: Tensor,
    alpha: Tensor,
    divides_by_norm: bool,
    task: str,
    y: Tensor | None,
    row_weight: Tensor | None,
    known: Tensor | None,
    grad: Tensor | None,
    needs_grad: bool,
) -> list[Tensor]:
    """The blend, or with `y` the expected loss; and after it, if it `needs_grad`, the gradients of the `tensors`.

    The blend's backward pass is a second call, with the `known` blend and its `grad`.
    """
    with torch.inference_mode(False):  # autograd is off inside an operator, until this mode is set
        inputs = [tensor.detach().requires_grad_(needs_grad) for tensor in tensors]
        rows, weight, threshold, bias, *slopes = inputs
        router = Router(weight, threshold, _shape(children.numpy().tobytes()), alpha, divides_by_norm)
        parts = Batch(rows, None), router, Leaves(bias, slopes[0] if slopes else None, losses.for_task(task))
        backend = backends.choose("auto", *parts, soft=True)
        if y is not None:
            result = backend.expected_loss(*parts, y, row_weight)
        elif known is not None and backend is kernel:
            result = kernel.blend(*parts, known.clone())  # no output may share an input's memory
        else:
            result = backend.blend(*parts)
        gradients = torch.autograd.grad(result, inputs, grad, materialize_grads=True) if needs_grad else ()
    return [tensor.detach().contiguous() for tensor in (result, *gradients)]


@lru_cache(maxsize=16)
def _shape(children: bytes) -> Shape:
    return Shape(np.frombuffer(children, np.int64).reshape(-1, 2))


@_soft_tree.register_fake
def _empty_results(tensors: list[Tensor], *arguments: Any) -> list[Tensor]:
    *_, y, _row_weight, _known, _grad, needs_grad = arguments
    rows, bias = tensors[0], tensors[3]
    result = rows.new_empty((rows.shape[0], bias.shape[1]) if y is None else ())
    return [result, *(tensor.new_empty(tensor.shape) for tensor in tensors if needs_grad)]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, children, alpha, ctx.divides_by_norm, ctx.task, *_, ctx.has_gradients = inputs
    ctx.save_for_backward(*(output[1:] if ctx.has_gradients else (*tensors, children, alpha, output[0])))


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    if torch.is_grad_enabled():  # the gradients would pass for constants, and give second derivatives of 0
        raise RuntimeError("a compiled tree has no second derivative, got create_graph=True: call it uncompiled")
    if ctx.has_gradients:
        return [grads[0] * gradient for gradient in ctx.saved_tensors], *[None] * 9
    *tensors, children, alpha, known = ctx.saved_tensors
    results = _soft_tree(tensors, children, alpha, ctx.divides_by_norm, ctx.task, None, None, known, grads[0], True)
    return results[1:], *[None] * 9


_soft_tree.register_autograd(_backward, setup_context=_keep)
