"""Threads, progress and stopping, for the tasks of a fit."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_QUIET_SECONDS = 3


class Runner:
    """Runs tasks on `n_jobs` threads. Tasks bring their own random numbers, so results do not depend on `n_jobs`."""

    def __init__(self, n_jobs: int, progress: bool | None) -> None:
        from tqdm import tqdm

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
        self._stopped.set()
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
        self._bar.close()

    def map(self, function: Callable[[T], R], tasks: Sequence[T]) -> Iterator[R]:
        """Results in the order of the tasks. A task's own tasks run on its thread."""
        if self._pool is None or len(tasks) < 2 or getattr(self._worker, "busy", False):
            return map(function, tasks)

        def run(task: T) -> R:
            self._worker.busy = True
            return function(task)

        return self._pool.map(run, tasks)

    def check(self) -> None:
        """End a worker's task if the fit was stopped, and keep the bar's clock running."""
        if self._stopped.is_set():
            raise CancelledError
        self.advance(0.0)

    def advance(self, share: float) -> None:
        """Shares are estimates, so the bar slows down near its end and does not overrun."""
        with self._lock:
            self._bar.update(min(share, (1 - self._bar.n) / 2))
