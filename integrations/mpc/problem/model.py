"""A linear plant with its costs and constraints, in the one form that solver, guard and proofs read.

Rate limits and tracking add states: first the previous input, and last the references.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag, null_space, solve_discrete_are

from .units import Units, spectral_radius

FAR = 4  # a bound beyond this many times the largest value that is expected stands for no bound, as 1e6 often does


class Constraints(NamedTuple):
    """Constraints on each step: low ≤ now @ x + input @ u + after @ x⁺ ≤ high."""

    now: np.ndarray
    input: np.ndarray
    after: np.ndarray
    bounds: np.ndarray  # (rows, 2)
    names: np.ndarray

    @classmethod
    def on_states(cls, matrix: np.ndarray, n_inputs: int, bounds: np.ndarray, names: list[str]) -> "Constraints":
        return cls(0 * matrix, np.zeros((len(matrix), n_inputs)), matrix, bounds.T, np.array(names, object))

    @property
    def on_states_alone(self) -> np.ndarray:
        return np.asarray(self.after.any(axis=1))

    def take(self, which: np.ndarray) -> "Constraints":
        return Constraints(*(array[which] for array in self))

    def join(self, other: "Constraints") -> "Constraints":
        """Both sets, without rows that have no bound."""
        rows = Constraints(*map(np.concatenate, zip(self, other, strict=True)))
        return rows.take(np.isfinite(rows.bounds).any(axis=1))

    def widened(self, n_states: int) -> "Constraints":
        padding = ((0, 0), (0, n_states - self.now.shape[1]))
        return self._replace(now=np.pad(self.now, padding), after=np.pad(self.after, padding))

    def scales(self, extent: np.ndarray, half_width: np.ndarray, input_half_width: np.ndarray) -> np.ndarray:
        """The units in which violations are measured: each row's half-width over the sample box, or its limit if that
        is less. A row that mixes states, such as a torque, may range over the box far beyond what is allowed.

        `extent` is each state's largest size in the box.
        """
        on_states = np.abs(self.now + self.after)
        from_inputs = np.abs(self.input) @ input_half_width
        swing = on_states @ half_width + from_inputs
        within_reach = np.abs(self.bounds) <= FAR * (on_states @ extent + from_inputs)[:, None]
        limit = np.where(within_reach, np.abs(self.bounds), 0).max(axis=1)
        return np.where(limit > 1e-6 * swing, np.minimum(swing, limit), swing)


@dataclass(frozen=True)
class Model:
    """x⁺ = A x + B u at the cost [x, u]ᵀ stage [x, u], and xᵀ terminal x at the horizon."""

    A: np.ndarray
    B: np.ndarray
    stage: np.ndarray
    terminal: np.ndarray
    lqr: np.ndarray  # u = lqr @ x
    u_bounds: np.ndarray  # (2, inputs)
    rows: Constraints
    sample_box: np.ndarray  # (2, states)
    state_names: tuple[str, ...]
    steady: np.ndarray  # (states, references): the equilibrium for each unit reference
    du_bounds: np.ndarray | None = None  # (2, inputs)
    previous: int = 0  # with rate limits, the first of the states that hold the previous input

    @property
    def n_errors(self) -> int:
        """The number of states that are not references."""
        return len(self.steady) - self.steady.shape[1]

    @property
    def error_map(self) -> np.ndarray:
        """From a state to its distance from the equilibrium, (errors, states)."""
        return np.hstack([np.eye(self.n_errors), -self.steady[: self.n_errors]])

    @property
    def units(self) -> Units:
        n = len(self.A)
        return Units.of(self.A, self.B, self.stage[:n, :n], self.stage[n:, n:])

    @property
    def half_width(self) -> np.ndarray:
        """Of the sample box. For a state that always starts at one value it is that value's size, or for 0 as much as
        costs the same as the others' half-widths."""
        low, high = self.sample_box
        half = np.where(high > low, (high - low) / 2, np.abs(low))
        if half.all():
            return half
        unit = self.units.state
        return np.where(half > 0, half, unit * (half / unit).max())

    @property
    def extent(self) -> np.ndarray:
        """Each state's largest size in the sample box."""
        return np.maximum(np.abs(self.sample_box).max(axis=0), self.half_width)

    def input_rows(self) -> Constraints:
        """The constraints that a controller keeps by clipping."""
        n, m = self.B.shape
        zeros = np.zeros((m, n))
        rows = Constraints(zeros, np.eye(m), zeros, self.u_bounds.T, np.array([f"input {j}" for j in range(m)], object))
        rates = np.full((m, 2), [-np.inf, np.inf]) if self.du_bounds is None else self.du_bounds.T
        return rows.join(rows._replace(now=-np.eye(m, n, self.previous), bounds=rates))

    def on_step(self, rows: Constraints) -> tuple[np.ndarray, np.ndarray]:
        """The rows' coefficients of x and of u, with x⁺ substituted."""
        return rows.now + rows.after @ self.A, rows.input + rows.after @ self.B

    def slack_at_rest(self, rows: Constraints, gain: np.ndarray) -> np.ndarray:
        """Each row's least distance from its bounds over the equilibria, which u = gain @ x holds."""
        on_x, on_u = self.on_step(rows)
        values, references = (on_x + on_u @ gain) @ self.steady, self.sample_box[:, self.n_errors :]
        center, swing = values @ references.mean(axis=0), np.abs(values) @ np.ptp(references, axis=0) / 2
        return np.minimum(rows.bounds[:, 1] - center, center - rows.bounds[:, 0]) - swing


