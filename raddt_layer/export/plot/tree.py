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
from ..text.wording import Wording, share_text
from . import canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_DEPTH = 4
_MAX_TERMS = 3
_DIGITS = 3

_MAX_ZOOM = 1.5  # in large axes, a small tree's text grows no further
_LINEAR_LEAF_COLOUR = (0.88, 0.93, 0.99, 1.0)  # a linear leaf has no one value to be coloured by
_BEND_POINTS = 24
_LEVEL_END = 32.0  # of a branch, in points: the part after its bend, which carries its "yes" or "no"

_POINTS_PER_INCH = 72
_FONT_SIZE = 9.0
_PADDING = 4.0  # between a box's text and its outline
_COLUMN_GAP = 52.0  # room for a branch's bend and its "yes" or "no"
_ROW_GAP = 6.0

# In characters. A split's width pushes all deeper columns to the right, and a leaf's pushes nothing.
_SPLIT_WIDTH = 26
_LEAF_WIDTH = 60
_MAX_PIECE_WIDTH = 70
_MAX_OVERHANG = 10  # a text may be so much wider than its limit, if that keeps it on one line

_MAX_STATEMENTS = 4  # of a leaf
_MAX_BOXES = 255  # a complete tree of depth 7

# Font hinting makes a text's size vary with the resolution. So it is measured finely, and given room to spare.
_OVERSAMPLING = 4
_HINTING_ALLOWANCE = 1.06


class _Box(NamedTuple):
    text: str
    left: float
    middle: float
    width: float


class _Layout(NamedTuple):
    """The text and the place of each box.

    Attributes:
        boxes: by node.
        open_splits: those whose children are shown. The box of any other split stands for its whole, folded subtree.
    """

    boxes: dict[int, _Box]
    open_splits: set[int]
    width: float
    height: float

    @property
    def inches(self) -> tuple[float, float]:
        return self.width / _POINTS_PER_INCH, self.height / _POINTS_PER_INCH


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
    layout = _lay_out(words, checks.integer("max_depth", max_depth, 0))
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


def _lay_out(words: Wording, max_depth: int) -> _Layout:
    """Each level is a column. Each subtree gets a horizontal band of its own, so that no boxes overlap."""
    tree = words.tree
    levels = topology.levels(tree.children)[:max_depth]
    open_splits = {split for splits in levels for split in splits.tolist()}
    if 2 * len(open_splits) + 1 > _MAX_BOXES:
        raise ValueError(f"max_depth={max_depth} would draw more than {_MAX_BOXES} boxes: lower it, or use to_rules")
    texts = _texts(words, open_splits)
    widths, heights = _measure(texts)
    column_lefts = [_ROW_GAP]
    for splits in levels:  # nothing lies to the right of a leaf, so only splits count
        widest = max(widths[split] for split in splits)
        column_lefts.append(column_lefts[-1] + (widest + _COLUMN_GAP))
    boxes: dict[int, _Box] = {}

    def place(node: int, depth: int, top: float) -> float:
        """Place the subtree in a band that begins at `top`, and return the band's height."""
        own_height = heights[node] + _ROW_GAP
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
        boxes[node] = _Box(texts[node], column_lefts[depth], middle, widths[node])
        return band_height

    height = place(0, 0, _ROW_GAP / 2) + _ROW_GAP
    width = max(box.left + box.width for box in boxes.values()) + _ROW_GAP
    return _Layout(boxes, open_splits, width, height)


def _texts(words: Wording, open_splits: set[int]) -> dict[int, str]:
    """For each node that is shown."""
    tree = words.tree
    first_leaf, end_leaf = topology.leaf_ranges(tree.children)
    texts = {}
    for node in [0, *tree.children[sorted(open_splits)].ravel().tolist()]:
        if node in open_splits:
            lines = _split_lines(words, node)
        elif node >= len(tree.left):
            lines = _leaf_lines(words, node - len(tree.left)) + _footnote(tree, node)
        else:
            lines = [f"… {end_leaf[node] - first_leaf[node]} leaves", *_footnote(tree, node)]
        texts[node] = "\n".join(lines)
    return texts


def _split_lines(words: Wording, split: int) -> list[str]:
    condition = words.condition(split)
    comparison = condition.left.replace("<=", "≤").replace(">=", "≥")
    first, *others = condition.ending(right=False) or [""]
    lines = _wrap([*condition.pieces, f"{comparison} {first}".rstrip(), *others], _SPLIT_WIDTH)
    lines += words.gaps_in_sum(split)
    if split == 0 and words.tree.input_clip is not None:
        lines.insert(0, "(inputs are clipped first)")
    return lines


