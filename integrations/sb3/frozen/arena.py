"""Where policies play whole episodes. Each episode has a seed, so that two policies can be given the same start."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from joblib import Parallel, delayed, effective_n_jobs
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize

from raddt_layer import checks

from ..spaces import stack, take
from .policy import FrozenPolicy

# An actor plays one episode: it gives the action for an observation and its mask, which may be None.
Actor = Callable[[Any, np.ndarray | None], Any]
# A player is a tree, or a function that makes a new actor for each episode, since a teacher may have a memory.
Player = FrozenPolicy | Callable[[], Actor]

MAX_EPISODE_STEPS = 10_000  # by default, for environments without a time limit
_STEPS_PER_RESET = 30  # what starting an episode counts as, so that very short episodes do not seem free


@dataclass
class Episode:
    """`observations` and `masks` have an entry for each step if they were recorded. `masks` is empty without masks."""

    seed: int
    total_reward: float = 0.0
    length: int = 0
    has_ended: bool = False  # false if it was cut off
    observations: list[Any] = field(default_factory=list)
    masks: list[np.ndarray] = field(default_factory=list)

    @property
    def cost(self) -> int:
        """In steps."""
        return self.length + _STEPS_PER_RESET

    def record(self, observation: Any, mask: np.ndarray | None) -> None:
        self.observations.append(copy.deepcopy(observation))  # an environment may write the next one in its place
        if mask is not None:
            self.masks.append(mask)

    def add_step(self, reward: SupportsFloat, has_ended: bool) -> None:
        self.length += 1
        if not math.isfinite(reward):
            raise ValueError(
                f"each reward of env must be finite, got {reward} at step {self.length} after reset(seed={self.seed})"
            )
        self.total_reward += float(reward)
        self.has_ended = bool(has_ended)


@dataclass(frozen=True)
class _Rules:
    """How episodes are played."""

    max_steps: int
    masked: bool
    recorded: bool
    on_step: Callable[[int], None] | None


class Arena:
    """Plays in the user's environments: one by one, in step if they are a VecEnv, or in `n_jobs` processes.

    Args:
        on_step: is called before each step, with the number of environments that take it.

    Attributes:
        masked: whether actors get the environment's `action_masks()`.
        steps: the work done so far, in environment steps.
        n_cut_off: the number of episodes so far that did not end within `max_episode_steps`.
    """

    def __init__(
        self,
        env: Any,
        n_jobs: int | None = None,
        max_episode_steps: int = MAX_EPISODE_STEPS,
        on_step: Callable[[int], None] | None = None,
    ) -> None:
        self._on_step = on_step
        self.max_episode_steps = checks.integer("max_episode_steps", max_episode_steps, 1)
        if n_jobs is not None and n_jobs != -1:
            checks.integer("n_jobs, unless it is None or -1,", n_jobs, 1)
        self.n_jobs = effective_n_jobs(n_jobs or 1)
        self._make_env = _env_maker(env)
        if self.n_jobs > 1 and self._make_env is None:
            raise ValueError(
                f"n_jobs={n_jobs} needs an environment for each process, so env must be an id or a function that "
                f"makes one, got {type(env).__name__}. A SubprocVecEnv uses its own processes without n_jobs"
            )
        self.env = raw_env(env if self._make_env is None else self._make_env())
        self.observation_space: Any = self.env.observation_space
        self.action_space: Any = self.env.action_space
        self.masked = False
        self.steps = 0
        self._n_episodes = 0
        self.n_cut_off = 0

    @property
    def width(self) -> int:
        """How many episodes take no longer than one, since the environments step together."""
        return 1 if type(self.env) is DummyVecEnv else self.env.num_envs

    @property
    def steps_per_episode(self) -> float:
        """The mean so far."""
        return self.steps / self._n_episodes

    @property
    def has_masks(self) -> bool:
        return not isinstance(self.action_space, gym.spaces.Box) and self.env.has_attr("action_masks")

    def play(self, players: Sequence[Player], seeds: Sequence[int], recorded: bool = False) -> list[Episode]:
        """An episode for each player and its seed. A VecEnv plays runs of consecutive seeds together."""
        rules = _Rules(self.max_episode_steps, self.masked, recorded, self._on_step)
        games = list(zip(players, seeds, strict=True))
        if self.n_jobs > 1 and all(isinstance(player, FrozenPolicy) for player in players):
            episodes = self._play_in_processes(games, rules)
        elif type(self.env) is DummyVecEnv:  # its environments would only wait for each other
            envs = self.env.envs
            episodes = [_play_alone(envs[seed % len(envs)], player, seed, rules) for player, seed in games]
        else:
            episodes = []
            for wave in _waves(games, self.env.num_envs):
                episodes += _play_in_step(self.env, wave, rules)
        self.steps += sum(episode.cost for episode in episodes)
        self._n_episodes += len(episodes)
        self.n_cut_off += sum(not episode.has_ended for episode in episodes)
        return episodes

    def _play_in_processes(self, games: list[tuple[Player, int]], rules: _Rules) -> list[Episode]:
        n_jobs = min(self.n_jobs, len(games))
        shares = [games[first::n_jobs] for first in range(n_jobs)]
        results = Parallel(self.n_jobs)(delayed(_play_in_new_env)(self._make_env, share, rules) for share in shares)
        return [results[index % n_jobs][index // n_jobs] for index in range(len(games))]


def total_rewards(episodes: Sequence[Episode]) -> np.ndarray:
    return np.array([episode.total_reward for episode in episodes])


def visited_states(policy: FrozenPolicy, episodes: Sequence[Episode]) -> np.ndarray:
    """(steps, features): the tree's input at each step of recorded episodes."""
    return policy.features(stack([observation for episode in episodes for observation in episode.observations]))


