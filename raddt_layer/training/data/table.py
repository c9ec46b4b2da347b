"""From the user's table to scaled rows, and from a tree on those back to the user's units."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from ... import checks
from ...frozen.tree import FrozenTree, check_frozen, children_of, summed_features
from ...ranks import Ranks
from ...trees import column_statistics as scaling
from ...trees.leaf_fits import LeafFits
from ..runner import Runner
from .problem import LOG_SOFTMAX
from .shard import Shard
from .splits import Splits

_BLOCK_CELLS = 2**20
_SAMPLE_CELLS = 2**19

RowNumbers = slice | np.ndarray


class Table:
    """The shards of all ranks as one table. It holds none of its rows: `read` scales those that are asked for.

    Attributes:
        columns: those that `read` gives: at first, all that are not constant.
    """

    def __init__(self, shard: Shard, classify: bool, ranks: Ranks, runner: Runner) -> None:
        self.shard, self.classify, self.ranks, self.runner = shard, classify, ranks, runner
        peak = 1.0 if shard.weight is None else float(shard.weight.max(initial=0))
        mine: dict[str, Any] = {"rows": len(shard.x), "peak": peak, "labels": shard.labels, "classes": shard.n_classes}
        mine["shape"] = shard.x.shape[1], shard.y.shape[1], shard.feature_names
        facts: list[Any] = [fact for fact in ranks.gather((mine, shard.output_names)) if fact[0]["rows"]]
        if not facts:
            raise ValueError(f"X must have shape (rows, features), with at least one of each, got {shard.x.shape}")
        self.output_names, facts = facts[0][1], [fact for fact, _ in facts]
        if len(shapes := {fact["shape"] for fact in facts}) > 1:
            raise ValueError(f"X and y must have the same columns on all ranks, got {list(shapes)}")
        self.n_features, self.n_outputs, self.feature_names = shapes.pop()
        numbered = facts[0]["labels"] is None
        if any((fact["labels"] is None) != numbered for fact in facts):
            raise ValueError("y must hold text labels on all ranks or on none, got text on some and numbers on others")
        self.n_rows, self._peak = sum(fact["rows"] for fact in facts), max(fact["peak"] for fact in facts)
        if self._peak == 0:
            raise ValueError("sample_weight must be positive for some row, got only zero weights")

        self.class_names = None if numbered else tuple(sorted({name for fact in facts for name in fact["labels"]}))
        self._classes = None  # from the shard's class indices to the table's
        if self.class_names is not None:
            if len(self.class_names) < 2:
                raise ValueError(f"y must hold at least 2 classes, got only {self.class_names[0]!r}")
            self.n_outputs = len(self.class_names)
            self._classes = np.array([self.class_names.index(name) for name in shard.labels or ()], np.int64)
        elif facts[0]["classes"]:
            self._classes = np.arange(n_classes := max(fact["classes"] for fact in facts))
            self.n_outputs = n_classes
        self.block_rows = max(_BLOCK_CELLS // (self.n_features + self.n_outputs), 256)

    def measure(self, regularize: bool) -> None:
        """Find the scaling, in a few passes over the rows."""
        masses = self.each(lambda rows: (self._raw_weight(rows).sum(), len(self._raw_weight(rows))))
        self._mean_weight = sum(mass for mass, _ in masses) / sum(count for _, count in masses)
        self.input_clip, (self.center, self.scale, varies) = self._column_statistics(
            self.shard.x, self.n_features, True
        )
        self.columns, self._blank = (np.flatnonzero(varies), False) if varies.any() else (np.zeros(1, np.int64), True)
        self._ends = self._column_ends() if regularize else None
        self.y_clip, self.y_center, self.y_scale = None, np.zeros(self.n_outputs), np.ones(self.n_outputs)
        if not self.classify:
            self.y_clip, (self.y_center, self.y_scale, varies) = self._column_statistics(
                self.shard.y, self.n_outputs, regularize
            )
            if not regularize:  # one scale for all outputs keeps the loss the mean squared error
                self.y_scale[:] = max(self.y_scale[varies], default=1.0)

    def _column_ends(self) -> np.ndarray:
        """(2, features): the lowest and highest value of each."""

        def ends(rows: RowNumbers) -> list[np.ndarray]:
            block = self.shard.x[rows]
            return [block.min(axis=0), block.max(axis=0)]

        found = np.concatenate(self.each(ends), dtype=np.float64)
        return np.stack([found.min(axis=0), found.max(axis=0)])

    def narrowed(self, columns: np.ndarray) -> "Table":
        """With just these of the read columns."""
        table = copy.copy(self)
        table.columns = self.columns[columns]
        return table

    def blocks(self) -> list[slice]:
        return [slice(start, start + self.block_rows) for start in range(0, len(self.shard.x), self.block_rows)]

    def counted(self, rows: RowNumbers) -> RowNumbers:
        """Without those of weight 0."""
        if self.shard.weight is None:
            return rows
        numbers = np.arange(*rows.indices(len(self.shard.x))) if isinstance(rows, slice) else rows
        return numbers[self.shard.weight[rows] / self._peak > 0]

    def each(self, function: Callable[[RowNumbers], Any]) -> list[Any]:
        """The results for all ranks' blocks that have counted rows."""

        def visit(block: slice) -> list[Any]:
            rows = self.counted(block)
            return [function(rows)] if isinstance(rows, slice) or len(rows) else []

        mine = [result for results in self.runner.map(visit, self.blocks()) for result in results]
        return [result for results in self.ranks.gather(mine) for result in results]

    def read(self, rows: RowNumbers) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Standardised x, y (for a classifier, probabilities) and weights, in float64, of the counted `rows`."""
        rows = self.counted(rows)
        x = _values(self.shard.x, rows, self.input_clip, self.n_features, self.columns)
        x -= self.center[self.columns]
        x /= np.inf if self._blank else self.scale[self.columns]
        if self._classes is not None:
            y = checks.one_hot(self._classes[self.shard.y[rows, 0].astype(np.int64)], self.n_outputs)
        else:
            y = (_values(self.shard.y, rows, self.y_clip, self.n_outputs) - self.y_center) / self.y_scale
        return x, y, self._raw_weight(rows) / self._mean_weight

    def _raw_weight(self, rows: RowNumbers) -> np.ndarray:
        weight = self.shard.weight
        return (np.ones(len(self.shard.y[rows])) if weight is None else weight[rows].astype(np.float64)) / self._peak

    def _column_statistics(
        self, array: np.ndarray, width: int, tame: bool
    ) -> tuple[np.ndarray | None, tuple[np.ndarray, ...]]:
        def blocks(function: Callable[[np.ndarray, np.ndarray], Any]) -> list[Any]:
            return self.each(lambda rows: function(_values(array, rows, clip, width), self._raw_weight(rows)))

        clip = None
        if tame:
            size = max(_SAMPLE_CELLS // width, 4000)
            sample = np.random.default_rng(0).integers(len(array), size=size) if len(array) > size else slice(None)
            values = _values(array, self.counted(sample), None, width)
            found = [ends for ends in self.ranks.gather(len(values) and [scaling.central_range(values)]) if ends]
            if found:
                ends = np.concatenate(found).reshape(-1, width)
                clip = scaling.taming_clip(blocks, np.stack([ends.min(axis=0), ends.max(axis=0)]))
        return clip, scaling.moments(blocks)

    def scaled_back(self, mean_loss: float) -> float:
        """A mean loss on the scaled rows, as the user's mean squared error or cross-entropy."""
        scales = self.y_scale.tolist()
        return mean_loss if self.classify else mean_loss * sum(scale * scale for scale in scales) / len(scales) ** 2

    def start_from(self, init: FrozenTree, depth: int | None) -> Splits:
        """The splits of `init`, on the rows that `read` gives."""
        tree = check_frozen(init, "init")
        classifies = tree.output_map is not None and tree.output_map.kind == "log_softmax"
        wanted = {
            "number of features": (self.n_features, tree.n_features),
            "task": tuple("classification" if classify else "regression" for classify in (self.classify, classifies)),
            "number of outputs or classes": (self.n_outputs, tree.leaf_bias.shape[1]),
            "feature_names": (self.feature_names or tree.feature_names, tree.feature_names or self.feature_names),
            "class_names": (self.class_names or tree.class_names, tree.class_names or self.class_names),
        }
        for what, (ours, theirs) in wanted.items():
            if ours != theirs:
                raise ValueError(f"init must fit the data, whose {what} is {ours!r}, got a tree with {theirs!r}")
        if depth is not None and tree.depth > depth:
            raise ValueError(f"depth must be at least that of init, {tree.depth}, got {depth}")
        weight = (tree.split_weight * self.scale).take(self.columns, axis=1)
        return Splits(np.array(children_of(tree)), weight, tree.split_threshold - tree.split_weight @ self.center)

    def freeze(
        self, splits: Splits, leaves: LeafFits, bounds: np.ndarray | None, columns: np.ndarray | slice, mass: np.ndarray
    ) -> FrozenTree:
        """In the user's units, the tree on these of the read `columns`, whose leaves hold rows of the weight `mass`."""

        def all_columns(weight: np.ndarray) -> np.ndarray:
            full = np.zeros((*weight.shape[:-1], len(self.center)))
            full[..., self.columns[columns]] = weight
            return full

        norm = np.linalg.norm(splits.weight, axis=1).clip(1e-300)
        standardised = FrozenTree.from_nodes(
            splits.children[:, 0],
            splits.children[:, 1],
            all_columns(splits.weight / norm[:, None]),
            splits.threshold / norm,
            leaves.bias * self.y_scale + self.y_center,
            None if leaves.weight is None else all_columns(leaves.weight * self.y_scale[:, None]),
            feature_names=self.feature_names,
            output_names=self.output_names,
            class_names=self.class_names,
            leaf_share=mass / mass.sum(),
            leaf_bounds=None if bounds is None else bounds * self.y_scale + self.y_center,
            output_map=LOG_SOFTMAX if self.classify else None,
        )
        return standardised.fold_input_scaling(self.center, self.scale).replace(input_clip=self._fence(standardised))

    def _fence(self, standardised: FrozenTree) -> np.ndarray | None:
        """The input clip: for wild cells, and with `regularize` also against drift.

        Chance gives even an irrelevant column a small weight per spread, and a drift of many spreads multiplies it. So
        the tree follows a column past its training range only as far as it relies on it: at most by that range again.
        """
        if self._ends is None or not summed_features(standardised).any():
            return self.input_clip
        low, high = self._ends
        margin = np.where(summed_features(standardised), _reliance(standardised) * (high - low), np.inf)
        fence = np.stack([low - margin, high + margin])
        return fence if self.input_clip is None else np.where(np.isfinite(self.input_clip), self.input_clip, fence)


