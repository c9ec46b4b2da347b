"""A tree as the actor of PPO, A2C and their kin."""

import math
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor, distributions, nn

from raddt_layer import OutputMap
from raddt_layer.layer.mixture import LeafMixture

from .. import migrations, spaces
from .base import TreePolicyBase, has_parameters
from .head import Head
from .tuned_head import NOISE, TunedHead

_WIDE = 20  # action bounds beyond this get a warning
_CRITIC_LAYERS = (64, 64)  # SB3's default
_HIDDEN_GAIN = 2**0.5  # of SB3's orthogonal initialisation
# At the usual rate the critic's last layer takes long to reach large values. Its hidden units saturate to get there
# sooner, and it then gives all states one value. The tree follows such advice for the next few steps, and stalls.
_CATCH_UP = 30.0


class PolicyMixture(LeafMixture):
    """The head's distribution as SB3 and sb3-contrib ask for one. Its actions have the environment's numbers."""

    def __init__(self, head: Head, features: Tensor, log_std: Tensor | None, mapping: OutputMap, shape: Any) -> None:
        super().__init__(*head.branches(features), log_std, mapping.groups or (), lambda: head.hard(features))
        self.offsets = features.new_tensor(mapping.offsets).long() if any(mapping.offsets or ()) else None
        self.action_shape = shape
        self.pace = head.pace()  # the share of its usual step that TRPO may take

    @property
    def distribution(self) -> "PolicyMixture":
        """TRPO asks torch for the divergence between two of these."""
        return self

    def log_prob(self, value: Tensor) -> Tensor:
        actions = value.reshape(self.batch_shape + self.event_shape)
        return super().log_prob(actions if self.offsets is None else actions - self.offsets)

    def entropy(self) -> Tensor | None:  # type: ignore[override]
        """None where there is no closed form; SB3 then estimates it from the log-probabilities."""
        return super().entropy() if self.is_one_choice else None

    def get_actions(self, deterministic: bool = False) -> Tensor:
        options = super().mode if deterministic else super().sample()
        return (options if self.offsets is None else options + self.offsets).reshape(-1, *self.action_shape)

    def sample(self) -> Tensor:  # type: ignore[override]
        return self.get_actions()

    def mode(self) -> Tensor:  # type: ignore[override]
        return self.get_actions(deterministic=True)

    def in_each_leaf(self) -> list[distributions.Distribution]:
        """The independent parts of the action, each for (rows or 1, leaves)."""
        if self.std is None:
            groups = self.values.split(self.groups, dim=-1)
            return [distributions.Categorical(logits=logits, validate_args=False) for logits in groups]
        return [distributions.Independent(distributions.Normal(self.values, self.std, validate_args=False), 1)]


@distributions.register_kl(PolicyMixture, PolicyMixture)
def _divergence(new: PolicyMixture, old: PolicyMixture) -> Tensor:
    """(rows,): that of leaf and action together. It has a closed form, and is never less than that of the action alone.

    It grows with the square of a step, so dividing it by the square of the pace shortens the step in proportion. At a
    pace of 0 no step is within the limit.
    """
    parts = zip(new.in_each_leaf(), old.in_each_leaf(), strict=True)
    within_leaves = sum(distributions.kl_divergence(*pair) for pair in parts)
    divergence = (new.log_shares.exp() * (new.log_shares - old.log_shares + within_leaves)).sum(dim=1)
    return divergence / new.pace**2 if new.pace > 0 else divergence + math.inf


