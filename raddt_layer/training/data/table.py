"""Reading the user's rows in the units of a fit: standardised, in float64, and with a mean weight of 1."""

import copy
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ... import checks
from ...frozen.fields import Levels
from ...losses import Loss
from ...ranks import Ranks
from ...trees.column_statistics import Blocks, central_range, feature_clip, moments, target_clip
from ...trees.problem import Categories
from ..runner import Runner
from .shard import Layout, Shard

_BLOCK_CELLS = 2**20  # 8 MiB in float64, which is what a thread holds of the table at a time
_MIN_BLOCK_ROWS = 256
_SAMPLE_CELLS = 2**19  # of the sample from which the central range of each column is taken
_MIN_SAMPLE_ROWS = 4000  # leaves 20 rows in each of that range's tails

RowNumbers = slice | np.ndarray  # within this rank's shard


class Scaling(NamedTuple):
    """A fit sees (value - center) / scale, after the value was clipped. Arrays have one entry for each column."""

    center: np.ndarray
    scale: np.ndarray
    varies: np.ndarray
    clip: np.ndarray | None  # (2, columns), against outliers


class ScaledRows(NamedTuple):
    x: np.ndarray  # (rows, columns that are read)
    y: np.ndarray  # (rows, outputs); for a classifier, probabilities
    weight: np.ndarray  # (rows,)


