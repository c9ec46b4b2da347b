"""VecNormalize's statistics, which an SB3 zip does not hold by itself.

AlphaCallback *stores* them in an attribute of the model, which `save` writes. An environment's own are called *live*.
Where a model has neither, the only signs are its last observations, for which SB3 has no public names.
"""

from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from .. import spaces

# The names of attributes of the model.
_STORED = "raddt_normalization"
_END = "raddt_normalization_end"  # the model's steps and the statistics' count when AlphaCallback last ended
_ONLY_RAW = "raddt_only_raw"  # whether a model with a tree policy was made, and ever since loaded, in raw environments

_USUAL_CLIP = 10.0  # VecNormalize's default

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


def note_start(model: Any) -> None:
    """Call it when a model builds a tree policy, as it does when it is made or loaded."""
    if isinstance(model, OffPolicyAlgorithm):
        was_raw = model.num_timesteps == 0 or getattr(model, _ONLY_RAW, False)
        setattr(model, _ONLY_RAW, was_raw and statistics_of(model.get_vec_normalize_env()) is None)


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
    model: BaseAlgorithm,
    given: VecNormalize | bool | None,
    fallback: VecNormalize | None = None,
    raw_env: VecEnv | None = None,
) -> Statistics | None:
    """The statistics that the model's observations were normalised with, or None if they were raw.

    `given` is the user's argument `vec_normalize`. `fallback` is an environment that may stand in for the model's own,
    and `raw_env` one that may be reset to see a raw observation.
    """
    if given is None:
        statistics = _infer(model, fallback, raw_env)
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


def _infer(model: BaseAlgorithm, fallback: VecNormalize | None, raw_env: VecEnv | None) -> Statistics | None:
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
    if _may_have_been_normalised(model, raw_env):
        raise ValueError(
            "the model seems to have been trained with VecNormalize, and its zip does not hold the statistics: pass "
            "vec_normalize=VecNormalize.load(path, env), or vec_normalize=False if its observations were raw"
        )
    return None


def _may_have_been_normalised(model: BaseAlgorithm, raw_env: VecEnv | None) -> bool:
    """For a model without statistics. Its last observations, which a zip holds, are the signs."""
    seen, original = model._last_obs, model._last_original_obs
    if not isinstance(model, OffPolicyAlgorithm):
        return original is not None  # it keeps that only under a VecNormalize
    if original is None:  # it has not learnt
        return False
    if not getattr(model, _ONLY_RAW, True):
        return True
    if seen is None or model.env is not None:  # there is no sign, or it has learnt in its raw env
        return False
    space = model.observation_space
    start = raw_env.reset() if raw_env is not None and raw_env.observation_space == space else seen
    batches: tuple[Any, ...] = (seen, original, start)
    if isinstance(space, Dict):
        return any(_looks_normalised(part, *(batch[key] for batch in batches)) for key, part in space.items())
    return _looks_normalised(space, *batches)


def _looks_normalised(space: Any, seen: np.ndarray, original: np.ndarray, start: np.ndarray) -> bool:
    """Each is a batch. Without a VecNormalize, `seen` is one step after `original`, or the start of an episode."""
    if not isinstance(space, Box):
        return False
    is_inside, original_is_inside = (((space.low <= rows) & (rows <= space.high)).all() for rows in (seen, original))
    gap = min(np.abs(seen[0].astype(float) - raw[0]).max() for raw in (original, start))
    has_shrunk = np.abs(seen).max() <= _USUAL_CLIP < gap
    return bool(seen.dtype != original.dtype or (original_is_inside and not is_inside) or has_shrunk)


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
