"""Running the tasks of a fit: threads, progress, stopping, and keeping the best tree so far in a file."""

import math
import os
import signal
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from ..frozen.tree import FrozenTree
from ..progress import Progress
from ..ranks import Ranks
from ..storage import check_replaceable

T = TypeVar("T")
R = TypeVar("R")

_PATIENCE = 5.0  # seconds after a Ctrl-C in which more of them count as the same one
_TIME_PER_SAVE = 10  # the next save waits until the last has taken only one part in so many of the time


class TimeIsUp(Exception):
    """Ends a fit at `max_seconds`, or after Ctrl-C."""


class Runner:
    """Runs tasks on `n_jobs` threads. Tasks bring their own random numbers, so results do not depend on `n_jobs`."""

    def __init__(self, ranks: Ranks, n_jobs: int, progress: bool | None, max_seconds: float = math.inf) -> None:
        self.ranks = ranks
        self.interrupted = False  # whether Ctrl-C was pressed. The `with` block then ends in a KeyboardInterrupt.
        self.result: Any = None  # the latest `FitResult` that was made
        self.save_best: Callable[[], None] | None = None  # what `improved` calls
        self._next_save = -math.inf
        self._deadline = time.monotonic() + max_seconds
        self._pool = ThreadPoolExecutor(n_jobs, "raddt-fit") if n_jobs > 1 else None
        self._helpers = ThreadPoolExecutor(n_jobs - 1, "raddt-help") if n_jobs > 1 else None  # see `begin`
        self._is_settled = False
        self._this_thread = threading.local()  # `is_worker` is set on the pool's threads
        self._patient_until = math.inf  # a Ctrl-C after this time is raised at once
        self._exits = ExitStack()
        self._bar = self._exits.enter_context(Progress("fit_tree", progress if ranks.index == 0 else False))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        """In this order: the tasks end, Ctrl-C is given back, the bar closes, and a deferred interrupt is raised."""
        with self._exits:
            self.settle()
        if self.interrupted and kind is not KeyboardInterrupt:
            raise KeyboardInterrupt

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
        if self._helpers is None:
            return lambda: [call() for call in calls]
        futures = [self._helpers.submit(call) for call in calls]

        def finish() -> list[R]:
            own = {future: call() for future, call in zip(futures, calls, strict=True) if future.cancel()}
            return [own[future] if future in own else future.result() for future in futures]

        return finish

    def call_all(self, calls: Sequence[Callable[[], R]]) -> list[R]:
        """For calls of a millisecond, where `map` costs too much: this thread works too, and starts at once."""
        finish_others = self.begin(calls[1:])
        return [call() for call in calls[:1]] + finish_others()

    def settle(self) -> None:
        """Wait until no task runs any more. Later ones run on the calling thread, without a limit on time."""
        self._is_settled = True
        for pool in filter(None, (self._pool, self._helpers)):
            pool.shutdown(cancel_futures=True)
        self._pool = self._helpers = None
        self._deadline = math.inf

    @property
    def time_is_up(self) -> bool:
        return self.interrupted or time.monotonic() > self._deadline

    @property
    def is_watched(self) -> bool:
        """Whether an unfinished fit's tree may be asked for."""
        return self.save_best is not None or self._deadline < math.inf

    def improved(self) -> None:
        """A fit calls this when its best tree may have changed. Rank 0's clock decides for all whether it is saved."""
        if self.save_best is not None and self.ranks.gather((start := time.monotonic()) >= self._next_save)[0]:
            self.save_best()
            self._next_save = start + _TIME_PER_SAVE * (time.monotonic() - start)

    def check(self) -> None:
        """Tasks call this often. It raises if the fit must stop, and keeps the bar's clock running."""
        if self._is_settled:
            raise CancelledError
        if self.time_is_up:
            raise TimeIsUp
        self.advance(0.0)

    def check_on_all_ranks(self) -> None:
        """Stop all ranks at once if the time is up on any."""
        self.advance(0.0)
        if self.ranks.total(float(self.time_is_up)):
            raise TimeIsUp

    def advance(self, share: float) -> None:
        """Move the bar by this share of the fit. Shares are estimates, so it goes at most half the way that is left."""
        self._bar.advance(min(share, (1 - self._bar.done) / 2))


class Checkpoint:
    """The file of a fit. Of several ranks, only the first has one.

    A path that cannot be written is refused at once. So is a file that holds an earlier fit's tree, unless this fit
    goes on from that tree, since a fit begins by saving its start.
    """

    def __init__(self, path: str | os.PathLike[str], init: FrozenTree | None, linear: bool) -> None:
        self._path = path
        self._failure: str | None = None  # of the latest write
        try:
            file = Path(path)
            if file.is_dir():
                raise IsADirectoryError("it is a folder")
            check_replaceable(path)
            tempfile.TemporaryFile(dir=file.resolve().parent).close()
        except (OSError, TypeError) as error:
            raise ValueError(
                f"checkpoint must be the path of a file that can be written, got {path!r}: {error}"
            ) from None

        if file.exists() and file.stat().st_size > 0:
            refusal = f"checkpoint {os.fspath(path)!r} exists, and this fit would replace it with a worse tree"
            if init is None or not self._holds(init):
                raise FileExistsError(
                    f"{refusal}: pass init=FrozenTree.load(checkpoint) to go on from it, or delete it"
                )
            if init.leaf_weight is not None and not linear:
                raise FileExistsError(f"{refusal}: it has linear leaves, so pass leaves='linear' or another path")

    def save(self, tree: FrozenTree) -> None:
        """A write that fails does not end the fit. It warns, unless the last one failed too."""
        try:
            tree.save(self._path)
            self._failure = None
        except (OSError, ValueError) as error:
            failed_before = self._failure is not None
            self._failure = f"checkpoint {os.fspath(self._path)!r} could not be written: {error}"
            if not failed_before:
                with suppress(Exception):  # warnings may be set to raise
                    warnings.warn(self._failure, RuntimeWarning, stacklevel=1)

    def warn_if_unsaved(self, result: object) -> None:
        if self._failure is not None:
            warning = RuntimeWarning(f"save the fit's tree yourself, as {self._failure}")
            warning.result = result  # type: ignore[attr-defined]  # for where warnings are set to raise
            warnings.warn(warning, stacklevel=3)  # past `fit_tree`

    def _holds(self, tree: FrozenTree) -> bool:
        with suppress(ValueError):
            return FrozenTree.load(self._path) == tree
        return False
