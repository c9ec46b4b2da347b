"""LinearMPC: a constrained linear-quadratic control problem, and its formulation."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from raddt_layer import checks

from ..loop.design import LoopDesign
from ..loop.loop import NO_SAFE_MOVE, Loop
from ..solvers import SolverError
from . import disturbances, lowering
from . import plant as stated
from .formulation import Budget, Expert, Formulation, Problem, Step, uniform
from .guard import Frame, Guard, frame_of
from .loop_design import design_loop
from .lqr import spectral_radius
from .model import Model
from .plant import Plant
from .problem_file import load_problem
from .qp import Labels, Program

_MAX_VARIABLES = 2000  # horizon × inputs: the QP is dense

_RECOVERY = 1e3  # the cost of passing a bound by its scale, over that of a corner of the sample box
_PROBES = 200  # states at which the size of the moves is looked at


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
    """A linear MPC: a plant x⁺ = A x + B u, the costs to minimise over a horizon, and the bounds to keep.

    One number stands for all entries of a bound or a weight, a list for a weight's diagonal, and None or infinity for
    no bound. Bounds, ranges and the sample box are absolute, while the matrices act on deviations from the operating
    point. The weights add up, and one that is left out is 0.

    Args:
        A, B: the plant, (states, states) and (states, inputs).
        continuous: whether A and the B's give dx/dt. The plant is then sampled with its inputs and disturbances held.
        sample_time: the time of one step. A continuous plant needs it.
        x_op, u_op: the operating point, at which the plant rests. It is 0 by default, and must keep every bound.
        C: the outputs are y = C x. By default they are the states.
        state_names, input_names, output_names: appear in the report, the plots and the C.
        Q, Q_y: weights on the states and on the outputs, which add xᵀQx and yᵀQ_y y to each step's cost.
        R, R_du: weights on the inputs, and on their changes from step to step. Every input needs one of the two.
        horizon: the number of steps that are planned. It must be given. Times the inputs, it may be at most 2,000.
        control_horizon: the plan holds the input after this many moves.
        P: the weight on the last state. By default it solves the Riccati equation. "stage" weighs it as the others.
        u_min, u_max: input bounds.
        du_min, du_max: limits on the input's change in one step. `du_min` is `-du_max` by default.
        x_min, x_max, y_min, y_max: bounds on states and outputs, on steps 1 to `horizon`.
        H_x, H_u, h: further constraints H_x x + H_u u ≤ h. A row without inputs holds on steps 1 to `horizon`, as a
            state bound does. Any other holds on steps 0 to `horizon` - 1.
        soft_weight: makes all constraints on states alone soft. Each violation then costs its square times this.
        tracked_outputs: the outputs that have a setpoint, by name or counted from 0, and no more than there are inputs.
            By default they are all outputs, if the setpoints' range is given.
        track: gives the tracked outputs as a matrix (outputs, states), in place of `tracked_outputs`. A row that is
            no output's is called "output 0", "output 1" and so on.
        reference_min, reference_max: the range of the setpoints.
        measured_outputs: the outputs that have a sensor, by default all. The plant must be detectable from them.
        sensor_noise: the standard deviation of each sensor's noise. A larger one gives a calmer input and a slower
            estimate. By default it is 0.2 % of half the sensor's range over the sample box.
        B_measured: how the measured disturbances enter, (states, disturbances). They are fed forward.
        measured_min, measured_max: their range, which must be given.
        measured_op, measured_names: their operating point, by default 0, and their names.
        B_unmeasured: how the disturbances without a sensor enter.
        unmeasured_min, unmeasured_max: their range, which must be given. It is a deviation.
        offset_free: estimate constant disturbances, so that neither they nor a wrong model leave an offset. Every
            tracked output then needs a sensor.
        sample_min, sample_max: the *sample box*, which holds the initial states that `distill_mpc` trains for. By
            default it is the state bounds. A smaller box gives a better controller.

    Attributes:
        state_names: of the *augmented state*, on which `solve`, `step` and a controller work. It is [plant states,
            previous input, measured disturbances, estimated disturbances, references], in deviations from the operating
            point, and has only the parts that the problem needs.
        input_names: of the inputs.
        n_states, n_inputs: the numbers of those names.

    Note:
        Costs count from the steady state that meets the setpoints. With more inputs than setpoints that is the cheapest
        one, so the weights must decide it, which `R_du` alone does not.

        The loop has a steady-state Kalman filter if some states are not measured, with `offset_free`, or if
        `sensor_noise` is given. With `offset_free` it estimates one constant disturbance for each sensor. It takes the
        columns of `B_unmeasured` first, then errors of the inputs, and then pushes on single states. The controller is
        trained for estimates that cover `unmeasured_min` to `unmeasured_max`, and a gain error of 15 %.

        The moves, the feasible set and the report's claims do not depend on the units. A bound far beyond what the
        plant reaches, such as 1e6, counts as no bound.

    >>> problem = LinearMPC([[1, 0.5], [0, 1]], [0.125, 0.5], Q=[1, 0.1], R=0.1, horizon=10, u_min=-1, u_max=1)
    >>> problem.solve([5.0, 0.0]).u.round(6)
    array([-1.])
    """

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
        plant = stated.bare_plant(A, B, state_names, input_names)
        plant = stated.with_operating_point(plant, x_op, u_op)
        plant = stated.with_outputs(plant, C, output_names, measured_outputs)
        plant = stated.with_sensor_noise(plant, sensor_noise)
        plant = stated.with_references(plant, track, tracked_outputs, reference_min, reference_max)
        plant = stated.with_measured_disturbances(
            plant, B_measured, measured_names, measured_op, measured_min, measured_max
        )
        plant = stated.with_unmeasured_disturbances(plant, B_unmeasured, unmeasured_min, unmeasured_max)
        plant = stated.in_discrete_time(plant, continuous, sample_time)

        self.input_names = plant.input_names
        self.horizon = checks.integer("horizon", checks.whole(horizon), 1, _MAX_VARIABLES // self.n_inputs)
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
        model = lowering.with_references(model, plant)
        self._model = lowering.with_previous_input_in_reach(model)
        self._plant = replace(plant, has_previous_input=model.has_previous_input)

        if not self._formulation.program.has_feasible_state():
            raise ValueError("the feasible set is empty: from no state can the constraints be kept over the horizon")

    @classmethod
    def from_json(cls, path: str | os.PathLike[str]) -> "LinearMPC":
        """Read a JSON object whose keys are the constructor's arguments, and perhaps "name", "source" or "comment".

        What MATLAB's `jsonencode` writes loads as it is, and an empty list means that the key is not given. But outputs
        are counted from 0.
        """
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
        """Take A, B, C, the sample time and the names from a state-space system of python-control or SciPy.

        Args:
            system: discrete or continuous, with D = 0. If it is continuous, so are the disturbances' matrices.
            Q, R, horizon: as in the constructor.
            sample_time: needed for a continuous system.
            options: the constructor's other arguments. If none of them is about outputs or their setpoints, the
                operating point, disturbances, `R_du` or `control_horizon`, the problem is one of state feedback: every
                state counts as measured, and the system's C and D are ignored.
        """
        return cls(Q=Q, R=R, horizon=horizon, **stated.state_space_keywords(system, sample_time, options))

    @property
    def A(self) -> np.ndarray:
        """(states, states), in discrete time, for the augmented state."""
        return self._model.A.copy()

    @property
    def B(self) -> np.ndarray:
        """(states, inputs), in discrete time, for the augmented state."""
        return self._model.B.copy()

    def step(self, x: Any, u: Any) -> Any:
        """A x + B u of the augmented state, for arrays or tensors (..., states) and (..., inputs). Gradients pass."""
        if isinstance(x, torch.Tensor):
            return x @ x.new_tensor(self._model.A.T) + u @ x.new_tensor(self._model.B.T)
        return x @ self._model.A.T + u @ self._model.B.T

    def solve(self, x: Any) -> Solution:
        """Exact MPC at the augmented states `x`, (..., states), in deviations from the operating point.

        Raises:
            SolverError: if the move cannot be computed. Where bounded inputs cannot catch an unstable plant, a long
                horizon predicts numbers that are too large for float64 to compare. With input bounds alone the move
                is still found. Otherwise the error asks for a shorter horizon.
        """
        states = checks.states(x, self.state_names)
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

        `x0` and `u0` are as there: with `u0` it takes over a plant at rest. Where the MPC is not feasible the status is
        4, and the input is the one that passes the bounds the least.
        """
        formulation = self._formulation
        return Loop(
            formulation.loop_design,
            law=formulation.with_finite_box.exact_law(),
            status_of=lambda x, u: np.where(formulation.program.solve(x).solved, 0, NO_SAFE_MOVE),
            x0=x0,
            u0=u0,
        )

    def __repr__(self) -> str:
        return f"LinearMPC(states={list(self.state_names)}, inputs={list(self.input_names)}, horizon={self.horizon})"

    @cached_property
    def _formulation(self) -> "LinearFormulation":
        plant = replace(self._plant, input_names=self.input_names)
        return LinearFormulation(self._model, plant, self.step, self.horizon, self._soft_weight)


