"""Gradient descent on a controller's closed-loop cost, through its guard, its limits and its shield.

Imitation weighs all errors alike, and the closed loop does not. Each step here runs the soft law from a batch of
starts, and lowers the runs' *harm*: their cost, as a multiple of the usual cost, plus a penalty for passing a bound.

| way | serves |
|---|---|
| `ThroughTime` | a smooth cost. Every step of a run gives an exact gradient |
| `ByProbes` | a cost with cliffs, as where a swing just fails. No slope shows a cliff, but a finite step does |
| `ByChoices` | inputs from a finite set, through which no gradient passes |
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from raddt_layer import AlphaScheduler

from ..controller.controller import PiecewiseAffineController, law_of
from ..controller.safeguards import Safeguards
from ..problem.formulation import VIOLATION, Formulation
from ..verify.scenarios import BEYOND
from ..verify.starts import StartTrial
from .rollouts import Rollout, Scores, Starts, TorchLaw

_FEWEST_STEPS = 10
_SLOW_STEPS = 0.3  # of the steps, and
_SLOW_RUNS = 0.125  # of the runs, for a plant that takes a call of Python for each row
_WARMUP = 10  # steps
_ALPHAS = (10.0, 100.0)  # the splits' sharpness, at the first step and at the last
_CAUTIONS = (1.0, 1.5, 2.25)  # in a tree's first tuning, and in those after it has passed a bound

# Shares of a batch, beside the runs that go on with new references, which are the steps from rest. The rest start anew.
_RETRIED = 0.15  # from where runs of the last batch passed a bound
_RETRY_CHANCE = 0.8  # so that a start from which nothing helps is soon given up
_HARD = 0.15  # from where a search found a frozen tree to fail
_HOLD = 20  # steps for which a reference is held, on average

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
    """The loss of one descent, with the settings that suit it.

    Args:
        values: the trees, or any function in their place.
        first_batch: shows the usual cost.
        caution: multiplies the penalty and the margin.
    """

    n_runs, n_steps = 256, 400  # in a batch, and of descent at an effort of 1
    rate = 0.01  # of Adam, in the units of `TrainableController`
    continued: float  # the share of a batch that goes on from where the last one's runs ended
    linear_costs = 3.0  # times the usual cost: a dearer run counts by the logarithm, so that none drowns the others

    def __init__(
        self, trial: StartTrial, safeguards: Safeguards, values: TorchLaw, first_batch: Starts, caution: float
    ) -> None:
        self._formulation, self._rng, self._safeguards = trial.formulation, trial.rng, safeguards
        self._values, self._caution = values, caution
        self._run = partial(Rollout(trial.formulation, trial.guard).run, lambda x: safeguards(x, values(x)))
        self._horizon = _horizon(trial) if safeguards.u_values is None else _CHOICE_HORIZON
        with torch.no_grad():
            self._usual_cost = self._run(first_batch, self._horizon).cost.abs().median().item() or 1.0

    @abstractmethod
    def loss(self, batch: Starts) -> tuple[Tensor, Scores]:
        """Also runs of the law from the batch, from which the next batch is made."""

    def _cost(self, scores: Scores) -> Tensor:
        return self.linear_costs * torch.asinh(scores.cost / (self.linear_costs * self._usual_cost))

    def _penalty(self, scores: Scores) -> Tensor:
        return self._caution * _PENALTY * _LINEAR_OVERSHOOT * torch.log1p(scores.overshoot / _LINEAR_OVERSHOOT)

    @torch.no_grad()
    def _harm_after(self, first: Tensor, batch: Starts) -> tuple[Tensor, Scores]:
        """(runs, moves), if each run begins with each of its `first` moves, (runs, moves, inputs); and as `loss`."""
        n_runs, n_moves, _ = first.shape
        scores = self._run(batch.take(np.arange(n_runs).repeat(n_moves)), self._horizon, first=first.flatten(0, 1))
        is_lost = ~torch.from_numpy(scores.has_lasted)  # its cost was cut short
        harm = self._cost(scores) + self._penalty(scores) + _PENALTY * is_lost
        return harm.reshape(n_runs, n_moves), self._run(batch, 1 + int(self._rng.integers(_MOST_STRIDE)))


class ThroughTime(Gradient):
    """Backpropagation. Unless a shield keeps the bounds, every other run is pushed, and then only its bounds count."""

    continued = 0.35
    linear_costs = 0.5

    def loss(self, batch: Starts) -> tuple[Tensor, Scores]:
        needs_margin = batch.allowed.size > 0 and self._safeguards.shield is None
        is_pushed = (np.arange(len(batch.x)) % 2 == 0) & needs_margin
        signs = self._rng.choice([-1, 1], (len(batch.x), self._formulation.n_inputs))
        push = self._caution * _PUSH * self._formulation.input_range * signs * is_pushed[:, None]
        scores = self._run(batch, self._horizon, push=torch.from_numpy(push))
        return self._cost(scores)[~is_pushed].mean() + self._penalty(scores).mean(), scores


class ByProbes(Gradient):
    """Two runs begin on either side of the law's move, which goes toward the better. That leaves a margin too."""

    n_runs, n_steps = 512, 800
    continued = 0.8

    def loss(self, batch: Starts) -> tuple[Tensor, Scores]:
        x = torch.from_numpy(batch.x)
        own = self._values(x)
        low, high = self._safeguards.limits(x)
        move = own.detach().clamp(low, high)
        least, most = np.log(_PROBES)
        sizes = np.exp(self._rng.uniform(least, most, (len(x), 1))) * self._formulation.input_range
        change = torch.from_numpy(sizes * self._rng.normal(size=sizes.shape))
        one, other = (move + change).clamp(low, high), (move - change).clamp(low, high)
        harm, scores = self._harm_after(torch.stack([one, other], dim=1), batch)
        slope = (harm[:, :1] - harm[:, 1:]) * (one - other) / torch.from_numpy(sizes**2)
        slope = torch.where((own - move) * slope < 0, 0, slope)  # a clipped value only comes back
        return (slope * own).sum(dim=1).mean(), scores


