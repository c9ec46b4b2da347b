"""What the two Softmin kernels of the layer, `small` and `swept`, take and give. It does not import numba."""

from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from .. import topology
from .layout import LANES

# Two objectives beside those of `losses`, which only `small` has. Going backward, the target is their gradient.
LOG_SHARES = -1  # log S
LOG_BLEND = -2  # log Σ_t S_t · softmax(leaf_t)

UNPRUNED = 60.0  # a cutoff that drops only weights whose products would be denormal, and so slow

VARIANCE_FLOOR = 1e-5  # BatchNorm's epsilon
LEAST_MEAN_VARIANCE = 1e-10  # the floor shrinks with inputs that are all small, down to here
ROUNDING_NOISE = 2e-6  # of a feature's mean: a smaller spread is that of a constant, as float32 rounds it
LEAST_VARIANCE = 1e-30  # times the floor, this is still a normal float32

_MAX_SMALL_WORK = 3 * 2**14  # in vector operations. About there, `sweep` has made up for its longer start
_WORK_PER_VALUE = 4  # for a margin or a leaf's value, apart from its multiply-adds
_WORK_PER_CLASS = 16  # what LOG_BLEND adds to that


class Arrays(NamedTuple):
    """Rows and a complete tree in contiguous float32, with the shapes of `functional`. Or the gradients of those."""

    x: np.ndarray  # among gradients, empty unless it is wanted
    split_weight: np.ndarray
    split_threshold: np.ndarray
    leaf_bias: np.ndarray
    leaf_weight: np.ndarray | None

    @property
    def sizes(self) -> tuple[int, int, int, int, bool]:
        """The numbers of rows, features, leaves and outputs, and whether the leaves are linear."""
        n_rows, n_features = self.x.shape
        n_leaves, n_outputs = self.leaf_bias.shape
        return n_rows, n_features, n_leaves, n_outputs, self.leaf_weight is not None


class Job(NamedTuple):
    """What to compute, apart from the tensors that take gradients. See `layout.Settings`."""

    alpha: float
    cutoff: float
    objective: int
    softmax: bool


class Call(Protocol):
    """A job on one batch, which can run forward and then backward."""

    def results(self, objective: int, target: np.ndarray) -> np.ndarray:
        """(rows, outputs) for the blends, (rows, leaves) for LOG_SHARES, and else (rows, 1)."""

    def gradients(
        self, objective: int, target: np.ndarray, row_weight: np.ndarray, of_rows: bool
    ) -> tuple[np.ndarray, Arrays]:
        """`results`, and the gradients of their weighted sum."""


def is_small(
    n_rows: int, n_features: int, n_leaves: int, n_outputs: int, is_linear: bool, is_log_blend: bool = False
) -> bool:
    split_work = n_features + _WORK_PER_VALUE
    value_work = (split_work if is_linear else _WORK_PER_VALUE) + is_log_blend * _WORK_PER_CLASS
    return -(-n_rows // LANES) * n_leaves * (split_work + n_outputs * value_work) <= _MAX_SMALL_WORK


def contiguous(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy(force=True))


def arrays_of(x: Tensor, weight: Tensor, threshold: Tensor, bias: Tensor, slopes: Tensor | None) -> Arrays:
    leaf_weight = None if slopes is None else contiguous(slopes)
    return Arrays(contiguous(x), contiguous(weight), contiguous(threshold), contiguous(bias), leaf_weight)


@lru_cache(maxsize=8)
def heap_children(n_splits: int) -> np.ndarray:
    """The `children` of the complete tree with so many splits."""
    return topology.heap(n_splits.bit_length())
