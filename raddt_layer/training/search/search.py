"""Which moves `fit_tree` makes, and in what order.

A *round* is one sweep with each of the oblique moves. An argument `share` is the part of the progress bar that a step
fills.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...trees.improver import Improver, improve, one_pass, simplified
from ...trees.nodes import Dataset, Node
from ...trees.problem import Problem
from ...trees.pruning import limit_leaves, prune
from ...trees.search import MIN_GAIN, PERFECT_LOSS, Move, Subtree, offer, sweep, wander
from ...trees.splits import Splits
from ..descent.descent import NO_STAGE, Stage
from ..options import Options
from ..result import Candidate
from ..runner import Runner
from . import limited_moves
from .oblique_moves import JOINT_LEVELS, ObliqueMoves
from .starts import Annealing, usual_alphas

# The stages of a start, and the steps of each. The more that later sweeps can mend, the fewer steps it takes.
_START_STAGES = 5
_STEPS_WITHOUT_SEARCH = 1000
_STEPS_BEFORE_SEARCH = 500
_QUICK_STEPS = 250
_QUICK_START_DIVISOR = 3  # a quick search of a tree beyond JOINT_LEVELS takes only one in so many starts
_RESUME_ALPHAS = (8.0, 32.0, 128.0)
_PRUNED_ALPHAS = (4.0, 16.0, 64.0, 256.0)  # they start low: the splits were trained for subtrees that are gone

# Rounds for each unit of effort. A round costs more with linear leaves, and gains less the deeper the tree.
_ROUNDS = 6
_LINEAR_ROUNDS = 2
_DEEP_ROUNDS = 1  # beyond JOINT_LEVELS
_VERY_DEEP_ROUNDS = 0.5  # beyond twice that
_WORTH_A_ROUND = 0.02  # a round that gains less than this share of the loss is idle
_IDLE_ROUNDS = 2  # so many in a row end the search; more at an effort above 1

# Limited splits. Trees are proposed on a sample, whose size grows with the leaves, and with the root of the effort.
_SAMPLE_ROWS = 10_000
_SAMPLE_ROWS_PER_LEAF = 150
_REGROWN_SPLITS = 80  # for each unit of effort
_REGROWN_LINEAR_SPLITS = 30  # those between linear leaves cost more
_FINAL_PASSES = 3  # on all rows, for each unit of effort, after the first
_MAX_SEARCHED_LEAVES = 64  # for a larger oblique tree, gradient descent does as well on new rows, in far less time


@dataclass(eq=False)
class Search:
    """The search for the tree of least exact loss on a problem with rows. `root` is at all times the best so far."""

    problem: Problem
    options: Options
    runner: Runner
    rng: np.random.Generator
    negligible: float = 0.0  # as in `Subtree`
    is_saved: bool = True  # whether to tell the runner of better trees. Not so for a search that only proposes a start.

    def __post_init__(self) -> None:
        options, runner = self.options, self.runner
        self._announce = runner.improved if self.is_saved else lambda: None
        self._init = options.init or Splits.leaf(self.problem.n_features)
        node = Node.from_splits(self._init, Dataset(self.problem))
        limits = options.grown_depth, options.most_leaves
        self.root = Subtree(node, *limits, self.rng, self.negligible, runner.check, runner.map)
        self.history: list[Candidate] = []  # of mean losses on the scaled problem. It is empty until there is a tree.
        self._moves = ObliqueMoves(options.margins, options.effort)
        self._lock = threading.Lock()  # for the starts, which run in parallel
        self._best_start = 0
        self._best_start_loss = math.inf

    @property
    def suits_limited_moves(self) -> bool:
        """If not, and the splits are limited, annealing brings them within the limit."""
        limit = self.problem.split_features
        is_small = self.options.most_leaves <= _MAX_SEARCHED_LEAVES
        return limit is not None and (is_small or limit == 1 or self.problem.categories is not None)

    def run(self, quickly: bool = False) -> None:
        """`quickly` is for a teacher's many smooth rows, on which the optima of gradient descent differ little."""
        if self.suits_limited_moves:
            self.run_limited()
            return
        if quickly:
            self._run_one_sweep()
        else:
            self.run_oblique()
        if self.problem.split_features is not None:  # annealing fills the limit, even where fewer terms would do
            if not quickly:
                self._grow_cart(self._by_column(self._init), "search")  # it wins if it does as well
            self._simplify(self._by_column(self.root.node.to_splits()))

    def run_briefly(self, steps: int) -> None:
        """Only one first tree."""
        if self.suits_limited_moves:
            self._grow_cart(self._by_column(self._init), "start")
        else:
            self.anneal_starts(self.root.depth, 1, steps, share=0.0)

    def result(self) -> Splits:
        """The best tree so far, within the limit on leaves."""
        return limit_leaves(self.root.node.to_splits(), self.problem, self.options.max_leaf_nodes)

    # Oblique splits

    def run_oblique(self) -> None:
        """The starts, and then rounds until they stop gaining."""
        options, moves = self.options, self._moves
        if options.effort == 0:
            self.anneal_starts(self.root.depth, options.starts, _STEPS_WITHOUT_SEARCH, share=1.0)
        else:
            self.anneal_starts(min(self.root.depth, JOINT_LEVELS), options.starts, _STEPS_BEFORE_SEARCH, share=0.1)
            self._sweep(moves.regrow, share=0.4)

        rounds = math.floor(options.effort * self._rounds_per_effort())
        idle_rounds = 0
        for number in range(rounds):
            turns: list[Move] = [moves.regrow, moves.reroot, moves.tune, moves.polish]
            turns = turns[1:] if number == 0 else turns  # the first round follows a sweep with `regrow`
            before = self.history[-1].exact_loss
            for move in turns:
                self._sweep(move, share=0.5 / min(rounds, _IDLE_ROUNDS) / len(turns))
            is_idle = self.history[-1].exact_loss >= (1 - _WORTH_A_ROUND) * before
            idle_rounds = idle_rounds + 1 if is_idle else 0
            if idle_rounds >= _IDLE_ROUNDS * max(options.effort, 1):
                break
        self._limit_leaves()

    def anneal_starts(self, depth: int, starts: int, steps: int, share: float) -> None:
        """The paper's algorithm: anneal from several starts, or from `init`, and keep the best stage of any."""
        shared = Annealing.of(self.root)
        init = self.options.init
        rngs = self.rng.spawn(starts if init is None else 1)

        def anneal(index: int) -> None:
            if index > 0:  # the first start is grown however late it is, so that there is a tree
                self.runner.check()
            annealing = shared._replace(rng=rngs[index])
            if init is None:
                start = annealing.start(index, depth, self.options.margins)
                self._offer_stage(index, annealing.coordinates.outward(start))
                alphas: Sequence[float] = usual_alphas(index, _START_STAGES)
            else:
                self._offer_stage(index, init)
                start = annealing.extended(init, depth, "greedy")
                alphas = _RESUME_ALPHAS
            for splits, stage in annealing.stages(start, self.options.alphas or alphas, steps):
                self._offer_stage(index, splits, stage)
            self.runner.advance(share / len(rngs))

        list(self.runner.map(anneal, range(len(rngs))))
        self.history.sort(key=lambda candidate: candidate.start)
        self._announce()

    def _offer_stage(self, index: int, splits: Splits, stage: Stage = NO_STAGE) -> None:
        """Record a stage of start number `index`, and make it the tree if it is the best so far."""
        if not self.problem.allows(splits):
            return
        node = Node.from_splits(splits, self.root.node.data)
        loss = node.loss / self.problem.mass
        with self._lock:
            if (loss, index) < (self._best_start_loss, self._best_start):  # ties do not depend on the threads
                self._best_start = index
                self._best_start_loss = loss
                self.root.node.fork = node.fork
            self.history.append(Candidate(index, *stage, loss, "start" if stage is NO_STAGE else "anneal"))

    def _run_one_sweep(self) -> None:
        """The starts, and a single sweep. A deep tree grows two levels at a time."""
        depth, starts = self.root.depth, self.options.starts

        def deepen_even_levels(subtree: Subtree) -> Iterator[Node]:
            if (depth - subtree.depth) % 2 == 0:
                yield from self._moves.deepen(subtree)

        if depth > JOINT_LEVELS:
            self.anneal_starts(JOINT_LEVELS, math.ceil(starts / _QUICK_START_DIVISOR), _QUICK_STEPS, share=0.1)
            self._sweep(deepen_even_levels, share=0.3)
        else:
            self.anneal_starts(depth, starts, _QUICK_STEPS, share=0.1)
            if self.options.effort:
                self._sweep(self._moves.regrow, share=0.3)
        self._limit_leaves()

    def _rounds_per_effort(self) -> float:
        if self.root.depth > 2 * JOINT_LEVELS:
            return _VERY_DEEP_ROUNDS
        if self.root.depth > JOINT_LEVELS:
            return _DEEP_ROUNDS
        return _LINEAR_ROUNDS if self.problem.model.linear else _ROUNDS

    def _limit_leaves(self) -> None:
        """If the tree has too many leaves, prune it and tune the rest."""
        if self.root.node.n_leaves > self.root.max_leaves:
            prune(self.root.node, self.root.max_leaves)
            self._record("prune")
            self._sweep(partial(self._moves.tune, alphas=_PRUNED_ALPHAS), share=0.0)
            self._sweep(self._moves.polish, share=0.0)

    def _sweep(self, move: Move, share: float) -> None:
        def after_level() -> None:
            self._record("search")
            self.runner.advance(share / self.root.depth)

        sweep(move, self.root, after_level)

    # Limited splits

    def run_limited(self) -> None:
        """The tree of CART, and then other trees. They are found on a sample, and must also win on all rows."""
        whole = self._by_column(self._init)
        self._grow_cart(whole, "start")
        sample = self._sample_of(whole)
        for _ in self._improvements(sample):
            if offer(lambda subtree: [sample.node.on_rows(subtree.rows)], whole):
                self._adopt(whole.node, "search")
            self.runner.advance(0.1)
        improve(whole, 1 + int(self.options.effort * _FINAL_PASSES))
        self._simplify(whole)

    def _improvements(self, top: Subtree) -> Iterator[None]:
        """Make the limited moves. Yields whenever the tree is better."""
        improve(top, limited_moves.PASSES)
        yield
        if self.options.effort == 0:
            return
        for move in (limited_moves.look_ahead, limited_moves.grow_obliquely, limited_moves.anneal):
            if top.node.fork is not None and offer(move, top):
                yield
        budget = self.options.effort * (_REGROWN_LINEAR_SPLITS if self.problem.model.linear else _REGROWN_SPLITS)
        yield from wander(limited_moves.regrow, top, budget)

    def _by_column(self, splits: Splits) -> Subtree:
        """That tree as the limited moves see it. They may use all the depth, since they count the leaves."""
        node = Node.from_splits(splits, limited_moves.by_column(self.problem))
        max_leaves = min(self.root.max_leaves, len(self.problem))
        return replace(self.root, node=node, depth=self.options.depth or 0, max_leaves=max_leaves)

    def _sample_of(self, whole: Subtree) -> Subtree:
        """A copy on some of its rows."""
        n_rows = len(whole.rows)
        size = min(int(_SAMPLE_ROWS * self.options.effort**0.5) + _SAMPLE_ROWS_PER_LEAF * whole.max_leaves, n_rows)
        rows = whole.rows if size == n_rows else np.sort(whole.rng.choice(n_rows, size, replace=False))
        return replace(whole, node=whole.node.on_rows(rows), negligible=whole.negligible * size / n_rows)

    def _grow_cart(self, whole: Subtree, step: str) -> None:
        """Grow it on with cuts of one column. If the time is up, it is kept as far as it has grown."""
        try:
            limited_moves.grow(whole, oblique=False)
        finally:
            self._adopt(whole.node, step)

    def _simplify(self, whole: Subtree) -> None:
        """Drop the terms that gain nothing. If the exact loss rises by that, drop only those that move no row."""
        is_oblique = whole.node.data.limit > 1
        if not (is_oblique and self._adopt(one_pass(whole, Improver.simplest), "search")):
            self._adopt(whole.node, "search")

    def _adopt(self, limited: Node, step: str) -> bool:
        """Prune a tree of the limited moves in place, and make it the tree unless its exact loss is higher."""
        prune(limited, self.root.max_leaves)
        node = Node.from_splits(simplified(limited).to_splits(), self.root.node.data)
        rounding = PERFECT_LOSS * self.problem.mass
        is_adopted = not self.history or node.loss <= self.root.node.loss * (1 + MIN_GAIN) + rounding
        if is_adopted:
            self.root.node.fork = node.fork
        self._record(step)
        return is_adopted

    def _record(self, step: str) -> None:
        loss = self.root.node.loss / self.problem.mass
        self.history.append(Candidate(self._best_start, *NO_STAGE, loss, step))
        self._announce()
