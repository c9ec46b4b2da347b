"""Validation of arguments. Each error names the argument, the value and what is accepted."""

import importlib
import math
import numbers
import os
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

__all__ = [
    "choice",
    "column_order",
    "integer",
    "is_missing",
    "labels_present",
    "positive",
    "sample_weight",
    "time_limit",
]

T = TypeVar("T")

LEAF_KINDS = ("constant", "linear")
MAX_COMPLETE_DEPTH = 24
MAX_WIDTH = 1_000_000  # features, and outputs

_MISSING_LABELS = ("None", "nan", "NaN", "NaT", "<NA>")  # how Python, NumPy and pandas print a missing value
_NO_BOUND = 1e20  # solvers write infinity as 1e20 or 1e30
_LARGEST_ENTRY = 1e100  # of a stated matrix, so that products do not overflow
_PROBABILITY_TOLERANCE = 1e-2  # of a row's sum, which lets probabilities in half precision pass


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this needs {module.split('.')[0]}: install raddt-layer with the extra {extra!r}") from error


def instance(name: str, value: Any, kind: Any, accepted: str) -> Any:
    """`accepted` names the class `kind` in words, and may say where one comes from."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {accepted}, got {type(value).__name__}")
    return value


def flag(name: str, value: Any) -> bool:
    """True or False. A file from MATLAB may hold 1 or 0, and None is False."""
    if value is None or (isinstance(value, numbers.Real | np.bool_) and value in (0, 1)):
        return bool(value)
    raise ValueError(f"{name} must be True or False, got {reprlib.repr(value)}")


def choice(name: str, value: T, accepted: Sequence[Any]) -> T:
    if not any(isinstance(value, type(option)) and value == option for option in accepted):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, accepted))}, got {reprlib.repr(value)}")
    return value


def whole(value: Any) -> Any:
    """A whole number of any type as an int, such as the 6.0 of a JSON file. Anything else stays as it is."""
    return int(value) if _is_real(value) and value % 1 == 0 else value


def integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        accepted = f"of at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise ValueError(f"{name} must be an integer {accepted}, got {reprlib.repr(value)}")
    return int(value)


def limit(name: str, value: Any) -> int | None:
    """An integer of at least 1, or None for no limit."""
    return None if value is None else integer(f"{name}, unless it is None,", value, 1)


def n_jobs(value: Any) -> int:
    """The threads or processes that the argument `n_jobs` asks for. None means one, and -1 one for each core."""
    if value is None:
        return 1
    return (os.cpu_count() or 1) if value == -1 else integer("n_jobs, unless it is None or -1,", value, 1)


def positive(name: str, value: Any, *, or_zero: bool = False, at_most: float = math.inf) -> float:
    number = value.item() if isinstance(value, torch.Tensor | np.ndarray) and value.ndim == 0 else value
    is_finite = _is_real(number) and math.isfinite(number)
    if not (is_finite and (number > 0 or (or_zero and number == 0))):
        accepted = "a finite number of at least 0" if or_zero else "a positive, finite number"
        raise ValueError(f"{name} must be {accepted}, got {reprlib.repr(value)}")
    if number > at_most:
        raise ValueError(f"{name} must be at most {at_most:,}, got {value!r}")
    return float(number)


def share(name: str, value: Any, high: float) -> float:
    """One number from 0 to `high`."""
    array = numbers_in(name, value)
    if array.ndim > 0 or not 0 <= array <= high:
        raise ValueError(f"{name} must be a share from 0 to {high}, such as 0.01 for 1 %, got {reprlib.repr(value)}")
    return float(array)


def generator(seed: Any) -> np.random.Generator:
    """The random numbers for the argument `seed`, which may be None."""
    return np.random.default_rng(None if seed is None else integer("seed", seed, 0))


def time_limit(max_seconds: Any) -> float:
    """The seconds that the argument `max_seconds` allows. None and infinity both set no limit."""
    if max_seconds is None or (isinstance(max_seconds, float) and max_seconds == math.inf):
        return math.inf
    return positive("max_seconds", max_seconds)


def alpha(name: str, value: Any) -> float:
    if not 1e-30 <= positive(name, value) <= 1e30:  # float32 must hold it
        raise ValueError(f"{name} must be between 1e-30 and 1e30, got {value!r}")
    return float(value)


def shape(name: str, found: tuple[int, ...], accepted: tuple[int | str, ...]) -> None:
    """A word in the accepted shape stands for any size."""
    sizes_agree = (isinstance(size, str) or size == actual for size, actual in zip(accepted, found, strict=True))
    if len(found) != len(accepted) or not all(sizes_agree):
        without_quotes = str(accepted).replace("'", "")
        raise ValueError(f"{name} must have shape {without_quotes}, got {found}")


def width(name: str, shape: Sequence[int], n_features: int) -> None:
    if len(shape) == 0 or shape[-1] != n_features:
        raise ValueError(f"{name} must have shape (..., {n_features}), one column per feature, got {tuple(shape)}")


def fits_in_memory(what: str, n_bytes: float) -> None:
    try:
        available = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError):  # not POSIX
        available = 2**38
    if n_bytes > available:
        raise ValueError(
            f"{what} would need {n_bytes / 2**30:,.1f} GiB of memory, and there are {available / 2**30:,.1f} GiB"
        )


def limited(name: str, count: int, what: str, limit: int, n_bytes: float) -> None:
    """Refuse more than `limit` of `what`, such as classes. `n_bytes` is the memory that they would need."""
    if count > limit:
        raise ValueError(
            f"{name} must have at most {limit:,} {what}, got {count:,}: a fit would need {n_bytes / 2**30:,.1f} GiB"
        )


def complete_depth(depth: Any, bytes_per_leaf: int) -> int:
    """The depth of a complete tree that is within the limit and fits in memory."""
    depth = integer("depth", depth, 0)
    if depth > MAX_COMPLETE_DEPTH:
        raise ValueError(
            f"depth must be at most {MAX_COMPLETE_DEPTH}, got {depth}: "
            f"that is 2**{depth} leaves, with at least {bytes_per_leaf:,} bytes of memory each"
        )
    fits_in_memory(f"depth={depth}", 2**depth * bytes_per_leaf)
    return depth


def to_numpy(name: str, value: Any) -> np.ndarray:
    """A tensor, table or nested list as an array of any dtype. Sparse and masked arrays are refused."""
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if hasattr(value, "toarray"):
        raise ValueError(f"{name} must be dense, got a sparse {type(value).__name__}: pass {name}.toarray()")
    if np.ma.is_masked(value):
        raise ValueError(f"{name} must have no missing values, got a masked array: fill them or drop their rows")
    try:
        return np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} must be a rectangular array, got {reprlib.repr(value)}") from None


def numeric(name: str, value: Any) -> np.ndarray:
    """As `floats`, but an array of integers or of half precision stays what it is."""
    array = to_numpy(name, value)
    return array if array.dtype.kind in "biuf" else floats(name, value)


def floats(name: str, value: Any) -> np.ndarray:
    """An array or tensor as float32 if it is that, else as float64. Copies only if it must."""
    array = to_numpy(name, value)
    if array.dtype in (np.float32, np.float64):
        return array
    if array.dtype.kind not in "biufO":
        raise ValueError(f"{name} must hold real numbers, got dtype {array.dtype}")
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        if hasattr(value, "iloc"):
            for column in column_names(value) or ():  # the column at fault raises, with its name
                floats(f"column {column!r} of {name}", value[column].to_numpy())
        raise ValueError(f"{name} must hold real numbers only: {error}") from None


def is_finite(array: np.ndarray) -> bool:
    return array.size == 0 or bool(np.isfinite(array.min()) and np.isfinite(array.max()))  # needs no array of flags


def finite(name: str, array: np.ndarray, columns: Sequence[str] | None = None) -> np.ndarray:
    """Refuse NaN and infinity, and say where the first is: with its column's name, if `columns` are given."""
    if is_finite(array):
        return array
    array = np.atleast_1d(array)
    index = tuple(np.argwhere(~np.isfinite(array))[0].tolist())
    if array.ndim == 1:
        place = f"row {index[0]}"
    elif array.ndim == 2:
        row, column = index
        place = f"row {row}, column {column if columns is None else columns[column]!r}"
    else:
        place = f"index {index}"
    raise ValueError(f"{name} must be finite, got {'NaN' if np.isnan(array[index]) else 'infinity'} in {place}")


