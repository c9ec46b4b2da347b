"""What the distillation needs of a control problem, whether it is a linear MPC or a callable."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from . import arguments
from .guard import Guard, cost_to_go
from .model import FAR, Constraints, Model
from .qp import Labels

VIOLATION = 0.01  # of a constraint's scale: passing a bound by less does not count
MAX_EFFORT = 100  # 6 million labelled states

Expert = Callable[[np.ndarray, bool], Labels]  # states, and whether to give the local laws too


class Budget(NamedTuple):
    """How much of the exact controller and of the plant a distillation may use."""

    labels: int
    runs: int
    exact_runs: int
    steps: int  # of one run

    def scaled(self, effort: float) -> "Budget":
        effort = arguments.positive("effort", effort)
        if effort > MAX_EFFORT:
            raise ValueError(f"effort must be at most {MAX_EFFORT}, got {effort:g}")
        labels, runs, exact_runs = (max(round(count * effort), 5) for count in self[:3])
        return Budget(max(labels, 100), runs, exact_runs, self.steps)


class Problem(ABC):
    """
    Attributes:
        state_names, input_names: one for each entry of x and of u.
    """

    input_names: tuple[str, ...]
    _model: Model
    _budget: Budget
    _can_tighten = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """What was only cached is computed anew, since another release may have computed it otherwise."""
        for name, value in state.items():
            if not isinstance(getattr(type(self), name, None), cached_property):
                setattr(self, name, value)

    @property
    def state_names(self) -> tuple[str, ...]:
        return self._model.state_names

    @property
    def n_states(self) -> int:
        return len(self.state_names)

    @property
    def n_inputs(self) -> int:
        return len(self.input_names)

    @abstractmethod
    def step(self, x: Any, u: Any) -> Any:
        """The next states, for states (..., states) and inputs (..., inputs)."""

    @abstractmethod
    def _expert(self, tightening: float = 0.0, recover: bool = False) -> Expert:
        """The exact controller, with its state bounds moved toward 0 by this share.

        With `recover` it also answers where those bounds cannot be kept, if it can: by passing them the least.
        """

    @abstractmethod
    def _largest_moves(self) -> np.ndarray:
        """For each input, about the most that the exact controller asks for in the sample box."""

    @abstractmethod
    def _guard(self, rng: np.random.Generator) -> Guard | None: ...

    def _settled(self, x: np.ndarray, guard: Guard | None) -> np.ndarray:
        """Where a run may end."""
        return (np.abs(x @ self._model.error_map.T) < 0.005 * self._half_width[: self._model.n_errors]).all(axis=1)

    def _remaining_cost(self, x: np.ndarray, guard: Guard | None) -> np.ndarray:
        """From the end of a run on, as the linear law near the equilibrium has it."""
        if guard is None:
            return np.zeros(len(x))
        error = x @ self._model.error_map.T
        return np.einsum("ij,ij->i", error @ cost_to_go(self._model, guard.gain), error)

    def _excess(self, values: np.ndarray) -> np.ndarray:
        """By how much of its scale each constraint's value passes a bound, (..., rows)."""
        low, high = self._model.rows.bounds.T
        return np.maximum(low - values, values - high) / self._scales

    def _check_distillable(self) -> None:
        model = self._model
        arguments.box("sample", model.sample_box)
        if not np.ptp(model.sample_box, axis=0).any():
            raise ValueError(f"sample_min must be below sample_max for some state, got {model.sample_box.tolist()}")
        rows = model.input_rows().join(model.rows)
        scales = rows.scales(model.extent, model.half_width, model.units.input)
        if (slack := model.slack_at_rest(rows, model.lqr) / scales).min(initial=0) < -1e-9:
            raise ValueError(
                f"the equilibrium must keep every constraint{', at every reference' * bool(model.steady.size)}, but it "
                f"breaks the bounds {rows.bounds[slack.argmin()].tolist()} of {rows.names[slack.argmin()]!r}. "
                "States and inputs are deviations from the operating point"
            )

    @cached_property
    def _half_width(self) -> np.ndarray:
        return self._model.half_width

    @cached_property
    def _input_range(self) -> np.ndarray:
        """Between the bounds. For an input without two distinct ones within its reach, the range that it uses."""
        bounds = self._model.u_bounds
        span = np.ptp(bounds, axis=0)
        largest = self._largest_moves()
        bounded = np.isfinite(span) & (span > 0)
        within_reach = (np.abs(bounds) <= FAR * largest).all(axis=0) | (largest == 0)
        return np.where(bounded & within_reach, span, np.where(largest > 0, 2 * largest, self._model.units.input))

    @cached_property
    def _scales(self) -> np.ndarray:
        return self._model.rows.scales(self._model.extent, self._half_width, self._input_range / 2)


def uniform(box: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.uniform(box[0], box[1], (count, box.shape[1]))


def sample_box(sample_min: Any, sample_max: Any, x_bounds: np.ndarray) -> np.ndarray:
    """By default the state bounds."""
    given = arguments.bounds("sample", sample_min, sample_max, x_bounds.shape[1])
    low, high = np.where(np.isfinite(given), given, x_bounds)
    return arguments.bounds("sample", low, high, len(low))


def state_rows(x_bounds: np.ndarray, n_inputs: int, state_names: tuple[str, ...]) -> Constraints:
    rows = Constraints.on_states(np.eye(len(state_names)), n_inputs, x_bounds, list(state_names))
    return rows.take(np.isfinite(x_bounds).any(axis=0))


def check_problem(problem: Any) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(
            f"problem must be a LinearMPC, or for a function ControlLaw(law, step, ...), got {type(problem).__name__}"
        )
    problem._check_distillable()
