"""A problem's rows by column, with a category as one code; and the leaves that the limited search fits to them.

Throughout this folder `rows` are indices into a `ColumnTable`.
"""

from typing import NamedTuple

import numpy as np

from ...trees.leaf_fits import LeafModel, center_sums
from ...trees.selection import solve_sparse
from ..data.categories import Categories
from ..data.problem import Problem

_MAX_LEAF_LEVELS = 32  # while splits are sought, a linear leaf sees only the commonest levels
_RIDGE = 1e-6  # relative to the weight of a leaf's rows: settles collinear columns, and leaves with few rows


class Leaf(NamedTuple):
    bias: np.ndarray  # (outputs,)
    slopes: np.ndarray | None  # (regressors, outputs)
    loss: float  # summed over the rows to which it was fitted


class ColumnTable:
    """Rows that are equal in all features and targets are merged into one, with the sum of their weights.

    Linear leaves are fitted by least squares here, even to class probabilities: a logistic fit of every candidate
    would take too long.

    Attributes:
        features: for each column, its features in the problem. The numeric columns come first.
        values: (numeric columns, rows).
        ranks: the same as ranks, on which histograms have even bins.
        codes: by categorical column, each row's level, counted within the column; one past the last if it has none.
        regressors: (rows, regressors), what a linear leaf may use; None for constant leaves.
    """

    def __init__(self, problem: Problem) -> None:
        self.categories = problem.categories or Categories.numeric(problem.n_features)
        self.limit = problem.split_features or problem.n_features
        problem = _without_copies(problem)
        self.problem = problem
        self.y = problem.y
        self.weight = problem.weight

        numeric = np.flatnonzero(~self.categories.is_level)
        groups = self.categories.groups()
        self.features = [*numeric[:, None], *groups]
        self.values = np.ascontiguousarray(problem.x[:, numeric].T)
        self.ranks = np.empty_like(self.values)
        for column, values in enumerate(self.values):
            self.ranks[column] = _ranks(values)
        self.codes = {column: _codes(problem.x[:, group]) for column, group in enumerate(groups, start=len(numeric))}

        self.model: LeafModel = problem.model
        self.regressors: np.ndarray | None = None
        if problem.model.linear:
            levels = np.flatnonzero(self.categories.is_level)
            commonest = levels[np.argsort(-self.categories.center[levels], kind="stable")[:_MAX_LEAF_LEVELS]]
            used = np.union1d(numeric, commonest)
            self.regressors = problem.x.take(used, axis=1)
            self.model = problem.narrowed(used).model

    def __len__(self) -> int:
        return len(self.y)

    @property
    def has_probabilities(self) -> bool:
        """Whether leaves are scored by cross-entropy."""
        return self.model.loss.has_classes and not self.model.linear

    def n_codes(self, column: int) -> int:
        return len(self.features[column]) + 1

    def fit_leaf(self, rows: np.ndarray) -> Leaf:
        weight = self.weight[rows]
        y = self.y.take(rows, axis=0)
        mass = weight.sum()
        mean = weight @ y / mass
        if self.has_probabilities:
            bias = self.model.loss.best_constant(mean[None], np.full((1, 1), mass))[0]
            return Leaf(bias, None, float(-mass * mean @ bias))
        y -= mean
        variation = float(weight @ np.einsum("ik,ik->i", y, y))
        if self.regressors is None:
            return Leaf(mean, None, variation)
        x = self.regressors.take(rows, axis=0)
        center = weight @ x / mass
        x -= center
        weighted = x.T * weight
        slopes, explained = self._solve(mass, (weighted @ x)[None], (weighted @ y)[None])
        return Leaf(mean - center @ slopes[0], slopes[0], max(variation - float(explained[0]), 0.0))

    def explained_by_lines(self, sums: np.ndarray) -> np.ndarray:
        """From the sums of `kernels.sums`, (leaves,): how much less squared error a linear leaf has than 0 would."""
        n_regressors = sums.shape[1] - 1
        mass, mean, centered = center_sums(sums)
        _, by_slopes = self._solve(mass, centered[:, :, :n_regressors], centered[:, :, n_regressors:])
        return by_slopes + (mass * mean[:, :, n_regressors:] ** 2).sum(axis=(1, 2))

    def residuals(self, leaf: Leaf, rows: np.ndarray) -> np.ndarray:
        residuals = self.y.take(rows, axis=0) - leaf.bias
        if self.regressors is not None:
            residuals -= self.regressors.take(rows, axis=0) @ leaf.slopes
        return residuals

    def losses(self, leaf: Leaf, rows: np.ndarray) -> np.ndarray:
        """(rows,): each row's loss in this leaf, without its weight."""
        if self.has_probabilities:
            return self.y.take(rows, axis=0) @ -leaf.bias
        residuals = self.residuals(leaf, rows)
        return np.einsum("ik,ik->i", residuals, residuals)

    def _solve(self, mass: np.ndarray, gram: np.ndarray, cross: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each leaf's slopes within the limit, and the squared error that they save."""
        gram = gram + _RIDGE * (mass + _RIDGE) * np.eye(gram.shape[1])
        slopes = solve_sparse(gram, cross, self.model.max_features, self.model.columns)
        return slopes, (slopes * cross).sum(axis=(1, 2))


def _ranks(values: np.ndarray) -> np.ndarray:
    """Values that differ by a rounding error share a rank, so that no threshold falls between them."""
    from ...kernels.fitting.cuts import MIN_GAP

    order = np.argsort(values)
    ranks = np.zeros(len(values))
    ranks[order[1:]] = np.cumsum(np.diff(values[order]) > MIN_GAP)
    return ranks


def _codes(levels: np.ndarray) -> np.ndarray:
    """From standardised one-hot features, (rows, levels)."""
    is_on = levels > 0
    return np.where(is_on.any(axis=1), is_on.argmax(axis=1), levels.shape[1])


def _without_copies(problem: Problem) -> Problem:
    """A table of categories may have many rows, but few different ones. They are told apart by a random projection."""
    rng = np.random.default_rng(0)
    keys = sum(np.einsum("ij,j->i", part, rng.normal(size=part.shape[1])) for part in (problem.x, problem.y))
    _, first, copy_of = np.unique(keys, return_index=True, return_inverse=True)
    if len(first) == len(problem):
        return problem
    merged = problem.subset(first)
    merged.weight[:] = np.bincount(copy_of, problem.weight)
    return merged
