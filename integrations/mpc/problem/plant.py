"""The plant as the loop around a controller sees it: what drives it, what is measured, and what follows a setpoint.

It is made from the user's arguments in one step for each part, as the model is in `lowering.py`.
"""

import reprlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import expm

from raddt_layer import checks

# A call that has no other options is about the states alone. It leaves the system's C and D aside, whatever they are.
_STATE_FEEDBACK_OPTIONS = {
    *("P", "u_min", "u_max", "x_min", "x_max", "H_x", "H_u", "h", "soft_weight", "du_min", "du_max"),
    *("track", "reference_min", "reference_max", "sample_min", "sample_max", "state_names", "input_names"),
}


@dataclass(frozen=True)
class Plant:
    """x⁺ = A x + B u + B_measured v + B_unmeasured w, in discrete time and in deviations from the operating point.

    The controller's model has B_estimated d in place of the last term, for a constant d that the loop estimates. The
    controller sees the *augmented state* [x, previous u, v, d, references], which has only the parts that are needed.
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

    @property
    def augmented_operating_point(self) -> np.ndarray:
        """What to add to the augmented state, to have it in absolute units."""
        previous_input = self.u_op if self.has_previous_input else np.zeros(0)
        estimated = np.zeros(self.B_estimated.shape[1])
        return np.concatenate([self.x_op, previous_input, self.measured_op, estimated, self.tracked @ self.x_op])

    @property
    def transition(self) -> np.ndarray:
        """The controller's model, as `Estimator.transition` has it."""
        return np.hstack([self.A, self.B_estimated, self.B_measured, self.B])

    @property
    def is_state_measured(self) -> bool:
        """Whether the readings are the state, which then needs no estimator."""
        is_filtered = self.B_estimated.size > 0 or self.sensor_noise is not None
        return not is_filtered and np.array_equal(self.sensors, np.eye(len(self.A)))

    @property
    def has_operating_point(self) -> bool:
        """Whether absolute states or inputs differ from their deviations."""
        return bool(self.x_op.any() or self.u_op.any())


def bare_plant(A: Any, B: Any, state_names: Any, input_names: Any) -> Plant:
    """x⁺ = A x + B u, with every state measured."""
    n = len(np.atleast_1d(checks.numbers_in("A", A)))
    A = checks.matrix("A", A, n, n)
    B = checks.matrix("B", B, n, None)
    state_names = signal_names("state_names", state_names, n, "x")
    input_names = signal_names("input_names", input_names, B.shape[1], "u")
    return Plant.bare(A, B, state_names, input_names)


def with_operating_point(plant: Plant, x_op: Any, u_op: Any) -> Plant:
    """The state and the input from which the model's count. Later steps take them off the user's absolute numbers."""
    n, m = plant.B.shape
    return replace(
        plant,
        x_op=checks.vector("x_op", 0 if x_op is None else x_op, n),
        u_op=checks.vector("u_op", 0 if u_op is None else u_op, m),
    )


def with_outputs(plant: Plant, C: Any, output_names: Any, measured_outputs: Any) -> Plant:
    """y = C x, of which the rows `measured_outputs` have a sensor."""
    if C is not None:
        C = checks.matrix("C", C, None, len(plant.A))
        blank = ~C.any(axis=1)
        if blank.any():
            raise ValueError(f"each row of C must have an entry that is not 0, got none in row {blank.argmax()}")
        plant = replace(plant, C=C, output_names=signal_names("output_names", None, len(C), "y"))
    if output_names is not None:
        plant = replace(plant, output_names=signal_names("output_names", output_names, len(plant.C), "y"))

    names = plant.output_names
    rows = _output_rows("measured_outputs", names if measured_outputs is None else measured_outputs, names)
    return replace(plant, sensors=plant.C[rows], sensor_names=tuple(names[row] for row in rows))


def with_sensor_noise(plant: Plant, sensor_noise: Any) -> Plant:
    """The standard deviations for which the estimator is designed."""
    if sensor_noise is None:
        return plant
    noise = checks.vector("sensor_noise", sensor_noise, len(plant.sensors))
    if not (noise > 0).all():
        raise ValueError(f"sensor_noise must be positive for each of {list(plant.sensor_names)}, got {noise.tolist()}")
    return replace(plant, sensor_noise=noise)


