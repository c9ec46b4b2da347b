"""From a trained tree policy to a FrozenPolicy."""

import warnings
from typing import Any, Literal

from stable_baselines3.common.vec_env import VecNormalize

from raddt_layer import checks
from raddt_layer.frozen.tree import with_shares

from ..frozen.arena import Arena, observations_of
from ..frozen.names import ActionNames, FeatureNames, action_names_of, check_order_is_known, named
from ..frozen.policy import FrozenPolicy, merge_equal_leaves
from . import normalization
from .base import TreePolicyBase, only_flattens, refuse_init, uncompiled


def freeze_policy(
    model: Any,
    *,
    vec_normalize: VecNormalize | Literal[False] | None = None,
    feature_names: FeatureNames | None = None,
    action_names: ActionNames | None = None,
    prune_on: Any = None,
    n_episodes: int = 50,
    seed: int = 0,
) -> FrozenPolicy:
    """Turn a trained model into a `FrozenPolicy`: its hard tree, from raw observations to the environment's actions.

    Normalisation, its clip, squashing and the action bounds become part of the tree. Two sibling leaves that give the
    same action are merged; for MaskablePPO, only if they rank all actions alike.

    Args:
        model: an SB3 model with a tree policy, which may have gone through `torch.compile`.
        vec_normalize: the `VecNormalize` that the model was trained in, or False for none. See the note for the
            default.
        feature_names: a name for each entry of the observation, that is, for each of its numbers. To name the options
            of discrete entries too, pass a dict such as `{"gear": ["low", "high"], "speed": None}`. A name for each
            feature of the flattened observation is also accepted. For a Dict space, pass a dict from the entries'
            default names, in any order, to a new name, the options' names, or both:
            `{"v": "speed", "xy[0]": "x", "gear": ["low", "high"], "m": {"mode": ["eco", "sport"]}}`. gymnasium sorts a
            Dict's keys, so names that go by position are refused unless they show which key is meant. A fine-tuned
            model keeps the names of its `init` by default.
        action_names: a name for each option of a Discrete action, or for each entry of any other action. To name the
            options of a MultiDiscrete or MultiBinary too, pass a dict such as
            `{"steer": ["left", "right"], "pedal": ["brake", "coast", "gas"]}`, or just the lists.
        prune_on: an environment, its id, a function that makes one, or a VecEnv. The policy plays in it, the leaves
            that it never visits are removed, and the others get their shares of the steps. The tree then differs from
            the model in states that those episodes did not reach.
        n_episodes: how many episodes are played in `prune_on`.
        seed: of those episodes.

    Note:
        By default, the statistics are those of the model's live `VecNormalize`, if the model has learnt in it or if it
        has seen at least as many observations as the one that `AlphaCallback` stored in the zip. Otherwise they are
        the stored ones, so a new `VecNormalize` never replaces those.

        A zip has no statistics if the model was trained without `AlphaCallback`, and old ones if it learnt on without
        it. Pass `vec_normalize=VecNormalize.load(path, env)` then. If you forget, you get an error.

        `VecNormalize` must lie outside any wrapper that changes observations. One inside `VecFrameStack` is refused,
        because the frames that pad an episode's start would mean something else on raw observations.

        Behind a learned extractor or an image there is no tree on raw observations. You can freeze the tree alone,
        with `model.policy.tree.freeze().replace(output_map=model.policy.output_map)`. It takes the extractor's
        features, which `model.policy.tree_features` gives.
    """
    policy = _freezable_policy(model)
    observation_space, action_space = policy.observation_space, policy.action_space
    check_order_is_known(observation_space, feature_names)
    if policy.limits and policy.tree_head.small is None:
        warnings.warn(
            "this is the model's dense tree, which ignores the limits of policy_kwargs. Only the end of learn() brings "
            "a tree within them, so a checkpoint or EvalCallback's best_model of a first run has none: freeze the "
            "model after learn(), or shrink this policy with distill_policy",
            stacklevel=2,
        )

    tree = policy.tree_head.freeze().replace(output_map=policy.output_map)
    statistics = normalization.find(model, vec_normalize)
    if statistics is not None:
        refuse_init(policy)
        center, scale, clip = normalization.per_feature(statistics, observation_space)
        bounds = [-clip, clip] if tree.input_clip is None else tree.input_clip.clip(-clip, clip)
        tree = tree.replace(input_clip=bounds).fold_input_scaling(center, scale)

    init = policy.initial_tree
    if init is not None and action_names is None:
        action_names = action_names_of(init, action_space)
    tree = named(tree, observation_space, action_space, feature_names, action_names)
    if init is not None and init.feature_names is not None and feature_names is None:
        tree = named(tree, observation_space, action_space, init.feature_names, action_names)
        tree = tree.replace(feature_levels=init.feature_levels or tree.feature_levels)

    if prune_on is not None:
        player = FrozenPolicy(tree, observation_space, action_space)
        arena = Arena(prune_on, seed, masked=policy.takes_masks)
        episodes = arena.record(player, checks.integer("n_episodes", n_episodes, 1))
        tree = with_shares(player.tree, player.features(observations_of(episodes)), prune=True)
    return FrozenPolicy(merge_equal_leaves(tree, masked=policy.takes_masks), observation_space, action_space)


def _freezable_policy(model: Any) -> TreePolicyBase:
    """The model's policy. Raises unless that is a tree on the flattened observation."""
    policy = uncompiled(getattr(model, "policy", None))
    if not isinstance(policy, TreePolicyBase):
        hint = "pass the algorithm, such as a PPO" if policy is None else "see distill_policy"
        raise ValueError(f"model must be an SB3 model with a tree policy, got {type(policy or model).__name__}: {hint}")
    extractor = type(policy.tree_extractor)
    if not only_flattens(extractor, policy.observation_space):
        raise ValueError(
            f"the tree comes after a {extractor.__name__} or an image, so it is no tree on raw observations. The tree "
            "alone can be frozen: model.policy.tree.freeze().replace(output_map=model.policy.output_map) takes "
            "model.policy.tree_features(observation). For one on raw observations, use distill_policy"
        )
    return policy
