"""Starting a tree inside a model that transformers' `from_pretrained` builds.

That function builds the model without memory, loads what the checkpoint has, and starts only the modules that it knows.
"""

import traceback
from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn

from . import parameters


def is_loading() -> bool:
    """Whether transformers is starting what a checkpoint lacks. It also visits new models, whose trees are ready."""
    return any(frame.f_code.co_name == "_initialize_missing_keys" for frame, _ in traceback.walk_stack(None))


def expect_masks(tree: nn.Module, prefix: str) -> None:
    """Make room for the masks that the checkpoint has for this tree, if `from_pretrained` is about to load one.

    It does not call `load_state_dict`, and loads only the keys that it finds in the empty model's `state_dict`.
    """
    for name in parameters.maskable(tree):
        if checkpoint_has(prefix + parameters.MASKS[name]):
            parameters.set_mask(tree, name)


def checkpoint_has(key: str) -> bool:
    """Whether `from_pretrained` is about to load this key. Either side may lack the base model's prefix."""
    return any(f".{key}".endswith(f".{stored}") or f".{stored}".endswith(f".{key}") for stored in _checkpoint_keys())


def _checkpoint_keys() -> Collection[str]:
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "convert_and_load_state_dict_in_model":
            return dict(frame.f_locals.get("state_dict", {})).keys()
    return ()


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
    for name, mask in parameters.MASKS.items():  # `reset` removed them. A weight that starts anew stays dense.
        if name in loaded and mask in loaded:
            tree.register_buffer(mask, tensors[mask])
    return False
