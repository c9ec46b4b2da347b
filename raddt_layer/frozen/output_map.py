"""The last step of a frozen tree's prediction."""

from dataclasses import dataclass

import numpy as np

from .. import checks

_ARGUMENTS = {
    "log_softmax": (),
    "sigmoid": (),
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
    | `"clip"` | `low`, `high` per value; may be infinite | the value, clipped |
    | `"tanh"` | `low`, `high` per value | `low + (tanh(value) + 1) / 2 * (high - low)` |
    | `"argmax"` | `groups`: sizes; `offsets`, 0 by default | per group, its first largest value's index plus offset |

    >>> import numpy as np
    >>> OutputMap("argmax", groups=(2, 3), offsets=(0, -1))(np.array([0.0, 1.0, 5.0, 4.0, 5.0]))
    array([ 1., -1.])
    """

    kind: str
    low: tuple[float, ...] | None = None
    high: tuple[float, ...] | None = None
    groups: tuple[int, ...] | None = None
    offsets: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        needed = _ARGUMENTS[checks.choice("output_map kind", self.kind, list(_ARGUMENTS))]
        if self.kind == "argmax" and self.offsets is None and self.groups is not None:
            object.__setattr__(self, "offsets", np.zeros_like(checks.floats("groups", self.groups)))
        for name in ("low", "high", "groups", "offsets"):
            value = getattr(self, name)
            if (value is None) == (name in needed):
                raise ValueError(f"output_map {self.kind!r} takes {needed or 'no arguments'}, got {name}={value!r}")
            if value is not None:
                object.__setattr__(self, name, _entries(name, value, may_be_infinite=self.kind == "clip"))
        if needed and len(getattr(self, needed[0])) != len(getattr(self, needed[1])):
            raise ValueError(f"output_map's {needed[0]} and {needed[1]} must have the same length, got {self}")
        if self.low is not None:
            checks.interval("output_map", np.array(self.low), np.array(self.high))

    def _check_values(self, n_values: int) -> None:
        expected = sum(self.groups) if self.groups else len(self.low) if self.low else n_values
        if expected != n_values:
            raise ValueError(f"output_map is for {expected} values per leaf, but the leaves have {n_values}")
        if self.kind == "log_softmax" and n_values < 2:
            raise ValueError("output_map 'log_softmax' needs at least 2 values per leaf, got 1: use 'sigmoid'")

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """(..., values) → (..., outputs). NaN stays NaN."""
        if self.kind == "log_softmax":
            shifted = values - values.max(axis=-1, keepdims=True)
            return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
        if self.kind == "sigmoid":
            small = np.exp(-np.abs(values))
            return np.where(values >= 0, 1, small) / (1 + small)
        if self.groups and self.offsets:
            out, start = np.empty((*values.shape[:-1], len(self.groups))), 0
            for index, (size, offset) in enumerate(zip(self.groups, self.offsets, strict=True)):
                out[..., index] = values[..., start : start + size].argmax(axis=-1) + offset
                start += size
            if np.count_nonzero(missing := np.isnan(values)):
                out[missing.any(axis=-1)] = np.nan
            return out
        low, high = np.array(self.low), np.array(self.high)
        if self.kind == "tanh":
            values = low + (np.tanh(values) + 1) / 2 * (high - low)
        return np.minimum(np.maximum(values, low), high)


def _entries(name: str, value: object, may_be_infinite: bool) -> tuple[float, ...]:
    label = f"output_map's {name}"
    array = np.atleast_1d(checks.floats(label, value))
    if array.ndim != 1 or len(array) == 0:
        raise ValueError(f"{label} must be a sequence of numbers, got shape {array.shape}")
    entries = (array if may_be_infinite else checks.finite(label, array)).tolist()
    if name in ("low", "high"):
        return tuple(entries)
    least = 1 if name == "groups" else -checks.MAX_WIDTH
    return tuple(checks.integer(label, int(v) if v % 1 == 0 else v, least, checks.MAX_WIDTH) for v in entries)
