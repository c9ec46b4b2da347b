"""A tree's nodes as polytopes, and its leaves as affine functions: see `polytopes.py` for both."""

from typing import Any

import numpy as np

from .. import checks
from .polytopes import Polytope, Space

Tree = Any  # a FrozenTree. Its file imports this one


def split_functions(tree: Tree) -> np.ndarray:
    """(splits, features + 1): each is positive where its split goes right."""
    return np.column_stack([tree.split_weight, -tree.split_threshold])


def leaf_functions(tree: Tree) -> np.ndarray:
    """(leaves, values, features + 1): each gives a leaf's value, before its bounds and the output map."""
    weight = np.zeros((*tree.leaf_bias.shape, tree.n_features)) if tree.leaf_weight is None else tree.leaf_weight
    return np.dstack([weight, tree.leaf_bias])


def open_box(n_features: int) -> np.ndarray:
    return np.tile([[-np.inf], [np.inf]], n_features)


def clip_of(tree: Tree) -> np.ndarray:
    """(2, features) its `input_clip`, which is open if it has none."""
    return open_box(tree.n_features) if tree.input_clip is None else tree.input_clip


def bounds_of(tree: Tree) -> np.ndarray:
    """(2, features) a copy of its `feature_bounds`, which are open if it has none. A bound such as 1e30 is none."""
    bounds = open_box(tree.n_features) if tree.feature_bounds is None else tree.feature_bounds
    return checks.numbers_in("feature_bounds", bounds, missing=np.inf)


def statistics_of(tree: Tree) -> tuple[np.ndarray, np.ndarray]:
    """Its `feature_center` and `feature_scale`; 0 and 1 where it does not say."""
    center = np.zeros(tree.n_features) if tree.feature_center is None else tree.feature_center
    return center, np.ones(tree.n_features) if tree.feature_scale is None else tree.feature_scale


def node_regions(tree: Tree, box: np.ndarray | None = None) -> list[Polytope]:
    """For each node, the points of `box` that reach it. There is a row for each split above it, from the root down."""
    box = open_box(tree.n_features) if box is None else box
    regions = [Polytope(np.zeros((0, tree.n_features + 1)), np.zeros(0, bool), box)] * (2 * tree.n_leaves - 1)
    for split, plane in enumerate(split_functions(tree)):  # a parent comes before its children
        regions[tree.left[split]] = regions[split].cut(plane[None])
        regions[tree.right[split]] = regions[split].cut(-plane[None], strict=True)
    return regions


def reachable_nodes(tree: Tree, box: np.ndarray | None = None) -> np.ndarray:
    """(nodes,) which may be reached from `box` (2, features). Any feature may take fractions, a level too."""
    regions = node_regions(tree, box)
    return np.array(_space(tree, regions[0].box).may_hold(regions))


def needed_conditions(tree: Tree, box: np.ndarray | None = None) -> list[np.ndarray]:
    """For each leaf, which conditions of its path, from the root down, imply all the others within `box`.

    One is needless if no point breaks it while keeping the rest. They go one at a time, since two may imply each other.
    """
    regions = node_regions(tree, box)[len(tree.left) :]
    space = _space(tree, regions[0].box)
    needed = [np.ones(len(region.rows), bool) for region in regions]
    for level in range(tree.depth):
        leaves = [leaf for leaf, kept in enumerate(needed) if level < len(kept)]
        breaches = []
        for leaf in leaves:
            rows, strict, box = regions[leaf]
            needed[leaf][level] = False
            rest = Polytope(rows[needed[leaf]], strict[needed[leaf]], box)
            breaches.append(rest.cut(-rows[[level]], ~strict[level]))
        for leaf, may_break in zip(leaves, space.may_hold(breaches), strict=True):
            needed[leaf][level] = may_break
    return needed


def span(weight: np.ndarray, box: np.ndarray) -> np.ndarray:
    """(2, rows): the least and the most of `weight @ x` for x in a box (2, features), which may be open."""
    return np.sort(weight * np.where(weight == 0, 0, box[:, None]), axis=0).sum(axis=-1)


def _space(tree: Tree, box: np.ndarray) -> Space:
    return Space(split_functions(tree), box, clip_of(tree), statistics_of(tree)[0].clip(*clip_of(tree)))
