"""When a kernel may stand in for torch. This module does not import numba."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def in_torch_func() -> bool:
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def _is_eager() -> bool:
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active())


def _has_values(tensor: Tensor) -> bool:
    ordinary = type(tensor) in (Tensor, nn.Parameter)
    return ordinary and not tensor.is_meta and not torch._C._functorch.is_legacy_batchedtensor(tensor)


def is_readable(tensor: Tensor) -> bool:
    """Whether Python may look at the tensor's values: not while compiling, exporting, tracing or in `torch.func`."""
    return _is_eager() and _has_values(tensor)


def is_ordinary(*tensors: Tensor | None) -> bool:
    """Whether the tensors are just values in memory, so that a custom function sees all of them: tangents it cannot."""
    return _is_eager() and forward_ad._current_level < 0 and all(t is None or _has_values(t) for t in tensors)


def is_plain(*tensors: Tensor) -> bool:
    """Whether they are ordinary, and on the CPU."""
    return is_ordinary(*tensors) and all(tensor.is_cpu for tensor in tensors)
