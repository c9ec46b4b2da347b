"""The tree inside a policy, and the rates at which it learns."""

from typing import Any

import torch
from torch import Tensor

from raddt_layer import FrozenTree, HardObliqueTree
from raddt_layer.layer.actor import TreeHolder
from raddt_layer.layer.module import blank_layer

from .. import migrations

_SAMPLE_EVERY = 16  # training batches, of which one is kept for the statistics: more would only cost time
_CRITIC_SPREAD = (1, 5)


class Head(TreeHolder):
    """Holds the tree of an SB3 policy, and keeps the statistics of its features.

    Unlike a `TreeActor` it stores no gains: `attach_rates` speeds the tree up in the optimiser, and α alone sets the
    sharpness. SB3 shows a policy no rollout, so the head keeps a `sample` of its training batches to `observe`.
    """

    small: HardObliqueTree | None  # a tree within the policy's limits, which is the hard one while it is there
    critic_unit: Tensor  # these two follow from the statistics: see `temper`
    critic_mean: Tensor

    def __init__(self, tree: HardObliqueTree) -> None:
        super().__init__(tree)
        self.small = None
        self.sample: list[Tensor] = []
        self.followers: list[Head] = []  # target networks, which share the statistics
        self._batches = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrations.head_attributes(self, state))
        self._read_statistics()

    def pace(self) -> float:
        """The share of its learning rates that the tree now has. It is below 1 only early in fine-tuning."""
        return 1.0

    def branches(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """For (rows, features): log S (rows, leaves), and the leaves' values (rows or 1, leaves, values)."""
        self._note_batch(features)
        rows = self.standardize(features)
        return self.tree.route_standardized(rows), self._leaf_values(rows)

    def hard(self, features: Tensor) -> Tensor:
        """(rows, values): those of each row's own leaf."""
        return self.hard_tree(features)

    def soft(self, features: Tensor) -> Tensor:
        """(rows, values): the blend of the leaves."""
        self._note_batch(features)
        return self.tree.soft_outputs(features)

    def observe(self, observations: Tensor) -> None:
        """Add them to the statistics. The hard tree stays the same; the soft one does not, as splits keep unit norm."""
        self.tree.update_statistics(observations, keep_tree=True)
        self._read_statistics()

    def observe_sample(self) -> None:
        """Add the features that were sampled during an update to its statistics, and to those of its followers."""
        features = torch.cat(self.sample)
        for head in (self, *self.followers):
            head.observe(features)
            head.sample.clear()

    def freeze(self) -> FrozenTree:
        """The hard tree, from the features to the leaves' values."""
        return self.hard_tree.freeze()

    @property
    def hard_tree(self) -> HardObliqueTree:
        return self.tree if self.small is None else self.small

    def hold_small(self, tree: FrozenTree | None) -> None:
        """Set `small`, from a tree that gives scores of discrete options, or actions in the environment's units."""
        for head in (self, *self.followers):  # SB3 pairs their parameters
            head.small = None if tree is None else HardObliqueTree.from_frozen(tree).to(self.mean).eval()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        self.small = None
        if f"{prefix}small.leaf_bias" in state_dict:  # a tree that is not complete takes any stored shape
            leaves = "linear" if f"{prefix}small.leaf_weight" in state_dict else "constant"
            sizes = self.tree.in_features, self.tree.out_features
            options: dict[str, Any] = {"shape": ((0, 0), 0), "leaves": leaves, "normalize": False}
            self.small = blank_layer(HardObliqueTree, self.mean.device, *sizes, **options).eval()
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _note_batch(self, features: Tensor) -> None:
        if not self.training:
            return
        if self._batches == 0 and not self.has_learnt():
            for head in (self, *self.followers):
                head.take_first_statistics(features.detach())
        elif self._batches % _SAMPLE_EVERY == 0:
            self.sample.append(features.detach())
        self._batches += 1

    def temper(self, features: Tensor) -> Tensor:
        """The input of an on-policy critic: each feature rescaled just enough for a spread of 1 to 5, and a mean in ±1.

        Features are not standardised fully, because a critic that sees their sizes overrates large, rare states. That
        draws the policy to explore them. With standardised features, it often fails to find a sparse reward.
        """
        return torch.addcdiv(self.critic_mean, features - self.mean, self.critic_unit)

    def _read_statistics(self, *_: Any) -> None:
        super()._read_statistics()
        unit = self.scale / self.scale.clamp(*_CRITIC_SPREAD)
        self.register_buffer("critic_unit", unit, persistent=False)
        self.register_buffer("critic_mean", (self.mean / unit).clamp(-1, 1), persistent=False)


def attach_rates(optimizer: torch.optim.Optimizer, head: Head) -> None:
    """Multiply the rates of an optimiser's groups around each step, since SB3 overwrites them before each update.

    A group with a `tree_factor` is that much faster, and slows with the head's pace and with α. One with a `catch_up`
    factor is that much faster while the tree is held, and one with a `value_size` always.
    """
    plain_rates: list[float] = []

    def multiply(*_: Any) -> None:
        plain_rates[:] = [group["lr"] for group in optimizer.param_groups]
        pace = head.pace()
        slowing = pace * max(head.tree.alpha, 1) ** -0.5
        for group in optimizer.param_groups:
            if "tree_factor" in group:
                group["lr"] *= group["tree_factor"] * slowing
            else:
                group["lr"] *= group.get("value_size", 1) * group.get("catch_up", 1) ** (1 - pace)

    def restore(*_: Any) -> None:
        for group, rate in zip(optimizer.param_groups, plain_rates, strict=True):
            group["lr"] = rate

    if vars(optimizer).setdefault("tree_rates", multiply) is multiply:  # a copy loses both the hooks and this mark
        optimizer.register_step_pre_hook(multiply)
        optimizer.register_step_post_hook(restore)
        optimizer.register_load_state_dict_pre_hook(migrations.optimizer_groups)
