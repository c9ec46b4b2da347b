"""A tree's categorical columns, and the shortest way to write weights on their levels.

A row has exactly one level of a *complete* column. So a number that is added to the weights of all its levels can be
taken from the constant instead, and a set of its levels says the same as the set of the others.
"""

import re
from typing import NamedTuple

import numpy as np

from ..frozen.tree import FrozenTree
from .names import kind_of, printable

_SHARE_ROUNDING = 1e-6  # of the sum of a column's shares of the rows


class Category(NamedTuple):
    name: str
    features: np.ndarray  # (levels,)
    is_complete: bool  # else some rows have none of its levels


def categories_of(tree: FrozenTree) -> list[Category]:
    """A column is complete if it has several levels, unless their means show training rows without any."""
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
    if category.is_complete and 2 * np.count_nonzero(goes_right == lists_right) > len(goes_right):
        lists_right = not lists_right
    return category.features[goes_right == lists_right], bool(lists_right)


def quoted(level: str, in_set: bool) -> str:
    """In quotes if it could be read as something else: as several members of a set, or as part of `is not`."""
    ambiguous = r"""^$|^\s|\s$|^not\b|^["']""" + (r"""|[,{}"'\]…]""" if in_set else "")
    if not re.search(ambiguous, level):
        return level
    return '"' + re.sub(r'(["\\])', r"\\\1", level) + '"'
