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
"""

from typing import NamedTuple

import numpy as np

from raddt_layer import FrozenTree

from ..controller.law import Law
from ..problem.formulation import Formulation
from ..problem.qp import Program
from .feasible_set import feasible_polytope
from .polytopes import Space

_ROOM = 1.001  # widens a bound that need not be tight, by far more than float32 rounds


def rounding(terms: int) -> float:
    """A float32 sum of so many products and a constant errs by at most this share of the terms' magnitudes, in any
    order, with or without fused operations."""
    return (terms + 3) * 2.0**-24


class Branch(NamedTuple):
    """A child of a split, and the row of the states that may go there."""

    node: int
    row: np.ndarray


class Regions:
    """The rows that describe a law. Input j has tree j, whose nodes are numbered with the splits before the leaves.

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
        self._trees = law.trees
        self._safeguards = law.safeguards
        self._extent = np.append(np.abs(law.safeguards.domain).max(axis=0), 1)  # the largest |[x, 1]|

        self._planes = [_split_functions(tree) for tree in law.trees]
        self._leaf_laws = [_leaf_functions(tree) for tree in law.trees]

        inputs = self._input_box()
        box = np.hstack([law.safeguards.domain, inputs, inputs]) / self.units[:-1]
        feasible = self.no_rows() if program is None else feasible_polytope(formulation, program)
        self.space = Space(box, feasible)

    def no_rows(self) -> np.ndarray:
        return np.zeros((0, len(self.units)))

    def states(self, points: np.ndarray) -> np.ndarray:
        """From an LP's points (..., variables) to their states, in the user's units."""
        return points[..., : self.n_states] * self.units[: self.n_states]

    def column(self, j: int, second: bool = False) -> int:
        """The place of u[j] in v, or that of u'[j]."""
        return self.n_states + j + (self.n_inputs if second else 0)

    def n_splits(self, j: int) -> int:
        return len(self._planes[j])

    def branches(self, j: int, split: int) -> tuple[Branch, Branch]:
        """Left and right. They overlap in a thin slab around the plane, in which rounding decides."""
        tree = self._trees[j]
        plane = self._planes[j][split]
        return Branch(tree.left[split], self._row(plane)), Branch(tree.right[split], self._row(-plane))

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
        sides = [np.append(sign * axis, -_ROOM) for axis in guard.shape for sign in (1, -1)]
        return np.array([self._row(side) for side in sides])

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
        """The row that holds wherever float32 may find an affine function to be at most 0."""
        largest_error = rounding(self.n_states) * np.abs(function) @ self._extent
        row = np.zeros(len(self.units))
        row[: self.n_states] = function[:-1]
        row[-1] = function[-1] - largest_error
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
        largest = np.array([_ROOM * (np.abs(laws) @ self._extent).max() for laws in self._leaf_laws])
        guard = self._safeguards.guard
        if guard is not None:
            largest = np.maximum(largest, _ROOM * np.abs(guard.gain) @ self._extent[:-1])
        previous = self._safeguards.previous_input
        if previous is not None:
            largest = np.maximum(largest, _ROOM * self._extent[previous : previous + self.n_inputs])
        low, high = self._safeguards.u_bounds
        return np.clip([-largest, largest], low, high)


def _split_functions(tree: FrozenTree) -> np.ndarray:
    """(splits, states + 1): each is positive where its split goes right."""
    return np.column_stack([tree.split_weight, -tree.split_threshold])


def _leaf_functions(tree: FrozenTree) -> np.ndarray:
    """(leaves, states + 1): each gives the tree's one output."""
    weights = np.asarray(tree.leaf_weight)[:, 0]
    return np.column_stack([weights, tree.leaf_bias])


def _side(sign: float) -> int:
    """The place in a pair [low, high] of the bound that a move in this direction meets."""
    return 1 if sign > 0 else 0
