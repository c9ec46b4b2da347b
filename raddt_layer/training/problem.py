"""Scaled rows, and the exact loss of a tree on them."""

from dataclasses import dataclass, replace

import numpy as np

from .. import checks, topology
from ..leaf_fits import Fits, LeafModel, fit_separately, fit_toward_parents
from ..output_map import OutputMap
from .nodes import Split, Splits

LOG_SOFTMAX = OutputMap("log_softmax")


@dataclass(frozen=True)
class Problem:
    """Rows to fit, and how. The rows that reach a subtree are a smaller problem of the same kind."""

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

    def check_memory(self, depth: int) -> None:
        width = self.n_features * (self.model.linear or self.split_features is not None) + 1
        per_leaf = 8 * (8 * self.n_features + 6 * width * (width + self.y.shape[1]))
        what = f"a fit of depth={depth} on {self.n_features:,} features"
        checks.fits_in_memory(what, min(2**depth, len(self)) * per_leaf + 32 * self.n_features**2)

    def subset(self, rows: np.ndarray) -> "Problem":
        return replace(self, x=self.x[rows], y=self.y[rows], weight=self.weight[rows])

    def sample(self, size: int, rng: np.random.Generator) -> "Problem":
        return self if len(self) <= size else self.subset(rng.choice(len(self), size, replace=False))

    def sides(self, split: Split) -> tuple["Problem", "Problem"]:
        right = self.x @ split.weight > split.threshold
        return self.subset(np.flatnonzero(~right)), self.subset(np.flatnonzero(right))

    def fit_leaves(self, splits: Splits, leaf: np.ndarray) -> Fits:
        return fit_separately(self.model, len(splits.children) + 1, leaf, self.x, self.y, self.weight)

    def fit_nodes(self, splits: Splits, leaf: np.ndarray, shrinkage: float) -> Fits:
        return fit_toward_parents(self.model, splits.children, leaf, self.x, self.y, self.weight, shrinkage)

    def row_losses(self, outputs: np.ndarray) -> np.ndarray:
        """Weighted squared error, or cross-entropy of logits."""
        if self.model.classify:
            return -self.weight * np.einsum("ik,ik->i", self.y, LOG_SOFTMAX(outputs))
        error = outputs - self.y
        return self.weight * np.einsum("ik,ik->i", error, error)

    def loss(self, splits: Splits) -> float:
        """The exact loss, summed over the rows: hard routing, and leaves fitted to it."""
        leaf = splits.route(self.x)
        fits = self.fit_leaves(splits, leaf)
        if self.model.classify and not self.model.linear:  # the logits are log-probabilities already
            return -float(self.weight @ np.einsum("ik,ik->i", self.y, fits(self.x, leaf)))
        return float(self.row_losses(fits(self.x, leaf)).sum())

    def entropy(self) -> float:
        """The part of the summed loss that no tree can remove, which soft class labels have."""
        return -float(self.weight @ (self.y * np.log(self.y + 1e-300)).sum(axis=1)) if self.model.classify else 0.0

    def node_losses(self, splits: Splits, nodes: Fits) -> np.ndarray:
        """For each node, the summed loss of its rows if it were a leaf."""
        parents, node = topology.parents(splits.children), splits.route(self.x) + len(splits.children)
        losses = np.zeros(len(parents))
        while (node >= 0).any():
            losses += np.bincount(node + 1, self.row_losses(nodes(self.x, node)), len(losses) + 1)[1:]
            node = np.where(node >= 0, parents[node], -1)
        return losses
