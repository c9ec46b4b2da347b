"""Exact refits of a layer's leaves."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import checks, losses, topology
from ...losses import Loss
from ...trees.column_statistics import moments
from ...trees.leaf_fits import LeafFits, LeafModel, fit_toward_parents, refine_on_rows
from ...trees.leaf_meaning import other_than_means
from .. import batch
from ..leaves import Leaves, assign_leaves
from ..state import parameters
from ..tree import IGNORE_INDEX, HardObliqueTree
from .samples import check_layer, routed_rows

_LEAST_SHRINKAGE = 0.01  # rows. A leaf of one class has no finite logit without it
_PRIOR_ROWS = 256  # of a parent's, which stand for all of them
_MAX_STEPS = 200  # of L-BFGS


@torch.no_grad()
def refit_leaves(
    tree: HardObliqueTree,
    x: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    shrinkage: float = 0.0,
) -> None:
    """Fit each leaf of `tree`, in place, to the rows that `eval()` sends to it. The splits stay as they are.

    Without a `loss`, constant leaves get means, or smoothed class frequencies. Linear ones get penalised least squares,
    or penalised logistic regression. A leaf without rows takes the fit of its nearest ancestor that has some. The
    leaves of a sparsified tree are fitted within their features.

    Args:
        tree: the layer itself, not a model around it.
        x: the tree's own input on the training rows, (..., in_features).
        y: (..., out_features), or (...,) for one output. For classification, class indices, of which -100
            is ignored, or probabilities. With a `loss`, any target that it takes.
        sample_weight: a weight for each row, (...,). Only the ratios matter.
        loss: the one that the tree was trained with, if that is not squared error or, for a classifier, cross-entropy.
            It is called as in `expected_loss`: `partial(F.binary_cross_entropy_with_logits, reduction="none")`.
        shrinkage: pulls each leaf's fit toward its parent's, with the weight of this many rows.

    Raises:
        ValueError: if no `loss` is given, and the tree was trained by `expected_loss(loss=...)`, or its outputs plainly
            are logits, logarithms or quantiles of `y`. Or if a pruned or parametrised tensor cannot take its new
            values. Nothing is changed then.
    """
    shrinkage = checks.positive("shrinkage", shrinkage, or_zero=True)
    check_layer(tree, HardObliqueTree)
    if not (loss is None or callable(loss)):
        raise TypeError(f"loss must be None or a function of the outputs and the targets, got {loss!r}")
    inputs, leaf = routed_rows(tree, x)
    batch_shape = checks.to_numpy("x", x).shape[:-1]
    y = _flat("y", y, batch_shape)
    weight = np.ones(len(inputs))
    if sample_weight is not None:
        weight *= checks.sample_weight(_flat("sample_weight", sample_weight, batch_shape), len(inputs))
    own_loss = losses.for_task(tree.task)
    if own_loss.has_classes and y.shape == weight.shape:
        weight[y == IGNORE_INDEX] = 0
        y = np.where(y == IGNORE_INDEX, 0, y)
    weight = _relative(weight)

    # The penalties are meant for standardised rows, and a layer's inputs need not be.
    center, scale, _ = moments(lambda function: [function(inputs[weight > 0], weight[weight > 0])])
    rows = (inputs - center) / scale
    bias, slopes = (None if part is None else checks.floats("leaves", part) for part in Leaves.of(tree)[:2])
    assert bias is not None
    present = LeafFits(bias, None) if slopes is None else LeafFits(bias + slopes @ center, slopes * scale)
    if loss is None:
        target = _targets(y, len(rows), own_loss, tree.out_features)
        fitted = _fit_by_own_loss(tree, rows, leaf, target, weight, shrinkage)
        _check_meaning(tree, _values(present, rows, leaf), _values(fitted, rows, leaf), target, leaf, weight)
    else:
        fitted = _fit_by_descent(tree, loss, present, rows, leaf, y, weight, shrinkage)
    bias, slopes = fitted
    if slopes is not None:
        slopes = slopes / scale
        bias = bias - slopes @ center
    assign_leaves(tree, bias, slopes)


def _values(leaves: LeafFits, x: np.ndarray, leaf: np.ndarray) -> np.ndarray:
    from ...kernels.hard import add_linear_terms

    values = leaves.bias[leaf].astype(np.float64)
    if leaves.weight is not None:
        add_linear_terms(np.ascontiguousarray(x), leaf, np.ascontiguousarray(leaves.weight, np.float64), values)
    return values


def _check_meaning(
    tree: HardObliqueTree, values: np.ndarray, means: np.ndarray, y: np.ndarray, leaf: np.ndarray, weight: np.ndarray
) -> None:
    """Refuse to put means in the place of what another loss has fitted."""
    has_classes = losses.for_task(tree.task).has_classes
    if tree.trained_with_custom_loss:
        cause = "this tree was trained with expected_loss(loss=...)"
    elif not has_classes and (meaning := other_than_means(values, means, y, leaf, weight)):
        cause = f"this tree's outputs are {meaning} of y"
    else:
        return
    fitted, function = ("class frequencies", "cross_entropy") if has_classes else ("means", "mse_loss")
    raise ValueError(
        f"refit_leaves fits {fitted} with loss=None, but {cause}: pass the loss that it was trained with, or "
        f"loss=partial(F.{function}, reduction='none') if you do want {fitted}"
    )


def _fit_by_own_loss(
    tree: HardObliqueTree, x: np.ndarray, leaf: np.ndarray, y: np.ndarray, weight: np.ndarray, shrinkage: float
) -> LeafFits:
    from ...kernels.fitting.sums import leaf_sums

    model = LeafModel(losses.for_task(tree.task), linear=tree.leaf_weight is not None)
    allowed = parameters.allowed_features(tree, "leaf_weight")
    children = tree.nodes.children
    sums = leaf_sums(x, model.summed_features(x.shape[1]), y, weight, leaf, len(children) + 1)
    nodes = fit_toward_parents(model, children, sums, shrinkage, allowed)
    leaves = nodes.take(slice(len(children), None))
    if model.fits_by_sums:
        return leaves
    leaf_rows = topology.rows_by_node(children, leaf)[len(children) :]
    return refine_on_rows(model, leaves, leaf_rows, x, y, weight, shrinkage, allowed)


def _fit_by_descent(
    tree: HardObliqueTree,
    loss: Callable[[Tensor, Tensor], Tensor],
    present: LeafFits,
    x: np.ndarray,
    leaf: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray,
    shrinkage: float,
) -> LeafFits:
    """Each leaf descends from its `present` fit. Its parent's rows join its own, with the weight of `shrinkage`."""
    if y.shape[:1] != weight.shape:
        raise ValueError(f"y must have a target for each of the {len(weight)} rows of x, got shape {y.shape}")
    own_loss = losses.for_task(tree.task)
    like = tree.softmin_alpha
    is_labels = y.dtype.kind in "iu" and (own_loss.has_classes or (y.ndim == 1 and tree.out_features > 1))
    target = torch.tensor(y.copy(), dtype=torch.int64 if is_labels else like.dtype, device=like.device)
    target = batch.for_custom_loss(target, torch.Size(weight.shape), tree.out_features, own_loss, None)
    design = np.ones((len(x), 1)) if present.weight is None else np.column_stack([np.ones(len(x)), x])
    fits = present.bias[..., None] if present.weight is None else np.dstack([present.bias, present.weight])
    fits = fits.astype(np.float64)
    allowed = parameters.allowed_features(tree, "leaf_weight")

    def row_losses(values: Tensor, rows: np.ndarray) -> Tensor:
        return batch.per_leaf(loss)(own_loss.tensor_link(values).unsqueeze(1), target[rows])[:, 0]

    children = tree.nodes.children
    parents = topology.parents(children).clip(0)
    node_rows = [rows[weight[rows] > 0] for rows in topology.rows_by_node(children, leaf)]
    for index, fit in enumerate(fits):
        node = len(children) + index
        while len(node_rows[node]) == 0:
            node = parents[node]
        own, prior = node_rows[node], node_rows[parents[node]]
        prior = prior[:: math.ceil(len(prior) / _PRIOR_ROWS)]
        rows = np.concatenate([own, prior])
        shares = np.concatenate([weight[own], weight[prior] * max(shrinkage, _LEAST_SHRINKAGE) / weight[prior].sum()])
        used = slice(None) if allowed is None else np.append(True, allowed[index])
        fit[:, used] = _descend(fit[:, used], design[rows][:, used], rows, shares / shares.sum(), row_losses, like)
    return LeafFits(fits[..., 0], None if present.weight is None else fits[..., 1:])


