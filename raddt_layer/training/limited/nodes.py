"""The tree of the limited search. Each node knows its rows, so that a change to a subtree touches only those."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..data import splits as dense
from .conditions import Condition, from_plane, simplified, to_plane
from .rows import ColumnTable, Leaf


class Fork(NamedTuple):
    condition: Condition
    left: "Node"
    right: "Node"


@dataclass(eq=False)
class Node:
    """It has either a `leaf` or a `fork`. No node is without rows."""

    rows: np.ndarray
    leaf: Leaf | None = None
    fork: Fork | None = None

    def walk(self, depth: int = 0) -> Iterator[tuple["Node", int]]:
        """The nodes of the subtree with their depths, parents first."""
        waiting = [(self, depth)]
        while waiting:
            node, level = waiting.pop()
            yield node, level
            if node.fork is not None:
                waiting += [(node.fork.right, level + 1), (node.fork.left, level + 1)]

    @property
    def loss(self) -> float:
        return sum(node.leaf.loss for node, _ in self.walk() if node.leaf is not None)

    @property
    def n_leaves(self) -> int:
        return sum(node.fork is None for node, _ in self.walk())

    def become(self, other: "Node") -> None:
        """Take the place of a subtree on the same rows."""
        self.leaf = other.leaf
        self.fork = other.fork

    def losses(self, table: ColumnTable, rows: np.ndarray) -> np.ndarray:
        """(rows,): the loss that any rows would have in this subtree, without their weights."""
        if self.leaf is not None:
            return table.losses(self.leaf, rows)
        assert self.fork is not None
        goes_right = self.fork.condition.goes_right(table, rows)
        losses = np.empty(len(rows))
        for child, side in (
            (self.fork.left, np.flatnonzero(~goes_right)),
            (self.fork.right, np.flatnonzero(goes_right)),
        ):
            if len(side):
                losses[side] = child.losses(table, rows[side])
        return losses


def leaf_node(table: ColumnTable, rows: np.ndarray) -> Node:
    return Node(rows, table.fit_leaf(rows))


def divide(condition: Condition, table: ColumnTable, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows that go left, and those that go right."""
    goes_right = condition.goes_right(table, rows)
    return rows.compress(~goes_right), rows.compress(goes_right)


def stump(condition: Condition, table: ColumnTable, rows: np.ndarray) -> Node:
    return refitted(Node(rows, fork=Fork(condition, Node(rows), Node(rows))), table, rows)


def refitted(node: Node, table: ColumnTable, rows: np.ndarray) -> Node:
    """A copy with the same conditions on these rows, and new leaves. A split that sends all one way is dropped."""
    if node.fork is None:
        return leaf_node(table, rows)
    condition, left, right = node.fork
    left_rows, right_rows = divide(condition, table, rows)
    if len(left_rows) == 0 or len(right_rows) == 0:
        return refitted(left if len(left_rows) else right, table, rows)
    return Node(rows, fork=Fork(condition, refitted(left, table, left_rows), refitted(right, table, right_rows)))


def to_dense(node: Node, table: ColumnTable) -> dense.Node:
    """With weights for the problem's features."""
    if node.fork is None:
        return dense.Node()
    condition, left, right = node.fork
    weight, threshold = to_plane(simplified(condition, table, node.rows), table)
    return dense.Node(dense.Split(weight, threshold, to_dense(left, table), to_dense(right, table)))


def from_dense(root: dense.Node, table: ColumnTable, rows: np.ndarray) -> Node:
    """The inverse of `to_dense`."""

    def unfitted(node: dense.Node) -> Node:
        if node.split is None:
            return Node(rows)
        weight, threshold, left, right = node.split
        return Node(rows, fork=Fork(from_plane(weight, threshold, table), unfitted(left), unfitted(right)))

    return refitted(unfitted(root), table, rows)
