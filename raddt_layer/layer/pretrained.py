"""Starting a tree inside a model that transformers' `from_pretrained` builds.

That function builds the model without memory, loads what the checkpoint has, and starts only the modules that it knows.
"""

import traceback
from collections.abc import Callable

import torch
from torch import Tensor, nn


def is_loading() -> bool:
    """Whether transformers is starting what a checkpoint lacks. It also visits new models, whose trees are ready."""
    return any(frame.f_code.co_name == "_initialize_missing_keys" for frame, _ in traceback.walk_stack(None))


@torch.no_grad()
def initialize_missing(tree: nn.Module, reset: Callable[[], None]) -> bool:
    """Start the tensors that `from_pretrained` left empty, and keep the rest. Returns whether all were loaded."""
    tensors: dict[str, Tensor] = {**dict(tree.named_parameters()), **dict(tree.named_buffers())}
    loaded = {name: tensor.clone() for name, tensor in tensors.items() if getattr(tensor, "_is_hf_initialized", False)}
    if len(loaded) == len(tensors):
        return True
    for name, tensor in tensors.items():  # `reset` does not reach what lies behind a pruned or parametrised tensor
        if name.startswith(("split_", "leaf_", "parametrizations.")):
            tensor.copy_(torch.randn_like(tensor) if isinstance(tensor, nn.Parameter) else torch.ones_like(tensor))
    reset()
    for name, value in loaded.items():
        tensors[name].copy_(value)
    return False
