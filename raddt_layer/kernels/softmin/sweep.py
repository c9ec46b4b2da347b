"""`sweep`, which evaluates pruned Softmin forward and backward on groups of rows.

For each group, `walk.py` finds the live leaves and their weights, and `leaves.py` evaluates them.
"""

import numpy as np

from ...losses import BLEND, INNER_PRODUCT, SQUARED_ERROR
from ..jit import kernel, subroutine
from ..layout import LANES, Parameters, Settings, SweepInputs, SweepOutputs
from ..simd import Pointer, pointer, short_loops, smaller
from .affine import Group, Maps, backpropagate, load_group, store_row_gradients
from .leaves import evaluate, evaluate_scalars
from .walk import Scratch, Walk, decay_of, go_down, go_up, walk_in


@subroutine
def _maps(weight: np.ndarray, bias: np.ndarray, grad_weight: np.ndarray, grad_bias: np.ndarray, width: int) -> Maps:
    stride = weight.shape[1]
    width = smaller(width, stride)  # 0 for constant leaves
    return Maps(pointer(weight, 0), pointer(bias, 0), pointer(grad_weight, 0), pointer(grad_bias, 0), width, stride)


@subroutine
def _pick_rows(order: Pointer, size: int, row_weight: np.ndarray, walk: Walk) -> None:
    """Put the group's row numbers in `walk.rows`, and their weights in `walk.shares`.

    A short group repeats its last row, with weight 0.
    """
    short_loops()
    for lane in range(LANES):
        row = order[smaller(lane, size - 1)]
        walk.rows[lane] = row
        walk.shares[lane] = lane < size
        if len(row_weight):
            walk.shares[lane] *= pointer(row_weight, row)[0]


@subroutine
def _gather(source: Pointer, rows: Pointer, width: int, out: Pointer) -> None:
    """The group's rows of a (rows, width) array, as one vector for each column."""
    short_loops()
    for k in range(width):
        for lane in range(LANES):
            out[k * LANES + lane] = source[rows[lane] * width + k]


@subroutine
def _scatter(source: Pointer, rows: Pointer, size: int, width: int, out: Pointer) -> None:
    """The reverse of `_gather`, for the first `size` rows."""
    short_loops()
    for k in range(width):
        for lane in range(size):
            out[rows[lane] * width + k] = source[k * LANES + lane]


def _sweep(
    order: np.ndarray,
    inputs: SweepInputs,
    children: np.ndarray,
    parameters: Parameters,
    settings: Settings,
    outputs: SweepOutputs,
    scratch: Scratch,
) -> None:
    """Evaluate the objective on the rows that `order` lists. Each LANES consecutive ones form a group."""
    short_loops()
    x, target, row_weight = inputs
    results, grads, grad_x = outputs
    n_splits = len(children)
    n_outputs = len(parameters.leaf_bias) // (n_splits + 1)
    stride = x.shape[1]
    decay = decay_of(settings)
    splits = _maps(parameters.split_weight, parameters.split_bias, grads.split_weight, grads.split_bias, settings.width)
    leaves = _maps(parameters.leaf_weight, parameters.leaf_bias, grads.leaf_weight, grads.leaf_bias, settings.width)
    memory, span = scratch.group, stride * LANES
    group = Group(pointer(memory, 0), pointer(memory, span), pointer(memory, 2 * span), len(grad_x) > 0)
    walk = walk_in(scratch)
    has_shortcut = settings.objective in (BLEND, SQUARED_ERROR, INNER_PRODUCT) and not settings.softmax
    is_scalar = has_shortcut and n_outputs == 1 and leaves.stride == 0

    for start in range(0, len(order), LANES):
        size = smaller(LANES, len(order) - start)
        _pick_rows(pointer(order, start), size, row_weight, walk)
        load_group(pointer(x, 0), walk.rows, stride, group)

        live_splits, live_leaves = go_down(splits, group, pointer(children, 0), n_splits, decay, walk)
        if settings.objective != BLEND:
            _gather(pointer(target, 0), walk.rows, n_outputs, walk.targets)
        if is_scalar:
            evaluate_scalars(leaves, live_leaves, settings, walk)
        else:
            evaluate(leaves, group, live_leaves, n_outputs, settings, walk)
        if settings.backward and settings.objective != BLEND:
            go_up(live_splits, walk)
            backpropagate(splits, group, walk.split_ids, live_splits, walk.margins)
        _scatter(walk.results, walk.rows, size, results.shape[1], pointer(results, 0))
        if group.needs_grad:
            store_row_gradients(group, walk.rows, size, stride, pointer(grad_x, 0))


sweep_rows = subroutine(_sweep)  # for another kernel to call
sweep = kernel(_sweep)  # for Python
