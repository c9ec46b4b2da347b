"""The loop for a linear plant: its Kalman filter, and the polytope of the setpoints that it can hold."""

from contextlib import suppress
from dataclasses import fields

import numpy as np
from scipy.linalg import block_diag, null_space, solve_discrete_are

from ...loop.design import LoopDesign, Signals
from ...loop.estimator import Estimator, plain_innovations, sensor_half_ranges
from ...loop.target import Target
from ...polytopes import Halfspaces, has_solution
from ..lqr import spectral_radius
from ..model import Model
from ..plant import Plant

_ROUNDING = 2 * float(np.finfo(np.float64).eps)  # covers taking the operating point from a bound, and adding it again

# The noises that the Kalman filter is designed for: standard deviations, each as a share of half the signal's range. So
# the user's units do not matter, and only the ratios do. Little noise is put on single states: it would let a sensor's
# noise pull apart states that move together, such as the two ends of a shaft.
_SENSOR_NOISE = 0.002
_STATE_NOISE = 0.0001  # on every state, so that the filter corrects even those that no input reaches
_INPUT_NOISE = 0.01  # stands for a wrong gain, the commonest error of a model
_UNMEASURED_NOISE = 0.1
_DISTURBANCE_DRIFT = 0.05  # in each step, of a disturbance that the model takes for constant
_PUSH_DRIFT = 0.005  # of one that pushes a single state. On a slow state it adds up, and would mislead the filter

# For the polytope of the setpoints.
_NEGLIGIBLE = 1e-7  # a coefficient this far below the largest of its row is rounding
_IMPLIED = 1e-6  # a row that cuts off less than this is not kept
_MAX_ROWS = 400  # of one elimination: each row costs a linear program


def design_loop(model: Model, plant: Plant, input_scale: np.ndarray) -> LoopDesign:
    """The model's sample box must be finite. `input_scale` is half the range of each input."""
    first_estimated = model.n_errors + len(plant.measured_names)
    estimated = slice(first_estimated, first_estimated + plant.B_estimated.shape[1])
    estimate_scale = np.append(model.half_width[: len(plant.A)], model.half_width[estimated])
    return LoopDesign(
        **{field.name: getattr(plant, field.name) for field in fields(Signals)},
        y_op=plant.sensors @ plant.x_op,
        reference_op=plant.tracked @ plant.x_op,
        u_bounds=_absolute_bounds(model.u_bounds, plant.u_op),
        du_bounds=model.du_bounds,
        estimator=_design_estimator(plant, estimate_scale, input_scale),
        target=_design_target(model, plant.tracked, input_scale),
    )


def _absolute_bounds(bounds: np.ndarray, u_op: np.ndarray) -> np.ndarray:
    """Bounds (2, inputs) on deviations, as absolute ones that rounding has not put beyond those that were stated."""
    is_rounded = np.isfinite(bounds) & (u_op != 0) & (bounds[0] < bounds[1])
    error = np.where(is_rounded, _ROUNDING * (np.abs(bounds) + np.abs(u_op)), 0)
    return np.asarray(bounds + u_op + [[1], [-1]] * error)


def _design_estimator(plant: Plant, scale: np.ndarray, input_scale: np.ndarray) -> Estimator:
    """The scales are half the ranges of the estimate and of the inputs."""
    n = len(plant.A)
    sensor_scale = sensor_half_ranges(plant.sensors, scale)
    sensors = plant.sensors * scale[:n] / sensor_scale[:, None]
    if plant.B_estimated.size or plant.sensor_noise is not None or np.linalg.matrix_rank(sensors) < n:
        sensor_noise = _SENSOR_NOISE * sensor_scale if plant.sensor_noise is None else plant.sensor_noise
        gain, innovations = _kalman_filter(plant, scale, input_scale, sensor_noise)
        return Estimator(plant.sensors, gain, plant.transition, scale, innovations)

    # The readings give the state at once, so the prediction counts only while one is missing.
    is_state = np.array_equal(plant.sensors, np.eye(n))
    gain = np.eye(n) if is_state else scale[:, None] * np.linalg.pinv(sensors) / sensor_scale
    return Estimator(plant.sensors, gain, plant.transition, scale, plain_innovations(plant.sensors, scale))


def _kalman_filter(
    plant: Plant, scale: np.ndarray, input_scale: np.ndarray, sensor_noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`Estimator.gain` and `Estimator.innovations`."""
    n, n_disturbances = plant.B_estimated.shape
    state_scale, disturbance_scale = np.split(scale, [n])

    # Each column is the effect of one independent noise on the estimate.
    on_states = [
        _STATE_NOISE * np.diag(state_scale),
        _INPUT_NOISE * plant.B * input_scale,
        _UNMEASURED_NOISE * plant.B_unmeasured * np.abs(plant.unmeasured_box).max(axis=0),
    ]
    known_ways = np.hstack([plant.B, plant.B_unmeasured])  # an estimate that enters in one of these drifts faster
    is_known = (plant.B_estimated[:, :, None] == known_ways[:, None]).all(axis=0).any(axis=1)
    drifts = np.where(is_known, _DISTURBANCE_DRIFT, _PUSH_DRIFT)
    noise = block_diag(np.hstack(on_states), np.diag(drifts * disturbance_scale))
    A = np.block([[plant.A, plant.B_estimated], [np.zeros((n_disturbances, n)), np.eye(n_disturbances)]])
    C = np.pad(plant.sensors, ((0, 0), (0, n_disturbances)))

    # From here on the estimate is in units of its scale, and each sensor in units of its noise.
    noise = noise / scale[:, None]
    A = A * scale / scale[:, None]
    C = C * scale / sensor_noise[:, None]
    identity = np.eye(len(C))
    with suppress(np.linalg.LinAlgError):
        covariance = solve_discrete_are(A.T, C.T, noise @ noise.T, identity)
        of_innovations = C @ covariance @ C.T + identity
        gain = np.linalg.solve(of_innovations, C @ covariance).T
        if spectral_radius(A - gain @ C @ A) < 1:
            return scale[:, None] * gain / sensor_noise, sensor_noise[:, None] * np.linalg.cholesky(of_innovations)
    raise ValueError(
        f"measured_outputs must show every motion of the plant that does not die out by itself, but with "
        f"{list(plant.sensor_names)} it is not detectable: measure another output"
    )


def _design_target(model: Model, tracked: np.ndarray, input_scale: np.ndarray) -> Target | None:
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
    sides = Halfspaces.between(low, values, high)
    polytope = np.column_stack([sides.limits, sides.normals])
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
        kept[i] = has_solution(unit_rows[kept, 1:], low[kept], high[kept])
    return polytope[kept]
