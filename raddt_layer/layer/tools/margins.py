"""Margin adjustment: move each split away from its nearest rows, without changing any row's leaf."""

from typing import Any

import torch

from ... import checks
from ...trees.splits import Splits, widen
from ..state import parameters
from ..tree import HardObliqueTree
from .samples import check_layer, routed_rows, split_arrays


def adjust_margins(tree: HardObliqueTree, x: Any, method: str = "midpoint") -> None:
    """Move each split of a trained tree away from its nearest rows, in place. No row of `x` changes its leaf.

    A split that passes close to a training row may put a similar new row on the wrong side. This suits a tree that was
    trained with any loss. A split stays as it is if it is zero, has rows on one side only, or would end within rounding
    of a row.

    Args:
        tree: the layer itself, not a model around it.
        x: the tree's own input on the training rows, (..., in_features).
        method: "midpoint" puts each threshold midway between the nearest row on each side. "svm" also turns the split,
            to the plane of maximum margin. It keeps the norm of the weights, and the zeros of `sparsify`.

    Raises:
        ValueError: if a pruned or parametrised tensor cannot take its new values, as pruned split weights cannot with
            "svm". Nothing is changed then.
    """
    checks.choice("method", method, ("midpoint", "svm"))
    check_layer(tree, HardObliqueTree)
    inputs, leaf = routed_rows(tree, x)
    splits = Splits(tree.nodes.children, *split_arrays(tree))
    precision = torch.finfo(tree.split_weight.dtype).eps
    allowed = parameters.allowed_features(tree, "split_weight")
    _, weight, threshold = widen(splits, inputs, leaf, method, precision, allowed)
    parameters.assign(tree, split_weight=weight if method == "svm" else None, split_threshold=threshold)
