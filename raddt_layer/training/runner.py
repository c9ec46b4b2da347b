"""Threads, progress and stopping, for the tasks of a fit."""

import math
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Self, TypeVar

from ..progress import Progress
from .result import FitResult

T = TypeVar("T")
R = TypeVar("R")

_PATIENCE = 5.0  # seconds after a Ctrl-C in which more of them count as the same one


class TimeIsUp(Exception):
    """Ends a fit at `max_seconds`, or after Ctrl-C."""


class Runner:
    """Runs tasks on `n_jobs` threads. Tasks bring their own random numbers, so results do not depend on `n_jobs`.

    Attributes:
        interrupted: whether Ctrl-C was pressed. The `with` block then ends in a KeyboardInterrupt.
        result: the latest that was made, which a KeyboardInterrupt takes along.
        on_improvement: what `improved` calls, if anything.
    """

    def __init__(self, n_jobs: int, progress: bool | None, max_seconds: float | None = None) -> None:
        self.interrupted = False
        self.result: FitResult | None = None
        self.on_improvement: Callable[[], None] | None = None
        self._n_jobs = n_jobs
        self._deadline = math.inf if max_seconds is None else time.monotonic() + max_seconds
        self._pool = ThreadPoolExecutor(n_jobs, "raddt-fit") if n_jobs > 1 else None
        self._helpers = ThreadPoolExecutor(n_jobs - 1, "raddt-help") if n_jobs > 1 else None  # see `begin`
        self._stopped = threading.Event()
        self._this_thread = threading.local()  # `is_worker` is set on the pool's threads
        self._bar = Progress("fit_tree", progress)
        self._patient_until = math.inf  # a Ctrl-C after this time is raised at once
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        """On exit, in this order: the tasks end, Ctrl-C is given back, the bar closes, and an interrupt is raised."""
        self._exits.push(self._raise_with_result)
        self._exits.enter_context(self._bar)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._exits.callback(self.settle)
        self._exits.__exit__(*exception)

    def _raise_with_result(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """Attach the result to a KeyboardInterrupt that is under way, or raise the one that was deferred."""
        if isinstance(error, KeyboardInterrupt):
            error.result = self.result  # type: ignore[attr-defined]
        elif self.interrupted:
            interrupt = KeyboardInterrupt()
            interrupt.result = self.result  # type: ignore[attr-defined]
            raise interrupt

    def defer_interrupts(self) -> None:
        """From here on Ctrl-C stops the fit at its next check, as `max_seconds` does.

        Raised just anywhere, it could be swallowed by the compiler, break an import or leave other ranks waiting. A
        handler of the program's own stays in place.
        """
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            self._exits.callback(signal.signal, signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGINT, self._on_ctrl_c)

    def _on_ctrl_c(self, _signal: int, _frame: object) -> None:
        now = time.monotonic()
        if now > self._patient_until:
            raise KeyboardInterrupt
        self._patient_until = min(self._patient_until, now + _PATIENCE)
        self.interrupted = True
        self._bar.advance(0.0, note="stopping")

    def map(self, function: Callable[[T], R], tasks: Sequence[T]) -> Iterator[R]:
        """Results in the order of the tasks. A task's own tasks run on its thread, as the pool may be full."""
        if self._pool is None or len(tasks) < 2 or getattr(self._this_thread, "is_worker", False):
            return map(function, tasks)

        def run(task: T) -> R:
            self._this_thread.is_worker = True
            return function(task)

        return self._pool.map(run, tasks)

    def begin(self, calls: Sequence[Callable[[], R]]) -> Callable[[], list[R]]:
        """Start the calls on all threads but this one. Returns a function that joins in, and then gives their results.

        Each call is taken by the first thread that is free. So calls that were begun later do not wait for these: at
        worst this thread makes them all. No more than `n_jobs` threads work, unless `map` is used before the end.
        """
        waiting = deque(enumerate(calls))
        results: list[Any] = [None] * len(calls)

        def work() -> None:
            while True:
                try:
                    index, call = waiting.popleft()
                except IndexError:
                    return
                results[index] = call()

        helpers = []
        if self._helpers is not None:
            helpers = [self._helpers.submit(work) for _ in range(min(self._n_jobs - 1, len(calls)))]

        def finish() -> list[R]:
            work()
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
            return results

        return finish

    def call_all(self, calls: Sequence[Callable[[], R]]) -> list[R]:
        """For calls of a millisecond, where `map` costs too much: one hand-over per thread, and this one works too."""
        return self.begin(calls)() if len(calls) > 1 else [call() for call in calls]

    def settle(self) -> None:
        """Wait until no task runs any more. Later ones run on the calling thread, without a limit on time."""
        self._stopped.set()
        for pool in (self._pool, self._helpers):
            if pool is not None:
                pool.shutdown(cancel_futures=True)
        self._helpers = None
        self._pool = None
        self._n_jobs = 1
        self._deadline = math.inf

    @property
    def time_is_up(self) -> bool:
        return self.interrupted or time.monotonic() > self._deadline

    @property
    def is_watched(self) -> bool:
        """Whether an unfinished fit's tree may be asked for."""
        return self.on_improvement is not None or self._deadline < math.inf

    def improved(self) -> None:
        """A fit calls this when its best tree may have changed."""
        if self.on_improvement is not None:
            self.on_improvement()

    def check(self) -> None:
        """Tasks call this often. It raises if the fit must stop, and keeps the bar's clock running."""
        if self._stopped.is_set():
            raise CancelledError
        if self.time_is_up:
            raise TimeIsUp
        self.advance(0.0)

    def advance(self, share: float) -> None:
        """Move the bar by this share of the fit. Shares are estimates, so it goes at most half the way that is left."""
        self._bar.advance(min(share, (1 - self._bar.done) / 2))