class Table:
    """The shards of all ranks as one table. It copies none of their rows: `read` scales those that are asked for.

    Making it takes a few passes over the rows, on all ranks together. Rows of weight 0 are left out everywhere.

    Attributes:
        columns: the features that `read` gives: at first, all that are not constant.
        levels: the `feature_levels` of all features.
        x_range: (2, features), the lowest and highest value of each. It is measured only with `regularize`.
    """

    def __init__(
        self,
        shard: Shard,
        layout: Layout,
        loss: Loss,
        ranks: Ranks,
        runner: Runner,
        *,
        regularize: bool,
        levels: Levels | None = None,
    ) -> None:
        self.shard = shard
        self.layout = layout
        self.loss = loss
        self.ranks = ranks
        self.runner = runner
        self.levels = levels
        self.block_rows = max(_BLOCK_CELLS // layout.cells_per_row, _MIN_BLOCK_ROWS)
        self._class_numbers = _class_numbers(shard, layout)
        self._mean_weight = self._measure_mean_weight()
        self.x_scaling = self._measure_scaling(shard.x, layout.n_features, feature_clip)
        self.x_range = self._measure_x_range() if regularize else None
        self.y_scaling = self._measure_y_scaling(regularize)

        # A fit needs a column. If all are constant it gets the first, as zeros.
        self._all_constant = not self.x_scaling.varies.any()
        self.columns = np.zeros(1, np.int64) if self._all_constant else np.flatnonzero(self.x_scaling.varies)

    def narrowed(self, columns: np.ndarray) -> "Table":
        """A table that reads only these of the columns that this one reads."""
        table = copy.copy(self)
        table.columns = self.columns[columns]
        return table

    def categories(self) -> Categories | None:
        """Of the features that `read` gives. Raises unless the rows hold what `levels` says."""
        if self.levels is None:
            return None
        categories = Categories.of(self.levels, self.x_scaling.center, self.x_scaling.scale)
        groups = categories.groups()

        def are_one_hot(rows: RowNumbers) -> list[bool]:
            x = self.shard.x[rows]
            return [_is_one_hot(x[:, group]) for group in groups]

        for group, is_one_hot in zip(groups, np.all(self._map_blocks(are_one_hot), axis=0), strict=True):
            pair = self.levels[group[0]]
            if pair is not None and not is_one_hot:
                raise ValueError(
                    f"feature_levels makes features {reprlib.repr(group.tolist())} the levels of {pair[0]!r}, so they "
                    "must be 0 or 1, with at most one 1 in a row, got other values in X"
                )
        return None if self._all_constant else categories.take(self.columns)

    def blocks(self) -> list[slice]:
        """Runs of rows that together make up this rank's shard."""
        return [slice(start, start + self.block_rows) for start in range(0, len(self.shard.x), self.block_rows)]

    def row_indices(self, rows: RowNumbers) -> np.ndarray:
        return np.arange(*rows.indices(len(self.shard.x))) if isinstance(rows, slice) else rows

    def read(self, rows: RowNumbers) -> ScaledRows:
        rows = self._with_weight(rows)
        return ScaledRows(self._read_x(rows), self._read_y(rows), self._relative_weight(rows) / self._mean_weight)

    def _read_x(self, rows: RowNumbers) -> np.ndarray:
        scaling = self.x_scaling
        x = _copy_rows(self.shard.x, rows, self.layout.n_features, scaling.clip, self.columns)
        if self._all_constant:
            return np.zeros_like(x)
        x -= scaling.center[self.columns]
        x /= scaling.scale[self.columns]
        return x

    def _read_y(self, rows: RowNumbers) -> np.ndarray:
        n_outputs = self.layout.n_outputs
        if self.layout.has_class_indices:
            classes = self._class_numbers[self.shard.y[rows, 0].astype(np.int64)]
            return checks.one_hot(classes, n_outputs)
        scaling = self.y_scaling
        return (_copy_rows(self.shard.y, rows, n_outputs, scaling.clip) - scaling.center) / scaling.scale

    def _relative_weight(self, rows: RowNumbers) -> np.ndarray:
        """From 0 to 1, so that no sum of weights overflows."""
        if self.shard.weight is None:
            return np.ones(len(self.shard.y[rows])) / self.layout.largest_weight
        return self.shard.weight[rows].astype(np.float64) / self.layout.largest_weight

    def _with_weight(self, rows: RowNumbers) -> RowNumbers:
        """Without the rows of weight 0."""
        if self.shard.weight is None:
            return rows
        return self.row_indices(rows)[self.shard.weight[rows] / self.layout.largest_weight > 0]

    def _map_blocks(self, function: Callable[[RowNumbers], Any]) -> list[Any]:
        """The results of `function` for every block of every rank that has a row with weight."""

        def visit(block: slice) -> list[Any]:
            rows = self._with_weight(block)
            return [function(rows)] if isinstance(rows, slice) or len(rows) else []

        own_results = [result for results in self.runner.map(visit, self.blocks()) for result in results]
        return [result for results in self.ranks.gather(own_results) for result in results]

    def _measure_mean_weight(self) -> float:
        def mass_and_count(rows: RowNumbers) -> tuple[float, int]:
            weight = self._relative_weight(rows)
            return weight.sum(), len(weight)

        masses, counts = zip(*self._map_blocks(mass_and_count), strict=True)
        return sum(masses) / sum(counts)

    def _measure_x_range(self) -> np.ndarray:
        def block_range(rows: RowNumbers) -> np.ndarray:
            return _column_range(self.shard.x[rows])

        return _column_range(np.concatenate(self._map_blocks(block_range), dtype=np.float64))

    def _measure_y_scaling(self, regularize: bool) -> Scaling:
        n_outputs = self.layout.n_outputs
        unscaled = Scaling(np.zeros(n_outputs), np.ones(n_outputs), np.ones(n_outputs, bool), clip=None)
        if self.loss.has_classes:
            return unscaled
        scaling = self._measure_scaling(self.shard.y, n_outputs, target_clip if regularize else None)
        if self.loss.link is not None:
            return unscaled._replace(clip=scaling.clip)
        if regularize:
            return scaling
        # With one scale for all outputs, the tree of least scaled loss is that of least loss in the user's units.
        largest = max(scaling.scale[scaling.varies], default=1.0)
        return scaling._replace(scale=np.full(n_outputs, largest))

    def _measure_scaling(
        self, array: np.ndarray, width: int, find_clip: Callable[[Blocks, np.ndarray], np.ndarray | None] | None
    ) -> Scaling:
        clip = None
        if find_clip is not None and (central := self._measure_central_range(array, width)) is not None:
            clip = find_clip(self._value_blocks(array, width, clip=None), central)
        center, scale, varies = moments(self._value_blocks(array, width, clip))
        return Scaling(center, scale, varies, clip)

    def _value_blocks(self, array: np.ndarray, width: int, clip: np.ndarray | None) -> Blocks:
        """The shard's x or y, in the form that `column_statistics` takes."""

        def one_pass(function: Callable[[np.ndarray, np.ndarray], Any]) -> list[Any]:
            return self._map_blocks(
                lambda rows: function(_copy_rows(array, rows, width, clip), self._relative_weight(rows))
            )

        return one_pass

    def _measure_central_range(self, array: np.ndarray, width: int) -> np.ndarray | None:
        """(2, columns), spanning the central ranges of a sample of each shard. None if no sampled row has weight."""
        size = max(_SAMPLE_CELLS // width, _MIN_SAMPLE_ROWS)
        rng = np.random.default_rng(0)  # the scaling does not depend on the fit's seed
        rows = rng.integers(len(array), size=size) if len(array) > size else slice(None)
        sample = _copy_rows(array, self._with_weight(rows), width, clip=None)
        own_range = central_range(sample) if len(sample) else None
        ranges = [found for found in self.ranks.gather(own_range) if found is not None]
        return _column_range(np.concatenate(ranges)) if ranges else None


def _class_numbers(shard: Shard, layout: Layout) -> np.ndarray:
    """For each class index of the shard, that of the table. They differ if the shard lacks one of the text labels."""
    if layout.class_names is None:
        return np.arange(layout.n_outputs)
    return np.array([layout.class_names.index(name) for name in shard.labels or ()], np.int64)


def _is_one_hot(levels: np.ndarray) -> bool:
    is_on = levels == 1
    return bool(np.count_nonzero(levels) == np.count_nonzero(is_on.any(axis=1)))


def _column_range(values: np.ndarray) -> np.ndarray:
    return np.stack([values.min(axis=0), values.max(axis=0)])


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
