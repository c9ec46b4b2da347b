"""Growing a tree of constant leaves with foresight: a cut is judged by the greedy trees that would grow under it.

The cut that gains most at once may force both of its sides to repeat the same further splits.
"""

import itertools

import numpy as np

from .conditions import Condition, Term, in_set
from .cuts import even_bins, single_cuts
from .levels import level_means
from .moves import Moves
from .nodes import Fork, Node, divide, leaf_node

_COLUMNS_TRIED = 4  # at each node
_MAX_LEVELS_FOR_ALL_SETS = 6  # of so few levels, every set is tried
_RARE_ROWS = 10  # a level is rare if it has fewer rows,
_RARE_SHARE = 0.02  # and also a smaller share of its node
_MAX_COLUMNS = 12  # the greedy trees use only those that gain most at the root, and those of the tree so far
_LEAST_PRICE = 1e-6  # as a share of the squared error without a split
_PRICE_STEPS = 8  # of bisection


class Lookahead:
    """For the rows of `guide`, a tree that has been fitted to them."""

    def __init__(self, moves: Moves, guide: Node) -> None:
        from ...kernels.fitting.rollouts import BinnedRows

        table = moves.table
        self.moves = moves
        self.rows = guide.rows
        columns = self._likely_columns(guide)
        bins = np.zeros((len(table), len(columns)), np.uint8)
        for index, column in enumerate(columns):
            bins[self.rows, index] = self._bins(column)
        weighted = table.y * table.weight[:, None]
        self.binned = BinnedRows(
            bins,
            is_unordered=np.isin(columns, list(table.codes)),
            statistics=np.column_stack([table.weight, weighted]),
            squares=np.einsum("ik,ik->i", weighted, table.y),
        )

    def grow(self, n_leaves: int, depth: int) -> Node:
        """A tree of roughly so many leaves."""
        return self._subtree(self.rows, self._price(n_leaves, depth), depth)

    def _likely_columns(self, guide: Node) -> list[int]:
        conditions = [node.fork.condition for node, _ in guide.walk() if node.fork is not None]
        conditions += self._best_cuts(leaf_node(self.moves.table, self.rows), _MAX_COLUMNS)
        uses = np.bincount([term.column for condition in conditions for term in condition.terms])
        return np.argsort(-uses, kind="stable")[: min(np.count_nonzero(uses), _MAX_COLUMNS)].tolist()

    def _best_cuts(self, node: Node, count: int) -> list[Condition]:
        assert node.leaf is not None
        return single_cuts(self.moves.table, node.rows, node.leaf, count, self.moves.rng)

    def _bins(self, column: int) -> np.ndarray:
        """(rows,). A category with many levels is binned in the order of their targets."""
        from ...kernels.fitting.rollouts import BINS

        table = self.moves.table
        if column in table.codes:
            places = np.arange(table.n_codes(column))
            if len(places) > BINS:
                levels = level_means(table, column, self.rows, table.y[self.rows], table.weight[self.rows])
                places[levels.codes] = levels.orders()[0]
            ranks = places[table.codes[column][self.rows]]
        else:
            ranks = table.ranks[column, self.rows]
        return ranks * min(BINS / (ranks.max() + 1), 1)

    def _price(self, n_leaves: int, depth: int) -> float:
        """The price of a split at which the greedy tree has about so many leaves."""
        from ...kernels.fitting.rollouts import greedy_worth

        high = self.binned.squares[self.rows].sum() - self._explained(self.rows)
        low = _LEAST_PRICE * high
        for _ in range(_PRICE_STEPS):
            middle = (low * high) ** 0.5
            _, n_splits = greedy_worth(self.binned, self.rows, middle, depth)
            low, high = (middle, high) if n_splits >= n_leaves else (low, middle)
        return float(high)

    def _explained(self, rows: np.ndarray) -> float:
        """How much less squared error their mean has than 0."""
        sums = np.ones(len(rows)) @ self.binned.statistics.take(rows, axis=0)
        return float(sums[1:] @ sums[1:] / sums[0])

    def _subtree(self, rows: np.ndarray, price: float, depth: int) -> Node:
        from ...kernels.fitting.rollouts import greedy_worth

        self.moves.check()
        table = self.moves.table
        node = leaf_node(table, rows)
        without_split = self._explained(rows)
        if depth == 0 or self.binned.squares[rows].sum() - without_split <= price:
            return node

        def worth(cut: Condition) -> float:
            sides = divide(cut, table, rows)
            if min(map(len, sides)) == 0:
                return -np.inf
            saved = sum(self._explained(side) for side in sides) - without_split
            return saved - price + sum(greedy_worth(self.binned, side, price, depth - 1)[0] for side in sides)

        cuts = self._candidates(node)
        worths = [worth(cut) for cut in cuts]
        if max(worths, default=0.0) <= 0:
            return node
        best = cuts[int(np.argmax(worths))]
        left, right = (self._subtree(side, price, depth - 1) for side in divide(best, table, rows))
        return Node(rows, fork=Fork(best, left, right))

    def _candidates(self, node: Node) -> list[Condition]:
        """For each of the best columns its best cut; and its median, or all sets of its levels if they are few."""
        table = self.moves.table
        cuts = self._best_cuts(node, _COLUMNS_TRIED)
        for column in [cut.terms[0].column for cut in cuts]:
            if column in table.codes:
                cuts += self._all_sets(column, node.rows)
            else:
                _, edges = even_bins(table.values[column].take(node.rows), n_bins=2)
                cuts += [Condition((Term(column),), edge) for edge in edges]
        return cuts

    def _all_sets(self, column: int, rows: np.ndarray) -> list[Condition]:
        """Rare levels stay with the commonest one, where noise does not place them."""
        table = self.moves.table
        mass = np.bincount(table.codes[column].take(rows), table.weight[rows], table.n_codes(column))
        is_free = mass >= min(_RARE_ROWS, _RARE_SHARE * mass.sum())
        is_free[mass.argmax()] = False
        free = np.flatnonzero(is_free)
        if not 1 < len(free) < _MAX_LEVELS_FOR_ALL_SETS:
            return []
        members = np.zeros((2 ** len(free), len(mass)), bool)
        members[:, free] = list(itertools.product([False, True], repeat=len(free)))
        return [in_set(column, own) for own in members[1:]]
