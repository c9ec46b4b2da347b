"""The user's names for the observation and the action, as those of a tree."""

import os
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete

from raddt_layer import FrozenTree
from raddt_layer.frozen.output_map import option_groups

from .. import spaces
from ..spaces import Entry
from .key_order import is_reordered, key_of_each_feature, key_quoted_in

FeatureNames = Sequence[str] | Mapping[str, str | Sequence[str] | Mapping[str, Sequence[str]] | None]
ActionNames = Sequence[str] | Sequence[Sequence[str]] | Mapping[str, Sequence[str]]


def named(
    tree: FrozenTree,
    observation_space: Any,
    action_space: Any,
    feature_names: FeatureNames | None,
    action_names: ActionNames | None,
) -> FrozenTree:
    """The tree with these names, or with default ones, and with the bounds of the observation.

    `feature_names` are as for `_names_and_levels`. `action_names` name the options of a Discrete space, and the entries
    of any other. To name the options of each discrete entry, they are a list of lists, or a dict by the entries' names.
    """
    names, levels = _names_and_levels(observation_space, feature_names)
    output_names: Sequence[str] = spaces.entry_names("action", tree.n_outputs)
    class_names: Sequence[str] | None = None
    if action_names is not None:
        mapping = spaces.output_map(action_space)
        is_nested = isinstance(action_names, list | tuple) and all(np.ndim(own) == 1 for own in action_names)
        if mapping.groups and (is_nested or isinstance(action_names, Mapping)):
            options: Any = action_names
            if isinstance(action_names, Mapping):
                output_names, options = list(action_names), action_names.values()
            if len(options) != tree.n_outputs:
                raise ValueError(f"action_names must have {tree.n_outputs} entries, got {action_names!r}")
            groups = zip(options, mapping.groups, strict=True)
            class_names = [name for own, count in groups for name in _checked_action_names(own, count, "option")]
        elif isinstance(action_space, Discrete):
            class_names = _checked_action_names(action_names, int(action_space.n), "option")
        else:
            output_names = _checked_action_names(action_names, tree.n_outputs, "entry")
    bounds = spaces.feature_bounds(observation_space)
    return tree.replace(
        feature_names=names,
        feature_levels=levels,
        feature_bounds=bounds if np.isfinite(bounds).any() else None,
        output_names=output_names,
        class_names=class_names,
    )


def action_names_of(tree: FrozenTree, action_space: Any) -> ActionNames | None:
    """The `action_names` that `named` gave this tree."""
    mapping = spaces.output_map(action_space)
    if tree.class_names and mapping.groups:
        options = [tree.class_names[values] for values, _ in option_groups(mapping)]
        has_names = tree.output_names and len(set(tree.output_names)) == len(options)
        return dict(zip(tree.output_names or (), options, strict=True)) if has_names else options
    return tree.class_names if isinstance(action_space, Discrete) else tree.output_names


def _checked_action_names(names: Any, count: int, named_thing: str) -> Sequence[str]:
    if np.array(names, object).shape != (count,):  # unlike `len`, this refuses one string
        raise ValueError(f"action_names must be a sequence of {count} names, one per {named_thing}, got {names!r}")
    return names


def _names_and_levels(space: Any, given: FeatureNames | None) -> tuple[list[str], list[tuple[str, str] | None]]:
    """The name of each feature, and its (entry, option) if it is a one-hot part.

    `given` may be None for the default names; a name for each entry of the observation; a dict from each entry's name
    to the names of its options, or to None; a dict by the entries' default names; or a name for each feature.
    """
    entries = spaces.entries(space)
    n_features = sum(len(entry.feature_names) for entry in entries)
    if isinstance(given, Mapping):
        pairs = _in_order(entries, given) if _goes_by_key(entries, given) else given.items()
        entries = _renamed_entries(entries, pairs)
    elif np.array(given, object).shape == (len(entries),):
        entries = _renamed_entries(entries, [(name, None) for name in np.array(given, object)])
    elif given is not None:
        if np.array(given, object).shape != (n_features,):  # unlike `len`, this refuses one string
            per_feature = f", or {n_features}, one per feature" if n_features > len(entries) else ""
            raise ValueError(
                f"feature_names must be a sequence of {len(entries)} names, one per entry of the observation"
                f"{per_feature}, got {given!r:.200}. {_order_of(entries)}"
            )
        return _with_levels(entries, [str(name) for name in given])
    names = [name for entry in entries for name in entry.feature_names]
    return names, [level for entry in entries for level in entry.feature_levels]


