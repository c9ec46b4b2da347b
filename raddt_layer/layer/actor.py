"""TreeActor: a tree as the policy of a policy-gradient method, in plain torch."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from .. import checks
from ..frozen.output_map import OutputMap
from ..frozen.tree import FrozenTree, with_scaled_values
from .leaves import Leaves
from .mixture import LeafMixture
from .router import Router, norms
from .tree import DEFAULT_DEPTH, HardObliqueTree

# The parameters are stored divided by these, so that under Adam they learn so much faster than a network's.
_SPLIT_GAIN = 10.0
_LEAF_GAINS = {"constant": 30.0, "linear": 10.0}


class TreeHolder(nn.Module):
    """What `TreeActor` and the heads of SB3's policies share: a tree whose statistics move only when it is told so."""

    mean: Tensor  # copies of the tree's statistics
    scale: Tensor

    def __init__(self, tree: HardObliqueTree) -> None:
        super().__init__()
        self.tree = tree.eval()
        self._read_statistics()
        self.register_load_state_dict_post_hook(self._read_statistics)

    def standardize(self, features: Tensor) -> Tensor:
        """The features as the tree sees them. A critic may take these too."""
        return (features - self.mean) / self.scale

    def has_learnt(self) -> bool:
        """Whether training has begun on the tree, in this process or before it was saved."""
        return any(parameter.any() for parameter in leaf_parameters(self.tree))

    def take_first_statistics(self, features: Tensor) -> None:
        """While the leaves are equal this changes no output. A feature that has not varied yet gets the spread 1."""
        unit = (features == features[0]).all(dim=0).to(features.dtype)
        self.tree.update_statistics(torch.cat([features + unit, features - unit]))
        self._read_statistics()

    def train(self, mode: bool = True) -> Self:
        """The tree stays in `eval()`, where it is the hard one."""
        self.training = mode
        return self

    def _read_statistics(self, *_: Any) -> None:
        for name, value in zip(("mean", "scale"), self.tree.input_statistics(), strict=True):
            self.register_buffer(name, value, persistent=False)

    def _leaf_values(self, rows: Tensor) -> Tensor:
        values = Leaves.of(self.tree).values(rows)
        return values.unsqueeze(0) if values.ndim == 2 else values


