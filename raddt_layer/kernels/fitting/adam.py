"""Adam for the affine maps of a tree: its splits, or the outputs of its leaves.

It differs from the usual Adam in two ways. A map's weights share one second moment, so that steps do not depend on how
the features are rotated, and noise in an irrelevant feature is not scaled up. And a map turns about the centre of its
own rows, not about the origin: a change of the weights is paired with the change of the bias that cancels it there.
"""

from typing import NamedTuple

import numpy as np

from ..jit import subroutine
from ..layout import CHUNK, pad
from ..simd import Pointer, fma, larger, load_chunk, pointer, short_loops, smaller, splat_chunk, store, total

_BETA1 = 0.9
_BETA2 = 0.99  # the second moment averages some hundred steps, which is about the length of a stage
_EPSILON = 1e-9
_WEIGHT_STEP = 3  # with a shared second moment, the whole vector of weights moves by about this many times the rate
_UNREACHED = 1e-20  # a bias's gradient that is no larger than this counts as 0

# The columns of `Adam.scalars`. A correction is Adam's 1 - β**steps, for the steps that this map has taken.
_WEIGHT_SQUARE, _BIAS_MEAN, _BIAS_SQUARE, _MEAN_CORRECTION, _SQUARE_CORRECTION = range(5)
_N_SCALARS = 5


class Adam(NamedTuple):
    center: np.ndarray  # (maps, stride): of each map's rows
    mask: np.ndarray  # (maps, stride): 0 for the weights that stay 0
    momentum: np.ndarray  # (maps, stride): the weights' first moment
    scalars: np.ndarray  # (maps, _N_SCALARS)
    l1: float  # the penalty on the weights, relative to the loss summed over a batch
    decay: float  # of the weights, as in AdamW
    unit_norm: bool  # whether each map's weights are held at length 1

    @classmethod
    def around(
        cls, centers: np.ndarray, mask: np.ndarray, decay: float, l1: float = 0.0, unit_norm: bool = False
    ) -> "Adam":
        """A new state, for `centers` (maps, features) and a `mask` that broadcasts to them."""
        center = pad(centers)
        scalars = np.zeros((len(center), _N_SCALARS), np.float32)
        mask = pad(np.broadcast_to(mask, centers.shape))
        return cls(center, mask, np.zeros_like(center), scalars, float(l1), decay, unit_norm)


@subroutine
def _shrink(weight: Pointer, bias: Pointer, center: Pointer, stride: int, amount: float) -> None:
    """The proximal step of the L1 penalty on one map, short of erasing it."""
    short_loops()
    largest = 0.0
    for f in range(stride):
        largest = larger(largest, abs(weight[f]))
    cut = smaller(amount, largest / 2)
    for f in range(stride):
        shrink = larger(-cut, smaller(cut, weight[f]))
        weight[f] -= shrink
        bias[0] += shrink * center[f]


@subroutine
def _normalize(weight: Pointer, bias: Pointer, stride: int) -> None:
    """Scale one map so that its weights have length 1."""
    short_loops()
    square = splat_chunk(0.0)
    for f in range(0, stride, CHUNK):
        square = fma(load_chunk(weight, f), load_chunk(weight, f), square)
    inverse = 1 / np.sqrt(larger(total(square), 1e-30))
    for f in range(0, stride, CHUNK):
        store(weight, f, load_chunk(weight, f) * splat_chunk(inverse))
    bias[0] *= inverse


@subroutine
def update(
    weights: np.ndarray, biases: np.ndarray, grad_weights: np.ndarray, grad_biases: np.ndarray, adam: Adam, rate: float
) -> None:
    """One step, which also clears the gradients. A map that no row of the batch reached is left alone."""
    short_loops()
    stride = weights.shape[1]
    zero = splat_chunk(0.0)
    for j in range(len(biases)):
        grad_bias = grad_biases[j]
        if not abs(grad_bias) > _UNREACHED:
            continue
        grad_biases[j] = 0
        weight = pointer(weights, j * stride)
        bias = pointer(biases, j)
        grad_weight = pointer(grad_weights, j * stride)
        center = pointer(adam.center, j * stride)
        mask = pointer(adam.mask, j * stride)
        momentum = pointer(adam.momentum, j * stride)
        state = pointer(adam.scalars, j * _N_SCALARS)

        # Take the weights' gradient about the centre, and measure its part along the weights themselves.
        along = zero
        for f in range(0, stride, CHUNK):
            grad = fma(splat_chunk(-grad_bias), load_chunk(center, f), load_chunk(grad_weight, f)) * load_chunk(mask, f)
            along = fma(grad, load_chunk(weight, f), along)
            store(grad_weight, f, grad)

        # Update the moments. At unit norm that part is left out, for it would only change the length.
        radial = splat_chunk(-total(along) if adam.unit_norm else np.float32(0))
        square = zero
        for f in range(0, stride, CHUNK):
            grad = fma(radial, load_chunk(weight, f), load_chunk(grad_weight, f))
            square = fma(grad, grad, square)
            store(momentum, f, fma(splat_chunk(_BETA1), load_chunk(momentum, f), splat_chunk(1 - _BETA1) * grad))
            store(grad_weight, f, zero)
        state[_WEIGHT_SQUARE] += (1 - _BETA2) * (total(square) - state[_WEIGHT_SQUARE])
        state[_BIAS_MEAN] += (1 - _BETA1) * (grad_bias - state[_BIAS_MEAN])
        state[_BIAS_SQUARE] += (1 - _BETA2) * (grad_bias * grad_bias - state[_BIAS_SQUARE])
        state[_MEAN_CORRECTION] += (1 - _BETA1) * (1 - state[_MEAN_CORRECTION])
        state[_SQUARE_CORRECTION] += (1 - _BETA2) * (1 - state[_SQUARE_CORRECTION])

        # Step. The bias also takes back what the weights' change does at the centre.
        corrected_rate = rate / state[_MEAN_CORRECTION] * np.sqrt(state[_SQUARE_CORRECTION])
        step = _WEIGHT_STEP * corrected_rate / (np.sqrt(state[_WEIGHT_SQUARE]) + _EPSILON)
        at_center = zero
        for f in range(0, stride, CHUNK):
            decay = splat_chunk(-rate * adam.decay) * load_chunk(weight, f)
            change = fma(splat_chunk(-step), load_chunk(momentum, f), decay)
            at_center = fma(change, load_chunk(center, f), at_center)
            store(weight, f, load_chunk(weight, f) + change)
        bias[0] -= corrected_rate * state[_BIAS_MEAN] / (np.sqrt(state[_BIAS_SQUARE]) + _EPSILON) + total(at_center)

        if adam.l1 > 0:
            _shrink(weight, bias, center, stride, step * state[_MEAN_CORRECTION] * adam.l1)
        if adam.unit_norm:
            _normalize(weight, bias, stride)
