"""An MPC problem as a JSON file: one object whose keys are the arguments of `LinearMPC`."""

import difflib
import inspect
import os
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from raddt_layer import storage

T = TypeVar("T")

_NOTES = ("name", "source", "description", "comment")  # keys that hold free text
_TIME_KEYS = ("dt", "Ts")


def load_problem(path: str | os.PathLike[str], constructor: Callable[..., T]) -> T:
    """Call `constructor` with the file's keys. Its signature says which keys are known, and which are needed."""
    try:
        return constructor(**_keywords(storage.read_json(path), inspect.signature(constructor)))
    except ValueError as error:
        raise ValueError(f"cannot load an MPC problem from {os.fspath(path)!r}: {error}") from None


def _keywords(document: Any, signature: inspect.Signature) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise ValueError(f"expected a JSON object, got {type(document).__name__}")
    parameters = signature.parameters
    for key in document:
        if key not in parameters and key not in _NOTES:
            raise ValueError(f"it has the unknown key {key!r}: {_hint(key, parameters)}")
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in document:
            raise ValueError(f"it lacks the key {key!r}")
    # MATLAB writes an empty list for an argument that is not given.
    return {key: None if value == [] else value for key, value in document.items() if key in parameters}


def _hint(unknown_key: str, accepted: Collection[str]) -> str:
    if unknown_key in _TIME_KEYS:
        return "call it 'sample_time', and add \"continuous\": true if A and B are in continuous time"
    similar = difflib.get_close_matches(unknown_key, accepted, 1)
    if similar:
        return f"did you mean {similar[0]!r}?"
    return f"accepted are {', '.join(accepted)}"
