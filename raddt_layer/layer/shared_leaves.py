"""Shared leaves: one affine map for all, plus a correction in each leaf."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from .. import checks
from . import grouped

# The parameters are multiplied by these, so that under Adam they learn so much slower than the splits. At the splits'
# rate the slopes are too noisy, and the leaves' own biases too sure.
_SLOPE_SCALE = 0.3
_BIAS_SCALE = 0.1


class SharedLeaves(NamedTuple):
    """The layer's parameters: the common map, and the corrections, which have a first axis for the leaves."""

    shared_bias: Tensor
    shared_weight: Tensor
    leaf_bias: Tensor
    leaf_weight: Tensor

    def whole_bias(self) -> Tensor:
        return self.shared_bias + _BIAS_SCALE * self.leaf_bias

    def whole_slopes(self) -> Tensor:
        return _SLOPE_SCALE * (self.shared_weight + self.leaf_weight)

    def own_values(self, rows: Tensor, leaf: Tensor) -> Tensor:
        """(rows, outputs): what each row's leaf gives. Adding up outputs is less work than adding up all leaves."""
        rows = _SLOPE_SCALE * rows
        corrections = grouped.own_leaf_values(rows, leaf, self.whole_bias(), self.leaf_weight)
        return corrections + rows @ self.shared_weight.T

    def corrections_for(self, bias: np.ndarray, slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The `leaf_bias` and `leaf_weight` that give these whole leaves with the same common map."""
        leaf_bias = (bias - checks.floats("shared_bias", self.shared_bias)) / _BIAS_SCALE
        leaf_weight = slopes / _SLOPE_SCALE - checks.floats("shared_weight", self.shared_weight)
        return leaf_bias, leaf_weight


def bias_correction(change: Tensor) -> Tensor:
    """What to add to `leaf_bias`, so that the whole bias changes by so much."""
    return change / _BIAS_SCALE
