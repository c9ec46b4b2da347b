"""A tree as boxes and branches. It runs from left to right, which leaves room for a split's terms.

Lengths are in points, and y runs downwards.
"""

import io
from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ... import checks, topology
from ...frozen.tree import FrozenTree, leaf_outputs
from ..names import kind_of
from ..samples import sample_rows
from ..text.classes import Classes
from ..text.explanation import path_notes
from ..text.wording import Wording
from . import canvas
from .boxes import FONT_SIZE, PATH_COLOUR, POINTS_PER_INCH, Pictures, Text, contents, measuring_figure
from .pictures import typical_pictures

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_DEPTH = 4
_MAX_TERMS = 3
_DIGITS = 3

_MAX_ZOOM = 1.5  # in large axes, a small tree's text grows no further
_LINEAR_LEAF_COLOUR = (0.88, 0.93, 0.99, 1.0)  # a linear leaf has no one value to be coloured by
_BEND_POINTS = 24
_LEVEL_END = 32.0  # of a branch, in points: the part after its bend, which carries its "yes" or "no"

_PADDING = 4.0  # between a box's contents and its outline
_PART_GAP = 2.0  # between the parts of a box
_COLUMN_GAP = 52.0  # room for a branch's bend and its "yes" or "no"
_ROW_GAP = 6.0

_MAX_BOXES = 255  # a complete tree of depth 7


class _Box(NamedTuple):
    parts: list[Text | Pictures]
    part_heights: list[float]
    width: float
    height: float
    left: float = 0.0
    middle: float = 0.0


class _Layout(NamedTuple):
    """The contents and the place of each box.

    Attributes:
        boxes: by node.
        open_splits: those whose children are shown. The box of any other split stands for its whole, folded subtree.
        path: the nodes that the row `path_of` passes.
    """

    boxes: dict[int, _Box]
    open_splits: set[int]
    path: set[int]
    width: float
    height: float

    @property
    def inches(self) -> tuple[float, float]:
        return self.width / POINTS_PER_INCH, self.height / POINTS_PER_INCH


def plot_tree(
    frozen: FrozenTree,
    *,
    x: Any = None,
    pictures: Any = None,
    path_of: Any = None,
    max_depth: int | None = None,
    max_terms: int = _MAX_TERMS,
    digits: int = _DIGITS,
    units: Mapping[str, str] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the tree, and return the axes. Branches are as thick as their share of the rows.

    In a classifier, each box begins with the classes below it, wherever `to_rules` would name them.
    Names are never read as markup. For a script that matplotlib's font lacks, set its `font.family`.

    Args:
        frozen: the tree.
        x: sample rows: behind an encoder, its outputs. They also tell which classes linear leaves predict.
        pictures: one for each row of `x`: an array or tensor (rows, height, width), with or without 1, 3 or 4 channels
            before the height or after the width, or a list of such pictures or of PIL images. Any range will do.
            A box shows the most central picture of each class below it, or else of each leaf, and 12 at most.
        path_of: one row, as for `explain`. Its path is marked, with its distance from each split: in the standard
            deviations of `x`, or without `x` as in `explain`.
        max_depth: deeper levels fold into one box, except along the path. By default a tree of up to 16 leaves is
            drawn whole, and a larger one to depth 4.
        max_terms: the most terms shown of a split or a linear leaf, largest first.
        digits, units: as in `to_rules`.
        ax: axes to fit the drawing into. By default a new figure is made as large as it needs.
    """
    words = Wording(frozen, digits, units, max_terms)
    if x is None:
        checks.refuse_without("x, the rows that the tree sees of them", pictures=pictures)
    rows = None if x is None else sample_rows(frozen, x)
    if max_depth is None:
        max_depth = words.tree.depth if words.tree.n_leaves <= 2**_MAX_DEPTH else _MAX_DEPTH
    layout = _lay_out(words, checks.integer("max_depth", max_depth, 0), rows, pictures, path_of)
    if ax is None:
        ax = canvas.new_axes(figsize=layout.inches)
        ax.set_position((0, 0, 1, 1))
    _draw(words, layout, ax)
    return ax


def tree_png(frozen: FrozenTree) -> bytes | None:
    """What a notebook shows: the default drawing, without pyplot's global state. None without matplotlib."""
    if find_spec("matplotlib") is None:
        return None
    words = Wording(frozen, _DIGITS, max_terms=_MAX_TERMS)
    layout = _lay_out(words, _MAX_DEPTH)
    figure = canvas.new_figure(figsize=layout.inches)
    _draw(words, layout, figure.add_axes((0, 0, 1, 1)))
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=100)
    return file.getvalue()


def _lay_out(
    words: Wording, max_depth: int, rows: np.ndarray | None = None, pictures: Any = None, path_of: Any = None
) -> _Layout:
    """Choose the nodes to show, and fill and place their boxes."""
    tree = words.tree
    open_splits = {split for splits in topology.levels(tree.children)[:max_depth] for split in splits.tolist()}
    if 2 * len(open_splits) + 1 > _MAX_BOXES:
        raise ValueError(f"max_depth={max_depth} would draw more than {_MAX_BOXES} boxes: lower it, or use to_rules")
    notes: dict[int, list[str]] = {}
    if path_of is not None:
        try:
            leaf, notes = path_notes(words, path_of, rows)
        except ValueError as error:
            raise ValueError(f"path_of must be one row for the tree, such as x[0]: {error}") from None
        open_splits.update(notes)
        notes[len(tree.left) + leaf] = []

    nodes = [0, *tree.children[sorted(open_splits)].ravel().tolist()]
    classes = Classes(tree, rows)
    shown = {} if rows is None or pictures is None else typical_pictures(tree, classes, rows, pictures, nodes)
    figure = measuring_figure()
    boxes = {}
    for node in nodes:
        parts = contents(words, classes, node, node in open_splits, shown.get(node, []), notes.get(node, []))
        widths, heights = np.transpose([part.size(figure) for part in parts]).tolist()
        height = sum(heights) + _PART_GAP * (len(parts) - 1)
        boxes[node] = _Box(parts, heights, max(widths) + 2 * _PADDING, height + 2 * _PADDING)
    return _Layout(boxes, open_splits, set(notes), *_place(tree, boxes, open_splits))


