"""A linear plant as its loop sees it: what drives it, what is measured, and what follows a setpoint."""

import reprlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import expm

from raddt_layer import checks

from ..loop.design import Signals
from .arguments import Arguments, check_within

Outputs = tuple[np.ndarray, tuple[str, ...]]  # a matrix (outputs, states), and the names of its rows


@dataclass(frozen=True)
class Plant(Signals):
    """x⁺ = A x + B u + B_measured v + B_unmeasured w, in discrete time and in deviations from the operating point.

    The controller's model has B_estimated d in place of the last term, for a constant d that the loop estimates. The
    controller sees the *augmented state* [x, previous u, v, d, references], which has only the parts that are needed.
    """

    A: np.ndarray
    B: np.ndarray
    B_measured: np.ndarray
    B_unmeasured: np.ndarray
    B_estimated: np.ndarray  # it has columns only if `offset_free`
    unmeasured_box: np.ndarray
    estimated_box: np.ndarray
    C: np.ndarray  # (outputs, states)
    output_names: tuple[str, ...]
    sensors: np.ndarray  # (sensors, states): the rows of C that are measured
    tracked: np.ndarray  # (references, states): the outputs that follow a reference
    sample_time: float | None
    offset_free: bool = False
    sensor_noise: np.ndarray | None = None  # (sensors,): their standard deviations, if they were given

    @classmethod
    def of(cls, stated: Arguments) -> "Plant":
        """From those of a `LinearMPC`. The estimates and the previous input depend on the costs, and come later."""
        n = len(np.atleast_1d(checks.numbers_in("A", stated["A"])))
        A, B = stated.matrix("A", n, n), stated.matrix("B", n, None)
        m = B.shape[1]
        state_names = stated.names("state_names", n, "x")
        x_op, u_op = stated.point("x_op", n), stated.point("u_op", m)
        C, output_names = _outputs(stated, state_names)
        sensors, sensor_names = _chosen_outputs(stated, "measured_outputs", C, output_names)
        tracked, tracked_names = _tracked_outputs(stated, C, output_names, m)

        B_measured, measured_box = _disturbances(stated, "measured", n)
        B_unmeasured, unmeasured_box = _disturbances(stated, "unmeasured", n)
        measured_names = stated.names("measured_names", B_measured.shape[1], "v", state_names)
        measured_op = stated.point("measured_op", len(measured_names))
        if stated.has("measured_op") or x_op.any() or u_op.any():
            check_within("measured_op", measured_op, "measured_min and measured_max", measured_box, measured_names)

        sample_time = checks.positive("sample_time", stated["sample_time"]) if stated.has("sample_time") else None
        if checks.flag("continuous", stated["continuous"]):
            A, B, B_measured, B_unmeasured = _sampled([A, B, B_measured, B_unmeasured], sample_time)
        return cls(
            state_names=state_names,
            input_names=stated.names("input_names", m, "u"),
            sensor_names=sensor_names,
            measured_names=measured_names,
            tracked_names=tracked_names,
            x_op=x_op,
            u_op=u_op,
            measured_op=measured_op,
            measured_box=measured_box - measured_op,
            reference_box=stated.box("reference", len(tracked)) - tracked @ x_op,
            has_previous_input=False,
            A=A,
            B=B,
            B_measured=B_measured,
            B_unmeasured=B_unmeasured,
            B_estimated=np.zeros((n, 0)),
            unmeasured_box=unmeasured_box,
            estimated_box=np.zeros((2, 0)),
            C=C,
            output_names=output_names,
            sensors=sensors,
            tracked=tracked,
            sample_time=sample_time,
            sensor_noise=_sensor_noise(stated, sensor_names),
        )

    @classmethod
    def bare(cls, A: np.ndarray, B: np.ndarray, state_names: tuple[str, ...], input_names: tuple[str, ...]) -> "Plant":
        """With every state measured, and no disturbance, reference or operating point."""
        return cls.of(Arguments(A=A, B=B, state_names=state_names, input_names=input_names))

    @property
    def transition(self) -> np.ndarray:
        """The controller's model, as `Estimator.transition` has it."""
        return np.hstack([self.A, self.B_estimated, self.B_measured, self.B])


