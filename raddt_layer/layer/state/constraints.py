"""The tensors that only some layers have. They are None in the others, and then not in the `state_dict`.

| tensor | shape | made by | says |
|---|---|---|---|
| `split_children` | (splits, 2) | `shape=`, `from_frozen` | each split's two nodes, unless the tree is complete |
| `leaf_kept` | (leaves,) | `sparsify` | which leaves are left. The others keep their rows of the parameters |
| `split_mask` | (splits, features) | `sparsify` | which features a split may use |
| `leaf_mask` | (leaves, 1, features) | `sparsify` | which features a linear leaf may use |
| `input_clip` | (2, features) | `from_frozen` | the bounds of the raw rows |
| `slope_limits` | (2, leaves, outputs) | `from_frozen` | the bounds of what a linear leaf adds to its bias |
| `leaf_bounds` | (2, leaves, outputs) | a policy's `init` | the bounds of a leaf's values, wherever its bias moves |

They are plain attributes and not buffers, and no parameter changes its size. An optimiser, a weight average and DDP
rely on the buffers and the sizes that they first saw, so either change in the middle of training would break them.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Constraint(NamedTuple):
    owner: str  # the parameter with which it comes and goes: to load that parameter without it is to drop it
    dtype: torch.dtype | None  # None for that of the layer's arithmetic


CONSTRAINTS = {
    "split_children": Constraint("split_threshold", torch.int64),
    "leaf_kept": Constraint("split_threshold", torch.bool),
    "split_mask": Constraint("split_weight", torch.bool),
    "leaf_mask": Constraint("leaf_weight", torch.bool),
    "input_clip": Constraint("split_weight", None),
    "slope_limits": Constraint("leaf_bias", None),
    "leaf_bounds": Constraint("leaf_bias", None),
}
OF_SHAPE = ("split_children", "leaf_kept")  # Python reads these, so they stay on the CPU

Shapes = dict[str, tuple[int, ...]]  # of those that a layer can have, by their names


def present(layer: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name in CONSTRAINTS if (tensor := vars(layer).get(name)) is not None}


@torch.inference_mode(False)  # or a layer that was loaded or thinned in that mode could not train on
def converted(layer: nn.Module, name: str, values: Any) -> Tensor:
    """A copy of the array or tensor `values`, as the layer keeps it."""
    like = layer.get_buffer("softmin_alpha")
    device = "cpu" if name in OF_SHAPE or like.is_meta else like.device
    dtype = CONSTRAINTS[name].dtype or like.dtype
    return torch.asarray(values, dtype=dtype, device=device, copy=True, requires_grad=False)


def neutral(name: str, shape: tuple[int, ...]) -> Tensor:
    """Values that constrain nothing, to load into."""
    if name == "split_children":
        return torch.arange(1, math.prod(shape) + 1, device="cpu").reshape(shape)
    if CONSTRAINTS[name].dtype == torch.bool:
        return torch.ones(shape, device="cpu")
    high = torch.full(shape[1:], math.inf, device="cpu")
    return torch.stack([-high, high])


def take_from(state_dict: dict[str, Any], prefix: str, shapes: Shapes, errors: list[str]) -> dict[str, Tensor | None]:
    """Take them out of `state_dict`. One whose owner it has without it is None, and so to be dropped."""
    found = {}
    for name, shape in shapes.items():
        stored = state_dict.pop(prefix + name, None)
        if stored is not None and stored.shape != shape:
            errors.append(f"size mismatch for {prefix}{name}: expected {shape}, got {tuple(stored.shape)}")
        elif stored is not None or _has_parameter(state_dict, prefix, CONSTRAINTS[name].owner):
            found[name] = stored
    return found


def _has_parameter(state_dict: Mapping[str, Any], prefix: str, name: str) -> bool:
    starts = (prefix + name, f"{prefix}parametrizations.{name}")  # also `_orig`, and the older norms' parts
    return any(key.startswith(starts) for key in state_dict)
