"""What all tree policies share: their options, their optimiser and the statistics of their features.

A policy's members with an underscore are for its subclasses. Other modules use the functions below the class.
"""

import inspect
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces as gym_spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from torch import Tensor, nn

from raddt_layer import FrozenTree, HardObliqueTree, OutputMap, checks

from . import algorithms, fine_tuning, normalization, spaces
from .fine_tuning import TunedHead
from .frozen_policy import tree_for
from .head import Head, TreeRates, leaf_parameters


class RateFactors(NamedTuple):
    """The learning rates of a tree's parameters at α = 1, as multiples of the algorithm's.

    A tree has few parameters that must travel far, so they need larger steps than an MLP's. Each policy's factors were
    found by trial: smaller ones learn slowly, and larger ones unsteadily.
    """

    splits: float
    leaf_constants: float
    leaf_slopes: float


class Tuning(NamedTuple):
    """How a policy moves a tree that it was given. `warmup` and `ramp` are those of `TunedHead`."""

    rates: RateFactors
    warmup: int
    ramp: int


class TreePolicyBase(BasePolicy):
    """Comes before an SB3 policy among the bases of each tree policy."""

    _rates: RateFactors
    _tuning: Tuning
    _takes_masks = False
    _has_tanh = False
    _annealing = False  # whether an AlphaCallback is raising α
    _alpha_range = (1.0, 30.0)  # AlphaCallback's default start and end

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        """Refuse an algorithm that cannot train this policy, and give one that needs a variant of it that variant."""
        if not arguments:  # a copy or a pickle is being restored
            return super().__new__(cls)
        caller = inspect.stack(context=0)[1].frame.f_locals.get("self")
        suitable = algorithms.class_for(cls, caller)
        normalization.note_start(caller)
        _store_actions_as_floats(caller)
        return super().__new__(cls) if suitable is cls else suitable(*arguments, **options)

    def _configure(
        self,
        observation_space: Any,
        action_space: Any,
        depth: int,
        leaves: str | None,
        tree_lr_scale: float,
        options: dict[str, Any],
    ) -> None:
        """Check the arguments, and fill in SB3's `options`. Call it before SB3's constructor."""
        if options.get("use_sde"):
            raise ValueError("use_sde=True is not supported by tree policies: pass use_sde=False")
        tree_lr_scale = checks.positive("tree_lr_scale", tree_lr_scale)
        options.update(_without_numpy(options))
        options.setdefault("features_extractor_class", _default_extractor(observation_space))
        if leaves is None:
            leaves = spaces.default_leaves(action_space)
        checks.choice("leaves", leaves, ("constant", "linear"))
        tree_options = {"depth": depth, "leaves": leaves, "tree_lr_scale": tree_lr_scale}
        self._tree_options: dict[str, Any] = _without_numpy(tree_options)
        self._warned = False

    def _configure_init(self, observation_space: Any, init: Any, critic_warmup: int | None) -> None:
        """Call it after `_configure`."""
        if critic_warmup is not None:
            if init is None:
                raise ValueError(f"critic_warmup holds a tree that is given as init, got {critic_warmup!r} without one")
            critic_warmup = checks.integer("critic_warmup", critic_warmup, 0)
        self._tree_options |= {"init": tree_for(observation_space, init), "critic_warmup": critic_warmup}
        if init is not None:
            self._alpha_range = (fine_tuning.ALPHA, fine_tuning.ALPHA)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        head = self._head()
        if not hasattr(head, "rates"):  # a pickle of the first release
            owner = getattr(self, "actor", self)  # SAC and TD3 keep the optimiser in their actor
            head.rates = TreeRates(owner.optimizer, head.tree)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self._tree_options

    @property
    def tree(self) -> HardObliqueTree:
        """The actor. It takes the features of the policy's extractor."""
        return self._head().tree

    @property
    def output_map(self) -> OutputMap:
        """From the tree's values to the environment's action."""
        head = self._head()
        return head.mapping if isinstance(head, TunedHead) else spaces.output_map(self.action_space, self._has_tanh)

    def scale_action(self, action: np.ndarray) -> np.ndarray:
        return spaces.scaled(self.action_space, action)

    def unscale_action(self, scaled_action: np.ndarray) -> np.ndarray:
        """SB3's last step before the environment. It rounds an integer action, as the frozen tree will."""
        space: Any = self.action_space
        low, high = space.low.astype(float), space.high.astype(float)
        actions = low + (scaled_action + 1) / 2 * (high - low) if self._has_tanh else scaled_action
        return spaces.as_actions(space, actions.clip(low, high))

    def tree_features(self, observation: Any) -> Tensor:
        """The tree's input for observations from `obs_to_tensor`."""
        return BasePolicy.extract_features(self, observation, self._tree_extractor())

    def set_training_mode(self, mode: bool) -> None:
        """Statistics move only here, after an update, so that a rollout and its update see the same policy."""
        if mode and not self._annealing and not self._warned:
            self._warned = True
            risk = f"α stays at {self.tree.alpha:g}, so the hard tree may differ from the soft one that is trained"
            if tuned_head(self) is not None and hasattr(self, "actor"):
                risk = "nothing watches the returns, so the critic may spoil the tree of init"
            warnings.warn(f"{risk}: pass callback=AlphaCallback() to learn()", stacklevel=4)
        if self.training and not mode:
            self._update_statistics()
        super().set_training_mode(mode)

    def _update_statistics(self) -> None:
        """Add the features sampled during the update to the statistics of the tree and of its target networks."""
        actor = self._head()
        if not actor.sample:
            return
        features = torch.cat(actor.sample)
        for head in (actor, *actor.followers):
            head.restandardize(features)
            head.sample.clear()

    def _head(self) -> Head:
        """The module that holds the acting tree, wherever SB3's policy keeps its actor."""
        raise NotImplementedError

    def _tree_extractor(self) -> Any:
        """The features extractor in front of that tree."""
        raise NotImplementedError

    def _new_head(self, n_features: int) -> Head:
        init = self._tree_options.get("init")
        if init is not None:
            init = fine_tuning.checked_init(init, self.action_space, n_features)
            warmup = self._tree_options["critic_warmup"]
            warmup = self._tuning.warmup if warmup is None else warmup
            return TunedHead(init, self.observation_space, warmup, self._tuning.ramp)
        n_values = spaces.n_values(spaces.output_map(self.action_space))
        return Head.fresh(n_features, n_values, self._tree_options["depth"], self._tree_options["leaves"])

    def _tree_optimizer(
        self,
        parameters: Iterable[nn.Parameter],
        rate: float,
        per_leaf: Iterable[nn.Parameter] = (),
        more_groups: Iterable[dict[str, Any]] = (),
    ) -> Any:
        """An optimiser of `parameters`. `TreeRates` speeds up all its groups but the first, which has what is left.

        Parameters in `per_leaf` learn at the rate of the leaves' constants.
        """
        head = self._head()
        tree = head.tree
        rates = self._tuning.rates if isinstance(head, TunedHead) else self._rates
        scale = self._tree_options["tree_lr_scale"]
        leaf_scale = scale * head.leaf_unit()
        constants, *slopes = leaf_parameters(tree)
        tree_groups = [
            {"params": [tree.split_weight, tree.split_threshold], "tree_factor": scale * rates.splits},
            {"params": [constants, *per_leaf], "tree_factor": leaf_scale * rates.leaf_constants},
            {"params": slopes, "tree_factor": leaf_scale * rates.leaf_slopes},
            *more_groups,
        ]
        in_tree = {parameter for group in tree_groups for parameter in group["params"]}
        others = [parameter for parameter in parameters if parameter not in in_tree]

        options: dict[str, Any] = self.optimizer_kwargs | {"lr": float(rate)}
        if self.optimizer_class is torch.optim.Adam and "foreach" not in options:
            options.setdefault("fused", True)  # on tensors this small, the number of calls decides the time
        groups: list[dict[str, Any]] = [{"params": others}, *tree_groups]
        optimizer = self.optimizer_class(groups, **options)
        head.rates = TreeRates(optimizer, tree)
        head.rates.keep_pace_of(head)
        return optimizer


