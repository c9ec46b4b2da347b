"""Reading and writing the parameters of a layer, which may be masked by `sparsify`, pruned or parametrised."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ..kernels.eligibility import is_readable
from . import constraints
from .constraints import MASKS

_ROUND_TRIP = 4  # roundings by which a value may change on its way through a parametrisation's inverse and back


def refresh(layer: nn.Module) -> None:
    """Recompute the tensors that pruning and torch's older norms keep current only when the module is called."""
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, (BasePruningMethod, WeightNorm)):
            hook(layer, ())
        elif isinstance(hook, SpectralNorm):
            setattr(layer, hook.name, hook.compute_weight(layer, do_power_iteration=False))
    clear_masked(layer)


def read(layer: nn.Module, name: str) -> Tensor:
    """The parameter as the layer computes with it."""
    return masked(layer, name, getattr(layer, name))


def masked(layer: nn.Module, name: str, tensor: Tensor) -> Tensor:
    """`tensor`, which has the shape of the weight `name`, with zeros for the features that this may not use."""
    allowed = mask(layer, name)
    return tensor if allowed is None else torch.where(allowed.to(tensor.device), tensor, 0)


def mask(layer: nn.Module, name: str) -> Tensor | None:
    """Which features the weight `name` may use: (splits, features) or (leaves, 1, features). None if all."""
    return getattr(layer, MASKS[name]) if name in MASKS else None


def allowed_features(layer: nn.Module, name: str) -> np.ndarray | None:
    """`mask` as an array (splits or leaves, features)."""
    allowed = mask(layer, name)
    return None if allowed is None else allowed.flatten(1).numpy(force=True)


def set_mask(layer: nn.Module, name: str, allowed: np.ndarray) -> None:
    """Hold the weight `name` to the `allowed` features (splits or leaves, features). A leaf's outputs share them."""
    constraints.write(layer, MASKS[name], allowed[:, None] if name == "leaf_weight" else allowed)


def clear_masked(layer: nn.Module) -> None:
    """Zero the masked entries of the raw weights, which an optimiser's momentum from before the mask still moves.

    This is for whoever looks at them. No computation reads those entries, so autograd need not hear of the change.
    """
    for name in MASKS:
        allowed = mask(layer, name)
        if allowed is None:
            continue
        weight = layer._parameters.get(name)
        if isinstance(weight, nn.Parameter) and is_readable(weight) and not weight.is_inference():
            weight.data.masked_fill_(~allowed.to(weight.device), 0)


@torch.no_grad()
def assign(layer: nn.Module, **arrays: np.ndarray | None) -> None:
    """Overwrite the parameters for which an array is given: all of them, or none if one cannot take its values."""
    tensors = {name: getattr(layer, name).new_tensor(array) for name, array in arrays.items() if array is not None}
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise ValueError(f"{name} overflows {tensor.dtype}: rescale the data, or use dtype=torch.float64")
    with all_or_nothing(layer):
        for name, tensor in tensors.items():
            if not _store(layer, name, tensor):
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
