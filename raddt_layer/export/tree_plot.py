"""A tree as boxes and branches. It runs from left to right, which leaves room for a split's terms."""

import io
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .. import checks, topology
from ..frozen.tree import FrozenTree, children_of, leaf_outputs
from . import canvas
from .wording import Wording, kind_of, share_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FONT = 9.0  # all lengths are in points at this font size
_PAD, _ROW_GAP, _COLUMN_GAP = 4.0, 6.0, 44.0
_SPLIT_WIDTH, _LEAF_WIDTH, _MAX_STATEMENTS = 26, 60, 4  # characters, and outputs shown
_MAX_BOXES = 255


class _Box(NamedTuple):
    text: str
    left: float
    middle: float
    width: float


def plot_tree(
    frozen: FrozenTree,
    *,
    max_depth: int = 4,
    max_terms: int = 3,
    digits: int = 3,
    units: Mapping[str, str] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the tree, and return the axes. Branches are as thick as their share of the rows.

    Args:
        max_depth: deeper levels fold into one box.
        max_terms: the most terms shown of a split or a linear leaf, largest first.
        digits, units: as in `to_rules`.
        ax: axes to fit the drawing into. By default a new figure is made as large as it needs.
    """
    words = Wording(frozen, digits, units, max_terms)
    boxes, width, height = _layout(words, checks.integer("max_depth", max_depth, 0))
    if ax is None:
        ax = canvas.new_axes(figsize=(width / 72, height / 72))
        ax.set_position((0, 0, 1, 1))
    _draw(words, boxes, width, height, ax)
    return ax


def tree_png(frozen: FrozenTree) -> bytes:
    """The default drawing, without pyplot's global state."""
    words, file = Wording(frozen, 3, None, 3), io.BytesIO()
    boxes, width, height = _layout(words, 4)
    figure = checks.import_extra("matplotlib.figure", "plot").Figure(figsize=(width / 72, height / 72))
    _draw(words, boxes, width, height, figure.add_axes((0, 0, 1, 1)))
    figure.savefig(file, format="png", dpi=100)
    return file.getvalue()


def _wrap(pieces: list[str], width: int) -> list[str]:
    lines: list[str] = []
    for piece in (piece if len(piece) <= 70 else piece[:69] + "…" for piece in pieces):
        if lines and len(lines[-1]) + len(piece) < width:
            lines[-1] += f" {piece}"
        else:
            lines.append(piece)
    return lines


def _layout(words: Wording, max_depth: int) -> tuple[dict[int, _Box], float, float]:
    """Each box gets a band of its own within its column, so that none overlap."""
    tree, (first, last) = words.tree, topology.leaf_ranges(children_of(words.tree))
    shown = topology.levels(children_of(tree))[:max_depth]
    if 2 * sum(map(len, shown)) + 1 > _MAX_BOXES:
        raise ValueError(f"max_depth={max_depth} would draw more than {_MAX_BOXES} boxes: lower it, or use to_rules")
    columns = [[0], *(children_of(tree)[splits].ravel().tolist() for splits in shown)]
    opened = {split for splits in shown for split in splits.tolist()}

    def text(node: int) -> str:
        if node in opened:
            terms, left, _ = words.condition(node)
            lines = _wrap([*terms, left.replace("<=", "≤").replace(">=", "≥")], _SPLIT_WIDTH)
            return "\n".join(["(inputs are clipped first)"] * (node == 0 and tree.input_clip is not None) + lines)
        statements = (
            words.leaf(node - len(tree.left), False)
            if node >= len(tree.left)
            else [[f"… {last[node] - first[node]} leaves"]]
        )
        if len(statements) > _MAX_STATEMENTS:
            statements[_MAX_STATEMENTS - 1 :] = [[f"… {len(statements) - _MAX_STATEMENTS + 1} more"]]
        lines = [line for pieces in statements for line in _wrap(pieces, _LEAF_WIDTH)]
        bounded = node >= len(tree.left) and tree.leaf_weight is not None and tree.leaf_bounds is not None
        notes = [share_text(tree, node), "bounded" * bounded]
        return "\n".join([*lines, *filter(None, [", ".join(filter(None, notes))])])

    texts = {node: text(node) for column in columns for node in column}
    ruler = checks.import_extra("matplotlib.figure", "plot").Figure(dpi=288)
    extents = {
        node: ruler.text(0, 0, text, size=_FONT, **canvas.PLAIN_TEXT).get_window_extent()
        for node, text in texts.items()
    }
    sizes = {
        node: extent.size / 4 * 1.06 + 2 * _PAD for node, extent in extents.items()
    }  # hinting varies with the size
    widths = (max((sizes[node][0] for node in column if node in opened), default=0) for column in columns)
    lefts = np.cumsum([_ROW_GAP, *(width + _COLUMN_GAP for width in widths)])  # nothing lies to the right of a leaf
    boxes: dict[int, _Box] = {}

    def place(node: int, depth: int, top: float) -> float:
        """Returns the height of the subtree's band."""
        height = own = float(sizes[node][1]) + _ROW_GAP
        middle = top + own / 2
        if node in opened:
            upper = place(tree.left[node], depth + 1, top)
            height = max(own, upper + place(tree.right[node], depth + 1, top + upper))
            between = (boxes[tree.left[node]].middle + boxes[tree.right[node]].middle) / 2
            middle = min(max(between, middle), top + height - own / 2)
        boxes[node] = _Box(texts[node], lefts[depth], middle, sizes[node][0])
        return height

    height = place(0, 0, _ROW_GAP / 2) + _ROW_GAP
    return boxes, max(box.left + box.width for box in boxes.values()) + _ROW_GAP, height


def _leaf_colours(words: Wording, leaves: np.ndarray) -> np.ndarray:
    """By class or action, paler where a class is less sure; else by value. A linear leaf has no one value."""
    tree = words.tree
    if tree.leaf_weight is not None:
        return np.tile([0.88, 0.93, 0.99, 1.0], (len(leaves), 1))
    predictions = leaf_outputs(tree, tree.leaf_bias[leaves], leaves)
    shade = canvas.shade(tree, predictions, 0)
    if words.choices is not None:
        sureness = np.exp(predictions.max(axis=1, keepdims=True)) if kind_of(tree) == "log_softmax" else 1
        return canvas.lighter(canvas.option_colours(len(words.choices[0]))[shade], 0.5 * sureness)
    viridis = checks.import_extra("matplotlib", "plot").colormaps["viridis"]
    return canvas.lighter(viridis((shade - shade.min()) / (np.ptp(shade) or 1)))


def _draw(words: Wording, boxes: dict[int, _Box], width: float, height: float, ax: Any) -> None:
    tree, n_splits = words.tree, len(words.tree.left)
    room = ax.get_window_extent().size * 72 / ax.figure.dpi
    zoom = min(room[0] / width, room[1] / height, 1.5)
    ax.set(xlim=(0, room[0] / zoom), ylim=((height + room[1] / zoom) / 2, (height - room[1] / zoom) / 2))
    ax.set_axis_off()
    leaves = np.array([node - n_splits for node in boxes if node >= n_splits], np.int64)
    colours = dict(zip((leaves + n_splits).tolist(), _leaf_colours(words, leaves), strict=True)) if len(leaves) else {}
    bend = np.linspace(0, 1, 24)
    for node, box in boxes.items():
        is_open = node < n_splits and tree.left[node] in boxes
        style = {"boxstyle": f"round,pad={_PAD / _FONT}", "edgecolor": "0.45", "linewidth": 0.7 * zoom}
        style |= {
            "facecolor": colours.get(node, "white" if is_open else "0.93"),
            "linestyle": "-" if is_open or node in colours else "--",
        }
        ax.text(
            box.left + _PAD,
            box.middle,
            box.text,
            size=_FONT * zoom,
            va="center",
            color="black",
            bbox=style,
            **canvas.PLAIN_TEXT,
        )
        for child, answer, side in zip(children_of(tree)[node], ("yes", "no"), (-1, 1), strict=True) if is_open else ():
            end, start = boxes[child], box.left + box.width / 2
            turn = end.left - _COLUMN_GAP + 2
            xs = [start, *(turn + bend * (_COLUMN_GAP - 22)), end.left + 2]
            ys = [box.middle, *(box.middle + (end.middle - box.middle) * bend**2 * (3 - 2 * bend)), end.middle]
            thickness = 1.2 if tree.node_share is None else 0.6 + 7 * tree.node_share[child]
            ax.plot(xs, ys, color="0.68", linewidth=thickness * zoom, solid_capstyle="butt", zorder=1)
            ax.text(
                end.left - 3,
                end.middle + side * (5 + thickness / 2),
                answer,
                size=0.8 * _FONT * zoom,
                ha="right",
                va="center",
                color="0.3",
            )
