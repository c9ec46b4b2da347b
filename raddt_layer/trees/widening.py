"""Moving splits away from their nearest rows, without changing any row's leaf."""

import numpy as np

from .. import topology


def widen(
    children: np.ndarray,
    weight: np.ndarray,
    threshold: np.ndarray,
    x: np.ndarray,
    leaf: np.ndarray,
    method: str = "midpoint",
    precision: float = 1e-12,
) -> tuple[np.ndarray, np.ndarray]:
    """New float64 weights and thresholds, which keep each row's `leaf` even if rounded to the relative `precision`."""
    weight, threshold = weight.astype(np.float64), threshold.astype(np.float64)
    rows, extent = topology.rows_by_node(children, leaf), np.abs(x).max(axis=0)
    for split, (left, right) in enumerate(children.tolist()):
        if len(rows[left]) == 0 or len(rows[right]) == 0:
            continue
        below, above = x[rows[left]], x[rows[right]]
        planes = [weight[split]] + ([_max_margin(below, above, weight[split])] if method == "svm" else [])
        edges = [((below @ plane).max(), (above @ plane).min()) for plane in planes]
        (low, high), plane = max(zip(edges, planes, strict=True), key=lambda pair: pair[0][1] - pair[0][0])
        if high - low > 4 * precision * (np.abs(plane) @ extent):
            weight[split], threshold[split] = plane, (low + high) / 2
    return weight, threshold


def _max_margin(below: np.ndarray, above: np.ndarray, current: np.ndarray) -> np.ndarray:
    """The direction between the nearest points of the two sides' convex hulls, with the norm of `current`."""
    from scipy.optimize import nnls

    # The other rows are seldom among the nearest, and the caller checks the result on all of them.
    below, above = below[np.argsort(-below @ current)[:2000]], above[np.argsort(above @ current)[:2000]]
    points = np.concatenate([below, above])
    points = points - points.mean(axis=0)
    points /= np.abs(points).max()
    is_above = np.arange(len(points)) >= len(below)
    signed = np.where(is_above, 1, -1) * points.T
    # The two last rows ask that each side's coefficients sum to 1. The first is weighted to make the sums equal; the
    # second only fixes their scale, which does not change the direction.
    system = np.vstack([signed, np.where(is_above, 1e3, -1e3), np.ones(len(points))])
    try:
        direction = signed @ nnls(system, np.eye(len(system))[-1], maxiter=10 * sum(system.shape))[0]
    except RuntimeError:  # no convergence
        return current
    length = np.linalg.norm(direction)
    return direction * (np.linalg.norm(current) / length) if length > 0 else current
