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

from .. import solvers
from .lqr import spectral_radius, square_root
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
        self.model = model
        self.horizon = horizon
        self._soft_weight = soft_weight
        self._charges_peak = peak_weights is not None

        problem = _with_hard_constraints(model, horizon)
        if soft_weight is not None:
            problem = _with_slack_for_each_row(problem, soft_weight)
        elif peak_weights is not None:
            weights = np.tile(peak_weights[model.rows.on_states_alone], horizon)
            problem = _with_one_shared_slack(problem, weights)
        self.gain = problem.gain
        self.E = problem.E

        # A row's leverage is how far a unit of w can move it.
        leverage = np.linalg.norm(problem.M, axis=1)
        most_leverage = problem.largest_over_steps(leverage)
        unit = np.where(most_leverage > 0, most_leverage, 1)[:, None]
        self.M = problem.M / unit
        self.D = problem.D / unit
        self.low, self.high = (problem.bounds / unit).T

        # A row that no input can influence yet, such as a position one step ahead, is checked and not solved.
        self._steered = leverage > _UNSTEERED * most_leverage
        self._term_sizes = problem.largest_over_steps(np.abs(self.D))  # (rows, states)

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
        low = self.low / lengths
        high = self.high / lengths
        excess = _excess_of_zero(low, high).max()
        return solvers.has_solution(matrix / lengths[:, None], low / excess, high / excess)

    def surely_feasible(self, x: np.ndarray) -> np.ndarray:
        """(rows,): which of the states (rows, states) are feasible, as far as can be said without a solver.

        If only input bounds and rate limits are hard, it is enough that they allow a first move, which can be held.
        """
        if self._has_hard_rows:
            return np.zeros(len(x), bool)
        limits = self.model.input_rows()
        low, high = limits.bounds.T[:, None] - x @ limits.now.T  # each (rows, limits): what a limit allows of its input
        applies = limits.input.T[:, None] != 0  # (inputs, 1, limits)
        lowest = np.where(applies, low, -np.inf).max(axis=2, initial=-np.inf)
        highest = np.where(applies, high, np.inf).min(axis=2, initial=np.inf)
        return (lowest <= highest).all(axis=0)

    def _solve_block(self, x: np.ndarray, laws: bool) -> Labels:
        # Step 1: which constraints does w = 0 break? These arrays are (states at hand, rows of M).
        from_state = x @ self.D.T
        low = self.low - from_state  # the bounds on M w
        high = self.high - from_state
        excess = _excess_of_zero(low, high)
        sizes = np.maximum(np.abs(x) @ self._term_sizes.T, excess)
        broken = excess > solvers.TOLERANCE * sizes
        beyond_help = broken[:, ~self._steered].any(axis=1)
        labels = self._unconstrained(x, laws)
        labels.u[beyond_help] = np.nan

        # Step 2: DAQP, with each state's problem divided by the size of its largest broken constraint.
        pending = np.flatnonzero(broken.any(axis=1) & ~beyond_help)
        if len(pending):
            size = np.where(broken[pending], sizes[pending], 0).max(axis=1, keepdims=True)
            found = self._shortest_w(x[pending], low[pending] / size, high[pending] / size)
            labels.u[pending] += size * found.w @ self.E.T
            if labels.law is not None:
                labels.law[pending] += self._law_corrections(found.duals)

            # Step 3.
            unsolved = pending[~found.solved]
            labels.u[unsolved] = np.nan
            self._ask_second_opinion(labels, unsolved)

        return labels._replace(u=labels.u.clip(*self.model.u_bounds))  # rounding must not pass an input bound

    def _unconstrained(self, x: np.ndarray, laws: bool) -> Labels:
        """The moves and laws for w = 0."""
        if not laws:
            return Labels(x, x @ self.gain.T, None)
        law_without_offset = np.pad(self.gain, ((0, 0), (0, 1)))
        return Labels(x, x @ self.gain.T, np.tile(law_without_offset, (len(x), 1, 1)))

    def _shortest_w(self, x: np.ndarray, low: np.ndarray, high: np.ndarray) -> solvers.Shortest:
        """DAQP's answers for the steered rows. Its failure is an error, unless a second opinion follows."""
        M = self.M[self._steered]
        low = low[:, self._steered]
        high = high[:, self._steered]
        found = solvers.shortest_vectors(M, low, high)
        if self._runaway is None:
            failed = solvers.first_failure(found, M, low, high)
            if failed is not None:
                raise solvers.SolverError(
                    f"DAQP failed at the feasible state {x[failed].tolist()}, "
                    f"with the exit flag {found.exit_flags[failed]}"
                )
        return found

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
        if self._runaway is None:
            return
        if self._shortened is not None:  # what cannot be kept for a few steps cannot be kept for all
            unsolved = unsolved[self._shortened.solve(labels.x[unsolved]).solved]
        for i, plan in zip(unsolved, self._runaway.plans(labels.x[unsolved]), strict=True):
            if plan is None or not plan.keeps_constraints:
                continue
            labels.u[i] = plan.law @ np.append(labels.x[i], 1)
            if labels.law is not None:
                labels.law[i] = plan.law

    @property
    def _has_hard_rows(self) -> bool:
        """Whether any of `model.rows` is not made soft by `soft_weight`."""
        rows = self.model.rows
        if self._soft_weight is None:
            return len(rows.names) > 0
        return not rows.on_states_alone.all()

    @cached_property
    def _runaway(self) -> RunawaySolver | None:
        """The solver for a second opinion, if the plant is so unstable that DAQP may need one."""
        if self._charges_peak or self.horizon <= self._safe_horizon:
            return None
        return RunawaySolver(self.model, self.horizon)

    @cached_property
    def _shortened(self) -> "Program | None":
        """The same hard constraints, over a horizon on which DAQP can be believed."""
        if not self._has_hard_rows:
            return None
        return Program(self.model, self._safe_horizon, self._soft_weight)

    @cached_property
    def _safe_horizon(self) -> int:
        """The steps in which the plant, left alone, grows by `_SAFE_GROWTH`."""
        growth_per_step = spectral_radius(self.model.A)
        if growth_per_step <= 1:
            return self.horizon
        return max(int(math.log(_SAFE_GROWTH, growth_per_step)), 1)


