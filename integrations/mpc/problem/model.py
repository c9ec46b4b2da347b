"""A linear plant with its costs and constraints, in the one form that solver, guard and proofs read.

`linear/lowering.py` brings each feature that a user can state to this form. Some add states, which gives the *augmented
state*. The plant's own come first, then the previous input if its changes are limited or cost, and last the
*references*: all that stays constant and decides where the plant is to rest. Those are the measured disturbances, the
estimated ones, and the setpoints.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .lqr import Units, square_root

FAR = 4  # a bound beyond this many times the largest value that is expected stands for no bound, as 1e6 often does
_PEAK_STEPS = 100  # an input whose changes cost takes some steps to reach its peak
_ZERO_BOUND = 1e-6  # of a constraint's half-width: a bound so close to 0, as in x ≥ 0, cannot serve as a scale


class Constraints(NamedTuple):
    """Linear constraints on each step from x to x⁺, one a row: low ≤ now @ x + input @ u + after @ x⁺ ≤ high.

    A constraint on states alone is put on x⁺, since x is past changing. No other constraint uses `after`.
    """

    now: np.ndarray  # (rows, states)
    input: np.ndarray  # (rows, inputs)
    after: np.ndarray  # (rows, states)
    bounds: np.ndarray  # (rows, 2): low and high, which may be infinite
    names: np.ndarray  # (rows,) of str, for reports

    @classmethod
    def on_states(cls, matrix: np.ndarray, n_inputs: int, bounds: np.ndarray, names: list[str]) -> "Constraints":
        """matrix @ x⁺ stays within `bounds`, (2, rows). Rows that have no bound are left out."""
        rows = cls(np.zeros_like(matrix), np.zeros((len(matrix), n_inputs)), matrix, bounds.T, np.array(names, object))
        return rows.take(np.isfinite(bounds).any(axis=0))

    @property
    def on_states_alone(self) -> np.ndarray:
        """(rows,) of bool."""
        return np.asarray(self.after.any(axis=1))

    def take(self, which: np.ndarray) -> "Constraints":
        """The rows with these indices, or under this mask."""
        return Constraints(*(array[which] for array in self))

    def join(self, other: "Constraints") -> "Constraints":
        """Both sets, without rows that have no bound."""
        both = Constraints(*(np.concatenate(pair) for pair in zip(self, other, strict=True)))
        return both.take(np.isfinite(both.bounds).any(axis=1))

    def widened(self, n_states: int) -> "Constraints":
        """The same constraints, for a state that has grown to `n_states` entries."""
        padding = ((0, 0), (0, n_states - self.now.shape[1]))
        return self._replace(now=np.pad(self.now, padding), after=np.pad(self.after, padding))


@dataclass(frozen=True)
class Model:
    """x⁺ = A x + B u at the cost [x, u]ᵀ stage [x, u] for each step, and xᵀ terminal x at the horizon.

    The plant is to come to rest at the *equilibrium*: 0, or with references r the state `steady @ r`. A state's
    *error* is its distance from there. For some references of the sample box the equilibrium may pass a constraint.
    """

    A: np.ndarray  # (states, states)
    B: np.ndarray  # (states, inputs)
    stage: np.ndarray  # (states + inputs, states + inputs)
    terminal: np.ndarray  # (states, states)
    lqr: np.ndarray  # (inputs, states): the LQR is u = lqr @ x
    u_bounds: np.ndarray  # (2, inputs)
    rows: Constraints  # all but those of `input_rows`
    sample_box: np.ndarray  # (2, states): the bounds of the initial states of interest
    state_names: tuple[str, ...]
    steady: np.ndarray  # (states, references): the equilibrium for each unit reference
    du_bounds: np.ndarray | None = None  # (2, inputs): the rate limits
    previous: int = 0  # the first of the states that hold the previous input; 0 if none does
    control_horizon: int | None = None  # the MPC plans this many moves, and holds the last
    u_values: np.ndarray | None = None  # (values, inputs): the only inputs that exist, all within `u_bounds`

    @classmethod
    def blank(cls, state_names: tuple[str, ...], u_bounds: np.ndarray, rows: Constraints, box: np.ndarray) -> "Model":
        """With these constraints and this sample box, but no dynamics, costs or references yet."""
        n, m = len(state_names), u_bounds.shape[1]
        A, B, stage, terminal, lqr = map(np.zeros, [(n, n), (n, m), (n + m, n + m), (n, n), (m, n)])
        return cls(A, B, stage, terminal, lqr, u_bounds, rows, box, state_names, steady=np.zeros((n, 0)))

    @property
    def has_previous_input(self) -> bool:
        return self.previous > 0

    @property
    def has_references(self) -> bool:
        return self.steady.size > 0

    @property
    def n_plant_states(self) -> int:
        """The number of the plant's own states."""
        return self.previous if self.has_previous_input else self.n_errors

    @property
    def n_errors(self) -> int:
        """The number of states that are not references."""
        n_states, n_references = self.steady.shape
        return n_states - n_references

    @property
    def error_map(self) -> np.ndarray:
        """(errors, states): from a state to its error."""
        return np.hstack([np.eye(self.n_errors), -self.steady[: self.n_errors]])

    @property
    def units(self) -> Units:
        return Units.of(self.A, self.B, self.stage)

    @property
    def half_width(self) -> np.ndarray:
        """(states,): half the width of the sample box, but never 0, so that it can serve as a scale.

        For a state that always starts at one value it is that value's size. If that is 0, it is as much as costs the
        same as the dearest of the other half-widths.
        """
        low, high = self.sample_box
        half = np.where(high > low, (high - low) / 2, np.abs(low))
        if half.all():
            return half
        unit = self.units.state
        return np.where(half > 0, half, unit * (half / unit).max())

    @property
    def extent(self) -> np.ndarray:
        """(states,): each state's largest size in the sample box, and at least its half-width."""
        return np.maximum(np.abs(self.sample_box).max(axis=0), self.half_width)

    @property
    def reference_box(self) -> np.ndarray:
        """(2, references): their part of the sample box."""
        return self.sample_box[:, self.n_errors :]

    def scales(self, rows: Constraints, input_half_width: np.ndarray | None = None) -> np.ndarray:
        """(rows,): the units in which their violations are measured. By default an input counts by what costs 1.

        That is the half-width of the row's value over the sample box, or its limit if that is less: a row that mixes
        states, such as a torque, may range over the box far beyond what is allowed.
        """
        on_states = np.abs(rows.now + rows.after)
        from_inputs = np.abs(rows.input) @ (self.units.input if input_half_width is None else input_half_width)
        half_width = on_states @ self.half_width + from_inputs
        within_reach = np.abs(rows.bounds) <= FAR * (on_states @ self.extent + from_inputs)[:, None]
        limit = np.where(within_reach, np.abs(rows.bounds), 0).max(axis=1)
        return np.where(limit > _ZERO_BOUND * half_width, np.minimum(half_width, limit), half_width)

    def planned_moves(self, horizon: int) -> int:
        """How many of these steps have an input of their own."""
        return min(self.control_horizon or horizon, horizon)

    def predictions(self, horizon: int, gain: np.ndarray, largest: float = np.inf) -> tuple[np.ndarray, np.ndarray]:
        """The future under u = gain @ x + v, as linear functions of the variables [x, v of all planned moves].

        Returns each step's [state, input] as (steps, states + inputs, variables), and the final state as
        (states, variables). There are fewer steps than `horizon` if the state grows beyond `largest`.
        """
        n, m = self.B.shape
        n_moves = self.planned_moves(horizon)
        n_variables = n + m * n_moves
        plant = np.hstack([self.A, self.B])
        state = np.eye(n, n_variables)
        steps = []
        for step in range(horizon):
            if step < n_moves:  # the last is held
                move = gain @ state + np.eye(m, n_variables, n + step * m)
            steps.append(np.vstack([state, move]))
            state = plant @ steps[-1]
            if np.abs(state).max() > largest:
                break
        return np.array(steps), state

    def residuals(self, steps: np.ndarray, final_state: np.ndarray) -> np.ndarray:
        """(terms, variables): those `predictions` cost |residuals @ variables|²."""
        on_the_way = (square_root(self.stage) @ steps).reshape(-1, final_state.shape[1])
        return np.vstack([on_the_way, square_root(self.terminal) @ final_state])

    def lqr_peak(self, sizes: np.ndarray) -> np.ndarray:
        """(inputs,): the most that the LQR asks for on its way from states of at most these sizes, (states,)."""
        closed_loop = self.A + self.B @ self.lqr
        later_gain = self.lqr
        peak = np.zeros(len(later_gain))
        for _ in range(_PEAK_STEPS):
            peak = np.maximum(peak, np.abs(later_gain) @ sizes)
            later_gain = later_gain @ closed_loop
        return peak

    def input_rows(self) -> Constraints:
        """The constraints that a controller keeps by clipping: input bounds, and then rate limits."""
        n, m = self.B.shape
        no_states = np.zeros((m, n))
        names = np.array([f"input {j}" for j in range(m)], object)
        input_bounds = Constraints(now=no_states, input=np.eye(m), after=no_states, bounds=self.u_bounds.T, names=names)

        rates = np.full((m, 2), [-np.inf, np.inf]) if self.du_bounds is None else self.du_bounds.T
        rate_limits = input_bounds._replace(now=-np.eye(m, n, self.previous), bounds=rates)
        return input_bounds.join(rate_limits)

    def all_rows(self) -> Constraints:
        """`input_rows`, and then `rows`."""
        return self.input_rows().join(self.rows)

    def on_step(self, rows: Constraints) -> tuple[np.ndarray, np.ndarray]:
        """The rows' coefficients of x (rows, states) and of u (rows, inputs), with x⁺ substituted."""
        return rows.now + rows.after @ self.A, rows.input + rows.after @ self.B

    def at_rest(self, rows: Constraints, gain: np.ndarray) -> np.ndarray:
        """(rows, references): the rows' values at the equilibrium of each unit reference, under u = gain @ x."""
        on_x, on_u = self.on_step(rows)
        return np.asarray((on_x + on_u @ gain) @ self.steady)

    def slack_at_rest(self, rows: Constraints, gain: np.ndarray, references: np.ndarray) -> np.ndarray:
        """(rows,): how far each stays within its bounds there, at the worst in a box (2, references) or at a point."""
        per_reference, box = self.at_rest(rows, gain), np.atleast_2d(references)
        center = per_reference @ box.mean(axis=0)
        half_width = np.abs(per_reference) @ np.ptp(box, axis=0) / 2
        low, high = rows.bounds.T
        return np.minimum(high - center, center - low) - half_width
