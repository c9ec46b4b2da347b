"""The tensors that only some layers have. They are None in the others, and then not in the `state_dict`.

| tensor | shape | made by | says |
|---|---|---|---|
| `split_mask` | (splits, features) | `sparsify` | which features a split may use |
| `leaf_mask` | (leaves, 1, features) | `sparsify` | which features a linear leaf may use |
| `input_clip` | (2, features) | `from_frozen` | the bounds of the raw rows |
| `slope_limits` | (2, leaves, outputs) | `from_frozen` | the bounds of what a linear leaf adds to its bias |

They are plain attributes and not buffers. A weight average and DDP pair the buffers of two models by their order, so
one that appeared in the middle of training would break them.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

SPLIT_MASK = "split_mask"
LEAF_MASK = "leaf_mask"
INPUT_CLIP = "input_clip"
SLOPE_LIMITS = "slope_limits"

# The parameter with which each comes and goes: to load that parameter without it is to drop it.
OWNERS = {SPLIT_MASK: "split_weight", LEAF_MASK: "leaf_weight", INPUT_CLIP: "split_weight", SLOPE_LIMITS: "leaf_bias"}
MASKS = {"split_weight": SPLIT_MASK, "leaf_weight": LEAF_MASK}

Shapes = dict[str, tuple[int, ...]]  # of those that a layer can have, by their names


def present(layer: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name in OWNERS if (tensor := vars(layer).get(name)) is not None}


def write(layer: nn.Module, name: str, values: Any) -> None:
    """Store a copy of the array or tensor `values`, or None."""
    if values is not None:
        like = layer.get_buffer("softmin_alpha")
        dtype = torch.bool if name in MASKS.values() else like.dtype
        device = None if like.is_meta else like.device  # such a layer is about to be assigned its tensors
        values = torch.asarray(values, dtype=dtype, device=device, copy=True, requires_grad=False)
    setattr(layer, name, values)


def make_room(layer: nn.Module, name: str, shape: tuple[int, ...]) -> None:
    """Give the layer a tensor to load into. Until it is loaded, it allows everything."""
    if name in MASKS.values():
        write(layer, name, torch.ones(shape))
    else:
        high = torch.full(shape[1:], math.inf)
        write(layer, name, torch.stack([-high, high]))


def load(layer: nn.Module, shapes: Shapes, state_dict: dict[str, Any], prefix: str, errors: list[str]) -> None:
    """Take them out of `state_dict`, and drop those whose owners it has without them."""
    for name, shape in shapes.items():
        stored = state_dict.pop(prefix + name, None)
        if stored is not None and stored.shape != shape:
            errors.append(f"size mismatch for {prefix}{name}: expected {shape}, got {tuple(stored.shape)}")
        elif stored is not None or _has_parameter(state_dict, prefix, OWNERS[name]):
            write(layer, name, stored)


def _has_parameter(state_dict: Mapping[str, Any], prefix: str, name: str) -> bool:
    starts = (prefix + name, f"{prefix}parametrizations.{name}")  # also `_orig`, and the older norms' parts
    return any(key.startswith(starts) for key in state_dict)
