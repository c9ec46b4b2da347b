"""Exact fits of the leaves, given each row's leaf."""

from typing import Any, NamedTuple

import numpy as np

from . import checks, topology
from .tree import HardObliqueTree

_MIN_RIDGE = 1e-10  # per row, on standardised features: settles collinear columns, and leaves with few rows
_MIN_LOGISTIC_RIDGE = 0.1  # a separable leaf has no finite fit without one
_SMOOTHING = 0.1  # rows, spread evenly over the classes, so that no probability is 0


class Leaves(NamedTuple):
    """Values, or for a classifier logits."""

    bias: np.ndarray  # (leaves, outputs)
    weight: np.ndarray | None  # (leaves, outputs, features)


def refit_leaves(tree: HardObliqueTree, x: Any, y: Any, sample_weight: Any = None, *, shrinkage: float = 0.0) -> None:
    """Fit the leaves of `tree` to the rows that `eval()` sends to them, in place. The splits stay as they are.

    Constant leaves get means, or smoothed class frequencies; linear ones penalised least squares, or penalised logistic
    regression. A leaf without rows takes the fit of its nearest ancestor that has some.

    Args:
        x: (..., in_features).
        y: (..., out_features), or (...,) for one output. For classification, class indices or probabilities.
        sample_weight: (...,). Only the ratios matter.
        shrinkage: pulls each node's fit toward its parent's, with the weight of this many rows.
    """
    shrinkage = checks.positive("shrinkage", shrinkage, or_zero=True)
    inputs, leaf = tree._route_sample(x)
    batch_shape = checks.to_numpy("x", x).shape[:-1]

    def flat(name: str, value: Any) -> np.ndarray:
        array = checks.to_numpy(name, value)
        matches = array.shape[: len(batch_shape)] == batch_shape
        return array.reshape(len(inputs), *array.shape[len(batch_shape) :]) if matches else array

    target = checks.targets(flat("y", y), len(inputs), tree.task, tree.out_features)
    weight = checks.sample_weight(None if sample_weight is None else flat("sample_weight", sample_weight), len(inputs))
    center, scale = moments(inputs, weight)
    linear, classify = tree.leaves == "linear", tree.task == "classification"
    fit = fit_leaves(
        topology.heap(tree.depth), leaf, (inputs - center) / scale, target, weight, linear, classify, shrinkage
    )
    if fit.weight is None:
        tree._assign(leaf_bias=fit.bias)
    else:
        tree._assign(leaf_bias=fit.bias - (fit.weight / scale) @ center, leaf_weight=fit.weight / scale)


