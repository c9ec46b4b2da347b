"""A `FrozenTree`'s fields: their checks, and their JSON document, which docs/formats.md describes.

To add a field, give `FrozenTree` the attribute, enter it in a table below, and raise the version of `FORMAT`.
"""

import dataclasses
import reprlib
from typing import Any

import numpy as np

from .. import checks, migrations, topology
from ..storage import NO_BOUND, Format, JsonObject, as_json
from .columns import Column, names_and_levels
from .output_map import OutputMap, count_outputs

Levels = tuple[tuple[str, str] | None, ...]
Values = dict[str, Any]  # each field's value, by its name

FORMAT = Format("raddt-tree", 4, migrations.tree_document)

# The axes of each field. Entries along "splits" and "leaves" move with their nodes.
_FINITE = {
    "left": ("splits",),
    "right": ("splits",),
    "split_weight": ("splits", "features"),
    "split_threshold": ("splits",),
    "leaf_bias": ("leaves", "values"),
    "leaf_weight": ("leaves", "values", "features"),
    "leaf_share": ("leaves",),
    "feature_center": ("features",),
    "feature_scale": ("features",),
}
_BOUNDS = {
    "feature_bounds": ("ends", "features"),
    "input_clip": ("ends", "features"),
    "leaf_bounds": ("ends", "leaves", "values"),
}
_NAMES = {"feature_names": "features", "output_names": "outputs", "class_names": "values"}

SPLIT_FIELDS = ("left", "right", "split_weight", "split_threshold")
_REQUIRED = (*SPLIT_FIELDS, "leaf_bias")
FIELDS = (*_FINITE, *_BOUNDS, *_NAMES, "feature_levels", "output_map", "masked", "columns")

_SHARE_ROUNDING = 1e-6  # a sum of shares can exceed 1 by this, even in float32


def checked(given: Values) -> Values:
    """The values in their stored types, with the nodes in the standard order.

    Kernels check no index, so nothing may pass that is not a sound tree.
    """
    sizes = _sizes(given)
    values = dict(given)
    for name, axes in (_FINITE | _BOUNDS).items():
        if given[name] is not None or name in _REQUIRED:
            values[name] = checked_array(name, given[name], tuple(sizes[axis] for axis in axes))
    for name, axis in _NAMES.items():
        if given[name] is not None:
            values[name] = checks.names(name, given[name], sizes[axis])
    values["feature_levels"] = checked_levels(given["feature_levels"], sizes["features"])
    values["masked"] = checks.flag("masked", given["masked"]) or None
    if given["columns"] is not None:
        values |= _checked_columns(values, sizes["features"])

    share, scale, output_map = values["leaf_share"], values["feature_scale"], values["output_map"]
    if share is not None and (share.min() < 0 or share.max() > 1 + _SHARE_ROUNDING):
        raise ValueError(f"leaf_share must lie between 0 and 1, got {reprlib.repr(share.tolist())}")
    if scale is not None and scale.min() <= 0:
        raise ValueError(f"feature_scale must be positive, got {scale.min()}")
    if values["masked"] and not (output_map and output_map.groups):
        raise ValueError(f"masked needs an output_map 'argmax', which has options to forbid, got {output_map}")
    topology.check(np.stack([values["left"], values["right"]], axis=1))
    return select_nodes(values)


def _sizes(given: Values) -> dict[str, int]:
    """The size of each axis. Three fields set them, and all others must agree."""
    n_splits, n_features = checked_array("split_weight", given["split_weight"], ("splits", "features")).shape
    n_leaves, n_values = checked_array("leaf_bias", given["leaf_bias"], (n_splits + 1, "values")).shape
    if not isinstance(given["output_map"], OutputMap | None):
        raise ValueError(f"output_map must be an OutputMap or None, got {reprlib.repr(given['output_map'])}")
    return {
        "splits": n_splits,
        "leaves": n_leaves,
        "features": checks.integer("the number of features", n_features, 1, checks.MAX_WIDTH),
        "values": checks.integer("the number of values per leaf", n_values, 1, checks.MAX_WIDTH),
        "outputs": count_outputs(given["output_map"], n_values),
        "ends": 2,  # low and high
    }


def checked_array(name: str, value: Any, shape: tuple[int | str, ...]) -> np.ndarray:
    """As float64, and finite unless it holds bounds. A word in the shape stands for any size."""
    array = checks.floats(name, value).astype(np.float64, copy=False)
    checks.shape(name, array.shape, shape)
    if name not in _BOUNDS:
        return checks.finite(name, array)
    checks.interval(name, *array)
    return array


def checked_levels(value: Any, n_features: int) -> Levels | None:
    """As tuples; None if no feature is a level."""
    if value is None:
        return None
    has_length = isinstance(value, list | tuple) and len(value) == n_features
    if not (has_length and all(entry is None or _is_text_pair(entry) for entry in value)):
        raise ValueError(
            f"feature_levels must be a list of {n_features} entries, each None or the two texts (column, level), "
            f"got {reprlib.repr(value)}"
        )
    return tuple(pair and (str(pair[0]), str(pair[1])) for pair in value) if any(value) else None


