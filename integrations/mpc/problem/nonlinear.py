"""ControlLaw: any plant, its cost and its controller, as Python functions, and its formulation."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from raddt_layer import checks

from ..loop.design import LoopDesign
from ..loop.loop import NO_SAFE_MOVE, Loop
from . import lowering
from .formulation import Budget, Expert, Formulation, Problem, n_processes, uniform
from .functions import BatchFunction, OneSolve, Solves
from .guard import Frame, Guard, largest_guard
from .lqr import solve_lqr, spectral_radius
from .model import Model
from .plant import signal_names
from .qp import Labels

_SOLVES = 10_000  # by default, at an effort of 1
_FEWEST_SOLVES = 4000  # by default, however low the effort: a verdict needs some exact runs
_RESTLESS_STEPS = 100  # the longest run, if the plant need not come to rest

# Each call of the law may be a nonlinear optimisation, so it is probed at few states.
_MOVE_PROBES = 32  # for the size of its moves
_ORDER_PROBES = 16  # for whether it remembers earlier calls
_GUARD_PROBES = 20  # for each state, on the guard's boundary
_NEAR = 0.05  # of the sample box: so close to the equilibrium a law is unlikely to saturate
_NUDGE = 1e-9  # of a state's half-width: it makes another state, at which the law must give the same

_PROBES = 501  # of the plant and the cost. No problem has so many states, so a transposed result shows
_ALONE_PROBES = 3  # of those, which a vectorized function also gets one at a time
_ROUNDING = 1e-6  # relative: a log in float32 may pass a bound by this

_SAME = 1e-3  # of the input range: an iterative solver may differ by so much between calls
_DRIFT = 1e-3  # of a state's half-width: how far one step may lead away from the equilibrium
_GUARD_ERROR = 0.01  # of the input range, between the law and its linearisation
_SHRINK = 1.5  # a guard that fails is made smaller by this factor
_GUARD_TRIES = 12  # the last has about 1 % of the first one's radius

# The steps of finite differences, as shares of a state's or an input's scale.
_PLANT_STEP = 1e-4
_LAW_STEP = 1e-2  # longer, to rise above the noise of an iterative solver


class ControlLaw(Problem):
    """Any plant, as a Python function, with a controller to imitate, a cost to lower, or both.

    The controller may be a nonlinear MPC from CasADi or do-mpc, or the log of one. At least one of `law`, `log` and
    `cost` must be given. All functions, bounds and logs are in the plant's own, absolute units.

    Args:
        law: `law(x)`, or with references `law(x, r)`, gives the input (inputs,) for one state. It returns None or NaN
            where it fails. Its answer must depend on its arguments alone: a law that remembers earlier calls is
            refused. With do-mpc, set `mpc.x0`, `mpc.u0` and the initial guess in each call, and check
            `mpc.solver_stats["success"]`. It may be None.
        step: `step(x, u)` gives the next state.
        sample_min, sample_max: the initial states of interest. They give the number of states.
        u_min, u_max: finite input bounds. They give the number of inputs.
        u_values: in their place, the only inputs that exist, one in each row, such as the positions of switches.
        x_min, x_max: the state bounds that runs must keep.
        cost: `cost(x, u)`, or with references `cost(x, u, r)`, is what one step costs. The plant then need not rest
            anywhere.
        Q, R: without `cost`, the weights on the distances from the operating point. By default each state and input
            counts by its range.
        x_op, u_op: the operating point, by default 0. Without `cost` or `u_values`, the law must hold the plant there.
            A loop whose sensors fail goes back to `u_op`, as far as the bounds allow.
        reference_min, reference_max: the range of the *references* r, which are setpoints or any other parameters of
            law and cost. They need `cost`.
        log: `(states, inputs)`, or `(states, references, inputs)`, of an existing controller, with a row for each
            sample. The rows may come in any order.
        vectorized: whether `step` and `cost` also take arrays whose first axis is the entry and whose second is the
            state, as in `scipy.integrate.solve_ivp`. That is far quicker, and the report then makes many more runs.
        state_names, input_names, reference_names: appear in the report, the plots and the C.

    Attributes:
        state_names: of the *augmented state* [x - x_op, r], on which the method `step` and a controller work.
        input_names: of the inputs.
        n_states, n_inputs: the numbers of those names.

    Note:
        The constructor calls `law` about 50 times, to check it. `distill_mpc` and `check_controller` count those calls
        in their `max_solves`, and ask for no state twice. A failed call never becomes a label.
    """

    def __init__(
        self,
        law: Callable[..., Any] | None,
        step: Callable[[np.ndarray, np.ndarray], Any],
        *,
        sample_min: Any,
        sample_max: Any,
        u_min: Any = None,
        u_max: Any = None,
        x_min: Any = None,
        x_max: Any = None,
        Q: Any = None,
        R: Any = None,
        state_names: Sequence[str] | None = None,
        input_names: Sequence[str] | None = None,
        cost: Callable[..., Any] | None = None,
        reference_min: Any = None,
        reference_max: Any = None,
        reference_names: Sequence[str] | None = None,
        x_op: Any = None,
        u_op: Any = None,
        u_values: Any = None,
        log: Sequence[Any] | None = None,
        vectorized: bool = False,
    ) -> None:
        self._law = checks.instance("law", law, Callable | None, "a function")
        self._step = checks.instance("step", step, Callable, "a function")
        self._cost = checks.instance("cost", cost, Callable | None, "a function")
        self._vectorized = checks.flag("vectorized", vectorized)
        _check_objective(law, log, cost, Q, R, has_references=reference_min is not None or reference_max is not None)

        values, u_bounds = _inputs(u_min, u_max, u_values)
        n = max(np.size(sample_min), np.size(sample_max))
        m = u_bounds.shape[1]
        names = signal_names("state_names", state_names, n, "x")
        self.input_names = signal_names("input_names", input_names, m, "u")
        reference_box, reference_names = _references(reference_min, reference_max, reference_names, names)
        x_op = checks.vector("x_op", 0 if x_op is None else x_op, n)
        u_op = checks.vector("u_op", 0 if u_op is None else u_op, m)
        plain = LoopDesign.plain(names, self.input_names, u_bounds, None, reference_box)
        self._design = replace(plain, x_op=x_op, y_op=x_op, u_op=u_op, tracked_names=reference_names, u_values=values)
        self._log = None if log is None else _logged(log, self._design)

        model = lowering.blank_model(names, m)
        model = replace(model, u_bounds=u_bounds - u_op, u_values=None if values is None else values - u_op)
        model = lowering.with_state_bounds(model, x_min, x_max, x_op)
        model = lowering.with_sample_box(model, sample_min, sample_max, x_op)
        self._model = lowering.with_parameters(model, reference_box, reference_names)

        # The default costs and the linearisation come from calling the functions, which the formulation does.
        self._formulation.complete(Q, R)
        self._model = self._formulation.model

    def step(self, x: Any, u: Any) -> np.ndarray:
        """The next augmented states, for arrays (..., states) and (..., inputs), as deviations."""
        return np.asarray(self._formulation.step(checks.states(x, self.state_names), u))

    def start(self, x0: Any = None, u0: Any = None) -> Loop:
        """The loop that a controller's `start` gives, around the law itself. Its `y` is the whole state.

        Where the law fails, the status is 4 and the input is that for a failed sensor.
        """
        if self._law is None:
            raise ValueError("start runs the law, but law is None: start the controller from distill_mpc instead")
        return Loop(
            self._formulation.loop_design,
            law=self._formulation.uncounted_law,
            status_of=lambda x, u: np.where(np.isnan(u[:, 0]), NO_SAFE_MOVE, 0),
            x0=x0,
            u0=u0,
        )

    @cached_property
    def _formulation(self) -> "LawFormulation":
        design = replace(self._design, input_names=self.input_names)
        return LawFormulation(self._model, design, self._law, self._step, self._cost, self._log, self._vectorized)


class LawFormulation(Formulation):
    """Of a `ControlLaw`. Its exact controller, its plant and its cost can only be called."""

    budget = Budget(labels=3000, runs=300, exact_runs=12, steps=300)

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
        super().__init__(model, design.input_names, self._next_states)
        self.has_law = law is not None
        self.is_vectorized = vectorized
        self.rests = cost is None and model.u_values is None
        if not self.rests:
            self.budget = self.budget._replace(steps=_RESTLESS_STEPS)
        self.log = None if log is None else Labels(log[0], _nearest(log[1], model.u_values), None)

        self._design = design
        box = model.sample_box[:, : model.n_errors] + design.x_op
        self._plant = BatchFunction("step", step, model.n_errors, vectorized, box)
        self._cost = None if cost is None else BatchFunction("cost", cost, 1, vectorized, box)
        self._one_solve = OneSolve(law, design)
        self._solves = Solves(law, design)
        self._first_solves = Solves(law, design)  # those that every job starts from

    def complete(self, Q: Any, R: Any) -> None:
        """Check the functions, and give the model its weights, its linearisation and its LQR, as far as it has any."""
        self.check_distillable()
        if self._cost is None:
            Q = lowering.checked_weight("Q", self.half_width**-2 if Q is None else Q, self.n_states)
            R = lowering.checked_weight("R", self.input_range**-2 if R is None else R, self.n_inputs)
            self.model = replace(self.model, stage=block_diag(Q, R))
        if self.has_law:
            self._check_law()
        for function in filter(None, (self._plant, self._cost)):
            self._check_function(function)
        if self.rests:
            self._check_equilibrium()
            self._linearise()
        self._first_solves = self._solves.continued(math.inf, 1)

    @property
    def loop_design(self) -> LoopDesign:
        return self._design

    @property
    def operating_point(self) -> np.ndarray:
        return np.concatenate([self._design.x_op, self._design.reference_op, self._design.u_op])

    @cached_property
    def frame(self) -> Frame:
        model = self.model
        return Frame(model, slow=np.zeros(0, int), rest=model.steady, core=model.sample_box[:, model.n_errors :])

    def hard_program(self) -> None:
        return None

    def stage_cost(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        if self._cost is None:
            with np.errstate(all="ignore"):
                return super().stage_cost(x, u)
        return self._cost(*self._arguments(x, u))[:, 0]

    def with_solves(self, max_solves: Any = None, n_jobs: Any = None, effort: float = 1.0) -> "LawFormulation":
        if max_solves is None:
            max_solves = max(round(_SOLVES * effort), _FEWEST_SOLVES)
        max_solves = checks.integer("max_solves", checks.whole(max_solves), 0)
        if max_solves < self._first_solves.count:
            raise ValueError(
                f"max_solves must be at least {self._first_solves.count}, the calls by which the constructor checked "
                f"the law, got {max_solves}: to do without a solver, give a log or a cost, and None as the law"
            )
        job = copy.copy(self)
        job._solves = self._first_solves.continued(max_solves, n_processes(n_jobs))
        return job

    @property
    def solves_left(self) -> float:
        return self._solves.left

    @property
    def solved(self) -> Labels:
        labels = self._solves.successful
        return labels._replace(u=_nearest(labels.u, self.model.u_values))

    def spending(self, count: float) -> AbstractContextManager[None]:
        return self._solves.spending(count)

    def expert(self, recover: bool = False) -> Expert:
        """The law as it is, which gives no local laws."""
        return lambda x, laws: Labels(x, self._moves(x), None)

    def uncounted_law(self, x: np.ndarray) -> np.ndarray:
        """As `exact_law`, for a loop that may run for ever: it keeps no answers."""
        x_op, u_op = np.split(self.operating_point, [self.n_states])
        return _nearest(np.array([self._one_solve(state) for state in x + x_op]) - u_op, self.model.u_values)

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

    def _next_states(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        rows = np.reshape(x, (-1, self.n_states))
        states, inputs, *references = self._arguments(rows, np.reshape(u, (len(rows), self.n_inputs)))
        return np.hstack([self._plant(states, inputs) - self._design.x_op, *references]).reshape(np.shape(x))

    def _arguments(self, x: np.ndarray, u: np.ndarray) -> list[np.ndarray]:
        """As the user's functions take them: the absolute states and inputs, and the references if there are any."""
        n = self.model.n_errors
        return [x[:, :n] + self._design.x_op, u + self._design.u_op] + [x[:, n:]] * self.model.has_references

    def _moves(self, x: np.ndarray) -> np.ndarray:
        """(rows, inputs): the law at the states (rows, states). NaN where it fails, or no solves are left."""
        return _nearest(self._solves(x), self.model.u_values)

    def _probes(self, count: int) -> np.ndarray:
        return uniform(self.model.sample_box, count, np.random.default_rng(0))

    def _absolute(self, x: np.ndarray) -> list[float]:
        return list((x + self.operating_point[: self.n_states]).tolist())

    def _check_law(self) -> None:
        """Ask for the same states in two orders. Half are near the equilibrium, where saturation hides nothing."""
        x = self._probes(_ORDER_PROBES)
        if self.rests:
            x[::2] *= _NEAR
        same_move = _SAME * self.input_range
        forward = self._solves(x)
        backward = self._solves(x[::-1] + _NUDGE * self.half_width)[::-1]
        same = np.isclose(forward, backward, rtol=0, atol=same_move, equal_nan=True).all(axis=1)
        if not same.all():
            i = same.argmin()
            first, second = (np.stack([forward[i], backward[i]]) + self._design.u_op).tolist()
            raise ValueError(
                f"law must depend on the state alone, not on the order of calls: at {self._absolute(x[i])} it gave "
                f"{first} and then {second}. Reset its previous input and its initial guess in every call, or make "
                "them part of the state"
            )
        is_foreign = (np.abs(forward - _nearest(forward, self.model.u_values)) > same_move).any(axis=1)
        if is_foreign.any():
            i = is_foreign.argmax()
            raise ValueError(
                f"law must return a row of u_values, got {(forward[i] + self._design.u_op).tolist()} at "
                f"{self._absolute(x[i])}"
            )

    def _check_function(self, function: BatchFunction) -> None:
        """It must give finite numbers in the sample box, for inputs as large as the law's."""
        rng = np.random.default_rng(1)
        bounds = self.model.u_bounds
        used = np.where(np.ptp(bounds, axis=0) > self.input_range, self.input_range / 2, np.inf)
        u = _nearest(uniform(np.clip([-used, used], *bounds), _PROBES, rng), self.model.u_values)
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
            if not (np.abs(alone - values[i]) <= _SAME * np.ptp(values, axis=0) + _ROUNDING * np.abs(alone)).all():
                raise ValueError(
                    f"with vectorized=True, {function.name} must treat each state by itself, but for x = "
                    f"{arguments[0][i].tolist()} it gave {alone.tolist()} alone, and {values[i].tolist()} among "
                    "others: sum over axis 0 only"
                )

    def _check_equilibrium(self) -> None:
        x_op, u_op = self._design.x_op, self._design.u_op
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
        try:
            gain = solve_lqr(A, B, self.model.stage).gain
        except ValueError:  # the linearisation says nothing; the report's LQR is then no control at all
            gain = np.zeros((m, n))
        self.model = replace(self.model, A=A, B=B, lqr=gain)

    @property
    def _move_at_rest(self) -> np.ndarray:
        return np.asarray(self._moves(np.zeros((1, self.n_states)))[0])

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


