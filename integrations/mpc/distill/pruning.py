"""From the nodes of a grown tree to a `FrozenTree` of limited size."""

import numpy as np

from raddt_layer import FrozenTree
from raddt_layer.trees import stops_by_price

from .fitting import EXACT, Node

_N_PRICES = 400  # of a leaf, that are tried: with more, the tree would come nearer to its limit
_LOWEST_PRICE = 10 * EXACT**2  # a split that gains only rounding is never worth a leaf
_TRACE = 1e-10  # what rounding leaves where an exact law has a zero. True zeros let the C store its tables sparsely


def pruned(nodes: list[Node], max_leaves: int) -> FrozenTree:
    """The subtree of least error plus a price for each leaf, at the lowest price that keeps to `max_leaves`.

    The root is the first of the `nodes`.
    """
    splits = [i for i, node in enumerate(nodes) if node.plane is not None]
    leaves = [i for i, node in enumerate(nodes) if node.plane is None]
    errors = np.array([nodes[i].error for i in splits + leaves])
    highest_price = max(2 * nodes[0].error, 1)  # at which no split pays
    prices = np.geomspace(_LOWEST_PRICE, highest_price, _N_PRICES)
    stops, n_leaves = stops_by_price(_children(nodes, splits, leaves), errors, prices)
    lowest = np.argmax(n_leaves <= max_leaves)
    return _frozen(nodes, {split for split, stop in zip(splits, stops[lowest], strict=True) if not stop})


def _children(nodes: list[Node], splits: list[int], leaves: list[int]) -> np.ndarray:
    """(splits, 2): each split's children, with the nodes numbered anew: first the `splits`, then the `leaves`."""
    numbers = {i: number for number, i in enumerate(splits + leaves)}
    children = [[numbers[child] for child in nodes[i].children] for i in splits]
    return np.array(children, np.int64).reshape(-1, 2)


def _frozen(nodes: list[Node], splitting: set[int]) -> FrozenTree:
    """The tree in which the nodes in `splitting` are splits, and every other node that is reached is a leaf."""
    reached = [0]
    for i in reached:  # breadth first: the list grows as it is read
        if i in splitting:
            reached.extend(nodes[i].children)
    splits = [i for i in reached if i in splitting]
    leaves = [i for i in reached if i not in splitting]

    left, right = _children(nodes, splits, leaves).T
    pieces = _without_traces(np.array([nodes[i].piece for i in leaves]))
    planes = np.array([nodes[i].plane for i in splits]).reshape(-1, pieces.shape[1])
    planes = _without_traces(planes / np.abs(planes).max(axis=1, keepdims=True))
    return FrozenTree.from_nodes(left, right, planes[:, :-1], -planes[:, -1], pieces[:, -1:], pieces[:, None, :-1])


def _without_traces(array: np.ndarray) -> np.ndarray:
    return array * (np.abs(array) > _TRACE)
