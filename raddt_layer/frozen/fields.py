"""The table of a `FrozenTree`'s fields. Checking, selecting nodes, `replace`, equality and the JSON follow from it.

To add a field, give `FrozenTree` the attribute and `FIELDS` a row, and raise the version in `document.py`. Only a new
`Kind` needs code: a branch in `_checked_value` here, and one in `document.py`.
"""

import reprlib
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from .. import checks, topology
from .columns import Column, names_and_levels
from .output_map import OutputMap, check_fits_leaves, count_outputs

Levels = tuple[tuple[str, str] | None, ...]
Values = dict[str, Any]  # each field's value, by its name

_SHARE_ROUNDING = 1e-6  # a sum of shares can exceed 1 by this, even in float32


class Kind(Enum):
    NUMBERS = auto()  # an array of finite float64
    NODES = auto()  # an array of node numbers
    BOUNDS = auto()  # an array of float64 that may be infinite, with low and high on its first axis
    NAMES = auto()  # a tuple of texts
    LEVELS = auto()  # a tuple with None or (column, level) for each feature
    OUTPUT_MAP = auto()
    FLAG = auto()  # True, or None for False
    COLUMNS = auto()  # a tuple of `Column`


class Field(NamedTuple):
    """
    Attributes:
        axes: the shape, as names of sizes. Entries along "splits" and "leaves" move with their nodes.
        required: whether it must not be None.
        check: raises for a value of the right kind and shape that is still not accepted.
    """

    name: str
    kind: Kind
    axes: tuple[str, ...]
    required: bool = False
    check: Callable[[np.ndarray], None] | None = None


def _check_shares(share: np.ndarray) -> None:
    if share.min() < 0 or share.max() > 1 + _SHARE_ROUNDING:
        raise ValueError(f"leaf_share must lie between 0 and 1, got {reprlib.repr(share.tolist())}")


def _check_scales(scale: np.ndarray) -> None:
    if scale.min() <= 0:
        raise ValueError(f"feature_scale must be positive, got {scale.min()}")


FIELDS = (
    Field("left", Kind.NODES, ("splits",), required=True),
    Field("right", Kind.NODES, ("splits",), required=True),
    Field("split_weight", Kind.NUMBERS, ("splits", "features"), required=True),
    Field("split_threshold", Kind.NUMBERS, ("splits",), required=True),
    Field("leaf_bias", Kind.NUMBERS, ("leaves", "values"), required=True),
    Field("leaf_weight", Kind.NUMBERS, ("leaves", "values", "features")),
    Field("feature_names", Kind.NAMES, ("features",)),
    Field("feature_levels", Kind.LEVELS, ("features",)),
    Field("output_names", Kind.NAMES, ("outputs",)),
    Field("class_names", Kind.NAMES, ("values",)),
    Field("leaf_share", Kind.NUMBERS, ("leaves",), check=_check_shares),
    Field("feature_center", Kind.NUMBERS, ("features",)),
    Field("feature_scale", Kind.NUMBERS, ("features",), check=_check_scales),
    Field("feature_bounds", Kind.BOUNDS, ("ends", "features")),
    Field("input_clip", Kind.BOUNDS, ("ends", "features")),
    Field("leaf_bounds", Kind.BOUNDS, ("ends", "leaves", "values")),
    Field("output_map", Kind.OUTPUT_MAP, ()),
    Field("masked", Kind.FLAG, ()),
    Field("columns", Kind.COLUMNS, ("features",)),
)


def checked(given: Values) -> Values:
    """The values in their stored types, with the nodes in the standard order.

    Kernels check no index, so nothing may pass that is not a sound tree.
    """
    sizes = _sizes(given)
    values: Values = {}
    for field in FIELDS:
        value = given[field.name]
        if field.required or value is not None:
            value = _checked_value(field, value, tuple(sizes[axis] for axis in field.axes))
            if field.check is not None:
                field.check(value)
        values[field.name] = value
    if values["columns"] is not None:
        values |= _named_by_columns(values)
    if values["masked"] and not getattr(values["output_map"], "groups", None):
        raise ValueError(
            f"masked needs an output_map 'argmax', which has options to forbid, got {values['output_map']}"
        )
    topology.check(np.stack([values["left"], values["right"]], axis=1))
    return select_nodes(values)


