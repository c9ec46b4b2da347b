"""What rules and plots need to know of a tree's input stage: its numbers, flags and ranks, their gaps, and notes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..frozen.columns import Column, feature_ranges
from ..frozen.tree import FrozenTree
from .categories import quoted
from .names import printable

_MAX_CATEGORIES_IN_NOTE = 8  # a pool is described by the categories that it lacks, if they are no more than this


class Measure(NamedTuple):
    """A column that becomes one number: a number, a flag or a rank.

    Attributes:
        value: the feature that holds that number.
        gap: the feature that marks its gaps, if it has one.
    """

    column: Column
    value: int
    gap: int | None

    @property
    def features(self) -> list[int]:
        return [self.value] if self.gap is None else [self.value, self.gap]

    @property
    def n_values(self) -> int | None:
        """A flag or a rank is one of 0 … n_values - 1."""
        return {"flag": 2, "ordered": len(self.column.categories)}.get(self.column.kind)

    def word_for(self, value: float) -> str | None:
        """A flag's or a rank's value in words."""
        if self.n_values is None or value not in range(self.n_values):
            return None
        if self.column.kind == "flag":
            return "true" if value else "false"
        return level_text(self.column.categories[int(value)])

    def fill_text(self, number: Callable[[int, float], str]) -> str:
        """What a gap counts as. `number` writes a value of a feature."""
        assert self.column.fill is not None
        return self.word_for(self.column.fill) or number(self.value, self.column.fill)

    def sends_gap_right(self, weight: np.ndarray, threshold: float) -> bool:
        """For a split on this column alone."""
        return self._term_of_gap(weight) > threshold

    def sums_with_gap(self, weight: np.ndarray, is_0_or_1: np.ndarray) -> tuple[float, float]:
        """Bounds on `weight @ x` for rows with a gap here. Other features have any value, unless they are 0 or 1."""
        others = weight.copy()
        others[self.features] = 0
        if others[~is_0_or_1].any():
            return -np.inf, np.inf
        own = self._term_of_gap(weight)
        return own + others[others < 0].sum(), own + others[others > 0].sum()

    def _term_of_gap(self, weight: np.ndarray) -> float:
        marker = 0 if self.gap is None else weight[self.gap]
        return float(weight[self.value] * self.column.fill + marker)


def columns_with_features(tree: FrozenTree) -> list[tuple[Column, range]]:
    columns = tree.columns or ()
    return list(zip(columns, feature_ranges(columns), strict=True))


def measures_of(tree: FrozenTree) -> list[Measure]:
    return [
        Measure(column, features[0], features[1] if column.marks_gaps else None)
        for column, features in columns_with_features(tree)
        if column.kind != "category"
    ]


def sole_measure(measures: list[Measure], weight: np.ndarray) -> Measure | None:
    """The column whose value is tested, if no other column has a weight."""
    used = set(np.flatnonzero(weight).tolist())
    if len(used) > 2:
        return None
    return next((found for found in measures if found.value in used and used <= set(found.features)), None)


def plain_test(measure: Measure, weight: np.ndarray, threshold: float, spread: float) -> tuple[np.ndarray, float]:
    """The same split on this column alone, in a form that rounding cannot change for a gap, a flag or a rank."""
    gap_goes_right = measure.sends_gap_right(weight, threshold)
    plain = np.zeros_like(weight)
    plain[measure.value] = sign = np.sign(weight[measure.value])
    limit = threshold / abs(weight[measure.value])
    if measure.n_values is not None:
        goes_right = weight[measure.value] * np.arange(measure.n_values) > threshold
        if goes_right.any() and not goes_right.all():
            limit = np.floor(limit) + 0.5
        elif measure.gap is not None and gap_goes_right != goes_right[0]:  # it only tells gaps from the rest
            plain[measure.value] = 0
            plain[measure.gap] = 1 if gap_goes_right else -1
            return plain, plain[measure.gap] / 2
    if measure.gap is not None:
        far = abs(sign * measure.column.fill - limit) + spread
        plain[measure.gap] = 2 * far if gap_goes_right else -2 * far
    return plain, float(limit)


def level_text(value: object) -> str:
    return quoted(printable(str(value)), in_set=True, is_real=True)


def notes(tree: FrozenTree, tested: np.ndarray, summed: np.ndarray, number: Callable[[int, float], str]) -> list[str]:
    """Sentences on what the rules do not say in place: the order of ranks, what a pool holds, what a gap counts as.

    Args:
        tested, summed: (features,) which are printed as a test of one column, and which as a term of a sum.
        number: writes a value of a feature.
    """
    sentences = []
    fills = []
    fills_in_sums = []
    for measure in measures_of(tree):
        column = measure.column
        is_used = tested[measure.value] or summed[measure.value]
        if column.kind == "ordered" and is_used:
            sentences.append(_order_note(column, with_ranks=summed[measure.value]))
        fill = f"{printable(column.name)} = {measure.fill_text(number)}"
        if measure.gap is None and is_used:
            fills.append(fill)
        elif summed[measure.value]:  # a test of this column alone says "or missing"
            fills_in_sums.append(fill)
    for column, features in columns_with_features(tree):
        if column.has_pool and (tested[features[-1]] or summed[features[-1]]):
            sentences.append(_pool_note(column))
    if fills:
        sentences.append(f"A missing value counts as: {'; '.join(fills)}.")
    if fills_in_sums:
        sentences.append(f"In a sum, a missing value counts as: {'; '.join(fills_in_sums)}.")
    return sentences


def _order_note(column: Column, with_ranks: bool) -> str:
    name = printable(column.name)
    if with_ranks:
        ranks = ", ".join(f"{rank} for {level_text(value)}" for rank, value in enumerate(column.categories))
        return f"rank({name}) is {ranks}; any other value is missing."
    return f"The order of {name} is {' < '.join(map(level_text, column.categories))}; any other value is missing."


def _pool_note(column: Column) -> str:
    pool = column.feature_levels[-1]
    assert pool is not None
    if len(column.categories) > _MAX_CATEGORIES_IN_NOTE:
        meaning = "a value that was rare or absent in training"
    elif column.categories:
        meaning = f"any value but {', '.join(map(level_text, column.categories))}"
    else:
        meaning = "any value"
    gaps = ", unless it is missing" if column.marks_gaps else ", or a missing one"
    return f"In {printable(column.name)}, {pool[1]} means {meaning}{gaps}."
