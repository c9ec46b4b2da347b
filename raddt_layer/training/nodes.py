"""The splits of a tree in training. Leaves are not stored: they follow from the rows, by an exact fit."""

from typing import NamedTuple

import numpy as np

from .. import topology


class Splits(NamedTuple):
    """As arrays, for the kernels."""

    children: np.ndarray
    weight: np.ndarray
    threshold: np.ndarray

    def route(self, x: np.ndarray) -> np.ndarray:
        from ..kernels import hard

        return hard.leaf_index(x, self.children, self.weight, self.threshold)

    def keep(self, leaves: np.ndarray) -> "Splits":
        """Only the marked leaves."""
        if leaves.all():
            return self
        children, old = topology.renumber(self.children, leaves)
        return Splits(children, self.weight[old[: len(children)]], self.threshold[old[: len(children)]])

    def occupied(self, x: np.ndarray) -> "Splits":
        """Only the leaves that a row reaches."""
        return self.keep(np.bincount(self.route(x), minlength=len(self.children) + 1) > 0)

    def nest(self) -> "Node":
        nodes = [Node() for _ in range(2 * len(self.children) + 1)]
        for j, (left, right) in enumerate(self.children.tolist()):
            nodes[j].split = Split(self.weight[j], self.threshold[j], nodes[left], nodes[right])
        return nodes[0]


class Split(NamedTuple):
    weight: np.ndarray
    threshold: float
    left: "Node"
    right: "Node"


class Node:
    """As linked nodes, for the search. A subtree is replaced in one assignment, so the tree is whole at all times."""

    __slots__ = ("split",)

    def __init__(self, split: Split | None = None) -> None:
        self.split = split

    def flatten(self, n_features: int) -> Splits:
        splits = [self.split] if self.split else []
        n_leaves = 0
        children = []
        for split in splits:  # grows as it goes
            for child in (split.left.split, split.right.split):
                n_leaves += child is None
                children.append(-n_leaves if child is None else len(splits))
                if child is not None:
                    splits.append(child)
        numbers = np.array(children, np.int64).reshape(-1, 2)
        return Splits(
            topology.renumber(np.where(numbers < 0, len(splits) - 1 - numbers, numbers))[0],
            np.array([split.weight for split in splits]).reshape(len(splits), n_features),
            np.array([split.threshold for split in splits]),
        )
