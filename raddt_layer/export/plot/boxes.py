"""The box of a node. From the top down it holds its classes, its pictures, its rule, and how a row passed it.

Lengths are in points, and y runs downwards.
"""

from typing import Any, NamedTuple

import numpy as np

from ... import topology
from ..names import is_linear, kind_of, printable
from ..text.wording import Wording
from . import canvas

POINTS_PER_INCH = 72
FONT_SIZE = 9.0
PATH_COLOUR = "#c2410c"

_PADDING = 4.0  # between a box's contents and its outline
_PART_GAP = 2.0
_PICTURE_SIZE = 30.0
_PICTURE_GAP = 1.5
_PICTURES_PER_LINE = 6

# In characters. A split's width pushes all deeper columns to the right, and a leaf's pushes nothing.
_SPLIT_WIDTH = 26
_LEAF_WIDTH = 60
_MAX_PIECE_WIDTH = 70
_MAX_OVERHANG = 10  # a text may be so much wider than its limit, if that keeps it on one line
_MAX_STATEMENTS = 4  # of a leaf

# Font hinting makes a text's size vary with the resolution. So it is measured finely, and given room to spare.
MEASURING_DPI = 4 * POINTS_PER_INCH
_HINTING_ALLOWANCE = 1.09


class Text(NamedTuple):
    lines: list[str]
    colour: str = "black"
    weight: str = "normal"
    font_size: float = FONT_SIZE

    def size(self, figure: Any) -> np.ndarray:
        pixels = self.draw(figure, 0, 0, zoom=1).get_window_extent().size
        return pixels * POINTS_PER_INCH / figure.dpi * _HINTING_ALLOWANCE

    def draw(self, ax: Any, left: float, middle: float, zoom: float) -> Any:
        style = {"size": self.font_size * zoom, "va": "center", "color": self.colour, "weight": self.weight}
        return ax.text(left, middle, "\n".join(self.lines), **style, **canvas.PLAIN_TEXT)


class Pictures(NamedTuple):
    """One line of pictures. Each keeps its proportions within a square."""

    pixels: list[np.ndarray]

    def size(self, _figure: Any) -> np.ndarray:
        return np.array([len(self.pixels) * (_PICTURE_SIZE + _PICTURE_GAP) - _PICTURE_GAP, _PICTURE_SIZE])

    def draw(self, ax: Any, left: float, middle: float, _zoom: float) -> None:
        for place, pixels in enumerate(self.pixels):
            height, width = np.array(pixels.shape[:2]) * _PICTURE_SIZE / max(pixels.shape[:2])
            start = left + place * (_PICTURE_SIZE + _PICTURE_GAP) + (_PICTURE_SIZE - width) / 2
            ax.imshow(pixels, extent=(start, start + width, middle + height / 2, middle - height / 2), zorder=3)


class Box:
    """Its parts are measured in the `figure`. Its place, `left` and `middle`, is set from outside."""

    def __init__(
        self, figure: Any, classes: list[str], pictures: list[np.ndarray], rule: Text, notes: list[str]
    ) -> None:
        starts = range(0, len(pictures), _PICTURES_PER_LINE)
        lines = [Pictures(pictures[start : start + _PICTURES_PER_LINE]) for start in starts]
        parts: list[Any] = [Text(_wrap(classes, _SPLIT_WIDTH), weight="bold"), *lines, rule, Text(notes, PATH_COLOUR)]
        self._parts = [part for part in parts if isinstance(part, Pictures) or any(part.lines)]
        widths, self._heights = np.transpose([part.size(figure) for part in self._parts]).tolist()
        self.width = max(widths) + 2 * _PADDING
        self.height = sum(self._heights) + _PART_GAP * (len(self._parts) - 1) + 2 * _PADDING
        self.left = self.middle = 0.0

    def draw(self, ax: Any, zoom: float, **style: Any) -> None:
        left, top = self.left + _PADDING, self.middle - self.height / 2 + _PADDING
        inside = (self.width - 2 * _PADDING, self.height - 2 * _PADDING)
        outline = canvas.library("patches").FancyBboxPatch((left, top), *inside, f"round,pad={_PADDING}", **style)
        ax.add_patch(outline).set_zorder(2)
        for part, height in zip(self._parts, self._heights, strict=True):
            part.draw(ax, left, top + height / 2, zoom)
            top += height + _PART_GAP


def split_text(words: Wording, node: int, has_classes: bool) -> Text:
    """With what a gap counts as in the terms shown of a sum, for inputs that often have one."""
    split = words.split(node)
    lines = ["(inputs are clipped first)"] if node == 0 and words.tree.input_clip is not None else []
    lines += _wrap(words.condition(node, right=False), _SPLIT_WIDTH)
    shown = [] if split.value_of else [term[0] for term in words.terms(words.plane(split)[0])[: words.max_terms]]
    for own in words.inputs:
        if own.value in shown and words.gap_can_reach(own, node):
            lines.append(f"(missing {printable(own.name)} counts as {words.cell_value(own, own.fill)})")
    if has_classes and words.tree.feature_names is None:  # a sum of x0, x1, … says less than the classes do
        return Text(lines, "0.4", font_size=0.85 * FONT_SIZE)
    return Text(lines)


def end_text(words: Wording, node: int) -> tuple[list[str], Text]:
    """Of a leaf, or of a split that stands for its whole, folded subtree: the class that it names, and the rest."""
    tree = words.tree
    leaf = node - len(tree.left)
    is_bounded = leaf >= 0 and tree.leaf_weight is not None and tree.leaf_bounds is not None
    notes = list(filter(None, [words.share(node), "bounded" * is_bounded]))
    if leaf < 0:
        lines = [f"… {topology.sum_up(tree.children, np.ones(tree.n_leaves, int))[node]} leaves"]
    elif kind_of(tree) == "log_softmax" and not is_linear(tree, leaf):
        name, _, probability = words.outcome(words.constant(leaf))[0].removesuffix(")").rpartition(" (")
        return [name], Text([", ".join([probability, *notes])])
    elif kind_of(tree) == "log_softmax" and tree.n_outputs > _MAX_STATEMENTS:  # the first would be of other classes
        lines = [f"a linear score for each of {tree.n_outputs} classes"]
    else:
        lines = [line for pieces in words.leaf(leaf, _MAX_STATEMENTS) for line in _wrap(pieces, _LEAF_WIDTH)]
    return [], Text([*lines, ", ".join(notes)] if notes else lines)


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
