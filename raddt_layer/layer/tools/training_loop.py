"""What a training loop needs around its trees: a schedule for α, learning rates, and a check of the hard tree."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ... import checks, losses
from ..initialization import alpha_range
from ..module import TreeModule
from ..targets import IGNORE_INDEX, weighted_targets
from ..tree import HardObliqueTree
from .samples import check_layer, rows_on_device

_SCHEDULE_KEYS = ["total_steps", "start", "end", "stages", "step"]
_CELLS = 2**22  # rows × leaves × outputs, at a time
_CORRECTION_DECAY = 0.5  # AdamW's, on shared leaves' own slopes: it keeps them small in long runs. More costs accuracy


class AlphaScheduler:
    """Raises α, the sharpness of Softmin, from `start` to `end` in the trees inside `model`, by equal ratios.

    It sets α to `start` at once. Call `step()` after each optimiser step; past `total_steps`, α stays at `end`.

    The default range suits standardised inputs and splits of unit norm, which is what `normalize` gives. It is 1 to 30
    if a tree regresses. For a classifier it is 3 to 10 on up to 16 features, and falls to 0.5 to 1.6 from about 160
    features, since a sharp split on many features learns its rows by heart. A classifier with shared leaves has half
    of that. A `TreeRouter` keeps its α unless `start` or `end` is given.

    Args:
        model: a tree, or a module that contains trees.
        total_steps: the number of calls of `step` that it takes to reach `end`.
        start: the first α, or None for the default.
        end: the last α, or None for the default.
        stages: None for a smooth rise, or the number of equally long steps of a staircase. The paper's schedule is
            `start=2, end=200, stages=5`.

    Examples:
        >>> tree = HardObliqueTree(4)
        >>> scheduler = AlphaScheduler(tree, total_steps=2, start=1, end=100)
        >>> scheduler.step()
        >>> tree.alpha
        10.0
    """

    def __init__(
        self,
        model: nn.Module,
        total_steps: int,
        *,
        start: float | None = None,
        end: float | None = None,
        stages: int | None = None,
    ) -> None:
        self._trees = _trees_in(model)
        layers: list[Any] = [tree for tree in self._trees if isinstance(tree, HardObliqueTree)]
        low = high = self._trees[0].alpha  # routers alone stay where they are
        if layers:  # one range must serve all: a regressor's, or else the softest classifier's
            regressors = [layer for layer in layers if not losses.for_task(layer.task).has_classes]
            low, high = min(map(alpha_range, regressors or layers))
            if start is None and end is None:  # a router's α needs no schedule, least of all a head's
                self._trees = layers
        if start is None:  # a default never makes the schedule fall
            start = low if end is None else min(low, checks.alpha("end", end))
        if end is None:
            end = max(high, checks.alpha("start", start))
        self.load_state_dict({"total_steps": total_steps, "start": start, "end": end, "stages": stages, "step": 0})

    @property
    def alpha(self) -> float:
        """The value for the current step."""
        total, start, end, stages, step = (self._state[key] for key in _SCHEDULE_KEYS)
        progress = step / total if stages is None else (step * stages // total) / (stages - 1)
        return end if progress >= 1 else start * (end / start) ** progress

    def step(self) -> None:
        """Go one step further, and set α in the trees."""
        self._state["step"] += 1
        self._set_alpha()

    def state_dict(self) -> dict[str, Any]:
        """The schedule and the position in it, as plain Python values."""
        return dict(self._state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue the schedule that was saved as `state_dict`, and set α to its current value."""
        if set(state_dict) != set(_SCHEDULE_KEYS):
            raise ValueError(f"state_dict must have the keys {_SCHEDULE_KEYS}, got {list(state_dict)}")
        total_steps, start, end, stages, step = (state_dict[key] for key in _SCHEDULE_KEYS)
        total_steps = checks.integer("total_steps", total_steps, 1)
        self._state: dict[str, Any] = {
            "total_steps": total_steps,
            "start": checks.alpha("start", start),
            "end": checks.alpha("end", end),
            "stages": None if stages is None else checks.integer("stages", stages, 2, max(total_steps, 2)),
            "step": checks.integer("step", step, 0),
        }
        self._set_alpha()

    def _set_alpha(self) -> None:
        for tree in self._trees:
            tree.alpha = self.alpha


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
        y = (soft.exp() if loss.has_classes else soft).reshape(*np.shape(x)[:-1], -1)
    else:
        array = checks.numeric("y", y).copy()
        y = torch.tensor(array, dtype=torch.float32 if array.dtype.kind == "f" else None, device=rows.device)
    target, row_weight, _ = weighted_targets(tree, torch.Size(np.shape(x)[:-1]), y, None, IGNORE_INDEX, False)
    gap = row_weight @ (loss.tensor_value(hard, target) - loss.tensor_value(soft, target))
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
    layers = [tree for tree in _trees_in(model) if isinstance(tree, HardObliqueTree)]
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


def _trees_in(model: nn.Module) -> list[TreeModule]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    trees = [module for module in modules if isinstance(module, TreeModule)]
    if not trees:
        raise ValueError(f"model must be a module that contains a HardObliqueTree, got {type(model).__name__}")
    return trees
