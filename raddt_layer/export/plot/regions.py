"""The leaves' regions in a plane through two features. A polygon is its corners, (corners, 2)."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ... import checks
from ...frozen.tree import FrozenTree, check_frozen
from ..input_stage import Measure, measures_of
from ..names import choice_names, feature_names, kind_of, output_names, printable
from ..samples import sample_rows, typical
from . import canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PIXELS = 400  # along each side of the image of linear leaves
_MAX_POINTS = 5000
_MAX_LEGEND_ENTRIES = 20
_SPREADS_SHOWN = 3  # on each side of the centre, if there are no rows
_MARGIN = 0.04  # of the range, on each side


class _Colouring(NamedTuple):
    """Functions from shades (see `canvas.shades`) to colours."""

    of_regions: Callable[[np.ndarray], np.ndarray]
    of_rows: Callable[[np.ndarray], np.ndarray]


class _View(NamedTuple):
    """One output of the tree, where the features `pair` vary within `limits` and the rest are `point`'s."""

    tree: FrozenTree
    output: int
    pair: list[int]
    point: np.ndarray
    limits: np.ndarray

    def shades_at(self, positions: np.ndarray) -> np.ndarray:
        """(positions, 2) → (positions,)."""
        rows = np.tile(self.point, (len(positions), 1))
        rows[:, self.pair] = positions
        return canvas.shades(self.tree, self.tree.predict(rows), self.output)

    def pixel_shades(self) -> np.ndarray:
        """(pixels, pixels), with the bottom line first."""
        centres = (np.arange(_PIXELS) + 0.5) / _PIXELS
        xs, ys = (low + centres * (high - low) for low, high in self.limits)
        return np.array([self.shades_at(np.column_stack([xs, np.full(_PIXELS, y)])) for y in ys])


