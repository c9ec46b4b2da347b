"""The formulation of a `ControlLaw`, whose exact controller and plant can only be called."""

import reprlib
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from .formulation import Budget, Expert, Formulation, Step, uniform
from .guard import Guard, largest_guard
from .lqr import solve_lqr
from .model import Model
from .qp import Labels
from .units import spectral_radius

# Each call of the law may be a nonlinear optimisation, so it is probed at few states.
_MOVE_PROBES = 32  # for the size of its moves
_ORDER_PROBES = 16  # for whether it remembers earlier calls
_GUARD_PROBES = 20  # for each state, on the guard's boundary
_NEAR = 0.05  # of the sample box: so close to the equilibrium a law is unlikely to saturate

_SAME = 1e-3  # of the input range: an iterative solver may differ by so much between calls
_DRIFT = 1e-3  # of a state's half-width: how far one step may lead away from the equilibrium
_GUARD_ERROR = 0.01  # of the input range, between the law and its linearisation
_SHRINK = 1.5  # a guard that fails is made smaller by this factor
_GUARD_TRIES = 12  # the last has about 1 % of the first one's radius

# The steps of finite differences, as shares of a state's or an input's scale.
_PLANT_STEP = 1e-4
_LAW_STEP = 1e-2  # longer, to rise above the noise of an iterative solver


class LawFormulation(Formulation):
    budget = Budget(labels=3000, runs=300, exact_runs=12, steps=300)

    def __init__(
        self, model: Model, input_names: tuple[str, ...], step: Step, law: Callable[[np.ndarray], Any]
    ) -> None:
        super().__init__(model, input_names, step)
        self._law = law

    def hard_program(self) -> None:
        return None

    def expert(self, tightening: float = 0.0, recover: bool = False) -> Expert:
        """The law as it is: it has no bounds to move, and gives no local laws."""
        return lambda x, laws: Labels(x, self._moves(x), None)

    def largest_moves(self) -> np.ndarray:
        probes = uniform(self.model.sample_box, _MOVE_PROBES, np.random.default_rng(0))
        return np.nan_to_num(np.abs(self._moves(probes))).max(axis=0)

    def guard(self, rng: np.random.Generator) -> Guard | None:
        """The law's linearisation, as far out as it stays close to the law and draws the true plant inward."""
        model = self.model
        gain = _jacobian(self._moves, _LAW_STEP * self.half_width)
        stabilises = np.isfinite(gain).all() and spectral_radius(model.A + model.B @ gain) < 1
        rests_without_input = (np.abs(self._move_at_rest) <= _SAME * self.input_range).all()
        if not (stabilises and rests_without_input):
            return None
        largest = largest_guard(model, gain)
        if largest is None:
            return None

        directions = rng.normal(size=(_GUARD_PROBES * self.n_states, self.n_states))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        for attempt in range(_GUARD_TRIES):
            guard = Guard(gain, largest.shape * _SHRINK**attempt)
            if self._is_sound(guard, directions):
                return guard
        return None

    def linearise(self, Q: np.ndarray, R: np.ndarray) -> None:
        """Complete the model with these costs, the plant's linearisation at the equilibrium, and its LQR."""
        n, m = self.model.B.shape
        A = _jacobian(lambda x: self.step(x, np.zeros((len(x), m))), _PLANT_STEP * self.half_width)
        B = _jacobian(lambda u: self.step(np.zeros((len(u), n)), u), _PLANT_STEP * self.input_range)
        stage = block_diag(Q, R)
        try:
            gain = solve_lqr(A, B, stage).gain
        except ValueError:  # the linearisation says nothing; the report's LQR is then no control at all
            gain = np.zeros((m, n))
        self.model = replace(self.model, A=A, B=B, stage=stage, lqr=gain)

    def check_law_is_memoryless(self) -> None:
        """Ask for the same states in two orders. Half are near the equilibrium, where saturation hides nothing."""
        x = uniform(self.model.sample_box, _ORDER_PROBES, np.random.default_rng(0))
        x[::2] *= _NEAR
        forward = self._moves(x)
        backward = self._moves(x[::-1])[::-1]
        same = np.isclose(forward, backward, rtol=0, atol=_SAME * self.input_range, equal_nan=True).all(axis=1)
        if not same.all():
            i = same.argmin()
            raise ValueError(
                f"law must depend on the state alone, not on the order of calls: at {x[i].tolist()} it gave "
                f"{forward[i].tolist()} and then {backward[i].tolist()}. Reset its previous input and its initial "
                "guess in every call, or make them part of the state"
            )

    def check_law_holds_equilibrium(self) -> None:
        move = self._move_at_rest
        if np.isnan(move).any():
            next_state = np.full(self.n_states, np.nan)
        else:
            next_state = self.step(np.zeros(self.n_states), move)
        if not (np.abs(next_state) <= _DRIFT * self.half_width).all():
            raise ValueError(
                f"law must hold the plant at x = 0, but there it gave {move.tolist()}, which leads to "
                f"{next_state.tolist()}: let law and step take and give deviations from the operating point"
            )

    def _moves(self, x: np.ndarray) -> np.ndarray:
        """(rows, inputs): the law at the states (rows, states), within the input bounds. NaN where it fails."""
        answers = [returned_vector("law", self._law(state.copy()), self.n_inputs) for state in x]
        u = np.reshape(answers, (-1, self.n_inputs))
        u[~np.isfinite(u).all(axis=1)] = np.nan
        return u.clip(*self.model.u_bounds)

    @cached_property
    def _move_at_rest(self) -> np.ndarray:
        return self._moves(np.zeros((1, self.n_states)))[0]

    def _is_sound(self, guard: Guard, directions: np.ndarray) -> bool:
        """Whether, on its boundary in these directions, the guard keeps the plant inside and is close to the law."""
        x = np.linalg.solve(guard.shape, directions.T).T
        u = x @ guard.gain.T
        if not guard.holds(self.step(x, u)).all():
            return False
        return bool((np.abs(self._moves(x) - u) <= _GUARD_ERROR * self.input_range).all())


def returned_vector(name: str, value: Any, size: int) -> np.ndarray:
    """(size,): a copy of what the user's function `name` returned, since it may fill the same array in every call.

    None, which says that it failed, becomes NaN.
    """
    array = np.full(size, np.nan) if value is None else np.asarray(value, np.float64).flatten()
    if array.size != size:
        raise ValueError(f"{name} must return {size} numbers, as many as its bounds have, got {reprlib.repr(value)}")
    return array


def _jacobian(function: Callable[[np.ndarray], np.ndarray], steps: np.ndarray) -> np.ndarray:
    """(outputs, arguments): of a function of rows, at 0, by central differences with one step for each argument."""
    return (function(np.diag(steps)) - function(-np.diag(steps))).T / (2 * steps)
