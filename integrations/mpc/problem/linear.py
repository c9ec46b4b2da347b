"""LinearMPC: a constrained linear-quadratic control problem."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from raddt_layer import checks

from . import arguments, lowering, state_space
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

    States and inputs are deviations from the operating point. One number stands for all entries of a bound or a weight,
    a list for a weight's diagonal, and None or infinity for no bound.

    Args:
        P: by default the solution of the Riccati equation.
        u_min, u_max: input bounds.
        x_min, x_max: state bounds, on steps 1 to `horizon`.
        H_x, H_u, h: further constraints H_x x + H_u u ≤ h. A row without inputs holds on steps 1 to `horizon`, as a
            state bound does; any other on steps 0 to `horizon` - 1.
        soft_weight: makes the constraints on states alone soft. Each violation costs its square times this.
        du_min, du_max: limits on the input's change in a step; `du_min` is `-du_max` by default. The previous input
            is then appended to the state.
        track: a matrix C (outputs, states). The references for C x are appended to the state, last, and costs are on
            the distance from the steady state that they ask for.
        reference_min, reference_max: the range of the references.
        sample_min, sample_max: the initial states of interest, for `distill_mpc`. By default the state bounds.

    >>> problem = LinearMPC([[1, 0.5], [0, 1]], [0.125, 0.5], Q=[1, 0.1], R=0.1, horizon=10, u_min=-1, u_max=1)
    >>> problem.solve([5.0, 0.0]).u.round(6)
    array([-1.])
    """

    _plant: Plant | None = None  # a released pickle has none

    def __init__(
        self,
        A: Any,
        B: Any,
        Q: Any,
        R: Any,
        horizon: int,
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
    ) -> None:
        A, B = arguments.plant(A, B)
        n, m = B.shape
        self.horizon = checks.integer("horizon", arguments.whole(horizon), 1, _MAX_VARIABLES // m)
        self.input_names = arguments.names("input_names", input_names, m, "u")
        self._soft_weight = None if soft_weight is None else checks.positive("soft_weight", soft_weight)

        model = lowering.blank_model(arguments.names("state_names", state_names, n, "x"), m)
        model = lowering.with_plant_and_costs(model, A, B, Q, R, P)
        model = lowering.with_input_bounds(model, u_min, u_max)
        model = lowering.with_state_bounds(model, x_min, x_max)
        model = lowering.with_polytope(model, H_x, H_u, h)
        model = lowering.with_sample_box(model, sample_min, sample_max)
        model = lowering.with_rate_limits(model, du_min, du_max, self.input_names)
        model = lowering.with_tracking(model, track, reference_min, reference_max, n_plant_states=n)
        self._model = lowering.with_previous_input_in_reach(model)

        if not self._formulation.program.has_feasible_state():
            raise ValueError("the feasible set is empty: from no state can the constraints be kept over the horizon")

    @classmethod
    def from_json(cls, path: str | os.PathLike[str]) -> "LinearMPC":
        """Read an object whose keys are the constructor's arguments, and perhaps "name", "source" or "comment"."""
        return load_problem(path, cls)

    @classmethod
    def from_state_space(
        cls, system: Any, Q: Any, R: Any, horizon: int, *, sample_time: float | None = None, **options: Any
    ) -> "LinearMPC":
        """From a state-space system of python-control or SciPy. A continuous one is sampled with a zero-order hold."""
        A, B = state_space.discrete_plant(system, sample_time)
        options = state_space.given_names(system) | options
        return cls(A, B, Q, R, horizon, **options)

    @property
    def A(self) -> np.ndarray:
        """(states, states), with the states that rate limits and tracking add."""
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
