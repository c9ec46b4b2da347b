"""`polish_policy`: raising the return of a finished tree."""

from typing import Any

from raddt_layer.progress import Progress

from .. import spaces
from ..arena import MAX_EPISODE_STEPS, Arena, new_rng
from ..frozen_policy import FrozenPolicy, with_tree
from .budget import Budget
from .finishing import JUDGING_SHARE, finished, judge, keeping, survey
from .racing import standard_error
from .report import report_of, warn_of_endless_episodes
from .search import ReturnSearch


def polish_policy(
    policy: FrozenPolicy,
    env: Any,
    seed: int | None = None,
    effort: float = 1.0,
    *,
    max_seconds: float | None = None,
    max_episode_steps: int = MAX_EPISODE_STEPS,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> FrozenPolicy:
    """Raise a policy's return by a random search that moves its thresholds, constants and non-zero weights.

    The search also tries other discrete actions in constant leaves. Zeros stay zero, so the rules keep their form. If
    the environment has the method `action_masks()`, the policy plays with those masks.

    Args:
        policy: any `FrozenPolicy`, whether it was trained, distilled, cloned or written by hand.
        env: a gymnasium environment, its id, a function that makes one, or a VecEnv. It must have the policy's spaces.
        seed: the same seed gives the same result, unless `max_seconds` is reached.
        effort: multiplies the steps that may be played: 1.4 million, or 2.4 million with discrete actions.
        max_seconds: cuts the work short. By default it is 270, times any `effort` above 1. It may be `math.inf`.
        max_episode_steps: an episode that has not ended by then is cut off, with a warning.
        n_jobs: the number of processes that play, or -1 for one per core. `env` must then be an id or a function.
        progress: whether to show a bar. By default there is one only on a terminal or in a notebook.

    Returns:
        A new policy, whose `report` has the returns before and after. Both are measured on episodes that the search
            did not use. Unless the new policy wins those by more than a standard error, you get `policy` itself back.

    Raises:
        BaseException: whatever stops the work, such as Ctrl-C or an error of the environment, has the best
            `FrozenPolicy` so far as its `result`.
    """
    if not isinstance(policy, FrozenPolicy):
        raise ValueError(
            "policy must be a FrozenPolicy, such as freeze_policy(model) or "
            f"FrozenPolicy(tree, observation_space, action_space), got {type(policy).__name__}"
        )
    search = None
    with keeping(lambda: policy if search is None else search.best):
        arena = Arena(env, n_jobs, max_episode_steps)
        arena.masked = arena.has_masks
        _check_spaces(policy, arena)
        budget = Budget.for_effort(arena, effort, max_seconds)
        rng = new_rng(seed)
        with Progress("polish_policy", progress) as bar:
            start = with_tree(policy, policy.tree)
            search = ReturnSearch(start, rng, lambda: bar.advance(budget.used - bar.done))
            search.run([start], budget.part(1 - JUDGING_SHARE), is_enough=lambda: False)
            result = policy
            if search.best is not start:
                polished = finished(search.best, survey(search.best, arena, rng), arena.masked)
                new, old = judge(polished, policy, budget, rng)
                if (new - old).mean() > standard_error(new - old):
                    polished.report = report_of(polished, new, original_return=float(old.mean()))
                    result = polished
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
