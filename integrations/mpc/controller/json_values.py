"""What the parts of a controller's JSON have in common: arrays that may be infinite, pairs of bounds, and keys."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..problem import arguments


def as_lists(value: np.ndarray | int) -> Any:
    """Nested lists, with null for an infinite bound, since JSON has no infinity."""
    cells = np.array(value, dtype=object)
    cells[np.isinf(value)] = None
    return cells.tolist()


def read_bounds(name: str, pair: Any, size: int) -> np.ndarray:
    """(2, size), from the [low, high] that `as_lists` wrote."""
    if not (isinstance(pair, list) and len(pair) == 2):
        raise ValueError(f"{name} must be [low, high], got {reprlib.repr(pair)}")
    low, high = pair
    return arguments.bounds(name, low, high, size)


def check_keys(name: str, document: Any, keys: Sequence[str]) -> None:
    """The document must be an object with just these keys."""
    if not (isinstance(document, dict) and set(document) == set(keys)):
        found = list(document) if isinstance(document, dict) else reprlib.repr(document)
        raise ValueError(f"{name} must be an object with the keys {', '.join(keys)}, got {found}")
