"""One group's way down a tree, which gives the Softmin weights, and back up, which gives the margins' gradients.

exp(-α U) is a product along a path, in which the near side of each split has the factor 1. The walk goes down level by
level with one vector of these weights per node, and sets those below a floor to 0. A node is *live* if its weight is
not 0 for some row of the group, and only live nodes are visited. So a row's result does not depend on its group, which
only decides how much work is shared. At small α this is a dense pass, vectorised across rows. At large α it pays to put
rows of nearby leaves into one group.

A floor must allow for the case that every leaf lies just below it, which is far from the usual. So each row also has
a *budget*. No leaf weighs more than a node above it, so a subtree holds at most its weight times its leaves. It is
dropped if that is a small part of what is left of the budget, which then pays for it.

Trees may have any shape: see `raddt_layer.topology` for `children`.
"""

import math
import threading
from typing import Any, NamedTuple

import numpy as np

from ..jit import inlined, subroutine
from ..layout import LANES, Parameters, Settings
from ..simd import (
    LOG2_E,
    LOWEST_POWER,
    Pointer,
    Vec,
    absolute,
    always_inline,
    any_nonzero,
    exp2,
    fma,
    if_greater,
    load,
    pointer,
    short_loops,
    smaller,
    splat,
    store,
)
from .affine import MAPS_AT_ONCE, Group, Maps, apply

VALUES_PER_PASS = 64  # leaves are evaluated in passes that stay in the first-level cache
_MOST_SPENT = 0.125  # of a row's remaining budget, on one subtree

_local = threading.local()


class Walk(NamedTuple):
    """Buffers for the live part of the tree. The first six hold integers, and the others vectors of LANES values.

    Each visited node has a *slot*. The root's is 0, and the children of the i-th live split have 2i + 1 and 2i + 2.
    """

    split_ids: Pointer  # for each live split, its number in the tree
    split_slots: Pointer
    leaf_ids: Pointer  # the same for each live leaf
    leaf_slots: Pointer
    value_ids: Pointer  # for each of `values`, its row in the leaves' parameters
    rows: Pointer  # the numbers of the group's LANES rows
    slots: Pointer  # going down, a node's weight; going up, the sum over its leaves of the gradient by -U
    margins: Pointer  # for each live split; going up, their gradients
    shares: Pointer  # for each live leaf, the factor on its cost: S_t · row weight
    costs: Pointer  # for each live leaf
    values: Pointer  # for each output of each leaf of one pass; then their gradients
    targets: Pointer  # for each output
    results: Pointer  # the blend of each output, or the loss


class Decay(NamedTuple):
    """How a weight falls with the margin, in powers of 2. Each vector repeats one number."""

    slope: Vec
    lowest: Vec  # a power below the floor. Going no lower keeps products out of the slow denormal range.
    floor: Vec
    budget: Vec  # for each unit of weight that is kept
    n_leaves: float  # at least those under the root


class Scratch(NamedTuple):
    """The memory behind a `Walk` and a `Group`, with a row for each buffer."""

    integers: np.ndarray
    vectors: np.ndarray  # the slots take two rows
    group: np.ndarray


def scratch_for(parameters: Parameters) -> Scratch:
    """The calling thread's working memory. Its size does not depend on the number of rows."""
    n_splits, stride = parameters.split_weight.shape
    n_leaves = n_splits + 1
    n_outputs = len(parameters.leaf_bias) // n_leaves
    length = max(n_leaves, n_outputs, VALUES_PER_PASS) + MAPS_AT_ONCE
    if getattr(_local, "size", None) != (length, stride):
        _local.scratch = Scratch(
            integers=np.empty((6, length), np.int64),
            vectors=_aligned(8, length * LANES),
            group=_aligned(3, stride * LANES),
        )
        _local.size = length, stride
    return _local.scratch


def _aligned(n_rows: int, length: int) -> np.ndarray:
    """An empty float32 array whose address is a multiple of a vector's size."""
    block = np.empty(n_rows * length + LANES, np.float32)
    start = -block.ctypes.data // block.itemsize % LANES
    return block[start : start + n_rows * length].reshape(n_rows, length)


@subroutine
def walk_in(scratch: Scratch) -> Walk:
    """Lay the buffers out in the arrays of a `Scratch`."""
    integers = scratch.integers
    vectors = scratch.vectors
    integer_row = integers.shape[1]
    vector_row = vectors.shape[1]
    return Walk(
        split_ids=pointer(integers, 0),
        split_slots=pointer(integers, integer_row),
        leaf_ids=pointer(integers, 2 * integer_row),
        leaf_slots=pointer(integers, 3 * integer_row),
        value_ids=pointer(integers, 4 * integer_row),
        rows=pointer(integers, 5 * integer_row),
        slots=pointer(vectors, 0),
        margins=pointer(vectors, 2 * vector_row),
        shares=pointer(vectors, 3 * vector_row),
        costs=pointer(vectors, 4 * vector_row),
        values=pointer(vectors, 5 * vector_row),
        targets=pointer(vectors, 6 * vector_row),
        results=pointer(vectors, 7 * vector_row),
    )


