"""Files: strict JSON, the checked reading of a document in it, and writes that replace a file whole or not at all.

A kind of document has a `Format`. Its writer passes its values through `as_json`, and its reader takes them from a
`JsonObject`, which checks keys, types and shapes. What the values must mean is left to the reader.
"""

import difflib
import errno
import json
import math
import os
import reprlib
import shutil
import stat
import uuid
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from . import checks

__all__ = ["read_json", "write_json"]

T = TypeVar("T")

MAX_BYTES = 2**31  # a hundred million numbers. Parsing takes several times a file's size in memory.
NO_BOUND = {"low": -math.inf, "high": math.inf}  # what null stands for in a bound, since JSON has no infinity


class Format(NamedTuple):
    """A kind of versioned document. It is written in the current version, and in no other."""

    name: str
    version: int
    upgrade: Callable[[dict[str, Any], int], dict[str, Any]]  # from a document and its earlier version to the current

    @property
    def header(self) -> dict[str, Any]:
        return {"format": self.name, "version": self.version}

    def current(self, document: Any) -> dict[str, Any]:
        """The document in the current version. Raises ValueError if it is of another kind, or newer."""
        if not isinstance(document, dict) or document.get("format") != self.name:
            raise ValueError(f'expected a JSON object with "format": "{self.name}", got {reprlib.repr(document)}')
        version = checks.integer("version", checks.whole(document.get("version")), 1)
        if version > self.version:
            raise ValueError(
                f"its format version {version} is newer than this release's {self.version}: upgrade raddt-layer"
            )
        return document if version == self.version else self.upgrade(document, version) | self.header


class JsonObject:
    """An object of a document. Each method reads one key, or raises a ValueError that says what is accepted there.

    >>> stored = JsonObject("the motor", {"gain": [[1, 2]], "steps": 3.0})
    >>> stored.check_keys(required=["gain"], optional=["steps"]).integer("steps", 1)
    3
    >>> stored.numbers("gain", ("inputs", 3))
    Traceback (most recent call last):
    ValueError: the motor's gain must have shape (inputs, 3), got (1, 2)
    """

    def __init__(self, name: str, value: Any) -> None:
        if not isinstance(value, dict):
            raise ValueError(f"{name} must be a JSON object, got {reprlib.repr(value)}")
        self.name = name
        self.values: dict[str, Any] = value

    def check_keys(
        self, required: Collection[str], optional: Collection[str] = (), hints: Mapping[str, str] = {}
    ) -> "JsonObject":
        """Refuse a missing or unknown key. `hints` say what to write in place of the keys that are common mistakes."""
        accepted = [*required, *optional]
        for key in self.values:
            if key not in accepted:
                similar = difflib.get_close_matches(str(key), accepted, 1)
                advice = f"did you mean {similar[0]!r}?" if similar else f"accepted are {', '.join(accepted)}"
                raise ValueError(f"{self.name} has the unknown key {reprlib.repr(key)}: {hints.get(key, advice)}")
        for key in required:
            if key not in self.values:
                raise self._lacks(key)
        return self

    def has(self, *keys: str) -> bool:
        """Whether these optional keys, which mean something only together, are given. null counts as not given."""
        missing = [key for key in keys if self.values.get(key) is None]
        if 0 < len(missing) < len(keys):
            raise self._lacks(missing[0])
        return not missing

    def __getitem__(self, key: str) -> Any:
        """The value as it is."""
        if key not in self.values:
            raise self._lacks(key)
        return self.values[key]

    def _lacks(self, key: str) -> ValueError:
        return ValueError(f"{self.name} lacks the key {key!r}")

    def part(self, key: str) -> "JsonObject":
        return JsonObject(self.label(key), self[key])

    def entries(self, key: str) -> list[Any]:
        return self._of_type(key, list, "a list")

    def flag(self, key: str) -> bool:
        return self._of_type(key, bool, "true or false")

    def names(self, key: str) -> tuple[str, ...]:
        names = self._of_type(key, list, "a list of strings")
        if not all(isinstance(name, str) for name in names):
            raise ValueError(f"{self.label(key)} must be a list of strings, got {reprlib.repr(names)}")
        return tuple(names)

    def integer(self, key: str, low: int, high: float = math.inf) -> int:
        return checks.integer(self.label(key), checks.whole(self[key]), low, high)  # JSON does not tell 1 from 1.0

    def indices(self, key: str, size: int) -> tuple[int, ...]:
        """A list of places among `size`."""
        entries = map(checks.whole, self.entries(key))
        return tuple(checks.integer(f"each of {self.label(key)}", entry, 0, size - 1) for entry in entries)

    def numbers(self, key: str, shape: tuple[int | str, ...] | None = None, null: float | None = None) -> np.ndarray:
        """Nested lists as a float64 array.

        Args:
            shape: a word in it stands for any size.
            null: the infinity that null stands for in a bound. Without it, the numbers must be finite.
        """
        array = checks.strict_numbers(self.label(key), self[key], null)
        if shape is not None:
            checks.shape(self.label(key), array.shape, shape)
        return checks.finite(self.label(key), array) if null is None else array

    def bounds(self, key: str, size: int) -> np.ndarray:
        """(2, size), from the lists [low, high]."""
        pair = self._of_type(key, list, "[low, high]")
        if len(pair) != len(NO_BOUND):
            raise ValueError(f"{self.label(key)} must be [low, high], got {reprlib.repr(pair)}")
        ends = JsonObject(self.label(key), dict(zip(NO_BOUND, pair, strict=True)))
        return np.stack([ends.numbers(end, (size,), null) for end, null in NO_BOUND.items()])

    def label(self, key: str) -> str:
        """What a message calls the key's value."""
        return f"{self.name}'s {key}"

    def _of_type(self, key: str, kind: type[T], accepted: str) -> T:
        value = self[key]
        if not isinstance(value, kind):
            raise ValueError(f"{self.label(key)} must be {accepted}, got {reprlib.repr(value)}")
        return value


