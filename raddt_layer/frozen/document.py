"""Between a frozen tree's fields and its JSON document, which docs/formats.md describes."""

import dataclasses
from typing import Any

import numpy as np

from .. import checks, migrations
from ..storage import NO_BOUND, Format, JsonObject, as_json
from .columns import Column
from .fields import FIELDS, Field, Kind, Values
from .output_map import OutputMap

FORMAT = Format("raddt-tree", 4, migrations.tree_document)


def encode(values: Values) -> dict[str, Any]:
    document = FORMAT.header | {"n_features": values["split_weight"].shape[1]}
    for field in FIELDS:
        if values[field.name] is not None:
            document[field.name] = as_json(_with_keys(field.kind, values[field.name]))
    return document


def _with_keys(kind: Kind, value: Any) -> Any:
    """A dict in the place of each part that is stored as an object."""
    match kind:
        case Kind.BOUNDS:
            return {"low": value[0], "high": value[1]}
        case Kind.OUTPUT_MAP:
            return _without_defaults(value)
        case Kind.COLUMNS:
            return [_without_defaults(column) for column in value]
        case _:
            return value


def _without_defaults(record: Column | OutputMap) -> dict[str, Any]:
    values = {field: getattr(record, field.name) for field in dataclasses.fields(record)}
    return {field.name: value for field, value in values.items() if value != field.default}


def decode(document: Any) -> Values:
    """FrozenTree's arguments. This checks the document's keys and types; the tree checks shapes and values."""
    stored = JsonObject("the tree", FORMAT.current(document)).check_keys(
        required=[*FORMAT.header, "n_features", *(field.name for field in FIELDS if field.required)],
        optional=[field.name for field in FIELDS if not field.required],
    )
    n_features = stored.integer("n_features", 1, checks.MAX_WIDTH)
    values = {field.name: _read(stored, field) for field in FIELDS if field.required or stored.has(field.name)}
    if values["split_weight"].shape == (0,):  # a single leaf: an empty list has no width
        values["split_weight"] = np.empty((0, n_features))
    checks.width("split_weight", values["split_weight"].shape, n_features)
    return values


def decode_parts(name: str, parts: Any, accepted: tuple[str, ...]) -> Values:
    """Some optional fields, from their entries in a document. A message calls it `name`."""
    stored = JsonObject(name, parts).check_keys((), optional=accepted)
    return {field.name: _read(stored, field) for field in FIELDS if stored.has(field.name)}


def _read(stored: JsonObject, field: Field) -> Any:
    match field.kind:
        case Kind.NUMBERS | Kind.NODES:
            return stored.numbers(field.name)
        case Kind.BOUNDS:
            ends = stored.part(field.name).check_keys(NO_BOUND)
            return [ends.numbers(end, null=null) for end, null in NO_BOUND.items()]
        case Kind.NAMES:
            return stored.names(field.name)
        case Kind.LEVELS:  # the tree's own check is strict enough
            return stored[field.name]
        case Kind.OUTPUT_MAP:
            return _read_record(OutputMap, stored.part(field.name), ("low", "high", "groups", "offsets"))
        case Kind.FLAG:
            return stored.flag(field.name)
        case Kind.COLUMNS:
            columns = (JsonObject("a column", entry) for entry in stored.entries(field.name))
            return [_read_record(Column, column, ("fill",)) for column in columns]


def _read_record(record: type[Column | OutputMap], stored: JsonObject, numeric_keys: tuple[str, ...]) -> Any:
    """The record checks its own values. Only numbers are checked here, since it would take true for 1."""
    defaults = {field.name: field.default for field in dataclasses.fields(record)}
    required = [key for key, default in defaults.items() if default is dataclasses.MISSING]
    stored.check_keys(required, optional=[key for key in defaults if key not in required])
    numbers = {
        key: stored.numbers(key, null=NO_BOUND.get(key)).tolist() for key in numeric_keys if key in stored.values
    }
    return record(**stored.values | numbers)
