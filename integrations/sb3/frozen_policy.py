"""A finished tree as a policy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from raddt_layer import FrozenTree

from . import spaces

_ARRAYS_BY_FEATURE = ("split_weight", "leaf_weight", "feature_center", "feature_scale", "input_clip")


class FrozenPolicy:
    """`tree` maps raw observations to the environment's actions. Rules, plots, JSON, C and ONNX take it as any other.

    Its features are the observation flattened: a Dict's entries in the space's order, and discrete entries one-hot. To
    restore a policy, pass `FrozenTree.load(path)` and the environment's spaces. If the features have their default
    names, a Dict's keys are put in their order.
    """

    def __init__(self, tree: FrozenTree, observation_space: Any, action_space: Any) -> None:
        sizes = len(spaces.feature_names(observation_space)), int(np.prod(action_space.shape))
        if not isinstance(tree, FrozenTree) or (tree.n_features, tree.n_outputs) != sizes:
            raise ValueError(f"tree must be a FrozenTree with {sizes[0]} features and {sizes[1]} outputs, got {tree!r}")
        observation_space = spaces.in_order_of(tree.feature_names, observation_space)
        self.tree, self.observation_space, self.action_space = tree, observation_space, action_space
        self._parts = spaces.parts(observation_space)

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
    """`action_names` name the options of a Discrete space, and the entries of any other."""
    discrete, count = isinstance(action_space, Discrete), tree.n_outputs
    expected = int(action_space.n) if discrete else count
    if action_names is not None and np.array(action_names, object).shape != (expected,):
        what = "option" if discrete else "entry"
        raise ValueError(f"action_names must be a sequence of {expected} names, one per {what}, got {action_names!r}")
    entries = ["action"] if count == 1 else [f"action[{k}]" for k in range(count)]
    tree = tree.replace(
        feature_names=spaces.feature_names(observation_space) if feature_names is None else feature_names,
        output_names=entries if discrete or action_names is None else action_names,
        class_names=action_names if discrete else None,
    )
    if spaces.is_reordered(observation_space, tree.feature_names):
        order = spaces.feature_names(observation_space)
        raise ValueError(f"feature_names must be in the order of the observation space, {order}, got {feature_names}")
    return tree


def tree_for(space: Any, source: Any) -> Any:
    """A tree, or that of a FrozenPolicy, with its features in the order of this space's keys."""
    if isinstance(source, FrozenPolicy):
        tree, names = source.tree, spaces.feature_names(source.observation_space)
    else:
        tree, names = source, list(getattr(source, "feature_names", None) or ())
    if not spaces.is_reordered(space, names):
        return tree
    columns = [names.index(name) for name in spaces.feature_names(space)]
    changes = {}
    for field in _ARRAYS_BY_FEATURE:
        if (array := getattr(tree, field)) is not None:
            changes[field] = array[..., columns]
    for field in ("feature_names", "feature_levels"):
        if (entries := getattr(tree, field)) is not None:
            changes[field] = [entries[column] for column in columns]
    return tree.replace(**changes)


def merge_equal_leaves(tree: FrozenTree) -> FrozenTree:
    """Replace each split between two constant leaves that give the same action by one of them, until there is none."""
    while tree.leaf_weight is None and tree.output_map is not None:
        actions, sides = tree.output_map(tree.leaf_bias), np.array([tree.left, tree.right]) - len(tree.left)
        left, right = sides[:, (sides >= 0).all(axis=0)]
        if not len(needless := right[(actions[left] == actions[right]).all(axis=1)]):
            break
        tree = tree.prune(needless)
    return tree
