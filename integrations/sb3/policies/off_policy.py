"""A tree as the actor of SAC, TQC, TD3 and DQN.

These differentiate through the action, or have no distribution at all, so their soft tree blends the leaves' values.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import create_mlp
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from stable_baselines3.sac import policies as sac
from stable_baselines3.td3 import policies as td3
from torch import Tensor, nn

from raddt_layer.functional import blend

from .base import TreePolicyBase, has_parameters
from .head import Head
from .tuned_head import NOISE, TunedHead


class TunedActor(BasePolicy):
    """The actor of SAC, TQC and TD3 for a tree that was given: its own action, with Gaussian noise of a fixed size.

    It acts in SB3's units, in which the bounds are ±1. TD3 takes the action without noise, except to explore.
    """

    head: TunedHead
    noise: Tensor  # (entries,)

    def __init__(self, head: TunedHead, noise: float, **options: Any) -> None:
        names = ("observation_space", "action_space", "features_extractor", "normalize_images")
        super().__init__(squash_output=True, **{name: options[name] for name in names})
        self.head = head
        self.register_buffer("noise", noise * head.reach() / head.half_range, persistent=False)

    def forward(self, obs: Any) -> Tensor:
        if self.training and torch.is_grad_enabled():  # once in each update of the actor
            self.head.ticks += 1
        log_shares, actions = self.head.branches(self.extract_features(obs, self.features_extractor))
        return blend(log_shares.exp(), _scaled(actions, self.action_space))

    def action_log_prob(self, obs: Any) -> tuple[Tensor, Tensor]:
        """For SAC and TQC. The log-probability is given as 0, which takes the entropy out of their objective.

        Its coefficient starts at 1, where it would outweigh the reward, and trade the tree's skill for randomness.
        """
        actions = self._with_noise(self(obs))
        return actions, actions.new_zeros(len(actions))

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        return _hard_action(self, observation) if deterministic else self._with_noise(self(observation))

    def _with_noise(self, actions: Tensor) -> Tensor:
        return (actions + self.noise * torch.randn_like(actions)).clamp(-1, 1)


class SACActor(sac.Actor):
    """A squashed Gaussian whose mean and log standard deviation are both blended over the leaves."""

    def __init__(self, head: Head, **options: Any) -> None:
        super().__init__(**options)
        del self.mu, self.log_std  # SB3's output layers
        self.head = head
        self.leaf_log_std = nn.Parameter(torch.zeros_like(head.tree.leaf_bias))

    def __getstate__(self) -> dict[str, Any]:
        """Without the last batch's distribution, whose tensors are part of a graph and cannot be copied."""
        unused_distribution = type(self.action_dist)(self.leaf_log_std.shape[1])
        return super().__getstate__() | {"action_dist": unused_distribution}

    def get_action_dist_params(self, obs: Any) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        log_shares, values = self.head.branches(self.extract_features(obs, self.features_extractor))
        in_use = self.head.tree.rows_in_use
        leaf_log_std = self.leaf_log_std if in_use is None else self.leaf_log_std[in_use.leaves]
        log_std = (log_shares.exp() @ leaf_log_std).clamp(sac.LOG_STD_MIN, sac.LOG_STD_MAX)
        return blend(log_shares.exp(), values), log_std, {}

    def forward(self, obs: Any, deterministic: bool = False) -> Tensor:
        return _hard_action(self, obs) if deterministic else super().forward(obs)


class TD3Actor(td3.Actor):
    """Trains and explores with the blend of the leaves. A deterministic prediction is the hard tree's."""

    def __init__(self, head: Head, **options: Any) -> None:
        super().__init__(**options)
        del self.mu  # SB3's network
        self.head = head

    def forward(self, obs: Tensor) -> Tensor:
        return self.head.soft(self.extract_features(obs, self.features_extractor)).tanh()

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        return _hard_action(self, observation) if deterministic else self(observation)


def _hard_action(actor: Any, observation: Any) -> Tensor:
    """In SB3's units. A tree from `init` or within limits gives the environment's, and any other is squashed."""
    head = actor.head
    values = head.hard(actor.extract_features(observation, actor.features_extractor))
    is_squashed = head.small is None and not isinstance(head, TunedHead)
    return values.tanh() if is_squashed else _scaled(values, actor.action_space)


def _scaled(actions: Tensor, space: Any) -> Tensor:
    """From the environment's units to SB3's, in which the bounds are ±1."""
    low, high = np.array([space.low.ravel(), space.high.ravel()], float)
    middle, half_range = actions.new_tensor(np.array([low + high, np.where(high > low, high - low, 2)]) / 2)
    return ((actions - middle) / half_range).clamp(-1, 1)


