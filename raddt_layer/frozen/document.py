"""Between a frozen tree's fields and its JSON document, which docs/formats.md describes."""

import dataclasses
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import checks
from .columns import Column
from .fields import FIELDS, Field, Kind, Levels, Values, checked_levels
from .output_map import OutputMap

FORMAT = "raddt-tree"
VERSION = max(field.version for field in FIELDS)  # the newest that can be read

_HEADER = ("format", "version", "n_features")
_MAX_AXES = max(len(field.axes) for field in FIELDS)
_NULL_MEANS = {"low": -np.inf, "high": np.inf}  # JSON has no infinity, so a missing bound is null


def implied_levels(feature_names: Sequence[str], is_binary: np.ndarray) -> Levels | None:
    """Version 1 stores no levels. In it, a feature of 0 and 1 whose name has one "=" is `column=level`."""
    features = zip(feature_names, is_binary, strict=True)
    levels = [name.split("=") if binary and name.count("=") == 1 else None for name, binary in features]
    return checked_levels(levels, len(levels))


def encode(values: Values, version_1_levels: Levels | None) -> dict[str, Any]:
    """The document, in the lowest version that gives these values back."""
    version = 1
    for field in FIELDS:
        if field.version > version:
            if_left_out = version_1_levels if field.kind is Kind.LEVELS else None
            if _differ(values[field.name], if_left_out):
                version = field.version
    document = {"format": FORMAT, "version": version, "n_features": values["split_weight"].shape[1]}
    for field in FIELDS:
        value = values[field.name]
        if value is not None and field.version <= version:
            document[field.name] = _encode_value(field.kind, value)
    return document


def _differ(value: Any, default: Levels | None) -> bool:
    return value is not None if default is None else value != default


def _encode_value(kind: Kind, value: Any) -> Any:
    match kind:
        case Kind.NUMBERS | Kind.NODES:
            return value.tolist()
        case Kind.BOUNDS:
            return {"low": _with_nulls(value[0]), "high": _with_nulls(value[1])}
        case Kind.NAMES:
            return list(value)
        case Kind.LEVELS:
            return [None if pair is None else list(pair) for pair in value]
        case Kind.OUTPUT_MAP:
            encoded = {"kind": value.kind}
            for argument in _output_map_arguments():
                if getattr(value, argument) is not None:
                    encoded[argument] = _with_nulls(np.array(getattr(value, argument)))
            return encoded | ({"rounded": True} if value.rounded else {})
        case Kind.COLUMNS:
            return [_encode_column(column) for column in value]


def _encode_column(column: Column) -> dict[str, Any]:
    """Without the attributes that have their defaults."""
    encoded = {}
    for field in dataclasses.fields(Column):
        value = getattr(column, field.name)
        if value != field.default:
            encoded[field.name] = list(value) if isinstance(value, tuple) else value
    return encoded


def _output_map_arguments() -> list[str]:
    """Those that are lists of numbers."""
    return [field.name for field in dataclasses.fields(OutputMap) if field.default is None]


def _with_nulls(numbers: np.ndarray) -> Any:
    entries = numbers.astype(object)
    entries[np.isinf(numbers)] = None
    return entries.tolist()


def decode(document: Any) -> Values:
    """FrozenTree's arguments. This checks the document's keys and types; the tree checks shapes and values."""
    version = _version_of(document)
    known = [field for field in FIELDS if field.version <= version]
    _check_keys(
        "the tree",
        document,
        required=[*_HEADER, *(field.name for field in known if field.required)],
        optional=[field.name for field in known if not field.required],
    )
    n_features = checks.integer("n_features", _whole(document["n_features"]), 1, checks.MAX_WIDTH)
    values = {
        field.name: _decode_value(field, document[field.name])
        for field in known
        if field.required or document.get(field.name) is not None
    }
    if values["split_weight"].shape == (0,):  # a single leaf: an empty list has no width
        values["split_weight"] = np.empty((0, n_features))
    checks.width("split_weight", values["split_weight"].shape, n_features)
    return values


def _version_of(document: Any) -> int:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'expected a JSON object with "format": "{FORMAT}", got {reprlib.repr(document)}')
    version = checks.integer("version", _whole(document.get("version")), 1)
    if version > VERSION:
        raise ValueError(f"its format version {version} is newer than this release's {VERSION}: upgrade raddt-layer")
    return version


def _decode_value(field: Field, value: Any) -> Any:
    name = field.name
    match field.kind:
        case Kind.NUMBERS | Kind.NODES:
            return _numbers(name, value)
        case Kind.BOUNDS:
            _check_keys(name, value, required=["low", "high"])
            return [_numbers(name, value[end], _NULL_MEANS[end]) for end in ("low", "high")]
        case Kind.NAMES:
            if not (isinstance(value, list) and all(isinstance(entry, str) for entry in value)):
                raise ValueError(f"{name} must be a list of strings, got {reprlib.repr(value)}")
            return value
        case Kind.LEVELS:  # the tree's own check is strict enough
            return value
        case Kind.OUTPUT_MAP:
            _check_keys(name, value, required=["kind"], optional=[*_output_map_arguments(), "rounded"])
            lists = [key for key in _output_map_arguments() if key in value]
            return OutputMap(**value | {key: _numbers(name, value[key], _NULL_MEANS.get(key)) for key in lists})
        case Kind.COLUMNS:
            if not isinstance(value, list):
                raise ValueError(f"{name} must be a list of JSON objects, got {reprlib.repr(value)}")
            return [_decode_column(entry) for entry in value]


def _decode_column(entry: Any) -> Column:
    required = ["name", "kind"]
    optional = [field.name for field in dataclasses.fields(Column) if field.name not in required]
    _check_keys("each of columns", entry, required, optional)
    if "fill" in entry:
        _numbers("a column's fill", entry["fill"])
    return Column(**entry)


def _whole(value: Any) -> Any:
    """JSON does not tell 1 from 1.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _check_keys(name: str, value: Any, required: Sequence[str], optional: Sequence[str] = ()) -> None:
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a JSON object, got {reprlib.repr(value)}")
    accepted = [*required, *optional]
    for key in value:
        if key not in accepted:
            raise ValueError(f"{name} has the unknown key {reprlib.repr(key)}; accepted are {', '.join(accepted)}")
    for key in required:
        if key not in value:
            raise ValueError(f"{name} lacks the key {key!r}")


def _numbers(name: str, value: Any, null: float | None = None) -> np.ndarray:
    """Nested lists as an array, with `null` for None. Stricter than NumPy, which would read true as 1 and "2" as 2."""
    shape: list[int] = []
    entries = [value]
    while len(shape) < _MAX_AXES and entries and all(isinstance(entry, list) for entry in entries):
        lengths = set(map(len, entries))
        if len(lengths) > 1:
            raise ValueError(f"{name} must be rectangular, got lists of {min(lengths)} and {max(lengths)} entries")
        shape.append(lengths.pop())
        entries = [inner for entry in entries for inner in entry]
    if null is not None:
        entries = [null if entry is None else entry for entry in entries]
    if not set(map(type, entries)) <= {int, float}:
        bad = next(entry for entry in entries if type(entry) not in (int, float))
        raise ValueError(f"{name} must hold numbers, got {reprlib.repr(bad)}")
    return checks.floats(name, entries).reshape(shape)
