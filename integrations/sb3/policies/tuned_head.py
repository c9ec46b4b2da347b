"""Starting from a given tree, `init`, without spoiling it.

Three things spoil a good tree: exploration that makes it fail, a critic that knows nothing yet, and steps of the size
that suits a blank tree. So the tree explores little, is held while the critic learns, and then gathers speed slowly.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raddt_layer import FrozenTree, HardObliqueTree, OutputMap, functional
from raddt_layer.frozen.output_map import option_groups
from raddt_layer.frozen.regions import statistics_of
from raddt_layer.frozen.tree import with_scaled_values, without_output_map
from raddt_layer.layer.leaves import Leaves
from raddt_layer.layer.router import Router
from raddt_layer.layer.tools.conversion import exact_statistics, take_numbers

from .. import migrations
from .head import Head

ALPHA = 30.0  # a softer tree would not be the one that was given
NOISE = 0.1  # the standard deviation of a continuous action, as a share of its `reach`
_MOST_REACH = 5.0  # times the largest usual action: bounds that it never nears say nothing of its scale
_STRAY = 0.05  # how often a constant leaf tries a discrete action other than its own
_RANK_STEP = 0.01  # between the logits of those other actions: it keeps their order, which an action mask asks for
_LOGIT_SPREAD = 8.0  # the least by which a linear leaf's logits typically differ from their mean
_SET_MARGIN = 1e3  # a test of one-hot features has no near misses, so every row counts as this far from it
_TIE = 1e-5  # a margin below this is rounding, and a tie goes left
_UNMOVED = 1e-6  # of a parameter's size: a smaller change is rounding


class TunedHead(Head):
    """A layer that starts as `init`, and the clock that says how fast it may move.

    What would make the rules longer gets no gradient: a weight of zero, the weight of a split on one feature, and a
    split's weights on one-hot features. A split on those alone is a test of a set, and does not move at all.

    The policy winds the clock: by the steps in the environment, or by the actor's updates if it learns off-policy.

    Args:
        one_hot: (features,) which are so in the observation. `init` may know of more.
        warmup: the ticks for which the tree is held.
        ramp: the ticks after those, over which its pace rises to the full one.
    """

    one_hot: Tensor  # (features,)
    ticks: Tensor
    middle: Tensor  # (values,), of the range of a continuous action, which is ±1 if it has no finite one
    half_range: Tensor

    def __init__(self, init: FrozenTree, one_hot: Sequence[bool], warmup: int, ramp: int) -> None:
        assert init.output_map is not None
        start = without_output_map(_decisive(init, init.output_map) if init.output_map.groups else init)
        super().__init__(_layer_of(start))
        self.init, self.mapping, self.warmup, self.ramp = start, init.output_map, warmup, ramp
        levels = init.feature_levels or [None] * init.n_features
        is_level = torch.tensor([level is not None for level in levels], device="cpu")
        self.register_buffer("one_hot", is_level | is_level.new_tensor(one_hot), persistent=False)
        self.register_buffer("ticks", torch.zeros((), dtype=torch.int64))
        low, high = np.array([self.mapping.low or (), self.mapping.high or ()])
        low, high = np.where(np.isfinite(high - low) & (high > low), [low, high], [[-1], [1]])
        self.register_buffer("middle", self.mean.new_tensor((low + high) / 2), persistent=False)
        self.register_buffer("half_range", self.mean.new_tensor((high - low) / 2), persistent=False)

    def pace(self) -> float:
        return min(max(int(self.ticks) - self.warmup, 0) / self.ramp, 1.0)

    def has_learnt(self) -> bool:
        return bool(self.ticks)

    def leaf_unit(self) -> float:
        """What the rates of the leaves are multiplied by, to suit the units of their values."""
        return float(self.reach().mean()) if self.mapping.kind == "clip" else 1.0

    def reach(self) -> Tensor:
        """(values,): the scale of a continuous action. It is half its range, unless `init` uses little of that."""
        init = self.init
        sizes = np.abs(init.leaf_bias)
        if init.leaf_weight is not None:
            if init.feature_center is None or init.feature_scale is None:
                return self.half_range
            sizes = np.abs(init.leaf_bias + init.leaf_weight @ init.feature_center)
            sizes += np.linalg.norm(init.leaf_weight * init.feature_scale, axis=2)
        limit = self.half_range.new_tensor(_MOST_REACH * sizes.max(axis=0))
        is_limited = (limit > 0) & (self.mapping.kind == "clip")
        return torch.where(is_limited, self.half_range.minimum(limit), self.half_range)

    def hard(self, features: Tensor) -> Tensor:
        return self._unsquashed(self.tree(features))

    def branches(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """As `Head`'s. Continuous values are in the environment's units, whatever the output map, and not clipped."""
        self._note_batch(features)
        clip = self.tree.input_clip
        rows = self.standardize(features if clip is None else features.clamp(*clip)).to(self.mean.dtype)
        router, leaves = Router.of(self.tree), Leaves.of(self.tree)

        used = router.weight != 0
        is_numeric = used & ~self.one_hot
        learns = is_numeric & (used.sum(dim=1, keepdim=True) > 1)
        margins = router._replace(weight=_only_where(learns, router.weight)).margins(rows)
        margins = torch.where(is_numeric.any(dim=1), margins, torch.where(margins > _TIE, _SET_MARGIN, -_SET_MARGIN))
        log_shares = torch.log_softmax(-router.alpha * functional.sum_violations(margins, router.shape), dim=-1)
        if leaves.slopes is not None:
            leaves = leaves._replace(slopes=_only_where(leaves.slopes != 0, leaves.slopes))
        return log_shares, self._unsquashed(leaves.outputs(rows))

    def _note_batch(self, features: Tensor) -> None:
        """Only an `init` without statistics needs any, and it takes them while it is held."""
        if self.training and self.init.feature_scale is None and 0 < self.ticks <= self.warmup:
            super()._note_batch(features)

    def observe(self, observations: Tensor) -> None:
        """By way of float64, so that a tree that has not moved stays `init` to the last bit."""
        before = self.freeze()
        self.tree.update_statistics(observations)
        take_numbers(self.tree, before.replace(leaf_bounds=None))
        self._read_statistics()

    @torch.no_grad()
    def freeze(self) -> FrozenTree:
        """`init`, plus what training has changed. So it has the names, and the exact numbers that have not moved."""
        kept = self.tree.leaf_kept
        init = self.init if kept is None else self.init.prune(np.flatnonzero(~kept.numpy()))
        untrained = copy.deepcopy(self.tree)
        untrained.split_mask = untrained.leaf_mask = None
        take_numbers(untrained, init.replace(leaf_bounds=None))
        for first, now in zip(untrained.parameters(), self.tree.parameters(), strict=True):
            first.copy_(torch.where(torch.isclose(first, now, rtol=_UNMOVED, atol=0), now, first))
        start, tuned = untrained.freeze(), self.tree.freeze()

        def moved(name: str, factor: Any = 1) -> np.ndarray:
            return getattr(init, name) + factor * (getattr(tuned, name) - getattr(start, name))

        norm = np.linalg.norm(init.split_weight * exact_statistics(self.tree)[1], axis=1)  # the layer's splits have 1
        norm[norm == 0] = 1
        splits = {
            "split_weight": np.where(tuned.split_weight == 0, 0, moved("split_weight", norm[:, None])),
            "split_threshold": moved("split_threshold", norm),
        }
        has_moved = any((array != getattr(init, name)).any() for name, array in splits.items())
        return init.replace(
            **splits,
            leaf_bias=moved("leaf_bias"),
            leaf_weight=None if init.leaf_weight is None else np.where(tuned.leaf_weight == 0, 0, moved("leaf_weight")),
            leaf_share=None if has_moved else init.leaf_share,
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        migrations.tuned_tree_state(self.tree, state_dict, f"{prefix}tree.")
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrations.tuned_head_attributes(state))

    def _unsquashed(self, values: Tensor) -> Tensor:
        return self.middle + self.half_range * values.tanh() if self.mapping.kind == "tanh" else values


def _layer_of(init: FrozenTree) -> HardObliqueTree:
    """With `init`'s `feature_center` and `feature_scale` as its statistics, and bounds that stay where they are."""
    center, scale = (0, np.ones(init.n_features)) if init.feature_scale is None else statistics_of(init)
    rows = center + np.outer([-1, 1], scale)  # they have that mean and that spread
    tree = HardObliqueTree.from_frozen(init.replace(input_clip=None, leaf_bounds=None), ALPHA, x=rows)
    if init.feature_scale is None:
        tree.get_buffer("standardizer.rows_seen").zero_()  # the first observations are to replace those rows
    tree.input_clip, tree.leaf_bounds = init.input_clip, init.leaf_bounds  # type: ignore[assignment]
    return tree


