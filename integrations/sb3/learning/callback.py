"""Annealing of α over `learn()`."""

import copy
import math
import warnings
from collections import deque
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from raddt_layer import AlphaScheduler, agreement, checks

from .. import migrations, spaces
from ..policies import normalization
from ..policies.base import TreePolicyBase, refuse_init, uncompiled
from ..policies.tuned_head import TunedHead
from .limits import Shrinking
from .rollback import OffPolicyRollback, OnPolicyRollback

_RISE = 0.8  # the share of training over which α rises; the rest trains the nearly hard tree
_MAX_START = 1000  # a larger first argument is surely meant as a number of steps
_LOG_EVERY = 500  # environment steps


class AlphaCallback(BaseCallback):
    """Raises α during `learn()`, so that the soft tree that is trained comes to act as the hard tree that you ship.

    α rises by a constant factor, only between rollouts, and reaches its end after four fifths of the steps. In a
    later `learn()`, also of a loaded model, it goes on from where it was. The callback also makes `model.save` keep the
    statistics of a `VecNormalize`, and raises at a reward that is not finite.

    It also brings the tree within the limits of `policy_kwargs`, such as `max_leaf_nodes`: see `TreePolicy`.

    It logs `tree/alpha`, `tree/leaves_in_use` and `tree/agreement`. The last is the mean weight that the soft tree
    gives to the hard tree's leaf, and should end near 1.

    Args:
        start: the first α. By default it is 1, or 30 when an `init` is fine-tuned. If you set it, a trained tree goes
            back to it, unless you train in parts, with `total_timesteps` or `reset_num_timesteps=False`.
        end: the last α. By default it is 10 for a new `TreePolicy`, and else 30.
        total_timesteps: the steps of all calls of `learn` together, if you train in parts. By default they are those
            of this call.
        guard: whether to undo the fine-tuning of an `init` if the returns of the training episodes fall. Turn it off
            if the task gets harder during training.

    Note:
        The guard reads the returns that SB3's `Monitor` reports, and starts anew with each `learn()`.

        With an on-policy algorithm, it compares the last 20 or so episodes with the first, if there were ten or more.
        If their mean is lower by over a standard error, `learn()` warns and ends on the tree that it began with.
        That takes two rollouts or more, and the update after the last one is never judged.

        With an off-policy algorithm, it judges five or more episodes at a time. If their returns fall clearly, it goes
        back to the last tree whose returns were good, and counts that in `tree/rollbacks`. After a rollback, `learn()`
        also ends on such a tree, which may be `init` itself.
    """

    guard: bool
    _rollback: OffPolicyRollback | OnPolicyRollback | None = None

    def __init__(
        self,
        start: float | None = None,
        end: float | None = None,
        *,
        total_timesteps: int | None = None,
        guard: bool = True,
    ) -> None:
        super().__init__()
        if isinstance(start, dict):  # SB3 took the class for a function, and calls it with its local variables
            raise ValueError("callback must be an instance, AlphaCallback(), got the class itself")
        self.start = None if start is None else checks.positive("start", start)
        if self.start is not None and self.start > _MAX_START:
            raise ValueError(f"start is the first α, at most {_MAX_START}, got {start}: steps go in total_timesteps=")
        self.end = None if end is None else checks.positive("end", end)
        if total_timesteps is not None:
            total_timesteps = math.ceil(checks.positive("total_timesteps", total_timesteps))
        self.total_timesteps = total_timesteps
        self.guard = checks.choice("guard", guard, (True, False))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrations.callback_attributes(state))

    def _on_training_start(self) -> None:
        policy = uncompiled(self.model.policy)
        if not isinstance(policy, TreePolicyBase):
            raise ValueError(f"AlphaCallback needs a tree policy, such as TreePolicy, got {type(policy).__name__}")
        if normalization.live(self.model) is not None:
            refuse_init(policy)
        normalization.remember(self.model)
        self._policy = policy
        policy.annealing = True

        self._origin = self.model.num_timesteps
        last_step = self.locals["total_timesteps"]  # SB3's includes the steps of earlier calls
        self._shrinking = Shrinking(self.model, policy, last_step) if policy.limits else None
        self._scheduler = self._new_scheduler(last_step if self._shrinking is None else self._shrinking.last_dense_step)
        self._rollback = self._new_rollback(last_step - self._origin) if self.guard else None
        self._observations: deque[Any] = deque(maxlen=math.ceil(_LOG_EVERY / self.training_env.num_envs))
        self._logged = -math.inf  # the step at which the agreement was last measured
        self._has_stopped = self._has_ended_episodes = self._has_returns = False

    def _new_rollback(self, n_steps: int) -> OffPolicyRollback | OnPolicyRollback | None:
        head, n_envs = self._policy.tree_head, self.training_env.num_envs
        if not isinstance(head, TunedHead):
            return None
        if isinstance(self.model, OffPolicyAlgorithm):
            return OffPolicyRollback(head)
        has_one_rollout = n_steps <= self.model.n_steps * n_envs  # type: ignore[attr-defined]
        return None if has_one_rollout else OnPolicyRollback(head, n_envs)  # one tree would play all the episodes

    def _new_scheduler(self, last_step: float) -> AlphaScheduler:
        """For the rise of α from now on. A default gives way to the other bound, so that it never makes α fall."""
        default_start, default_end = self._policy.alpha_range
        end = self.end or max(default_end, self.start or 0)
        start = self.start or min(default_start, end)
        steps = self.total_timesteps or last_step - self._origin

        may_restart = self.start is not None and self.total_timesteps is None
        if self._origin > 0 or (self._policy.tree_head.has_learnt() and not may_restart):
            reached = self._policy.tree_head.tree.alpha
            end = self.end or max(end, reached)
            if self.total_timesteps is not None and start != end:
                steps *= math.log(end / reached) / math.log(end / start)  # the share of the rise that is left
            start = reached
        return AlphaScheduler(self._policy, max(round(_RISE * steps), 1), start=start, end=end)

    def _update_alpha(self) -> None:
        step = self.model.num_timesteps - self._origin
        self._scheduler.load_state_dict(self._scheduler.state_dict() | {"step": step})

    def _on_rollout_start(self) -> None:
        self._update_alpha()
        shrinking = self._shrinking
        self._has_stopped = shrinking is not None and self.model.num_timesteps >= shrinking.last_dense_step

    def _on_step(self) -> bool:
        rewards = self.locals["rewards"]
        if not math.isfinite(sum(rewards.tolist())):
            raise ValueError(f"each reward of env must be finite, got {rewards} at step {self.num_timesteps:,}")
        self._observations.append(copy.copy(self.locals["new_obs"]))  # a replay buffer reshapes the parts of a dict
        if self._rollback is not None:
            self._pass_returns_to(self._rollback)
        return not self._has_stopped

    def _pass_returns_to(self, rollback: OffPolicyRollback | OnPolicyRollback) -> None:
        """Those of the episodes that have just ended, as SB3's Monitor reports them."""
        self._has_ended_episodes |= any(self.locals["dones"])
        # An off-policy algorithm begins with random actions, which say nothing of the tree.
        longest = (self.num_timesteps - self.locals.get("learning_starts", -math.inf)) / self.training_env.num_envs
        for env_index, info in enumerate(self.locals["infos"]):
            self._has_returns |= "episode" in info
            if "episode" in info and info["episode"]["l"] <= longest:
                rollback.add(env_index, float(info["episode"]["r"]))

    @torch.no_grad()
    def _on_rollout_end(self) -> None:
        policy = self._policy
        if self.num_timesteps >= self._logged + _LOG_EVERY and self._observations:
            observations, _ = policy.obs_to_tensor(spaces.stack(self._observations, np.concatenate))
            self._agreement, _, self._leaves, _ = agreement(policy.tree_head.tree, policy.tree_features(observations))
            self._logged = self.num_timesteps
        self.logger.record("tree/alpha", policy.tree_head.tree.alpha)
        self.logger.record("tree/leaves_in_use", self._leaves)
        self.logger.record("tree/agreement", self._agreement)
        if isinstance(self._rollback, OffPolicyRollback):
            self.logger.record("tree/rollbacks", self._rollback.rollbacks)

    def _on_training_end(self) -> None:
        self._update_alpha()
        self._policy.annealing = False
        if self._shrinking is not None:
            self._shrinking.finish(self._observations, may_play=self._has_stopped)
            self._shrinking = None
        normalization.note_end(self.model)
        if self._rollback is not None:
            self._rollback.finish()
        if self._has_ended_episodes and not self._has_returns:
            warnings.warn(
                "no returns were reported, so nothing guarded the tree of init: wrap the environments in SB3's "
                "VecMonitor, or pass AlphaCallback(guard=False)",
                stacklevel=5,
            )
