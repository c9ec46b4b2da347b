"""The MPC's quadratic program for many states, and its exact local laws.

With u = lqr @ x + v the predictions stay bounded, even for an unstable plant. A Cholesky factor of the Hessian then
leaves the least-distance problem

    minimise |w|²  subject to  low ≤ M w + D x ≤ high,    u = gain @ x + E w,

in which w = 0 is the unconstrained optimum, so that states at which this is feasible need no solver.

The solver's tolerances are absolute, so it must never see the user's units. |w|² is a cost, whatever the units of
states and inputs. Each constraint is divided by how far a unit of w can move it, which makes it the root of a cost too.
And each state's problem is divided by the size of the terms that it has to correct. The bounds play no part in this,
so one that is never reached changes nothing.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from .model import Model
from .runaway import Runaway
from .units import spectral_radius

_INFEASIBLE = -1  # DAQP's exit flag
_DAQP_INFINITY = 1e30
_TOLERANCE = 1e-8  # of the size of a constraint's terms: passing a bound by less is rounding
_CHECKED_TOLERANCE = 1e-5  # likewise: an answer of the solver that passes a bound by more is not believed
_UNSTEERED = 1e-10  # of the most that inputs can move a constraint at any step
_SAFE_GROWTH = 1e3  # of an unstable mode over the horizon, up to which DAQP's "infeasible" can be believed
_BLOCK = 4096  # states that are solved at a time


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
        soft_weight: the cost of each squared violation of a constraint on states alone.
        peak_weights: for each row of `model.rows`, the cost of its squared violation, where only the dearest of all
            violations is charged. Without either argument the constraints are hard.
    """

    def __init__(
        self, model: Model, horizon: int, soft_weight: float | None = None, peak_weights: np.ndarray | None = None
    ) -> None:
        self.model, self.horizon = model, horizon
        rows = model.input_rows().join(model.rows)
        self.gain, E, M, D = _least_distance_form(model, horizon, np.hstack(model.on_step(rows)))
        bounds = np.tile(rows.bounds, (horizon, 1))
        constraint = np.tile(np.arange(len(rows.names)), horizon)  # the one of `rows` that each row of M repeats
        soft = rows.on_states_alone[constraint]
        if soft_weight is not None:  # a slack of either sign for each row
            M = np.hstack([M, np.eye(len(M))[:, soft] / soft_weight**0.5])
        elif peak_weights is not None:  # one slack for all, so each side needs a row of its own
            slack = np.zeros((len(M), 1))
            slack[soft, 0] = np.tile(peak_weights[model.rows.on_states_alone] ** -0.5, horizon)
            lower_sides = bounds[soft]
            lower_sides[:, 1] = np.inf
            bounds[soft, 0] = -np.inf
            M = np.block([[M, -slack], [M[soft], slack[soft]]])
            D = np.vstack([D, D[soft]])
            bounds = np.vstack([bounds, lower_sides])
            constraint = np.append(constraint, constraint[soft])
        self.E = np.pad(E, ((0, 0), (0, M.shape[1] - E.shape[1])))
        self._has_hard_rows = bool((~model.rows.on_states_alone).any() or (soft_weight is None and soft.any()))
        self._soft_weight = soft_weight
        self._is_softened = peak_weights is not None

        lengths = np.linalg.norm(M, axis=1)
        leverage = _largest_over_steps(lengths, constraint)
        # A constraint that no input can influence yet, such as a position one step ahead, is checked and not solved.
        self._steered = lengths > _UNSTEERED * leverage
        unit = np.where(leverage > 0, leverage, 1)[:, None]
        self.M, self.D = M / unit, D / unit
        self.low, self.high = (bounds / unit).T
        self._term_sizes = _largest_over_steps(np.abs(self.D), constraint)

    def solve(self, x: np.ndarray, laws: bool = False) -> Labels:
        """Finite states (rows, states)."""
        return Labels.join([self._solve(x[i : i + _BLOCK], laws) for i in range(0, max(len(x), 1), _BLOCK)])

    def surely_feasible(self, x: np.ndarray) -> np.ndarray:
        """The states at which only the input is constrained, and some first move is allowed."""
        rows = self.model.input_rows()
        shift = x @ rows.now.T
        ends = rows.bounds.T[:, None] - shift  # (2, states, rows): what each row allows of its input
        concerns = rows.input.T[:, None] != 0  # (inputs, 1, rows)
        lowest = np.where(concerns, ends[0], -np.inf).max(axis=2, initial=-np.inf)
        highest = np.where(concerns, ends[1], np.inf).min(axis=2, initial=np.inf)
        return (lowest <= highest).all(axis=0) & (not self._has_hard_rows)

    def _solve(self, x: np.ndarray, laws: bool) -> Labels:
        shift = x @ self.D.T
        low, high = self.low - shift, self.high - shift
        excess = np.maximum(low, -high)  # of the unconstrained optimum
        sizes = np.maximum(np.abs(x) @ self._term_sizes.T, excess)
        broken = excess > _TOLERANCE * sizes
        solved = ~broken[:, ~self._steered].any(axis=1)
        rows = np.flatnonzero(solved & broken.any(axis=1))
        u = x @ self.gain.T
        law = np.tile(np.pad(self.gain, ((0, 0), (0, 1))), (len(x), 1, 1)) if laws else None
        if len(rows):
            size = (sizes[rows] * broken[rows]).max(axis=1, keepdims=True)
            w, duals, solved[rows] = self._least_distance(x[rows], low[rows] / size, high[rows] / size)
            u[rows] += size * w @ self.E.T
            if law is not None:
                law[rows] += self._corrections(duals)
        if self._runaway is not None:
            rows = rows[~solved[rows]]
            if self._shortened is not None:  # what cannot be kept for a few steps cannot be kept for all
                rows = rows[self._shortened.solve(x[rows]).solved]
            for row, plan in zip(rows, self._runaway.plans(x[rows]), strict=True):
                if plan is not None and plan.keeps_constraints:
                    solved[row] = True
                    u[row] = plan.law @ np.append(x[row], 1)
                    if law is not None:
                        law[row] = plan.law
        u = u.clip(*self.model.u_bounds)
        u[~solved] = np.nan
        return Labels(x, u, law)

    @cached_property
    def _runaway(self) -> Runaway | None:
        """The solver for a second opinion, if the plant is so unstable that DAQP may need one."""
        if self._is_softened or self.horizon <= self._safe_horizon:
            return None
        return Runaway(self.model, self.horizon)

    @cached_property
    def _shortened(self) -> "Program | None":
        """The same hard constraints, over a horizon on which DAQP can be believed."""
        return Program(self.model, self._safe_horizon, self._soft_weight) if self._has_hard_rows else None

    @cached_property
    def _safe_horizon(self) -> int:
        radius = spectral_radius(self.model.A)
        return max(int(math.log(_SAFE_GROWTH, radius)), 1) if radius > 1 else self.horizon

    def _least_distance(self, x: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, ...]:
        """w, the duals and feasibility. Every solve starts cold, so that none depends on the one before."""
        try:
            import daqp
        except ImportError as error:
            raise ImportError("solving a LinearMPC needs DAQP: install raddt-layer with the extra 'mpc'") from error

        M, low, high = self.M[self._steered], low[:, self._steered], high[:, self._steered]
        lengths = np.linalg.norm(M, axis=1)  # DAQP takes a short row for a row of zeros
        lower = np.ascontiguousarray(low / lengths).clip(-_DAQP_INFINITY, _DAQP_INFINITY)
        upper = np.ascontiguousarray(high / lengths).clip(-_DAQP_INFINITY, _DAQP_INFINITY)
        w = np.zeros((len(x), M.shape[1]))
        duals = np.zeros(low.shape)
        flags = np.zeros(len(x), int)
        cold = np.zeros(len(M), np.intc)
        solver = daqp.Model()
        solver.setup(np.eye(M.shape[1]), w[0].copy(), M / lengths[:, None], lengths, -lengths, cold.copy())
        solver.settings = {"primal_tol": _TOLERANCE}
        for i in range(len(x)):
            solver.update(bupper=upper[i], blower=lower[i], sense=cold)
            w[i], _, flags[i], info = solver.solve()
            duals[i] = info["lam"]
        values = w @ M.T
        solved = (flags > 0) & (np.maximum(low - values, values - high).max(axis=1) < _CHECKED_TOLERANCE)
        for i in np.flatnonzero(~solved & (flags != _INFEASIBLE)).tolist():
            # At the very edge of the feasible set DAQP may cycle, which is no fault. Nor is it on a runaway.
            if self._runaway is None and has_solution(M, low[i] + _CHECKED_TOLERANCE, high[i] - _CHECKED_TOLERANCE):
                raise SolverError(f"DAQP failed at the feasible state {x[i].tolist()}, with the exit flag {flags[i]}")
        w[~solved] = 0
        duals[~solved] = 0
        return w, duals, solved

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


