"""Steps of gradient descent on a tree. `descend` takes many without a return to Python; the rest serve streams."""

from typing import NamedTuple

import numpy as np

from ...losses import INNER_PRODUCT
from ..jit import kernel, subroutine
from ..layout import CHUNK, Parameters, Settings, SweepInputs, SweepOutputs
from ..simd import fma, load_chunk, pointer, short_loops, splat_chunk, store
from ..softmin.sweep import sweep_rows
from ..softmin.walk import Scratch
from .adam import Adam, update

Optimizer = tuple[Adam, Adam]  # of the splits, and of the leaves


class Minibatches(NamedTuple):
    """Step i is taken on the rows `order[starts[i] : starts[i] + size]`."""

    order: np.ndarray
    starts: np.ndarray  # (steps,)
    size: int
    rates: np.ndarray  # (steps, 2): the learning rates of the splits and of the leaves


@subroutine
def _log_softmax(logits: np.ndarray, n_classes: int) -> None:
    """In place. The logits were log-probabilities one small step ago, so none overflows."""
    short_loops()
    for start in range(0, len(logits), n_classes):
        leaf = pointer(logits, start)
        norm = np.float32(0)
        for k in range(n_classes):
            norm += np.exp(leaf[k])
        shift = np.log(norm)
        for k in range(n_classes):
            leaf[k] -= shift


@subroutine
def _log_softmax_backward(log_probabilities: np.ndarray, grads: np.ndarray, n_classes: int) -> None:
    """Turn gradients by the log-probabilities into gradients by the logits, in place."""
    short_loops()
    for start in range(0, len(grads), n_classes):
        leaf = pointer(log_probabilities, start)
        grad = pointer(grads, start)
        mass = np.float32(0)
        for k in range(n_classes):
            mass += grad[k]
        for k in range(n_classes):
            grad[k] -= np.exp(leaf[k]) * mass


def _step(
    tree: Parameters, grads: Parameters, objective: int, optimizer: Optimizer, split_rate: float, leaf_rate: float
) -> None:
    """Update the parameters and clear their gradients.

    In training, INNER_PRODUCT stands for the cross-entropy of constant leaves that are stored as log-probabilities
    (see `CrossEntropy.objective`). Their log-softmax is taken here, once a step.
    """
    n_outputs = len(tree.leaf_bias) // (len(tree.split_bias) + 1)
    if objective == INNER_PRODUCT:
        _log_softmax_backward(tree.leaf_bias, grads.leaf_bias, n_outputs)
    update(tree.split_weight, tree.split_bias, grads.split_weight, grads.split_bias, optimizer[0], split_rate)
    update(tree.leaf_weight, tree.leaf_bias, grads.leaf_weight, grads.leaf_bias, optimizer[1], leaf_rate)
    if objective == INNER_PRODUCT:
        _log_softmax(tree.leaf_bias, n_outputs)


_inner_step = subroutine(_step)
step = kernel(_step)  # for gradients that were summed elsewhere


@kernel
def descend(
    batches: Minibatches,
    inputs: SweepInputs,
    children: np.ndarray,
    parameters: Parameters,
    settings: Settings,
    outputs: SweepOutputs,
    optimizer: Optimizer,
    scratch: Scratch,
) -> None:
    """Take one step on each minibatch. `outputs.grads` must be 0, and is left so.

    Without `settings.backward` it only evaluates them. That spares a fit in memory from compiling `sweep` as well.
    """
    order, starts, size, rates = batches
    for i in range(len(starts)):
        sweep_rows(order[starts[i] : starts[i] + size], inputs, children, parameters, settings, outputs, scratch)
        if settings.backward:
            _inner_step(parameters, outputs.grads, settings.objective, optimizer, rates[i, 0], rates[i, 1])


@kernel
def change_basis(matrices: np.ndarray, vectors: np.ndarray, out: np.ndarray) -> None:
    """out[j] = vectors[j] @ matrices[j], for matrices (maps, width, stride) and the others (maps, stride)."""
    _, width, stride = matrices.shape
    for j in range(len(matrices)):
        matrix = pointer(matrices, j * width * stride)
        vector = pointer(vectors, j * stride)
        for f in range(0, stride, CHUNK):
            result = splat_chunk(0.0)
            for i in range(width):
                result = fma(splat_chunk(vector[i]), load_chunk(matrix, i * stride + f), result)
            store(pointer(out, j * stride), f, result)
