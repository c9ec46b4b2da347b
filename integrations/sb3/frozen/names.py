"""The user's names for the observation and the action, as those of a tree.

The order of a Dict space's keys is that of a tree's features. But Dicts that differ only in it compare equal, and
gymnasium sorts the keys that a user typed. So the order is read from names and levels where they show it, and a space
that contradicts them is refused.
"""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby, islice
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete

from raddt_layer import FrozenTree
from raddt_layer.frozen.output_map import option_groups

from .. import spaces
from ..spaces import Entry

FeatureNames = Sequence[str] | Mapping[str, str | Sequence[str] | Mapping[str, Sequence[str]] | None]
ActionNames = Sequence[str] | Sequence[Sequence[str]] | Mapping[str, Sequence[str]]


def named(
    tree: FrozenTree, observation_space: Any, action_space: Any, feature_names: Any, action_names: Any
) -> FrozenTree:
    """The tree with the names of `freeze_policy` for these spaces, and with the bounds of the observation."""
    names, levels = _names_and_levels(observation_space, feature_names)
    outputs, classes = _outputs_and_classes(action_space, tree.n_outputs, action_names)
    bounds = spaces.feature_bounds(observation_space)
    tree = tree.replace(feature_names=names, feature_levels=levels, output_names=outputs, class_names=classes)
    return tree.replace(feature_bounds=bounds if np.isfinite(bounds).any() else None)


def _outputs_and_classes(space: Any, n_entries: int, given: Any) -> tuple[Sequence[str], Sequence[str] | None]:
    """The names of an action's entries, and those of all their options."""
    entries = spaces.entry_names("action", n_entries)
    if given is None:
        return entries, None
    counts = spaces.output_map(space).groups
    if counts and isinstance(given, Mapping):
        entries, given = list(given), given.values()
    elif not (counts and isinstance(given, list | tuple) and all(np.ndim(own) == 1 for own in given)):
        if not isinstance(space, Discrete):
            return _checked_action_names(given, n_entries, "entry"), None
        given = [given]
    if len(given) != n_entries:
        raise ValueError(f"action_names must have {n_entries} entries, got {given!r}")
    options = [_checked_action_names(own, count, "option") for own, count in zip(given, counts or (), strict=True)]
    return entries, [name for own in options for name in own]


def _checked_action_names(names: Any, count: int, named_thing: str) -> Sequence[str]:
    if not _has_length(names, count):
        raise ValueError(f"action_names must be a sequence of {count} names, one per {named_thing}, got {names!r}")
    return names


def _has_length(names: Any, count: int) -> bool:
    """Unlike `len`, this refuses one string, and lists in a list."""
    return np.array(names, object).shape == (count,)


def action_names_of(tree: FrozenTree, action_space: Any) -> ActionNames | None:
    """The `action_names` that `named` gave this tree."""
    mapping = spaces.output_map(action_space)
    if tree.class_names and mapping.groups:
        options = [tree.class_names[values] for values, _ in option_groups(mapping)]
        has_names = tree.output_names and len(set(tree.output_names)) == len(options)
        return dict(zip(tree.output_names or (), options, strict=True)) if has_names else options
    return None if isinstance(action_space, Discrete) else tree.output_names


def _names_and_levels(space: Any, given: Any) -> tuple[list[str], list[tuple[str, str] | None]]:
    """The name of each feature, and its (entry, option) if it is a one-hot part."""
    entries = spaces.entries(space)
    n_features = len(spaces.feature_names(space))
    order = f"The names go, in this order, to the entries {[entry.name for entry in entries]!r:.200}"
    if given is None or _goes_by_key(entries, given):
        pairs = [pair for entry in entries for pair in _name_and_options(entry, (given or {}).get(entry.name))]
    elif isinstance(given, Mapping):
        pairs = list(given.items())
    elif _has_length(given, len(entries)):
        pairs = [(name, None) for name in given]
    elif _has_length(given, n_features):
        names = [str(name) for name in given]
        return names, _levels_shown_by(names, entries)
    else:
        per_feature = f", or {n_features}, one per feature" if n_features > len(entries) else ""
        raise ValueError(
            f"feature_names must be a sequence of {len(entries)} names, one per entry of the observation"
            f"{per_feature}, got {given!r:.200}. {order}"
        )
    names = [str(name) for name, _ in pairs]
    if len(names) != len(entries) or (any(entry.options for entry in entries) and len(set(names)) < len(names)):
        raise ValueError(f"feature_names must have {len(entries)} different names, one per entry, got {names}. {order}")
    renamed = []
    for entry, name, (_, options) in zip(entries, names, pairs, strict=True):
        count = len(entry.options or ())
        if options is not None and not (count and _has_length(options, count) and len(set(map(str, options))) == count):
            accepted = (
                f"{count} different names, one per option" if count else f"None, as {entry.name!r} has no options"
            )
            raise ValueError(f"feature_names must map {name!r} to {accepted}, got {options!r}. {order}")
        renamed.append(Entry(name, entry.options if options is None else [str(option) for option in options]))
    names = [name for entry in renamed for name in entry.feature_names]
    return names, [level for entry in renamed for level in entry.feature_levels]


def _goes_by_key(entries: list[Entry], given: Any) -> bool:
    return isinstance(given, Mapping) and given.keys() <= {entry.name for entry in entries}


def _name_and_options(entry: Entry, given: Any) -> list[tuple[str, Any]]:
    """From what a dict by default names has for this entry: a new name, the options' names, both or nothing."""
    if isinstance(given, Mapping):
        return list(given.items())
    return [(given, None) if isinstance(given, str) else (entry.name, given)]


