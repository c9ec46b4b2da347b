"""New rows near the real ones, for a teacher to label."""

from collections.abc import Callable

import numpy as np

_BLOCK = 512
_FEW_VALUES = 32


def mix_rows(
    x: np.ndarray, n_rows: int, rng: np.random.Generator, check: Callable[[], None] = lambda: None
) -> tuple[np.ndarray, np.ndarray]:
    """Rows moved toward or away from two near neighbours, and the row that each came from.

    Mixing whole rows keeps linear relations between columns. Columns stay in their range, and those with few distinct
    values keep to these.
    """
    size, sources, mixed = min(_BLOCK, max(len(x) // 4, 3)), [], []
    for _ in range(-(-n_rows // size)):
        check()
        sources.append(rng.choice(len(x), size, replace=False))
        block = x[sources[-1]]
        rough = block.astype(np.float32)
        distances = (rough**2).sum(axis=1) - 2 * rough @ rough.T
        np.fill_diagonal(distances, np.inf)
        rows = block.copy()
        for _ in range(2):
            nearest = distances.argmin(axis=1)
            distances[np.arange(size), nearest] = np.inf
            rows += rng.normal(0.1, 0.5, (size, 1)) * (block[nearest] - block)
        mixed.append(rows)
    result = np.concatenate(mixed)[:n_rows].clip(x.min(axis=0), x.max(axis=0))
    for column, real in zip(result.T, x.T, strict=True):
        if len(values := np.unique(real)) <= _FEW_VALUES:
            column[:] = values[np.searchsorted((values[1:] + values[:-1]) / 2, column)]
    return result, np.concatenate(sources)[:n_rows]
