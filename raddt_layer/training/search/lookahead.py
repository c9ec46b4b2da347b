"""Growing a tree of constant leaves with foresight: a cut is judged by the greedy trees that would grow under it.

The cut that gains most at once may force both of its sides to repeat the same further splits.
"""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np

from ...trees.cuts import even_bins, level_means, single_cuts
from ...trees.nodes import Node, Split
from ...trees.search import Subtree

_COLUMNS_TRIED = 4  # at each node
_MAX_LEVELS_FOR_ALL_SETS = 6  # of so few levels, every set is tried
_RARE_ROWS = 10  # a level is rare if it has fewer rows,
_RARE_SHARE = 0.02  # and also a smaller share of its node
_MAX_COLUMNS = 12  # the greedy trees use only those that gain most at the root, and those of the tree so far
_LEAST_PRICE = 1e-6  # as a share of the squared error without a split
_PRICE_STEPS = 8  # of bisection


class Lookahead:
    """For the rows of a subtree that has been fitted to them."""

    def __init__(self, subtree: Subtree) -> None:
        from ...kernels.fitting.rollouts import BinnedRows

        self.subtree = subtree
        self.data = data = subtree.node.data
        self.rows = subtree.rows
        columns = self._likely_columns()
        bins = np.zeros((len(data), len(columns)), np.uint8)
        for index, column in enumerate(columns):
            bins[self.rows, index] = self._bins(column)
        y, weight = data.problem.y, data.problem.weight
        weighted = y * weight[:, None]
        self.binned = BinnedRows(
            bins,
            is_unordered=np.isin(columns, list(data.codes)),
            statistics=np.column_stack([weight, weighted]),
            squares=np.einsum("ik,ik->i", weighted, y),
        )

    def grow(self) -> Node:
        """A tree of roughly as many leaves as the subtree may have."""
        root = replace(self.subtree.node, fork=None)
        root.extend(self.subtree.depth, partial(self._best_cut, self._price()))
        return root

    def _likely_columns(self) -> list[int]:
        root = self.subtree.node
        splits = [node.fork.split for node, _ in root.walk() if node.fork is not None]
        splits += single_cuts(root, _MAX_COLUMNS, self.subtree.rng)
        uses = np.count_nonzero([split.weight for split in splits], axis=0)
        return np.argsort(-uses, kind="stable")[: min(np.count_nonzero(uses), _MAX_COLUMNS)].tolist()

    def _bins(self, column: int) -> np.ndarray:
        """(rows,). A category with many levels is binned in the order of their targets."""
        from ...kernels.fitting.rollouts import BINS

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

    def _price(self) -> float:
        """The price of a split at which the greedy tree has about the most leaves that it may."""
        from ...kernels.fitting.rollouts import greedy_worth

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

    def _best_cut(self, price: float, leaf: Node, depth: int) -> Split | None:
        """None unless one is worth its price."""
        from ...kernels.fitting.rollouts import greedy_worth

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
