"""Reading and writing a layer's parameters, which its user may have pruned or parametrised with torch's tools."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

_ROUND_TRIP = 4  # roundings by which a value may change on its way through a parametrisation's inverse and back

# The buffer that says which features a weight may use. It broadcasts to the weight, and only a sparsified layer has it.
MASKS = {"split_weight": "split_mask", "leaf_weight": "leaf_mask"}


def refresh(layer: nn.Module) -> None:
    """Recompute the tensors that pruning and torch's older norms keep current only when the module is called."""
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, (BasePruningMethod, WeightNorm)):
            hook(layer, ())
        elif isinstance(hook, SpectralNorm):
            setattr(layer, hook.name, hook.compute_weight(layer, do_power_iteration=False))


def read(layer: nn.Module, name: str) -> Tensor:
    """The parameter as the layer computes with it."""
    return masked(layer, name, getattr(layer, name))


def masked(layer: nn.Module, name: str, tensor: Tensor) -> Tensor:
    """`tensor`, which has the shape of the weight `name`, with zeros for the features that this may not use."""
    allowed = mask(layer, name)
    return tensor if allowed is None else torch.where(allowed, tensor, 0)


def mask(layer: nn.Module, name: str) -> Tensor | None:
    """Which features the weight `name` may use: (splits, features) or (leaves, 1, features). None if all."""
    return layer._buffers.get(MASKS[name]) if name in MASKS else None


@torch.no_grad()
def assign(layer: nn.Module, **arrays: np.ndarray | None) -> None:
    """Overwrite the parameters for which an array is given: all of them, or none if one cannot take its values."""
    tensors = {name: getattr(layer, name).new_tensor(array) for name, array in arrays.items() if array is not None}
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise ValueError(f"{name} overflows {tensor.dtype}: rescale the data, or use dtype=torch.float64")
    before = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    for name, tensor in tensors.items():
        if not _store(layer, name, tensor):
            layer.load_state_dict(before)
            refresh(layer)
            raise ValueError(
                f"{name} is pruned or parametrised so that it cannot take the fitted values. Make it a plain "
                "parameter first, with prune.remove, parametrize.remove_parametrizations or remove_weight_norm"
            )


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
