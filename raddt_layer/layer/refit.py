"""Exact refits of a layer's leaves."""

import warnings
from typing import Any

import numpy as np

from .. import checks, losses, topology
from ..trees.column_statistics import moments
from ..trees.leaf_fits import LeafModel, fit_toward_parents, refine_on_rows
from .tree import HardObliqueTree, check_layer


def refit_leaves(tree: HardObliqueTree, x: Any, y: Any, sample_weight: Any = None, *, shrinkage: float = 0.0) -> None:
    """Fit the leaves of `tree` by squared error, or cross-entropy for a classifier, whatever loss it was trained with.

    Do not call it after a quantile, absolute or other loss of your own: it would replace that fit by means. It warns if
    the layer was trained, uncompiled, by `expected_loss(loss=...)`; a loss on the layer's output it cannot see.

    Each leaf is fitted, in place, to the rows that `eval()` sends to it. The splits stay as they are.
    Constant leaves get means, or smoothed class frequencies; linear ones penalised least squares, or penalised logistic
    regression. A leaf without rows takes the fit of its nearest ancestor that has some. If a pruned or parametrised
    tensor cannot take its new values, this raises ValueError and changes nothing.

    Args:
        x: (..., in_features).
        y: (..., out_features), or (...,) for one output. For classification, class indices or probabilities.
        sample_weight: (...,). Only the ratios matter.
        shrinkage: pulls each node's fit toward its parent's, with the weight of this many rows.
    """
    shrinkage = checks.positive("shrinkage", shrinkage, or_zero=True)
    check_layer(tree)
    inputs, leaf = tree._route_sample(x)
    batch_shape = checks.to_numpy("x", x).shape[:-1]

    def flat(name: str, value: Any) -> np.ndarray:
        array = checks.to_numpy(name, value)
        matches = array.shape[: len(batch_shape)] == batch_shape
        return array.reshape(len(inputs), *array.shape[len(batch_shape) :]) if matches else array

    target, n_classes = checks.targets(
        flat("y", y), len(inputs), losses.for_task(tree.task).has_classes, tree.out_features
    )
    target = target.astype(np.float64) if n_classes is None else checks.one_hot(target[:, 0], n_classes)
    weight = np.ones(len(inputs))
    if sample_weight is not None:
        weight *= checks.sample_weight(flat("sample_weight", sample_weight), len(inputs))
        if not weight.any():
            raise ValueError("sample_weight must be positive for some row, got only zero weights")
        weight /= weight.max()
        weight /= weight[weight > 0].mean()
    if tree._trained_with_custom_loss:
        fitted = "class frequencies (cross-entropy)" if tree.task == "classification" else "means (squared error)"
        warnings.warn(
            f"refit_leaves fits {fitted}, but this tree was trained with expected_loss(loss=...). "
            "To keep what that loss fitted, such as quantiles, do not call refit_leaves",
            stacklevel=2,
        )
    center, scale, _ = moments(lambda function: [function(inputs[weight > 0], weight[weight > 0])])
    from ..kernels.sums import leaf_sums

    model = LeafModel(losses.for_task(tree.task), tree.leaves == "linear")
    children = topology.heap(tree.depth)
    rows = (inputs - center) / scale
    sums = leaf_sums(rows, model.summed_features(tree.in_features), target, weight, leaf, len(children) + 1)
    nodes = fit_toward_parents(model, children, sums, shrinkage)
    if not model.fits_by_sums:
        nodes = refine_on_rows(model, nodes, topology.rows_by_node(children, leaf), rows, target, weight, shrinkage)
    bias, slopes = nodes.take(slice(len(children), None))
    if slopes is None:
        tree._assign(leaf_bias=bias)
    else:
        tree._assign(leaf_bias=bias - (slopes / scale) @ center, leaf_weight=slopes / scale)
