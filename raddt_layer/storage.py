"""Reading and writing files: strict JSON, and writes that replace a file whole or not at all."""

import errno
import json
import os
import reprlib
import shutil
import stat
import uuid
from pathlib import Path
from typing import Any

__all__ = ["read_json", "write_json"]

MAX_BYTES = 2**31  # a hundred million numbers. Parsing takes several times a file's size in memory.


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
