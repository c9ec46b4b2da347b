"""The leaves' regions in a plane through two features. A polygon is its corners, (corners, 2)."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise, product
from typing import TYPE_CHECKING, Any

import numpy as np

from ... import checks
from ...frozen.regions import clip_of
from ...frozen.tree import FrozenTree, check_frozen
from ..inputs import inputs_of, sample_rows, typical
from ..names import choice_names, feature_names, kind_of, output_names, printable
from . import canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PIXELS = 400  # along each side of the image of linear leaves
_MAX_POINTS = 5000
_MAX_LEGEND_ENTRIES = 20
_SPREADS_SHOWN = 3  # on each side of the centre, if there are no rows
_MARGIN = 0.04  # of the range, on each side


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
    on_axes = [own for own in inputs_of(frozen) if own.value in pair]
    gaps = [own.gap for own in on_axes if own.gap is not None]
    central, spans = _default_view(frozen, rows)
    point = (central if at is None else sample_rows(frozen, at)[0]).copy()
    point[gaps] = 0
    limits = spans[pair] if limits is None else checks.floats("limits", limits)
    if checks.finite("limits", limits).shape != (2, 2) or (limits[:, 0] >= limits[:, 1]).any():
        raise ValueError(f"limits must be ((left, right), (bottom, top)), each rising, got {limits.tolist()}")
    targets = np.zeros(0) if y is None or rows is None else _target_shades(frozen, output, y, len(rows))

    def shades_at(xs: Any, ys: Any) -> np.ndarray:
        positions = np.tile(point, (len(xs), 1))
        positions[:, pair[0]], positions[:, pair[1]] = xs, ys
        return canvas.shades(frozen, frozen.predict(positions), output)

    # Constant leaves are filled polygons, and linear leaves an image.
    polygons, cuts = leaf_polygons(frozen, pair, point, limits)
    if frozen.leaf_weight is None:
        shades = shades_at(*np.transpose([polygon.mean(axis=0) for polygon in polygons]))
    else:
        xs, ys = (low + (np.arange(_PIXELS) + 0.5) / _PIXELS * (high - low) for low, high in limits)
        shades = np.array([shades_at(xs, line) for line in ys])
    ax = canvas.new_axes(layout="constrained") if ax is None else ax
    colour_of = _add_key(ax, frozen, output, np.append(shades, targets))
    colours = colour_of(shades) if choice_names(frozen) is None else canvas.lighter(colour_of(shades))
    collections = canvas.library("collections")
    if frozen.leaf_weight is None:
        ax.add_collection(collections.PolyCollection(polygons, facecolors=colours, edgecolors="face", linewidths=0.3))
    else:
        ax.imshow(colours, extent=tuple(limits.ravel()), origin="lower", aspect="auto")
    ax.add_collection(collections.LineCollection(cuts, colors="0.15", linewidths=1.0 if len(cuts) < 100 else 0.3))

    if rows is not None:
        placed = np.flatnonzero(~rows[:, gaps].any(axis=1))
        shown = placed[:: math.ceil(len(placed) / _MAX_POINTS) or 1]
        style: Any = {"s": 18 if len(placed) < 1000 else 6, "edgecolors": "white", "linewidths": 0.3, "zorder": 3}
        ax.scatter(*rows[shown][:, pair].T, color="0.2" if y is None else colour_of(targets[shown]), **style)
    for axis, feature in zip((ax.xaxis, ax.yaxis), pair, strict=True):
        axis.set_label_text(feature_names(frozen)[feature], **canvas.PLAIN_TEXT)
        for own in (own for own in on_axes if own.value == feature and own.words):
            axis.set_label_text(printable(own.name))
            axis.set_ticks(range(len(own.words)), own.words, **canvas.PLAIN_TEXT)
    ax.set(xlim=limits[0], ylim=limits[1])
    return ax


def _feature_pair(tree: FrozenTree, features: Sequence[int | str]) -> list[int]:
    if tree.n_features < 2:
        raise ValueError("frozen must have at least 2 features for a plane, got 1: use plot_tree")
    ranks = {own.name: own.features[0] for own in inputs_of(tree) if own.kind == "ordered"}
    features = [ranks.get(feature, feature) if isinstance(feature, str) else feature for feature in features]
    return canvas.two_of("features", features, tree.feature_names or feature_names(tree))


def _default_view(tree: FrozenTree, rows: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """A point (features,) and limits (features, 2).

    The point is a real row near the medians. Those may be no possible row: of one-hot columns they can all be 0.
    """
    point, scale = typical(tree)
    low, high = point - _SPREADS_SHOWN * scale, point + _SPREADS_SHOWN * scale
    if rows is not None:
        low, high, spread = rows.min(axis=0), rows.max(axis=0), rows.std(axis=0)
        point = rows[(np.abs(rows - np.median(rows, axis=0)) / np.where(spread > 0, spread, 1)).sum(axis=1).argmin()]
    margin = np.where(high > low, _MARGIN * (high - low), scale)
    return point, np.column_stack([low - margin, high + margin])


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


def _add_key(ax: Any, tree: FrozenTree, output: int, shades: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A colour bar for values, or a legend for classes and actions. Returns the function from shades to colours."""
    pyplot = canvas.library()
    choices = choice_names(tree)
    if choices is None:
        scale = pyplot.cm.ScalarMappable(pyplot.Normalize(shades.min(), shades.max()), "viridis")
        ax.figure.colorbar(scale, ax=ax).set_label(output_names(tree)[output], **canvas.PLAIN_TEXT)
        return scale.to_rgba
    colours = canvas.option_colours(len(choices[output]))
    listed = np.unique(shades).astype(int)[:_MAX_LEGEND_ENTRIES]
    patches = [pyplot.Rectangle((0, 0), 1, 1, color=colours[option]) for option in listed]
    legend = ax.legend(patches, ["-"] * len(listed), fontsize="small")
    for text, option in zip(legend.get_texts(), listed, strict=True):
        text.set(text=choices[output][option], **canvas.PLAIN_TEXT)  # as a label, a name with a leading _ would vanish
    return colours.__getitem__


