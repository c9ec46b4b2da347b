"""Observations as a tree's features, and a tree's values as actions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from raddt_layer import OutputMap

_ONE_HOT = (spaces.Discrete, spaces.MultiDiscrete)  # each of their entries becomes one feature for each option
_AS_THEY_ARE = (spaces.Box, spaces.MultiBinary)


def parts(space: spaces.Space[Any]) -> dict[str | None, Any]:
    """A Dict's entries, in the order in which SB3 joins them; or the space itself, under None."""
    found: dict[Any, Any] = dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}
    if not all(_is_supported(part) for part in found.values()):
        raise ValueError(
            "the observation space must be a Box, Discrete, MultiDiscrete or MultiBinary that starts at 0, "
            f"or a Dict of those, got {space}"
        )
    return found


def _is_supported(part: spaces.Space[Any]) -> bool:
    if isinstance(part, _ONE_HOT):
        return not np.any(part.start) and np.ndim(part.start) <= 1
    return isinstance(part, _AS_THEY_ARE)


def has_image(space: spaces.Space[Any]) -> bool:
    return any(is_image_space(part) for part in parts(space).values())


def _n_options(space: spaces.Discrete | spaces.MultiDiscrete) -> list[int]:
    """For each entry of the space."""
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()


def entry_names(name: str, count: int) -> list[str]:
    """The name alone for one entry, and with an index for each of several."""
    return [name] if count == 1 else [f"{name}[{index}]" for index in range(count)]


def feature_names(space: spaces.Space[Any]) -> list[str]:
    """Such as `obs[2]` and `speed`, or `gear=1` for a one-hot feature."""
    names = []
    for key, part in parts(space).items():
        entries = entry_names(key or "obs", int(np.prod(part.shape)))
        if isinstance(part, _ONE_HOT):
            for entry, n_options in zip(entries, _n_options(part), strict=True):
                names += [f"{entry}={option}" for option in range(n_options)]
        else:
            names += entries
    return names


def feature_levels(space: spaces.Space[Any]) -> list[list[str] | None]:
    """For each one-hot feature its entry and option, and None for any other."""
    part_of_feature = [part for part in parts(space).values() for _ in feature_names(part)]
    return [
        name.rsplit("=", 1) if isinstance(part, _ONE_HOT) else None
        for name, part in zip(feature_names(space), part_of_feature, strict=True)
    ]


def is_reordered(space: spaces.Space[Any], names: Sequence[str] | None) -> bool:
    """Whether these are the names of a Dict's features in another order. Dicts that differ only so compare equal."""
    expected = feature_names(space)
    if names is None or not isinstance(space, spaces.Dict):
        return False
    return list(names) != expected and sorted(names) == sorted(expected)


def in_order_of(names: Sequence[str] | None, space: Any) -> Any:
    """The space, with its keys in the order that a tree's feature names show, if they show one."""
    if names is None or not is_reordered(space, names):
        return space

    def place_of_first_feature(entry: tuple[str, Any]) -> int:
        return names.index(feature_names(spaces.Dict([entry]))[0])

    ordered = spaces.Dict(sorted(space.items(), key=place_of_first_feature))
    if is_reordered(ordered, names):
        raise ValueError(f"tree must have each entry's features in order, as in {feature_names(ordered)}, got {names}")
    return ordered


def flatten(space_parts: dict[str | None, Any], observation: Any) -> tuple[np.ndarray, bool]:
    """(rows, features) as SB3's default extractors give them, and whether the observation was a batch."""
    columns = []
    batched = False
    for key, part in space_parts.items():
        if key is not None and not (isinstance(observation, dict) and key in observation):
            raise ValueError(f"observation must be a dict with the keys {list(space_parts)}, got {observation!r:.80}")
        if isinstance(observation, tuple) and isinstance(observation[-1], dict):
            raise ValueError("observation must not be the pair (observation, info) that a gymnasium reset returns")
        array = np.asarray(observation if key is None else observation[key])
        batched = array.shape != part.shape
        if batched and array.shape[1:] != part.shape:
            raise ValueError(f"observation must have shape {part.shape}, or one more axis in front, got {array.shape}")
        rows = array.reshape(len(array) if batched else 1, -1)
        columns.append(rows if isinstance(part, _AS_THEY_ARE) else _one_hot(rows, part))
    features = columns[0] if len(columns) == 1 else np.concatenate(columns, axis=1)
    return features, batched


def _one_hot(rows: np.ndarray, space: spaces.Discrete | spaces.MultiDiscrete) -> np.ndarray:
    """From (rows, entries) to (rows, options of all entries)."""
    n_options = _n_options(space)
    if ((rows < 0) | (rows >= n_options)).any():
        raise ValueError(f"observation must lie in {space}, got {rows}")
    return np.concatenate([rows[:, [entry]] == np.arange(count) for entry, count in enumerate(n_options)], axis=1)


def output_map(space: spaces.Space[Any], squashed: bool = False) -> OutputMap:
    """From a leaf's values to the environment's action. A bit of a MultiBinary is a choice between two."""
    if isinstance(space, spaces.Box):
        return OutputMap("tanh" if squashed else "clip", tuple(space.low.ravel()), tuple(space.high.ravel()))
    if isinstance(space, spaces.MultiBinary):
        return OutputMap("argmax", groups=(2,) * int(np.prod(space.shape)))
    if isinstance(space, _ONE_HOT):
        return OutputMap("argmax", groups=tuple(_n_options(space)), offsets=tuple(np.ravel(space.start)))
    raise ValueError(f"the action space must be a Box, Discrete, MultiDiscrete or MultiBinary, got {space}")


def options(mapping: OutputMap) -> list[np.ndarray]:
    """For each entry of a discrete action, the numbers that it can be."""
    groups = zip(mapping.groups or (), mapping.offsets or (), strict=True)
    return [offset + np.arange(size) for size, offset in groups]


def n_values(mapping: OutputMap) -> int:
    """How many values a leaf holds: a logit for each discrete option, or one for each continuous entry."""
    return sum(mapping.groups) if mapping.groups else len(mapping.low or ())


def default_leaves(space: spaces.Space[Any]) -> str:
    return "linear" if isinstance(space, spaces.Box) else "constant"
