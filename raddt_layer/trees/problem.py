"""Scaled rows, and what follows for a tree that routes them: its best leaves, and their exact loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .. import topology
from .leaf_fits import LeafFits, LeafModel, fit_separately, fit_toward_parents
from .selection import select_columns
from .splits import Splits

_BOUND_MARGIN = 0.1  # of the range of a leaf's targets, on each side: new rows reach a little past those seen
_MIN_ITERATIVE_RIDGE = 0.1  # a leaf whose classes can be separated has no finite fit without one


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

    def groups(self) -> list[np.ndarray]:
        """The features of each categorical column."""
        return [np.flatnonzero(self.column == column) for column in np.unique(self.column[self.is_level])]


class ScaledTree(NamedTuple):
    """A finished tree in the units of its fit."""

    splits: Splits
    leaves: LeafFits
    bounds: np.ndarray | None = None  # (2, leaves, outputs), to which the leaves' values are clipped


class RowSource(ABC):
    """Rows in memory (a `Problem`) or in blocks (a `Stream`). What follows from sums over them is written here."""

    model: LeafModel

    @abstractmethod
    def total(self, function: "Callable[[Problem], np.ndarray]", combine: np.ufunc = np.add) -> np.ndarray:
        """The sum, or another combination, of `function` over blocks that together hold every row once."""

    @cached_property
    def mass(self) -> float:
        """The sum of the weights."""
        return float(self.total(lambda block: block.weight.sum(keepdims=True))[0])

    def fit_nodes(self, splits: Splits, shrinkage: float, allowed: np.ndarray | None = None) -> LeafFits:
        """Every node as if it were a leaf, as by `fit_toward_parents`.

        This takes sums alone. So linear leaves that have no fit by sums get slopes of 0.
        """
        sums = self.total(lambda block: block.leaf_sums(splits.route(block.x), splits.n_leaves))
        fits = fit_toward_parents(self.model, splits.children, sums, shrinkage, allowed)
        if self.model.linear and fits.weight is None:
            return LeafFits(fits.bias, np.zeros((*fits.bias.shape, splits.weight.shape[1])))
        return fits

    def fit_shrunk_leaves(self, splits: Splits, shrinkage: float, allowed: np.ndarray | None = None) -> LeafFits:
        """The leaves' part of `fit_nodes`."""
        return self.fit_nodes(splits, shrinkage, allowed).take(slice(splits.n_splits, None))

    def leaf_scores(self, tree: ScaledTree, y_scale: np.ndarray | None = None) -> tuple[np.ndarray, float]:
        """The weight in each leaf, and the summed loss, perhaps of values and targets times `y_scale` (outputs,)."""

        def masses_and_loss(block: Problem) -> np.ndarray:
            leaf, values = block.predict(tree)
            if y_scale is not None:
                values = values * y_scale
                block = replace(block, y=block.y * y_scale)
            return np.append(np.bincount(leaf, block.weight, tree.splits.n_leaves), block.leaf_losses(values).sum())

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

    def leaf_bounds(self, splits: Splits) -> np.ndarray | None:
        """(2, leaves, outputs): the range of each leaf's targets, with a margin. Beyond it a linear leaf guesses.

        None unless the leaves are linear, and their values are in the targets' units.
        """
        if not self.model.linear or self.model.loss.link is not None:
            return None

        def minima(block: Problem) -> np.ndarray:
            """Of y and of -y, so that one pass finds both ends."""
            found = np.full((splits.n_leaves, 2, block.y.shape[1]), np.inf)
            np.minimum.at(found, splits.route(block.x), np.stack([block.y, -block.y], axis=1))
            return found

        lowest = self.total(minima, np.minimum)
        low, high = lowest[:, 0], -lowest[:, 1]
        margin = _BOUND_MARGIN * (high - low)
        return np.stack([low - margin, high + margin])


