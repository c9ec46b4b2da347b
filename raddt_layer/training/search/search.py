"""The search for the tree of least exact loss.

Given its ancestors, a subtree is a smaller problem of the same kind on its own rows. A *sweep* goes down the tree,
tries one move's new subtrees at each node, and keeps one only if the exact loss falls. So the loss never rises.
A *round* is one sweep with each move. An argument `share` is the part of the progress bar that a step fills.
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
from .moves import JOINT_LEVELS, RESUME_ALPHAS, Moves, Schedule, Stage, Subtree, usual_alphas
from .pruning import limit_leaves
from .starts import has_one_target

Move = Callable[[Subtree], Iterator[Splits]]

# The stages of a start, and the steps of each. The more that later sweeps can mend, the fewer steps it takes.
_START_STAGES = 5
_STEPS_WITHOUT_SEARCH = 1000
_STEPS_BEFORE_SEARCH = 500
_QUICK_STEPS = 250
_QUICK_START_DIVISOR = 3  # a quick search of a tree beyond JOINT_LEVELS takes only one in so many starts

# Rounds for each unit of effort. A round costs more with linear leaves, and gains less the deeper the tree.
_ROUNDS = 6
_LINEAR_ROUNDS = 2
_DEEP_ROUNDS = 1  # beyond JOINT_LEVELS
_VERY_DEEP_ROUNDS = 0.5  # beyond twice that
_WORTH_A_ROUND = 0.02  # a round that gains less than this share of the loss is idle
_IDLE_ROUNDS = 2  # so many in a row end the search; more at an effort above 1

_MIN_GAIN = 1e-7  # the share of the loss that a candidate must gain, so that rounding errors decide nothing
_PERFECT_LOSS = 1e-12  # a mean loss below this is a rounding error

# A new root means growing both its sides again, so only a few are tried, and only on large subtrees.
_RUNNERS_UP = 6  # the next likeliest roots after the likeliest,
_RUNNERS_UP_TRIED = 2  # of which so many are drawn, unless the leaves are linear
_REROOTED_ROWS_DIVISOR = 10  # a subtree must have one in so many of all rows
_REROOT_ALPHAS = (16.0, 128.0)

_PRUNED_ALPHAS = (4.0, 16.0, 64.0, 256.0)  # they start low: the splits were trained for subtrees that are gone


class Plan(NamedTuple):
    """The arguments of `fit_tree` that steer the search."""

    depth: int | None  # None: chosen by the rows
    max_leaves: int | None
    effort: float
    starts: int
    alphas: Sequence[float] | None
    margins: str | None
    regularize: bool
    min_leaf_rows: int = 0  # 0: a leaf needs a row, but one of the teacher's will do
    init: Splits | None = None
    saved: bool = True  # False for a search that only proposes a start

    @property
    def grown_depth(self) -> int:
        """One level more than `max_leaves` needs, at most: pruning would only take further ones away again."""
        depth = self.depth or 0
        if self.max_leaves is None:
            return depth
        return min(depth, (self.max_leaves - 1).bit_length() + 1)


class Search:
    """`root` is at all times the best whole tree so far. `history` has mean losses on the scaled problem."""

    def __init__(self, problem: Problem, plan: Plan, runner: Runner, rng: np.random.Generator) -> None:
        self.problem = problem
        self.plan = plan
        self.runner = runner
        node = Node() if plan.init is None else plan.init.nest()
        self.root = Subtree(node, problem, plan.grown_depth, rng)
        self.moves = Moves(plan.margins, plan.effort, runner.check)
        self.history: list[Candidate] = []
        self._negligible_loss = 0.0
        self._lock = threading.Lock()  # for the starts, which run in parallel
        self._best_start = 0
        self._best_start_loss = math.inf

    def run(self) -> None:
        if self.plan.effort == 0:
            self.start(self.root.depth, self.plan.starts, _STEPS_WITHOUT_SEARCH, share=1.0)
        else:
            self.start(min(self.root.depth, JOINT_LEVELS), self.plan.starts, _STEPS_BEFORE_SEARCH, share=0.1)
            self._sweep(self.moves.regrow, share=0.4)
            self._refine(share=0.5)
        self._limit_leaves()

    def run_quickly(self, negligible_loss: float, started: Callable[[], None]) -> None:
        """For a teacher's many smooth rows, on which local optima differ little: the starts, and a single sweep.

        A subtree that could gain less than `negligible_loss` is left alone. `started` is called once there is a tree.
        """
        self._negligible_loss = negligible_loss
        is_deep = self.root.depth > JOINT_LEVELS
        starts = math.ceil(self.plan.starts / _QUICK_START_DIVISOR) if is_deep else self.plan.starts
        try:
            self.start(min(self.root.depth, JOINT_LEVELS), starts, _QUICK_STEPS, share=0.1)
        finally:
            if self.history:  # a fit that is stopped keeps the starts so far
                started()
        if is_deep:
            self._sweep(self._deepen_even_levels, share=0.3)
        elif self.plan.effort:
            self._sweep(self.moves.regrow, share=0.3)
        self._limit_leaves()

    def start(self, depth: int, starts: int, steps: int, share: float) -> None:
        """The paper's algorithm: anneal from several starts, or from `init`, and keep the best stage of any."""
        coordinates = self.root.coordinates()
        init = self.plan.init
        n_starts = starts if init is None else 1
        rngs = self.root.rng.spawn(n_starts)

        def anneal(index: int) -> None:
            if index > 0:  # the first start is grown however late it is, so that there is a tree
                self.runner.check()
            if init is None:
                schedule = Schedule(self.plan.alphas or usual_alphas(index, _START_STAGES), steps)
                stages = self.moves.fresh(coordinates, depth, index, schedule, rngs[index])
            else:
                schedule = Schedule(self.plan.alphas or RESUME_ALPHAS, steps)
                stages = self.moves.resumed(coordinates, depth, init, schedule, rngs[index])
            for stage in stages:
                self._offer_stage(index, stage)
            self.runner.advance(share / n_starts)

        list(self.runner.map(anneal, list(range(n_starts))))
        self.history.sort(key=lambda candidate: candidate.start)
        self._announce()

    def result(self) -> Splits:
        """The best tree so far, within the limit on leaves."""
        return limit_leaves(self.root.splits.occupied(self.problem.x), self.problem, self.plan.max_leaves)

    def _offer_stage(self, index: int, stage: Stage) -> None:
        """Record a stage of start number `index`, and make it the tree if it is the best so far."""
        if not self.problem.allows(stage.splits):
            return
        loss = self.problem.loss(stage.splits) / self.problem.mass
        step = "start" if math.isnan(stage.alpha) else "anneal"
        with self._lock:
            self.history.append(Candidate(index, stage.alpha, stage.soft_loss, loss, step))
            if (loss, index) < (self._best_start_loss, self._best_start):  # ties do not depend on the threads
                self._best_start = index
                self._best_start_loss = loss
                self.root.adopt(stage.splits)

    def _refine(self, share: float) -> None:
        """Run the rounds that the effort allows, until they stop gaining."""
        rounds = math.floor(self.plan.effort * self._rounds_per_effort())
        idle_rounds = 0
        for number in range(rounds):
            moves: list[Move] = [self._reroot, self.moves.tune, self.moves.polish]
            if number > 0:  # the first round follows a sweep with `regrow`
                moves.insert(0, self.moves.regrow)
            before = self.history[-1].exact_loss
            for move in moves:
                self._sweep(move, share / min(rounds, _IDLE_ROUNDS) / len(moves))
            is_idle = self.history[-1].exact_loss >= (1 - _WORTH_A_ROUND) * before
            idle_rounds = idle_rounds + 1 if is_idle else 0
            if idle_rounds >= _IDLE_ROUNDS * max(self.plan.effort, 1):
                return

    def _rounds_per_effort(self) -> float:
        if self.root.depth > 2 * JOINT_LEVELS:
            return _VERY_DEEP_ROUNDS
        if self.root.depth > JOINT_LEVELS:
            return _DEEP_ROUNDS
        return _LINEAR_ROUNDS if self.problem.model.linear else _ROUNDS

    def _limit_leaves(self) -> None:
        """If the tree has too many leaves, prune it and tune the rest."""
        n_leaves = len(self.root.splits.children) + 1
        if self.plan.max_leaves is None or n_leaves <= self.plan.max_leaves:
            return
        self.root.node.split = self.result().nest().split
        self._record("prune")
        self._sweep(partial(self.moves.tune, alphas=_PRUNED_ALPHAS), share=0.0)
        self._sweep(self.moves.polish, share=0.0)

    def _sweep(self, move: Move, share: float) -> None:
        for _ in self._offer_by_levels(self.root, move):
            self._record("search")
            self.runner.advance(share / self.root.depth)

    def _offer_by_levels(self, top: Subtree, move: Move) -> Iterator[None]:
        """Offer the move's candidates to `top` and every subtree under it. Yields after each level."""
        level = _splittable([top])
        while level:
            families = self.runner.map(partial(self._offer, move), level)
            level = _splittable([child for children in families for child in children])
            yield

    def _offer(self, move: Move, subtree: Subtree) -> list[Subtree]:
        """Replace the subtree by each candidate that is better. Returns its children, unless nothing is to gain."""
        self.runner.check()
        problem = subtree.problem
        least = problem.loss(subtree.splits)
        negligible = max(self._negligible_loss, _PERFECT_LOSS * problem.mass)
        if least - problem.entropy() < negligible or has_one_target(problem):
            return []
        for splits in filter(problem.allows, move(subtree)):
            loss = problem.loss(splits)
            if loss < least * (1 - _MIN_GAIN):
                least = loss
                subtree.adopt(splits)
        return subtree.children()

    def _deepen_even_levels(self, subtree: Subtree) -> Iterator[Splits]:
        """The move with which a tree grows two levels at a time."""
        level = self.root.depth - subtree.depth
        if level % 2 == 0:
            yield from self.moves.deepen(subtree)

    def _reroot(self, subtree: Subtree) -> Iterator[Splits]:
        """The move that makes another of a subtree's splits its root: gradient descent cannot reorder splits."""
        problem = subtree.problem
        current = subtree.splits
        is_small = len(problem) < len(self.problem) / _REROOTED_ROWS_DIVISOR
        if is_small or subtree.depth > JOINT_LEVELS or len(current.children) < 2:
            return
        likeliest, *others = _likely_roots(current, problem)
        runners_up = subtree.rng.permutation(others[:_RUNNERS_UP])
        roots = [likeliest] if problem.model.linear else [likeliest, *runners_up[:_RUNNERS_UP_TRIED]]
        for root in roots:
            stump = Split(current.weight[root], current.threshold[root], Node(), Node())
            trial = subtree._replace(node=Node(stump))
            for child in trial.children():
                list(self._offer_by_levels(child, self.moves.regrow))
            yield trial.splits
            yield from self.moves.tune(trial, _REROOT_ALPHAS)

    def _record(self, step: str) -> None:
        loss = self.problem.loss(self.root.splits) / self.problem.mass
        self.history.append(Candidate(self._best_start, math.nan, math.nan, loss, step))
        self._announce()

    def _announce(self) -> None:
        """Tell the runner that there may be a better tree to save."""
        if self.plan.saved:
            self.runner.improved()


def _splittable(subtrees: list[Subtree]) -> list[Subtree]:
    return [subtree for subtree in subtrees if subtree.depth > 0 and len(subtree.problem) > 1]


def _likely_roots(splits: Splits, problem: Problem) -> np.ndarray:
    """The splits below the root, best first: one that could be the root parts the rows, and cuts through few leaves.

    A split is applied to all rows. Its score is the sum of squares of "goes right" that the rows' leaves explain.
    """
    leaf = splits.route(problem.x)
    leaf_rows = np.bincount(leaf).clip(1)
    scores = []
    for weight, threshold in zip(splits.weight[1:], splits.threshold[1:], strict=True):
        right_rows = np.bincount(leaf, problem.x @ weight > threshold)
        scores.append((right_rows**2 / leaf_rows).sum() - right_rows.sum() ** 2 / len(leaf))
    return 1 + np.argsort(scores)[::-1]
