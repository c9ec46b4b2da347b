"""What all tree policies share: their options, optimiser and statistics."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym_spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from torch import Tensor, nn

from raddt_layer import HardObliqueTree, OutputMap, checks

from . import spaces
from .head import Head, TreeRates, leaf_parameters


def uncompiled(policy: Any) -> Any:
    """The module that `torch.compile` wrapped, or the policy itself."""
    return getattr(policy, "_orig_mod", policy)


def _plain(value: Any) -> Any:
    """With Python's numbers for NumPy's, which SB3 saves in an optimiser's state but refuses to load."""
    if isinstance(value, dict):
        return {key: _plain(entry) for key, entry in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


class TreePolicyBase(BasePolicy):
    """Comes before an SB3 policy among the bases of each tree policy."""

    _rates: tuple[float, float, float]  # of splits, leaves' constants and slopes, over the algorithm's, at α = 1
    _annealing = False  # set by AlphaCallback
    _alpha_range = (1.0, 30.0)  # AlphaCallback's defaults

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
        options.update(_plain(options))
        extractor = NatureCNN if spaces.has_image(observation_space) else FlattenExtractor
        options.setdefault(
            "features_extractor_class",
            CombinedExtractor if isinstance(observation_space, gym_spaces.Dict) else extractor,
        )
        leaves = spaces.default_leaves(action_space) if leaves is None else leaves
        self._tree_options: dict[str, Any] = _plain({"depth": depth, "leaves": leaves, "tree_lr_scale": tree_lr_scale})
        self._warned = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(head := self._head(), "rates"):  # a pickle of the first release
            head.rates = TreeRates(getattr(self, "actor", self).optimizer, head.tree)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self._tree_options

    @property
    def tree(self) -> HardObliqueTree:
        """The actor. It takes the features of the policy's extractor."""
        return self._head().tree

    @property
    def output_map(self) -> OutputMap:
        """From the tree's values to the environment's action."""
        return spaces.output_map(self.action_space, self.squash_output)

    def tree_features(self, observation: Any) -> Tensor:
        """The tree's input for observations from `obs_to_tensor`."""
        return BasePolicy.extract_features(self, observation, self._tree_extractor())

    def set_training_mode(self, mode: bool) -> None:
        """Statistics move only here, after an update, so that a rollout and its update see the same policy."""
        if mode and not (self._annealing or self._warned):
            self._warned = True
            message = f"α stays at {self.tree.alpha:g}, so the hard tree may differ from the soft one that is trained"
            warnings.warn(f"{message}: pass callback=AlphaCallback() to learn()", stacklevel=4)
        if not mode and self.training and (sample := self._head().sample):
            features = torch.cat(sample)
            for head in (self._head(), *self._head().followers):
                head.restandardize(features)
                head.sample.clear()
        super().set_training_mode(mode)

    def _head(self) -> Head:
        raise NotImplementedError

    def _tree_extractor(self) -> Any:
        raise NotImplementedError

    def _new_head(self, n_features: int) -> Head:
        options = self._tree_options
        return Head.fresh(n_features, spaces.n_values(self.output_map), options["depth"], options["leaves"])

    def _tree_optimizer(
        self, parameters: Iterable[nn.Parameter], rate: float, per_leaf: Iterable[nn.Parameter] = ()
    ) -> Any:
        """A tree has few parameters that must travel far, so they need larger steps than an MLP's."""
        tree, scale = self.tree, self._tree_options["tree_lr_scale"]
        groups = [[tree.split_weight, tree.split_threshold], [tree.leaf_bias, *per_leaf], leaf_parameters(tree)[1:]]
        rest = [p for p in parameters if not any(p is own for group in groups for own in group)]
        specs = [
            {"params": group, "tree_factor": scale * factor} for group, factor in zip(groups, self._rates, strict=True)
        ]
        fused = self.optimizer_class is torch.optim.Adam and "foreach" not in self.optimizer_kwargs
        options: dict[str, Any] = ({"fused": True} if fused else {}) | self.optimizer_kwargs | {"lr": float(rate)}
        optimizer: Any = self.optimizer_class([{"params": rest}, *specs], **options)
        self._head().rates = TreeRates(optimizer, tree)
        return optimizer
