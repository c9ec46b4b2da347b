"""The MPC's quadratic program, written as the search for the shortest vector that keeps some linear constraints.

The inputs of each step are written as u = lqr @ x + v, so that the predictions stay bounded even for an unstable plant.
The cost is then a quadratic in the initial state x and in the v of all steps. Completing the square, with a
triangular factor of the Hessian, leaves the *least-distance problem*

    minimise |w|²  subject to  low ≤ M w + D x ≤ high,    with the first move u = gain @ x + E w.

Beyond a control horizon the input is held instead, so those steps have no v.

w = 0 is the optimum without constraints, and |w|² is what keeping them adds to the cost. A soft constraint adds a
*slack* to w: an entry that moves the constraint's value back within its bounds, at the cost of its square.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from .model import Model
from .units import square_root


class LeastDistance(NamedTuple):
    """The problem above. Each row is one of `Model.all_rows` at one step of the horizon."""

    gain: np.ndarray  # (inputs, states)
    E: np.ndarray  # (inputs, entries of w)
    M: np.ndarray  # (rows, entries of w)
    D: np.ndarray  # (rows, states)
    bounds: np.ndarray  # (rows, 2): low and high
    constraint: np.ndarray  # (rows,): the index into `Model.all_rows`
    on_states_alone: np.ndarray  # (rows,) of bool: the rows that can be made soft

    def largest_over_steps(self, sizes: np.ndarray) -> np.ndarray:
        """Sizes (rows, ...), each replaced by the largest among the rows of the same constraint."""
        largest = np.zeros_like(sizes)
        np.maximum.at(largest, self.constraint, sizes)
        return largest[self.constraint]


def with_hard_constraints(model: Model, horizon: int) -> LeastDistance:
    """The MPC of this model, in which w has one entry for each input and planned move."""
    n, m = model.B.shape
    steps, final_state = _predictions(model, horizon)
    n_variables = final_state.shape[1]

    # The cost is |on_x x + on_v v|². Its Hessian is never formed, since that would square the growth of an unstable
    # plant under a held input.
    stage_residuals = (square_root(model.stage) @ steps).reshape(-1, n_variables)
    on_x, on_v = np.hsplit(np.vstack([stage_residuals, square_root(model.terminal) @ final_state]), [n])
    n_planned = on_v.shape[1]
    factor, coupling = np.hsplit(np.linalg.qr(np.hstack([on_v, on_x]), mode="r")[:n_planned], [n_planned])

    # Substitute v = optimum @ x + from_w @ w, which makes the cost |w|² plus a term in x alone.
    from_w = solve_triangular(factor, np.eye(n_planned))
    optimum = -from_w @ coupling

    rows = model.all_rows()
    needed = np.ones((horizon, len(rows.names)), bool)
    needed[model.planned_moves(horizon) :, : len(model.input_rows().names)] = False  # a held input keeps its limits
    constraint = np.nonzero(needed)[1]
    on_x, on_v = np.hsplit((np.hstack(model.on_step(rows)) @ steps)[needed], [n])
    return LeastDistance(
        gain=model.lqr + optimum[:m],
        E=from_w[:m],
        M=on_v @ from_w,
        D=on_x + on_v @ optimum,
        bounds=rows.bounds[constraint],
        constraint=constraint,
        on_states_alone=rows.on_states_alone[constraint],
    )


def with_slack_for_each_row(problem: LeastDistance, weight: float) -> LeastDistance:
    """Each violation of a constraint on states alone costs its square times `weight`.

    A slack may have either sign, so one serves both bounds of its row.
    """
    slacks = np.eye(len(problem.M))[:, problem.on_states_alone] / weight**0.5
    return problem._replace(M=np.hstack([problem.M, slacks]), E=_with_zero_columns(problem.E, slacks.shape[1]))


def with_one_shared_slack(problem: LeastDistance, weights: np.ndarray) -> LeastDistance:
    """Of all violations of constraints on states alone, only the dearest is charged.

    `weights` gives the cost of a squared violation for each row on states alone. The one slack has to push down on
    upper bounds and up on lower ones. So these rows keep their upper bounds, and are appended again for the lower.
    """
    soft = problem.on_states_alone
    slack = np.zeros((len(soft), 1))
    slack[soft, 0] = weights**-0.5

    upper_sides = problem.bounds.copy()
    upper_sides[soft, 0] = -np.inf
    lower_sides = problem.bounds[soft]
    lower_sides[:, 1] = np.inf
    return LeastDistance(
        gain=problem.gain,
        E=_with_zero_columns(problem.E, 1),
        M=np.block([[problem.M, -slack], [problem.M[soft], slack[soft]]]),
        D=np.vstack([problem.D, problem.D[soft]]),
        bounds=np.vstack([upper_sides, lower_sides]),
        constraint=np.append(problem.constraint, problem.constraint[soft]),
        on_states_alone=np.append(soft, soft[soft]),
    )


def _predictions(model: Model, horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """The future as linear functions of the variables [x, v of all steps].

    Returns each step's [state, input] as (horizon, states + inputs, variables), and the final state as
    (states, variables).
    """
    n, m = model.B.shape
    n_moves = model.planned_moves(horizon)
    n_variables = n + m * n_moves
    plant = np.hstack([model.A, model.B])
    state = np.eye(n, n_variables)
    steps = np.empty((horizon, n + m, n_variables))
    for step in range(horizon):
        if step < n_moves:
            move = model.lqr @ state + np.eye(m, n_variables, n + step * m)
        steps[step] = np.vstack([state, move])
        state = plant @ steps[step]
    return steps, state


def _with_zero_columns(matrix: np.ndarray, count: int) -> np.ndarray:
    return np.pad(matrix, ((0, 0), (0, count)))
