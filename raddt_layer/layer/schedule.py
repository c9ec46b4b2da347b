"""Annealing of α."""

from typing import Any

from torch import nn

from .. import checks, losses
from .tree import trees_in

# A loss on the blend ignores how much a regressor's leaves disagree, so it needs sharper splits in the end.
_CLASSIFIER_RANGE = (3.0, 10.0)
_REGRESSOR_RANGE = (1.0, 30.0)


def log_spaced(start: float, end: float, progress: float) -> float:
    """`start` at progress 0 and `end` from 1 on, with equal ratios for equal steps between."""
    return end if progress >= 1 else start * (end / start) ** progress


class AlphaScheduler:
    """Raises α from `start` to `end`, log-spaced, in every `HardObliqueTree` inside `model`.

    Sets α to `start` at once. Call `step()` after each optimiser step; past `total_steps`, α stays at `end`.

    Args:
        model: a tree, or a module that contains trees.
        total_steps: the number of calls of `step` that it takes to reach `end`.
        start, end: by default 3 and 10 if all the trees classify, else 1 and 30. That suits standardised inputs and
            unit-norm splits, which is what `normalize` gives.
        stages: None for a smooth rise, or the number of equally long steps of a staircase. The paper has 5.

    >>> from raddt_layer import HardObliqueTree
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
        all_classify = all(losses.for_task(tree.task).has_classes for tree in self._trees)
        low, high = _CLASSIFIER_RANGE if all_classify else _REGRESSOR_RANGE
        if start is None:  # a default never makes the schedule fall
            start = low if end is None else min(low, checks.alpha("end", end))
        if end is None:
            end = max(high, checks.alpha("start", start))
        self.load_state_dict({"total_steps": total_steps, "start": start, "end": end, "stages": stages, "step": 0})

    @property
    def alpha(self) -> float:
        """The value for the current step."""
        step = self._state["step"]
        total = self._state["total_steps"]
        stages = self._state["stages"]
        progress = step / total if stages is None else (step * stages // total) / (stages - 1)
        return log_spaced(self._state["start"], self._state["end"], progress)

    def step(self) -> None:
        self._state["step"] += 1
        self._set_alpha()

    def state_dict(self) -> dict[str, Any]:
        """The schedule and the position in it, as plain Python values."""
        return dict(self._state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue a saved schedule, and set α to its current value."""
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
