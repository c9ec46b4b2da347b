"""Exact fits of leaves, given each row's leaf: means, class frequencies, least squares and logistic regression."""

from typing import NamedTuple

import numpy as np

from . import topology
from .selection import forward_selection, solve_sparse

_MIN_RIDGE = 1e-10  # relative to a node's sums of squares: settles collinear columns, and leaves with few rows
_MIN_LOGISTIC_RIDGE = 0.1  # a separable leaf has no finite fit without one
_SMOOTHING = 0.1  # rows, spread evenly over the classes, so that no probability is 0


class LeafModel(NamedTuple):
    linear: bool
    classify: bool
    max_features: int | None = None


class Fits(NamedTuple):
    """Values, or for a classifier logits."""

    bias: np.ndarray  # (nodes, outputs)
    weight: np.ndarray | None  # (nodes, outputs, features)

    def take(self, nodes: np.ndarray | slice) -> "Fits":
        return Fits(self.bias[nodes], None if self.weight is None else self.weight[nodes])

    def __call__(self, x: np.ndarray, node: np.ndarray) -> np.ndarray:
        """The output of each row's `node`."""
        from .kernels import hard

        values = self.bias.take(node, axis=0)
        if self.weight is not None:
            hard.add_linear_terms(x, node, self.weight, values)
        return values


def fit_separately(
    model: LeafModel, n_leaves: int, leaf: np.ndarray, x: np.ndarray, y: np.ndarray, weight: np.ndarray
) -> Fits:
    """Each leaf by itself, so that losses add up over subtrees. `x` is standardised; a classifier's `y` holds
    probabilities."""
    sums = fit_sums(model, n_leaves, leaf, x, y, weight)
    zeros = np.zeros((n_leaves, y.shape[1])), np.zeros((n_leaves, sums.shape[1] - 1, y.shape[1]))
    fits = _finish(model, sums, *_ridge(sums, *zeros, 0.0, model.max_features))
    if model.linear and model.classify:
        order = np.argsort(leaf, kind="stable")
        rows = np.split(order, np.searchsorted(leaf[order], np.arange(1, n_leaves)))
        return _logistic_fits(fits.bias, rows, x, y, weight, 0.0, model.max_features)
    return fits


def fit_toward_parents(
    model: LeafModel,
    children: np.ndarray,
    leaf: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray,
    shrinkage: float,
) -> Fits:
    """As `fit_nodes`, from the rows, and with the logistic slopes that no sums can give."""
    fits = fit_nodes(model, children, fit_sums(model, len(children) + 1, leaf, x, y, weight), shrinkage)
    if model.linear and model.classify:
        rows = topology.rows_by_node(children, leaf)
        return _logistic_fits(fits.bias, rows, x, y, weight, shrinkage, model.max_features)
    return fits


def fit_nodes(model: LeafModel, children: np.ndarray, leaf_sums: np.ndarray, shrinkage: float) -> Fits:
    """Every node, from the root down, pulled toward its parent with the weight of `shrinkage` rows.

    A node without rows so takes the fit of its nearest ancestor that has some.
    """
    sums = topology.sum_up(children, leaf_sums)
    n_outputs = sums.shape[2] - sums.shape[1]
    width = sums.shape[1] - 1
    bias, slopes = np.zeros((len(sums), n_outputs)), np.zeros((len(sums), width, n_outputs))
    bias[0] = sums[0, 0, width + 1 :] / max(sums[0, 0, 0], 1e-300)
    root = np.zeros(1, np.int64)
    for nodes, parents in [(root, root), *((children[s].ravel(), s.repeat(2)) for s in topology.levels(children))]:
        bias[nodes], slopes[nodes] = _ridge(sums[nodes], bias[parents], slopes[parents], shrinkage, model.max_features)
    return _finish(model, sums, bias, slopes)


