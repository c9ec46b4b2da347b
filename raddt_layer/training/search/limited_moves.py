"""The moves for splits that keep to `max_features_per_split`, and the rows on which they are judged.

Gradient descent moves weights well, but it is poor at choosing a few columns, and cannot choose a set of levels. So
these moves grow trees as CART does, and improve them split by split. Each proposal keeps to the limit on leaves.
"""

import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ...kernels.fitting.rollouts import BINS, BinnedRows, greedy_worth
from ...losses import SquaredError
from ...trees.cuts import even_bins, level_means, single_cuts
from ...trees.improver import Improver, improve, one_pass, simplified
from ...trees.nodes import Dataset, Node, Split
from ...trees.problem import Problem
from ...trees.pruning import prune
from ...trees.search import Subtree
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

# Looking ahead.
_COLUMNS_TRIED = 4  # at each node
_MAX_LEVELS_FOR_ALL_SETS = 6  # of so few levels, every set is tried
_RARE_ROWS = 10  # a level is rare if it has fewer rows,
_RARE_SHARE = 0.02  # and also a smaller share of its node
_MAX_COLUMNS = 12  # the greedy trees use only those that gain most at the root, and those of the tree so far
_LEAST_PRICE = 1e-6  # as a share of the squared error without a split
_PRICE_STEPS = 8  # of bisection


def by_column(problem: Problem) -> Dataset:
    """The rows for these moves. Those that are equal in all features and targets are one, with their summed weight.

    Linear leaves are fitted by least squares, even to class probabilities: a logistic fit of every proposal would take
    too long.
    """
    originals, original_of_row = problem.distinct_rows(np.random.default_rng(0))
    if len(originals) < len(problem):  # a table of categories may have many rows, but few different ones
        problem = replace(problem.subset(originals), weight=np.bincount(original_of_row, problem.weight))
    if not problem.model.linear:
        return Dataset(problem, by_column=True)
    for_leaves = replace(problem, model=problem.model._replace(loss=SquaredError()))
    if problem.categories is not None:
        levels = np.flatnonzero(problem.categories.is_level)
        rarer = levels[np.argsort(-problem.categories.center[levels], kind="stable")[_MAX_LEAF_LEVELS:]]
        for_leaves = for_leaves.narrowed(np.delete(np.arange(problem.n_features), rarer))
    return Dataset(problem, by_column=True, leaf_problem=for_leaves)


def look_ahead(subtree: Subtree) -> Iterator[Node]:
    """A new tree of constant leaves, in which each cut is judged by the greedy trees that would grow under it."""
    if not subtree.node.data.model.linear:
        lookahead, root = _Lookahead(subtree), replace(subtree.node, fork=None)
        root.extend(subtree.depth, partial(lookahead.best_cut, lookahead.price()))
        yield _finished(subtree, root)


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
    *_, (last, _) = annealing.stages(start, _ALPHAS, _STEPS)
    trained = Node.from_splits(last, data, subtree.rows)
    if not data.codes:
        return trained
    return one_pass(replace(subtree, node=trained), Improver.regrouped)  # descent places rare levels by noise


class _Lookahead:
    """For a subtree that has been fitted. The cut that gains most at once may force both sides to repeat a split."""

    def __init__(self, subtree: Subtree) -> None:
        self.subtree = subtree
        self.data = data = subtree.node.data
        self.rows = subtree.rows
        columns = self._likely_columns()
        bins = np.zeros((len(data), len(columns)), np.uint8)
        for index, column in enumerate(columns):
            bins[self.rows, index] = self._bins(column)
        y, weight = data.problem.y, data.problem.weight
        weighted = y * weight[:, None]
        statistics, squares = np.column_stack([weight, weighted]), np.einsum("ik,ik->i", weighted, y)
        self.binned = BinnedRows(bins, np.isin(columns, list(data.codes)), statistics, squares)

    def _likely_columns(self) -> list[int]:
        root = self.subtree.node
        splits = [node.fork.split for node, _ in root.walk() if node.fork is not None]
        splits += single_cuts(root, _MAX_COLUMNS, self.subtree.rng)
        uses = np.count_nonzero([split.weight for split in splits], axis=0)
        return np.argsort(-uses, kind="stable")[: min(np.count_nonzero(uses), _MAX_COLUMNS)].tolist()

    def _bins(self, column: int) -> np.ndarray:
        """(rows,). A category with many levels is binned in the order of their targets."""
        data = self.data
        if column in data.codes:
            places = np.arange(data.n_codes(column))
            if len(places) > BINS:
                levels = level_means(data, column, self.rows, data.problem.y[self.rows])
                places[levels.codes] = levels.orders()[0]
            ranks = places[data.codes[column][self.rows]]
        else:
            ranks = data.ranks[column, self.rows]
        return ranks * min(BINS / (ranks.max() + 1), 1)

    def price(self) -> float:
        """The price of a split at which the greedy tree has about the most leaves that it may."""
        high = self.binned.squares[self.rows].sum() - self._explained(self.rows)
        low = _LEAST_PRICE * high
        for _ in range(_PRICE_STEPS):
            middle = (low * high) ** 0.5
            _, n_splits = greedy_worth(self.binned, self.rows, middle, self.subtree.depth)
            low, high = (middle, high) if n_splits >= self.subtree.max_leaves else (low, middle)
        return float(high)

    def _explained(self, rows: np.ndarray) -> float:
        """How much less squared error their mean has than 0."""
        sums = np.ones(len(rows)) @ self.binned.statistics.take(rows, axis=0)
        return float(sums[1:] @ sums[1:] / sums[0])

    def best_cut(self, price: float, leaf: Node, depth: int) -> Split | None:
        """None unless one is worth its price."""
        self.subtree.check()
        without_split = self._explained(leaf.rows)
        if self.binned.squares[leaf.rows].sum() - without_split <= price:
            return None

        def worth(cut: Split) -> float:
            sides = self.data.divide(cut, leaf.rows)
            if min(map(len, sides)) == 0:
                return -np.inf
            saved = sum(self._explained(side) for side in sides) - without_split
            return saved - price + sum(greedy_worth(self.binned, side, price, depth - 1)[0] for side in sides)

        cuts = self._candidates(leaf)
        worths = [worth(cut) for cut in cuts]
        return cuts[int(np.argmax(worths))] if max(worths, default=0.0) > 0 else None

    def _candidates(self, leaf: Node) -> list[Split]:
        """For each of the best columns its best cut; and its median, or all sets of its levels if they are few."""
        data = self.data
        cuts = single_cuts(leaf, _COLUMNS_TRIED, self.subtree.rng)
        for column in [cut.columns[0] for cut in cuts]:
            if column in data.codes:
                cuts += self._all_sets(column, leaf.rows)
            else:
                _, edges = even_bins(data.values[column].take(leaf.rows), n_bins=2)
                cuts += [data.cut(column, edge) for edge in edges]
        return cuts

    def _all_sets(self, column: int, rows: np.ndarray) -> list[Split]:
        """Rare levels stay with the commonest one, where noise does not place them."""
        data = self.data
        mass = np.bincount(data.codes[column].take(rows), data.problem.weight[rows], data.n_codes(column))
        is_free = mass >= min(_RARE_ROWS, _RARE_SHARE * mass.sum())
        is_free[mass.argmax()] = False
        free = np.flatnonzero(is_free)
        if not 1 < len(free) < _MAX_LEVELS_FOR_ALL_SETS:
            return []
        members = np.zeros((2 ** len(free), len(mass)), bool)
        members[:, free] = list(itertools.product([False, True], repeat=len(free)))
        return [data.cut(column, own) for own in members[1:]]
