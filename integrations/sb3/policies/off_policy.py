"""A tree as the actor of SAC, TQC, TD3 and DQN.

These differentiate through the action, or have no distribution at all, so their soft tree blends the leaves' values.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import FlattenExtractor, create_mlp
from stable_baselines3.dqn.policies import QNetwork
from stable_baselines3.sac import policies as sac
from stable_baselines3.td3 import policies as td3
from torch import Tensor, nn

from .base import RateFactors, TreePolicyBase, Tuning, has_parameters
from .head import Head, blend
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
        return blend(log_shares, self.head.scaled(actions).clamp(-1, 1))

    def action_log_prob(self, obs: Any) -> tuple[Tensor, Tensor]:
        """For SAC and TQC. The log-probability is given as 0, which takes the entropy out of their objective.

        Its coefficient starts at 1, where it would outweigh the reward, and trade the tree's skill for randomness.
        """
        actions = self._with_noise(self(obs))
        return actions, actions.new_zeros(len(actions))

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        if not deterministic:
            return self._with_noise(self(observation))
        features = self.extract_features(observation, self.features_extractor)
        return self.head.scaled(self.head.hard(features)).clamp(-1, 1)

    def _with_noise(self, actions: Tensor) -> Tensor:
        return (actions + self.noise * torch.randn_like(actions)).clamp(-1, 1)


class PolicyWithCritics(TreePolicyBase):
    """What SAC and TD3 share: a tree as the actor, and MLPs that value a state and an action."""

    _has_tanh = True
    actor: Any
    actor_kwargs: dict[str, Any]
    critic: Any
    critic_target: Any

    def _prepare(self, action_space: Any, options: dict[str, Any]) -> None:
        if self.initial_tree is not None:
            self._tree_options["log_std_init"] = float(options.pop("log_std_init", math.log(NOISE)))

    def _tuning(self) -> Tuning:
        return Tuning(RateFactors(splits=3.0, leaf_constants=3.0, leaf_slopes=3.0), warmup=2000, ramp=20_000)

    def _predict(self, observation: Any, deterministic: bool = False, **_: Any) -> Tensor:
        """TD3's own drops `deterministic`, which here chooses the hard tree."""
        return self.actor._predict(observation, deterministic or self._always_hard)

    @property
    def tree_head(self) -> Head:
        return self.actor.head

    @property
    def tree_extractor(self) -> Any:
        return self.actor.features_extractor

    def _actor(self, actor_class: type, features_extractor: Any) -> Any:
        """An actor with a new tree and no hidden layers."""
        options = self._update_features_extractor(self.actor_kwargs | {"net_arch": []}, features_extractor)
        head = self._new_head(options["features_dim"])
        if isinstance(head, TunedHead):
            return TunedActor(head, math.exp(self._tree_options["log_std_init"]), **options).to(self.device)
        return actor_class(head, **options).to(self.device)

    def _standardize_for_critics(self) -> None:
        """Give the critics the tree's standardised features, unless they learn features of their own."""
        for critic in (self.critic, self.critic_target):
            if not has_parameters(critic.features_extractor):
                for network in critic.q_networks:
                    network.register_forward_pre_hook(self._critic_input)

    def _critic_input(self, _module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        """A hook. A critic's input is the features, followed by the action."""
        n_features = self.tree_head.tree.in_features
        features = inputs[0][:, :n_features]
        actions = inputs[0][:, n_features:]
        return torch.cat([self.tree_head.standardize(features), actions], dim=1)


class SACActor(sac.Actor):
    """A squashed Gaussian whose mean and log standard deviation are both blended over the leaves."""

    def __init__(self, head: Head, **options: Any) -> None:
        super().__init__(**options)
        del self.mu, self.log_std  # SB3's output layers
        self.head = head
        self.leaf_log_std = nn.Parameter(torch.zeros_like(head.tree.leaf_bias))

    def __getstate__(self) -> dict[str, Any]:
        """Without the last batch's distribution, whose tensors are part of a graph and cannot be copied."""
        n_actions = self.leaf_log_std.shape[1]
        unused_distribution = type(self.action_dist)(n_actions)
        return super().__getstate__() | {"action_dist": unused_distribution}

    def get_action_dist_params(self, obs: Any) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        log_shares, values = self.head.branches(self.extract_features(obs, self.features_extractor))
        in_use = self.head.tree.rows_in_use
        leaf_log_std = self.leaf_log_std if in_use is None else self.leaf_log_std[in_use.leaves]
        log_std = (log_shares.exp() @ leaf_log_std).clamp(sac.LOG_STD_MIN, sac.LOG_STD_MAX)
        return blend(log_shares, values), log_std, {}

    def forward(self, obs: Any, deterministic: bool = False) -> Tensor:
        if deterministic:
            return _hard_action(self, obs)
        return super().forward(obs)


class SquashedGaussianPolicy(PolicyWithCritics):
    """Comes before the policy of SAC or TQC."""

    _rates = RateFactors(splits=10.0, leaf_constants=10.0, leaf_slopes=10.0)

    def make_actor(self, features_extractor: Any = None) -> Any:
        return self._actor(SACActor, features_extractor)

    def _build(self, lr_schedule: Any) -> None:
        super()._build(lr_schedule)  # type: ignore[misc]  # that of SB3's policy
        per_leaf = [self.actor.leaf_log_std] if isinstance(self.actor, SACActor) else []
        self.actor.optimizer = self._tree_optimizer(self.actor.parameters(), lr_schedule(1), per_leaf)
        self._standardize_for_critics()


class TD3Actor(td3.Actor):
    """Trains and explores with the blend of the leaves. A deterministic prediction is the hard tree's."""

    def __init__(self, head: Head, **options: Any) -> None:
        super().__init__(**options)
        del self.mu  # SB3's network
        self.head = head

    def forward(self, obs: Tensor) -> Tensor:
        features = self.extract_features(obs, self.features_extractor)
        return self.head.soft(features).tanh()

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        if deterministic:
            return _hard_action(self, observation)
        return self(observation)


def _hard_action(actor: Any, observation: Any) -> Tensor:
    """In SB3's units, in which the bounds are ±1."""
    values = actor.head.hard(actor.extract_features(observation, actor.features_extractor))
    if actor.head.small is None:
        return values.tanh()
    low, high = values.new_tensor(np.reshape([actor.action_space.low, actor.action_space.high], (2, -1)))
    return (2 * (values - low) / (high - low) - 1).clamp(-1, 1)


class TreeQNetwork(QNetwork):
    """Q = V + scale · advantage. An MLP gives V and the positive scale, so the tree alone decides the best action."""

    def __init__(self, head: Head, **options: Any) -> None:
        super().__init__(**options)
        self.head = head
        self.q_net = nn.Sequential(*create_mlp(self.features_dim, 2, self.net_arch, self.activation_fn))  # V and scale

    def acts_as_in_training(self) -> bool:
        """Whether any part that chooses the action is in `train()`. The MLP is none of them."""
        return self.head.training or any(module.training for module in self.features_extractor.modules())

    def extract_features(self, obs: Any, features_extractor: Any) -> Tensor:
        """Flat observations are their own features."""
        is_flat = isinstance(self.observation_space, Box) and obs.ndim == 2
        if is_flat and type(features_extractor) is FlattenExtractor:
            return obs.float()
        return super().extract_features(obs, features_extractor)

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
