"""When a kernel may stand in for torch. This module does not import numba."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

_ORDINARY_TYPES = (Tensor, nn.Parameter)
_is_batched = torch._C._functorch.is_legacy_batchedtensor


def in_torch_func() -> bool:
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def _is_eager() -> bool:
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active())


def _has_values(tensor: Tensor) -> bool:
    return type(tensor) in _ORDINARY_TYPES and not tensor.is_meta and not _is_batched(tensor)


def is_readable(tensor: Tensor) -> bool:
    """Whether Python may look at the tensor's values: not while compiling, exporting, tracing or in `torch.func`."""
    return _is_eager() and _has_values(tensor)


def is_ordinary(*tensors: Tensor | None) -> bool:
    """Whether the tensors are just values in memory, so that a custom function sees all of them: tangents it cannot."""
    return _is_eager() and forward_ad._current_level < 0 and all(t is None or _has_values(t) for t in tensors)


def is_plain(*tensors: Tensor) -> bool:
    """Whether they are ordinary, and on the CPU."""
    return is_ordinary(*tensors) and all(tensor.is_cpu for tensor in tensors)


def is_plain_single(*tensors: Tensor | None) -> bool:
    """`is_plain`, and in float32. None passes. The short paths ask this at every call, so it is one flat loop."""
    if not _is_eager() or forward_ad._current_level >= 0:
        return False
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in _ORDINARY_TYPES or tensor.dtype is not torch.float32 or not tensor.is_cpu:
            return False
        if _is_batched(tensor):
            return False
    return True
