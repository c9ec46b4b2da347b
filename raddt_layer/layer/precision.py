"""The dtypes in which a tree computes. Half precision would flip splits, so all routing is in float32 at least."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def single(tensor: Tensor) -> Tensor:
    """In float32, if it is in half precision."""
    return tensor if tensor.dtype.itemsize >= 4 else tensor.float()


def keeping_single(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """`convert(tensor)`, in float32 if that would be in half precision."""
    converted = convert(tensor)
    is_half = converted.is_floating_point() and converted.dtype.itemsize < 4
    return tensor.float().to(converted.device) if is_half else converted


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def full_precision(x: Tensor) -> AbstractContextManager[Any]:
    """Turns autocast off."""
    kind = "cpu" if x.is_cpu else x.device.type
    return torch.autocast(kind, enabled=False) if kind != "meta" and torch.is_autocast_enabled(kind) else nullcontext()