def _sizes(given: Values) -> dict[str, int]:
    """The size of each axis. Three fields set them, and all others must agree."""
    n_splits, n_features = _shaped("split_weight", given["split_weight"], ("splits", "features")).shape
    n_leaves, n_values = _shaped("leaf_bias", given["leaf_bias"], (n_splits + 1, "values")).shape
    checks.integer("the number of features", n_features, 1, checks.MAX_WIDTH)
    checks.integer("the number of values per leaf", n_values, 1, checks.MAX_WIDTH)
    output_map = given["output_map"]
    if output_map is not None:
        if not isinstance(output_map, OutputMap):
            raise ValueError(f"output_map must be an OutputMap or None, got {reprlib.repr(output_map)}")
        check_fits_leaves(output_map, n_values)
    return {
        "splits": n_splits,
        "leaves": n_leaves,
        "features": n_features,
        "values": n_values,
        "outputs": count_outputs(output_map, n_values),
        "ends": 2,
    }


def _checked_value(field: Field, value: Any, shape: tuple[int, ...]) -> Any:
    match field.kind:
        case Kind.NUMBERS | Kind.NODES:  # nodes stay floats until `topology.check` has found them whole
            return finite_array(field.name, value, shape)
        case Kind.BOUNDS:
            bounds = _shaped(field.name, value, shape)
            checks.interval(field.name, bounds[0], bounds[1])
            return bounds
        case Kind.NAMES:
            return checks.names(field.name, value, shape[0])
        case Kind.LEVELS:
            return checked_levels(value, shape[0])
        case Kind.OUTPUT_MAP:  # `_sizes` has checked it
            return value
        case Kind.FLAG:
            return checks.flag(field.name, value) or None
        case Kind.COLUMNS:
            return _checked_columns(value, shape[0])


def _checked_columns(value: Any, n_features: int) -> tuple[Column, ...]:
    if not (isinstance(value, list | tuple) and all(isinstance(column, Column) for column in value)):
        raise ValueError(f"columns must be a list of Column or None, got {reprlib.repr(value)}")
    names = [column.name for column in value]
    if len(set(names)) < len(names):
        raise ValueError(f"columns must have different names, got {max(names, key=names.count)!r} twice")
    n_filled = sum(len(column.feature_names) for column in value)
    if n_filled != n_features:
        raise ValueError(f"columns must fill the tree's {n_features} features, got {n_filled}")
    return tuple(value)


def _named_by_columns(values: Values) -> Values:
    """The features' names and levels follow from the columns. If they are given too, they must agree."""
    implied = names_and_levels(values["columns"])
    for name, value in implied.items():
        if values[name] not in (None, value):
            raise ValueError(
                f"{name} must be None or those of columns, {reprlib.repr(value)}, got {reprlib.repr(values[name])}: "
                f"leave {name} out"
            )
    return implied


def finite_array(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    return checks.finite(name, _shaped(name, value, shape))


def _shaped(name: str, value: Any, shape: tuple[int | str, ...]) -> np.ndarray:
    """A float64 array of this shape, in which a word stands for any size."""
    array = checks.floats(name, value).astype(np.float64, copy=False)
    checks.shape(name, array.shape, shape)
    return array


def checked_levels(value: Any, n_features: int) -> Levels | None:
    """As tuples; None if no feature is a level."""
    has_length = isinstance(value, list | tuple) and len(value) == n_features
    if not (has_length and all(entry is None or _is_text_pair(entry) for entry in value)):
        raise ValueError(
            f"feature_levels must be a list of {n_features} entries, each None or the two texts (column, level), "
            f"got {reprlib.repr(value)}"
        )
    if not any(value):
        return None
    return tuple(None if pair is None else (str(pair[0]), str(pair[1])) for pair in value)


def _is_text_pair(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and len(entry) == 2 and all(isinstance(text, str) for text in entry)


def select_nodes(values: Values, keep: np.ndarray | None = None) -> Values:
    """The values with the nodes in the standard order, and only the leaves marked in `keep` (leaves,), if given."""
    old_children = np.stack([values["left"], values["right"]], axis=1).astype(np.int64)
    children, old_nodes = topology.renumber(old_children, keep)
    old_positions = {
        "splits": old_nodes[: len(children)],
        "leaves": old_nodes[len(children) :] - len(old_children),
    }
    selected = dict(values)
    for field in FIELDS:
        for index, axis in enumerate(field.axes):
            if axis in old_positions and values[field.name] is not None:
                selected[field.name] = values[field.name].take(old_positions[axis], axis=index)
    return selected | {"left": children[:, 0], "right": children[:, 1]}
