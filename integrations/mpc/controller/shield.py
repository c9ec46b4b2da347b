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
from torch.nn.functional import linear, pad

from raddt_layer.export.c.writer import nbytes, packed

from ..problem.guard import Frame, Guard, room
from ..problem.model import Constraints

_GUARD_MARGIN = 0.998  # of the largest radius that the rows admit: room for float32
_ELLIPSOID_ROUNDS = 30
_RIDGE = 1e-6  # keeps the ellipsoid bounded in the directions that no row bounds
_CHUNK = 2**17  # values of sides that are computed at a time, so that they stay in the cache


@dataclass(frozen=True, eq=False)
class Shield:
    """low ≤ rows @ [x[states], u] ≤ high. All arrays hold values that float32 holds exactly.

    The rows act on the *variables* v = [those states, inputs].
    """

    states: tuple[int, ...]  # the indices of those that the rows read
    rows: np.ndarray  # (rows, variables)
    bounds: np.ndarray  # (2, rows): low and high, which may be infinite
    slack: float  # a row that is passed by no more than this counts as kept
    weights: np.ndarray  # (inputs,): how much of a sweep's correction each takes, which is the square of its scale
    sweeps: int
    in_turn: bool  # whether the inputs are then clipped in turn

    @property
    def on_inputs(self) -> np.ndarray:
        """(rows, inputs)."""
        return self.rows[:, len(self.states) :]

    @property
    def multiply_adds(self) -> int:
        """In the worst case. Beside sweeps and turns the rows are checked three times, and step 4 reads them twice."""
        return (5 + self.in_turn) * self.rows.size + self.sweeps * (self.rows.size + self.on_inputs.size)

    @property
    def nbytes(self) -> int:
        return nbytes(packed({name: table.astype(np.float32) for name, table in self.tables().items()}))

    def tables(self) -> dict[str, np.ndarray]:
        tables = {"shield_rows": self.rows, "shield_bounds": self.bounds}
        if self.sweeps:
            tables["shield_weights"] = self.weights
        return tables

    def __call__(self, x: Tensor, u: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """The moves u (..., inputs) at the states x (..., states), corrected within their limits `low` and `high`."""
        if u.ndim != 2:
            return self(*(array.reshape(-1, array.shape[-1]) for array in (x, u, low, high))).reshape(u.shape)
        (broken,) = torch.nonzero(self.excess(x, u) > 0, as_tuple=True)
        if len(broken) == 0:
            return u
        parts = ([array.index_select(0, part) for array in (x, u, low, high)] for part in broken.split(self._chunk))
        return u.index_copy(0, broken, torch.cat([self._corrected(*part) for part in parts]))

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
            for start in range(0, len(doubtful), self._chunk):
                chunk = doubtful[start : start + self._chunk]
                worst[chunk] = (self._sides @ variables[:, chunk]).max(axis=0, initial=0)
        return torch.from_numpy(worst).reshape(u.shape[:-1]).to(u.device, u.dtype)

    @property
    def _chunk(self) -> int:
        """The number of states that are taken at a time."""
        return max(_CHUNK // (2 * len(self.rows) + 1), 1)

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

    @cached_property
    def _limits_in_turn(self) -> dict[int, list[np.ndarray]]:
        """By an input's place in v: the floors and the ceilings, affine in v, of the rows in which it is the last."""
        limits = {}
        turns = np.where(self.on_inputs != 0, np.arange(len(self.weights)), -1).max(axis=1)  # -1 if a row has no input
        for j in np.unique(turns[turns >= 0]).tolist() if self.in_turn else ():
            rows, bounds, place = self.rows[turns == j], self.bounds[:, turns == j], len(self.states) + j
            rest = -rows / rows[:, [place]]
            rest[:, place] = 0
            limits[place] = [np.column_stack([rest, end]) for end in np.sort(bounds / rows[:, place], axis=0)]
        return limits

    def _corrected(self, x: Tensor, u: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """Steps 2 to 4, for a batch. With gradients each operator costs about the same, whatever its size."""
        n_read = len(self.states)
        read = x.index_select(1, torch.tensor(self.states, dtype=torch.int64, device=x.device))
        start = v = torch.cat([read, u], dim=1)
        low, high = pad(low, (n_read, 0), value=-torch.inf), pad(high, (n_read, 0), value=torch.inf)
        if self.sweeps:
            v = self._swept(v, low, high)
        for place, (floors, ceilings) in self._limits_in_turn.items():
            floor = _affine(floors, v).max(dim=1, keepdim=True).values
            ceiling = _affine(ceilings, v).min(dim=1, keepdim=True).values
            own = v.narrow(1, place, 1)
            middle = torch.cat([floor, own, ceiling], dim=1).median(dim=1, keepdim=True).values  # also if they conflict
            if not torch.equal(middle, own):  # or the backward pass is spared this turn
                v = v.slice_scatter(middle, 1, place, place + 1).clamp(low, high)

        is_outside = _affine(self._sides, v.detach()).amax(dim=1, keepdim=True) > self.slack
        if is_outside.any():
            cut_short = start + self._harmless_share(start.detach(), v.detach()) * (v - start)
            v = torch.where(is_outside, cut_short.clamp(low, high), v)
        moved = v[:, n_read:]
        return torch.where(moved.isfinite().all(dim=1, keepdim=True), moved, u)

    def _swept(self, v: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """Each sweep projects onto the sum of the broken sides, weighted by excess. An input at a limit stays there."""
        steered = self._sides[self._sides[:, len(self.states) : -1].any(axis=1)]  # those that hold an input
        normals, offsets = like(steered[:, :-1].copy(), v), like(steered[:, -1].copy(), v)
        weights = like(np.append(np.zeros(len(self.states)), self.weights), v)
        for _ in range(self.sweeps):
            beyond = linear(v, normals, offsets).relu()
            slope = beyond @ normals
            direction = slope * (weights * torch.where(slope > 0, v > low, v < high))
            descent = (direction * slope).sum(dim=1, keepdim=True)
            length = (beyond * beyond).sum(dim=1, keepdim=True) / (descent + (descent == 0))
            before, v = v, torch.addcmul(v, length, direction, value=-1).clamp(low, high)
            if torch.equal(v, before):
                break
        return v

    def _harmless_share(self, start: Tensor, end: Tensor) -> Tensor:
        """(batch, 1): how much of the way leaves each row within its bounds, or no further out than at the start."""
        change = (end - start) @ like(self._sides[:, :-1].T, start)
        space = self.slack - _affine(self._sides, start).clamp(max=0)
        return torch.where(change > space, space / change, 1).amin(dim=1, keepdim=True)


def like(array: np.ndarray, tensor: Tensor) -> Tensor:
    """The array in the tensor's dtype and on its device. In float64 on the CPU, as in rollouts, nothing is copied."""
    return torch.from_numpy(array).to(tensor)


def _affine(functions: np.ndarray, v: Tensor) -> Tensor:
    """(batch, functions): the products of the functions with [v, 1]."""
    return torch.addmm(like(functions[:, -1], v), v, like(functions[:, :-1].T, v))


def guard_within(shield: Shield | None, guard: Guard | None, frame: Frame) -> Guard | None:
    """The guard, shrunk if need be so that the shield never corrects its law. None if that leaves nothing of it."""
    if shield is None or guard is None:
        return guard
    shielded = frame.reordered(replace(frame.model, rows=shield.constraints(len(frame.order))))
    no_error = np.zeros(len(guard.gain))
    radius = room(shielded, guard.gain[:, frame.order], guard.shape[:, frame.order], no_error)
    scale = min(_GUARD_MARGIN * radius, 1)
    return guard._replace(shape=guard.shape / scale) if scale > 0 else None
