"""The linear-quadratic regulator (LQR): the best controller of a linear plant that has no constraints."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import null_space, solve_discrete_are

from .units import Units, spectral_radius

_STABLE = 1 - 1e-9  # a spectral radius above this is 1, up to rounding
_FREE = 1e-13  # in units that cost about 1: a smaller cost is rounding
_EIGENVALUE_ERROR = 1e-7  # a double eigenvalue, such as a double integrator's, is exact only to about 1e-8


class LQR(NamedTuple):
    """u = gain @ x, which costs xᵀ cost x in all from the state x on."""

    cost: np.ndarray  # (states, states): the solution of the Riccati equation
    gain: np.ndarray  # (inputs, states)


def solve_lqr(A: np.ndarray, B: np.ndarray, stage: np.ndarray) -> LQR:
    """For x⁺ = A x + B u at the cost [x, u]ᵀ stage [x, u]. A ValueError says why, if no LQR stabilises the plant."""
    n = len(A)
    units = Units.of(A, B, stage[:n, :n], stage[n:, n:])
    unit = np.append(units.state, units.input)
    A, B = units.plant(A, B)
    stage = stage * np.outer(unit, unit)

    scaled = None if _has_free_steady_state(A, B, stage) else _stabilising_lqr(A, B, stage)
    if scaled is None:
        _check_stabilisable(A, B)
        raise ValueError(
            "the cost is ill posed: Q must weigh every mode of A on the unit circle, alone or with Q_y, and R the "
            "inputs that these leave free at rest. Otherwise nothing says where the plant is to settle: add weights "
            "on states or outputs, by Q or Q_y"
        )
    return LQR(scaled.cost / np.outer(units.state, units.state), scaled.gain * units.input[:, None] / units.state)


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


def _has_free_steady_state(A: np.ndarray, B: np.ndarray, stage: np.ndarray) -> bool:
    """Whether the plant can rest away from 0 at no cost. Rounding may hide that from the Riccati equation's solver."""
    at_rest = null_space(np.hstack([A - np.eye(len(A)), B]))
    return bool(np.linalg.eigvalsh(at_rest.T @ stage @ at_rest)[0] < _FREE)


def _stabilising_lqr(A: np.ndarray, B: np.ndarray, stage: np.ndarray) -> LQR | None:
    n = len(A)
    Q = stage[:n, :n]
    R = stage[n:, n:]
    cross = stage[:n, n:]
    try:
        P = solve_discrete_are(A, B, Q, R, s=cross if cross.any() else None)
        gain = -np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A + cross.T)
        is_stable = spectral_radius(A + B @ gain) < _STABLE
    except (np.linalg.LinAlgError, ValueError):
        return None
    matters = A.any(axis=0) | Q.any(axis=0)  # any other state costs exactly 0, not what rounding leaves
    return LQR(P * np.outer(matters, matters), gain) if is_stable else None


def _check_stabilisable(A: np.ndarray, B: np.ndarray) -> None:
    mode = unreached_mode(A, B)
    if mode is not None:
        raise ValueError(
            f"(A, B) must be stabilisable, but no input reaches the mode with the eigenvalue {mode:.4g}: "
            "the plant cannot be stabilised. If A is in continuous time, say so with continuous=True"
        )
