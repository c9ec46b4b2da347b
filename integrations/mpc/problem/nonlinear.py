"""ControlLaw: any controller and any plant, as Python functions, and its formulation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from raddt_layer import checks

from ..loop.loop import NO_SAFE_MOVE, Loop
from . import lowering
from .formulation import Budget, Expert, Formulation, Problem, Step, uniform
from .guard import Guard, largest_guard
from .lqr import solve_lqr, spectral_radius
from .model import Model
from .plant import signal_names
from .qp import Labels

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


class ControlLaw(Problem):
    """A controller to imitate, such as a nonlinear MPC from CasADi or do-mpc, and the plant that it steers.

    States and inputs are deviations from the operating point: `law` must hold the plant at x = 0.

    Args:
        law: from one state (states,) to its input (inputs,). It returns None or NaN where it fails. Its answer must
            depend on the state alone: a law that remembers earlier calls is refused. With do-mpc, set `mpc.x0`,
            `mpc.u0` and the initial guess in each call, and check `mpc.solver_stats["success"]`.
        step: from one state and one input to the next state.
        sample_min, sample_max: the initial states of interest. They give the number of states.
        u_min, u_max: finite input bounds. They give the number of inputs.
        x_min, x_max: the state bounds that runs are checked against.
        Q, R: the weights by which runs are costed. By default each state and input counts by its range.
        state_names, input_names: appear in the report, the plots and the C.

    Note:
        At `effort=1`, `distill_mpc` calls `law` some 10,000 to 20,000 times. A failed call never becomes a label. The
        report runs the controller 3,000 times, which calls only `step`. It runs `law` beside those runs that fail, and
        beside as many others as it takes to know the cost.
    """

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
        self._law = checks.instance("law", law, Callable, "a function")
        self._step = checks.instance("step", step, Callable, "a function")
        n = max(np.size(sample_min), np.size(sample_max))
        m = max(np.size(u_min), np.size(u_max))
        self.input_names = signal_names("input_names", input_names, m, "u")

        model = lowering.blank_model(signal_names("state_names", state_names, n, "x"), m)
        model = lowering.with_input_bounds(model, u_min, u_max)
        checks.box("u", model.u_bounds)
        model = lowering.with_state_bounds(model, x_min, x_max)
        self._model = lowering.with_sample_box(model, sample_min, sample_max)

        # The default costs and the linearisation come from calling the two functions, which the formulation does.
        formulation = self._formulation
        formulation.check_distillable()
        Q = lowering.checked_weight("Q", formulation.half_width**-2 if Q is None else Q, n)
        R = lowering.checked_weight("R", formulation.input_range**-2 if R is None else R, m)
        formulation.check_law_is_memoryless()
        formulation.check_law_holds_equilibrium()
        formulation.linearise(Q, R)
        self._model = formulation.model

    def step(self, x: Any, u: Any) -> np.ndarray:
        """The plant's next states, for arrays (..., states) and (..., inputs)."""
        states = checks.states(x, self.state_names)
        moves = np.reshape(u, (-1, self.n_inputs))
        next_states = [
            checks.returned_vector("step", self._step(state.copy(), move.copy()), self.n_states)
            for state, move in zip(states.reshape(-1, self.n_states), moves, strict=True)
        ]
        return np.reshape(next_states, states.shape)

    def start(self, x0: Any = None, u0: Any = None) -> Loop:
        """The loop that a controller's `start` gives, around the law itself. Its `y` is the whole state.

        Where the law fails, the status is 4 and the input is that for a failed sensor.
        """
        return Loop(
            self._formulation.loop_design,
            law=self._formulation.exact_law(),
            status_of=lambda x, u: np.where(np.isnan(u[:, 0]), NO_SAFE_MOVE, 0),
            x0=x0,
            u0=u0,
        )

    @cached_property
    def _formulation(self) -> "LawFormulation":
        return LawFormulation(self._model, self.input_names, self.step, self._law)


class LawFormulation(Formulation):
    """Of a `ControlLaw`. Its exact controller and its plant can only be called."""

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
        answers = [checks.returned_vector("law", self._law(state.copy()), self.n_inputs) for state in x]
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


def _jacobian(function: Callable[[np.ndarray], np.ndarray], steps: np.ndarray) -> np.ndarray:
    """(outputs, arguments): of a function of rows, at 0, by central differences with one step for each argument."""
    return (function(np.diag(steps)) - function(-np.diag(steps))).T / (2 * steps)
