"""Units in which a plant's numbers are of like size, whatever units its user chose.

Products and Cholesky factors are as exact in any units. Solvers that pivot, or that have a tolerance, are not.
"""

from typing import NamedTuple

import numpy as np


class Units(NamedTuple):
    """How much of each state and of each input costs about 1."""

    state: np.ndarray
    input: np.ndarray

    @classmethod
    def of(cls, A: np.ndarray, B: np.ndarray, Q: np.ndarray, R: np.ndarray) -> "Units":
        """A state or an input may cost only through the states that it moves, so costs are summed over some steps."""
        damped = A / max(spectral_radius(A), 1)
        powers = [np.linalg.matrix_power(damped, steps) for steps in range(len(A))]
        state_cost = np.sum([power.T @ Q @ power for power in powers], axis=0)
        input_unit = _unit((R + B.T @ state_cost @ B).diagonal(), otherwise=np.ones(B.shape[1]))
        # A state that never costs is measured by how far the inputs move it.
        moved = np.linalg.norm(np.hstack([power @ B * input_unit for power in powers]), axis=1)
        state_unit = _unit(state_cost.diagonal(), otherwise=np.where(moved > 0, moved, 1))
        return cls(state_unit, input_unit)

    def plant(self, A: np.ndarray, B: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A and B in these units."""
        return A * self.state / self.state[:, None], B * self.input / self.state[:, None]


def spectral_radius(matrix: np.ndarray) -> float:
    return float(np.abs(np.linalg.eigvals(matrix)).max())


def _unit(cost: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    costs = cost > 0
    return np.where(costs, np.where(costs, cost, 1) ** -0.5, otherwise)
