"""A linear plant with its costs and constraints, in the one form that solver, guard and proofs read.

Rate limits and tracking add states: first the previous input, and last the references.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag, solve_discrete_are


class Rows(NamedTuple):
    """Constraints on each step: low ≤ now @ x + input @ u + after @ x⁺ ≤ high."""

    now: np.ndarray
    input: np.ndarray
    after: np.ndarray
    bounds: np.ndarray  # (rows, 2)
    names: np.ndarray

    @classmethod
    def on_states(cls, matrix: np.ndarray, n_inputs: int, bounds: np.ndarray, names: list[str]) -> "Rows":
        return cls(0 * matrix, np.zeros((len(matrix), n_inputs)), matrix, bounds.T, np.array(names, object))

    @property
    def on_states_alone(self) -> np.ndarray:
        return np.asarray(self.after.any(axis=1))

    def take(self, which: np.ndarray) -> "Rows":
        return Rows(*(array[which] for array in self))

    def join(self, other: "Rows") -> "Rows":
        """Both sets, without rows that have no bound."""
        rows = Rows(*map(np.concatenate, zip(self, other, strict=True)))
        return rows.take(np.isfinite(rows.bounds).any(axis=1))

    def widened(self, n_states: int) -> "Rows":
        padding = ((0, 0), (0, n_states - self.now.shape[1]))
        return self._replace(now=np.pad(self.now, padding), after=np.pad(self.after, padding))

    def scales(self, half_width: np.ndarray, input_half_width: np.ndarray) -> np.ndarray:
        """The units in which violations are measured: each row's half-width over the sample box, or its limit if that
        is less. A row that mixes states, such as a torque, may range over the box far beyond what is allowed."""
        swing = np.abs(self.now + self.after) @ half_width + np.abs(self.input) @ input_half_width
        limit = np.abs(np.nan_to_num(self.bounds, posinf=0, neginf=0)).max(axis=1)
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
    rows: Rows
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

    def input_rows(self) -> Rows:
        """The constraints that a controller keeps by clipping."""
        n, m = self.B.shape
        zeros = np.zeros((m, n))
        rows = Rows(zeros, np.eye(m), zeros, self.u_bounds.T, np.array([f"input {j}" for j in range(m)], object))
        rates = np.full((m, 2), [-np.inf, np.inf]) if self.du_bounds is None else self.du_bounds.T
        return rows.join(rows._replace(now=-np.eye(m, n, self.previous), bounds=rates))

    def on_step(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The rows' coefficients of x and of u, with x⁺ substituted."""
        return rows.now + rows.after @ self.A, rows.input + rows.after @ self.B

    def slack_at_rest(self, rows: Rows, gain: np.ndarray) -> np.ndarray:
        """Each row's least distance from its bounds over the equilibria, which u = gain @ x holds."""
        on_x, on_u = self.on_step(rows)
        values, references = (on_x + on_u @ gain) @ self.steady, self.sample_box[:, self.n_errors :]
        center, swing = values @ references.mean(axis=0), np.abs(values) @ np.ptp(references, axis=0) / 2
        return np.minimum(rows.bounds[:, 1] - center, center - rows.bounds[:, 0]) - swing


def riccati(A: np.ndarray, B: np.ndarray, Q: np.ndarray, R: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The LQR's cost matrix and gain."""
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


def spectral_radius(matrix: np.ndarray) -> float:
    return float(np.abs(np.linalg.eigvals(matrix)).max())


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


def with_tracking(model: Model, outputs: np.ndarray, reference_box: np.ndarray) -> Model:
    """Costs are then on the distance from the steady state in which `outputs @ x` equals the reference."""
    (n, m), p = model.B.shape, len(outputs)
    system = np.block([[model.A - np.eye(n), model.B], [outputs, np.zeros((p, n + m - outputs.shape[1]))]])
    wanted = np.eye(n + p, p, -n)
    steady = np.linalg.lstsq(system, wanted)[0]
    if np.abs(system @ steady - wanted).max() > 1e-7:
        raise ValueError(f"track must give outputs that the {m} inputs can hold at any value, got {outputs.tolist()}")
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
