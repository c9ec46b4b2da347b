"""How much may be played, and telling policies apart within that.

A budget is a number of steps, so that a seed fixes the result, and a time for slow environments. Rivals play the same
episodes, so that luck with the starts cancels.
"""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from raddt_layer import checks

from ..frozen.arena import Arena, total_rewards
from ..frozen.policy import FrozenPolicy

# At an effort of 1. A choice among options has a noisier return than a continuous action, and needs more episodes.
_STEPS_WITH_CONTINUOUS_ACTIONS = 1_400_000
_STEPS_WITH_DISCRETE_ACTIONS = 2_400_000
_SECONDS = 270
_MOST_EPISODES = 400  # of one player in one comparison. More would decide nothing that matters.


class Budget:
    """From now on, it lasts for so many of the arena's steps, or so many seconds."""

    def __init__(self, arena: Arena, n_steps: float, seconds: float = math.inf) -> None:
        self.arena = arena
        self._last_step = arena.steps + n_steps
        self.n_steps = self.steps_left
        self._deadline = time.monotonic() + seconds

    @classmethod
    def for_effort(cls, arena: Arena, effort: float, max_seconds: float | None) -> "Budget":
        effort = checks.positive("effort", effort)
        steps = _STEPS_WITH_CONTINUOUS_ACTIONS if arena.is_continuous else _STEPS_WITH_DISCRETE_ACTIONS
        seconds = _SECONDS * max(effort, 1) if max_seconds is None else checks.time_limit(max_seconds)
        return cls(arena, effort * steps, seconds)

    @property
    def steps_left(self) -> float:
        return max(self._last_step - self.arena.steps, 0)

    @property
    def is_late(self) -> bool:
        return time.monotonic() >= self._deadline

    @property
    def is_spent(self) -> bool:
        return self.steps_left == 0 or self.is_late

    @property
    def used(self) -> float:
        """The share of its steps, from 0 to 1."""
        return 1 - self.steps_left / max(self.n_steps, 1)

    def part(self, share: float) -> "Budget":
        """A budget with this share of the steps and the time that are left."""
        return Budget(self.arena, share * self.steps_left, share * (self._deadline - time.monotonic()))

    def at_most(self, steps: float) -> "Budget":
        """A budget with all the time that is left."""
        share = min(steps / max(self.steps_left, 1), 1)
        return Budget(self.arena, share * self.steps_left, self._deadline - time.monotonic())

    def compare(self, players: Sequence[Any], least: int = 2, most: int = _MOST_EPISODES) -> np.ndarray:
        """(players, episodes): the returns in as many new episodes, from `least` to `most`, as the budget allows."""
        arena = self.arena
        returns = np.empty((len(players), 0))
        n_episodes = max(least, arena.width)
        while n_episodes > 0:
            steps_before = arena.steps
            seeds = arena.new_seeds(n_episodes)
            episodes = arena.play([player for player in players for _ in seeds], seeds * len(players))
            returns = np.hstack([returns, total_rewards(episodes).reshape(len(players), n_episodes)])
            affordable = 0 if self.is_late else int(n_episodes * self.steps_left / (arena.steps - steps_before))
            n_played = returns.shape[1]
            n_episodes = min(affordable, max(n_played // 2, arena.width), most - n_played)
        return returns

    def race(self, policies: Sequence[FrozenPolicy], n_winners: int = 1) -> list[FrozenPolicy]:
        """The policies of the highest mean return, best first. Of equals the earlier wins.

        The worse half drops out after each heat, so that most episodes go to the close calls.
        """
        if len(policies) == 1:
            return list(policies)
        field = np.arange(len(policies))
        totals = np.zeros(len(policies))
        n_heats = max(math.ceil(math.log2(len(policies) / n_winners)), 1)
        for heats_left in range(n_heats, 0, -1):
            runners = [policies[index] for index in field.tolist()]
            totals[field] += self.part(1 / heats_left).compare(runners).sum(axis=1)
            best_first = field[np.argsort(-totals[field], kind="stable")]
            field = best_first[: max(math.ceil(len(field) / 2), n_winners)]
        return [policies[index] for index in field[:n_winners].tolist()]


def standard_error(returns: np.ndarray) -> float:
    """Of the mean of at least two returns, or of differences between returns."""
    return float(returns.std(ddof=1) / math.sqrt(len(returns)))
