"""All that knows an earlier release: how to open its zips and pickles. Either loads a policy's class, and so this.

A zip of 0.1.0 whose policy has an `init` calls `storage.decode`: SB3 stores `policy_kwargs` with cloudpickle, which
copied the code of that release's `FrozenTree.from_dict`.
"""

import dataclasses
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch

from raddt_layer import FrozenTree, HardObliqueTree, storage
from raddt_layer.frozen.regions import statistics_of
from raddt_layer.layer.state import constraints
from raddt_layer.layer.tools.conversion import tie_margin

PADDED_ALPHA_RANGE = (10.0, 30.0)  # with which a `padded_tree` learns on, as it did then
_PADDED_PAIRS = 2000  # of rows, as which 0.1.0 counted the statistics of `init`


def _decode(document: dict[str, Any]) -> dict[str, Any]:
    """FrozenTree's arguments."""
    tree = FrozenTree.from_dict(document)
    return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}


vars(storage).setdefault("decode", _decode)


class _ShapedTree(HardObliqueTree):
    """0.2.0's class for a tree that started from `init`. A pickled one becomes a plain layer as it is read."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        buffers, parameters, init = state["_buffers"], state["_parameters"], state["init"]
        own = {name: buffers.pop(name) for name in state["_non_persistent_buffers_set"]}
        state["_non_persistent_buffers_set"] = set()
        used = torch.from_numpy(init.split_weight != 0)
        is_fixed = own["tests_set"].cpu()[:, None] | (~own["weight_learns"].cpu() & (used.sum(1, keepdim=True) > 1))
        state["one_hot"] = (used & is_fixed).any(dim=0).to(own["tests_set"].device)
        state |= {"input_clip": own["input_range"], "leaf_bounds": own["value_range"]}
        if init.n_leaves != 2**init.depth:
            state["split_children"] = torch.tensor(list(zip(init.left, init.right, strict=True)))
        weight, threshold = parameters["split_weight"].data, parameters["split_threshold"].data
        threshold += tie_margin(weight, threshold, threshold.dtype)
        del state["_last_frozen"]
        self.__class__ = HardObliqueTree  # type: ignore[assignment]
        self.__setstate__(state)


class _Dropped:
    """Stands for an object that is now made anew where it is needed. Its owner's migration drops it."""

    def __new__(cls, *_: Any) -> "_Dropped":
        return super().__new__(cls)


FORMER_NAMES = {
    "LeanAdam": torch.optim.Adam,  # a subclass with Adam's state
    "ShapedTree": _ShapedTree,
    **dict.fromkeys(["FinalGuard", "RateFactors", "ReturnGuard", "TreeRates", "Tuning"], _Dropped),
}


def _without_dropped(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if not isinstance(value, _Dropped)}


def callback_attributes(state: dict[str, Any]) -> dict[str, Any]:
    """0.1.0's `AlphaCallback` had no `guard`."""
    return {"guard": True} | _without_dropped(state)


def policy_attributes(state: dict[str, Any]) -> dict[str, Any]:
    """Up to 0.2.0, two of them began with an underscore."""
    renamed = {"_alpha_range": "alpha_range", "_annealing": "annealing"}
    return {renamed.get(name, name): value for name, value in _without_dropped(state).items()}


def head_attributes(head: torch.nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """Up to 0.2.0 its hook was the plain function `Head._read_statistics`, which a new pickle would name by its file.

    Those pickles look that name up, so the method must keep it. Nor had it a `small` tree.
    """
    if "small" not in state["_modules"]:
        state["small"] = None
    hooks = state["_load_state_dict_post_hooks"]
    for key, hook in hooks.items():
        if isinstance(hook, FunctionType) and hook.__qualname__ == "Head._read_statistics":
            hooks[key] = MethodType(hook, head)
    return _without_dropped(state)


def optimizer_groups(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
    """Up to 0.2.0 the critic's last layer ended the first group, and had none of its own. It learns on as it did."""
    groups = optimizer.param_groups
    if "value_size" in groups[-1] and len(state_dict["param_groups"]) == len(groups) - 1:
        groups[0]["params"] += groups.pop()["params"]


def tuned_head_attributes(state: dict[str, Any]) -> dict[str, Any]:
    """In 0.2.0, a `TunedHead`'s tree held `init` and knew which features are one-hot."""
    if "init" not in state:
        tree = vars(state["_modules"]["tree"])
        state["init"], state["_buffers"]["one_hot"] = tree.pop("init"), tree.pop("one_hot")
        state["_non_persistent_buffers_set"].add("one_hot")
    return state


def tuned_tree_state(tree: HardObliqueTree, state_dict: dict[str, Any], prefix: str) -> None:
    """0.2.0 stored neither the shape nor the limits of such a tree: `init` gave those, and settled ties."""
    if f"{prefix}split_threshold" in state_dict and f"{prefix}standardizer.running_peak_var" not in state_dict:
        state_dict.update({prefix + name: tensor for name, tensor in constraints.present(tree).items()})
        weight, threshold = state_dict[f"{prefix}split_weight"], state_dict[f"{prefix}split_threshold"]
        state_dict[f"{prefix}split_threshold"] = threshold + tie_margin(weight, threshold, threshold.dtype)


def padded_tree(init: FrozenTree | None, state_dict: dict[str, Any], prefix: str) -> HardObliqueTree | None:
    """If this is 0.1.0's state of a head that started from `init`, a layer to load it into; else None.

    That release kept a plain `Head`, whose tree was padded to a complete one, dense and without limits.
    """
    if init is None or f"{prefix}tree.leaf_bias" not in state_dict or f"{prefix}ticks" in state_dict:
        return None
    center, scale = statistics_of(init)
    rows = np.tile([center - scale, center + scale], (_PADDED_PAIRS, 1))  # they have that mean and that spread
    bare = init.replace(output_map=None, output_names=None, input_clip=None, leaf_bounds=None)
    return HardObliqueTree.from_frozen(bare, x=rows)  # loading gives it the stored, padded shape
