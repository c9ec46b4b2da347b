"""From a trained tree policy to a FrozenPolicy."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from gymnasium.spaces import Discrete
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize

from raddt_layer import checks

from . import normalization, spaces
from .base import TreePolicyBase, uncompiled
from .frozen_policy import FrozenPolicy, merge_equal_leaves, named
from .rollouts import play, raw_env


def freeze_policy(
    model: Any,
    *,
    vec_normalize: VecNormalize | Literal[False] | None = None,
    feature_names: Sequence[str] | None = None,
    action_names: Sequence[str] | None = None,
    prune_on: Any = None,
    n_episodes: int = 50,
    seed: int = 0,
) -> FrozenPolicy:
    """The hard tree of an SB3 model, on raw observations and with the environment's actions.

    Normalisation, its clip, squashing and the action bounds are folded in. Sibling leaves with one action are merged.

    Args:
        vec_normalize: by default the model's live one, else what `AlphaCallback` stored in its zip. False for none.
        feature_names: one for each feature of the flattened observation.
        action_names: the options of a Discrete space, or the entries of any other. Both default to those of `init`.
        prune_on: an environment. Leaves that `n_episodes` episodes in it never visit are removed, and the others get
            their shares. The tree then differs from the model in states that those episodes did not reach.
    """
    policy = uncompiled(getattr(model, "policy", None))
    if not isinstance(policy, TreePolicyBase):
        hint = "pass the algorithm, such as a PPO" if policy is None else "see distill_policy"
        raise ValueError(f"model must be an SB3 model with a tree policy, got {type(policy or model).__name__}: {hint}")
    space, extractor = policy.observation_space, type(policy._tree_extractor())
    if extractor not in (FlattenExtractor, CombinedExtractor) or spaces.has_image(space):
        raise ValueError(
            f"the tree comes after a {extractor.__name__} or an image, so it is no tree on raw observations. The tree "
            "alone can be frozen: model.policy.tree.freeze().replace(output_map=model.policy.output_map) takes "
            "model.policy.tree_features(observation). For one on raw observations, use distill_policy"
        )
    tree = policy.tree.freeze().replace(output_map=policy.output_map)
    if (statistics := normalization.find(model, vec_normalize)) is not None:
        center, scale, clip = normalization.per_feature(statistics, space)
        tree = tree.replace(input_clip=[-clip, clip]).fold_input_scaling(center, scale)
    if (init := policy._tree_options.get("init")) is not None:
        feature_names = init.feature_names if feature_names is None else feature_names
        own = init.class_names if isinstance(policy.action_space, Discrete) else init.output_names
        action_names = own if action_names is None else action_names
    frozen = FrozenPolicy(
        named(tree, space, policy.action_space, feature_names, action_names), space, policy.action_space
    )
    tree = frozen.tree
    if prune_on is not None:
        n_episodes = checks.integer("n_episodes", n_episodes, 1)
        observations = play(lambda batch: frozen.predict(batch)[0], raw_env(prune_on), n_episodes, seed)[1]
        visits = np.bincount(tree.leaf_index(frozen.features(observations)), minlength=tree.n_leaves)
        tree = tree.replace(leaf_share=visits / visits.sum()).prune(np.flatnonzero(visits == 0))
    return FrozenPolicy(merge_equal_leaves(tree), space, policy.action_space)
