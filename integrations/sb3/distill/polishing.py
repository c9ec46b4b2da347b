"""`polish_policy`: raising the return of a finished tree."""

from typing import Any

import numpy as np

from raddt_layer.progress import Progress

from .. import spaces
from ..arena import MAX_EPISODE_STEPS, Arena
from ..frozen_policy import FrozenPolicy
from .budget import Budget
from .finishing import JUDGING_SHARE, finished, judge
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
            search = ReturnSearch(policy, rng, lambda: bar.advance(budget.used - bar.done))
            search.run([policy], budget.part(1 - JUDGING_SHARE), is_enough=lambda: False)
            result = policy
            if search.best is not policy:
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


def _check_spaces(policy: FrozenPolicy, arena: Arena) -> None:
    """The bounds of observations may differ: a tree does not know them."""
    expected = sorted(spaces.feature_names(policy.observation_space))
    if sorted(spaces.feature_names(arena.observation_space)) != expected or arena.action_space != policy.action_space:
        raise ValueError(
            f"env must have the policy's spaces {policy.observation_space} and {policy.action_space}, "
            f"got {arena.observation_space} and {arena.action_space}"
        )
