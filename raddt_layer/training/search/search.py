"""The search for the tree of least exact loss.

Given its ancestors, a subtree is a smaller problem of the same kind on its own rows. A sweep goes down the tree, tries
new subtrees at each node, and keeps one only if the exact loss falls. So the loss never rises.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ..data.problem import Problem
from ..data.splits import Node, Split, Splits
from ..result import Candidate
from ..runner import Runner
from .moves import HORIZON, Moves, Task
from .pruning import limit_leaves

Move = Callable[[Task], Iterator[Splits]]

_NEW_ROOTS = 3
_ROUNDS = 6
_WORTH_A_ROUND = 0.02  # two rounds in a row that gain less than this share of the loss end the search


class Plan(NamedTuple):
    depth: int | None  # None: chosen by the rows
    max_leaves: int | None
    effort: float
    starts: int
    alphas: Sequence[float] | None
    margins: str | None
    regularize: bool
    init: Splits | None = None
    saved: bool = True  # False for a search that only proposes a start

    @property
    def grown_depth(self) -> int:
        """Levels that pruning would only take away again are not grown."""
        return min(
            self.depth or 0, self.depth or 0 if self.max_leaves is None else (self.max_leaves - 1).bit_length() + 1
        )


class Search:
    """`root` is at all times the best whole tree so far. `history` has mean losses on the scaled problem."""

    def __init__(self, problem: Problem, plan: Plan, runner: Runner, rng: np.random.Generator) -> None:
        self.problem, self.plan, self.runner = problem, plan, runner
        self.root = Task(Node() if plan.init is None else plan.init.nest(), problem, plan.grown_depth, rng)
        self.moves = Moves(plan.margins, plan.effort, runner.check)
        self.history: list[Candidate] = []
        self._negligible = 0.0
        self._best, self._lock = (math.inf, 0), threading.Lock()

    def run(self) -> None:
        effort, depth = self.plan.effort, self.root.depth
        if effort == 0:
            self.start(depth, self.plan.starts, 1000, share=1.0)
        else:
            self.start(min(depth, HORIZON), self.plan.starts, 500, share=0.1)
            self.sweep(self.moves.regrow, share=0.4)
            # A round costs more with linear leaves, and gains less the deeper the tree.
            rounds = (2 if self.problem.model.linear else _ROUNDS) if depth <= HORIZON else 1 if depth <= 8 else 0.5
            self._refine(math.floor(effort * rounds), share=0.5)
        self._limit_leaves()

    def run_quickly(self, negligible_loss: float, started: Callable[[], None]) -> None:
        """For a teacher's many smooth rows, on which local optima differ little: one pass, two levels at a time."""
        depth, self._negligible = self.root.depth, negligible_loss
        try:
            self.start(min(depth, HORIZON), -(-self.plan.starts // (3 if depth > HORIZON else 1)), 250, share=0.1)
        finally:
            if self.history:  # a fit that is stopped keeps the starts so far
                started()
        if depth > HORIZON:
            self.sweep(lambda task: self.moves.deepen(task) if (depth - task.depth) % 2 == 0 else iter(()), share=0.3)
        elif self.plan.effort:
            self.sweep(self.moves.regrow, share=0.3)
        self._limit_leaves()

    def _limit_leaves(self) -> None:
        if self.plan.max_leaves is not None and len(self.root.splits.children) >= self.plan.max_leaves:
            self.root.node.split = self.result().nest().split
            self._record("prune")
            for move in (partial(self.moves.tune, alphas=(4.0, 16.0, 64.0, 256.0)), self.moves.polish):
                self.sweep(move, share=0.0)

    def result(self) -> Splits:
        """The best tree so far, within the limit on leaves."""
        return limit_leaves(self.root.splits.occupied(self.problem.x), self.problem, self.plan.max_leaves)

    def start(self, depth: int, starts: int, steps: int, share: float) -> None:
        """The paper's algorithm: anneal from several starts, or from `init`, and keep the best stage of any."""
        problem, plan, frame = self.problem, self.plan, self.root.frame()

        def anneal(numbered: tuple[int, np.random.Generator]) -> None:
            index, rng = numbered
            if index > 0:  # the first start is grown however late it is, so that there is a tree
                self.runner.check()
            if plan.init is None:
                stages = self.moves.fresh(frame, depth, index, steps, rng, plan.alphas or 5)
            else:
                stages = self.moves.resumed(frame, plan.init, depth, steps, rng, plan.alphas)
            for alpha, soft_loss, splits in stages:
                if not problem.allows(splits):
                    continue
                loss = problem.loss(splits) / problem.mass
                step = "start" if math.isnan(alpha) else "anneal"
                with self._lock:
                    self.history.append(Candidate(index, alpha, soft_loss, loss, step))
                    if (loss, index) < self._best:
                        self._best, self.root.node.split = (loss, index), splits.occupied(problem.x).nest().split
            self.runner.advance(share / starts)

        starts = starts if plan.init is None else 1
        list(self.runner.map(anneal, list(enumerate(self.root.rng.spawn(starts)))))
        self.history.sort(key=lambda candidate: candidate.start)
        self._improved()

    def _improved(self) -> None:
        if self.plan.saved:
            self.runner.improved()

    def sweep(self, move: Move, share: float) -> None:
        """Offer the move's candidates to every subtree, level by level from the top."""
        for _ in self._levels(self.root, move):
            self._record("search")
            self.runner.advance(share / self.root.depth)

    def _refine(self, rounds: int, share: float) -> None:
        idle = 0
        for number in range(rounds):
            before = self.history[-1].exact_loss
            moves = [self.moves.regrow] * (number > 0) + [self._reroot, self.moves.tune, self.moves.polish]
            for move in moves:
                self.sweep(move, share / min(rounds, 2) / len(moves))
            idle = idle + 1 if self.history[-1].exact_loss >= (1 - _WORTH_A_ROUND) * before else 0
            if idle >= 2 * max(self.plan.effort, 1):
                return

    def _levels(self, top: Task, move: Move) -> Iterator[None]:
        tasks = [top]
        while tasks := [task for task in tasks if task.depth > 0 and len(task.problem) > 1]:
            tasks = [child for children in self.runner.map(partial(self._offer, move), tasks) for child in children]
            yield

    def _offer(self, move: Move, task: Task) -> list[Task]:
        """Replace the subtree by each candidate that is better. Returns the tasks under it."""
        self.runner.check()
        problem = task.problem
        least = problem.loss(task.splits)
        negligible = max(self._negligible, 1e-12 * problem.weight.sum())
        if least - problem.entropy() < negligible or (problem.y == problem.y[0]).all():
            return []
        for splits in filter(problem.allows, move(task)):
            if (loss := problem.loss(splits)) < least * (1 - 1e-7):
                least, task.node.split = loss, splits.occupied(problem.x).nest().split
        return task.children()

    def _reroot(self, task: Task) -> Iterator[Splits]:
        """Subtrees with another of their splits as the root: gradient descent cannot reorder splits."""
        problem, current = task.problem, task.splits
        if not (task.depth <= HORIZON and len(current.children) > 1 and len(problem) >= len(self.problem) / 10):
            return
        ranked = _likely_roots(current, problem)
        for j in [*ranked[:1], *task.rng.permutation(ranked[1:7])[: 0 if problem.model.linear else _NEW_ROOTS - 1]]:
            trial = task._replace(node=Node(Split(current.weight[j], current.threshold[j], Node(), Node())))
            for child in trial.children():
                list(self._levels(child, self.moves.regrow))
            yield trial.splits
            yield from self.moves.tune(trial, (16.0, 128.0))

    def _record(self, step: str) -> None:
        loss = self.problem.loss(self.root.splits) / self.problem.mass
        self.history.append(Candidate(self._best[1], math.nan, math.nan, loss, step))
        self._improved()


def _likely_roots(splits: Splits, problem: Problem) -> np.ndarray:
    """The splits below the root, best first: one that could be the root parts the rows, and cuts through few leaves."""
    leaf, scores = splits.route(problem.x), []
    counts = np.bincount(leaf).clip(1)
    for weight, threshold in zip(splits.weight[1:], splits.threshold[1:], strict=True):
        right = np.bincount(leaf, problem.x @ weight > threshold)
        scores.append((right**2 / counts).sum() - right.sum() ** 2 / len(leaf))
    return 1 + np.argsort(scores)[::-1]