def plot_regions(
    frozen: FrozenTree,
    x: Any = None,
    y: Any = None,
    *,
    features: Sequence[int | str] = (0, 1),
    at: Any = None,
    limits: Any = None,
    output: int = 0,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the exact polygon of each leaf, coloured by the prediction, and return the axes.

    Args:
        frozen: the tree.
        x, y: rows to draw on top, at most 5,000, and their targets. With more than two features they are projections.
            A row with a marked gap in one of the two is left out.
        features: the two on the axes, by index or name.
        at: a whole row, whose other features fix the slice. By default the most central of `x`, or the tree's centre.
        limits: ((left, right), (bottom, top)). By default those of `x`, or three spreads around the centre.
        output: the output that gives the colour. A classifier shows the most likely class.
        ax: axes to draw into. By default a new figure is made.
    """
    pair = _feature_pair(check_frozen(frozen), features)
    output = checks.integer("output", output, 0, frozen.n_outputs - 1)
    if kind_of(frozen) == "log_softmax":  # its outputs together make one choice
        output = 0
    rows = None if x is None else sample_rows(frozen, x)
    point = _default_point(frozen, rows) if at is None else sample_rows(frozen, at)[0]
    on_axes = [measure for measure in measures_of(frozen) if measure.value in pair]
    gaps = [measure.gap for measure in on_axes if measure.gap is not None]
    point = np.where(np.isin(np.arange(frozen.n_features), gaps), 0, point)
    if limits is None:
        limits = _default_limits(frozen, rows)[pair]
    view = _View(frozen, output, pair, point, _checked_limits(limits))
    targets = None if y is None or rows is None else _target_shades(frozen, output, y, len(rows))

    if ax is None:
        ax = canvas.new_axes(layout="constrained")
    colouring = _draw_regions(ax, view, targets)
    if rows is not None:
        has_place = ~rows[:, gaps].any(axis=1)
        _draw_rows(ax, rows[has_place][:, pair], None if targets is None else targets[has_place], colouring)
    names = feature_names(frozen)
    for measure in on_axes:
        if measure.n_values is not None:
            _name_ticks(ax.xaxis if measure.value == pair[0] else ax.yaxis, measure, measure.n_values)
            names[measure.value] = printable(measure.column.name)
    ax.set(xlim=view.limits[0], ylim=view.limits[1])
    ax.set_xlabel(names[pair[0]], **canvas.PLAIN_TEXT)
    ax.set_ylabel(names[pair[1]], **canvas.PLAIN_TEXT)
    return ax


def _name_ticks(axis: Any, measure: Measure, n_values: int) -> None:
    axis.set_ticks(range(n_values), [measure.word_for(value) for value in range(n_values)], **canvas.PLAIN_TEXT)


def _feature_pair(tree: FrozenTree, features: Sequence[int | str]) -> list[int]:
    names = list(tree.feature_names or feature_names(tree))
    ranks = {found.column.name: found.value for found in measures_of(tree) if found.column.kind == "ordered"}
    features = [ranks.get(feature, feature) if isinstance(feature, str) else feature for feature in features]
    if len(names) < 2:
        raise ValueError("frozen must have at least 2 features for a plane, got 1: use plot_tree")
    pair: list[Any] = [names.index(feature) if feature in names else feature for feature in features]
    if len(pair) != 2 or pair[0] == pair[1] or not all(index in range(len(names)) for index in pair):
        raise ValueError(f"features must be two different indices or names from {names}, got {features!r}")
    return [int(index) for index in pair]


def _default_point(tree: FrozenTree, rows: np.ndarray | None) -> np.ndarray:
    """A real row near the medians. Those themselves may be no possible row: of one-hot columns they can all be 0."""
    if rows is None:
        return typical(tree)[0]
    spread = rows.std(axis=0)
    deviations = np.abs(rows - np.median(rows, axis=0)) / np.where(spread > 0, spread, 1)
    return rows[deviations.sum(axis=1).argmin()]


def _default_limits(tree: FrozenTree, rows: np.ndarray | None) -> np.ndarray:
    """(features, 2)."""
    center, scale = typical(tree)
    low = center - _SPREADS_SHOWN * scale if rows is None else rows.min(axis=0)
    high = center + _SPREADS_SHOWN * scale if rows is None else rows.max(axis=0)
    margin = np.where(high > low, _MARGIN * (high - low), scale)
    return np.column_stack([low - margin, high + margin])


def _checked_limits(limits: Any) -> np.ndarray:
    array = checks.finite("limits", checks.floats("limits", limits))
    if array.shape != (2, 2) or (array[:, 0] >= array[:, 1]).any():
        raise ValueError(f"limits must be ((left, right), (bottom, top)), each rising, got {array.tolist()}")
    return array


def _target_shades(tree: FrozenTree, output: int, y: Any, n_rows: int) -> np.ndarray:
    """(rows,). Classes and actions may be given by name or by number."""
    targets = checks.to_numpy("y", y)
    if targets.shape[:1] != (n_rows,):
        raise ValueError(f"y must have one entry for each of the {n_rows} rows of x, got shape {targets.shape}")
    if targets.ndim > 1:
        targets = targets[:, output]
    choices = choice_names(tree)
    if choices is None:
        return checks.finite("y", checks.floats("y", targets))
    options = choices[output]
    labels, label_of_row = np.unique(targets, return_inverse=True)
    if all(str(label) in options for label in labels):
        return np.array([options.index(str(label)) for label in labels])[label_of_row]
    offset = tree.output_map.offsets[output] if tree.output_map and tree.output_map.offsets else 0
    if not all(label in range(offset, offset + len(options)) for label in labels.tolist()):
        raise ValueError(f"y must hold names from {options} or their numbers, got {labels.tolist()[:10]}")
    return targets.astype(int) - offset


def _draw_regions(ax: Any, view: _View, targets: np.ndarray | None) -> _Colouring:
    """Constant leaves are filled polygons, and linear leaves an image. The key to the colours covers `targets` too."""
    collections = checks.import_extra("matplotlib.collections", "plot")
    polygons, cuts = leaf_polygons(view.tree, view.pair, view.point, view.limits)
    if view.tree.leaf_weight is None:
        shades = view.shades_at(np.array([polygon.mean(axis=0) for polygon in polygons]))
        colouring = _add_key(ax, view, shades, targets)
        colours = colouring.of_regions(shades)
        ax.add_collection(collections.PolyCollection(polygons, facecolors=colours, edgecolors="face", linewidths=0.3))
    else:
        shades = view.pixel_shades()
        colouring = _add_key(ax, view, shades, targets)
        ax.imshow(colouring.of_regions(shades), extent=tuple(view.limits.ravel()), origin="lower", aspect="auto")
    ax.add_collection(collections.LineCollection(cuts, colors="0.15", linewidths=1.0 if len(cuts) < 100 else 0.3))
    return colouring


def _add_key(ax: Any, view: _View, shades: np.ndarray, targets: np.ndarray | None) -> _Colouring:
    """A colour bar for values, or a legend for classes and actions."""
    pyplot = checks.import_extra("matplotlib.pyplot", "plot")
    shades = np.append(shades, [] if targets is None else targets)
    choices = choice_names(view.tree)
    if choices is None:
        scale = pyplot.cm.ScalarMappable(pyplot.Normalize(shades.min(), shades.max()), "viridis")
        ax.figure.colorbar(scale, ax=ax).set_label(output_names(view.tree)[view.output], **canvas.PLAIN_TEXT)
        return _Colouring(of_regions=scale.to_rgba, of_rows=scale.to_rgba)
    options = choices[view.output]
    colours = canvas.option_colours(len(options))
    listed = np.unique(shades).astype(int)[:_MAX_LEGEND_ENTRIES]
    patches = [pyplot.Rectangle((0, 0), 1, 1, color=colours[option]) for option in listed]
    legend = ax.legend(patches, ["-"] * len(listed), fontsize="small")
    for text, option in zip(legend.get_texts(), listed, strict=True):
        text.set(text=options[option], **canvas.PLAIN_TEXT)  # given as a label, a name with a leading _ would vanish
    return _Colouring(of_regions=lambda shade: canvas.lighter(colours[shade]), of_rows=lambda shade: colours[shade])


def _draw_rows(ax: Any, positions: np.ndarray, targets: np.ndarray | None, colouring: _Colouring) -> None:
    step = math.ceil(len(positions) / _MAX_POINTS)
    xs, ys = positions[::step].T
    colour = "0.2" if targets is None else colouring.of_rows(targets[::step])
    size = 18 if len(positions) < 1000 else 6
    ax.scatter(xs, ys, color=colour, s=size, edgecolors="white", linewidths=0.3, zorder=3)


class _Halves(NamedTuple):
    left: np.ndarray
    right: np.ndarray
    cut: np.ndarray  # the two ends of the segment between them


def leaf_polygons(
    tree: FrozenTree, pair: list[int], point: np.ndarray, limits: np.ndarray
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Convex polygons that tile `limits`, each within one leaf, and the segments along which splits part them.

    Args:
        pair: the two features that vary.
        point: (features,) the values of all others.
        limits: (2, 2) the low and high end of each of the two.
    """
    unbounded = np.tile([[-np.inf], [np.inf]], tree.n_features)
    low, high = unbounded if tree.input_clip is None else tree.input_clip
    fixed = point.clip(low, high)
    fixed[pair] = 0
    polygons = []
    cuts = []
    pending = [(0, rectangle) for rectangle in _rectangles(limits, low[pair], high[pair])]
    while pending:
        node, polygon = pending.pop()
        if node >= len(tree.left):
            polygons.append(polygon)
            continue
        weight = tree.split_weight[node]
        margins = polygon.clip(low[pair], high[pair]) @ weight[pair] + weight @ fixed - tree.split_threshold[node]
        if margins.max() <= 0:
            pending.append((tree.left[node], polygon))
        elif margins.min() >= 0:
            pending.append((tree.right[node], polygon))
        else:
            halves = _divide(polygon, margins)
            cuts.append(halves.cut)
            pending.append((tree.left[node], halves.left))
            pending.append((tree.right[node], halves.right))
    return polygons, cuts


def _rectangles(limits: np.ndarray, low: np.ndarray, high: np.ndarray) -> Iterator[np.ndarray]:
    """`limits`, divided where the input clip sets in. Within each part the clip is affine, so splits are straight."""
    edges = []
    for (start, stop), bounds in zip(limits, np.column_stack([low, high]), strict=True):
        edges.append(np.unique([start, stop, *bounds.clip(start, stop)]))
    for (left, right), (bottom, top) in product(pairwise(edges[0]), pairwise(edges[1])):
        yield np.array([[left, bottom], [right, bottom], [right, top], [left, top]])


def _divide(polygon: np.ndarray, margins: np.ndarray) -> _Halves:
    """Cut a convex polygon where an affine function, whose values at the corners are `margins`, is 0."""
    left = []
    right = []
    cut = []
    for index, (corner, margin) in enumerate(zip(polygon, margins, strict=True)):
        if margin <= 0:
            left.append(corner)
        if margin >= 0:
            right.append(corner)
        if margin == 0:
            cut.append(corner)
        following = (index + 1) % len(polygon)
        next_margin = margins[following]
        if margin < 0 < next_margin or next_margin < 0 < margin:
            crossing = corner + (polygon[following] - corner) * margin / (margin - next_margin)
            left.append(crossing)
            right.append(crossing)
            cut.append(crossing)
    return _Halves(np.array(left), np.array(right), np.array(cut))
