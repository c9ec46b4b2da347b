"""Which features of a fit are the one-hot levels of a categorical column."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...frozen.fields import Levels


class Categories(NamedTuple):
    """Each array is (features,). A *column* is a numeric feature, or all the levels of one category.

    A level is standardised like any feature, so `center + scale * x` is its 0 or 1, and it is 1 where x is positive.
    """

    column: np.ndarray  # the same number for the levels of one category, and one of its own for any other feature
    is_level: np.ndarray
    center: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, levels: Levels | Sequence[None], center: np.ndarray, scale: np.ndarray) -> "Categories":
        """From a `feature_levels`. A column has the number of its first feature."""
        first: dict[str, int] = {}
        column = [index if pair is None else first.setdefault(pair[0], index) for index, pair in enumerate(levels)]
        return cls(np.array(column), np.array([pair is not None for pair in levels]), center, scale)

    @classmethod
    def numeric(cls, n_features: int) -> "Categories":
        """For a table without any."""
        return cls.of([None] * n_features, np.zeros(n_features), np.ones(n_features))

    def take(self, features: np.ndarray) -> "Categories":
        return Categories(*(array[features] for array in self))

    def groups(self) -> list[np.ndarray]:
        """The features of each categorical column."""
        return [np.flatnonzero(self.column == column) for column in np.unique(self.column[self.is_level])]

    def count_columns(self, weight: np.ndarray) -> np.ndarray:
        """(splits,): how many columns each row of `weight` (splits, features) uses."""
        return np.array([len(np.unique(self.column[row != 0])) for row in weight])
