"""Margin adjustment: move each split away from its nearest rows, without changing any row's leaf."""

from typing import Any

import torch

from .. import checks, topology
from ..trees.widening import widen
from . import parameters
from .router import route_sample
from .tree import HardObliqueTree, check_layer


def adjust_margins(tree: HardObliqueTree, x: Any, method: str = "midpoint") -> None:
    """Widen the margins of `tree` on the rows `x` (..., in_features), in place. No row of `x` changes its leaf.

    "midpoint" puts each threshold midway between the nearest row on each side. "svm" also turns the split, to the
    plane of maximum margin; the norm of its weights is kept, and so are the zeros of `sparsify`. A split that is zero,
    has rows on one side only, or would end within rounding of a row stays as it is. If a pruned or parametrised tensor
    cannot take its new values, this raises ValueError and changes nothing.
    """
    checks.choice("method", method, ("midpoint", "svm"))
    check_layer(tree)
    inputs, leaf = route_sample(tree, x)
    weight = checks.floats("split_weight", parameters.read(tree, "split_weight"))
    threshold = checks.floats("split_threshold", tree.split_threshold)
    precision = torch.finfo(tree.split_weight.dtype).eps
    allowed = parameters.allowed_features(tree, "split_weight")
    weight, threshold = widen(topology.heap(tree.depth), weight, threshold, inputs, leaf, method, precision, allowed)
    parameters.assign(tree, split_weight=weight if method == "svm" else None, split_threshold=threshold)
