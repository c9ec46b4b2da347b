"""The estimator: from measurements to the plant's states and the constant disturbances of its model.

It is a steady-state Kalman filter, whose gain is right only while every reading arrives. With a column dropped, or
after a gap, it can be unstable. So a gap is bridged by the time-varying Kalman filter of the *innovations form*

    prediction⁺ = A (prediction + gain @ e) + B u,    y = sensors @ prediction + e,

which describes the readings exactly as the plant and its noises do (Anderson and Moore, Optimal Filtering, chapter 9).
Its covariance, the *doubt*, is what the missing readings would have told. That is 0 until one is missing and dies away
after they return, and without doubt the two filters are the same. It is kept as a square root, which float32 cannot
make indefinite.
"""

from typing import NamedTuple

import numpy as np

# For a filter whose noises are not known: standard deviations, each as a share of half the signal's range.
_PREDICTION_ERROR = 0.01
_READING_ERROR = 0.0001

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


def plain_innovations(sensors: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """`Estimator.innovations` for a gain whose noises are not known: each state is mispredicted on its own.

    The filter is stable with any covariance. The true one makes it the calmest.
    """
    on_sensors = _PREDICTION_ERROR * sensors * scale[: sensors.shape[1]]
    reading_errors = np.diag(_READING_ERROR * sensor_half_ranges(sensors, scale))
    return np.linalg.cholesky(on_sensors @ on_sensors.T + reading_errors**2)


def sensor_half_ranges(sensors: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """(sensors,): for the estimate's `scale`. It is 1 for one that sees nothing."""
    half_ranges = np.abs(sensors) @ scale[: sensors.shape[1]]
    return np.where(half_ranges > 0, half_ranges, 1)
