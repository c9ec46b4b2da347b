"""Moving splits away from their nearest rows, without changing any row's leaf."""

import numpy as np

from .. import topology

_ROUNDINGS_PER_GAP = 4  # each half of a gap must hold the rounding of a row's projection and that of the threshold
_NEAREST_ROWS = 2000  # on each side. The others seldom bound the margin, and the result is checked on all rows.
_BALANCE = 1e3  # the weight that makes a least-squares equation hold almost exactly
_SOLVER_PASSES = 10  # iterations, for each row and column of the system


def widen(
    children: np.ndarray,
    weight: np.ndarray,
    threshold: np.ndarray,
    x: np.ndarray,
    leaf: np.ndarray,
    method: str = "midpoint",
    precision: float = 1e-12,
    allowed: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """New float64 weights (splits, features) and thresholds (splits,), with each split midway between its two sides.

    The method "svm" also turns each split to the direction with the widest gap. A split moves only if every row of `x`
    then keeps its `leaf` (rows,), even when the numbers are rounded to the relative `precision`. It turns only
    within the features that `allowed` (splits, features) marks.
    """
    weight = weight.astype(np.float64)
    threshold = threshold.astype(np.float64)
    rows = topology.rows_by_node(children, leaf)
    largest_x = np.abs(x).max(axis=0)
    for split, (left, right) in enumerate(children.tolist()):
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
                direction = turned
                low = turned_low
                high = turned_high
        rounding = precision * (np.abs(direction) @ largest_x)
        if high - low > _ROUNDINGS_PER_GAP * rounding:
            weight[split] = direction
            threshold[split] = (low + high) / 2
    return weight, threshold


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
    wanted = np.zeros(len(system))
    wanted[-1] = 1
    try:
        coefficients, _ = nnls(system, wanted, maxiter=_SOLVER_PASSES * sum(system.shape))
    except RuntimeError:  # no convergence
        return current
    direction = signed_points @ coefficients
    length = np.linalg.norm(direction)
    return direction * (np.linalg.norm(current) / length) if length > 0 else current
