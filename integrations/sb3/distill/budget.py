"""How much may be played: a number of steps, so that a seed fixes the result, and a time for slow environments."""

import time
from dataclasses import dataclass

from gymnasium.spaces import Box

from raddt_layer import checks

from ..frozen.arena import Arena

# At an effort of 1. A choice among options has a noisier return than a continuous action, and needs more episodes.
_STEPS_WITH_CONTINUOUS_ACTIONS = 1_400_000
_STEPS_WITH_DISCRETE_ACTIONS = 2_400_000
_SECONDS = 270


@dataclass(frozen=True)
class Budget:
    """It lasts while `arena.steps` goes from `first_step` to `last_step`, or until the clock reaches `deadline`."""

    arena: Arena
    first_step: float
    last_step: float
    deadline: float

    @classmethod
    def for_effort(cls, arena: Arena, effort: float, max_seconds: float | None) -> "Budget":
        effort = checks.positive("effort", effort)
        if max_seconds is None:
            max_seconds = _SECONDS * max(effort, 1)
        is_continuous = isinstance(arena.action_space, Box)
        steps = effort * (_STEPS_WITH_CONTINUOUS_ACTIONS if is_continuous else _STEPS_WITH_DISCRETE_ACTIONS)
        return cls(arena, arena.steps, arena.steps + steps, time.monotonic() + checks.time_limit(max_seconds))

    @property
    def n_steps(self) -> float:
        return self.last_step - self.first_step

    @property
    def steps_left(self) -> float:
        return max(self.last_step - self.arena.steps, 0)

    @property
    def is_late(self) -> bool:
        return time.monotonic() >= self.deadline

    @property
    def is_spent(self) -> bool:
        return self.steps_left == 0 or self.is_late

    @property
    def used(self) -> float:
        """The share of its steps, from 0 to 1."""
        return 1 - self.steps_left / max(self.n_steps, 1)

    def part(self, share: float, time_share: float | None = None) -> "Budget":
        """A budget, from now on, with this share of the steps that are left, and by default of the time too."""
        now = time.monotonic()
        seconds = (self.deadline - now) * (share if time_share is None else time_share)
        return Budget(self.arena, self.arena.steps, self.arena.steps + share * self.steps_left, now + seconds)

    def at_most(self, steps: float) -> "Budget":
        return self.part(min(steps / max(self.steps_left, 1), 1), time_share=1)
