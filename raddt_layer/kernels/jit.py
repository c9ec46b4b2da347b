"""How kernels are compiled."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:8]


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile an entry point: serial, without the GIL, and cached on disk where there is a writable place."""
    # numba checks only a kernel's own file for changes, not those of its callees. It names cache files after this.
    function.__qualname__ += f"_{_DIGEST}"
    dispatcher = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    with suppress(RuntimeError):  # a read-only install with no writable home
        try:
            from . import cache

            cache.enable(dispatcher)
        except (ImportError, AttributeError):
            dispatcher.enable_caching()
    return dispatcher


def subroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that only kernels call."""
    return numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """A `subroutine` that is long and has one caller. numba optimises any other by itself, and again in each caller."""
    return numba.njit(inline="always")(function)
