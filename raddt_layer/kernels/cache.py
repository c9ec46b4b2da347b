"""A cache of compiled kernels that survives a full disk and damaged files, at which numba's own raises or crashes.

numba has no public way to change its cache, so this is the one file that uses its private names. If a release of numba
drops them, `jit.py` takes numba's own cache.
"""

import pickle
import zlib
from contextlib import suppress
from typing import Any

from numba.core import caching, serialize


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


def enable(dispatcher: Any) -> None:
    dispatcher._cache = _Cache(dispatcher.py_func)
