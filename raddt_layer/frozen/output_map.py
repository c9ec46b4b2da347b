"""The last step of a frozen tree's prediction."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from .. import checks, losses

_ARGUMENTS = {
    "log_softmax": (),
    "sigmoid": (),
    "exp": (),
    "clip": ("low", "high"),
    "tanh": ("low", "high"),
    "argmax": ("groups", "offsets"),
}


@dataclass(frozen=True)
class OutputMap:
    """Turns a leaf's values into the tree's outputs.

    | kind | arguments | output |
    |---|---|---|
    | `"log_softmax"` | | log-probabilities |
    | `"sigmoid"` | | one probability per value |
    | `"exp"` | | a positive mean, such as of a count |
    | `"clip"` | `low`, `high` per value; may be infinite | the value, clipped |
    | `"tanh"` | `low`, `high` per value | `low + (tanh(value) + 1) / 2 * (high - low)` |
    | `"argmax"` | `groups`: sizes; `offsets`, 0 by default | per group, its first largest value's index plus offset |

    With `rounded=True`, "clip" and "tanh" give the nearest whole number, and a half goes up. Their bounds are whole.

    >>> import numpy as np
    >>> OutputMap("argmax", groups=(2, 3), offsets=(0, -1))(np.array([0.0, 1.0, 5.0, 4.0, 5.0]))
    array([ 1., -1.])
    """

    kind: str
    low: tuple[float, ...] | None = None
    high: tuple[float, ...] | None = None
    groups: tuple[int, ...] | None = None
    offsets: tuple[int, ...] | None = None
    rounded: bool = False

    def __post_init__(self) -> None:
        needed = _ARGUMENTS[checks.choice("output_map kind", self.kind, list(_ARGUMENTS))]
        if self.kind == "argmax" and self.offsets is None and self.groups is not None:
            object.__setattr__(self, "offsets", np.zeros_like(checks.floats("groups", self.groups)))
        for name in ("low", "high", "groups", "offsets"):
            value = getattr(self, name)
            is_given = value is not None
            if is_given != (name in needed):
                raise ValueError(f"output_map {self.kind!r} takes {needed or 'no arguments'}, got {name}={value!r}")
            if is_given:
                object.__setattr__(self, name, _checked_argument(name, value, may_be_infinite=self.kind == "clip"))
        if len({len(getattr(self, name)) for name in needed}) > 1:
            raise ValueError(f"output_map's {needed[0]} and {needed[1]} must have the same length, got {self}")
        if self.low is not None:
            checks.interval("output_map", np.array(self.low), np.array(self.high))
        object.__setattr__(self, "rounded", bool(checks.choice("output_map's rounded", self.rounded, (True, False))))
        bounds = [*(self.low or ()), *(self.high or ())]
        if self.rounded and not (bounds and np.array_equal(bounds, np.floor(bounds))):
            raise ValueError(f"output_map can be rounded only if its low and high are whole numbers, got {self}")

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """(..., values) → (..., outputs). NaN stays NaN."""
        if self.kind == "log_softmax":
            return losses.log_softmax(values)
        if self.kind == "sigmoid":
            odds = np.exp(-np.abs(values))  # of the less likely side, so that it cannot overflow
            return np.where(values >= 0, 1, odds) / (1 + odds)
        if self.kind == "exp":
            return np.exp(values)
        if self.groups:
            return _argmax_by_group(self, values)
        low = np.array(self.low)
        high = np.array(self.high)
        if self.kind == "tanh":
            values = low + (np.tanh(values) + 1) / 2 * (high - low)
        if self.rounded:
            values = np.floor(values + 0.5)
        return np.minimum(np.maximum(values, low), high)


def count_outputs(output_map: OutputMap | None, n_values: int) -> int:
    """The number of outputs that come of leaves with so many values. Raises if the map is not for such leaves."""
    if output_map is None:
        return n_values
    expected = sum(output_map.groups or ()) or len(output_map.low or ()) or n_values
    if expected != n_values:
        raise ValueError(f"output_map is for {expected} values per leaf, but the leaves have {n_values}")
    if output_map.kind == "log_softmax" and n_values < 2:
        raise ValueError("output_map 'log_softmax' needs at least 2 values per leaf, got 1: use 'sigmoid'")
    return len(output_map.groups) if output_map.groups else n_values


def option_groups(output_map: OutputMap) -> list[tuple[slice, range]]:
    """For each output of an "argmax": which of a leaf's values score its options, and the numbers of those options."""
    sizes = output_map.groups or ()
    groups = zip(sizes, accumulate(sizes), output_map.offsets or (), strict=True)
    return [(slice(stop - size, stop), range(offset, offset + size)) for size, stop, offset in groups]


def _argmax_by_group(output_map: OutputMap, values: np.ndarray) -> np.ndarray:
    groups = option_groups(output_map)
    outputs = np.empty((*values.shape[:-1], len(groups)))
    for index, (group, options) in enumerate(groups):
        outputs[..., index] = values[..., group].argmax(axis=-1) + options.start
    missing = np.isnan(values)
    if np.count_nonzero(missing):
        outputs[missing.any(axis=-1)] = np.nan
    return outputs


def _checked_argument(name: str, value: object, may_be_infinite: bool) -> tuple[float, ...]:
    """A tuple of floats for `low` and `high`, and of integers for `groups` and `offsets`."""
    label = f"output_map's {name}"
    array = np.atleast_1d(checks.floats(label, value))
    if array.ndim != 1 or len(array) == 0:
        raise ValueError(f"{label} must be a sequence of numbers, got shape {array.shape}")
    if not may_be_infinite:
        checks.finite(label, array)
    if name in ("low", "high"):
        return tuple(array.tolist())
    least = 1 if name == "groups" else -checks.MAX_WIDTH
    return tuple(checks.integer(label, checks.whole(entry), least, checks.MAX_WIDTH) for entry in array.tolist())
