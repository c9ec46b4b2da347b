"""The tree policy for PPO, A2C and their kin."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor, nn

from raddt_layer import FrozenTree

from . import fine_tuning, spaces
from .base import RateFactors, TreePolicyBase, Tuning, has_parameters
from .fine_tuning import TunedHead
from .frozen_policy import FrozenPolicy
from .head import Head
from .mixture import LeafMixture

_WIDE = 20  # action bounds beyond this get a warning
_CRITIC_LAYERS = (64, 64)  # SB3's default
_HIDDEN_GAIN = 2**0.5  # of SB3's orthogonal initialisation
# A good tree's values are large, and at the usual rate the critic's last layer would take long to reach them.
_CATCH_UP = 30.0
# Any change to a leaf changes a continuous action, whereas logits must travel far before another option wins.
_CONTINUOUS_TUNING_RATES = RateFactors(splits=1.0, leaf_constants=1.0, leaf_slopes=1.0)
_FORMER_ALPHA_RANGE = (10.0, 30.0)  # of the first release, with `init`


class MixturePolicy(TreePolicyBase):
    """An actor that draws a leaf and then that leaf's action. It comes before an actor-critic policy of SB3's."""

    action_net: Any  # a Head
    _alpha_range = (1.0, 10.0)  # a mixture nears its hard tree sooner than a blend, and sharper splits stop learning
    _rates = RateFactors(splits=10.0, leaf_constants=30.0, leaf_slopes=10.0)
    _tuning = Tuning(RateFactors(splits=3.0, leaf_constants=10.0, leaf_slopes=3.0), warmup=4096, ramp=100_000)

    if TYPE_CHECKING:  # SB3's policy sets these
        features_dim: int
        ortho_init: bool
        log_std_init: float
        mlp_extractor: Any
        pi_features_extractor: Any
        vf_features_extractor: Any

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
        critic_warmup: int | None = None,
        **options: Any,
    ) -> None:
        self._configure(observation_space, action_space, depth, leaves, tree_lr_scale, options)
        self._mapping = spaces.output_map(action_space)
        self._configure_init(observation_space, init, critic_warmup)
        if isinstance(action_space, Box):
            self._tuning = self._tuning._replace(rates=_CONTINUOUS_TUNING_RATES)
        self._sets_noise = "log_std_init" not in options
        if isinstance(action_space, Box) and init is None:
            _warn_of_wide_bounds(action_space)
        options["net_arch"] = {"pi": [], "vf": _critic_layers(options.get("net_arch"))}
        super().__init__(observation_space, action_space, lr_schedule, **options)

    @property
    def squash_output(self) -> bool:
        """Only then does SB3 pass actions through `unscale_action`, which rounds them."""
        return spaces.is_integer_box(self.action_space)

    def _build(self, lr_schedule: Any) -> None:
        """As SB3's, with a tree for the action's layer."""
        self._build_mlp_extractor()
        self.action_net = self._new_head(self.features_dim)
        self.value_net = nn.Linear(self.mlp_extractor.latent_dim_vf, 1)
        if isinstance(self.action_space, Box):
            self.log_std = nn.Parameter(self._first_log_std())
        if self.ortho_init:
            for module in (self.pi_features_extractor, self.vf_features_extractor, self.mlp_extractor):
                module.apply(lambda layer: self.init_weights(layer, gain=_HIDDEN_GAIN))
            self.init_weights(self.value_net)
        self._learned_features = has_parameters(self.features_extractor)
        catching_up = []
        if isinstance(self.action_net, TunedHead):
            catching_up = [{"params": list(self.value_net.parameters()), "catch_up": _CATCH_UP}]
        self.optimizer = self._tree_optimizer(self.parameters(), lr_schedule(1), more_groups=catching_up)

    def _first_log_std(self) -> Tensor:
        if isinstance(self.action_net, TunedHead) and self._sets_noise:
            return (fine_tuning.NOISE * self.action_net.reach()).log()
        return torch.full((spaces.n_values(self._mapping),), float(self.log_std_init))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """The first release padded `init` to a complete tree. Its files load into such a tree, and learn on as then."""
        has_tree = f"{prefix}action_net.tree.leaf_bias" in state_dict
        if isinstance(self.action_net, TunedHead) and has_tree and f"{prefix}action_net.ticks" not in state_dict:
            self.action_net = fine_tuning.former_head(self._tree_options["init"]).to(self.device)
            self._alpha_range = _FORMER_ALPHA_RANGE
            self.optimizer = self._tree_optimizer(self.parameters(), self.optimizer.defaults["lr"])
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def forward(self, obs: Any, deterministic: bool = False, **masks: Any) -> tuple[Tensor, Tensor, Tensor]:
        """SB3 calls this once for each step of its environments, and not to predict or to update."""
        actions, values, log_probabilities = super().forward(obs, deterministic, **masks)
        if isinstance(self.action_net, TunedHead):
            self.action_net.ticks += len(actions)
        return actions, values, log_probabilities

    def _head(self) -> Head:
        return self.action_net

    def _tree_extractor(self) -> Any:
        return self.pi_features_extractor

    def _build_mlp_extractor(self) -> None:
        super()._build_mlp_extractor()  # type: ignore[misc]  # that of SB3's policy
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
        return LeafMixture(log_shares, values, log_std, self._mapping, lambda: head.hard(latent_pi), head.pace())


class TreePolicy(MixturePolicy, ActorCriticPolicy):
    """A tree as the actor of PPO, A2C, TRPO or MaskablePPO, for Box, Discrete, MultiDiscrete and MultiBinary actions.

    In training, each leaf holds a distribution of actions. The soft tree draws a leaf, and that leaf draws the action.
    `predict(deterministic=True)` is always the hard tree. Pass the arguments below in `policy_kwargs`, along with any
    of `ActorCriticPolicy`'s but `use_sde`, which is refused.

    Args:
        depth (int): the levels of splits, by default 3.
        leaves (str | None): "constant" or "linear". By default they are constant for discrete actions, and linear for
            continuous ones.
        tree_lr_scale (float): multiplies the tree's learning rates, by default by 1. These are already 5 to 30 times
            the algorithm's rate, divided by √α.
        init (FrozenPolicy | FrozenTree | None): a policy to fine-tune, in place of `depth` and `leaves`. It takes raw
            observations, so do not normalise them.
        critic_warmup (int | None): the steps for which `init` is held still while the critic learns, by default 4,096.
            The tree's learning rates then rise from 0 over 100,000 steps.
        log_std_init (float): the logarithm of the first noise in a continuous action, in the action's units. The noise
            is then learnt. With `init`, it starts at a tenth of half the action's range by default, or at half the
            size of `init`'s usual actions if that is less.
        net_arch (list | dict | None): sizes the critic. It never puts layers before the tree.
        features_extractor_class (type): by default what SB3 would choose for the space, so Dict observations and
            images need no setting.

    Attributes:
        tree (HardObliqueTree): the actor. It takes `tree_features(observation)`, for observations from `obs_to_tensor`.
        output_map (OutputMap): turns the tree's values into the environment's action.

    Note:
        The policy standardises observations for the tree, and rescales those of extreme size for the critic. Its
        statistics change only after an update, and leave the hard tree as it was. A copy or a pickle of the policy
        keeps the tree's learning rates.

        With `init`, the tree keeps its shape, zeros, names, input clip, leaf bounds and output map. Until it moves,
        freezing gives exactly the actions of `init`. A constant leaf tries another discrete action in 5 % of its
        steps; for that, its values are rescaled in a way that keeps their ranking.

        TRPO applies `target_kl` to the leaf and the action together, which is never looser than a limit on the action
        alone. It uses no learning rate for the tree, so `tree_lr_scale` has no effect.

        For MaskablePPO, `model.policy` is a `raddt_integrations.sb3.contrib.TreeMaskablePolicy`. To change that policy,
        subclass it and not this class.
    """


def _warn_of_wide_bounds(action_space: Box) -> None:
    widest = np.abs([action_space.low, action_space.high]).max()
    if _WIDE < widest < np.inf:
        warnings.warn(
            f"PPO and A2C explore around 0 in steps of about 1, which is little in {action_space}: use gymnasium's "
            "RescaleAction and undo it with the frozen policy's rescale_action, or use SAC or TD3, which scale actions "
            "themselves",
            stacklevel=3,
        )


def _critic_layers(net_arch: Any) -> Any:
    """The widths of the critic's hidden layers, from any form of SB3's `net_arch`."""
    if net_arch is None:
        return list(_CRITIC_LAYERS)
    if isinstance(net_arch, dict):
        return net_arch.get("vf", list(_CRITIC_LAYERS))
    return net_arch
