"""Keeping the best tree so far in a file."""

import os
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..frozen.tree import FrozenTree
from ..ranks import Ranks
from ..storage import check_replaceable

_TIME_PER_SAVE = 10  # the next save waits until the last has taken only one part in so many of the time


class Checkpoint:
    """The file of a fit, which rank 0 alone writes.

    A path that cannot be written is refused at once. So is a file that holds an earlier fit's tree, unless this fit
    goes on from that tree, since a fit begins by saving its start.

    Attributes:
        failure: why the latest write failed, or None.
    """

    def __init__(self, path: str | os.PathLike[str], ranks: Ranks, init: FrozenTree | None, linear: bool) -> None:
        self.path = path
        self.ranks = ranks
        self.failure: str | None = None
        self._next_save = 0.0
        self._check_writable()
        if ranks.index == 0:
            self._check_nothing_is_lost(init, linear)

    def save(self, tree: FrozenTree) -> None:
        """A write that fails does not end the fit. It warns, unless the last one failed too."""
        if self.ranks.index != 0:
            return
        try:
            tree.save(self.path)
            self.failure = None
        except (OSError, ValueError) as error:
            failed_before = self.failure is not None
            self.failure = f"checkpoint {os.fspath(self.path)!r} could not be written: {error}"
            if not failed_before:
                with suppress(Exception):  # warnings may be set to raise
                    warnings.warn(self.failure, RuntimeWarning, stacklevel=1)

    def throttled(self, save_best: Callable[[], object]) -> Callable[[], None]:
        """A function that calls `save_best`, unless it did so too recently. Rank 0's clock decides for all ranks."""

        def save_if_due() -> None:
            start = time.monotonic()
            is_due = self.ranks.gather(start >= self._next_save)[0]
            if is_due:
                save_best()
                self._next_save = start + _TIME_PER_SAVE * (time.monotonic() - start)

        return save_if_due

    def _check_writable(self) -> None:
        try:
            if Path(self.path).is_dir():
                raise IsADirectoryError("it is a folder")
            if self.ranks.index == 0:
                check_replaceable(self.path)
                tempfile.TemporaryFile(dir=Path(self.path).resolve().parent).close()
        except (OSError, TypeError) as error:
            raise ValueError(
                f"checkpoint must be the path of a file that can be written, got {self.path!r}: {error}"
            ) from None

    def _check_nothing_is_lost(self, init: FrozenTree | None, linear: bool) -> None:
        file = Path(self.path)
        if not file.exists() or file.stat().st_size == 0:
            return
        refusal = f"checkpoint {os.fspath(self.path)!r} exists, and this fit would replace it with a worse tree"
        if init is None or not self._holds(init):
            raise FileExistsError(f"{refusal}: pass init=FrozenTree.load(checkpoint) to go on from it, or delete it")
        if init.leaf_weight is not None and not linear:
            raise FileExistsError(f"{refusal}: it has linear leaves, so pass leaves='linear' or another path")

    def _holds(self, tree: FrozenTree) -> bool:
        try:
            return FrozenTree.load(self.path) == tree
        except ValueError:
            return False