def _levels_shown_by(names: list[str], entries: list[Entry]) -> list[tuple[str, str] | None]:
    """For a name per feature. `gear=low` and `gear=high` name their entry too, and any others only the options."""
    remaining = iter(names)
    found = []
    for entry in entries:
        own = list(islice(remaining, len(entry.feature_names)))
        name = os.path.commonprefix(own).rpartition("=")[0]  # noqa: RUF071 (these are no paths)
        options = [part.removeprefix(f"{name}=") for part in own] if name else own
        found.append(Entry(name or entry.name, options) if entry.options else Entry(own[0], None))
    uses = Counter(entry.name for entry in found)  # two entries of one name would pass for one column
    pairs = zip(found, entries, strict=True)
    found = [entry if uses[entry.name] == 1 else entry._replace(name=default.name) for entry, default in pairs]
    return [level for entry in found for level in entry.feature_levels]


def check_order_is_known(space: Any, given: FeatureNames | None) -> None:
    """Refuse names for a Dict's entries that go by position and may be in another order than the space's.

    Where the keys are sorted, the names themselves must show the place of all keys but one: by quoting the key, or by
    a number of options that only one entry has.
    """
    if given is None or not isinstance(space, Dict):
        return
    entries = spaces.entries(space)
    names, _ = _names_and_levels(space, given)
    if _is_reordered(names, spaces.feature_names(space)):  # a policy would take them for the order of the keys
        raise ValueError(
            f"feature_names must be in the order of the observation space, {spaces.feature_names(space)}, got {names}"
        )
    if _goes_by_key(entries, given):
        return
    pairs = list(zip(*_keys_and_quoted(space, names), strict=True))
    unknown = {key for key, quoted in pairs if key != quoted}
    counts = [len(entry.feature_names) for entry in entries]
    for entry, options in zip(entries, given.values() if isinstance(given, Mapping) else (), strict=False):
        if options is not None and counts.count(len(options)) == 1:
            unknown.discard(entry.key)
    is_contradicted = any(quoted not in (None, key) for key, quoted in pairs)
    if is_contradicted or (list(space) == sorted(space, key=str) and len(unknown) > 1):
        example = dict.fromkeys([entry.name for entry in entries], "new name")
        raise ValueError(
            f"feature_names must say which key each name is for, as in {example!r:.200}, got {given!r:.200}: gymnasium "
            f"sorts a Dict's keys, so these may not be in the order of the observation space, {list(space)}"
        )


def default_names_in_order(tree: FrozenTree, space: Any) -> list[str]:
    """The default names of the space's features, in the order in which the tree takes them."""
    defaults = spaces.feature_names(space)
    if not isinstance(space, Dict):
        return defaults
    names = list(tree.feature_names or ())
    for entry in spaces.entries(space):  # the tree may have names for the options
        places = [place for place, name in enumerate(names) if entry.options and name.startswith(f"{entry.name}=")]
        if len(places) == len(entry.feature_names) and {names[place] for place in places} != set(entry.feature_names):
            for place, name in zip(places, entry.feature_names, strict=True):
                names[place] = name
    if _is_reordered(names, defaults):
        return names
    of_tree, of_space = _layout(tree.feature_levels or ()), _layout(spaces.feature_levels(space))
    if _is_reordered(of_tree, of_space):
        raise ValueError(
            f"the observation space must have its keys in the order of the tree's features, unless those are named as "
            f"the keys, got {list(space)}: its entries have {of_space} options, and the tree's have {of_tree}, where 0 "
            "is a plain number"
        )
    return defaults


def in_order_of(tree: FrozenTree, space: Any) -> Any:
    """The space, with its keys in the order of the tree's features."""
    if not isinstance(space, Dict):
        return space
    names = default_names_in_order(tree, space)
    if names != spaces.feature_names(space):
        space = Dict(sorted(space.items(), key=lambda part: names.index(spaces.feature_names(Dict([part]))[0])))
    defaults = spaces.feature_names(space)
    if names != defaults:
        raise ValueError(f"tree must have each entry's features in order, as in {defaults}, got {names}")
    names = list(tree.feature_names or defaults)
    if names != defaults and _is_reordered(*_keys_and_quoted(space, names)):
        raise ValueError(
            f"the observation space must have its keys in the order of the tree's features, {names!r:.200}, "
            f"got {list(space)}: Dict([(key, space), ...]) keeps an order"
        )
    return space


def _is_reordered(these: list[Any], those: list[Any]) -> bool:
    return these != those and Counter(these) == Counter(those)


def _layout(levels: Sequence[tuple[str, str] | None]) -> list[int]:
    """For each entry its number of options, or 0 if it is not discrete."""
    runs = [(name, len(list(run))) for name, run in groupby(levels, key=lambda level: level and level[0])]
    return [options for name, length in runs for options in ([0] * length if name is None else [length])]


def _keys_and_quoted(space: Dict, names: Sequence[str]) -> tuple[list[str], list[str | None]]:
    """For each feature its key, and the key whose words are all in its name. Of several, that is the fullest."""
    quoted = []
    for name in names:
        words = _words(name.partition("=")[0])  # without the option
        keys = [key for key in space if _words(key) <= words]
        fullest = [key for key in keys if all(_words(other) <= _words(key) for other in keys)]
        quoted.append(fullest[0] if len(fullest) == 1 else None)
    return [entry.key for entry in spaces.entries(space) for _ in entry.feature_names], quoted


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", str(text).casefold()))
