"""The order of a Dict space's keys, which is that of a tree's features.

Two Dicts that differ only in it compare equal, and gymnasium sorts the keys that a user typed. So the order is read
from a tree's names and levels where they show it, and a space that contradicts them is refused.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from gymnasium.spaces import Dict, Space

from raddt_layer import FrozenTree

from .. import spaces

# The fields of a FrozenTree that have an entry for each feature, along their last axis.
_LISTS_BY_FEATURE = ("feature_names", "feature_levels")
_ARRAYS_BY_FEATURE = ("split_weight", "leaf_weight", "feature_center", "feature_scale", "feature_bounds", "input_clip")


def is_reordered(space: Space[Any], names: Sequence[str] | None) -> bool:
    """Whether these are the names of a Dict's features in another order. Dicts that differ only so compare equal."""
    expected = spaces.feature_names(space)
    if names is None or not isinstance(space, Dict):
        return False
    return list(names) != expected and sorted(names) == sorted(expected)


def with_default_options(tree: Any, space: Space[Any]) -> list[str]:
    """A tree's feature names, but with the space's numbers where they name the options of one of its entries."""
    names = list(getattr(tree, "feature_names", None) or ())
    for entry in spaces.entries(space):
        places = [place for place, name in enumerate(names) if entry.options and name.startswith(f"{entry.name}=")]
        if len(places) == len(entry.feature_names) and {names[place] for place in places} != set(entry.feature_names):
            for place, name in zip(places, entry.feature_names, strict=True):
                names[place] = name
    return names


def in_order_of(names: Sequence[str] | None, space: Any) -> Any:
    """The space, with its keys in the order that a tree's feature names show, if they show one."""
    if names is None or not is_reordered(space, names):
        return space

    def place_of_first_feature(entry: tuple[str, Any]) -> int:
        return names.index(spaces.feature_names(Dict([entry]))[0])

    ordered = Dict(sorted(space.items(), key=place_of_first_feature))
    if is_reordered(ordered, names):
        raise ValueError(
            f"tree must have each entry's features in order, as in {spaces.feature_names(ordered)}, got {names}"
        )
    return ordered


def check_levels(space: Any, levels: Sequence[tuple[str, str] | None] | None) -> None:
    """Refuse a Dict whose discrete entries lie elsewhere than in a tree with these `feature_levels`."""
    if levels is None or not isinstance(space, Dict):
        return
    of_tree = _layout(levels)
    of_space = _layout(spaces.feature_levels(space))
    if of_tree != of_space and sorted(of_tree) == sorted(of_space):
        raise ValueError(
            f"the observation space must have its keys in the order of the tree's features, unless those are named as "
            f"the keys, got {list(space)}: its entries have {of_space} options, and the tree's have {of_tree}, where 0 "
            "is a plain number"
        )


def _layout(levels: Sequence[tuple[str, str] | None]) -> list[int]:
    """For each entry its number of options, or 0 if it is not discrete."""
    counts = []
    for name, features in groupby(levels, key=lambda level: None if level is None else level[0]):
        count = len(list(features))
        counts += [0] * count if name is None else [count]
    return counts


def check_names(space: Any, names: Sequence[str] | None) -> None:
    """For a finished tree, whose names quote all of a Dict's keys in another order."""
    if names is None or not isinstance(space, Dict) or list(names) == spaces.feature_names(space):
        return
    keys = key_of_each_feature(space)
    meant = [key_quoted_in(name, space) for name in names]
    if meant != keys and Counter(meant) == Counter(keys):
        raise ValueError(
            f"the observation space must have its keys in the order of the tree's features, {list(names)!r:.200}, "
            f"got {list(space)}: Dict([(key, space), ...]) keeps an order"
        )


def key_of_each_feature(space: Dict) -> list[str]:
    return [key for key, part in space.items() for _ in spaces.feature_names(part)]


def key_quoted_in(name: str, space: Dict) -> str | None:
    """The key whose words are all in the name, in any letter case. Of several, the one that contains the others."""
    words = _words(name.partition("=")[0])  # without the option
    quoted = [key for key in space if _words(key) <= words]
    fullest = [key for key in quoted if all(_words(other) <= _words(key) for other in quoted)]
    return fullest[0] if len(fullest) == 1 else None


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", str(text).casefold()))


def reordered(tree: FrozenTree, names: list[str], space: Any) -> FrozenTree:
    """The tree, whose features have these default `names`, with its features in the order of this space."""
    columns = [names.index(name) for name in spaces.feature_names(space)]
    changes = {}
    for field in _ARRAYS_BY_FEATURE:
        array = getattr(tree, field)
        if array is not None:
            changes[field] = array[..., columns]
    for field in _LISTS_BY_FEATURE:
        entries = getattr(tree, field)
        if entries is not None:
            changes[field] = [entries[column] for column in columns]
    return tree.replace(**changes, leaf_share=tree.leaf_share)
