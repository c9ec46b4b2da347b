"""Where policies play whole episodes. Each episode has a seed, so that two policies can be given the same start."""

import copy
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space, iterate
from joblib import Parallel, delayed, effective_n_jobs
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize

from raddt_layer import checks

from ..spaces import stack
from .policy import FrozenPolicy

MAX_EPISODE_STEPS = 10_000  # by default, for environments without a time limit
_STEPS_PER_RESET = 30  # what starting an episode counts as, so that very short episodes do not seem free


@dataclass
class Episode:
    """If it is `recorded`, `observations` and `masks` have an entry for each step."""

    seed: int
    recorded: bool
    has_ended: bool = False  # false if it was cut off
    total_reward: float = 0.0
    length: int = 0
    observations: list[Any] = field(default_factory=list)
    masks: list[np.ndarray | None] = field(default_factory=list)
    memory: Any = None  # of the player

    @property
    def cost(self) -> int:
        """In steps."""
        return self.length + _STEPS_PER_RESET

    def act(self, player: Any, observation: Any, mask: np.ndarray | None) -> Any:
        if self.recorded and not self.has_ended:
            self.observations.append(copy.deepcopy(observation))  # an environment may write the next one in its place
            self.masks.append(mask)
        action, self.memory = player.predict(observation, self.memory, action_masks=mask)
        return action[()]  # no array of no axes

    def add_step(self, reward: SupportsFloat, has_ended: bool) -> None:
        self.length += 1
        if not math.isfinite(reward):
            raise ValueError(
                f"each reward of env must be finite, got {reward} at step {self.length} after reset(seed={self.seed})"
            )
        self.total_reward += float(reward)
        self.has_ended = bool(has_ended)