def fit_sums(
    model: LeafModel, n_leaves: int, leaf: np.ndarray, x: np.ndarray, y: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    from .kernels.sums import leaf_sums

    return leaf_sums(x, x.shape[1] if model.linear and not model.classify else 0, y, weight, leaf, n_leaves)


def center_sums(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From each node's Σ weight · [1, a]ᵀ [1, a, b]: its weight, the mean of [a, b], and the sums about that mean."""
    count = sums[:, :1, :1]
    mean = sums[:, :1, 1:] / np.maximum(count, 1e-300)
    return count, mean, sums[:, 1:, 1:] - sums[:, 1:, :1] * mean


def _ridge(
    sums: np.ndarray, bias: np.ndarray, slopes: np.ndarray, shrinkage: float, max_features: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Least squares from each node's Σ weight · [1, x]ᵀ [1, x, y], pulled toward the given fits."""
    width, (count, mean, centered) = sums.shape[1] - 1, center_sums(sums)
    centroid, level = mean[:, :, :width], mean[:, :, width:]
    prior = bias[:, None] + centroid @ slopes
    value = prior + (level - prior) * (count / np.maximum(count + shrinkage, 1e-300))
    if width:
        ridge = shrinkage + _MIN_RIDGE * (1e-6 + np.trace(sums, axis1=1, axis2=2)[:, None, None] / (width + 1))
        gram, cross = centered[:, :, :width] + ridge * np.eye(width), centered[:, :, width:] + ridge * slopes
        slopes = solve_sparse(gram, cross, max_features)
    return (value - centroid @ slopes)[:, 0], slopes


def _finish(model: LeafModel, sums: np.ndarray, bias: np.ndarray, slopes: np.ndarray) -> Fits:
    if not model.classify:
        return Fits(bias, np.ascontiguousarray(slopes.transpose(0, 2, 1)) if model.linear else None)
    count = sums[:, 0, :1] + 1
    return Fits(np.log((count * bias.clip(0) + _SMOOTHING / bias.shape[1]) / (count + _SMOOTHING)), None)


def _logistic_fits(
    logits: np.ndarray,
    node_rows: list[np.ndarray],
    x: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray,
    shrinkage: float,
    max_features: int | None,
) -> Fits:
    bias, slopes, ridge = logits.copy(), np.zeros((*logits.shape, x.shape[1])), max(shrinkage, _MIN_LOGISTIC_RIDGE)
    for node, rows in enumerate(node_rows):
        if np.count_nonzero(weight[rows] @ y[rows]) < 2:
            continue
        centroid = weight[rows] @ x[rows] / weight[rows].sum()
        centered, used = x[rows] - centroid, np.ones(x.shape[1], bool)
        if max_features is not None and max_features < x.shape[1]:
            weighted = centered.T * weight[rows]
            used = forward_selection((weighted @ centered)[None], (weighted @ y[rows])[None], max_features)[0] > 0
        step = _logistic(
            np.column_stack([np.ones(len(rows)), centered[:, used]]), y[rows], weight[rows], logits[node], ridge
        )
        slopes[node][:, used] = step[1:].T
        bias[node] += step[0] - slopes[node] @ centroid
    return Fits(bias, slopes)


def _logistic(design: np.ndarray, y: np.ndarray, weight: np.ndarray, prior: np.ndarray, ridge: float) -> np.ndarray:
    """The penalised coefficients of a multinomial logistic regression whose logits start from `prior`."""
    from scipy.optimize import minimize

    # L-BFGS works in the basis in which a bound on the Hessian is the identity.
    curvature, axes = np.linalg.eigh(design.T @ (design * weight[:, None]) / 4)
    basis = axes / np.sqrt(curvature.clip(0) + ridge)
    design, weighted_y = np.ascontiguousarray((design @ basis).T), np.ascontiguousarray(y.T * weight)

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        theta = flat.reshape(len(basis), -1)
        logits, step = theta.T @ design + prior[:, None], basis @ theta
        logits -= logits.max(axis=0)
        odds = np.exp(logits)
        norm = odds.sum(axis=0)
        loss = ridge / 2 * np.sum(step**2) + weight @ np.log(norm) - np.vdot(weighted_y, logits)
        return loss, (design @ (odds * (weight / norm) - weighted_y).T + ridge * basis.T @ step).ravel()

    found = minimize(objective, np.zeros(len(basis) * len(prior)), jac=True, method="L-BFGS-B", tol=1e-5)
    return basis @ found.x.reshape(len(basis), -1)
