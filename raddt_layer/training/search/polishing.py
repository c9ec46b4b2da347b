"""Exact improvement of one split, with the subtrees under it held fixed (as in TAO and OC1)."""

import numpy as np

from ..data.problem import Problem
from ..data.splits import Node, Split
from ..descent.coordinates import Coordinates

_LINES = 30  # each costs a pass over the rows, and gains less than the one before
_NEAR_ROWS = 512  # a line search sorts only the rows nearest to the plane, which a small step carries across first
_MIN_INTERVAL = 1e-9  # crossings that are closer than this count as one
_MIN_MARGIN = 1e-11  # a row that is closer to the plane could change sides by rounding


def polish(split: Split, problem: Problem, coordinates: Coordinates, rng: np.random.Generator) -> Split:
    """Move the plane along random lines, each time to the point at which its rows' summed loss is least."""
    cost_of_right = _cost_of_going_right(split, problem)
    turns, shifts = _random_lines(split, problem, coordinates, rng)
    weight = split.weight
    threshold = split.threshold
    margin = problem.x @ weight - threshold
    for turn, shift in zip(turns, shifts, strict=True):
        slope = problem.x @ turn - shift
        step = _best_step(margin, slope, cost_of_right)
        moved = margin + step * slope
        is_better = cost_of_right @ (moved > 0) < cost_of_right @ (margin > 0)
        if is_better and np.abs(moved).min() > _MIN_MARGIN:
            margin = moved
            weight = weight + step * turn
            threshold = threshold + step * shift
    return split._replace(weight=weight, threshold=threshold)


def _cost_of_going_right(split: Split, problem: Problem) -> np.ndarray:
    """(rows,): each row's loss in the right subtree, less its loss in the left one."""
    whole = Node(split).flatten(problem.n_features)
    fits = problem.fit_leaves(whole, whole.route(problem.x))
    left = split.left.flatten(problem.n_features)
    right = split.right.flatten(problem.n_features)
    left_leaf = left.route(problem.x)
    right_leaf = right.route(problem.x) + len(left.children) + 1  # the left subtree's leaves are numbered first
    return problem.row_losses(problem.values(fits, right_leaf)) - problem.row_losses(problem.values(fits, left_leaf))


def _random_lines(
    split: Split, problem: Problem, coordinates: Coordinates, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The change per unit step of the weights, (lines, features), and of the threshold, (lines,).

    They are drawn in `coordinates`, in which no direction is favoured. The first line moves only the threshold.
    """
    turns = rng.normal(size=(_LINES, coordinates.basis.shape[1])) @ coordinates.basis.T
    if problem.sparse:
        turns[:, split.weight == 0] = 0
    turns[0] = 0
    shifts = rng.normal(size=_LINES) + turns @ coordinates.center
    return turns, shifts


def _best_step(margin: np.ndarray, slope: np.ndarray, cost_of_right: np.ndarray) -> float:
    """The step of least cost for the rows near the plane, if the margins become `margin + step · slope`.

    The cost changes only where a row crosses the plane, so the result lies midway between two such crossings.
    """
    near = np.argpartition(np.abs(margin), min(len(margin), _NEAR_ROWS) - 1)[:_NEAR_ROWS]
    crossings = -margin[near] / np.where(slope[near] == 0, 1e-12, slope[near])
    cost_of_crossing = cost_of_right[near] * np.sign(slope[near])
    order = np.argsort(crossings)
    crossings = crossings[order]
    costs = np.cumsum(cost_of_crossing[order])[:-1]  # between each crossing and the next, up to a constant
    best = np.where(np.diff(crossings) > _MIN_INTERVAL, costs, np.inf).argmin()
    return crossings[best : best + 2].mean()
