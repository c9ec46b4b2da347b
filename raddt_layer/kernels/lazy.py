"""Kernel modules, imported with numba on first use. An import statement in each call would show in a small one."""

from functools import cache
from importlib import import_module
from typing import Any


@cache
def module(name: str) -> Any:
    return import_module(f".{name}", __package__)
