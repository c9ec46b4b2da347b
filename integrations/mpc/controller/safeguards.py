"""What a controller puts around its trees: the LQR guard, the limits of the input, the shield and the domain.

The C computes in float32, so every number here is rounded to float32, in the direction that keeps its promise.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raddt_layer.export.c.writer import Packed, nbytes, packed

from ..loop.design import snapped
from ..loop.loop import NO_SAFE_MOVE, NOT_FINITE, OUTSIDE_DOMAIN
from ..problem.guard import Guard
from ..problem.model import Model
from .shield import Shield, like

_LARGEST = float(np.finfo(np.float32).max)
_SMALLEST = float(np.finfo(np.float32).smallest_normal)
_EPSILON = float(np.finfo(np.float32).eps)  # twice the largest relative error of one rounding
_OUTWARD = np.array([[-1], [1]])  # the direction in which bounds (2, size) grow
_TRACE = 1e-12  # of the largest term of its row: a smaller one is what rounding has left of a 0
_FROM_DOMAIN = ("domain", "du_bounds")  # never packed, so that the size is known before the domain is


@dataclass(frozen=True, eq=False)
class Safeguards:
    """All arrays but `u_values` hold values that float32 holds exactly. Bounds are (2, size): low and high.

    If the inputs come from a finite set, the trees score each member, and the first best one is played: as it is here,
    and in C as float32 rounds it. There is then no guard, rate limit or shield, since each would leave the set.
    """

    u_bounds: np.ndarray
    domain: np.ndarray  # the box of states that the trees were trained on
    du_bounds: np.ndarray | None = None  # the rate limits, which bound each input's change in one step
    previous_input: int | None = None  # with rate limits, the first of the states that hold the previous input
    guard_gain: np.ndarray | None = None
    guard_shape: np.ndarray | None = None
    shield: Shield | None = None  # corrects the clipped input, so that the plant keeps its constraints
    u_values: np.ndarray | None = None  # (values, inputs): the finite set

    @classmethod
    def around(
        cls, model: Model, guard: Guard | None, domain: np.ndarray, shield: Shield | None = None
    ) -> "Safeguards":
        """The model's limits, rounded so that they still hold, and the domain, rounded so that it loses no state."""
        du_bounds = None
        if model.du_bounds is not None:
            # The C rounds previous + du too, so the rate limits shrink by that error.
            du_bounds = round_inward(model.du_bounds - _OUTWARD * rate_error(model, domain))
        return cls(
            u_bounds=round_inward(model.u_bounds),
            domain=round_inward(domain + _OUTWARD * sum_error(domain)),
            du_bounds=du_bounds,
            previous_input=None if du_bounds is None else model.previous,
            guard_gain=None if guard is None else _without_traces(guard.gain, model.extent),
            guard_shape=None if guard is None else _without_traces(guard.shape, model.extent),
            shield=shield,
            u_values=model.u_values,
        )

    @property
    def guard(self) -> Guard | None:
        return None if self.guard_gain is None else Guard(self.guard_gain, self.guard_shape)

    @property
    def n_values(self) -> int:
        """How many outputs the trees must have in all."""
        return self.u_bounds.shape[1] if self.u_values is None else len(self.u_values)

    def limits(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The lowest and highest inputs (..., inputs) at the states (..., states). The bounds win over a rate limit."""
        low, high = (like(end, x) for end in self.u_bounds)
        if self.previous_input is None or self.du_bounds is None:
            return low.expand(*x.shape[:-1], -1), high.expand(*x.shape[:-1], -1)
        previous = x[..., self.previous_input : self.previous_input + len(low)]
        down, up = (like(end, x) for end in self.du_bounds)
        return (previous + down).clamp(low, high), (previous + up).clamp(low, high)

    def __call__(self, x: Tensor, values: Tensor) -> Tensor:
        """The inputs, given the trees' `values` (..., values): in the guard the LQR's, then clipped and shielded.

        Of a finite set it is the member with the first best score, or NaN if a score is not finite.
        """
        if self.u_values is not None:
            played = like(self.u_values, x)[values.argmax(dim=-1)]
            return torch.where(values.isfinite().all(dim=-1, keepdim=True), played, torch.nan)
        if self.guard is not None:
            guard = Guard(*(like(matrix, x) for matrix in self.guard))
            values = torch.where(guard.holds(x.detach()).unsqueeze(-1), x @ guard.gain.T, values)
        low, high = self.limits(x)
        u = values.clamp(low, high)
        return u if self.shield is None else self.shield(x, u, low, high)

    def wrap(self, feedback: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
        """Any `feedback` from states (rows, states) to inputs (rows, inputs), in the place of the trees."""

        def law(x: np.ndarray) -> np.ndarray:
            values = np.nan_to_num(feedback(x), nan=0, posinf=0, neginf=0)  # as the C does after an overflow
            if self.u_values is not None:
                return snapped(values, self.u_values)
            return self(torch.tensor(x, dtype=torch.float64), torch.tensor(values, dtype=torch.float64)).numpy()

        return law

    def status(self, x: np.ndarray, u: np.ndarray | None = None) -> np.ndarray:
        """(...,): the C's status at the states (..., states), given the law's inputs there.

        Without `u` the shield starts from the input 0. Only a look-ahead can then differ, as sweeps may miss a move.
        """
        low, high = self.domain
        status = np.where(((x < low) | (x > high)).any(axis=-1), OUTSIDE_DOMAIN, 0)
        if self.shield is not None:
            states = torch.tensor(np.array(x, np.float64))
            no_input = states.new_zeros((*x.shape[:-1], self.u_bounds.shape[1]))
            moves = self(states, no_input) if u is None else torch.tensor(np.array(u, np.float64))
            is_kept = self.shield.excess(states, moves).numpy() <= self.shield.slack
            status = np.where(is_kept, status, NO_SAFE_MOVE)
        return np.where(np.isfinite(x).all(axis=-1), status, NOT_FINITE)

    def share_held(self, x: np.ndarray) -> float:
        """The share of the states (rows, states) that are in the shield's set."""
        return float(np.mean(self.status(x) != NO_SAFE_MOVE))

    def tables(self) -> dict[str, np.ndarray | Packed]:
        """The arrays by name, as the C has them: in float32, with its largest number for no bound."""
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        if self.u_values is not None:
            del arrays["u_bounds"]  # nothing is clipped
        if self.shield is not None:
            arrays |= self.shield.tables()
        tables = {name: array.clip(-_LARGEST, _LARGEST).astype(np.float32) for name, array in arrays.items()}
        return tables | packed({name: table for name, table in tables.items() if name not in _FROM_DOMAIN})

    @property
    def nbytes(self) -> int:
        return nbytes(self.tables())


def round_to_float32(array: np.ndarray) -> np.ndarray:
    """The nearest float32 values, held in float64. Subnormal numbers become 0, as some chips make them anyway."""
    normal = np.where(np.abs(array) < _SMALLEST, 0, array)
    return normal.astype(np.float32).astype(np.float64)


def _without_traces(matrix: np.ndarray, extent: np.ndarray) -> np.ndarray:
    """Rounded to float32, with true zeros, which pack well. Its rows multiply states of the size `extent`."""
    terms = np.abs(matrix) * extent
    return round_to_float32(np.where(terms < _TRACE * terms.max(axis=1, keepdims=True), 0, matrix))


def round_inward(bounds: np.ndarray) -> np.ndarray:
    """Bounds (2, size) rounded to float32 without growing. A pair with no float32 between goes to the nearest."""
    nearest = bounds.astype(np.float32)
    low, high = nearest
    low = np.where(low < bounds[0], np.nextafter(low, np.float32(np.inf)), low)
    high = np.where(high > bounds[1], np.nextafter(high, np.float32(-np.inf)), high)
    return np.where(low <= high, [low, high], nearest).astype(np.float64)


def sum_error(bounds: np.ndarray) -> np.ndarray:
    """(size,): twice the most by which float32 rounds a result that lies within the bounds (2, size)."""
    return _EPSILON * np.abs(bounds).max(axis=0)


def rate_error(model: Model, domain: np.ndarray) -> np.ndarray:
    """(2, inputs): the `sum_error` of previous input + rate limit, for the lower and for the upper limit.

    The previous input lies in the domain, and a sum beyond the input's bounds is clipped, so its error is lost.
    """
    assert model.du_bounds is not None
    n_inputs = model.u_bounds.shape[1]
    previous = domain[:, model.previous : model.previous + n_inputs]
    return np.stack([sum_error((previous + limit).clip(*model.u_bounds)) for limit in model.du_bounds])
