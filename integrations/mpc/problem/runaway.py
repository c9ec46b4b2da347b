"""The MPC's moves at states from which bounded inputs cannot catch an unstable plant.

There nearly all inputs sit on a bound, and the cost grows exponentially with the horizon. DAQP, a dual method,
factorises the active constraints, which are then too close to dependent, and calls the state infeasible. A primal
method factorises the few free inputs instead. This one knows only input bounds: it is bounded-variable least squares.
"""

from typing import NamedTuple

import numpy as np

from .model import Model

_LARGEST_GROWTH = 1e100  # the prediction ends here, so that its squares do not overflow
_ROUNDING = 1e-13  # of a sum, relative to the sizes of its terms
_TRUSTED = 1e-5  # the most of the residual that may be rounding


class Plan(NamedTuple):
    """The best inputs over the horizon that keep their bounds."""

    law: np.ndarray  # (inputs, states + 1): the first move is law @ [x, 1]
    keeps_constraints: bool  # whether it keeps the others too, and so solves the whole problem


class Runaway:
    """Minimise |residual @ [x, inputs]|² within the input bounds, where `inputs` are those of all steps."""

    def __init__(self, model: Model, horizon: int) -> None:
        self.model = model
        n, m = model.B.shape
        rows = model.input_rows().join(model.rows)
        stage_root, on_step = _root(model.stage), np.hstack(model.on_step(rows))
        state = np.eye(n, n + m * horizon)
        residuals, constraints = [], []
        for step in range(horizon):
            state_and_input = np.vstack([state, np.eye(m, state.shape[1], n + step * m)])
            residuals.append(stage_root @ state_and_input)
            constraints.append(on_step @ state_and_input)
            state = np.hstack([model.A, model.B]) @ state_and_input
            if np.abs(state).max() > _LARGEST_GROWTH:
                break
        self.steps = len(constraints)
        width = n + m * self.steps
        self.residual = np.vstack([*residuals, _root(model.terminal) @ state])[:, :width]
        self.constraints = np.vstack(constraints)[:, :width]
        self.constraint_bounds = np.tile(rows.bounds, (self.steps, 1)).T
        self.low, self.high = np.tile(model.u_bounds, self.steps)

    def plans(self, x: np.ndarray) -> list[Plan | None]:
        """For each state. None where rounding leaves the answer in doubt."""
        return [self._plan(state, start) for state, start in zip(x, self._clipped_lqr(x), strict=True)]

    def _clipped_lqr(self, x: np.ndarray) -> np.ndarray:
        """A start that has most inputs on the right bound already."""
        model, moves = self.model, []
        for _ in range(self.steps):
            moves.append((x @ model.lqr.T).clip(*model.u_bounds))
            x = x @ model.A.T + moves[-1] @ model.B.T
        return np.hstack(moves)

    def _plan(self, x: np.ndarray, inputs: np.ndarray) -> Plan | None:
        on_inputs = self.residual[:, len(x) :]
        free = (inputs > self.low) & (inputs < self.high)
        for _ in range(10 * len(inputs)):  # each turn frees an input or fixes some; more turns mean a cycle
            law = self._best_for_free(free, inputs)
            wanted = law @ np.append(x, 1)
            allowed = wanted.clip(self.low, self.high)
            if (blocked := allowed != wanted).any():  # go only as far as the first bound on the way
                shares = np.where(blocked, (allowed - inputs) / np.where(blocked, wanted - inputs, 1), np.inf)
                first = shares == shares.min()
                inputs = np.where(first, allowed, inputs + shares.min() * (wanted - inputs))
                free &= ~first
                continue
            inputs = wanted
            point = np.append(x, inputs)
            residual = self.residual @ point
            noise = _ROUNDING * np.abs(self.residual) @ np.abs(point)
            slope = residual @ on_inputs
            has_room = np.where(slope > 0, inputs > self.low, inputs < self.high)
            unclear = ~free & (np.abs(slope) < noise @ np.abs(on_inputs))
            gains = ~free & has_room & ~unclear & (slope != 0)
            if gains.any():
                free[gains.argmax()] = True
            elif not unclear.any() and noise.max() <= _TRUSTED * np.abs(residual).max():
                return Plan(law[: self.model.B.shape[1]], self._keeps_constraints(point))
            else:
                break
        return None

    def _best_for_free(self, free: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """(inputs of all steps, states + 1): the free ones as affine functions of x, and the others as they are."""
        on_x, on_inputs = np.hsplit(self.residual, [len(self.model.A)])
        law = np.zeros((len(inputs), on_x.shape[1] + 1))
        law[~free, -1] = inputs[~free]
        sizes = np.linalg.norm(on_inputs[:, free], axis=0)
        given = np.column_stack([on_x, on_inputs @ law[:, -1]])
        law[free] = np.linalg.lstsq(on_inputs[:, free] / sizes, -given)[0] / sizes[:, None]
        return law

    def _keeps_constraints(self, point: np.ndarray) -> bool:
        values = self.constraints @ point
        noise = _ROUNDING * np.abs(self.constraints) @ np.abs(point)
        low, high = self.constraint_bounds
        return bool(((values >= low - noise) & (values <= high + noise)).all())


def _root(weight: np.ndarray) -> np.ndarray:
    """A matrix whose square, rootᵀ root, is the positive semidefinite `weight`."""
    sizes = np.sqrt(np.where(weight.diagonal() > 0, weight.diagonal(), 1))
    values, vectors = np.linalg.eigh(weight / sizes / sizes[:, None])
    return (vectors * np.sqrt(values.clip(0))).T * sizes * (weight.diagonal() > 0)
