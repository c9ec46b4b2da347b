"""A finished tree as a policy."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from raddt_layer import FrozenTree, OutputMap, checks
from raddt_layer.frozen.output_map import option_groups
from raddt_layer.frozen.tree import without_output_map

from .. import spaces
from .names import default_names_in_order, in_order_of

_RANGE_OF_LINK = {"sigmoid": (0, 1), "exp": (0, np.inf), "log_softmax": (-np.inf, 0)}
# The fields of a FrozenTree that have an entry for each feature, along their last axis.
_LISTS_BY_FEATURE = ("feature_names", "feature_levels")
_ARRAYS_BY_FEATURE = ("split_weight", "leaf_weight", "feature_center", "feature_scale", "feature_bounds", "input_clip")


class FrozenPolicy:
    """A finished tree with SB3's `predict`. Run it on the raw environment, never inside `VecNormalize`.

    To store a policy, call `policy.tree.save(path)`. To restore it, pass `FrozenTree.load(path)` and the spaces.

    Args:
        tree: maps the features of an observation to the environment's action. The features are the observation
            flattened: the parts of a Dict or Tuple in the space's order, with a 0 or 1 for each option of a discrete
            entry.
        observation_space: the environment's.
        action_space: the environment's.

    Attributes:
        tree: the `FrozenTree`, which rules, plots, JSON, C and ONNX take. It gives only actions of the space: a tree
            without an `output_map` gets one, which clips to a Box and rounds for a Box of integers. For discrete
            actions, such a tree must have one of them in each leaf.
        report: a `PolicyReport` if the policy was distilled, polished or cloned, and else None. It is not saved.

    Note:
        Two Dict spaces can be equal and still order their keys differently. If the tree's names are those of the keys,
        the policy follows the order that they show, and so does fine-tuning. Names of your own show no order, so
        restore such a tree with the keys in the order that they had in training. Another order is refused where the
        names, or the places of the discrete entries, reveal it.
    """

    report: Any = None

    def __init__(self, tree: FrozenTree, observation_space: Any, action_space: Any) -> None:
        n_features = len(spaces.feature_names(observation_space))
        if getattr(action_space, "shape", None) is None:
            raise ValueError(f"action_space must be a Box, Discrete, MultiDiscrete or MultiBinary, got {action_space}")
        n_outputs = int(np.prod(action_space.shape))
        if not isinstance(tree, FrozenTree) or (tree.n_features, tree.n_outputs) != (n_features, n_outputs):
            has_options = any(spaces.feature_levels(observation_space))
            hint = ". In from_python, list a discrete argument's options, as in `gear: range(3)`" * has_options
            raise ValueError(
                f"tree must be a FrozenTree with {n_features} features and {n_outputs} outputs, got {tree!r}{hint}"
            )
        self.tree = _acting_in(action_space, tree)
        self.observation_space = in_order_of(tree, observation_space)
        self.action_space = action_space
        self._parts = spaces.parts(self.observation_space)

    def features(self, observation: Any) -> np.ndarray:
        """The input of `tree` and of its exports, as (rows, features), for one observation or a batch."""
        return spaces.flatten(self._parts, observation)[0]

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, Any]:
        """The action and `state`, as an SB3 model gives them.

        Args:
            observation: one raw observation, or a batch.
            state: is returned as it is, since a tree has no memory.
            episode_start: is ignored.
            deterministic: is ignored, since the tree is always deterministic.
            action_masks: (options,) or (rows, options), as for `MaskablePPO`. It is true for each allowed option of
                each entry of a discrete action, where a bit has two options. The leaf's best allowed option is taken.
        """
        if hasattr(observation, "iloc"):
            checks.column_order(observation, self.tree.feature_names or ())
        features, batched = spaces.flatten(self._parts, observation)
        actions = self.tree.predict(features) if action_masks is None else self._best_allowed(features, action_masks)
        if np.count_nonzero(np.isnan(actions)):
            raise ValueError(f"observation must be finite, got {features[np.isnan(actions).any(axis=1)][0]}")
        shape = self.action_space.shape
        return spaces.as_actions(self.action_space, actions).reshape((-1, *shape) if batched else shape), state

    def rescale_action(self, action_space: Any) -> "FrozenPolicy":
        """The same policy with its continuous actions in other units, to undo gymnasium's `RescaleAction`.

        Args:
            action_space: the Box of the environment without that wrapper. The policy's bounds map to its bounds.
        """
        own_space = self.action_space
        both = own_space, action_space
        have_ranges = all(isinstance(box, Box) and box.is_bounded() and (box.low < box.high).all() for box in both)
        if not have_ranges or own_space.shape != action_space.shape:
            raise ValueError(
                "action_space and the policy's own must be Boxes of one shape, with finite bounds and low < high, "
                f"got {action_space} and {own_space}"
            )
        tree = _in_other_units(self.tree, spaces.output_map(own_space), spaces.output_map(action_space))
        policy = FrozenPolicy(tree, self.observation_space, action_space)
        policy.report = self.report
        return policy

    def _best_allowed(self, features: np.ndarray, action_masks: Any) -> np.ndarray:
        output_map = self.tree.output_map
        if output_map is None or not output_map.groups:
            raise ValueError(
                "action_masks must be None unless the tree chooses among the options of a Discrete, MultiDiscrete or "
                f"MultiBinary action, got a mask for {self.action_space} and the output_map {output_map}"
            )
        allowed = _checked_masks(action_masks, len(features), output_map.groups)
        return output_map(self._tree_of_values.predict(features) + np.where(allowed, 0, -np.inf))

    @cached_property
    def _tree_of_values(self) -> FrozenTree:
        """The tree that gives the value of every option."""
        return without_output_map(self.tree)

    def __str__(self) -> str:
        return str(self.tree)

    def __repr__(self) -> str:
        return f"FrozenPolicy({self.tree!r})"


def with_tree(policy: FrozenPolicy, tree: FrozenTree) -> FrozenPolicy:
    """A policy for the same spaces, with another tree and no report."""
    return FrozenPolicy(tree, policy.observation_space, policy.action_space)


def _in_other_units(tree: FrozenTree, old: OutputMap, new: OutputMap) -> FrozenTree:
    """The tree whose outputs lie between the bounds of `new` as this one's lie between those of `old`."""
    old_low, old_high = _action_range(old)
    new_low, new_high = _action_range(new)
    gain = (new_high - new_low) / (old_high - old_low)

    def convert(actions: Any) -> np.ndarray:
        converted = new_low + gain * (np.asarray(actions) - old_low)
        return np.where(actions == old_high, new_high, converted)  # the bound itself, without rounding

    mapping = tree.output_map or old
    if not mapping.low or mapping.rounded:
        raise ValueError(f"only continuous actions that are clipped or squashed can be rescaled, got {mapping}")
    low, high = convert(_action_range(mapping))
    tree = tree.replace(output_map=OutputMap(mapping.kind, tuple(low), tuple(high)))
    if mapping.kind == "tanh":  # its bounds alone set the units
        return tree
    return tree.replace(
        leaf_bias=convert(tree.leaf_bias),
        leaf_weight=None if tree.leaf_weight is None else tree.leaf_weight * gain[:, None],
        leaf_bounds=None if tree.leaf_bounds is None else convert(tree.leaf_bounds),
    )


