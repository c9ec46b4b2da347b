"""Exact refits of a layer's leaves."""

import math
import warnings
from typing import Any

import numpy as np

from .. import checks, losses, topology
from ..losses import Loss
from ..trees.column_statistics import moments
from ..trees.leaf_fits import LeafFits, LeafModel, fit_toward_parents, refine_on_rows
from . import parameters
from .leaves import assign_leaves
from .router import route_sample
from .tree import IGNORE_INDEX, HardObliqueTree, check_layer, trained_with_custom_loss


def refit_leaves(tree: HardObliqueTree, x: Any, y: Any, sample_weight: Any = None, *, shrinkage: float = 0.0) -> None:
    """Fit the leaves of `tree` by squared error, or cross-entropy for a classifier, whatever loss it was trained with.

    Do not call it after a quantile, absolute or other loss of your own, or on logits: it would replace that fit by
    means. It warns if this layer object was trained by `expected_loss(loss=...)`. It cannot see that under
    `torch.compile`, nor a loss on the layer's output, nor how a loaded `state_dict` was trained.

    Each leaf is fitted, in place, to the rows that `eval()` sends to it. The splits stay as they are. Constant leaves
    get means, or smoothed class frequencies. Linear ones get penalised least squares, or penalised logistic regression.
    A leaf without rows takes the fit of its nearest ancestor that has some. The leaves of a sparsified tree are fitted
    within their features.

    Args:
        tree: the layer itself, not a model around it.
        x: the tree's own input on the training rows, (..., in_features).
        y: (..., out_features), or (...,) for one output. For classification, class indices, of which -100
            is ignored, or probabilities.
        sample_weight: a weight for each row, (...,). Only the ratios matter.
        shrinkage: pulls each node's fit toward its parent's, with the weight of this many rows.

    Raises:
        ValueError: if a pruned or parametrised tensor cannot take its new values. Nothing is changed then.
    """
    shrinkage = checks.positive("shrinkage", shrinkage, or_zero=True)
    check_layer(tree)
    model = LeafModel(losses.for_task(tree.task), linear=tree.leaf_weight is not None)
    inputs, leaf = route_sample(tree, x)
    batch_shape = checks.to_numpy("x", x).shape[:-1]
    y = _flat("y", y, batch_shape)
    weight = np.ones(len(inputs))
    if sample_weight is not None:
        weight *= checks.sample_weight(_flat("sample_weight", sample_weight, batch_shape), len(inputs))
    if model.loss.has_classes and y.shape == weight.shape:
        weight[y == IGNORE_INDEX] = 0
        y = np.where(y == IGNORE_INDEX, 0, y)
    target = _targets(y, len(inputs), model.loss, tree.out_features)
    weight = _relative(weight)
    if trained_with_custom_loss(tree):
        fitted = "class frequencies (cross-entropy)" if model.loss.has_classes else "means (squared error)"
        warnings.warn(
            f"refit_leaves fits {fitted}, but this tree was trained with expected_loss(loss=...). "
            "To keep what that loss fitted, such as quantiles, do not call refit_leaves",
            stacklevel=2,
        )

    # The penalties are meant for standardised rows, and a layer's inputs need not be.
    center, scale, _ = moments(lambda function: [function(inputs[weight > 0], weight[weight > 0])])
    allowed = parameters.allowed_features(tree, "leaf_weight")
    standardized = (inputs - center) / scale
    bias, slopes = _fitted_leaves(model, tree.depth, leaf, standardized, target, weight, shrinkage, allowed)
    if slopes is not None:
        slopes = slopes / scale
        bias = bias - slopes @ center
    assign_leaves(tree, bias, slopes)


def _fitted_leaves(
    model: LeafModel,
    depth: int,
    leaf: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray,
    shrinkage: float,
    allowed: np.ndarray | None,
) -> LeafFits:
    from ..kernels.sums import leaf_sums

    children = topology.heap(depth)
    sums = leaf_sums(x, model.summed_features(x.shape[1]), y, weight, leaf, 2**depth)
    nodes = fit_toward_parents(model, children, sums, shrinkage, allowed)
    leaves = nodes.take(slice(len(children), None))
    if model.fits_by_sums:
        return leaves
    leaf_rows = topology.rows_by_node(children, leaf)[len(children) :]
    return refine_on_rows(model, leaves, leaf_rows, x, y, weight, shrinkage, allowed)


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
