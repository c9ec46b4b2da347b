"""The formulation of a `ControlLaw`: the checks of its functions, its guard, and the solves of one job."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from raddt_layer import checks

from ...loop.design import LoopDesign, snapped
from ..arguments import Arguments
from ..formulation import Budget, Formulation, uniform
from ..guard import Guard
from ..lqr import solve_lqr, spectral_radius
from ..model import Model
from ..qp import Labels
from .functions import BatchFunction, solve_once, spread

_SOLVES = 10_000  # by default, at an effort of 1
_FEWEST_SOLVES = 4000  # by default, however low the effort: a verdict needs some exact runs
_STEPS = 300  # of the longest run
_RESTLESS_STEPS = 100  # if the plant need not come to rest
_MANY_RUNS = 20_000  # of each kind, for a verdict on vectorized functions: they take a few seconds

# Each call of the law may be a nonlinear optimisation, so it is probed at few states.
_MOVE_PROBES = 32  # for the size of its moves
_ORDER_PROBES = 16  # for whether it remembers earlier calls
_GUARD_PROBES = 20  # for each state, on the guard's boundary
_NEAR = 0.05  # of the sample box: so close to the equilibrium a law is unlikely to saturate
_NUDGE = 1e-9  # of a state's half-width: it makes another state, at which the law must give the same

_PROBES = 501  # of the plant and the cost. No problem has so many states, so a transposed result shows
_ALONE_PROBES = 3  # of those, which a vectorized function also gets one at a time
_ROUNDING = 1e-6  # relative, of a function that computes in float32

SAME = 1e-3  # of the input range: an iterative solver may differ by so much between calls
_DRIFT = 1e-3  # of a state's half-width: how far one step may lead away from the equilibrium
_GUARD_ERROR = 0.01  # of the input range, between the law and its linearisation
_SHRINK = 1.5  # a guard that fails is made smaller by this factor
_GUARD_TRIES = 12  # the last has about 1 % of the first one's radius

# The steps of finite differences, as shares of a state's or an input's scale.
_PLANT_STEP = 1e-4
_LAW_STEP = 1e-2  # longer, to rise above the noise of an iterative solver


class LawFormulation(Formulation):
    """Its exact controller, its plant and its cost can only be called. No state is solved twice."""

    def __init__(
        self,
        model: Model,
        design: LoopDesign,
        law: Callable[..., Any] | None,
        step: Callable[..., Any],
        cost: Callable[..., Any] | None,
        log: tuple[np.ndarray, np.ndarray] | None,
        vectorized: bool,
    ) -> None:
        super().__init__(model, design.input_names)
        self.has_law = law is not None
        self.solves_left = np.inf if self.has_law else 0
        self.is_vectorized = vectorized
        self.rests = cost is None and model.u_values is None
        steps = _STEPS if self.rests else _RESTLESS_STEPS
        self.budget = Budget(labels=3000, runs=300, exact_runs=12, steps=steps, verdict_runs=_MANY_RUNS * vectorized)
        self.log = None if log is None else Labels(log[0], snapped(log[1], model.u_values), None)

        self.loop_design = design
        box = model.sample_box[:, : model.n_errors] + design.x_op
        self._plant = BatchFunction("step", step, model.n_errors, vectorized, box)
        self._cost = None if cost is None else BatchFunction("cost", cost, 1, vectorized, box)
        self._solve_once = partial(solve_once, law, design)
        self._solve_all = spread(self._solve_once, 1)
        self._answers: dict[bytes, np.ndarray] = {}  # by the state. Both are absolute, and NaN stands for a failure
        self._first_answers: dict[bytes, np.ndarray] = {}  # those that every job starts from

    def complete(self, stated: Arguments) -> None:
        """Check the functions, and give the model its weights, its linearisation and its LQR, as far as it has any."""
        self.check_distillable()
        if self._cost is None:
            by_states, by_inputs = np.split(self._weights_by_range, [self.n_states])
            Q, R = stated.weight("Q", self.n_states, by_states), stated.weight("R", self.n_inputs, by_inputs)
            self.model = replace(self.model, stage=block_diag(Q, R))
        if self.has_law:
            self._check_law()
        for function in filter(None, (self._plant, self._cost)):
            self._check_function(function)
        if self.rests:
            self._check_equilibrium()
            self._linearise()
        self._first_answers = dict(self._answers)

    @cached_property
    def has_stated_cost(self) -> bool:  # type: ignore[override]
        return not (self.rests and np.allclose(self.model.stage, np.diag(self._weights_by_range), atol=0))

    def step(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        rows = np.reshape(x, (-1, self.n_states))
        states, inputs, *references = self._arguments(rows, np.reshape(u, (len(rows), self.n_inputs)))
        return np.hstack([self._plant(states, inputs) - self.loop_design.x_op, *references]).reshape(np.shape(x))

    def stage_cost(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        if self._cost is None:
            with np.errstate(all="ignore"):
                return super().stage_cost(x, u)
        return self._cost(*self._arguments(x, u))[:, 0]

    def with_solves(self, max_solves: Any = None, n_jobs: Any = None, effort: float = 1.0) -> "LawFormulation":
        if max_solves is None:
            max_solves = max(round(_SOLVES * effort), _FEWEST_SOLVES)
        max_solves = checks.integer("max_solves", checks.whole(max_solves), 0)
        if max_solves < len(self._first_answers):
            raise ValueError(
                f"max_solves must be at least {len(self._first_answers)}, the calls by which the constructor checked "
                f"the law, got {max_solves}: to do without a solver, give a log or a cost, and None as the law"
            )
        job = copy.copy(self)
        job._answers, job.solves_made = dict(self._first_answers), len(self._first_answers)
        job.solves_left = max_solves - job.solves_made if self.has_law else 0
        job._solve_all = spread(self._solve_once, checks.n_jobs(n_jobs))
        return job

    @property
    def solved(self) -> Labels:
        x = np.frombuffer(b"".join(self._answers)).reshape(-1, self.n_states) - self.loop_design.augmented_op
        labels = Labels(x, self._as_moves(list(self._answers.values())), None)
        return labels.take(labels.solved)

    def solve(self, x: np.ndarray, laws: bool = False, recover: bool = False) -> Labels:
        return Labels(x, self._moves(x), None)

    def uncounted_law(self, x: np.ndarray) -> np.ndarray:
        """As `exact_law`, for a loop that may run for ever: it keeps no answers."""
        return self._as_moves([self._solve_once(state) for state in x + self.loop_design.augmented_op])

    def largest_moves(self) -> np.ndarray:
        if self.has_law:
            return np.nan_to_num(np.abs(self._moves(self._probes(_MOVE_PROBES)))).max(axis=0)
        return np.zeros(self.n_inputs) if self.log is None else np.abs(self.log.u).max(axis=0)

    def guard(self, rng: np.random.Generator) -> Guard | None:
        """The law's linearisation, as far out as it stays close to the law and draws the true plant inward."""
        if not (self.rests and self.has_law):
            return None
        model = self.model
        gain = _jacobian(self._moves, _LAW_STEP * self.half_width)
        stabilises = np.isfinite(gain).all() and spectral_radius(model.A + model.B @ gain) < 1
        rests_without_input = (np.abs(self._move_at_rest) <= SAME * self.input_range).all()
        largest = self.frame.largest_guard(gain) if stabilises and rests_without_input else None
        if largest is None:
            return None

        directions = rng.normal(size=(_GUARD_PROBES * self.n_states, self.n_states))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        for attempt in range(_GUARD_TRIES):
            guard = Guard(gain, largest.shape * _SHRINK**attempt)
            x = np.linalg.solve(guard.shape, directions.T).T  # on its boundary
            u = x @ gain.T
            stays_inside = guard.holds(self.step(x, u)).all()
            if stays_inside and (np.abs(self._moves(x) - u) <= _GUARD_ERROR * self.input_range).all():
                return guard
        return None

    @property
    def _weights_by_range(self) -> np.ndarray:
        """(states + inputs,): the default of Q and R."""
        return np.append(self.half_width, self.input_range) ** -2

    def _arguments(self, x: np.ndarray, u: np.ndarray) -> list[np.ndarray]:
        """As the user's functions take them: the absolute states and inputs, and the references if there are any."""
        n = self.model.n_errors
        return [x[:, :n] + self.loop_design.x_op, u + self.loop_design.u_op] + [x[:, n:]] * self.model.has_references

    def _answers_at(self, x: np.ndarray) -> list[np.ndarray]:
        """The law's absolute inputs. They are NaN where it fails, and at the later rows if no solves are left."""
        absolute = x + self.loop_design.augmented_op  # which also turns −0 into 0
        keys = [state.tobytes() for state in absolute]
        is_finite = np.isfinite(absolute).all(axis=1)
        row_of = {key: row for row, key in enumerate(keys) if is_finite[row] and key not in self._answers}
        new = list(row_of)[: int(min(self.solves_left, len(row_of)))]
        self._answers.update(zip(new, self._solve_all(absolute[[row_of[key] for key in new]]), strict=True))
        self.solves_made += len(new)
        self.solves_left -= len(new)
        unknown = np.full(self.n_inputs, np.nan)
        return [self._answers.get(key, unknown) for key in keys]

    def _as_moves(self, answers: list[np.ndarray]) -> np.ndarray:
        """(rows, inputs): as deviations, and exactly in the finite set if there is one."""
        return snapped(np.reshape(answers, (-1, self.n_inputs)) - self.loop_design.u_op, self.model.u_values)

    def _moves(self, x: np.ndarray) -> np.ndarray:
        return self._as_moves(self._answers_at(x))

    def _probes(self, count: int) -> np.ndarray:
        return uniform(self.model.sample_box, count, np.random.default_rng(0))

    def _check_law(self) -> None:
        """Ask for the same states in two orders. Half are near the equilibrium, where saturation hides nothing."""
        x = self._probes(_ORDER_PROBES)
        if self.rests:
            x[::2] *= _NEAR
        same_move = SAME * self.input_range
        forward, backward = self._answers_at(x), self._answers_at(x[::-1] + _NUDGE * self.half_width)[::-1]
        for state, first, second in zip((x + self.loop_design.augmented_op).tolist(), forward, backward, strict=True):
            if not np.allclose(first, second, rtol=0, atol=same_move, equal_nan=True):
                raise ValueError(
                    f"law must depend on the state alone, not on the order of calls: at {state} it gave "
                    f"{first.tolist()} and then {second.tolist()}. Reset its previous input and its initial guess in "
                    "every call, or make them part of the state"
                )
            if (np.abs(first - snapped(first, self.loop_design.u_values)) > same_move).any():
                raise ValueError(f"law must return a row of u_values, got {first.tolist()} at {state}")

    def _check_function(self, function: BatchFunction) -> None:
        """It must give finite numbers in the sample box, for inputs as large as the law's."""
        rng = np.random.default_rng(1)
        bounds = self.model.u_bounds
        used = np.where(np.ptp(bounds, axis=0) > self.input_range, self.input_range / 2, np.inf)
        u = snapped(uniform(np.clip([-used, used], *bounds), _PROBES, rng), self.model.u_values)
        arguments = self._arguments(self._probes(_PROBES), u)[: 2 if function is self._plant else None]
        try:
            values = function(*arguments)
        except Exception as error:
            call = f"{function.name}({', '.join('xur'[: len(arguments)])})"
            batch = f" on arrays (entries, {_PROBES}), since vectorized is True" * self.is_vectorized
            error.add_note(f"ControlLaw called {call}{batch}.")
            raise

        is_finite = np.isfinite(values).all(axis=1)
        if not is_finite.all():
            i = is_finite.argmin()
            where = ", ".join(f"{name} = {array[i].tolist()}" for name, array in zip("xur", arguments, strict=False))
            raise ValueError(
                f"{function.name} must return finite numbers in the sample box, got {values[i].tolist()} for {where}"
            )
        for i in range(_ALONE_PROBES * self.is_vectorized):
            alone = function(*(array[i : i + 1] for array in arguments))[0]
            if not (np.abs(alone - values[i]) <= SAME * np.ptp(values, axis=0) + _ROUNDING * np.abs(alone)).all():
                raise ValueError(
                    f"with vectorized=True, {function.name} must treat each state by itself, but for x = "
                    f"{arguments[0][i].tolist()} it gave {alone.tolist()} alone, and {values[i].tolist()} among "
                    "others: sum over axis 0 only"
                )

    def _check_equilibrium(self) -> None:
        x_op, u_op = self.loop_design.x_op, self.loop_design.u_op
        move = self._move_at_rest if self.has_law else np.zeros(self.n_inputs)
        next_state = self.step(np.zeros(self.n_states), move)
        if not (np.abs(next_state) <= _DRIFT * self.half_width).all():
            holder, gave = ("law", "it gave") if self.has_law else ("u_op", "the input is")
            raise ValueError(
                f"{holder} must hold the plant at x = {x_op.tolist() if x_op.any() else 0}, but there {gave} "
                f"{(move + u_op).tolist()}, which leads to {(next_state + x_op).tolist()}: let law and step take and "
                "give deviations from the operating point, or give it as x_op and u_op, or give a cost"
            )

    def _linearise(self) -> None:
        n, m = self.model.B.shape
        A = _jacobian(lambda x: self.step(x, np.zeros((len(x), m))), _PLANT_STEP * self.half_width)
        B = _jacobian(lambda u: self.step(np.zeros((len(u), n)), u), _PLANT_STEP * self.input_range)
        self.model = replace(self.model, A=A, B=B)
        with suppress(ValueError):  # if the linearisation says nothing, the report's LQR is no control at all
            self.model = replace(self.model, lqr=solve_lqr(A, B, self.model.stage)[1])

    @property
    def _move_at_rest(self) -> np.ndarray:
        return np.asarray(self._moves(np.zeros((1, self.n_states)))[0])


def _jacobian(function: Callable[[np.ndarray], np.ndarray], steps: np.ndarray) -> np.ndarray:
    """(outputs, arguments): of a function of rows, at 0, by central differences with one step for each argument."""
    return (function(np.diag(steps)) - function(-np.diag(steps))).T / (2 * steps)