def _reliance(standardised: FrozenTree) -> np.ndarray:
    """(features,) from 0 to 1: the mean squared weight over the rows, relative to the largest feature's.

    It is taken in the splits, and in each output's leaves; the highest counts.
    """
    share = standardised.node_share
    assert share is not None
    n_splits = len(standardised.left)
    groups = [(share[:n_splits], standardised.split_weight)]
    if standardised.leaf_weight is not None:
        groups += [(share[n_splits:], weight) for weight in standardised.leaf_weight.swapaxes(0, 1)]
    reliance = np.zeros(standardised.n_features)
    for node_share, weight in groups:
        if weight.any():
            squares = node_share @ np.square(weight / np.abs(weight).max())
            reliance = np.maximum(reliance, squares / max(squares.max(), 1e-300))
    return reliance


def _values(
    array: np.ndarray, rows: RowNumbers, clip: np.ndarray | None, width: int, columns: np.ndarray | None = None
) -> np.ndarray:
    """A float64 copy. An empty shard need not have the others' width."""
    chosen = array.take(rows, axis=0) if isinstance(rows, np.ndarray) and array.flags.c_contiguous else array[rows]
    chosen = chosen.reshape(-1, width)
    if columns is not None and len(columns) < width:
        chosen, clip = chosen.take(columns, axis=1), None if clip is None else clip[:, columns]
    values = np.array(chosen, np.float64, order="C")
    return values if clip is None else values.clip(*clip, out=values)
