"""VecNormalize's statistics, which an SB3 zip does not hold by itself."""

from typing import Any

import numpy as np
from gymnasium.spaces import Dict
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from . import spaces

_ATTRIBUTE = "raddt_normalization"  # of the model, so that `save` writes it
_END = "raddt_normalization_end"  # the model's steps and the statistics' count when AlphaCallback last ended

Statistics = dict[str, Any]


def statistics_of(env: VecNormalize | None) -> Statistics | None:
    if env is None or not env.norm_obs:
        return None
    return {"obs_rms": env.obs_rms, "epsilon": env.epsilon, "clip": env.clip_obs}


def remember(model: BaseAlgorithm) -> None:
    """Attach the live statistics to the model: each later `save` writes them as they are then."""
    statistics = statistics_of(model.get_vec_normalize_env())
    if statistics is None and getattr(model, _ATTRIBUTE, None) is not None:
        raise ValueError(
            "the model was trained on normalised observations, and its env now gives raw ones, which would ruin it: "
            "load it with env=VecNormalize.load(path, env)"
        )
    setattr(model, _ATTRIBUTE, statistics)
    setattr(model, _END, None)


def note_end(model: BaseAlgorithm) -> None:
    """Let `find` tell when the model has learnt on, and the attached statistics have not."""
    env = model.get_vec_normalize_env()
    if env is not None and env.norm_obs and env.training:
        setattr(model, _END, (model.num_timesteps, _count(statistics_of(env))))


def find(
    model: BaseAlgorithm, given: VecNormalize | bool | None, fallback: VecNormalize | None = None
) -> Statistics | None:
    """The statistics that the model's observations were normalised with, or None if they were raw."""
    statistics = _choose(model, given, fallback)
    space = model.observation_space
    shapes = {key: part.shape for key, part in space.items()} if isinstance(space, Dict) else {None: space.shape}
    normalized = {key: rms.mean.shape for key, rms in _moments(statistics).items()}
    if not normalized.items() <= shapes.items():
        raise ValueError(
            f"VecNormalize must normalise the model's observations, {space}, got statistics of shape "
            f"{list(normalized.values())}: train with it outside VecFrameStack and any wrapper that changes them"
        )
    return statistics


def _choose(
    model: BaseAlgorithm, given: VecNormalize | bool | None, fallback: VecNormalize | None
) -> Statistics | None:
    if given is False or isinstance(given, VecNormalize):
        return statistics_of(given or None)
    if given is not None:
        raise ValueError(f"vec_normalize must be a VecNormalize, False or None, got {given!r}")
    own = model.get_vec_normalize_env()
    live = [env for env in (own, fallback) if env is not None and not (model.num_timesteps and _is_fresh(env))]
    if own in live and model._last_obs is not None:  # it has learnt there: `load` and `set_env` clear that observation
        return statistics_of(own)
    if hasattr(model, _ATTRIBUTE):
        stored = getattr(model, _ATTRIBUTE)
        for env in live:
            if stored is not None and _count(statistics_of(env)) >= _count(stored):
                return statistics_of(env)
        steps, count = getattr(model, _END, None) or (None, None)
        if steps == model.num_timesteps or count != _count(stored):
            return stored
        raise ValueError(
            "the model has learnt on without AlphaCallback, so the statistics in its zip are out of date: pass "
            "vec_normalize=VecNormalize.load(path, env)"
        )
    if live:
        return statistics_of(live[0])
    if not isinstance(model, OffPolicyAlgorithm) and model._last_original_obs is not None:
        raise ValueError(
            "the model was trained with VecNormalize, and its zip does not hold the statistics: pass "
            "vec_normalize=VecNormalize.load(path, env), or vec_normalize=False if only rewards were normalised"
        )
    return None


def _moments(statistics: Statistics | None) -> dict[str | None, Any]:
    """The running moments of each normalised entry of a Dict; or those of the whole observation, under None."""
    moments = {} if statistics is None else statistics["obs_rms"]
    return moments if isinstance(moments, dict) else {None: moments}


def _count(statistics: Statistics | None) -> float:
    return min((rms.count for rms in _moments(statistics).values()), default=0)


def _is_fresh(env: VecNormalize) -> bool:
    """Whether it has seen no more observations than those of one reset."""
    return env.norm_obs and _count(statistics_of(env)) < env.num_envs + 1


def apply(statistics: Statistics | None, observation: Any) -> Any:
    if statistics is None:
        return observation

    def normalize(values: np.ndarray, rms: Any) -> np.ndarray:
        standard = (values - rms.mean) / np.sqrt(rms.var + statistics["epsilon"])
        return standard.clip(-statistics["clip"], statistics["clip"]).astype(np.float32)

    if not isinstance(moments := statistics["obs_rms"], dict):
        return normalize(observation, moments)
    return observation | {key: normalize(observation[key], rms) for key, rms in moments.items()}


def per_feature(statistics: Statistics, space: Any) -> np.ndarray:
    """(3, features): each feature's centre, scale, and clip after scaling."""
    columns, moments = [], _moments(statistics)
    for key, part in spaces.parts(space).items():
        if (rms := moments.get(key)) is None:
            columns.append(np.tile([[0], [1], [np.inf]], len(spaces.feature_names(part))))
        else:
            scale = np.sqrt(rms.var + statistics["epsilon"]).ravel()
            columns.append(np.array([rms.mean.ravel(), scale, np.full_like(scale, statistics["clip"])]))
    return np.concatenate(columns, axis=1)
