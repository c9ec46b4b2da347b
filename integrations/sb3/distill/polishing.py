"""`polish_policy`: raising the return of a finished tree."""

from typing import Any

import numpy as np

from raddt_layer.progress import Progress

from .. import spaces
from ..arena import MAX_EPISODE_STEPS, Arena
from ..frozen_policy import FrozenPolicy, with_tree
from .budget import Budget
from .finishing import JUDGING_SHARE, finished, judge
from .imitation import logit_targets
from .racing import standard_error
from .report import report_of, warn_of_endless_episodes
from .search import ReturnSearch


def polish_policy(
    policy: FrozenPolicy,
    env: Any,
    seed: int | None = None,
    effort: float = 1,
    *,
    max_seconds: float | None = None,
    max_episode_steps: int = MAX_EPISODE_STEPS,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> FrozenPolicy:
    """The policy with its thresholds, constants and non-zero weights moved so that its return is higher.

    Zeros stay zero, so the rules keep their form. At the end both policies play episodes that the search did not use.
    Unless the new one wins those by more than a standard error, `policy` itself is returned. Otherwise the result's
    `report` has both returns. If the environment has `action_masks()`, the policy plays with them.

    The arguments are those of `distill_policy`.

    Raises:
        KeyboardInterrupt: on Ctrl-C, with the best `FrozenPolicy` so far as `result`.
    """
    if not isinstance(policy, FrozenPolicy):
        raise ValueError(
            "policy must be a FrozenPolicy, such as freeze_policy(model) or "
            f"FrozenPolicy(tree, observation_space, action_space), got {type(policy).__name__}"
        )
    search = None
    try:
        arena = Arena(env, n_jobs, max_episode_steps)
        arena.masked = arena.has_masks
        _check_spaces(policy, arena)
        budget = Budget.for_effort(arena, effort, max_seconds)
        rng = np.random.default_rng(seed)
        with Progress("polish_policy", progress) as bar:
            start = _with_output_map(policy)
            search = ReturnSearch(start, rng, lambda: bar.advance(budget.used - bar.done))
            search.run([start], budget.part(1 - JUDGING_SHARE), is_enough=lambda: False)
            result = policy
            if search.best is not start:
                polished = finished(search.best, arena, rng)
                new, old = judge(polished, policy, budget, rng)
                if (new - old).mean() > standard_error(new - old):
                    polished.report = report_of(polished, new, original_return=float(old.mean()))
                    result = polished
    except KeyboardInterrupt as interrupt:
        interrupt.result = policy if search is None else search.best  # type: ignore[attr-defined]
        raise
    warn_of_endless_episodes(arena)
    return result


def _with_output_map(policy: FrozenPolicy) -> FrozenPolicy:
    """A tree whose leaves hold the actions themselves gets the map that keeps moved leaves within the action space."""
    tree = policy.tree
    if tree.output_map is not None:
        return policy
    mapping = spaces.output_map(policy.action_space)
    if not mapping.groups:
        return with_tree(policy, tree.replace(output_map=mapping))
    if tree.leaf_weight is not None or not spaces.are_options(policy.action_space, tree.leaf_bias).all():
        raise ValueError(
            f"policy must have an action of {policy.action_space} in each leaf, or a value for each option and "
            f"the output_map {mapping}, got {tree!r} without one"
        )
    values = logit_targets(mapping, tree.leaf_bias)
    return with_tree(policy, tree.replace(leaf_bias=values, leaf_bounds=None, class_names=None, output_map=mapping))


def _check_spaces(policy: FrozenPolicy, arena: Arena) -> None:
    """The bounds of observations may differ: a tree does not know them."""
    expected = sorted(spaces.feature_names(policy.observation_space))
    if sorted(spaces.feature_names(arena.observation_space)) != expected or arena.action_space != policy.action_space:
        raise ValueError(
            f"env must have the policy's spaces {policy.observation_space} and {policy.action_space}, "
            f"got {arena.observation_space} and {arena.action_space}"
        )
