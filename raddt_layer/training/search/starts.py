"""Trees to start gradient descent from."""

import numpy as np

from ..data.problem import Problem
from ..data.splits import Node, Split

_GREEDY_ROWS = 4000


def grow(problem: Problem, depth: int, kind: str, rng: np.random.Generator, axes: np.ndarray | None = None) -> Node:
    """Split the rows top-down, until `depth` or until they agree.

    "greedy" takes the best cut as CART does, along the columns of `axes` or the least-squares direction. "guided" cuts
    at the median along that direction plus noise, and "random" along any direction.
    """
    if depth == 0 or len(problem) < 2 or (problem.y == problem.y[0]).all():
        return Node()
    plane = _greedy(problem.sample(_GREEDY_ROWS, rng), axes) if kind == "greedy" else _median(problem, kind, rng)
    if plane is None:
        return Node()
    return extend(Node(Split(*plane, Node(), Node())), problem, depth, rng, axes, kind)


def extend(
    node: Node, problem: Problem, depth: int, rng: np.random.Generator, axes: np.ndarray | None, kind: str = "greedy"
) -> Node:
    """The same tree, with its leaves grown on to `depth`."""
    if node.split is None:
        return grow(problem, depth, kind, rng, axes)
    if depth <= 1:
        return node
    sides = zip((node.split.left, node.split.right), problem.sides(node.split), strict=True)
    left, right = (extend(child, side, depth - 1, rng, axes, kind) for child, side in sides)
    return Node(node.split._replace(left=left, right=right))


def _regression_direction(problem: Problem, rng: np.random.Generator | None) -> np.ndarray:
    """The unit direction in which the target changes most; for many outputs, given `rng`, a random mix of them."""
    x = problem.x - problem.weight @ problem.x / problem.weight.sum()
    weighted = x.T * problem.weight
    cross, ridge = weighted @ problem.y, 1e-3 * np.vdot(weighted.T, x) / x.shape[1] + 1e-12
    if len(x) >= x.shape[1]:
        slopes = np.linalg.solve(weighted @ x + ridge * np.eye(x.shape[1]), cross)
    else:  # the same, by the smaller system
        slopes = weighted @ np.linalg.solve(x @ weighted + ridge * np.eye(len(x)), problem.y)
    if slopes.shape[1] == 1:
        direction = slopes[:, 0]
    else:
        direction = slopes @ (
            np.linalg.eigh(cross.T @ slopes)[1][:, -1] if rng is None else rng.normal(size=slopes.shape[1])
        )
    return direction / max(float(np.linalg.norm(direction)), 1e-300)


def _greedy(problem: Problem, axes: np.ndarray | None) -> tuple[np.ndarray, float] | None:
    from ...kernels.cuts import best_cuts

    directions = np.eye(problem.n_features) if axes is None else axes
    if not problem.sparse:
        directions = np.vstack([directions, _regression_direction(problem, None)])
    gains, thresholds = best_cuts(directions @ problem.x.T, problem.y, problem.weight)
    best = gains.argmax()
    return (directions[best], thresholds[best]) if gains[best] >= 0 else None


def _median(problem: Problem, kind: str, rng: np.random.Generator) -> tuple[np.ndarray, float] | None:
    direction = rng.normal(size=problem.n_features) / problem.n_features**0.5
    if kind == "guided":
        direction = 0.3 * direction + _regression_direction(problem, rng)
    values = np.sort(problem.x @ direction)
    gaps = np.flatnonzero(np.diff(values) > 1e-9)
    if len(gaps) == 0:
        return None
    gap = gaps[np.abs(gaps - (len(values) / 2 - 1)).argmin()]
    return direction, (values[gap] + values[gap + 1]) / 2
