"""Which classes a classifier predicts below each node."""

import numpy as np

from ... import topology
from ...frozen.tree import FrozenTree, leaf_outputs
from ..names import choice_names, kind_of, quoted_level

_STRAY = 0.1  # a linear leaf's class is not named if it gets less than this part of the rows of the commonest
_NO_ROWS = 1e-12  # the share of a constant leaf that no row reached: it still has its class
_MAX_NAME_WIDTH = 30
_MAX_LIST_WIDTH = 80


class Classes:
    """The classes below each node. There are none if the tree is no classifier.

    A constant leaf has its likeliest class. A linear leaf may predict any, so only `rows` (rows, features) can tell.
    """

    def __init__(self, tree: FrozenTree, rows: np.ndarray | None = None) -> None:
        self._tree = tree
        self._parents = topology.parents(tree.children)
        self._shares = topology.sum_up(tree.children, _leaf_shares(tree, rows))
        self._names = (choice_names(tree) or [[]])[0]

    def below(self, node: int) -> list[int]:
        """The commonest first."""
        shares = self._shares[node]
        return np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)].tolist()

    def pieces(self, node: int) -> list[str]:
        """The pieces of `a, b, c and 7 more`.

        There are none if the split above rules out no class, or for a constant leaf, which states its class itself.
        A linear leaf does not, and so it has them unless they are all the tree's classes.
        """
        tree, below = self._tree, self.below(node)
        leaf = node - len(tree.left)
        wider = self._parents[node] if node > 0 and leaf < 0 else 0
        if len(below) in (0, np.count_nonzero(self._shares[wider])) or (leaf >= 0 and is_constant(tree, leaf)):
            return []
        names: list[str] = []
        for index in below:
            name = self._names[index]
            name = quoted_level(name if len(name) <= _MAX_NAME_WIDTH else f"{name[: _MAX_NAME_WIDTH - 1]}…", True)
            if names and len(", ".join([*names, name])) > _MAX_LIST_WIDTH:
                break
            names.append(name)
        if names[0][0].isdigit():  # bare numbers would pass for values
            names[0] = f"class {names[0]}"
        rest = [f"and {len(below) - len(names)} more"] if len(names) < len(below) else []
        return [*(f"{name}," for name in names[:-1]), names[-1], *rest]


def is_constant(tree: FrozenTree, leaf: int) -> bool:
    return tree.leaf_weight is None or not tree.leaf_weight[leaf].any()


def _leaf_shares(tree: FrozenTree, rows: np.ndarray | None) -> np.ndarray:
    """(leaves, classes) in proportion to the rows for which each leaf predicts each class; (leaves, 0) if unknown."""
    is_linear = tree.leaf_weight is not None and tree.leaf_weight.any()
    if kind_of(tree) != "log_softmax" or (is_linear and rows is None):
        return np.zeros((tree.n_leaves, 0))
    shares = np.zeros(tree.leaf_bias.shape)
    if is_linear:
        leaves = tree.leaf_index(rows)
        np.add.at(shares, (leaves, tree.predict(rows).argmax(axis=1)), leaves >= 0)
        return np.where(shares >= _STRAY * shares.max(axis=1, keepdims=True), shares, 0)
    leaves = np.arange(tree.n_leaves)
    likeliest = leaf_outputs(tree, tree.leaf_bias, leaves).argmax(axis=1)
    shares[leaves, likeliest] = 1 if tree.leaf_share is None else tree.leaf_share + _NO_ROWS
    return shares
