"""The tree policy for PPO and A2C."""

import warnings
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor, nn

from raddt_layer import FrozenTree, HardObliqueTree

from . import spaces
from .base import RateFactors, TreePolicyBase, has_parameters
from .frozen_policy import FrozenPolicy, tree_for
from .head import Head
from .mixture import LeafMixture

_WIDE = 20  # action bounds beyond this get a warning
_CRITIC_LAYERS = (64, 64)  # SB3's default
_HIDDEN_GAIN = 2**0.5  # of SB3's orthogonal initialisation

_ALPHA_RANGE_WITH_INIT = (10.0, 30.0)  # a softer tree would not be the one that was given
_INIT_PAIRS = 2000  # of rows, as which the statistics of `init` count, so that the first rollouts move them little


class TreePolicy(TreePolicyBase, ActorCriticPolicy):
    """A tree as the actor of PPO or A2C. It explores with the soft tree; `predict(deterministic=True)` is the hard one.

    Pass these in `policy_kwargs`, along with any of `ActorCriticPolicy`'s. `net_arch` sizes the critic.

    Args:
        depth: of the tree.
        leaves: "constant" or "linear". By default constant for discrete actions, and linear for continuous ones.
        tree_lr_scale: multiplies the tree's learning rates, which are already many times the algorithm's.
        init: a `FrozenPolicy`, or its tree, to start from. It sets the depth and the leaves. It takes raw observations,
            so do not normalise them.
    """

    action_net: Head
    _alpha_range = (1.0, 10.0)  # a mixture nears its hard tree sooner than a blend, and sharper splits stop learning
    _rates = RateFactors(splits=10.0, leaf_constants=30.0, leaf_slopes=10.0)

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        lr_schedule: Any,
        *,
        depth: int = 3,
        leaves: str | None = None,
        tree_lr_scale: float = 1.0,
        init: FrozenPolicy | FrozenTree | None = None,
        **options: Any,
    ) -> None:
        self._configure(observation_space, action_space, depth, leaves, tree_lr_scale, options)
        self._mapping = spaces.output_map(action_space)
        self._tree_options["init"] = tree_for(observation_space, init)
        if isinstance(action_space, Box):
            _warn_of_wide_bounds(action_space)
        options["net_arch"] = {"pi": [], "vf": _critic_layers(options.get("net_arch"))}
        super().__init__(observation_space, action_space, lr_schedule, **options)

    def _build(self, lr_schedule: Any) -> None:
        """As SB3's, with a tree for the action's layer."""
        self._build_mlp_extractor()
        init = self._tree_options["init"]
        if init is None:
            self.action_net = self._new_head(self.features_dim)
        else:
            self._alpha_range = _ALPHA_RANGE_WITH_INIT
            self.action_net = self._head_from(init)
        self.value_net = nn.Linear(self.mlp_extractor.latent_dim_vf, 1)
        if isinstance(self.action_space, Box):
            self.log_std = nn.Parameter(torch.full((spaces.n_values(self._mapping),), float(self.log_std_init)))
        if self.ortho_init:
            for module in (self.pi_features_extractor, self.vf_features_extractor, self.mlp_extractor):
                module.apply(lambda layer: self.init_weights(layer, gain=_HIDDEN_GAIN))
            self.init_weights(self.value_net)
        self._learned_features = has_parameters(self.features_extractor)
        self.optimizer = self._tree_optimizer(self.parameters(), lr_schedule(1))

    def _head_from(self, init: Any) -> Head:
        if not isinstance(init, FrozenTree) or (init.n_features, init.output_map) != (self.features_dim, self._mapping):
            raise ValueError(
                f"init must be a FrozenPolicy or its tree, with {self.features_dim} features and {self._mapping}, "
                f"got {init!r} with {getattr(init, 'output_map', None)}"
            )
        center = np.zeros(init.n_features) if init.feature_center is None else init.feature_center
        scale = 1 if init.feature_scale is None else init.feature_scale
        rows = np.tile([center - scale, center + scale], (_INIT_PAIRS, 1))  # they have that mean and that spread
        bare = init.replace(output_map=None, output_names=None, input_clip=None, leaf_bounds=None)
        first_alpha, _ = self._alpha_range
        return Head(HardObliqueTree.from_frozen(bare, first_alpha, x=rows))

    def _head(self) -> Head:
        return self.action_net

    def _tree_extractor(self) -> Any:
        return self.pi_features_extractor

    def _build_mlp_extractor(self) -> None:
        super()._build_mlp_extractor()
        self.mlp_extractor.value_net.register_forward_pre_hook(self._critic_input)

    def _critic_input(self, _module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        """A hook, which brings raw features of extreme size into a range that the critic can learn from."""
        (features,) = inputs
        return features if self._learned_features else self.action_net.temper(features)

    def _get_action_dist_from_latent(self, latent_pi: Tensor) -> LeafMixture:
        """The actor has no hidden layers, so `latent_pi` is the features."""
        head = self.action_net
        log_shares, values = head(latent_pi)
        log_std = self.log_std if isinstance(self.action_space, Box) else None
        return LeafMixture(log_shares, values, log_std, self._mapping, lambda: head.hard(latent_pi))


def _warn_of_wide_bounds(action_space: Box) -> None:
    widest = np.abs([action_space.low, action_space.high]).max()
    if _WIDE < widest < np.inf:
        warnings.warn(
            f"PPO and A2C explore around 0 in steps of about 1, which is little in {action_space}: use gymnasium's "
            "RescaleAction, or SAC or TD3, which scale actions themselves",
            stacklevel=3,
        )


def _critic_layers(net_arch: Any) -> Any:
    """The widths of the critic's hidden layers, from any form of SB3's `net_arch`."""
    if net_arch is None:
        return list(_CRITIC_LAYERS)
    if isinstance(net_arch, dict):
        return net_arch.get("vf", list(_CRITIC_LAYERS))
    return net_arch