@subroutine
def _enter(node: int, slot: int, n_splits: int, live_splits: int, live_leaves: int, walk: Walk) -> tuple[int, int]:
    """Append a node to the live splits or leaves if it is live. Returns the new lengths of both lists."""
    always_inline()
    live = any_nonzero(load(walk.slots, slot * LANES))  # counted, not branched on: it cannot be predicted
    if node < n_splits:
        walk.split_ids[live_splits] = node
        walk.split_slots[live_splits] = slot
        return live_splits + live, live_leaves
    walk.leaf_ids[live_leaves] = node - n_splits
    walk.leaf_slots[live_leaves] = slot
    return live_splits, live_leaves + live


@subroutine
def decay_of(settings: Settings) -> Decay:
    lowest = splat(-settings.cutoff * LOG2_E - 1)
    return Decay(
        slope=splat(-settings.alpha * LOG2_E),
        lowest=if_greater(lowest, splat(LOWEST_POWER), lowest, splat(LOWEST_POWER)),
        floor=splat(math.exp(-settings.cutoff)),
        budget=splat(settings.budget),
        n_leaves=2.0**settings.depth,
    )


@subroutine
def _far_weight(near: Vec, margin: Vec, n_leaves: Vec, budget: Vec, decay: Decay) -> tuple[Vec, Vec]:
    """The weight of a split's far child, which has at most `n_leaves`, or 0 if it is dropped; and the new budget."""
    always_inline()
    zero = splat(0.0)
    far = near * exp2(decay.slope * absolute(margin), decay.lowest)
    far = if_greater(decay.floor, far, zero, far)
    most = far * n_leaves
    affordable = splat(_MOST_SPENT) * budget
    kept = if_greater(affordable, most, zero, far)
    return kept, if_greater(affordable, most, budget - most, fma(far, decay.budget, budget))


@inlined
def go_down(splits: Maps, group: Group, children: Pointer, n_splits: int, decay: Decay, walk: Walk) -> tuple[int, int]:
    """List the live splits and leaves with their weights, and return how many there are of each."""
    short_loops()
    zero = splat(0.0)

    # The root is the first live split or, in a tree without splits, the first live leaf.
    walk.split_ids[0] = walk.split_slots[0] = walk.leaf_ids[0] = walk.leaf_slots[0] = 0
    store(walk.slots, 0, splat(1.0))
    live_splits = smaller(n_splits, 1)
    live_leaves = 1 - live_splits

    budget, n_below = decay.budget, decay.n_leaves
    level_start: Any = np.int64(0)  # a plain 0 would make numba compile `apply` twice
    while level_start < live_splits:
        level_end = live_splits
        n_below /= 2
        n_leaves = splat(smaller(n_below, np.float64(n_splits)))
        apply(splits, group, walk.split_ids, level_start, level_end, walk.margins)
        for i in range(level_start, level_end):
            margin = load(walk.margins, i * LANES)
            near = load(walk.slots, walk.split_slots[i] * LANES)
            far, budget = _far_weight(near, margin, n_leaves, budget, decay)
            store(walk.slots, (2 * i + 1) * LANES, if_greater(margin, zero, far, near))
            store(walk.slots, (2 * i + 2) * LANES, if_greater(margin, zero, near, far))
        for i in range(level_start, level_end):
            first = 2 * walk.split_ids[i]
            live_splits, live_leaves = _enter(children[first], 2 * i + 1, n_splits, live_splits, live_leaves, walk)
            live_splits, live_leaves = _enter(children[first + 1], 2 * i + 2, n_splits, live_splits, live_leaves, walk)
        level_start = level_end
    return live_splits, live_leaves


@subroutine
def go_up(live_splits: int, walk: Walk) -> None:
    """Replace the margins by their gradients, given the gradients by the leaves' -U in their slots.

    A margin is part of U for every leaf on the split's far side, so its gradient is a sum over those leaves.
    """
    short_loops()
    zero = splat(0.0)
    for i in range(live_splits - 1, -1, -1):
        left = load(walk.slots, (2 * i + 1) * LANES)
        right = load(walk.slots, (2 * i + 2) * LANES)
        store(walk.slots, walk.split_slots[i] * LANES, left + right)
        margin = load(walk.margins, i * LANES)
        store(walk.margins, i * LANES, if_greater(margin, zero, zero - left, right))
