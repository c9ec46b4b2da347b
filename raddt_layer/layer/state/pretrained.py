"""Starting a tree inside a model that transformers' `from_pretrained` builds.

That function builds the model without memory, loads what the checkpoint has, and starts only the modules that it knows.
It has no public hook for another library's modules, so this file, and no other, looks at its frames and at its flag
`_is_hf_initialized`. If those change, a tree is treated as any unknown module is, and nothing fails to import.
"""

import traceback
from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn

from ... import migrations
from . import constraints


def is_loading() -> bool:
    """Whether transformers is starting what a checkpoint lacks. It also visits new models, whose trees are ready."""
    return any(frame.f_code.co_name == "_initialize_missing_keys" for frame, _ in traceback.walk_stack(None))


def expect_constraints(tree: nn.Module, shapes: constraints.Shapes, prefix: str) -> None:
    """Make room for the constraints that the checkpoint has for this tree, if `from_pretrained` is loading one.

    It does not call `load_state_dict`, and loads only the keys that it finds in the empty model's `state_dict`.
    """
    for name, shape in shapes.items():
        if getattr(tree, name) is None and _checkpoint_has(prefix + name):
            setattr(tree, name, constraints.neutral(name, shape))
    if _checkpoint_has(prefix + migrations.CONFIDENCE):
        tree.register_buffer(migrations.CONFIDENCE, torch.empty(shapes["leaf_kept"], device="meta"))


def _checkpoint_has(key: str) -> bool:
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
    limits = {module: constraints.present(module) for module in tree.modules()}
    reset()
    for name, value in loaded.items():
        tensors[name].copy_(value)
    for prefix, module in tree.named_modules():  # `reset` removed them. A parameter that starts anew has none.
        for name, value in limits[module].items():
            if f"{prefix}.{constraints.CONSTRAINTS[name].owner}".lstrip(".") in loaded:
                setattr(module, name, value)
    migrations.calibrate_by_confidence(tree, tree._buffers.pop(migrations.CONFIDENCE, None))
    return False