def _order_of(entries: list[Entry]) -> str:
    """For a message. gymnasium sorts the keys of a Dict, so this may not be the order that the user wrote."""
    return f"The names go, in this order, to the entries {[entry.name for entry in entries]!r:.200}"


def _goes_by_key(entries: list[Entry], given: Any) -> bool:
    return isinstance(given, Mapping) and given.keys() <= {entry.name for entry in entries}


def _in_order(entries: list[Entry], given: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """For each entry its name and those of its options, from a dict by default names."""
    pairs: list[tuple[str, Any]] = []
    for entry in entries:
        value = given.get(entry.name)
        if isinstance(value, Mapping):
            pairs += value.items()
        else:
            pairs.append((value, None) if isinstance(value, str) else (entry.name, value))
    return pairs


def _renamed_entries(entries: list[Entry], pairs: Collection[tuple[Any, Any]]) -> list[Entry]:
    """`pairs` has each entry's name, and its options' names or None."""
    names = [str(name) for name, _ in pairs]
    options = [own for _, own in pairs]
    has_options = any(entry.options for entry in entries)
    if len(names) != len(entries) or (has_options and len(set(names)) < len(names)):
        raise ValueError(
            f"feature_names must have {len(entries)} different names, one per entry, got {names}. {_order_of(entries)}"
        )
    for name, entry, own in zip(names, entries, options, strict=True):
        if own is not None and entry.options is None:
            raise ValueError(
                f"feature_names must map {name!r} to None, since the entry {entry.name!r} is not discrete, "
                f"got {own!r}. {_order_of(entries)}"
            )
    return [
        Entry(name, _option_names(name, entry, own)) for name, entry, own in zip(names, entries, options, strict=True)
    ]


def check_order_is_known(space: Any, given: FeatureNames | None) -> None:
    """Refuse names for a Dict's entries that go by position and may be in another order than the space's.

    gymnasium sorts the keys, so the user's order may be the one that they typed. Then the names themselves must show
    the place of all keys but one: by quoting the key, or by a number of options that only one entry has.
    """
    if given is None or not isinstance(space, Dict):
        return
    entries = spaces.entries(space)
    names, _ = _names_and_levels(space, given)
    if is_reordered(space, names):  # a policy would take them for the order of the keys
        raise ValueError(
            f"feature_names must be in the order of the observation space, {spaces.feature_names(space)}, got {names}"
        )
    if _goes_by_key(entries, given):
        return
    keys = key_of_each_feature(space)
    meant = [key_quoted_in(name, space) for name in names]
    shown = set(keys) - {key for key, quoted in zip(keys, meant, strict=True) if key != quoted}
    if isinstance(given, Mapping):
        counts = [len(entry.feature_names) for entry in entries]
        for own, count, stop in zip(given.values(), counts, np.cumsum(counts), strict=True):
            if own is not None and counts.count(count) == 1:
                shown.add(keys[stop - 1])
    is_contradicted = any(quoted not in (None, key) for key, quoted in zip(keys, meant, strict=True))
    may_be_resorted = list(space) == sorted(space, key=str) and len(shown) < len(space) - 1
    if is_contradicted or may_be_resorted:
        example = dict.fromkeys([entry.name for entry in entries], "new name")
        raise ValueError(
            f"feature_names must say which key each name is for, as in {example!r:.200}, got {given!r:.200}: gymnasium "
            f"sorts a Dict's keys, so these may not be in the order of the observation space, {list(space)}"
        )


def _option_names(name: str, entry: Entry, given: Sequence[str] | None) -> list[str] | None:
    if given is None or entry.options is None:
        return entry.options
    count = len(entry.options)
    if np.array(given, object).shape != (count,) or len(set(map(str, given))) < count:
        raise ValueError(f"feature_names must map {name!r} to {count} different names, one per option, got {given!r}")
    return [str(option) for option in given]


def _with_levels(entries: list[Entry], names: list[str]) -> tuple[list[str], list[tuple[str, str] | None]]:
    """For a name per feature."""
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
