"""VecNormalize's statistics, which an SB3 zip does not hold by itself.

AlphaCallback *stores* them in an attribute of the model, which `save` writes. An environment's own are called *live*.
"""

from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Dict
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from . import spaces

# The names of two attributes of the model.
_STORED = "raddt_normalization"
_END = "raddt_normalization_end"  # the model's steps and the statistics' count when AlphaCallback last ended

Statistics = dict[str, Any]  # a plain dict, so that a zip needs no class of ours to hold it


class FeatureScaling(NamedTuple):
    """Each is (features,). A feature is normalised to (x - center) / scale, and then held within ±clip."""

    center: np.ndarray
    scale: np.ndarray
    clip: np.ndarray


def statistics_of(env: VecNormalize | None) -> Statistics | None:
    """The live statistics, not a copy; or None if the environment does not normalise observations."""
    if env is None or not env.norm_obs:
        return None
    return {"obs_rms": env.obs_rms, "epsilon": env.epsilon, "clip": env.clip_obs}


def remember(model: BaseAlgorithm) -> None:
    """Attach the live statistics to the model: each later `save` writes them as they are then."""
    statistics = statistics_of(model.get_vec_normalize_env())
    if statistics is None and getattr(model, _STORED, None) is not None:
        raise ValueError(
            "the model was trained on normalised observations, and its env now gives raw ones, which would ruin it: "
            "load it with env=VecNormalize.load(path, env)"
        )
    setattr(model, _STORED, statistics)
    setattr(model, _END, None)


def note_end(model: BaseAlgorithm) -> None:
    """Let `find` tell when the model has learnt on, and the attached statistics have not."""
    env = model.get_vec_normalize_env()
    if env is not None and env.norm_obs and env.training:
        setattr(model, _END, (model.num_timesteps, _count(statistics_of(env))))


def find(
    model: BaseAlgorithm, given: VecNormalize | bool | None, fallback: VecNormalize | None = None
) -> Statistics | None:
    """The statistics that the model's observations were normalised with, or None if they were raw.

    `given` is the user's argument `vec_normalize`. `fallback` is an environment that may stand in for the model's own.
    """
    if given is None:
        statistics = _infer(model, fallback)
    elif given is False:
        statistics = None
    elif isinstance(given, VecNormalize):
        statistics = statistics_of(given)
    else:
        raise ValueError(f"vec_normalize must be a VecNormalize, False or None, got {given!r}")
    _check_shapes(statistics, model.observation_space)
    return statistics


def _check_shapes(statistics: Statistics | None, space: Any) -> None:
    expected: dict[Any, Any]
    expected = {key: part.shape for key, part in space.items()} if isinstance(space, Dict) else {None: space.shape}
    shapes = {key: moments.mean.shape for key, moments in _moments(statistics).items()}
    if any(shape != expected.get(key) for key, shape in shapes.items()):
        raise ValueError(
            f"VecNormalize must normalise the model's observations, {space}, got statistics of shape "
            f"{list(shapes.values())}: train with it outside VecFrameStack and any wrapper that changes them"
        )


def _infer(model: BaseAlgorithm, fallback: VecNormalize | None) -> Statistics | None:
    """The most recent statistics that the model can have been trained with."""
    own = model.get_vec_normalize_env()
    envs = [env for env in (own, fallback) if env is not None]
    if model.num_timesteps > 0:
        envs = [env for env in envs if not _is_fresh(env)]
    live = [statistics_of(env) for env in envs]

    # SB3 clears the last observation in `load` and `set_env`, so a model that has one has learnt in its own env.
    if own in envs and model._last_obs is not None:
        return statistics_of(own)
    if hasattr(model, _STORED):
        return _stored_or_newer(model, live)
    if live:
        return live[0]
    # An on-policy algorithm keeps the observation before normalisation only under a VecNormalize.
    if not isinstance(model, OffPolicyAlgorithm) and model._last_original_obs is not None:
        raise ValueError(
            "the model was trained with VecNormalize, and its zip does not hold the statistics: pass "
            "vec_normalize=VecNormalize.load(path, env), or vec_normalize=False if only rewards were normalised"
        )
    return None


def _stored_or_newer(model: BaseAlgorithm, live: list[Statistics | None]) -> Statistics | None:
    """The first live statistics that have seen as much as the stored ones; else those, unless they are out of date."""
    stored = getattr(model, _STORED)
    for statistics in live:
        if stored is not None and _count(statistics) >= _count(stored):
            return statistics
    end = getattr(model, _END, None)
    if end is not None:
        steps, count = end
        if model.num_timesteps != steps and _count(stored) == count:
            raise ValueError(
                "the model has learnt on without AlphaCallback, so the statistics in its zip are out of date: pass "
                "vec_normalize=VecNormalize.load(path, env)"
            )
    return stored


def _moments(statistics: Statistics | None) -> dict[str | None, Any]:
    """The running moments of each normalised entry of a Dict; or those of the whole observation, under None."""
    moments = {} if statistics is None else statistics["obs_rms"]
    return moments if isinstance(moments, dict) else {None: moments}


def _count(statistics: Statistics | None) -> float:
    """How many observations they have seen."""
    return min((moments.count for moments in _moments(statistics).values()), default=0)


def _is_fresh(env: VecNormalize) -> bool:
    """Whether it has seen no more observations than those of one reset."""
    return env.norm_obs and _count(statistics_of(env)) < env.num_envs + 1


def _scale(statistics: Statistics, moments: Any) -> np.ndarray:
    return np.sqrt(moments.var + statistics["epsilon"])


def apply(statistics: Statistics | None, observation: Any) -> Any:
    """An observation or a batch, normalised as VecNormalize does it."""
    if statistics is None:
        return observation

    def normalize(values: np.ndarray, moments: Any) -> np.ndarray:
        standard = (values - moments.mean) / _scale(statistics, moments)
        return standard.clip(-statistics["clip"], statistics["clip"]).astype(np.float32)

    by_key = _moments(statistics)
    if None in by_key:
        return normalize(observation, by_key[None])
    return observation | {key: normalize(observation[key], moments) for key, moments in by_key.items()}


def per_feature(statistics: Statistics, space: Any) -> FeatureScaling:
    """The same normalisation for the flattened observation. It leaves an entry without statistics as it is."""
    by_key = _moments(statistics)
    n_features = len(spaces.feature_names(space))
    scaling = FeatureScaling(np.zeros(n_features), np.ones(n_features), np.full(n_features, np.inf))
    start = 0
    for key, part in spaces.parts(space).items():
        stop = start + len(spaces.feature_names(part))
        if key in by_key:
            scaling.center[start:stop] = by_key[key].mean.ravel()
            scaling.scale[start:stop] = _scale(statistics, by_key[key]).ravel()
            scaling.clip[start:stop] = statistics["clip"]
        start = stop
    return scaling