class Arena:
    """Plays in the user's environments: one by one, in step if they are a VecEnv, or in `n_jobs` processes.

    A *player* is anything with the `predict` of a `FrozenPolicy`.

    Args:
        masked: whether players get the environment's `action_masks()`, if it has those.
        on_step: is called before each step, with the number of environments that take it.

    Attributes:
        rng: the source of all chance in the job that plays here.
        steps: the work done so far, in environment steps.
    """

    def __init__(
        self,
        env: Any,
        seed: int | None = None,
        n_jobs: int | None = None,
        max_episode_steps: int = MAX_EPISODE_STEPS,
        masked: bool = True,
        on_step: Callable[[int], None] = lambda _: None,
    ) -> None:
        self.rng = checks.generator(seed)
        self.max_episode_steps = checks.integer("max_episode_steps", max_episode_steps, 1)
        self.n_jobs = effective_n_jobs(-1) if n_jobs == -1 else checks.n_jobs(n_jobs)  # joblib knows a CPU quota
        # An id is looked up here, as other processes may not know it.
        self._source = partial(gym.make, gym.registry.get(env, env)) if isinstance(env, str) else env
        if self.n_jobs > 1 and not callable(self._source):
            raise ValueError(
                f"n_jobs={n_jobs} needs an environment for each process, so env must be an id or a function that "
                f"makes one, got {type(env).__name__}. A SubprocVecEnv uses its own processes without n_jobs"
            )
        self.env = raw_env(self._source() if callable(self._source) else env)
        self.observation_space: Any = self.env.observation_space
        self.action_space: Any = self.env.action_space
        self.is_continuous = isinstance(self.action_space, gym.spaces.Box)
        self.masked = masked and not self.is_continuous and self.env.has_attr("action_masks")
        self.width = 1 if type(self.env) is DummyVecEnv else self.env.num_envs  # so many episodes take as long as one
        self._on_step = on_step
        self.steps = self._n_episodes = self._n_cut_off = 0

    @property
    def steps_per_episode(self) -> float:
        return self.steps / self._n_episodes

    def new_seeds(self, count: int) -> list[int]:
        """Consecutive ones, which a VecEnv can play together."""
        first = int(self.rng.integers(2**31 - count))
        return list(range(first, first + count))

    def record(self, player: Any, count: int, least_steps: float = 0) -> list[Episode]:
        """New episodes with their observations, `count` at a time, until they have cost at least so many steps."""
        last_step = self.steps + least_steps
        episodes: list[Episode] = []
        while not episodes or self.steps < last_step:
            episodes += self.play([player] * count, self.new_seeds(count), recorded=True)
        return episodes

    def play(self, players: Sequence[Any], seeds: Sequence[int], recorded: bool = False) -> list[Episode]:
        """An episode for each player and its seed."""
        if self.n_jobs > 1 and all(isinstance(player, FrozenPolicy) for player in players):
            n_jobs = min(self.n_jobs, len(seeds))
            play = delayed(partial(_play_in_new_env, self._source, self.max_episode_steps, recorded))
            shares = Parallel(self.n_jobs)(play(players[job::n_jobs], seeds[job::n_jobs]) for job in range(n_jobs))
            episodes = [shares[index % n_jobs][index // n_jobs] for index in range(len(seeds))]
        elif type(self.env) is DummyVecEnv:  # its environments would only wait for each other
            episodes = [self._play_alone(*game, recorded) for game in zip(players, seeds, strict=True)]
        else:
            episodes = []
            while (done := len(episodes)) < len(seeds):
                episodes += self._play_in_step(players[done:], seeds[done:], recorded)
        self.steps += sum(episode.cost for episode in episodes)
        self._n_episodes += len(episodes)
        self._n_cut_off += sum(not episode.has_ended for episode in episodes)
        return episodes

    def warn_of_endless_episodes(self) -> None:
        """At the user's call of the function that calls this."""
        if self._n_cut_off:
            warnings.warn(
                f"{self._n_cut_off} episodes did not end, and were cut off after {self.max_episode_steps:,} steps: "
                "give the environment a time limit, or set max_episode_steps",
                stacklevel=3,
            )

    def _play_alone(self, player: Any, seed: int, recorded: bool) -> Episode:
        env = self.env.envs[seed % self.env.num_envs]  # type: ignore[attr-defined]
        episode = Episode(seed, recorded)
        observation, _ = env.reset(seed=seed)
        while not episode.has_ended and episode.length < self.max_episode_steps:
            mask = np.array(env.get_wrapper_attr("action_masks")(), bool).ravel() if self.masked else None
            self._on_step(1)
            observation, reward, terminated, truncated, _ = env.step(episode.act(player, observation, mask))
            episode.add_step(reward, terminated or truncated)
        return episode

    def _play_in_step(self, players: Sequence[Any], seeds: Sequence[int], recorded: bool) -> list[Episode]:
        """The first episodes, as far as their seeds are consecutive, which is how a VecEnv seeds its environments.

        Environments that have no episode, or have finished theirs, must step too. Their steps count for nothing.
        """
        env, width = self.env, self.width
        count = next((slot for slot, seed in enumerate(seeds[:width]) if seed != seeds[0] + slot), len(seeds[:width]))
        episodes = [Episode(seeds[0] + slot, recorded, has_ended=slot >= count) for slot in range(width)]
        space_of_batch = batch_space(self.observation_space, width)
        env.seed(seeds[0])
        observations = env.reset()
        while any(not episode.has_ended and episode.length < self.max_episode_steps for episode in episodes):
            masks = np.array(env.env_method("action_masks"), bool).reshape(width, -1) if self.masked else [None] * width
            seen = list(iterate(space_of_batch, observations))
            actions = [episodes[slot].act(players[slot % count], seen[slot], masks[slot]) for slot in range(width)]
            self._on_step(width)
            observations, rewards, ended, _infos = env.step(np.array(actions))
            for episode, reward, has_ended in zip(episodes, rewards, ended, strict=True):
                if not episode.has_ended:
                    episode.add_step(reward, has_ended)
        return episodes[:count]


def total_rewards(episodes: Sequence[Episode]) -> np.ndarray:
    return np.array([episode.total_reward for episode in episodes])


def observations_of(episodes: Sequence[Episode]) -> Any:
    """One batch of all steps of recorded episodes."""
    return stack([observation for episode in episodes for observation in episode.observations])


def raw_env(env: Any) -> VecEnv:
    """An environment or a VecEnv, as a VecEnv whose observations and rewards are not normalised."""
    if isinstance(env, gym.Env):
        return DummyVecEnv([lambda: env])
    if not isinstance(env, VecEnv):
        raise ValueError(
            f"env must be a gymnasium environment, its id, a function that makes one, or a VecEnv, got {env!r}"
        )
    env = env.venv if isinstance(env, VecNormalize) else env
    if unwrap_vec_normalize(env) is not None:
        raise ValueError(f"env must have VecNormalize as its outermost wrapper, got it inside {type(env).__name__}")
    return env


def _play_in_new_env(make_env: Any, max_steps: int, recorded: bool, players: Any, seeds: Any) -> list[Episode]:
    with make_env() as env:
        return Arena(env, max_episode_steps=max_steps).play(players, seeds, recorded)
