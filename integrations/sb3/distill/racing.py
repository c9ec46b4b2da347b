"""Telling policies apart by their returns. All play the same episodes, so that luck with the starts cancels."""

import math
from collections.abc import Sequence

import numpy as np

from ..frozen.arena import Player, new_seeds, total_rewards
from ..frozen.policy import FrozenPolicy
from .budget import Budget

_LEAST_EPISODES = 2
_MOST_EPISODES = 400  # of one player in one comparison. More would decide nothing that matters.


def compare(
    players: Sequence[Player],
    budget: Budget,
    rng: np.random.Generator,
    least_episodes: int = _LEAST_EPISODES,
    most_episodes: int = _MOST_EPISODES,
) -> np.ndarray:
    """(players, episodes): the returns in as many new episodes as the budget allows."""
    arena = budget.arena
    returns = np.empty((len(players), 0))
    n_episodes = max(least_episodes, arena.width)
    while n_episodes > 0:
        steps_before = arena.steps
        seeds = new_seeds(rng, n_episodes)
        episodes = arena.play([player for player in players for _ in seeds], seeds * len(players))
        returns = np.hstack([returns, total_rewards(episodes).reshape(len(players), n_episodes)])
        if budget.is_late:
            break
        affordable = int(n_episodes * budget.steps_left / (arena.steps - steps_before))
        n_played = returns.shape[1]
        n_episodes = min(affordable, max(n_played // 2, arena.width), most_episodes - n_played)
    return returns


def race(
    policies: Sequence[FrozenPolicy], n_winners: int, budget: Budget, rng: np.random.Generator
) -> list[FrozenPolicy]:
    """The policies of the highest mean return, best first. Of equals the earlier wins.

    The worse half drops out after each heat, so that most episodes go to the close calls.
    """
    if len(policies) == 1:
        return list(policies)
    field = np.arange(len(policies))
    totals = np.zeros(len(policies))
    n_heats = max(math.ceil(math.log2(len(policies) / n_winners)), 1)
    for heats_left in range(n_heats, 0, -1):
        returns = compare([policies[index] for index in field.tolist()], budget.part(1 / heats_left), rng)
        totals[field] += returns.sum(axis=1)
        best_first = field[np.argsort(-totals[field], kind="stable")]
        field = best_first[: max(math.ceil(len(field) / 2), n_winners)]
    return [policies[index] for index in field[:n_winners].tolist()]


def standard_error(returns: np.ndarray) -> float:
    """Of the mean of at least two returns, or of differences between returns."""
    return float(returns.std(ddof=1) / math.sqrt(len(returns)))
