"""What the tools that refit, thin or schedule a layer may read and write of it."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import checks
from . import parameters
from .router import Router
from .tree import HardObliqueTree


@torch.no_grad()
def whole_leaves(tree: HardObliqueTree) -> tuple[Tensor, Tensor | None]:
    """The bias and the slopes with which each leaf acts on standardised rows, whatever parameters they are made of."""
    parameters.refresh(tree)
    return tree._leaves()


def assign_leaves(tree: HardObliqueTree, bias: Any, weight: Any) -> None:
    """Make `whole_leaves` give these. Shared leaves keep their common map. The old leaves' bounds are dropped."""
    bias = checks.floats("leaf_bias", bias)
    weight = None if weight is None else checks.floats("leaf_weight", weight)
    if tree.leaves == "shared":
        assert weight is not None
        bias, weight = tree._shared_leaves().corrections_for(bias, weight)
    parameters.assign(tree, leaf_bias=bias, leaf_weight=weight)
    tree._forget_leaves()


def check_layer(tree: object) -> None:
    if not isinstance(tree, HardObliqueTree):
        raise TypeError(f"tree must be a HardObliqueTree itself, not a model around it, got {type(tree).__name__}")


def trees_in(model: nn.Module) -> list[Router]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    trees = [module for module in modules if isinstance(module, Router)]
    if not trees:
        raise ValueError(f"model must be a module that contains a HardObliqueTree, got {type(model).__name__}")
    return trees


def trained_with_custom_loss(tree: HardObliqueTree) -> bool:
    return tree._trained_with_custom_loss
