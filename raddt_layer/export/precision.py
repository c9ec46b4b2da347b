"""A tree's numbers in the precision of an export, and whether that is enough."""

from typing import Any

import numpy as np

from .. import topology
from ..frozen.columns import warn_user
from ..frozen.tree import FrozenTree, clipped_rows, without_output_map
from .inputs import sample_rows, typical
from .names import is_linear, kind_of

_DTYPES: dict[str, Any] = {"float": np.float32, "float32": np.float32, "double": np.float64, "float64": np.float64}
_VALUE_TOLERANCE = 1e-5  # of the output's range
_BAND_TOLERANCE = 1e-4  # of a margin's spread
_ROUNDING = 2.0**-24  # float32's largest relative error
_LARGEST_EXPONENT = float(np.log(np.finfo(np.float32).max))


def real_type(dtype: Any, also: str | None = None) -> type[np.floating[Any]]:
    """`also` is a type that the caller handles itself, for the message."""
    name = dtype if isinstance(dtype, str) else str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in _DTYPES or dtype is float:
        accepted = [*_DTYPES, also] if also else _DTYPES
        raise ValueError(f"dtype must be one of {', '.join(map(repr, accepted))}, got {dtype!r}")
    return _DTYPES[name]


def narrow(name: str, values: Any, dtype: type[np.floating[Any]], bounds: bool = False) -> np.ndarray:
    """The values as `dtype`, without denormals. `bounds` beyond its range become its largest number."""
    array = np.asarray(values, np.float64)
    info = np.finfo(dtype)
    if not bounds and (largest := np.abs(array).max(initial=0)) > info.max:
        raise ValueError(f"{name} holds {largest:g}, which overflows float32: this tree needs dtype='double'")
    return np.where(np.abs(array) < info.tiny, 0, array.clip(-info.max, info.max)).astype(dtype)


def inward(low: Any, high: Any, dtype: type[np.floating[Any]]) -> np.ndarray:
    """(2, ...): bounds as `dtype`, rounded toward each other so that what they clip lies within the exact ones."""
    near_low, near_high = narrow("a bound", [low, high], dtype, bounds=True)
    inner_low = np.where(near_low < np.asarray(low), np.nextafter(near_low, near_high), near_low)
    inner_high = np.where(near_high > np.asarray(high), np.nextafter(near_high, inner_low), near_high)
    return narrow("a bound", [inner_low, inner_high], dtype, bounds=True)


def numbers_of(tree: FrozenTree, dtype: type[np.floating[Any]]) -> dict[str, np.ndarray]:
    """The tree's arrays as `dtype`, by the names of C's tables. A step that the tree does not take has none."""
    found = {
        "threshold": narrow("split_threshold", tree.split_threshold, dtype),
        "split_weight": narrow("split_weight", tree.split_weight, dtype),
        "bias": narrow("leaf_bias", tree.leaf_bias, dtype),
    }
    if is_linear(tree):
        found["leaf_weight"] = narrow("leaf_weight", tree.leaf_weight, dtype)
    mapping = tree.output_map
    output_bounds = None if mapping is None or mapping.low is None else inward(mapping.low, mapping.high, dtype)
    for name, bounds in {"input": tree.input_clip, "leaf": tree.leaf_bounds, "output": output_bounds}.items():
        if bounds is not None:
            found[f"{name}_low"], found[f"{name}_high"] = narrow(name, bounds, dtype, bounds=True)
    return found


def band_factor(tree: FrozenTree, dtype: type[np.floating[Any]]) -> float:
    """An export takes Python's side of a split where |w·x - t| exceeds this times Σ|w_i x_i| + |t|."""
    terms = int(np.count_nonzero(tree.split_weight, axis=1).max(initial=0))
    return (terms + 3) * float(np.finfo(dtype).eps)


def in_band(tree: FrozenTree, rows: Any, dtype: type[np.floating[Any]]) -> np.ndarray:
    """(rows,) which are so near a split on their path that an export may send them the other way."""
    x = clipped_rows(tree, rows)
    factor = band_factor(tree, dtype)
    rows_at_node = topology.rows_by_node(tree.children, tree.leaf_index(x))
    is_near = np.zeros(len(x), bool)
    for weight, threshold, at_split in zip(tree.split_weight, tree.split_threshold, rows_at_node, strict=False):
        size = np.abs(x[at_split]) @ np.abs(weight) + abs(threshold)
        is_near[at_split] |= np.abs(x[at_split] @ weight - threshold) <= factor * size
    return is_near


def warn_if_too_coarse(tree: FrozenTree, dtype: type[np.floating[Any]], x: Any) -> str | None:
    """Estimate float32's errors on the rows `x`, or on typical ones, the rounding of the rows themselves included."""
    rows = clipped_rows(tree, sample_rows(tree, x)[:5000])
    if dtype is np.float64:
        return None
    spread = typical(tree)[1] if x is None else rows.std(axis=0)
    errors = _affine_error(tree.split_weight, tree.split_threshold, np.abs(rows).mean(axis=0))
    split_error = _largest_ratio(errors, np.linalg.norm(tree.split_weight * spread, axis=1))
    if split_error > _BAND_TOLERANCE:
        reason = f"moves a split by about {split_error:.2g} of its features' spread"
    elif (value_error := _value_error(tree, rows)) > _VALUE_TOLERANCE:
        reason = f"changes a leaf's value by about {value_error:.2g} of its range"
    else:
        return None
    message = f"This tree needs dtype='double': rounding to float32 {reason}."
    message += " Change it for the caller and any header too."
    warn_user(message)
    return message


def _value_error(tree: FrozenTree, rows: np.ndarray) -> float:
    """The largest error of a leaf's value, relative to that output's range."""
    if tree.leaf_weight is None:
        values = tree.leaf_bias
        errors = np.abs(narrow("leaf_bias", values, np.float32) - values)
    else:
        leaf = tree.leaf_index(rows)
        values = without_output_map(tree).predict(rows)
        errors = _affine_error(tree.leaf_weight[leaf], tree.leaf_bias[leaf], np.abs(rows[:, None]))
    if kind_of(tree) == "exp":
        if values.max() > _LARGEST_EXPONENT:
            return np.inf
        values = np.exp(values)
        errors = errors * values  # an error in the exponent is a relative error of the output
    return _largest_ratio(errors.max(axis=0), np.ptp(values, axis=0))


def _affine_error(weight: np.ndarray, constant: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Of weight·x + constant in float32, for features of this size. A weight too small for float32 is lost whole."""
    lost = np.abs(weight) * np.where(np.abs(weight) < np.finfo(np.float32).tiny, 1, _ROUNDING)
    return (lost * size).sum(axis=-1) + _ROUNDING * np.abs(constant)


def _largest_ratio(errors: np.ndarray, scales: np.ndarray) -> float:
    varies = scales > 0
    return float((errors[varies] / scales[varies]).max(initial=0))
