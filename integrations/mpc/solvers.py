"""The calls of DAQP and of SciPy's LP solver. Their tolerances are absolute, so numbers must be of a size near 1."""

from typing import NamedTuple

import numpy as np

from raddt_layer import checks

from .polytopes import Halfspaces

TOLERANCE = 1e-8  # passing a bound by less is rounding
_CHECKED_TOLERANCE = 1e-5  # an answer of DAQP that passes a bound by more is not believed

_DAQP_INFEASIBLE = -1  # an exit flag; those above 0 mean success
_DAQP_INFINITY = 1e30
_LINPROG_INFEASIBLE = 2  # a status


class SolverError(RuntimeError):
    """The QP solver neither solved a problem nor showed that it is infeasible."""


class Shortest(NamedTuple):
    """What `shortest_vectors` found. `w` and `duals` are 0 for a problem that is not solved."""

    w: np.ndarray  # (problems, entries)
    duals: np.ndarray  # (problems, rows): above 0 where the upper bound is active, below 0 for the lower, else 0
    solved: np.ndarray  # (problems,) of bool
    exit_flags: np.ndarray  # (problems,): DAQP's


def shortest_vectors(M: np.ndarray, low: np.ndarray, high: np.ndarray) -> Shortest:
    """Minimise |w|² subject to low ≤ M w ≤ high, for one M (rows, entries) and many bounds (problems, rows)."""
    found = _run_daqp(M, low, high)
    values = found.w @ M.T
    violation = np.maximum(low - values, values - high).max(axis=1)
    solved = found.solved & (violation < _CHECKED_TOLERANCE)
    found.w[~solved] = 0
    found.duals[~solved] = 0
    return found._replace(solved=solved)


def first_failure(found: Shortest, M: np.ndarray, low: np.ndarray, high: np.ndarray) -> int | None:
    """The first problem that DAQP neither solved nor called infeasible, although it clearly has a solution.

    At the very edge of the feasible set DAQP may cycle, which is no fault. So the bounds are moved inward a little.
    """
    undecided = ~found.solved & (found.exit_flags != _DAQP_INFEASIBLE)
    for i in np.flatnonzero(undecided):
        if has_solution(M, low[i] + _CHECKED_TOLERANCE, high[i] - _CHECKED_TOLERANCE):
            return int(i)
    return None


def has_solution(matrix: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
    """Whether low ≤ matrix @ v ≤ high for some v, by an LP."""
    from scipy.optimize import linprog

    result = linprog(np.zeros(matrix.shape[1]), *Halfspaces.between(low, matrix, high), bounds=(None, None))
    return bool(result.status != _LINPROG_INFEASIBLE)


def _run_daqp(M: np.ndarray, low: np.ndarray, high: np.ndarray) -> Shortest:
    """DAQP's own answers, unchecked."""
    daqp = checks.import_extra("daqp", "mpc")
    n_rows, n_entries = M.shape
    lengths = np.linalg.norm(M, axis=1)  # DAQP takes a short row for a row of zeros, so each gets the length 1
    lower = np.ascontiguousarray(low / lengths).clip(-_DAQP_INFINITY, _DAQP_INFINITY)
    upper = np.ascontiguousarray(high / lengths).clip(-_DAQP_INFINITY, _DAQP_INFINITY)
    none_active = np.zeros(n_rows, np.intc)  # every solve starts from this, so that none depends on the one before

    solver = daqp.Model()
    # The bounds given here are placeholders, which each problem replaces.
    solver.setup(np.eye(n_entries), np.zeros(n_entries), M / lengths[:, None], lengths, -lengths, none_active.copy())
    solver.settings = {"primal_tol": TOLERANCE}

    w = np.zeros((len(low), n_entries))
    duals = np.zeros(low.shape)
    exit_flags = np.zeros(len(low), int)
    for i in range(len(low)):
        solver.update(bupper=upper[i], blower=lower[i], sense=none_active)
        w[i], _, exit_flags[i], info = solver.solve()
        duals[i] = info["lam"]
    return Shortest(w, duals, exit_flags > 0, exit_flags)
