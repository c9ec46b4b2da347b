"""What the box of a node holds, from the top down: its classes, its pictures, its rule, and how a row passed it.

Lengths are in points, and y runs downwards.
"""

from typing import Any, NamedTuple

import numpy as np

from ... import topology
from ...frozen.tree import FrozenTree
from ..names import kind_of
from ..text.classes import Classes, is_constant
from ..text.wording import Wording, share_text
from . import canvas

POINTS_PER_INCH = 72
FONT_SIZE = 9.0
PATH_COLOUR = "#c2410c"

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
_OVERSAMPLING = 4
_HINTING_ALLOWANCE = 1.09


class Text(NamedTuple):
    lines: list[str]
    colour: str = "black"
    weight: str = "normal"
    font_size: float = FONT_SIZE

    def size(self, figure: Any) -> np.ndarray:
        """The width and the height, as measured in a `measuring_figure`."""
        return self.draw(figure, 0, 0, zoom=1).get_window_extent().size / _OVERSAMPLING * _HINTING_ALLOWANCE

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


def measuring_figure() -> Any:
    return canvas.new_figure(dpi=_OVERSAMPLING * POINTS_PER_INCH)


def contents(
    words: Wording, classes: Classes, node: int, is_open: bool, pictures: list[np.ndarray], notes: list[str]
) -> list[Text | Pictures]:
    """The parts of a node's box. A split that is not open stands for its whole, folded subtree."""
    tree = words.tree
    is_classifier = kind_of(tree) == "log_softmax"
    heading = _wrap(classes.pieces(node), _SPLIT_WIDTH)
    leaf = node - len(tree.left)
    if is_open:
        rule = Text(_split_lines(words, node))
        if classes.below(node) and tree.feature_names is None:  # a sum of x0, x1, … says less than the classes do
            rule = Text(rule.lines, "0.4", font_size=0.85 * FONT_SIZE)
    elif leaf < 0:
        first_leaf, end_leaf = topology.leaf_ranges(tree.children)
        rule = Text([f"… {end_leaf[node] - first_leaf[node]} leaves", *_footnote(tree, node)])
    elif is_classifier and is_constant(tree, leaf):
        name, _, probability = words.leaf(leaf, with_bounds=False)[0][0].rpartition(" (")
        heading = _wrap([name], _LEAF_WIDTH)
        rule = Text([", ".join([probability.removesuffix(")"), *_footnote(tree, node)])])
    elif is_classifier and tree.n_outputs > _MAX_STATEMENTS:  # the first few formulas would be of other classes
        rule = Text([f"a linear score for each of {tree.n_outputs} classes", *_footnote(tree, node)])
    else:
        rule = Text(_leaf_lines(words, leaf) + _footnote(tree, node))
    lines = [pictures[start : start + _PICTURES_PER_LINE] for start in range(0, len(pictures), _PICTURES_PER_LINE)]
    parts: list[Text | Pictures] = [Text(heading, weight="bold"), *map(Pictures, lines), rule, Text(notes, PATH_COLOUR)]
    return [part for part in parts if isinstance(part, Pictures) or any(part.lines)]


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