def tree_extractor(policy: TreePolicyBase) -> nn.Module:
    """The features extractor in front of the policy's tree."""
    return policy._tree_extractor()


def initial_tree(policy: TreePolicyBase) -> FrozenTree | None:
    """The tree that was given as `init`, if any."""
    return policy._tree_options.get("init")


def tuned_head(policy: TreePolicyBase) -> TunedHead | None:
    """The head of a policy that fine-tunes a given tree, and else None."""
    head = policy._head()
    return head if isinstance(head, TunedHead) else None


def has_learnt(policy: TreePolicyBase) -> bool:
    """Whether training has begun on its tree, in this process or before it was saved."""
    head = policy._head()
    return bool(head.ticks) if isinstance(head, TunedHead) else not head.is_blank()


def takes_masks(policy: TreePolicyBase) -> bool:
    """Whether it was trained to choose among the actions that a mask allows."""
    return policy._takes_masks


def refuse_init(policy: TreePolicyBase) -> None:
    """For a policy whose observations are normalised."""
    if initial_tree(policy) is not None:
        raise ValueError("a policy with init takes raw observations: use VecNormalize(env, norm_obs=False)")


def default_alpha_range(policy: TreePolicyBase) -> tuple[float, float]:
    """The first and the last α that suit this policy."""
    return policy._alpha_range


def set_annealing(policy: TreePolicyBase, annealing: bool) -> None:
    """Tell the policy whether its α is being raised. It warns once if it is trained without that."""
    policy._annealing = annealing


def uncompiled(policy: Any) -> Any:
    """The module that `torch.compile` wrapped, or the policy itself."""
    return getattr(policy, "_orig_mod", policy)


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _store_actions_as_floats(model: Any) -> None:
    """SB3's buffers take the dtype of an integer Box, and would cut off what they hold: a draw, or an action in ±1."""
    buffer = getattr(model, "replay_buffer", getattr(model, "rollout_buffer", None))
    if buffer is not None and spaces.is_integer_box(buffer.action_space):
        buffer.action_space = gym_spaces.Box(-np.inf, np.inf, buffer.action_space.shape)
        buffer.actions = buffer.actions.astype(np.float32)


def _default_extractor(observation_space: Any) -> type:
    """As SB3's MultiInputPolicy, CnnPolicy or MlpPolicy would choose."""
    spaces.check_trainable(observation_space)
    has_image = spaces.has_image(observation_space)
    if isinstance(observation_space, gym_spaces.Dict):
        return CombinedExtractor
    return NatureCNN if has_image else FlattenExtractor


def _without_numpy(value: Any) -> Any:
    """With Python's numbers for NumPy's, which SB3 saves in an optimiser's state but refuses to load."""
    if isinstance(value, dict):
        return {key: _without_numpy(entry) for key, entry in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_without_numpy(entry) for entry in value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return value
