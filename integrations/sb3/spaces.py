"""Observations as a tree's features, and a tree's values as actions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from raddt_layer import OutputMap

_FLAT = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def parts(space: spaces.Space[Any]) -> dict[str | None, Any]:
    """A Dict's entries, in the order in which SB3 joins them; or the space itself, under None."""
    found: dict[Any, Any] = dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}
    for part in found.values():
        if not isinstance(part, _FLAT) or np.any(getattr(part, "start", 0)) or np.ndim(getattr(part, "nvec", 0)) > 1:
            raise ValueError(
                "the observation space must be a Box, Discrete, MultiDiscrete or MultiBinary that starts at 0, "
                f"or a Dict of those, got {space}"
            )
    return found


def has_image(space: spaces.Space[Any]) -> bool:
    return any(is_image_space(part) for part in parts(space).values())


def _sizes(space: spaces.Space[Any]) -> list[int]:
    """The number of options of each entry of a Discrete or MultiDiscrete space."""
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()  # type: ignore[attr-defined]


def feature_names(space: spaces.Space[Any]) -> list[str]:
    names = []
    for key, part in parts(space).items():
        count = int(np.prod(part.shape))
        entries = [key or "obs"] if count == 1 else [f"{key or 'obs'}[{j}]" for j in range(count)]
        if isinstance(part, spaces.Discrete | spaces.MultiDiscrete):
            entries = [
                f"{entry}={value}" for entry, size in zip(entries, _sizes(part), strict=True) for value in range(size)
            ]
        names += entries
    return names


def feature_levels(space: spaces.Space[Any]) -> list[list[str] | None]:
    """For each one-hot feature its entry and option, and None for any other."""
    owners = [part for part in parts(space).values() for _ in feature_names(part)]
    return [
        name.rsplit("=", 1) if isinstance(part, spaces.Discrete | spaces.MultiDiscrete) else None
        for name, part in zip(feature_names(space), owners, strict=True)
    ]


def is_reordered(space: spaces.Space[Any], names: Sequence[str] | None) -> bool:
    """Whether these are the names of a Dict's features in another order. Dicts that differ only so compare equal."""
    own = feature_names(space)
    return isinstance(space, spaces.Dict) and names is not None and list(names) != own and sorted(names) == sorted(own)


def in_order_of(names: Sequence[str] | None, space: Any) -> Any:
    """The space, with its keys in the order that a tree's feature names show, if they show one."""
    if names is None or not is_reordered(space, names):
        return space
    entries = sorted(space.items(), key=lambda entry: names.index(feature_names(spaces.Dict([entry]))[0]))
    if is_reordered(ordered := spaces.Dict(entries), names):
        raise ValueError(f"tree must have each entry's features in order, as in {feature_names(ordered)}, got {names}")
    return ordered


def flatten(space_parts: dict[str | None, Any], observation: Any) -> tuple[np.ndarray, bool]:
    """(rows, features) as SB3's default extractors give them, and whether the observation was a batch."""
    columns, batched = [], False
    for key, part in space_parts.items():
        if key is not None and not (isinstance(observation, dict) and key in observation):
            raise ValueError(f"observation must be a dict with the keys {list(space_parts)}, got {observation!r:.80}")
        if isinstance(observation, tuple) and isinstance(observation[-1], dict):
            raise ValueError("observation must not be the pair (observation, info) that a gymnasium reset returns")
        array = np.asarray(observation if key is None else observation[key])
        batched = array.shape != part.shape
        if batched and array.shape[1:] != part.shape:
            raise ValueError(f"observation must have shape {part.shape}, or one more axis in front, got {array.shape}")
        array = array.reshape(len(array) if batched else 1, -1)
        if isinstance(part, spaces.Box | spaces.MultiBinary):
            columns.append(array)
            continue
        if ((array < 0) | (array >= _sizes(part))).any():
            raise ValueError(f"observation must lie in {part}, got {array}")
        columns += [array[:, [j]] == np.arange(size) for j, size in enumerate(_sizes(part))]
    return columns[0] if len(columns) == 1 else np.concatenate(columns, axis=1), batched


def output_map(space: spaces.Space[Any], squashed: bool = False) -> OutputMap:
    """From a leaf's values to the environment's action. A bit of a MultiBinary is a choice between two."""
    if isinstance(space, spaces.Box):
        return OutputMap("tanh" if squashed else "clip", tuple(space.low.ravel()), tuple(space.high.ravel()))
    if isinstance(space, spaces.MultiBinary):
        return OutputMap("argmax", groups=(2,) * int(np.prod(space.shape)))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return OutputMap("argmax", groups=tuple(_sizes(space)), offsets=tuple(np.ravel(space.start)))
    raise ValueError(f"the action space must be a Box, Discrete, MultiDiscrete or MultiBinary, got {space}")


def n_values(mapping: OutputMap) -> int:
    return sum(mapping.groups) if mapping.groups else len(mapping.low or ())


def default_leaves(space: spaces.Space[Any]) -> str:
    return "linear" if isinstance(space, spaces.Box) else "constant"
