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

import numpy as np

from raddt_layer.frozen.regions import leaf_functions, node_regions, split_functions

from ...controller.law import Law
from ...polytopes import Halfspaces
from ...problem.formulation import Formulation
from ...problem.linear.formulation import LinearFormulation
from ...problem.qp import Program
from .branch_and_bound import Cell, Space

ROOM = 1.001  # widens a bound that need not be tight, by far more than float32 rounds

_ROOT = 0


def rounding(terms: int) -> float:
    """A float32 sum of so many products and a constant errs by at most this share of the terms' magnitudes.

    That holds in any order, with or without fused operations.
    """
    return (terms + 3) * 2.0**-24


class Regions:
    """The cells of a law. Input j is one output of a tree, whose nodes are numbered with the splits first.

    The guard counts as one more leaf, after the last. A `sign` picks a side: 1 is upward and -1 downward.

    Attributes:
        space: its box holds the domain, and every input that the law gives there. Its lifted polytope holds the states
            that are within their bounds and feasible for `program`, the MPC's QP with all constraints hard. A
            `ControlLaw` has no program, and then it holds all.
    """

    def __init__(self, law: Law, formulation: Formulation) -> None:
        self.law, self.formulation = law, formulation
        self._n, self._m = formulation.n_states, formulation.n_inputs
        self._units = np.concatenate([formulation.half_width, formulation.input_range, formulation.input_range, [1]])
        self._extent = np.append(np.abs(law.safeguards.domain).max(axis=0), 1)  # the largest |[x, 1]|
        self._trees = [tree for tree, _ in law.outputs]
        self._planes = [split_functions(tree) for tree in self._trees]
        self._leaves = [leaf_functions(tree)[:, k] for tree, k in law.outputs]
        if (guard := law.safeguards.guard) is not None:
            self._leaves = [np.vstack([own, np.append(guard.gain[j], 0)]) for j, own in enumerate(self._leaves)]

        # LPs need finite bounds. Before it is clipped to its own, an input is a leaf's value, which a rate limit may
        # move toward the previous input. So it is no larger than the larger of those two.
        largest = np.array([(np.abs(leaves) @ self._extent).max() for leaves in self._leaves])
        if (previous := law.safeguards.previous_input) is not None:
            largest = np.maximum(largest, self._extent[previous : previous + self._m])
        self._input_box = np.clip([-ROOM * largest, ROOM * largest], *law.safeguards.u_bounds)
        box = np.hstack([law.safeguards.domain, self._input_box, self._input_box]) / self._units[:-1]
        self._no_rows = np.zeros((0, len(self._units)))
        self.program, self.space = None, Space(box, self._no_rows)
        if isinstance(formulation, LinearFormulation):
            self.program = Program(formulation.model, formulation.horizon)
            self.space = Space(box, _feasible_polytope(formulation, self.program))

    def states(self, points: np.ndarray) -> np.ndarray:
        """From an LP's points (..., variables) to their states, in the user's units."""
        return points[..., : self._n] * self._units[: self._n]

    def excess_cells(self) -> Iterator[Cell]:
        """By how much of its scale can one step of the trees, from a feasible state, pass a constraint?

        There is a cell for each bound of each constraint. It starts with the inputs anywhere within their limits.
        """
        model = self.formulation.model
        on_states, on_inputs = model.on_step(model.rows)
        for i, is_upper in np.argwhere(np.isfinite(model.rows.bounds)):
            beyond = np.concatenate([on_states[i], on_inputs[i], np.zeros(self._m), [-model.rows.bounds[i, is_upper]]])
            objective = beyond * self._units * ((1 if is_upper else -1) / self.formulation.scales[i])

            # The tree of the input that matters most comes first, as it lowers the bound the most.
            slopes = objective[self._n : self._n + self._m]
            inputs = [j for j in np.argsort(-np.abs(slopes)).tolist() if slopes[j] != 0]
            rate_limits = [self._at_most([], j, np.sign(slopes[j])) for j in inputs]
            yield self._excess(objective, np.vstack([self._no_rows, *rate_limits]), inputs, _ROOT)

    def _excess(self, objective: np.ndarray, rows: np.ndarray, inputs: list[int], node: int) -> Cell:
        """The states that reach `node` in the tree of the first of `inputs`. The others' trees are still to come."""
        if not inputs:
            return Cell(objective, rows, None, feasible_only=True)
        j, *later = inputs
        leaf = node - len(self._planes[j])

        def parts_at_split() -> Iterator[Cell]:
            for child, child_rows in self._branches(j, node, rows):
                yield self._excess(objective, child_rows, inputs, child)

        def parts_at_leaf() -> Iterator[Cell]:
            """Say that a higher input does more harm; the other case is its mirror image.

            Clipping raises the leaf's value only up to a lower limit. So the input is at most the leaf's value, or at
            most one of the lower limits, and each case is a part. The tree's other inputs come from the same leaf.
            """
            siblings = [i for i in later if self._trees[i] is self._trees[j]]
            others = [i for i in later if i not in siblings]
            harmful = np.sign(objective[self._n + j])
            bound = np.append(np.zeros(self._n), self._input_box[int(harmful < 0), j])
            for ceiling in [self._leaves[j][leaf], bound, *self._rate_limits(j, -harmful)]:
                capped = np.vstack([rows, self._at_most([ceiling], j, harmful)])
                yield self._excess(objective, capped, [*siblings, *others], node if siblings else _ROOT)

        return Cell(objective, rows, parts_at_split if leaf < 0 else parts_at_leaf, feasible_only=True)

    def jump_cells(self) -> Iterator[Cell]:
        """By how much of its range can an input differ between two leaves that meet?

        They can meet only on the plane of the split at which their paths part. Any leaf may meet the guard, within a
        box that holds that and its rim: where |shape @ x| ≤ 1, so is each of its entries.
        """
        for j, (tree, planes) in enumerate(zip(self._trees, self._planes, strict=True)):
            # Until both leaves are known, a jump may be the input's whole range. A cell with this constant objective
            # only finds out whether it is empty.
            whole_range = np.append(np.zeros(len(self._units) - 1), np.ptp(self.space.box[:, self._n + j]))
            for plane, region, children in zip(planes, node_regions(tree), tree.children, strict=False):
                yield self._meeting(whole_range, self._rows(np.vstack([region.rows, plane, -plane])), j, *children)
            if (guard := self.law.safeguards.guard) is not None:
                sides = np.array([np.append(sign * axis, -ROOM) for axis in guard.shape for sign in (1, -1)])
                yield self._meeting(whole_range, self._rows(sides), j, _ROOT, 2 * len(planes) + 1)

    def _meeting(self, whole_range: np.ndarray, rows: np.ndarray, j: int, *nodes: int) -> Cell:
        """The states that may reach both nodes."""
        first, second = sorted(nodes)  # so if the first is a leaf, both are
        n_splits = len(self._planes[j])

        def parts_at_split() -> Iterator[Cell]:
            for child, child_rows in self._branches(j, first, rows):
                yield self._meeting(whole_range, child_rows, j, child, second)

        def parts_at_leaves() -> Iterator[Cell]:
            one, other = self._leaves[j][[first - n_splits, second - n_splits]]
            yield self._difference(rows, j, higher=one, lower=other)
            yield self._difference(rows, j, higher=other, lower=one)

        return Cell(whole_range, rows, parts_at_split if first < n_splits else parts_at_leaves)

    def _difference(self, rows: np.ndarray, j: int, higher: np.ndarray, lower: np.ndarray) -> Cell:
        """The largest u - u', with u at most the one leaf's value and u' at least the other's.

        Both values are clipped to the same limits. Where they still differ after that, the higher one cannot have
        been raised, nor the lower one lowered. So the clipped values keep these rows.
        """
        objective = np.zeros(len(self._units))
        objective[[self._n + j, self._n + self._m + j]] = 1, -1
        rows = np.vstack([rows, self._at_most([higher], j, 1), self._at_most([lower], j, -1, second=True)])
        # The small LP over the whole domain comes first. Only a pair that then leads pays for the feasible set.
        return Cell(objective, rows, lambda: iter([Cell(objective, rows, None, feasible_only=True)]))

    def _branches(self, j: int, split: int, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each child and its rows. Every state takes one. They overlap in a thin slab, in which rounding decides."""
        for child, sign in (self._trees[j].left[split], 1), (self._trees[j].right[split], -1):
            yield child, np.vstack([rows, self._rows(sign * self._planes[j][[split]])])

    def _rate_limits(self, j: int, sign: float) -> list[np.ndarray]:
        """The previous input plus its largest change on this side, as an affine function; or none."""
        changes, previous = self.law.safeguards.du_bounds, self.law.safeguards.previous_input
        if changes is None or previous is None or not np.isfinite(change := changes[int(sign > 0), j]):
            return []
        return [np.append(np.eye(self._n)[previous + j], change)]

    def _at_most(self, functions: list[np.ndarray], j: int, sign: float, second: bool = False) -> np.ndarray:
        """The rows that keep u[j] or u'[j] from passing these affine functions, or its rate limit, on this side.

        A bound wins over a rate limit, so that row holds where the previous input is within its bounds.
        """
        rows = self._rows(-sign * np.reshape([*functions, *self._rate_limits(j, sign)], (-1, self._n + 1)))
        column = self._n + j + self._m * second
        rows[:, column] = sign * self._units[column]
        return rows

    def _rows(self, functions: np.ndarray) -> np.ndarray:
        """For each affine function, the row that holds wherever float32 may find it to be at most 0."""
        constants = functions[:, -1] - rounding(self._n) * np.abs(functions) @ self._extent
        return np.column_stack([functions[:, :-1], np.zeros((len(functions), 2 * self._m)), constants]) * self._units


def _feasible_polytope(formulation: Formulation, program: Program) -> np.ndarray:
    """The rows, in [v, w, 1], of the states that are within their bounds and from which the MPC has a plan w.

    The feasible set itself may have very many faces. With the plan as further variables, it needs only the QP's rows,
    low ≤ D x + M w ≤ high. Those have the constraints on states only from the next one on.
    """
    on_states = program.D * formulation.half_width
    # In this unit w, the root of a cost, moves a typical constraint about as much as the states do.
    reach = np.abs(on_states[program.M.any(axis=1)]).sum(axis=1)
    unit = (float(np.median(reach)) if len(reach) else 0.0) or 1.0
    on_plan = np.hstack([np.zeros((len(on_states), 2 * formulation.n_inputs)), program.M * unit])
    has_plan = Halfspaces.between(program.low, np.hstack([on_states, on_plan]), program.high)

    present = formulation.model.rows.take(formulation.model.rows.on_states_alone)
    on_present = np.pad(present.after * formulation.half_width, ((0, 0), (0, on_plan.shape[1])))
    normals, limits = has_plan.join(Halfspaces.between(present.bounds[:, 0], on_present, present.bounds[:, 1]))
    return np.column_stack([normals, -limits]) / np.abs(normals).max(axis=1, keepdims=True, initial=1e-100)