def riccati(A: np.ndarray, B: np.ndarray, Q: np.ndarray, R: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The LQR's cost matrix and gain."""
    units = Units.of(A, B, Q, R)
    state_squares = np.outer(units.state, units.state)
    P, gain = _scaled_riccati(*units.plant(A, B), Q * state_squares, R * np.outer(units.input, units.input))
    return P / state_squares, gain * units.input[:, None] / units.state


def _scaled_riccati(A: np.ndarray, B: np.ndarray, Q: np.ndarray, R: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    try:
        P = solve_discrete_are(A, B, Q, R)
        gain = -np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)
        if spectral_radius(A + B @ gain) < 1 - 1e-9:
            return P, gain
    except (np.linalg.LinAlgError, ValueError):
        pass
    for mode in np.linalg.eigvals(A):
        shifted, size = A - mode * np.eye(len(A)), np.abs(B).max(axis=0).clip(1e-300)
        if abs(mode) > 1 - 1e-7 and np.linalg.svd(np.hstack([shifted, B / size]), compute_uv=False)[-1] < 1e-7:
            raise ValueError(
                f"(A, B) must be stabilisable, but no input reaches the mode with the eigenvalue {mode:.4g}: "
                "the plant cannot be stabilised. A must be in discrete time"
            )
    raise ValueError("Q must weigh every mode of A on the unit circle, or no LQR stabilises the plant: add weights")


def with_rate_limits(model: Model, du_bounds: np.ndarray, input_names: tuple[str, ...]) -> Model:
    n, m = model.B.shape
    if not np.isfinite(model.u_bounds).all():
        raise ValueError(f"du_min and du_max need finite u_min and u_max, got {model.u_bounds.tolist()}")
    if not ((du_bounds[0] < 0) & (du_bounds[1] > 0)).all():
        raise ValueError(f"du_min must be negative and du_max positive, got {du_bounds.tolist()}")
    zeros = np.zeros((m, m))
    return replace(
        model,
        A=block_diag(model.A, zeros),
        B=np.vstack([model.B, np.eye(m)]),
        stage=block_diag(model.stage[:n, :n], zeros, model.stage[n:, n:]),
        terminal=block_diag(model.terminal, zeros),
        lqr=np.hstack([model.lqr, zeros]),
        rows=model.rows.widened(n + m),
        sample_box=np.hstack([model.sample_box, model.u_bounds]),
        state_names=(*model.state_names, *(f"previous {name}" for name in input_names)),
        steady=np.zeros((n + m, 0)),
        du_bounds=du_bounds,
        previous=n,
    )


def _cheapest_steady_states(model: Model, outputs: np.ndarray) -> np.ndarray:
    """(states + inputs, references): for each unit reference, the [x, u] of least cost that holds the outputs at it."""
    n, m = model.B.shape
    units = model.units
    unit = np.append(units.state, units.input)
    A, B = units.plant(model.A, model.B)
    on_outputs = np.pad(outputs, ((0, 0), (0, n + m - outputs.shape[1]))) * unit
    output_unit = np.abs(on_outputs).max(axis=1).clip(1e-300)
    system = np.vstack([np.hstack([A - np.eye(n), B]), on_outputs / output_unit[:, None]])
    wanted = np.eye(len(system), len(outputs), -n)
    steady = np.linalg.lstsq(system, wanted)[0]
    if np.abs(system @ steady - wanted).max() > 1e-7:
        raise ValueError(f"track must give outputs that the {m} inputs can hold at any value, got {outputs.tolist()}")
    spare = null_space(system)  # with more inputs than outputs
    cost = spare.T @ (model.stage * np.outer(unit, unit))
    steady -= spare @ np.linalg.lstsq(cost @ spare, cost @ steady)[0]
    return steady * unit[:, None] / output_unit


def with_sampled_previous_input(model: Model) -> Model:
    """The previous input is sampled between its bounds, but not far beyond all that the LQR asks for."""
    if model.du_bounds is None or not np.isfinite(model.sample_box).all():
        return model
    largest = FAR * np.abs(model.lqr) @ model.extent
    largest[largest == 0] = np.inf
    box = model.sample_box.copy()
    box[:, model.previous : model.previous + len(largest)] = np.clip([-largest, largest], *model.u_bounds)
    return replace(model, sample_box=box)


def with_tracking(model: Model, outputs: np.ndarray, reference_box: np.ndarray) -> Model:
    """Costs are then on the distance from the steady state in which `outputs @ x` equals the reference."""
    (n, m), p = model.B.shape, len(outputs)
    steady = _cheapest_steady_states(model, outputs)
    deviation = np.insert(np.eye(n + m), [n] * p, -steady, axis=1)  # from [x, r, u] to [x - x_r, u - u_r]
    error = deviation[:n, : n + p]
    return replace(
        model,
        A=block_diag(model.A, np.eye(p)),
        B=np.vstack([model.B, np.zeros((p, m))]),
        stage=deviation.T @ model.stage @ deviation,
        terminal=error.T @ model.terminal @ error,
        lqr=model.lqr @ error - deviation[n:, : n + p],
        rows=model.rows.widened(n + p),
        sample_box=np.hstack([model.sample_box, reference_box]),
        state_names=(*model.state_names, *(f"reference {i}" for i in range(p))),
        steady=np.vstack([steady[:n], np.eye(p)]),
    )
