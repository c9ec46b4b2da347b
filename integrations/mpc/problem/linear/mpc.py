"""LinearMPC: a constrained linear-quadratic control problem, from arguments, a file or a state-space system."""

import inspect
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from raddt_layer import checks, storage

from ...loop.loop import NO_SAFE_MOVE, Loop
from ...polytopes import SolverError
from ..arguments import Arguments
from ..formulation import Problem
from ..plant import Plant
from .formulation import LinearFormulation
from .lowering import lower

_MAX_VARIABLES = 2000  # horizon × inputs: the QP is dense

_NOTES = ("name", "source", "description", "comment")  # the keys of a file that hold free text
_HINTS = dict.fromkeys(("dt", "Ts"), "call it 'sample_time', and add \"continuous\": true if A and B give dx/dt")
# A call that has no other options is about the states alone. It leaves the system's C and D aside, whatever they are.
_STATE_FEEDBACK_OPTIONS = {
    *("P", "u_min", "u_max", "x_min", "x_max", "H_x", "H_u", "h", "soft_weight", "du_min", "du_max"),
    *("track", "reference_min", "reference_max", "sample_min", "sample_max", "state_names", "input_names"),
}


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
        stated = Arguments(locals())
        plant = Plant.of(stated)
        self.input_names = plant.input_names
        self.horizon = checks.integer("horizon", checks.whole(horizon), 1, _MAX_VARIABLES // self.n_inputs)
        self._soft_weight = None if soft_weight is None else checks.positive("soft_weight", soft_weight)
        self._model, self._plant = lower(stated, plant, self.horizon)
        if not self._formulation.program.has_feasible_state():
            raise ValueError("the feasible set is empty: from no state can the constraints be kept over the horizon")

    @classmethod
    def from_json(cls, path: str | os.PathLike[str]) -> "LinearMPC":
        """Read a JSON object whose keys are the constructor's arguments, and perhaps "name", "source" or "comment".

        What MATLAB's `jsonencode` writes loads as it is, and an empty list means that the key is not given. But outputs
        are counted from 0.
        """
        keys = list(inspect.signature(cls).parameters)  # only the first two, A and B, are required

        def construct(document: Any) -> "LinearMPC":
            stored = storage.JsonObject("the problem", document).check_keys(keys[:2], [*keys[2:], *_NOTES], _HINTS)
            given: Any = {key: None if stored[key] == [] else stored[key] for key in keys if key in document}
            return cls(**given)

        return storage.load(path, "an MPC problem", construct)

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
        return cls(Q=Q, R=R, horizon=horizon, **_system_keywords(system, sample_time, options))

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
        return self._formulation.step(x, u)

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

        batch = states.shape[:-1]
        law = np.where(labels.solved[:, None, None], np.asarray(labels.law), np.nan)
        law = law.reshape(*batch, self.n_inputs, self.n_states + 1)
        u = labels.u.reshape(*batch, self.n_inputs)
        return Solution(u, labels.solved.reshape(batch), gain=law[..., :-1], offset=law[..., -1])

    def start(self, x0: Any = None, u0: Any = None) -> Loop:
        """The loop that a controller's `start` gives, around exact MPC.

        `x0` and `u0` are as there: with `u0` it takes over a plant at rest. Where the MPC is not feasible the status is
        4, and the input is the one that passes the bounds the least.
        """
        formulation = self._formulation

        def status_of(x: np.ndarray, u: np.ndarray) -> np.ndarray:
            return np.where(formulation.solve(x).solved, 0, NO_SAFE_MOVE)

        return Loop(formulation.loop_design, formulation.with_finite_box.exact_law(), status_of, x0, u0)

    def __repr__(self) -> str:
        return f"LinearMPC(states={list(self.state_names)}, inputs={list(self.input_names)}, horizon={self.horizon})"

    @cached_property
    def _formulation(self) -> LinearFormulation:
        plant = replace(self._plant, input_names=self.input_names)
        return LinearFormulation(self._model, plant, self.horizon, self._soft_weight)


def _system_keywords(system: Any, sample_time: float | None, options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `LinearMPC` for a system of python-control or SciPy. Names among the `options` win."""
    if not all(hasattr(system, name) for name in ("A", "B", "dt")):
        raise TypeError(f"system must be a StateSpace of python-control or SciPy, got {type(system).__name__}")
    for name in ("A", "B", "C", "continuous"):
        if name in options:
            raise ValueError(f"{name} comes from the system, but was given too: leave it out, or call LinearMPC itself")

    # Both libraries give a continuous system the `dt` 0 or None, and a discrete one of unknown sample time True.
    if system.dt and system.dt is not True:
        if sample_time is not None and not np.isclose(checks.positive("sample_time", sample_time), system.dt):
            raise ValueError(f"sample_time must be None or the discrete system's {system.dt}, got {sample_time}")
        sample_time = system.dt
    keywords = {"A": system.A, "B": system.B, "continuous": not system.dt, "sample_time": sample_time}
    default_labels = {"state": "x[0]", "input": "u[0]"}

    tracks_outputs = options.get("reference_max") is not None and options.get("track") is None
    if tracks_outputs or options.keys() - _STATE_FEEDBACK_OPTIONS:
        if np.any(system.D):
            raise ValueError(
                f"the system's D must be 0, since outputs are C x, got {np.asarray(system.D).tolist()}: "
                "drop the outputs that an input reaches at once, and bound them by H_x, H_u and h"
            )
        keywords["C"], default_labels["output"] = system.C, "y[0]"
    for kind, default in default_labels.items():
        if (labels := getattr(system, f"{kind}_labels", None)) and labels[0] != default:
            keywords[f"{kind}_names"] = labels
    return keywords | options