def _outputs(stated: Arguments, state_names: tuple[str, ...]) -> Outputs:
    C = stated.matrix("C", None, len(state_names)) if stated.has("C") else np.eye(len(state_names))
    blank = ~C.any(axis=1)
    if blank.any():
        raise ValueError(f"each row of C must have an entry that is not 0, got none in row {blank.argmax()}")
    return C, stated.names("output_names", len(C), "y") if stated.has("C", "output_names") else state_names


def _chosen_outputs(stated: Arguments, name: str, C: np.ndarray, labels: tuple[str, ...]) -> Outputs:
    """The rows of C that this argument lists by index or name, by default all. One needs no list."""
    entries = map(checks.whole, np.array(stated[name] if stated.has(name) else labels, dtype=object).ravel())
    rows: list[Any] = [
        labels.index(entry) if isinstance(entry, str) and entry in labels else entry for entry in entries
    ]
    are_known = all(type(row) is int and 0 <= row < len(labels) for row in rows)
    if not (rows and are_known and len(set(rows)) == len(rows)):
        raise ValueError(
            f"{name} must list different rows of C, counted from 0 to {len(labels) - 1}, or their names "
            f"{reprlib.repr(list(labels))}, got {reprlib.repr(stated[name])}"
        )
    return C[rows], tuple(labels[row] for row in rows)


def _tracked_outputs(stated: Arguments, C: np.ndarray, labels: tuple[str, ...], n_inputs: int) -> Outputs:
    """A range of references alone is for all outputs, if there are inputs enough."""
    if stated.has("track") and stated.has("tracked_outputs"):
        raise ValueError(
            "track and tracked_outputs both say which outputs have a setpoint, got both: "
            "keep tracked_outputs, with the rows of track in C"
        )
    if stated.has("track"):
        tracked = stated.matrix("track", None, C.shape[1])
        known = dict(zip(map(tuple, C), labels, strict=True))
        names = tuple(known.get(tuple(row), f"output {i}") for i, row in enumerate(tracked))
    elif stated.has("tracked_outputs") or (stated.has("reference_min", "reference_max") and len(C) <= n_inputs):
        tracked, names = _chosen_outputs(stated, "tracked_outputs", C, labels)
    else:
        followers = "tracked_outputs or track, to choose no more tracked outputs than inputs"
        stated.refuse_without(followers, "reference_min", "reference_max")
        return C[:0], ()

    if len(tracked) > n_inputs:
        raise ValueError(
            "tracked_outputs or track must give outputs that the inputs can hold at any value, so no more tracked "
            f"outputs than inputs, got {len(tracked)} for {n_inputs}: track fewer, and weigh or bound the others"
        )
    return tracked, names


def _disturbances(stated: Arguments, kind: str, n_states: int) -> tuple[np.ndarray, np.ndarray]:
    """How the "measured" or the "unmeasured" ones enter, and their range."""
    if not stated.has(f"B_{kind}"):
        dependent = (f"{kind}_{word}" for word in ("names", "op", "min", "max"))
        stated.refuse_without(f"B_{kind}, which says how the disturbances enter", *dependent)
        return np.zeros((n_states, 0)), np.zeros((2, 0))
    matrix = stated.matrix(f"B_{kind}", n_states, None)
    return matrix, stated.box(kind, matrix.shape[1])


def _sensor_noise(stated: Arguments, sensor_names: tuple[str, ...]) -> np.ndarray | None:
    if not stated.has("sensor_noise"):
        return None
    noise = stated.point("sensor_noise", len(sensor_names))
    if not (noise > 0).all():
        raise ValueError(f"sensor_noise must be positive for each of {list(sensor_names)}, got {noise.tolist()}")
    return noise


def _sampled(matrices: list[np.ndarray], sample_time: float | None) -> list[np.ndarray]:
    """A and the B's in discrete time, with inputs and disturbances held between samples: a zero-order hold."""
    if sample_time is None:
        raise ValueError("sample_time must be given for a continuous system, got None")
    rates = np.hstack(matrices)
    n, size = rates.shape
    with np.errstate(over="ignore", invalid="ignore"):
        transition = expm(np.pad(rates, ((0, size - n), (0, 0))) * sample_time)[:n]
    if not np.isfinite(transition).all():
        raise ValueError(f"sample_time must be so short that the state stays finite over it, got {sample_time}")
    return np.hsplit(transition, np.cumsum([matrix.shape[1] for matrix in matrices[:-1]]))
