"""The tree inside a policy, and the bookkeeping that all tree policies share."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from gymnasium import spaces as gym_spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from torch import Tensor, nn

from raddt_layer import HardObliqueTree, OutputMap, functional

from . import spaces

_SAMPLE_EVERY = 16  # training batches


class Head(nn.Module):
    """A tree whose soft and hard outputs do not depend on `train()` or `eval()`: SB3 collects in one, and updates in
    the other. Its leaves start equal, so that the first policy ignores the observation, whatever its scale."""

    mean: Tensor  # copies of the tree's statistics
    scale: Tensor

    def __init__(self, tree: HardObliqueTree) -> None:
        super().__init__()
        self.tree = tree.eval()
        self.sample: list[Tensor] = []
        self.followers: list[Head] = []  # target networks, which share the statistics
        self._batches = 0
        self._read_statistics()
        self.register_load_state_dict_post_hook(Head._read_statistics)

    @classmethod
    def fresh(cls, n_features: int, n_values: int, depth: int, leaves: str) -> "Head":
        tree = HardObliqueTree(n_features, n_values, depth, leaves=leaves, normalize="manual")
        with torch.no_grad():
            tree.split_weight.copy_(nn.functional.normalize(torch.randn_like(tree.split_weight)))
            for parameter in (tree.split_threshold, *leaf_parameters(tree)):
                parameter.zero_()
        return cls(tree)

    def train(self, mode: bool = True) -> "Head":
        self.training = mode
        return self

    def hard(self, features: Tensor) -> Tensor:
        return self.tree(features)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """log S (rows, leaves), and the leaves' values (rows or 1, leaves, values)."""
        if self.training:
            if self._batches == 0 and self.is_blank():
                self._take_first_statistics(features.detach())
            elif self._batches % _SAMPLE_EVERY == 0:
                self.sample.append(features.detach())
            self._batches += 1
        # As the tree's own methods, less their checks: on batches as small as RL's those cost more than the maths.
        tree, x = self.tree, self.standardize(features)
        sharpness = tree.alpha / tree.split_weight.norm(dim=1).clamp(min=1e-20)
        violations = functional.violations(
            x, tree.split_weight * sharpness.unsqueeze(1), tree.split_threshold * sharpness
        )
        values = (
            tree.leaf_bias.unsqueeze(0)
            if tree.leaf_weight is None
            else functional.leaf_outputs(x, tree.leaf_bias, tree.leaf_weight)
        )
        return torch.log_softmax(-violations, dim=-1), values

    @torch.no_grad()
    def restandardize(self, features: Tensor) -> None:
        """Add rows to the statistics, and change the parameters so that the hard tree stays the same."""
        tree, old_mean, old_scale = self.tree, self.mean, self.scale
        tree.update_statistics(features)
        self._read_statistics()
        shift, stretch = (self.mean - old_mean) / old_scale, self.scale / old_scale
        tree.split_threshold.sub_(tree.split_weight @ shift)
        norm = tree.split_weight.mul_(stretch).norm(dim=1).clamp(min=1e-20)
        tree.split_weight.div_(norm.unsqueeze(1))
        tree.split_threshold.div_(norm)
        if tree.leaf_weight is not None:
            tree.leaf_bias.add_(tree.leaf_weight @ shift)
            tree.leaf_weight.mul_(stretch)

    def is_blank(self) -> bool:
        return not any(parameter.any() for parameter in leaf_parameters(self.tree))

    def _take_first_statistics(self, features: Tensor) -> None:
        """While the leaves are equal this changes no output. A feature that has not varied yet gets the spread 1."""
        unit = (features == features[0]).all(dim=0).to(features.dtype)
        for head in (self, *self.followers):
            head.tree.update_statistics(torch.cat([features + unit, features - unit]))
            head._read_statistics()

    def standardize(self, features: Tensor) -> Tensor:
        """Also for critics, which unscaled observations would hamper too."""
        return (features - self.mean) / self.scale

    def _read_statistics(self, *_: Any) -> None:
        for name, value in zip(("mean", "scale"), self.tree.input_statistics(), strict=True):
            self.register_buffer(name, value, persistent=False)


def blend(log_shares: Tensor, values: Tensor) -> Tensor:
    return (log_shares.exp().unsqueeze(-1) * values).sum(dim=1)


def leaf_parameters(tree: HardObliqueTree) -> list[nn.Parameter]:
    return [tree.leaf_bias] + ([] if tree.leaf_weight is None else [tree.leaf_weight])


class TreePolicyBase(BasePolicy):
    """Comes before an SB3 policy among the bases of each tree policy."""

    _rates: tuple[
        float, float, float
    ]  # of splits, leaves' constants and leaves' slopes, over the algorithm's, at α = 1
    annealing = False  # set by AlphaCallback
    first_alpha = 1.0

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
        if (
            isinstance(tree_lr_scale, bool)
            or not isinstance(tree_lr_scale, int | float)
            or not 0 < tree_lr_scale < float("inf")
        ):
            raise ValueError(f"tree_lr_scale must be a positive number, got {tree_lr_scale!r}")
        extractor = NatureCNN if spaces.has_image(observation_space) else FlattenExtractor
        options.setdefault(
            "features_extractor_class",
            CombinedExtractor if isinstance(observation_space, gym_spaces.Dict) else extractor,
        )
        leaves = spaces.default_leaves(action_space) if leaves is None else leaves
        self._tree_options: dict[str, Any] = {"depth": depth, "leaves": leaves, "tree_lr_scale": tree_lr_scale}
        self._warned = False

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
        if mode and not (self.annealing or self._warned):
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
        """A tree has few parameters that must travel far, so they need larger steps than an MLP's.

        SB3 overwrites the rate of every group before each update, so the factors are applied around each step.
        """
        tree, scale = self.tree, self._tree_options["tree_lr_scale"]
        groups = [[tree.split_weight, tree.split_threshold], [tree.leaf_bias, *per_leaf], leaf_parameters(tree)[1:]]
        rest = [p for p in parameters if not any(p is own for group in groups for own in group)]
        specs = [
            {"params": group, "tree_factor": scale * factor} for group, factor in zip(groups, self._rates, strict=True)
        ]
        fused = self.optimizer_class is torch.optim.Adam and "foreach" not in self.optimizer_kwargs
        options: dict[str, Any] = ({"fused": True} if fused else {}) | self.optimizer_kwargs | {"lr": rate}
        optimizer: Any = self.optimizer_class([{"params": rest}, *specs], **options)
        plain: list[float] = []

        def before(optimizer: Any, *_: Any) -> None:
            plain[:], slowing = [group["lr"] for group in optimizer.param_groups], max(tree.alpha, 1) ** -0.5
            for group in optimizer.param_groups[1:]:
                group["lr"] *= group["tree_factor"] * slowing

        def after(optimizer: Any, *_: Any) -> None:
            for group, rate in zip(optimizer.param_groups, plain, strict=True):
                group["lr"] = rate

        optimizer.register_step_pre_hook(before)
        optimizer.register_step_post_hook(after)
        return optimizer