def _place(tree: FrozenTree, boxes: dict[int, _Box], open_splits: set[int]) -> tuple[float, float]:
    """Move the boxes to their places, and return the width and the height of the whole.

    Each level is a column. Each subtree gets a horizontal band of its own, so that no boxes overlap.
    """
    column_lefts = [_ROW_GAP]
    for splits in topology.levels(tree.children):  # nothing lies to the right of a leaf, so only open splits count
        widest = max((boxes[split].width for split in open_splits.intersection(splits.tolist())), default=0)
        column_lefts.append(column_lefts[-1] + (widest + _COLUMN_GAP))

    def place(node: int, depth: int, top: float) -> float:
        """Place the subtree in a band that begins at `top`, and return the band's height."""
        own_height = boxes[node].height + _ROW_GAP
        band_height = own_height
        middle = top + own_height / 2
        if node in open_splits:
            left, right = tree.children[node].tolist()
            upper_height = place(left, depth + 1, top)
            lower_height = place(right, depth + 1, top + upper_height)
            band_height = max(own_height, upper_height + lower_height)
            between_children = (boxes[left].middle + boxes[right].middle) / 2
            lowest = top + band_height - own_height / 2
            middle = min(max(between_children, middle), lowest)
        boxes[node] = boxes[node]._replace(left=column_lefts[depth], middle=middle)
        return band_height

    height = place(0, 0, _ROW_GAP / 2) + _ROW_GAP
    width = max(box.left + box.width for box in boxes.values()) + _ROW_GAP
    return width, height


def _draw(words: Wording, layout: _Layout, ax: Any) -> None:
    tree = words.tree
    zoom = _fit_into(ax, layout)
    leaf_colours = _leaf_colours(words, [node for node in layout.boxes if node >= len(tree.left)])
    for node, box in layout.boxes.items():
        colour, width = (PATH_COLOUR, 1.6) if node in layout.path else ("0.45", 0.7)
        outline = {"edgecolor": colour, "linewidth": width * zoom}
        if node in leaf_colours:
            _draw_box(ax, box, zoom, facecolor=leaf_colours[node], **outline)
        elif node in layout.open_splits:
            _draw_box(ax, box, zoom, facecolor="white", **outline)
            for child, answer in ((tree.left[node], "yes"), (tree.right[node], "no")):
                thickness = 1.2 if tree.node_share is None else 0.6 + 7 * tree.node_share[child]
                _draw_branch(ax, box, layout.boxes[child], thickness * zoom, is_on_path=child in layout.path)
                _draw_answer(ax, layout.boxes[child], answer, zoom)
        else:  # a folded subtree
            _draw_box(ax, box, zoom, facecolor="0.93", linestyle="--", **outline)


def _fit_into(ax: Any, layout: _Layout) -> float:
    """Give the axes the layout's coordinates, with the tree at the left and half way up. Returns the zoom."""
    width, height = ax.get_window_extent().size * POINTS_PER_INCH / ax.figure.dpi
    zoom = min(width / layout.width, height / layout.height, _MAX_ZOOM)
    top = (layout.height - height / zoom) / 2
    bottom = (layout.height + height / zoom) / 2
    ax.set(xlim=(0, width / zoom), ylim=(bottom, top), aspect="equal")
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


def _draw_box(ax: Any, box: _Box, zoom: float, **style: Any) -> None:
    patches = checks.import_extra("matplotlib.patches", "plot")
    left, top = box.left + _PADDING, box.middle - box.height / 2 + _PADDING
    inside = (box.width - 2 * _PADDING, box.height - 2 * _PADDING)
    ax.add_patch(patches.FancyBboxPatch((left, top), *inside, f"round,pad={_PADDING}", zorder=2, **style))
    for part, height in zip(box.parts, box.part_heights, strict=True):
        part.draw(ax, left, top + height / 2, zoom)
        top += height + _PART_GAP


def _draw_branch(ax: Any, parent: _Box, child: _Box, thickness: float, is_on_path: bool) -> None:
    """A level line that bends early in the gap between the columns. Both its ends lie under the boxes."""
    along = np.linspace(0, 1, _BEND_POINTS)
    bend_x = child.left - _COLUMN_GAP + 2 + along * (_COLUMN_GAP - _LEVEL_END)
    bend_y = parent.middle + (child.middle - parent.middle) * along**2 * (3 - 2 * along)  # level at both ends
    xs = [parent.left + parent.width / 2, *bend_x, child.left + 2]
    ys = [parent.middle, *bend_y, child.middle]
    colour, zorder = (PATH_COLOUR, 1.5) if is_on_path else ("0.68", 1)
    ax.plot(xs, ys, color=colour, linewidth=thickness, solid_capstyle="butt", zorder=zorder)


def _draw_answer(ax: Any, child: _Box, answer: str, zoom: float) -> None:
    """On the branch that ends at the child."""
    patch = {"boxstyle": "round,pad=0.15", "facecolor": "white", "edgecolor": "none"}
    style = {"size": 0.9 * FONT_SIZE * zoom, "ha": "center", "va": "center", "color": "0.15", "bbox": patch}
    ax.text(child.left - _LEVEL_END / 2, child.middle, answer, **style)
