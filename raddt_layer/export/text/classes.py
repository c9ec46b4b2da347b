"""Which classes a classifier predicts below each node."""

import numpy as np

from ... import topology
from ...frozen.tree import FrozenTree, constant_outputs
from ..names import is_linear, kind_of, quoted_level
from .wording import Wording, as_class

_STRAY = 0.1  # a linear leaf's class is not named if it gets less than this part of the rows of the commonest
_NO_ROWS = 1e-12  # the share of a constant leaf that no row reached: it still has its class
_MAX_NAME_WIDTH = 30
_MAX_LIST_WIDTH = 80


def class_shares(tree: FrozenTree, rows: np.ndarray | None) -> np.ndarray:
    """(nodes, classes) in proportion to the rows for which each is predicted; all 0 if the tree is no classifier.

    A constant leaf has its likeliest class. A linear leaf may predict any, so only `rows` (rows, features) can tell.
    """
    shares = np.zeros(tree.leaf_bias.shape)
    if kind_of(tree) == "log_softmax" and not is_linear(tree):
        likeliest = constant_outputs(tree).argmax(axis=1)
        shares[np.arange(tree.n_leaves), likeliest] = 1 if tree.leaf_share is None else tree.leaf_share + _NO_ROWS
    elif kind_of(tree) == "log_softmax" and rows is not None:
        leaves = tree.leaf_index(rows)
        np.add.at(shares, (leaves, tree.predict(rows).argmax(axis=1)), leaves >= 0)
        shares[shares < _STRAY * shares.max(axis=1, keepdims=True)] = 0
    return topology.sum_up(tree.children, shares)


def commonest(shares: np.ndarray) -> list[int]:
    """The places that have a share, the largest first."""
    return np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)].tolist()


def classes_below(words: Wording, shares: np.ndarray, node: int) -> list[str]:
    """The pieces of `a, b, c and 7 more`.

    There are none if the split above rules out no class, or for a constant leaf, which states its class itself.
    A linear leaf does not, and so it has them unless they are all the tree's classes.
    """
    below = commonest(shares[node])
    leaf = node - len(words.tree.left)
    wider = words.parents[node] if node > 0 and leaf < 0 else 0
    if not words.choices or len(below) in (0, np.count_nonzero(shares[wider])):
        return []
    if leaf >= 0 and not is_linear(words.tree, leaf):
        return []
    names: list[str] = []
    for name in (words.choices[0][index] for index in below):
        shown = quoted_level(name if len(name) <= _MAX_NAME_WIDTH else f"{name[: _MAX_NAME_WIDTH - 1]}…", True)
        if names and len(", ".join([*names, shown])) > _MAX_LIST_WIDTH:
            break
        names.append(shown)
    names[0] = as_class(names[0])
    rest = [f"and {len(below) - len(names)} more"] if len(names) < len(below) else []
    return [*(f"{name}," for name in names[:-1]), names[-1], *rest]
