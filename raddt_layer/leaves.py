"""Exact refits of a layer's leaves."""

from typing import Any

import numpy as np

from . import checks, topology
from .leaf_fits import LeafModel, fit_toward_parents
from .scaling import moments
from .tree import HardObliqueTree, check_layer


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
    check_layer(tree)
    inputs, leaf = tree._route_sample(x)
    batch_shape = checks.to_numpy("x", x).shape[:-1]

    def flat(name: str, value: Any) -> np.ndarray:
        array = checks.to_numpy(name, value)
        matches = array.shape[: len(batch_shape)] == batch_shape
        return array.reshape(len(inputs), *array.shape[len(batch_shape) :]) if matches else array

    target, n_classes = checks.targets(flat("y", y), len(inputs), tree.task == "classification", tree.out_features)
    target = target.astype(np.float64) if n_classes is None else checks.one_hot(target[:, 0], n_classes)
    weight = np.ones(len(inputs))
    if sample_weight is not None:
        weight *= checks.sample_weight(flat("sample_weight", sample_weight), len(inputs))
        if not weight.any():
            raise ValueError("sample_weight must be positive for some row, got only zero weights")
        weight /= weight.max()
        weight /= weight[weight > 0].mean()
    center, scale, _ = moments(lambda function: [function(inputs[weight > 0], weight[weight > 0])])
    model, children = LeafModel(tree.leaves == "linear", tree.task == "classification"), topology.heap(tree.depth)
    nodes = fit_toward_parents(model, children, leaf, (inputs - center) / scale, target, weight, shrinkage)
    bias, slopes = nodes.take(slice(len(children), None))
    if slopes is None:
        tree._assign(leaf_bias=bias)
    else:
        tree._assign(leaf_bias=bias - (slopes / scale) @ center, leaf_weight=slopes / scale)