def with_references(plant: Plant, track: Any, tracked_outputs: Any, reference_min: Any, reference_max: Any) -> Plant:
    """The outputs `track @ x`, or the rows `tracked_outputs` of C, follow references within this range.

    A range alone is for all outputs, if there are inputs enough.
    """
    has_range = reference_min is not None or reference_max is not None
    if track is None and tracked_outputs is None and has_range and len(plant.C) <= len(plant.input_names):
        tracked_outputs = plant.output_names
    if track is not None and tracked_outputs is not None:
        raise ValueError(
            "track and tracked_outputs both say which outputs have a setpoint, got both: "
            "keep tracked_outputs, with the rows of track in C"
        )
    if track is not None:
        argument = "track"
        tracked = checks.matrix("track", track, None, len(plant.A))
        known = {tuple(row): name for row, name in zip(plant.C, plant.output_names, strict=True)}
        names = tuple(known.get(tuple(row), f"output {i}") for i, row in enumerate(tracked))
    elif tracked_outputs is not None:
        argument = "tracked_outputs"
        rows = _output_rows("tracked_outputs", tracked_outputs, plant.output_names)
        tracked = plant.C[rows]
        names = tuple(plant.output_names[row] for row in rows)
    else:
        followers = "tracked_outputs or track, to choose no more tracked outputs than inputs"
        checks.refuse_without(followers, reference_min=reference_min, reference_max=reference_max)
        return plant

    n_inputs = len(plant.input_names)
    if len(tracked) > n_inputs:
        raise ValueError(
            f"{argument} must give outputs that the inputs can hold at any value, so no more tracked outputs than "
            f"inputs, got {len(tracked)} for {n_inputs}: track fewer, and give the others a weight or bounds"
        )
    box = checks.range_of("reference", reference_min, reference_max, len(tracked))
    return replace(plant, tracked=tracked, tracked_names=names, reference_box=box - tracked @ plant.x_op)


def with_measured_disturbances(
    plant: Plant, B_measured: Any, measured_names: Any, measured_op: Any, measured_min: Any, measured_max: Any
) -> Plant:
    """Disturbances that have a sensor each, and so can be fed forward."""
    if B_measured is None:
        checks.refuse_without(
            "B_measured, which says how the disturbances enter",
            measured_names=measured_names,
            measured_op=measured_op,
            measured_min=measured_min,
            measured_max=measured_max,
        )
        return plant

    B_measured = checks.matrix("B_measured", B_measured, len(plant.A), None)
    count = B_measured.shape[1]
    names = signal_names("measured_names", measured_names, count, "v")
    if set(names) & set(plant.state_names):
        raise ValueError(f"measured_names must differ from state_names, got {list(names)}")
    operating_point = checks.vector("measured_op", 0 if measured_op is None else measured_op, count)
    box = checks.range_of("measured", measured_min, measured_max, count)
    if measured_op is not None or plant.has_operating_point:
        check_within_bounds("measured_op", operating_point, "measured", box, names)
    return replace(
        plant,
        B_measured=B_measured,
        measured_names=names,
        measured_op=operating_point,
        measured_box=box - operating_point,
    )


def with_unmeasured_disturbances(plant: Plant, B_unmeasured: Any, unmeasured_min: Any, unmeasured_max: Any) -> Plant:
    """Disturbances that show only through the plant. Their range is a deviation."""
    if B_unmeasured is None:
        entry = "B_unmeasured, which says how the disturbances enter"
        checks.refuse_without(entry, unmeasured_min=unmeasured_min, unmeasured_max=unmeasured_max)
        return plant

    B_unmeasured = checks.matrix("B_unmeasured", B_unmeasured, len(plant.A), None)
    box = checks.range_of("unmeasured", unmeasured_min, unmeasured_max, B_unmeasured.shape[1])
    return replace(plant, B_unmeasured=B_unmeasured, unmeasured_box=box)