def _leaf_lines(words: Wording, leaf: int) -> list[str]:
    statements = words.leaf(leaf, with_bounds=False)
    if len(statements) > _MAX_STATEMENTS:
        n_shown = _MAX_STATEMENTS - 1
        statements[n_shown:] = [[f"… {len(statements) - n_shown} more"]]
    return [line for pieces in statements for line in _wrap(pieces, _LEAF_WIDTH)]


def _footnote(tree: FrozenTree, node: int) -> list[str]:
    """The last line of a leaf or a folded subtree, if there is anything to note."""
    notes = []
    if tree.node_share is not None:
        notes.append(share_text(tree, node))
    if node >= len(tree.left) and tree.leaf_weight is not None and tree.leaf_bounds is not None:
        notes.append("bounded")
    return [", ".join(notes)] if notes else []


def _wrap(pieces: list[str], width: int) -> list[str]:
    """Lines that break only between pieces. A very long piece is cut short."""
    whole = " ".join(pieces)
    if len(whole) <= width + _MAX_OVERHANG:
        return [whole]
    lines: list[str] = []
    for piece in pieces:
        shown = piece if len(piece) <= _MAX_PIECE_WIDTH else piece[: _MAX_PIECE_WIDTH - 1] + "…"
        if lines and len(lines[-1]) + len(shown) < width:
            lines[-1] += f" {shown}"
        else:
            lines.append(shown)
    return lines


def _measure(texts: dict[int, str]) -> tuple[dict[int, float], dict[int, float]]:
    """The width and the height of each text's box."""
    figure = canvas.new_figure(dpi=_OVERSAMPLING * _POINTS_PER_INCH)
    widths = {}
    heights = {}
    for node, text in texts.items():
        pixels: np.ndarray = figure.text(0, 0, text, size=_FONT_SIZE, **canvas.PLAIN_TEXT).get_window_extent().size
        widths[node], heights[node] = (pixels / _OVERSAMPLING * _HINTING_ALLOWANCE + 2 * _PADDING).tolist()
    return widths, heights


def _draw(words: Wording, layout: _Layout, ax: Any) -> None:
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


def _fit_into(ax: Any, layout: _Layout) -> float:
    """Give the axes the layout's coordinates, with the tree at the left and half way up. Returns the zoom."""
    width, height = ax.get_window_extent().size * _POINTS_PER_INCH / ax.figure.dpi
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


def _draw_box(ax: Any, box: _Box, zoom: float, colour: Any, linestyle: str = "-") -> None:
    outline = {
        "boxstyle": f"round,pad={_PADDING / _FONT_SIZE}",
        "edgecolor": "0.45",
        "facecolor": colour,
        "linewidth": 0.7 * zoom,
        "linestyle": linestyle,
    }
    style = {"size": _FONT_SIZE * zoom, "va": "center", "color": "black", "bbox": outline}
    ax.text(box.left + _PADDING, box.middle, box.text, **style, **canvas.PLAIN_TEXT)


def _draw_branch(ax: Any, parent: _Box, child: _Box, thickness: float, zoom: float) -> None:
    """A level line that bends early in the gap between the columns. Both its ends lie under the boxes."""
    along = np.linspace(0, 1, _BEND_POINTS)
    bend_x = child.left - _COLUMN_GAP + 2 + along * (_COLUMN_GAP - _LEVEL_END)
    bend_y = parent.middle + (child.middle - parent.middle) * along**2 * (3 - 2 * along)  # level at both ends
    xs = [parent.left + parent.width / 2, *bend_x, child.left + 2]
    ys = [parent.middle, *bend_y, child.middle]
    ax.plot(xs, ys, color="0.68", linewidth=thickness * zoom, solid_capstyle="butt", zorder=1)


def _draw_answer(ax: Any, child: _Box, answer: str, zoom: float) -> None:
    """On the branch that ends at the child."""
    patch = {"boxstyle": "round,pad=0.15", "facecolor": "white", "edgecolor": "none"}
    style = {"size": 0.9 * _FONT_SIZE * zoom, "ha": "center", "va": "center", "color": "0.15", "bbox": patch}
    ax.text(child.left - _LEVEL_END / 2, child.middle, answer, **style)
