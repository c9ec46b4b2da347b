"""Whether a controller's loop gives its law the plant's true state, of which the proofs about that law speak.

The error of an estimate is (I − gain @ sensors) times that of the prediction, plus gain @ noise. Without noise it stays
0 in two cases. Either the first factor is 0, as the readings give the state at once. Or the prediction is never wrong:
it starts at the true state, its model is the plant's, and nothing unmeasured moves the plant.
"""

import numpy as np

from ...loop.design import LoopDesign
from ...problem.lqr import spectral_radius
from ...problem.plant import Plant

KNOWN_START = (
    "The loop must be started with the plant's true state as x0, and if it is offset-free, with a u0 only where the "
    "plant rests under it. No noise and no disturbance that the loop is not given may mislead its filter."
)

_STORED = 2 * float(np.finfo(np.float32).eps)  # a table may differ from its source by this share


def is_filtered(design: LoopDesign) -> bool:
    """Whether the estimate of the state rests on a prediction, and not on the readings alone."""
    if design.estimator is None:
        return False
    gain = design.estimator.gain[: len(design.state_names)]
    sensors = design.estimator.sensors
    from_prediction = np.eye(len(gain)) - gain @ sensors
    rounded = np.abs(gain).sum(axis=1, keepdims=True) * np.abs(sensors).max(axis=0)
    return bool((np.abs(from_prediction) > _STORED * rounded).any())


def mismatch_of(design: LoopDesign, plant: Plant) -> str | None:
    """How the loop does not fit this plant. None if it does."""
    sensors = np.eye(len(design.state_names)) if design.estimator is None else design.estimator.sensors
    if not _is_stored(sensors, plant.sensors):
        return "its loop reads other sensors than this plant has"
    points = [(design.x_op, plant.x_op), (design.u_op, plant.u_op), (design.measured_op, plant.measured_op)]
    if not all(_is_stored(*pair) for pair in points):
        return "its loop has another operating point than this plant"
    if design.estimator is not None and is_filtered(design):
        if not _is_stored(design.estimator.transition, plant.transition):
            return "its filter has the model of another plant"
        if spectral_radius(design.estimator.unseen @ design.estimator.dynamics) >= 1:
            return "its filter is not stable"
    return None


def misleading_of(design: LoopDesign, plant: Plant) -> str | None:
    """What the problem states that takes the estimate away from the true state. None if nothing does."""
    if plant.sensor_noise is not None:
        return "sensor noise misleads the loop"
    if is_filtered(design) and plant.unmeasured_box.any():
        return "an unmeasured disturbance misleads the filter"
    return None


def _is_stored(table: np.ndarray, source: np.ndarray) -> bool:
    return table.shape == source.shape and np.allclose(table, source, rtol=_STORED, atol=np.finfo(np.float32).tiny)
