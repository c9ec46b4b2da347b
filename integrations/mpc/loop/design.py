"""All that the loop around a law needs to know, as plain arrays. It is saved with a controller."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .estimator import Estimator
from .target import Target


@dataclass(frozen=True)
class Signals:
    """What goes into a loop and comes out. The operating point is absolute, and boxes (2, size) are deviations."""

    state_names: tuple[str, ...]
    input_names: tuple[str, ...]
    sensor_names: tuple[str, ...]
    measured_names: tuple[str, ...]
    tracked_names: tuple[str, ...]
    x_op: np.ndarray
    u_op: np.ndarray
    measured_op: np.ndarray
    measured_box: np.ndarray
    reference_box: np.ndarray
    has_previous_input: bool  # in the augmented state


@dataclass(frozen=True)
class LoopDesign(Signals):
    """The law works on the augmented state, in deviations. The loop around it speaks absolute units."""

    y_op: np.ndarray
    reference_op: np.ndarray
    u_bounds: np.ndarray  # (2, inputs), absolute
    du_bounds: np.ndarray | None  # (2, inputs): the rate limits
    estimator: Estimator | None = None  # None if the readings are the state, and no model predicts a missing one
    target: Target | None = None  # None if every setpoint is passed on as it is
    u_values: np.ndarray | None = None  # (values, inputs), absolute: the inputs that exist, if they are a finite set
    default_reference: np.ndarray | None = None  # the deviations that hold until references are given, if not 0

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

    @cached_property
    def reads_state(self) -> bool:
        """Whether the readings are the state. An estimator then only stands in for those that are missing."""
        if self.estimator is None:
            return True
        identity = np.eye(len(self.state_names))
        return self.bridges_gaps and all(np.array_equal(matrix, identity) for matrix in self.estimator[:2])

    @property
    def bridges_gaps(self) -> bool:
        """Whether it has a model of the plant, by which it predicts through missing readings."""
        return self.estimator is not None and self.estimator.innovations is not None

    @property
    def n_estimated(self) -> int:
        """The number of disturbances that are estimated."""
        return 0 if self.estimator is None else len(self.estimator.gain) - len(self.state_names)

    @property
    def augmented_op(self) -> np.ndarray:
        """What to add to the augmented state, to have it in absolute units."""
        previous_input = [self.u_op] * self.has_previous_input
        return np.hstack([self.x_op, *previous_input, self.measured_op, np.zeros(self.n_estimated), self.reference_op])


def center_of(box: np.ndarray) -> np.ndarray:
    """(size,): 0, which is the operating point, in each entry whose range holds that, and else the range's middle."""
    low, high = box
    return np.where((low <= 0) & (high >= 0), 0, (low + high) / 2)


def nearest(u_values: np.ndarray, u: np.ndarray) -> np.ndarray:
    """(...,): which of `u_values`, (values, inputs), is the first nearest to each of the inputs (..., inputs)."""
    return np.asarray(np.square(u[..., None, :] - u_values).sum(axis=-1).argmin(axis=-1))


def snapped(u: np.ndarray, u_values: np.ndarray | None) -> np.ndarray:
    """For each of the inputs (rows, inputs), the nearest of `u_values`, if there is such a set. NaN stays."""
    return u if u_values is None else np.where(np.isnan(u), np.nan, u_values[nearest(u_values, u)])
