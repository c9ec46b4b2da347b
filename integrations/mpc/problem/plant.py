"""The plant as the loop around a controller sees it: what drives it, what is measured, and what follows a setpoint."""

from dataclasses import dataclass, replace

import numpy as np

from .model import Model


@dataclass(frozen=True)
class Plant:
    """x⁺ = A x + B u + B_measured v + B_unmeasured w, in discrete time and in deviations from the operating point.

    The controller's model has B_estimated d in place of the last term, for a constant d that the loop estimates. The
    controller sees the *longer state* [x, previous u, v, d, references], which has only the parts that are needed.
    Boxes are (2, size): low and high, as deviations.

    Attributes:
        C: (outputs, states).
        sensors: (sensors, states), the rows of C that are measured.
        tracked: (references, states), the outputs that follow a reference.
        B_estimated: it has columns only if `offset_free`.
        x_op, u_op, measured_op: the operating point, in absolute units.
        sample_time: None if it was not given.
        sensor_noise: (sensors,), their standard deviations, if they were given.
    """

    A: np.ndarray
    B: np.ndarray
    B_measured: np.ndarray
    B_unmeasured: np.ndarray
    B_estimated: np.ndarray
    C: np.ndarray
    sensors: np.ndarray
    tracked: np.ndarray
    x_op: np.ndarray
    u_op: np.ndarray
    measured_op: np.ndarray
    reference_box: np.ndarray
    measured_box: np.ndarray
    unmeasured_box: np.ndarray
    estimated_box: np.ndarray
    has_previous_input: bool
    offset_free: bool
    sample_time: float | None
    state_names: tuple[str, ...]
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    sensor_names: tuple[str, ...]
    tracked_names: tuple[str, ...]
    measured_names: tuple[str, ...]
    sensor_noise: np.ndarray | None = None

    @classmethod
    def bare(cls, A: np.ndarray, B: np.ndarray, state_names: tuple[str, ...], input_names: tuple[str, ...]) -> "Plant":
        """With every state measured, and no disturbance, reference or operating point."""
        n, m = B.shape
        no_columns = np.zeros((n, 0))
        no_box = np.zeros((2, 0))
        return cls(
            A=A,
            B=B,
            B_measured=no_columns,
            B_unmeasured=no_columns,
            B_estimated=no_columns,
            C=np.eye(n),
            sensors=np.eye(n),
            tracked=np.zeros((0, n)),
            x_op=np.zeros(n),
            u_op=np.zeros(m),
            measured_op=np.zeros(0),
            reference_box=no_box,
            measured_box=no_box,
            unmeasured_box=no_box,
            estimated_box=no_box,
            has_previous_input=False,
            offset_free=False,
            sample_time=None,
            state_names=state_names,
            input_names=input_names,
            output_names=state_names,
            sensor_names=state_names,
            tracked_names=(),
            measured_names=(),
        )

    @classmethod
    def of_model(cls, model: Model, input_names: tuple[str, ...]) -> "Plant":
        """For a problem of which only the model is known, as in a released pickle. All its states are measured.

        The model does not hold the tracked outputs, so these are the shortest that meet each reference at rest.
        """
        n = model.n_plant_states
        tracked = np.linalg.pinv(model.steady[:n])
        return replace(
            cls.bare(model.A[:n, :n], model.B[:n], model.state_names[:n], input_names),
            tracked=tracked,
            tracked_names=tuple(f"output {i}" for i in range(len(tracked))),
            reference_box=model.sample_box[:, model.n_errors :],
            has_previous_input=model.has_previous_input,
        )

    @property
    def longer_operating_point(self) -> np.ndarray:
        """What to add to the longer state, to have it in absolute units."""
        previous_input = self.u_op if self.has_previous_input else np.zeros(0)
        estimated = np.zeros(self.B_estimated.shape[1])
        return np.concatenate([self.x_op, previous_input, self.measured_op, estimated, self.tracked @ self.x_op])

    @property
    def is_state_measured(self) -> bool:
        """Whether the readings are the state, which then needs no estimator."""
        is_filtered = self.B_estimated.size > 0 or self.sensor_noise is not None
        return not is_filtered and np.array_equal(self.sensors, np.eye(len(self.A)))

    @property
    def has_operating_point(self) -> bool:
        """Whether absolute states or inputs differ from their deviations."""
        return bool(self.x_op.any() or self.u_op.any())
