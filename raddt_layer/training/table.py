"""Reading the user's rows in the units of a fit: standardised, in float64, and with a mean weight of 1.

A `Table` reads the rows that are asked for. A `Stream` goes through them block by block, and takes sums over all
threads and ranks.
"""

import copy
import math
import reprlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from .. import checks
from ..frozen.fields import checked_levels
from ..frozen.tree import FrozenTree
from ..losses import CrossEntropy, Loss
from ..trees.column_statistics import Blocks, central_range, column_range, feature_clip, moments, target_clip
from ..trees.leaf_fits import LeafModel
from ..trees.problem import Categories, Problem, RowSource
from ..trees.splits import Splits
from .options import Options
from .runner import Runner
from .shard import Layout, Shard

_BLOCK_CELLS = 2**20  # 8 MiB in float64, which is what a thread holds of the table at a time
_MIN_BLOCK_ROWS = 256
_SAMPLE_CELLS = 2**19  # of the sample from which the central range of each column is taken
_MIN_SAMPLE_ROWS = 4000  # leaves 20 rows in each of that range's tails
_MIN_SAMPLE_BLOCKS = 4  # so that threads can share even a small sample of a stream
_GOLDEN_RATIO = 0.6180339887498949  # its multiples, modulo 1, spread evenly and keep step with no period in the rows

RowNumbers = slice | np.ndarray  # within this rank's shard


class Scaling(NamedTuple):
    """A fit sees (value - center) / scale, after the value was clipped. Arrays have one entry for each column."""

    center: np.ndarray
    scale: np.ndarray
    varies: np.ndarray
    range: np.ndarray  # (2, columns), after the clip
    clip: np.ndarray | None  # (2, columns), against outliers


