"""A record's arrays as tensors, made once. A rollout would otherwise spend most of a small step on making them."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
AsTensor = Callable[..., Tensor]  # `torch.tensor`, with a device and a default dtype

_KEPT = 16  # results of each function: those of a few controllers, in both precisions


def made_once(make: Callable[[Any, AsTensor], T]) -> Callable[[Any, Tensor], T]:
    """Turns `make(record, as_tensor)` into `f(record, like)`, whose tensors have the dtype and the device of `like`."""

    @torch.inference_mode(False)  # or a later call could not pass gradients
    def made(record: Any, dtype: torch.dtype, device: torch.device) -> T:
        return make(record, partial(torch.tensor, dtype=dtype, device=device))

    kept = lru_cache(_KEPT)(made)

    def tensors(record: Any, like: Tensor) -> T:
        is_traced = torch.compiler.is_compiling()  # its tensors hold no numbers
        return (made if is_traced else kept)(record, like.dtype, like.device)

    return tensors
