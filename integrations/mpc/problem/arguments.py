"""Matrices and bounds as engineers write them, checked and brought to one shape.

Each function takes the argument's `name`, for its error message, and its `value`.
"""

import math
import numbers
import reprlib
from typing import Any

import numpy as np

from raddt_layer import checks

_NO_BOUND = 1e20  # solvers write infinity as 1e20 or 1e30
_LARGEST = 1e100  # of an entry of a matrix, so that products do not overflow

# These three apply to a weight that is scaled to a diagonal of 1.
_ASYMMETRY = 1e-6  # allowed, since a matrix may have been printed with few digits
_DEFINITE = 1e-12  # an eigenvalue below this cannot be told from 0
_SEMIDEFINITE = -1e-9  # an eigenvalue of 0 may come out this far below it


def whole(value: Any) -> Any:
    """A whole number of any type as an int, such as the 6.0 of a JSON file. Anything else stays as it is."""
    if _is_real(value) and value % 1 == 0:
        return int(value)
    return value


def flag(name: str, value: Any) -> bool:
    """True or False. A file from MATLAB may hold 1 or 0, and None is False."""
    if value is None or (isinstance(value, numbers.Real | np.bool_) and value in (0, 1)):
        return bool(value)
    raise ValueError(f"{name} must be True or False, got {reprlib.repr(value)}")


def refuse_without(missing: str, **dependent: Any) -> None:
    """The arguments `dependent` mean nothing without another, which is `missing`."""
    for name, value in dependent.items():
        if value is not None:
            raise ValueError(f"{name} needs {missing}, got None")


def share(name: str, value: Any, high: float) -> float:
    """One number from 0 to `high`."""
    array = numbers_in(name, value)
    if array.ndim > 0 or not 0 <= array <= high:
        raise ValueError(f"{name} must be a share from 0 to {high}, such as 0.01 for 1 %, got {reprlib.repr(value)}")
    return float(array)


def generator(seed: Any) -> np.random.Generator:
    """The random numbers for the argument `seed`, which may be None."""
    if seed is None:
        return np.random.default_rng()
    return np.random.default_rng(checks.integer("seed", whole(seed), 0))


def numbers_in(name: str, value: Any, missing: float | None = None) -> np.ndarray:
    """A float64 copy of any shape, with finite entries.

    For bounds, give the infinity that None stands for as `missing`. Entries may then be infinite, and huge ones are.
    """
    cells = np.array(value.tolist() if hasattr(value, "tolist") else value, dtype=object)
    if missing is None:
        entries = [_finite_entry(name, cell) for cell in cells.ravel()]
    else:
        entries = [missing if cell is None else _bound_entry(name, cell) for cell in cells.ravel()]
    return np.array(entries, np.float64).reshape(cells.shape)


def matrix(name: str, value: Any, rows: int | None, columns: int | None) -> np.ndarray:
    """(rows, columns), where None is any size. A flat list is one row or one column, as the known size allows."""
    given = numbers_in(name, value)
    if given.ndim > 1:
        array = given
    elif columns == 1 or (columns is None and rows != 1):
        array = given.reshape(-1, 1)
    else:
        array = given.reshape(1, -1)

    is_matrix = array.ndim == 2 and array.size > 0
    if not (is_matrix and rows in (None, array.shape[0]) and columns in (None, array.shape[1])):
        raise ValueError(f"{name} must have shape ({rows or 'any'}, {columns or 'any'}), got {given.shape}")
    return array


def plant(A: Any, B: Any) -> tuple[np.ndarray, np.ndarray]:
    """A as (states, states) and B as (states, inputs)."""
    n_states = len(np.atleast_1d(numbers_in("A", A)))
    return matrix("A", A, n_states, n_states), matrix("B", B, n_states, None)


def vector(name: str, value: Any, size: int, missing: float | None = None) -> np.ndarray:
    """(size,), from a list, a row or a column. One number stands for all entries."""
    array = numbers_in(name, value, missing)
    if array.shape not in ((), (size,), (size, 1), (1, size)):
        raise ValueError(f"{name} must be one number or a list of {size}, got shape {array.shape}")
    return np.broadcast_to(array.ravel(), size).copy()


def weight(name: str, value: Any, size: int) -> np.ndarray:
    """A symmetric, positive semidefinite cost matrix (size, size), from a number, a diagonal or the whole."""
    array = numbers_in(name, value)
    if array.shape not in ((), (size,), (size, size)):
        raise ValueError(f"{name} must be a number, a diagonal of {size} or {size} × {size}, got shape {array.shape}")
    if array.ndim < 2:
        array = np.eye(size) * array

    balanced = _with_unit_diagonal(array)
    asymmetry = np.abs(balanced - balanced.T)
    if asymmetry.max() > _ASYMMETRY:
        i, j = np.unravel_index(asymmetry.argmax(), array.shape)
        raise ValueError(f"{name} must be symmetric, got {array[i, j]} at [{i}, {j}] and {array[j, i]} at [{j}, {i}]")
    if np.linalg.eigvalsh(balanced)[0] < _SEMIDEFINITE:
        raise ValueError(f"{name} must be positive semidefinite, got the eigenvalue {np.linalg.eigvalsh(array)[0]:.3g}")
    return (array + array.T) / 2


