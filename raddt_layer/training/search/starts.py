"""Trees to start gradient descent from, and their annealing. The three kinds of start differ in how they cut.

- "greedy" takes the best cut as CART does, along a column or the least-squares direction.
- "guided" cuts at the median, along the least-squares direction plus noise.
- "random" cuts at the median along any direction.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...kernels.fitting.cuts import sorted_cuts
from ...kernels.layout import MIN_GAP
from ...trees.leaf_fits import TINY
from ...trees.nodes import Dataset, Node, Split
from ...trees.problem import Problem
from ...trees.search import Check, Subtree
from ...trees.splits import Splits, widen
from ..descent.descent import BATCH_SIZE, Coordinates, MemoryDescent, Stage

# Starts are numbered. Number 0 is greedy, and the others take these kinds in turn.
_KINDS = ("guided", "random")
_FIRST_ALPHAS = (4.0, 2.0, 8.0)  # starts differ in these too: some problems want smoothing, others are erased by it
N_DIFFERENT_STARTS = len(_KINDS) * len(_FIRST_ALPHAS)
_LAST_ALPHA = 128.0

_MAX_DESCENT_ROWS = 50_000  # gradient descent sees at most these; exact losses are on all rows
_GREEDY_ROWS = 4000  # a greedy cut sorts the rows along every direction, so it is chosen on a sample
_GUIDED_NOISE = 0.3  # its length beside that of the least-squares direction: more makes starts more varied, and worse
_RIDGE = 1e-3  # relative to a column's mean sum of squares: settles collinear columns, and nodes with few rows


class Annealing(NamedTuple):
    """Gradient descent on one subtree's rows. A *start* is a tree in its `coordinates`."""

    coordinates: Coordinates
    rng: np.random.Generator
    check: Check

    @classmethod
    def of(cls, subtree: Subtree) -> "Annealing":
        """Where the subtree has many rows, each call draws a new sample."""
        return cls(Coordinates(subtree.problem.sample(_MAX_DESCENT_ROWS, subtree.rng)), subtree.rng, subtree.check)

    def start(self, index: int, depth: int, margins: str | None) -> Splits:
        """Start number `index`."""
        problem = self.coordinates.problem
        kind = "greedy" if index == 0 else _KINDS[(index - 1) % len(_KINDS)]
        start = self.extended(Splits.leaf(len(self.coordinates.center)), depth, kind)
        if margins != "svm" or problem.sparse:  # thresholds are at midpoints already
            return start
        return widen(start, problem.x, start.route(problem.x), "svm")

    def extended(self, splits: Splits, depth: int, kind: str) -> Splits:
        """A tree as a start, with its leaves split until `depth`, or until their targets agree."""
        problem, axes, rng = self.coordinates.problem, self.coordinates.axes, self.rng

        def cut(leaf: Node, _depth: int) -> Split | None:
            if leaf.has_one_target():
                return None
            own = problem if len(leaf.rows) == len(problem) else problem.subset(leaf.rows)
            return _greedy_cut(own.sample(_GREEDY_ROWS, rng), axes) if kind == "greedy" else _median_cut(own, kind, rng)

        data = Dataset(problem, keeps_shape=True)  # descent may bring rows to an empty leaf
        root = Node.from_splits(self.coordinates.inward(splits), data)
        root.extend(depth, cut)
        return root.to_splits()

    def stages(
        self, start: Splits, alphas: Sequence[float], steps: int, batch_size: int = BATCH_SIZE
    ) -> Iterator[tuple[Splits, Stage]]:
        """One of so many steps at each α. The tree after each is in the original coordinates."""
        descent = MemoryDescent(self.coordinates, start, self.rng, self.check)
        for stage in descent.stages(alphas, steps, batch_size):
            yield self.coordinates.outward(descent.splits), stage


def usual_alphas(index: int, n_stages: int) -> list[float]:
    """The geometric rise of α for start number `index`."""
    first = _FIRST_ALPHAS[index % len(_FIRST_ALPHAS)]
    return np.geomspace(first, _LAST_ALPHA, n_stages).tolist()


def _greedy_cut(problem: Problem, axes: np.ndarray) -> Split | None:
    """`axes` are the directions of the original columns. None if the rows differ along no direction."""
    directions = axes if problem.sparse else np.vstack([axes, _least_squares_direction(problem, None)])
    gains, thresholds = sorted_cuts(directions @ problem.x.T, problem.y, problem.weight)
    best = gains.argmax()
    return Split(directions[best], thresholds[best]) if gains[best] >= 0 else None


def _median_cut(problem: Problem, kind: str, rng: np.random.Generator) -> Split | None:
    """Midway through the gap between rows that is nearest to the median. None if there is no gap."""
    direction = rng.normal(size=problem.n_features) / problem.n_features**0.5  # of about unit length
    if kind == "guided":
        direction = _GUIDED_NOISE * direction + _least_squares_direction(problem, rng)
    values = np.sort(problem.x @ direction)
    gaps = np.flatnonzero(np.diff(values) > MIN_GAP)  # gap i lies between values i and i + 1
    if len(gaps) == 0:
        return None
    middle = len(values) / 2 - 1
    gap = gaps[np.abs(gaps - middle).argmin()]
    return Split(direction, (values[gap] + values[gap + 1]) / 2)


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
    if rng is None or n_outputs == 1:
        _, mixes = np.linalg.eigh(cross.T @ slopes)  # in rising order of the variance that the fit explains
        direction = slopes @ mixes[:, -1]
    else:
        direction = slopes @ rng.normal(size=n_outputs)
    return direction / max(float(np.linalg.norm(direction)), TINY)
