"""Fitting a tree to examples of actions, and tidying it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raddt_layer import FrozenTree, OutputMap, checks, fit_tree
from raddt_layer.frozen.tree import without_output_map
from raddt_layer.layer.tree import DEFAULT_DEPTH

from .. import spaces
from ..frozen.names import ActionNames, FeatureNames, named
from ..frozen.policy import FrozenPolicy, merge_equal_leaves, with_tree
from .directions import states_by_node, value_spreads

_FITTED_STATES = 30_000  # in one round

_AT_BOUND = 0.01  # an action counts as saturated within this share of the examples' range from a bound
_WEIGHT_BEYOND_BOUND = 0.15

# What the dropped terms of one sum may add up to, as a share of a split's usual margin or of the spread of a leaf's
# value. Printing a weight with three digits can change its term by as much.
_NEGLIGIBLE = 0.005
_NEGLIGIBLE_CONSTANT = 1e-4  # of the spread of a leaf's value. It is smaller, since such an error never averages out
_ROUNDING = 1e-7  # of a value's size: the spread that counts for one that is constant
_MOST_REROUTED = 0.005  # of the states that reach a split


class Examples(NamedTuple):
    features: np.ndarray  # (rows, features)
    actions: np.ndarray  # (rows, entries of an action)
    weight: np.ndarray  # (rows,)

    def rows(self, chosen: np.ndarray) -> "Examples":
        return Examples(*(array[chosen] for array in self))

    @staticmethod
    def mostly_recent(batches: Sequence["Examples"], rng: np.random.Generator) -> "Examples":
        """A sample in which later rounds have more rows, as early students went where no good one goes."""
        shares = np.arange(1, len(batches) + 1) ** 2
        counts = np.ceil(_FITTED_STATES * shares / shares.sum()).astype(int)
        samples = [batch.rows(rng.permutation(len(batch.weight))[:n]) for batch, n in zip(batches, counts, strict=True)]
        return Examples(*spaces.stack(samples, np.concatenate))


class Limits(NamedTuple):
    """The kind of tree that was asked for, by the names of `fit_tree`'s arguments. None asks for the default."""

    depth: int | None
    leaves: str | None
    max_leaf_nodes: int | None
    max_features_per_split: int | None
    max_features_per_leaf: int | None


@dataclass
class Imitator:
    """Fits trees within the limits, and makes them policies. The fields are the user's arguments."""

    observation_space: Any
    action_space: Any
    limits: Limits
    feature_names: FeatureNames | None = None
    action_names: ActionNames | None = None
    n_jobs: int | None = None
    masked: bool = False

    def __post_init__(self) -> None:
        self.is_sparse = self.limits.max_features_per_split is not None
        self._mapping = spaces.output_map(self.action_space)
        self._levels = spaces.feature_levels(self.observation_space)
        leaves = spaces.leaf_kind(self.action_space, self.limits.leaves, self.limits.max_features_per_leaf)
        self.limits = self.limits._replace(depth=self._depth(), leaves=leaves)
        # One row is fitted, so that a bad option fails before any work is done.
        self._fit(np.zeros((1, len(self._levels))), np.zeros((1, spaces.n_values(self._mapping))), effort=0, seed=0)

    def imitate(
        self, examples: Examples, previous: FrozenPolicy | None, effort: float, rng: np.random.Generator
    ) -> FrozenPolicy:
        """A policy that takes the examples' actions. `previous` was fitted to similar examples.

        A dense tree goes on from that one. A sparse one starts anew, since its choice of features is what most needs
        another try.
        """
        features, targets, weight = examples
        last = None if previous is None else without_output_map(previous.tree).replace(feature_names=None)
        if self._mapping.groups:
            targets = spaces.logit_targets(self._mapping, targets)
        elif last is not None:
            targets, weight = _one_sided(self._mapping, examples, last.predict(features))
        init, seed = None if self.is_sparse else last, int(rng.integers(2**31))
        return self._fit(features, targets, sample_weight=weight, init=init, effort=effort, seed=seed)

    def tidy(self, policy: FrozenPolicy, states: np.ndarray) -> FrozenPolicy:
        """A policy from `imitate`, without the negligible terms that a fit leaves where it has no limit on features."""
        in_leaves = self.limits.max_features_per_leaf is None
        return with_tree(policy, without_negligible_terms(policy.tree, states, not self.is_sparse, in_leaves))

    def _fit(self, features: np.ndarray, targets: np.ndarray, **options: Any) -> FrozenPolicy:
        options |= self.limits._asdict() | {"feature_levels": self._levels, "n_jobs": self.n_jobs}
        tree = fit_tree(features, targets, progress=False, distributed=False, **options).tree
        tree = merge_equal_leaves(tree.replace(output_map=self._mapping), masked=self.masked)
        tree = named(tree, self.observation_space, self.action_space, self.feature_names, self.action_names)
        return FrozenPolicy(tree, self.observation_space, self.action_space)

    def _depth(self) -> int:
        if self.limits.depth is not None:
            return self.limits.depth
        if (n_leaves := checks.limit("max_leaf_nodes", self.limits.max_leaf_nodes)) is None:
            return DEFAULT_DEPTH
        # Dense splits on numbers can part the states evenly. Other trees may need to be lopsided.
        return checks.MAX_COMPLETE_DEPTH if self.is_sparse or any(self._levels) else (n_leaves - 1).bit_length()


def _one_sided(mapping: OutputMap, examples: Examples, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Targets (rows, values) and weights (rows,) for actions that will be clipped, given the last tree's `values`.

    Where an action is at a bound, any value beyond it is right, so the target is the last tree's value if that was.
    Such targets only hold the tree where it is, so a row counts for less the more of them it has.
    """
    actions = examples.actions
    low, high = np.array([mapping.low, mapping.high])
    span = np.ptp(actions.astype(float), axis=0)
    both_low = (actions <= low + _AT_BOUND * span) & (values < low)
    both_high = (actions >= high - _AT_BOUND * span) & (values > high)
    is_right = both_low | both_high
    targets = np.where(is_right, values.clip(low - span, high + span), actions)
    return targets, examples.weight * np.where(is_right, _WEIGHT_BEYOND_BOUND, 1).mean(axis=1)


def without_negligible_terms(tree: FrozenTree, states: np.ndarray, in_splits: bool, in_leaves: bool) -> FrozenTree:
    """Terms such as `3e-15*speed` give way to their mean in the `states` (rows, features) that the tree visits.

    Without a limit on features, a fit gives every feature a weight, even one that the teacher ignores.
    """
    states = states.astype(np.float64)
    sizes = np.maximum(states.std(axis=0), 0 if tree.feature_scale is None else tree.feature_scale)
    sizes[np.isin(states, (0, 1)).all(axis=0)] = 1  # so a flag or an option keeps its weight however rarely it is set
    n_splits = len(tree.left)
    visitors = [own if len(own) else states for own in states_by_node(tree, states)]

    if in_splits:
        weights, thresholds = tree.split_weight.copy(), tree.split_threshold.copy()
        for split, rows in enumerate(visitors[:n_splits]):
            margins = rows @ weights[split] - thresholds[split]
            dropped = _negligible(weights[split], sizes, np.median(np.abs(margins)))
            weight, threshold = weights[split] - dropped, thresholds[split] - dropped @ rows.mean(axis=0)
            if weight.any() and np.mean((rows @ weight > threshold) != (margins > 0)) <= _MOST_REROUTED:
                weights[split], thresholds[split] = weight, threshold
        tree = tree.replace(split_weight=weights, split_threshold=thresholds, leaf_share=tree.leaf_share)
    if in_leaves and tree.leaf_weight is not None:
        spreads, value_sizes = value_spreads(tree, states)
        spreads = np.maximum(spreads, _ROUNDING * value_sizes)
        dropped = _negligible(tree.leaf_weight, sizes, spreads)
        means = np.array([rows.mean(axis=0) for rows in visitors[n_splits:]])
        bias = tree.leaf_bias + np.einsum("lvf,lf->lv", dropped, means)
        bias[np.abs(bias) < _NEGLIGIBLE_CONSTANT * spreads] = 0
        tree = tree.replace(leaf_weight=tree.leaf_weight - dropped, leaf_bias=bias)
    return tree


def _negligible(weights: np.ndarray, sizes: np.ndarray, reference: Any) -> np.ndarray:
    """(..., features): the weights whose terms, with all that are no larger, are negligible beside the reference."""
    effects = np.abs(weights) * sizes
    ordered = np.sort(effects, axis=-1)
    matters = ordered.cumsum(axis=-1) > _NEGLIGIBLE * np.expand_dims(reference, -1)
    return weights * (effects < np.where(matters, ordered, np.inf).min(axis=-1, keepdims=True))
