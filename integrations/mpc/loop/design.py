"""All that the loop around a law needs to know, as plain arrays. It is saved with a controller."""

from dataclasses import dataclass

import numpy as np

from .estimator import Estimator
from .target import Target


@dataclass(frozen=True)
class LoopDesign:
    """The law works on the augmented state, in deviations. The loop around it speaks absolute units.

    Attributes:
        x_op, u_op, y_op, measured_op, reference_op: the operating point, of the plant's states, its inputs, its
            sensors, the measured disturbances and the tracked outputs.
        u_bounds: (2, inputs), absolute.
        du_bounds: (2, inputs), the rate limits.
        measured_box, reference_box: (2, size), the stated ranges, as deviations.
        estimator: None where the measurement is the state.
        target: None where every setpoint is passed on as it is.
        predictor: where the measurement is the state, the estimator that stands in for a missing reading.
        u_values: (values, inputs), absolute: the inputs that exist, if they are a finite set.
        default_reference: (references,), as deviations: what holds until one is given. None for the operating point.
    """

    state_names: tuple[str, ...]
    input_names: tuple[str, ...]
    sensor_names: tuple[str, ...]
    measured_names: tuple[str, ...]
    tracked_names: tuple[str, ...]
    x_op: np.ndarray
    u_op: np.ndarray
    y_op: np.ndarray
    measured_op: np.ndarray
    reference_op: np.ndarray
    u_bounds: np.ndarray
    du_bounds: np.ndarray | None
    has_previous_input: bool
    measured_box: np.ndarray
    reference_box: np.ndarray
    estimator: Estimator | None = None
    target: Target | None = None
    predictor: Estimator | None = None
    u_values: np.ndarray | None = None
    default_reference: np.ndarray | None = None

    @classmethod
    def plain(
        cls,
        state_names: tuple[str, ...],
        input_names: tuple[str, ...],
        u_bounds: np.ndarray,
        du_bounds: np.ndarray | None,
        reference_box: np.ndarray,
    ) -> "LoopDesign":
        """The loop that only joins the measured state, the previous input if there are rate limits, and references."""
        n_references = reference_box.shape[1]
        return cls(
            state_names=state_names,
            input_names=input_names,
            sensor_names=state_names,
            measured_names=(),
            tracked_names=tuple(f"output {i}" for i in range(n_references)),
            x_op=np.zeros(len(state_names)),
            u_op=np.zeros(len(input_names)),
            y_op=np.zeros(len(state_names)),
            measured_op=np.zeros(0),
            reference_op=np.zeros(n_references),
            u_bounds=u_bounds,
            du_bounds=du_bounds,
            has_previous_input=du_bounds is not None,
            measured_box=np.zeros((2, 0)),
            reference_box=reference_box,
        )

    @property
    def is_plain(self) -> bool:
        """Whether it does no more than a loop made by `plain`."""
        has_operating_point = self.x_op.any() or self.u_op.any()
        has_parts = self.filter is not None or self.target is not None or len(self.measured_names) > 0
        has_parts |= self.u_values is not None or self.default_reference is not None
        return not (has_operating_point or has_parts) and self.has_previous_input == (self.du_bounds is not None)

    @property
    def filter(self) -> Estimator | None:
        """The estimator or the predictor."""
        return self.estimator or self.predictor

    @property
    def bridges_gaps(self) -> bool:
        """Whether it has a model of the plant, by which it predicts through missing readings."""
        return self.filter is not None and self.filter.innovations is not None

    @property
    def n_estimated(self) -> int:
        """The number of disturbances that are estimated."""
        return 0 if self.estimator is None else len(self.estimator.gain) - len(self.state_names)

    @property
    def n_augmented_states(self) -> int:
        n_previous = len(self.input_names) if self.has_previous_input else 0
        n_constants = len(self.measured_names) + self.n_estimated + len(self.tracked_names)
        return len(self.state_names) + n_previous + n_constants


def center_of(box: np.ndarray) -> np.ndarray:
    """(size,): 0, which is the operating point, in each entry whose range holds that, and else the range's middle."""
    low, high = box
    return np.where((low <= 0) & (high >= 0), 0, (low + high) / 2)


def nearest(u_values: np.ndarray, u: np.ndarray) -> np.ndarray:
    """(...,): which of `u_values`, (values, inputs), is the first nearest to each of the inputs (..., inputs)."""
    return np.asarray(np.square(u[..., None, :] - u_values).sum(axis=-1).argmin(axis=-1))
