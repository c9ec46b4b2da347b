"""Statistics of columns whose rows come in blocks, perhaps on several ranks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# Calls a function of values (rows, columns) and positive weights (rows,) on every block that has rows, and lists the
# results. Each call is one pass over the table.
Blocks = Callable[[Callable[[np.ndarray, np.ndarray], Any]], list[Any]]

_ROUNDING = 1e-14  # values that differ by less than this share of their size count as the same
_TAIL_ONE_IN = 200  # the central range leaves out one row in so many at each end
_MIN_ROWS_FOR_TAILS = 20  # of fewer rows, none is left out
_OUTLIER_RANGES = 100  # an outlier lies this many central ranges outside of its column's central range


class Moments(NamedTuple):
    """Each is (columns,)."""

    mean: np.ndarray
    scale: np.ndarray  # the standard deviation; for a constant column, a number large enough to erase its rounding
    varies: np.ndarray


def moments(blocks: Blocks) -> Moments:
    """The weighted mean and standard deviation, in three passes."""
    extremes = np.concatenate(blocks(lambda x, _: [x.min(axis=0), x.max(axis=0)]))

    # Sums are of (x - origin) / unit, which lies within ±1, so that squares neither overflow nor vanish.
    origin = extremes[0]
    reach = np.abs(extremes - origin).max(axis=0)
    varies = reach > _ROUNDING * np.abs(origin)
    unit = np.where(varies, reach, 1)

    sums = np.sum(blocks(lambda x, weight: np.append(weight @ ((x - origin) / unit), weight.sum())), axis=0)
    mass = sums[-1]
    mean = np.where(varies, origin + sums[:-1] / mass * reach, origin)

    squares = sum(blocks(lambda x, weight: weight @ np.square((x - mean) / unit)))
    deviation = np.sqrt(squares / mass) * reach
    varies &= deviation > 0
    return Moments(mean, np.where(varies, deviation, np.maximum(np.abs(origin), 1)), varies)


def central_range(sample: np.ndarray) -> np.ndarray:
    """(2, columns): the lowest and highest value without the outer half percent on each side."""
    n_tail = max(1, len(sample) // _TAIL_ONE_IN) if len(sample) >= _MIN_ROWS_FOR_TAILS else 0
    positions = [n_tail, -1 - n_tail]
    return np.partition(sample, positions, axis=0)[positions]


def outlier_clip(blocks: Blocks, central: np.ndarray) -> np.ndarray | None:
    """Bounds (2, columns) that take outliers to the range of the other values in their column; None if there is none.

    One outlier would flatten the rest of its column under scaling, and ruin every least-squares fit that it enters.
    `central` is the `central_range`. Columns without outliers get infinite bounds.
    """
    with np.errstate(over="ignore"):
        margin = np.where(central[1] > central[0], _OUTLIER_RANGES * (central[1] - central[0]), np.inf)
        low = central[0] - margin
        high = central[1] + margin

    def survey(x: np.ndarray, _: np.ndarray) -> list[np.ndarray]:
        """For each column: the lowest and highest ordinary value, and whether there is an outlier."""
        ordinary = (x >= low) & (x <= high)
        if ordinary.all():
            return [x.min(axis=0), x.max(axis=0), np.zeros(len(low))]
        lowest = np.where(ordinary, x, np.inf).min(axis=0)
        highest = np.where(ordinary, x, -np.inf).max(axis=0)
        return [lowest, highest, ~ordinary.all(axis=0)]

    lows, highs, has_outlier = np.swapaxes(blocks(survey), 0, 1)  # each (blocks, columns)
    if not has_outlier.any():
        return None
    return np.where(has_outlier.any(axis=0), [lows.min(axis=0), highs.max(axis=0)], [[-np.inf], [np.inf]])
