"""Environments without their normalisation, and batches of their observations."""

from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize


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


def join(batches: list[Any]) -> Any:
    """One batch from several. A batch is an array with its rows first, or a dict of such arrays."""
    if isinstance(batches[0], dict):
        return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
    return np.concatenate(batches)


def stack(observations: list[Any]) -> Any:
    """A batch from single observations, which are arrays or numbers, or dicts or tuples of those."""
    first = observations[0]
    if isinstance(first, dict):
        return {key: np.array([observation[key] for observation in observations]) for key in first}
    if isinstance(first, tuple):
        return tuple(np.array(part) for part in zip(*observations, strict=True))
    return np.array(observations)


def take(batch: Any, rows: Any) -> Any:
    if isinstance(batch, dict):
        return {key: values[rows] for key, values in batch.items()}
    if isinstance(batch, tuple):
        return tuple(values[rows] for values in batch)
    return batch[rows]
