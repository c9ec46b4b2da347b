"""LinearMPC: a constrained linear-quadratic control problem."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from raddt_layer import checks

from . import arguments, disturbances, lowering, state_space, stated_plant
from .formulation import Problem
from .linear_formulation import LinearFormulation
from .loop import Loop
from .plant import Plant
from .problem_file import load_problem
from .solvers import SolverError

_MAX_VARIABLES = 2000  # horizon × inputs: the QP is dense


class Solution(NamedTuple):
    """Exact MPC at some states. Where a state is not feasible, the rest is NaN.

    Attributes:
        u: (..., inputs) the first move.
        feasible: (...,) whether the constraints can be kept over the horizon.
        gain, offset: (..., inputs, states) and (..., inputs): around the state, u = gain @ x + offset.
    """

    u: np.ndarray
    feasible: np.ndarray
    gain: np.ndarray
    offset: np.ndarray


class LinearMPC(Problem):
    """Minimise Σ (xᵀQx + uᵀRu) over `horizon` steps, plus xᵀPx after them, subject to x⁺ = A x + B u and constraints.

    One number stands for all entries of a bound or a weight, a list for a weight's diagonal, and None or infinity for
    no bound. Bounds and ranges are absolute. `solve` and `step` work on deviations from the operating point, and on the
    longer state [x, previous input, measured disturbances, estimated disturbances, references], which has only the
    parts that are needed: see `state_names`.

    Args:
        Q, R: a weight that is left out is 0. Every input needs a weight in R or in R_du.
        horizon: must be given.
        P: by default the solution of the Riccati equation. "stage" weighs the last state as the others.
        u_min, u_max: input bounds.
        x_min, x_max: state bounds, on steps 1 to `horizon`.
        H_x, H_u, h: further constraints H_x x + H_u u ≤ h. A row without inputs holds on steps 1 to `horizon`, as a
            state bound does; any other on steps 0 to `horizon` - 1.
        soft_weight: makes the constraints on states alone soft. Each violation costs its square times this.
        du_min, du_max: limits on the input's change in a step; `du_min` is `-du_max` by default.
        track: a matrix (outputs, states), in place of `tracked_outputs`.
        reference_min, reference_max: the range of the references.
        sample_min, sample_max: the initial states of interest, for `distill_mpc`. By default the state bounds.
        continuous, sample_time: whether A and the B's are in continuous time. They are then held over each sample.
        C: the outputs are y = C x. By default they are the states.
        x_op, u_op, measured_op: the operating point of the model. By default 0.
        Q_y, R_du: add yᵀQ_y y and ΔuᵀR_duΔu to each step's cost, where Δu is the input's change.
        control_horizon: the input is held after this many moves.
        y_min, y_max: output bounds, on steps 1 to `horizon`.
        tracked_outputs: the rows of C that follow a reference, by index or name; by default all, if C and the
            references' range are given. Costs are then on the distance from the steady state that meets them.
        measured_outputs: the rows of C that have a sensor. By default all.
        B_measured, measured_min, measured_max: how measured disturbances enter, and their range.
        B_unmeasured, unmeasured_min, unmeasured_max: the same for unmeasured ones, whose range is a deviation.
        offset_free: estimate constant disturbances, so that neither they nor a wrong model leave an offset.
        sensor_noise: the standard deviation of each measured output's noise. More makes the estimate smoother and
            slower. By default it is 0.2 % of half the sensor's range, if the loop needs a filter at all.

    >>> problem = LinearMPC([[1, 0.5], [0, 1]], [0.125, 0.5], Q=[1, 0.1], R=0.1, horizon=10, u_min=-1, u_max=1)
    >>> problem.solve([5.0, 0.0]).u.round(6)
    array([-1.])
    """

    _plant: Plant | None = None  # a released pickle has none

    def __init__(
        self,
        A: Any,
        B: Any,
        Q: Any = None,
        R: Any = None,
        horizon: int | None = None,
        *,
        P: Any = None,
        u_min: Any = None,
        u_max: Any = None,
        x_min: Any = None,
        x_max: Any = None,
        H_x: Any = None,
        H_u: Any = None,
        h: Any = None,
        soft_weight: float | None = None,
        du_min: Any = None,
        du_max: Any = None,
        track: Any = None,
        reference_min: Any = None,
        reference_max: Any = None,
        sample_min: Any = None,
        sample_max: Any = None,
        state_names: Sequence[str] | None = None,
        input_names: Sequence[str] | None = None,
        sample_time: float | None = None,
        continuous: bool = False,
        C: Any = None,
        output_names: Sequence[str] | None = None,
        x_op: Any = None,
        u_op: Any = None,
        Q_y: Any = None,
        R_du: Any = None,
        control_horizon: int | None = None,
        y_min: Any = None,
        y_max: Any = None,
        tracked_outputs: Any = None,
        measured_outputs: Any = None,
        B_measured: Any = None,
        measured_names: Sequence[str] | None = None,
        measured_op: Any = None,
        measured_min: Any = None,
        measured_max: Any = None,
        B_unmeasured: Any = None,
        unmeasured_min: Any = None,
        unmeasured_max: Any = None,
        offset_free: bool = False,
        sensor_noise: Any = None,
    ) -> None:
        plant = stated_plant.bare_plant(A, B, state_names, input_names)
        plant = stated_plant.with_operating_point(plant, x_op, u_op)
        plant = stated_plant.with_outputs(plant, C, output_names, measured_outputs)
        plant = stated_plant.with_sensor_noise(plant, sensor_noise)
        plant = stated_plant.with_references(plant, track, tracked_outputs, reference_min, reference_max)
        plant = stated_plant.with_measured_disturbances(
            plant, B_measured, measured_names, measured_op, measured_min, measured_max
        )
        plant = stated_plant.with_unmeasured_disturbances(plant, B_unmeasured, unmeasured_min, unmeasured_max)
        plant = stated_plant.in_discrete_time(plant, continuous, sample_time)

        self.input_names = plant.input_names
        self.horizon = checks.integer("horizon", arguments.whole(horizon), 1, _MAX_VARIABLES // self.n_inputs)
        self._soft_weight = None if soft_weight is None else checks.positive("soft_weight", soft_weight)

        model = lowering.blank_model(plant.state_names, self.n_inputs)
        model = lowering.with_plant_and_costs(model, plant, Q, Q_y, R)
        disturbances.check_detectable(plant, model.units)
        model = lowering.with_input_bounds(model, u_min, u_max, plant.u_op)
        model = lowering.with_state_bounds(model, x_min, x_max, plant.x_op)
        model = lowering.with_output_bounds(model, plant, y_min, y_max)
        model = lowering.with_polytope(model, plant, H_x, H_u, h)
        lowering.check_operating_point(model, plant)
        model = lowering.with_sample_box(model, sample_min, sample_max, plant.x_op)
        model = lowering.with_rate_limits(model, du_min, du_max, self.input_names)
        model = lowering.with_cost_of_changes(model, R_du, self.input_names)
        model = lowering.with_lqr(model, P)
        model = lowering.with_control_horizon(model, control_horizon, self.horizon)
        plant = disturbances.with_disturbance_model(plant, offset_free, model)
        model = lowering.with_references(model, plant, by_track=track is not None)
        self._model = lowering.with_previous_input_in_reach(model)
        self._plant = replace(plant, has_previous_input=model.has_previous_input)

        if not self._formulation.program.has_feasible_state():
            raise ValueError("the feasible set is empty: from no state can the constraints be kept over the horizon")

    @classmethod
    def from_json(cls, path: str | os.PathLike[str]) -> "LinearMPC":
        """Read an object whose keys are the constructor's arguments, and perhaps "name", "source" or "comment"."""
        return load_problem(path, cls)

    @classmethod
    def from_state_space(
        cls,
        system: Any,
        Q: Any = None,
        R: Any = None,
        horizon: int | None = None,
        *,
        sample_time: float | None = None,
        **options: Any,
    ) -> "LinearMPC":
        """From a state-space system of python-control or SciPy, with its labels. It may be continuous.

        Its C gives the outputs. But if all `options` are among those that the constructor lists before `sample_time`,
        the problem is one of state feedback, and every state counts as measured.
        """
        return cls(Q=Q, R=R, horizon=horizon, **state_space.keywords_of(system, sample_time, options))

    @property
    def A(self) -> np.ndarray:
        """(states, states), in discrete time, for the longer state."""
        return self._model.A.copy()

    @property
    def B(self) -> np.ndarray:
        """(states, inputs)."""
        return self._model.B.copy()

    def step(self, x: Any, u: Any) -> Any:
        """A x + B u, for arrays or tensors (..., states) and (..., inputs). Gradients pass."""
        if isinstance(x, torch.Tensor):
            return x @ x.new_tensor(self._model.A.T) + u @ x.new_tensor(self._model.B.T)
        return x @ self._model.A.T + u @ self._model.B.T

    def solve(self, x: Any) -> Solution:
        """Exact MPC at the states (..., states). Raises `SolverError` if it cannot be computed."""
        states = arguments.states(x, self.state_names)
        if not np.isfinite(states).all():
            raise ValueError(f"x must be finite, got {states[~np.isfinite(states)][0]}")

        program = self._formulation.program
        labels = program.solve(states.reshape(-1, self.n_states), laws=True)
        wrongly_unsolved = labels.x[~labels.solved & program.surely_feasible(labels.x)]
        if len(wrongly_unsolved):
            raise SolverError(
                f"the state {wrongly_unsolved[0].tolist()} is feasible, but from there the plant runs away so far over "
                f"the horizon of {self.horizon} steps that rounding hides the best move: shorten the horizon"
            )

        batch_shape = states.shape[:-1]
        law = np.where(labels.solved[:, None, None], np.asarray(labels.law), np.nan)
        law = law.reshape(*batch_shape, self.n_inputs, self.n_states + 1)
        return Solution(
            u=labels.u.reshape(*batch_shape, self.n_inputs),
            feasible=labels.solved.reshape(batch_shape),
            gain=law[..., :-1],
            offset=law[..., -1],
        )

    def start(self, x0: Any = None, u0: Any = None) -> Loop:
        """The loop that a controller's `start` gives, around exact MPC.

        The plant is at the state `x0` and its last input was `u0`, by default those of the operating point. Where the
        MPC is not feasible the status is 4, and the input is the one that passes the bounds the least.
        """
        return self._formulation.start(x0, u0)

    def __repr__(self) -> str:
        return f"LinearMPC(states={list(self.state_names)}, inputs={list(self.input_names)}, horizon={self.horizon})"

    @cached_property
    def _formulation(self) -> LinearFormulation:
        plant = self._plant or Plant.of_model(self._model, self.input_names)
        plant = replace(plant, input_names=self.input_names)
        return LinearFormulation(self._model, plant, self.step, self.horizon, self._soft_weight)
