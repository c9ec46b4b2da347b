"""The proof of local stability, from bounds on one step of the plant under the guard's law, as float32 computes it.

It is an induction: in the guard the input is the linear law's, unclipped, and that law leads into the guard again,
nearer to the equilibrium. Each step of that needs the frame's parameters to lie in its core.

Split a state into the equilibrium of its references r, and its distance from there:

    x = steady @ r + from_z @ z,    with z scaled so that the guard is about |z| ≤ 1.

The C computes u = gain @ x + e, where each |e| is at most `rounding` times |gain| @ |x|. The plant is linear, so the
next z is a sum of four terms: from z and from r, each through the exact law and through e. The triangle inequality
then gives, for all references in the sample box,

    |z⁺| ≤ rate |z| + drift.

Model and guard are in the order of a `Frame`. So a slow state counts as a reference, and the sample box holds the
core. The bound is for one step, and does not need r to stay constant: z⁺ is the distance from where r⁺ lets x rest.
"""

from dataclasses import replace

import numpy as np

from ...controller.safeguards import Safeguards, sum_error
from ...problem.guard import Frame, Guard, room
from ...problem.model import Constraints
from .regions import rounding

_RADIUS = 2  # the rounding errors are bounded for all states with |z| up to this
_MAX_DOUBT = 0.1  # keeps every state that the C may take for the guard's well within that radius
_FLOAT64_DRIFT = 1e-10  # of the guard's radius: what the proof's own arithmetic may leave


def contraction_of(safeguards: Safeguards, frame: Frame) -> tuple[float, float] | str:
    """The rate, and the most |z| that is left in the end. Or else, in words, why it is not proved."""
    if safeguards.guard is None:
        return "there is no LQR guard, as the equilibrium lies on a constraint. An offset is possible."
    model = frame.reordered(frame.model)
    gain, shape = (matrix[:, frame.order] for matrix in safeguards.guard)
    n = model.n_errors
    if len(shape) != n or np.linalg.matrix_rank(shape[:, :n] * model.half_width[:n]) < n:  # z must tell the distance
        return "the guard does not bound every state that matters to this problem."

    error = rounding(len(model.A))
    references = np.abs(model.sample_box[:, n:]).max(axis=0)  # the largest |r|
    to_z = shape[:, :n] @ model.error_map
    from_z = np.vstack([np.linalg.inv(shape[:, :n]), np.zeros((len(references), n))])
    extent_at_rest = np.abs(model.steady) @ references
    extent = _RADIUS * np.linalg.norm(from_z, axis=1) + extent_at_rest  # the largest |x| in the guard

    # The C tests |shape @ x|² ≤ 1. That vector differs from z since the stored shape is not quite centred on the
    # equilibrium, and since it is rounded. The sum of its squares is rounded too. So the C takes the guard's law
    # wherever |z| ≤ 1 - doubt, and nowhere beyond 1 + doubt.
    off_centre = np.abs(shape @ model.steady) @ references
    doubt = np.linalg.norm(off_centre + error * np.abs(shape) @ extent) + error

    # z⁺ is exact_step @ x, give or take step_error @ |x|.
    exact_step = to_z @ (model.A + model.B @ gain)
    step_error = error * np.abs(to_z @ model.B) @ np.abs(gain)
    rate = float(np.linalg.norm(exact_step @ from_z, 2) + np.linalg.norm(step_error @ np.abs(from_z), 2))
    plant_drift = np.linalg.norm(np.abs(exact_step @ model.steady) @ references)
    rounding_drift = np.linalg.norm(step_error @ extent_at_rest)
    drift = float(plant_drift + rounding_drift)
    if plant_drift > rounding_drift + _FLOAT64_DRIFT:  # more than the rounding of the stored gain explains
        return "the guard's law does not hold this plant at the references, so there is an offset."
    if not (doubt < _MAX_DOUBT and rate * (1 + doubt) + drift < 1 - doubt):
        return f"the guard's law may not draw the state inward: its rate is {rate:.6g} a step."

    guard = Guard(gain, shape)
    if not _room(guard, extent, frame.model.rows, safeguards, frame) >= 1 + doubt:
        return "the guard reaches states at which its law may pass a constraint."
    if safeguards.shield is not None:  # its rows are narrowed by all that the C may round within the guard
        rows = safeguards.shield.constraints(len(extent))
        sizes = (np.abs(rows.now) + np.abs(rows.input) @ np.abs(safeguards.guard.gain))[:, frame.order] @ extent
        narrowed = rows.bounds + np.outer(rounding(safeguards.shield.rows.shape[1]) * sizes, [1, -1])
        if not _room(guard, extent, rows._replace(bounds=narrowed), safeguards, frame) >= 1 + doubt:
            return "the guard reaches states at which the shield may correct its law."
    return rate, drift / (1 - rate)  # the fixed point of rate |z| + drift


def _room(guard: Guard, extent: np.ndarray, rows: Constraints, safeguards: Safeguards, frame: Frame) -> float:
    """The |z| up to which the guard's law keeps the `rows` and is not clipped, which would make it another law."""
    model = frame.model
    low = np.maximum(model.u_bounds[0], safeguards.u_bounds[0])
    high = np.minimum(model.u_bounds[1], safeguards.u_bounds[1])
    u_bounds = np.stack([low, high])
    with_clipping = frame.reordered(replace(model, rows=rows, u_bounds=u_bounds, du_bounds=safeguards.du_bounds))

    largest = np.abs(guard.gain) @ extent
    input_error = rounding(len(model.A)) * largest
    if safeguards.du_bounds is not None:  # the sum of the previous input and its largest change is rounded too
        input_error = input_error + sum_error(u_bounds.clip(-largest, largest))
    return room(with_clipping, guard.gain, guard.shape, input_error)
