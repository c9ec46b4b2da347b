"""An MPC problem as a JSON file: one object whose keys are the arguments of `LinearMPC`."""

import inspect
import os
from collections.abc import Callable
from typing import Any, TypeVar

from raddt_layer import storage

T = TypeVar("T")

_NOTES = ("name", "source", "description", "comment")  # keys that hold free text
_HINTS = dict.fromkeys(
    ("dt", "Ts"), "call it 'sample_time', and add \"continuous\": true if A and B are in continuous time"
)


def load_problem(path: str | os.PathLike[str], constructor: Callable[..., T]) -> T:
    """Call `constructor` with the file's keys. Its signature says which are known and needed, and it checks them."""
    parameters = inspect.signature(constructor).parameters
    required = [key for key, parameter in parameters.items() if parameter.default is parameter.empty]
    optional = [key for key in (*parameters, *_NOTES) if key not in required]

    def construct(document: Any) -> T:
        values = storage.JsonObject("the problem", document).check_keys(required, optional, _HINTS).values
        # MATLAB writes an empty list for an argument that is not given.
        return constructor(
            **{key: None if value == [] else value for key, value in values.items() if key in parameters}
        )

    return storage.load(path, "an MPC problem", construct)
