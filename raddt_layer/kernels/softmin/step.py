"""A layer's batch, laid out for the Softmin kernel and shared among threads."""

import math

import numpy as np

from ...functional import Shape
from ...losses import BLEND, INNER_PRODUCT
from ...threads import map_rows
from ..layout import (
    CHUNK,
    LANES,
    NO_LINK,
    NO_ROWS,
    RAW,
    UNIT_WEIGHTS,
    Parameters,
    Settings,
    SweepInputs,
    SweepOutputs,
    pad,
)
from . import ordering
from .scaling import finish, prepare
from .sweep import sweep
from .walk import scratch_for

Arrays = tuple[np.ndarray, ...]

# Below any of these, sorting the rows by their leaf costs more than it saves.
_MIN_SORTED_LEAVES = 64
_MIN_SORTED_ROWS = 64
_MIN_SORTED_ALPHA = 4

_SHARE_BY_CUTOFF = 0.3  # of the weight that may be dropped. The rest is the walk's budget
_SHARP_ALPHA = 50  # a gradient's error is α times that of a weight, so the budget shrinks beyond this

# Rough figures, which only decide how many threads are used.
_LIVE_LEAVES_PER_LEVEL = 8  # of a group, however large α is
_WORK_PER_SPLIT = 16  # in multiply-adds, apart from those of its margin
_WORK_PER_OUTPUT = 2  # the same for a leaf's value


class Step:
    """One batch and one tree, in contiguous float32. Making it standardises the rows.

    The backward pass walks the tree again, so that nothing of size rows × leaves is kept.

    Args:
        raw: the rows, the splits' weights and thresholds, the bias and the slopes, with the shapes of `functional`.
            Constant leaves have slopes of width 0.
        statistics, mode, divides_by_norm, link: as for `scaling.prepare`.
        softmax: whether each row's values at each leaf are logits, to be turned into probabilities.

    Attributes:
        cutoff: τ. What a sweep drops is at most the share leaves × e**-τ of a row's weight.
        spread: at least minus the logarithm of the least probability that a leaf's bias gives, with a `link`. It is NaN
            if a parameter is not finite, and the step is then of no use.
        scaling: the mean and 1 / scale by which the rows were standardised, in its first two rows.
    """

    def __init__(
        self,
        raw: Arrays,
        shape: Shape,
        alpha: float,
        cutoff: float,
        statistics: Arrays,
        mode: int,
        divides_by_norm: bool,
        link: int,
        softmax: bool,
    ) -> None:
        x, weight, _, bias, slopes = raw
        n_rows, width = x.shape
        stride = width + -width % CHUNK
        self.scaling = np.zeros((4, width))
        self.rows = x if mode == RAW and stride == width else np.zeros((n_rows, stride), np.float32)
        unit_weight, split_bias = np.zeros((len(weight), stride), np.float32), np.zeros(len(weight), np.float32)
        values = bias.ravel() if link == NO_LINK else np.zeros(bias.size + LANES, np.float32)
        self._ready = self.scaling, self.rows, unit_weight, split_bias, values
        self.spread = prepare(raw, statistics, mode, divides_by_norm, link, self._ready)

        self._raw, self._options = raw, (mode, divides_by_norm, link)
        self._shape, self._alpha, self.cutoff, self._softmax = shape, alpha, cutoff, softmax
        self._parameters = Parameters(unit_weight, split_bias, pad(slopes.reshape(bias.size, -1)), values[: bias.size])
        self._order = np.arange(n_rows)
        if len(bias) >= _MIN_SORTED_LEAVES and n_rows >= _MIN_SORTED_ROWS and alpha >= _MIN_SORTED_ALPHA:
            self._order = ordering.by_leaf(self.rows, shape.children, self._parameters, self._order)

        n_live = min(len(bias), _LIVE_LEAVES_PER_LEVEL * math.log2(2 * len(bias)) + len(bias) / max(alpha, 1))
        self._work_per_row = n_live * (width + _WORK_PER_SPLIT + bias.shape[1] * (slopes.shape[2] + _WORK_PER_OUTPUT))

    def blend(self) -> np.ndarray:
        """(rows, outputs): Σ_t S_t · leaf_t."""
        return self._sweep(BLEND, NO_ROWS, UNIT_WEIGHTS, NO_ROWS, backward=False)[0]

    def gradients_of_blend(self, grad: np.ndarray, of_rows: bool) -> Arrays:
        """Those of the last blend, given its own. By the chain rule they are those of the expected inner product."""
        return self.losses(INNER_PRODUCT, grad, UNIT_WEIGHTS, True, of_rows)[1]

    def losses(
        self, objective: int, target: np.ndarray, row_weight: np.ndarray, backward: bool, of_rows: bool
    ) -> tuple[np.ndarray, Arrays]:
        """Each row's Σ_t S_t · cost, (rows, 1). With `backward`, also the gradients of their weighted sum by `raw`.

        That of the rows is empty, unless `of_rows`.
        """
        grad_x = np.empty(self.rows.shape, np.float32) if of_rows else NO_ROWS
        losses, grads = self._sweep(objective, target, row_weight, grad_x, backward)
        grad_weight, grad_threshold, grad_slopes, grad_bias = grads
        if not backward:
            return losses, ()
        finish(self._raw, *self._options, self._ready, (grad_x, grad_weight, grad_threshold, grad_bias))
        x, _, _, bias, slopes = self._raw
        width = x.shape[1]
        if width != grad_weight.shape[1]:
            grad_x, grad_weight, grad_slopes = grad_x[:, :width], grad_weight[:, :width], grad_slopes[:, :width]
        grad_bias, grad_slopes = grad_bias.reshape(bias.shape), grad_slopes.reshape(slopes.shape)
        return losses, (grad_x, grad_weight, grad_threshold, grad_bias, grad_slopes)

    def _sweep(
        self, objective: int, target: np.ndarray, row_weight: np.ndarray, grad_x: np.ndarray, backward: bool
    ) -> tuple[np.ndarray, Parameters]:
        x, _, _, bias, _ = self._raw
        tree = self._parameters
        inputs = SweepInputs(self.rows, target, row_weight)
        cutoff = self.cutoff - math.log(_SHARE_BY_CUTOFF)
        budget = (1 - _SHARE_BY_CUTOFF) * len(bias) * math.exp(-self.cutoff) / max(self._alpha / _SHARP_ALPHA, 1)
        settings = Settings(
            x.shape[1], self._alpha, cutoff, objective, self._softmax, backward, False, budget, self._shape.depth
        )
        results = np.empty((len(x), bias.shape[1] if objective == BLEND else 1), np.float32)

        def sweep_share(start: int, stop: int) -> Parameters:
            """Threads write to different rows of `results` and `grad_x`, but each needs its own `grads`."""
            grads = tree.zeros() if backward else tree
            outputs = SweepOutputs(results, grads, grad_x)
            sweep(self._order[start:stop], inputs, self._shape.children, tree, settings, outputs, scratch_for(tree))
            return grads

        grads, *others = map_rows(sweep_share, len(x), self._work_per_row)
        for other in others if backward else ():
            for array, addend in zip(grads, other, strict=True):
                array += addend
        return results, grads