@dataclass(eq=False)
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

    @property
    def columns(self) -> np.ndarray:
        """(features,): the `Categories.column` of each."""
        return np.arange(self.n_features) if self.categories is None else self.categories.column

    def allows(self, splits: Splits) -> bool:
        """Whether every split keeps to `split_features`."""
        limit, columns = self.split_features, self.columns
        return limit is None or all(len(np.unique(columns[weight != 0])) <= limit for weight in splits.weight)

    def narrowed(self, features: np.ndarray) -> "Problem":
        """With only these features."""
        x = self.x.take(features, axis=1)
        if self.categories is None:
            return replace(self, x=x)
        categories = Categories(*(array[features] for array in self.categories))
        return replace(self, x=x, categories=categories, model=self.model._replace(columns=categories.column))

    def total(self, function: "Callable[[Problem], np.ndarray]", combine: np.ufunc = np.add) -> np.ndarray:
        return function(self)

    def subset(self, rows: np.ndarray | slice) -> "Problem":
        """`rows` are indices, a mask or a slice."""
        return replace(self, x=self.x[rows], y=self.y[rows], weight=self.weight[rows])

    def joined(self, other: "Problem") -> "Problem":
        """With the other's rows after its own."""
        x, y, weight = map(np.concatenate, [(self.x, other.x), (self.y, other.y), (self.weight, other.weight)])
        return replace(self, x=x, y=y, weight=weight)

    def sample(self, size: int, rng: np.random.Generator) -> "Problem":
        """At most so many rows, drawn without replacement."""
        return self if len(self) <= size else self.subset(rng.choice(len(self), size, replace=False))

    def distinct_rows(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The first of each set of equal rows, and each row's place in that list. A random projection tells them."""
        keys = sum(np.einsum("ij,j->i", part, rng.normal(size=part.shape[1])) for part in (self.x, self.y))
        return np.unique(keys, return_index=True, return_inverse=True)[1:]

    def leaf_sums(self, leaf: np.ndarray, n_leaves: int) -> np.ndarray:
        """The sums that `leaf_fits` takes, given each row's leaf."""
        from ..kernels.fitting.sums import leaf_sums

        width = self.n_features if self.model.linear and self.model.fits_by_sums else 0
        return leaf_sums(self.x, width, self.y, self.weight, leaf, n_leaves)

    def values(self, fits: LeafFits, node: np.ndarray) -> np.ndarray:
        """(rows, outputs): what entry `node[i]` of the fits gives for row i."""
        from ..kernels import hard

        values = fits.bias.take(node, axis=0)
        if fits.weight is not None:
            hard.add_linear_terms(self.x, node, fits.weight, values)
        return values

    def predict(self, tree: ScaledTree) -> tuple[np.ndarray, np.ndarray]:
        """Each row's leaf, and its values (rows, outputs)."""
        leaf = tree.splits.route(self.x)
        values = self.values(tree.leaves, leaf)
        return leaf, values if tree.bounds is None else values.clip(*tree.bounds[:, leaf])

    def fit_leaves(self, leaf: np.ndarray, n_leaves: int) -> LeafFits:
        """The best leaves, each by itself, given each row's leaf."""
        fits = fit_separately(self.model, self.leaf_sums(leaf, n_leaves))
        if self.model.fits_by_sums:
            return fits
        leaf_rows = np.split(np.argsort(leaf, kind="stable"), np.bincount(leaf, minlength=n_leaves).cumsum()[:-1])
        return self.refined(fits, leaf_rows, shrinkage=0.0)

    def fit_nodes(self, splits: Splits, shrinkage: float, allowed: np.ndarray | None = None) -> LeafFits:
        """With the rows at hand, this also finds the fits that sums cannot give."""
        fits = super().fit_nodes(splits, shrinkage, allowed)
        if self.model.fits_by_sums:
            return fits
        node_rows = topology.rows_by_node(splits.children, splits.route(self.x))
        if allowed is not None:  # an iterative fit takes nothing from its parent's slopes
            allowed = np.vstack([np.zeros_like(allowed[1:]), allowed])
        return self.refined(fits, node_rows, shrinkage, allowed)

    def refined(
        self, constants: LeafFits, node_rows: Sequence[np.ndarray], shrinkage: float, allowed: np.ndarray | None = None
    ) -> LeafFits:
        """The fits that no sums can give, starting from the `constants` that they do give.

        `allowed` (nodes, features) marks what each may use. Without it, least squares chooses within the model's limit.
        """
        model = self.model
        bias = constants.bias.copy()
        slopes = np.zeros((*bias.shape, self.n_features))
        ridge = max(shrinkage, _MIN_ITERATIVE_RIDGE)
        for node, rows in enumerate(node_rows):
            x, y, weight = self.x[rows], self.y[rows], self.weight[rows]
            if model.loss.is_settled(y, weight):
                continue
            centroid = weight @ x / weight.sum()
            x = x - centroid
            used = np.full(self.n_features, model.linear) if allowed is None else allowed[node]
            if allowed is None and model.max_features is not None and model.max_features < used.sum():
                weighted = x.T * weight
                used = select_columns((weighted @ x)[None], (weighted @ y)[None], model.max_features, model.columns)[0]
            design = np.column_stack([np.ones(len(rows)), x[:, used]])
            coefficients = model.loss.fit_leaf(design, y, weight, constants.bias[node], ridge)
            slopes[node][:, used] = coefficients[1:].T
            bias[node] += coefficients[0] - slopes[node] @ centroid
        return LeafFits(bias, slopes if model.linear else None)

    def row_losses(self, values: np.ndarray) -> np.ndarray:
        """(rows,): each row's weighted loss."""
        return self.weight * self.model.loss.value(values, self.y)

    def leaf_losses(self, values: np.ndarray) -> np.ndarray:
        """`row_losses` for the values of fitted leaves, for which the loss may have a shortcut."""
        if self.model.linear:
            return self.row_losses(values)
        return self.weight * self.model.loss.value_of_constants(values, self.y)
