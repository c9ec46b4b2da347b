"""A frozen tree's JSON document (see docs/formats.md), and atomic files."""

import dataclasses
import errno
import json
import os
import reprlib
import shutil
import stat
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from . import checks
from .frozen.output_map import OutputMap

__all__ = ["read_json", "write_json"]

FORMAT = "raddt-tree"
VERSION = 2  # which added feature_levels
MAX_BYTES = 2**31  # a hundred million numbers. Parsing takes several times a file's size in memory.

_REQUIRED = ("left", "right", "split_weight", "split_threshold", "leaf_bias")
_ARRAYS = (*_REQUIRED, "leaf_weight", "leaf_share", "feature_center", "feature_scale")
_BOUNDS = ("input_clip", "leaf_bounds")
_NAMES = ("feature_names", "output_names", "class_names")


def encode(fields: dict[str, Any], version: int) -> dict[str, Any]:
    document = {"format": FORMAT, "version": version, "n_features": fields["split_weight"].shape[1]}
    for name, value in fields.items():
        if value is None:
            continue
        if name in _BOUNDS:
            document[name] = {"low": _listed(value[0]), "high": _listed(value[1])}
        elif name == "feature_levels":
            if version > 1:
                document[name] = [None if pair is None else list(pair) for pair in value]
        elif name == "output_map":
            arguments = dataclasses.asdict(value).items()
            document[name] = {
                key: v if key == "kind" else _listed(np.array(v)) for key, v in arguments if v is not None
            }
        else:
            document[name] = list(value) if name in _NAMES else value.tolist()
    return document


def decode(document: Any) -> dict[str, Any]:
    """FrozenTree's arguments. Checks the document's keys and types; FrozenTree checks shapes and values."""
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'expected a JSON object with "format": "{FORMAT}", got {reprlib.repr(document)}')
    version = checks.integer("version", _whole(document.get("version")), 1)
    if version > VERSION:
        raise ValueError(f"its format version {version} is newer than this release's {VERSION}: upgrade raddt-layer")
    header = ("format", "version", "n_features")
    added = ("feature_levels",) if version > 1 else ()
    _check_keys("the tree", document, (*header, *_REQUIRED), (*_ARRAYS, *_BOUNDS, *_NAMES, "output_map", *added))
    n_features = checks.integer("n_features", _whole(document["n_features"]), 1, checks.MAX_WIDTH)

    fields: dict[str, Any] = {}
    for name, value in document.items():
        if name in header or (value is None and name not in _REQUIRED):
            continue
        if name in _ARRAYS:
            fields[name] = _numbers(name, value)
        elif name in _BOUNDS:
            _check_keys(name, value, ("low", "high"), ())
            fields[name] = [_numbers(name, value["low"], -np.inf), _numbers(name, value["high"], np.inf)]
        elif name == "output_map":
            _check_keys(name, value, ("kind",), ("low", "high", "groups", "offsets"))
            nulls = {"low": -np.inf, "high": np.inf}
            arguments: Any = {key: _numbers(name, v, nulls.get(key)) for key, v in value.items() if key != "kind"}
            fields[name] = OutputMap(value["kind"], **arguments)
        elif name in added or (isinstance(value, list) and all(isinstance(entry, str) for entry in value)):
            fields[name] = value
        else:
            raise ValueError(f"{name} must be a list of strings, got {reprlib.repr(value)}")
    if fields["split_weight"].shape == (0,):
        fields["split_weight"] = np.empty((0, n_features))
    checks.width("split_weight", fields["split_weight"].shape, n_features)
    return fields


def _whole(value: Any) -> Any:
    """JSON does not tell 1 from 1.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _listed(bounds: np.ndarray) -> Any:
    """JSON has no infinity, so a missing bound is null."""
    return np.where(np.isinf(bounds), None, bounds.astype(object)).tolist()  # type: ignore[call-overload]


def _check_keys(name: str, value: Any, required: tuple[str, ...], optional: tuple[str, ...]) -> None:
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a JSON object, got {reprlib.repr(value)}")
    accepted = list(dict.fromkeys(required + optional))
    if unknown := [key for key in value if key not in accepted]:
        raise ValueError(f"{name} has the unknown key {reprlib.repr(unknown[0])}; accepted are {', '.join(accepted)}")
    if missing := [key for key in required if key not in value]:
        raise ValueError(f"{name} lacks the key {missing[0]!r}")


def _numbers(name: str, value: Any, null: float | None = None) -> np.ndarray:
    """Nested lists as an array. Stricter than NumPy, which would read true as 1 and "2" as 2."""
    shape: list[int] = []
    entries = [value]
    while len(shape) < 3 and entries and all(isinstance(entry, list) for entry in entries):
        if len(lengths := set(map(len, entries))) > 1:
            raise ValueError(f"{name} must be rectangular, got lists of {min(lengths)} and {max(lengths)} entries")
        shape.append(lengths.pop())
        entries = [inner for entry in entries for inner in entry]
    if null is not None:
        entries = [null if entry is None else entry for entry in entries]
    if not set(map(type, entries)) <= {int, float}:
        bad = next(entry for entry in entries if type(entry) not in (int, float))
        raise ValueError(f"{name} must hold numbers, got {reprlib.repr(bad)}")
    return checks.floats(name, entries).reshape(shape)


def read_json(path: str | os.PathLike[str]) -> Any:
    """Parse UTF-8, -16 or -32, with or without a byte order mark."""

    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = {}
        for key, value in pairs:
            if key in found:
                raise ValueError(f"the key {reprlib.repr(key)} appears twice")
            found[key] = value
        return found

    status = Path(path).stat()
    if _is_special(status):
        raise ValueError("it must be a plain file, got a pipe, socket or device")
    _check_size(status.st_size)
    try:
        return json.loads(Path(path).read_bytes(), object_pairs_hook=without_duplicates)
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from None


def write_json(path: str | os.PathLike[str], document: dict[str, Any]) -> None:
    """One line per key. Floats are written so that they read back to the same bits."""
    lines = (f" {json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in document.items())
    content = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
    _check_size(len(content))
    write_atomically(path, content)


def _check_size(n_bytes: int) -> None:
    if n_bytes > MAX_BYTES:
        raise ValueError(f"a JSON file must have at most {MAX_BYTES:,} bytes, got {n_bytes:,}")


def _is_special(status: os.stat_result) -> bool:
    return not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode))


def check_replaceable(path: str | os.PathLike[str]) -> None:
    """A rename asks only the folder's permission, so it would replace anything."""
    if not Path(path).exists():
        return
    status = Path(path).stat()
    if _is_special(status):
        raise OSError(errno.EINVAL, "Not a plain file, but a pipe, socket or device", os.fspath(path))
    if not (status.st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):  # root has access whatever the mode
        raise PermissionError(errno.EACCES, "The file is write-protected", os.fspath(path))


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    check_replaceable(path)
    target = Path(path).resolve()
    temporary = target.with_name(f".raddt-{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
    finally:
        temporary.unlink(missing_ok=True)