class ByChoices(Gradient):
    """A run begins with each member of the set, and the softmax of their scores weighs the runs."""

    n_steps = 1600  # they are quick, and noisy
    rate = 0.2  # scores are logits, which are larger than scaled inputs
    continued = 0.95

    def loss(self, batch: Starts) -> tuple[Tensor, Scores]:
        members = torch.tensor(self._safeguards.u_values).expand(len(batch.x), -1, -1)
        harm, scores = self._harm_after(members, batch)
        shares = self._values(torch.from_numpy(batch.x)).softmax(dim=1)
        return (shares * (harm - harm.amin(dim=1, keepdim=True))).sum(dim=1).mean(), scores


def gradients_for(formulation: Formulation) -> list[type[Gradient]]:
    """The ways that are worth a try. A cost of the user's may have cliffs, but probes need many runs."""
    if formulation.model.u_values is not None:
        return [ByChoices]
    return [ThroughTime, ByProbes] if formulation.is_vectorized and not formulation.rests else [ThroughTime]


class Tuner:
    """Tunes laws for one problem, and remembers the starts at which earlier ones failed.

    The `starts` are feasible. The `states` are such as runs visit, and give the layers their statistics.
    """

    def __init__(self, trial: StartTrial, starts: np.ndarray, states: np.ndarray, effort: float) -> None:
        self._trial, self._formulation, self._rng = trial, trial.formulation, trial.rng
        self._states, self._effort = states, effort
        self._usual = Starts.unexcused(starts, trial.formulation)
        self.hard = self._usual.take(slice(0))  # those that a search has found

    @torch.inference_mode(False)  # whatever the caller's mode, descent needs gradients
    @torch.enable_grad()
    def tuned(
        self, controller: PiecewiseAffineController, way: type[Gradient], n_failures: int = 0
    ) -> PiecewiseAffineController:
        """With trees of the same shapes. The more often those have passed bounds, the more careful it is."""
        law = controller.trainable(self._states).float().train()
        scheduler = AlphaScheduler(law, self._n_steps(way), start=_ALPHAS[0], end=_ALPHAS[1])
        caution = _CAUTIONS[min(n_failures, len(_CAUTIONS) - 1)]
        for _ in self.descend(law.values, law.parameters(), law_of(controller).safeguards, way, caution):
            scheduler.step()
        return law.freeze()

    def _n_steps(self, way: type[Gradient]) -> int:
        share = self._effort * (1 if self._formulation.is_vectorized else _SLOW_STEPS)
        return max(round(share * way.n_steps), _FEWEST_STEPS)

    def descend(
        self, values: TorchLaw, weights: Iterable[Tensor], safeguards: Safeguards, way: type[Gradient], caution: float
    ) -> Iterator[None]:
        """Train any function in the trees' place. It yields after each step."""
        parameters = [parameter for parameter in weights if parameter.numel()]
        optimizer = torch.optim.Adam(parameters, betas=(0.9, 0.99))
        n_steps = self._n_steps(way)
        batch = self._usual.draw(round(way.n_runs * (1 if self._formulation.is_vectorized else _SLOW_RUNS)), self._rng)
        gradient = way(self._trial, safeguards, values, batch, caution)
        for step in range(n_steps):
            loss, scores = gradient.loss(batch)
            optimizer.zero_grad()
            loss.backward()
            warm, cool = min((step + 1) / _WARMUP, 1), (1 + math.cos(math.pi * step / n_steps)) / 2
            optimizer.param_groups[0]["lr"] = gradient.rate * warm * cool
            if nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
                optimizer.step()
            batch = self._next_batch(batch, scores, gradient.continued)
            yield

    def _next_batch(self, batch: Starts, scores: Scores, continued_share: float) -> Starts:
        rng, n_runs = self._rng, len(batch.x)
        violated = scores.overshoot.detach().numpy() > VIOLATION
        retried = rng.permutation(np.flatnonzero(violated & (rng.random(n_runs) < _RETRY_CHANCE)))
        ends = self._with_new_references(scores.end[scores.has_lasted & ~violated], scores.steps)
        ends = rng.permutation(ends[~self._formulation.settled(ends, self._trial.guard)])
        joined = batch.take(retried[: int(_RETRIED * n_runs)]).join(
            self.hard.draw(int(_HARD * n_runs), rng),
            Starts.unexcused(ends[: int(continued_share * n_runs)], self._formulation),
            self._usual.draw(n_runs, rng),
        )
        return joined.take(rng.permutation(n_runs))  # of the first so many

    def _with_new_references(self, x: np.ndarray, steps: int) -> np.ndarray:
        """For states that runs of so many `steps` have reached. The fewer those are, the more keep their references."""
        model = self._formulation.model
        if not model.has_references:
            return x
        references = self._formulation.draw_starts(len(x), self._rng)[:, model.n_errors :]
        if not self._formulation.rests:
            box = model.reference_box
            references = (references + 2 * BEYOND * (references - box.mean(axis=0))).clip(*box)
        is_new = self._rng.random((len(x), 1)) < steps / _HOLD
        return np.where(is_new, np.hstack([x[:, : model.n_errors], references]), x)


def _horizon(trial: StartTrial) -> int:
    visits = trial.exact.visits
    if len(visits.run) == 0:
        return _HORIZONS[1]
    if trial.guard is not None:
        return int(np.clip(_GUARDED_SHARE * np.median(np.bincount(visits.run)), *_GUARDED_HORIZONS))
    costs = trial.formulation.stage_cost(visits.x, visits.u)
    by_run = (costs[visits.run == run] for run in np.unique(visits.run))
    paid = (np.abs(own - own[-1]).cumsum() for own in by_run)
    return int(np.clip(max(np.searchsorted(so_far, _PAID_SHARE * so_far[-1]) for so_far in paid), *_HORIZONS))
