"""Rare large targets, such as an insurer's largest claims, as outputs of their own.

They make up the mean, so they cannot be clipped. But their noise would drown all that the other rows show. So the tree
learns each target as two parts, which are standardised apart: what lies in the others' range, and the *excess*.
"""

from dataclasses import replace

import numpy as np

from ..trees.leaf_fits import LeafFits
from .data.problem import Problem
from .teacher.taught_rows import TaughtRows
from .units import ScaledTree

_USUAL_RANGE = (0.05, 0.95)  # quantiles
_LARGE = 50  # a large target lies so many usual ranges outside of that range


def excess_of(y: np.ndarray) -> np.ndarray:
    """(rows, outputs): how far each large target lies outside the range of the others; 0 for those."""
    low, high = np.quantile(y, _USUAL_RANGE, axis=0)
    margin = np.where(high > low, _LARGE * (high - low), np.inf)
    is_usual = (y >= low - margin) & (y <= high + margin)
    return y - y.clip(y.min(axis=0, where=is_usual, initial=np.inf), y.max(axis=0, where=is_usual, initial=-np.inf))


class TargetParts:
    """For squared error. `excess` is that of the real targets.

    The leaves of a tree that `is_small` belong where they save most loss, so its parts keep the targets' scale.

    Attributes:
        problem: the rows with the parts as their outputs: first what is usual, then each excess.
    """

    def __init__(self, real: Problem, excess: np.ndarray, is_small: bool) -> None:
        has_excess = excess.any(axis=0)
        self._excess = excess[:, has_excess]
        parts = np.hstack([real.y - excess, self._excess])
        self._center = np.average(parts, axis=0, weights=real.weight)
        spread = np.sqrt(np.average(np.square(parts - self._center), axis=0, weights=real.weight))
        self._scale = np.where(is_small | (spread == 0), 1.0, spread)
        self.problem = replace(real, y=(parts - self._center) / self._scale)
        outputs = np.eye(excess.shape[1])
        self._adding = np.vstack([outputs, outputs[has_excess]])  # (parts, outputs)

    def restored(self, tree: ScaledTree, taught: TaughtRows | None) -> ScaledTree:
        """A tree for the parts as one for their sums."""
        factors = self._credibility(tree)  # (leaves, parts)

        def summed(values: np.ndarray) -> np.ndarray:
            return (factors * (values * self._scale + self._center)) @ self._adding

        splits, (bias, slopes), bounds = tree
        if slopes is not None:
            slopes = self._adding.T @ ((factors * self._scale)[..., None] * slopes)
        return ScaledTree(splits, LeafFits(summed(bias), slopes), None if bounds is None else summed(bounds))

    def _credibility(self, tree: ScaledTree) -> np.ndarray:
        """(leaves, parts): 1, but for an excess the ratio of what a leaf's real rows have to what it predicts for them.

        A small error in the excess is large beside a usual target, and this takes it out of a leaf with no large one.
        Both sums start at one large target, so a leaf with few rows keeps what it was taught.
        """
        rows = self.problem
        leaf = tree.splits.route(rows.x)
        predicted = rows.values(tree.leaves, leaf) * self._scale + self._center
        factors = np.ones_like(tree.leaves.bias)
        for part, excess in enumerate(self._excess.T, start=self._adding.shape[1]):
            one_large = np.abs(excess[excess != 0]).mean()
            found = np.abs(np.bincount(leaf, rows.weight * excess, len(factors)))
            expected = np.abs(np.bincount(leaf, rows.weight * predicted[:, part], len(factors)))
            factors[:, part] = (found + one_large) / (expected + one_large)
        return factors
