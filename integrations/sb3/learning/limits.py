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

from .. import spaces
from ..distill.distillation import distill_within
from ..distill.imitation import Examples, Imitator
from ..distill.teachers import Teacher
from ..frozen.arena import Arena
from ..frozen.policy import FrozenPolicy
from ..policies import normalization
from ..policies.base import TreePolicyBase
from ..policies.freezing import freeze_policy

_DENSE_SHARE = 0.4  # of the steps
_QUICK_EFFORT = 0.15


class _OutOfSteps(Exception):
    pass


class Shrinking:
    """One call of `learn()` that ends at the model's step `last_step`.

    Attributes:
        last_dense_step: where the algorithm is to stop.
    """

    def __init__(self, model: BaseAlgorithm, policy: TreePolicyBase, last_step: int) -> None:
        self._model, self._policy, self._last_step = model, policy, last_step
        self._arena = Arena(model.get_env(), on_step=self._count)
        self._arena.masked = policy.takes_masks and self._arena.has_masks
        self._imitator = Imitator(
            observation_space=self._arena.observation_space,
            action_space=self._arena.action_space,
            **policy.limits,
            feature_names=None,
            action_names=None,
            n_jobs=1,
            masked=self._arena.masked,
        )
        # A first run that was saved before its end goes on as it would have. After one has ended, each begins anew.
        has_ended = policy.tree_head.small is not None
        first_step = model.num_timesteps if has_ended else 0
        self.last_dense_step = first_step + _DENSE_SHARE * (last_step - first_step)
        self._earlier = [freeze_policy(model)] if has_ended else []

    def finish(self, observations: Sequence[Any], may_play: bool) -> None:
        """Give the policy its small tree. `observations` are the latest batches that the algorithm saw."""
        model = self._model
        rng = np.random.default_rng(model.seed)
        statistics = normalization.statistics_of(model.get_vec_normalize_env())
        best = None

        def take(policy: FrozenPolicy) -> None:
            nonlocal best
            best = policy

        try:
            self._policy.tree_head.hold_small(None)  # the teacher is the dense tree
            with suppress(_OutOfSteps):
                if may_play and (n_steps := self._last_step - model.num_timesteps) > 0:
                    teacher = Teacher(model, self._arena, statistics)
                    distill_within(n_steps, teacher, self._imitator, self._arena, self._earlier, rng, take)
        finally:  # so that an error or Ctrl-C loses nothing
            if best is None:
                warnings.warn(
                    "learn() ended before a tree within the limits could play, so the model's tree may be poor: call "
                    "it again, with more steps",
                    stacklevel=7,
                )
                best = self._earlier[0] if self._earlier else self._imitated(observations, rng)
            tree = without_output_map(best.tree)
            if statistics is not None:
                center, scale, _ = normalization.per_feature(statistics, model.observation_space)
                tree = tree.fold_input_scaling(-center / scale, 1 / scale)
            self._policy.tree_head.hold_small(tree)
            if may_play:
                model.set_env(model.env)  # type: ignore[arg-type]  # the next `learn()` must begin new episodes

    def _imitated(self, observations: Sequence[Any], rng: np.random.Generator) -> FrozenPolicy:
        """A tree that is fitted to the dense one in these states alone."""
        seen = spaces.join(list(observations))
        actions, _ = self._model.predict(seen, deterministic=True)
        env = self._model.get_vec_normalize_env()
        raw = seen if env is None else env.unnormalize_obs(seen)
        features, _ = spaces.flatten(spaces.parts(self._arena.observation_space), raw)
        examples = Examples(features, actions.reshape(len(features), -1), np.ones(len(features)))
        return self._imitator.imitate(examples, None, _QUICK_EFFORT, rng)

    def _count(self, n_steps: int) -> None:
        if self._model.num_timesteps + n_steps > self._last_step:
            raise _OutOfSteps
        self._model.num_timesteps += n_steps
