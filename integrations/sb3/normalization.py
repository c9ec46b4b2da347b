"""VecNormalize's statistics, which an SB3 zip does not hold by itself."""

from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from . import spaces

_ATTRIBUTE = "raddt_normalization"  # of the model, so that `save` writes it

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


def find(
    model: BaseAlgorithm, given: VecNormalize | bool | None, fallback: VecNormalize | None = None
) -> Statistics | None:
    """The statistics that the model's observations were normalised with, or None if they were raw."""
    if given is False or isinstance(given, VecNormalize):
        return statistics_of(given or None)
    if given is not None:
        raise ValueError(f"vec_normalize must be a VecNormalize, False or None, got {given!r}")
    if hasattr(model, _ATTRIBUTE):
        return getattr(model, _ATTRIBUTE)
    for env in (model.get_vec_normalize_env(), fallback):
        if env is not None and not (model.num_timesteps and _is_fresh(statistics_of(env))):
            return statistics_of(env)
    if isinstance(model, OnPolicyAlgorithm) and model._last_original_obs is not None:
        raise ValueError(
            "the model was trained with VecNormalize, and its zip does not hold the statistics: pass "
            "vec_normalize=VecNormalize.load(path, env), or vec_normalize=False if only rewards were normalised"
        )
    return None


def _is_fresh(statistics: Statistics | None) -> bool:
    moments = {} if statistics is None else statistics["obs_rms"]
    return any(rms.count < 1 for rms in (moments.values() if isinstance(moments, dict) else [moments]))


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
    columns, moments = [], statistics["obs_rms"]
    for key, part in spaces.parts(space).items():
        if (rms := moments.get(key) if isinstance(moments, dict) else moments) is None:
            columns.append(np.tile([[0], [1], [np.inf]], len(spaces.feature_names(part))))
        else:
            scale = np.sqrt(rms.var + statistics["epsilon"]).ravel()
            columns.append(np.array([rms.mean.ravel(), scale, np.full_like(scale, statistics["clip"])]))
    return np.concatenate(columns, axis=1)
