"""Annealing of α."""

from typing import Any

from torch import nn

from ... import checks, losses
from ..initialization import alpha_range
from ..module import TreeModule
from ..tree import HardObliqueTree
from .samples import trees_in


def _default_range(trees: list[TreeModule]) -> tuple[float, float]:
    """One range must serve all: a regressor's, or else the softest classifier's. Routers alone stay where they are."""
    layers = [tree for tree in trees if isinstance(tree, HardObliqueTree)]
    if not layers:
        return trees[0].alpha, trees[0].alpha
    all_classify = all(losses.for_task(layer.task).has_classes for layer in layers)
    widths = [len(layer.split_features or range(layer.in_features)) if layer.normalize else 1 for layer in layers]
    return min(alpha_range(width, all_classify, layer.leaves) for width, layer in zip(widths, layers, strict=True))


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
        self._trees = trees_in(model)
        low, high = _default_range(self._trees)
        layers: list[TreeModule] = [tree for tree in self._trees if isinstance(tree, HardObliqueTree)]
        if layers and start is None and end is None:  # a router's α needs no schedule, least of all a head's
            self._trees = layers
        if start is None:  # a default never makes the schedule fall
            start = low if end is None else min(low, checks.alpha("end", end))
        if end is None:
            end = max(high, checks.alpha("start", start))
        self.load_state_dict({"total_steps": total_steps, "start": start, "end": end, "stages": stages, "step": 0})

    @property
    def alpha(self) -> float:
        """The value for the current step."""
        start = self._state["start"]
        end = self._state["end"]
        step = self._state["step"]
        total = self._state["total_steps"]
        stages = self._state["stages"]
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
        keys = ["total_steps", "start", "end", "stages", "step"]
        if set(state_dict) != set(keys):
            raise ValueError(f"state_dict must have the keys {keys}, got {list(state_dict)}")
        total_steps, start, end, stages, step = (state_dict[key] for key in keys)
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
