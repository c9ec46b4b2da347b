"""Scaled rows, and what follows for a tree that routes them: its best leaves, and their exact loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .. import topology
from .leaf_fits import LeafFits, LeafModel, fit_separately, fit_toward_parents, refine_on_rows
from .splits import Splits

_BOUND_MARGIN = 0.1  # of the range of a leaf's targets, on each side: new rows reach a little past those seen


class Categories(NamedTuple):
    """Which features are the one-hot levels of a categorical column. Each array is (features,).

    A *column* is a numeric feature, or all the levels of one category. A level is standardised like any feature, so
    `center + scale * x` is its 0 or 1, and it is 1 where x is positive.
    """

    column: np.ndarray  # the same number for the levels of one category, and one of its own for any other feature
    is_level: np.ndarray
    center: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, levels: Sequence[tuple[str, str] | None], center: np.ndarray, scale: np.ndarray) -> "Categories":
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


class RowSource(ABC):
    """Rows in memory (a `Problem`) or in blocks (a `Stream`). What follows from sums over them is written here."""

    @property
    @abstractmethod
    def leaf_model(self) -> LeafModel: ...

    @property
    @abstractmethod
    def mass(self) -> float:
        """The sum of the weights."""

    @abstractmethod
    def total(self, function: "Callable[[Problem], np.ndarray]") -> np.ndarray:
        """The sum of `function` over blocks that together hold every row once."""

    @abstractmethod
    def lowest(self, function: "Callable[[Problem], np.ndarray]") -> np.ndarray:
        """The elementwise minimum of `function` over those blocks."""

    def fit_nodes(self, splits: Splits, shrinkage: float) -> LeafFits:
        """Every node as if it were a leaf, pulled toward its parent with the weight of `shrinkage` rows.

        This takes sums alone. So linear leaves that have no fit by sums get slopes of 0.
        """
        sums = self.total(lambda block: block.leaf_sums(splits.route(block.x), splits.n_leaves))
        fits = fit_toward_parents(self.leaf_model, splits.children, sums, shrinkage)
        if self.leaf_model.linear and fits.weight is None:
            return LeafFits(fits.bias, np.zeros((*fits.bias.shape, splits.weight.shape[1])))
        return fits

    def fit_shrunk_leaves(self, splits: Splits, shrinkage: float) -> LeafFits:
        """The leaves' part of `fit_nodes`."""
        return self.fit_nodes(splits, shrinkage).take(slice(splits.n_splits, None))

    def count_rows(self, splits: Splits) -> np.ndarray:
        """(leaves,), whatever their weights."""
        return self.total(lambda block: np.bincount(splits.route(block.x), minlength=splits.n_leaves))

    def leaf_scores(
        self, splits: Splits, leaves: LeafFits, bounds: np.ndarray | None = None, y_scale: np.ndarray | None = None
    ) -> tuple[np.ndarray, float]:
        """The weight in each leaf (leaves,), and the summed loss.

        Values are first clipped to the `leaf_bounds`, if given. With `y_scale` (outputs,), the loss is that of values
        and targets multiplied by it.
        """

        def masses_and_loss(block: Problem) -> np.ndarray:
            leaf = splits.route(block.x)
            values = block.values(leaves, leaf)
            if bounds is not None:
                values = values.clip(bounds[0, leaf], bounds[1, leaf])
            if y_scale is not None:
                values = values * y_scale
                block = replace(block, y=block.y * y_scale)
            return np.append(np.bincount(leaf, block.weight, splits.n_leaves), block.leaf_losses(values).sum())

        totals = self.total(masses_and_loss)
        return totals[:-1], float(totals[-1])

    def node_losses(self, splits: Splits, nodes: LeafFits) -> np.ndarray:
        """(nodes,): the summed loss of each node's rows if it were a leaf."""
        parents = topology.parents(splits.children)

        def block_losses(block: Problem) -> np.ndarray:
            # Each row climbs from its leaf. Past the root it is at node -1, whose bin is dropped.
            sums = np.zeros(len(parents))
            node = splits.route(block.x) + splits.n_splits
            while (node >= 0).any():
                row_losses = block.leaf_losses(block.values(nodes, node))
                sums += np.bincount(node + 1, row_losses, len(sums) + 1)[1:]
                node = np.where(node >= 0, parents[node], -1)
            return sums

        return self.total(block_losses)

    def leaf_bounds(self, splits: Splits) -> np.ndarray:
        """(2, leaves, outputs): the range of each leaf's targets, with a margin. Beyond it a linear leaf guesses."""

        def minima(block: Problem) -> np.ndarray:
            """Of y and of -y, so that one pass finds both ends."""
            found = np.full((splits.n_leaves, 2, block.y.shape[1]), np.inf)
            np.minimum.at(found, splits.route(block.x), np.stack([block.y, -block.y], axis=1))
            return found

        lowest = self.lowest(minima)
        low = lowest[:, 0]
        high = -lowest[:, 1]
        margin = _BOUND_MARGIN * (high - low)
        return np.stack([low - margin, high + margin])


