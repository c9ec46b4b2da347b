"""Threads, progress and stopping, for the tasks of a fit."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_QUIET_SECONDS = 3


class TimeIsUp(Exception):
    """Ends a fit at `max_seconds`."""


class Runner:
    """Runs tasks on `n_jobs` threads. Tasks bring their own random numbers, so results do not depend on `n_jobs`."""

    def __init__(self, n_jobs: int, progress: bool | None, max_seconds: float = math.inf) -> None:
        from tqdm import tqdm

        self.on_improvement: Callable[[], None] | None = None
        self._n_jobs, self._deadline = n_jobs, time.monotonic() + max_seconds
        self._pool = ThreadPoolExecutor(n_jobs, "raddt-fit") if n_jobs > 1 else None
        self._stopped, self._lock, self._worker = threading.Event(), threading.Lock(), threading.local()
        self._bar = tqdm(
            desc="fit_tree",
            total=1.0,
            bar_format="{desc}: {percentage:3.0f}%|{bar}| {elapsed}",
            delay=0 if progress else _QUIET_SECONDS,
            disable=progress is False,
            leave=False,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.settle()
        self._bar.close()

    def map(self, function: Callable[[T], R], tasks: Sequence[T]) -> Iterator[R]:
        """Results in the order of the tasks. A task's own tasks run on its thread."""
        if self._pool is None or len(tasks) < 2 or getattr(self._worker, "busy", False):
            return map(function, tasks)

        def run(task: T) -> R:
            self._worker.busy = True
            return function(task)

        return self._pool.map(run, tasks)

    def call_all(self, calls: Sequence[Callable[[], None]]) -> None:
        """For calls of a millisecond, where `map` costs too much: one hand-over per thread, and this one works too."""

        def share(first: int) -> None:
            for call in calls[first :: self._n_jobs]:
                call()

        others = [self._pool.submit(share, i) for i in range(1, min(self._n_jobs, len(calls)))] if self._pool else []
        share(0)
        for future in others:
            future.result()

    def settle(self) -> None:
        """Wait until no task runs any more. Later ones run on the calling thread, without a limit on time."""
        self._stopped.set()
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
        self._pool, self._n_jobs, self._deadline = None, 1, math.inf

    @property
    def time_is_up(self) -> bool:
        return time.monotonic() > self._deadline

    @property
    def is_watched(self) -> bool:
        """Whether an unfinished fit's tree may be asked for."""
        return self.on_improvement is not None or self._deadline < math.inf

    def improved(self) -> None:
        if self.on_improvement is not None:
            self.on_improvement()

    def check(self) -> None:
        """End a worker's task if the fit was stopped, and keep the bar's clock running."""
        if self._stopped.is_set():
            raise CancelledError
        if self.time_is_up:
            raise TimeIsUp
        self.advance(0.0)

    def advance(self, share: float) -> None:
        """Shares are estimates, so the bar slows down near its end and does not overrun."""
        with self._lock:
            self._bar.update(min(share, (1 - self._bar.n) / 2))
