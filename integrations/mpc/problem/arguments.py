"""Matrices and bounds as engineers write them, checked and brought to one shape."""

import math
import numbers
import reprlib
from typing import Any

import numpy as np

_NO_BOUND = 1e20  # solvers write infinity as 1e20 or 1e30
_LARGEST = 1e100  # of an entry of a matrix, so that products do not overflow


def _is_real(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    whole = _is_real(value) and value % 1 == 0
    if not (whole and low <= value <= high):
        accepted = f"of at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise ValueError(f"{name} must be an integer {accepted}, got {reprlib.repr(value)}")
    return int(value)


def numbers_in(name: str, value: Any, missing: float | None = None) -> np.ndarray:
    """A float64 copy. With `missing`, None stands for it and infinities are allowed."""
    cells = np.array(value.tolist() if hasattr(value, "tolist") else value, dtype=object)
    flat: list[Any] = [missing if cell is None else cell for cell in cells.ravel()]
    for cell in flat:
        if not _is_real(cell):
            raise ValueError(f"{name} must be a rectangular array of real numbers, got the entry {reprlib.repr(cell)}")
        if cell != cell or (missing is None and abs(cell) > _LARGEST):
            raise ValueError(f"{name} must hold finite numbers{', or None for no bound' * bool(missing)}, got {cell}")
    if missing is not None:
        flat = [cell if abs(cell) < _NO_BOUND else math.inf if cell > 0 else -math.inf for cell in flat]
    return np.array(flat, np.float64).reshape(cells.shape)


def positive(name: str, value: Any) -> float:
    if (array := numbers_in(name, value)).ndim or array <= 0:
        raise ValueError(f"{name} must be a positive number, got {reprlib.repr(value)}")
    return float(array)


def matrix(name: str, value: Any, rows: int | None, columns: int | None) -> np.ndarray:
    """None is any size. A flat list is one row or one column, whichever the known size allows."""
    given = numbers_in(name, value)
    array = given if given.ndim > 1 else given.reshape(-1, 1) if columns in (None, 1) else given.reshape(1, -1)
    array = array.T if given.ndim < 2 and rows == 1 and columns is None else array
    if array.ndim != 2 or array.size == 0 or rows not in (None, len(array)) or columns not in (None, array.shape[1]):
        raise ValueError(f"{name} must have shape ({rows or 'any'}, {columns or 'any'}), got {given.shape}")
    return array


def vector(name: str, value: Any, size: int, missing: float | None = None) -> np.ndarray:
    """One number stands for all entries."""
    array = numbers_in(name, value, missing)
    if array.ndim and array.shape not in ((size,), (size, 1), (1, size)):
        raise ValueError(f"{name} must be one number or a list of {size}, got shape {array.shape}")
    return np.broadcast_to(array.ravel(), size).copy()


def weight(name: str, value: Any, size: int, *, definite: bool = False) -> np.ndarray:
    """A symmetric cost matrix, from a number, a diagonal or the whole."""
    array = numbers_in(name, value)
    if array.shape not in ((), (size,), (size, size)):
        raise ValueError(f"{name} must be a number, a diagonal of {size} or {size} × {size}, got shape {array.shape}")
    array = array if array.ndim == 2 else np.eye(size) * array
    scale = np.sqrt(np.where(array.diagonal() != 0, np.abs(array.diagonal()), np.abs(array).max() or 1))
    balanced = array / scale / scale[:, None]  # so that the units of the states do not matter
    if np.abs(balanced - balanced.T).max() > 1e-6:
        i, j = np.unravel_index(np.abs(balanced - balanced.T).argmax(), array.shape)
        raise ValueError(f"{name} must be symmetric, got {array[i, j]} at [{i}, {j}] and {array[j, i]} at [{j}, {i}]")
    if np.linalg.eigvalsh(balanced)[0] < (1e-12 if definite else -1e-9):
        kind = "definite" if definite else "semidefinite"
        raise ValueError(f"{name} must be positive {kind}, got the eigenvalue {np.linalg.eigvalsh(array)[0]:.3g}")
    return (array + array.T) / 2


def bounds(stem: str, low: Any, high: Any, size: int) -> np.ndarray:
    """(2, size) from `stem`_min and `stem`_max."""
    pair = np.stack([vector(f"{stem}_min", low, size, -math.inf), vector(f"{stem}_max", high, size, math.inf)])
    if len(crossed := np.flatnonzero((pair[0] > pair[1]) | (pair[0] == math.inf) | (pair[1] == -math.inf))):
        i = crossed[0]
        raise ValueError(f"{stem}_min must be at most {stem}_max, got crossed bounds {pair[:, i].tolist()} at [{i}]")
    return pair


def box(stem: str, pair: np.ndarray) -> np.ndarray:
    """Bounds that can be sampled from."""
    if len(unbounded := np.flatnonzero(~np.isfinite(pair).all(axis=0))):
        i = unbounded[0]
        raise ValueError(f"{stem}_min and {stem}_max must be given and finite, got {pair[:, i].tolist()} at [{i}]")
    return pair


def names(name: str, value: Any, size: int, letter: str) -> tuple[str, ...]:
    if value is None:
        return tuple(f"{letter}{i}" for i in range(size))
    if isinstance(value, str) and size == 1:
        return (value,)
    if not (isinstance(value, list | tuple | np.ndarray) and len(value) == size == len(set(map(str, value)))):
        raise ValueError(f"{name} must be a list of {size} different names, got {reprlib.repr(value)}")
    return tuple(map(str, value))


def states(x: Any, state_names: tuple[str, ...]) -> np.ndarray:
    """(..., states) as float64."""
    array = np.asarray(x.detach().cpu().double() if hasattr(x, "detach") else x)
    if array.dtype.kind not in "iuf" or array.shape[-1:] != (len(state_names),):
        raise ValueError(
            f"x must be numbers of shape (..., {len(state_names)}), for {', '.join(state_names)}, "
            f"got {array.dtype} of shape {array.shape}"
        )
    return array.astype(np.float64, copy=False)


def share(name: str, value: Any, high: float) -> float:
    if (array := numbers_in(name, value)).ndim or not 0 <= array <= high:
        raise ValueError(f"{name} must be a share from 0 to {high}, such as 0.01 for 1 %, got {reprlib.repr(value)}")
    return float(array)


def generator(seed: Any) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else integer("seed", seed, 0))