@dataclass(frozen=True)
class Problem(RowSource):
    """Rows in memory, and how to fit them. The rows that reach a subtree are a smaller problem of the same kind."""

    x: np.ndarray  # (rows, features), standardised
    y: np.ndarray  # (rows, outputs); for a classifier, probabilities
    weight: np.ndarray  # (rows,)
    model: LeafModel
    l1: float = 0.0  # the penalty on the splits' weights
    split_features: int | None = None  # the most columns that a split may use
    categories: Categories | None = None  # if some features are levels

    def __len__(self) -> int:
        return len(self.x)

    @property
    def n_features(self) -> int:
        return self.x.shape[1]

    @property
    def sparse(self) -> bool:
        """Whether weights are meant to be zero in the user's own columns."""
        return self.l1 > 0 or self.split_features is not None or self.model.max_features is not None

    def allows(self, splits: Splits) -> bool:
        """Whether every split keeps to `split_features`."""
        if self.split_features is None:
            return True
        categories = self.categories or Categories.numeric(self.n_features)
        return bool((categories.count_columns(splits.weight) <= self.split_features).all())

    def narrowed(self, features: np.ndarray) -> "Problem":
        """With only these features."""
        x = self.x.take(features, axis=1)
        if self.categories is None:
            return replace(self, x=x)
        categories = self.categories.take(features)
        return replace(self, x=x, categories=categories, model=self.model._replace(columns=categories.column))

    @property
    def leaf_model(self) -> LeafModel:
        return self.model

    @property
    def mass(self) -> float:
        return float(self.weight.sum())

    def total(self, function: "Callable[[Problem], np.ndarray]") -> np.ndarray:
        return function(self)

    def lowest(self, function: "Callable[[Problem], np.ndarray]") -> np.ndarray:
        return function(self)

    def subset(self, rows: np.ndarray) -> "Problem":
        """`rows` are indices or a mask."""
        return replace(self, x=self.x[rows], y=self.y[rows], weight=self.weight[rows])

    def joined(self, other: "Problem") -> "Problem":
        """With the other's rows after its own."""
        x = np.concatenate([self.x, other.x])
        return replace(
            self, x=x, y=np.concatenate([self.y, other.y]), weight=np.concatenate([self.weight, other.weight])
        )

    def sample(self, size: int, rng: np.random.Generator) -> "Problem":
        """At most so many rows, drawn without replacement."""
        if len(self) <= size:
            return self
        return self.subset(rng.choice(len(self), size, replace=False))

    def leaf_sums(self, leaf: np.ndarray, n_leaves: int) -> np.ndarray:
        """The sums that `leaf_fits` takes, given each row's leaf."""
        from ..kernels.fitting.sums import leaf_sums

        return leaf_sums(self.x, self.model.summed_features(self.n_features), self.y, self.weight, leaf, n_leaves)

    def values(self, fits: LeafFits, node: np.ndarray) -> np.ndarray:
        """(rows, outputs): what entry `node[i]` of the fits gives for row i."""
        from ..kernels import hard

        values = fits.bias.take(node, axis=0)
        if fits.weight is not None:
            hard.add_linear_terms(self.x, node, fits.weight, values)
        return values

    def fit_leaves(self, leaf: np.ndarray, n_leaves: int) -> LeafFits:
        """The best leaves, each by itself, given each row's leaf."""
        fits = fit_separately(self.model, self.leaf_sums(leaf, n_leaves))
        if self.model.fits_by_sums:
            return fits
        leaf_rows = np.split(np.argsort(leaf, kind="stable"), np.bincount(leaf, minlength=n_leaves).cumsum()[:-1])
        return refine_on_rows(self.model, fits, leaf_rows, self.x, self.y, self.weight, shrinkage=0.0)

    def fit_nodes(self, splits: Splits, shrinkage: float, allowed: np.ndarray | None = None) -> LeafFits:
        """With the rows at hand, this also finds the fits that sums cannot give.

        `allowed` (leaves, features) holds each leaf to the marked features.
        """
        leaf = splits.route(self.x)
        sums = self.leaf_sums(leaf, splits.n_leaves)
        if self.model.fits_by_sums:
            return fit_toward_parents(self.model, splits.children, sums, shrinkage, allowed)
        fits = fit_toward_parents(self.model, splits.children, sums, shrinkage)
        node_rows = topology.rows_by_node(splits.children, leaf)
        if allowed is not None:  # an iterative fit takes nothing from its parent's slopes
            allowed = np.vstack([np.zeros_like(allowed[1:]), allowed])
        return refine_on_rows(self.model, fits, node_rows, self.x, self.y, self.weight, shrinkage, allowed)

    def row_losses(self, values: np.ndarray) -> np.ndarray:
        """(rows,): each row's weighted loss."""
        return self.weight * self.model.loss.value(values, self.y)

    def leaf_losses(self, values: np.ndarray) -> np.ndarray:
        """`row_losses` for the values of fitted leaves, for which the loss may have a shortcut."""
        if self.model.linear:
            return self.row_losses(values)
        return self.weight * self.model.loss.value_of_constants(values, self.y)
