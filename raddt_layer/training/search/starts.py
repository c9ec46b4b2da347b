"""Trees to start gradient descent from. There are three kinds, which differ in how they choose a split.

- "greedy" takes the best cut as CART does, along a column or the least-squares direction.
- "guided" cuts at the median, along the least-squares direction plus noise.
- "random" cuts at the median along any direction.
"""

import numpy as np

from ..data.problem import Problem
from ..data.splits import Node, Split

_GREEDY_ROWS = 4000  # a greedy cut sorts the rows along every direction, so it is chosen on a sample
_GUIDED_NOISE = 0.3  # its length beside that of the least-squares direction: more makes starts more varied, and worse
_RIDGE = 1e-3  # relative to a column's mean sum of squares: settles collinear columns, and nodes with few rows

Plane = tuple[np.ndarray, float]  # a split's weights and threshold


def grow(problem: Problem, depth: int, kind: str, rng: np.random.Generator, axes: np.ndarray | None = None) -> Node:
    """Split the rows top-down, until `depth` or until their targets agree.

    For rows in `Coordinates`, `axes` gives the original columns, along which a greedy tree cuts.
    """
    if depth == 0 or len(problem) < 2 or has_one_target(problem):
        return Node()
    if kind == "greedy":
        plane = _greedy_cut(problem.sample(_GREEDY_ROWS, rng), axes)
    else:
        plane = _median_cut(problem, kind, rng)
    if plane is None:
        return Node()
    weight, threshold = plane
    stump = Node(Split(weight, threshold, Node(), Node()))
    return extend(stump, problem, depth, kind, rng, axes)


def extend(
    node: Node, problem: Problem, depth: int, kind: str, rng: np.random.Generator, axes: np.ndarray | None
) -> Node:
    """The same tree, with its leaves grown on to `depth`."""
    if node.split is None:
        return grow(problem, depth, kind, rng, axes)
    if depth <= 1:
        return node
    left_rows, right_rows = problem.sides(node.split)
    left = extend(node.split.left, left_rows, depth - 1, kind, rng, axes)
    right = extend(node.split.right, right_rows, depth - 1, kind, rng, axes)
    return Node(node.split._replace(left=left, right=right))


def has_one_target(problem: Problem) -> bool:
    """Whether all rows agree, so that no split can help."""
    return bool((problem.y == problem.y[0]).all())


def _greedy_cut(problem: Problem, axes: np.ndarray | None) -> Plane | None:
    """None if the rows differ along no direction."""
    from ...kernels.fitting.cuts import best_cuts

    directions = np.eye(problem.n_features) if axes is None else axes
    if not problem.sparse:
        directions = np.vstack([directions, _least_squares_direction(problem, None)])
    gains, thresholds = best_cuts(directions @ problem.x.T, problem.y, problem.weight)
    best = gains.argmax()
    return (directions[best], thresholds[best]) if gains[best] >= 0 else None


def _median_cut(problem: Problem, kind: str, rng: np.random.Generator) -> Plane | None:
    """Midway through the gap between rows that is nearest to the median. None if there is no gap."""
    from ...kernels.fitting.cuts import MIN_GAP

    direction = rng.normal(size=problem.n_features) / problem.n_features**0.5  # of about unit length
    if kind == "guided":
        direction = _GUIDED_NOISE * direction + _least_squares_direction(problem, rng)
    values = np.sort(problem.x @ direction)
    gaps = np.flatnonzero(np.diff(values) > MIN_GAP)  # gap i lies between values i and i + 1
    if len(gaps) == 0:
        return None
    middle = len(values) / 2 - 1
    gap = gaps[np.abs(gaps - middle).argmin()]
    return direction, (values[gap] + values[gap + 1]) / 2


def _least_squares_direction(problem: Problem, rng: np.random.Generator | None) -> np.ndarray:
    """The unit direction in which the target changes most.

    Several outputs are mixed into one: at random if `rng` is given, and else into the mix that is fitted best.
    """
    x = problem.x - problem.weight @ problem.x / problem.weight.sum()
    n_rows, n_features = x.shape
    weighted = x.T * problem.weight  # (features, rows)
    cross = weighted @ problem.y
    ridge = _RIDGE * np.vdot(weighted.T, x) / n_features + 1e-12
    if n_rows >= n_features:
        slopes = np.linalg.solve(weighted @ x + ridge * np.eye(n_features), cross)
    else:  # the same, by the smaller system
        slopes = weighted @ np.linalg.solve(x @ weighted + ridge * np.eye(n_rows), problem.y)

    n_outputs = slopes.shape[1]
    if n_outputs == 1:
        direction = slopes[:, 0]
    elif rng is None:
        _, mixes = np.linalg.eigh(cross.T @ slopes)  # in rising order of the variance that the fit explains
        direction = slopes @ mixes[:, -1]
    else:
        direction = slopes @ rng.normal(size=n_outputs)
    return direction / max(float(np.linalg.norm(direction)), 1e-300)
