"""The moves for splits that keep to `max_features_per_split`, and the rows on which they are judged.

Gradient descent moves weights well, but it is poor at choosing a few columns, and cannot choose a set of levels. So
these moves grow trees as CART does, and improve them split by split. Each proposal keeps to the limit on leaves.
"""

import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...losses import SquaredError
from ...trees.cuts import single_cuts
from ...trees.improver import Improver, improve, one_pass, simplified
from ...trees.nodes import Dataset, Node
from ...trees.problem import Problem
from ...trees.pruning import prune
from ...trees.search import Subtree
from .lookahead import Lookahead
from .starts import Annealing

PASSES = 3  # of `improve`: the most that a proposal gets
_STUMP_PASSES = 2  # of a new split, before it grows on

_LINEAR_RIVALS = 2  # cuts for linear leaves are ranked on a sample, so the best few are fitted to all rows
_RIVALS = 5  # a regrown subtree starts with a cut of one of so many columns
_SPARE_SHARE = 0.25  # of the leaves. So many more are grown, to see past a weak split, and pruned again.
_UNCHECKED_LEAVES = 16  # so many are grown however late it is, so that there is a tree

_ALPHAS = (4.0, 8.0, 16.0, 40.0, 128.0)
_STEPS = 150  # of gradient descent, at each α
_MAX_ANNEALED_LEVELS = 64  # gradient descent takes each level as a feature of its own

_MAX_LEAF_LEVELS = 32  # while splits are sought, a linear leaf sees only the commonest levels


def by_column(problem: Problem) -> Dataset:
    """The rows for these moves. Those that are equal in all features and targets are one, with their summed weight.

    Linear leaves are fitted by least squares, even to class probabilities: a logistic fit of every proposal would take
    too long.
    """
    problem = _without_copies(problem)
    if not problem.model.linear:
        return Dataset(problem, by_column=True)
    for_leaves = replace(problem, model=problem.model._replace(loss=SquaredError()))
    if problem.categories is not None:
        levels = np.flatnonzero(problem.categories.is_level)
        rarer = levels[np.argsort(-problem.categories.center[levels], kind="stable")[_MAX_LEAF_LEVELS:]]
        for_leaves = for_leaves.narrowed(np.delete(np.arange(problem.n_features), rarer))
    return Dataset(problem, by_column=True, for_leaves=for_leaves)


def look_ahead(subtree: Subtree) -> Iterator[Node]:
    """A new tree of constant leaves, in which each cut is judged by the greedy trees that would grow under it."""
    if not subtree.node.data.model.linear:
        yield _finished(subtree, Lookahead(subtree).grow())


def grow_obliquely(subtree: Subtree) -> Iterator[Node]:
    """A new tree, in which each split gets further terms before its sides grow on."""
    if subtree.node.data.limit > 1:
        yield _finished(subtree, replace(subtree.node, fork=None))


def anneal(subtree: Subtree) -> Iterator[Node]:
    """With all splits trained together by gradient descent, which may also give them other columns."""
    if _can_anneal(subtree.node):
        yield _finished(subtree, _annealed(subtree))


def regrow(subtree: Subtree) -> Iterator[Node]:
    """From another first cut, or with spare leaves that are pruned again; and half the time annealed."""
    node, rng = subtree.node, subtree.rng
    if node.n_leaves > 2 and rng.random() < 1 / 3:
        max_leaves = subtree.max_leaves + math.ceil(_SPARE_SHARE * subtree.max_leaves)
        trial = replace(subtree, node=node.on_rows(node.rows), max_leaves=max_leaves)
        grow(trial)
        improve(trial, max_passes=1)
    else:  # the first cut is a good one, but seldom the one that growth would take
        cuts = single_cuts(node, _RIVALS, rng)
        cuts += [below.fork.split for below, level in node.walk() if below.fork is not None and 1 <= level <= 2]
        trial = replace(subtree, node=node.stump(cuts[rng.integers(len(cuts))]) if cuts else replace(node, fork=None))
        grow(trial)
    yield _finished(subtree, _annealed(trial) if _can_anneal(trial.node) and rng.random() < 1 / 2 else trial.node)


def grow(subtree: Subtree, oblique: bool = True) -> None:
    """Split the leaf that gains most, in place, up to the limits. Without `oblique`, new splits have one column."""
    root = subtree.node
    data = root.data
    is_exact = data.limit == 1 and not data.model.linear  # then the best cut cannot be improved
    waiting: list[tuple[float, int, Node, Node, int]] = []
    numbers = itertools.count()  # they settle ties

    def enqueue(leaf: Node, level: int) -> None:
        if level < subtree.depth and subtree.can_gain(leaf):
            cuts = single_cuts(leaf, _LINEAR_RIVALS if data.model.linear else 1, subtree.rng)
            if cuts:
                stump = min(map(leaf.stump, cuts), key=lambda trial: trial.loss)
                heapq.heappush(waiting, (stump.loss - leaf.loss, next(numbers), leaf, stump, level))

    n_leaves = root.n_leaves
    if n_leaves < subtree.max_leaves:
        for node, level in root.walk():
            if node.fork is None:
                enqueue(node, level)
    while waiting and n_leaves < subtree.max_leaves:
        if n_leaves > _UNCHECKED_LEAVES:
            subtree.check()
        *_, leaf, stump, level = heapq.heappop(waiting)
        if oblique and not is_exact:
            improve(replace(subtree, node=stump), _STUMP_PASSES)
        leaf.fork = stump.fork
        n_leaves += leaf.n_leaves - 1
        if n_leaves < subtree.max_leaves:
            for child in leaf.children:
                enqueue(child, level + 1)


def _finished(subtree: Subtree, node: Node) -> Node:
    """A new node for the subtree's rows, pruned or grown to its limit on leaves, and improved."""
    trial = replace(subtree, node=node)
    prune(node, trial.max_leaves)
    grow(trial)
    return improve(trial, PASSES)


def _can_anneal(node: Node) -> bool:
    n_levels = sum(map(len, node.data.features.values()))
    return node.fork is not None and node.data.limit > 1 and n_levels <= _MAX_ANNEALED_LEVELS


def _annealed(subtree: Subtree) -> Node:
    data = subtree.node.data
    annealing = Annealing.of(subtree)
    start = annealing.coordinates.inward(simplified(subtree.node).to_splits())
    *_, last = annealing.stages(start, _ALPHAS, _STEPS)
    trained = Node.from_splits(last.splits, data, subtree.rows)
    if not data.codes:
        return trained
    return one_pass(replace(subtree, node=trained), Improver.regrouped)  # descent places rare levels by noise


def _without_copies(problem: Problem) -> Problem:
    """A table of categories may have many rows, but few different ones. They are told apart by a random projection."""
    rng = np.random.default_rng(0)
    keys = sum(np.einsum("ij,j->i", part, rng.normal(size=part.shape[1])) for part in (problem.x, problem.y))
    _, first, copy_of = np.unique(keys, return_index=True, return_inverse=True)
    if len(first) == len(problem):
        return problem
    merged = problem.subset(first)
    merged.weight[:] = np.bincount(copy_of, problem.weight)
    return merged
