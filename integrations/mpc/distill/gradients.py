"""Three ways to a loss on a batch of runs, whose gradient lowers the closed-loop cost.

| way | serves |
|---|---|
| `ThroughTime` | a smooth cost. Every step of a run gives an exact gradient |
| `ByProbes` | a cost with cliffs, as where a swing just fails. No slope shows a cliff, but a finite step does |
| `ByChoices` | inputs from a finite set, through which no gradient passes |

A run's *harm* is its cost, as a multiple of the usual cost, plus a penalty for passing a bound.
"""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from ..controller.safeguards import Safeguards
from ..verify.starts import StartTrial
from .rollouts import Rollout, Scores, Starts, TorchLaw

_PENALTY = 3.0  # for passing a bound by its whole scale, and for a run that is lost
_LINEAR_OVERSHOOT = 0.1  # of that scale: beyond this the penalty grows by the logarithm
_PUSH = 0.015  # of the input's range. Bounds are to hold against so large a disturbance, which gives the law a margin
_PROBES = (0.05, 0.25)  # of the input's range: the least and the most by which a first move typically varies
_MOST_STRIDE = 5  # only a probed run's first move learns, so the next batch goes on from at most so many steps later

# A run lasts this share of a typical exact run if the guard's cost stands for the rest, and else until the slowest
# exact run has paid nearly all of its cost. In a shorter one it might be cheapest never to set out.
_GUARDED_SHARE = 0.6
_GUARDED_HORIZONS = (10, 25)
_PAID_SHARE = 0.97
_HORIZONS = (20, 40)
_CHOICE_HORIZON = 6  # each member of the set has a run, so those must be short


class Gradient(ABC):
    """A loss for batches of runs, with the settings of the descent that suit it.

    Attributes:
        n_runs, n_steps: in a batch, and of descent at an effort of 1.
        rate: of Adam, in the units of `TrainableController`.
        continued: the share of a batch that goes on from where the last one's runs ended.
        linear_costs: times the usual cost. Beyond this a run counts by the logarithm, so that none drowns the others.
        usual_cost, caution: set for each descent. The second multiplies the penalty and the margin.
    """

    n_runs, n_steps, rate = 256, 400, 0.01
    continued: float
    linear_costs = 3.0
    usual_cost = caution = 1.0

    def __init__(self, trial: StartTrial, safeguards: Safeguards, rng: np.random.Generator) -> None:
        self._formulation, self._safeguards, self._rng = trial.formulation, safeguards, rng
        self._rollout = Rollout(trial.formulation, trial.guard)
        self._horizon = _horizon(trial) if safeguards.u_values is None else _CHOICE_HORIZON

    @abstractmethod
    def loss(self, values: TorchLaw, batch: Starts) -> tuple[Tensor, Scores]:
        """For the law of these `values`; and runs of that law from the batch, from which the next batch is made."""

    def run(self, values: TorchLaw, batch: Starts, steps: int | None = None, **options: Tensor) -> Scores:
        return self._rollout.run(lambda x: self._safeguards(x, values(x)), batch, steps or self._horizon, **options)

    def _cost(self, scores: Scores) -> Tensor:
        return self.linear_costs * torch.asinh(scores.cost / (self.linear_costs * self.usual_cost))

    def _penalty(self, scores: Scores) -> Tensor:
        return self.caution * _PENALTY * _LINEAR_OVERSHOOT * torch.log1p(scores.overshoot / _LINEAR_OVERSHOOT)

    @torch.no_grad()
    def _harm_after(self, first: Tensor, values: TorchLaw, batch: Starts) -> tuple[Tensor, Scores]:
        """(runs, moves), if each run begins with each of its `first` moves, (runs, moves, inputs); and as `loss`."""
        n_runs, n_moves, _ = first.shape
        scores = self.run(values, batch.take(np.arange(n_runs).repeat(n_moves)), first=first.flatten(0, 1))
        is_lost = ~torch.from_numpy(scores.has_lasted)  # its cost was cut short
        harm = self._cost(scores) + self._penalty(scores) + _PENALTY * is_lost
        return harm.reshape(n_runs, n_moves), self.run(values, batch, 1 + int(self._rng.integers(_MOST_STRIDE)))


