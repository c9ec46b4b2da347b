"""A finished tree as a policy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from raddt_layer import FrozenTree

from . import spaces

# The fields of a FrozenTree that have an entry for each feature, along their last axis.
_LISTS_BY_FEATURE = ("feature_names", "feature_levels")
_ARRAYS_BY_FEATURE = ("split_weight", "leaf_weight", "feature_center", "feature_scale", "input_clip")


class FrozenPolicy:
    """`tree` maps raw observations to the environment's actions. Rules, plots, JSON, C and ONNX take it as any other.

    Its features are the observation flattened: a Dict's entries in the space's order, and discrete entries one-hot. To
    restore a policy, pass `FrozenTree.load(path)` and the environment's spaces. If the features have their default
    names, a Dict's keys are put in their order.
    """

    def __init__(self, tree: FrozenTree, observation_space: Any, action_space: Any) -> None:
        n_features = len(spaces.feature_names(observation_space))
        n_outputs = int(np.prod(action_space.shape))
        if not isinstance(tree, FrozenTree) or (tree.n_features, tree.n_outputs) != (n_features, n_outputs):
            raise ValueError(
                f"tree must be a FrozenTree with {n_features} features and {n_outputs} outputs, got {tree!r}"
            )
        self.tree = tree
        self.observation_space = spaces.in_order_of(tree.feature_names, observation_space)
        self.action_space = action_space
        self._parts = spaces.parts(self.observation_space)

    def features(self, observation: Any) -> np.ndarray:
        """(rows, features): the input of `tree`, for one observation or a batch."""
        return spaces.flatten(self._parts, observation)[0]

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, Any]:
        """The action and `state`, as from an SB3 model. It is always deterministic."""
        features, batched = spaces.flatten(self._parts, observation)
        actions = self.tree.predict(features)
        if np.count_nonzero(np.isnan(actions)):
            raise ValueError(f"observation must be finite, got {features[np.isnan(actions).any(axis=1)][0]}")
        shape = self.action_space.shape
        return actions.astype(self.action_space.dtype).reshape((-1, *shape) if batched else shape), state

    def __str__(self) -> str:
        return str(self.tree)

    def __repr__(self) -> str:
        return f"FrozenPolicy({self.tree!r})"


def named(
    tree: FrozenTree,
    observation_space: Any,
    action_space: Any,
    feature_names: Sequence[str] | None,
    action_names: Sequence[str] | None,
) -> FrozenTree:
    """The tree with these names, or with default ones.

    `action_names` name the options of a Discrete space, and the entries of any other.
    """
    default_features = spaces.feature_names(observation_space)
    output_names: Sequence[str] = spaces.entry_names("action", tree.n_outputs)
    class_names = None
    if action_names is not None:
        if isinstance(action_space, Discrete):
            class_names = _checked_action_names(action_names, int(action_space.n), "option")
        else:
            output_names = _checked_action_names(action_names, tree.n_outputs, "entry")
    tree = tree.replace(
        feature_names=default_features if feature_names is None else feature_names,
        output_names=output_names,
        class_names=class_names,
    )
    if spaces.is_reordered(observation_space, tree.feature_names):
        raise ValueError(
            f"feature_names must be in the order of the observation space, {default_features}, got {feature_names}"
        )
    return tree


def _checked_action_names(names: Sequence[str], count: int, named_thing: str) -> Sequence[str]:
    if np.array(names, object).shape != (count,):  # unlike `len`, this refuses one string
        raise ValueError(f"action_names must be a sequence of {count} names, one per {named_thing}, got {names!r}")
    return names


def tree_for(space: Any, source: Any) -> Any:
    """A tree, or that of a FrozenPolicy, with its features in the order of this space's keys.

    Anything else is returned as it is, for the caller to refuse.
    """
    if isinstance(source, FrozenPolicy):
        tree = source.tree
        names = spaces.feature_names(source.observation_space)
    else:
        tree = source
        names = list(getattr(source, "feature_names", None) or ())
    if not spaces.is_reordered(space, names):
        return tree
    return _reorder_features(tree, [names.index(name) for name in spaces.feature_names(space)])


def _reorder_features(tree: FrozenTree, columns: list[int]) -> FrozenTree:
    changes = {}
    for field in _ARRAYS_BY_FEATURE:
        array = getattr(tree, field)
        if array is not None:
            changes[field] = array[..., columns]
    for field in _LISTS_BY_FEATURE:
        entries = getattr(tree, field)
        if entries is not None:
            changes[field] = [entries[column] for column in columns]
    return tree.replace(**changes)


def merge_equal_leaves(tree: FrozenTree) -> FrozenTree:
    """Replace each split between two constant leaves that give the same action by one of them, until there is none."""
    output_map = tree.output_map
    if tree.leaf_weight is not None or output_map is None:
        return tree
    while True:
        actions = output_map(tree.leaf_bias)
        left, right = _sibling_leaves(tree)
        needless = right[(actions[left] == actions[right]).all(axis=1)]
        if len(needless) == 0:
            return tree
        tree = tree.prune(needless)


def _sibling_leaves(tree: FrozenTree) -> np.ndarray:
    """(2, pairs): the left and the right leaf of each split whose children are both leaves."""
    n_splits = len(tree.left)
    children = np.array([tree.left, tree.right])
    return children[:, (children >= n_splits).all(axis=0)] - n_splits
