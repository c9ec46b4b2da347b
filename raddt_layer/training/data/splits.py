"""The splits of a tree in training, in two forms. Leaves are not stored: they follow from the rows, by an exact fit.

`Splits` holds arrays, for the kernels. `Node` and `Split` link to each other, for the search, which replaces subtrees.
"""

from typing import NamedTuple

import numpy as np

from ... import topology


class Splits(NamedTuple):
    """A row goes right at split j if weight[j] · x > threshold[j]. Nodes are numbered as `topology` says."""

    children: np.ndarray  # (splits, 2): the left and the right node
    weight: np.ndarray  # (splits, features)
    threshold: np.ndarray  # (splits,)

    @classmethod
    def leaf(cls, n_features: int) -> "Splits":
        """The tree without splits."""
        return Node().flatten(n_features)

    @property
    def n_splits(self) -> int:
        return len(self.children)

    @property
    def n_leaves(self) -> int:
        return len(self.children) + 1

    @property
    def depth(self) -> int:
        return len(topology.levels(self.children))

    def leaf_depths(self) -> np.ndarray:
        depths = np.zeros(self.n_splits + self.n_leaves, np.int64)
        for depth, level in enumerate(topology.levels(self.children), start=1):
            depths[self.children[level]] = depth
        return depths[self.n_splits :]

    def route(self, x: np.ndarray) -> np.ndarray:
        """(rows,): the leaf that each row reaches."""
        from ...kernels import hard

        return hard.leaf_index(x, self.children, self.weight, self.threshold)

    def cut(self, leaves: np.ndarray, weight: np.ndarray, threshold: np.ndarray) -> "Splits":
        """The tree in which the leaves of this mask have become the given splits, with two new leaves each."""
        n_splits = self.n_splits + len(threshold)
        first_new_leaf = n_splits + np.count_nonzero(~leaves)

        # Number the nodes in this order: old splits, new splits, leaves that stay, new leaves.
        leaf_numbers = np.empty(self.n_leaves, np.int64)
        leaf_numbers[leaves] = np.arange(self.n_splits, n_splits)
        leaf_numbers[~leaves] = np.arange(n_splits, first_new_leaf)
        numbers = np.concatenate([np.arange(self.n_splits), leaf_numbers])
        new_children = np.arange(first_new_leaf, 2 * n_splits + 1).reshape(-1, 2)

        children, former_nodes = topology.renumber(np.vstack([numbers[self.children], new_children]))
        order = former_nodes[:n_splits]
        return Splits(children, np.vstack([self.weight, weight])[order], np.append(self.threshold, threshold)[order])

    def keep(self, leaves: np.ndarray) -> "Splits":
        """The tree with only the leaves of this mask. A split that loses one side is replaced by the other."""
        if leaves.all():
            return self
        children, former_nodes = topology.renumber(self.children, leaves)
        remaining = former_nodes[: len(children)]
        return Splits(children, self.weight[remaining], self.threshold[remaining])

    def occupied(self, x: np.ndarray) -> "Splits":
        """The tree with only the leaves that a row reaches."""
        return self.keep(np.bincount(self.route(x), minlength=self.n_leaves) > 0)

    def nest(self) -> "Node":
        """The root of the same tree as linked nodes."""
        nodes = [Node() for _ in range(self.n_splits + self.n_leaves)]
        for j, (left, right) in enumerate(self.children.tolist()):
            nodes[j].split = Split(self.weight[j], self.threshold[j], nodes[left], nodes[right])
        return nodes[0]


class Split(NamedTuple):
    weight: np.ndarray  # (features,)
    threshold: float
    left: "Node"
    right: "Node"


class Node:
    """A leaf if `split` is None. A subtree is replaced in one assignment, so the tree is whole at all times."""

    __slots__ = ("split",)

    def __init__(self, split: Split | None = None) -> None:
        self.split = split

    def flatten(self, n_features: int) -> Splits:
        """The subtree from here down, as arrays."""
        splits = [] if self.split is None else [self.split]
        links = []  # two for each split. Until the splits are counted, the leaves are -1, -2, …
        n_leaves = 0
        for split in splits:  # level by level, since the list grows as it is read
            for child in (split.left.split, split.right.split):
                if child is None:
                    n_leaves += 1
                    links.append(-n_leaves)
                else:
                    links.append(len(splits))
                    splits.append(child)
        numbers = np.array(links, np.int64).reshape(-1, 2)
        children, _ = topology.renumber(np.where(numbers < 0, len(splits) - 1 - numbers, numbers))
        weight = np.array([split.weight for split in splits]).reshape(len(splits), n_features)
        threshold = np.array([split.threshold for split in splits])
        return Splits(children, weight, threshold)
