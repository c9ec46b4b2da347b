"""The bounds that a layer takes over from a fitted tree.

`input_clip`, (2, features), bounds the raw rows. `slope_limits`, (2, leaves, outputs), bounds what a linear leaf adds
to its bias. Both are buffers that only `from_frozen` makes: a layer without them has no such keys in its `state_dict`.
"""

from typing import Any

import torch
from torch import Tensor

from . import pretrained
from .router import Router
from .standardizer import widest_float

INPUTS = "input_clip"
SLOPES = "slope_limits"


def read(layer: Router, name: str) -> Tensor | None:
    return layer._buffers.get(name)


def write(layer: Router, name: str, bounds: Any) -> None:
    """None removes the buffer."""
    if bounds is None:
        layer._buffers.pop(name, None)
        return
    device = layer.split_threshold.device
    layer.register_buffer(name, torch.asarray(bounds, dtype=widest_float(device), device=device, copy=True))


def clipped(layer: Router, rows: Tensor) -> Tensor:
    """Raw rows within the input clip. Those that are not finite stay so."""
    clip = read(layer, INPUTS)
    if clip is None:
        return rows
    return torch.where(rows.isfinite(), rows.to(clip.dtype).clamp(clip[0], clip[1]), rows)


def expect_from_checkpoint(layer: Router, prefix: str, n_outputs: int) -> None:
    """Make room for the limits that `from_pretrained` is about to load, as it loads only the keys that a model has."""
    shapes = {INPUTS: (2, layer.in_features), SLOPES: (2, 2**layer.depth, n_outputs)}
    for name, shape in shapes.items():
        if pretrained.checkpoint_has(prefix + name):
            write(layer, name, torch.empty(shape))


def adopt(layer: Router, state_dict: dict[str, Any], prefix: str) -> None:
    """Have the limits that a whole layer's `state_dict` has, and no others."""
    for name in (INPUTS, SLOPES):
        write(layer, name, state_dict.get(prefix + name))
