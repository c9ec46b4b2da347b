"""How kernels are compiled, cached and spread over threads."""

import hashlib
import os
import pickle
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import numba
import torch
from numba.core import caching, serialize

T = TypeVar("T")

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:8]
_MIN_WORK_PER_THREAD = 2_000_000  # multiply-adds: about what it costs to wake a thread


class _Checksummed(caching.CompileResultCacheImpl):
    """Damaged machine code would crash the process when it is loaded. zlib's checksum finds it first."""

    def reduce(self, compiled: Any) -> bytes:
        return zlib.compress(serialize.dumps(super().reduce(compiled)), level=1)

    def rebuild(self, context: Any, payload: bytes) -> Any:
        return super().rebuild(context, pickle.loads(zlib.decompress(payload)))


class _Cache(caching.FunctionCache):
    """A cache only saves time: what cannot be read is compiled again, and what cannot be written is not kept."""

    _impl_class = _Checksummed

    def load_overload(self, types: Any, context: Any) -> Any:
        try:
            compiled = super().load_overload(types, context)
        except Exception:  # unpickling a damaged file can raise anything
            with suppress(OSError):
                self.flush()
            return None
        # numba writes the index first, so after a failed write it may point to the code for other types.
        return compiled if compiled is not None and compiled.signature.args == types else None

    def save_overload(self, types: Any, compiled: Any) -> None:
        with suppress(Exception):  # this reads the index too
            super().save_overload(types, compiled)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile an entry point: serial, without the GIL, and cached on disk where there is a writable place."""
    # numba checks only a kernel's own file for changes, not those of its callees. It names cache files after this.
    function.__qualname__ += f"_{_DIGEST}"
    dispatcher = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    with suppress(RuntimeError):  # a read-only install with no writable home
        dispatcher._cache = _Cache(function)
    return dispatcher


def subroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that only kernels call."""
    return numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """A `subroutine` that is long and has one caller. numba optimises any other by itself, and again in each caller."""
    return numba.njit(inline="always")(function)


@cache
def _pool() -> ThreadPoolExecutor:
    # numba's own parallel mode resets torch's thread count, and survives neither a fork nor concurrent calls.
    return ThreadPoolExecutor(max_workers=os.cpu_count(), thread_name_prefix="raddt")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def map_rows(function: Callable[[int, int], T], n_rows: int, work_per_row: float) -> Sequence[T]:
    """Call `function(start, stop)` on even shares of the rows, on at most as many threads as torch is set to."""
    n_shares = int(n_rows * work_per_row) // _MIN_WORK_PER_THREAD
    if n_shares <= 1 or (n_shares := min(n_shares, n_rows, torch.get_num_threads())) <= 1:
        return [function(0, n_rows)]
    bounds = [n_rows * share // n_shares for share in range(n_shares + 1)]
    futures = [_pool().submit(function, start, stop) for start, stop in pairwise(bounds[1:])]
    try:
        first = function(0, bounds[1])  # on the calling thread
        return [first, *(future.result() for future in futures)]
    finally:
        wait(futures)