def _nearest(u: np.ndarray, values: np.ndarray | None) -> np.ndarray:
    """For each of the inputs (rows, inputs), the nearest of the allowed `values`, if there is such a set. NaN stays."""
    if values is None:
        return u
    span = np.ptp(values, axis=0)
    distances = np.square((u[:, None] - values) / np.where(span > 0, span, 1)).sum(axis=2)
    return np.where(np.isnan(u), np.nan, values[distances.argmin(axis=1)])


def _check_objective(law: Any, log: Any, cost: Any, Q: Any, R: Any, has_references: bool) -> None:
    """Something must say what a good controller is, and only one thing what a step costs."""
    if law is None and log is None and cost is None:
        raise ValueError(
            "one of law, log and cost must be given, got None for all: a controller is learned from a law, from a log "
            "of one, or by lowering a cost"
        )
    if cost is not None and (Q is not None or R is not None):
        raise ValueError("cost and the weights Q and R both say what a step costs, got both: leave Q and R out")
    if cost is None and has_references:
        raise ValueError(
            "reference_min and reference_max need a cost, got None: give cost(x, u, r), which says what the "
            "references ask for"
        )


def _inputs(u_min: Any, u_max: Any, u_values: Any) -> tuple[np.ndarray | None, np.ndarray]:
    """The allowed values (values, inputs), if the user states them, and the bounds (2, inputs)."""
    if u_values is None:
        return None, checks.range_of("u", u_min, u_max, max(np.size(u_min), np.size(u_max)))
    if u_min is not None or u_max is not None:
        raise ValueError("u_values takes the place of u_min and u_max, got both: leave the bounds out")
    values = checks.matrix("u_values", u_values, None, None)
    if not 2 <= len(values) == len(np.unique(values, axis=0)):
        raise ValueError(f"u_values must have two or more different rows, one for each input, got {values.tolist()}")
    return values, np.stack([values.min(axis=0), values.max(axis=0)])


