"""From a trained tree policy to a FrozenPolicy."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from gymnasium.spaces import Discrete
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize

from raddt_layer import FrozenTree, checks

from . import normalization, spaces
from .arena import Arena, new_seeds, visited_states
from .base import TreePolicyBase, initial_tree, refuse_init, takes_masks, tree_extractor, uncompiled
from .frozen_policy import FrozenPolicy, merge_equal_leaves, named
from .observation_names import FeatureNames


def freeze_policy(
    model: Any,
    *,
    vec_normalize: VecNormalize | Literal[False] | None = None,
    feature_names: FeatureNames | None = None,
    action_names: Sequence[str] | None = None,
    prune_on: Any = None,
    n_episodes: int = 50,
    seed: int = 0,
) -> FrozenPolicy:
    """The hard tree of an SB3 model, on raw observations and with the environment's actions.

    Normalisation, its clip, squashing and the action bounds are folded in. Sibling leaves with one action are merged.

    Args:
        vec_normalize: by default the model's live one, else what `AlphaCallback` stored in its zip. False for none.
        feature_names: one for each entry of the observation, or for each feature of the flattened one.
        action_names: the options of a Discrete space, or the entries of any other. Both default to those of `init`.
        prune_on: an environment. Leaves that `n_episodes` episodes in it never visit are removed, and the others get
            their shares. The tree then differs from the model in states that those episodes did not reach.
    """
    policy = _freezable_policy(model)
    observation_space = policy.observation_space
    action_space = policy.action_space

    tree = policy.tree.freeze().replace(output_map=policy.output_map)
    statistics = normalization.find(model, vec_normalize)
    if statistics is not None:
        refuse_init(policy)
        center, scale, clip = normalization.per_feature(statistics, observation_space)
        tree = tree.replace(input_clip=[-clip, clip]).fold_input_scaling(center, scale)

    init = initial_tree(policy)
    if init is not None and action_names is None:
        action_names = init.class_names if isinstance(action_space, Discrete) else init.output_names
    tree = named(tree, observation_space, action_space, feature_names, action_names)
    if init is not None and init.feature_names is not None and feature_names is None:
        tree = named(tree, observation_space, action_space, init.feature_names, action_names)
        tree = tree.replace(feature_levels=init.feature_levels or tree.feature_levels)

    if prune_on is not None:
        arena = Arena(prune_on)
        arena.masked = takes_masks(policy) and arena.has_masks
        unpruned = FrozenPolicy(tree, observation_space, action_space)
        tree = _without_unvisited_leaves(unpruned, arena, n_episodes, seed)
    return FrozenPolicy(merge_equal_leaves(tree, masked=takes_masks(policy)), observation_space, action_space)


def _freezable_policy(model: Any) -> TreePolicyBase:
    """The model's policy. Raises unless that is a tree on the flattened observation."""
    policy = uncompiled(getattr(model, "policy", None))
    if not isinstance(policy, TreePolicyBase):
        hint = "pass the algorithm, such as a PPO" if policy is None else "see distill_policy"
        raise ValueError(f"model must be an SB3 model with a tree policy, got {type(policy or model).__name__}: {hint}")
    extractor = type(tree_extractor(policy))
    if extractor not in (FlattenExtractor, CombinedExtractor) or spaces.has_image(policy.observation_space):
        raise ValueError(
            f"the tree comes after a {extractor.__name__} or an image, so it is no tree on raw observations. The tree "
            "alone can be frozen: model.policy.tree.freeze().replace(output_map=model.policy.output_map) takes "
            "model.policy.tree_features(observation). For one on raw observations, use distill_policy"
        )
    return policy


def _without_unvisited_leaves(policy: FrozenPolicy, arena: Arena, n_episodes: int, seed: int) -> FrozenTree:
    """The policy's tree with only the leaves that it reaches in these episodes, and with their shares of the visits."""
    n_episodes = checks.integer("n_episodes", n_episodes, 1)
    seeds = new_seeds(np.random.default_rng(seed), n_episodes)
    episodes = arena.play([policy] * n_episodes, seeds, recorded=True)
    tree = policy.tree
    visits = np.bincount(tree.leaf_index(visited_states(policy, episodes)), minlength=tree.n_leaves)
    return tree.replace(leaf_share=visits / visits.sum()).prune(np.flatnonzero(visits == 0))
