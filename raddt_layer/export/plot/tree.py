"""A tree as boxes and branches. It runs from left to right, which leaves room for a split's terms.

Lengths are in points, and y runs downwards.
"""

import io
from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from ... import checks, topology
from ...frozen.tree import FrozenTree, clipped_rows, constant_outputs
from ..inputs import sample_rows
from ..names import kind_of
from ..text.classes import class_shares, classes_below
from ..text.explanation import Walk
from ..text.wording import Wording
from . import canvas
from .boxes import FONT_SIZE, MEASURING_DPI, PATH_COLOUR, POINTS_PER_INCH, Box, end_text, split_text, typical_pictures

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_DEPTH = 4
_MAX_TERMS = 3
_DIGITS = 3
_MAX_BOXES = 255  # a complete tree of depth 7

_MAX_ZOOM = 1.5  # in large axes, a small tree's text grows no further
_LINEAR_LEAF_COLOUR = (0.88, 0.93, 0.99, 1.0)  # a linear leaf has no one value to be coloured by
_BEND_POINTS = 24
_LEVEL_END = 32.0  # of a branch, in points: the part after its bend, which carries its "yes" or "no"
_COLUMN_GAP = 52.0  # room for a branch's bend and its "yes" or "no"
_ROW_GAP = 6.0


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
        x: sample rows: behind an encoder, its outputs. They also tell which classes linear leaves predict.
        pictures: one for each row of `x`: an array or tensor (rows, height, width), with or without 1, 3 or 4 channels
            before the height or after the width, or a list of such pictures or of PIL images. Any range will do.
            A box shows the most central picture of each class below it, or else of each leaf, and 12 at most.
        path_of: one row, as for `explain`. Its path is marked, with its distance from each split's plane. Each
            feature counts in its standard deviations over `x`, or without `x` as in `explain`.
        max_depth: deeper levels fold into one box, except along the path. By default a tree of up to 16 leaves is
            drawn whole, and a larger one to depth 4.
        max_terms: the most terms shown of a split or a linear leaf, largest first.
        digits, units: as in `to_rules`.
        ax: axes to fit the drawing into. By default a new figure is made as large as it needs.
    """
    words = Wording(frozen, digits, units, max_terms)
    if x is None and pictures is not None:
        raise ValueError("pictures needs x, the rows that the tree sees of them, got None")
    rows = None if x is None else sample_rows(frozen, x)
    if max_depth is None:
        max_depth = words.tree.depth if words.tree.n_leaves <= 2**_MAX_DEPTH else _MAX_DEPTH
    drawing = _Drawing(words, checks.integer("max_depth", max_depth, 0), rows, pictures, path_of)
    if ax is None:
        ax = canvas.new_axes(figsize=drawing.size / POINTS_PER_INCH)
        ax.set_position((0, 0, 1, 1))
    drawing.draw(ax)
    return ax


def tree_png(frozen: FrozenTree) -> bytes | None:
    """What a notebook shows: the default drawing, without pyplot's global state. None without matplotlib."""
    if find_spec("matplotlib") is None:
        return None
    drawing = _Drawing(Wording(frozen, _DIGITS, max_terms=_MAX_TERMS), _MAX_DEPTH, None, None, None)
    figure = canvas.library("figure").Figure(figsize=drawing.size / POINTS_PER_INCH)
    drawing.draw(figure.add_axes((0, 0, 1, 1)))
    figure.savefig(file := io.BytesIO(), format="png", dpi=100)
    return file.getvalue()


