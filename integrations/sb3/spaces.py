"""Observations as a tree's features, and a tree's values as actions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from raddt_layer import OutputMap, checks
from raddt_layer.frozen.output_map import option_groups

_ONE_HOT = (spaces.Discrete, spaces.MultiDiscrete)  # each of their entries becomes one feature for each option
_AS_THEY_ARE = (spaces.Box, spaces.MultiBinary)
_LOGIT_SCALE = 6.0  # a discrete choice becomes a one-hot row of this height, which can then serve as logits
_LARGEST_WHOLE = 2.0**53  # as a float, a bound of int64 would lie outside that type


class Entry(NamedTuple):
    """One number of an observation. A discrete one has `options`, and becomes a feature for each of them."""

    name: str
    options: list[str] | None
    key: Any = None  # of its part of a Dict or Tuple

    @property
    def feature_names(self) -> list[str]:
        return [self.name] if self.options is None else [f"{self.name}={option}" for option in self.options]

    @property
    def feature_levels(self) -> list[tuple[str, str] | None]:
        return [None] if self.options is None else [(self.name, option) for option in self.options]


def parts(space: spaces.Space[Any]) -> dict[Any, Any]:
    """A Dict's spaces by key, in the order in which SB3 joins them; a Tuple's by index; or the space, under None."""
    found: dict[Any, Any] = {None: space}
    if isinstance(space, spaces.Dict | spaces.Tuple):
        found = dict(space.spaces if isinstance(space, spaces.Dict) else enumerate(space.spaces))
    if not found or not all(map(_is_supported, found.values())):
        raise ValueError(
            "the observation space must be a Box, Discrete, MultiBinary or flat MultiDiscrete, "
            f"or a Dict or Tuple of those, got {space}"
        )
    return found


def _is_supported(part: spaces.Space[Any]) -> bool:
    return np.ndim(part.start) <= 1 if isinstance(part, _ONE_HOT) else isinstance(part, _AS_THEY_ARE)


def check_trainable(space: spaces.Space[Any]) -> None:
    """Refuse the observation spaces that a tree cannot take, and those that only a frozen one can."""
    is_shifted = any(isinstance(part, _ONE_HOT) and np.any(part.start) for part in parts(space).values())
    if is_shifted or isinstance(space, spaces.Tuple):
        raise ValueError(
            f"the observation space must be no Tuple, and its discrete parts must start at 0, got {space}: SB3 cannot "
            "encode it. Wrap the environment in gymnasium.wrappers.FlattenObservation, or see distill_policy"
        )


def has_image(space: spaces.Space[Any]) -> bool:
    return any(is_image_space(part) for part in parts(space).values())


def _options(space: Any) -> list[range]:
    """For each entry of a Discrete or MultiDiscrete."""
    counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
    return [range(start, start + count) for start, count in zip(np.ravel(space.start).tolist(), counts, strict=True)]


def entry_names(name: str, count: int) -> list[str]:
    """The name alone for one entry, and with an index for each of several."""
    return [name] if count == 1 else [f"{name}[{index}]" for index in range(count)]


def entries(space: spaces.Space[Any]) -> list[Entry]:
    """With their default names, such as `obs[2]` and `speed`. An option is named by its number."""
    found = []
    for key, part in parts(space).items():
        part_name = f"obs[{key}]" if isinstance(space, spaces.Tuple) else key or "obs"
        names = entry_names(part_name, int(np.prod(part.shape)))
        options = [list(map(str, own)) for own in _options(part)] if isinstance(part, _ONE_HOT) else [None] * len(names)
        found += [Entry(name, own, key) for name, own in zip(names, options, strict=True)]
    return found


def feature_names(space: spaces.Space[Any]) -> list[str]:
    """Such as `obs[2]` and `speed`, or `gear=1` for a one-hot feature."""
    return [name for entry in entries(space) for name in entry.feature_names]


def feature_levels(space: spaces.Space[Any]) -> list[tuple[str, str] | None]:
    """For each one-hot feature its entry and option, and None for any other."""
    return [level for entry in entries(space) for level in entry.feature_levels]


def feature_bounds(space: spaces.Space[Any]) -> np.ndarray:
    """(2, features) low and high. gymnasium writes "no bound" as infinity, or as the largest float32."""
    ends = [
        [part.low.ravel(), part.high.ravel()]
        if isinstance(part, spaces.Box)
        else np.tile([[0], [1]], len(feature_names(part)))
        for part in parts(space).values()
    ]
    bounds = np.hstack(ends, dtype=float)
    return np.where(np.abs(bounds) >= np.finfo(np.float32).max, np.copysign(np.inf, bounds), bounds)


def stack(observations: Sequence[Any], combine: Callable[[Any], Any] = np.array) -> Any:
    """A batch from observations: arrays or numbers, or dicts or tuples of those. `np.concatenate` joins batches."""
    first = observations[0]
    if isinstance(first, dict):
        return {key: combine([observation[key] for observation in observations]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(combine, zip(*observations, strict=True)))
    return combine(observations)


def flatten(space_parts: dict[Any, Any], observation: Any) -> tuple[np.ndarray, bool]:
    """(rows, features) as SB3's default extractors give them, and whether the observation was a batch."""
    check_container(space_parts, observation)
    columns = []
    batched = False
    for key, part in space_parts.items():
        array = np.asarray(observation if key is None else observation[key])
        batched = array.shape != part.shape
        if batched and array.shape[1:] != part.shape:
            raise ValueError(f"observation must have shape {part.shape}, or one more axis in front, got {array.shape}")
        rows = array.reshape(len(array) if batched else 1, -1)
        columns.append(rows if isinstance(part, _AS_THEY_ARE) else _one_hot(rows, part))
    if len(columns) == 1:
        return columns[0], batched
    if len({len(rows) for rows in columns}) > 1:
        raise ValueError(f"observation must have as many rows in each part, got {[len(rows) for rows in columns]}")
    return np.concatenate(columns, axis=1), batched


