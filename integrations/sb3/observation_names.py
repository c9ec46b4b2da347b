"""The user's names for an observation, as a tree's `feature_names` and `feature_levels`."""

import os
import warnings
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from . import spaces
from .spaces import Entry

FeatureNames = Sequence[str] | Mapping[str, Sequence[str] | None]


def names_and_levels(space: Any, given: FeatureNames | None) -> tuple[list[str], list[tuple[str, str] | None]]:
    """The name of each feature, and its (entry, option) if it is a one-hot part.

    `given` may be None for the default names; a name for each entry of the observation; a dict from each entry's name
    to the names of its options, or to None; or a name for each feature.
    """
    entries = spaces.entries(space)
    n_features = sum(len(entry.feature_names) for entry in entries)
    if isinstance(given, Mapping) or np.array(given, object).shape == (len(entries),):
        entries = _renamed_entries(space, entries, given)
    elif given is not None:
        if np.array(given, object).shape != (n_features,):  # unlike `len`, this refuses one string
            per_feature = f", or {n_features}, one per feature" if n_features > len(entries) else ""
            raise ValueError(
                f"feature_names must be a sequence of {len(entries)} names, one per entry of the observation"
                f"{per_feature}, got {given!r:.200}. {_order_of(entries)}"
            )
        return _with_levels(space, entries, [str(name) for name in given])
    names = [name for entry in entries for name in entry.feature_names]
    return names, [level for entry in entries for level in entry.feature_levels]


def _order_of(entries: list[Entry]) -> str:
    """For a message. gymnasium sorts the keys of a Dict, so this may not be the order that the user wrote."""
    return f"The names go, in this order, to the entries {[entry.name for entry in entries]!r:.200}"


def _renamed_entries(space: Any, entries: list[Entry], given: Any) -> list[Entry]:
    names = [str(name) for name in given]
    has_options = any(entry.options for entry in entries)
    if len(names) != len(entries) or (has_options and len(set(names)) < len(names)):
        raise ValueError(
            f"feature_names must have {len(entries)} different names, one per entry, got {names}. {_order_of(entries)}"
        )
    options = given.values() if isinstance(given, Mapping) else [None] * len(entries)
    for name, entry, own in zip(names, entries, options, strict=True):
        if own is not None and entry.options is None:
            raise ValueError(
                f"feature_names must map {name!r} to None, since the entry {entry.name!r} is not discrete, "
                f"got {own!r}. {_order_of(entries)}"
            )
    if None not in spaces.parts(space):
        _check_order(entries, names)
    return [
        Entry(name, _option_names(name, entry, own)) for name, entry, own in zip(names, entries, options, strict=True)
    ]


def _check_order(entries: list[Entry], names: list[str]) -> None:
    """An entry that gets the key of another one would make the rules speak of the wrong thing."""
    defaults = [entry.name for entry in entries]
    if names != defaults and sorted(names) == sorted(defaults):
        raise ValueError(f"feature_names must be in the order of the observation space, {defaults}, got {names}")
    for name, default in zip(names, defaults, strict=True):
        if name != default and name in defaults:
            warnings.warn(
                f"feature_names calls the entry {default!r} {name!r}, which is another entry's key. "
                f"{_order_of(entries)}",
                stacklevel=2,
            )
            return


def _option_names(name: str, entry: Entry, given: Sequence[str] | None) -> list[str] | None:
    if given is None or entry.options is None:
        return entry.options
    count = len(entry.options)
    if np.array(given, object).shape != (count,) or len(set(map(str, given))) < count:
        raise ValueError(f"feature_names must map {name!r} to {count} different names, one per option, got {given!r}")
    return [str(option) for option in given]


def _with_levels(space: Any, entries: list[Entry], names: list[str]) -> tuple[list[str], list[tuple[str, str] | None]]:
    """For a name per feature."""
    if spaces.is_reordered(space, names):
        raise ValueError(
            f"feature_names must be in the order of the observation space, {spaces.feature_names(space)}, got {names}"
        )
    remaining = iter(names)
    found = [_entry_of(entry, list(islice(remaining, len(entry.feature_names)))) for entry in entries]
    shown = [entry.name for entry in found]
    levels = []
    for entry, default in zip(found, entries, strict=True):
        is_unique = shown.count(entry.name) == 1  # two entries of one name would pass for one column
        levels += (entry if is_unique else entry._replace(name=default.name)).feature_levels
    return names, levels


def _entry_of(default: Entry, part_names: list[str]) -> Entry:
    """Parts named `gear=low` and `gear=high` name their entry too. Any other names are those of the options."""
    if default.options is None:
        return Entry(part_names[0], None)
    name = os.path.commonprefix(part_names).rpartition("=")[0]  # noqa: RUF071 (these are no paths)
    if not name:
        return Entry(default.name, part_names)
    return Entry(name, [part.removeprefix(f"{name}=") for part in part_names])
