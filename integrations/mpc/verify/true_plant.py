"""The plant that a loop is run against: the problem's model, another LinearMPC's, or a function."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..problem.formulation import Formulation, Problem, plant_of
from ..problem.law.functions import returned
from ..problem.model import Constraints
from ..problem.plant import Plant

# From states, inputs, measured and unmeasured disturbances, each (runs, size), to the next states, in absolute units.
Dynamics = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]

# The matrices in whose shapes another LinearMPC must agree with the problem.
_MATRICES = ("A", "B", "B_measured", "B_unmeasured", "C")


class TruePlant(NamedTuple):
    model: Plant  # the problem's, which names the signals and gives their ranges
    step: Dynamics
    outputs: np.ndarray  # as `C` of `Plant`
    sensors: np.ndarray
    tracked: np.ndarray
    rows: Constraints  # the problem's, where a bound on an output is on this plant's output
    is_function: bool = False  # then each step of each run is a call of Python


def true_plant(formulation: Formulation, given: Any = None) -> TruePlant:
    """For the user's argument `plant`, of which None stands for the problem's own model."""
    model = formulation.plant or _signals_of_law(formulation)
    step = partial(_function_step, formulation, model) if formulation.plant is None else partial(_linear_step, model)
    own = TruePlant(model, step, model.C, model.sensors, model.tracked, formulation.model.rows)
    if given is None:
        return own
    if formulation.plant is None:
        raise ValueError(
            "plant needs a LinearMPC as the problem, got a ControlLaw: pass a ControlLaw with that plant's step instead"
        )
    if isinstance(given, Problem) and (other := plant_of(given)) is not None:
        return _other_model(own, other)
    return own._replace(step=_called_dynamics(given, model), is_function=True)


def _signals_of_law(formulation: Formulation) -> Plant:
    """A `ControlLaw` as a plant that only has signals: its matrices are 0, and no output is tracked."""
    design = formulation.loop_design
    n = len(design.state_names)
    return replace(
        Plant.bare(np.zeros((n, n)), np.zeros((n, formulation.n_inputs)), design.state_names, design.input_names),
        x_op=design.x_op,
        u_op=design.u_op,
        tracked=np.zeros((len(design.tracked_names), n)),
        tracked_names=design.tracked_names,
        reference_box=design.reference_box,
    )


def _function_step(formulation: Formulation, plant: Plant, x: np.ndarray, u: np.ndarray, *_: np.ndarray) -> np.ndarray:
    augmented = np.pad(x - plant.x_op, ((0, 0), (0, len(plant.tracked))))  # no reference acts on the plant
    return np.asarray(plant.x_op + formulation.step(augmented, u - plant.u_op)[:, : len(plant.A)])


def _linear_step(plant: Plant, x: np.ndarray, u: np.ndarray, measured: np.ndarray, unmeasured: np.ndarray) -> Any:
    undisturbed = (x - plant.x_op) @ plant.A.T + (u - plant.u_op) @ plant.B.T
    disturbance = (measured - plant.measured_op) @ plant.B_measured.T + unmeasured @ plant.B_unmeasured.T
    return plant.x_op + undisturbed + disturbance


def _other_model(own: TruePlant, other: Plant) -> TruePlant:
    """The other's dynamics and outputs. Which outputs are measured, tracked and bounded stays as in the problem."""
    model = own.model
    for name in _MATRICES:
        shape = getattr(model, name).shape
        if getattr(other, name).shape != shape:
            raise ValueError(
                f"plant must have the problem's states, inputs, disturbances and outputs, so its {name} must have the "
                f"shape {shape}, got {getattr(other, name).shape}"
            )

    def with_other_outputs(matrix: np.ndarray) -> np.ndarray:
        """Each row that is an output of the model becomes that output of the other."""
        is_output = (matrix[:, None] == model.C).all(axis=2)  # (rows, outputs)
        return np.where(is_output.any(axis=1, keepdims=True), other.C[is_output.argmax(axis=1)], matrix)

    after = own.rows.after.copy()
    on_outputs = np.isin(own.rows.names, model.output_names)
    after[on_outputs, : len(model.A)] = with_other_outputs(after[on_outputs, : len(model.A)])
    sensors, tracked = with_other_outputs(model.sensors), with_other_outputs(model.tracked)
    return TruePlant(model, partial(_linear_step, other), other.C, sensors, tracked, own.rows._replace(after=after))


def _called_dynamics(function: Any, model: Plant) -> Dynamics:
    """The function takes one state at a time, and only those kinds of disturbance that the problem has."""
    matrices = {"x": model.A, "u": model.B, "measured": model.B_measured, "unmeasured": model.B_unmeasured}
    names = [name for name, matrix in matrices.items() if matrix.shape[1]]
    call = f"plant({', '.join(names)})"
    if not callable(function):
        raise TypeError(f"plant must be a LinearMPC or a function {call}, got {type(function).__name__}")
    signature = inspect.signature(function)
    try:
        signature.bind(*names)
    except TypeError:
        raise TypeError(f"plant must be a function {call} for this problem, got {signature}") from None

    def step(*signals: np.ndarray) -> np.ndarray:
        rows = zip(*(signal.copy() for signal in signals if signal.shape[1]), strict=True)
        return np.array([returned("plant", function(*row), len(model.A)) for row in rows])

    return step
