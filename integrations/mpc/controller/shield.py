"""The shield: linear rows on the state and the input, and the correction that makes a move keep them.

The rows come from `distill/shield_design.py`, and `verify/proofs/` proves what follows from them. This file and
`templates/shield.c` take the same steps, in torch and in C:

1. A move that keeps all rows stays as it is.
2. Each *sweep* projects the move onto one half-space that sums up the rows that it breaks. That brings it near to the
   nearest move that keeps them.
3. The inputs are clipped *in turn*, each by the rows in which it is the last input. If the earlier inputs' rows say
   what the later inputs can make up for, this finds a move whenever there is one.
4. If a row is still broken, the state is outside the shield's set. The correction is then cut short where it would
   break another row, or break one further than the uncorrected move does.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy.linalg import solve_triangular
from torch import Tensor

from ..problem.guard import Frame, Guard, room
from ..problem.model import Constraints

_GUARD_MARGIN = 0.998  # of the largest radius that the rows admit: room for float32
_ELLIPSOID_ROUNDS = 30
_RIDGE = 1e-6  # keeps the ellipsoid bounded in the directions that no row bounds
_CHUNK = 128  # states whose rows are evaluated at a time, so that the values stay in the cache


@dataclass(frozen=True)
class Shield:
    """low ≤ rows @ [x[states], u] ≤ high. All arrays hold values that float32 holds exactly.

    Attributes:
        states: the indices of the states that the rows read.
        rows: (rows, those states + inputs).
        bounds: (2, rows), low and high, which may be infinite.
        slack: a row that is passed by no more than this counts as kept.
        weights: (inputs,), how much of a sweep's correction each input takes: the square of its scale.
        sweeps: their number.
        in_turn: whether the inputs are then clipped in turn.
    """

    states: tuple[int, ...]
    rows: np.ndarray
    bounds: np.ndarray
    slack: float
    weights: np.ndarray
    sweeps: int
    in_turn: bool

    @property
    def on_inputs(self) -> np.ndarray:
        """(rows, inputs)."""
        return self.rows[:, len(self.states) :]

    @cached_property
    def turns(self) -> np.ndarray:
        """(rows,): the last input in each row, or -1 if it has none."""
        return np.where(self.on_inputs != 0, np.arange(len(self.weights)), -1).max(axis=1)

    @property
    def multiply_adds(self) -> int:
        """In the worst case. Beside sweeps and turns the rows are checked three times, and step 4 reads them twice."""
        return (5 + self.in_turn) * self.rows.size + self.sweeps * (self.rows.size + self.on_inputs.size)

    @property
    def nbytes(self) -> int:
        return np.float32().nbytes * sum(table.size for table in self.tables().values())

    def tables(self) -> dict[str, np.ndarray]:
        tables = {"shield_rows": self.rows, "shield_bounds": self.bounds}
        if self.sweeps:
            tables["shield_weights"] = self.weights
        return tables

    def __call__(self, x: Tensor, u: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """The moves u (..., inputs) at the states x (..., states), corrected within their limits `low` and `high`."""
        (broken,) = torch.nonzero(self.excess(x, u).reshape(-1) > 0, as_tuple=True)
        if len(broken) == 0:
            return u
        x, moves, low, high = (array.reshape(-1, array.shape[-1]) for array in (x, u, low, high))
        corrected = [self._corrected(x[part], moves[part], low[part], high[part]) for part in broken.split(_CHUNK)]
        return moves.index_copy(0, broken, torch.cat(corrected)).reshape(u.shape)

    def excess(self, x: Tensor, u: Tensor) -> Tensor:
        """(...,): the most by which a row is passed, or 0.

        Distillation asks this of every state of every run. NumPy is the faster at it, and most states lie so far
        inside that one product with `_inner_ellipsoid` settles it.
        """
        states = x.numpy(force=True).reshape(-1, x.shape[-1])[:, self.states]
        moves = u.numpy(force=True).reshape(-1, u.shape[-1])
        variables = np.vstack([states.T, moves.T, np.ones(len(moves))])
        worst = np.zeros(len(moves))
        with np.errstate(invalid="ignore", over="ignore"):  # a state that is not finite gives NaN
            is_inside = np.square(self._inner_ellipsoid @ variables).sum(axis=0) < 1
            doubtful = np.flatnonzero(~is_inside)
            for start in range(0, len(doubtful), _CHUNK):
                chunk = doubtful[start : start + _CHUNK]
                worst[chunk] = (self._sides @ variables[:, chunk]).max(axis=0, initial=0)
        return torch.from_numpy(worst).reshape(u.shape[:-1]).to(u.device, u.dtype)

    @cached_property
    def _inner_ellipsoid(self) -> np.ndarray:
        """A matrix: all rows hold where its product with [states, inputs, 1] is shorter than 1.

        With the rows as pole @ v ≤ 1, any M = L Lᵀ has pole @ v ≤ |L⁻¹ pole| |Lᵀ v|. Giving ever more weight in M to
        the poles that stand out makes the ellipsoid nearly the largest.
        """
        size = self.rows.shape[1]
        limits = -self._sides[:, -1:]
        if len(limits) == 0 or limits.min() <= 0 or not self.rows.any():
            return np.eye(1, size + 1, size)  # it is empty
        poles = self._sides[:, :-1] / limits
        weights = np.ones(len(poles))
        for _ in range(_ELLIPSOID_ROUNDS):
            moments = poles.T @ (weights[:, None] * poles)
            diagonal = np.where(moments.diagonal() > 0, moments.diagonal(), 1)
            factor = np.linalg.cholesky(moments + _RIDGE * np.diag(diagonal))
            squares = np.square(solve_triangular(factor, poles.T, lower=True)).sum(axis=0)
            weights = weights * squares
        return np.column_stack([factor.T * np.sqrt(squares.max()), np.zeros(size)])

    @cached_property
    def _sides(self) -> np.ndarray:
        """One row for each finite bound: its product with [states, inputs, 1] is how far the bound is passed."""
        low, high = self.bounds
        sides = np.vstack([np.column_stack([self.rows, -high]), np.column_stack([-self.rows, low])])
        return sides[np.isfinite(sides[:, -1])]

    def constraints(self, n_states: int) -> Constraints:
        """The rows, as constraints on the whole state."""
        now = np.zeros((len(self.rows), n_states))
        now[:, list(self.states)] = self.rows[:, : len(self.states)]
        names = np.full(len(now), "the shield", object)
        return Constraints(now, self.on_inputs, np.zeros_like(now), self.bounds.T, names)

    def _corrected(self, x: Tensor, u: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """Steps 2 to 4, for a batch (batch, size)."""
        from_states = x[:, list(self.states)] @ x.new_tensor(self.rows[:, : len(self.states)].T)
        lowest, highest = x.new_tensor(self.bounds)
        rows = _InputRows(x.new_tensor(self.on_inputs), lowest - from_states, highest - from_states)

        moved = u
        for _ in range(self.sweeps):
            before = moved
            moved = rows.swept(before, low, high, x.new_tensor(self.weights))
            if torch.equal(moved, before):
                break
        if self.in_turn:
            for j in range(u.shape[1]):
                moved = rows.take(self.turns == j).clipped(moved, j).clamp(low, high)

        outside = rows.beyond(moved).abs().amax(-1, keepdim=True) > self.slack
        if outside.any():
            cut_short = u + rows.harmless_share(u, moved, self.slack) * (moved - u)
            moved = torch.where(outside, cut_short.clamp(low, high), moved)
        return torch.where(moved.isfinite().all(-1, keepdim=True), moved, u)


@dataclass(frozen=True)
class _InputRows:
    """The rows at a batch of states: low ≤ matrix @ u ≤ high, with bounds (batch, rows)."""

    matrix: Tensor
    low: Tensor
    high: Tensor

    def take(self, mask: np.ndarray) -> "_InputRows":
        which = torch.from_numpy(np.flatnonzero(mask)).to(self.matrix.device)
        return _InputRows(self.matrix[which], self.low.index_select(1, which), self.high.index_select(1, which))

    def beyond(self, u: Tensor) -> Tensor:
        """(batch, rows): how far each row is above its upper bound, or below its lower one, which is negative."""
        values = u @ self.matrix.T
        return values - values.clamp(self.low, self.high)

    def swept(self, u: Tensor, low: Tensor, high: Tensor, weights: Tensor) -> Tensor:
        """Projected onto the sum of the broken rows, each weighted by its excess. An input at a limit stays there."""
        beyond = self.beyond(u) * self.matrix.any(dim=1)
        slope = beyond @ self.matrix
        is_stuck = torch.where(slope > 0, u <= low, u >= high)
        direction = torch.where(is_stuck, 0, slope * weights)
        descent = (direction * slope).sum(-1, keepdim=True)
        length = beyond.square().sum(-1, keepdim=True) / torch.where(descent > 0, descent, 1)
        return (u - length * direction).clamp(low, high)

    def clipped(self, u: Tensor, j: int) -> Tensor:
        """With input j in the interval that the rows leave it. If they conflict it goes between their two demands."""
        if len(self.matrix) == 0:
            return u
        rest = u[:, :j] @ self.matrix[:, :j].T
        slope = self.matrix[:, j]
        floor = ((torch.where(slope > 0, self.low, self.high) - rest) / slope).amax(-1, keepdim=True)
        ceiling = ((torch.where(slope > 0, self.high, self.low) - rest) / slope).amin(-1, keepdim=True)
        value = u[:, j : j + 1].clamp(torch.minimum(floor, ceiling), torch.maximum(floor, ceiling))
        return torch.cat([u[:, :j], value, u[:, j + 1 :]], dim=1)

    @torch.no_grad()
    def harmless_share(self, start: Tensor, end: Tensor, slack: float) -> Tensor:
        """(batch, 1): how much of the way leaves each row within its bounds, or no further out than at the start."""
        values = start @ self.matrix.T
        change = (end - start) @ self.matrix.T
        space = torch.where(change > 0, self.high - values, values - self.low).clamp(min=0) + slack
        return (space / change.abs()).amin(-1, keepdim=True).clamp(max=1)


def guard_within(shield: Shield | None, guard: Guard | None, frame: Frame) -> Guard | None:
    """The guard, shrunk if need be so that the shield never corrects its law. None if that leaves nothing of it."""
    if shield is None or guard is None:
        return guard
    shielded = frame.reordered(replace(frame.model, rows=shield.constraints(len(frame.order))))
    no_error = np.zeros(len(guard.gain))
    radius = room(shielded, guard.gain[:, frame.order], guard.shape[:, frame.order], no_error)
    scale = min(_GUARD_MARGIN * radius, 1)
    return guard._replace(shape=guard.shape / scale) if scale > 0 else None
