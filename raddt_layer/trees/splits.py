"""A tree's splits as arrays, for the kernels, and the widening of their margins. Leaves follow from the rows."""

from typing import NamedTuple

import numpy as np

from .. import topology

_ROUNDINGS_PER_GAP = 4  # each half of a gap must hold the rounding of a row's projection and that of the threshold
_NEAREST_ROWS = 2000  # on each side. The others seldom bound the margin, and the result is checked on all rows.
_BALANCE = 1e3  # the weight that makes a least-squares equation hold almost exactly
_SOLVER_PASSES = 10  # iterations, for each row and column of the system


class Splits(NamedTuple):
    """A row goes right at split j if weight[j] · x > threshold[j]. Nodes are numbered as `topology` says."""

    children: np.ndarray  # (splits, 2): the left and the right node
    weight: np.ndarray  # (splits, features)
    threshold: np.ndarray  # (splits,)

    @classmethod
    def leaf(cls, n_features: int) -> "Splits":
        """The tree without splits."""
        return cls(np.zeros((0, 2), np.int64), np.zeros((0, n_features)), np.zeros(0))

    @property
    def n_splits(self) -> int:
        return len(self.children)

    @property
    def n_leaves(self) -> int:
        return len(self.children) + 1

    @property
    def depth(self) -> int:
        return len(topology.levels(self.children))

    def route(self, x: np.ndarray) -> np.ndarray:
        """(rows,): the leaf that each row reaches."""
        from ..kernels import hard

        return hard.leaf_index(x, self.children, self.weight, self.threshold)

    def cut(self, leaves: np.ndarray, weight: np.ndarray, threshold: np.ndarray) -> "Splits":
        """The tree in which the leaves of this mask have become the given splits, with two new leaves each."""
        n_old, n_new = self.n_splits, len(threshold)

        # Number the nodes in this order: old splits, new splits, old leaves, new leaves. A leaf that is cut becomes the
        # left child of the split that takes its place.
        leaf_numbers = n_old + n_new + np.arange(self.n_leaves)
        new_children = np.column_stack([leaf_numbers[leaves], leaf_numbers[-1] + 1 + np.arange(n_new)])
        leaf_numbers[leaves] = n_old + np.arange(n_new)
        old_children = np.append(np.arange(n_old), leaf_numbers)[self.children]
        children, former_nodes = topology.renumber(np.vstack([old_children, new_children]))
        order = former_nodes[: len(children)]
        return Splits(children, np.vstack([self.weight, weight])[order], np.append(self.threshold, threshold)[order])

    def keep(self, leaves: np.ndarray) -> "Splits":
        """The tree with only the leaves of this mask. A split that loses one side is replaced by the other."""
        if leaves.all():
            return self
        children, former_nodes = topology.renumber(self.children, leaves)
        remaining = former_nodes[: len(children)]
        return Splits(children, self.weight[remaining], self.threshold[remaining])


def widen(
    splits: Splits,
    x: np.ndarray,
    leaf: np.ndarray,
    method: str = "midpoint",
    precision: float = 1e-12,
    allowed: np.ndarray | None = None,
) -> Splits:
    """The tree in float64, with each split midway between its two sides.

    The method "svm" also turns each split to the direction with the widest gap. A split moves only if every row of `x`
    then keeps its `leaf` (rows,), even when the numbers are rounded to the relative `precision`. It turns only
    within the features that `allowed` (splits, features) marks.
    """
    weight = splits.weight.astype(np.float64)
    threshold = splits.threshold.astype(np.float64)
    rows = topology.rows_by_node(splits.children, leaf)
    largest_x = np.abs(x).max(axis=0)
    for split, (left, right) in enumerate(splits.children.tolist()):
        if len(rows[left]) == 0 or len(rows[right]) == 0:
            continue
        below = x[rows[left]]
        above = x[rows[right]]
        direction = weight[split]
        low, high = _gap(below, above, direction)
        if method == "svm":
            columns = slice(None) if allowed is None else allowed[split]
            turned = np.zeros_like(direction)
            turned[columns] = _max_margin(below[:, columns], above[:, columns], direction[columns])
            turned_low, turned_high = _gap(below, above, turned)
            if turned_high - turned_low > high - low:
                direction, low, high = turned, turned_low, turned_high
        rounding = precision * (np.abs(direction) @ largest_x)
        if high - low > _ROUNDINGS_PER_GAP * rounding:
            weight[split] = direction
            threshold[split] = (low + high) / 2
    return Splits(splits.children, weight, threshold)


def _gap(below: np.ndarray, above: np.ndarray, direction: np.ndarray) -> tuple[float, float]:
    """Where, along the direction, the rows below end and the rows above begin."""
    return (below @ direction).max(), (above @ direction).min()


def _max_margin(below: np.ndarray, above: np.ndarray, current: np.ndarray) -> np.ndarray:
    """The direction between the nearest points of the two sides' convex hulls, with the norm of `current`."""
    from scipy.optimize import nnls

    below = below[np.argsort(-below @ current)[:_NEAREST_ROWS]]
    above = above[np.argsort(above @ current)[:_NEAREST_ROWS]]
    points = np.concatenate([below, above])
    points = points - points.mean(axis=0)
    points /= np.abs(points).max()
    sign = np.repeat([-1, 1], [len(below), len(above)])
    signed_points = sign * points.T

    # We want non-negative coefficients that make `signed_points @ coefficients` short and sum to 1 on each side. One
    # more equation makes the two sums equal. The last only fixes their scale, which does not change the direction.
    system = np.vstack([signed_points, _BALANCE * sign, np.ones(len(points))])
    wanted = np.append(np.zeros(len(system) - 1), 1)
    try:
        coefficients, _ = nnls(system, wanted, maxiter=_SOLVER_PASSES * sum(system.shape))
    except RuntimeError:  # no convergence
        return current
    direction = signed_points @ coefficients
    length = np.linalg.norm(direction)
    return direction * (np.linalg.norm(current) / length) if length > 0 else current
