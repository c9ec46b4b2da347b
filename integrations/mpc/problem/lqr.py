"""The linear-quadratic regulator (LQR), and the units in which such equations are solved.

Products and Cholesky factors are as exact in any units. Solvers that pivot, or that have a tolerance, are not. So they
get units in which the plant's numbers are of like size, whatever units its user chose.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy.linalg import null_space, solve_discrete_are
from scipy.linalg.lapack import dpstrf

_STABLE = 1 - 1e-9  # a spectral radius above this is 1, up to rounding
_FREE = 1e-13  # in units that cost about 1: a smaller cost is rounding
_EIGENVALUE_ERROR = 1e-7  # a double eigenvalue, such as a double integrator's, is exact only to about 1e-8


class Units(NamedTuple):
    """How much of each state and of each input costs about 1."""

    state: np.ndarray  # (states,)
    input: np.ndarray  # (inputs,)

    @classmethod
    def of(cls, A: np.ndarray, B: np.ndarray, stage: np.ndarray) -> "Units":
        """For the plant x⁺ = A x + B u at the cost [x, u]ᵀ stage [x, u].

        A state or an input may cost only through the states that it moves. So costs are summed over as many steps as
        there are states, by when each has reached all that it ever will.
        """
        Q, R = stage[: len(A), : len(A)], stage[len(A) :, len(A) :]
        damped = A / max(spectral_radius(A), 1)  # or the growth of an unstable plant would decide the sum
        powers = [np.linalg.matrix_power(damped, steps) for steps in range(len(A))]
        state_cost = np.sum([power.T @ Q @ power for power in powers], axis=0)
        input_cost = R + B.T @ state_cost @ B
        input_unit = _amount_that_costs_1(input_cost.diagonal(), if_free=np.ones(B.shape[1]))

        # A state that never costs is measured by how far the inputs move it.
        responses = np.hstack([power @ B * input_unit for power in powers])
        moved = np.linalg.norm(responses, axis=1)
        state_unit = _amount_that_costs_1(state_cost.diagonal(), if_free=np.where(moved > 0, moved, 1))
        return cls(state_unit, input_unit)

    def plant(self, A: np.ndarray, B: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A and B in these units."""
        return A * self.state / self.state[:, None], B * self.input / self.state[:, None]


def spectral_radius(matrix: np.ndarray) -> float:
    """The largest size of an eigenvalue. Below 1, x⁺ = matrix @ x is stable."""
    return float(np.abs(np.linalg.eigvals(matrix)).max())


def square_root(weight: np.ndarray) -> np.ndarray:
    """A matrix whose square, rootᵀ root, is the positive semidefinite `weight`.

    It is the Cholesky factor with pivoting. That is as exact in any units, and comes last to a state whose weight is
    only rounding. The column of a state that costs nothing is exactly 0, which matters since such a state may be huge.
    """
    factor, pivots, rank, _ = dpstrf(weight, tol=0)
    root = np.zeros_like(weight)
    root[:rank, pivots - 1] = np.triu(factor)[:rank]  # LAPACK counts from 1
    return root


def _amount_that_costs_1(weight: np.ndarray, if_free: np.ndarray) -> np.ndarray:
    """For the costs weight · amount²."""
    has_cost = weight > 0
    return np.where(has_cost, np.where(has_cost, weight, 1) ** -0.5, if_free)


def solve_lqr(A: np.ndarray, B: np.ndarray, stage: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """P and the gain, for x⁺ = A x + B u at the cost [x, u]ᵀ stage [x, u]: u = gain @ x costs xᵀPx in all from x on.

    A ValueError says why, if no LQR stabilises the plant.
    """
    n = len(A)
    units = Units.of(A, B, stage)
    unit = np.append(units.state, units.input)
    A, B = units.plant(A, B)
    stage = stage * np.outer(unit, unit)
    Q, R, cross = stage[:n, :n], stage[n:, n:], stage[:n, n:]

    # Rounding may hide from the Riccati equation's solver that the plant can rest away from 0 at no cost.
    at_rest = null_space(np.hstack([A - np.eye(n), B]))
    if np.linalg.eigvalsh(at_rest.T @ stage @ at_rest)[0] >= _FREE:
        with suppress(np.linalg.LinAlgError, ValueError):
            P = solve_discrete_are(A, B, Q, R, s=cross if cross.any() else None)
            gain = -np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A + cross.T)
            if spectral_radius(A + B @ gain) < _STABLE:
                matters = A.any(axis=0) | Q.any(axis=0)  # any other state costs exactly 0, not what rounding leaves
                cost = P * np.outer(matters, matters) / np.outer(units.state, units.state)
                return cost, gain * units.input[:, None] / units.state

    if (mode := unreached_mode(A, B)) is not None:
        raise ValueError(
            f"(A, B) must be stabilisable, but no input reaches the mode with the eigenvalue {mode:.4g}: "
            "the plant cannot be stabilised. If A is in continuous time, say so with continuous=True"
        )
    raise ValueError(
        "the cost is ill posed: Q must weigh every mode of A on the unit circle, alone or with Q_y, and R the "
        "inputs that these leave free at rest. Otherwise nothing says where the plant is to settle: add weights "
        "on states or outputs, by Q or Q_y"
    )


def unreached_mode(A: np.ndarray, B: np.ndarray) -> complex | None:
    """The eigenvalue of a mode that does not die away and that no column of B reaches, if there is one.

    This is the Hautus test: B reaches the mode with the eigenvalue λ if [A - λI, B] has full rank.
    """
    directions = B / np.abs(B).max(axis=0).clip(1e-300)
    for mode in np.linalg.eigvals(A):
        if abs(mode) <= 1 - _EIGENVALUE_ERROR:  # it dies away by itself
            continue
        singular_values = np.linalg.svd(np.hstack([A - mode * np.eye(len(A)), directions]), compute_uv=False)
        if singular_values[-1] < _EIGENVALUE_ERROR:
            return mode if mode.imag else mode.real
    return None
