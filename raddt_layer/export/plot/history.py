"""The course of a fit."""

from itertools import accumulate
from typing import TYPE_CHECKING, Any

from . import canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_history(history: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Draw each start's soft and hard loss against α, and the loss after the structure search. Returns the axes.

    A fit of limited splits may have no stages of α. It gets the least loss so far after each of its steps.

    Args:
        history: a `FitResult`, its `history`, or a fitted estimator.
        ax: axes to draw into. By default a new figure is made.
    """
    candidates = getattr(history, "history", getattr(history, "history_", history))
    if not (isinstance(candidates, list | tuple) and candidates and all(hasattr(own, "step") for own in candidates)):
        raise ValueError(f"history must be a FitResult, its history or a fitted estimator, got {history!r:.80}")
    if ax is None:
        ax = canvas.new_axes(layout="constrained")
    stages = [candidate for candidate in candidates if candidate.step == "anneal"]
    if not stages:
        ax.plot(list(accumulate((candidate.exact_loss for candidate in candidates), min)), marker="o")
        ax.set(xlabel="step of the search", ylabel="training loss")
        ax.locator_params(axis="x", integer=True)
        return ax
    best_start = min(stages, key=lambda stage: stage.exact_loss).start
    for start in sorted({stage.start for stage in stages}):
        points = [(stage.alpha, stage.soft_loss, stage.exact_loss) for stage in stages if stage.start == start]
        alphas, soft, hard = zip(*points, strict=True)
        for losses, line, name in ((soft, "C1--", "soft (expected) loss"), (hard, "C0-", "hard (exact) loss")):
            style = {"marker": "o", "label": f"{name}, best start"} if start == best_start else {"alpha": 0.25}
            ax.plot(alphas, losses, line, **style)
    if candidates[-1].step != "anneal":
        ax.axhline(candidates[-1].exact_loss, color="tab:green", linestyle=":", label="after the structure search")
    ax.set(xscale="log", xlabel="α, the sharpness of the soft tree", ylabel="training loss")
    ax.legend()
    return ax
