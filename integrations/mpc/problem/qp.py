"""The MPC's quadratic program: its exact moves at many states, and the affine law that holds around each.

The inputs of each step are written as u = lqr @ x + v, so that the predictions stay bounded even for an unstable plant.
The cost is then a quadratic in the initial state x and in the v of all steps. Completing the square, with a
triangular factor of the Hessian, leaves the *least-distance problem*

    minimise |w|²  subject to  low ≤ M w + D x ≤ high,    with the first move u = gain @ x + E w.

Beyond a control horizon the input is held instead, so those steps have no v.

w = 0 is the optimum without constraints, and |w|² is what keeping them adds to the cost. A soft constraint adds a
*slack* to w: an entry that moves the constraint's value back within its bounds, at the cost of its square.

A state then takes up to three steps:

1. If w = 0 keeps the constraints, it is the optimum, and no solver is needed.
2. Otherwise DAQP finds w, or says that there is none.
3. For a very unstable plant that "none" may be due to rounding, so `RunawaySolver` gives a second opinion.

The solver's tolerances are absolute, so it must never see the user's units. |w|² is a cost, whatever the units of
states and inputs. Each constraint is divided by how far a unit of w can move it, which makes it the root of a cost too.
And each state's problem is divided by the size of the terms that it has to correct. The bounds play no part in this,
so one that is never reached changes nothing.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from .. import polytopes
from .lqr import spectral_radius
from .model import Model
from .runaway import RunawaySolver

_UNSTEERED = 1e-10  # of the most that inputs can move a constraint at any step: less is rounding
_SAFE_GROWTH = 1e3  # of an unstable mode over the horizon, up to which DAQP's "infeasible" can be believed
_BLOCK = 4096  # states that are solved at a time, which bounds the memory


class Labels(NamedTuple):
    """The exact controller's moves at some states."""

    x: np.ndarray  # (rows, states)
    u: np.ndarray  # (rows, inputs): NaN where there is no solution
    law: np.ndarray | None  # (rows, inputs, states + 1): u = law @ [x, 1] around each state

    @property
    def solved(self) -> np.ndarray:
        """(rows,) of bool."""
        return ~np.isnan(self.u[:, 0])

    def take(self, rows: np.ndarray | slice) -> "Labels":
        return Labels(self.x[rows], self.u[rows], None if self.law is None else self.law[rows])

    @staticmethod
    def join(parts: "list[Labels]") -> "Labels":
        """The rows of all parts. Either all of them have laws, or none has."""
        laws = [part.law for part in parts if part.law is not None]
        return Labels(
            x=np.concatenate([part.x for part in parts]),
            u=np.concatenate([part.u for part in parts]),
            law=np.concatenate(laws) if laws else None,
        )