def moments(x: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's weighted mean and standard deviation. A column that is constant up to rounding gets the scale 1."""
    counted = x if weight.all() else x[weight > 0]
    share, origin = weight[weight > 0] / weight.sum(), counted[0]
    reach = np.abs(counted - origin).max(axis=0)
    varies = reach > 1e-14 * np.abs(origin)
    unit = (counted - origin) / np.where(varies, reach, 1)  # so that squares neither overflow nor vanish
    mean = share @ unit
    scale = np.sqrt(share @ (unit - mean) ** 2) * reach
    return origin + mean * reach * varies, np.where(varies & (scale > 0), scale, np.maximum(np.abs(origin), 1))


def fit_leaves(
    children: np.ndarray,
    leaf: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray,
    linear: bool,
    classify: bool,
    shrinkage: float | None,
) -> Leaves:
    """Fit standardised `x` to `y` (rows, outputs), which for a classifier holds probabilities.

    With `shrinkage=None` each leaf is fitted by itself, so that losses add up over subtrees; an empty leaf is then 0.
    """
    from .kernels.sums import leaf_sums

    n_splits, width = len(children), x.shape[1] if linear and not classify else 0
    sums = leaf_sums(x, width, y, weight, leaf, n_splits + 1)
    bias, slopes = np.zeros((len(sums), y.shape[1])), np.zeros((len(sums), width, y.shape[1]))
    if shrinkage is None:
        bias, slopes = _ridge(sums, bias, slopes, 0.0)
    else:
        bias, slopes = _toward_parents(children, topology.sum_up(children, sums), shrinkage)
    slopes = np.ascontiguousarray(slopes.transpose(0, 2, 1))
    if not classify:
        return Leaves(bias, slopes if linear else None)
    count = sums[:, 0, :1] + 1
    logits = np.log((count * bias.clip(0) + _SMOOTHING / y.shape[1]) / (count + _SMOOTHING))
    if not linear:
        return Leaves(logits, None)
    slopes = np.zeros((*logits.shape, x.shape[1]))
    for t, rows in enumerate(topology.rows_by_node(children, leaf)[n_splits:]):
        if np.count_nonzero(weight[rows] @ y[rows]) > 1:
            ridge = max(shrinkage or 0, _MIN_LOGISTIC_RIDGE)
            logits[t], slopes[t] = _logistic(x[rows], y[rows], weight[rows], logits[t], ridge)
    return Leaves(logits, slopes)


def _ridge(sums: np.ndarray, bias: np.ndarray, slopes: np.ndarray, shrinkage: float) -> tuple[np.ndarray, np.ndarray]:
    """Least squares from each node's Σ weight · [1, x]ᵀ [1, x, y], pulled toward the given fits."""
    width, count = sums.shape[1] - 1, sums[:, :1, :1]
    mean = sums[:, :1, 1:] / np.maximum(count, 1e-300)
    centroid, level = mean[:, :, :width], mean[:, :, width:]
    prior = bias[:, None] + centroid @ slopes
    value = prior + (level - prior) * (count / np.maximum(count + shrinkage, 1e-300))
    if width:
        centered = sums[:, 1:, 1:] - sums[:, 1:, :1] * mean
        ridge = shrinkage + _MIN_RIDGE * (1e-6 + np.trace(sums, axis1=1, axis2=2)[:, None, None] / (width + 1))
        slopes = np.linalg.solve(
            centered[:, :, :width] + ridge * np.eye(width), centered[:, :, width:] + ridge * slopes
        )
    return (value - centroid @ slopes)[:, 0], slopes


def _toward_parents(children: np.ndarray, sums: np.ndarray, shrinkage: float) -> tuple[np.ndarray, np.ndarray]:
    """Fit the nodes from the root down, each pulled toward its parent. Returns the leaves' fits."""
    width = sums.shape[1] - 1
    bias = np.zeros((len(sums), sums.shape[2] - width - 1))
    slopes = np.zeros((len(sums), width, bias.shape[1]))
    bias[:1], slopes[:1] = _ridge(sums[:1], sums[:1, 0, width + 1 :] / sums[0, 0, 0], slopes[:1], shrinkage)
    for splits in topology.levels(children):
        nodes, parents = children[splits].ravel(), splits.repeat(2)
        bias[nodes], slopes[nodes] = _ridge(sums[nodes], bias[parents], slopes[parents], shrinkage)
    return bias[len(children) :], slopes[len(children) :]


def _logistic(
    x: np.ndarray, y: np.ndarray, weight: np.ndarray, prior: np.ndarray, ridge: float
) -> tuple[np.ndarray, np.ndarray]:
    """Multinomial logistic regression, penalised toward the constant logits `prior` at the centroid."""
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    centroid = weight @ x / weight.sum()
    design = np.column_stack([np.ones(len(x)), x - centroid])
    # L-BFGS works in the basis in which a bound on the Hessian is the identity.
    curvature, axes = np.linalg.eigh(design.T @ (design * weight[:, None]) / 4)
    basis = axes / np.sqrt(curvature.clip(0) + ridge)
    design = design @ basis

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        theta = flat.reshape(len(basis), -1)
        log_p, step = log_softmax(design @ theta + prior, axis=1), basis @ theta
        loss = ridge / 2 * np.sum(step**2) - weight @ np.sum(y * log_p, axis=1)
        return loss, (design.T @ ((np.exp(log_p) - y) * weight[:, None]) + ridge * basis.T @ step).ravel()

    found = minimize(objective, np.zeros(len(basis) * len(prior)), jac=True, method="L-BFGS-B", tol=1e-6)
    step = basis @ found.x.reshape(len(basis), -1)
    return prior + step[0] - centroid @ step[1:], step[1:].T
