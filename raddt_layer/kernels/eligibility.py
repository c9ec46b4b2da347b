"""When a kernel may stand in for torch. This module does not import numba."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def in_torch_func() -> bool:
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def is_readable(tensor: Tensor) -> bool:
    """Whether Python may look at the tensor's values: not while compiling, exporting, tracing or in `torch.func`."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or in_torch_func()
        or type(tensor) not in (Tensor, nn.Parameter)
        or tensor.is_meta
        or torch._C._functorch.is_legacy_batchedtensor(tensor)
    )


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether the tensors are ordinary CPU memory, which NumPy can see in full."""
    return all(
        tensor is None or (is_readable(tensor) and tensor.is_cpu and forward_ad.unpack_dual(tensor).tangent is None)
        for tensor in tensors
    )
