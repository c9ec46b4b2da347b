"""Short closed-loop runs in torch, whose cost has a gradient by the law.

The plant and the cost are NumPy functions, which may be the user's. Their derivatives are finite differences.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..problem.formulation import Formulation
from ..problem.guard import Guard
from ..verify.runs import passed_by

TorchLaw = Callable[[Tensor], Tensor]  # from states (runs, states) to inputs or values, in float64

_DIFFERENCE = 1e-6  # of a state's half-width or an input's range: the step of the finite differences
_BLOWN_UP = 10  # times a state's usual size
# Of a bound's scale: a run ends so far beyond it. Later on it may run away, and to act earlier would then seem to harm.
_FAR_BEYOND = 0.1
# The most by which a run's loss, which is of the order 1, may seem to change over a half-width of its state. Near a
# jump of the law, the true slope explodes and says nothing. The few runs that pass a bound must be heard all the same.
_LARGEST_PULL = 5.0
_LARGEST_VIOLATING_PULL = 100.0


class Starts(NamedTuple):
    """Where runs begin, and how far the exact controller passes each finite bound from there, over its scale."""

    x: np.ndarray  # (runs, states)
    allowed: np.ndarray  # (runs, bounds)

    @classmethod
    def unexcused(cls, x: np.ndarray, formulation: Formulation) -> "Starts":
        """From which no bound may be passed."""
        return cls(x, np.zeros((len(x), np.isfinite(formulation.model.rows.bounds).sum())))

    def take(self, which: np.ndarray | slice) -> "Starts":
        return Starts(self.x[which], self.allowed[which])

    def draw(self, count: int, rng: np.random.Generator) -> "Starts":
        return self.take(rng.integers(len(self.x), size=count) if len(self.x) else slice(0))

    def join(self, *others: "Starts") -> "Starts":
        return Starts(*(np.vstack(column) for column in zip(self, *others, strict=True)))


class Scores(NamedTuple):
    """One entry for each run."""

    cost: Tensor
    overshoot: Tensor  # the most by which it passes a bound farther than it is allowed to, or 0
    end: np.ndarray  # its last state
    has_lasted: np.ndarray  # it has neither blown up nor passed a bound by far
    steps: int


class Rollout:
    """Runs a law. With a `guard`, a run is also charged what that linear law would still cost at its end."""

    def __init__(self, formulation: Formulation, guard: Guard | None) -> None:
        self._formulation, self._guard = formulation, guard
        self._half_width = torch.tensor(formulation.half_width)
        n_states, n_moving = formulation.n_states, formulation.model.n_errors
        sizes = _DIFFERENCE * np.append(formulation.half_width, formulation.input_range)
        self._varied = np.r_[:n_moving, n_states : len(sizes)]  # the references do not depend on the law
        self._sizes = sizes[self._varied]
        input_middle = np.nan_to_num(formulation.model.u_bounds / 2).sum(axis=0)
        self._middle = np.append(formulation.center, input_middle)

    def run(
        self, law: TorchLaw, starts: Starts, steps: int, push: Tensor | None = None, first: Tensor | None = None
    ) -> Scores:
        """From each of the `starts`. A run that is lost stays where it was, and costs no more.

        Args:
            push: (runs, inputs), a constant disturbance of the plant's input, to first order.
            first: (runs, inputs), the first moves, in place of the law's.
        """
        x = torch.from_numpy(starts.x)
        n_states = x.shape[1]
        cost = overshoot = x.new_zeros(len(x))
        is_live = torch.ones(len(x), dtype=torch.bool)
        shift = None if push is None else torch.cat([torch.zeros_like(x), push], dim=1)

        def limited(gradient: Tensor) -> Tensor:
            length = (gradient * self._half_width).norm(dim=1, keepdim=True)
            limit = torch.where(overshoot[:, None] > 0, _LARGEST_VIOLATING_PULL, _LARGEST_PULL) / len(length)
            return torch.where(length > limit, gradient * (limit / length), gradient)

        for step in range(steps):
            u = law(x) if step or first is None else first
            results = self._linearised(lambda rows: self._step(rows, starts.allowed), torch.cat([x, u], dim=1), shift)
            after, stage_cost, passed, is_sane = results.split([n_states, 1, 1, 1], dim=1)
            is_live = is_live & (is_sane[:, 0] > 0.5)
            cost = cost + is_live * stage_cost[:, 0]
            overshoot = torch.maximum(overshoot, is_live * passed[:, 0])
            is_live = is_live & (passed[:, 0] < _FAR_BEYOND)
            x = torch.where(is_live[:, None], after, x.detach())
            if x.requires_grad:
                x.register_hook(limited)
        if self._guard is not None:
            cost = cost + self._linearised(self._remaining_cost, torch.cat([x, u], dim=1), None)[:, 0]
        return Scores(cost, overshoot, x.detach().numpy(), is_live.numpy(), steps)

    def _step(self, rows: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        """From [state, input] to [next state, cost, overshoot, 1 unless it blows up]. The runs may be repeated."""
        formulation = self._formulation
        x, u = np.hsplit(rows, [formulation.n_states])
        after, cost = formulation.step(x, u), formulation.stage_cost(x, u)
        is_sane = (np.abs(after - formulation.center) < _BLOWN_UP * formulation.usual_size).all(axis=1)
        is_sane &= np.isfinite(cost)
        after, cost = np.where(is_sane[:, None], after, x), np.where(is_sane, cost, 0)
        passed = passed_by(formulation.model.rows, formulation.scales, x, u, after)
        overshoot = (passed.reshape(len(rows) // len(allowed), *allowed.shape) - allowed).max(axis=2, initial=-1)
        return np.column_stack([after, cost, overshoot.ravel(), is_sane])

    def _remaining_cost(self, rows: np.ndarray) -> np.ndarray:
        return self._formulation.remaining_cost(rows[:, : self._formulation.n_states], self._guard)[:, None]

    def _linearised(self, function: Callable[[np.ndarray], np.ndarray], rows: Tensor, shift: Tensor | None) -> Tensor:
        """`function(rows + shift)` to first order, with a gradient. It is called once, and never beyond a bound."""
        point = rows.detach().numpy()
        if not rows.requires_grad:
            return torch.from_numpy(function(point))
        varied = self._varied
        steps = np.where(point[:, varied] > self._middle[varied], -self._sizes, self._sizes).T  # (varied, runs)
        probes = np.tile(point, (1 + len(varied), 1, 1))
        probes[1 + np.arange(len(varied)), :, varied] += steps
        values = function(probes.reshape(-1, point.shape[1])).reshape(len(probes), len(point), -1)
        differences = (values[1:] - values[0]) / steps[..., None]
        slopes = torch.from_numpy(differences).transpose(0, 1)  # (runs, varied, results)
        change = rows - rows.detach() if shift is None else rows - (rows.detach() - shift)
        return torch.from_numpy(values[0]) + (change[:, None, varied] @ slopes)[:, 0]
