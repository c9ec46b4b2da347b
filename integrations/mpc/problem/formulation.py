"""What distillation and verification need of a control problem, whether it is a linear MPC or a function.

A `Problem` is the user's object, and holds what was stated. Its `Formulation` holds all that is derived from that.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from raddt_layer import checks

from .. import migrations
from ..loop.design import LoopDesign
from .guard import Frame, Guard, cost_to_go, relative_slack, safest_references
from .model import FAR, Model
from .plant import Plant
from .qp import Labels

VIOLATION = 0.01  # of a constraint's scale: passing a bound by less does not count
MAX_EFFORT = 100  # 6 million labelled states

_FEWEST_LABELS = 100  # however low the effort, a fit needs some rows
_FEWEST_RUNS = 5  # and a report some runs
_MOST_VERDICT_EFFORT = 5  # more runs at once would take gigabytes
_COST_PROBES = 500
_SETTLED = 0.005  # of a state's half-width: a run whose errors are all smaller has arrived
_INSIDE = 0.99  # of the way from the safest references to the first bound: there a run can still come to rest
_ROUNDING = 1e-9  # of a constraint's scale: an equilibrium that lies on a bound may pass it by this

Feedback = Callable[[np.ndarray], np.ndarray]  # a law: from states (rows, states) to inputs (rows, inputs)


class Budget(NamedTuple):
    """How much of the exact controller and of the plant a distillation may use."""

    labels: int  # states at which the exact controller is asked for its move
    runs: int  # closed-loop runs of a distilled controller
    exact_runs: int  # closed-loop runs of the exact controller
    steps: int  # of one run
    verdict_runs: int = 0  # of each kind for a verdict, where a controller's runs are so cheap that it gets more

    def scaled(self, effort: float) -> "Budget":
        """For the user's argument `effort`. Runs become more or fewer, but keep their length."""
        effort = checks.positive("effort", effort, at_most=MAX_EFFORT)
        return Budget(
            labels=max(round(self.labels * effort), _FEWEST_LABELS),
            runs=max(round(self.runs * effort), _FEWEST_RUNS),
            exact_runs=max(round(self.exact_runs * effort), _FEWEST_RUNS),
            steps=self.steps,
            verdict_runs=round(self.verdict_runs * min(effort, _MOST_VERDICT_EFFORT)),
        )


