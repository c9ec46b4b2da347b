"""The tree inside a policy, and the rates at which it learns."""

from typing import Any

import torch
from torch import Tensor, nn

from raddt_layer import FrozenTree, HardObliqueTree
from raddt_layer.layer.leaves import Leaves

from .. import migrations

_SAMPLE_EVERY = 16  # training batches, of which one is kept for the statistics: more would only cost time
_CRITIC_SPREAD = (1, 5)


class Head(nn.Module):
    """A tree with separate methods for its soft and its hard outputs, which do not depend on `train()` or `eval()`.

    SB3 collects in one mode and updates in the other, and both must see the same policy. A new tree's leaves are equal,
    so that the first policy ignores the observation, whatever its scale.
    """

    mean: Tensor  # copies of the tree's statistics
    scale: Tensor
    critic_unit: Tensor  # these two follow from those: see `temper`
    critic_mean: Tensor

    def __init__(self, tree: HardObliqueTree) -> None:
        super().__init__()
        self.tree = tree.eval()
        self.sample: list[Tensor] = []
        self.followers: list[Head] = []  # target networks, which share the statistics
        self._batches = 0
        self._read_statistics()
        self.register_load_state_dict_post_hook(self._read_statistics)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrations.head_attributes(self, state))
        self._read_statistics()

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

    def pace(self) -> float:
        """The share of its learning rates that the tree now has. It is below 1 only early in fine-tuning."""
        return 1.0

    def leaf_unit(self) -> float:
        """What the rates of the leaves are multiplied by, to suit the units of their values."""
        return 1.0

    def hard(self, features: Tensor) -> Tensor:
        return self.tree(features)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """log S (rows, leaves), and the leaves' values (rows or 1, leaves, values)."""
        self._observe(features)
        rows = self.standardize(features)
        values = Leaves.of(self.tree).values(rows)
        return self.tree.route_standardized(rows), values.unsqueeze(0) if values.ndim == 2 else values

    def soft(self, features: Tensor) -> Tensor:
        """(rows, values): the blend of the leaves."""
        self._observe(features)
        return self.tree.soft_outputs(features)

    def restandardize(self, features: Tensor) -> None:
        """Add rows to the statistics, and change the parameters so that the hard tree stays the same."""
        self.tree.update_statistics(features, keep_tree=True)
        self._read_statistics()

    def freeze(self) -> FrozenTree:
        """The hard tree, from the features to the leaves' values."""
        return self.tree.freeze()

    def has_learnt(self) -> bool:
        """Whether training has begun on the tree, in this process or before it was saved."""
        return any(parameter.any() for parameter in leaf_parameters(self.tree))

    def _observe(self, features: Tensor) -> None:
        """Note a training batch, for the statistics."""
        if not self.training:
            return
        if self._batches == 0 and not self.has_learnt():
            self._take_first_statistics(features.detach())
            self._batches += 1
        else:
            self._keep_for_statistics(features)

    def _keep_for_statistics(self, features: Tensor) -> None:
        if self._batches % _SAMPLE_EVERY == 0:
            self.sample.append(features.detach())
        self._batches += 1

    def _take_first_statistics(self, features: Tensor) -> None:
        """While the leaves are equal this changes no output. A feature that has not varied yet gets the spread 1."""
        unit = (features == features[0]).all(dim=0).to(features.dtype)
        for head in (self, *self.followers):
            head.tree.update_statistics(torch.cat([features + unit, features - unit]))
            head._read_statistics()

    def standardize(self, features: Tensor) -> Tensor:
        """Also for critics, which unscaled observations would hamper too."""
        return (features - self.mean) / self.scale

    def temper(self, features: Tensor) -> Tensor:
        """The input of an on-policy critic: each feature rescaled just enough for a spread of 1 to 5, and a mean in ±1.

        Features are not standardised fully, because a critic that sees their sizes overrates large, rare states. That
        draws the policy to explore them. With standardised features, it often fails to find a sparse reward.
        """
        return torch.addcdiv(self.critic_mean, features - self.mean, self.critic_unit)

    def _read_statistics(self, *_: Any) -> None:
        for name, value in zip(("mean", "scale"), self.tree.input_statistics(), strict=True):
            self.register_buffer(name, value, persistent=False)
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


def leaf_parameters(tree: HardObliqueTree) -> list[nn.Parameter]:
    return [tree.leaf_bias] + ([] if tree.leaf_weight is None else [tree.leaf_weight])