def column_names(table: Any) -> tuple[str, ...] | None:
    """A DataFrame's column names, if they are all text."""
    names = tuple(getattr(table, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def column_labels(table: Any) -> tuple[str, ...] | None:
    """A DataFrame's column labels as text, whatever their type; None if they are just the positions 0, 1, 2, …"""
    labels = tuple(map(str, getattr(table, "columns", ()))) if hasattr(table, "iloc") else ()
    return column_names(table) or (None if labels == _positions(len(labels)) else labels)


def column_order(table: Any, names: Sequence[str]) -> None:
    """Refuse a pandas table or row whose labels, of any type, show that its columns are not in the order of `names`.

    The labels 0, 1, 2, … are positions, unless they are the names.
    """
    if not hasattr(table, "iloc"):
        return
    labels = tuple(map(str, table.axes[-1]))
    if labels == tuple(names):
        return
    positions = _positions(len(labels))
    known = set(names)
    if labels == positions:
        moved = known == set(labels)
    else:
        misplaced = (label in known and label != name for label, name in zip(labels, names, strict=False))
        moved = set(labels) == set(positions) or any(misplaced)
    if moved:
        raise ValueError(
            f"X must have the columns {list(names or positions)}, in this order, got {list(labels)}: "
            "reorder them, or pass X.to_numpy() to take them as they come"
        )


def is_missing(cell: Any) -> bool:
    """Whether it is None, NaN, NaT or pandas' NA."""
    return not isinstance(cell, str) and str(cell) in _MISSING_LABELS


def target_names(y: Any) -> tuple[str, ...] | None:
    """The name of a Series, or the column names of a DataFrame, if they are text."""
    names: tuple[Any, ...] = tuple(getattr(y, "columns", [getattr(y, "name", None)]))
    return names if all(isinstance(name, str) and name for name in names) else None


def labels_present(y: Any) -> None:
    """Refuse None, NaN, NaT and pandas' NA among labels or other targets."""
    cells = np.asarray(y)
    if cells.dtype.kind in "OUST":
        cells = np.asarray(y, object)  # NumPy turns a NaN in a list of texts into "nan"
    is_gap = np.vectorize(is_missing, otypes=[bool])(cells) if cells.dtype == object else cells != cells
    refuse_targets(cells, is_gap, target_names(y), "have no gap or NaN, got the missing value", "drop the rows")


def refuse_targets(y: np.ndarray, is_bad: np.ndarray, names: Sequence[str] | None, rule: str, remedy: str) -> None:
    """Name the first of the targets (rows,) or (rows, outputs) that `is_bad`, with its row and column."""
    if is_bad.any():
        index = np.argwhere(np.atleast_1d(is_bad))[0]
        target = "y" if names is None else f"y, the column {names[index[-1] if y.ndim > 1 else 0]!r},"
        raise ValueError(f"{target} must {rule} {y[is_bad][0]} in row {index[0]}: {remedy}")


def _positions(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def names(name: str, value: Any, length: int, *, different: bool = False) -> tuple[str, ...]:
    found = tuple(map(str, value)) if isinstance(value, Iterable) and not isinstance(value, str | dict | set) else None
    if found is None or len(found) != length or (different and len(set(found)) != length):
        accepted = f"a list of {length} different names" if different else f"a sequence of {length} names"
        raise ValueError(f"{name} must be {accepted}, got {reprlib.repr(value)}")
    return found


def sample_weight(value: Any, n_rows: int) -> np.ndarray:
    """(rows,) finite weights of at least 0."""
    weight = finite("sample_weight", numeric("sample_weight", value))
    if weight.shape != (n_rows,):
        raise ValueError(f"sample_weight must have shape ({n_rows},), one entry per row, got {weight.shape}")
    if weight.min(initial=0) < 0:
        raise ValueError(f"sample_weight must not be negative, got {weight.min()} in row {weight.argmin()}")
    return weight


def targets(y: Any, n_rows: int, has_classes: bool, n_outputs: int | None = None) -> tuple[np.ndarray, int | None]:
    """Values or probabilities (rows, outputs), and None; or class indices (rows, 1), and the number of classes."""
    array = finite("y", numeric("y", y))
    if array.ndim not in (1, 2) or len(array) != n_rows or 0 in array.shape[1:]:
        raise ValueError(f"y must have shape ({n_rows},) or ({n_rows}, outputs), to match the rows, got {array.shape}")
    if array.ndim == 1:
        array = array[:, None]
    if has_classes and array.shape[1] == 1:
        return array, _count_classes(array, n_outputs)
    if n_outputs is not None and array.shape[1] != n_outputs:
        raise ValueError(f"y must have shape ({n_rows}, {n_outputs}), one column per output, got {array.shape}")
    if has_classes and (array.min(initial=0) < 0 or not np.allclose(array.sum(axis=1), 1, atol=_PROBABILITY_TOLERANCE)):
        raise ValueError(f"y of shape {array.shape} must hold class probabilities: rows of values ≥ 0 that sum to 1")
    return array, None


def _count_classes(indices: np.ndarray, n_classes: int | None) -> int:
    """Check class indices against `n_classes`. If that is not known, it is the largest index plus 1, and at least 2."""
    seen = np.unique(indices).astype(np.float64)
    accepted = f"from 0 to {n_classes - 1}" if n_classes else "0, 1, 2, … (or text: pass y.astype(str))"
    plausible = min(1000 + 10 * len(seen), MAX_WIDTH)  # beyond this, most classes have no row: the labels are codes
    bad = seen[(seen < 0) | (seen >= (n_classes or plausible)) | (seen % 1 != 0)]
    if len(bad):
        raise ValueError(f"y must hold class indices {accepted}, got {bad[0]:.15g}")
    return n_classes or int(seen.max(initial=1)) + 1


def one_hot(indices: np.ndarray, n_classes: int) -> np.ndarray:
    rows = np.zeros((len(indices), n_classes))
    rows[np.arange(len(indices)), indices.astype(np.int64)] = 1
    return rows


def interval(name: str, low: np.ndarray, high: np.ndarray) -> None:
    """Refuse bounds between which no finite number lies. NaN fails every comparison, so it is refused too."""
    bad = ~((low <= high) & (low < np.inf) & (high > -np.inf))
    if bad.any():
        raise ValueError(f"{name} must have low ≤ high around a finite value, got {low[bad][0]} and {high[bad][0]}")


# Small arrays that a user types or a file states. Unlike data, they are read entry by entry, and copied.


def strict_numbers(name: str, value: Any, missing: float | None = None) -> np.ndarray:
    """A float64 copy, with `missing` for None. Stricter than NumPy, which would read True as 1 and "2" as 2."""
    cells = np.array(value.tolist() if hasattr(value, "tolist") else value, dtype=object)
    entries = [missing if cell is None else cell for cell in cells.ravel()]
    for entry in {type(entry): entry for entry in reversed(entries)}.values():
        if not _is_real(entry):
            raise ValueError(f"{name} must be a rectangular array of real numbers, got the entry {reprlib.repr(entry)}")
    return floats(name, entries).astype(np.float64).reshape(cells.shape)


def numbers_in(name: str, value: Any, missing: float | None = None) -> np.ndarray:
    """A float64 copy of any shape, with finite entries.

    For bounds, give the infinity that None stands for as `missing`. Entries may then be infinite, and huge ones are.
    """
    given = strict_numbers(name, value, None if missing is None else 0)
    is_bad = np.isnan(given) | ((np.abs(given) > _LARGEST_ENTRY) & (missing is None))
    if is_bad.any():
        accepted = "finite numbers" if missing is None else "finite numbers, or None for no bound"
        raise ValueError(f"{name} must hold {accepted}, got {given[is_bad][0]}")
    if missing is None:
        return given
    return np.where(np.abs(given) < _NO_BOUND, strict_numbers(name, value, missing), np.copysign(np.inf, given))


def _is_real(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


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


def vector(name: str, value: Any, size: int, missing: float | None = None) -> np.ndarray:
    """(size,), from a list, a row or a column. One number stands for all entries."""
    array = numbers_in(name, value, missing)
    if array.shape not in ((), (size,), (size, 1), (1, size)):
        raise ValueError(f"{name} must be one number or a list of {size}, got shape {array.shape}")
    return np.broadcast_to(array.ravel(), size).copy()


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


def states(x: Any, state_names: tuple[str, ...]) -> np.ndarray:
    """The argument `x`, an array or a tensor (..., states), as a float64 array."""
    array = np.asarray(x.detach().cpu().double() if hasattr(x, "detach") else x)
    if array.dtype.kind not in "iuf" or array.shape[-1:] != (len(state_names),):
        raise ValueError(
            f"x must be numbers of shape (..., {len(state_names)}), for {', '.join(state_names)}, "
            f"got {array.dtype} of shape {array.shape}"
        )
    return array.astype(np.float64, copy=False)
