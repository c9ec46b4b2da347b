"""A controller's float32 tables as linear inequalities, widened by all that rounding can do.

The proofs ask linear programs (LPs) about the law. This file writes the law in their terms:

- The *variables* are v = [x, u, u'], where u' is a second input at the same state, for comparing two laws. They are in
  units of the half-widths and the input ranges, so the user's units play no part.
- A *row* r is one inequality, r @ [v, 1] ≤ 0.
- An *affine function* f, (states + 1,), stands for f @ [x, 1] in the user's units. Each split and leaf is one.

For example, a split "x0 ≤ 2" is the affine function x0 - 2. Its left branch gets the row x0 - 2 ≤ e, and its right
branch 2 - x0 ≤ e, where e is the most by which float32 may miscompute the function in the domain.

The proofs rest on one property: whatever the C computes at a state of the domain keeps the rows of the path that it
took. The rows also admit points that the C never reaches, which can only loosen a bound.

Two questions about a law's worst state are put as cells for `branch_and_bound.search`: `excess_cells` and `jump_cells`.
The search is sound if no case is lost when a cell is replaced by its parts. Each function says why none is.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from raddt_layer.frozen.regions import leaf_functions, node_regions, split_functions

from ...controller.law import Law
from ...polytopes import Halfspaces
from ...problem.formulation import Formulation
from ...problem.model import Constraints
from ...problem.qp import Program
from .branch_and_bound import Cell, Space

ROOM = 1.001  # widens a bound that need not be tight, by far more than float32 rounds

_ROOT = 0


def rounding(terms: int) -> float:
    """A float32 sum of so many products and a constant errs by at most this share of the terms' magnitudes, in any
    order, with or without fused operations."""
    return (terms + 3) * 2.0**-24


class Branch(NamedTuple):
    """A child of a split, and the row of the states that may go there."""

    node: int
    row: np.ndarray


class Regions:
    """The rows that describe a law. Input j is one output of a tree, whose nodes are numbered with the splits first.

    A `sign` picks a side: 1 is upward and -1 downward.

    Attributes:
        units: of each entry of [v, 1], in the user's units.
        space: its box holds the domain, and every input that the law gives there. Its lifted polytope holds the states
            that are within their bounds and feasible for `program`; without a program it holds all.
    """

    def __init__(self, law: Law, formulation: Formulation, program: Program | None) -> None:
        self.n_states = formulation.n_states
        self.n_inputs = formulation.n_inputs
        self.units = np.concatenate([formulation.half_width, formulation.input_range, formulation.input_range, [1]])
        self._trees = [tree for tree, _ in law.outputs]
        self._safeguards = law.safeguards
        self._extent = np.append(np.abs(law.safeguards.domain).max(axis=0), 1)  # the largest |[x, 1]|

        self._planes = [split_functions(tree) for tree in self._trees]
        self._leaf_laws = [leaf_functions(tree)[:, k] for tree, k in law.outputs]

        inputs = self._input_box()
        box = np.hstack([law.safeguards.domain, inputs, inputs]) / self.units[:-1]
        feasible = self.no_rows() if program is None else _feasible_polytope(formulation, program)
        self.space = Space(box, feasible)

    def no_rows(self) -> np.ndarray:
        return np.zeros((0, len(self.units)))

    def states(self, points: np.ndarray) -> np.ndarray:
        """From an LP's points (..., variables) to their states, in the user's units."""
        return points[..., : self.n_states] * self.units[: self.n_states]

    def column(self, j: int, second: bool = False) -> int:
        """The place of u[j] in v, or that of u'[j]."""
        return self.n_states + j + (self.n_inputs if second else 0)

    def same_tree(self, j: int, other: int) -> bool:
        """Whether one walk down one tree gives both inputs."""
        return self._trees[j] is self._trees[other]

    def n_splits(self, j: int) -> int:
        return len(self._planes[j])

    def branches(self, j: int, split: int) -> tuple[Branch, Branch]:
        """Left and right. They overlap in a thin slab around the plane, in which rounding decides."""
        tree = self._trees[j]
        plane = self._planes[j][split]
        return Branch(tree.left[split], self._row(plane)), Branch(tree.right[split], self._row(-plane))

    def paths(self, j: int) -> list[np.ndarray]:
        """For each split, the rows of the states that may reach it."""
        return [self._row(region.rows) for region in node_regions(self._trees[j])[: self.n_splits(j)]]

    def leaf_law(self, j: int, node: int) -> np.ndarray:
        """The affine function that gives input j at this leaf, before it is clipped."""
        return self._leaf_laws[j][node - self.n_splits(j)]

    def guard_law(self, j: int) -> np.ndarray | None:
        """The affine function that gives input j in the guard, if there is one."""
        guard = self._safeguards.guard
        return None if guard is None else np.append(guard.gain[j], 0)

    def around_guard(self) -> np.ndarray:
        """The rows of a box that holds the guard and its rim: where |shape @ x| ≤ 1, so is each of its entries."""
        guard = self._safeguards.guard
        assert guard is not None
        sides = [np.append(sign * axis, -ROOM) for axis in guard.shape for sign in (1, -1)]
        return self._row(np.array(sides))

    def limits(self, j: int, sign: float) -> list[np.ndarray]:
        """The affine functions at which clipping stops input j on this side: its bound, and any rate limit."""
        column = self.column(j)
        bound = self.space.box[_side(sign), column] * self.units[column]
        constant = np.append(np.zeros(self.n_states), bound)
        return [constant, *self._rate_limits(j, sign)]

    def rate_limit_rows(self, j: int, sign: float, second: bool = False) -> np.ndarray:
        """The row, if there is one, that keeps u[j] or u'[j] from passing its rate limit on this side.

        A bound wins over a rate limit, so this holds where the previous input is within its bounds.
        """
        rows = [self._not_beyond(limit, self.column(j, second), sign) for limit in self._rate_limits(j, sign)]
        return np.vstack([self.no_rows(), *rows])

    def at_most(self, function: np.ndarray, j: int, sign: float, second: bool = False) -> np.ndarray:
        """The rows that keep u[j] or u'[j] from passing an affine function, or its rate limit, on this side."""
        row = self._not_beyond(function, self.column(j, second), sign)
        return np.vstack([row, self.rate_limit_rows(j, sign, second)])

    def _rate_limits(self, j: int, sign: float) -> list[np.ndarray]:
        """The previous input plus its largest change on this side, as an affine function; or none."""
        changes = self._safeguards.du_bounds
        previous = self._safeguards.previous_input
        if changes is None or previous is None:
            return []
        change = changes[_side(sign), j]
        if not np.isfinite(change):
            return []
        previous_input = np.eye(self.n_states)[previous + j]
        return [np.append(previous_input, change)]

    def _row(self, function: np.ndarray) -> np.ndarray:
        """The row that holds wherever float32 may find an affine function to be at most 0. It takes a stack too."""
        largest_error = rounding(self.n_states) * np.abs(function) @ self._extent
        row = np.zeros((*function.shape[:-1], len(self.units)))
        row[..., : self.n_states] = function[..., :-1]
        row[..., -1] = function[..., -1] - largest_error
        return row * self.units

    def _not_beyond(self, function: np.ndarray, column: int, sign: float) -> np.ndarray:
        """The row for sign * (the input in this column - the function as float32 may compute it) ≤ 0."""
        row = self._row(-sign * function)
        row[column] = sign * self.units[column]
        return row

    def _input_box(self) -> np.ndarray:
        """(2, inputs): finite bounds on every input that the law gives in the domain, as the LPs need them.

        Before it is clipped to its bounds, an input is a leaf's value or the guard's, which a rate limit may move
        toward the previous input. So it is no larger than the largest of those three.
        """
        largest = np.array([ROOM * (np.abs(laws) @ self._extent).max() for laws in self._leaf_laws])
        guard = self._safeguards.guard
        if guard is not None:
            largest = np.maximum(largest, ROOM * np.abs(guard.gain) @ self._extent[:-1])
        previous = self._safeguards.previous_input
        if previous is not None:
            largest = np.maximum(largest, ROOM * self._extent[previous : previous + self.n_inputs])
        low, high = self._safeguards.u_bounds
        return np.clip([-largest, largest], low, high)