def _descend(
    start: np.ndarray,
    design: np.ndarray,
    rows: np.ndarray,
    shares: np.ndarray,
    row_losses: Callable[[Tensor, np.ndarray], Tensor],
    like: Tensor,
) -> np.ndarray:
    """The coefficients (outputs, columns) of least loss, by L-BFGS. The loss runs on the device and dtype of `like`."""
    from scipy.optimize import minimize

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.enable_grad():
            values = like.new_tensor(design @ flat.reshape(start.shape).T).requires_grad_()
            each = row_losses(values, rows)
            (slope,) = torch.autograd.grad(each.sum(), values)
        return shares @ each.numpy(force=True), ((slope.numpy(force=True).T * shares) @ design).ravel()

    first, _ = objective(start.ravel())
    if not math.isfinite(first):
        raise ValueError(f"loss must be finite on the tree's outputs and y, got {first}")
    found = minimize(objective, start.ravel(), jac=True, method="L-BFGS-B", tol=1e-12, options={"maxiter": _MAX_STEPS})
    return found.x.reshape(start.shape) if found.fun <= first else start


def _flat(name: str, value: Any, batch_shape: tuple[int, ...]) -> np.ndarray:
    """With the batch's axes joined into one. An array of another shape is left for the checks to name."""
    array = checks.to_numpy(name, value)
    if array.shape[: len(batch_shape)] != batch_shape:
        return array
    return array.reshape(math.prod(batch_shape), *array.shape[len(batch_shape) :])


def _targets(y: np.ndarray, n_rows: int, loss: Loss, n_outputs: int) -> np.ndarray:
    target, n_classes = checks.targets(y, n_rows, loss.has_classes, n_outputs)
    return target.astype(np.float64) if n_classes is None else checks.one_hot(target[:, 0], n_classes)


def _relative(weight: np.ndarray) -> np.ndarray:
    """Scaled so that the rows that count have a mean weight of 1, which `shrinkage` is measured in."""
    if not weight.any():
        raise ValueError("sample_weight must be positive for some row that is not ignored, got only zero weights")
    weight /= weight.max()  # so that the mean does not overflow
    return weight / weight[weight > 0].mean()