class Program:
    """The quadratic program of a model and a horizon. Its constraints are hard, unless one of the weights is given.

    Args:
        soft_weight: the cost of each squared violation of a constraint on states alone.
        peak_weights: for each row of `model.rows`, the cost of its squared violation, where only the dearest of all
            violations of constraints on states alone is charged.

    Attributes:
        gain, E, M, D, low, high: as at the top of this module, with each constraint scaled as it says.
    """

    def __init__(
        self, model: Model, horizon: int, soft_weight: float | None = None, peak_weights: np.ndarray | None = None
    ) -> None:
        self.model, self.horizon, self._soft_weight = model, horizon, soft_weight
        self._has_hard_rows = bool((~model.rows.on_states_alone | (soft_weight is None)).any())
        growth = spectral_radius(model.A)
        is_safe = growth <= 1 or peak_weights is not None
        self._safe_horizon = horizon if is_safe else max(int(math.log(_SAFE_GROWTH, growth)), 1)

        self.gain, self.E, M, D, constraint = _condensed(model, horizon)
        rows = model.all_rows().take(constraint)
        bounds, soft = rows.bounds, rows.on_states_alone
        if soft_weight is not None:  # a slack may have either sign, so one serves both bounds of its row
            M = np.hstack([M, np.eye(len(M))[:, soft] / soft_weight**0.5])
            self.E = np.pad(self.E, ((0, 0), (0, soft.sum())))
        elif peak_weights is not None:
            # One slack pushes down on the upper bounds, and up on the lower ones, for which the rows come again.
            slack = np.zeros((len(M), 1))
            slack[soft, 0] = np.tile(peak_weights[model.rows.on_states_alone], horizon) ** -0.5
            M = np.block([[M, -slack], [M[soft], slack[soft]]])
            D, constraint, bounds = (np.concatenate([array, array[soft]]) for array in (D, constraint, bounds))
            bounds[np.flatnonzero(soft), 0] = -np.inf
            bounds[len(soft) :, 1] = np.inf
            self.E = np.pad(self.E, ((0, 0), (0, 1)))

        # A row's leverage is how far a unit of w can move it.
        leverage = np.linalg.norm(M, axis=1)
        most_leverage = _largest_over_steps(leverage, constraint)
        unit = np.where(most_leverage > 0, most_leverage, 1)[:, None]
        self.M, self.D = M / unit, D / unit
        self.low, self.high = (bounds / unit).T

        # A row that no input can influence yet, such as a position one step ahead, is checked and not solved.
        self._steered = leverage > _UNSTEERED * most_leverage
        self._term_sizes = _largest_over_steps(np.abs(self.D), constraint)  # (rows, states)

    def solve(self, x: np.ndarray, laws: bool = False) -> Labels:
        """The first moves at finite states (rows, states), and with `laws` the local laws too."""
        starts = range(0, max(len(x), 1), _BLOCK)  # no states still make one block, for the shapes
        return Labels.join([self._solve_block(x[start : start + _BLOCK], laws) for start in starts])

    def has_feasible_state(self) -> bool:
        """Whether the constraints can be kept from any state at all."""
        if _excess_of_zero(self.low, self.high).max(initial=0) == 0:  # from the state 0
            return True
        # An LP over x and w together, scaled so that its rows and its largest excess have the size 1.
        matrix = np.hstack([self.D * self.model.units.state, self.M])
        lengths = np.linalg.norm(matrix, axis=1).clip(1e-100)
        low, high = self.low / lengths, self.high / lengths
        excess = _excess_of_zero(low, high).max()
        return polytopes.has_solution(matrix / lengths[:, None], low / excess, high / excess)

    def surely_feasible(self, x: np.ndarray) -> np.ndarray:
        """(rows,): which of the states (rows, states) are feasible, as far as can be said without a solver.

        If only input bounds and rate limits are hard, it is enough that they allow a first move, which can be held.
        """
        model = self.model
        if self._has_hard_rows or model.du_bounds is None:
            return np.full(len(x), not self._has_hard_rows)
        lowest, highest = x[:, model.previous : model.n_errors] + model.du_bounds[:, None]
        return np.asarray(((lowest <= model.u_bounds[1]) & (highest >= model.u_bounds[0])).all(axis=1))

    def _solve_block(self, x: np.ndarray, laws: bool) -> Labels:
        # Step 1: which constraints does w = 0 break? These arrays are (states at hand, rows of M).
        from_state = x @ self.D.T
        low = self.low - from_state  # the bounds on M w
        high = self.high - from_state
        excess = _excess_of_zero(low, high)
        sizes = np.maximum(np.abs(x) @ self._term_sizes.T, excess)
        broken = excess > polytopes.TOLERANCE * sizes
        beyond_help = broken[:, ~self._steered].any(axis=1)
        law = np.tile(np.pad(self.gain, ((0, 0), (0, 1))), (len(x), 1, 1)) if laws else None
        labels = Labels(x, x @ self.gain.T, law)
        labels.u[beyond_help] = np.nan

        # Step 2: DAQP, with each state's problem divided by the size of its largest broken constraint.
        pending = np.flatnonzero(broken.any(axis=1) & ~beyond_help)
        if len(pending):
            size = np.where(broken[pending], sizes[pending], 0).max(axis=1, keepdims=True)
            M = self.M[self._steered]
            low, high = ((end[pending] / size)[:, self._steered] for end in (low, high))
            found = polytopes.shortest_vectors(M, low, high)
            labels.u[pending] += size * found.w @ self.E.T
            if labels.law is not None:
                labels.law[pending] += self._law_corrections(found.duals)

            # Step 3.
            unsolved = pending[~found.solved]
            labels.u[unsolved] = np.nan
            if self.horizon > self._safe_horizon:
                self._ask_second_opinion(labels, unsolved)
            else:
                _check_answers(found, x[pending], M, low, high)

        return labels._replace(u=labels.u.clip(*self.model.u_bounds))  # rounding must not pass an input bound

    def _law_corrections(self, duals: np.ndarray) -> np.ndarray:
        """(problems, inputs, states + 1): E w as an affine function of x, from the duals (problems, steered rows).

        Around a state the same rows stay *active*, that is on a bound. So w is the shortest solution of
        M w = bound - D x in those rows. With Mᵀ = Q R, that is w = Q R⁻ᵀ (bound - D x). DAQP keeps its active rows
        independent, so R has an inverse. Problems with equally many active rows are done in one batch.
        """
        steered_rows = np.flatnonzero(self._steered)
        n_active = np.count_nonzero(duals, axis=1)
        corrections = np.zeros((len(duals), len(self.E), self.D.shape[1] + 1))
        for count in np.unique(n_active[n_active > 0]):
            in_batch = n_active == count
            batch = duals[in_batch]
            problems, columns = np.nonzero(batch)
            active = steered_rows[columns].reshape(-1, count)  # (problems, count): rows of M
            on_upper_bound = batch[problems, columns].reshape(-1, count) > 0
            bound = np.where(on_upper_bound, self.high[active], self.low[active])
            right_side = np.dstack([-self.D[active], bound])  # bound - D x, as a function of [x, 1]
            Q, R = np.linalg.qr(self.M[active].mT)
            corrections[in_batch] = self.E @ Q @ np.linalg.solve(R.mT, right_side)
        return corrections

    def _ask_second_opinion(self, labels: Labels, unsolved: np.ndarray) -> None:
        """Fill in the labels at those of the indices `unsolved` at which `RunawaySolver` finds a solution after all."""
        if self._has_hard_rows:  # what cannot be kept for a few steps cannot be kept for all
            unsolved = unsolved[self._shortened.solve(labels.x[unsolved]).solved]
        for i, law in zip(unsolved, self._runaway.laws(labels.x[unsolved]), strict=True):
            if law is not None:
                labels.u[i] = law @ np.append(labels.x[i], 1)
                if labels.law is not None:
                    labels.law[i] = law

    @cached_property
    def _runaway(self) -> RunawaySolver:
        return RunawaySolver(self.model, self.horizon)

    @cached_property
    def _shortened(self) -> "Program":
        """The same constraints, over a horizon on which DAQP can be believed."""
        return Program(self.model, self._safe_horizon, self._soft_weight)