def _excess_of_zero(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """How far 0 lies outside each pair of bounds. Negative if it lies inside."""
    return np.maximum(low, -high)


class _LeastDistance(NamedTuple):
    """The least-distance problem. Each row is one of `Model.all_rows` at one step of the horizon."""

    gain: np.ndarray  # (inputs, states)
    E: np.ndarray  # (inputs, entries of w)
    M: np.ndarray  # (rows, entries of w)
    D: np.ndarray  # (rows, states)
    bounds: np.ndarray  # (rows, 2): low and high
    constraint: np.ndarray  # (rows,): the index into `Model.all_rows`
    on_states_alone: np.ndarray  # (rows,) of bool: the rows that can be made soft

    def largest_over_steps(self, sizes: np.ndarray) -> np.ndarray:
        """Sizes (rows, ...), each replaced by the largest among the rows of the same constraint."""
        largest = np.zeros_like(sizes)
        np.maximum.at(largest, self.constraint, sizes)
        return largest[self.constraint]


def _with_hard_constraints(model: Model, horizon: int) -> _LeastDistance:
    """The MPC of this model, in which w has one entry for each input and planned move."""
    n, m = model.B.shape
    steps, final_state = model.predictions(horizon, model.lqr)
    n_variables = final_state.shape[1]

    # The cost is |on_x x + on_v v|². Its Hessian is never formed, since that would square the growth of an unstable
    # plant under a held input.
    stage_residuals = (square_root(model.stage) @ steps).reshape(-1, n_variables)
    on_x, on_v = np.hsplit(np.vstack([stage_residuals, square_root(model.terminal) @ final_state]), [n])
    n_planned = on_v.shape[1]
    factor, coupling = np.hsplit(np.linalg.qr(np.hstack([on_v, on_x]), mode="r")[:n_planned], [n_planned])

    # Substitute v = optimum @ x + from_w @ w, which makes the cost |w|² plus a term in x alone.
    from_w = solve_triangular(factor, np.eye(n_planned))
    optimum = -from_w @ coupling

    rows = model.all_rows()
    needed = np.ones((horizon, len(rows.names)), bool)
    needed[model.planned_moves(horizon) :, : len(model.input_rows().names)] = False  # a held input keeps its limits
    constraint = np.nonzero(needed)[1]
    on_x, on_v = np.hsplit((np.hstack(model.on_step(rows)) @ steps)[needed], [n])
    return _LeastDistance(
        gain=model.lqr + optimum[:m],
        E=from_w[:m],
        M=on_v @ from_w,
        D=on_x + on_v @ optimum,
        bounds=rows.bounds[constraint],
        constraint=constraint,
        on_states_alone=rows.on_states_alone[constraint],
    )


def _with_slack_for_each_row(problem: _LeastDistance, weight: float) -> _LeastDistance:
    """Each violation of a constraint on states alone costs its square times `weight`.

    A slack may have either sign, so one serves both bounds of its row.
    """
    slacks = np.eye(len(problem.M))[:, problem.on_states_alone] / weight**0.5
    return problem._replace(M=np.hstack([problem.M, slacks]), E=_with_zero_columns(problem.E, slacks.shape[1]))


def _with_one_shared_slack(problem: _LeastDistance, weights: np.ndarray) -> _LeastDistance:
    """Of all violations of constraints on states alone, only the dearest is charged.

    `weights` gives the cost of a squared violation for each row on states alone. The one slack has to push down on
    upper bounds and up on lower ones. So these rows keep their upper bounds, and are appended again for the lower.
    """
    soft = problem.on_states_alone
    slack = np.zeros((len(soft), 1))
    slack[soft, 0] = weights**-0.5

    upper_sides = problem.bounds.copy()
    upper_sides[soft, 0] = -np.inf
    lower_sides = problem.bounds[soft]
    lower_sides[:, 1] = np.inf
    return _LeastDistance(
        gain=problem.gain,
        E=_with_zero_columns(problem.E, 1),
        M=np.block([[problem.M, -slack], [problem.M[soft], slack[soft]]]),
        D=np.vstack([problem.D, problem.D[soft]]),
        bounds=np.vstack([upper_sides, lower_sides]),
        constraint=np.append(problem.constraint, problem.constraint[soft]),
        on_states_alone=np.append(soft, soft[soft]),
    )


def _with_zero_columns(matrix: np.ndarray, count: int) -> np.ndarray:
    return np.pad(matrix, ((0, 0), (0, count)))
