"""Rows that are read block by block, and whose sums are taken over all threads and ranks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Literal

import numpy as np

from ...trees.leaf_fits import LeafModel
from ...trees.problem import Problem, RowSource
from ..runner import TimeIsUp
from .table import RowNumbers, Table

_MIN_SAMPLE_BLOCKS = 4  # so that threads can share even a small sample
_GOLDEN_RATIO = 0.6180339887498949  # its multiples, modulo 1, spread evenly and keep step with no period in the rows


@dataclass(frozen=True)
class Stream(RowSource):
    """The rows of a table on all ranks. All ranks must make the same calls, except of `draw` and `own_share`.

    Attributes:
        blank: a problem without rows, which says how to fit. Each block is a copy of it with rows.
        part: which of the table's rows the stream has. "training" is all but the "held out" ones.
        hold_out_one_in: how rare the held-out rows are.
        sample_blocks: if the stream is a sample, the numbers of this rank's rows in it.
    """

    table: Table
    blank: Problem
    part: Literal["all", "training", "held out"] = "all"
    hold_out_one_in: int = 0
    sample_blocks: list[np.ndarray] | None = None

    def __len__(self) -> int:
        """The rows of the whole table, whichever of them the stream has."""
        return self.table.layout.n_rows

    @property
    def leaf_model(self) -> LeafModel:
        return self.blank.model

    @cached_property
    def mass(self) -> float:
        return float(self.total(lambda block: np.array([block.weight.sum()]))[0])

    def total(self, function: Callable[[Problem], np.ndarray]) -> np.ndarray:
        """Blocks are added in their order, so the result does not depend on the threads."""
        own_total = function(self.blank)  # zeros of the right shape, even on a rank without rows
        for block_total in self._map_blocks(function):
            own_total += block_total
        return self.table.ranks.total(own_total)

    def lowest(self, function: Callable[[Problem], np.ndarray]) -> np.ndarray:
        own_lowest = reduce(np.minimum, self._map_blocks(function), function(self.blank))
        return np.min(self.table.ranks.gather(own_lowest), axis=0)

    def sample(self, size: int, rng: np.random.Generator) -> "Stream":
        """About so many rows of all ranks. `rng` is this rank's own."""
        if size >= len(self):
            return self
        rows = self._random_rows(self.own_share(size), rng)
        n_blocks = max(math.ceil(len(rows) / self.table.block_rows), _MIN_SAMPLE_BLOCKS)
        return replace(self, sample_blocks=np.array_split(rows, n_blocks))

    def draw(self, count: int, rng: np.random.Generator) -> Problem:
        """So many of this rank's rows in memory, less those that have no weight or are not of the stream's part."""
        return self._read(self._random_rows(count, rng))

    def own_share(self, size: int) -> int:
        """How many of `size` rows of the table fall to this rank."""
        return math.ceil(size * len(self.table.shard.x) / len(self))

    def check(self) -> None:
        """Stop all ranks at once if the time is up on any."""
        self.table.runner.advance(0.0)
        if self.table.ranks.total(float(self.table.runner.time_is_up)):
            raise TimeIsUp

    def _map_blocks(self, function: Callable[[Problem], np.ndarray]) -> Iterator[np.ndarray]:
        blocks: list[RowNumbers] = list(self.table.blocks() if self.sample_blocks is None else self.sample_blocks)
        return self.table.runner.map(lambda rows: function(self._read(rows)), blocks)

    def _random_rows(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Drawn with replacement, and put in the order of the file, which a memory map reads fastest."""
        n_rows = len(self.table.shard.x)
        if n_rows in (0, count):
            return np.arange(n_rows)
        narrow = np.int32 if n_rows < 2**31 else np.int64  # which sorts twice as fast
        return np.sort(rng.integers(n_rows, size=count).astype(narrow)).astype(np.int64)

    def _read(self, rows: RowNumbers) -> Problem:
        if self.part != "all":
            rows = self.table.row_indices(rows)
            held_out = (rows * _GOLDEN_RATIO % 1) * self.hold_out_one_in < 1
            rows = rows[held_out if self.part == "held out" else ~held_out]
        x, y, weight = self.table.read(rows)
        return replace(self.blank, x=x, y=y, weight=weight)