def _check_answers(found: polytopes.Shortest, x: np.ndarray, M: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    """DAQP must have solved each problem that clearly has a solution. At the feasible set's very edge it may cycle."""
    for i in np.flatnonzero(~found.solved & (found.exit_flags != polytopes.DAQP_INFEASIBLE)):
        if polytopes.has_solution(M, low[i] + polytopes.CHECKED_TOLERANCE, high[i] - polytopes.CHECKED_TOLERANCE):
            raise polytopes.SolverError(
                f"DAQP failed at the feasible state {x[i].tolist()}, with the exit flag {found.exit_flags[i]}"
            )


def _excess_of_zero(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """How far 0 lies outside each pair of bounds. Negative if it lies inside."""
    return np.maximum(low, -high)


def _largest_over_steps(sizes: np.ndarray, constraint: np.ndarray) -> np.ndarray:
    """Sizes (rows, ...), each replaced by the largest among the rows of the same constraint."""
    largest = np.zeros_like(sizes)
    np.maximum.at(largest, constraint, sizes)
    return largest[constraint]


def _condensed(model: Model, horizon: int) -> tuple[np.ndarray, ...]:
    """gain, E, M and D without slacks, and for each of their rows its index into `Model.all_rows`."""
    n, m = model.B.shape
    steps, final_state = model.predictions(horizon, model.lqr)

    # The cost is |on_x x + on_v v|². Its Hessian is never formed, since that would square the growth of an unstable
    # plant under a held input.
    on_x, on_v = np.hsplit(model.residuals(steps, final_state), [n])
    n_planned = on_v.shape[1]
    factor, coupling = np.hsplit(np.linalg.qr(np.hstack([on_v, on_x]), mode="r")[:n_planned], [n_planned])

    # Substitute v = optimum @ x + from_w @ w, which makes the cost |w|² plus a term in x alone.
    from_w = solve_triangular(factor, np.eye(n_planned))
    optimum = -from_w @ coupling

    rows = model.all_rows()
    needed = np.ones((horizon, len(rows.names)), bool)
    needed[model.planned_moves(horizon) :, : len(model.input_rows().names)] = False  # a held input keeps its limits
    on_x, on_v = np.hsplit((np.hstack(model.on_step(rows)) @ steps)[needed], [n])
    return model.lqr + optimum[:m], from_w[:m], on_v @ from_w, on_x + on_v @ optimum, np.nonzero(needed)[1]
