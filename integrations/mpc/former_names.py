"""A pickle names a class by its module. These are the names that released pickles use for classes that have moved."""

import sys
from types import ModuleType

from .problem.model import Constraints, Model
from .problem.qp import Program

_FORMER_MODULES: dict[str, dict[str, type]] = {
    "model": {"Model": Model, "Rows": Constraints},
    "qp": {"Program": Program},
}


def register() -> None:
    """Make each former module importable."""
    for name, classes in _FORMER_MODULES.items():
        module = ModuleType(f"{__package__}.{name}")
        vars(module).update(classes)
        sys.modules[module.__name__] = module
