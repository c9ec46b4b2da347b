"""The soft tree as `torch.library` operators, by which a model keeps the kernel under `torch.compile`.

The compiler cannot see into an operator. Inside one the tensors have values again, and an eager backend does the work.
Only the rows' statistics stay in the compiled graph, since they change.
"""

from collections.abc import Callable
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
from . import kernel, reference

# These only complete the `Backend`: a hard call needs no operator, as the compiler makes a quick loop of its one path.
leaf_index = reference.leaf_index
predict = reference.predict


def blend(batch: Batch, router: Router, leaves: Leaves) -> Tensor:
    return _blend(*_arguments(batch, router, leaves))


def expected_loss(batch: Batch, router: Router, leaves: Leaves, y: Tensor, row_weight: Tensor) -> Tensor:
    tensors, *options = _arguments(batch, router, leaves)
    needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return _expected_loss(tensors, *options, y, row_weight, needs_grad)[0]


def _arguments(batch: Batch, router: Router, leaves: Leaves) -> tuple[list[Tensor], Tensor, Tensor, bool, str]:
    """First the tensors that have gradients. α is a copy, since a scheduler may change it before the backward pass."""
    tensors = [batch.standardized().rows, router.weight, router.threshold, leaves.bias]
    tensors += [] if leaves.slopes is None else [leaves.slopes]
    children = torch.from_numpy(router.shape.children)
    return tensors, children, router.alpha.clone(), router.divides_by_norm, leaves.loss.task


def _parts(
    tensors: list[Tensor], children: Tensor, alpha: Tensor, divides_by_norm: bool, task: str
) -> tuple[Batch, Router, Leaves]:
    """The reverse of `_arguments`."""
    rows, weight, threshold, bias, *slopes = tensors
    router = Router(weight, threshold, _shape(children.numpy().tobytes()), alpha, divides_by_norm)
    return Batch(rows, None), router, Leaves(bias, slopes[0] if slopes else None, losses.for_task(task))


@lru_cache(maxsize=16)
def _shape(children: bytes) -> Shape:
    return Shape(np.frombuffer(children, np.int64).reshape(-1, 2))


def _with_gradients(function: Callable[[list[Tensor]], Tensor], tensors: list[Tensor], grad: Any) -> list[Tensor]:
    """The result, and then its gradients. Autograd is off inside an operator, until this mode is set."""
    with torch.inference_mode(False):
        inputs = [tensor.detach().requires_grad_() for tensor in tensors]
        result = function(inputs)
        gradients = torch.autograd.grad(result, inputs, grad, materialize_grads=True)
    return [result.detach(), *(gradient.contiguous() for gradient in gradients)]


@torch.library.custom_op("raddt_layer::blend", mutates_args=(), device_types="cpu")
def _blend(tensors: list[Tensor], children: Tensor, alpha: Tensor, divides_by_norm: bool, task: str) -> Tensor:
    parts = _parts([tensor.detach() for tensor in tensors], children, alpha, divides_by_norm, task)
    return backends.choose("auto", *parts, soft=True).blend(*parts).contiguous()


@torch.library.custom_op("raddt_layer::blend_backward", mutates_args=(), device_types="cpu")
def _blend_backward(
    tensors: list[Tensor],
    children: Tensor,
    alpha: Tensor,
    divides_by_norm: bool,
    task: str,
    result: Tensor,
    grad: Tensor,
) -> list[Tensor]:
    def blend_again(inputs: list[Tensor]) -> Tensor:
        parts = _parts(inputs, children, alpha, divides_by_norm, task)
        backend = backends.choose("auto", *parts, soft=True)
        return kernel.blend(*parts, known=result) if backend is kernel else backend.blend(*parts)

    return _with_gradients(blend_again, tensors, grad)[1:]


@torch.library.custom_op("raddt_layer::expected_loss", mutates_args=(), device_types="cpu")
def _expected_loss(
    tensors: list[Tensor],
    children: Tensor,
    alpha: Tensor,
    divides_by_norm: bool,
    task: str,
    y: Tensor,
    row_weight: Tensor,
    needs_grad: bool,
) -> list[Tensor]:
    """The loss, and if it `needs_grad` then its gradients, which the same sweep gives."""

    def loss(inputs: list[Tensor]) -> Tensor:
        parts = *_parts(inputs, children, alpha, divides_by_norm, task), y, row_weight
        return backends.choose("auto", *parts, soft=True).expected_loss(*parts)

    return _with_gradients(loss, tensors, None) if needs_grad else [loss([tensor.detach() for tensor in tensors])]


def _like(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors]


def _keep_blend(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensors, children, alpha, *ctx.options = inputs
    ctx.save_for_backward(*tensors, children, alpha, output)


def _gradients_of_blend(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    *tensors, children, alpha, result = ctx.saved_tensors
    return _blend_backward(tensors, children, alpha, *ctx.options, result, grad), *[None] * 4


def _keep_gradients(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*output[1:])


def _gradients_of_loss(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    if torch.is_grad_enabled():  # the saved gradients would pass for constants, and give second derivatives of 0
        raise RuntimeError(
            "a compiled expected_loss has no second derivative, got create_graph=True: call it without torch.compile"
        )
    return [grads[0] * gradient for gradient in ctx.saved_tensors], *[None] * 7


_blend.register_fake(lambda tensors, *_: tensors[0].new_empty(tensors[0].shape[0], tensors[3].shape[1]))
_blend.register_autograd(_gradients_of_blend, setup_context=_keep_blend)
_blend_backward.register_fake(_like)
_expected_loss.register_fake(lambda tensors, *rest: [tensors[0].new_empty(()), *_like(tensors if rest[-1] else [])])
_expected_loss.register_autograd(_gradients_of_loss, setup_context=_keep_gradients)
