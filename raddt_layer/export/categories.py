"""A tree's categorical columns, and the shortest way to write weights on their levels.

A row has exactly one level of a *complete* column. So a number that is added to the weights of all its levels can be
taken from the constant instead, and a set of its levels says the same as the set of the others.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..frozen.columns import Column, feature_ranges
from ..frozen.tree import FrozenTree
from .names import kind_of, printable

_SHARE_ROUNDING = 1e-6  # of the sum of a column's shares of the rows
_COST_OF_NAMING_A_POOL = 3  # in levels. A set that holds the pool needs a note on what that is.


class Category(NamedTuple):
    name: str
    features: np.ndarray  # (levels,)
    is_complete: bool  # else some rows have none of its levels
    pool: int | None = None  # the feature of the level that all rare and new values have


def categories_of(tree: FrozenTree) -> list[Category]:
    """A column is complete if it has several levels, unless their means show training rows without any.

    An input stage knows better: only a column with a pool has a level for every value, also for a new one.
    """
    if tree.columns is not None:
        return _categories_of_stage(tree.columns)
    by_name: dict[str, list[int]] = {}
    for feature, pair in enumerate(tree.feature_levels or ()):
        if pair is not None:
            by_name.setdefault(pair[0], []).append(feature)
    is_policy = kind_of(tree) in ("argmax", "clip", "tanh")  # its means may be running estimates
    found = []
    for name, features in by_name.items():
        share = 1.0 if tree.feature_center is None or is_policy else tree.feature_center[features].sum()
        is_complete = len(features) > 1 and share > 1 - _SHARE_ROUNDING
        found.append(Category(printable(name), np.array(features), bool(is_complete)))
    return found


def _categories_of_stage(columns: Sequence[Column]) -> list[Category]:
    """The feature that marks a number's gaps counts as a column with the one level "missing"."""
    found = []
    for column, features in zip(columns, feature_ranges(columns), strict=True):
        levels = features if column.kind == "category" else features[1:]
        if levels:
            pool = levels[-1] if column.has_pool else None
            found.append(Category(printable(column.name), np.array(levels), column.has_pool, pool))
    return found


def sole_category(categories: list[Category], weight: np.ndarray) -> Category | None:
    """The column that has all the non-zero weights, if there is one."""
    n_used = np.count_nonzero(weight)
    return next((found for found in categories if 0 < np.count_nonzero(weight[found.features]) == n_used), None)


def shortest_sum(categories: list[Category], weight: np.ndarray) -> tuple[np.ndarray, float]:
    """Weights with as many zeros as can be had, and the constant with which they give the same sum.

    Of more than two levels that all differ, each keeps its weight: dropping just one would save little.
    """
    weight = weight.copy()
    constant = 0.0
    for category in categories:
        own = weight[category.features]
        values, counts = np.unique(own, return_counts=True)
        is_shorter = counts.max() > max(np.count_nonzero(own == 0), 1) or (len(own) == 2 and own.all())
        if category.is_complete and is_shorter:
            weight[category.features] -= values[counts.argmax()]
            constant += values[counts.argmax()]
    return weight, constant


def listed_side(category: Category, weight: np.ndarray, threshold: float) -> tuple[np.ndarray, bool]:
    """For a split on this column alone: the features of the levels to name, and whether they go right."""
    goes_right = weight[category.features] > threshold
    lists_right = threshold >= 0  # the side that a row without any level does not take
    costs = np.where(category.features == category.pool, 1 + _COST_OF_NAMING_A_POOL, 1)
    if category.is_complete and 2 * costs[goes_right == lists_right].sum() > costs.sum():
        lists_right = not lists_right
    return category.features[goes_right == lists_right], bool(lists_right)


def quoted(level: str, in_set: bool, is_real: bool = False) -> str:
    """In quotes if it could be read as something else: as several members of a set, or as part of `is not`.

    `is_real` says that the level is a value of a raw column, which must not pass for a gap or for the pool.
    """
    ambiguous = r"""^$|^\s|\s$|^not\b|^["']""" + (r"""|[,{}"'\]…]""" if in_set else "")
    if is_real:
        ambiguous += r"|^\(*other\)*$|(^|\bor )\(*missing\)*$"
    if not re.search(ambiguous, level):
        return level
    return '"' + re.sub(r'(["\\])', r"\\\1", level) + '"'
