"""The box of a node. From the top down it holds its classes, its pictures, its rule, and how a row passed it.

Lengths are in points, and y runs downwards.
"""

from collections.abc import Sized
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np

from ... import checks, topology
from ...frozen.tree import FrozenTree, constant_outputs
from ..names import is_linear, kind_of, printable
from ..text.classes import commonest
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

_MIN_PICTURES = 4  # of a node with only one or two classes
_MAX_PICTURES = 12
_CHANNELS = (1, 3, 4)  # grey, RGB and RGBA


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
        name, _, probability = words.outcome(constant_outputs(tree)[leaf])[0].removesuffix(")").rpartition(" (")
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


def typical_pictures(
    tree: FrozenTree, shares: np.ndarray, rows: np.ndarray, pictures: Any, nodes: list[int]
) -> dict[int, list[np.ndarray]]:
    """By node, some of the rows' `pictures`, each (height, width, 3 or 4) from 0 to 1. `shares` are of the classes."""
    count = len(pictures) if isinstance(pictures, Sized) else f"a {type(pictures).__name__}"
    if count != len(rows):
        raise ValueError(f"pictures must hold one picture for each of the {len(rows)} rows of x, got {count}")
    chosen = _typical_rows(tree, shares, rows, nodes)
    by_position = getattr(pictures, "iloc", pictures)
    pixels = {row: _pixels(by_position[row]) for row in set(chain(*chosen.values()))}
    # One scale for all keeps dark pictures dark. It leaves 0 to 1 as it is, and takes in bytes and standardised values.
    low = min([0, *(picture.min() for picture in pixels.values())])
    high = max([1, *(picture.max() for picture in pixels.values())])
    return {node: [(pixels[row] - low) / (high - low) for row in own] for node, own in chosen.items()}


def _typical_rows(tree: FrozenTree, shares: np.ndarray, rows: np.ndarray, nodes: list[int]) -> dict[int, list[int]]:
    """The most central row of each class below a node, or else of each leaf; and of few, the next most central too.

    The centre of all a node's rows would lie between its classes, where the rows are the least typical.
    """
    leaves = tree.leaf_index(rows)
    reaching = topology.rows_by_node(tree.children, leaves)
    group_of = tree.predict(rows).argmax(axis=1) if shares.any() else leaves
    spread = rows.std(axis=0)
    standardised = rows / np.where(spread > 0, spread, 1)
    chosen = {}
    for node in nodes:
        own = reaching[node]
        counts = np.bincount(group_of[own])
        groups = [group for group in commonest(shares[node]) if group in group_of[own]] or commonest(counts)
        rankings = []
        for group in groups[:_MAX_PICTURES]:
            members = own[group_of[own] == group]
            distances = np.linalg.norm(standardised[members] - standardised[members].mean(axis=0), axis=1)
            rankings.append(members[np.argsort(distances, kind="stable")[:_MIN_PICTURES]].tolist())
        in_turns = [row for row in chain(*zip_longest(*rankings)) if row is not None]
        chosen[node] = in_turns[: len(rankings) if len(rankings) > 2 else _MIN_PICTURES]
    return chosen


def _pixels(picture: Any) -> np.ndarray:
    """(height, width, 3 or 4), on the picture's own scale."""
    if hasattr(picture, "getbands") and picture.getbands() not in (("I",), ("F",)):  # of PIL: a palette, CMYK and so on
        picture = picture.convert("RGBA" if "A" in picture.getbands() else "RGB")
    given = checks.floats("pictures", picture)
    array = given[..., None] if given.ndim == 2 else given
    if array.ndim == 3 and len(array) in _CHANNELS and (array.shape[2] not in _CHANNELS or len(array) < array.shape[2]):
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in _CHANNELS or array.size == 0:
        raise ValueError(
            "pictures must each have the shape (height, width), (channels, height, width) or (height, width, channels)"
            f" with 1, 3 or 4 channels, got {given.shape}"
        )
    checks.finite("pictures", array)
    return array.repeat(3, axis=2) if array.shape[2] == 1 else array