def leaf_polygons(tree: FrozenTree, pair: list[int], point: np.ndarray, limits: np.ndarray) -> tuple[Any, Any]:
    """Convex polygons that tile `limits` (2, 2), each within one leaf, and the segments along which splits part them.

    The two features `pair` vary, and all others are those of `point` (features,).
    """
    clip = clip_of(tree)
    fixed = point.clip(*clip)
    fixed[pair] = 0
    # The plane is first divided where the clip sets in. Within each part the clip is affine, so splits are straight.
    xs, ys = (np.unique([*ends, *clip[:, feature].clip(*ends)]) for ends, feature in zip(limits, pair, strict=True))
    pending = [
        (0, np.array([[left, bottom], [right, bottom], [right, top], [left, top]]))
        for (left, right), (bottom, top) in product(pairwise(xs), pairwise(ys))
    ]
    polygons, cuts = [], []
    while pending:
        node, polygon = pending.pop()
        if node >= len(tree.left):
            polygons.append(polygon)
            continue
        weight = tree.split_weight[node]
        margins = polygon.clip(*clip[:, pair]) @ weight[pair] + weight @ fixed - tree.split_threshold[node]
        if margins.max() <= 0 or margins.min() >= 0:
            pending.append((tree.children[node, int(margins.max() > 0)], polygon))
            continue
        # Each edge that the split crosses gets a corner there, which belongs to both halves.
        edges = np.flatnonzero(np.sign(margins) * np.sign(np.roll(margins, -1)) < 0)
        ends = (edges + 1) % len(polygon)
        along = margins[edges] / (margins[edges] - margins[ends])
        polygon = np.insert(polygon, edges + 1, polygon[edges] + (polygon[ends] - polygon[edges]) * along[:, None], 0)
        margins = np.insert(margins, edges + 1, 0)
        cuts.append(polygon[margins == 0])
        pending += [(tree.left[node], polygon[margins <= 0]), (tree.right[node], polygon[margins >= 0])]
    return polygons, cuts
