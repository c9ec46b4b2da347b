"""New rows near the real ones, for a teacher to label."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_NEIGHBOURS = 2
# Neighbours are sought in a random block of rows. That is cheap, and gives a row other neighbours each time.
_MOST_BLOCK_ROWS = 512
_LEAST_BLOCKS = 4  # a block has at most one in this many of the rows

# A row moves by a normally distributed share of the way to a neighbour. Negative shares reach past the real rows.
_STEP_MEAN = 0.1
_STEP_SPREAD = 0.5

# A *crossed* row takes this share of its values from a neighbour. That invents no value, but breaks linear relations.
_NEIGHBOURS_VALUES = 0.4

_FEW_VALUES = 32  # a column with no more is taken to be discrete


class MixedRows(NamedTuple):
    x: np.ndarray  # (rows, features)
    source: np.ndarray  # (rows,) the real row that each came from
    neighbour: np.ndarray  # (rows,) a real row near that one


def mix_rows(
    x: np.ndarray, n_rows: int, crossed_share: float, rng: np.random.Generator, check: Callable[[], None] = lambda: None
) -> MixedRows:
    """Rows of `x` that were moved toward or away from near neighbours, or crossed with them.

    Moving whole rows keeps linear relations between columns. Columns stay in their range, and those with few distinct
    values keep to these. `check` is called before each block, and raises to stop the work.
    """
    block_rows = min(_MOST_BLOCK_ROWS, max(len(x) // _LEAST_BLOCKS, _NEIGHBOURS + 1))
    sources = []
    neighbours = []
    blocks = []
    for _ in range(math.ceil(n_rows / block_rows)):
        check()
        source = rng.choice(len(x), block_rows, replace=False)
        sources.append(source)
        block, nearest = _mix_block(x[source], crossed_share, rng)
        blocks.append(block)
        neighbours.append(source[nearest])
    mixed = np.concatenate(blocks)[:n_rows].clip(x.min(axis=0), x.max(axis=0))
    _round_discrete_columns(mixed, x)
    return MixedRows(mixed, np.concatenate(sources)[:n_rows], np.concatenate(neighbours)[:n_rows])


def _mix_block(block: np.ndarray, crossed_share: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The mixed rows, and the last neighbour of each."""
    # Squared distances, less each row's own squared length, which does not change its nearest.
    points = block.astype(np.float32)
    distances = (points**2).sum(axis=1) - 2 * points @ points.T
    np.fill_diagonal(distances, np.inf)
    mixed = block.copy()
    for _ in range(_NEIGHBOURS):
        nearest = distances.argmin(axis=1)
        distances[np.arange(len(block)), nearest] = np.inf
        mixed += rng.normal(_STEP_MEAN, _STEP_SPREAD, (len(block), 1)) * (block[nearest] - block)
    crossed = np.where(rng.random(block.shape) < _NEIGHBOURS_VALUES, block[nearest], block)
    mixed = np.where(rng.random((len(block), 1)) < crossed_share, crossed, mixed)
    return mixed, nearest


def _round_discrete_columns(mixed: np.ndarray, real: np.ndarray) -> None:
    """In place, move each entry of a discrete column to the nearest value that the real rows have."""
    for mixed_column, real_column in zip(mixed.T, real.T, strict=True):
        values = np.unique(real_column)
        if len(values) <= _FEW_VALUES:
            midpoints = (values[1:] + values[:-1]) / 2
            mixed_column[:] = values[np.searchsorted(midpoints, mixed_column)]
