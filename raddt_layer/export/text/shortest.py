"""Of all the ways to write the same split or sum, the shortest.

A row has exactly one level of a complete category. So a number that is added to the weights of all its levels can be
taken from the constant instead, and a set of its levels says the same as the set of the others.
"""

import numpy as np

from ... import topology
from ...frozen.tree import FrozenTree
from ..input_stage import Category, Measure, categories_of, measures_of

_COST_OF_NAMING_A_POOL = 3  # in levels. A set that holds the pool needs a note on what that is.


class ShortestSplits:
    """A tree's splits with the fewest levels. A test of one category has weights of 1 or -1.

    Args:
        scale: (features,) the spreads.

    Attributes:
        weight, threshold: as `split_weight` and `split_threshold`, and each row takes the same side.
    """

    def __init__(self, tree: FrozenTree, scale: np.ndarray) -> None:
        self._tree = tree
        self._categories = categories_of(tree)
        self._measures = [measure for measure in measures_of(tree) if _passes_the_clip(tree, measure)]
        self._parents = topology.parents(tree.children)
        self._is_0_or_1 = np.array([level is not None for level in tree.feature_levels or [None] * tree.n_features])
        self._is_0_or_1[[found.value for found in self._measures if found.column.kind == "flag"]] = True
        self.weight = tree.split_weight.copy()
        self.threshold = tree.split_threshold.copy()
        for split in range(len(self.weight) if self._categories or self._measures else 0):
            self.weight[split], self.threshold[split] = self._shortest(self.weight[split], self.threshold[split], scale)

    def _shortest(self, weight: np.ndarray, threshold: float, scale: np.ndarray) -> tuple[np.ndarray, float]:
        if self._sole_category(weight) is None:
            weight, constant = shortest_sum(self._categories, weight)
            threshold -= constant
        if (category := self._sole_category(weight)) is not None:
            return _test_of_category(category, weight, threshold)
        if (measure := self._sole_measure(weight)) is not None:
            return _test_of_measure(measure, weight, threshold, scale[measure.value])
        return weight, threshold

    def _sole_category(self, weight: np.ndarray) -> Category | None:
        """The column that has all the non-zero weights, if there is one."""
        n_used = np.count_nonzero(weight)
        return next((own for own in self._categories if 0 < np.count_nonzero(weight[own.features]) == n_used), None)

    def _sole_measure(self, weight: np.ndarray) -> Measure | None:
        """The column whose value is tested, if no other column has a weight."""
        used = set(np.flatnonzero(weight).tolist())
        if len(used) > 2:
            return None
        return next((own for own in self._measures if own.value in used and used <= set(own.features)), None)

    def tested_category(self, split: int) -> Category | None:
        """The column whose set of levels is all that the split tests, if that is so."""
        weight = self.weight[split]
        return self._sole_category(weight if weight.any() else self._tree.split_weight[split])

    def tested_measure(self, split: int) -> Measure | None:
        """The number, flag or rank that is all that the split tests, if that is so."""
        return self._sole_measure(self.weight[split])

    def gap_goes_right(self, measure: Measure, split: int) -> bool | None:
        """For a split on this column alone. None if the column marks no gaps, or none can arrive."""
        if measure.gap is None or not self.gap_can_reach(measure, split):
            return None
        return _term_of_gap(measure, self.weight[split]) > self.threshold[split]

    def gap_can_reach(self, measure: Measure, node: int) -> bool:
        """False if a split above the node sends every row with a gap in this column the other way."""
        while node != 0:
            split = self._parents[node]
            least, most = self._sums_with_gap(measure, self.weight[split])
            is_on_the_right = self._tree.right[split] == node
            can_pass = most > self.threshold[split] if is_on_the_right else least <= self.threshold[split]
            if not can_pass:
                return False
            node = split
        return True

    def _sums_with_gap(self, measure: Measure, weight: np.ndarray) -> tuple[float, float]:
        """Bounds on `weight @ x` for rows with a gap here. Other features have any value, unless they are 0 or 1."""
        others = weight.copy()
        others[measure.features] = 0
        if others[~self._is_0_or_1].any():
            return -np.inf, np.inf
        own = _term_of_gap(measure, weight)
        return own + others[others < 0].sum(), own + others[others > 0].sum()


def _passes_the_clip(tree: FrozenTree, measure: Measure) -> bool:
    """Whether `input_clip` changes no flag, rank or gap of this column. Only then has a test of it a shorter form."""
    values = np.array([measure.column.fill or 0, *range(measure.n_values or 0)])
    is_plain = measure.gap is None and measure.n_values is None
    return is_plain or tree.input_clip is None or (values.clip(*tree.input_clip[:, measure.value]) == values).all()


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


def _test_of_category(category: Category, weight: np.ndarray, threshold: float) -> tuple[np.ndarray, float]:
    """The same split on this column alone, with weights only for the side that has fewer levels to name."""
    goes_right = weight[category.features] > threshold
    lists_right = threshold >= 0  # the side that a row without any level does not take
    costs = np.where(category.features == category.pool, 1 + _COST_OF_NAMING_A_POOL, 1)
    if category.is_complete and 2 * costs[goes_right == lists_right].sum() > costs.sum():
        lists_right = not lists_right
    sign = 1 if lists_right else -1
    listed = np.zeros_like(weight)
    listed[category.features[goes_right == lists_right]] = sign
    return listed, sign / 2


def _test_of_measure(measure: Measure, weight: np.ndarray, threshold: float, spread: float) -> tuple[np.ndarray, float]:
    """The same split on this column alone, in a form that rounding cannot change for a gap, a flag or a rank."""
    gap_goes_right = _term_of_gap(measure, weight) > threshold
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


def _term_of_gap(measure: Measure, weight: np.ndarray) -> float:
    """What a gap in this column adds to `weight @ x`."""
    marker = 0 if measure.gap is None else weight[measure.gap]
    return float(weight[measure.value] * measure.column.fill + marker)
