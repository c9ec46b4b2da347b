"""The search for the tree of least exact loss."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..margin import widen
from .annealing import Descent
from .frame import Frame
from .nodes import Node, Splits
from .problem import Problem
from .runner import Runner
from .starts import grow

_KINDS = ("guided", "random")
_FIRST_ALPHAS = (4.0, 2.0, 8.0)  # starts differ in these too: some problems want smoothing, others are erased by it
_LAST_ALPHA = 128.0
_STAGES = 5
_FRAME_ROWS = 100_000


class Plan(NamedTuple):
    starts: int
    alphas: Sequence[float] | None
    margins: str | None


class Trial(NamedTuple):
    """A candidate on the scaled problem, with mean losses."""

    start: int
    alpha: float
    soft_loss: float
    exact_loss: float
    step: str


class Search:
    """`root` is at all times the best whole tree so far."""

    def __init__(self, problem: Problem, depth: int, plan: Plan, runner: Runner) -> None:
        self.problem, self.depth, self.plan, self.runner = problem, depth, plan, runner
        self.root = Node()
        self.trials: list[Trial] = []

    def run(self, rng: np.random.Generator) -> None:
        problem, best = self.problem, (math.inf, 0)
        frame = Frame(problem.sample(_FRAME_ROWS, rng))

        def start(task: tuple[int, np.random.Generator]) -> None:
            index, rng = task

            def consider(alpha: float, soft_loss: float, splits: Splits) -> None:
                nonlocal best
                loss = problem.loss(splits) / problem.weight.sum()
                self.trials.append(Trial(index, alpha, soft_loss, loss, "start" if math.isnan(alpha) else "anneal"))
                if (loss, index) < best:
                    best, self.root.split = (loss, index), splits.nest().split

            self._anneal(frame, index, rng, consider)
            self.runner.advance(1 / self.plan.starts)

        list(self.runner.map(start, list(enumerate(rng.spawn(self.plan.starts)))))

    def _anneal(
        self, frame: Frame, index: int, rng: np.random.Generator, consider: Callable[[float, float, Splits], None]
    ) -> None:
        local = frame.problem
        kind = "greedy" if index == 0 else _KINDS[(index - 1) % len(_KINDS)]
        start = grow(local, self.depth, kind, rng, frame.axes).flatten(local.n_features)
        if self.plan.margins is not None:
            start = Splits(start.children, *widen(*start, local.x, start.route(local.x), self.plan.margins))
        consider(math.nan, math.nan, frame.outward(start))
        descent = Descent(frame, start, rng, self.runner.check)
        for alpha in self.plan.alphas or np.geomspace(_FIRST_ALPHAS[index % 3], _LAST_ALPHA, _STAGES).tolist():
            consider(alpha, descent.run(alpha, 1000), frame.outward(descent.splits))