class MixturePolicy(TreePolicyBase):
    """An actor that draws a leaf and then that leaf's action. It comes before an actor-critic policy of SB3's."""

    action_net: Any  # a Head
    alpha_range = (1.0, 10.0)  # a mixture nears its hard tree sooner than a blend, and sharper splits stop learning
    _rates = (10.0, 30.0, 10.0)
    _warmup_and_ramp = (4096, 100_000)
    _head_path, _extractor_path = "action_net", "pi_features_extractor"

    if TYPE_CHECKING:  # SB3's policy sets more attributes

        def __getattr__(self, name: str) -> Any: ...

    def _prepare(self, action_space: Any, options: dict[str, Any]) -> None:
        self._mapping = spaces.output_map(action_space)
        self._sets_noise = "log_std_init" not in options
        # Any change to a leaf changes a continuous action, whereas logits must travel far before another option wins.
        self._tuning_rates = (1.0, 1.0, 1.0) if isinstance(action_space, Box) else (3.0, 10.0, 3.0)
        widest = np.abs([action_space.low, action_space.high]).max() if isinstance(action_space, Box) else 0
        if _WIDE < widest < np.inf and self.initial_tree is None:
            warnings.warn(
                f"PPO and A2C explore around 0 in steps of about 1, which is little in {action_space}: use gymnasium's "
                "RescaleAction and undo it with the frozen policy's rescale_action, or use SAC or TD3, which scale "
                "actions themselves",
                stacklevel=3,
            )
        net_arch = options.get("net_arch")
        critic = net_arch.get("vf") if isinstance(net_arch, dict) else net_arch
        options["net_arch"] = {"pi": [], "vf": list(_CRITIC_LAYERS) if critic is None else critic}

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
        self.optimizer = self._tree_optimizer(self, lr_schedule(1), more_groups=[last_layer])

    def _first_log_std(self) -> Tensor:
        if isinstance(self.action_net, TunedHead) and self._sets_noise:
            return (NOISE * self.action_net.reach()).log()
        return torch.full((spaces.n_values(self._mapping),), float(self.log_std_init))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        tuned = self.initial_tree if isinstance(self.tree_head, TunedHead) else None
        if (tree := migrations.padded_tree(tuned, state_dict, f"{prefix}action_net.")) is not None:
            self.action_net, self.alpha_range = Head(tree).to(self.device), migrations.PADDED_ALPHA_RANGE
            self.optimizer = self._tree_optimizer(self, self.optimizer.defaults["lr"])
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def forward(self, obs: Any, deterministic: bool = False, **masks: Any) -> tuple[Tensor, Tensor, Tensor]:
        """SB3 calls this once for each step of its environments, and not to predict or to update."""
        actions, values, log_probabilities = super().forward(obs, deterministic, **masks)
        if isinstance(self.action_net, TunedHead):
            self.action_net.ticks += len(actions)
        elif "value_size" in (last_layer := self.optimizer.param_groups[-1]):
            last_layer["value_size"] = min(max(float(values.detach().abs().mean()), 1.0), _CATCH_UP)
        return actions, values, log_probabilities

    def _build_mlp_extractor(self) -> None:
        super()._build_mlp_extractor()  # type: ignore[misc]  # that of SB3's policy
        self.mlp_extractor.value_net.register_forward_pre_hook(self._critic_input)

    def _critic_input(self, _module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        """A hook, which brings raw features of extreme size into a range that the critic can learn from."""
        (features,) = inputs
        return features if self._learned_features else self.action_net.temper(features)

    def _get_action_dist_from_latent(self, latent_pi: Tensor) -> PolicyMixture:
        """The actor has no hidden layers, so `latent_pi` is the features."""
        log_std = self.log_std if isinstance(self.action_space, Box) else None
        return PolicyMixture(self.action_net, latent_pi, log_std, self._mapping, self.action_space.shape)


class TreePolicy(MixturePolicy, ActorCriticPolicy):  # type: ignore[misc]  # another distribution
    """A tree as the actor of PPO, A2C, TRPO or MaskablePPO, for Box, Discrete, MultiDiscrete and MultiBinary actions.

    In training, each leaf holds a distribution of actions. The soft tree draws a leaf, and that leaf draws the action.
    `predict(deterministic=True)` is always the hard tree. Pass the arguments below in `policy_kwargs`, along with any
    of `ActorCriticPolicy`'s but `use_sde`, which is refused.

    Args:
        depth (int | None): the levels of splits. By default it is 3, and no limit where there is `max_leaf_nodes`.
        max_leaf_nodes (int | None): the most leaves of the tree on which `learn()` ends. See the note on limits.
        max_features_per_split (int | None): the most entries of the observation that one of its splits may use.
        max_features_per_leaf (int | None): the same for the formulas of one leaf.
        leaves (str | None): "constant" or "linear". By default they are constant for discrete actions, unless
            `max_features_per_leaf` is set, and linear for continuous ones.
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

    Note: Limits
        They need `AlphaCallback`. The algorithm trains a dense tree for 40 % of the steps of `learn()`. In the rest,
        small trees play and imitate it, and the best is tuned on its return, as in `distill_policy`. That one is then
        the policy's `tree`, which `freeze_policy` and `predict` use, deterministic or not. Other callbacks see only the
        first part. The dense tree stays in the model, and a later `learn()` trains it on.

    Note:
        The policy standardises observations for the tree, and rescales those of extreme size for the critic. Its
        statistics change only after an update, and leave the hard tree as it was. A copy or a pickle of the policy
        keeps the tree's learning rates. Without `init`, the rate of the critic's last layer is multiplied by the size
        of its values, up to 30 times: a critic that is slow to reach large returns lets the tree stall.

        With `init`, the tree keeps its shape, zeros, names, input clip, leaf bounds and output map. Until it moves,
        freezing gives exactly the actions of `init`. A constant leaf tries another discrete action in 5 % of its
        steps; for that, its values are rescaled in a way that keeps their ranking.

        TRPO applies `target_kl` to the leaf and the action together, which is never looser than a limit on the action
        alone. It uses no learning rate for the tree, so `tree_lr_scale` has no effect.

        For MaskablePPO, `model.policy` is a `raddt_integrations.sb3.contrib.TreeMaskablePolicy`. To change that policy,
        subclass it and not this class.
    """