def _acting_in(action_space: Any, tree: FrozenTree) -> FrozenTree:
    """The tree with an output map that gives only actions of this space. Raises if it was made for other actions."""
    allowed = spaces.output_map(action_space)
    own = tree.output_map
    if own == allowed:
        return tree
    if own is None:
        return _choosing_in(action_space, tree) if allowed.groups else tree.replace(output_map=allowed)

    given = _action_range(own)
    held = given.clip(*_action_range(allowed))
    if own.low and not allowed.groups and np.allclose(held, given):  # such as bounds that went through float32
        rounded = own.rounded or allowed.rounded
        low, high = np.floor(held + 0.5) if rounded else held
        fitted = replace(own, low=low, high=high, rounded=rounded)
        if fitted.kind == "clip" or np.allclose([low, high], given):  # other bounds would rescale a tanh
            return tree if fitted == own else tree.replace(output_map=fitted)
    needs_whole_numbers = allowed.groups or allowed.rounded
    if (held != given).any() or (needs_whole_numbers and not own.groups):
        raise ValueError(
            f"action_space must hold the tree's actions, which its output_map {own.kind!r} gives from {given[0]} to "
            f"{given[1]}, got {action_space}"
        )
    return tree


def _choosing_in(action_space: Any, tree: FrozenTree) -> FrozenTree:
    """From a tree whose leaves hold discrete actions, as one would write them, to one with a value for each option."""
    mapping = spaces.output_map(action_space)
    actions = tree.leaf_bias if tree.leaf_bounds is None else tree.leaf_bias.clip(*tree.leaf_bounds)
    has_formulas = tree.leaf_weight is not None and tree.leaf_weight.any()
    if has_formulas or not spaces.are_options(action_space, actions).all():
        found = "formulas" if has_formulas else f"{actions.tolist()!r:.80}"
        raise ValueError(
            f"tree must have an action of {action_space} in each leaf, or a value for each option and the "
            f"output_map {mapping}, got {found} and no output_map"
        )
    values = spaces.logit_targets(mapping, actions)
    return tree.replace(leaf_bias=values, leaf_weight=None, leaf_bounds=None, class_names=None, output_map=mapping)


