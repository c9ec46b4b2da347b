"""All that knows an earlier release: how to open what it stored."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

# A pickle names a class by its module. These are the modules that released pickles name, and where their classes are.
_MOVED = {
    "raddt_layer.layer.fine_tuning": "raddt_layer",
    "raddt_layer.layer.recent_rows": "raddt_layer.layer.state.recent_rows",
    "raddt_layer.layer.schedule": "raddt_layer",
    "raddt_layer.layer.tree_router": "raddt_layer",
}


class _FormerModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(import_module(_MOVED[self.__name__]), name)


sys.modules.update({name: _FormerModule(name) for name in _MOVED})


def layer_state(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled layer. Up to 0.2.0 it stored its depth, its limits as buffers, and α in float64."""
    if "depth" not in state:
        return state
    buffers = state["_buffers"]
    limits = {"split_mask", "leaf_mask", "input_clip", "slope_limits"} & buffers.keys()
    state |= {name: buffers.pop(name) for name in limits}
    state["trained_with_custom_loss"] = state.pop("_trained_with_custom_loss", False)
    if state["_parameters"]["split_threshold"].dtype != torch.float64:
        buffers["softmin_alpha"] = buffers["softmin_alpha"].float()
    return {name: value for name, value in state.items() if name not in ("depth", "_recent_rows")}


def add_peak_variance(tensors: dict[str, Any], prefix: str = "") -> None:
    """Up to 0.2.0 the input statistics had no peak variance, and the floor that a peak of 1 gives."""
    if prefix + "running_var" in tensors:
        tensors.setdefault(prefix + "running_peak_var", torch.ones_like(tensors[prefix + "running_var"]))
