"""Trees for one input: their rows, their clipped affine leaves, and their pruning to a size."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raddt_layer import FrozenTree

EXACT = 1e-7  # of the input range: errors below this are rounding

_RIDGE = 1e-4


class Sheet(NamedTuple):
    """Labelled states in units of the sample box's half-widths, and one input in units of its range."""

    x: np.ndarray  # (rows, states + 1), ending in 1
    u: np.ndarray
    low: np.ndarray  # the controller clips to these
    high: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Sheet":
        return Sheet(self.x[rows], self.u[rows], self.low[rows], self.high[rows])

    def errors(self, laws: np.ndarray) -> np.ndarray:
        """After clipping: (rows,) for one law, or (laws, rows)."""
        return np.minimum(np.maximum(laws @ self.x.T, self.low), self.high) - self.u

    def hidden(self, values: np.ndarray) -> np.ndarray:
        """Where both the label and the value are at or beyond one limit, so that clipping hides the error."""
        return (np.minimum(self.u + EXACT, values) >= self.high) | (np.maximum(self.u - EXACT, values) <= self.low)

    def fit(self, guesses: np.ndarray, subsets: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """For each of the `subsets` (subsets, rows), or for all rows: the least squared error after clipping, and its
        law. Gauss-Newton, from the best of the `guesses`."""
        if subsets is None:
            guesses = guesses[np.square(self.take(slice(2000)).errors(guesses)).sum(axis=1).argmin(keepdims=True)]
            subsets = np.ones((1, len(self.u)), bool)
        errors = subsets @ np.square(self.errors(guesses)).T
        least, best = errors.min(axis=1), guesses[errors.argmin(axis=1)]
        laws, ridge = best.copy(), _RIDGE * np.eye(self.x.shape[1])
        for _ in range(3 * (least.max() > EXACT**2 * len(self.u))):
            values = laws @ self.x.T
            seen = self.x.T * (subsets & ~self.hidden(values))[:, None]
            laws += np.linalg.solve(seen @ self.x + ridge, seen @ (self.u - values)[..., None])[..., 0]
            error = (subsets * np.square(self.errors(laws))).sum(axis=1)
            best[error < least], least = laws[error < least], np.minimum(least, error)
        return least, best

    def leaf(self, guesses: np.ndarray) -> "Node":
        errors, laws = self.fit(guesses)
        return Node(float(errors[0]), laws[0])


@dataclass
class Node:
    """With a `plane`, rows for which plane @ x > 0 go to the second child."""

    error: float
    law: np.ndarray
    plane: np.ndarray | None = None
    children: tuple[int, int] = (0, 0)


def pruned(nodes: list[Node], max_leaves: int) -> FrozenTree:
    """The subtree of least error plus a price per leaf, at the lowest price that keeps the limit. Parents come first
    in `nodes`."""
    prices = np.geomspace(10 * EXACT**2, max(2 * nodes[0].error, 1), 400)
    costs, sizes = np.add.outer([node.error for node in nodes], prices), np.ones((len(nodes), len(prices)), int)
    for i, node in reversed(list(enumerate(nodes))):
        if node.plane is not None:
            left, right = node.children
            better = costs[left] + costs[right] < costs[i]
            costs[i, better], sizes[i, better] = (
                (costs[left] + costs[right])[better],
                (sizes[left] + sizes[right])[better],
            )
    size, kept = sizes[:, (sizes[0] <= max_leaves).argmax()], [0]
    for i in kept:  # grows as it goes
        kept += nodes[i].children if size[i] > 1 else ()
    splits, leaves = [i for i in kept if size[i] > 1], [i for i in kept if size[i] == 1]
    number = {i: k for k, i in enumerate(splits + leaves)}
    laws = np.array([nodes[i].law for i in leaves])
    planes = np.array([nodes[i].plane for i in splits]).reshape(-1, laws.shape[1])
    children = np.array([[number[child] for child in nodes[i].children] for i in splits]).reshape(-1, 2).T
    # Rounding leaves traces where an exact law has zeros; without them the tables can be stored sparsely.
    planes, laws = planes / np.abs(planes).max(axis=1, keepdims=True), laws * (np.abs(laws) > 1e-10)
    planes *= np.abs(planes) > 1e-10
    return FrozenTree.from_nodes(
        children[0], children[1], planes[:, :-1], -planes[:, -1], laws[:, -1:], laws[:, None, :-1]
    )