def _side(sign: float) -> int:
    """The place in a pair [low, high] of the bound that a move in this direction meets."""
    return 1 if sign > 0 else 0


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
        one of the lower limits, and each of these cases is a part. The tree's other inputs come from the same leaf.
        """
        siblings = [i for i in inputs[1:] if regions.same_tree(i, j)]
        others = [i for i in inputs[1:] if i not in siblings]
        harmful = np.sign(objective[regions.column(j)])
        for ceiling in [regions.leaf_law(j, node), *regions.limits(j, -harmful)]:
            capped = np.vstack([rows, regions.at_most(ceiling, j, harmful)])
            yield _excess_cell(regions, objective, capped, [*siblings, *others], node if siblings else _ROOT)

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
        for split, path in enumerate(self.regions.paths(self.j)):
            left, right = self.regions.branches(self.j, split)
            on_plane = np.vstack([path, left.row, right.row])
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


def _feasible_polytope(formulation: Formulation, program: Program) -> np.ndarray:
    """The rows, in [v, w, 1], of the states that are within their bounds and from which the MPC has a plan w.

    The feasible set itself may have very many faces. With the plan as further variables, it needs only the QP's rows.
    """
    has_plan = _plan_rows(program, formulation)
    in_bounds = _state_bound_rows(formulation.model.rows, formulation.half_width, n_variables=has_plan.normals.shape[1])
    normals, limits = has_plan.join(in_bounds)
    rows = np.column_stack([normals, -limits])
    return rows / np.abs(normals).max(axis=1, keepdims=True, initial=1e-100)


def _plan_rows(program: Program, formulation: Formulation) -> Halfspaces:
    """The QP's constraints, low ≤ D x + M w ≤ high. They leave u and u' free."""
    on_states = program.D * formulation.half_width
    on_inputs = np.zeros((len(on_states), 2 * formulation.n_inputs))
    on_plan = program.M * _plan_unit(program, on_states)
    return Halfspaces.between(program.low, np.hstack([on_states, on_inputs, on_plan]), program.high)


def _plan_unit(program: Program, on_states: np.ndarray) -> float:
    """A unit for w, the root of a cost, in which it moves a typical constraint about as much as the states do."""
    steered = program.M.any(axis=1)
    if not steered.any():
        return 1.0
    return float(np.median(np.abs(on_states[steered]).sum(axis=1))) or 1.0


def _state_bound_rows(constraints: Constraints, half_width: np.ndarray, n_variables: int) -> Halfspaces:
    """The constraints on states alone, at the present state. The QP has them only from the next one on."""
    constraints = constraints.take(constraints.on_states_alone)
    matrix = np.zeros((len(constraints.names), n_variables))
    matrix[:, : len(half_width)] = constraints.after * half_width
    low, high = constraints.bounds.T
    return Halfspaces.between(low, matrix, high)
