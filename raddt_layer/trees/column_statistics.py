"""Statistics of columns whose rows come in blocks, perhaps on several ranks."""

from collections.abc import Callable
from typing import Any

import numpy as np

# Calls a function of values (rows, columns) and positive weights (rows,) on every block that has rows, and lists the
# results. Each call is one pass over the table.
Blocks = Callable[[Callable[[np.ndarray, np.ndarray], Any]], list[Any]]

_ROUNDING = 1e-14  # values that differ by less than this share of their size count as the same
_TAIL_ONE_IN = 200  # the central range leaves out one row in so many at each end
_MIN_ROWS_FOR_TAILS = 20  # of fewer rows, none is left out
_OUTLIER_RANGES = 100  # an outlier lies this many central ranges outside of its column's central range
_FILL_VALUE_RANGES = 1e8  # so far outside lies only a code for "unknown", such as 1e20
_UNBOUNDED = np.array([[-np.inf], [np.inf]])


def column_range(values: np.ndarray) -> np.ndarray:
    """(2, columns): the lowest and highest value of each."""
    return np.stack([values.min(axis=0), values.max(axis=0)])


def moments(blocks: Blocks) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each column's weighted mean, its scale, whether it varies, and the `column_range`, in three passes.

    The scale is the standard deviation. For a constant column it is a number large enough to erase its rounding.
    """
    extremes = np.concatenate(blocks(lambda x, _: column_range(x)))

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
    return mean, np.where(varies, deviation, np.maximum(np.abs(origin), 1)), varies, column_range(extremes)


def central_range(sample: np.ndarray) -> np.ndarray:
    """(2, columns): the lowest and highest value without the outer half percent on each side."""
    n_tail = max(1, len(sample) // _TAIL_ONE_IN) if len(sample) >= _MIN_ROWS_FOR_TAILS else 0
    positions = [n_tail, -1 - n_tail]
    return np.partition(sample, positions, axis=0)[positions]


def feature_clip(blocks: Blocks, central: np.ndarray) -> np.ndarray | None:
    """Bounds (2, columns) that bring outliers near the other values of their column; None if there is none.

    One outlier would flatten the rest of its column under scaling, and ruin every least-squares fit that it enters.
    But such rows may be what a model is for. So they stay as far from the others as those are wide, and a split can set
    them apart. `central` is the `central_range`. Columns without outliers get infinite bounds.
    """
    others, has_outlier = _range_within(blocks, _widened(central, _OUTLIER_RANGES))
    if not has_outlier.any():
        return None
    return np.where(has_outlier.any(axis=0), np.where(has_outlier, _widened(others, 1), others), _UNBOUNDED)


def target_clip(blocks: Blocks, central: np.ndarray) -> np.ndarray | None:
    """As `feature_clip`, but rare large targets make up the mean, so only wild ones are taken to the others' range.

    A value is wild if it is an outlier even to the range of all the other rows, or beyond any scale that they share.
    """
    places = [0, 1, -2, -1]
    by_block = blocks(lambda x, _: x if len(x) <= len(places) else np.partition(x, places, axis=0)[places])
    ends = np.sort(np.concatenate(by_block), axis=0)
    if len(ends) < len(places):
        return None
    all_but_one = np.stack([np.minimum(ends[1], central[0]), np.maximum(ends[-2], central[1])])
    fence = _widened(all_but_one, _OUTLIER_RANGES).clip(*_widened(central, _FILL_VALUE_RANGES))
    others, is_wild = _range_within(blocks, np.where(central[1] > central[0], fence, _UNBOUNDED))
    return np.where(is_wild, others, _UNBOUNDED) if is_wild.any() else None


def _widened(ranges: np.ndarray, n_widths: float) -> np.ndarray:
    """(2, columns), by so many of their widths on each side. One of width 0 says nothing of what is far: no bounds."""
    low, high = ranges
    with np.errstate(over="ignore"):
        margin = np.where(high > low, n_widths * (high - low), np.inf)
        return np.stack([low - margin, high + margin])


def _range_within(blocks: Blocks, fence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest value within the fence, and whether any lies below and above it. All are (2, columns)."""

    def survey(x: np.ndarray, _: np.ndarray) -> list[np.ndarray]:
        lowest, highest = column_range(x)
        is_beyond = [lowest < fence[0], highest > fence[1]]
        if np.any(is_beyond):
            is_within = (x >= fence[0]) & (x <= fence[1])
            lowest = np.where(is_within, x, np.inf).min(axis=0)
            highest = np.where(is_within, x, -np.inf).max(axis=0)
        return [lowest, highest, *is_beyond]

    lows, highs, below, above = np.swapaxes(blocks(survey), 0, 1)  # each (blocks, columns)
    return np.stack([lows.min(axis=0), highs.max(axis=0)]), np.stack([below.any(axis=0), above.any(axis=0)])
