"""Scaled rows, and the exact loss of a tree on them."""

from dataclasses import dataclass, replace

import numpy as np

from .. import checks
from ..leaves import Leaves, fit_leaves
from ..output_map import OutputMap
from .nodes import Split, Splits

LOG_SOFTMAX = OutputMap("log_softmax")


@dataclass(frozen=True)
class Problem:
    """Rows to fit, and how. The rows that reach a subtree are a smaller problem of the same kind."""

    x: np.ndarray
    y: np.ndarray  # (rows, outputs); for a classifier, probabilities
    weight: np.ndarray
    linear: bool
    classify: bool
    l1: float = 0.0

    def __len__(self) -> int:
        return len(self.x)

    @property
    def n_features(self) -> int:
        return self.x.shape[1]

    @property
    def sparse(self) -> bool:
        """Whether weights are meant to be zero in the user's own columns."""
        return self.l1 > 0

    def check_memory(self, depth: int) -> None:
        width, n_outputs = self.n_features * self.linear + 1, self.y.shape[1]
        per_leaf = 8 * (8 * self.n_features + 6 * width * (width + n_outputs))
        what = f"a fit of depth={depth} on {self.n_features:,} features"
        checks.fits_in_memory(what, min(2**depth, len(self)) * per_leaf + 32 * self.n_features**2)

    def subset(self, rows: np.ndarray) -> "Problem":
        return replace(self, x=self.x[rows], y=self.y[rows], weight=self.weight[rows])

    def sample(self, size: int, rng: np.random.Generator) -> "Problem":
        return self if len(self) <= size else self.subset(rng.choice(len(self), size, replace=False))

    def sides(self, split: Split) -> tuple["Problem", "Problem"]:
        right = self.x @ split.weight > split.threshold
        return self.subset(~right), self.subset(right)

    def fit_leaves(self, splits: Splits, leaf: np.ndarray, shrinkage: float | None = None) -> Leaves:
        return fit_leaves(splits.children, leaf, self.x, self.y, self.weight, self.linear, self.classify, shrinkage)

    def outputs(self, leaves: Leaves, leaf: np.ndarray) -> np.ndarray:
        """Each row's value or logits."""
        from ..kernels import hard

        values = leaves.bias.take(leaf, axis=0)
        if leaves.weight is not None:
            hard.add_linear_terms(self.x, leaf, leaves.weight, values)
        return values

    def row_losses(self, outputs: np.ndarray) -> np.ndarray:
        """Weighted squared error or cross-entropy."""
        if self.classify:
            return -self.weight * np.einsum("ik,ik->i", self.y, LOG_SOFTMAX(outputs))
        error = outputs - self.y
        return self.weight * np.einsum("ik,ik->i", error, error)

    def loss(self, splits: Splits) -> float:
        """The exact loss, summed over the rows: hard routing, and leaves fitted to it."""
        leaf = splits.route(self.x)
        return float(self.row_losses(self.outputs(self.fit_leaves(splits, leaf), leaf)).sum())