class Table:
    """The shards of all ranks as one table. It copies none of their rows: `read` scales those that are asked for.

    Making it takes a few passes over the rows, on all ranks together. Rows of weight 0 are left out everywhere.

    Attributes:
        columns: the features that `read` gives: at first, all that are not constant.
        blank: a problem without rows, which says how to fit. `read` gives copies of it with rows.
        levels: the `feature_levels` of all features.
        groups: of all features, those of each categorical column.
    """

    def __init__(self, shard: Shard, layout: Layout, options: Options, runner: Runner) -> None:
        self.shard = shard
        self.layout = layout
        self.loss = options.loss
        self.runner = runner
        self.ranks = runner.ranks
        self.regularize = options.regularize
        self.levels = options.feature_levels
        if self.levels is not None:
            self.levels = checked_levels(self.levels, layout.n_features)
        self.block_rows = max(_BLOCK_CELLS // layout.cells_per_row, _MIN_BLOCK_ROWS)

        # For each class index of the shard, that of the table. They differ if the shard lacks one of the text labels.
        self._class_numbers = np.arange(layout.n_outputs)
        if layout.class_names is not None:
            self._class_numbers = np.array([*map(layout.class_names.index, shard.layout.class_names or ())], np.int64)

        masses, counts = zip(*self._map_blocks(self._mass_and_count), strict=True)
        self._mean_weight = sum(masses) / sum(counts)
        self.x_scaling = self._measure_scaling(shard.x, layout.n_features, feature_clip)
        self.y_scaling = self._measure_y_scaling()

        center, scale, varies, *_ = self.x_scaling
        categories = None if self.levels is None else Categories.of(self.levels, center, scale)
        self.groups = [] if categories is None else categories.groups()
        if self.groups:
            self._check_levels()

        # A fit needs a column. If all are constant it gets the first, as zeros.
        self._all_constant = not varies.any()
        self.columns = np.zeros(1, np.int64) if self._all_constant else np.flatnonzero(varies)
        no_rows = np.empty((0, layout.n_features)), np.empty((0, layout.n_outputs)), np.empty(0)
        model = LeafModel(options.loss, options.linear, options.max_features_per_leaf)
        blank = Problem(*no_rows, model, options.l1, options.max_features_per_split)
        self.blank = replace(blank, categories=None if self._all_constant else categories).narrowed(self.columns)

    def narrowed(self, columns: np.ndarray) -> "Table":
        """A table that reads only these of the columns that this one reads."""
        table = copy.copy(self)
        table.columns = self.columns[columns]
        table.blank = self.blank.narrowed(columns)
        return table

    def scaled_init(self, init: FrozenTree, depth: int | None) -> Splits:
        """Its splits, for the rows that `read` gives. It must be made for such data, and keep to the fit's limits."""
        classifies = init.output_map is not None and init.output_map.kind == CrossEntropy.link
        for what, of_data, of_tree in [
            ("number of features", self.layout.n_features, init.n_features),
            ("task", self.loss.task, CrossEntropy.task if classifies else Loss.task),
            ("number of outputs or classes", self.layout.n_outputs, init.leaf_bias.shape[1]),
            ("feature_names", self.layout.feature_names, init.feature_names),
            ("class_names", self.layout.class_names, init.class_names),
        ]:
            if of_data is not None and of_tree is not None and of_data != of_tree:
                raise ValueError(f"init must fit the data, whose {what} is {of_data!r}, got a tree with {of_tree!r}")
        if depth is not None and init.depth > depth:
            raise ValueError(f"depth must be at least that of init, {init.depth}, got {depth}")
        weight = (init.split_weight * self.x_scaling.scale).take(self.columns, axis=1)
        threshold = init.split_threshold - init.split_weight @ self.x_scaling.center
        splits = Splits(np.array(init.children), weight, threshold)
        if not self.blank.allows(splits):
            limit = self.blank.split_features
            raise ValueError(f"init must keep to max_features_per_split={limit}, got a split with more")
        return splits

    def blocks(self) -> list[RowNumbers]:
        """Runs of rows that together make up this rank's shard."""
        return [slice(start, start + self.block_rows) for start in range(0, len(self.shard.x), self.block_rows)]

    def row_indices(self, rows: RowNumbers) -> np.ndarray:
        return np.arange(*rows.indices(len(self.shard.x))) if isinstance(rows, slice) else rows

    def read(self, rows: RowNumbers) -> Problem:
        rows = self._with_weight(rows)
        x = _copy_rows(self.shard.x, rows, self.layout.n_features, self.x_scaling.clip, self.columns)
        x -= x if self._all_constant else self.x_scaling.center[self.columns]
        x /= self.x_scaling.scale[self.columns]
        if self.layout.has_class_indices:
            y = checks.one_hot(self._class_numbers[self.shard.y[rows, 0].astype(np.int64)], self.layout.n_outputs)
        else:
            center, scale, *_, clip = self.y_scaling
            y = (_copy_rows(self.shard.y, rows, self.layout.n_outputs, clip) - center) / scale
        return replace(self.blank, x=x, y=y, weight=self._relative_weight(rows) / self._mean_weight)

    def _relative_weight(self, rows: RowNumbers) -> np.ndarray:
        """From 0 to 1, so that no sum of weights overflows."""
        weight = np.ones(len(self.shard.y[rows])) if self.shard.weight is None else self.shard.weight[rows]
        return weight.astype(np.float64, copy=False) / self.layout.largest_weight

    def _mass_and_count(self, rows: RowNumbers) -> tuple[float, int]:
        weight = self._relative_weight(rows)
        return weight.sum(), len(weight)

    def _with_weight(self, rows: RowNumbers) -> RowNumbers:
        """Without the rows of weight 0."""
        if self.shard.weight is None:
            return rows
        return self.row_indices(rows)[self.shard.weight[rows] / self.layout.largest_weight > 0]

    def _map_blocks(self, function: Callable[[RowNumbers], Any]) -> list[Any]:
        """The results of `function` for every block of every rank that has a row with weight."""

        def visit(block: RowNumbers) -> list[Any]:
            rows = self._with_weight(block)
            return [function(rows)] if isinstance(rows, slice) or len(rows) else []

        own_results = [result for results in self.runner.map(visit, self.blocks()) for result in results]
        return [result for results in self.ranks.gather(own_results) for result in results]

    def _check_levels(self) -> None:
        def are_one_hot(rows: RowNumbers) -> list[bool]:
            x = self.shard.x[rows]
            return [np.count_nonzero(x[:, group]) == (x[:, group] == 1).any(axis=1).sum() for group in self.groups]

        for group, is_one_hot in zip(self.groups, np.all(self._map_blocks(are_one_hot), axis=0), strict=True):
            if not is_one_hot:
                raise ValueError(
                    f"feature_levels makes features {reprlib.repr(group.tolist())} the levels of "
                    f"{self.levels[group[0]][0]!r}, so they must be 0 or 1, with at most one 1 in a row, got other "
                    "values in X"
                )

    def _measure_y_scaling(self) -> Scaling:
        n_outputs = self.layout.n_outputs
        zeros, ones = np.zeros(n_outputs), np.ones(n_outputs)
        if self.loss.has_classes:
            return Scaling(zeros, ones, varies=ones > 0, range=np.stack([zeros, ones]), clip=None)
        scaling = self._measure_scaling(self.shard.y, n_outputs, target_clip if self.regularize else None)
        if self.loss.link is not None:
            return scaling._replace(center=zeros, scale=ones)
        if self.regularize:
            return scaling
        # With one scale for all outputs, the tree of least scaled loss is that of least loss in the user's units.
        return scaling._replace(scale=np.full(n_outputs, max(scaling.scale[scaling.varies], default=1.0)))

    def _measure_scaling(
        self, array: np.ndarray, width: int, find_clip: Callable[[Blocks, np.ndarray], np.ndarray | None] | None
    ) -> Scaling:
        """Of the shard's x or y."""
        clip = None

        def one_pass(function: Callable[[np.ndarray, np.ndarray], Any]) -> list[Any]:
            return self._map_blocks(
                lambda rows: function(_copy_rows(array, rows, width, clip), self._relative_weight(rows))
            )

        if find_clip is not None and (ranges := self._central_ranges(array, width)):
            clip = find_clip(one_pass, column_range(np.concatenate(ranges)))
        return Scaling(*moments(one_pass), clip)

    def _central_ranges(self, array: np.ndarray, width: int) -> list[np.ndarray]:
        """That of a sample of each shard, unless no sampled row has weight."""
        size = max(_SAMPLE_CELLS // width, _MIN_SAMPLE_ROWS)
        rng = np.random.default_rng(0)  # the scaling does not depend on the fit's seed
        rows = rng.integers(len(array), size=size) if len(array) > size else slice(None)
        sample = _copy_rows(array, self._with_weight(rows), width, clip=None)
        ranges = self.ranks.gather(central_range(sample) if len(sample) else None)
        return [found for found in ranges if found is not None]


@dataclass(eq=False)
class Stream(RowSource):
    """The rows of a table on all ranks. All ranks must make the same calls, except of `draw` and `own_share`."""

    table: Table
    part: Literal["all", "training", "held out"] = "all"  # "training" is all but the held-out rows
    hold_out_one_in: int = 0
    sample_blocks: list[RowNumbers] | None = None  # if the stream is a sample, the numbers of this rank's rows in it

    def __post_init__(self) -> None:
        self.model = self.table.blank.model

    def total(self, function: Callable[[Problem], np.ndarray], combine: np.ufunc = np.add) -> np.ndarray:
        """Blocks are combined in their order, so the result does not depend on the threads."""
        table = self.table
        own = function(table.blank)  # it has the right shape, even on a rank without rows
        for of_block in table.runner.map(lambda rows: function(self._read(rows)), self.sample_blocks or table.blocks()):
            combine(own, of_block, out=own)
        return table.ranks.total(own) if combine is np.add else combine.reduce(table.ranks.gather(own))

    def sample(self, size: int, rng: np.random.Generator) -> "Stream":
        """About so many rows of all ranks. `rng` is this rank's own."""
        if size >= self.table.layout.n_rows:
            return self
        rows = self._random_rows(self.own_share(size), rng)
        n_blocks = max(math.ceil(len(rows) / self.table.block_rows), _MIN_SAMPLE_BLOCKS)
        return replace(self, sample_blocks=[*np.array_split(rows, n_blocks)])

    def draw(self, count: int, rng: np.random.Generator) -> Problem:
        """So many of this rank's rows in memory, less those that have no weight or are not of the stream's part."""
        return self._read(self._random_rows(count, rng))

    def own_share(self, size: int) -> int:
        """How many of `size` rows of the table fall to this rank."""
        return math.ceil(size * len(self.table.shard.x) / self.table.layout.n_rows)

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
        return self.table.read(rows)


def _copy_rows(
    array: np.ndarray, rows: RowNumbers, width: int, clip: np.ndarray | None, columns: np.ndarray | None = None
) -> np.ndarray:
    """A clipped float64 copy of these rows and columns of an array that has `width` columns."""
    # `take` is quicker than indexing, but it first copies the whole of an array that is not in C order.
    can_take = array.flags.c_contiguous
    chosen = array.take(rows, axis=0) if can_take and isinstance(rows, np.ndarray) else array[rows]
    chosen = chosen.reshape(-1, width)  # an empty shard need not have the others' width
    if columns is not None and len(columns) < width:
        chosen = chosen.take(columns, axis=1)
        clip = None if clip is None else clip[:, columns]
    values = np.array(chosen, np.float64, order="C")
    if clip is not None:
        values.clip(clip[0], clip[1], out=values)
    return values
