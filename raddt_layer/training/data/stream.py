"""Rows that are read block by block, and whose sums are taken over all threads and ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from ...trees.leaf_fits import LeafModel
from ..runner import TimeIsUp
from .problem import Problem, RowSource
from .table import Table


@dataclass(frozen=True)
class Stream(RowSource):
    """All ranks must make the same calls, except of `draw`.

    Attributes:
        blank: a problem without rows, which says how to fit.
        held_out: 0, or k to set one row in k aside. The stream has the other rows; with -k it has just those.
        samples: the blocks, if they are not all the rows.
    """

    table: Table
    blank: Problem
    held_out: int = 0
    samples: list[np.ndarray] | None = None

    def __len__(self) -> int:
        return self.table.n_rows

    @property
    def leaf_model(self) -> LeafModel:
        return self.blank.model

    @cached_property
    def mass(self) -> float:
        return float(self.total(lambda block: np.array([block.weight.sum()]))[0])

    def total(self, function: Callable[[Problem], np.ndarray]) -> np.ndarray:
        """Blocks are added in their order, so the result does not depend on the threads."""
        result = function(self.blank)
        for part in self.table.runner.map(lambda rows: function(self._read(rows)), self._blocks()):
            result += part
        return self.table.ranks.total(result)

    def lowest(self, function: Callable[[Problem], np.ndarray]) -> np.ndarray:
        parts = self.table.runner.map(lambda rows: function(self._read(rows)), self._blocks())
        return np.min(self.table.ranks.gather(reduce(np.minimum, parts, function(self.blank))), axis=0)

    def sample(self, size: int, rng: np.random.Generator) -> "Stream":
        """About so many rows of all ranks. `rng` is this rank's own."""
        if size >= len(self):
            return self
        rows = self._random_rows(self.own_share(size), rng)
        return replace(self, samples=np.array_split(rows, max(-(-len(rows) // self.table.block_rows), 4)))

    def draw(self, count: int, rng: np.random.Generator) -> Problem:
        """About so many of this rank's rows, in memory."""
        return self._read(self._random_rows(count, rng))

    def own_share(self, size: int) -> int:
        return -(-size * len(self.table.shard.x) // len(self))

    def check(self) -> None:
        """Stop all ranks at once if the time is up on any."""
        self.table.runner.advance(0.0)
        if self.table.ranks.total(float(self.table.runner.time_is_up)):
            raise TimeIsUp

    def _blocks(self) -> Sequence[slice | np.ndarray]:
        return self.table.blocks() if self.samples is None else self.samples

    def _random_rows(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """In the order of the file, which a memory map reads fastest."""
        n_rows = len(self.table.shard.x)
        return (
            np.arange(n_rows) if count == n_rows else np.sort(rng.integers(max(n_rows, 1), size=count * (n_rows > 0)))
        )

    def _read(self, rows: slice | np.ndarray) -> Problem:
        if self.held_out:
            rows = np.arange(*rows.indices(len(self.table.shard.x))) if isinstance(rows, slice) else rows
            aside = rows * 0.6180339887498949 % 1 * abs(self.held_out) < 1  # evenly spread, in step with no period
            rows = rows[aside == (self.held_out < 0)]
        x, y, weight = self.table.read(rows)
        return replace(self.blank, x=x, y=y, weight=weight)
