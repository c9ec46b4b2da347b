"""Reading and writing the parameters of a layer, which may be thinned by `sparsify`, pruned or parametrised.

An array that a tool reads or writes here has a row for each split or leaf in use, in the tree's order.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ...torch_state import forward_pre_hooks, is_readable

_MASKS = {"split_weight": "split_mask", "leaf_weight": "leaf_mask"}
_ROUND_TRIP = 4  # roundings by which a value may change on its way through a parametrisation's inverse and back


def refresh(layer: nn.Module) -> None:
    """Recompute the tensors that pruning and torch's older norms keep current only when the module is called."""
    for hook in forward_pre_hooks(layer):
        if isinstance(hook, (BasePruningMethod, WeightNorm)):
            hook(layer, ())
        elif isinstance(hook, SpectralNorm):
            setattr(layer, hook.name, hook.compute_weight(layer, do_power_iteration=False))
    clear_masked(layer)


def masked(weight: Any, allowed: Tensor | None) -> Tensor:
    """The `weight`, with zeros for the features that are not `allowed`."""
    return weight if allowed is None else torch.where(allowed.to(weight.device), weight, 0)


def allowed_features(layer: nn.Module, name: str) -> np.ndarray | None:
    """(splits or leaves, features): which the weight `name` may use. None if all."""
    allowed = getattr(layer, _MASKS[name])
    return None if allowed is None else allowed.flatten(1).numpy(force=True)[rows_of(layer, name)]


def allow_features(layer: nn.Module, name: str, allowed: np.ndarray) -> None:
    """The reverse of `allowed_features`. A leaf's outputs share their features."""
    weight = getattr(layer, name)
    mask = np.zeros((len(weight), weight.shape[-1]), bool)
    mask[rows_of(layer, name)] = allowed
    setattr(layer, _MASKS[name], mask[:, None] if name == "leaf_weight" else mask)


def clear_masked(layer: nn.Module) -> None:
    """Zero the masked entries of the raw weights, which an optimiser's momentum from before the mask still moves.

    This is for whoever looks at them. No computation reads those entries, so autograd need not hear of the change.
    """
    for name, mask_name in _MASKS.items():
        allowed = getattr(layer, mask_name)
        weight = None if allowed is None else getattr(layer, name)
        if isinstance(weight, nn.Parameter) and is_readable(weight) and not weight.is_inference():
            weight.data.masked_fill_(~allowed.to(weight.device), 0)


@torch.no_grad()
def assign(layer: nn.Module, **arrays: np.ndarray | None) -> None:
    """Overwrite the parameters for which an array is given: all of them, or none if one cannot take its values."""
    tensors = {}
    for name, array in arrays.items():
        if array is not None:
            tensors[name] = tensor = getattr(layer, name).clone()
            values = tensor.new_tensor(array)
            if not values.isfinite().all():
                raise ValueError(f"{name} overflows {tensor.dtype}: rescale the data, or use dtype=torch.float64")
            tensor[rows_of(layer, name)] = values
    with all_or_nothing(layer):
        write(layer, **tensors)


def write(layer: nn.Module, **tensors: Tensor) -> None:
    """Overwrite whole parameters, through a pruning mask or a parametrisation. Call it within `all_or_nothing`."""
    for name, tensor in tensors.items():
        if not _store(layer, name, tensor.to(getattr(layer, name).dtype)):
            raise ValueError(
                f"{name} is pruned or parametrised so that it cannot take the fitted values. Make it a plain "
                "parameter first, with prune.remove, parametrize.remove_parametrizations or remove_weight_norm"
            )


@contextmanager
def all_or_nothing(layer: nn.Module) -> Iterator[None]:
    """Put the layer's state back if the block fails or is interrupted."""
    before = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    try:
        yield
    except BaseException:
        layer.load_state_dict(before)
        refresh(layer)
        raise


def rows_of(layer: Any, name: str) -> Any:
    """An index of the parameter `name`, for the rows in use."""
    rows = layer.rows_in_use
    return slice(None) if rows is None else (rows.splits if name.startswith("split_") else rows.leaves).tolist()


def _store(layer: nn.Module, name: str, value: Tensor) -> bool:
    """Write to the tensors from which `name` is computed. Returns whether it then has that value."""
    stored = dict(layer.named_parameters(recurse=False)) | dict(layer.named_buffers(recurse=False))
    if name in stored:
        stored[name].copy_(value)
        return True
    if parametrize.is_parametrized(layer, name):
        try:
            setattr(layer, name, value.clone())
        except (RuntimeError, ValueError):  # it has no right_inverse, or none for this value
            return False
    elif f"{name}_orig" in stored:  # pruned
        stored[f"{name}_orig"].copy_(value)
    else:
        return False
    refresh(layer)
    tolerance = _ROUND_TRIP * torch.finfo(value.dtype).eps
    typical = float(value.abs().median().nan_to_num())  # a tree of depth 0 has no splits
    return torch.allclose(getattr(layer, name), value, rtol=tolerance, atol=tolerance * typical)
