"""Statistics of columns whose rows come in blocks, perhaps on several ranks."""

from collections.abc import Callable
from typing import Any

import numpy as np

# Calls a function of (values, positive weights) on every block that has rows, and lists the results.
Blocks = Callable[[Callable[[np.ndarray, np.ndarray], Any]], list[Any]]

_WILD = 100  # a cell is wild if it lies this many times its column's central range outside of that range


def moments(blocks: Blocks) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's weighted mean and standard deviation, and whether it varies. A column that is constant up to
    rounding gets a scale that makes it 0."""
    ends = np.concatenate(blocks(lambda x, _: [x.min(axis=0), x.max(axis=0)]))
    origin, reach = ends[0], np.abs(ends - ends[0]).max(axis=0)
    varies = reach > 1e-14 * np.abs(origin)
    unit = np.where(varies, reach, 1)  # so that squares neither overflow nor vanish
    sums = np.sum(blocks(lambda x, weight: np.append(weight @ ((x - origin) / unit), weight.sum())), axis=0)
    mean = origin + sums[:-1] / sums[-1] * reach * varies
    scale = np.sqrt(sum(blocks(lambda x, weight: weight @ np.square((x - mean) / unit))) / sums[-1]) * reach
    return mean, np.where(varies & (scale > 0), scale, np.maximum(np.abs(origin), 1)), varies & (scale > 0)


def central_range(sample: np.ndarray) -> np.ndarray:
    """(2, columns): without the outer half percent on each side."""
    trim = max(1, len(sample) // 200) * (len(sample) >= 20)
    return np.partition(sample, (trim, -1 - trim), axis=0)[[trim, -1 - trim]]


def taming_clip(blocks: Blocks, central: np.ndarray) -> np.ndarray | None:
    """(2, columns) that takes wild cells to the range of the others in their column; None if there is none.

    One such cell would flatten the rest of its column under scaling, and ruin every least-squares fit that it enters.
    """
    with np.errstate(over="ignore"):
        margin = np.where(central[1] > central[0], _WILD * (central[1] - central[0]), np.inf)
        low, high = central[0] - margin, central[1] + margin

    def survey(x: np.ndarray, _: np.ndarray) -> list[np.ndarray]:
        tame = (x >= low) & (x <= high)
        if tame.all():
            return [x.min(axis=0), x.max(axis=0), np.zeros(len(low))]
        return [np.where(tame, x, np.inf).min(axis=0), np.where(tame, x, -np.inf).max(axis=0), ~tame.all(axis=0)]

    lows, highs, wild = np.swapaxes(blocks(survey), 0, 1)
    clip = np.where(wild.any(axis=0), [lows.min(axis=0), highs.max(axis=0)], [[-np.inf], [np.inf]])
    return clip if wild.any() else None
