"""Ways to propose a better subtree. Each yields candidates on the subtree's rows; the search keeps those that win.

The schedules of α and the numbers of steps were found by trial. A low first α lets splits move far, and forgets more of
the tree that it starts from. More stages and steps give a lower loss, and take longer.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...trees.widening import widen
from ..data.problem import Problem
from ..data.splits import Node, Splits
from ..descent.annealing import BATCH_SIZE, MemoryDescent
from ..descent.coordinates import Coordinates
from .polishing import polish
from .starts import extend, grow

JOINT_LEVELS = 4  # the most levels that are trained together from scratch; deeper trees grow one level at a time

# Starts are numbered. Number 0 is greedy, and the others take these kinds in turn.
_KINDS = ("guided", "random")
_FIRST_ALPHAS = (4.0, 2.0, 8.0)  # starts differ in these too: some problems want smoothing, others are erased by it
_N_DIFFERENT_STARTS = len(_KINDS) * len(_FIRST_ALPHAS)
_LAST_ALPHA = 128.0

RESUME_ALPHAS = (8.0, 32.0, _LAST_ALPHA)
_REGROW_ALPHAS = (5.0, 25.0, _LAST_ALPHA)
_REGROW_STAGES = 4  # of a new subtree
_DEEPEN_ALPHAS = (3.0, 12.0, 50.0)
_TUNE_ALPHAS = (32.0, 256.0)
_TUNE_BATCH_SIZE = 1024  # at high α, few rows of a minibatch are near enough to a split to give it a gradient

# A stage takes so many steps times the square root of the subtree's rows, within bounds.
_STEPS_PER_ROOT_OF_ROWS = 4
_MIN_STEPS = 30
_MAX_STEPS = 300

_MAX_DESCENT_ROWS = 50_000  # gradient descent sees at most these; exact losses are on all rows
_MIN_ROWS = 16  # for fewer, a greedy subtree does as well
_MIN_ROWS_TO_DEEPEN = 4 * _MIN_ROWS


class Subtree(NamedTuple):
    """A node of the tree, the rows that reach it, and the most levels of splits that it may have."""

    node: Node
    problem: Problem
    depth: int
    rng: np.random.Generator

    @property
    def splits(self) -> Splits:
        return self.node.flatten(self.problem.n_features)

    def adopt(self, splits: Splits) -> None:
        """Put these splits in its place in the tree, without the leaves that no row reaches."""
        self.node.split = splits.occupied(self.problem.x).nest().split

    def coordinates(self) -> Coordinates:
        """Its rows as gradient descent is to see them. Where there are many, each call draws a new sample."""
        return Coordinates(self.problem.sample(_MAX_DESCENT_ROWS, self.rng))

    def children(self) -> list["Subtree"]:
        """Each has a generator of its own, so that results do not depend on the order of the threads."""
        split = self.node.split
        if split is None:
            return []
        sides = zip((split.left, split.right), self.problem.sides(split), self.rng.spawn(2), strict=True)
        return [Subtree(node, problem, self.depth - 1, rng) for node, problem, rng in sides]


class Stage(NamedTuple):
    """The tree after a stage of annealing, in the original coordinates. Before the first, both numbers are NaN."""

    alpha: float
    soft_loss: float
    splits: Splits


class Schedule(NamedTuple):
    """How to anneal."""

    alphas: Sequence[float]  # one for each stage
    steps: int  # in each stage
    batch_size: int = BATCH_SIZE


def usual_alphas(index: int, n_stages: int) -> list[float]:
    """The geometric rise of α for start number `index`."""
    first = _FIRST_ALPHAS[index % len(_FIRST_ALPHAS)]
    return np.geomspace(first, _LAST_ALPHA, n_stages).tolist()


@dataclass(frozen=True)
class Moves:
    """`margins` and `effort` are the arguments of `fit_tree`. `check` raises when the fit is to stop."""

    margins: str | None
    effort: float
    check: Callable[[], None]

    def fresh(
        self, coordinates: Coordinates, depth: int, index: int, schedule: Schedule, rng: np.random.Generator
    ) -> Iterator[Stage]:
        """Start number `index` as it is grown, and the stages of annealing it."""
        start = self._grow(coordinates, depth, index, rng)
        yield Stage(math.nan, math.nan, coordinates.outward(start))
        yield from self._anneal(coordinates, start, schedule, rng)

    def resumed(
        self, coordinates: Coordinates, depth: int, init: Splits, schedule: Schedule, rng: np.random.Generator
    ) -> Iterator[Stage]:
        """A given tree as it is, and the stages of annealing it again, grown on to `depth`."""
        yield Stage(math.nan, math.nan, init)
        start = _extended(init, coordinates, depth, "greedy", rng)
        yield from self._anneal(coordinates, start, schedule, rng)

    def regrow(self, subtree: Subtree) -> Iterator[Splits]:
        """The subtree grown on to `JOINT_LEVELS` and annealed again; and new ones. Dead subtrees come back to life."""
        current = subtree.splits
        depth = min(subtree.depth, JOINT_LEVELS)
        if current.depth > depth:
            return
        rng = subtree.rng
        coordinates = subtree.coordinates()
        if len(coordinates.problem) < _MIN_ROWS:
            yield coordinates.outward(self._grow(coordinates, depth, 0, rng))
            return

        steps = self._steps(subtree)
        n_new = round(self.effort)
        if len(current.children):
            start = _extended(current, coordinates, depth, "greedy", rng)
            yield coordinates.outward(start)
            yield from _last_two(self._anneal(coordinates, start, Schedule(_REGROW_ALPHAS, steps), rng))
        else:
            n_new = max(n_new, 1)
        for index in rng.integers(_N_DIFFERENT_STARTS, size=n_new).tolist():
            schedule = Schedule(usual_alphas(index, _REGROW_STAGES), steps)
            yield from _last_two(self.fresh(coordinates, depth, index, schedule, rng))

    def deepen(self, subtree: Subtree) -> Iterator[Splits]:
        """The cheap part of `regrow`: the subtree grown on to `JOINT_LEVELS`, and annealed briefly."""
        current = subtree.splits
        depth = min(subtree.depth, JOINT_LEVELS)
        if current.depth >= depth or len(subtree.problem) < _MIN_ROWS_TO_DEEPEN:
            return
        coordinates = subtree.coordinates()
        start = _extended(current, coordinates, depth, "guided", subtree.rng)
        schedule = Schedule(_DEEPEN_ALPHAS, self._steps(subtree) // 2)
        *_, last = self._anneal(coordinates, start, schedule, subtree.rng)
        yield last.splits

    def tune(self, subtree: Subtree, alphas: Sequence[float] = _TUNE_ALPHAS) -> Iterator[Splits]:
        """The whole subtree, annealed again at high α in its own rows' coordinates."""
        if subtree.node.split is None or len(subtree.problem) < _MIN_ROWS:
            return
        coordinates = subtree.coordinates()
        start = coordinates.inward(subtree.splits)
        schedule = Schedule(alphas, self._steps(subtree), _TUNE_BATCH_SIZE)
        yield from _last_two(self._anneal(coordinates, start, schedule, subtree.rng))

    def polish(self, subtree: Subtree) -> Iterator[Splits]:
        """The subtree with its top split improved by exact line searches."""
        if subtree.node.split is None:
            return
        split = polish(subtree.node.split, subtree.problem, subtree.coordinates(), subtree.rng)
        yield Node(split).flatten(subtree.problem.n_features)

    def _grow(self, coordinates: Coordinates, depth: int, index: int, rng: np.random.Generator) -> Splits:
        """Start number `index`, in `coordinates`."""
        problem = coordinates.problem
        kind = "greedy" if index == 0 else _KINDS[(index - 1) % len(_KINDS)]
        start = grow(problem, depth, kind, rng, coordinates.axes).flatten(problem.n_features)
        if self.margins != "svm" or problem.sparse:  # thresholds are at midpoints already
            return start
        weight, threshold = widen(*start, problem.x, start.route(problem.x), "svm")
        return Splits(start.children, weight, threshold)

    def _anneal(
        self, coordinates: Coordinates, start: Splits, schedule: Schedule, rng: np.random.Generator
    ) -> Iterator[Stage]:
        """`start` is in `coordinates`."""
        descent = MemoryDescent(coordinates, start, rng, self.check)
        for alpha, soft_loss in descent.stages(schedule.alphas, schedule.steps, schedule.batch_size):
            yield Stage(alpha, soft_loss, coordinates.outward(descent.splits))

    def _steps(self, subtree: Subtree) -> int:
        steps = np.clip(_STEPS_PER_ROOT_OF_ROWS * len(subtree.problem) ** 0.5, _MIN_STEPS, _MAX_STEPS)
        return int(steps * max(self.effort, 1) ** 0.5)


def _extended(splits: Splits, coordinates: Coordinates, depth: int, kind: str, rng: np.random.Generator) -> Splits:
    """The tree moved into `coordinates`, with its leaves grown on to `depth`."""
    problem = coordinates.problem
    root = coordinates.inward(splits).nest()
    return extend(root, problem, depth, kind, rng, coordinates.axes).flatten(problem.n_features)


def _last_two(stages: Iterator[Stage]) -> list[Splits]:
    """Earlier stages seldom win, and an exact loss is not free."""
    return [stage.splits for stage in stages][-2:]
