"""Target selection: the setpoint that the controller is given, which is the nearest one that the plant can hold.

A setpoint is *reachable* if, with the present disturbances, some steady state meets it and keeps all constraints.
Those setpoints form a polytope. Distances are in half-widths of the references' range.
"""

from typing import NamedTuple

import numpy as np

from ..polytopes import shortest_vectors

MARGIN = 0.005  # by which an unreachable setpoint is moved inside the polytope, so that noise passes no bound
FARTHEST = 1000.0  # an unreachable setpoint is first brought this near, or float32 could not find its way back


class Target(NamedTuple):
    """The reachable references r: normals @ (r / scale) ≤ limits @ [measured and estimated disturbances, 1]."""

    scale: np.ndarray  # (references,)
    normals: np.ndarray  # (rows, references), each of length 1
    limits: np.ndarray  # (rows, disturbances + 1)

    def nearest(self, references: np.ndarray, disturbances: np.ndarray, box: np.ndarray) -> np.ndarray:
        """(runs, references): each reference itself if it is reachable, or else the nearest that is.

        Where disturbances leave no steady state at all, it is the nearest in `box`, (2, references).
        """
        limits = disturbances @ self.limits[:, :-1].T + self.limits[:, -1]
        wanted = references / self.scale
        excess = (wanted @ self.normals.T - limits).max(axis=1)
        unreachable = excess > 0
        if not unreachable.any():
            return references

        # The margin grows from 0 with the excess. So the target does not jump as a setpoint crosses the border.
        margin = np.minimum(excess[unreachable], MARGIN)
        wanted = wanted[unreachable].clip(-FARTHEST, FARTHEST)
        room = limits[unreachable] - margin[:, None] - wanted @ self.normals.T
        step = shortest_vectors(self.normals, np.full_like(room, -np.inf), room)
        targets = references.copy()
        targets[unreachable] = np.where(
            step.solved[:, None], (wanted + step.w) * self.scale, references[unreachable].clip(*box)
        )
        return targets