class Formulation(ABC):
    """A plant, its exact controller, and the scales by which another controller is judged against that."""

    budget: Budget  # for an effort of 1
    loop_design: LoopDesign  # of the loop around any controller of this problem
    plant: Plant | None = None  # what is measured and tracked, and how disturbances enter, unless it is a function
    has_law = True  # whether there is an exact controller. If not, `solve` answers nowhere
    has_hard_bounds = False  # whether that is known to refuse a state from which `model.rows` are passed
    log: Labels | None = None  # the moves of an existing controller
    rests = True  # at the model's equilibrium. If not, only `stage_cost` says what is good: no A, B or LQR is known
    is_vectorized = True  # whether `step` and `stage_cost` take about as long for a thousand rows as for one
    has_stated_cost = True  # whether the cost is the user's. If not, it only scores runs, and a law may have other aims
    solves_made = 0  # counted only where they are dear, which is for a `ControlLaw`
    solves_left = math.inf  # the new states at which the exact controller will answer. Those it has seen are free

    def __init__(self, model: Model, input_names: tuple[str, ...]) -> None:
        self.model = model  # its A and B are the plant, or the plant's linearisation
        self.state_names = model.state_names
        self.input_names = input_names
        self.n_states = len(model.state_names)
        self.n_inputs = len(input_names)
        self.half_width = model.half_width  # the scale of each state

    @abstractmethod
    def step(self, x: Any, u: Any) -> Any:
        """The plant: the next states, for states (..., states) and inputs (..., inputs)."""

    @abstractmethod
    def solve(self, x: np.ndarray, laws: bool = False, recover: bool = False) -> Labels:
        """The exact controller at the states (rows, states). It has no answer where it fails, or no solves are left.

        With `recover` it also answers where the state bounds cannot be kept, if it can: by passing them the least.
        With `laws` a linear MPC gives the affine law around each state too.
        """

    @abstractmethod
    def largest_moves(self) -> np.ndarray:
        """(inputs,): about the most that the exact controller asks for in the sample box."""

    @abstractmethod
    def guard(self, rng: np.random.Generator) -> Guard | None:
        """The region around the equilibrium in which a linear law can stand for the exact controller, if any."""

    def with_solves(self, max_solves: Any = None, n_jobs: Any = None, effort: float = 1.0) -> "Formulation":
        """The formulation for one distillation or check, given the user's arguments of these names."""
        checks.n_jobs(n_jobs)
        if max_solves is not None:
            raise ValueError(
                f"max_solves must be None for a LinearMPC, got {max_solves!r}: its solves take microseconds, and its "
                "proofs need as many as they take. Lower effort to make fewer"
            )
        return self

    @property
    def solved(self) -> Labels:
        """The exact controller's answers so far, if they are dear enough to be kept."""
        return Labels(np.empty((0, self.n_states)), np.empty((0, self.n_inputs)), None)

    @contextmanager
    def spending(self, count: float) -> Iterator[None]:
        """Inside, at most so many more solves are made, if they are counted."""
        in_all = self.solves_made + self.solves_left
        if count < self.solves_left:
            self.solves_left = math.floor(count)
        try:
            yield
        finally:
            self.solves_left = in_all - self.solves_made

    def exact_law(self) -> Feedback:
        """The exact controller's moves. Where it cannot keep its bounds, it passes them as little as it can."""
        return lambda x: self.solve(x, recover=True).u

    @property
    def has_events(self) -> bool:
        """Whether there are setpoints or disturbances. Without, a loop only returns from its initial state."""
        return self.model.has_references or (self.plant is not None and self.plant.B_unmeasured.size > 0)

    @property
    def operating_point(self) -> np.ndarray:
        """(states + inputs,): what to add to the augmented state and the input, to have them in absolute units."""
        return np.append(self.loop_design.augmented_op, self.loop_design.u_op)

    @cached_property
    def center(self) -> np.ndarray:
        """(states,): from where a state's size counts. That is the operating point, if the plant `rests`."""
        return np.zeros(self.n_states) if self.rests else self.model.sample_box.mean(axis=0)

    @cached_property
    def usual_size(self) -> np.ndarray:
        """(states,): each state's largest distance from `center`, in the sample box or at rest for any reference."""
        model = self.model
        if not self.rests:
            return self.half_width
        return np.maximum(model.extent, np.abs(model.steady) @ model.extent[model.n_errors :])

    @cached_property
    def input_range(self) -> np.ndarray:
        """(inputs,): the scale of each input, which is the distance between its bounds.

        For an input without two distinct bounds within its reach, it is the range that the exact controller uses.
        """
        bounds = self.model.u_bounds
        span = np.ptp(bounds, axis=0)
        largest = self.largest_moves()
        bounded = np.isfinite(span) & (span > 0)
        within_reach = (np.abs(bounds) <= FAR * largest).all(axis=0) | (largest == 0)
        used_range = np.where(largest > 0, 2 * largest, self.model.units.input)
        return np.where(bounded & within_reach, span, used_range)

    @cached_property
    def scales(self) -> np.ndarray:
        """(constraints,): the scale of each of `model.rows`, in which its violations are measured."""
        rows = self.model.rows
        if not self.rests:  # a bound's distance from 0 means nothing
            room = np.ptp(rows.bounds, axis=1) / 2
            return np.minimum(np.abs(rows.after) @ self.half_width, np.where(room > 0, room, np.inf))
        return self.model.scales(rows, self.input_range / 2)

    def stage_cost(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        """(rows,): what one step of a run costs, at the states (rows, states) and the inputs (rows, inputs)."""
        state_and_input = np.hstack([x, u])
        return np.einsum("ij,ij->i", state_and_input @ self.model.stage, state_and_input)

    @cached_property
    def cost_spread(self) -> float:
        """The scale of the cost of one step: its standard deviation over the sample box, at one input."""
        x = uniform(self.model.sample_box, _COST_PROBES, np.random.default_rng(0))
        u = self.model.u_bounds.mean(axis=0) if self.model.u_values is None else self.model.u_values[0]
        return float(np.nanstd(self.stage_cost(x, np.tile(u, (len(x), 1)))))

    def excess(self, values: np.ndarray) -> np.ndarray:
        """By how much of its scale each of the values (..., constraints) of `model.rows` passes a bound."""
        low, high = self.model.rows.bounds.T
        return np.maximum(low - values, values - high) / self.scales

    @cached_property
    def frame(self) -> Frame:
        """Which states the guard bounds, and for which values of the others it is sized."""
        return Frame(self.model, slow=np.zeros(0, int), rest=self.model.steady, core=self.model.reference_box)

    def draw_starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(count, states): uniform in the sample box, but with references at which the plant can rest.

        The loop gives a controller no others. Any that cannot be held move straight toward the safest, until they can.
        """
        model = self.model
        x = uniform(model.sample_box, count, rng)
        if not (model.has_references and self.rests):
            return x

        rows = model.all_rows()
        per_reference = model.at_rest(rows, model.lqr)
        safest = safest_references(model)
        away = x[:, model.n_errors :] - safest
        change = away @ per_reference.T  # (count, constraints)
        room_below, room_above = np.abs(rows.bounds.T - per_reference @ safest) + _ROUNDING * model.scales(rows)
        room = np.where(change > 0, room_above, room_below)
        overreach = (np.abs(change) / room).max(axis=1, initial=0, keepdims=True)
        x[:, model.n_errors :] = safest + away / np.maximum(overreach / _INSIDE, 1)
        return x

    def settled(self, x: np.ndarray, guard: Guard | None) -> np.ndarray:
        """(rows,): at which of the states (rows, states) a run may end. A slow state need not have arrived."""
        if not self.rests:
            return np.zeros(len(x), bool)
        frame = self.frame
        return (np.abs(frame.errors(x)) < _SETTLED * self.half_width[frame.bounded]).all(axis=1)

    def remaining_cost(self, x: np.ndarray, guard: Guard | None) -> np.ndarray:
        """(rows,): what runs that end at the states (rows, states) would still cost under the guard's linear law."""
        if guard is None:
            return np.zeros(len(x))
        error = x @ self.model.error_map.T
        return np.einsum("ij,ij->i", error @ cost_to_go(self.model, guard.gain), error)

    def check_distillable(self) -> None:
        """There must be a box to draw states from, and an equilibrium that keeps the constraints."""
        model = self.model
        checks.box("sample", model.sample_box)
        if not np.ptp(model.sample_box, axis=0).any():
            raise ValueError(f"sample_min must be below sample_max for some state, got {model.sample_box.tolist()}")
        if not self.rests:
            return

        slack = relative_slack(model, safest_references(model))
        if slack.min(initial=0) < -_ROUNDING:
            rows = model.all_rows()
            worst = slack.argmin()
            where = ", at least in the middle of the ranges of references and disturbances" * model.has_references
            raise ValueError(
                f"the equilibrium must keep every constraint{where}, but it breaks the bounds "
                f"{rows.bounds[worst].tolist()} of {rows.names[worst]!r}, which count from the operating point. "
                "Bounds and the ranges of setpoints are absolute: check those, and x_op and u_op"
            )


class Problem(ABC):
    """What `distill_mpc` takes: a `LinearMPC` or a `ControlLaw`."""

    input_names: tuple[str, ...]
    _model: Model

    @property
    def state_names(self) -> tuple[str, ...]:
        return self._model.state_names

    @property
    def n_states(self) -> int:
        return len(self.state_names)

    @property
    def n_inputs(self) -> int:
        return len(self.input_names)

    @cached_property
    @abstractmethod
    def _formulation(self) -> Formulation: ...

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("horizon", "input_names"):  # the formulation was derived from their old values
            vars(self).pop("_formulation", None)

    def __getstate__(self) -> dict[str, Any]:
        """Only what was stated: another release may derive the rest in another way."""
        return {name: value for name, value in vars(self).items() if name != "_formulation"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrations.problem_state(state))


def formulation_of(problem: Any) -> Formulation:
    """For the user's argument `problem`, which must be a LinearMPC or a ControlLaw that can be distilled."""
    checks.instance("problem", problem, Problem, "a LinearMPC, or for a function ControlLaw(law, step, ...)")
    formulation = problem._formulation
    formulation.check_distillable()
    return formulation


def plant_of(problem: Problem) -> Plant | None:
    """The plant alone, so the problem need not be one that can be distilled."""
    return problem._formulation.plant


def uniform(box: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """(count, states): drawn uniformly between the bounds `box`, (2, states)."""
    return rng.uniform(box[0], box[1], (count, box.shape[1]))
