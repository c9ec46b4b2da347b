"""The leaves' regions in a plane through two features."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import checks
from ..frozen.tree import FrozenTree, check_frozen
from . import canvas
from .samples import sample_rows, typical
from .wording import choice_names, feature_names, kind_of, output_names

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PIXELS = 400
_MAX_POINTS = 5000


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
        features: the two on the axes, by index or name.
        at: a whole row, whose other features fix the slice. By default the most central of `x`, or the tree's centre.
        limits: ((left, right), (bottom, top)). By default those of `x`, or three spreads around the centre.
        output: the output that gives the colour. A classifier shows the most likely class.
    """
    pair = _pair(check_frozen(frozen), features)
    output = checks.integer("output", output, 0, frozen.n_outputs - 1) * (kind_of(frozen) != "log_softmax")
    rows, (center, scale) = None if x is None else sample_rows(frozen, x), typical(frozen)
    point = sample_rows(frozen, at)[0] if at is not None else center if rows is None else _middle_row(rows)
    if limits is None:
        low, high = (center - 3 * scale, center + 3 * scale) if rows is None else (rows.min(axis=0), rows.max(axis=0))
        margin = np.where(high > low, 0.04 * (high - low), scale)
        limits = np.column_stack([low - margin, high + margin])[pair]
    limits = checks.finite("limits", checks.floats("limits", limits))
    if limits.shape != (2, 2) or (limits[:, 0] >= limits[:, 1]).any():
        raise ValueError(f"limits must be ((left, right), (bottom, top)), each rising, got {limits.tolist()}")
    options = None if (choices := choice_names(frozen)) is None else choices[output]
    targets = None if y is None or rows is None else _targets(frozen, y, len(rows), options, output)

    def shade(points: np.ndarray) -> np.ndarray:
        whole = np.tile(point, (len(points), 1))
        whole[:, pair] = points
        return canvas.shade(frozen, frozen.predict(whole), output)

    ax = canvas.new_axes(layout="constrained") if ax is None else ax
    polygons, cuts = regions(frozen, pair, point, limits)
    if frozen.leaf_weight is None:
        shades = shade(np.array([polygon.mean(axis=0) for polygon in polygons]))
    else:
        across, up = (low + (np.arange(_PIXELS) + 0.5) / _PIXELS * (high - low) for low, high in limits)
        shades = np.array([shade(np.column_stack([across, np.full(_PIXELS, height)])) for height in up])
    collections = checks.import_extra("matplotlib.collections", "plot")
    pale, strong = _colours(frozen, options, output, np.append(shades, [] if targets is None else targets), ax)
    if frozen.leaf_weight is None:
        ax.add_collection(
            collections.PolyCollection(polygons, facecolors=pale(shades), edgecolors="face", linewidths=0.3)
        )
    else:
        ax.imshow(pale(shades), extent=tuple(limits.ravel()), origin="lower", aspect="auto")
    ax.add_collection(collections.LineCollection(cuts, colors="0.15", linewidths=1.0 if len(cuts) < 100 else 0.3))
    if rows is not None:
        every = slice(None, None, -(-len(rows) // _MAX_POINTS))
        colour = "0.2" if targets is None else strong(targets[every])
        ax.scatter(
            rows[every, pair[0]],
            rows[every, pair[1]],
            color=colour,
            s=18 if len(rows) < 1000 else 6,
            edgecolors="white",
            linewidths=0.3,
            zorder=3,
        )
    ax.set(xlim=limits[0], ylim=limits[1])
    ax.set_xlabel(feature_names(frozen)[pair[0]], **canvas.PLAIN_TEXT)
    ax.set_ylabel(feature_names(frozen)[pair[1]], **canvas.PLAIN_TEXT)
    return ax


def regions(
    tree: FrozenTree, pair: list[int], point: np.ndarray, limits: np.ndarray
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Convex polygons that tile `limits`, each within one leaf, and the segments along which splits part them."""
    clip = np.array([[-np.inf], [np.inf]]).repeat(len(point), axis=1) if tree.input_clip is None else tree.input_clip
    others = point.clip(*clip)
    others[pair] = 0
    polygons, cuts = [], []
    pending = [(0, cell) for cell in _cells(limits, clip[:, pair])]
    while pending:
        node, polygon = pending.pop()
        if node >= len(tree.left):
            polygons.append(polygon)
            continue
        weight = tree.split_weight[node]
        margins = polygon.clip(*clip[:, pair]) @ weight[pair] + weight @ others - tree.split_threshold[node]
        if margins.max() <= 0 or margins.min() >= 0:
            pending.append((tree.left[node] if margins.max() <= 0 else tree.right[node], polygon))
            continue
        left: list[np.ndarray] = []
        right: list[np.ndarray] = []
        cut: list[np.ndarray] = []
        for start, end, a, b in zip(polygon, np.roll(polygon, -1, axis=0), margins, np.roll(margins, -1), strict=True):
            for side in (left, right, cut) if a == 0 else (left,) if a < 0 else (right,):
                side.append(start)
            if min(a, b) < 0 < max(a, b):
                for side in (left, right, cut):
                    side.append(start + (end - start) * a / (a - b))
        cuts.append(np.array(cut))
        pending += [(tree.left[node], np.array(left)), (tree.right[node], np.array(right))]
    return polygons, cuts


def _middle_row(rows: np.ndarray) -> np.ndarray:
    """A real row near the medians. Those themselves may be no possible row: of one-hot columns they can all be 0."""
    spread = rows.std(axis=0)
    return rows[(np.abs(rows - np.median(rows, axis=0)) / np.where(spread > 0, spread, 1)).sum(axis=1).argmin()]


def _cells(limits: np.ndarray, clip: np.ndarray) -> Iterator[np.ndarray]:
    """Rectangles in each of which the input clip is affine."""
    edges = (np.unique([*span, *bounds.clip(*span)]) for span, bounds in zip(limits, clip.T, strict=True))
    for (left, right), (bottom, top) in product(*map(pairwise, edges)):
        yield np.array([[left, bottom], [right, bottom], [right, top], [left, top]])


def _pair(tree: FrozenTree, features: Sequence[int | str]) -> list[int]:
    names = list(tree.feature_names or feature_names(tree))
    if len(names) < 2:
        raise ValueError("frozen must have at least 2 features for a plane, got 1: use plot_tree")
    pair: list[Any] = [names.index(f) if f in names else f for f in features]
    if len(pair) != 2 or pair[0] == pair[1] or not all(j in range(len(names)) for j in pair):
        raise ValueError(f"features must be two different indices or names from {names}, got {features!r}")
    return [int(j) for j in pair]


def _targets(tree: FrozenTree, y: Any, n_rows: int, options: list[str] | None, output: int) -> np.ndarray:
    """The targets as shades. Classes and actions may be given by name or by number."""
    array = checks.to_numpy("y", y)
    if array.shape[:1] != (n_rows,):
        raise ValueError(f"y must have one entry for each of the {n_rows} rows of x, got shape {array.shape}")
    array = array if array.ndim == 1 else array[:, output]
    if options is None:
        return checks.finite("y", checks.floats("y", array))
    offset = tree.output_map.offsets[output] if tree.output_map and tree.output_map.offsets else 0
    labels, inverse = np.unique(array, return_inverse=True)
    if all(str(label) in options for label in labels):
        return np.array([options.index(str(label)) for label in labels])[inverse]
    if not all(label in range(offset, offset + len(options)) for label in labels.tolist()):
        raise ValueError(f"y must hold names from {options} or their numbers, got {labels.tolist()[:10]}")
    return array.astype(int) - offset


def _colours(tree: FrozenTree, options: list[str] | None, output: int, shades: np.ndarray, ax: Any) -> tuple[Any, Any]:
    """Adds a legend or a colour bar. Returns the functions from shades to the colours of regions and of rows."""
    matplotlib = checks.import_extra("matplotlib.pyplot", "plot")
    if options is None:
        scale = matplotlib.cm.ScalarMappable(matplotlib.Normalize(shades.min(), shades.max()), "viridis")
        ax.figure.colorbar(scale, ax=ax).set_label(output_names(tree)[output], **canvas.PLAIN_TEXT)
        return scale.to_rgba, scale.to_rgba
    colours, seen = canvas.option_colours(len(options)), np.unique(shades).astype(int)[:20]
    legend = ax.legend(
        [matplotlib.Rectangle((0, 0), 1, 1, color=colours[k]) for k in seen], ["-"] * len(seen), fontsize="small"
    )
    for text, k in zip(legend.get_texts(), seen, strict=True):  # given as a label, a name with a leading _ would vanish
        text.set(text=options[k], **canvas.PLAIN_TEXT)
    return lambda shade: canvas.lighter(colours[shade]), lambda shade: colours[shade]