def new_seeds(rng: np.random.Generator, count: int) -> list[int]:
    """Consecutive ones, from a random start."""
    first = int(rng.integers(2**31 - count))
    return list(range(first, first + count))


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


def _env_maker(env: Any) -> Callable[[], Any] | None:
    """None for an environment that exists already. An id is looked up here, as other processes may not know it."""
    if isinstance(env, str):
        return partial(gym.make, gym.registry.get(env, env))
    return env if callable(env) else None


def _new_actor(player: Player) -> Actor:
    if not isinstance(player, FrozenPolicy):
        return player()
    return lambda observation, mask: player.predict(observation, action_masks=mask)[0][()]  # no array of no axes


def _play_alone(env: gym.Env[Any, Any], player: Player, seed: int, rules: _Rules) -> Episode:
    act = _new_actor(player)
    episode = Episode(seed)
    observation, _ = env.reset(seed=seed)
    while not episode.has_ended and episode.length < rules.max_steps:
        mask = np.array(env.get_wrapper_attr("action_masks")(), bool).ravel() if rules.masked else None
        if rules.recorded:
            episode.record(observation, mask)
        if rules.on_step is not None:
            rules.on_step(1)
        observation, reward, terminated, truncated, _ = env.step(act(observation, mask))
        episode.add_step(reward, terminated or truncated)
    return episode


def _play_in_new_env(make_env: Callable[[], Any], games: list[tuple[Player, int]], rules: _Rules) -> list[Episode]:
    with make_env() as env:
        return [_play_alone(env, player, seed, rules) for player, seed in games]


def _waves(games: list[tuple[Player, int]], size: int) -> list[list[tuple[Player, int]]]:
    """Runs of at most `size` games with consecutive seeds, which is how a VecEnv seeds its environments."""
    waves: list[list[tuple[Player, int]]] = []
    next_seed = None
    for player, seed in games:
        if seed != next_seed or len(waves[-1]) == size:
            waves.append([])
        waves[-1].append((player, seed))
        next_seed = seed + 1
    return waves


def _play_in_step(env: VecEnv, wave: list[tuple[Player, int]], rules: _Rules) -> list[Episode]:
    """Environments that have no game, or have finished theirs, must step too. Their steps count for nothing."""
    players, seeds = zip(*wave, strict=True)
    actors = [_new_actor(players[slot % len(wave)]) for slot in range(env.num_envs)]
    episodes = [Episode(seed) for seed in seeds]
    env.seed(seeds[0])
    observations = env.reset()
    for _ in range(rules.max_steps):
        playing = [slot for slot, episode in enumerate(episodes) if not episode.has_ended]
        if not playing:
            break
        masks: Any = [None] * env.num_envs
        if rules.masked:
            masks = np.array(env.env_method("action_masks"), bool).reshape(env.num_envs, -1)
        seen = [take(observations, slot) for slot in range(env.num_envs)]
        actions = [act(observation, mask) for act, observation, mask in zip(actors, seen, masks, strict=True)]
        for slot in playing if rules.recorded else ():  # before the step, which may overwrite the observations
            episodes[slot].record(seen[slot], masks[slot])
        if rules.on_step is not None:
            rules.on_step(env.num_envs)
        observations, rewards, ended, _infos = env.step(np.array(actions))
        for slot in playing:
            episodes[slot].add_step(rewards[slot], ended[slot])
    return episodes
