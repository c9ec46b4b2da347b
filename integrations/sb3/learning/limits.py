"""Ending `learn()` on a tree within the limits of `policy_kwargs`.

A tree that is thinned while PPO trains it does badly: a small tree needs other questions than the dense one asks, and
visits other states. So the dense tree learns first, and is then the teacher of the same imitation and search as in
`distill_policy`. Those play the rest of the steps of `learn()`, in the model's own environments.
"""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from raddt_layer.frozen.tree import without_output_map
from raddt_layer.progress import Progress

from .. import spaces
from ..distill.budget import Budget
from ..distill.distillation import QUICK_EFFORT, Distillation
from ..distill.imitation import Examples, Imitator, Limits
from ..distill.teachers import Teacher
from ..frozen.arena import Arena
from ..frozen.policy import FrozenPolicy
from ..policies import normalization
from ..policies.base import TreePolicyBase
from ..policies.freezing import freeze_policy

_DENSE_SHARE = 0.4  # of the steps


class _OutOfSteps(Exception):
    pass


class Shrinking:
    """One call of `learn()` that ends at the model's step `last_step`. Its algorithm stops at `last_dense_step`."""

    def __init__(self, model: BaseAlgorithm, policy: TreePolicyBase, last_step: int) -> None:
        self._model, self._policy, self._last_step = model, policy, last_step
        self._arena = arena = Arena(model.get_env(), model.seed, masked=policy.takes_masks, on_step=self._count)
        limits = Limits(**policy.limits)
        self._imitator = Imitator(arena.observation_space, arena.action_space, limits, masked=arena.masked)
        # A first run that was saved before its end goes on as it would have. After one has ended, each begins anew.
        has_ended = policy.tree_head.small is not None
        first_step = model.num_timesteps if has_ended else 0
        self.last_dense_step = first_step + _DENSE_SHARE * (last_step - first_step)
        self._earlier = [freeze_policy(model)] if has_ended else []

    def finish(self, observations: Sequence[Any], may_play: bool) -> None:
        """Give the policy its small tree. `observations` are the latest batches that the algorithm saw."""
        model, head = self._model, self._policy.tree_head
        teacher = Teacher(model, self._arena, model.get_vec_normalize_env() or False)
        budget = Budget(self._arena, self._last_step - model.num_timesteps if may_play else 0)
        job = Distillation(teacher, self._imitator, budget, Progress("learn", False))
        try:
            head.hold_small(None)  # the teacher is the dense tree
            with suppress(_OutOfSteps):
                if not budget.is_spent:
                    job.run_in_learn(self._earlier)
        finally:  # so that an error or Ctrl-C loses nothing
            tree = without_output_map((job.best or self._untried(observations)).tree)
            if (statistics := normalization.live(model)) is not None:
                center, scale, _ = normalization.per_feature(statistics, model.observation_space)
                tree = tree.fold_input_scaling(-center / scale, 1 / scale)
            head.hold_small(tree)
            if may_play:
                model.set_env(model.env)  # type: ignore[arg-type]  # the next `learn()` must begin new episodes

    def _untried(self, observations: Sequence[Any]) -> FrozenPolicy:
        """The earlier run's tree, or else one that is fitted to the dense one in these states alone."""
        warnings.warn(
            "learn() ended before a tree within the limits could play, so the model's tree may be poor: call it "
            "again, with more steps",
            stacklevel=8,
        )
        if self._earlier:
            return self._earlier[0]
        seen = spaces.stack(observations, np.concatenate)
        actions, _ = self._model.predict(seen, deterministic=True)
        env = self._model.get_vec_normalize_env()
        raw = seen if env is None else env.unnormalize_obs(seen)
        features, _ = spaces.flatten(spaces.parts(self._arena.observation_space), raw)
        examples = Examples(features, actions.reshape(len(features), -1), np.ones(len(features)))
        return self._imitator.imitate(examples, None, QUICK_EFFORT, self._arena.rng)

    def _count(self, n_steps: int) -> None:
        if self._model.num_timesteps + n_steps > self._last_step:
            raise _OutOfSteps
        self._model.num_timesteps += n_steps
