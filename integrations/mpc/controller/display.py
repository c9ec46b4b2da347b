"""A law as text and as a picture."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from raddt_layer import OutputMap, checks
from raddt_layer.export import plot_regions, to_rules
from raddt_layer.export.names import printable
from raddt_layer.export.plot import canvas

from ..loop.design import center_of
from ..problem.guard import Guard
from .law import Law
from .safeguards import Safeguards
from .shield import Shield

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PIXELS = 400  # along each axis of a picture that is sampled


def rules(law: Law, digits: int) -> str:
    """The guard, the trees, the limits and the shield, in the order in which they apply."""
    state_names = [printable(name) for name in law.state_names]
    input_names = [printable(name) for name in law.input_names]
    paragraphs = [to_rules(tree, digits=digits) for tree in law.trees]  # first, since it checks `digits`
    if law.safeguards.guard is not None:
        paragraphs.insert(0, _guard_rule(law.safeguards.guard, state_names, input_names, digits))
    paragraphs.append(_limit_rules(law.safeguards, input_names, digits))
    if law.safeguards.shield is not None:
        paragraphs.append(_shield_rule(law.safeguards.shield, state_names, input_names))
    return "\n\n".join(filter(None, [_operating_point(law), *paragraphs]))


def _operating_point(law: Law) -> str:
    """A sentence on what the law's signals are measured from; empty if that is 0."""
    loop = law.loop
    if loop is None or not (loop.x_op.any() or loop.u_op.any()):
        return ""
    pairs = zip(loop.state_names + loop.input_names, [*loop.x_op, *loop.u_op], strict=True)
    return "Deviations from " + ", ".join(f"{printable(name)} = {value:g}" for name, value in pairs if value)


def _guard_rule(guard: Guard, state_names: list[str], input_names: list[str], digits: int) -> str:
    level = "\n + ".join(f"({_weighted_sum(row, state_names, digits)})^2" for row in guard.shape)
    lines = [f"IF {level} <= 1 THEN  # near the equilibrium"]
    for name, row in zip(input_names, guard.gain, strict=True):
        lines.append(f"    {name} = {_weighted_sum(row, state_names, digits)}")
    return "\n".join([*lines, "OTHERWISE by the rules below."])


def _limit_rules(safeguards: Safeguards, input_names: list[str], digits: int) -> str:
    if safeguards.u_values is not None:
        return f"Set {', '.join(input_names)} to the values with the highest score. Of equal ones, take the first."
    lines = []
    for j, name in enumerate(input_names):
        if safeguards.du_bounds is not None:
            lines.append(f"Limit the change of {name} in a step to {_interval(safeguards.du_bounds[:, j], digits)}.")
        lines.append(f"Clip {name} to {_interval(safeguards.u_bounds[:, j], digits)}.")
    return "\n".join(lines)


def _shield_rule(shield: Shield, state_names: list[str], input_names: list[str]) -> str:
    names = ", ".join([*(state_names[i] for i in shield.states), *input_names])
    purpose = "keep the next state in a safe set" if shield.in_turn else "look some steps ahead to the constraints"
    return (
        f"Last, the shield corrects the move, within those limits, if it breaks one of {len(shield.rows)} linear "
        f"inequalities in {names}.\nThey {purpose}. If no move is found that keeps them all, the status is 4."
    )


def _weighted_sum(weights: np.ndarray, names: list[str], digits: int) -> str:
    terms = [f"{weight:.{digits}g}*{name}" for weight, name in zip(weights, names, strict=True) if weight]
    return " + ".join(terms).replace("+ -", "- ") or "0"


def _interval(bounds: np.ndarray, digits: int) -> str:
    return f"[{bounds[0]:.{digits}g}, {bounds[1]:.{digits}g}]"


def regions(law: Law, states: Sequence[int | str], input: int | str, at: Any, ax: "Axes | None") -> "Axes":
    """Draw one input over the plane of two states through the point `at`, as it is before the shield."""
    names = law.input_names
    by_name = names.index(input) if input in names else checks.whole(input)
    j = checks.integer("input, unless it is an input's name,", by_name, 0, len(names) - 1)
    point = center_of(law.safeguards.domain) if at is None else checks.vector("at", at, len(law.state_names))
    shown = canvas.two_of("states", states, law.state_names)
    limits = law.safeguards.domain.T[shown]
    grid = np.meshgrid(*(np.linspace(low, high, _PIXELS) for low, high in limits))
    x = np.tile(point, (_PIXELS, _PIXELS, 1))
    x[..., shown] = np.stack(grid, axis=-1)

    ax = canvas.new_axes(layout="constrained") if ax is None else ax
    ax.set_title(_operating_point(law), loc="left", size="small", wrap=True, **canvas.PLAIN_TEXT)
    if law.safeguards.u_values is not None:  # it changes within a leaf too, wherever another score takes the lead
        image = ax.imshow(law(x)[..., j], origin="lower", aspect="auto", extent=tuple(limits.ravel()))
        ax.figure.colorbar(image, ax=ax).set_label(printable(names[j]), **canvas.PLAIN_TEXT)
        ax.set_xlabel(printable(law.state_names[shown[0]]), **canvas.PLAIN_TEXT)
        ax.set_ylabel(printable(law.state_names[shown[1]]), **canvas.PLAIN_TEXT)
        return ax

    tree, k = law.outputs[j]
    low, high = (np.full(tree.n_outputs, limit[j].item()) for limit in law.safeguards.limits(torch.tensor(point)))
    clipped = tree.replace(output_map=OutputMap("clip", tuple(low), tuple(high)))
    ax = plot_regions(clipped, features=shown, at=point, limits=limits, output=k, ax=ax)
    if law.safeguards.guard is not None:
        radius = np.linalg.norm(x @ law.safeguards.guard.shape.T, axis=-1)
        if radius.min() < 1 < radius.max():
            outline = ax.contour(*grid, radius, levels=[1], colors="white", linewidths=2)
            ax.legend(outline.legend_elements()[0], ["LQR guard"], facecolor="0.75", loc="upper right")
    return ax