def _only_where(learns: Tensor, weight: Tensor) -> Tensor:
    """The same numbers, of which only those that `learns` marks get a gradient."""
    return torch.where(learns, weight, weight.detach())


def _decisive(init: FrozenTree, mapping: OutputMap) -> FrozenTree:
    """A tree that ranks the discrete actions as `init` does, and whose values suit as logits.

    Only their order matters to `init`. As they are, they may make a policy that acts at random, or never tries another
    action.
    """
    groups = [group for group, _ in option_groups(mapping)]
    if init.leaf_weight is None:
        values = init.leaf_bias if init.leaf_bounds is None else init.leaf_bias.clip(*init.leaf_bounds)
        logits = [_logits_by_rank(values[:, group]) for group in groups]
        return init.replace(leaf_bias=np.concatenate(logits, axis=1), leaf_bounds=None)

    center, scale = statistics_of(init)
    terms = np.dstack([init.leaf_bias + init.leaf_weight @ center, init.leaf_weight * scale])
    variance = np.min([terms[:, group].var(axis=1).sum(axis=1) for group in groups], axis=0)
    shortfall = _LOGIT_SPREAD / np.sqrt(np.where(variance > 0, variance, np.inf)).clip(min=np.finfo(np.float32).eps)
    gain = np.exp2(np.ceil(np.log2(shortfall.clip(min=1))))[:, None]  # a power of two rounds nothing
    return with_scaled_values(init, gain)


def _logits_by_rank(values: np.ndarray) -> np.ndarray:
    """(leaves, options): 0 for each leaf's best option, and about equal chances for the others."""
    rank = np.argsort(-values, axis=1, kind="stable").argsort(axis=1)
    n_others = max(values.shape[1] - 1, 1)
    other = np.log(_STRAY / (1 - _STRAY) / n_others)
    return np.where(rank == 0, 0, other - _RANK_STEP * rank)
