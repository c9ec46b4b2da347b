"""Gradient descent on a controller's closed-loop cost, through its guard, its limits and its shield.

Imitation weighs all errors alike, and the closed loop does not. Each step here runs the soft law from a batch of
starts, and lowers the runs' cost plus a penalty for each bound that they pass. `gradients.py` has the losses.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import nn

from raddt_layer import AlphaScheduler

from ..controller.controller import PiecewiseAffineController
from ..problem.formulation import VIOLATION
from ..verify.starts import StartTrial
from .gradients import Gradient
from .rollouts import Scores, Starts, TorchLaw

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
_BEYOND = 0.125  # of a range: references are drawn so far beyond each end and clipped, since the ends are the hardest


class Tuner:
    """Tunes laws for one problem, and remembers the starts at which earlier ones failed.

    Args:
        starts: (rows, states), feasible ones.
        states: (rows, states), such as runs visit. They give the layers their statistics.
    """

    def __init__(
        self, trial: StartTrial, starts: np.ndarray, states: np.ndarray, effort: float, rng: np.random.Generator
    ) -> None:
        self._formulation, self._guard = trial.formulation, trial.guard
        self._states, self._effort, self._rng = states, effort, rng
        self._usual = Starts.unexcused(starts, trial.formulation)
        self._hard = self._usual.take(slice(0))

    def add_hard(self, starts: Starts) -> None:
        self._hard = self._hard.join(starts)

    @torch.inference_mode(False)  # whatever the caller's mode, descent needs gradients
    @torch.enable_grad()
    def tuned(
        self, controller: PiecewiseAffineController, gradient: Gradient, n_failures: int = 0
    ) -> PiecewiseAffineController:
        """With trees of the same shapes. The more often those have passed bounds, the more careful it is."""
        law = controller.trainable(self._states).float().train()
        scheduler = AlphaScheduler(law, self.n_steps(gradient), start=_ALPHAS[0], end=_ALPHAS[1])
        for _ in self.descend(law.values, law.parameters(), gradient, n_failures):
            scheduler.step()
        return law.freeze()

    def n_steps(self, gradient: Gradient) -> int:
        share = self._effort * (1 if self._formulation.is_vectorized else _SLOW_STEPS)
        return max(round(share * gradient.n_steps), _FEWEST_STEPS)

    def descend(
        self, values: TorchLaw, parameters: Iterable[nn.Parameter], gradient: Gradient, n_failures: int = 0
    ) -> Iterator[None]:
        """Train any function in the trees' place. It yields after each step."""
        parameters = [parameter for parameter in parameters if parameter.numel()]
        optimizer = torch.optim.Adam(parameters, betas=(0.9, 0.99))
        n_steps = self.n_steps(gradient)
        n_runs = round(gradient.n_runs * (1 if self._formulation.is_vectorized else _SLOW_RUNS))
        batch = self._usual.draw(n_runs, self._rng)
        with torch.no_grad():
            gradient.usual_cost = gradient.run(values, batch).cost.abs().median().item() or 1.0
        gradient.caution = _CAUTIONS[min(n_failures, len(_CAUTIONS) - 1)]
        for step in range(n_steps):
            loss, scores = gradient.loss(values, batch)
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
        ends = rng.permutation(ends[~self._formulation.settled(ends, self._guard)])
        joined = batch.take(retried[: int(_RETRIED * n_runs)]).join(
            self._hard.draw(int(_HARD * n_runs), rng),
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
            box = model.sample_box[:, model.n_errors :]
            references = (references + 2 * _BEYOND * (references - box.mean(axis=0))).clip(*box)
        is_new = self._rng.random((len(x), 1)) < steps / _HOLD
        return np.where(is_new, np.hstack([x[:, : model.n_errors], references]), x)
