"""The MPC's quadratic program for many states, and its exact local laws.

With u = lqr @ x + v the predictions stay bounded, even for an unstable plant. A Cholesky factor of the Hessian then
leaves the least-distance problem

    minimise |w|²  subject to  low ≤ M w + D x ≤ high,    u = gain @ x + E w,

in which w = 0 is the unconstrained optimum, so that states at which this is feasible need no solver.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from .model import Model

_INFEASIBLE = -1  # DAQP's exit flag
_TOLERANCE = 1e-8  # of a constraint's scale
_BLOCK = 4096


class SolverError(RuntimeError):
    """The QP solver neither solved a problem nor showed that it is infeasible."""


class Labels(NamedTuple):
    """The exact controller's moves at some states."""

    x: np.ndarray
    u: np.ndarray  # NaN where there is no solution
    law: np.ndarray | None  # (rows, inputs, states + 1): u = law @ [x, 1] around each state

    @property
    def solved(self) -> np.ndarray:
        return ~np.isnan(self.u[:, 0])

    def take(self, rows: np.ndarray | slice) -> "Labels":
        return Labels(self.x[rows], self.u[rows], None if self.law is None else self.law[rows])

    @staticmethod
    def join(parts: "list[Labels]") -> "Labels":
        arrays: Any = (None if group[0] is None else np.concatenate(group) for group in zip(*parts, strict=True))
        return Labels(*arrays)


