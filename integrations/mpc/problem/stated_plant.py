"""From the arguments that describe the plant to a `Plant`, in one step for each part, as in `lowering.py`."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import expm

from raddt_layer import checks

from . import arguments
from .plant import Plant


def bare_plant(A: Any, B: Any, state_names: Any, input_names: Any) -> Plant:
    """x⁺ = A x + B u, with every state measured."""
    A, B = arguments.plant(A, B)
    n, m = B.shape
    state_names = arguments.names("state_names", state_names, n, "x")
    input_names = arguments.names("input_names", input_names, m, "u")
    return Plant.bare(A, B, state_names, input_names)


def with_operating_point(plant: Plant, x_op: Any, u_op: Any) -> Plant:
    """The state and the input from which the model's count. Later steps take them off the user's absolute numbers."""
    n, m = plant.B.shape
    return replace(
        plant,
        x_op=arguments.vector("x_op", 0 if x_op is None else x_op, n),
        u_op=arguments.vector("u_op", 0 if u_op is None else u_op, m),
    )


def with_outputs(plant: Plant, C: Any, output_names: Any, measured_outputs: Any) -> Plant:
    """y = C x, of which the rows `measured_outputs` have a sensor."""
    if C is not None:
        C = arguments.matrix("C", C, None, len(plant.A))
        blank = ~C.any(axis=1)
        if blank.any():
            raise ValueError(f"each row of C must have an entry that is not 0, got none in row {blank.argmax()}")
        plant = replace(plant, C=C, output_names=arguments.names("output_names", None, len(C), "y"))
    if output_names is not None:
        plant = replace(plant, output_names=arguments.names("output_names", output_names, len(plant.C), "y"))

    names = plant.output_names
    rows = arguments.choice("measured_outputs", names if measured_outputs is None else measured_outputs, names)
    return replace(plant, sensors=plant.C[rows], sensor_names=tuple(names[row] for row in rows))


def with_sensor_noise(plant: Plant, sensor_noise: Any) -> Plant:
    """The standard deviations for which the estimator is designed."""
    if sensor_noise is None:
        return plant
    noise = arguments.vector("sensor_noise", sensor_noise, len(plant.sensors))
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
        tracked = arguments.matrix("track", track, None, len(plant.A))
        names = tuple(f"output {i}" for i in range(len(tracked)))
    elif tracked_outputs is not None:
        argument = "tracked_outputs"
        rows = arguments.choice("tracked_outputs", tracked_outputs, plant.output_names)
        tracked = plant.C[rows]
        names = tuple(plant.output_names[row] for row in rows)
    else:
        followers = "tracked_outputs or track, to choose no more tracked outputs than inputs"
        arguments.refuse_without(followers, reference_min=reference_min, reference_max=reference_max)
        return plant

    n_inputs = len(plant.input_names)
    if len(tracked) > n_inputs:
        raise ValueError(
            f"{argument} must give outputs that the inputs can hold at any value, so no more tracked outputs than "
            f"inputs, got {len(tracked)} for {n_inputs}: track fewer, and give the others a weight or bounds"
        )
    box = arguments.range_of("reference", reference_min, reference_max, len(tracked))
    return replace(plant, tracked=tracked, tracked_names=names, reference_box=box - tracked @ plant.x_op)


def with_measured_disturbances(
    plant: Plant, B_measured: Any, measured_names: Any, measured_op: Any, measured_min: Any, measured_max: Any
) -> Plant:
    """Disturbances that have a sensor each, and so can be fed forward."""
    if B_measured is None:
        arguments.refuse_without(
            "B_measured, which says how the disturbances enter",
            measured_names=measured_names,
            measured_op=measured_op,
            measured_min=measured_min,
            measured_max=measured_max,
        )
        return plant

    B_measured = arguments.matrix("B_measured", B_measured, len(plant.A), None)
    count = B_measured.shape[1]
    names = arguments.names("measured_names", measured_names, count, "v")
    if set(names) & set(plant.state_names):
        raise ValueError(f"measured_names must differ from state_names, got {list(names)}")
    operating_point = arguments.vector("measured_op", 0 if measured_op is None else measured_op, count)
    box = arguments.range_of("measured", measured_min, measured_max, count)
    if measured_op is not None or plant.has_operating_point:
        arguments.check_operating_point("measured_op", operating_point, "measured", box, names)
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
        arguments.refuse_without(entry, unmeasured_min=unmeasured_min, unmeasured_max=unmeasured_max)
        return plant

    B_unmeasured = arguments.matrix("B_unmeasured", B_unmeasured, len(plant.A), None)
    box = arguments.range_of("unmeasured", unmeasured_min, unmeasured_max, B_unmeasured.shape[1])
    return replace(plant, B_unmeasured=B_unmeasured, unmeasured_box=box)


def in_discrete_time(plant: Plant, continuous: Any, sample_time: Any) -> Plant:
    """A continuous plant is sampled with its inputs and disturbances held in between: a zero-order hold."""
    if sample_time is not None:
        plant = replace(plant, sample_time=checks.positive("sample_time", sample_time))
    if not arguments.flag("continuous", continuous):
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
