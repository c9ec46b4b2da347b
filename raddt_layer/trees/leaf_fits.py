"""Exact fits of leaves, given each row's leaf.

They follow from each leaf's *sums*, Σ weight · [1, x]ᵀ [1, x, y] over its rows, which `Problem.leaf_sums` takes. Where
the loss has no such fit, the sums hold no features and give constants, and `Problem.refined` goes on from those.
"""

from typing import NamedTuple

import numpy as np

from .. import topology
from ..losses import Loss
from .selection import solve_sparse, solve_within

_MIN_RIDGE = 1e-10  # relative to a node's sums of squares: settles collinear columns, and leaves with few rows
TINY = 1e-300  # in place of a divisor of 0


class LeafModel(NamedTuple):
    """What a leaf holds, and what it is fitted to minimise."""

    loss: Loss
    linear: bool
    max_features: int | None = None  # the most columns that a linear leaf may use
    columns: np.ndarray | None = None  # (features,) as for `select_columns`, if some features are one column

    @property
    def fits_by_sums(self) -> bool:
        return self.loss.fits_by_sums(self.linear)


class LeafFits(NamedTuple):
    """The raw values of leaves, or of all nodes as if they were leaves."""

    bias: np.ndarray  # (nodes, outputs)
    weight: np.ndarray | None  # (nodes, outputs, features); None for constant leaves

    def take(self, nodes: np.ndarray | slice) -> "LeafFits":
        return LeafFits(self.bias[nodes], None if self.weight is None else self.weight[nodes])


def fit_separately(model: LeafModel, sums: np.ndarray) -> LeafFits:
    """Each leaf by itself, so that losses add up over subtrees."""
    return _as_values(model, sums, *_ridge(sums, *_zero_fits(sums), 0.0, model))


def fit_toward_parents(
    model: LeafModel, children: np.ndarray, leaf_sums: np.ndarray, shrinkage: float, allowed: np.ndarray | None = None
) -> LeafFits:
    """Every node, from the root down, pulled toward its parent with the weight of `shrinkage` rows.

    A node without rows so takes the fit of its nearest ancestor that has some. `allowed` (leaves, features) holds each
    leaf to the marked features, in place of the model's limit on their number.
    """
    sums = topology.sum_up(children, leaf_sums)
    bias, slopes = _zero_fits(sums)
    bias[0] = sums[0, 0, sums.shape[1] :] / max(sums[0, 0, 0], TINY)  # the root is pulled toward the mean target
    root = np.zeros(1, np.int64)
    generations = [(root, root)]
    generations += [(children[splits].ravel(), splits.repeat(2)) for splits in topology.levels(children)]
    if allowed is not None:
        allowed = np.concatenate([np.ones_like(allowed[1:]), allowed])  # the splits, then the leaves
    for nodes, parents in generations:
        features = model if allowed is None else allowed[nodes]
        bias[nodes], slopes[nodes] = _ridge(sums[nodes], bias[parents], slopes[parents], shrinkage, features)
    return _as_values(model, sums, bias, slopes)


def center_sums(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From each node's Σ weight · [1, a]ᵀ [1, a, b]: its weight, the mean of [a, b], and the sums about that mean."""
    mass = sums[:, :1, :1]
    mean = sums[:, :1, 1:] / np.maximum(mass, TINY)
    return mass, mean, sums[:, 1:, 1:] - sums[:, 1:, :1] * mean


def _zero_fits(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A bias (nodes, outputs) and slopes (nodes, summed features, outputs)."""
    n_nodes, width, n_columns = sums.shape
    return np.zeros((n_nodes, n_columns - width)), np.zeros((n_nodes, width - 1, n_columns - width))


def _ridge(
    sums: np.ndarray, bias: np.ndarray, slopes: np.ndarray, shrinkage: float, features: np.ndarray | LeafModel
) -> tuple[np.ndarray, np.ndarray]:
    """Least squares from each node's sums, pulled toward the given bias and slopes.

    `features` is a model with its limit, or a mask (nodes, features) of those that each node may use.
    """
    n_features = sums.shape[1] - 1
    mass, mean, centered = center_sums(sums)
    centroid = mean[:, :, :n_features]
    mean_target = mean[:, :, n_features:]
    prior = bias[:, None] + centroid @ slopes
    at_centroid = prior + (mean_target - prior) * (mass / np.maximum(mass + shrinkage, TINY))
    if n_features:
        mean_square = np.trace(sums, axis1=1, axis2=2)[:, None, None] / (n_features + 1)
        ridge = shrinkage + _MIN_RIDGE * (1e-6 + mean_square)  # not 0 for a node without rows either
        gram = centered[:, :, :n_features] + ridge * np.eye(n_features)
        cross = centered[:, :, n_features:] + ridge * slopes
        if isinstance(features, np.ndarray):
            slopes = solve_within(gram, cross, features)
        else:
            slopes = solve_sparse(gram, cross, features.max_features, features.columns)
    return (at_centroid - centroid @ slopes)[:, 0], slopes


def _as_values(model: LeafModel, sums: np.ndarray, bias: np.ndarray, slopes: np.ndarray) -> LeafFits:
    """From least-squares fits of the target to the raw values that the loss takes."""
    if model.linear and model.fits_by_sums:
        return LeafFits(bias, np.ascontiguousarray(slopes.transpose(0, 2, 1)))
    return LeafFits(model.loss.best_constant(bias, sums[:, 0, :1]), None)
