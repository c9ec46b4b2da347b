"""The splits of a tree in training. Leaves are not stored: they follow from the rows, by an exact fit."""

from typing import NamedTuple

import numpy as np

from ... import topology


class Splits(NamedTuple):
    """As arrays, for the kernels."""

    children: np.ndarray
    weight: np.ndarray
    threshold: np.ndarray

    @classmethod
    def leaf(cls, n_features: int) -> "Splits":
        return Node().flatten(n_features)

    @property
    def depth(self) -> int:
        return len(topology.levels(self.children))

    def leaf_depths(self) -> np.ndarray:
        depths = np.zeros(2 * len(self.children) + 1, np.int64)
        for depth, level in enumerate(topology.levels(self.children), start=1):
            depths[self.children[level]] = depth
        return depths[len(self.children) :]

    def cut(self, leaves: np.ndarray, weight: np.ndarray, threshold: np.ndarray) -> "Splits":
        """The marked leaves become splits, with two leaves each."""
        n_old, n_new = len(self.children), len(self.children) + len(threshold)
        numbers = np.arange(2 * n_old + 1)
        numbers[n_old:][leaves], numbers[n_old:][~leaves] = np.arange(n_old, n_new), n_new + np.arange((~leaves).sum())
        added = np.arange(n_new + (~leaves).sum(), 2 * n_new + 1).reshape(-1, 2)
        children, old = topology.renumber(np.vstack([numbers[self.children], added]))
        weight, threshold = np.vstack([self.weight, weight]), np.append(self.threshold, threshold)
        return Splits(children, weight[old[:n_new]], threshold[old[:n_new]])

    def route(self, x: np.ndarray) -> np.ndarray:
        from ...kernels import hard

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
