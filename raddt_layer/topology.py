"""The shape of a binary tree.

A tree with S splits has S + 1 leaves. Splits are the nodes 0 … S - 1, level by level from the root; leaf t, counted
from the left, is node S + t. `children` is an int64 array (S, 2) of each split's left and right node. For a complete
tree this is heap order.
"""

import reprlib
from typing import Any

import numpy as np

MAX_DEPTH = 200  # levels. Many functions here take a step of Python for each.


def heap(depth: int) -> np.ndarray:
    """The `children` of the complete tree: split i has the nodes 2i + 1 and 2i + 2."""
    return np.arange(1, 2 ** (depth + 1) - 1, dtype=np.int64).reshape(-1, 2)


def from_pairs(shape: Any, max_leaves: int) -> tuple[np.ndarray, list[Any]]:
    """The `children` of nested pairs, such as ((0, 1), 2), and what stands at each leaf, from the left."""
    level = [shape]
    nodes: list[Any] = []
    for _ in range(MAX_DEPTH + 1):
        nodes += level
        pairs = [node for node in level if isinstance(node, tuple | list)]
        for pair in pairs:
            if len(pair) != 2:
                raise ValueError(f"shape must be nested pairs, such as ((0, 1), 2), got the part {reprlib.repr(pair)}")
        level = [child for pair in pairs for child in pair]
        if len(nodes) + len(level) >= 2 * max_leaves:
            raise ValueError(f"shape must have at most {max_leaves:,} leaves, got more")
    if level:
        raise ValueError(f"shape must have at most {MAX_DEPTH} levels of splits, got more")

    # In `nodes`, the children of the i-th pair stand at 2i + 1 and 2i + 2.
    splits_first = np.argsort([not isinstance(node, tuple | list) for node in nodes], kind="stable")
    children, old_number = renumber(splits_first.argsort()[1:].reshape(-1, 2))
    return children, [nodes[index] for index in splits_first[old_number[len(children) :]]]


def to_pairs(children: np.ndarray, at_leaves: list[Any] | None = None) -> Any:
    """The reverse of `from_pairs`. By default, 0 stands at each leaf."""
    nodes: list[Any] = [0] * len(children) + (at_leaves or [0] * (len(children) + 1))
    for split, (left, right) in reversed(list(enumerate(children.tolist()))):
        nodes[split] = nodes[left], nodes[right]
    return nodes[0]


def levels(children: np.ndarray, root: int = 0) -> list[np.ndarray]:
    """The splits of each level, from the root down and from left to right."""
    found: list[np.ndarray] = []
    splits = np.array([root] if root < len(children) else [], np.int64)
    while len(splits):
        if len(found) == MAX_DEPTH:
            raise ValueError(f"the tree is deeper than the limit of {MAX_DEPTH} levels")
        found.append(splits)
        nodes = children[splits].ravel()
        splits = nodes[nodes < len(children)]
    return found


def leaf_depths(children: np.ndarray) -> np.ndarray:
    depths = np.zeros(2 * len(children) + 1, np.int64)
    for depth, splits in enumerate(levels(children), start=1):
        depths[children[splits]] = depth
    return depths[len(children) :]


def parents(children: np.ndarray) -> np.ndarray:
    """Each node's parent; -1 for the root."""
    parent = np.full(2 * len(children) + 1, -1)
    parent[children] = np.arange(len(children))[:, None]
    return parent


def sum_up(children: np.ndarray, per_leaf: np.ndarray) -> np.ndarray:
    """For each node, the sum of `per_leaf` over the leaves under it."""
    per_split = np.empty_like(per_leaf[1:])  # there is one split fewer than there are leaves
    sums = np.concatenate([per_split, per_leaf])
    for splits in reversed(levels(children)):
        sums[splits] = sums[children[splits, 0]] + sums[children[splits, 1]]
    return sums


def leaf_ranges(children: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each node, the leftmost leaf under it, and one more than the rightmost, counted from the left."""
    sizes = sum_up(children, np.ones(len(children) + 1, np.int64))
    first = np.zeros_like(sizes)
    for splits in levels(children):
        left, right = children[splits].T
        first[left] = first[splits]
        first[right] = first[splits] + sizes[left]
    return first, first + sizes


def renumber(children: np.ndarray, keep: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Put a tree into the standard order, with only the leaves marked in `keep`.

    A split that is left with one side is replaced by that side. Returns the new `children`, and each new node's old
    number.
    """
    if keep is None:
        keep = np.ones(len(children) + 1, bool)
    stand_in = _stand_ins(children, keep)
    linked = stand_in[children]

    leftmost, _ = leaf_ranges(children)
    leaves = len(children) + np.flatnonzero(keep)
    leaves = leaves[np.argsort(leftmost[leaves])]
    old_number = np.concatenate([*levels(linked, root=stand_in[0]), leaves])
    new_number = np.empty_like(stand_in)
    new_number[old_number] = np.arange(len(old_number))
    splits = old_number[: len(leaves) - 1]
    return new_number[linked[splits]], old_number


def _stand_ins(children: np.ndarray, keep: np.ndarray) -> np.ndarray:
    """For each node, the one that takes its place when only the leaves in `keep` remain. That may be itself."""
    has_leaves = sum_up(children, keep) > 0
    stand_in = np.arange(len(has_leaves))
    for splits in reversed(levels(children)):
        left, right = children[splits].T
        only_side = np.where(has_leaves[left], left, right)
        stand_in[splits] = np.where(has_leaves[left] & has_leaves[right], splits, stand_in[only_side])
    return stand_in


def rows_by_node(children: np.ndarray, leaf: np.ndarray) -> list[np.ndarray]:
    """For each node, the rows that pass it, given each row's leaf. The left child's rows come first."""
    order = np.argsort(leaf, kind="stable")
    starts, stops = np.searchsorted(leaf[order], leaf_ranges(children))
    return [order[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]


def check(children: np.ndarray) -> None:
    """Raise unless `children` is one tree with its root at node 0, in any order of splits and of leaves."""
    n_nodes = 2 * len(children) + 1
    outside = children[(children < 1) | (children >= n_nodes) | (children % 1 != 0)]
    if len(outside):
        raise ValueError(f"left and right must hold node numbers from 1 to {n_nodes - 1}, got {outside[0]:g}")
    children = children.astype(np.int64)
    counts = np.bincount(children.ravel(), minlength=n_nodes)
    if counts.max() > 1:
        raise ValueError(f"left and right must name each node once, got node {counts.argmax()} {counts.max()} times")
    n_reached = sum(len(splits) for splits in levels(children))
    if n_reached < len(children):
        raise ValueError("left and right must form a tree, got a cycle that the root does not reach")
