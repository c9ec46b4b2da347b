"""A tree as boxes and branches. It runs from left to right, which leaves room for a split's terms."""

import io
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import checks
from ..frozen.tree import FrozenTree, leaf_outputs
from . import canvas
from .names import kind_of
from .tree_layout import COLUMN_GAP, FONT_SIZE, PADDING, POINTS_PER_INCH, Box, Layout, lay_out
from .wording import Wording

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_DEPTH = 4
_MAX_TERMS = 3
_DIGITS = 3

_MAX_ZOOM = 1.5  # in large axes, a small tree's text grows no further
_LINEAR_LEAF_COLOUR = (0.88, 0.93, 0.99, 1.0)  # a linear leaf has no one value to be coloured by
_BEND_POINTS = 24
_LEVEL_END = 32.0  # of a branch, in points: the part after its bend, which carries its "yes" or "no"


def plot_tree(
    frozen: FrozenTree,
    *,
    max_depth: int = _MAX_DEPTH,
    max_terms: int = _MAX_TERMS,
    digits: int = _DIGITS,
    units: Mapping[str, str] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the tree, and return the axes. Branches are as thick as their share of the rows.

    Names are never read as markup. For a script that matplotlib's font lacks, set its `font.family`.

    Args:
        frozen: the tree.
        max_depth: deeper levels fold into one box.
        max_terms: the most terms shown of a split or a linear leaf, largest first.
        digits, units: as in `to_rules`.
        ax: axes to fit the drawing into. By default a new figure is made as large as it needs.
    """
    words = Wording(frozen, digits, units, max_terms)
    layout = lay_out(words, checks.integer("max_depth", max_depth, 0))
    if ax is None:
        ax = canvas.new_axes(figsize=layout.inches)
        ax.set_position((0, 0, 1, 1))
    _draw(words, layout, ax)
    return ax


def tree_png(frozen: FrozenTree) -> bytes:
    """The default drawing, without pyplot's global state."""
    words = Wording(frozen, _DIGITS, max_terms=_MAX_TERMS)
    layout = lay_out(words, _MAX_DEPTH)
    figure = canvas.new_figure(figsize=layout.inches)
    _draw(words, layout, figure.add_axes((0, 0, 1, 1)))
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=100)
    return file.getvalue()


def _draw(words: Wording, layout: Layout, ax: Any) -> None:
    tree = words.tree
    zoom = _fit_into(ax, layout)
    leaf_colours = _leaf_colours(words, [node for node in layout.boxes if node >= len(tree.left)])
    for node, box in layout.boxes.items():
        if node in leaf_colours:
            _draw_box(ax, box, zoom, leaf_colours[node])
        elif node in layout.open_splits:
            _draw_box(ax, box, zoom, "white")
            for child, answer in ((tree.left[node], "yes"), (tree.right[node], "no")):
                thickness = 1.2 if tree.node_share is None else 0.6 + 7 * tree.node_share[child]
                _draw_branch(ax, box, layout.boxes[child], thickness, zoom)
                _draw_answer(ax, layout.boxes[child], answer, zoom)
        else:  # a folded subtree
            _draw_box(ax, box, zoom, "0.93", linestyle="--")


def _fit_into(ax: Any, layout: Layout) -> float:
    """Give the axes the layout's coordinates, with the tree at the left and half way up. Returns the zoom."""
    width, height = ax.get_window_extent().size * POINTS_PER_INCH / ax.figure.dpi
    zoom = min(width / layout.width, height / layout.height, _MAX_ZOOM)
    top = (layout.height - height / zoom) / 2
    bottom = (layout.height + height / zoom) / 2
    ax.set(xlim=(0, width / zoom), ylim=(bottom, top))
    ax.set_axis_off()
    return zoom


def _leaf_colours(words: Wording, nodes: list[int]) -> dict[int, Any]:
    """The colour of each of these leaf nodes: by class or action, paler where a class is less sure; else by value."""
    tree = words.tree
    if tree.leaf_weight is not None or not nodes:
        return dict.fromkeys(nodes, _LINEAR_LEAF_COLOUR)
    leaves = np.array(nodes) - len(tree.left)
    predictions = leaf_outputs(tree, tree.leaf_bias[leaves], leaves)
    shades = canvas.shades(tree, predictions, output=0)
    if words.choices is None:
        from_0_to_1 = (shades - shades.min()) / (np.ptp(shades) or 1)
        colours = canvas.lighter(canvas.colour_map("viridis")(from_0_to_1))
    else:
        probability = np.exp(predictions.max(axis=1, keepdims=True)) if kind_of(tree) == "log_softmax" else 1
        colours = canvas.lighter(canvas.option_colours(len(words.choices[0]))[shades], 0.5 * probability)
    return dict(zip(nodes, colours, strict=True))


def _draw_box(ax: Any, box: Box, zoom: float, colour: Any, linestyle: str = "-") -> None:
    outline = {
        "boxstyle": f"round,pad={PADDING / FONT_SIZE}",
        "edgecolor": "0.45",
        "facecolor": colour,
        "linewidth": 0.7 * zoom,
        "linestyle": linestyle,
    }
    style = {"size": FONT_SIZE * zoom, "va": "center", "color": "black", "bbox": outline}
    ax.text(box.left + PADDING, box.middle, box.text, **style, **canvas.PLAIN_TEXT)


def _draw_branch(ax: Any, parent: Box, child: Box, thickness: float, zoom: float) -> None:
    """A level line that bends early in the gap between the columns. Both its ends lie under the boxes."""
    along = np.linspace(0, 1, _BEND_POINTS)
    bend_x = child.left - COLUMN_GAP + 2 + along * (COLUMN_GAP - _LEVEL_END)
    bend_y = parent.middle + (child.middle - parent.middle) * along**2 * (3 - 2 * along)  # level at both ends
    xs = [parent.left + parent.width / 2, *bend_x, child.left + 2]
    ys = [parent.middle, *bend_y, child.middle]
    ax.plot(xs, ys, color="0.68", linewidth=thickness * zoom, solid_capstyle="butt", zorder=1)


def _draw_answer(ax: Any, child: Box, answer: str, zoom: float) -> None:
    """On the branch that ends at the child."""
    patch = {"boxstyle": "round,pad=0.15", "facecolor": "white", "edgecolor": "none"}
    style = {"size": 0.9 * FONT_SIZE * zoom, "ha": "center", "va": "center", "color": "0.15", "bbox": patch}
    ax.text(child.left - _LEVEL_END / 2, child.middle, answer, **style)
