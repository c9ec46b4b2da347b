"""The arrays and the constants that kernels share with their callers. This module does not import numba.

The Softmin kernel reads a row in whole *chunks*, so rows are padded with zeros. Their padded length is the *stride*.
"""

from typing import NamedTuple

import numpy as np

LANES = 16  # data rows that are computed on together: a *group*
CHUNK = 8  # consecutive features of one row

# Of the input's statistics, which `scaling.py` and the layer's standardiser must treat alike.
MEMORY = 1152  # rows. With batches of 128 this is BatchNorm's momentum of 0.1.
MIN_BATCH = 8  # standardising fewer rows by their own statistics erases the signal
VARIANCE_FLOOR = 1e-5  # BatchNorm's epsilon
LEAST_MEAN_VARIANCE = 1e-10  # the floor shrinks with inputs that are all small, down to here
ROUNDING_NOISE = 2e-6  # of a feature's mean: a smaller spread is that of a constant, as float32 rounds it
LEAST_VARIANCE = 1e-30  # times the floor, this is still a normal float32

RAW, BY_STORED, BY_BATCH = range(3)  # how a layer's step standardises its rows
NO_LINK, SOFTMAX, LOG_SOFTMAX = range(3)  # what it makes of constant leaves' values first

# What a cut is to achieve.
LEAST_SQUARES = 0  # a constant on each side, by squared error
LEAST_ENTROPY = 1  # the same for class probabilities, by cross-entropy
LARGEST_DIFFERENCE = 2  # between the two sides' sums of the one target
MIN_GAP = 1e-9  # rows whose projections are closer than this count as tied, and are not cut apart

# An array that is not wanted is empty, and not None, so that one compiled kernel serves all callers.
NO_ROWS = np.empty((0, 0), np.float32)
UNIT_WEIGHTS = np.empty(0, np.float32)


class Parameters(NamedTuple):
    """A tree's float32 parameters, or their gradients."""

    split_weight: np.ndarray  # (splits, stride)
    split_bias: np.ndarray  # (splits,): minus the threshold
    leaf_weight: np.ndarray  # (leaves * outputs, stride), or (leaves * outputs, 0) for constant leaves
    leaf_bias: np.ndarray  # (leaves * outputs,)

    @property
    def size(self) -> int:
        return sum(array.size for array in self)

    def views_of(self, flat: np.ndarray) -> "Parameters":
        """Consecutive pieces of `flat`, in the shapes of these arrays."""
        pieces = np.split(flat, np.cumsum([array.size for array in self[:-1]]))
        return Parameters(*(piece.reshape(array.shape) for piece, array in zip(pieces, self, strict=True)))

    def zeros(self) -> "Parameters":
        return Parameters._make([np.zeros(array.shape, np.float32) for array in self])


class Settings(NamedTuple):
    width: int  # features, without the padding
    alpha: float
    cutoff: float  # τ: a leaf is dropped where α U > τ
    objective: int  # one of the numbers in `losses`
    softmax: bool  # whether each leaf's values are logits, to be turned into probabilities
    backward: bool = True  # whether to take gradients
    blended: bool = False  # take the loss of the blended values, not the expected loss. `softmax` must be False.
    budget: float = 0.0  # the share of a row's weight that may be dropped besides
    depth: int = 0  # of the tree. Only a budget needs it


class SweepInputs(NamedTuple):
    x: np.ndarray  # (rows, stride)
    target: np.ndarray  # (rows, outputs). BLEND reads none.
    row_weight: np.ndarray  # (rows,), or UNIT_WEIGHTS


class SweepOutputs(NamedTuple):
    """The gradients are those of Σ row_weight · result."""

    results: np.ndarray  # (rows, outputs) for BLEND, else (rows, 1)
    grads: Parameters  # added to. Without `Settings.backward` it is not touched.
    grad_x: np.ndarray = NO_ROWS  # (rows, stride)


def pad(rows: np.ndarray) -> np.ndarray:
    """A 2-d array as writable, contiguous float32, with its width rounded up to whole chunks."""
    n_rows, width = rows.shape
    padding = -width % CHUNK
    if padding == 0:
        array = np.ascontiguousarray(rows, np.float32)
        return array if array.flags.writeable else array.copy()
    padded = np.zeros((n_rows, width + padding), np.float32)
    padded[:, :width] = rows
    return padded
