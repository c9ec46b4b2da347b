"""Polytopes as half-spaces. Of a small one around 0, qhull gives the vertices, and the rows that are needed.

Its *poles* are the normals divided by their limits. Each facet of the poles' convex hull is a vertex of the polytope,
and each vertex of that hull is a row that is needed.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial import ConvexHull, QhullError

ACCURACY = 1e-7  # of a row's limit: no vertex is further from the rows that it lies on

_MOST_ROWS = 1000
# Each further dimension multiplies the vertices by about 4. This allows 366 rows in 7 dimensions, and 91 in 8.
_ROW_BUDGET = 6_000_000


class PolytopeError(Exception):
    """The polytope does not hold 0 inside, or is unbounded, too large or too ill-conditioned."""


class TooLarge(PolytopeError):
    """Work on the polytope would take too long."""


class Halfspaces(NamedTuple):
    """normals @ v ≤ limits."""

    normals: np.ndarray
    limits: np.ndarray

    @classmethod
    def between(cls, low: np.ndarray, matrix: np.ndarray, high: np.ndarray) -> "Halfspaces":
        """The finite sides of low ≤ matrix @ v ≤ high, the upper ones first."""
        both = cls(np.vstack([matrix, -matrix]), np.append(high, -low))
        return both.take(np.isfinite(both.limits))

    def take(self, which: np.ndarray) -> "Halfspaces":
        return Halfspaces(self.normals[which], self.limits[which])

    def join(self, other: "Halfspaces") -> "Halfspaces":
        return Halfspaces(np.vstack([self.normals, other.normals]), np.append(self.limits, other.limits))

    def vertices(self) -> np.ndarray:
        """(vertices, dimensions). Some may be repeated."""
        poles = self._poles()
        size = poles.shape[1]
        check_size(len(poles), size)
        if size == 1:
            if not poles.min() < 0 < poles.max():
                raise PolytopeError("it is unbounded")
            return 1 / np.array([[poles.min()], [poles.max()]])

        hull = _hull(poles)
        distances = -hull.equations[:, -1:]
        if not (distances > 0).all():
            raise PolytopeError("it is unbounded")
        points = hull.equations[:, :-1] / distances
        on_own_rows = np.einsum("vi,vri->vr", points, poles[hull.simplices])
        if np.abs(on_own_rows - 1).max() > ACCURACY:
            raise PolytopeError("its vertices cannot be found accurately")
        return points

    def needed_rows(self) -> np.ndarray:
        """(rows,) of bool: the others follow from these."""
        poles = self._poles()
        indices = [poles.argmin(), poles.argmax()] if poles.shape[1] == 1 else _hull(poles).vertices
        return np.isin(np.arange(len(poles)), indices)

    def _poles(self) -> np.ndarray:
        if not (self.limits > 0).all():
            raise PolytopeError("the equilibrium is not inside")
        return np.asarray(self.normals / self.limits[:, None])


def check_size(n_rows: int, size: int) -> None:
    """Refuse a polytope whose vertices would take more than some seconds."""
    if n_rows > min(_MOST_ROWS, _ROW_BUDGET / 4**size):
        raise TooLarge(f"{n_rows} rows in {size} dimensions are too many")


def _hull(points: np.ndarray) -> ConvexHull:
    """QJ moves the points by a few roundings, the same way each time, so that none lie in one plane by accident."""
    try:
        return ConvexHull(points, qhull_options="QJ")
    except QhullError:
        raise PolytopeError("qhull failed") from None
