"""Annealing of α over `learn()`."""

import math
from collections import deque
from typing import Any

import torch
from stable_baselines3.common.callbacks import BaseCallback

from raddt_layer import AlphaScheduler, agreement, checks

from . import normalization
from .base import TreePolicyBase, uncompiled
from .rollouts import join

_RISE = 0.8  # the share of training over which α rises; the rest trains the nearly hard tree
_MAX_START = 1000
_LOG_EVERY = 500  # environment steps


class AlphaCallback(BaseCallback):
    """Raises α, log-spaced, in every tree of the policy, and only between rollouts.

    After `learn(reset_num_timesteps=False)`, also of a loaded model, α goes on from where it was. The callback also
    makes `model.save` keep VecNormalize's statistics, and logs `tree/alpha`, `tree/leaves_in_use`, and
    `tree/agreement`: the mean weight that the soft tree gives to the hard tree's leaf.

    Args:
        start, end: by default 1 and 10 for PPO and A2C, 10 and 30 with `init`, and else 1 and 30. The end is reached
            after four fifths of the steps.
        total_timesteps: of all calls of `learn` together, if training comes in parts. By default those of this call.
    """

    def __init__(
        self, start: float | None = None, end: float | None = None, *, total_timesteps: int | None = None
    ) -> None:
        super().__init__()
        start = None if start is None else checks.positive("start", start)
        end = None if end is None else checks.positive("end", end)
        if total_timesteps is not None:
            total_timesteps = math.ceil(checks.positive("total_timesteps", total_timesteps))
        if start is not None and start > _MAX_START:
            raise ValueError(f"start is the first α, at most {_MAX_START}, got {start}: steps go in total_timesteps=")
        self.start, self.end, self.total_timesteps = start, end, total_timesteps

    def _on_training_start(self) -> None:
        policy, done = uncompiled(self.model.policy), self.model.num_timesteps
        if not isinstance(policy, TreePolicyBase):
            raise ValueError(f"AlphaCallback needs a tree policy, such as TreePolicy, got {type(policy).__name__}")
        normalized = normalization.statistics_of(self.model.get_vec_normalize_env()) is not None
        if normalized and policy._tree_options.get("init") is not None:
            raise ValueError("a policy with init takes raw observations: use VecNormalize(env, norm_obs=False)")
        normalization.remember(self.model)
        self._policy, policy._annealing = policy, True
        self._origin = done if self.total_timesteps is None else 0
        steps = (self.total_timesteps or self.locals["total_timesteps"]) - self._origin
        end = self.end or max(policy._alpha_range[1], self.start or 0)
        start = policy.tree.alpha if self._origin else self.start or min(policy._alpha_range[0], end)
        self._scheduler = AlphaScheduler(policy, max(int(_RISE * steps), 1), start=start, end=end)
        self._observations: deque[Any] = deque(maxlen=-(-_LOG_EVERY // self.training_env.num_envs))
        self._logged = -math.inf

    def _on_rollout_start(self) -> None:
        step = self.model.num_timesteps - self._origin
        self._scheduler.load_state_dict(self._scheduler.state_dict() | {"step": step})

    def _on_step(self) -> bool:
        self._observations.append(self.locals["new_obs"])
        return True

    @torch.no_grad()
    def _on_rollout_end(self) -> None:
        tree = self._policy.tree
        if self.num_timesteps >= self._logged + _LOG_EVERY and self._observations:
            features = self._policy.tree_features(self._policy.obs_to_tensor(join(list(self._observations)))[0])
            self._agreement, _, self._leaves = agreement(tree, features)
            self._logged = self.num_timesteps
        for name, value in (("alpha", tree.alpha), ("leaves_in_use", self._leaves), ("agreement", self._agreement)):
            self.logger.record(f"tree/{name}", value)

    def _on_training_end(self) -> None:
        self._on_rollout_start()
        self._policy._annealing = False
        normalization.note_end(self.model)
