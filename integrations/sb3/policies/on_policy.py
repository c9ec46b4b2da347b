"""A tree as the actor of PPO, A2C and their kin."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from .. import migrations, spaces
from .base import RateFactors, TreePolicyBase, Tuning, has_parameters
from .head import Head
from .mixture import PolicyMixture
from .tuned_head import NOISE, TunedHead

_WIDE = 20  # action bounds beyond this get a warning
_CRITIC_LAYERS = (64, 64)  # SB3's default
_HIDDEN_GAIN = 2**0.5  # of SB3's orthogonal initialisation
# At the usual rate the critic's last layer takes long to reach large values. Its hidden units saturate to get there
# sooner, and it then gives all states one value. The tree follows such advice for the next few steps, and stalls.
_CATCH_UP = 30.0
_DISCRETE_TUNING = Tuning(RateFactors(splits=3.0, leaf_constants=10.0, leaf_slopes=3.0), warmup=4096, ramp=100_000)
# Any change to a leaf changes a continuous action, whereas logits must travel far before another option wins.
_CONTINUOUS_TUNING = _DISCRETE_TUNING._replace(rates=RateFactors(splits=1.0, leaf_constants=1.0, leaf_slopes=1.0))


class MixturePolicy(TreePolicyBase):
    """An actor that draws a leaf and then that leaf's action. It comes before an actor-critic policy of SB3's."""

    action_net: Any  # a Head
    alpha_range = (1.0, 10.0)  # a mixture nears its hard tree sooner than a blend, and sharper splits stop learning
    _rates = RateFactors(splits=10.0, leaf_constants=30.0, leaf_slopes=10.0)

    if TYPE_CHECKING:  # SB3's policy sets these
        features_dim: int
        ortho_init: bool
        log_std_init: float
        mlp_extractor: Any
        pi_features_extractor: Any
        vf_features_extractor: Any

    def _prepare(self, action_space: Any, options: dict[str, Any]) -> None:
        self._mapping = spaces.output_map(action_space)
        self._sets_noise = "log_std_init" not in options
        if isinstance(action_space, Box) and self.initial_tree is None:
            _warn_of_wide_bounds(action_space)
        options["net_arch"] = {"pi": [], "vf": _critic_layers(options.get("net_arch"))}

    def _tuning(self) -> Tuning:
        return _CONTINUOUS_TUNING if isinstance(self.action_space, Box) else _DISCRETE_TUNING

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
        speed = {"catch_up": _CATCH_UP} if isinstance(self.action_net, TunedHead) else {"value_size": 1.0}
        last_layer = {"params": list(self.value_net.parameters())} | speed
        self.optimizer = self._tree_optimizer(self.parameters(), lr_schedule(1), more_groups=[last_layer])

    def _first_log_std(self) -> Tensor:
        if isinstance(self.action_net, TunedHead) and self._sets_noise:
            return (NOISE * self.action_net.reach()).log()
        return torch.full((spaces.n_values(self._mapping),), float(self.log_std_init))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        tuned = self.initial_tree if isinstance(self.tree_head, TunedHead) else None
        if (tree := migrations.padded_tree(tuned, state_dict, f"{prefix}action_net.")) is not None:
            self.action_net, self.alpha_range = Head(tree).to(self.device), migrations.PADDED_ALPHA_RANGE
            self.optimizer = self._tree_optimizer(self.parameters(), self.optimizer.defaults["lr"])
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def forward(self, obs: Any, deterministic: bool = False, **masks: Any) -> tuple[Tensor, Tensor, Tensor]:
        """SB3 calls this once for each step of its environments, and not to predict or to update."""
        actions, values, log_probabilities = super().forward(obs, deterministic, **masks)
        if isinstance(self.action_net, TunedHead):
            self.action_net.ticks += len(actions)
        elif "value_size" in (last_layer := self.optimizer.param_groups[-1]):
            last_layer["value_size"] = min(max(float(values.detach().abs().mean()), 1.0), _CATCH_UP)
        return actions, values, log_probabilities

    @property
    def tree_head(self) -> Head:
        return self.action_net

    @property
    def tree_extractor(self) -> Any:
        return self.pi_features_extractor

    def _build_mlp_extractor(self) -> None:
        super()._build_mlp_extractor()  # type: ignore[misc]  # that of SB3's policy
        self.mlp_extractor.value_net.register_forward_pre_hook(self._critic_input)

    def _critic_input(self, _module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        """A hook, which brings raw features of extreme size into a range that the critic can learn from."""
        (features,) = inputs
        return features if self._learned_features else self.action_net.temper(features)

    def _get_action_dist_from_latent(self, latent_pi: Tensor) -> PolicyMixture:
        """The actor has no hidden layers, so `latent_pi` is the features."""
        return self.action_net(latent_pi, self._mapping, self.log_std if isinstance(self.action_space, Box) else None)


def _warn_of_wide_bounds(action_space: Box) -> None:
    widest = np.abs([action_space.low, action_space.high]).max()
    if _WIDE < widest < np.inf:
        warnings.warn(
            f"PPO and A2C explore around 0 in steps of about 1, which is little in {action_space}: use gymnasium's "
            "RescaleAction and undo it with the frozen policy's rescale_action, or use SAC or TD3, which scale actions "
            "themselves",
            stacklevel=4,
        )


def _critic_layers(net_arch: Any) -> Any:
    """The widths of the critic's hidden layers, from any form of SB3's `net_arch`."""
    if net_arch is None:
        return list(_CRITIC_LAYERS)
    if isinstance(net_arch, dict):
        return net_arch.get("vf", list(_CRITIC_LAYERS))
    return net_arch