class LinearFormulation(Formulation):
    """Of a `LinearMPC`. Its exact controller is a quadratic program."""

    budget = Budget(labels=60_000, runs=10_000, exact_runs=1000, steps=2000)

    plant: Plant

    def __init__(self, model: Model, plant: Plant, step: Step, horizon: int, soft_weight: float | None) -> None:
        super().__init__(model, plant.input_names, step)
        self.plant = plant
        self.horizon = horizon
        self.soft_weight = soft_weight
        self.has_hard_bounds = soft_weight is None and len(model.rows.names) > 0

    @cached_property
    def program(self) -> Program:
        """The MPC as the user stated it."""
        return Program(self.model, self.horizon, self.soft_weight)

    def hard_program(self) -> Program:
        return Program(self.model, self.horizon)

    @property
    def operating_point(self) -> np.ndarray:
        return np.append(self.plant.augmented_operating_point, self.plant.u_op)

    def expert(self, recover: bool = False) -> Expert:
        model = self.model
        program = Program(model, self.horizon, self.soft_weight)
        if not recover or self.soft_weight is not None:  # soft bounds need no recovery
            return program.solve
        return _with_fallback(program, Program(model, self.horizon, peak_weights=self._recovery_weights()))

    def largest_moves(self) -> np.ndarray:
        """The LQR's, or the MPC's at some states if those are larger, since state bounds may call for more."""
        probes = uniform(self.model.sample_box, _PROBES, np.random.default_rng(0))
        of_mpc = np.nan_to_num(np.abs(self.program.solve(probes).u)).max(axis=0)
        of_lqr = np.abs(self.model.lqr) @ self.half_width
        return np.maximum(of_lqr, of_mpc)

    def guard(self, rng: np.random.Generator) -> Guard | None:
        """Where no constraint is active the MPC is a linear law: the LQR, unless P was given."""
        model = self.model
        gain = self.program.gain
        closed_loop = (model.A + model.B @ gain)[: model.n_errors, : model.n_errors]
        radius = spectral_radius(closed_loop)
        if radius >= 1:
            raise ValueError(
                f"P and horizon must let the MPC stabilise the plant, got the spectral radius {radius:.4g}: "
                "leave P out, or lengthen the horizon or the control horizon"
            )
        return self.frame.largest_guard(gain)

    @cached_property
    def frame(self) -> Frame:
        return frame_of(self.model, self.program.gain, self.plant.tracked)

    def settled(self, x: np.ndarray, guard: Guard | None) -> np.ndarray:
        """Anywhere in the guard, since for a linear plant the cost from there on is known exactly.

        Outside the guard's core a constraint may still be passed, so there a run must come close to its rest.
        """
        if guard is None:
            return super().settled(x, guard)
        arrived = guard.holds(x)
        beyond_core = arrived & ~self.frame.in_core(x)
        arrived[beyond_core] = super().settled(x[beyond_core], guard)
        return np.asarray(arrived)

    @cached_property
    def loop_design(self) -> LoopDesign:
        scaled = self.with_finite_box
        return design_loop(scaled.model, self.plant, scaled.input_range / 2)

    @property
    def with_finite_box(self) -> "LinearFormulation":
        """The loop takes its scales from the sample box, which a problem that is never distilled need not state.

        A missing bound is put as far out as costs the same as the dearest of those that are given.
        """
        box = self.model.sample_box
        is_given = np.isfinite(box)
        if is_given.all():
            return self
        unit = self.model.units.state
        size = unit * ((np.abs(box) / unit).max(where=is_given, initial=0) or 1)
        model = replace(self.model, sample_box=np.where(is_given, box, [-size, size]))
        return LinearFormulation(model, self.plant, self.step, self.horizon, self.soft_weight)

    def _recovery_weights(self) -> np.ndarray:
        """(constraints,): costs of squared violations, so high that keeping close to the bounds comes first."""
        state_weights = self.model.terminal.diagonal() + self.model.stage.diagonal()[: self.n_states]
        corner_cost = state_weights @ self.half_width**2 or 1
        return _RECOVERY * corner_cost / self.scales**2


def _with_fallback(program: Program, fallback: Program) -> Expert:
    """The expert that asks `fallback` at the states where `program` has no solution."""

    def solve(x: np.ndarray, laws: bool) -> Labels:
        labels = program.solve(x, laws)
        unsolved = ~labels.solved
        recovered = fallback.solve(x[unsolved], laws)
        labels.u[unsolved] = recovered.u
        if labels.law is not None:
            labels.law[unsolved] = recovered.law
        return labels

    return solve
