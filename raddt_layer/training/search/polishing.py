"""Exact improvement of one split, with the subtrees under it held fixed (as in TAO and OC1)."""

import numpy as np

from ..data.problem import Problem
from ..data.splits import Node, Split
from ..descent.coordinates import Coordinates

_DIRECTIONS = 30
_NEAR_ROWS = 512


def polish(split: Split, problem: Problem, frame: Coordinates, rng: np.random.Generator) -> Split:
    """Move the plane along random lines, each time to the point at which its rows' summed loss is least."""
    x, whole = problem.x, Node(split).flatten(problem.n_features)
    fits = problem.fit_leaves(whole, whole.route(x))
    left, right = (child.flatten(problem.n_features) for child in (split.left, split.right))
    cost_of_right = problem.row_losses(problem.values(fits, right.route(x) + len(left.children) + 1))
    cost_of_right -= problem.row_losses(problem.values(fits, left.route(x)))

    turns = rng.normal(size=(_DIRECTIONS, frame.basis.shape[1])) @ frame.basis.T
    turns *= split.weight != 0 if problem.sparse else 1
    turns[0] = 0  # the threshold alone
    shifts = rng.normal(size=_DIRECTIONS) + turns @ frame.center
    weight, threshold = split.weight, split.threshold
    margin = x @ weight - threshold
    for turn, shift in zip(turns, shifts, strict=True):
        near = np.argpartition(np.abs(margin), min(len(x), _NEAR_ROWS) - 1)[:_NEAR_ROWS]
        slope = x @ turn - shift
        crossings = -margin[near] / np.where(slope[near] == 0, 1e-12, slope[near])
        order = np.argsort(crossings)
        costs = np.cumsum((cost_of_right[near] * np.sign(slope[near]))[order])[:-1]
        best = np.where(np.diff(crossings[order]) > 1e-9, costs, np.inf).argmin()
        step = crossings[order[best : best + 2]].mean()
        moved = margin + step * slope
        if cost_of_right @ (moved > 0) < cost_of_right @ (margin > 0) and np.abs(moved).min() > 1e-11:
            margin, weight, threshold = moved, weight + step * turn, threshold + step * shift
    return split._replace(weight=weight, threshold=threshold)
