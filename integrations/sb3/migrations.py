"""The names that zips and pickles of earlier releases ask for. Either loads the policy's class first, and so this.

A zip of 0.1.0 whose policy has an `init` calls `storage.decode`: SB3 stores `policy_kwargs` with cloudpickle, which
copied the code of that release's `FrozenTree.from_dict`. A pickle of 0.2.0 names a subclass of Adam with Adam's state.
"""

import dataclasses
from typing import Any

import torch

from raddt_layer import FrozenTree, HardObliqueTree, storage
from raddt_layer.layer.state import constraints
from raddt_layer.layer.tools.conversion import tie_margin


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


FORMER_NAMES = {"LeanAdam": torch.optim.Adam, "ShapedTree": _ShapedTree}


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