def optional_weight(name: str, value: Any, size: int) -> np.ndarray:
    """As `weight`. One that is left out is 0."""
    return weight(name, 0 if value is None else value, size)


def is_definite(weight: np.ndarray) -> bool:
    """Whether this weight charges for every direction."""
    return bool(np.linalg.eigvalsh(_with_unit_diagonal(weight))[0] >= _DEFINITE)


def bounds(stem: str, low: Any, high: Any, size: int) -> np.ndarray:
    """(2, size): lower and upper bounds, from the arguments `stem`_min and `stem`_max."""
    low = vector(f"{stem}_min", low, size, -math.inf)
    high = vector(f"{stem}_max", high, size, math.inf)
    pair = np.stack([low, high])
    crossed = (low > high) | (low == math.inf) | (high == -math.inf)
    if crossed.any():
        i = crossed.argmax()
        raise ValueError(f"{stem}_min must be at most {stem}_max, got crossed bounds {pair[:, i].tolist()} at [{i}]")
    return pair


def box(stem: str, pair: np.ndarray) -> np.ndarray:
    """The bounds `pair`, if they are all finite, so that one can sample between them."""
    unbounded = ~np.isfinite(pair).all(axis=0)
    if unbounded.any():
        i = unbounded.argmax()
        raise ValueError(f"{stem}_min and {stem}_max must be given and finite, got {pair[:, i].tolist()} at [{i}]")
    return pair


def range_of(stem: str, low: Any, high: Any, size: int) -> np.ndarray:
    """(2, size): finite bounds, from the arguments `stem`_min and `stem`_max."""
    return box(stem, bounds(stem, low, high, size))


def check_operating_point(name: str, point: np.ndarray, stem: str, pair: np.ndarray, labels: tuple[str, ...]) -> None:
    """`point` must lie within the bounds `pair`, which the arguments `stem`_min and `stem`_max gave."""
    outside = (point < pair[0]) | (point > pair[1])
    if outside.any():
        i = outside.argmax()
        raise ValueError(
            f"the operating point must lie within its bounds, but {name} has {point[i]:g} for {labels[i]!r}, outside "
            f"{stem}_min and {stem}_max, {pair[:, i].tolist()}: give both in absolute units, not as deviations"
        )


def choice(name: str, value: Any, labels: tuple[str, ...]) -> list[int]:
    """The indices of some different outputs, each given by its index or its name. One needs no list."""
    entries = [whole(entry) for entry in np.array(value, dtype=object).ravel()]
    indices = [labels.index(entry) if isinstance(entry, str) and entry in labels else entry for entry in entries]
    are_known = all(type(index) is int and 0 <= index < len(labels) for index in indices)
    if not (indices and are_known and len(set(indices)) == len(indices)):
        raise ValueError(
            f"{name} must list different rows of C, counted from 0 to {len(labels) - 1}, or their names "
            f"{reprlib.repr(list(labels))}, got {reprlib.repr(value)}"
        )
    return indices


def names(name: str, value: Any, size: int, letter: str) -> tuple[str, ...]:
    """`size` different names. By default they are `letter` and a number."""
    if value is None:
        return tuple(f"{letter}{i}" for i in range(size))
    if isinstance(value, str) and size == 1:
        return (value,)
    is_list = isinstance(value, list | tuple | np.ndarray)
    if not (is_list and len(value) == size and len(set(map(str, value))) == size):
        raise ValueError(f"{name} must be a list of {size} different names, got {reprlib.repr(value)}")
    return tuple(map(str, value))


def states(x: Any, state_names: tuple[str, ...]) -> np.ndarray:
    """The argument `x`, an array or a tensor (..., states), as a float64 array."""
    array = np.asarray(x.detach().cpu().double() if hasattr(x, "detach") else x)
    if array.dtype.kind not in "iuf" or array.shape[-1:] != (len(state_names),):
        raise ValueError(
            f"x must be numbers of shape (..., {len(state_names)}), for {', '.join(state_names)}, "
            f"got {array.dtype} of shape {array.shape}"
        )
    return array.astype(np.float64, copy=False)


def _is_real(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _check_real(name: str, cell: Any) -> None:
    if not _is_real(cell):
        raise ValueError(f"{name} must be a rectangular array of real numbers, got the entry {reprlib.repr(cell)}")


def _finite_entry(name: str, cell: Any) -> float:
    _check_real(name, cell)
    if abs(cell) > _LARGEST or math.isnan(cell):
        raise ValueError(f"{name} must hold finite numbers, got {cell}")
    return float(cell)


def _bound_entry(name: str, cell: Any) -> float:
    _check_real(name, cell)
    if abs(cell) >= _NO_BOUND:
        return math.inf if cell > 0 else -math.inf
    if math.isnan(cell):
        raise ValueError(f"{name} must hold finite numbers, or None for no bound, got {cell}")
    return float(cell)


def _with_unit_diagonal(weight: np.ndarray) -> np.ndarray:
    """The weight in units that make its diagonal ±1 or 0, so that the user's units do not decide a check."""
    diagonal = np.abs(weight.diagonal())
    largest = np.abs(weight).max() or 1
    scale = np.sqrt(np.where(diagonal != 0, diagonal, largest))
    return weight / scale / scale[:, None]
