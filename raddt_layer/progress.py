"""What long work shows its user: a progress bar, and the best result so far if it is stopped.

The bar cannot harm the work: it has no lock and no thread, and ignores a broken stderr.
"""

import math
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from . import checks

__all__ = ["Progress"]

_QUIET_SECONDS = 3  # shorter work gets no bar unless it is asked for
_REDRAW_SECONDS = 0.2
_BAR_CHARACTERS = 20


class Progress:
    """One line on stderr, which is wiped at the end of the `with` block.

    Args:
        description: the text before the bar.
        show: True, False, or None for a bar on a terminal or in a notebook only, after three seconds.

    >>> with Progress("training", None) as bar:
    ...     bar.advance(0.5, note="round 1")
    """

    done: float = 0.0  # the share of the work so far, from 0 to 1

    def __init__(self, description: str, show: bool | None) -> None:
        checks.choice("progress", show, (True, False, None))
        self._description = description
        self._note = ""
        self._width = 0  # of the longest line so far
        self._began = time.monotonic()
        self._due = math.inf  # when the line may next be drawn
        if show:
            self._due = self._began
        elif show is None and _is_watched():
            self._due = self._began + _QUIET_SECONDS

    def __enter__(self) -> Self:
        self.advance(0.0)
        return self

    def __exit__(self, *_exception: object) -> None:
        self._due = math.inf
        if self._width:
            _write(f"\r{' ' * self._width}\r")

    def advance(self, share: float, note: str | None = None) -> None:
        """Add a share of the whole, which is 1. A note stays behind the bar until the next. Any thread may call."""
        self.done = min(self.done + share, 1.0)
        if note is not None:
            self._note = note
        now = time.monotonic()
        if now < self._due:
            return
        self._due = now + _REDRAW_SECONDS
        minutes, seconds = divmod(int(now - self._began), 60)
        bar = ("#" * int(self.done * _BAR_CHARACTERS)).ljust(_BAR_CHARACTERS)
        line = f"{self._description}: {self.done:4.0%}|{bar}| {minutes:02}:{seconds:02} {self._note}"
        line = line[: shutil.get_terminal_size().columns - 1]  # a wrapped line cannot be drawn over
        self._width = max(self._width, len(line))
        _write(f"\r{line.ljust(self._width)}")


@contextmanager
def keeping(what: str, best: Callable[[], object]) -> Iterator[None]:
    """Any exception, such as a simulator's or Ctrl-C, leaves with the best `what` so far as its `result`."""
    try:
        yield
    except BaseException as error:
        vars(error)["result"] = result = best()
        if result is not None:
            error.add_note(f"The best {what} so far is this exception's attribute `result`.")
        raise


def _is_watched() -> bool:
    """Whether stderr is a terminal or a notebook."""
    with suppress(Exception):  # stderr may be None, closed, or any object of the user's
        return type(sys.stderr).__module__.startswith("ipykernel") or sys.stderr.isatty()
    return False


def _write(text: str) -> None:
    stream: Any = sys.stderr
    with suppress(Exception):
        if stream is sys.__stderr__:  # text stuck in its buffer would turn the program's exit status to 120
            os.write(sys.stderr.fileno(), text.encode(errors="replace"))
        else:
            stream.write(text)
            stream.flush()
