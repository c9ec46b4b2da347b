"""Spreading rows over threads, for kernels that release the GIL."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from itertools import pairwise
from typing import TypeVar

import torch

T = TypeVar("T")

_MIN_WORK_PER_THREAD = 2_000_000  # multiply-adds: about what it costs to wake a thread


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
