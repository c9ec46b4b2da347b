"""The loop around a law: from measurements, setpoints and measured disturbances to the input, step after step.

A controller's C takes the same steps.
"""

import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np

from .design import LoopDesign, nearest

# The statuses, which are those of the C.
NOT_FINITE = 1
OVERFLOW = 2
OUTSIDE_DOMAIN = 3
NO_SAFE_MOVE = 4

# Of a signal's absolute size. A value on the end of its range may pass it by this, once the operating point is taken
# off in float32.
RANGE_SLACK = 2 * float(np.finfo(np.float32).eps)
# A larger signal counts as missing, and a prediction stops here. So the estimator can never overflow and stay stuck.
LARGEST_SIGNAL = 1e20

OnStates = Callable[[np.ndarray], np.ndarray]  # a function of augmented states (rows, states)
StatusOf = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of augmented states, and of the inputs that the law gave


class BatchLoop:
    """Many loops that step together. Arguments are absolute, and arrays (runs, size) or one row for all runs.

    Args:
        law: gives the inputs (rows, inputs), as deviations, or NaN where it has none.
        x0, u0: the plant's states at the first step, and the inputs before it. By default the operating point.
        status_of: gives the law's own statuses (rows,).
        at_rest: whether the plant rests under `u0`, at the first step's readings and measured disturbances. An
            offset-free loop then starts with the estimate that explains this, and otherwise with no disturbance.
    """

    _is_taking_over = False  # also for a pickle that lacks it

    def __init__(
        self,
        design: LoopDesign,
        law: OnStates,
        n_runs: int,
        x0: Any = None,
        u0: Any = None,
        status_of: StatusOf | None = None,
        at_rest: bool = False,
    ) -> None:
        self.design, self._law, self._status_of = design, law, status_of
        self.status = np.zeros(n_runs, int)  # of the last step
        self._u_bounds = design.u_bounds - design.u_op

        states = self._deviations(design.x_op if x0 is None else x0, design.x_op)
        self._prediction = np.pad(states, ((0, 0), (0, design.n_estimated)))
        self._input, _ = self._allowed(self._deviations(design.u_op if u0 is None else u0, design.u_op))
        default_reference = 0 if design.default_reference is None else design.default_reference
        self._reference = np.zeros((n_runs, len(design.tracked_names))) + default_reference
        self._measured = np.zeros((n_runs, len(design.measured_names)))
        self._has_failed = np.zeros(n_runs, bool)
        self._doubt = np.zeros((n_runs, self._prediction.shape[1], self._prediction.shape[1]))
        self._is_taking_over = at_rest and design.n_estimated > 0
        self.state = self._augmented_state(self._prediction)  # (runs, augmented states): what the law was last given

    def step(self, y: Any, reference: Any = None, measured: Any = None) -> np.ndarray:
        """(runs, inputs). A `reference` or a `measured` that is None stays as it was."""
        design = self.design
        y = self._deviations(y, design.y_op)
        signals = [y]
        if reference is not None and design.tracked_names:
            signals.append(self._store(self._reference, reference, design.reference_op, design.reference_box))
        if measured is not None and design.measured_names:
            signals.append(self._store(self._measured, measured, design.measured_op, design.measured_box))
        largest = np.abs(np.hstack(signals)).max(axis=1, initial=0)  # NaN if any of them is

        y = np.where(np.abs(y) <= LARGEST_SIGNAL, y, np.nan)
        if self._is_taking_over:
            self._take_over(y)
        estimate = self._estimate(y)
        usable = ~np.isnan(estimate).any(axis=1)
        status = np.zeros_like(self.status)
        u = np.full_like(self._input, np.nan)
        if usable.any():
            states = self._augmented_state(estimate[usable], usable)
            u[usable] = self._law(states)
            status[usable] = self._law_status(states, u[usable], self._reference[usable])
            self.state = self.state.copy()  # the caller may have kept the last one
            self.state[usable] = states
        failed = ~np.isfinite(u).all(axis=1)
        if failed.any():
            status[failed & (status != NO_SAFE_MOVE)] = OVERFLOW
            u[failed] = self._safe_input()[failed]
        self.status = np.where(np.isfinite(largest), np.where(largest > LARGEST_SIGNAL, OVERFLOW, status), NOT_FINITE)

        self._input, absolute = self._allowed(u)
        self._has_failed = failed
        if design.estimator is not None:
            prediction = design.estimator.predict(estimate, self._measured, self._input)
            self._prediction[usable] = prediction[usable].clip(-LARGEST_SIGNAL, LARGEST_SIGNAL)
        return absolute

    def _allowed(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The allowed inputs nearest to the deviations (runs, inputs): as deviations, and absolute."""
        design = self.design
        if design.u_values is None:
            u = u.clip(*self._u_bounds)
            return u, (u + design.u_op).clip(*design.u_bounds)
        absolute = design.u_values[nearest(design.u_values - design.u_op, u)]
        return absolute - design.u_op, absolute

    def _take_over(self, y: np.ndarray) -> None:
        """Start as if the filter had long watched the plant rest. The first state stands in for a missing reading."""
        estimator = self.design.estimator
        assert estimator is not None
        y = np.where(np.isnan(y), self._prediction[:, : len(estimator.transition)] @ estimator.sensors.T, y)
        self._prediction = np.hstack([y, self._measured, self._input]) @ estimator.at_rest.T
        self._is_taking_over = False

    def _estimate(self, y: np.ndarray) -> np.ndarray:
        """(runs, estimate), from readings that are NaN where they are missing. Without a model, so is the estimate."""
        estimator, reads_state = self.design.estimator, self.design.reads_state
        if estimator is None:
            return y
        estimate = y.copy() if reads_state else estimator.correct(self._prediction, y)
        runs = np.isnan(y).any(axis=1) | self._doubt.any(axis=(1, 2))
        if self.design.bridges_gaps and runs.any():
            estimate[runs], self._doubt[runs] = estimator.bridge(self._prediction[runs], self._doubt[runs], y[runs])
        return np.where(np.isnan(y), estimate, y) if reads_state else estimate

    def _deviations(self, values: Any, operating_point: np.ndarray) -> np.ndarray:
        deviations = np.empty((len(self.status), len(operating_point)))
        return np.subtract(values, operating_point, out=deviations)

    def _store(self, stored: np.ndarray, values: Any, operating_point: np.ndarray, box: np.ndarray) -> np.ndarray:
        """Return the values as deviations, and put those that are not missing into `stored`."""
        deviations = self._deviations(values, operating_point)
        in_box = deviations.clip(*box)
        slack = RANGE_SLACK * (np.abs(operating_point) + np.abs(in_box))
        deviations = np.where(np.abs(deviations - in_box) <= slack, in_box, deviations)
        np.copyto(stored, deviations, where=np.abs(deviations) <= LARGEST_SIGNAL)
        return deviations

    def _augmented_state(self, estimate: np.ndarray, runs: np.ndarray | slice = slice(None)) -> np.ndarray:
        design = self.design
        states, estimated = estimate[:, : len(design.state_names)], estimate[:, len(design.state_names) :]
        disturbances = np.hstack([self._measured[runs], estimated])
        references = self._reference[runs]
        if design.target is not None:
            references = design.target.nearest(references, disturbances, design.reference_box)
        previous_input = [self._input[runs]] * design.has_previous_input
        return np.hstack([states, *previous_input, disturbances, references])

    def _law_status(self, states: np.ndarray, u: np.ndarray, references: np.ndarray) -> np.ndarray:
        low, high = self.design.reference_box
        beyond_range = ((references < low) | (references > high)).any(axis=1)
        of_law = 0 if self._status_of is None else self._status_of(states, u)
        return np.where(beyond_range & (of_law == 0), OUTSIDE_DOMAIN, of_law)

    def _safe_input(self) -> np.ndarray:
        """The last input, which rides out one bad sample. After that, the way back to the operating point."""
        change = -self._input
        if self.design.du_bounds is not None:
            change = change.clip(*self.design.du_bounds)
        return np.where(self._has_failed[:, None], self._input + change, self._input)


class Loop:
    """A running controller, as `start()` gives it. Call `step` once in each sample. All is in the plant's own units.

    It holds the previous input and the estimator, and gives the law the nearest setpoint that the plant can hold. For
    that, the distance in each setpoint counts as a share of its range.
    """

    def __init__(self, design: LoopDesign, law: OnStates, status_of: StatusOf, x0: Any, u0: Any) -> None:
        x0 = _initial("x0", x0, design.state_names)
        u0 = _initial("u0", u0, design.input_names)
        self._batch = BatchLoop(design, law, 1, x0, u0, status_of, at_rest=u0 is not None)

    def step(self, y: Any, reference: Any = None, measured: Any = None) -> np.ndarray:
        """The input (inputs,) to apply until the next sample. It is always within its bounds and rate limits.

        A value that is NaN, None or infinite is missing, and gives the status 1. So is one beyond 1e20, with the status
        2. A missing setpoint or measured disturbance keeps its last value. The filter predicts through a missing
        reading, and goes on using the other sensors. A loop that has no model, such as a `ControlLaw`'s, instead holds
        the last input for one step, and then goes back to the operating point. Around an operating point, the rate
        limits hold up to the rounding of the absolute input.

        Args:
            y: the measured outputs.
            reference: the setpoints of the tracked outputs. None keeps the last ones, at first the operating point.
                A `ControlLaw`'s are at first 0, or the middle of their range if that does not hold 0.
            measured: the measured disturbances. None keeps the last ones, at first the operating point.
        """
        design = self._batch.design
        y = _signals("y", y, design.sensor_names)
        if reference is not None:
            reference = _signals("reference", reference, design.tracked_names)
        if measured is not None:
            measured = _signals("measured", measured, design.measured_names)
        return np.asarray(self._batch.step(y, reference, measured)[0])

    @property
    def status(self) -> int:
        """Of the last step, as in C.

        It is 0 if all is well; 1 if a value was missing; 2 for an overflow; 3 if the state is outside the trained
        domain, or the setpoint outside its stated range; 4 if no input is known to keep the bounds from this state.
        A missing value is reported before all else.
        """
        return int(self._batch.status[0])

    @property
    def estimate(self) -> np.ndarray:
        """(states,): the plant's states, as the last step estimated them."""
        x_op = self._batch.design.x_op
        return np.asarray(self._batch.state[0, : len(x_op)] + x_op)

    @property
    def target(self) -> np.ndarray:
        """(references,): the setpoints that the last step steered to. They differ from unreachable ones."""
        state, reference_op = self._batch.state[0], self._batch.design.reference_op
        return np.asarray(state[len(state) - len(reference_op) :] + reference_op)

    def __repr__(self) -> str:
        design = self._batch.design
        return (
            f"Loop(y={list(design.sensor_names)}, reference={list(design.tracked_names)}, "
            f"measured={list(design.measured_names)}, u={list(design.input_names)}, status={self.status})"
        )


def _signals(name: str, value: Any, signal_names: tuple[str, ...]) -> np.ndarray:
    """(signals,) in float64, from a list, a row, a column or a tensor. None in it becomes NaN."""
    size = len(signal_names)
    cells = np.array(value.tolist() if hasattr(value, "tolist") else value, dtype=object)
    is_vector = cells.size == size and cells.squeeze().ndim <= 1
    if not (is_vector and all(isinstance(cell, int | float | np.number | None) for cell in cells.flat)):
        accepted = f"hold one number for each of {list(signal_names)}" if size else "be None, as the plant has none"
        raise ValueError(f"{name} must {accepted}, got {reprlib.repr(value)}")
    return cells.astype(np.float64).ravel()


def _initial(name: str, value: Any, signal_names: tuple[str, ...]) -> np.ndarray | None:
    if value is None:
        return None
    array = _signals(name, value, signal_names)
    if not (np.abs(array) <= LARGEST_SIGNAL).all():
        raise ValueError(f"{name} must be finite, got {array.tolist()}")
    return array
