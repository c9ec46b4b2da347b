"""The exact regions of a tree's leaves in a plane through two features. A polygon is its corners, (corners, 2)."""

from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from ..frozen.tree import FrozenTree


class _Halves(NamedTuple):
    left: np.ndarray
    right: np.ndarray
    cut: np.ndarray  # the two ends of the segment between them


def regions(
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