class PolicyWithCritics(TreePolicyBase):
    """What SAC, TQC and TD3 share: a tree as the actor, and MLPs that value a state and an action."""

    _has_tanh = True
    _actor_class: type = SACActor
    _rates, _tuning_rates = (10.0, 10.0, 10.0), (3.0, 3.0, 3.0)
    _warmup_and_ramp = (2000, 20_000)
    _head_path, _extractor_path = "actor.head", "actor.features_extractor"
    actor: Any
    actor_kwargs: dict[str, Any]
    critic: Any
    critic_target: Any

    def _prepare(self, action_space: Any, options: dict[str, Any]) -> None:
        if self.initial_tree is not None:
            self._tree_options["log_std_init"] = float(options.pop("log_std_init", math.log(NOISE)))

    def _predict(self, observation: Any, deterministic: bool = False, **_: Any) -> Tensor:
        """TD3's own drops `deterministic`, which here chooses the hard tree."""
        return self.actor._predict(observation, deterministic or self._always_hard)

    def make_actor(self, features_extractor: Any = None) -> Any:
        """An actor with a new tree and no hidden layers."""
        options = self._update_features_extractor(self.actor_kwargs | {"net_arch": []}, features_extractor)
        head = self._new_head(options["features_dim"])
        if isinstance(head, TunedHead):
            return TunedActor(head, math.exp(self._tree_options["log_std_init"]), **options).to(self.device)
        return self._actor_class(head, **options).to(self.device)

    def _build(self, lr_schedule: Any) -> None:
        super()._build(lr_schedule)  # type: ignore[misc]  # that of SB3's policy
        if (target := getattr(self, "actor_target", None)) is not None:  # TD3's
            self.tree_head.followers.append(target.head)
        per_leaf = [self.actor.leaf_log_std] if isinstance(self.actor, SACActor) else []
        self.actor.optimizer = self._tree_optimizer(self.actor, lr_schedule(1), per_leaf)
        for critic in (self.critic, self.critic_target):
            for network in () if has_parameters(critic.features_extractor) else critic.q_networks:
                network.register_forward_pre_hook(self._critic_input)

    def _critic_input(self, _module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        """A hook, which gives the tree's standardised features to a critic that learns none of its own."""
        head = self.tree_head
        features, actions = inputs[0].tensor_split([head.tree.in_features], dim=1)
        return torch.cat([head.standardize(features), actions], dim=1)


class TreeSACPolicy(PolicyWithCritics, sac.SACPolicy):
    """A tree as the actor of SAC or TQC, for Box actions with any finite bounds.

    In training, the soft tree blends the leaves' means and their log standard deviations. `predict(deterministic=True)`
    is always the hard tree. The attributes, and the arguments for `policy_kwargs`, are those of `TreePolicy`. Two
    differ, and both are for fine-tuning an `init`.

    Args:
        critic_warmup (int | None): the updates of the actor for which `init` is held still, by default 2,000. The
            random steps before `learning_starts` do not count. The tree's rates then rise over 20,000 updates.
        log_std_init (float): the logarithm of the noise, in units of half the action's range, or of five times
            `init`'s usual actions if that is less. By default the noise is a tenth of that. It stays fixed, and an
            `action_noise` adds to it.

    Note:
        With `init` there is no reward for entropy, which would trade the tree's skill for randomness. So `ent_coef`
        has no effect.

        For TQC, `model.policy` is a `raddt_integrations.sb3.contrib.TreeTQCPolicy`. To change that policy, subclass it
        and not this class.
    """


class TreeTD3Policy(PolicyWithCritics, td3.TD3Policy):
    """A tree as the actor of TD3 or DDPG, for Box actions with any finite bounds.

    In training, the soft tree blends the leaves' actions. `predict(deterministic=True)` is always the hard tree. The
    arguments and attributes are those of `TreeSACPolicy`. With `init`, it also explores with that policy's fixed noise.
    TD3 updates its actor at every second step, so `critic_warmup` lasts twice as many steps.
    """

    _actor_class = TD3Actor
    _rates = (10.0, 5.0, 5.0)


class TreeQNetwork(QNetwork):
    """Q = V + scale · advantage. An MLP gives V and the positive scale, so the tree alone decides the best action."""

    def __init__(self, head: Head, **options: Any) -> None:
        super().__init__(**options)
        self.head = head
        self.q_net = nn.Sequential(*create_mlp(self.features_dim, 2, self.net_arch, self.activation_fn))  # V and scale

    def forward(self, obs: Any) -> Tensor:
        features = self.extract_features(obs, self.features_extractor)
        head = self.head
        advantage = head.soft(features)
        centered = torch.sub(advantage, advantage.sum(dim=1, keepdim=True), alpha=1 / advantage.shape[1])
        value, scale = self.q_net(head.standardize(features)).chunk(2, dim=1)
        return value + nn.functional.softplus(scale) * centered

    def _predict(self, observation: Any, deterministic: bool = True) -> Tensor:
        features = self.extract_features(observation, self.features_extractor)
        advantage = self.head.hard(features) if deterministic else self.head.soft(features)
        return advantage.argmax(dim=1)


class TreeDQNPolicy(TreePolicyBase, DQNPolicy):  # type: ignore[misc]  # its `_predict` names the observation otherwise
    """A tree as the policy of DQN, for a Discrete action that starts at 0.

    The tree ranks the actions. An MLP, which `net_arch` sizes, adds the state's value and a scale to make Q-values of
    that ranking. It plays no part in the choice of the action, and is left behind by freezing.

    `depth`, `leaves`, the limits, `tree_lr_scale` and the attributes are those of `TreePolicy`. `init` is refused,
    because DQN would overwrite the leaves with Q-values.
    """

    _rates = (10.0, 10.0, 5.0)
    _head_path, _extractor_path = "q_net.head", "q_net.features_extractor"
    q_net: Any
    q_net_target: Any

    def _prepare(self, action_space: Any, options: dict[str, Any]) -> None:
        if self.initial_tree is not None:
            raise ValueError(
                "DQN cannot fine-tune init: it would overwrite the leaves with Q-values, which a frozen policy "
                "does not hold, and it starts by acting at random. Use PPO with TreePolicy"
            )
        if not isinstance(action_space, Discrete) or action_space.start != 0:
            raise ValueError(f"DQN's action space must be a Discrete that starts at 0, got {action_space}: use PPO")

    def make_q_net(self) -> Any:
        options = self._update_features_extractor(self.net_args, None)
        return TreeQNetwork(self._new_head(options["features_dim"]), **options).to(self.device)

    def _build(self, lr_schedule: Any) -> None:
        super()._build(lr_schedule)
        self.q_net.head.followers.append(self.q_net_target.head)
        self.optimizer = self._tree_optimizer(self.q_net, lr_schedule(1))