def as_json(value: Any) -> Any:
    """The value in JSON's own types: arrays and tuples as lists, and an infinite bound as null."""
    if isinstance(value, dict):
        return {key: as_json(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(entry) for entry in value]
    if isinstance(value, np.ndarray | np.generic):
        has_infinity = value.dtype.kind == "f" and np.isinf(value).any()
        return as_json(value.tolist()) if has_infinity else value.tolist()
    return None if isinstance(value, float) and math.isinf(value) else value


def load(path: str | os.PathLike[str], what: str, from_document: Callable[[Any], T]) -> T:
    """What `from_document` makes of a JSON file. A ValueError then names the file, and `what` it should hold."""
    try:
        return from_document(read_json(path))
    except ValueError as error:
        raise ValueError(f"cannot load {what} from {os.fspath(path)!r}: {error}") from None


def read_json(path: str | os.PathLike[str]) -> Any:
    """Parse UTF-8, -16 or -32, with or without a byte order mark."""
    status = Path(path).stat()
    if _is_special(status):
        raise ValueError("it must be a plain file, got a pipe, socket or device")
    _check_size(status.st_size)
    try:
        return json.loads(Path(path).read_bytes(), object_pairs_hook=_without_duplicates)
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` by itself would silently take a repeated key's last value."""
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {reprlib.repr(key)} appears twice")
        found[key] = value
    return found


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
    """Refuse a special or write-protected file. A rename, which asks only the folder, would replace it."""
    if not Path(path).exists():
        return
    status = Path(path).stat()
    if _is_special(status):
        raise OSError(errno.EINVAL, "Not a plain file, but a pipe, socket or device", os.fspath(path))
    if not (status.st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):  # root has access whatever the mode
        raise PermissionError(errno.EACCES, "The file is write-protected", os.fspath(path))


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Write a temporary file beside `path` and rename it, so that a failure leaves the old file as it was."""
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