def check_container(space_parts: dict[Any, Any], observation: Any) -> None:
    """The observation of a Dict space is a dict, and that of a Tuple space a tuple. So is a batch of them."""
    if isinstance(observation, tuple) and observation and isinstance(observation[-1], dict):
        raise ValueError("observation must not be the pair (observation, info) that a gymnasium reset returns")
    if 0 in space_parts:
        if not (isinstance(observation, tuple) and len(observation) == len(space_parts)):
            raise ValueError(
                f"observation must be a tuple of {len(space_parts)} parts, each one value or a batch of them, "
                f"got {observation!r:.80}"
            )
    elif None not in space_parts and not (isinstance(observation, dict) and space_parts.keys() <= observation.keys()):
        raise ValueError(f"observation must be a dict with the keys {list(space_parts)}, got {observation!r:.80}")


def _one_hot(rows: np.ndarray, space: spaces.Discrete | spaces.MultiDiscrete) -> np.ndarray:
    """From (rows, entries) to (rows, options of all entries)."""
    if rows.dtype.kind in "SU":
        raise ValueError(f"observation must give an option of {space} by its number, got {rows}")
    blocks = [rows[:, [entry]] == np.arange(own.start, own.stop) for entry, own in enumerate(_options(space))]
    one_hot = np.concatenate(blocks, axis=1)
    if np.count_nonzero(one_hot) != rows.size:
        raise ValueError(f"observation must lie in {space}, got {rows}")
    return one_hot


def output_map(space: spaces.Space[Any], squashed: bool = False) -> OutputMap:
    """From a leaf's values to the environment's action. A bit of a MultiBinary is a choice between two."""
    if isinstance(space, spaces.Box):
        rounded = is_integer_box(space)
        limit = _LARGEST_WHOLE if rounded else np.inf
        low, high = np.array([space.low.ravel(), space.high.ravel()], float).clip(-limit, limit)
        return OutputMap("tanh" if squashed else "clip", low, high, rounded=rounded)
    if isinstance(space, spaces.MultiBinary):
        return OutputMap("argmax", groups=(2,) * int(np.prod(space.shape)))
    if isinstance(space, _ONE_HOT):
        return OutputMap("argmax", groups=tuple(map(len, _options(space))), offsets=tuple(np.ravel(space.start)))
    raise ValueError(f"the action space must be a Box, Discrete, MultiDiscrete or MultiBinary, got {space}")


def is_integer_box(space: spaces.Space[Any]) -> bool:
    return isinstance(space, spaces.Box) and space.low.dtype.kind != "f"


def as_actions(space: Any, numbers: np.ndarray) -> np.ndarray:
    """In the space's dtype. For integers they are rounded as by an `OutputMap`, where a cast would cut 6.99 to 6."""
    return (np.floor(numbers + 0.5) if is_integer_box(space) else numbers).astype(space.dtype)


def scaled(space: Any, actions: np.ndarray) -> np.ndarray:
    """A Box's actions in SB3's units, in which the bounds are ±1. In the Box's own dtype, its width may overflow."""
    low, high = space.low.astype(float), space.high.astype(float)
    return 2 * (actions - low) / (high - low) - 1


def logit_targets(mapping: OutputMap, actions: np.ndarray) -> np.ndarray:
    """(rows, values): the leaf values that would give these discrete actions."""
    entries = zip(actions.T, option_groups(mapping), strict=True)
    return _LOGIT_SCALE * np.hstack([chosen[:, None] == options for chosen, (_, options) in entries])


def are_options(space: spaces.Space[Any], actions: np.ndarray) -> np.ndarray:
    """(rows,): whether each of these discrete actions lies in its space."""
    mapping = output_map(space)
    chosen = actions.reshape(len(actions), -1) - np.array(mapping.offsets)
    return ((chosen >= 0) & (chosen < np.array(mapping.groups)) & (chosen % 1 == 0)).all(axis=1)


def n_values(mapping: OutputMap) -> int:
    """How many values a leaf holds: a logit for each discrete option, or one for each continuous entry."""
    return sum(mapping.groups) if mapping.groups else len(mapping.low or ())


def leaf_kind(space: spaces.Space[Any], leaves: str | None, max_features_per_leaf: int | None) -> str:
    """The argument `leaves`, or its default for these actions. A limit on a leaf's features asks for some."""
    default = "linear" if isinstance(space, spaces.Box) or max_features_per_leaf is not None else "constant"
    return checks.choice("leaves", default if leaves is None else leaves, checks.LEAF_KINDS)
