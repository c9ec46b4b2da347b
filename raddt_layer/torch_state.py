"""What torch is doing to a computation: whether Python may read a tensor, and which backward pass or DDP is running.

Only this file calls torch's private functions, each for a documented feature that has no public way. They are
looked up at the call, so a torch that drops one still imports the library.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel

_ORDINARY_TYPES = (Tensor, nn.Parameter)


def in_torch_func() -> bool:
    """Whether a transform such as `torch.func.grad` is running, in which a layer can change no buffer."""
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def is_being_compiled() -> bool:
    """Whether `torch.compile` is tracing, and neither for an export nor through a transform of `torch.func`."""
    is_compiling = torch.compiler.is_compiling() and not torch.compiler.is_exporting()
    return is_compiling and not torch._C._are_functorch_transforms_active()


def is_readable(*tensors: Tensor | None) -> bool:
    """Whether Python may look at the tensors' values: not while compiling, exporting, tracing or in `torch.func`."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    is_batched = torch._C._functorch.is_legacy_batchedtensor  # as `is_grads_batched=True` makes a gradient
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _ORDINARY_TYPES or tensor.is_meta or is_batched(tensor)):
            return False
    return True


def is_ordinary(*tensors: Tensor | None) -> bool:
    """Whether they are readable and carry no tangent of forward-mode AD, which a kernel would drop."""
    return is_readable(*tensors) and forward_ad._current_level < 0


def is_on_host(tensor: Tensor) -> bool:
    """Whether to look at its values is free. On an accelerator it would mean waiting for the device."""
    return tensor.is_cpu and is_readable(tensor)


def backward_pass() -> int | None:
    """The number of the running call of `backward`, in which activation checkpointing repeats forward calls."""
    number = -1 if torch.compiler.is_compiling() else torch._C._current_graph_task_id()
    return None if number == -1 else number


def n_writes(tensors: Iterable[Tensor]) -> int:
    """How often the tensors were changed in place, as by an optimiser's step."""
    return sum(tensor._version for tensor in tensors if not tensor.is_inference())


def data_parallel_group() -> Any:
    """The process group of the DistributedDataParallel whose forward pass is running, if all its ranks take part."""
    wrapper = None if torch.compiler.is_compiling() else DistributedDataParallel._get_active_ddp_module()
    if wrapper is None or wrapper._join_config.enable:  # under join(), a rank may have left
        return None
    return wrapper.process_group


def forward_pre_hooks(module: nn.Module) -> Iterator[Any]:
    """Pruning and torch's older norms keep their tensors current by these, which only a call of the module runs."""
    return iter(module._forward_pre_hooks.values())
