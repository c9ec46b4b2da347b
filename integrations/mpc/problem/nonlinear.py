"""ControlLaw: any controller and any plant, as Python functions."""

import reprlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from . import arguments
from .formulation import Budget, Expert, Problem, sample_box, state_rows, uniform
from .guard import Guard, largest_guard
from .model import Model, riccati
from .qp import Labels
from .units import spectral_radius

_PROBES = 8
_SAME = 1e-3  # of the input range: an iterative solver may differ by so much between calls
_GUARD_ERROR = 0.01  # of the input range, between the law and its linearisation


class ControlLaw(Problem):
    """A controller to imitate, such as a nonlinear MPC from CasADi or do-mpc, and the plant that it steers.

    States and inputs are deviations from the operating point: `law` must hold the plant at x = 0.

    Args:
        law: from one state (states,) to its input (inputs,). It returns None or NaN where it fails. Its answer must
            depend on the state alone: a law that remembers earlier calls is refused.
        step: from one state and one input to the next state.
        sample_min, sample_max: the initial states of interest. They give the number of states.
        u_min, u_max: finite input bounds. They give the number of inputs.
        x_min, x_max: the state bounds that runs are checked against.
        Q, R: the weights by which runs are costed. By default each state and input counts by its range.
    """

    _budget = Budget(labels=3000, runs=300, exact_runs=12, steps=300)

    def __init__(
        self,
        law: Callable[[np.ndarray], Any],
        step: Callable[[np.ndarray, np.ndarray], Any],
        *,
        sample_min: Any,
        sample_max: Any,
        u_min: Any,
        u_max: Any,
        x_min: Any = None,
        x_max: Any = None,
        Q: Any = None,
        R: Any = None,
        state_names: Sequence[str] | None = None,
        input_names: Sequence[str] | None = None,
    ) -> None:
        for name, function in (("law", law), ("step", step)):
            if not callable(function):
                raise TypeError(f"{name} must be a function, got {reprlib.repr(function)}")
        self._law, self._step = law, step
        n, m = max(np.size(sample_min), np.size(sample_max)), max(np.size(u_min), np.size(u_max))
        names, x_bounds = arguments.names("state_names", state_names, n, "x"), arguments.bounds("x", x_min, x_max, n)
        self.input_names = arguments.names("input_names", input_names, m, "u")
        self._model = Model(
            np.zeros((n, n)),
            np.zeros((n, m)),
            stage=np.zeros((n + m, n + m)),
            terminal=np.zeros((n, n)),
            lqr=np.zeros((m, n)),
            u_bounds=arguments.box("u", arguments.bounds("u", u_min, u_max, m)),
            rows=state_rows(x_bounds, m, names),
            sample_box=arguments.box("sample", sample_box(sample_min, sample_max, x_bounds)),
            state_names=names,
            steady=np.zeros((n, 0)),
        )
        self._check_distillable()
        Q = arguments.weight("Q", self._half_width**-2 if Q is None else Q, n)
        R = arguments.weight("R", self._input_range**-2 if R is None else R, m)
        self._check_order()
        self._rest = self._label(np.zeros((1, n))).u[0]
        self._check_equilibrium()
        A = _jacobian(lambda x: self.step(x, np.zeros((len(x), m))), 1e-4 * self._half_width)
        B = _jacobian(lambda u: self.step(np.zeros((len(u), n)), u), 1e-4 * self._input_range)
        try:
            lqr = riccati(A, B, Q, R)[1]
        except ValueError:  # the linearisation says nothing; the report's LQR is then no control at all
            lqr = np.zeros((m, n))
        self._model = replace(self._model, A=A, B=B, stage=block_diag(Q, R), lqr=lqr)

    def step(self, x: Any, u: Any) -> np.ndarray:
        """The plant's next states, for arrays (..., states) and (..., inputs)."""
        states = arguments.states(x, self.state_names)
        pairs = zip(states.reshape(-1, self.n_states), np.reshape(u, (-1, self.n_inputs)), strict=True)
        after = [_answer("step", self._step(state.copy(), move.copy()), self.n_states) for state, move in pairs]
        return np.reshape(after, states.shape)

    def _label(self, x: np.ndarray, laws: bool = False) -> Labels:
        u = np.reshape([_answer("law", self._law(state.copy()), self.n_inputs) for state in x], (-1, self.n_inputs))
        u[~np.isfinite(u).all(axis=1)] = np.nan
        return Labels(x, u.clip(*self._model.u_bounds), None)

    def _expert(self, tightening: float = 0.0, recover: bool = False) -> Expert:
        return self._label

    def _largest_moves(self) -> np.ndarray:
        x = uniform(self._model.sample_box, 4 * _PROBES, np.random.default_rng(0))
        return np.nan_to_num(np.abs(self._label(x).u)).max(axis=0)

    def _guard(self, rng: np.random.Generator) -> Guard | None:
        """The law's linearisation, as far out as it stays close to the law and draws the true plant inward."""
        model, gain = self._model, _jacobian(lambda x: self._label(x).u, 1e-2 * self._half_width)
        usable = np.isfinite(gain).all() and spectral_radius(model.A + model.B @ gain) < 1
        if not (usable and (np.abs(self._rest) <= _SAME * self._input_range).all()):
            return None
        if (guard := largest_guard(model, gain)) is None:
            return None
        directions = rng.normal(size=(20 * self.n_states, self.n_states))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        for shape in (guard.shape * 1.5**k for k in range(12)):
            x = np.linalg.solve(shape, directions.T).T
            inward = Guard(gain, shape).holds(self.step(x, x @ gain.T)).all()
            if inward and (np.abs(self._label(x).u - x @ gain.T) <= _GUARD_ERROR * self._input_range).all():
                return Guard(gain, shape)
        return None

    def _check_order(self) -> None:
        """Near the equilibrium too, where saturation cannot hide a difference."""
        x = uniform(self._model.sample_box, 2 * _PROBES, np.random.default_rng(0))
        x[::2] *= 0.05
        first, second = self._label(x).u, self._label(x[::-1]).u[::-1]
        differs = ~np.isclose(first, second, 0, _SAME * self._input_range, equal_nan=True).all(axis=1)
        if differs.any():
            i = differs.argmax()
            raise ValueError(
                f"law must depend on the state alone, not on the order of calls: at {x[i].tolist()} it gave "
                f"{first[i].tolist()} and then {second[i].tolist()}. Reset its previous input and its initial guess "
                "in every call, or make them part of the state"
            )

    def _check_equilibrium(self) -> None:
        drift = np.nan * self._half_width if np.isnan(self._rest).any() else self.step(0 * self._half_width, self._rest)
        if not (np.abs(drift) <= 1e-3 * self._half_width).all():
            raise ValueError(
                f"law must hold the plant at x = 0, but there it gave {self._rest.tolist()}, which leads to "
                f"{drift.tolist()}: let law and step take and give deviations from the operating point"
            )


def _answer(name: str, value: Any, size: int) -> np.ndarray:
    array = np.full(size, np.nan) if value is None else np.asarray(value, np.float64).ravel()
    if array.size != size:
        raise ValueError(f"{name} must return {size} numbers, as many as its bounds have, got {reprlib.repr(value)}")
    return array


def _jacobian(function: Callable[[np.ndarray], np.ndarray], steps: np.ndarray) -> np.ndarray:
    """At 0, by central differences."""
    return (function(np.diag(steps)) - function(-np.diag(steps))).T / (2 * steps)
