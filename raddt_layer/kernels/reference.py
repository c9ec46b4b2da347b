"""Gradients that a kernel cannot give, from the same function in plain torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def reference_gradients(
    reference: Callable[..., Any], tensors: Sequence[Tensor | None], needed: Sequence[bool], *grads: Tensor
) -> list[Tensor | None]:
    """For double backward and batched gradients. `reference(*tensors)` gives one result for each of the `grads`."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Views keep a path from one input to another, such as a shared parameter, from being counted twice.
        inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        wanted: list[Any] = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
        results = reference(*inputs)
        pairs = zip([results] if isinstance(results, Tensor) else results, grads, strict=True)
        results, result_grads = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
        found = iter(torch.autograd.grad(results, wanted, result_grads, create_graph=create_graph, allow_unused=True))
    return [next(found) if need else None for need in needed]
