"""Signals as 16-bit integers, sums of them that cannot overflow, and the error that this makes.

A signal is held as a *count*, round((value - offset) * scale). Scales are powers of two, so whole numbers stay exact.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import checks
from .writer import Tables

LIMIT = 2**14 - 1  # of a count. An int16 has room beyond it, by which the C knows a signal outside its scale
INPUT_SATURATED = 1
OUTPUT_SATURATED = 2

_INT16 = np.iinfo(np.int16)
_INT32_MAX = 2**31 - 1
_HEADROOM = 2  # a scale holds at least so many times the range of the rows
_NEAR = 8  # ranges of the rows: a bound that is farther from them stands for none, as 1e6 often does
_TOLERANCE = 0.02  # of an output's standard deviation: a row with a larger error is off
_MAX_OFF = 0.01  # of the rows
_TEST_CASES = 12
_TEST_EXTREMES = 4


class Scale(NamedTuple):
    """How each of some signals is counted. Both arrays are (signals,)."""

    scale: np.ndarray
    offset: np.ndarray

    @classmethod
    def uniform(cls, scale: float, n_signals: int) -> "Scale":
        return cls(np.full(n_signals, float(scale)), np.zeros(n_signals))

    @classmethod
    def around(cls, rows: np.ndarray, bounds: np.ndarray | None = None) -> "Scale":
        """The finest that holds the rows (rows, signals) with room to spare, and any bounds (2, signals) near them."""
        ends = np.stack([rows.min(axis=0), rows.max(axis=0)])
        if bounds is not None:
            width = np.ptp(ends, axis=0)
            is_near = np.isfinite(bounds) & ((np.abs(bounds - ends) <= _NEAR * width) | (width == 0))
            ends = np.vstack([ends, np.where(is_near, bounds, ends)])
        low, high = ends.min(axis=0), ends.max(axis=0)
        center = low / 2 + high / 2
        half = np.where(high > low, high / 2 - low / 2, np.where(center == 0, 1, np.abs(center)))

        # An offset is one more step for the caller, so there is none where it would gain only about one bit.
        grid = power_of_two_below(half)
        offset = np.where(np.abs(center) <= 2 * half, 0, np.round(center / grid) * grid)
        scale = power_of_two_below(LIMIT / (np.abs(center - offset) + _HEADROOM * half))

        # Whole numbers give up their room to spare before their last digit.
        is_tight = (scale < 1) & (half <= LIMIT) & are_whole(rows)
        return cls(np.where(is_tight, 1, scale), np.where(is_tight, np.floor(center), offset))

    def take(self, signals: Any) -> "Scale":
        return Scale(self.scale[signals], self.offset[signals])

    def encode(self, values: Any, dtype: Any = np.int16) -> np.ndarray:
        """(..., signals) the counts, or the nearest that `dtype` holds."""
        largest = np.iinfo(dtype).max
        return np.rint((values - self.offset) * self.scale).clip(-largest, largest).astype(dtype)

    def decode(self, counts: np.ndarray) -> np.ndarray:
        return counts / self.scale + self.offset

    def inward(self, bounds: np.ndarray) -> np.ndarray:
        """Bounds (2, signals) as counts that lie within them. A pair with no count between goes to the nearest."""
        low, high = ((bounds - self.offset) * self.scale).clip(-_INT16.max, _INT16.max)
        inner = np.stack([np.ceil(low), np.floor(high)])
        return np.where(inner[0] <= inner[1], inner, np.rint(low)).astype(np.int16)


def is_integer(dtype: Any) -> bool:
    return dtype is np.int16 or str(dtype).removeprefix("torch.") == "int16"


def required(x: Any) -> Any:
    if x is None:
        raise ValueError("dtype='int16' needs x: typical rows, from which each signal's scale is chosen, got None")
    return x


def are_whole(rows: np.ndarray) -> np.ndarray:
    return np.asarray((rows == np.rint(rows)).all(axis=0))


def power_of_two_below(values: Any) -> np.ndarray:
    return np.ldexp(0.5, np.frexp(values)[1])


def whole_sums(
    weight: np.ndarray, constant: np.ndarray, anchor: np.ndarray, max_factor: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sums `weight @ counts + constant`, each times the largest power of two at which it cannot overflow.

    Args:
        weight, constant: (sums, signals) and (sums,).
        anchor: (sums, signals), counts within the limit. There each constant makes up for its rounded weights.

    Returns:
        The weights, which int16 holds; the constants, still to be rounded; and the factors, up to `max_factor`.
        Σ|weight| * LIMIT + |constant| + 1 fits an int32, and so does each partial sum, in any order.
    """
    size = np.abs(weight).sum(axis=1) * LIMIT + np.abs(constant)
    checks.finite("the largest sums of the tree, in counts,", size)
    # Rounding adds at most 1/2 to a weight, and never more than the weight itself. It adds as much to the constant.
    room = np.maximum(_INT32_MAX - np.count_nonzero(weight, axis=1) * LIMIT, _INT32_MAX // 3) - 2
    with np.errstate(divide="ignore", over="ignore"):
        largest = np.minimum(room / size, _INT16.max / np.abs(weight).max(axis=1))
    factor = power_of_two_below(np.minimum(largest, max_factor))
    exact = weight * factor[:, None]
    rounded = np.rint(exact)
    return rounded, constant * factor + ((exact - rounded) * anchor).sum(axis=1), factor


def saturated(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The counts (rows, signals) within the limit, and (rows,) whether any lay beyond it."""
    within = counts.clip(-LIMIT, LIMIT)
    return within, (within != counts).any(axis=1)


class Error(NamedTuple):
    """What integers change on some rows."""

    is_moved: np.ndarray  # (rows,) which reach another leaf
    size: np.ndarray  # (rows, outputs) the absolute errors
    tolerance: np.ndarray  # (outputs,) the error beyond which a row is off

    @classmethod
    def of(cls, wanted: np.ndarray, counts: np.ndarray, scale: Scale, is_moved: np.ndarray, chooses: bool) -> "Error":
        """An output that `chooses` must be the same choice, and one that never varies be within one count."""
        if chooses:
            wanted = scale.decode(scale.encode(wanted))
        tolerance = np.where(np.ptp(wanted, axis=0) > 0, _TOLERANCE * wanted.std(axis=0), 1 / scale.scale)
        return cls(is_moved, np.abs(scale.decode(counts) - wanted), np.zeros_like(tolerance) if chooses else tolerance)

    @property
    def is_off(self) -> np.ndarray:
        return np.asarray((self.size > self.tolerance).any(axis=1))

    def check(self, blame: Callable[[], np.ndarray], features: Sequence[str], outputs: Sequence[str]) -> None:
        """Refuse if too many rows are off; one never is. `blame` gives each feature's part in that, or all zeros."""
        n_off = np.count_nonzero(self.is_off)
        if n_off <= max(1, _MAX_OFF * len(self.size)):
            return
        parts = blame()
        if parts.any():
            cause = f"the feature {features[int(parts.argmax())]!r}"
            remedy = (
                "If it has far values, leave them out of x, so that they saturate. If a split tests it far from "
                "the rows, prune that split. If it nearly repeats another feature, their large weights cancel: fit "
                "again without it."
            )
        else:
            cause = f"the output {outputs[(self.size > self.tolerance).sum(axis=0).argmax()]!r}"
            remedy = "Prune or bound the leaves whose values lie far from the others."
        raise ValueError(
            f"16 bits are too coarse for {cause}: {n_off} of the {len(self.size)} rows of x get another choice, or an "
            f"output that is off by more than {_TOLERANCE:.0%} of its standard deviation, and at most {_MAX_OFF:.0%} "
            f"may. {remedy} Or use dtype='float', or accept the error with check_precision=False."
        )


def self_test_counts(counts: np.ndarray) -> np.ndarray:
    """Inputs for a self-test, always the same. They are drawn, so that no row of the user's ends up in the file.

    The first fill the range of `counts` (rows, signals), the next lie near 0, and the last are int16's extremes.
    """
    rng = np.random.default_rng(0)
    drawn = rng.integers(counts.min(axis=0), counts.max(axis=0), (_TEST_CASES, counts.shape[1]), endpoint=True)
    extremes = rng.choice([_INT16.min, _INT16.max], (_TEST_EXTREMES, counts.shape[1]))
    return np.vstack([drawn, drawn[:2] // [[16], [256]], extremes])


def exact_test_tables(given: np.ndarray, outputs: np.ndarray, status: np.ndarray) -> Tables:
    """What the macro `self_test` of parts.c reads. A case must give just these outputs, followed by this status."""
    results = np.column_stack([outputs, status]).astype(np.int16)
    return {"test_given": given.astype(np.int16), "test_low": results, "test_high": results}
