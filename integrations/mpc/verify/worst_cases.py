"""Two questions about a law's worst state, as cells for `polytopes.search`.

The search is sound if no case is lost when a cell is replaced by its parts. Each function here says why none is.
Rows, affine functions and the variables [x, u, u'] are those of `regions.py`.
"""

from collections.abc import Iterator

import numpy as np

from ..problem.formulation import Formulation
from .polytopes import Cell
from .regions import Regions

_ROOT = 0


def excess_cells(regions: Regions, formulation: Formulation) -> Iterator[Cell]:
    """By how much of its scale can one step of the trees, from a feasible state, pass a constraint?

    There is a cell for each bound of each constraint. It starts with the inputs anywhere within their limits.
    """
    constraints = formulation.model.rows
    on_states, on_inputs = formulation.model.on_step(constraints)
    on_second_inputs = np.zeros(regions.n_inputs)
    for i, side in np.argwhere(np.isfinite(constraints.bounds)):
        outward = 1 if side == 1 else -1  # side 1 is the upper bound
        beyond_bound = np.concatenate([on_states[i], on_inputs[i], on_second_inputs, [-constraints.bounds[i, side]]])
        objective = beyond_bound * regions.units * (outward / formulation.scales[i])

        # The tree of the input that matters most comes first, as it lowers the bound the most.
        slopes = objective[regions.column(0) : regions.column(0, second=True)]
        inputs = [j for j in np.argsort(-np.abs(slopes)).tolist() if slopes[j] != 0]
        rate_limits = [regions.rate_limit_rows(j, np.sign(slopes[j])) for j in inputs]
        yield _excess_cell(regions, objective, np.vstack([regions.no_rows(), *rate_limits]), inputs, _ROOT)


def _excess_cell(regions: Regions, objective: np.ndarray, rows: np.ndarray, inputs: list[int], node: int) -> Cell:
    """The states that reach `node` in the tree of the first of `inputs`. The other inputs' trees are still to come."""
    if not inputs:
        return Cell(objective, rows, None, feasible_only=True)
    j = inputs[0]

    def parts_at_split() -> Iterator[Cell]:
        """Every state takes one of the two branches."""
        for branch in regions.branches(j, node):
            yield _excess_cell(regions, objective, np.vstack([rows, branch.row]), inputs, branch.node)

    def parts_at_leaf() -> Iterator[Cell]:
        """Say that a higher input does more harm; the other case is its mirror image.

        Clipping raises the leaf's value only up to a lower limit. So the input is at most the leaf's value, or at most
        one of the lower limits, and each of these cases is a part.
        """
        harmful = np.sign(objective[regions.column(j)])
        for ceiling in [regions.leaf_law(j, node), *regions.limits(j, -harmful)]:
            capped = np.vstack([rows, regions.at_most(ceiling, j, harmful)])
            yield _excess_cell(regions, objective, capped, inputs[1:], _ROOT)

    parts = parts_at_split if node < regions.n_splits(j) else parts_at_leaf
    return Cell(objective, rows, parts, feasible_only=True)


def jump_cells(regions: Regions) -> Iterator[Cell]:
    """By how much of its range can an input differ between two laws that meet?"""
    for j in range(regions.n_inputs):
        yield from _Jumps(regions, j).roots()


class _Jumps:
    """The cells for the jumps of input j. The guard counts as one more leaf, after the last."""

    def __init__(self, regions: Regions, j: int) -> None:
        self.regions = regions
        self.j = j
        self.n_splits = regions.n_splits(j)
        self.guard_node = 2 * self.n_splits + 1

        # Until both leaves are known, a jump may be the input's whole range. A cell with this constant objective
        # only finds out whether it is empty.
        self.whole_range = np.zeros(len(regions.units))
        self.whole_range[-1] = np.ptp(regions.space.box[:, regions.column(j)])

    def roots(self) -> Iterator[Cell]:
        """Two leaves can meet only on the plane of the split at which their paths part, so each split has a cell.
        Any leaf may meet the guard."""
        paths = {_ROOT: self.regions.no_rows()}  # the rows of the states that reach each node
        for split in range(self.n_splits):  # a parent comes before its children
            left, right = self.regions.branches(self.j, split)
            paths[left.node] = np.vstack([paths[split], left.row])
            paths[right.node] = np.vstack([paths[split], right.row])
            on_plane = np.vstack([paths[split], left.row, right.row])
            yield self._meeting(on_plane, left.node, right.node)
        if self.regions.guard_law(self.j) is not None:
            yield self._meeting(self.regions.around_guard(), _ROOT, self.guard_node)

    def _meeting(self, rows: np.ndarray, one: int, other: int) -> Cell:
        """The states that may reach both nodes."""
        first, second = sorted((one, other))  # so if the first is a leaf, both are

        def parts_at_split() -> Iterator[Cell]:
            for branch in self.regions.branches(self.j, first):
                yield self._meeting(np.vstack([rows, branch.row]), branch.node, second)

        def parts_at_leaves() -> Iterator[Cell]:
            yield self._difference(rows, higher=first, lower=second)
            yield self._difference(rows, higher=second, lower=first)

        return Cell(self.whole_range, rows, parts_at_split if first < self.n_splits else parts_at_leaves)

    def _difference(self, rows: np.ndarray, higher: int, lower: int) -> Cell:
        """The largest u - u', with u at most the one leaf's value and u' at least the other's.

        Both values are clipped to the same limits. Where they still differ after that, the higher one cannot have
        been raised, nor the lower one lowered. So the clipped values keep these rows.
        """
        regions = self.regions
        objective = np.zeros(len(regions.units))
        objective[regions.column(self.j)] = 1
        objective[regions.column(self.j, second=True)] = -1
        below_higher = regions.at_most(self._law(higher), self.j, 1)
        above_lower = regions.at_most(self._law(lower), self.j, -1, second=True)
        rows = np.vstack([rows, below_higher, above_lower])

        # The small LP over the whole domain comes first. Only a pair that then leads pays for the feasible set.
        final = Cell(objective, rows, None, feasible_only=True)
        return Cell(objective, rows, lambda: iter([final]))

    def _law(self, node: int) -> np.ndarray:
        guard_law = self.regions.guard_law(self.j)
        if guard_law is not None and node == self.guard_node:
            return guard_law
        return self.regions.leaf_law(self.j, node)