def has_solution(matrix: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
    """Whether low ≤ matrix @ v ≤ high for some v, by an LP. The numbers must be of a size near 1."""
    from scipy.optimize import linprog

    rows = np.vstack([matrix, -matrix])
    limits = np.append(high, -low)
    bounded = np.isfinite(limits)
    infeasible = 2  # linprog's status
    return linprog(np.zeros(matrix.shape[1]), rows[bounded], limits[bounded], bounds=(None, None)).status != infeasible


def _least_distance_form(model: Model, horizon: int, on_step: np.ndarray) -> tuple[np.ndarray, ...]:
    """gain, E, M and D, for the constraints `on_step` @ [x, u] at every step."""
    n, m = model.B.shape
    size = n + m * horizon
    state = np.eye(n, size)  # this and each of `steps` is a linear function of [x, v]
    steps = np.empty((horizon, n + m, size))
    for k in range(horizon):
        steps[k] = np.vstack([state, model.lqr @ state + np.eye(m, size, n + k * m)])
        state = np.hstack([model.A, model.B]) @ steps[k]
    cost = steps.reshape(-1, size).T @ (model.stage @ steps).reshape(-1, size) + state.T @ model.terminal @ state
    on_x, on_v = np.hsplit((on_step @ steps).reshape(-1, size), [n])

    # v = free @ x + root @ w, where the first term is the unconstrained optimum.
    root = solve_triangular(np.linalg.cholesky(cost[n:, n:]), np.eye(size - n), lower=True).T
    free = -root @ (root.T @ cost[n:, :n])
    return model.lqr + free[:m], root[:m], on_v @ root, on_x + on_v @ free


def _largest_over_steps(values: np.ndarray, constraint: np.ndarray) -> np.ndarray:
    """Each row's values, replaced by the largest among the rows of the same constraint."""
    largest = np.zeros_like(values)
    np.maximum.at(largest, constraint, values)
    return largest[constraint]