def _references(low: Any, high: Any, names: Any, state_names: tuple[str, ...]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Their range (2, references), and their names."""
    if low is None and high is None:
        checks.refuse_without("reference_min and reference_max", reference_names=names)
        return np.zeros((2, 0)), ()
    box = checks.range_of("reference", low, high, max(np.size(low), np.size(high)))
    names = signal_names("reference_names", names, box.shape[1], "reference ")
    if set(names) & set(state_names):
        raise ValueError(f"reference_names must differ from state_names, got {list(names)}")
    return box, names


def _logged(log: Any, design: LoopDesign) -> tuple[np.ndarray, np.ndarray]:
    """The augmented states and the inputs of the user's `log`, as deviations.

    Its states may lie anywhere, as a plant passes its bounds at times. Its inputs and references may not.
    """
    parts = {"states": design.state_names, "references": design.tracked_names, "inputs": design.input_names}
    parts = {part: names for part, names in parts.items() if names}
    if not isinstance(log, tuple | list) or len(log) != len(parts):
        found = f"{len(log)} parts" if isinstance(log, tuple | list) else type(log).__name__
        raise ValueError(f"log must be the tuple ({', '.join(parts)}), got {found}")

    arrays = {}
    for (part, names), value in zip(parts.items(), log, strict=True):
        array = checks.floats(f"log's {part}", value).astype(np.float64)
        array = array[:, None] if array.ndim == 1 and len(names) == 1 else array
        checks.shape(f"log's {part}", array.shape, ("rows", len(names)))
        arrays[part] = checks.finite(f"log's {part}", array, names)
    lengths = {part: len(array) for part, array in arrays.items()}
    if len(set(lengths.values())) > 1 or not lengths["states"]:
        raise ValueError(f"log's parts must have equal lengths, with at least one row, got {lengths}")

    for part, stem, box in (("inputs", "u", design.u_bounds), ("references", "reference", design.reference_box)):
        array = arrays.get(part, np.zeros((lengths["states"], 0)))
        arrays[part] = array.clip(*box)
        outside = np.abs(array - arrays[part]) > _ROUNDING * np.abs(box).max(axis=0)
        if outside.any():
            row, j = np.argwhere(outside)[0]
            raise ValueError(
                f"log's {part} must lie within their bounds, {stem}_min and {stem}_max, got {array[row, j]:g} for "
                f"{parts[part][j]!r} in row {row}, outside {box[:, j].tolist()}"
            )
    u = arrays["inputs"]
    is_foreign = (np.abs(u - _nearest(u, design.u_values)) > _SAME * np.ptp(design.u_bounds, axis=0)).any(axis=1)
    if is_foreign.any():
        row = is_foreign.argmax()
        raise ValueError(f"log's inputs must be rows of u_values, got {u[row].tolist()} in row {row}")
    return np.hstack([arrays["states"] - design.x_op, arrays["references"]]), u - design.u_op