class _Drawing:
    """The boxes in their places. Each level is a column, and each subtree has a horizontal band of its own.

    Attributes:
        open_splits: those whose children are shown. The box of any other split stands for its whole, folded subtree.
        notes: for each node that the row `path_of` passes, what `explain` notes there.
        size: the width and the height of the whole.
    """

    def __init__(self, words: Wording, max_depth: int, rows: np.ndarray | None, pictures: Any, path_of: Any) -> None:
        self.words, self.tree = words, words.tree
        words.signs = (("≤", ">"), ("≥", "<"))
        levels = [splits.tolist() for splits in topology.levels(self.tree.children)]
        self.open_splits = {split for splits in levels[:max_depth] for split in splits}
        if 2 * len(self.open_splits) + 1 > _MAX_BOXES:
            raise ValueError(f"max_depth={max_depth} would draw more than {_MAX_BOXES} boxes: lower it or use to_rules")
        self.notes = {} if path_of is None else _path_notes(words, path_of, rows)
        self.open_splits.update(node for node in self.notes if node < len(self.tree.left))

        nodes = [0, *self.tree.children[sorted(self.open_splits)].ravel().tolist()]
        shares = class_shares(self.tree, rows)
        shown = {} if rows is None or pictures is None else typical_pictures(self.tree, shares, rows, pictures, nodes)
        figure = canvas.library("figure").Figure(dpi=MEASURING_DPI)
        self.boxes = {}
        for node in nodes:
            is_open = node in self.open_splits
            name, rule = ([], split_text(words, node, shares[node].any())) if is_open else end_text(words, node)
            classes = name or classes_below(words, shares, node)
            self.boxes[node] = Box(figure, classes, shown.get(node, []), rule, self.notes.get(node, []))

        # Nothing lies to the right of a leaf, so only open splits make a column wide.
        widths = [max((self.boxes[split].width for split in self.open_splits & set(own)), default=0) for own in levels]
        self._column_lefts = np.cumsum([_ROW_GAP, *np.add(widths, _COLUMN_GAP)])
        height = self._place(0, 0, _ROW_GAP / 2)
        self.size = np.array([max(box.left + box.width for box in self.boxes.values()), height]) + _ROW_GAP

    def _place(self, node: int, depth: int, top: float) -> float:
        """Place the subtree in a band that begins at `top`, and return the band's height."""
        box = self.boxes[node]
        own_height = box.height + _ROW_GAP
        box.left, box.middle = self._column_lefts[depth], top + own_height / 2
        if node not in self.open_splits:
            return own_height
        left, right = self.tree.children[node].tolist()
        upper_height = self._place(left, depth + 1, top)
        height = max(own_height, upper_height + self._place(right, depth + 1, top + upper_height))
        between_children = (self.boxes[left].middle + self.boxes[right].middle) / 2
        box.middle = min(max(between_children, box.middle), top + height - own_height / 2)
        return height

    def draw(self, ax: Any) -> None:
        """The axes get the boxes' coordinates, with the tree at the left and half way up."""
        width, height = room = ax.get_window_extent().size * POINTS_PER_INCH / ax.figure.dpi
        zoom = min(*room / self.size, _MAX_ZOOM)
        ax.set(xlim=(0, width / zoom), ylim=(self.size[1] + np.array([height, -height]) / zoom) / 2, aspect="equal")
        ax.set_axis_off()
        leaf_colours = _leaf_colours(self.words, [node for node in self.boxes if node >= len(self.tree.left)])
        for node, box in self.boxes.items():
            colour, line = (PATH_COLOUR, 1.6) if node in self.notes else ("0.45", 0.7)
            is_folded = node not in self.open_splits and node not in leaf_colours
            fill, dashes = ("0.93", "--") if is_folded else (leaf_colours.get(node, "white"), "-")
            box.draw(ax, zoom, facecolor=fill, linestyle=dashes, edgecolor=colour, linewidth=line * zoom)
            if node in self.open_splits:
                self._draw_branch(ax, box, self.tree.left[node], "yes", zoom)
                self._draw_branch(ax, box, self.tree.right[node], "no", zoom)

    def _draw_branch(self, ax: Any, parent: Box, node: int, answer: str, zoom: float) -> None:
        """A level line that bends early in the gap between the columns. Both its ends lie under the boxes."""
        child = self.boxes[node]
        along = np.linspace(0, 1, _BEND_POINTS)
        bend_x = child.left - _COLUMN_GAP + 2 + along * (_COLUMN_GAP - _LEVEL_END)
        bend_y = parent.middle + (child.middle - parent.middle) * along**2 * (3 - 2 * along)  # level at both ends
        xs = [parent.left + parent.width / 2, *bend_x, child.left + 2]
        ys = [parent.middle, *bend_y, child.middle]
        colour, zorder = (PATH_COLOUR, 1.5) if node in self.notes else ("0.68", 1)
        thickness = 1.2 if self.tree.node_share is None else 0.6 + 7 * self.tree.node_share[node]
        ax.plot(xs, ys, color=colour, linewidth=thickness * zoom, solid_capstyle="butt", zorder=zorder)
        patch = {"boxstyle": "round,pad=0.15", "facecolor": "white", "edgecolor": "none"}
        style = {"size": 0.9 * FONT_SIZE * zoom, "ha": "center", "va": "center", "color": "0.15", "bbox": patch}
        ax.text(child.left - _LEVEL_END / 2, child.middle, answer, **style)


def _path_notes(words: Wording, row: Any, rows: np.ndarray | None) -> dict[int, list[str]]:
    """Distances are in the standard deviations of `rows` (rows, features), if there are several."""
    try:
        walk = Walk(words, row)
    except ValueError as error:
        raise ValueError(f"path_of must be one row for the tree, such as x[0]: {error}") from None
    scale = words.tree.feature_scale if rows is None or len(rows) == 1 else clipped_rows(words.tree, rows).std(axis=0)
    return {step.split: walk.notes(step, scale) for step in walk.steps} | {len(words.tree.left) + walk.leaf: []}


def _leaf_colours(words: Wording, nodes: list[int]) -> dict[int, Any]:
    """The colour of each of these leaf nodes: by class or action, paler where a class is less sure; else by value."""
    tree = words.tree
    if tree.leaf_weight is not None or not nodes:
        return dict.fromkeys(nodes, _LINEAR_LEAF_COLOUR)
    predictions = constant_outputs(tree)[np.array(nodes) - len(tree.left)]
    shades = canvas.shades(tree, predictions, output=0)
    if words.choices is None:
        colours = canvas.lighter(canvas.library("cm").viridis((shades - shades.min()) / (np.ptp(shades) or 1)))
    else:
        probability = np.exp(predictions.max(axis=1, keepdims=True)) if kind_of(tree) == "log_softmax" else 1
        colours = canvas.lighter(canvas.option_colours(len(words.choices[0]))[shades], 0.5 * probability)
    return dict(zip(nodes, colours, strict=True))
