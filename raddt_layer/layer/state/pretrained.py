"""Starting a tree inside a model that transformers' `from_pretrained` builds.

That function builds the model without memory, loads what the checkpoint has, and starts only the modules that it knows.
It has no public hook for another library's modules, so this file, and no other, looks at its frames and at its flag
`_is_hf_initialized`. If those change, a tree is treated as any unknown module is, and nothing fails to import.
"""

import inspect
import math
import traceback
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ... import migrations
from . import constraints


class StartsItself(nn.Module):
    """A module whose `reset_parameters` starts what a checkpoint lacks."""

    @cached_property
    def _is_hf_initialized(self) -> bool:
        """transformers reads this before a model's `_init_weights`, and sets it after. It visits new models too."""
        return _locals_of("_initialize_missing_keys") is not None and _initialize_missing(self)


def expect_constraints(tree: Any, prefix: str) -> None:
    """Make room for the constraints that the checkpoint has for this tree, if `from_pretrained` is loading one.

    It does not call `load_state_dict`, and loads only the keys that it finds in the empty model's `state_dict`.
    """
    keys = [f".{key}" for key in (_locals_of("convert_and_load_state_dict_in_model") or {}).get("state_dict", ())]

    def is_stored(name: str) -> bool:
        """Either side may lack the base model's prefix."""
        return any(f".{prefix}{name}".endswith(key) or key.endswith(f".{prefix}{name}") for key in keys)

    for name, size in constraints.sizes(tree, len(tree.split_threshold)).items():
        if getattr(tree, name) is None and is_stored(name):
            setattr(tree, name, _neutral(name, size))
    if is_stored(migrations.CONFIDENCE):
        tree.register_buffer(migrations.CONFIDENCE, torch.empty(len(tree.leaf_bias), device="meta"))


def _locals_of(function: str) -> dict[str, Any] | None:
    """Those of the running call of this function, if there is one."""
    frames = {frame.f_code.co_name: frame for frame, _ in traceback.walk_stack(inspect.currentframe())}
    return frames[function].f_locals if function in frames else None


def _neutral(name: str, size: tuple[int, ...]) -> Tensor:
    """Values that constrain nothing, to load into."""
    if name == "split_children":
        return torch.arange(1, math.prod(size) + 1, device="cpu").reshape(size)
    ones = torch.ones(size, device="cpu")
    return ones if name in constraints.DTYPES else math.inf * torch.stack([-ones[0], ones[1]])


@torch.no_grad()
def _initialize_missing(tree: Any) -> bool:
    """Start the tensors that `from_pretrained` left empty, and keep the rest. Returns whether all were loaded."""
    tensors: dict[str, Tensor] = {**dict(tree.named_parameters()), **dict(tree.named_buffers())}
    loaded = {name: tensor.clone() for name, tensor in tensors.items() if getattr(tensor, "_is_hf_initialized", False)}
    if len(loaded) == len(tensors):
        return True
    for name, tensor in tensors.items():  # a reset does not reach what lies behind a pruned or parametrised tensor
        if name.startswith(("split_", "leaf_", "parametrizations.")):
            tensor.copy_(torch.randn_like(tensor) if isinstance(tensor, nn.Parameter) else torch.ones_like(tensor))
    limits = {module: constraints.present(module) for module in tree.modules()}
    tree.reset_parameters()
    for name, value in loaded.items():
        tensors[name].copy_(value)
    for prefix, module in tree.named_modules():  # the reset removed them. A parameter that starts anew has none.
        for name, value in limits[module].items():
            if f"{prefix}.{constraints.OWNERS[name]}".lstrip(".") in loaded:
                setattr(module, name, value)
    migrations.calibrate_by_confidence(tree, tree._buffers.pop(migrations.CONFIDENCE, None))
    return False
