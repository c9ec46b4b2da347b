"""Units in which a plant's numbers are of like size, whatever units its user chose.

Products and Cholesky factors are as exact in any units. Solvers that pivot, or that have a tolerance, are not.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dpstrf


class Units(NamedTuple):
    """How much of each state and of each input costs about 1."""

    state: np.ndarray  # (states,)
    input: np.ndarray  # (inputs,)

    @classmethod
    def of(cls, A: np.ndarray, B: np.ndarray, Q: np.ndarray, R: np.ndarray) -> "Units":
        """For the plant x⁺ = A x + B u at the cost xᵀQx + uᵀRu.

        A state or an input may cost only through the states that it moves. So costs are summed over as many steps as
        there are states, by when each has reached all that it ever will.
        """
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
