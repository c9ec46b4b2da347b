"""A split as a sum of a few terms, in which a categorical column is one set of its levels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .rows import ColumnTable


class Term(NamedTuple):
    """`weight` times a numeric column; or times 1 where a categorical column's level is among the `members`."""

    column: int
    weight: float = 1.0
    members: np.ndarray | None = None  # (codes,) of booleans

    def variable(self, table: ColumnTable, rows: np.ndarray) -> np.ndarray:
        """(rows,): what the weight multiplies."""
        if self.members is None:
            return table.values[self.column].take(rows)
        return self.members.take(table.codes[self.column].take(rows))

    def times(self, factor: float) -> "Term":
        return Term(self.column, self.weight * factor, self.members)


class Condition(NamedTuple):
    """A row goes right if the sum of the terms is above the threshold. Each term has another column."""

    terms: tuple[Term, ...]
    threshold: float

    def goes_right(self, table: ColumnTable, rows: np.ndarray) -> np.ndarray:
        return positions(self.terms, table, rows) > self.threshold

    def mirrored(self) -> "Condition":
        """With the sides swapped."""
        return Condition(tuple(term.times(-1) for term in self.terms), -self.threshold)


def positions(terms: Sequence[Term], table: ColumnTable, rows: np.ndarray) -> np.ndarray:
    """(rows,): the sum of the terms."""
    total = np.zeros(len(rows))
    for term in terms:
        total += term.weight * term.variable(table, rows)
    return total


def in_set(column: int, members: np.ndarray) -> Condition:
    """The condition that sends these levels right."""
    return Condition((Term(column, 1.0, members),), 0.5)


def simplified(condition: Condition, table: ColumnTable, rows: np.ndarray) -> Condition:
    """The same division of the rows, without the terms and the levels that move none of them."""
    from ...kernels.fitting.cuts import MIN_GAP

    right = condition.goes_right(table, rows)
    for term in condition.terms[::-1]:
        others = tuple(other for other in condition.terms if other is not term)
        position = positions(others, table, rows)
        highest_left = position[~right].max()
        lowest_right = position[right].min()
        if lowest_right - highest_left > MIN_GAP:
            return simplified(Condition(others, (highest_left + lowest_right) / 2), table, rows)
    for index, term in enumerate(condition.terms):
        if term.members is not None:
            condition = _with_shortest_set(condition, index, table, rows)
    return condition


def _with_shortest_set(condition: Condition, index: int, table: ColumnTable, rows: np.ndarray) -> Condition:
    """A set and its complement divide rows alike. List the one with fewer levels that decide a row's side.

    Rows without any level have no feature to carry a weight, so they must lie outside of the set.
    """
    term = condition.terms[index]
    assert term.members is not None
    others = condition.terms[:index] + condition.terms[index + 1 :]
    margin = positions(others, table, rows) - condition.threshold
    is_decided = (margin > 0) != (margin + term.weight > 0)
    decides = np.bincount(table.codes[term.column][rows[is_decided]], minlength=len(term.members)) > 0
    inside = decides & term.members
    outside = decides & ~term.members
    threshold = condition.threshold
    has_fewer_outside = 0 < outside.sum() < inside.sum()
    if inside[-1] or (has_fewer_outside and not outside[-1]):
        term = Term(term.column, -term.weight, outside)
        threshold += term.weight
    else:
        term = term._replace(members=inside)
    return Condition((*others[:index], term, *others[index:]), threshold)


def to_plane(condition: Condition, table: ColumnTable) -> tuple[np.ndarray, float]:
    """The weights and the threshold for the problem's features. The condition must be `simplified`."""
    categories = table.categories
    weight = np.zeros(len(categories.column))
    threshold = condition.threshold
    for term in condition.terms:
        features = table.features[term.column]
        if term.members is None:
            weight[features] = term.weight
        else:
            listed = features[term.members[:-1]]
            weight[listed] = term.weight * categories.scale[listed]
            threshold -= term.weight * categories.center[listed].sum()
    return weight, threshold


def from_plane(weight: np.ndarray, threshold: float, table: ColumnTable) -> Condition:
    """The inverse of `to_plane`. Within a sum, levels with more than two different weights are put into two sets."""
    categories = table.categories
    used = [column for column, features in enumerate(table.features) if weight[features].any()]
    terms = []
    for column in used:
        features = table.features[column]
        if column not in table.codes:
            terms.append(Term(column, weight[features[0]]))
            continue
        by_code = np.append(weight[features] / categories.scale[features], 0.0)
        threshold += by_code[:-1] @ categories.center[features]
        if len(used) == 1:
            return in_set(column, by_code > threshold)
        members = by_code > (by_code.min() + by_code.max()) / 2
        base = by_code[~members].mean()
        terms.append(Term(column, by_code[members].mean() - base, members))
        threshold -= base
    return Condition(tuple(terms), threshold)
