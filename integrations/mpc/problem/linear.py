"""LinearMPC: a constrained linear-quadratic control problem."""

import difflib
import inspect
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.linalg import block_diag, expm

from raddt_layer import storage

from . import arguments
from .formulation import Budget, Expert, Problem, sample_box, state_rows, uniform
from .guard import Guard, largest_guard
from .model import Constraints, Model, riccati, with_rate_limits, with_sampled_previous_input, with_tracking
from .qp import Labels, Program, SolverError, has_solution
from .units import spectral_radius

_MAX_VARIABLES = 2000  # horizon × inputs: the QP is dense
_RECOVERY = 1e3  # the cost of passing a bound by its half-width, over that of a corner of the sample box
_PROBES = 200  # states at which the size of the moves is looked at
_TIME_KEYS = ("sample_time", "dt", "Ts")
_NOTES = ("name", "source", "description", "comment")  # JSON keys that hold free text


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

    _budget = Budget(labels=60_000, runs=10_000, exact_runs=1000, steps=2000)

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
        A, B = _plant(A, B)
        n, m = B.shape
        Q, R = arguments.weight("Q", Q, n), arguments.weight("R", R, m, definite=True)
        self.horizon = arguments.integer("horizon", horizon, 1, _MAX_VARIABLES // m)
        self.input_names = arguments.names("input_names", input_names, m, "u")
        self._soft_weight = None if soft_weight is None else arguments.positive("soft_weight", soft_weight)
        names, x_bounds = arguments.names("state_names", state_names, n, "x"), arguments.bounds("x", x_min, x_max, n)
        optimal, gain = riccati(A, B, Q, R)
        model = Model(
            A,
            B,
            stage=block_diag(Q, R),
            terminal=optimal if P is None else arguments.weight("P", P, n),
            lqr=gain,
            u_bounds=arguments.bounds("u", u_min, u_max, m),
            rows=state_rows(x_bounds, m, names).join(_polytope(H_x, H_u, h, n, m)),
            sample_box=sample_box(sample_min, sample_max, x_bounds),
            state_names=names,
            steady=np.zeros((n, 0)),
        )
        if du_min is not None or du_max is not None:
            du_min = -arguments.vector("du_max", du_max, m, np.inf) if du_min is None else du_min
            model = with_rate_limits(model, arguments.bounds("du", du_min, du_max, m), self.input_names)
        if track is not None:
            outputs = arguments.matrix("track", track, None, n)
            references = arguments.bounds("reference", reference_min, reference_max, len(outputs))
            model = with_tracking(model, outputs, arguments.box("reference", references))
        elif reference_min is not None or reference_max is not None:
            raise ValueError("reference_min and reference_max need track, the outputs that follow them, got None")
        self._model = with_sampled_previous_input(model)
        self._can_tighten = soft_weight is None and len(model.rows.names) > 0
        self._check_some_state_is_feasible()

    @classmethod
    def from_json(cls, path: str | os.PathLike[str]) -> "LinearMPC":
        """Read an object whose keys are the constructor's arguments, and perhaps "name", "source" or "comment"."""
        parameters = inspect.signature(cls).parameters
        try:
            if not isinstance(document := storage.read_json(path), dict):
                raise ValueError(f"expected a JSON object, got {type(document).__name__}")
            document = {key: None if value == [] else value for key, value in document.items()}  # as MATLAB has it
            for key in document.keys() - {*parameters, *_NOTES}:
                close = difflib.get_close_matches(key, parameters, 1)
                hint = f"did you mean {close[0]!r}?" if close else f"accepted are {', '.join(parameters)}"
                if key in _TIME_KEYS:
                    hint = "A and B are taken as discrete, so remove it; for a continuous plant use from_state_space"
                raise ValueError(f"it has the unknown key {key!r}: {hint}")
            if missing := [key for key, p in parameters.items() if p.default is p.empty and key not in document]:
                raise ValueError(f"it lacks the key {missing[0]!r}")
            return cls(**{key: value for key, value in document.items() if key in parameters})
        except ValueError as error:
            raise ValueError(f"cannot load an MPC problem from {os.fspath(path)!r}: {error}") from None

    @classmethod
    def from_state_space(
        cls, system: Any, Q: Any, R: Any, horizon: int, *, sample_time: float | None = None, **options: Any
    ) -> "LinearMPC":
        """From a state-space system of python-control or SciPy. A continuous one is sampled with a zero-order hold."""
        if not all(hasattr(system, name) for name in ("A", "B", "dt")):
            raise TypeError(f"system must be a StateSpace of python-control or SciPy, got {type(system).__name__}")
        A, B = _plant(system.A, system.B)
        if not system.dt:
            if sample_time is None:
                raise ValueError("sample_time must be given for a continuous system, got None")
            both = np.pad(np.hstack([A, B]), ((0, B.shape[1]), (0, 0)))
            A, B = np.hsplit(expm(both * arguments.positive("sample_time", sample_time))[: len(A)], [len(A)])
        elif sample_time is not None and system.dt is not True and not np.isclose(sample_time, system.dt):
            raise ValueError(f"sample_time must be None or the discrete system's {system.dt}, got {sample_time}")
        for kind, default in (("state", "x[0]"), ("input", "u[0]")):
            if (labels := getattr(system, f"{kind}_labels", None)) and labels[0] != default:
                options.setdefault(f"{kind}_names", labels)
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
        labels, shape = self._program.solve(states.reshape(-1, self.n_states), laws=True), states.shape[:-1]
        if len(lost := labels.x[~labels.solved & self._program.surely_feasible(labels.x)]):
            raise SolverError(
                f"the state {lost[0].tolist()} is feasible, but from there the plant runs away so far over the horizon "
                f"of {self.horizon} steps that rounding hides the best move: shorten the horizon"
            )
        law = np.where(labels.solved[:, None, None], np.asarray(labels.law), np.nan)
        law = law.reshape(*shape, self.n_inputs, self.n_states + 1)
        return Solution(labels.u.reshape(law.shape[:-1]), labels.solved.reshape(shape), law[..., :-1], law[..., -1])

    def __repr__(self) -> str:
        return f"LinearMPC(states={list(self.state_names)}, inputs={list(self.input_names)}, horizon={self.horizon})"

    @cached_property
    def _program(self) -> Program:
        return self._tightened(0.0, self._soft_weight)

    def _tightened(self, share: float, soft_weight: float | None, peak_weights: np.ndarray | None = None) -> Program:
        rows = self._model.rows
        model = replace(self._model, rows=rows._replace(bounds=rows.bounds * (1 - share)))
        return Program(model, self.horizon, soft_weight, peak_weights)

    def _largest_moves(self) -> np.ndarray:
        """State bounds may call for more than the LQR does."""
        moves = self._program.solve(uniform(self._model.sample_box, _PROBES, np.random.default_rng(0))).u
        return np.maximum(np.abs(self._model.lqr) @ self._half_width, np.nan_to_num(np.abs(moves)).max(axis=0))

    def _expert(self, tightening: float = 0.0, recover: bool = False) -> Expert:
        program = self._tightened(tightening, self._soft_weight)
        if not recover or self._soft_weight is not None:
            return program.solve
        typical_cost = self._model.terminal.diagonal() + self._model.stage.diagonal()[: self.n_states]
        corner_cost = typical_cost @ self._half_width**2 or 1
        softened = self._tightened(tightening, None, _RECOVERY * corner_cost / self._scales**2)

        def solve(x: np.ndarray, laws: bool) -> Labels:
            labels = program.solve(x, laws)
            missing = ~labels.solved
            for array, part in zip(labels[1:], softened.solve(x[missing], laws)[1:], strict=True):
                if array is not None:
                    array[missing] = part
            return labels

        return solve

    def _settled(self, x: np.ndarray, guard: Guard | None) -> np.ndarray:
        return super()._settled(x, guard) if guard is None else guard.holds(x)

    def _guard(self, rng: np.random.Generator) -> Guard | None:
        model, gain = self._model, self._program.gain  # the LQR's, unless P was given
        if (radius := spectral_radius((model.A + model.B @ gain)[: model.n_errors, : model.n_errors])) >= 1:
            raise ValueError(
                f"P and horizon must let the MPC stabilise the plant, got the spectral radius {radius:.4g}: "
                "leave P out, or lengthen the horizon"
            )
        return largest_guard(model, gain)

    def _check_some_state_is_feasible(self) -> None:
        program = self._program
        excess = np.maximum(program.low, -program.high).max(initial=0)
        if excess == 0:  # the state 0 is feasible
            return
        matrix = np.hstack([program.D * self._model.units.state, program.M])
        lengths = np.linalg.norm(matrix, axis=1).clip(1e-100)
        low, high = program.low / lengths, program.high / lengths
        excess = np.maximum(low, -high).max()
        if not has_solution(matrix / lengths[:, None], low / excess, high / excess):
            raise ValueError("the feasible set is empty: from no state can the constraints be kept over the horizon")


def _plant(A: Any, B: Any) -> tuple[np.ndarray, np.ndarray]:
    size = len(np.atleast_1d(arguments.numbers_in("A", A)))
    return arguments.matrix("A", A, size, size), arguments.matrix("B", B, size, None)


def _polytope(H_x: Any, H_u: Any, h: Any, n: int, m: int) -> Constraints:
    if (h is None) != (H_x is None and H_u is None):
        raise ValueError("h must come with H_x or H_u, and they with it, for the constraints H_x x + H_u u ≤ h")
    limits = np.zeros(0) if h is None else arguments.numbers_in("h", h, np.inf)
    count = limits.size
    if limits.ndim == 0:
        count = len(arguments.matrix("H_u", H_u, None, m) if H_x is None else arguments.matrix("H_x", H_x, None, n))
    on_x = np.zeros((count, n)) if H_x is None else arguments.matrix("H_x", H_x, count, n)
    on_u = np.zeros((count, m)) if H_u is None else arguments.matrix("H_u", H_u, count, m)
    if len(blank := np.flatnonzero(~(on_x.any(axis=1) | on_u.any(axis=1)))):
        raise ValueError(f"each row of H_x and H_u must have an entry that is not 0, got none in row {blank[0]}")
    mixed, high = on_u.any(axis=1, keepdims=True), arguments.bounds("h", None, h, count)
    return Constraints(
        on_x * mixed, on_u, on_x * ~mixed, high.T, np.array([f"row {i} of h" for i in range(count)], object)
    )
