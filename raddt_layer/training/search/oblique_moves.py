"""The moves for splits that may use every feature. Most anneal a subtree by gradient descent.

The schedules of α and the numbers of steps were found by trial. A low first α lets splits move far, and forgets more of
the tree that it starts from. More stages and steps give a lower loss, and take longer.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...trees.improver import Improver
from ...trees.nodes import Fork, Node, Split
from ...trees.problem import Problem
from ...trees.search import Subtree, sweep
from ...trees.splits import Splits
from ..descent.descent import Stage
from .starts import N_DIFFERENT_STARTS, Annealing, usual_alphas

JOINT_LEVELS = 4  # the most levels that are trained together from scratch; deeper trees grow one level at a time

_REGROW_ALPHAS = (5.0, 25.0, 128.0)
_REGROW_STAGES = 4  # of a new subtree
_DEEPEN_ALPHAS = (3.0, 12.0, 50.0)
_TUNE_ALPHAS = (32.0, 256.0)
_TUNE_BATCH_SIZE = 1024  # at high α, few rows of a minibatch are near enough to a split to give it a gradient

# A stage takes so many steps times the square root of the subtree's rows, within bounds.
_STEPS_PER_ROOT_OF_ROWS = 4
_MIN_STEPS = 30
_MAX_STEPS = 300

_MIN_ROWS = 16  # for fewer, a greedy subtree does as well
_MIN_ROWS_TO_DEEPEN = 4 * _MIN_ROWS

# A new root means growing both its sides again, so only a few are tried, and only on large subtrees.
_RUNNERS_UP = 6  # the next likeliest roots after the likeliest,
_RUNNERS_UP_TRIED = 2  # of which so many are drawn, unless the leaves are linear
_REROOTED_ROWS_DIVISOR = 10  # a subtree must have one in so many of all rows
_REROOT_ALPHAS = (16.0, 128.0)

_LINES = 30  # of `polish`. Each costs a pass over the rows, and gains less than the one before.


@dataclass(frozen=True)
class ObliqueMoves:
    """Each public method is a move. `margins` and `effort` are the arguments of `fit_tree`."""

    margins: str | None
    effort: float

    def regrow(self, subtree: Subtree) -> Iterator[Node]:
        """The subtree grown on to `JOINT_LEVELS` and annealed again; and new ones. Dead subtrees come back to life."""
        current = subtree.node.to_splits()
        depth = min(subtree.depth, JOINT_LEVELS)
        if current.depth > depth:
            return
        annealing = Annealing.of(subtree)
        if len(subtree.problem) < _MIN_ROWS:
            yield from _proposals(subtree, [annealing.coordinates.outward(annealing.start(0, depth, self.margins))])
            return

        steps = self._steps(subtree)
        n_new = round(self.effort)
        if current.n_splits:
            start = annealing.extended(current, depth, "greedy")
            yield from _proposals(subtree, [annealing.coordinates.outward(start)])
            yield from _last_two(subtree, annealing.stages(start, _REGROW_ALPHAS, steps))
        else:
            n_new = max(n_new, 1)
        for index in subtree.rng.integers(N_DIFFERENT_STARTS, size=n_new).tolist():
            start = annealing.start(index, depth, self.margins)
            yield from _last_two(subtree, annealing.stages(start, usual_alphas(index, _REGROW_STAGES), steps))

    def deepen(self, subtree: Subtree) -> Iterator[Node]:
        """The cheap part of `regrow`: the subtree grown on to `JOINT_LEVELS`, and annealed briefly."""
        current = subtree.node.to_splits()
        depth = min(subtree.depth, JOINT_LEVELS)
        if current.depth >= depth or len(subtree.rows) < _MIN_ROWS_TO_DEEPEN:
            return
        annealing = Annealing.of(subtree)
        start = annealing.extended(current, depth, "guided")
        *_, (last, _) = annealing.stages(start, _DEEPEN_ALPHAS, self._steps(subtree) // 2)
        yield from _proposals(subtree, [last])

    def tune(self, subtree: Subtree, alphas: Sequence[float] = _TUNE_ALPHAS) -> Iterator[Node]:
        """The whole subtree, annealed again at high α in its own rows' coordinates."""
        if subtree.node.fork is None or len(subtree.rows) < _MIN_ROWS:
            return
        annealing = Annealing.of(subtree)
        start = annealing.coordinates.inward(subtree.node.to_splits())
        yield from _last_two(subtree, annealing.stages(start, alphas, self._steps(subtree), _TUNE_BATCH_SIZE))

    def reroot(self, subtree: Subtree) -> Iterator[Node]:
        """With another of the subtree's splits as its root: gradient descent cannot reorder splits."""
        is_small = len(subtree.rows) < len(subtree.node.data) / _REROOTED_ROWS_DIVISOR
        if is_small or subtree.depth > JOINT_LEVELS or subtree.node.n_leaves < 3:
            return
        current = subtree.node.to_splits()
        likeliest, *others = _likely_roots(current, subtree.problem)
        runners_up = subtree.rng.permutation(others[:_RUNNERS_UP])
        roots = [likeliest] if subtree.problem.model.linear else [likeliest, *runners_up[:_RUNNERS_UP_TRIED]]
        for root in roots:
            trial = replace(subtree, node=subtree.node.stump(Split(current.weight[root], current.threshold[root])))
            for child in trial.children():
                sweep(self.regrow, child)
            yield trial.node
            yield from self.tune(trial, _REROOT_ALPHAS)

    def polish(self, subtree: Subtree) -> Iterator[Node]:
        """With its top split improved by exact line searches.

        The lines are drawn in whitened coordinates, which favour no direction. The first moves only the threshold.
        """
        node, rng = subtree.node, subtree.rng
        if node.fork is None:
            return
        split, left, right = node.fork
        coordinates = Annealing.of(subtree).coordinates
        turns = rng.normal(size=(_LINES, coordinates.basis.shape[1])) @ coordinates.basis.T
        if subtree.problem.sparse:
            turns[:, split.weight == 0] = 0
        turns[0] = 0
        shifts = rng.normal(size=_LINES) + turns @ coordinates.center
        polished = Improver(node, subtree.rows).along_lines(split, map(Split, turns, shifts))
        if polished is not split:
            yield replace(node, fork=Fork(polished, left, right)).on_rows(subtree.rows)

    def _steps(self, subtree: Subtree) -> int:
        steps = np.clip(_STEPS_PER_ROOT_OF_ROWS * len(subtree.rows) ** 0.5, _MIN_STEPS, _MAX_STEPS)
        return int(steps * max(self.effort, 1) ** 0.5)


def _proposals(subtree: Subtree, trees: Iterable[Splits]) -> Iterator[Node]:
    """Under a limit on the columns of a split, the first stages of annealing do not yet keep to it."""
    return (Node.from_splits(tree, subtree.node.data, subtree.rows) for tree in trees if subtree.problem.allows(tree))


def _last_two(subtree: Subtree, stages: Iterator[tuple[Splits, Stage]]) -> Iterator[Node]:
    """Earlier stages seldom win, and an exact loss is not free."""
    return _proposals(subtree, [tree for tree, _ in stages][-2:])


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
