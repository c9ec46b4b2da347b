"""The text and the place of each box of `plot_tree`. Lengths are in points, and y runs downwards."""

from typing import NamedTuple

import numpy as np

from .. import topology
from ..frozen.tree import FrozenTree
from . import canvas
from .wording import Wording, share_text

POINTS_PER_INCH = 72
FONT_SIZE = 9.0
PADDING = 4.0  # between a box's text and its outline
COLUMN_GAP = 52.0  # room for a branch's bend and its "yes" or "no"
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


class Box(NamedTuple):
    text: str
    left: float
    middle: float
    width: float


class Layout(NamedTuple):
    """
    Attributes:
        boxes: by node.
        open_splits: those whose children are shown. The box of any other split stands for its whole, folded subtree.
    """

    boxes: dict[int, Box]
    open_splits: set[int]
    width: float
    height: float

    @property
    def inches(self) -> tuple[float, float]:
        return self.width / POINTS_PER_INCH, self.height / POINTS_PER_INCH


def lay_out(words: Wording, max_depth: int) -> Layout:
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
        column_lefts.append(column_lefts[-1] + (widest + COLUMN_GAP))
    boxes: dict[int, Box] = {}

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
        boxes[node] = Box(texts[node], column_lefts[depth], middle, widths[node])
        return band_height

    height = place(0, 0, _ROW_GAP / 2) + _ROW_GAP
    width = max(box.left + box.width for box in boxes.values()) + _ROW_GAP
    return Layout(boxes, open_splits, width, height)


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
    figure = canvas.new_figure(dpi=_OVERSAMPLING * POINTS_PER_INCH)
    widths = {}
    heights = {}
    for node, text in texts.items():
        pixels: np.ndarray = figure.text(0, 0, text, size=FONT_SIZE, **canvas.PLAIN_TEXT).get_window_extent().size
        widths[node], heights[node] = (pixels / _OVERSAMPLING * _HINTING_ALLOWANCE + 2 * PADDING).tolist()
    return widths, heights
