"""What all tree policies share: their options, their optimiser and the statistics of their features."""

import warnings
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Dict
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from torch import Tensor, nn

from raddt_layer import FrozenTree, HardObliqueTree, OutputMap, checks
from raddt_layer.layer.actor import blank_tree, leaf_parameters
from raddt_layer.layer.tree import DEFAULT_DEPTH

from .. import migrations, spaces
from ..frozen.policy import FrozenPolicy, tree_for
from . import algorithms
from .head import Head, attach_rates
from .tuned_head import ALPHA, TunedHead

_LIMITS = ("max_leaf_nodes", "max_features_per_split", "max_features_per_leaf")


class TreePolicyBase(BasePolicy):
    """The options, optimiser and head of a tree policy. It comes before SB3's own policy among the bases.

    A tree has few parameters that must travel far, so they need larger steps than an MLP's. `_rates` are those of its
    splits, its leaves' constants and their slopes at α = 1, as multiples of the algorithm's. Each policy's were found
    by trial: smaller ones learn slowly, and larger ones unsteadily.
    """

    takes_masks = False  # whether it learns to choose among the actions that a mask allows
    annealing = False  # whether an AlphaCallback is raising α. The policy warns once if it is trained without that
    alpha_range = (1.0, 30.0)  # AlphaCallback's default start and end
    _rates: tuple[float, float, float]
    _tuning_rates: tuple[float, float, float]  # the same for an `init`
    _warmup_and_ramp: tuple[int, int]  # of `TunedHead`
    _head_path: str  # where SB3's policy keeps the head, and the features extractor in front of that
    _extractor_path: str
    _has_tanh = False

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        """Refuse an algorithm that cannot train this policy, and give one that needs a variant of it that variant."""
        chosen = algorithms.adapt_to_calling_model(cls) if arguments else cls  # a copy or a pickle has none
        return super().__new__(cls) if chosen is cls else chosen(*arguments, **options)

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        lr_schedule: Any,
        *,
        depth: int | None = None,
        leaves: str | None = None,
        max_leaf_nodes: int | None = None,
        max_features_per_split: int | None = None,
        max_features_per_leaf: int | None = None,
        tree_lr_scale: float = 1.0,
        init: FrozenPolicy | FrozenTree | None = None,
        critic_warmup: int | None = None,
        **options: Any,
    ) -> None:
        if options.get("use_sde"):
            raise ValueError("use_sde=True is not supported by tree policies: pass use_sde=False")
        spaces.check_trainable(observation_space)
        options = _without_numpy(options)
        extractor = options.setdefault("features_extractor_class", _default_extractor(observation_space))
        if critic_warmup is not None and init is None:
            raise ValueError(f"critic_warmup holds a tree that is given as init, got {critic_warmup!r} without one")
        self._tree_options: dict[str, Any] = {
            "depth": _without_numpy(depth),
            "leaves": str(spaces.leaf_kind(action_space, leaves, max_features_per_leaf)),
            "tree_lr_scale": checks.positive("tree_lr_scale", tree_lr_scale),
            "init": tree_for(observation_space, init, action_space),
            "critic_warmup": None if critic_warmup is None else checks.integer("critic_warmup", critic_warmup, 0),
        }
        for name, limit in zip(_LIMITS, (max_leaf_nodes, max_features_per_split, max_features_per_leaf), strict=True):
            if limit is None:
                continue
            if init is not None:
                raise ValueError(f"{name} must be None with init, which keeps its size: shrink it by distill_policy")
            if not only_flattens(extractor, observation_space):
                raise ValueError(f"{name} needs a tree on raw observations, got a {extractor.__name__} or an image")
            self._tree_options[name] = checks.integer(name, limit, 1)
        if init is not None:
            self.alpha_range = (ALPHA, ALPHA)
        self._warned = False
        self._prepare(action_space, options)
        super().__init__(observation_space, action_space, lr_schedule, **options)

    def _prepare(self, action_space: Any, options: dict[str, Any]) -> None:
        """Check what this family of policies needs, and change the `options` that SB3's constructor is about to get."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrations.policy_attributes(state))
        owner = getattr(self, "actor", self)  # SAC and TD3 keep the optimiser in their actor
        attach_rates(owner.optimizer, self.tree_head)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self._tree_options

    @property
    def tree_head(self) -> Head:
        """The module that holds `tree`."""
        return attrgetter(self._head_path)(self)

    @property
    def tree_extractor(self) -> Any:
        """The features extractor in front of `tree`."""
        return attrgetter(self._extractor_path)(self)

    @property
    def tree(self) -> HardObliqueTree:
        """The actor. It takes the features of the policy's extractor."""
        return self.tree_head.hard_tree

    @property
    def limits(self) -> dict[str, Any]:
        """The options that say which trees `learn()` may end on. Empty if there is no limit on the size."""
        options = self._tree_options
        has_limits = options.keys() & _LIMITS
        return {name: options.get(name) for name in ("depth", "leaves", *_LIMITS)} if has_limits else {}

    @property
    def initial_tree(self) -> FrozenTree | None:
        """The tree that was given to fine-tune, if any."""
        return self._tree_options.get("init")

    @property
    def output_map(self) -> OutputMap:
        """From the tree's values to the environment's action."""
        head = self.tree_head
        if isinstance(head, TunedHead):
            return head.mapping
        return spaces.output_map(self.action_space, self._has_tanh and head.small is None)

    def _predict(self, observation: Any, deterministic: bool = False, **masks: Any) -> Tensor:
        return super()._predict(observation, deterministic or self._always_hard, **masks)  # type: ignore[safe-super]

    @property
    def _always_hard(self) -> bool:
        """A small tree has no distribution. Only while `learn()` runs does the dense tree explore in its place."""
        return self.tree_head.small is not None and not self.annealing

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
        return BasePolicy.extract_features(self, observation, self.tree_extractor)

    def set_training_mode(self, mode: bool) -> None:
        """Statistics move only here, after an update, so that a rollout and its update see the same policy."""
        if mode and not self.annealing and self.limits:
            given = " and ".join(name for name in _LIMITS if name in self._tree_options)
            raise ValueError(f"limits on the tree need learn(..., callback=AlphaCallback()): pass it, or drop {given}")
        if mode and not self.annealing and not self._warned:
            self._warned = True
            risk = f"α stays at {self.tree.alpha:g}, so the hard tree may differ from the soft one that is trained"
            if isinstance(self.tree_head, TunedHead) and hasattr(self, "actor"):
                risk = "nothing watches the returns, so the critic may spoil the tree of init"
            warnings.warn(f"{risk}: pass callback=AlphaCallback() to learn()", stacklevel=4)
        if self.training and not mode and self.tree_head.sample:
            self.tree_head.observe_sample()
        super().set_training_mode(mode)

    def _new_head(self, n_features: int) -> Head:
        options, init = self._tree_options, self.initial_tree
        mapping = spaces.output_map(self.action_space)
        if init is None:
            default_depth = max(DEFAULT_DEPTH, (options.get("max_leaf_nodes", 1) - 1).bit_length())
            depth = default_depth if options["depth"] is None else options["depth"]
            return Head(blank_tree(n_features, spaces.n_values(mapping), depth, options["leaves"]))
        own = getattr(init, "output_map", None)
        has_same_bounds = own and own.low and (own.low, own.high) == (mapping.low, mapping.high)  # clipped or squashed
        if not (isinstance(init, FrozenTree) and init.n_features == n_features and (own == mapping or has_same_bounds)):
            raise ValueError(
                f"init must be a FrozenPolicy or its tree, with {n_features} features and {mapping}, "
                f"got {init!r} with {own}"
            )
        one_hot = [level is not None for level in spaces.feature_levels(self.observation_space)]
        if len(one_hot) != n_features:  # the features are an extractor's
            one_hot = [False] * n_features
        warmup, ramp = self._warmup_and_ramp
        return TunedHead(init, one_hot, warmup if options["critic_warmup"] is None else options["critic_warmup"], ramp)

    def _tree_optimizer(
        self, owner: nn.Module, rate: float, per_leaf: Iterable[Tensor] = (), more_groups: Iterable[Any] = ()
    ) -> Any:
        """An optimiser of the owner's parameters. Its first group has those that keep the algorithm's rate.

        Parameters in `per_leaf` learn at the rate of the leaves' constants.
        """
        head = self.tree_head
        tree, scale = head.tree, self._tree_options["tree_lr_scale"]
        of_splits, of_constants, of_slopes = self._tuning_rates if isinstance(head, TunedHead) else self._rates
        leaf_scale = scale * head.leaf_unit() if isinstance(head, TunedHead) else scale
        constants, *slopes = leaf_parameters(tree)
        tree_groups = [
            {"params": [tree.split_weight, tree.split_threshold], "tree_factor": scale * of_splits},
            {"params": [constants, *per_leaf], "tree_factor": leaf_scale * of_constants},
            {"params": slopes, "tree_factor": leaf_scale * of_slopes},
            *more_groups,
        ]
        in_tree = {parameter for group in tree_groups for parameter in group["params"]}
        others = [parameter for parameter in owner.parameters() if parameter not in in_tree]

        options: dict[str, Any] = self.optimizer_kwargs | {"lr": float(rate)}
        if self.optimizer_class is torch.optim.Adam and "foreach" not in options:
            options.setdefault("fused", True)  # on tensors this small, the number of calls decides the time
        optimizer = self.optimizer_class([{"params": others}, *tree_groups], **options)
        attach_rates(optimizer, head)
        return optimizer


def refuse_init(policy: TreePolicyBase) -> None:
    """For a policy whose observations are normalised."""
    if policy.initial_tree is not None:
        raise ValueError("a policy with init takes raw observations: use VecNormalize(env, norm_obs=False)")


def uncompiled(policy: Any) -> Any:
    """The module that `torch.compile` wrapped, or the policy itself. torch has no public name for it."""
    return getattr(policy, "_orig_mod", policy)


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def only_flattens(extractor: type, observation_space: Any) -> bool:
    """Whether a tree after this kind of extractor is one on raw observations."""
    return extractor in (FlattenExtractor, CombinedExtractor) and not spaces.has_image(observation_space)


def _default_extractor(observation_space: Any) -> type:
    """As SB3's MultiInputPolicy, CnnPolicy or MlpPolicy would choose."""
    if isinstance(observation_space, Dict):
        return CombinedExtractor
    return NatureCNN if spaces.has_image(observation_space) else FlattenExtractor


def _without_numpy(value: Any) -> Any:
    """With Python's numbers for NumPy's, which SB3 saves in an optimiser's state but refuses to load."""
    if isinstance(value, dict):
        return {key: _without_numpy(entry) for key, entry in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_without_numpy(entry) for entry in value)
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value
