"""VecNormalize's statistics, which an SB3 zip does not hold by itself.

AlphaCallback *stores* them in an attribute of the model, which `save` writes. An environment's own are called *live*.
Where a model has neither, the only signs are its last observations, for which SB3 has no public names.
"""

from typing import Any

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


def live(owner: BaseAlgorithm | VecNormalize) -> Statistics | None:
    """Those of an environment or of a model's, and not a copy; or None if it does not normalise observations."""
    env = owner if isinstance(owner, VecNormalize) else owner.get_vec_normalize_env()
    if env is None or not env.norm_obs:
        return None
    return {"obs_rms": env.obs_rms, "epsilon": env.epsilon, "clip": env.clip_obs}


def note_start(model: Any) -> None:
    """Call it when a model builds a tree policy, as it does when it is made or loaded."""
    if isinstance(model, OffPolicyAlgorithm):
        was_raw = model.num_timesteps == 0 or getattr(model, _ONLY_RAW, False)
        setattr(model, _ONLY_RAW, was_raw and live(model) is None)


def remember(model: BaseAlgorithm) -> None:
    """Attach the live statistics to the model: each later `save` writes them as they are then."""
    statistics = live(model)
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
        setattr(model, _END, (model.num_timesteps, _count(live(env))))


def find(model: BaseAlgorithm, given: Any, env: Any = None, raw_env: VecEnv | None = None) -> Statistics | None:
    """The statistics that the model's observations were normalised with, or None if they were raw.

    `given` is the user's argument `vec_normalize`. `env` may stand in for the model's own if it is a VecNormalize, and
    `raw_env` may be reset to see a raw observation.
    """
    if given is None:
        statistics = _infer(model, env, raw_env)
    elif given is False or isinstance(given, VecNormalize):
        statistics = live(given) if given else None
    else:
        raise ValueError(f"vec_normalize must be a VecNormalize, False or None, got {given!r}")
    space = model.observation_space
    expected: dict[Any, Any] = dict(space.spaces) if isinstance(space, Dict) else {None: space}
    shapes = {key: moments.mean.shape for key, moments in _moments(statistics).items()}
    if any(key not in expected or shape != expected[key].shape for key, shape in shapes.items()):
        raise ValueError(
            f"VecNormalize must normalise the model's observations, {space}, got statistics of shape "
            f"{list(shapes.values())}: train with it outside VecFrameStack and any wrapper that changes them"
        )
    return statistics


def _infer(model: BaseAlgorithm, other_env: Any, raw_env: VecEnv | None) -> Statistics | None:
    """The most recent statistics that the model can have been trained with."""
    own = model.get_vec_normalize_env()
    envs = [env for env in (own, other_env) if isinstance(env, VecNormalize)]
    if model.num_timesteps > 0:  # then one that has seen no more than a reset is not the one
        envs = [env for env in envs if not env.norm_obs or _count(live(env)) >= env.num_envs + 1]

    # SB3 clears the last observation in `load` and `set_env`, so a model that has one has learnt in its own env.
    if own in envs and model._last_obs is not None:
        return live(model)
    if hasattr(model, _STORED):
        return _stored_or_newer(model, [live(env) for env in envs])
    if envs:
        return live(envs[0])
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


def _stored_or_newer(model: BaseAlgorithm, others: list[Statistics | None]) -> Statistics | None:
    """The first of the others that have seen as much as the stored ones; else those, unless they are out of date."""
    stored = getattr(model, _STORED)
    for statistics in others:
        if stored is not None and _count(statistics) >= _count(stored):
            return statistics
    steps, count = getattr(model, _END, None) or (None, None)
    if _count(stored) == count and model.num_timesteps != steps:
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


def _scaling(statistics: Statistics) -> dict[str | None, tuple[Any, Any, float]]:
    """By key as in `_moments`. An observation becomes (x - center) / scale, and is then held within ±clip."""
    epsilon, clip = statistics["epsilon"], statistics["clip"]
    return {key: (moments.mean, np.sqrt(moments.var + epsilon), clip) for key, moments in _moments(statistics).items()}


def apply(statistics: Statistics | None, observation: Any) -> Any:
    """An observation or a batch, normalised as VecNormalize does it."""
    for key, (center, scale, clip) in _scaling(statistics).items() if statistics else ():
        raw = observation if key is None else observation[key]
        normalized = ((raw - center) / scale).clip(-clip, clip).astype(np.float32)
        observation = normalized if key is None else observation | {key: normalized}
    return observation


def per_feature(statistics: Statistics, space: Any) -> np.ndarray:
    """(3, features): center, scale and clip of the flattened observation. An entry without statistics is left raw."""
    scaling = _scaling(statistics)
    blocks = []
    for key, part in spaces.parts(space).items():
        n_features = len(spaces.feature_names(part))
        blocks.append([np.resize(numbers, n_features) for numbers in scaling.get(key, (0, 1, np.inf))])
    return np.hstack(blocks, dtype=float)