def _action_range(mapping: OutputMap) -> np.ndarray:
    """(2, entries or 1): the lowest and the highest action."""
    if mapping.groups:
        return np.transpose([(options[0], options[-1]) for _, options in option_groups(mapping)])
    return np.array([mapping.low, mapping.high]) if mapping.low else np.reshape(_RANGE_OF_LINK[mapping.kind], (2, 1))


def _checked_masks(action_masks: Any, n_rows: int, groups: tuple[int, ...]) -> np.ndarray:
    """(rows, options) or (1, options) of booleans. `groups` has the number of options of each entry of the action."""
    masks = np.asarray(action_masks)
    n_options = sum(groups)
    if masks.shape not in ((n_options,), (n_rows, n_options)):
        raise ValueError(f"action_masks must have shape ({n_options},) or ({n_rows}, {n_options}), got {masks.shape}")
    allowed = np.atleast_2d(masks == 1)
    if not (allowed | (masks == 0)).all():
        raise ValueError(f"action_masks must hold only True and False, or 1 and 0, got {masks!r:.80}")
    first_options = np.cumsum([0, *groups[:-1]])
    has_option = np.logical_or.reduceat(allowed, first_options, axis=1)
    if not has_option.all():
        row, entry = np.argwhere(~has_option)[0]
        raise ValueError(f"action_masks must allow an option, got none for entry {entry} of the action in row {row}")
    return allowed


def tree_for(space: Any, source: Any, action_space: Any = None) -> Any:
    """A tree, or that of a FrozenPolicy, with its features in the order of this space's keys.

    With `action_space`, a tree that holds plain actions gets its output map, as in a FrozenPolicy. Anything else is
    returned as it is, for the caller to refuse.
    """
    tree = source.tree if isinstance(source, FrozenPolicy) else source
    if not isinstance(tree, FrozenTree):
        return tree
    if tree.output_map is None and action_space is not None and tree.n_outputs == np.prod(action_space.shape):
        tree = _acting_in(action_space, tree)
    wanted = spaces.feature_names(space)
    names = spaces.feature_names(source.observation_space) if isinstance(source, FrozenPolicy) else []
    if sorted(names) != sorted(wanted):
        names = default_names_in_order(tree, space)
    if names == wanted:
        return tree
    columns = [names.index(name) for name in wanted]
    arrays = {field: array[..., columns] for field in _ARRAYS_BY_FEATURE if (array := getattr(tree, field)) is not None}
    lists = {field: [own[i] for i in columns] for field in _LISTS_BY_FEATURE if (own := getattr(tree, field))}
    return tree.replace(**arrays, **lists, leaf_share=tree.leaf_share)


def merge_equal_leaves(tree: FrozenTree, *, masked: bool = False) -> FrozenTree:
    """Replace each split between two constant leaves that give the same action by one of them, until there is none.

    With `masked` they must give the same action under every mask, and so rank all options alike. The tree is then
    marked as such, for its exports.
    """
    mapping = tree.output_map
    groups = [group for group, _ in option_groups(mapping)] if masked and mapping else []
    tree = tree.replace(masked=True) if groups else tree
    while tree.leaf_weight is None and mapping is not None:
        rankings = [np.argsort(-tree.leaf_bias[:, group], axis=1, kind="stable") for group in groups]
        choices = np.hstack(rankings) if groups else mapping(tree.leaf_bias)
        n_splits = len(tree.left)
        left, right = tree.children[(tree.children >= n_splits).all(axis=1)].T - n_splits  # the sibling leaves
        needless = right[(choices[left] == choices[right]).all(axis=1)]
        if len(needless) == 0:
            break
        tree = tree.prune(needless)
    return tree
