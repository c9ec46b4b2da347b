"""A controller as text and as a picture, and its runs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from raddt_layer import OutputMap
from raddt_layer.export import plot_regions, to_rules

from ..problem import arguments

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from ..problem.formulation import Problem
    from .controller import PiecewiseAffineController

_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_MAX_ROWS = 12  # of h, that get a panel
_STYLES = (("tab:blue", "-"), ("black", ":"))


def rules(controller: "PiecewiseAffineController", digits: int) -> str:
    envelope, states = controller._envelope, [repr(name)[1:-1] for name in controller.state_names]
    inputs = [repr(name)[1:-1] for name in controller.input_names]
    trees = [to_rules(tree, digits=digits) for tree in controller.trees]

    def linear(weights: np.ndarray) -> str:
        terms = [f"{w:.{digits}g}*{name}" for w, name in zip(weights, states, strict=True) if w]
        return " + ".join(terms).replace("+ -", "- ") or "0"

    first = []
    if (guard := envelope.guard) is not None:
        level = "\n + ".join(f"({linear(row)})^2" for row in guard.shape)
        laws = (f"    {name} = {linear(row)}" for name, row in zip(inputs, guard.gain, strict=True))
        first = ["\n".join([f"IF {level} <= 1 THEN  # near the equilibrium", *laws, "OTHERWISE by the rules below."])]
    last = []
    for j, name in enumerate(inputs):
        if envelope.du_bounds is not None:
            down, up = envelope.du_bounds[:, j]
            last.append(f"Limit the change of {name} in a step to [{down:.{digits}g}, {up:.{digits}g}].")
        last.append("Clip {} to [{:.{d}g}, {:.{d}g}].".format(name, *envelope.u_bounds[:, j], d=digits))
    return "\n\n".join([*first, *trees, "\n".join(last)])


def regions(
    controller: "PiecewiseAffineController", states: Sequence[int | str], input: int | str, at: Any, ax: "Axes | None"
) -> "Axes":
    envelope, names = controller._envelope, controller.state_names
    input = controller.input_names.index(input) if input in controller.input_names else input
    input = arguments.integer("input, unless it is an input's name,", input, 0, len(controller.trees) - 1)
    point = np.zeros(len(names)) if at is None else arguments.vector("at", at, len(names))
    pair: list[Any] = [names.index(state) if state in names else state for state in states]
    if len(pair) != 2 or pair[0] == pair[1] or not all(i in range(len(names)) for i in pair):
        raise ValueError(f"states must be two different indices or names from {list(names)}, got {states!r}")
    low, high = (side[input].item() for side in envelope.limits(torch.from_numpy(point)))
    tree = controller.trees[input].replace(output_map=OutputMap("clip", (low,), (high,)))
    ax = plot_regions(tree, features=pair, at=point, limits=envelope.domain.T[pair], ax=ax)
    if (guard := envelope.guard) is not None:
        point[pair] = 0
        plane, rest = guard.shape[:, pair], guard.shape @ point
        center = np.linalg.lstsq(plane, -rest)[0]
        if (spare := 1 - np.sum((plane @ center + rest) ** 2)) > 0:
            angles, root = np.linspace(0, 2 * np.pi, 200), np.linalg.pinv(np.linalg.qr(plane, mode="r"))
            rim = center[:, None] + spare**0.5 * root @ np.stack([np.cos(angles), np.sin(angles)])[: root.shape[1]]
            ax.plot(*rim, color="white", linewidth=2, label="LQR guard", scalex=False, scaley=False)
            ax.legend(facecolor="0.75", loc="upper right")
    return ax


def trajectories(problem: "Problem", runs: dict[str, list[np.ndarray]]) -> "Figure":
    """Each run is (steps, states + inputs)."""
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("this needs matplotlib: install raddt-layer with the extra 'plot'") from error
    rows, names = problem._model.rows, [*problem.state_names, *problem.input_names]
    bounds = [*(rows.bounds[rows.names == name].ravel() for name in problem.state_names), *problem._model.u_bounds.T]
    mixed = rows.take(np.flatnonzero(~np.isin(rows.names, problem.state_names))[:_MAX_ROWS])
    shown = np.vstack([np.eye(len(names)), np.hstack([mixed.now + mixed.after, mixed.input])])
    names, bounds = [*names, *mixed.names], [*bounds, *mixed.bounds]
    n_rows = -(-len(names) // 3)
    figure, panels = plt.subplots(n_rows, 3, figsize=(10, 0.6 + 2 * n_rows), layout="constrained", squeeze=False)
    for i, (axes, name) in enumerate(zip(panels.flat, names, strict=False)):
        for (label, paths), (colour, style) in zip(runs.items(), _STYLES, strict=True):
            for k, path in enumerate(paths):
                axes.plot(path @ shown[i], style, color=colour, linewidth=1.2, label=None if k else label)
        for bound in bounds[i][np.isfinite(bounds[i])]:
            axes.axhline(bound, color="tab:red", linewidth=0.8)
        axes.set_title(name, fontsize="medium", **_PLAIN)
        axes.set_xlabel("step, until the guard" if i >= len(names) - 3 else "")
    for axes in panels.flat[len(names) :]:
        axes.remove()
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure
