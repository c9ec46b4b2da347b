"""Fitting a tree to examples of actions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raddt_layer import FrozenTree, OutputMap, checks, fit_tree
from raddt_layer.frozen.tree import without_output_map

from .. import spaces
from ..frozen.names import ActionNames, FeatureNames, named
from ..frozen.policy import FrozenPolicy, merge_equal_leaves, with_tree
from .negligible import without_negligible_terms

_DEFAULT_DEPTH = 3  # without a limit on leaves
_MAX_DEPTH = 24  # that of `fit_tree`

_AT_BOUND = 0.01  # an action counts as saturated within this share of the examples' range from a bound
_WEIGHT_BEYOND_BOUND = 0.15


class Examples(NamedTuple):
    features: np.ndarray  # (rows, features)
    actions: np.ndarray  # (rows, entries of an action)
    weight: np.ndarray  # (rows,)

    @classmethod
    def joined(cls, batches: Sequence["Examples"]) -> "Examples":
        return cls(*(np.concatenate(arrays) for arrays in zip(*batches, strict=True)))

    def sample(self, size: int, rng: np.random.Generator) -> "Examples":
        """At most so many rows."""
        rows = rng.permutation(len(self.weight))[:size]
        return Examples(*(array[rows] for array in self))


@dataclass(frozen=True, kw_only=True)
class Imitator:
    """Fits the kind of tree that was asked for, and makes it a policy. The fields are the user's arguments."""

    observation_space: Any
    action_space: Any
    depth: int | None
    leaves: str | None
    max_leaf_nodes: int | None
    max_features_per_split: int | None
    max_features_per_leaf: int | None
    feature_names: FeatureNames | None
    action_names: ActionNames | None
    n_jobs: int
    masked: bool = False

    def __post_init__(self) -> None:
        """Fit one row, so that a bad option fails before any work is done."""
        n_features = len(spaces.feature_names(self.observation_space))
        n_values = spaces.n_values(spaces.output_map(self.action_space))
        self._fit(np.zeros((1, n_features)), np.zeros((1, n_values)), effort=0, seed=0)

    @property
    def is_sparse(self) -> bool:
        return self.max_features_per_split is not None

    def imitate(
        self, examples: Examples, previous: FrozenPolicy | None, effort: float, rng: np.random.Generator
    ) -> FrozenPolicy:
        """A policy that takes the examples' actions. `previous` was fitted to similar examples.

        A dense tree goes on from that one. A sparse one starts anew, since its choice of features is what most needs
        another try.
        """
        mapping = spaces.output_map(self.action_space)
        targets = examples.actions
        weight = examples.weight
        if mapping.groups:
            targets = spaces.logit_targets(mapping, examples.actions)
        elif previous is not None:
            targets, weight = _one_sided(mapping, examples, _bare(previous.tree).predict(examples.features))
        init = None if previous is None or self.is_sparse else _bare(previous.tree)
        seed = int(rng.integers(2**31))
        return self._fit(examples.features, targets, sample_weight=weight, init=init, effort=effort, seed=seed)

    def tidy(self, policy: FrozenPolicy, states: np.ndarray) -> FrozenPolicy:
        """A policy from `imitate`, without the negligible terms that a fit leaves where it has no limit on features."""
        tree = without_negligible_terms(
            policy.tree, states, in_splits=not self.is_sparse, in_leaves=self.max_features_per_leaf is None
        )
        return with_tree(policy, tree)

    def _fit(self, features: np.ndarray, targets: np.ndarray, **options: Any) -> FrozenPolicy:
        result = fit_tree(
            features,
            targets,
            depth=self._depth(),
            leaves=self._leaves(),
            max_leaf_nodes=self.max_leaf_nodes,
            max_features_per_split=self.max_features_per_split,
            max_features_per_leaf=self.max_features_per_leaf,
            feature_levels=spaces.feature_levels(self.observation_space),
            n_jobs=self.n_jobs,
            progress=False,
            distributed=False,
            **options,
        )
        tree = result.tree.replace(output_map=spaces.output_map(self.action_space))
        tree = merge_equal_leaves(tree, masked=self.masked)
        tree = named(tree, self.observation_space, self.action_space, self.feature_names, self.action_names)
        return FrozenPolicy(tree, self.observation_space, self.action_space)

    def _depth(self) -> int:
        if self.depth is not None:
            return self.depth
        if self.max_leaf_nodes is None:
            return _DEFAULT_DEPTH
        n_leaves = checks.integer("max_leaf_nodes, unless it is None,", self.max_leaf_nodes, 1)
        has_sets = any(spaces.feature_levels(self.observation_space))
        # Dense splits on numbers can part the states evenly. Other trees may need to be lopsided.
        return _MAX_DEPTH if self.is_sparse or has_sets else (n_leaves - 1).bit_length()

    def _leaves(self) -> str:
        """A limit on a leaf's features asks for leaves that have some."""
        if self.leaves is not None:
            return self.leaves
        return "linear" if self.max_features_per_leaf is not None else spaces.default_leaves(self.action_space)


def _bare(tree: FrozenTree) -> FrozenTree:
    """The tree that gives the leaves' values, without the user's names."""
    return without_output_map(tree).replace(feature_names=None)


def _one_sided(mapping: OutputMap, examples: Examples, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Targets (rows, values) and weights (rows,) for actions that will be clipped, given the last tree's `values`.

    Where an action is at a bound, any value beyond it is right, so the target is the last tree's value if that was.
    Such targets only hold the tree where it is, so a row counts for less the more of them it has.
    """
    actions = examples.actions
    low = np.array(mapping.low)
    high = np.array(mapping.high)
    span = np.ptp(actions.astype(float), axis=0)
    both_low = (actions <= low + _AT_BOUND * span) & (values < low)
    both_high = (actions >= high - _AT_BOUND * span) & (values > high)
    is_right = both_low | both_high
    targets = np.where(is_right, values.clip(low - span, high + span), actions)
    return targets, examples.weight * np.where(is_right, _WEIGHT_BEYOND_BOUND, 1).mean(axis=1)
