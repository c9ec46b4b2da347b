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


class Checkpoint:
    """Rank 0 writes. A path that it cannot write to is refused at once; so is an earlier fit's tree, unless this one
    goes on from it, since a fit begins by saving its start."""

    def __init__(self, path: str | os.PathLike[str], ranks: Ranks, init: FrozenTree | None, linear: bool) -> None:
        self.path, self.ranks, self._due = path, ranks, 0.0
        self.failure: str | None = None  # of the latest write
        try:
            if Path(path).is_dir():
                raise IsADirectoryError("it is a folder")
            if ranks.index == 0:
                check_replaceable(path)
                tempfile.TemporaryFile(dir=Path(path).resolve().parent).close()
        except (OSError, TypeError) as error:
            raise ValueError(
                f"checkpoint must be the path of a file that can be written, got {path!r}: {error}"
            ) from None
        if ranks.index == 0 and Path(path).exists() and Path(path).stat().st_size:
            refusal = f"checkpoint {os.fspath(path)!r} exists, and this fit would replace it with a worse tree"
            if init is None or not _holds(path, init):
                raise FileExistsError(
                    f"{refusal}: pass init=FrozenTree.load(checkpoint) to go on from it, or delete it"
                )
            if init.leaf_weight is not None and not linear:
                raise FileExistsError(f"{refusal}: it has linear leaves, so pass leaves='linear' or another path")

    def save(self, tree: FrozenTree) -> None:
        """A write that fails does not end the fit, and the next one tries again."""
        if self.ranks.index != 0:
            return
        try:
            tree.save(self.path)
            self.failure = None
        except (OSError, ValueError) as error:
            is_news = self.failure is None
            self.failure = f"checkpoint {os.fspath(self.path)!r} could not be written: {error}"
            if is_news:
                with suppress(Exception):  # warnings may be set to raise
                    warnings.warn(self.failure, RuntimeWarning, stacklevel=1)

    def watch(self, save_best: Callable[[], object]) -> Callable[[], None]:
        """What to call when the tree has improved. It takes at most a tenth of the time."""

        def improved() -> None:
            if self.ranks.gather((start := time.monotonic()) >= self._due)[0]:
                save_best()
                self._due = start + 10 * (time.monotonic() - start)

        return improved


def _holds(path: str | os.PathLike[str], tree: FrozenTree) -> bool:
    try:
        return FrozenTree.load(path) == tree
    except ValueError:
        return False
