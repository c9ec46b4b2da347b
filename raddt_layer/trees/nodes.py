"""The tree of a search. Each node knows its rows, so that a change to a subtree touches only those.

`rows` are indices into a `Dataset`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from .. import topology
from ..kernels.layout import MIN_GAP
from .leaf_fits import LeafFits
from .problem import Problem
from .splits import Splits

_FEW_COLUMNS = 16  # a split with more is quicker by one product with the whole rows


class Split(NamedTuple):
    """A row goes right if the weighted sum of its columns is above the threshold.

    A categorical column counts as 1 where the row's level is in the split's set for that column, and else as 0.
    """

    weight: np.ndarray  # (columns,)
    threshold: float
    sets: Mapping[int, np.ndarray] = MappingProxyType({})  # by column, a mask of its codes

    @property
    def columns(self) -> list[int]:
        """Those that it uses."""
        return self.weight.nonzero()[0].tolist()

    def mirrored(self) -> "Split":
        """With the sides swapped."""
        return Split(-self.weight, -self.threshold, self.sets)

    def without(self, column: int) -> "Split":
        weight = self.weight.copy()
        weight[column] = 0
        return self._replace(weight=weight)


class Leaf(NamedTuple):
    fit: LeafFits  # of one leaf
    loss: float  # summed over the rows of its node


@dataclass(eq=False)
class Dataset:
    """The rows of a search, as its splits and its leaves see them.

    For splits that are to use few columns, it is `by_column`. A category is then one column, which follows the numeric
    ones. Otherwise each feature of the problem is a column.

    Attributes:
        numeric: the features that are the numeric columns.
        limit: the most columns in a split.
        features: for each categorical column, its features in the problem.
        codes: for each categorical column, each row's level; one past the last level if it has none.
    """

    problem: Problem
    by_column: bool = False
    keeps_shape: bool = False  # whether a node may be without rows. Else a split that sends all one way is dropped.
    keeps_leaves: bool = False  # whether a leaf keeps its values when its rows change
    leaf_problem: Problem | None = None  # the same rows with the leaves' features and model, if those differ

    def __post_init__(self) -> None:
        problem = self.problem = replace(self.problem, x=np.ascontiguousarray(self.problem.x))  # or `take` copies all
        self.for_leaves = problem if self.leaf_problem is None else self.leaf_problem
        self.model = self.for_leaves.model
        if not self.model.linear:
            self.for_leaves = replace(self.for_leaves, x=np.empty((len(problem), 0)))

        self.categories = problem.categories if self.by_column else None
        groups = [] if self.categories is None else self.categories.groups()
        self.numeric = np.arange(problem.n_features)
        if self.categories is not None:
            self.numeric = self.numeric[~self.categories.is_level]
        self.features = dict(enumerate(groups, start=len(self.numeric)))
        self.codes = {column: _codes(problem.x[:, group]) for column, group in self.features.items()}
        self.n_columns = len(self.numeric) + len(groups)
        self.limit = problem.split_features or self.n_columns

    def __len__(self) -> int:
        return len(self.problem)

    @cached_property
    def values(self) -> np.ndarray:
        """(numeric columns, rows)."""
        return np.ascontiguousarray(self.problem.x[:, self.numeric].T)

    @cached_property
    def ranks(self) -> np.ndarray:
        """The `values` as ranks, on which histograms have even bins.

        Values that differ by a rounding error share a rank, so that no threshold falls between them.
        """
        ranks = np.zeros_like(self.values)
        for column, values in enumerate(self.values):
            order = np.argsort(values)
            ranks[column, order[1:]] = np.cumsum(np.diff(values[order]) > MIN_GAP)
        return ranks

    def n_codes(self, column: int) -> int:
        return len(self.features[column]) + 1

    def cut(self, column: int, at: float | np.ndarray) -> Split:
        """The split of one column: at a threshold, or that sends the levels of a mask right."""
        weight = np.zeros(self.n_columns)
        weight[column] = 1
        return Split(weight, 0.5, {column: at}) if isinstance(at, np.ndarray) else Split(weight, at)

    def variable(self, split: Split, column: int, rows: np.ndarray) -> np.ndarray:
        """(rows,): what the split's weight for this column multiplies."""
        if column in self.codes:
            return split.sets[column].take(self.codes[column].take(rows))
        return self.values[column].take(rows)

    def positions(self, split: Split, rows: np.ndarray) -> np.ndarray:
        """(rows,): the sums that the split compares with its threshold."""
        if not self.by_column or (not self.codes and np.count_nonzero(split.weight) > _FEW_COLUMNS):
            return self.problem.x.take(rows, axis=0) @ split.weight
        total = np.zeros(len(rows))
        for column in split.columns:
            total += split.weight[column] * self.variable(split, column, rows)
        return total

    def goes_right(self, split: Split, rows: np.ndarray) -> np.ndarray:
        return self.positions(split, rows) > split.threshold

    def divide(self, split: Split, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows that go left, and those that go right."""
        goes_right = self.goes_right(split, rows)
        return rows.compress(~goes_right), rows.compress(goes_right)

    def to_plane(self, split: Split) -> tuple[np.ndarray, float]:
        """The weights and the threshold for the problem's features."""
        if self.categories is None:
            return split.weight, split.threshold
        weight = np.zeros(self.problem.n_features)
        weight[self.numeric] = split.weight[: len(self.numeric)]
        threshold = split.threshold
        for column, members in split.sets.items():
            features = self.features[column]
            by_code = split.weight[column] * members
            by_level = by_code[:-1] - by_code[-1]  # a row without a level has no feature to carry a weight
            weight[features] = by_level * self.categories.scale[features]
            threshold -= by_code[-1] + by_level @ self.categories.center[features]
        return weight, threshold

    def from_plane(self, weight: np.ndarray, threshold: float) -> Split:
        """The inverse of `to_plane`. Within a sum, levels with more than two different weights go into two sets."""
        if self.categories is None:
            return Split(weight, threshold)
        by_column = np.append(weight[self.numeric], [weight[features].any() for features in self.features.values()])
        sets = {}
        for column, features in self.features.items():
            if not by_column[column]:
                continue
            by_code = np.append(weight[features] / self.categories.scale[features], 0.0)
            threshold += by_code[:-1] @ self.categories.center[features]
            if np.count_nonzero(by_column) == 1:
                return self.cut(column, by_code > threshold)
            members = sets[column] = by_code > (by_code.min() + by_code.max()) / 2
            base = by_code[~members].mean()
            by_column[column] = by_code[members].mean() - base
            threshold -= base
        return Split(by_column, threshold, sets)

    def fit_leaves(self, leaf_rows: Sequence[np.ndarray]) -> list[Leaf]:
        """The best leaf for each of these sets of rows."""
        rows = np.concatenate(leaf_rows)
        leaf = np.arange(len(leaf_rows)).repeat([len(own) for own in leaf_rows])
        whole = self.for_leaves
        part = Problem(whole.x.take(rows, axis=0), whole.y.take(rows, axis=0), whole.weight.take(rows), self.model)
        fits = part.fit_leaves(leaf, len(leaf_rows))
        losses = np.bincount(leaf, part.leaf_losses(part.values(fits, leaf)), len(leaf_rows))
        return [Leaf(fits.take(slice(index, index + 1)), loss) for index, loss in enumerate(losses.tolist())]

    def kept_leaf(self, fit: LeafFits, rows: np.ndarray) -> Leaf:
        """A leaf that has these values, whatever its rows."""
        return Leaf(fit, float(self.problem.weight.take(rows) @ self.losses(fit, rows)))

    def predict(self, fit: LeafFits, rows: np.ndarray) -> np.ndarray:
        """One leaf's values: (rows, outputs), or (1, outputs) if it is constant."""
        return fit.bias if fit.weight is None else fit.bias + self.for_leaves.x.take(rows, axis=0) @ fit.weight[0].T

    def losses(self, fit: LeafFits, rows: np.ndarray) -> np.ndarray:
        """(rows,): each row's loss in one leaf, without its weight."""
        loss = self.model.loss.value if self.model.linear else self.model.loss.value_of_constants
        return loss(self.predict(fit, rows), self.problem.y.take(rows, axis=0))


class Fork(NamedTuple):
    split: Split
    left: "Node"
    right: "Node"


@dataclass(eq=False, slots=True)
class Node:
    """A leaf if `fork` is None. A subtree is replaced by one assignment to that, so the tree is whole at all times."""

    data: Dataset
    rows: np.ndarray
    fork: Fork | None = None
    fitted: Leaf | None = None  # the node as a leaf, once that was asked for
    allowed: np.ndarray | None = None  # (columns,), if a split in this place may not use all

    @classmethod
    def from_splits(
        cls, splits: Splits, data: Dataset, rows: np.ndarray | None = None, leaves: LeafFits | None = None
    ) -> "Node":
        """The root of that tree on these rows, or on all. Without `leaves`, they follow from the rows."""
        if rows is None or len(rows) == len(data):
            rows, leaf = np.arange(len(data)), splits.route(data.problem.x)
        else:
            leaf = splits.route(data.problem.x.take(rows, axis=0))
        is_occupied = np.bincount(leaf, minlength=splits.n_leaves) > 0
        if not (data.keeps_shape or is_occupied.all()):
            leaves = None if leaves is None else leaves.take(np.flatnonzero(is_occupied))
            return cls.from_splits(splits.keep(is_occupied), data, rows, leaves)

        nodes = [cls(data, rows[own]) for own in topology.rows_by_node(splits.children, leaf)]
        nodes[0].rows = rows
        for node, (left, right), weight, threshold in zip(nodes, *splits, strict=False):
            node.fork = Fork(data.from_plane(weight, threshold), nodes[left], nodes[right])
        if leaves is not None:
            for index, node in enumerate(nodes[splits.n_splits :]):
                node.fitted = data.kept_leaf(leaves.take(slice(index, index + 1)), node.rows)
        return nodes[0].on_rows(rows) if data.codes else nodes[0]  # making sets of the levels may have moved rows

    def to_splits(self) -> Splits:
        """The subtree from here down as arrays, for the problem's features."""
        children, nodes = self.numbered()
        planes = [self.data.to_plane(node.fork.split) for node in nodes if node.fork is not None]
        weight = np.reshape([weight for weight, _ in planes], (len(planes), self.data.problem.n_features))
        return Splits(children, weight, np.array([threshold for _, threshold in planes]))

    def numbered(self) -> tuple[np.ndarray, list["Node"]]:
        """The subtree's `children`, and its nodes in the order of `topology`."""
        nodes = [node for node, level in sorted(self.walk(), key=lambda pair: pair[1]) if node.fork is not None]
        nodes += self.leaves()
        numbers = {node: number for number, node in enumerate(nodes)}
        children = [numbers[child] for node in nodes for child in node.children]
        return np.array(children, np.int64).reshape(-1, 2), nodes

    def walk(self) -> Iterator[tuple["Node", int]]:
        """The nodes of the subtree with their levels: parents first, and left before right."""
        waiting = [(self, 0)]
        while waiting:
            node, level = waiting.pop()
            yield node, level
            if node.fork is not None:
                waiting += [(node.fork.right, level + 1), (node.fork.left, level + 1)]

    @property
    def children(self) -> tuple["Node", ...]:
        return () if self.fork is None else self.fork[1:]

    def leaves(self) -> list["Node"]:
        return [node for node, _ in self.walk() if node.fork is None]

    @property
    def n_leaves(self) -> int:
        return len(self.leaves())

    @property
    def leaf(self) -> Leaf:
        """The node as a leaf, even if it is split."""
        return as_leaves([self])[0]

    @property
    def loss(self) -> float:
        """The exact loss of the subtree, summed over its rows."""
        return sum(leaf.loss for leaf in as_leaves(self.leaves()))

    def losses(self, rows: np.ndarray) -> np.ndarray:
        """(rows,): the loss that any rows would have in this subtree, without their weights."""
        if self.fork is None:
            return self.data.losses((self.fitted or self.leaf).fit, rows)
        goes_right = self.data.goes_right(self.fork.split, rows)
        losses = np.empty(len(rows))
        for child, side in zip(self.children, (np.flatnonzero(~goes_right), np.flatnonzero(goes_right)), strict=True):
            if len(side):
                losses[side] = child.losses(rows[side])
        return losses

    def has_one_target(self) -> bool:
        """Whether all rows agree, so that no split can help."""
        y = self.data.problem.y.take(self.rows, axis=0)
        return bool((y == y[:1]).all())

    def stump(self, split: Split) -> "Node":
        """A new subtree for the same rows, with this one split."""
        left, right = (Node(self.data, side) for side in self.data.divide(split, self.rows))
        is_idle = not self.data.keeps_shape and not (len(left.rows) and len(right.rows))
        return replace(self, fork=None if is_idle else Fork(split, left, right))

    def extend(self, depth: int, cut: "Callable[[Node, int], Split | None]") -> None:
        """Grow the leaves on, in place, to `depth` levels. `cut` gets a leaf, and the levels that are left for it."""
        if depth <= 0:
            return
        if self.fork is None and (split := cut(self, depth)) is not None:
            self.fork = self.stump(split).fork
        for child in self.children:
            child.extend(depth - 1, cut)

    def resplit(self, choose: "Callable[[Node, Split, np.ndarray], Split]", rows: np.ndarray | None = None) -> "Node":
        """A copy in which each split, from the top down, is chosen anew. It is for these rows, or for its own.

        `choose` gets the old node, its split, and the rows that reach it now.
        """
        data = self.data
        rows = self.rows if rows is None else rows
        if self.fork is None:
            is_kept = data.keeps_leaves or len(rows) == 0
            return Node(data, rows, fitted=data.kept_leaf(self.leaf.fit, rows) if is_kept else None)
        split, left, right = self.fork
        split = choose(self, split, rows)
        left_rows, right_rows = data.divide(split, rows)
        if not data.keeps_shape and not (len(left_rows) and len(right_rows)):
            return (left if len(left_rows) else right).resplit(choose, rows)
        fork = Fork(split, left.resplit(choose, left_rows), right.resplit(choose, right_rows))
        return Node(data, rows, fork, allowed=self.allowed)

    def on_rows(self, rows: np.ndarray) -> "Node":
        """A copy with the same splits."""
        return self.resplit(lambda _node, split, _rows: split, rows)


def as_leaves(nodes: Sequence[Node]) -> list[Leaf]:
    """The `leaf` of each node. Those that are not yet known are fitted together, which is far quicker."""
    unfitted = [node for node in nodes if node.fitted is None]
    if unfitted:
        for node, leaf in zip(unfitted, nodes[0].data.fit_leaves([node.rows for node in unfitted]), strict=True):
            node.fitted = leaf
    return [node.fitted for node in nodes if node.fitted is not None]


def _codes(levels: np.ndarray) -> np.ndarray:
    """From standardised one-hot features, (rows, levels)."""
    is_on = levels > 0
    return np.where(is_on.any(axis=1), is_on.argmax(axis=1), levels.shape[1])
