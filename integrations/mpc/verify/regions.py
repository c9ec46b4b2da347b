"""A controller's float32 tables as linear inequalities, widened by all that rounding can do.

The variables are v = [x, u, u'], in units of the half-widths and the input ranges; u' is a second input at the same
state, for comparing two laws. A row r means r @ [v, 1] ≤ 0.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ..controller.controller import PiecewiseAffineController
from ..problem.formulation import Problem
from ..problem.model import Constraints
from ..problem.qp import Program
from .polytopes import Cell, Space


def rounding(terms: int) -> float:
    """A float32 sum of so many products and a constant errs by at most this share of the terms' magnitudes, in any
    order, with or without fused operations."""
    return (terms + 3) * 2.0**-24


class Regions:
    """With `program`, the lifted set of `space` is that MPC's feasible set within the state bounds; else the domain."""

    def __init__(self, controller: PiecewiseAffineController, problem: Problem, program: Program | None) -> None:
        model = problem._model
        self.envelope, self.trees = controller._envelope, controller.trees
        self.n, self.m, self.spans = problem.n_states, problem.n_inputs, problem._input_range
        self.units = np.concatenate([problem._half_width, self.spans, self.spans, [1]])
        self.extent = np.append(np.abs(self.envelope.domain).max(axis=0), 1)
        self.planes = [np.column_stack([tree.split_weight, -tree.split_threshold]) for tree in self.trees]
        self.laws = [np.column_stack([np.asarray(tree.leaf_weight)[:, 0], tree.leaf_bias]) for tree in self.trees]
        reach = np.array([1.001 * (np.abs(laws) @ self.extent).max() for laws in self.laws])
        if (guard := self.envelope.guard) is not None:
            reach = np.maximum(reach, 1.001 * np.abs(guard.gain) @ self.extent[:-1])
        if (previous := self.envelope.previous_input) is not None:  # a rate limit keeps the input near that
            reach = np.maximum(reach, 1.001 * self.extent[previous : previous + self.m])
        inputs = np.clip([-reach, reach], *self.envelope.u_bounds)
        lifted = np.zeros((0, len(self.units)))
        if program is not None:
            on_x = program.D * self.units[: self.n]
            steered = program.M.any(axis=1)
            w_unit = np.median(np.abs(on_x[steered]).sum(axis=1)) if steered.any() else 1.0  # the root of a cost
            matrix = np.hstack([on_x, np.zeros((len(on_x), 2 * self.m)), program.M * (w_unit or 1.0)])
            lifted = np.vstack([np.column_stack([matrix, -program.high]), np.column_stack([-matrix, program.low])])
            kept = model.rows.take(model.rows.on_states_alone)  # the state itself is within its bounds
            now = np.pad(kept.after * self.units[: self.n], ((0, 0), (0, matrix.shape[1] - self.n)))
            now = np.vstack([np.column_stack([now, -kept.bounds[:, 1]]), np.column_stack([-now, kept.bounds[:, 0]])])
            lifted = np.vstack([lifted, now])
            lifted /= np.abs(lifted[:, :-1]).max(axis=1, keepdims=True, initial=1e-100)
        box = np.hstack([self.envelope.domain, inputs, inputs]) / self.units[:-1]
        self.space = Space(box, lifted[np.isfinite(lifted[:, -1])])

    def row(self, on_state: np.ndarray, input: int = 0, sign: float = 0.0) -> np.ndarray:
        """on_state @ [x, 1] + sign * u[input] ≤ its rounding error. Inputs from m on are those of u'."""
        row = np.zeros(len(self.units))
        row[: self.n], row[self.n + input] = on_state[:-1], sign
        row[-1] = on_state[-1] - rounding(self.n) * np.abs(on_state) @ self.extent
        return row * self.units

    def sides(self, j: int, split: int) -> Iterator[tuple[int, np.ndarray]]:
        """Each child, and the row of the states that may go there."""
        yield self.trees[j].left[split], self.row(self.planes[j][split])
        yield self.trees[j].right[split], self.row(-self.planes[j][split])

    def rate_limit(self, j: int, sign: float) -> list[np.ndarray]:
        """As a law, the highest input that the rate limit allows for sign 1, and the lowest for -1; if there is one."""
        rates, previous = self.envelope.du_bounds, self.envelope.previous_input
        if rates is None or previous is None or not np.isfinite(step := rates[int(sign > 0), j]):
            return []
        return [np.append(np.eye(self.n)[previous + j], step)]

    def at_most(self, law: np.ndarray, input: int, sign: float) -> np.ndarray:
        """The rows that keep sign * u[input] from passing sign * law, and the rate limit on that side."""
        return np.array([self.row(-sign * cap, input, sign) for cap in [law, *self.rate_limit(input % self.m, sign)]])

    def next_step(self, rows: Constraints, on_x: np.ndarray, on_u: np.ndarray, scales: np.ndarray) -> Iterator[Cell]:
        """Cells for the most by which each constraint can be passed in one step, in units of its scale."""
        for i, side in zip(*np.nonzero(np.isfinite(rows.bounds)), strict=True):
            objective = np.concatenate([on_x[i], on_u[i], np.zeros(self.m), [-rows.bounds[i, side]]]) * self.units
            objective *= (2 * side - 1) / scales[i]
            slopes = objective[self.n : self.n + self.m]
            inputs = [j for j in np.argsort(-np.abs(slopes)).tolist() if slopes[j]]
            rates = [
                self.row(-np.sign(slopes[j]) * cap, j, np.sign(slopes[j]))
                for j in inputs
                for cap in self.rate_limit(j, np.sign(slopes[j]))
            ]
            yield self._descend(objective, np.reshape(rates, (-1, len(self.units))), inputs, 0)

    def _descend(self, objective: np.ndarray, rows: np.ndarray, inputs: list[int], node: int) -> Cell:
        """Go down the tree of each of the `inputs` in turn. Those still to come may be anywhere in their limits."""

        def parts() -> Iterator[Cell]:
            j, sign = inputs[0], np.sign(objective[self.n + inputs[0]])
            if node < len(self.planes[j]):
                for child, row in self.sides(j, node):
                    yield self._descend(objective, np.vstack([rows, row]), inputs, child)
                return
            # Clipping lifts the law to the limits on the other side, so the input is at most the largest of these.
            far = np.append(np.zeros(self.n), self.space.box[int(sign < 0), self.n + j] * self.spans[j])
            for law in (self.laws[j][node - len(self.planes[j])], far, *self.rate_limit(j, -sign)):
                yield self._descend(objective, np.vstack([rows, self.at_most(law, j, sign)]), inputs[1:], 0)

        return Cell(objective, rows, parts if inputs else None, feasible_only=True)

    def jumps(self) -> Iterator[Cell]:
        """Cells for the largest difference between two laws that meet, in units of the input's range."""
        for j, planes in enumerate(self.planes):
            anything = np.append(np.zeros(len(self.units) - 1), np.ptp(self.space.box[:, self.n + j]))
            paths = {0: np.zeros((0, len(self.units)))}
            for split in range(len(planes)):
                (left, below), (right, above) = self.sides(j, split)
                paths[left], paths[right] = np.vstack([paths[split], below]), np.vstack([paths[split], above])
                yield self._pair(j, anything, np.vstack([paths[split], below, above]), left, right)
            if (guard := self.envelope.guard) is not None:  # its rim lies within this box
                around = [self.row(np.append(sign * row, -1.001)) for row in guard.shape for sign in (1, -1)]
                yield self._pair(j, anything, np.array(around), 0, 2 * len(planes) + 1)

    def _pair(self, j: int, anything: np.ndarray, rows: np.ndarray, first: int, second: int) -> Cell:
        """Two nodes whose regions may touch. The node after the last leaf is the guard."""
        first, second, n_splits = min(first, second), max(first, second), len(self.planes[j])

        def parts() -> Iterator[Cell]:
            if first < n_splits:
                for child, row in self.sides(j, first):
                    yield self._pair(j, anything, np.vstack([rows, row]), child, second)
                return
            gain = np.zeros(self.n) if self.envelope.guard_gain is None else self.envelope.guard_gain[j]
            laws = [
                self.laws[j][t] if t <= n_splits else np.append(gain, 0) for t in (first - n_splits, second - n_splits)
            ]
            unit = np.eye(len(self.units))
            for high, low in (laws, laws[::-1]):
                both = np.vstack([rows, self.at_most(high, j, 1), self.at_most(low, self.m + j, -1)])
                final = Cell(unit[self.n + j] - unit[self.n + self.m + j], both, None, feasible_only=True)
                yield final._replace(parts=partial(iter, [final]), feasible_only=False)  # a cheap bound first

        return Cell(anything, rows, parts)
