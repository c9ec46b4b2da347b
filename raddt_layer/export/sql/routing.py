"""A tree's splits as nested CASE expressions."""

from collections.abc import Sequence

import numpy as np

from ... import topology
from ...frozen.tree import FrozenTree
from . import syntax as sql
from .inputs import Inputs

# Before version 3.46, SQLite's parser holds 100 symbols, and each open CASE takes six. This leaves room for a long sum
# inside, and for the user's own query around ours.
_MAX_NESTING = 7


class Routing:
    """Only the smaller side of a split opens a CASE of its own. The larger side goes on as further WHENs.

    So a tree nests at most log2(leaves) deep, however lopsided it is. If that is still too deep, a step of the query
    stops at a split, and gives its number; the next step goes on from there.

    Args:
        results: for each leaf, what its rows get.
    """

    def __init__(self, tree: FrozenTree, inputs: Inputs, results: Sequence[str]) -> None:
        self.tree = tree
        self.inputs = inputs
        self.results = results
        self.n_splits = len(tree.left)
        self.n_leaves_below = topology.sum_up(tree.children, np.ones(tree.n_leaves))
        self.unfinished: list[int] = []  # the splits at which the current step stops

    @staticmethod
    def fits_one_step(tree: FrozenTree) -> bool:
        return tree.n_leaves <= 2**_MAX_NESTING

    def from_root(self) -> str:
        """NULL for an invalid row."""
        branches, otherwise = self._branches(0, nesting=1)
        return sql.case([(f"{self.inputs.is_invalid} = 1", "NULL"), *branches], otherwise)

    def resumed(self, reached: str) -> str:
        """The next step's expression, where the column `reached` holds the last step's."""
        splits = self.unfinished
        self.unfinished = []
        return sql.case([(_mark(split), self._below(split, nesting=1)) for split in splits], reached, subject=reached)

    def _below(self, node: int, nesting: int) -> str:
        """The result of the rows at a node, inside so many CASEs."""
        if node >= self.n_splits:
            return self.results[node - self.n_splits]
        if nesting == _MAX_NESTING:
            self.unfinished.append(node)
            return _mark(node)
        return sql.case(*self._branches(node, nesting + 1))

    def _branches(self, node: int, nesting: int) -> tuple[list[tuple[str, str]], str]:
        """The WHENs and the ELSE that follow the larger sides from a node down to a leaf."""
        branches = []
        while node < self.n_splits:
            test, taken, node = self._smaller_side(node)
            branches.append((test, self._below(taken, nesting)))
        return branches, self._below(node, nesting)

    def _smaller_side(self, split: int) -> tuple[str, int, int]:
        """Its test, its node, and the other side's node. Of equal sides it is the left, unless that needs a NOT IN."""
        left, right = self.tree.children[split].tolist()
        weight = self.tree.split_weight[split]
        threshold = self.tree.split_threshold[split]
        if self.n_leaves_below[left] <= self.n_leaves_below[right]:
            test = self.inputs.test(weight, threshold, left=True)
            if self.n_leaves_below[left] < self.n_leaves_below[right] or " NOT IN " not in test:
                return test, left, right
        return self.inputs.test(weight, threshold, left=False), right, left


def find_leaves(query: sql.Query, tree: FrozenTree, inputs: Inputs, *, keep_inputs: bool) -> str:
    """Add the steps that find each row's leaf, as `leaf_index` counts them. Returns the alias of that column."""
    leaf = query.names.new("leaf")
    routing = Routing(tree, inputs, [str(index) for index in range(tree.n_leaves)])
    expression = routing.from_root()
    while routing.unfinished:
        query.step("upper_splits", sql.unchanged(inputs.aliases) | {leaf: expression}, once=True)
        expression = routing.resumed(leaf)
    query.step("leaves", sql.unchanged(inputs.aliases if keep_inputs else []) | {leaf: expression}, once=True)
    return leaf


def _mark(split: int) -> str:
    """Negative, so that it is no leaf's number."""
    return str(-1 - split)
