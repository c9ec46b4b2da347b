"""The guard: an ellipsoid around the equilibrium in which a controller is a linear law, such as the LQR.

It is a level set of a cost that falls with every step under that law, so the plant never leaves it. And it is small
enough for every constraint to hold inside.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import solve_discrete_lyapunov

from .model import Constraints, Model

_MARGIN = 0.995  # of the largest admissible radius: room for float32
_FLOAT32_ERROR = 1e-5  # relative; well above the 6e-8 by which one number is rounded
_SUM_ERROR = 1e-6  # of the sizes of its terms: about the most by which float32 misses a sum of ten or so
_NEGLIGIBLE_OFFSET = 0.01  # of the radius
_SMALLEST_RADIUS = 1e-6  # of the radius that holds the whole sample box: less counts as no room at all

# A little weight on every state, also on those that cost nothing, makes the ellipsoid bounded. More of it makes the
# ellipsoid rounder. Which fits the constraints best depends on the problem, so each of these is tried.
_REGULARIZATIONS = (1e-3, 0.1, 10.0)


class Guard(NamedTuple):
    """u = gain @ x wherever |shape @ x| ≤ 1. Both are arrays, or both tensors."""

    gain: Any  # (inputs, states)
    shape: Any  # (states that are not parameters, states): see `frame.py`

    def holds(self, x: Any) -> Any:
        """(...,): which of the states (..., states) are inside."""
        return ((x @ self.shape.T) ** 2).sum(-1) <= 1

    def is_close(self, other: "Guard | None", half_width: np.ndarray) -> bool:
        """Whether the two differ by no more than rounding to float32, on states of about this size."""
        if other is None or other.shape.shape != self.shape.shape:
            return False
        rows = np.vstack([self.gain, self.shape])
        other_rows = np.vstack([other.gain, other.shape])
        difference = np.abs(rows - other_rows) @ half_width
        return bool((difference <= _FLOAT32_ERROR * np.abs(rows) @ half_width).all())


def largest_guard(model: Model, gain: np.ndarray) -> Guard | None:
    """The guard of a stabilising gain, as large as the constraints allow; None if they leave no room."""
    candidates = [_largest_shape(model, gain, regularization) for regularization in _REGULARIZATIONS]
    shapes = [shape for shape in candidates if shape is not None]
    if not shapes:
        return None

    def rank(shape: np.ndarray) -> tuple[float, float]:
        """The largest wins, among those in which rounding leaves a negligible offset."""
        return max(_rounding_offset(model, gain, shape), _NEGLIGIBLE_OFFSET), -_log_volume(shape)

    return Guard(gain, min(shapes, key=rank))


def cost_to_go(model: Model, gain: np.ndarray, regularization: float = 0.0) -> np.ndarray:
    """(errors, errors): the matrix S for which u = gain @ x costs eᵀSe in all, from a state with the error e on.

    `regularization` adds this share of the states' mean weight to the weight of each.
    """
    n = model.n_errors
    state_and_input = np.vstack([np.eye(len(model.A)), gain])
    scale = model.extent[:n]  # the equation is solved in units in which the sample box has the size 1
    stage = (state_and_input.T @ model.stage @ state_and_input)[:n, :n] * scale * scale[:, None]
    closed_loop = (model.error_map @ (model.A + model.B @ gain))[:, :n] * scale / scale[:, None]
    mean_weight = np.trace(stage) / n or 1
    summed = solve_discrete_lyapunov(closed_loop.T, stage + regularization * mean_weight * np.eye(n))
    return (summed + summed.T) / 2 / scale / scale[:, None]


def room(model: Model, gain: np.ndarray, shape: np.ndarray, input_error: np.ndarray) -> float:
    """The largest |shape @ x| up to which u = gain @ x keeps every constraint.

    That holds for every reference in the sample box, and even if u is off by `input_error`, (inputs,).
    """
    n = model.n_errors
    rows = model.all_rows()
    rows = rows.join(_on_the_present_state(rows))
    on_x, on_u = model.on_step(rows)
    slack = model.slack_at_rest(rows, gain) - np.abs(on_u) @ input_error
    on_error = (on_x + on_u @ gain)[:, :n]
    change_per_radius = np.linalg.norm(on_error @ np.linalg.inv(shape[:, :n]), axis=1)
    return float((slack / change_per_radius.clip(1e-100)).min(initial=np.inf))


def _on_the_present_state(rows: Constraints) -> Constraints:
    """The constraints on states alone, put on x in place of x⁺."""
    on_states = rows.take(rows.on_states_alone)
    return on_states._replace(now=on_states.after, after=np.zeros_like(on_states.after))


def _largest_shape(model: Model, gain: np.ndarray, regularization: float) -> np.ndarray | None:
    """The shape of the largest level set of this cost to go that keeps the constraints, up to the sample box."""
    shape = np.linalg.cholesky(cost_to_go(model, gain, regularization)).T @ model.error_map
    whole_box = np.linalg.norm(np.abs(shape) @ np.abs(model.sample_box).max(axis=0))
    admissible = room(model, gain, shape, input_error=np.zeros(len(gain)))
    radius = min(_MARGIN * admissible, whole_box)
    return shape / radius if radius > _SMALLEST_RADIUS * whole_box else None


def _rounding_offset(model: Model, gain: np.ndarray, shape: np.ndarray) -> float:
    """About the share of the radius at which a step draws the state inward no more than float32 may push it out."""
    n = model.n_errors
    step = (shape @ (model.A + model.B @ gain))[:, :n] @ np.linalg.inv(shape[:, :n])
    inward = max(1 - float(np.linalg.norm(step, 2)), np.finfo(float).eps)
    input_error = _SUM_ERROR * np.abs(gain) @ np.abs(model.steady) @ model.extent[n:]
    return float(np.linalg.norm(np.abs(shape @ model.B) @ input_error)) / inward


def _log_volume(shape: np.ndarray) -> float:
    """Up to a constant. A shape is triangular, so its determinant is the product of its diagonal."""
    return -float(np.log(shape.diagonal()).sum())
