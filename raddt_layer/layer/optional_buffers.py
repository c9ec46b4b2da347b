"""The buffers that only some layers have. A layer without them has no such keys in its `state_dict`.

| buffer | shape | made by | says |
|---|---|---|---|
| `split_mask` | (splits, features) | `sparsify` | which features a split may use |
| `leaf_mask` | (leaves, 1, features) | `sparsify` | which features a linear leaf may use |
| `input_clip` | (2, features) | `from_frozen` | the bounds of the raw rows |
| `slope_limits` | (2, leaves, outputs) | `from_frozen` | the bounds of what a linear leaf adds to its bias |
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .standardizer import widest_float

SPLIT_MASK = "split_mask"
LEAF_MASK = "leaf_mask"
INPUT_CLIP = "input_clip"
SLOPE_LIMITS = "slope_limits"

# The parameter with which each buffer comes and goes: to load that parameter without the buffer is to drop the buffer.
OWNERS = {SPLIT_MASK: "split_weight", LEAF_MASK: "leaf_weight", INPUT_CLIP: "split_weight", SLOPE_LIMITS: "leaf_bias"}
MASKS = {"split_weight": SPLIT_MASK, "leaf_weight": LEAF_MASK}

Shapes = dict[str, tuple[int, ...]]  # of the buffers that a layer can have, by their names


def read(layer: nn.Module, name: str) -> Tensor | None:
    return layer._buffers.get(name)


def write(layer: nn.Module, name: str, values: Any) -> None:
    """Store a copy of the array or tensor `values`. None removes the buffer."""
    if values is None:
        layer._buffers.pop(name, None)
        return
    device = layer.get_buffer("softmin_alpha").device
    dtype = torch.bool if name in MASKS.values() else widest_float(device)
    layer.register_buffer(name, torch.asarray(values, dtype=dtype, device=device, copy=True))


def make_room(layer: nn.Module, name: str, shape: tuple[int, ...]) -> None:
    """Give the layer a buffer to load into, unless it has one. Until it is loaded, it allows everything."""
    if read(layer, name) is not None:
        return
    if name in MASKS.values():
        write(layer, name, torch.ones(shape))
    else:
        high = torch.full(shape[1:], math.inf)
        write(layer, name, torch.stack([-high, high]))


def match(layer: nn.Module, shapes: Shapes, state_dict: Mapping[str, Any], prefix: str) -> None:
    """Before `state_dict` is loaded: make room for its buffers, and remove those whose owners it has without them."""
    for name, shape in shapes.items():
        owner = OWNERS[name]
        owner_keys = (prefix + owner, f"{prefix}parametrizations.{owner}")  # also `_orig`, and the older norms' parts
        if prefix + name in state_dict:
            make_room(layer, name, shape)
        elif read(layer, name) is not None and any(key.startswith(owner_keys) for key in state_dict):
            write(layer, name, None)