def in_discrete_time(plant: Plant, continuous: Any, sample_time: Any) -> Plant:
    """A continuous plant is sampled with its inputs and disturbances held in between: a zero-order hold."""
    if sample_time is not None:
        plant = replace(plant, sample_time=checks.positive("sample_time", sample_time))
    if not checks.flag("continuous", continuous):
        return plant
    if plant.sample_time is None:
        raise ValueError("sample_time must be given for a continuous system, got None")

    n, m = plant.B.shape
    drives = np.hstack([plant.B, plant.B_measured, plant.B_unmeasured])
    n_held = drives.shape[1]
    derivative = np.block([[plant.A, drives], [np.zeros((n_held, n + n_held))]])  # of x and of all that is held
    with np.errstate(over="ignore", invalid="ignore"):
        transition = expm(derivative * plant.sample_time)[:n]
    if not np.isfinite(transition).all():
        raise ValueError(f"sample_time must be so short that the state stays finite over it, got {sample_time}")
    A, B, B_measured, B_unmeasured = np.hsplit(transition, np.cumsum([n, m, len(plant.measured_names)]))
    return replace(plant, A=A, B=B, B_measured=B_measured, B_unmeasured=B_unmeasured)


def signal_names(name: str, value: Any, size: int, letter: str) -> tuple[str, ...]:
    """`size` different names, from the argument `name`. By default they are `letter` and a number."""
    if value is None:
        return tuple(f"{letter}{i}" for i in range(size))
    return checks.names(name, [value] if isinstance(value, str) and size == 1 else value, size, different=True)


def _output_rows(name: str, value: Any, labels: tuple[str, ...]) -> list[int]:
    """The indices of some different outputs, each given by its index or its name. One needs no list."""
    entries = [checks.whole(entry) for entry in np.array(value, dtype=object).ravel()]
    indices = [labels.index(entry) if isinstance(entry, str) and entry in labels else entry for entry in entries]
    are_known = all(type(index) is int and 0 <= index < len(labels) for index in indices)
    if not (indices and are_known and len(set(indices)) == len(indices)):
        raise ValueError(
            f"{name} must list different rows of C, counted from 0 to {len(labels) - 1}, or their names "
            f"{reprlib.repr(list(labels))}, got {reprlib.repr(value)}"
        )
    return indices


def check_within_bounds(name: str, point: np.ndarray, stem: str, pair: np.ndarray, labels: tuple[str, ...]) -> None:
    """The operating `point` must lie within the bounds `pair`, which the arguments `stem`_min and `stem`_max gave."""
    outside = (point < pair[0]) | (point > pair[1])
    if outside.any():
        i = outside.argmax()
        raise ValueError(
            f"the operating point must lie within its bounds, but {name} has {point[i]:g} for {labels[i]!r}, outside "
            f"{stem}_min and {stem}_max, {pair[:, i].tolist()}: give both in absolute units, not as deviations"
        )


def state_space_keywords(system: Any, sample_time: float | None, options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `LinearMPC` for a system of python-control or SciPy. Names among the `options` win."""
    if not all(hasattr(system, name) for name in ("A", "B", "dt")):
        raise TypeError(f"system must be a StateSpace of python-control or SciPy, got {type(system).__name__}")
    for name in ("A", "B", "C", "continuous"):
        if name in options:
            raise ValueError(f"{name} comes from the system, but was given too: leave it out, or call LinearMPC itself")

    keywords = {"A": system.A, "B": system.B} | _time_of(system, sample_time)
    keywords |= _labels_of(system, "state", default="x[0]") | _labels_of(system, "input", default="u[0]")
    tracks_outputs = options.get("reference_max") is not None and options.get("track") is None
    if tracks_outputs or options.keys() - _STATE_FEEDBACK_OPTIONS:
        if np.any(system.D):
            raise ValueError(
                f"the system's D must be 0, since outputs are C x, got {np.asarray(system.D).tolist()}: "
                "drop the outputs that an input reaches at once, and bound them by H_x, H_u and h"
            )
        keywords |= {"C": system.C} | _labels_of(system, "output", default="y[0]")
    return keywords | options


def _time_of(system: Any, sample_time: float | None) -> dict[str, Any]:
    """Both libraries give a continuous system the `dt` 0 or None, and a discrete one of unknown sample time True."""
    if not system.dt or system.dt is True:
        return {"continuous": not system.dt, "sample_time": sample_time}
    if sample_time is not None and not np.isclose(checks.positive("sample_time", sample_time), system.dt):
        raise ValueError(f"sample_time must be None or the discrete system's {system.dt}, got {sample_time}")
    return {"sample_time": system.dt}


def _labels_of(system: Any, kind: str, default: str) -> dict[str, Any]:
    """The argument for the names of this kind, if the system has labels that are not its library's default."""
    labels = getattr(system, f"{kind}_labels", None)
    return {f"{kind}_names": labels} if labels and labels[0] != default else {}
