"""The linear-quadratic regulator (LQR): the best controller of a linear plant that has no constraints."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_discrete_are

from .units import Units, spectral_radius

_STABLE = 1 - 1e-9  # a spectral radius above this is 1, up to rounding
_EIGENVALUE_ERROR = 1e-7  # a double eigenvalue, such as a double integrator's, is exact only to about 1e-8


class LQR(NamedTuple):
    """u = gain @ x, which costs xᵀ cost x in all from the state x on."""

    cost: np.ndarray  # (states, states): the solution of the Riccati equation
    gain: np.ndarray  # (inputs, states)


def solve_lqr(A: np.ndarray, B: np.ndarray, Q: np.ndarray, R: np.ndarray) -> LQR:
    """For x⁺ = A x + B u at the cost xᵀQx + uᵀRu. A ValueError says why, if no LQR stabilises the plant."""
    units = Units.of(A, B, Q, R)
    state_squares = np.outer(units.state, units.state)
    input_squares = np.outer(units.input, units.input)
    A, B = units.plant(A, B)

    scaled = _stabilising_lqr(A, B, Q * state_squares, R * input_squares)
    if scaled is None:
        _check_stabilisable(A, B)
        raise ValueError("Q must weigh every mode of A on the unit circle, or no LQR stabilises the plant: add weights")
    return LQR(scaled.cost / state_squares, scaled.gain * units.input[:, None] / units.state)


def _stabilising_lqr(A: np.ndarray, B: np.ndarray, Q: np.ndarray, R: np.ndarray) -> LQR | None:
    try:
        P = solve_discrete_are(A, B, Q, R)
        gain = -np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)
        is_stable = spectral_radius(A + B @ gain) < _STABLE
    except (np.linalg.LinAlgError, ValueError):
        return None
    return LQR(P, gain) if is_stable else None


def _check_stabilisable(A: np.ndarray, B: np.ndarray) -> None:
    """The Hautus test: the inputs reach the mode with the eigenvalue λ if [A - λI, B] has full rank."""
    directions = B / np.abs(B).max(axis=0).clip(1e-300)
    for mode in np.linalg.eigvals(A):
        if abs(mode) <= 1 - _EIGENVALUE_ERROR:  # it dies away by itself
            continue
        singular_values = np.linalg.svd(np.hstack([A - mode * np.eye(len(A)), directions]), compute_uv=False)
        if singular_values[-1] < _EIGENVALUE_ERROR:
            raise ValueError(
                f"(A, B) must be stabilisable, but no input reaches the mode with the eigenvalue {mode:.4g}: "
                "the plant cannot be stabilised. A must be in discrete time"
            )
