"""Training a tree as the head of a larger model."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ... import checks, losses
from .. import batch
from ..tree import IGNORE_INDEX, HardObliqueTree
from .samples import check_layer, rows_on_device, trees_in

_CELLS = 2**22  # rows × leaves × outputs, at a time
_CORRECTION_DECAY = 0.5  # AdamW's, on shared leaves' own slopes: it keeps them small in long runs. More costs accuracy


class Agreement(NamedTuple):
    """How close a soft tree is to its hard one. `outputs` should end above about 0.98; if not, raise α further.

    Attributes:
        routing: the mean weight that the soft tree gives to the hard tree's leaf. On many features it stays well
            under 1, which does no harm where neighbouring leaves agree.
        outputs: for a classifier, the share of rows with the same most likely class. Else the share of the soft
            output's variance that the hard one explains, which takes rows that differ.
        leaves_in_use: the number of leaves that a row reaches.
        loss: how much higher the hard tree's loss is than the soft one's: the log loss of a classifier, and else the
            mean squared error. Without targets, it is what to expect if the soft tree is right.
    """

    routing: float
    outputs: float
    leaves_in_use: int
    loss: float = math.nan


@torch.no_grad()
def agreement(tree: HardObliqueTree, x: Tensor, y: Tensor | None = None) -> Agreement:
    """Compare the soft tree of `train()` with the hard tree of `eval()`, without changing the layer.

    Both use the stored input statistics, as `eval()` does.

    Args:
        tree: the layer itself, not a model around it.
        x: the tree's own input, (..., in_features). Behind an encoder, that is the encoder's output.
        y: targets as for `expected_loss`, or None.
    """
    check_layer(tree, HardObliqueTree)
    loss = losses.for_task(tree.task)
    rows = rows_on_device(tree, x)
    parts = []
    for chunk in rows.split(max(_CELLS // tree.leaf_bias.numel(), 1)):
        leaf = tree.leaf_index(chunk)
        own = torch.arange(len(leaf), device=leaf.device), leaf
        parts.append((tree.routing_weights(chunk)[own], tree.soft_outputs(chunk), tree.leaf_outputs(chunk)[own], leaf))
    own_share, soft, hard, leaf = (torch.cat(part).float() for part in zip(*parts, strict=True))

    if loss.has_classes:
        alike = (soft.argmax(dim=1) == hard.argmax(dim=1)).float().mean()
    else:
        variance = (soft - soft.mean(dim=0)).square().sum()
        alike = 1 - (soft - hard).square().sum() / variance.clamp(min=1e-12)

    if y is None:
        row_weight, target = torch.ones_like(leaf) / len(leaf), soft.exp() if loss.has_classes else soft
    else:
        array, shape = checks.numeric("y", y).copy(), torch.Size(np.shape(x)[:-1])
        y = torch.tensor(array, dtype=torch.float32 if array.dtype.kind == "f" else None, device=rows.device)
        weights = batch.without_ignored(None, y, shape, IGNORE_INDEX) if loss.has_classes else None
        row_weight, counted = batch.row_weights(weights, shape, soft)
        target = batch.for_own_loss(y, shape, tree.out_features, loss, counted).float()
    gap = row_weight @ (loss.tensor_value(hard, target) - loss.tensor_value(soft, target))
    gap = gap if loss.has_classes else gap / tree.out_features
    return Agreement(float(own_share.mean()), float(alike), len(leaf.unique()), float(gap))


def parameter_groups(model: nn.Module, tree_lr: float = 0.05) -> list[dict[str, Any]]:
    """Groups for Adam or AdamW that give every `HardObliqueTree` in `model` rates of its own.

    A tree has few parameters that must travel far: at an encoder's fine-tuning rate it does not learn. The first group
    has all other parameters, a `TreeRouter`'s too, and takes the optimiser's own settings. Of a tree, only the
    corrections of shared leaves decay; use AdamW for those, since Adam's weight decay is another thing.

    Args:
        model: a module that contains trees.
        tree_lr: the learning rate of thresholds and leaf values. That of weights is this divided by √in_features.

    Examples:
        >>> model = nn.Sequential(nn.Linear(8, 100), HardObliqueTree(100))
        >>> [group["lr"] for group in torch.optim.AdamW(parameter_groups(model), lr=2e-5).param_groups]
        [2e-05, 0.05, 0.005]
    """
    tree_lr = checks.positive("tree_lr", tree_lr)
    groups = []
    taken: set[int] = set()  # a parameter may be shared, and must be in one group only
    layers = [tree for tree in trees_in(model) if isinstance(tree, HardObliqueTree)]
    for tree in layers:
        own = {name: parameter for name, parameter in tree.named_parameters() if id(parameter) not in taken}
        taken.update(map(id, own.values()))
        weight_lr = tree_lr / tree.in_features**0.5
        corrections = own.pop("leaf_weight", None) if tree.leaves == "shared" else None
        constants = [parameter for name, parameter in own.items() if "weight" not in name]
        weights = [parameter for name, parameter in own.items() if "weight" in name]
        groups.append({"params": constants, "lr": tree_lr, "weight_decay": 0.0})
        groups.append({"params": weights, "lr": weight_lr, "weight_decay": 0.0})
        if corrections is not None:
            groups.append({"params": [corrections], "lr": weight_lr, "weight_decay": _CORRECTION_DECAY})
    return [{"params": [p for p in model.parameters() if id(p) not in taken]}, *groups]
