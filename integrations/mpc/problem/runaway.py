"""The MPC's moves at states from which bounded inputs cannot catch an unstable plant.

There nearly all inputs sit on a bound, and the cost grows exponentially with the horizon. DAQP, a dual method,
factorises the active constraints, which are then too close to dependent, and calls the state infeasible. A primal
method factorises the few free inputs instead. This one knows only input bounds: it is bounded-variable least squares.
SciPy's does not tell rounding from a slope, and at such growth may stop at a wrong move.

Here `inputs` are those of all planned moves in one vector. Each is either *fixed* on one of its bounds, or *free*.
"""

import numpy as np

from .model import Model

_LARGEST_GROWTH = 1e100  # the prediction ends here, so that its squares do not overflow
_ROUNDING = 1e-13  # of a sum, relative to the sizes of its terms
_TRUSTED = 1e-5  # the most of the residual that may be rounding
_TURNS_PER_INPUT = 10  # each turn frees an input or fixes some; more turns than this are taken for a cycle


class RunawaySolver:
    """Minimise the MPC's cost, written as |residual @ [x, inputs]|², within the input bounds."""

    def __init__(self, model: Model, horizon: int) -> None:
        self.model = model
        steps, final_state = model.predictions(horizon, np.zeros_like(model.lqr), _LARGEST_GROWTH)
        self.n_moves = model.planned_moves(len(steps))
        n_variables = len(model.A) + len(model.lqr) * self.n_moves  # fewer, if the prediction has ended early
        self.residual = model.residuals(steps, final_state)[:, :n_variables]
        self.low, self.high = np.tile(model.u_bounds, self.n_moves)

        rows = model.all_rows()
        self.constraints = np.vstack(np.hstack(model.on_step(rows)) @ steps)[:, :n_variables]
        self.constraint_bounds = np.tile(rows.bounds, (len(steps), 1)).T

    def laws(self, x: np.ndarray) -> list[np.ndarray | None]:
        """For each of the states (rows, states), the law (inputs, states + 1) whose first move is law @ [x, 1].

        None where the best inputs break another constraint, or rounding leaves them in doubt.
        """
        model, states, moves = self.model, x, []
        for _ in range(self.n_moves):  # the clipped LQR has most inputs on the right bound already
            moves.append((states @ model.lqr.T).clip(*model.u_bounds))
            states = states @ model.A.T + moves[-1] @ model.B.T
        return list(map(self._law, x, np.hstack(moves)))

    def _law(self, x: np.ndarray, inputs: np.ndarray) -> np.ndarray | None:
        """Improve `inputs` until the free ones are at their best, and no fixed one is worth freeing."""
        free = (inputs > self.low) & (inputs < self.high)
        on_inputs = self.residual[:, len(x) :]
        for _ in range(_TURNS_PER_INPUT * len(inputs)):
            law = self._solve_free_inputs(free, inputs)
            target = law @ np.append(x, 1)
            if (target.clip(self.low, self.high) != target).any():
                inputs, on_bound = self._advance_to_first_bound(inputs, target)
                free &= ~on_bound
                continue

            inputs = target
            point = np.append(x, inputs)
            residual, rounding = _product(self.residual, point)
            slope = residual @ on_inputs
            is_unclear = ~free & (np.abs(slope) < rounding @ np.abs(on_inputs))
            can_go_downhill = np.where(slope > 0, inputs > self.low, inputs < self.high) & (slope != 0)
            worth_freeing = ~free & can_go_downhill & ~is_unclear
            if worth_freeing.any():
                free[worth_freeing.argmax()] = True
                continue

            is_clear = not is_unclear.any() and rounding.max() <= _TRUSTED * np.abs(residual).max()
            values, rounding = _product(self.constraints, point)
            low, high = self.constraint_bounds
            is_kept = ((values >= low - rounding) & (values <= high + rounding)).all()
            return law[: self.model.B.shape[1]] if is_clear and is_kept else None
        return None

    def _solve_free_inputs(self, free: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """(inputs, states + 1): the best free inputs as affine functions of x, and the fixed ones as they are."""
        on_x, on_inputs = np.hsplit(self.residual, [len(self.model.A)])
        law = np.zeros((len(inputs), on_x.shape[1] + 1))
        law[~free, -1] = inputs[~free]
        without_free = np.column_stack([on_x, on_inputs @ law[:, -1]])  # the residual, as a function of [x, 1]
        on_free = on_inputs[:, free]
        sizes = np.linalg.norm(on_free, axis=0)  # early inputs have far larger effects than late ones
        law[free] = np.linalg.lstsq(on_free / sizes, -without_free)[0] / sizes[:, None]
        return law

    def _advance_to_first_bound(self, inputs: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Go straight toward `target` until a bound is met. Returns the inputs there, and which of them met it."""
        allowed = target.clip(self.low, self.high)
        blocked = allowed != target
        share_of_way = np.full(len(inputs), np.inf)
        share_of_way[blocked] = (allowed - inputs)[blocked] / (target - inputs)[blocked]
        on_bound = share_of_way == share_of_way.min()
        advanced = inputs + share_of_way.min() * (target - inputs)
        return np.where(on_bound, allowed, advanced), on_bound


def _product(matrix: np.ndarray, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Its entries, and how much of each may be rounding."""
    return matrix @ vector, _ROUNDING * np.abs(matrix) @ np.abs(vector)
