"""The tree inside a policy, and the rates at which it learns."""

from typing import Any

import torch
from torch import Tensor, nn

from raddt_layer import FrozenTree, HardObliqueTree, OutputMap, TreeActor

from .. import migrations
from .mixture import PolicyMixture

_SAMPLE_EVERY = 16  # training batches, of which one is kept for the statistics: more would only cost time
_CRITIC_SPREAD = (1, 5)


class Head(TreeActor):
    """A `TreeActor` around any tree, for an algorithm that has its own noise, and `TreeRates` in its optimiser.

    So it needs no gains: its values are the tree's own, and α alone sets the sharpness. SB3 shows a policy no rollout,
    so it keeps a `sample` of its training batches to `observe`.
    """

    small: HardObliqueTree | None  # a tree within the policy's limits, which is the hard one while it is there
    critic_unit: Tensor  # these two follow from the statistics: see `temper`
    critic_mean: Tensor

    def __init__(self, tree: HardObliqueTree) -> None:
        nn.Module.__init__(self)
        self._hold(tree)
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

    def leaf_unit(self) -> float:
        """What the rates of the leaves are multiplied by, to suit the units of their values."""
        return 1.0

    def forward(self, features: Tensor, mapping: OutputMap, log_std: Tensor | None) -> PolicyMixture:  # type: ignore[override]
        return PolicyMixture(*self.branches(features), log_std, mapping, lambda: self.hard(features), self.pace())

    def branches(self, features: Tensor) -> tuple[Tensor, Tensor]:
        self._note_batch(features)
        rows = self.standardize(features)
        return self.tree.route_standardized(rows), self._leaf_values(rows)

    def hard(self, features: Tensor) -> Tensor:
        return self.hard_tree(features)

    def soft(self, features: Tensor) -> Tensor:
        """(rows, values): the blend of the leaves."""
        self._note_batch(features)
        return self.tree.soft_outputs(features)

    def observe(self, observations: Tensor) -> None:
        """Only the hard tree stays the same, since each split keeps its unit norm."""
        self.tree.update_statistics(observations, keep_tree=True)
        self._read_statistics()

    def freeze(self) -> FrozenTree:
        """The hard tree, from the features to the leaves' values."""
        return self.hard_tree.freeze()

    @property
    def hard_tree(self) -> HardObliqueTree:
        return self.tree if self.small is None else self.small

    def hold_small(self, tree: FrozenTree | None) -> None:
        """Its values are scores of discrete options, or continuous actions in the environment's units."""
        for head in (self, *self.followers):  # SB3 pairs their parameters
            head.small = None if tree is None else HardObliqueTree.from_frozen(tree).to(self.mean).eval()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if f"{prefix}small.leaf_bias" in state_dict:  # a tree that is not complete takes any stored shape
            leaves = "linear" if f"{prefix}small.leaf_weight" in state_dict else "constant"
            sizes = self.tree.in_features, self.tree.out_features
            blank = HardObliqueTree(*sizes, shape=((0, 0), 0), leaves=leaves, normalize=False, device="meta")
            self.small = blank.to_empty(device=self.mean.device).eval()
        else:
            self.small = None
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _note_batch(self, features: Tensor) -> None:
        if not self.training:
            return
        if self._batches == 0 and not self.has_learnt():
            for head in (self, *self.followers):
                head.take_first_statistics(features.detach())
            self._batches += 1
        else:
            self._keep_for_statistics(features)

    def _keep_for_statistics(self, features: Tensor) -> None:
        if self._batches % _SAMPLE_EVERY == 0:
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


class TreeRates:
    """Multiplies the rates of an optimiser's groups around each step, since SB3 overwrites them before each update.

    The first group keeps its rate. One with a `tree_factor` is that much faster, and slows with the head's pace and
    with α. One with a `catch_up` factor is that much faster while the tree is held, and one with a `value_size`
    always.
    """

    def __init__(self, head: Head) -> None:
        self._head = head

    def attach(self, optimizer: torch.optim.Optimizer) -> None:
        """Unless the optimiser has such rates already. A copy of it loses both the hooks and the mark of them."""
        if vars(optimizer).setdefault("tree_rates", self) is self:
            optimizer.register_step_pre_hook(self._multiply)
            optimizer.register_step_post_hook(self._restore)
            optimizer.register_load_state_dict_pre_hook(migrations.optimizer_groups)

    def _multiply(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._plain = [group["lr"] for group in optimizer.param_groups]
        pace = self._head.pace()
        slowing = pace * max(self._head.tree.alpha, 1) ** -0.5
        for group in optimizer.param_groups[1:]:
            if "catch_up" in group:
                group["lr"] *= group["catch_up"] ** (1 - pace)
            elif "value_size" in group:
                group["lr"] *= group["value_size"]
            else:
                group["lr"] *= group["tree_factor"] * slowing

    def _restore(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group, rate in zip(optimizer.param_groups, self._plain, strict=True):
            group["lr"] = rate


def blend(log_shares: Tensor, values: Tensor) -> Tensor:
    return (log_shares.exp().unsqueeze(-1) * values).sum(dim=1)