class TreeActor(TreeHolder):
    """A tree that maps observations (..., n_observations) to a torch distribution of actions, for PPO and its kin.

    The distribution draws a leaf by the soft tree's weights, and then that leaf's action. Neither `train()`, `eval()`
    nor the other rows of the batch change it. Its `mode` is the hard tree's action, which `freeze` keeps.

    Train it as you would a network, with Adam at about 3e-4 over its `parameters()`, and call `observe` after each
    rollout. The splits learn their own sharpness. An `AlphaScheduler` multiplies that, and so makes sure that the soft
    tree ends close to the hard one.

    Args:
        n_observations: the width of an observation, which may have any units.
        n_actions: the number of options of a discrete action, a list of those for several choices at once, or the
            number of entries of a continuous action.
        continuous: whether each leaf holds the mean of a Gaussian, in place of logits. Its spread is the parameter
            `log_std`, which starts at 0. Actions are not clipped.
        depth: the levels of splits.
        leaves: "constant" or "linear". By default they are constant for discrete actions, and else linear.

    Examples:
        >>> actor = TreeActor(4, 2, depth=2)
        >>> observations = torch.randn(8, 4)
        >>> policy = actor(observations)
        >>> policy.log_prob(policy.sample()).shape
        torch.Size([8])
        >>> actor.observe(observations)
        >>> actor.freeze().n_leaves
        4

    Note: The distribution
        `log_prob` and `entropy` give one number for each observation, so do not sum them over the action's entries.
        For one choice the entropy is exact, and there are `logits` and `probs`. For other actions it is the mean
        entropy of the leaves, a lower bound that is reached as the tree hardens. There is no `rsample`.
    """

    slowing: Tensor  # what is left of the gains: sharper splits need smaller steps

    def __init__(
        self,
        n_observations: int,
        n_actions: int | Sequence[int],
        continuous: bool = False,
        depth: int = DEFAULT_DEPTH,
        *,
        leaves: str | None = None,
    ) -> None:
        n_observations = checks.integer("n_observations", n_observations, 1, checks.MAX_WIDTH)
        continuous = checks.choice("continuous", continuous, (True, False))
        counts: Any = n_actions if np.ndim(n_actions) == 1 and np.size(n_actions) and not continuous else [n_actions]
        sizes = tuple(checks.integer("n_actions", count, 1, checks.MAX_WIDTH) for count in counts)
        leaves = ("linear" if continuous else "constant") if leaves is None else leaves
        checks.choice("leaves", leaves, checks.LEAF_KINDS)
        super().__init__(blank_tree(n_observations, sum(sizes), depth, leaves))
        self.groups = () if continuous else sizes
        self.log_std = nn.Parameter(torch.zeros(sizes)) if continuous else None
        self.register_buffer("slowing", torch.ones(()))
        self.tree.alpha = 1.0
        self.tree.split_weight.detach().div_(_SPLIT_GAIN)

    def forward(self, observations: Tensor, mask: Tensor | None = None) -> LeafMixture:
        """The policy in these states. With a `mask` (..., options), it takes only options where that is true."""
        rows = self._rows(observations)
        batch_shape = observations.shape[:-1]
        log_shares, values = self.branches(rows)
        policy = LeafMixture(
            log_shares.unflatten(0, batch_shape) if batch_shape else log_shares[0],
            values.expand(len(rows), -1, -1).reshape(*batch_shape, *values.shape[1:]),
            self.log_std,
            self.groups,
            lambda: self.hard(rows).reshape(*batch_shape, values.shape[-1]),
        )
        if mask is not None:
            mask = torch.as_tensor(mask)
            if not self.groups or mask.shape != (*batch_shape, sum(self.groups)):
                raise ValueError(f"mask must have an entry for each discrete option of each row, got {mask.shape}")
            if not all(options.any(dim=-1).all() for options in mask.split(list(self.groups), dim=-1)):
                raise ValueError(f"mask must allow an option of each choice in each row, got {mask}")
            policy.apply_masking(mask)
        return policy

    @torch.no_grad()
    def observe(self, observations: Tensor) -> None:
        """Add observations (..., n_observations) to the statistics that standardise them. The policy stays as it is.

        It rewrites the parameters, so call it between updates, and never between a loss and its optimiser step.
        """
        tree, rows, old_scale = self.tree, self._rows(observations), self.scale
        if not len(rows):
            raise ValueError(f"observations must have at least one row, got shape {tuple(observations.shape)}")
        if not self.has_learnt():
            self.take_first_statistics(rows)
            return
        weight = tree.split_weight.clone()
        tree.update_statistics(rows, keep_tree=True)
        self._read_statistics()
        sharpness = norms(weight * self.scale / old_scale)  # the layer has just divided each split by this
        tree.split_weight.mul_(sharpness.unsqueeze(1))
        tree.split_threshold.mul_(sharpness)

        slowing = max(tree.alpha, 1) ** -0.5
        for parameter in tree.parameters():
            parameter.mul_(self.slowing / slowing)
        self.slowing.fill_(slowing)

    def freeze(self) -> FrozenTree:
        """The hard tree, from a raw observation to the action: the number of each choice, or the Gaussian's mean."""
        tree = with_scaled_values(self.tree.freeze(), float(self._leaf_gain()))
        return tree.replace(output_map=OutputMap("argmax", groups=self.groups) if self.groups else None)

    def branches(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """For (rows, features): log S (rows, leaves), and the leaves' values (rows or 1, leaves, values)."""
        rows = self.standardize(features)
        router = Router.of(self.tree)
        router = router._replace(alpha=router.alpha * (_SPLIT_GAIN * self.slowing), divides_by_norm=False)
        return router.log_shares(rows), self._leaf_gain() * self._leaf_values(rows)

    def hard(self, features: Tensor) -> Tensor:
        """(rows, values): those of each row's own leaf."""
        return self._leaf_gain() * self.tree(features)

    def _rows(self, observations: Tensor) -> Tensor:
        if not isinstance(observations, Tensor):
            raise TypeError(f"observations must be a tensor, got {type(observations).__name__}: use torch.as_tensor")
        checks.width("observations", observations.shape, self.tree.in_features)
        return observations.reshape(-1, self.tree.in_features).to(self.mean.dtype)

    def _leaf_gain(self) -> Tensor:
        return _LEAF_GAINS[self.tree.leaves] * self.slowing


def blank_tree(n_features: int, n_values: int, depth: int, leaves: str) -> HardObliqueTree:
    """With random splits and equal leaves, so that the first policy ignores the observation, whatever its scale."""
    tree = HardObliqueTree(n_features, n_values, depth, leaves=leaves, normalize="manual")
    with torch.no_grad():
        tree.split_weight.copy_(nn.functional.normalize(torch.randn_like(tree.split_weight)))
        for parameter in (tree.split_threshold, *leaf_parameters(tree)):
            parameter.zero_()
    return tree


def leaf_parameters(tree: HardObliqueTree) -> list[nn.Parameter]:
    return [tree.leaf_bias] + ([] if tree.leaf_weight is None else [tree.leaf_weight])
