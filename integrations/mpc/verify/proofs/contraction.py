"""Bounds on one step of the plant under the guard's law, as float32 computes it.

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
from typing import NamedTuple

import numpy as np

from ...controller.safeguards import Safeguards, sum_error
from ...problem.guard import Frame, Guard, room
from ...problem.model import Model
from .regions import rounding

_RADIUS = 2  # the rounding errors are bounded for all states with |z| up to this
_MAX_DOUBT = 0.1  # keeps every state that the C may take for the guard's well within that radius


class Contraction(NamedTuple):
    """
    Attributes:
        rate: the most of |z| that a step leaves.
        plant_drift: how far the exact law moves z from the equilibrium in a step. It is 0 if the law holds the plant.
        rounding_drift: how far the rounding of the input moves it.
        doubt: the C takes the guard's law wherever |z| ≤ 1 - doubt, and nowhere beyond 1 + doubt.
        extent: (states,), the largest |x| in the guard.
    """

    rate: float
    plant_drift: float
    rounding_drift: float
    doubt: float
    extent: np.ndarray

    @property
    def drift(self) -> float:
        return self.plant_drift + self.rounding_drift

    @property
    def stays_inside(self) -> bool:
        """Whether each state that may be in the guard leads to one that surely is. Then `rate` is below 1."""
        farthest_next = self.rate * (1 + self.doubt) + self.drift
        return self.doubt < _MAX_DOUBT and farthest_next < 1 - self.doubt

    @property
    def offset(self) -> float:
        """The |z| that is left in the end, at most: the fixed point of rate |z| + drift."""
        return self.drift / (1 - self.rate)


def is_ellipsoid(guard: Guard, model: Model) -> bool:
    """Whether the guard bounds every state but the references, so that z determines the distance."""
    n = model.n_errors
    return len(guard.shape) == n and np.linalg.matrix_rank(guard.shape[:, :n] * model.half_width[:n]) == n


def contraction_of(guard: Guard, model: Model) -> Contraction:
    """The guard must be an ellipsoid."""
    n = model.n_errors
    error = rounding(len(model.A))
    references = np.abs(model.sample_box[:, n:]).max(axis=0)  # the largest |r|
    to_z = guard.shape[:, :n] @ model.error_map
    from_z = np.vstack([np.linalg.inv(guard.shape[:, :n]), np.zeros((len(references), n))])
    extent_at_rest = np.abs(model.steady) @ references
    extent = _RADIUS * np.linalg.norm(from_z, axis=1) + extent_at_rest

    # The C tests |shape @ x|² ≤ 1. That vector differs from z since the stored shape is not quite centred on the
    # equilibrium, and since it is rounded. The sum of its squares is rounded too.
    off_centre = np.abs(guard.shape @ model.steady) @ references
    doubt = np.linalg.norm(off_centre + error * np.abs(guard.shape) @ extent) + error

    # z⁺ is exact_step @ x, give or take step_error @ |x|.
    exact_step = to_z @ (model.A + model.B @ guard.gain)
    step_error = error * np.abs(to_z @ model.B) @ np.abs(guard.gain)
    return Contraction(
        rate=float(np.linalg.norm(exact_step @ from_z, 2) + np.linalg.norm(step_error @ np.abs(from_z), 2)),
        plant_drift=float(np.linalg.norm(np.abs(exact_step @ model.steady) @ references)),
        rounding_drift=float(np.linalg.norm(step_error @ extent_at_rest)),
        doubt=float(doubt),
        extent=extent,
    )


def keeps_constraints(guard: Guard, contraction: Contraction, safeguards: Safeguards, frame: Frame) -> bool:
    """Whether the guard's law keeps the problem's constraints wherever the C may take it, and is never clipped there.

    A clipped input would not be the linear law that `contraction` is about.
    """
    model = frame.model
    low = np.maximum(model.u_bounds[0], safeguards.u_bounds[0])
    high = np.minimum(model.u_bounds[1], safeguards.u_bounds[1])
    u_bounds = np.stack([low, high])
    with_clipping = frame.reordered(replace(model, u_bounds=u_bounds, du_bounds=safeguards.du_bounds))

    input_error = rounding(len(model.A)) * np.abs(guard.gain) @ contraction.extent
    if safeguards.du_bounds is not None:  # the sum of the previous input and its largest change is rounded too
        largest = np.abs(guard.gain) @ contraction.extent
        input_error = input_error + sum_error(u_bounds.clip(-largest, largest))
    return room(with_clipping, guard.gain, guard.shape, input_error) >= 1 + contraction.doubt
