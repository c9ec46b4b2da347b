"""A tree's inputs as its user knows them: the numbers, flags, ranks and categories behind its features."""

from typing import NamedTuple

import numpy as np

from ..frozen.columns import Column, feature_ranges, table_of, warn_user
from ..frozen.regions import open_box
from ..frozen.spellings import places_by_text
from ..frozen.tree import FrozenTree
from .names import kind_of, level_text

_SHARE_ROUNDING = 1e-6  # of the sum of a category's shares of the rows


class Input(NamedTuple):
    """One of them. A category fills a feature for each level; any other fills one, and perhaps a second for its gaps.

    Attributes:
        kind: as of a `Column`.
        is_complete: whether it is a category of which every row has exactly one level.
        column: its raw column, if the tree has an input stage.
        fill: what a gap counts as.
        words: for a flag or a rank, what its values 0, 1, … are called.
    """

    name: str
    kind: str
    features: list[int]
    is_complete: bool = False
    column: Column | None = None
    fill: float = 0.0
    words: tuple[str, ...] = ()

    @property
    def value(self) -> int | None:
        """The feature that holds its number, unless it is a category."""
        return None if self.kind == "category" else self.features[0]

    @property
    def gap(self) -> int | None:
        """The feature that marks where that number is missing, if there is one."""
        return self.features[1] if self.kind != "category" and len(self.features) > 1 else None

    @property
    def levels(self) -> list[int]:
        """Its features that are 0 or 1. The mark of a gap counts as the one level "missing"."""
        return self.features if self.kind == "category" else self.features[1:]

    @property
    def pool(self) -> int | None:
        """The level that all rare and new values have, if there is one."""
        return self.features[-1] if self.column and self.column.has_pool else None

    def word_for(self, value: float) -> str | None:
        return self.words[int(value)] if value in range(len(self.words)) else None


def inputs_of(tree: FrozenTree, *, group_levels: bool = True) -> list[Input]:
    """In the order of their first features.

    Without an input stage, the features that `feature_levels` gives to one category are one input, if `group_levels`.
    It is complete if it has several, unless their means show training rows without any. With an input stage, only a
    column with a pool has a level for every value, also for a new one.
    """
    if tree.columns is not None:
        return list(map(_input_of, tree.columns, feature_ranges(tree.columns)))
    levels = tree.feature_levels if group_levels else None
    groups: dict[str | int, list[int]] = {}
    for feature, pair in enumerate(levels or [None] * tree.n_features):
        groups.setdefault(pair[0] if pair else feature, []).append(feature)
    is_policy = kind_of(tree) in ("argmax", "clip", "tanh")  # its means may be running estimates
    found = []
    for key, features in groups.items():
        if isinstance(key, int):
            found.append(Input(tree.feature_names[key] if tree.feature_names else f"x{key}", "number", features))
        else:
            share = 1.0 if tree.feature_center is None or is_policy else float(tree.feature_center[features].sum())
            found.append(Input(key, "category", features, len(features) > 1 and share > 1 - _SHARE_ROUNDING))
    return found


def _input_of(column: Column, features: range) -> Input:
    words = {"flag": ("false", "true"), "ordered": map(level_text, column.categories)}.get(column.kind, ())
    return Input(column.name, column.kind, list(features), column.has_pool, column, column.fill or 0.0, tuple(words))


def codes_by_text(column: Column) -> dict[str, int]:
    """From each text that stands for a category, with a feature or pooled, to what `Column.codes` gives it."""
    places = places_by_text(column.categories + column.pooled)
    return {text: min(place, len(column.categories)) for text, place in places.items()}


def feature_of_code(column: Column) -> np.ndarray:
    """(categories + 2,) which of an unordered column's own features is 1 for each of `Column.codes`; -1 for none."""
    table = table_of(column)
    return np.where(table.any(axis=1), table.argmax(axis=1), -1)


def clip_of(tree: FrozenTree) -> np.ndarray:
    """(2, features) its `input_clip`, which is open if it has none."""
    return open_box(tree.n_features) if tree.input_clip is None else tree.input_clip


def with_unclipped(tree: FrozenTree, levels: list[int]) -> FrozenTree:
    """The same tree, with no clip of these features. Each is one of two numbers, which its weights can take up."""
    if tree.input_clip is None or not levels:
        return tree
    is_level = np.isin(np.arange(tree.n_features), levels)
    off, on = np.where(is_level, np.clip([[0], [1]], *tree.input_clip), [[0], [1]])
    return tree.replace(
        split_weight=tree.split_weight * (on - off),
        split_threshold=tree.split_threshold - tree.split_weight @ off,
        leaf_weight=None if tree.leaf_weight is None else tree.leaf_weight * (on - off),
        leaf_bias=tree.leaf_bias if tree.leaf_weight is None else tree.leaf_bias + tree.leaf_weight @ off,
        leaf_share=tree.leaf_share,
        input_clip=np.where(is_level, open_box(tree.n_features), tree.input_clip),
    )


def warn_if_masked(tree: FrozenTree, export: str) -> None:
    if tree.masked:
        warn_user(f"{export} takes no mask, so this policy may choose a forbidden action: use to_c or to_python")