class Program:
    """
    Args:
        scales: the unit of each row of `model.rows`.
        soft_weight: the cost of each squared violation of a constraint on states alone.
        peak_weight: the cost of the square of the largest of these, in units of `scales`. Without either they are hard.
    """

    def __init__(
        self,
        model: Model,
        horizon: int,
        scales: np.ndarray,
        soft_weight: float | None,
        peak_weight: float | None = None,
    ) -> None:
        (n, m), rows = model.B.shape, model.input_rows().join(model.rows)
        self.u_bounds, size = model.u_bounds, n + m * horizon
        state, cost, constraints = np.eye(n, size), np.zeros((size, size)), []
        for k in range(horizon):  # each of these is a linear function of [x, v]
            both = np.vstack([state, model.lqr @ state + np.eye(m, size, n + k * m)])
            cost += both.T @ model.stage @ both
            constraints.append(np.hstack(model.on_step(rows)) @ both)
            state = np.hstack([model.A, model.B]) @ both
        cost += state.T @ model.terminal @ state

        root = solve_triangular(np.linalg.cholesky(cost[n:, n:]), np.eye(size - n), lower=True).T
        free, stacked = -root @ root.T @ cost[n:, :n], np.vstack(constraints)
        M, D = stacked[:, n:] @ root, stacked[:, :n] + stacked[:, n:] @ free
        sizes = np.abs(np.where(np.isfinite(rows.bounds), rows.bounds, 0)).max(axis=1)[: len(rows.now) - len(scales)]
        scale = np.tile(np.append(np.where(sizes > 0, sizes, 1), scales), horizon)[:, None]
        M, D, bounds = M / scale, D / scale, np.tile(rows.bounds, (horizon, 1)) / scale
        soft = np.tile(rows.on_states_alone, horizon)
        if soft_weight is not None:  # a slack of either sign for each row
            M = np.hstack([M, np.eye(len(M))[:, soft] / scale / soft_weight**0.5])
        elif peak_weight is not None:  # one slack for all, so each side needs a row of its own
            slack = soft[:, None] / peak_weight**0.5
            M, D = np.block([[M, -slack], [M[soft], slack[soft]]]), np.vstack([D, D[soft]])
            bounds = np.vstack([np.where(soft[:, None] & [True, False], -np.inf, bounds), bounds[soft]])
            bounds[len(soft) :, 1] = np.inf
        self.M, self.D, (self.low, self.high) = M, D, bounds.T
        self.gain, self.E = model.lqr + free[:m], np.pad(root[:m], ((0, 0), (0, M.shape[1] - len(root))))
        # A constraint that no input can influence yet, such as a position one step ahead, is checked and not solved.
        self._steered = np.linalg.norm(self.M, axis=1) > 1e-10 * np.linalg.norm(self.M, axis=1).max(initial=0)

    def solve(self, x: np.ndarray, laws: bool = False) -> Labels:
        """Finite states (rows, states)."""
        return Labels.join([self._solve(x[i : i + _BLOCK], laws) for i in range(0, max(len(x), 1), _BLOCK)])

    def _solve(self, x: np.ndarray, laws: bool) -> Labels:
        shift = x @ self.D.T
        low, high = self.low - shift, self.high - shift
        broken = (low > _TOLERANCE) | (high < -_TOLERANCE)
        solved = ~broken[:, ~self._steered].any(axis=1)
        rows = np.flatnonzero(solved & broken.any(axis=1))
        u = x @ self.gain.T
        law = np.tile(np.pad(self.gain, ((0, 0), (0, 1))), (len(x), 1, 1)) if laws else None
        if len(rows):
            w, duals, solved[rows] = self._least_distance(x[rows], low[rows], high[rows])
            u[rows] += w @ self.E.T
            if law is not None:
                law[rows] += self._corrections(duals)
        u = u.clip(*self.u_bounds)
        u[~solved] = np.nan
        return Labels(x, u, law)

    def _least_distance(self, x: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, ...]:
        """w, the duals and feasibility. Every solve starts cold, so that none depends on the one before."""
        try:
            import daqp
        except ImportError as error:
            raise ImportError("solving a LinearMPC needs DAQP: install raddt-layer with the extra 'mpc'") from error

        M = np.ascontiguousarray(self.M[self._steered])
        low, high = (np.ascontiguousarray(side[:, self._steered]).clip(-1e30, 1e30) for side in (low, high))
        w, duals, flags = np.zeros((len(x), M.shape[1])), np.zeros(low.shape), np.zeros(len(x), int)
        cold, solver = np.zeros(len(M), np.intc), daqp.Model()
        solver.setup(np.eye(M.shape[1]), w[0].copy(), M, np.ones(len(M)), -np.ones(len(M)), cold.copy())
        solver.settings = {"primal_tol": _TOLERANCE}
        for i in range(len(x)):
            solver.update(bupper=high[i], blower=low[i], sense=cold)
            w[i], _, flags[i], info = solver.solve()
            duals[i] = info["lam"]
        values = w @ M.T
        solved = (flags > 0) & (np.maximum(low - values, values - high).max(axis=1) < 1e-5)
        for i in np.flatnonzero(~solved & (flags != _INFEASIBLE)).tolist():
            if _has_room(M, low[i], high[i]):
                raise SolverError(f"DAQP failed at the feasible state {x[i].tolist()}, with the exit flag {flags[i]}")
        return w * solved[:, None], duals * solved[:, None], solved

    def _corrections(self, duals: np.ndarray) -> np.ndarray:
        """E w as an affine function of x: the active constraints hold as equalities, and w has the least norm."""
        steered, counts = np.flatnonzero(self._steered), np.count_nonzero(duals, axis=1)
        result = np.zeros((len(duals), len(self.E), self.D.shape[1] + 1))
        for count in np.unique(counts[counts > 0]):
            group = duals[counts == count]
            active = steered[np.nonzero(group)[1]].reshape(-1, count)
            bound = np.where(group[group != 0].reshape(-1, count) > 0, self.high[active], self.low[active])
            q, r = np.linalg.qr(self.M[active].mT)  # DAQP keeps its active rows independent
            result[counts == count] = self.E @ q @ np.linalg.solve(r.mT, np.dstack([-self.D[active], bound]))
        return result


def _has_room(M: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
    """A second opinion where DAQP has none. At the very edge of the feasible set it may cycle, which is no fault."""
    from scipy.optimize import linprog

    rows, limits = np.vstack([M, -M]), np.append(high, -low) - 1e-5
    return bool(
        linprog(np.zeros(M.shape[1]), rows[limits < 1e20], limits[limits < 1e20], bounds=(None, None)).status != 2
    )
