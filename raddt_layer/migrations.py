"""All that knows an earlier release: how to open what it stored."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch

from .storage import JsonObject

# Pickles of 0.2.0 name a class by the file that it was in, and those of 0.1.0 name a few so. This list never changes.
_FORMER_MODULES = {
    "raddt_layer": (
        "frozen.columns frozen.output_map frozen.tree layer.experts layer.fine_tuning layer.recent_rows layer.schedule "
        "layer.standardizer layer.tree layer.tree_router training.result"
    ),
    "raddt_layer.export": "c_tables explanation",
    "raddt_integrations.huggingface": "callback",
    "raddt_integrations.mpc": (
        "controller.controller distill.distillation model problem.linear problem.loop problem.model problem.nonlinear "
        "problem.plant problem.solvers qp verify.closed_loop verify.loop_runs verify.proofs verify.report "
        "verify.responses controller.law controller.safeguards controller.shield problem.estimator problem.loop_design "
        "problem.target"
    ),
    "raddt_integrations.sb3": (
        "adam base callback distill.report fine_tuning frozen_policy guard head off_policy on_policy shaped_tree"
    ),
    "raddt_integrations.sklearn": "estimators",
}
CONFIDENCE = "leaf_confidence"  # a buffer that layers had up to 0.2.0


def name_for_pickles(package: str, *internal: Callable[..., Any], former: Mapping[str, Any] = {}) -> None:
    """Let pickles find a package's classes in the package itself, whichever file they are in, or were in.

    Each public package ends with this call.

    Args:
        internal: the classes and functions that reach a pickle without being public.
        former: what answers to a name that a released pickle holds, and that no class has any more.
    """
    names = vars(sys.modules[package])
    public = [names[name] for name in names["__all__"] if isinstance(names[name], type)]
    for cls in (*public, *internal):
        cls.__module__ = package
        names[cls.__name__] = cls
    names.update(former)

    def find(name: str) -> Any:
        if name.startswith("__") or name not in names:
            raise AttributeError(f"{package} has no {name!r}")
        return names[name]

    for name in _FORMER_MODULES.get(package, "").split():
        module = sys.modules.setdefault(f"{package}.{name}", ModuleType(f"{package}.{name}"))
        vars(module)["__getattr__"] = find


def tree_document(document: dict[str, Any], version: int) -> dict[str, Any]:
    """A tree's JSON of an earlier version, in the current one. Each version only added keys."""
    for key, since in ("feature_levels", 2), ("columns", 3), ("feature_bounds", 4), ("masked", 4):
        if key in document and version < since:
            raise ValueError(f"the tree has the unknown key {key!r}: it needs version {since}, got {version}")
    return document | {"feature_levels": _version_1_levels(document)} if version == 1 else document


def _version_1_levels(document: dict[str, Any]) -> list[list[str] | None] | None:
    """A feature was `column=level` if its name has one "=", and its mean m has the variance m (1 - m) of 0 and 1."""
    stored = JsonObject("the tree", document)
    if not (stored.has("feature_names") and stored.has("feature_center")):
        return None
    names = stored.names("feature_names")
    mean = stored.numbers("feature_center").clip(0, 1)
    scale = stored.numbers("feature_scale").clip(0, 1) if stored.has("feature_scale") else np.ones_like(mean)
    if not mean.shape == scale.shape == (len(names),):  # the reader will say which is wrong
        return None
    features = zip(names, np.isclose(scale**2, mean * (1 - mean), rtol=1e-9, atol=0), strict=True)
    return [name.split("=") if is_binary and name.count("=") == 1 else None for name, is_binary in features]


def layer_state(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled layer. Up to 0.2.0 it stored its depth, its limits as buffers, and α in float64."""
    if "depth" not in state:
        return state
    buffers = state["_buffers"]
    if state["_modules"].get("standardizer") is not None:
        _add_peak_variance(state["_modules"]["standardizer"]._buffers)
    limits = {"split_mask", "leaf_mask", "input_clip", "slope_limits"} & buffers.keys()
    state |= {name: buffers.pop(name) for name in limits}
    state["trained_with_custom_loss"] = state.pop("_trained_with_custom_loss", False)
    if state["_parameters"]["split_threshold"].dtype != torch.float64:
        buffers["softmin_alpha"] = buffers["softmin_alpha"].float()
    if (state.get("task"), state.get("leaves")) == ("classification", "constant") and state["normalize"]:
        buffers["leaf_calibration"] = buffers["softmin_alpha"].new_zeros(2 ** state["depth"], state["out_features"])
    return {name: value for name, value in state.items() if name not in ("depth", "_recent_rows")}


@contextmanager
def loading_layer(tree: Any, state_dict: dict[str, Any], prefix: str) -> Iterator[None]:
    """Up to 0.2.0 a classifier had no calibration, but a wide one had a confidence for each leaf."""
    _add_peak_variance(state_dict, prefix + "standardizer.")
    calibration = getattr(tree, "leaf_calibration", None)
    stored = state_dict.get(prefix + "split_threshold")
    confidence = None
    if calibration is not None and stored is not None:
        state_dict.setdefault(prefix + "leaf_calibration", torch.zeros_like(calibration, device=stored.device))
        confidence = state_dict.pop(prefix + CONFIDENCE, None)
    yield
    calibrate_by_confidence(tree, confidence)


@torch.no_grad()
def calibrate_by_confidence(tree: Any, confidence: torch.Tensor | None) -> None:
    """A leaf was mixed with the uniform distribution, as far as kept its likeliest class to its `confidence`."""
    if confidence is None or len(confidence) != len(tree.leaf_bias):
        return
    logits, uniform = tree.leaf_bias.to(tree.leaf_calibration.dtype), 1 / tree.out_features
    probabilities = logits.softmax(dim=1)
    top = probabilities.amax(dim=1, keepdim=True)
    allowed = confidence.to(logits).unsqueeze(1).clamp(min=1.05 * uniform)
    kept = (allowed - uniform) / (top - uniform)
    mixed = (kept * probabilities + (1 - kept) * uniform).log()
    tree.leaf_calibration.copy_(torch.where(top > allowed, mixed - logits, 0))


def _add_peak_variance(tensors: dict[str, Any], prefix: str = "") -> None:
    """Up to 0.2.0 the input statistics had no peak variance, and the floor that a peak of 1 gives."""
    if prefix + "running_var" in tensors:
        tensors.setdefault(prefix + "running_peak_var", torch.ones_like(tensors[prefix + "running_var"]))


def add_activation(modules: dict[str, Any]) -> None:
    """Up to 0.2.0 a `TreeFeedForward` had no module for its activation, which was GELU."""
    modules.setdefault("activation", torch.nn.GELU())
