"""The estimator: from measurements to the plant's states and the constant disturbances of its model.

It is a steady-state Kalman filter. The noises that it is designed for are shares of the problem's own ranges, so the
user's units do not matter. Only their ratios do. Little noise is put on single states: it would let a
sensor's noise pull apart states that move together, such as the two ends of a shaft.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag, solve_discrete_are

from .plant import Plant
from .units import spectral_radius

# Standard deviations, each as a share of half the signal's range.
_SENSOR_NOISE = 0.002
_STATE_NOISE = 0.0001  # on every state, so that the filter corrects even those that no input reaches
_INPUT_NOISE = 0.01  # stands for a wrong gain, the commonest error of a model
_UNMEASURED_NOISE = 0.1
_DISTURBANCE_DRIFT = 0.05  # in each step, of a disturbance that the model takes for constant
_PUSH_DRIFT = 0.005  # of one that pushes a single state. On a slow state it adds up, and would mislead the filter


class Estimator(NamedTuple):
    """The *estimate* is [plant states, estimated disturbances]. Everything is a deviation from the operating point.

    A step corrects the prediction by `gain @ (y - sensors @ predicted states)`. Once the input is known,
    `transition @ [estimate, measured disturbances, input]` predicts the next states. The disturbances stay.
    """

    sensors: np.ndarray  # (sensors, states)
    gain: np.ndarray  # (states + estimated disturbances, sensors)
    transition: np.ndarray  # (states, states + estimated disturbances + measured disturbances + inputs)

    def correct(self, prediction: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The estimates (runs, estimate), from their predictions and the measurements (runs, sensors)."""
        states = prediction[:, : len(self.transition)]
        return prediction + (y - states @ self.sensors.T) @ self.gain.T

    def predict(self, estimate: np.ndarray, measured: np.ndarray, u: np.ndarray) -> np.ndarray:
        """(runs, estimate): what the next step's estimates should be, if the plant gets the inputs `u`."""
        states = np.hstack([estimate, measured, u]) @ self.transition.T
        return np.hstack([states, estimate[:, len(self.transition) :]])


def design_estimator(plant: Plant, scale: np.ndarray, input_scale: np.ndarray) -> Estimator | None:
    """None where the measurement is the state. The scales are half the ranges of the estimate and of the inputs."""
    n = len(plant.A)
    state_scale = scale[:n]
    transition = np.hstack([plant.A, plant.B_estimated, plant.B_measured, plant.B])
    needs_filter = plant.B_estimated.size > 0 or plant.sensor_noise is not None
    if not needs_filter and np.array_equal(plant.sensors, np.eye(n)):
        return None

    sensor_scale = np.abs(plant.sensors) @ state_scale
    sensor_scale[sensor_scale == 0] = 1  # a sensor that sees nothing
    sensors = plant.sensors * state_scale / sensor_scale[:, None]
    if not needs_filter and np.linalg.matrix_rank(sensors) == n:
        # The measurements give the state at once, so nothing is predicted.
        gain = state_scale[:, None] * np.linalg.pinv(sensors) / sensor_scale
        return Estimator(plant.sensors, gain, np.zeros_like(transition))

    sensor_noise = _SENSOR_NOISE * sensor_scale if plant.sensor_noise is None else plant.sensor_noise
    return Estimator(plant.sensors, _kalman_gain(plant, scale, input_scale, sensor_noise), transition)


def _kalman_gain(plant: Plant, scale: np.ndarray, input_scale: np.ndarray, sensor_noise: np.ndarray) -> np.ndarray:
    n, n_disturbances = plant.B_estimated.shape
    state_scale, disturbance_scale = np.split(scale, [n])

    # Each column is the effect of one independent noise on the estimate.
    on_states = [
        _STATE_NOISE * np.diag(state_scale),
        _INPUT_NOISE * plant.B * input_scale,
        _UNMEASURED_NOISE * plant.B_unmeasured * np.abs(plant.unmeasured_box).max(axis=0),
    ]
    noise = block_diag(np.hstack(on_states), np.diag(_drifts(plant) * disturbance_scale))
    A = np.block([[plant.A, plant.B_estimated], [np.zeros((n_disturbances, n)), np.eye(n_disturbances)]])
    C = np.pad(plant.sensors, ((0, 0), (0, n_disturbances)))

    # From here on the estimate is in units of its scale, and each sensor in units of its noise.
    noise = noise / scale[:, None]
    A = A * scale / scale[:, None]
    C = C * scale / sensor_noise[:, None]
    identity = np.eye(len(C))
    try:
        covariance = solve_discrete_are(A.T, C.T, noise @ noise.T, identity)
    except np.linalg.LinAlgError:
        raise _undetectable(plant) from None
    gain = np.linalg.solve(C @ covariance @ C.T + identity, C @ covariance).T
    if spectral_radius(A - gain @ C @ A) >= 1:
        raise _undetectable(plant)
    return scale[:, None] * gain / sensor_noise


def _drifts(plant: Plant) -> np.ndarray:
    """(estimated disturbances,): faster for those that enter as an input or a stated disturbance does."""
    known_ways = np.hstack([plant.B, plant.B_unmeasured])
    is_known = (plant.B_estimated[:, :, None] == known_ways[:, None]).all(axis=0).any(axis=1)
    return np.where(is_known, _DISTURBANCE_DRIFT, _PUSH_DRIFT)


def _undetectable(plant: Plant) -> ValueError:
    return ValueError(
        f"measured_outputs must show every motion of the plant that does not die out by itself, but with "
        f"{list(plant.sensor_names)} it is not detectable: measure another output"
    )