class ThroughTime(Gradient):
    """Backpropagation. Unless a shield keeps the bounds, every other run is pushed, and then only its bounds count."""

    continued = 0.35
    linear_costs = 0.5

    def loss(self, values: TorchLaw, batch: Starts) -> tuple[Tensor, Scores]:
        needs_margin = batch.allowed.size > 0 and self._safeguards.shield is None
        is_pushed = (np.arange(len(batch.x)) % 2 == 0) & needs_margin
        signs = self._rng.choice([-1, 1], (len(batch.x), self._formulation.n_inputs))
        push = self.caution * _PUSH * self._formulation.input_range * signs * is_pushed[:, None]
        scores = self.run(values, batch, push=torch.from_numpy(push))
        return self._cost(scores)[~is_pushed].mean() + self._penalty(scores).mean(), scores


class ByProbes(Gradient):
    """Two runs begin on either side of the law's move, which goes toward the better. That leaves a margin too."""

    n_runs, n_steps = 512, 800
    continued = 0.8

    def loss(self, values: TorchLaw, batch: Starts) -> tuple[Tensor, Scores]:
        x = torch.from_numpy(batch.x)
        own = values(x)
        low, high = self._safeguards.limits(x)
        move = own.detach().clamp(low, high)
        least, most = np.log(_PROBES)
        sizes = np.exp(self._rng.uniform(least, most, (len(x), 1))) * self._formulation.input_range
        change = torch.from_numpy(sizes * self._rng.normal(size=sizes.shape))
        one, other = (move + change).clamp(low, high), (move - change).clamp(low, high)
        harm, scores = self._harm_after(torch.stack([one, other], dim=1), values, batch)
        slope = (harm[:, :1] - harm[:, 1:]) * (one - other) / torch.from_numpy(sizes**2)
        slope = torch.where((own - move) * slope < 0, 0, slope)  # a clipped value only comes back
        return (slope * own).sum(dim=1).mean(), scores


class ByChoices(Gradient):
    """A run begins with each member of the set, and the softmax of their scores weighs the runs."""

    n_steps = 1600  # they are quick, and noisy
    rate = 0.2  # scores are logits, which are larger than scaled inputs
    continued = 0.95

    def loss(self, values: TorchLaw, batch: Starts) -> tuple[Tensor, Scores]:
        members = torch.tensor(self._safeguards.u_values).expand(len(batch.x), -1, -1)
        harm, scores = self._harm_after(members, values, batch)
        shares = values(torch.from_numpy(batch.x)).softmax(dim=1)
        return (shares * (harm - harm.amin(dim=1, keepdim=True))).sum(dim=1).mean(), scores


def gradients_for(trial: StartTrial, safeguards: Safeguards, rng: np.random.Generator) -> list[Gradient]:
    """The ways that are worth a try. A cost of the user's may have cliffs, but probes need many runs."""
    formulation = trial.formulation
    ways: list[type[Gradient]] = [ThroughTime]
    if safeguards.u_values is not None:
        ways = [ByChoices]
    elif formulation.is_vectorized and not formulation.rests:
        ways.append(ByProbes)
    return [way(trial, safeguards, rng) for way in ways]


def _horizon(trial: StartTrial) -> int:
    visits = trial.exact.visits
    if len(visits.run) == 0:
        return _HORIZONS[1]
    if trial.guard is not None:
        return int(np.clip(_GUARDED_SHARE * np.median(np.bincount(visits.run)), *_GUARDED_HORIZONS))
    costs = trial.formulation.stage_cost(visits.x, visits.u)
    steps = []
    for run in np.unique(visits.run):
        own = costs[visits.run == run]
        paid = np.abs(own - own[-1]).cumsum()
        steps.append(np.searchsorted(paid, _PAID_SHARE * paid[-1]))
    return int(np.clip(max(steps), *_HORIZONS))
