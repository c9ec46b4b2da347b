"""The four policies that users name. Each joins a tree actor with the policy of SB3's that an algorithm expects."""

from typing import Any

from gymnasium.spaces import Discrete
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy

from .base import RateFactors, TreePolicyBase
from .head import Head
from .off_policy import PolicyWithCritics, SquashedGaussianPolicy, TD3Actor, TreeQNetwork
from .on_policy import MixturePolicy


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

    @staticmethod
    def _variant() -> type:
        from ..contrib import TreeMaskablePolicy

        return TreeMaskablePolicy


class TreeSACPolicy(SquashedGaussianPolicy, SACPolicy):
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

    @staticmethod
    def _variant() -> type:
        from ..contrib import TreeTQCPolicy

        return TreeTQCPolicy


class TreeTD3Policy(PolicyWithCritics, TD3Policy):
    """A tree as the actor of TD3 or DDPG, for Box actions with any finite bounds.

    In training, the soft tree blends the leaves' actions. `predict(deterministic=True)` is always the hard tree. The
    arguments and attributes are those of `TreeSACPolicy`. With `init`, it also explores with that policy's fixed noise.
    TD3 updates its actor at every second step, so `critic_warmup` lasts twice as many steps.
    """

    _rates = RateFactors(splits=10.0, leaf_constants=5.0, leaf_slopes=5.0)

    def make_actor(self, features_extractor: Any = None) -> Any:
        return self._actor(TD3Actor, features_extractor)

    def _build(self, lr_schedule: Any) -> None:
        super()._build(lr_schedule)
        self.actor.head.followers.append(self.actor_target.head)
        self.actor.optimizer = self._tree_optimizer(self.actor.parameters(), lr_schedule(1))
        self._standardize_for_critics()


class TreeDQNPolicy(TreePolicyBase, DQNPolicy):  # type: ignore[misc]  # its `_predict` names the observation otherwise
    """A tree as the policy of DQN, for a Discrete action that starts at 0.

    The tree ranks the actions. An MLP, which `net_arch` sizes, adds the state's value and a scale to make Q-values of
    that ranking. It plays no part in the choice of the action, and is left behind by freezing.

    `depth`, `leaves`, the limits, `tree_lr_scale` and the attributes are those of `TreePolicy`. `init` is refused,
    because DQN would overwrite the leaves with Q-values.
    """

    _rates = RateFactors(splits=10.0, leaf_constants=10.0, leaf_slopes=5.0)
    q_net: Any
    q_net_target: Any

    def _prepare(self, action_space: Any, options: dict[str, Any]) -> None:
        if self.initial_tree is not None:
            raise ValueError(
                "DQN cannot fine-tune init: it would overwrite the leaves with Q-values, which a frozen policy "
                "does not hold, and it starts by acting at random. Use PPO with TreePolicy"
            )

    def make_q_net(self) -> Any:
        if not isinstance(self.action_space, Discrete) or self.action_space.start != 0:
            raise ValueError(
                f"DQN's action space must be a Discrete that starts at 0, got {self.action_space}: use PPO"
            )
        options = self._update_features_extractor(self.net_args, None)
        return TreeQNetwork(self._new_head(options["features_dim"]), **options).to(self.device)

    def _build(self, lr_schedule: Any) -> None:
        super()._build(lr_schedule)
        self.q_net.head.followers.append(self.q_net_target.head)
        self.optimizer = self._tree_optimizer(self.q_net.parameters(), lr_schedule(1))

    def set_training_mode(self, mode: bool) -> None:
        """`predict` asks for evaluation at every step. Reading the modes is much quicker than setting them."""
        if mode or self.training or self.q_net.acts_as_in_training():
            super().set_training_mode(mode)

    @property
    def tree_head(self) -> Head:
        return self.q_net.head

    @property
    def tree_extractor(self) -> Any:
        return self.q_net.features_extractor