def _is_text_pair(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and len(entry) == 2 and all(isinstance(text, str) for text in entry)


def _checked_columns(values: Values, n_features: int) -> Values:
    """The columns, and the features' names and levels, which follow from them. If given too, those must agree."""
    columns = values["columns"]
    if not (isinstance(columns, list | tuple) and all(isinstance(column, Column) for column in columns)):
        raise ValueError(f"columns must be a list of Column or None, got {reprlib.repr(columns)}")
    names = [column.name for column in columns]
    if len(set(names)) < len(names):
        raise ValueError(f"columns must have different names, got {max(names, key=names.count)!r} twice")
    implied = names_and_levels(columns)
    if len(implied["feature_names"]) != n_features:
        raise ValueError(f"columns must fill the tree's {n_features} features, got {len(implied['feature_names'])}")
    for name, value in implied.items():
        if values[name] not in (None, value):
            raise ValueError(
                f"{name} must be None or those of columns, {reprlib.repr(value)}, got {reprlib.repr(values[name])}: "
                f"leave {name} out"
            )
    return implied | {"columns": tuple(columns)}


def select_nodes(values: Values, keep: np.ndarray | None = None) -> Values:
    """The values with the nodes in the standard order, and only the leaves marked in `keep` (leaves,), if given."""
    old_children = np.stack([values["left"], values["right"]], axis=1).astype(np.int64)
    children, old_nodes = topology.renumber(old_children, keep)
    old_positions = {"splits": old_nodes[: len(children)], "leaves": old_nodes[len(children) :] - len(old_children)}
    selected = dict(values)
    for name, axes in (_FINITE | _BOUNDS).items():
        for index, axis in enumerate(axes):
            if axis in old_positions and values[name] is not None:
                selected[name] = values[name].take(old_positions[axis], axis=index)
    return selected | {"left": children[:, 0], "right": children[:, 1]}


def encode(values: Values) -> dict[str, Any]:
    """The JSON document. It leaves out the fields that are None."""
    document = FORMAT.header | {"n_features": values["split_weight"].shape[1]}
    return document | {name: as_json(_written(name, value)) for name, value in values.items() if value is not None}


def _written(name: str, value: Any) -> Any:
    if name in _BOUNDS:
        return {"low": value[0], "high": value[1]}
    if name == "columns":
        return [_without_defaults(column) for column in value]
    return _without_defaults(value) if name == "output_map" else value


def _without_defaults(record: Column | OutputMap) -> dict[str, Any]:
    values = {field: getattr(record, field.name) for field in dataclasses.fields(record)}
    return {field.name: value for field, value in values.items() if value != field.default}


def decode(document: Any) -> Values:
    """FrozenTree's arguments. This checks the document's keys and types; the tree checks shapes and values."""
    stored = JsonObject("the tree", FORMAT.current(document))
    stored.check_keys([*FORMAT.header, "n_features", *_REQUIRED], [name for name in FIELDS if name not in _REQUIRED])
    n_features = stored.integer("n_features", 1, checks.MAX_WIDTH)
    values = {name: _read(stored, name) for name in FIELDS if name in _REQUIRED or stored.has(name)}
    if values["split_weight"].shape == (0,):  # a single leaf: an empty list has no width
        values["split_weight"] = np.empty((0, n_features))
    checks.width("split_weight", values["split_weight"].shape, n_features)
    return values


def decode_parts(name: str, parts: Any, accepted: tuple[str, ...]) -> Values:
    """Some optional fields, from their entries in a document. A message calls it `name`."""
    stored = JsonObject(name, parts).check_keys((), optional=accepted)
    return {field: _read(stored, field) for field in accepted if stored.has(field)}


def _read(stored: JsonObject, name: str) -> Any:
    if name in _FINITE:
        return stored.numbers(name)
    if name in _BOUNDS:
        ends = stored.part(name).check_keys(NO_BOUND)
        return [ends.numbers(end, null=null) for end, null in NO_BOUND.items()]
    if name in _NAMES:
        return stored.names(name)
    if name == "output_map":
        return _read_record(OutputMap, stored.part(name), ("low", "high", "groups", "offsets"))
    if name == "columns":
        return [_read_record(Column, JsonObject("a column", entry), ("fill",)) for entry in stored.entries(name)]
    return stored.flag(name) if name == "masked" else stored[name]


def _read_record(record: type[Column | OutputMap], stored: JsonObject, numeric_keys: tuple[str, ...]) -> Any:
    """The record checks its own values. Only numbers are checked here, since it would take true for 1."""
    defaults = {field.name: field.default for field in dataclasses.fields(record)}
    required = [key for key, default in defaults.items() if default is dataclasses.MISSING]
    stored.check_keys(required, optional=[key for key in defaults if key not in required])
    numeric = [key for key in numeric_keys if key in stored.values]
    return record(**stored.values | {key: stored.numbers(key, null=NO_BOUND.get(key)).tolist() for key in numeric})
