"""The region around the equilibrium in which a controller is the LQR."""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import solve_discrete_lyapunov

from .model import Constraints, Model

_MARGIN = 0.995  # of the largest admissible radius: room for float32


class Guard(NamedTuple):
    """u = gain @ x wherever |shape @ x| ≤ 1."""

    gain: Any  # (inputs, states), as an array or a tensor
    shape: Any  # (states that are not references, states)

    def holds(self, x: Any) -> Any:
        return ((x @ self.shape.T) ** 2).sum(-1) <= 1

    def is_close(self, other: "Guard | None", half_width: np.ndarray) -> bool:
        """Whether the two differ by no more than rounding to float32, on states of about this size."""
        if other is None or other.shape.shape != self.shape.shape:
            return False
        ours, theirs = np.vstack(self), np.vstack(other)
        return bool((np.abs(ours - theirs) @ half_width <= 1e-5 * np.abs(ours) @ half_width).all())


def cost_to_go(model: Model, gain: np.ndarray, regularization: float = 0.0) -> np.ndarray:
    """The matrix of the summed cost under u = gain @ x, on the distance from the equilibrium."""
    n, both = model.n_errors, np.vstack([np.eye(len(model.A)), gain])
    scale = model.extent[:n]
    stage = (both.T @ model.stage @ both)[:n, :n] * scale * scale[:, None]
    closed = (model.A + model.B @ gain)[:n, :n] * scale / scale[:, None]
    summed = solve_discrete_lyapunov(closed.T, stage + regularization * (np.trace(stage) / n or 1) * np.eye(n))
    return (summed + summed.T) / 2 / scale / scale[:, None]


def room(model: Model, gain: np.ndarray, shape: np.ndarray, input_error: np.ndarray) -> float:
    """The largest |shape @ x| up to which u = gain @ x keeps every constraint, for every reference in the box,
    even if u is off by `input_error`."""
    n, rows = model.n_errors, model.input_rows().join(model.rows)
    rows = rows.join(
        Constraints(rows.after, 0 * rows.input, rows.now * 0, rows.bounds, rows.names).take(rows.on_states_alone)
    )
    on_x, on_u = model.on_step(rows)
    slack = model.slack_at_rest(rows, gain) - np.abs(on_u) @ input_error
    reach = np.linalg.norm((on_x + on_u @ gain)[:, :n] @ np.linalg.inv(shape[:, :n]), axis=1)
    return float((slack / reach.clip(1e-100)).min(initial=np.inf))


def largest_guard(model: Model, gain: np.ndarray) -> Guard | None:
    """An invariant ellipsoid of a stabilising gain, as large as the constraints allow; None if they leave no room."""
    # A little weight on every state, also on those that cost nothing, makes the ellipsoid bounded.
    shapes = (np.linalg.cholesky(cost_to_go(model, gain, share)).T @ model.error_map for share in (1e-3, 0.1, 10.0))
    scaled = []
    for shape in shapes:
        whole_box = np.linalg.norm(np.abs(shape) @ np.abs(model.sample_box).max(axis=0))
        if (radius := min(_MARGIN * room(model, gain, shape, np.zeros(len(gain))), whole_box)) > 1e-6 * whole_box:
            scaled.append(shape / radius)
    return Guard(gain, min(scaled, key=lambda shape: np.log(shape.diagonal()).sum())) if scaled else None
