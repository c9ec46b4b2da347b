"""Keeping the best tree so far in a file."""

import os
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

from ..frozen.tree import FrozenTree
from ..storage import check_replaceable
from .result import FitResult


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

    def warn_if_unsaved(self, result: FitResult) -> None:
        if self._failure is not None:
            warning = RuntimeWarning(f"save the fit's tree yourself, as {self._failure}")
            warning.result = result  # type: ignore[attr-defined]  # for where warnings are set to raise
            warnings.warn(warning, stacklevel=3)  # past `fit_tree`

    def _holds(self, tree: FrozenTree) -> bool:
        with suppress(ValueError):
            return FrozenTree.load(self._path) == tree
        return False
