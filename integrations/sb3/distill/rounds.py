"""DAgger: the student drives, the teacher labels the states that it reaches, and a tree is fitted to all of them."""

from typing import NamedTuple

import numpy as np

from .. import spaces
from ..frozen.arena import Arena, Episode, Player, new_seeds, total_rewards
from ..frozen.policy import FrozenPolicy
from .imitation import Examples, Imitator
from .teachers import Teacher

_LEAST_EPISODES = 4  # of a round
_MOST_STATES_PER_ROUND = 6000
_LONGEST_EPISODE = 2  # times a round's median: one that is stuck in a loop gives no more states than this

# A tree is fitted in every round, so these keep a round short. Dense trees gain from a closer fit in the last rounds.
_FITTED_STATES = 30_000
_FIT_EFFORT = 0.15
_CLOSE_FIT_EFFORT = 1.0

# A state's weight is its Q-value gap: how much the teacher's choice matters there.
_GAP_QUANTILE = 0.95  # larger gaps are cut to this, so that a few states cannot decide the fit
_LEAST_WEIGHT = 0.1  # times the mean gap, so that no state is ignored
_TINY_WEIGHT = 1e-12  # for a teacher to which no choice matters

# A state is far off, as when a robot lies on its back, if a feature is outside the range of the teacher's own episodes
# by more than that range's width. The teacher's answers mean little there, and would use up the tree's leaves.
_FAR_OFF_WEIGHT = 0.02


class Student(NamedTuple):
    policy: FrozenPolicy
    mean_return: float  # in its own round


class Rounds:
    """The teacher drives first. Each round plays `n_episodes` episodes or, if that is None, about `n_steps` steps.

    Attributes:
        students: one for each round so far.
        teachers_return: the mean in its own episodes.
    """

    def __init__(
        self,
        teacher: Teacher,
        imitator: Imitator,
        arena: Arena,
        n_episodes: int | None,
        n_steps: float,
        rng: np.random.Generator,
    ) -> None:
        self._teacher = teacher
        self._imitator = imitator
        self._arena = arena
        self._n_episodes = n_episodes
        self._n_steps = n_steps
        self._rng = rng
        self._batches: list[Examples] = []
        self.students: list[Student] = []
        self._episodes = self._play(teacher.new_actor)
        self.teachers_return = float(total_rewards(self._episodes).mean())

    def ranked(self) -> list[Student]:
        """The best first, and of equals the latest."""
        return sorted(self.students, key=lambda student: student.mean_return)[::-1]

    def add_student(self, closely: bool) -> Student:
        """Label the states of the last driver, fit a tree to all states so far, and let that drive."""
        batch = self._label(self._episodes)
        if self._batches:
            is_far_off = _are_far_off(batch.features, self._batches[0].features)
            batch = batch._replace(weight=np.where(is_far_off, _FAR_OFF_WEIGHT, 1) * batch.weight)
        self._batches.append(batch)
        examples = self._sample()
        previous = self.students[-1].policy if self.students else None
        effort = _CLOSE_FIT_EFFORT if closely and not self._imitator.is_sparse else _FIT_EFFORT
        policy = self._imitator.imitate(examples, previous, effort, self._rng)
        self.students.append(Student(policy, -np.inf))  # before it plays, so that an error does not lose it
        self._episodes = self._play(policy)
        self.students[-1] = Student(policy, float(total_rewards(self._episodes).mean()))
        return self.students[-1]

    def _sample(self) -> Examples:
        """The states to fit. Later rounds give more of them, as early students went where no good one goes."""
        shares = np.arange(1, len(self._batches) + 1) ** 2
        counts = np.ceil(_FITTED_STATES * shares / shares.sum()).astype(int)
        return Examples.joined([batch.sample(n, self._rng) for batch, n in zip(self._batches, counts, strict=True)])

    def _play(self, player: Player) -> list[Episode]:
        arena = self._arena
        last_step = arena.steps + self._n_steps
        count = self._n_episodes or max(_LEAST_EPISODES, arena.width)
        episodes: list[Episode] = []
        while not episodes or (self._n_episodes is None and arena.steps < last_step):
            episodes += arena.play([player] * count, new_seeds(self._rng, count), recorded=True)
        return episodes

    def _label(self, episodes: list[Episode]) -> Examples:
        lengths = np.array([episode.length for episode in episodes])
        counts = np.minimum(lengths, _LONGEST_EPISODE * np.median(lengths))
        counts = np.ceil(counts * min(_MOST_STATES_PER_ROUND / counts.sum(), 1)).astype(int)
        parts = spaces.parts(self._arena.observation_space)
        batches = []
        for episode, count in zip(episodes, counts, strict=True):
            steps = self._rng.permutation(episode.length)[:count]
            features, _ = spaces.flatten(parts, spaces.stack([episode.observations[step] for step in steps]))
            batches.append(Examples(features, *self._teacher.label(episode, steps)))
        return _with_tempered_weights(Examples.joined(batches))


def _are_far_off(states: np.ndarray, teachers_states: np.ndarray) -> np.ndarray:
    """(rows,). A feature that the teacher's states never vary says nothing."""
    low = teachers_states.min(axis=0).astype(np.float64)
    high = teachers_states.max(axis=0).astype(np.float64)
    width = np.where(high > low, high - low, np.inf)
    return ((states < low - width) | (states > high + width)).any(axis=1)


def _with_tempered_weights(examples: Examples) -> Examples:
    gaps = np.minimum(examples.weight, np.quantile(examples.weight, _GAP_QUANTILE))
    weight = gaps + _LEAST_WEIGHT * gaps.mean() + _TINY_WEIGHT
    return examples._replace(weight=weight / weight.mean())
