"""The shape of a binary tree.

A tree with S splits has S + 1 leaves. Splits are the nodes 0 … S - 1, level by level from the root; leaf t, counted
from the left, is node S + t. `children` is an int64 array (S, 2) of each split's left and right node. For a complete
tree this is heap order.
"""

import numpy as np

MAX_DEPTH = 200


def heap(depth: int) -> np.ndarray:
    return np.arange(1, 2 ** (depth + 1) - 1, dtype=np.int64).reshape(-1, 2)


def levels(children: np.ndarray, root: int = 0) -> list[np.ndarray]:
    """The splits of each level, from the root down and from left to right."""
    found: list[np.ndarray] = []
    nodes = np.full(1, root, np.int64)
    while len(splits := nodes[nodes < len(children)]):
        if len(found) == MAX_DEPTH:
            raise ValueError(f"the tree is deeper than the limit of {MAX_DEPTH} levels")
        found.append(splits)
        nodes = children[splits].ravel()
    return found


def parents(children: np.ndarray) -> np.ndarray:
    """Each node's parent; -1 for the root."""
    parent = np.full(2 * len(children) + 1, -1)
    parent[children] = np.arange(len(children))[:, None]
    return parent


def sum_up(children: np.ndarray, per_leaf: np.ndarray) -> np.ndarray:
    """For each node, the sum of `per_leaf` over the leaves under it."""
    sums = np.concatenate([np.empty_like(per_leaf[1:]), per_leaf])
    for splits in reversed(levels(children)):
        sums[splits] = sums[children[splits, 0]] + sums[children[splits, 1]]
    return sums


def leaf_ranges(children: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each node, the leftmost leaf under it, and one more than the rightmost, counted from the left."""
    sizes = sum_up(children, np.ones(len(children) + 1, np.int64))
    first = np.zeros_like(sizes)
    for splits in levels(children):
        left, right = children[splits].T
        first[left], first[right] = first[splits], first[splits] + sizes[left]
    return first, first + sizes


def renumber(children: np.ndarray, keep: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Put a tree into the standard order, with only the leaves marked in `keep`.

    A split that is left with one side is replaced by that side. Returns the new `children`, and each new node's old
    number.
    """
    keep = np.ones(len(children) + 1, bool) if keep is None else keep
    alive = sum_up(children, keep)
    heir = np.arange(len(alive))
    for splits in reversed(levels(children)):
        left, right = children[splits].T
        heir[splits] = np.where(alive[left], np.where(alive[right], splits, heir[left]), heir[right])
    linked = heir[children]
    leaves = len(children) + np.flatnonzero(keep)
    old = np.concatenate([*levels(linked, heir[0]), leaves[np.argsort(leaf_ranges(children)[0][leaves])]])
    new = np.empty_like(heir)
    new[old] = np.arange(len(old))
    return new[linked[old[: len(old) // 2]]], old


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
    if sum(map(len, levels(children))) < len(children):
        raise ValueError("left and right must form a tree, got a cycle that the root does not reach")
