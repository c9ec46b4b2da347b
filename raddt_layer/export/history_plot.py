"""The course of a fit."""

from typing import TYPE_CHECKING, Any

from . import canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_history(history: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Draw each start's soft and hard loss against α, and the loss after the structure search. Returns the axes.

    Args:
        history: a `FitResult`, its `history`, or a fitted estimator.
    """
    candidates = getattr(history, "history", getattr(history, "history_", history))
    if not isinstance(candidates, list | tuple) or not (
        stages := [c for c in candidates if getattr(c, "step", "") == "anneal"]
    ):
        raise ValueError(f"history must be a FitResult or its history, with a stage of annealing, got {history!r:.80}")
    ax = canvas.new_axes(layout="constrained") if ax is None else ax
    best = min(stages, key=lambda stage: stage.exact_loss).start
    for start in sorted({stage.start for stage in stages}):
        own = [stage for stage in stages if stage.start == start]
        alphas, style = [stage.alpha for stage in own], {"marker": "o"} if start == best else {"alpha": 0.25}
        for label, colour, line, losses in (
            ("soft (expected) loss", "tab:orange", "--", [stage.soft_loss for stage in own]),
            ("hard (exact) loss", "tab:blue", "-", [stage.exact_loss for stage in own]),
        ):
            ax.plot(
                alphas, losses, line, color=colour, label=f"{label}, best start" if start == best else None, **style
            )
    if candidates[-1].step != "anneal":
        ax.axhline(candidates[-1].exact_loss, color="tab:green", linestyle=":", label="after the structure search")
    ax.set(xscale="log", xlabel="α, the sharpness of the soft tree", ylabel="training loss")
    ax.legend()
    return ax
