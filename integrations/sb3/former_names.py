"""The names that zips and pickles of earlier releases ask for. Either loads the policy's class first, and so this.

A zip of 0.1.0 whose policy has an `init` calls `storage.decode`: SB3 stores `policy_kwargs` with cloudpickle, which
copied the code of that release's `FrozenTree.from_dict`. A pickle of 0.2.0 names a subclass of Adam with Adam's state.
"""

import dataclasses
import sys
from types import ModuleType
from typing import Any

import torch

from raddt_layer import FrozenTree, storage


def _decode(document: dict[str, Any]) -> dict[str, Any]:
    """FrozenTree's arguments."""
    tree = FrozenTree.from_dict(document)
    return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}


vars(storage).setdefault("decode", _decode)

_adam = ModuleType(f"{__package__}.adam")
vars(_adam)["LeanAdam"] = torch.optim.Adam
sys.modules[_adam.__name__] = _adam
