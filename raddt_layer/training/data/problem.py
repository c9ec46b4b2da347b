"""Scaled rows, and the exact loss of a tree on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ... import topology
from ...frozen.output_map import OutputMap
from ...trees.leaf_fits import LeafFits, LeafModel, fit_separately, fit_toward_parents, refine_on_rows
from .splits import Split, Splits

LOG_SOFTMAX = OutputMap("log_softmax")


class RowSource(ABC):
    """What follows from sums over the rows, wherever those are."""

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
        """The same with the minimum."""

    def fit_nodes(self, splits: Splits, shrinkage: float) -> LeafFits:
        """From sums alone. So a classifier's linear leaves get no slopes."""
        model, n_leaves = self.leaf_model, len(splits.children) + 1
        sums = self.total(lambda rows: rows.leaf_sums(splits.route(rows.x), n_leaves))
        fits = fit_toward_parents(model, splits.children, sums, shrinkage)
        blank = model.linear and fits.weight is None
        return LeafFits(fits.bias, np.zeros((*fits.bias.shape, splits.weight.shape[1]))) if blank else fits

    def leaf_scores(
        self, splits: Splits, leaves: LeafFits, bounds: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The weight in each leaf; and the summed squared error of each output, or the cross-entropy."""

        def scores(rows: Problem) -> np.ndarray:
            leaf = splits.route(rows.x)
            out = rows.values(leaves, leaf) if bounds is None else rows.values(leaves, leaf).clip(*bounds[:, leaf])
            errors = rows.leaf_losses(out).sum() if rows.model.classify else rows.weight @ np.square(out - rows.y)
            return np.append(np.bincount(leaf, rows.weight, len(leaves.bias)), errors)

        mass, errors = np.split(self.total(scores), [len(leaves.bias)])
        return mass, errors

    def node_losses(self, splits: Splits, nodes: LeafFits) -> np.ndarray:
        """For each node, the summed loss of its rows if it were a leaf."""
        parents = topology.parents(splits.children)

        def losses(rows: Problem) -> np.ndarray:
            sums, node = np.zeros(len(parents)), splits.route(rows.x) + len(splits.children)
            while (node >= 0).any():
                sums += np.bincount(node + 1, rows.leaf_losses(rows.values(nodes, node)), len(sums) + 1)[1:]
                node = np.where(node >= 0, parents[node], -1)
            return sums

        return self.total(losses)

    def leaf_bounds(self, splits: Splits) -> np.ndarray:
        """The range of the targets in each leaf, (2, leaves, outputs): beyond it, a linear leaf is guessing."""

        def ends(rows: Problem) -> np.ndarray:
            found = np.full((len(splits.children) + 1, 2, rows.y.shape[1]), np.inf)
            np.minimum.at(found, splits.route(rows.x), np.stack([rows.y, -rows.y], axis=1))
            return found

        bounds = (self.lowest(ends) * [[1], [-1]]).swapaxes(0, 1)
        return bounds + 0.1 * (bounds - bounds[::-1])


@dataclass(frozen=True)
class Problem(RowSource):
    """Rows in memory, and how to fit them. The rows that reach a subtree are a smaller problem of the same kind."""

    x: np.ndarray
    y: np.ndarray  # (rows, outputs); for a classifier, probabilities
    weight: np.ndarray
    model: LeafModel
    l1: float = 0.0
    split_features: int | None = None  # the most that a split may use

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
        limit = self.split_features
        return limit is None or bool((np.count_nonzero(splits.weight, axis=1) <= limit).all())

    @property
    def leaf_model(self) -> LeafModel:
        return self.model

    @property
    def mass(self) -> float:
        return float(self.weight.sum())

    def total(self, function: "Callable[[Problem], np.ndarray]") -> np.ndarray:
        return function(self)

    lowest = total

    def subset(self, rows: np.ndarray) -> "Problem":
        return replace(self, x=self.x[rows], y=self.y[rows], weight=self.weight[rows])

    def sample(self, size: int, rng: np.random.Generator) -> "Problem":
        return self if len(self) <= size else self.subset(rng.choice(len(self), size, replace=False))

    def sides(self, split: Split) -> tuple["Problem", "Problem"]:
        right = self.x @ split.weight > split.threshold
        return self.subset(np.flatnonzero(~right)), self.subset(np.flatnonzero(right))

    def leaf_sums(self, leaf: np.ndarray, n_leaves: int) -> np.ndarray:
        """What `trees.leaf_fits` takes, given each row's leaf."""
        from ...kernels.sums import leaf_sums

        return leaf_sums(self.x, self.model.summed_features(self.n_features), self.y, self.weight, leaf, n_leaves)

    def values(self, fits: LeafFits, node: np.ndarray) -> np.ndarray:
        """What each row's `node` gives for it."""
        from ...kernels import hard

        values = fits.bias.take(node, axis=0)
        if fits.weight is not None:
            hard.add_linear_terms(self.x, node, fits.weight, values)
        return values

    def fit_leaves(self, splits: Splits, leaf: np.ndarray) -> LeafFits:
        n_splits = len(splits.children)
        fits = fit_separately(self.model, self.leaf_sums(leaf, n_splits + 1))
        if self.model.fits_by_sums:
            return fits
        leaf_rows = topology.rows_by_node(splits.children, leaf)[n_splits:]
        return refine_on_rows(self.model, fits, leaf_rows, self.x, self.y, self.weight, 0.0)

    def fit_nodes(self, splits: Splits, shrinkage: float) -> LeafFits:
        leaf = splits.route(self.x)
        sums = self.leaf_sums(leaf, len(splits.children) + 1)
        fits = fit_toward_parents(self.model, splits.children, sums, shrinkage)
        if self.model.fits_by_sums:
            return fits
        node_rows = topology.rows_by_node(splits.children, leaf)
        return refine_on_rows(self.model, fits, node_rows, self.x, self.y, self.weight, shrinkage)

    def row_losses(self, values: np.ndarray) -> np.ndarray:
        """Each row's weighted loss."""
        return self.weight * self.model.loss.value(values, self.y)

    def leaf_losses(self, values: np.ndarray) -> np.ndarray:
        """The same for the values of fitted leaves, for which there may be a shortcut."""
        if self.model.linear:
            return self.row_losses(values)
        return self.weight * self.model.loss.value_of_constants(values, self.y)

    def loss(self, splits: Splits) -> float:
        """The exact loss, summed over the rows: hard routing, and leaves fitted to it."""
        leaf = splits.route(self.x)
        return float(self.leaf_losses(self.values(self.fit_leaves(splits, leaf), leaf)).sum())

    def entropy(self) -> float:
        """The part of the summed loss that no tree can remove, which soft class labels have."""
        return float(self.weight @ self.model.loss.least_value(self.y))
