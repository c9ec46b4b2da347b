"""Running a policy for whole episodes."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize

MAX_EPISODE_STEPS = 10_000  # for environments without a time limit


def raw_env(env: Any) -> VecEnv:
    """An environment, its id or a VecEnv, as a VecEnv whose observations and rewards are not normalised."""
    env = gym.make(env) if isinstance(env, str) else env
    if isinstance(env, gym.Env):
        return DummyVecEnv([lambda: env])
    if not isinstance(env, VecEnv):
        raise ValueError(f"env must be a gymnasium environment, its id, or a VecEnv, got {env!r}")
    env = env.venv if isinstance(env, VecNormalize) else env
    if unwrap_vec_normalize(env) is not None:
        raise ValueError(f"env must have VecNormalize as its outermost wrapper, got it inside {type(env).__name__}")
    return env


def join(batches: list[Any]) -> Any:
    """One batch from several. A batch is an array with its rows first, or a dict of such arrays."""
    if isinstance(batches[0], dict):
        return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
    return np.concatenate(batches)


def take(batch: Any, rows: Any) -> Any:
    if isinstance(batch, dict):
        return {key: values[rows] for key, values in batch.items()}
    return batch[rows]


def play(
    act: Callable[[Any], np.ndarray],
    env: VecEnv,
    n_episodes: int,
    seed: int,
    after_step: Callable[[np.ndarray, np.ndarray], None] | None = None,
) -> tuple[np.ndarray, Any]:
    """The returns of at least `n_episodes` episodes, and their observations.

    Each environment plays equally many, or short episodes would count too often. A run whose episodes do not end is
    stopped after MAX_EPISODE_STEPS for each, and gives the returns so far. `after_step` is told which environments'
    observations were kept, and whose episodes ended.
    """
    quota = math.ceil(n_episodes / env.num_envs)
    env.seed(int(seed) if isinstance(seed, np.integer) else seed)  # gymnasium refuses NumPy's
    observation = env.reset()
    observations: list[Any] = []
    envs = np.arange(env.num_envs)
    n_finished = np.zeros(env.num_envs, int)
    returns = np.zeros((env.num_envs, quota + 1))  # the last column takes the rewards of those that wait for the rest
    for _ in range(quota * MAX_EPISODE_STEPS):
        playing = n_finished < quota
        if not playing.any():
            break
        observations.append(take(observation, playing))
        observation, rewards, ended, _infos = env.step(act(observation))
        if after_step is not None:
            after_step(playing, ended)
        returns[envs, n_finished] += rewards
        n_finished += ended & playing
    begun = np.arange(quota) <= n_finished[:, None]
    return returns[:, :quota][begun], join(observations)
