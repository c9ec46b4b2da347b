"""Minibatch Adam on the Softmin kernel, without a return to Python between steps."""

from typing import Any, NamedTuple

import numpy as np

from .jit import kernel, subroutine
from .simd import CHUNK, fma, load_chunk, pointer, splat_chunk, store, total
from .softmin import INNER_PRODUCT, Parameters, Settings, pad, sweep

_BETA1, _BETA2 = 0.9, 0.99


class Adam(NamedTuple):
    """The optimiser's state for a set of affine maps. A map's weights share one second moment, so that steps do not
    depend on how the features are rotated, and noise in an irrelevant feature is not scaled up."""

    center: np.ndarray  # (maps, stride): a map turns about the centre of its rows, not about the origin
    mask: np.ndarray  # (maps, stride): 0 for the weights that stay 0
    momentum: np.ndarray  # (maps, stride)
    scalars: np.ndarray  # (maps, 5): the weights' second moment, the bias's two moments, and 1 - β**steps for both β

    @classmethod
    def around(cls, centers: np.ndarray, mask: np.ndarray) -> "Adam":
        center = pad(centers)
        return cls(
            center,
            pad(np.broadcast_to(mask, centers.shape)),
            np.zeros_like(center),
            np.zeros((len(center), 5), np.float32),
        )


@subroutine
def _update(
    weight: np.ndarray,
    bias: np.ndarray,
    grad_weight: np.ndarray,
    grad_bias: np.ndarray,
    adam: Adam,
    rate: float,
    l1: float,
    decay: float,
    unit_norm: bool,
) -> None:
    """One step, which also clears the gradients. A map that no row of the batch reached is left alone."""
    stride, zero = weight.shape[1], splat_chunk(0.0)
    for j in range(len(bias)):
        slope = grad_bias[j]
        if not abs(slope) > 1e-20:
            continue
        w, g, state = pointer(weight, j * stride), pointer(grad_weight, j * stride), pointer(adam.scalars, 5 * j)
        center, mask = pointer(adam.center, j * stride), pointer(adam.mask, j * stride)
        momentum = pointer(adam.momentum, j * stride)
        along = square = moved = norm = zero
        for f in range(0, stride, CHUNK):
            grad = fma(splat_chunk(-slope), load_chunk(center, f), load_chunk(g, f)) * load_chunk(mask, f)
            along = fma(grad, load_chunk(w, f), along)
            store(g, f, grad)
        radial = splat_chunk(-total(along) if unit_norm else np.float32(0))
        for f in range(0, stride, CHUNK):
            grad = fma(radial, load_chunk(w, f), load_chunk(g, f))
            square = fma(grad, grad, square)
            store(momentum, f, fma(splat_chunk(_BETA1), load_chunk(momentum, f), splat_chunk(1 - _BETA1) * grad))
            store(g, f, zero)
        grad_bias[j] = 0
        state[0] += (1 - _BETA2) * (total(square) - state[0])
        state[1] += (1 - _BETA1) * (slope - state[1])
        state[2] += (1 - _BETA2) * (slope * slope - state[2])
        state[3] += (1 - _BETA1) * (1 - state[3])
        state[4] += (1 - _BETA2) * (1 - state[4])
        corrected = rate / state[3] * np.sqrt(state[4])
        step = 3 * corrected / (np.sqrt(state[0]) + 1e-9)
        for f in range(0, stride, CHUNK):
            change = fma(splat_chunk(-step), load_chunk(momentum, f), splat_chunk(-rate * decay) * load_chunk(w, f))
            moved = fma(change, load_chunk(center, f), moved)
            store(w, f, load_chunk(w, f) + change)
        bias[j] -= corrected * state[1] / (np.sqrt(state[2]) + 1e-9) + total(moved)
        if l1 > 0:
            largest = np.float32(0)
            for f in range(stride):
                largest = max(largest, abs(w[f]))
            cut = min(step * state[3] * l1, largest / 2)  # the proximal step, short of erasing the split
            for f in range(stride):
                shrink = max(-cut, min(cut, w[f]))
                w[f] -= shrink
                bias[j] += shrink * center[f]
        if unit_norm:
            for f in range(0, stride, CHUNK):
                norm = fma(load_chunk(w, f), load_chunk(w, f), norm)
            inverse = 1 / np.sqrt(max(total(norm), 1e-30))
            for f in range(0, stride, CHUNK):
                store(w, f, load_chunk(w, f) * splat_chunk(inverse))
            bias[j] *= inverse


