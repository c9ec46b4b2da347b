"""The tensors that only some layers have, and how a layer loads them. Where they are None, no `state_dict` has them.

They are plain attributes and not buffers, and in training no parameter changes its size. An optimiser, a weight average
and DDP rely on the buffers and the sizes that they first saw, so either change would break them.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ... import topology

# Each comes and goes with a parameter: to load that without it is to drop it. `TreeModule` says what they mean.
OWNERS = {
    "split_children": "split_threshold",
    "leaf_kept": "split_threshold",
    "split_mask": "split_weight",
    "leaf_mask": "leaf_weight",
    "input_clip": "split_weight",
    "slope_limits": "leaf_bias",
    "leaf_bounds": "leaf_bias",
}
DTYPES = {"split_children": torch.int64, "leaf_kept": torch.bool, "split_mask": torch.bool, "leaf_mask": torch.bool}
OF_SHAPE = ("split_children", "leaf_kept")  # Python reads these, so they stay on the CPU


def present(layer: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name in OWNERS if (tensor := vars(layer).get(name)) is not None}


def sizes(layer: Any, n_splits: int) -> dict[str, tuple[int, ...]]:
    """Of those that this layer can load. A `TreeRouter`, which has no leaves, takes only a mask."""
    n_features = layer.in_features
    found: dict[str, tuple[int, ...]] = {"split_mask": (n_splits, n_features)}
    if hasattr(layer, "leaf_bias"):
        bounds = (2, n_splits + 1, layer.out_features)
        found |= {"split_children": (n_splits, 2), "leaf_kept": (n_splits + 1,)}
        found |= {"input_clip": (2, n_features), "leaf_bounds": bounds}
        if layer.leaves != "constant":
            found |= {"leaf_mask": (n_splits + 1, 1, n_features), "slope_limits": bounds}
    return found


@torch.inference_mode(False)  # or a layer that was loaded or thinned in that mode could not train on
def converted(layer: nn.Module, name: str, values: Any) -> Tensor | None:
    """A copy of the array or tensor `values`, as the layer keeps it."""
    if values is None:
        return None
    like = layer.get_buffer("softmin_alpha")
    device = "cpu" if name in OF_SHAPE or like.is_meta else like.device
    return torch.asarray(values, dtype=DTYPES.get(name, like.dtype), device=device, copy=True, requires_grad=False)


def take_from(layer: Any, state_dict: dict[str, Any], prefix: str) -> dict[str, Tensor | None]:
    """Take them out of `state_dict`, and resize the layer for its shape. One that is to be dropped is None.

    Raises:
        ValueError: if the layer cannot take this state.
    """
    n_splits = len(layer.split_threshold)
    if prefix + "split_threshold" in state_dict and hasattr(layer, "leaf_bias"):
        _check_features(layer, state_dict, prefix)
        if prefix + "split_children" in state_dict or layer.split_children is not None:
            n_splits = len(state_dict[prefix + "split_threshold"])
            try:
                _check_shape(n_splits, state_dict.get(prefix + "split_children"))
            except ValueError as error:
                raise ValueError(f"{prefix}split_children: {error}") from None
    found = {}
    for name, size in sizes(layer, n_splits).items():
        _check_size(state_dict, prefix + name, size)
        owner_keys = (prefix + OWNERS[name], f"{prefix}parametrizations.{OWNERS[name]}")  # `_orig` starts so too
        if prefix + name in state_dict or any(key.startswith(owner_keys) for key in state_dict):
            found[name] = state_dict.pop(prefix + name, None)
    if n_splits != len(layer.split_threshold):
        _resize(layer, n_splits, state_dict, prefix)
    return found


def _check_features(layer: Any, state_dict: dict[str, Any], prefix: str) -> None:
    for name, mask in (("split_features", "split_mask"), ("leaf_features", "leaf_mask")):
        features, stored = getattr(layer, name), state_dict.get(prefix + mask)
        if features is not None and (stored is None or not set(stored.nonzero()[:, -1].tolist()) <= set(features)):
            raise ValueError(f"{prefix}{mask}: this tree has {name}={features}, got a state that may use others")


def _check_shape(n_splits: int, table: Tensor | None) -> None:
    """Raise unless `table` is a tree of so many splits in the standard order. None stands for a complete one."""
    if table is None:
        if (n_splits + 1).bit_count() != 1:
            raise ValueError(f"a tree of {n_splits} splits is not complete, so it needs this table, got none")
        return
    children = table.numpy(force=True)
    if children.shape != (n_splits, 2):
        raise ValueError(f"a tree of {n_splits} splits needs a table of shape {(n_splits, 2)}, got {children.shape}")
    topology.check(children)
    if (topology.renumber(children.astype("int64"))[0] != children).any():
        raise ValueError("the splits must come level by level and the leaves from the left, got another order")


def _resize(layer: nn.Module, n_splits: int, state_dict: dict[str, Any], prefix: str) -> None:
    """Make room for a stored tree of another size. The parameters stay the objects that an optimiser may hold."""
    tensors: dict[str, Any] = dict(layer.named_parameters()) | dict(layer.named_buffers())
    resized = {  # not what lies behind a parametrisation, whose sizes are its own affair
        name: (n_splits + name.startswith("leaf_"), *tensor.shape[1:])
        for name, tensor in tensors.items()
        if name.startswith(("split_", "leaf_"))
    }
    for name, tensor in tensors.items():  # first, so that a state that does not fit leaves no parameter NaN
        _check_size(state_dict, prefix + name, resized.get(name, tuple(tensor.shape)))
    for name, size in resized.items():
        tensor = tensors[name]
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.set_(tensor.new_full(size, math.nan))  # with `.data`, autograd would expect the old size
        tensor.grad = None


def _check_size(state_dict: dict[str, Any], key: str, size: tuple[int, ...]) -> None:
    if key in state_dict and state_dict[key].shape != size:
        raise ValueError(f"size mismatch for {key}: expected {size}, got {tuple(state_dict[key].shape)}")
