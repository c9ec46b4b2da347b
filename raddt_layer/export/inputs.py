"""A tree's inputs as its user knows them: the numbers, flags, ranks and categories behind its features, and rows."""

from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..frozen.columns import Column, feature_ranges, table_of, warn_user
from ..frozen.regions import open_box, statistics_of
from ..frozen.spellings import places_by_text
from ..frozen.tree import FrozenTree
from .names import kind_of, level_text

_SHARE_ROUNDING = 1e-6  # of the sum of a category's shares of the rows

# These bound the time and memory that a very large or very wide tree takes.
_MAX_SPLITS_FOR_CENTER = 1000
_MAX_RANDOM_NUMBERS = 10**7
_MIN_RANDOM_ROWS = 10
_MAX_RANDOM_ROWS = 2000


class Input(NamedTuple):
    """One of them. A category fills a feature for each level; any other fills one, and perhaps one for its gaps."""

    name: str
    kind: str  # as of a `Column`
    features: list[int]
    is_complete: bool = False  # whether it is a category of which every row has exactly one level
    column: Column | None = None  # its raw column, if the tree has an input stage
    fill: float = 0.0  # what a gap counts as
    words: tuple[str, ...] = ()  # for a flag or a rank, what its values 0, 1, … are called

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


def typical(tree: FrozenTree) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's centre and spread. If the tree does not say: the point nearest to its top splits, and 1."""
    center, scale = statistics_of(tree)
    if tree.feature_center is not None:
        return center, scale
    planes = np.flatnonzero(tree.split_weight[:_MAX_SPLITS_FOR_CENTER].any(axis=1))
    size = np.abs(tree.split_weight[planes]).max(axis=1)
    return np.linalg.lstsq(tree.split_weight[planes] / size[:, None], tree.split_threshold[planes] / size)[0], scale


def sample_rows(tree: FrozenTree, x: Any) -> np.ndarray:
    """(rows, features) float64: the rows `x`, checked; without them, random rows of typical size, always the same."""
    if x is None:
        n_rows = np.clip(_MAX_RANDOM_NUMBERS // tree.n_features, _MIN_RANDOM_ROWS, _MAX_RANDOM_ROWS)
        rng = np.random.default_rng(0)
        rows = rng.normal(*typical(tree), (n_rows, tree.n_features))
        for own in inputs_of(tree):
            if n_levels := len(own.levels):
                level = rng.integers(n_levels if own.is_complete else n_levels + 1, size=(n_rows, 1))
                rows[:, own.levels] = level == np.arange(n_levels)
            if own.words:
                rows[:, own.value] = rows[:, own.value].round().clip(0, len(own.words) - 1)
            if own.gap is not None:
                rows[rows[:, own.gap] == 1, own.value] = own.fill
        return rows
    try:
        features = tree.encode(x)
    except ValueError as error:
        hint = " (an estimator's tree takes estimator.encode(X))" if tree.columns is None else ""
        raise ValueError(f"the rows do not fit the tree{hint}: {error}") from None
    rows = features.reshape(-1, tree.n_features).astype(np.float64)
    if len(rows) == 0:
        raise ValueError(f"x must have at least one row, got shape {rows.shape}")
    return checks.finite("x", rows, tree.feature_names)
