"""The states at which the MPC is feasible, as rows for the proofs' LPs. `regions.py` defines rows and variables."""

import numpy as np

from ..problem.formulation import Formulation
from ..problem.model import Constraints
from ..problem.qp import Program


def feasible_polytope(formulation: Formulation, program: Program) -> np.ndarray:
    """The rows, in [v, w, 1], of the states that are within their bounds and from which the MPC has a plan w.

    The feasible set itself may have very many faces. With the plan as further variables, it needs only the QP's rows.
    """
    has_plan = _plan_rows(program, formulation)
    in_bounds = _state_bound_rows(formulation.model.rows, formulation.half_width, n_variables=has_plan.shape[1] - 1)
    rows = np.vstack([has_plan, in_bounds])
    rows /= np.abs(rows[:, :-1]).max(axis=1, keepdims=True, initial=1e-100)
    return rows[np.isfinite(rows[:, -1])]  # a side without a bound has an infinite constant


def _plan_rows(program: Program, formulation: Formulation) -> np.ndarray:
    """The QP's constraints, low ≤ D x + M w ≤ high. They leave u and u' free."""
    on_states = program.D * formulation.half_width
    on_inputs = np.zeros((len(on_states), 2 * formulation.n_inputs))
    on_plan = program.M * _plan_unit(program, on_states)
    return _between(program.low, np.hstack([on_states, on_inputs, on_plan]), program.high)


def _plan_unit(program: Program, on_states: np.ndarray) -> float:
    """A unit for w, the root of a cost, in which it moves a typical constraint about as much as the states do."""
    steered = program.M.any(axis=1)
    if not steered.any():
        return 1.0
    return float(np.median(np.abs(on_states[steered]).sum(axis=1))) or 1.0


def _state_bound_rows(constraints: Constraints, half_width: np.ndarray, n_variables: int) -> np.ndarray:
    """The constraints on states alone, at the present state. The QP has them only from the next one on."""
    constraints = constraints.take(constraints.on_states_alone)
    matrix = np.zeros((len(constraints.names), n_variables))
    matrix[:, : len(half_width)] = constraints.after * half_width
    low, high = constraints.bounds.T
    return _between(low, matrix, high)


def _between(low: np.ndarray, matrix: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The rows for low ≤ matrix @ variables ≤ high."""
    return np.vstack([np.column_stack([matrix, -high]), np.column_stack([-matrix, low])])
