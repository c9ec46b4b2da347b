"""The estimator: from measurements to the plant's states and the constant disturbances of its model.

It is a steady-state Kalman filter. The noises that it is designed for are shares of the problem's own ranges, so the
user's units do not matter. Only their ratios do. Little noise is put on single states: it would let a
sensor's noise pull apart states that move together, such as the two ends of a shaft.

The steady gain is right only while every reading arrives. With a column dropped, or after a gap, it can be unstable. So
a gap is bridged by the time-varying Kalman filter of the *innovations form*

    prediction⁺ = A (prediction + gain @ e) + B u,    y = sensors @ prediction + e,

which describes the readings exactly as the plant and its noises do (Anderson and Moore, Optimal Filtering, chapter 9).
Its covariance, the *doubt*, is what the missing readings would have told. That is 0 until one is missing and dies away
after they return, and without doubt the two filters are the same. It is kept as a square root, which float32 cannot
make indefinite.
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
_READING_ERROR = 0.0001  # of a sensor whose reading is taken as it is

# A smaller variance, in squares of the scale, counts as 0. The steady gain then takes over again.
LEAST_DOUBT = 1e-12


class Estimator(NamedTuple):
    """The *estimate* is [plant states, estimated disturbances]. Everything is a deviation from the operating point.

    A step corrects the prediction by `gain @ (y - sensors @ predicted states)`. Once the input is known,
    `transition @ [estimate, measured disturbances, input]` predicts the next states. The disturbances stay.
    An estimator without `scale` and `innovations` has no model to predict by, and so needs every reading.
    """

    sensors: np.ndarray  # (sensors, states)
    gain: np.ndarray  # (states + estimated disturbances, sensors)
    transition: np.ndarray  # (states, states + estimated disturbances + measured disturbances + inputs)
    scale: np.ndarray | None = None  # (states + estimated disturbances,): half their ranges
    innovations: np.ndarray | None = None  # (sensors, sensors): the Cholesky factor of the covariance of e

    @property
    def dynamics(self) -> np.ndarray:
        """(estimate, estimate): what one step makes of an estimate."""
        n, size = len(self.transition), len(self.gain)
        return np.vstack([self.transition[:, :size], np.eye(size)[n:]])

    @property
    def unseen(self) -> np.ndarray:
        """(estimate, estimate): what a correction leaves of the prediction's error."""
        n, size = len(self.transition), len(self.gain)
        return np.asarray(np.eye(size) - self.gain @ np.pad(self.sensors, ((0, 0), (0, size - n))))

    @property
    def at_rest(self) -> np.ndarray:
        """(estimate, sensors + measured disturbances + inputs): where the estimate settles if these never change."""
        n, size = len(self.transition), len(self.gain)
        drives = np.hstack([self.gain, self.unseen[:, :n] @ self.transition[:, size:]])
        return np.linalg.solve(np.eye(size) - self.unseen @ self.dynamics, drives)

    def correct(self, prediction: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The estimates (runs, estimate), from their predictions and the measurements (runs, sensors)."""
        states = prediction[:, : len(self.transition)]
        return prediction + (y - states @ self.sensors.T) @ self.gain.T

    def bridge(self, prediction: np.ndarray, doubt: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `correct`, for readings that may be NaN. It also returns the doubt of the next prediction.

        `doubt` is (runs, estimate, estimate), and each of its columns is one independent cause of error.
        """
        assert self.scale is not None
        assert self.innovations is not None
        size, n_sensors = self.gain.shape

        # The unknowns are [prediction, e]. Each reading is one exact equation on them.
        mean = np.pad(prediction, ((0, 0), (0, n_sensors)))
        causes = np.pad(doubt, ((0, 0), (0, n_sensors), (0, n_sensors)))
        causes[:, size:, size:] = self.innovations
        equations = np.hstack([np.pad(self.sensors, ((0, 0), (0, size - len(self.transition)))), np.eye(n_sensors)])
        for equation, reading, spread in zip(equations, y.T, self.innovations.diagonal(), strict=True):
            is_read = ~np.isnan(reading[:, None])
            slope, _ = _take_out(causes, is_read * (equation / spread @ causes))
            mean += slope * np.nan_to_num(reading - mean @ equation)[:, None] / spread

        to_estimate = np.hstack([np.eye(size), self.gain])
        causes = self.dynamics @ to_estimate @ causes
        doubt = np.zeros_like(doubt)
        for i, scale in enumerate(self.scale):
            slope, variance = _take_out(causes, causes[:, i] / scale)
            # What no remaining sensor sees would be doubted ever more. One cause may span the range, but no more.
            most = 1 / np.square(slope / self.scale).max(axis=1).clip(1)
            doubt[:, :, i] = slope * np.sqrt(np.minimum(variance, most))[:, None]
        return mean @ to_estimate.T, doubt

    def predict(self, estimate: np.ndarray, measured: np.ndarray, u: np.ndarray) -> np.ndarray:
        """(runs, estimate): what the next step's estimates should be, if the plant gets the inputs `u`."""
        states = np.hstack([estimate, measured, u]) @ self.transition.T
        return np.hstack([states, estimate[:, len(self.transition) :]])


def _take_out(causes: np.ndarray, effects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One step of Gram–Schmidt: `causes` (runs, unknowns, causes) loses what it shares with a sum of the unknowns.

    `effects` (runs, causes) are those on the sum. Returns the unknowns' slopes on it, and its variance (runs,).
    """
    variance = np.square(effects).sum(axis=1)
    shares = effects / np.where(variance > LEAST_DOUBT, variance, np.inf)[:, None]
    slope = np.einsum("ruc,rc->ru", causes, shares)
    causes -= slope[:, :, None] * effects[:, None]
    return slope, variance


def design_estimator(plant: Plant, scale: np.ndarray, input_scale: np.ndarray) -> Estimator:
    """The scales are half the ranges of the estimate and of the inputs."""
    n = len(plant.A)
    transition = np.hstack([plant.A, plant.B_estimated, plant.B_measured, plant.B])
    sensor_scale = _sensor_scale(plant.sensors, scale)
    sensors = plant.sensors * scale[:n] / sensor_scale[:, None]
    if plant.B_estimated.size or plant.sensor_noise is not None or np.linalg.matrix_rank(sensors) < n:
        sensor_noise = _SENSOR_NOISE * sensor_scale if plant.sensor_noise is None else plant.sensor_noise
        gain, innovations = _kalman_filter(plant, scale, input_scale, sensor_noise)
        return Estimator(plant.sensors, gain, transition, scale, innovations)

    # The readings give the state at once, so the prediction counts only while one is missing.
    gain = np.eye(n) if plant.is_state_measured else scale[:, None] * np.linalg.pinv(sensors) / sensor_scale
    return Estimator(plant.sensors, gain, transition, scale, plain_innovations(plant.sensors, scale))


def plain_innovations(sensors: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """`Estimator.innovations` for a gain whose noises are not known: each state is mispredicted on its own.

    The filter is stable with any covariance. The true one makes it the calmest.
    """
    on_sensors = _INPUT_NOISE * sensors * scale[: sensors.shape[1]]
    reading_errors = np.diag(_READING_ERROR * _sensor_scale(sensors, scale))
    return np.linalg.cholesky(on_sensors @ on_sensors.T + reading_errors**2)


def _sensor_scale(sensors: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """(sensors,): half their ranges, or 1 for one that sees nothing."""
    half_ranges = np.abs(sensors) @ scale[: sensors.shape[1]]
    return np.where(half_ranges > 0, half_ranges, 1)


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
    of_innovations = C @ covariance @ C.T + identity
    gain = np.linalg.solve(of_innovations, C @ covariance).T
    if spectral_radius(A - gain @ C @ A) >= 1:
        raise _undetectable(plant)
    return scale[:, None] * gain / sensor_noise, sensor_noise[:, None] * np.linalg.cholesky(of_innovations)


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
