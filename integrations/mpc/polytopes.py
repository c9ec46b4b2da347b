"""Polytopes as half-spaces: the point nearest to 0 by DAQP, whether there is any by an LP, and the vertices by qhull.

The solvers' tolerances are absolute, so numbers must be of a size near 1. The *poles* of a polytope around 0 are its
normals divided by their limits. Each facet of their convex hull is a vertex of the polytope, and each vertex of that
hull is a row that is needed.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linprog
from scipy.spatial import ConvexHull, QhullError

from raddt_layer import checks

ACCURACY = 1e-7  # of a row's limit: no vertex is further from the rows that it lies on
TOLERANCE = 1e-8  # passing a bound by less is rounding
CHECKED_TOLERANCE = 1e-5  # an answer of DAQP that passes a bound by more is not believed
DAQP_INFEASIBLE = -1  # an exit flag; those above 0 mean success

_DAQP_INFINITY = 1e30
_LINPROG_INFEASIBLE = 2  # a status
_MOST_ROWS = 1000
# Each further dimension multiplies the vertices by about 4. This allows 366 rows in 7 dimensions, and 91 in 8.
_ROW_BUDGET = 6_000_000


class SolverError(RuntimeError):
    """The QP solver neither solved a problem nor showed that it is infeasible."""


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


class Shortest(NamedTuple):
    """What `shortest_vectors` found. `w` and `duals` are 0 for a problem that is not solved."""

    w: np.ndarray  # (problems, entries)
    duals: np.ndarray  # (problems, rows): above 0 where the upper bound is active, below 0 for the lower, else 0
    solved: np.ndarray  # (problems,) of bool
    exit_flags: np.ndarray  # (problems,): DAQP's


def shortest_vectors(M: np.ndarray, low: np.ndarray, high: np.ndarray) -> Shortest:
    """Minimise |w|² subject to low ≤ M w ≤ high, for one M (rows, entries) and many bounds (problems, rows)."""
    n_rows, n_entries = M.shape
    lengths = np.linalg.norm(M, axis=1)  # DAQP takes a short row for a row of zeros, so each gets the length 1
    lower, upper = (np.ascontiguousarray(end / lengths).clip(-_DAQP_INFINITY, _DAQP_INFINITY) for end in (low, high))
    none_active = np.zeros(n_rows, np.intc)  # every solve starts from this, so that none depends on the one before

    solver = checks.import_extra("daqp", "mpc").Model()
    # The bounds given here are placeholders, which each problem replaces.
    solver.setup(np.eye(n_entries), np.zeros(n_entries), M / lengths[:, None], lengths, -lengths, none_active.copy())
    solver.settings = {"primal_tol": TOLERANCE}

    w, duals, exit_flags = np.zeros((len(low), n_entries)), np.zeros(low.shape), np.zeros(len(low), int)
    for i in range(len(low)):
        solver.update(bupper=upper[i], blower=lower[i], sense=none_active)
        w[i], _, exit_flags[i], info = solver.solve()
        duals[i] = info["lam"]

    values = w @ M.T
    solved = (exit_flags > 0) & (np.maximum(low - values, values - high).max(axis=1) < CHECKED_TOLERANCE)
    w[~solved] = duals[~solved] = 0
    return Shortest(w, duals, solved, exit_flags)


def has_solution(matrix: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
    """Whether low ≤ matrix @ v ≤ high for some v, by an LP."""
    result = linprog(np.zeros(matrix.shape[1]), *Halfspaces.between(low, matrix, high), bounds=(None, None))
    return bool(result.status != _LINPROG_INFEASIBLE)