@subroutine
def _log_softmax(logits: np.ndarray, n_classes: int) -> None:
    """In place. The logits were log-probabilities one small step ago, so none overflows."""
    for start in range(0, len(logits), n_classes):
        leaf, norm = pointer(logits, start), np.float32(0)
        for k in range(n_classes):
            norm += np.exp(leaf[k])
        shift = np.log(norm)
        for k in range(n_classes):
            leaf[k] -= shift


@subroutine
def _log_softmax_backward(log_probabilities: np.ndarray, grads: np.ndarray, n_classes: int) -> None:
    for start in range(0, len(grads), n_classes):
        leaf, grad, mass = pointer(log_probabilities, start), pointer(grads, start), np.float32(0)
        for k in range(n_classes):
            mass += grad[k]
        for k in range(n_classes):
            grad[k] -= np.exp(leaf[k]) * mass


@subroutine
def _step(
    p: Parameters,
    g: Parameters,
    settings: Settings,
    split_rate: float,
    leaf_rate: float,
    l1: float,
    decay: tuple[float, float],
    splits: Adam,
    leaves: Adam,
) -> None:
    n_outputs, unit_norm, never = len(p.leaf_bias) // (len(p.split_bias) + 1), not settings.blended, np.bool_(False)
    if settings.objective == INNER_PRODUCT:
        _log_softmax_backward(p.leaf_bias, g.leaf_bias, n_outputs)
    _update(p.split_weight, p.split_bias, g.split_weight, g.split_bias, splits, split_rate, l1, decay[0], unit_norm)
    _update(p.leaf_weight, p.leaf_bias, g.leaf_weight, g.leaf_bias, leaves, leaf_rate, 0.0, decay[1], never)
    if settings.objective == INNER_PRODUCT:
        _log_softmax(p.leaf_bias, n_outputs)


@kernel
def step(*arguments: Any) -> None:
    """One of `descend`'s steps, for gradients that were summed elsewhere."""
    _step(*arguments)


@kernel
def collect(parts: np.ndarray) -> None:
    """Add the other rows to the first, in order, and clear them."""
    first = pointer(parts, 0)
    for i in range(1, len(parts)):
        part = pointer(parts, i * parts.shape[1])
        for j in range(parts.shape[1]):
            first[j] += part[j]
            part[j] = 0


@kernel
def turn(matrices: np.ndarray, vectors: np.ndarray, out: np.ndarray) -> None:
    """out[j] = vectors[j] @ matrices[j], for matrices (maps, width, stride)."""
    _, width, stride = matrices.shape
    for j in range(len(matrices)):
        matrix, vector = pointer(matrices, j * width * stride), pointer(vectors, j * stride)
        for f in range(0, stride, CHUNK):
            result = splat_chunk(0.0)
            for i in range(width):
                result = fma(splat_chunk(vector[i]), load_chunk(matrix, i * stride + f), result)
            store(pointer(out, j * stride), f, result)


@kernel
def descend(
    order: np.ndarray,
    starts: np.ndarray,
    batch_size: int,
    rates: np.ndarray,
    l1: float,
    decay: tuple[float, float],
    x: np.ndarray,
    target: np.ndarray,
    row_weight: np.ndarray,
    children: np.ndarray,
    parameters: Parameters,
    settings: Settings,
    out: np.ndarray,
    grads: Parameters,
    splits: Adam,
    leaves: Adam,
    scratch: Any,
) -> None:
    """For each i, step on the rows `order[starts[i]:][:batch_size]`, at `rates[i]` for the splits and the leaves.

    Splits keep unit norm, unless the loss is blended. `l1` is the penalty on their weights, relative to the loss summed
    over a batch. `decay` is the weight decay of splits and of leaves.

    INNER_PRODUCT, with minus the class probabilities as the target, is the cross-entropy of constant leaves. It takes
    one log-softmax per leaf and step, where CROSS_ENTROPY takes one per leaf and row.
    """
    for i in range(len(starts)):
        batch = order[starts[i] : starts[i] + batch_size]
        sweep(batch, x, target, row_weight, children, parameters, settings, out, grads, x[:0], scratch)
        _step(parameters, grads, settings, rates[i, 0], rates[i, 1], l1, decay, splits, leaves)
