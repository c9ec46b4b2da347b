"""Ways to propose a better subtree. Each yields candidates on the task's rows; the search keeps those that win."""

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

HORIZON = 4  # the most levels that are trained together from scratch; deeper trees grow one level at a time

_KINDS = ("guided", "random")
_FIRST_ALPHAS = (4.0, 2.0, 8.0)  # starts differ in these too: some problems want smoothing, others are erased by it
_LAST_ALPHA = 128.0
_FRAME_ROWS = 50_000  # gradient descent sees at most these; exact losses are on all rows
_MIN_ROWS = 16  # for fewer, a greedy subtree does as well


class Task(NamedTuple):
    """A subtree, its rows, and the most levels that it may have."""

    node: Node
    problem: Problem
    depth: int
    rng: np.random.Generator

    @property
    def splits(self) -> Splits:
        return self.node.flatten(self.problem.n_features)

    def frame(self) -> Coordinates:
        return Coordinates(self.problem.sample(_FRAME_ROWS, self.rng))

    def children(self) -> list["Task"]:
        if (split := self.node.split) is None:
            return []
        sides = zip((split.left, split.right), self.problem.sides(split), self.rng.spawn(2), strict=True)
        return [Task(node, problem, self.depth - 1, rng) for node, problem, rng in sides]


class Stage(NamedTuple):
    alpha: float
    soft_loss: float
    splits: Splits


@dataclass(frozen=True)
class Moves:
    margins: str | None
    effort: float
    check: Callable[[], None]

    def fresh(
        self,
        frame: Coordinates,
        depth: int,
        index: int,
        steps: int,
        rng: np.random.Generator,
        alphas: Sequence[float] | int,
    ) -> Iterator[Stage]:
        """Start number `index`, and its stages: at the given α, or at so many of the usual ones."""
        local = frame.problem
        kind = "greedy" if index == 0 else _KINDS[(index - 1) % len(_KINDS)]
        start = grow(local, depth, kind, rng, frame.axes).flatten(local.n_features)
        if self.margins == "svm" and not local.sparse:  # thresholds are at midpoints already
            start = Splits(start.children, *widen(*start, local.x, start.route(local.x), "svm"))
        yield Stage(math.nan, math.nan, frame.outward(start))
        if isinstance(alphas, int):
            alphas = np.geomspace(_FIRST_ALPHAS[index % len(_FIRST_ALPHAS)], _LAST_ALPHA, alphas).tolist()
        yield from self.anneal(frame, start, alphas, steps, rng)

    def resumed(
        self,
        frame: Coordinates,
        init: Splits,
        depth: int,
        steps: int,
        rng: np.random.Generator,
        alphas: Sequence[float] | None,
    ) -> Iterator[Stage]:
        """A given tree as it is, and the stages of annealing it again, grown on to `depth`."""
        yield Stage(math.nan, math.nan, init)
        start = _extended(init, frame, depth, rng, "greedy")
        yield from self.anneal(frame, start, alphas or (8.0, 32.0, _LAST_ALPHA), steps, rng)

    def anneal(
        self,
        frame: Coordinates,
        start: Splits,
        alphas: Sequence[float],
        steps: int,
        rng: np.random.Generator,
        batch_size: int = BATCH_SIZE,
    ) -> Iterator[Stage]:
        descent = MemoryDescent(frame, start, rng, self.check)
        for alpha, soft_loss in descent.stages(alphas, steps, batch_size):
            yield Stage(alpha, soft_loss, frame.outward(descent.splits))

    def regrow(self, task: Task) -> Iterator[Splits]:
        """The subtree grown on to the horizon and annealed again; and a new one. Dead subtrees come back to life."""
        current, depth, rng = task.splits, min(task.depth, HORIZON), task.rng
        if current.depth > depth:
            return
        frame, steps = task.frame(), self._steps(task)
        if len(frame.problem) < _MIN_ROWS:
            yield next(self.fresh(frame, depth, 0, 0, rng, ())).splits
            return
        if len(current.children):
            start = _extended(current, frame, depth, rng, "greedy")
            yield frame.outward(start)
            yield from _last_two(self.anneal(frame, start, (5.0, 25.0, _LAST_ALPHA), steps, rng))
        for index in rng.integers(6, size=max(round(self.effort), 0 if len(current.children) else 1)).tolist():
            yield from _last_two(self.fresh(frame, depth, index, steps, rng, 4))

    def deepen(self, task: Task) -> Iterator[Splits]:
        """The cheap part of `regrow`: the subtree grown on to the horizon, and annealed briefly."""
        current, depth = task.splits, min(task.depth, HORIZON)
        if current.depth < depth and len(task.problem) >= 4 * _MIN_ROWS:
            frame = task.frame()
            start = _extended(current, frame, depth, task.rng, "guided")
            *_, last = self.anneal(frame, start, (3.0, 12.0, 50.0), self._steps(task) // 2, task.rng)
            yield last.splits

    def tune(self, task: Task, alphas: Sequence[float] = (32.0, 256.0)) -> Iterator[Splits]:
        """The whole subtree, annealed again at high α in its own rows' coordinates."""
        if task.node.split is not None and len(task.problem) >= _MIN_ROWS:
            frame = task.frame()
            yield from _last_two(
                self.anneal(frame, frame.inward(task.splits), alphas, self._steps(task), task.rng, 1024)
            )

    def polish(self, task: Task) -> Iterator[Splits]:
        if task.node.split is not None:
            yield Node(polish(task.node.split, task.problem, task.frame(), task.rng)).flatten(task.problem.n_features)

    def _steps(self, task: Task) -> int:
        return int(np.clip(4 * len(task.problem) ** 0.5, 30, 300) * max(self.effort, 1) ** 0.5)


def _extended(splits: Splits, frame: Coordinates, depth: int, rng: np.random.Generator, kind: str) -> Splits:
    """The subtree in the frame's coordinates, with its leaves grown on to `depth`."""
    local = frame.problem
    return extend(frame.inward(splits).nest(), local, depth, rng, frame.axes, kind).flatten(local.n_features)


def _last_two(stages: Iterator[Stage]) -> list[Splits]:
    """Earlier stages seldom win, and an exact loss is not free."""
    return [stage.splits for stage in stages][-2:]
