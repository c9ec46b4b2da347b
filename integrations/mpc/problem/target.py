"""Target selection: the setpoint that the controller is given, which is the nearest one that the plant can hold.

A setpoint is *reachable* if, with the present disturbances, some steady state meets it and keeps all constraints.
Those setpoints form a polytope. Distances are in half-widths of the references' range.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import null_space

from . import solvers
from .model import Model

MARGIN = 0.005  # by which an unreachable setpoint is moved inside the polytope, so that noise passes no bound
FARTHEST = 1000.0  # an unreachable setpoint is first brought this near, or float32 could not find its way back

_NEGLIGIBLE = 1e-7  # a coefficient this far below the largest of its row is rounding
_IMPLIED = 1e-6  # a row that cuts off less than this is not kept
_MAX_ROWS = 400  # of one elimination: each row costs a linear program


class Target(NamedTuple):
    """The reachable references r: normals @ (r / scale) ≤ limits @ [measured and estimated disturbances, 1]."""

    scale: np.ndarray  # (references,)
    normals: np.ndarray  # (rows, references), each of length 1
    limits: np.ndarray  # (rows, disturbances + 1)

    def nearest(self, references: np.ndarray, disturbances: np.ndarray, box: np.ndarray) -> np.ndarray:
        """(runs, references): each reference itself if it is reachable, or else the nearest that is.

        Where disturbances leave no steady state at all, it is the nearest in `box`, (2, references).
        """
        limits = disturbances @ self.limits[:, :-1].T + self.limits[:, -1]
        wanted = references / self.scale
        excess = (wanted @ self.normals.T - limits).max(axis=1)
        unreachable = excess > 0
        if not unreachable.any():
            return references

        # The margin grows from 0 with the excess. So the target does not jump as a setpoint crosses the border.
        margin = np.minimum(excess[unreachable], MARGIN)
        wanted = wanted[unreachable].clip(-FARTHEST, FARTHEST)
        room = limits[unreachable] - margin[:, None] - wanted @ self.normals.T
        step = solvers.shortest_vectors(self.normals, np.full_like(room, -np.inf), room)
        targets = references.copy()
        targets[unreachable] = np.where(
            step.solved[:, None], (wanted + step.w) * self.scale, references[unreachable].clip(*box)
        )
        return targets


def design_target(model: Model, tracked: np.ndarray, input_scale: np.ndarray) -> Target | None:
    """For the outputs `tracked`, (references, plant states). None if no constraint limits their setpoints."""
    n_references = len(tracked)
    if n_references == 0:
        return None
    n = model.n_errors
    scale = model.half_width
    n_disturbances = len(scale) - n - n_references

    # The steady states [x, u], as a linear function of [references, disturbances, spare directions].
    cheapest = np.vstack([model.steady, model.lqr @ model.steady]) * scale[n:]
    cheapest = np.roll(cheapest, n_references, axis=1)
    spare = _spare_directions(model, tracked, input_scale)
    constraints = model.all_rows()
    on_step = np.hstack(model.on_step(constraints))
    steady = np.hstack([cheapest, spare])
    values = on_step @ steady
    sizes = np.abs(on_step) @ np.append(scale, input_scale)
    values[np.abs(values) < _NEGLIGIBLE * sizes[:, None]] = 0

    # Each row of `polytope` is [limit, coefficients], for coefficients @ variables ≤ limit.
    low, high = constraints.bounds.T
    polytope = np.vstack([np.column_stack([high, values]), -np.column_stack([low, values])])
    polytope = polytope[np.isfinite(polytope[:, 0])]
    for _ in range(spare.shape[1]):
        polytope = _without_implied_rows(_without_last_variable(polytope))

    lengths = np.linalg.norm(polytope[:, 1 : 1 + n_references], axis=1)
    on_references = lengths > _NEGLIGIBLE * np.abs(polytope).max(axis=1)  # no setpoint can mend the other rows
    if not on_references.any():
        return None
    polytope = _without_implied_rows(polytope[on_references] / lengths[on_references, None])
    limit, normals, on_disturbances = np.hsplit(polytope, [1, 1 + n_references])
    limits = np.hstack([-on_disturbances / scale[n : n + n_disturbances], limit])
    return Target(scale[-n_references:], normals, limits)


def _spare_directions(model: Model, tracked: np.ndarray, input_scale: np.ndarray) -> np.ndarray:
    """(states + inputs, directions): the steady states at which the tracked outputs and disturbances are all 0."""
    n, m = model.B.shape
    scale = np.append(model.half_width, input_scale)
    at_rest = np.hstack([model.A - np.eye(n), model.B]) / model.half_width[:, None]
    constants = np.eye(n, n + m)[model.n_errors :] / scale
    outputs = np.pad(tracked, ((0, 0), (0, n + m - tracked.shape[1]))) / model.half_width[n - len(tracked) :, None]
    equations = np.vstack([at_rest[: model.n_errors], constants, outputs]) * scale
    return np.asarray(scale[:, None] * null_space(equations))


def _without_last_variable(polytope: np.ndarray) -> np.ndarray:
    """Fourier–Motzkin elimination: each upper limit of the variable must lie above each lower one.

    If that makes too many rows, they are left out. Some unreachable setpoints then count as reachable.
    """
    last = polytope[:, -1]
    unaffected = polytope[last == 0, :-1]
    upper = polytope[last > 0, :-1] / last[last > 0, None]
    lower = polytope[last < 0, :-1] / -last[last < 0, None]
    if len(upper) * len(lower) > _MAX_ROWS:
        return unaffected
    pairs = upper[:, None] + lower
    pairs[np.abs(pairs) < _NEGLIGIBLE * (np.abs(upper[:, None]) + np.abs(lower))] = 0
    return np.vstack([unaffected, pairs.reshape(-1, unaffected.shape[1])])


def _without_implied_rows(polytope: np.ndarray) -> np.ndarray:
    """A row is implied if no point keeps the others and passes it."""
    polytope = polytope[polytope[:, 1:].any(axis=1)]
    unit_rows = polytope / np.linalg.norm(polytope[:, 1:], axis=1, keepdims=True)
    kept = np.ones(len(polytope), bool)
    for i in range(len(polytope)):
        low = np.full(len(polytope), -np.inf)
        high = unit_rows[:, 0].copy()
        low[i] = high[i] + _IMPLIED
        high[i] = np.inf
        kept[i] = solvers.has_solution(unit_rows[kept, 1:], low[kept], high[kept])
    return polytope[kept]
