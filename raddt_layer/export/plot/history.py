"""The course of a fit."""

from collections.abc import Sequence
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
    candidates = _candidates(history)
    if not candidates or not all(hasattr(candidate, "step") for candidate in candidates):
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
        _draw_start(ax, [stage for stage in stages if stage.start == start], is_best=start == best_start)
    if candidates[-1].step != "anneal":
        ax.axhline(candidates[-1].exact_loss, color="tab:green", linestyle=":", label="after the structure search")
    ax.set(xscale="log", xlabel="α, the sharpness of the soft tree", ylabel="training loss")
    ax.legend()
    return ax


def _candidates(history: Any) -> Sequence[Any]:
    """The `Candidate`s of any accepted argument; none of anything else."""
    if hasattr(history, "history"):
        history = history.history
    elif hasattr(history, "history_"):
        history = history.history_
    return history if isinstance(history, list | tuple) else ()


def _draw_start(ax: "Axes", stages: list[Any], is_best: bool) -> None:
    """One start's two curves. Only the best start is in the legend; the others are faint."""
    alphas = [stage.alpha for stage in stages]

    def draw(losses: list[float], line: str, colour: str, name: str) -> None:
        if is_best:
            ax.plot(alphas, losses, line, color=colour, marker="o", label=f"{name}, best start")
        else:
            ax.plot(alphas, losses, line, color=colour, alpha=0.25)

    draw([stage.soft_loss for stage in stages], "--", "tab:orange", "soft (expected) loss")
    draw([stage.exact_loss for stage in stages], "-", "tab:blue", "hard (exact) loss")
