"""A tree in integers: its numbers, and the steps of templates/integer_tree.c in NumPy, to the bit."""

from typing import Any

import numpy as np

from ... import checks, topology
from ...frozen.output_map import OutputMap, option_groups
from ...frozen.tree import FrozenTree, clipped_rows, constant_outputs, without_output_map
from ..names import is_linear, kind_of, output_names
from . import fixed_point
from .fixed_point import INPUT_SATURATED, LIMIT, OUTPUT_SATURATED, Error, Scale, saturated, whole_sums
from .tables import tables_of
from .writer import Tables

NO_OPTION = 3  # the status for a mask that allows nothing

_MAX_SHIFT = 30
_TIE = 1e-5  # of one unit of a sum: far more than the rounding of a threshold that is whole, which must stay so
_SCORE_COUNTS = 2**12  # of a typical score. Scores are compared as int32, so they need no limit

# tanh and the sigmoid are read from one table of (tanh + 1) / 2, from -8 to 8, whose error is below 2e-4.
_TANH_SCALE = 2**11
CURVE_STEP_BITS = 7  # of a count: these lie between two entries
CURVE_BITS = 15  # of an entry
_CURVE_COUNTS = np.arange(-LIMIT - 1, LIMIT + 2, 2**CURVE_STEP_BITS)
_CURVE = np.rint((np.tanh(_CURVE_COUNTS / _TANH_SCALE) + 1) / 2 * 2**CURVE_BITS).astype(np.uint16)


class IntegerTree:
    """A scale that is not given is chosen for the rows (rows, features).

    Attributes:
        tree: the tree in floats. A classifier's gives the number of its class.
        rows: (rows, features) those that it was scaled for, clipped as the tree clips them.
        inputs, outputs: their scales.
        sums: the splits and leaves, from counts to sums. Its numbers are whole, so float64 computes it exactly.
        steps: the tables of all other steps. A step that the tree does not take has none.
        groups: as `option_groups`, if the C chooses among scores.
    """

    def __init__(
        self, tree: FrozenTree, rows: np.ndarray, inputs: Scale | None = None, outputs: Scale | None = None
    ) -> None:
        self.tree = tree = _in_simplest_form(tree)
        self.rows = rows = clipped_rows(tree, rows)
        self.inputs = inputs = inputs or Scale.around(np.vstack([rows, _points_on_far_splits(tree, rows)]))
        self.outputs = outputs = outputs or _output_scale(tree, rows)
        counts = saturated(inputs.encode(rows).astype(np.int64))[0]
        rows_at = topology.rows_by_node(tree.children, tree.leaf_index(rows))
        centers = np.array([counts[own].sum(axis=0) / max(len(own), 1) for own in rows_at])

        splits = _splits(tree, inputs, rows, counts, rows_at, centers[: len(tree.left)])
        self.steps: Tables = {}
        if tree.leaf_weight is None:
            bias, weight = _constant_leaves(tree, outputs), None
        else:
            bias, weight, self.steps = _linear_leaves(tree, inputs, outputs, rows, centers[len(tree.left) :])
        self.sums = FrozenTree(tree.left, tree.right, *splits, bias, weight)
        if tree.input_clip is not None:
            self.steps["input_low"], self.steps["input_high"] = inputs.encode(tree.input_clip)
        has_scores = tree.masked or weight is not None
        self.groups = option_groups(tree.output_map) if has_scores and tree.output_map is not None else []

    def __call__(self, counts: np.ndarray, mask: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The outputs (rows, outputs) and statuses (rows,), for any int16 (rows, features) and (rows, options)."""
        steps = self.steps
        x, is_saturated = self._read(counts)
        status = INPUT_SATURATED * is_saturated
        leaf = self.sums.leaf_index(x)
        value = self.sums.predict(x).astype(np.int64)
        if "shift" in steps:
            value >>= steps["shift"][leaf]
        if "leaf_low" in steps:
            value = value.clip(steps["leaf_low"][leaf], steps["leaf_high"][leaf])

        if self.groups:
            allowed = np.ones(value.shape, bool) if mask is None else mask != 0
            scores = np.where(allowed, value, -np.inf)
            choices = [scores[:, own].argmax(axis=1) + options.start for own, options in self.groups]
            has_options = np.all([allowed[:, own].any(axis=1) for own, _ in self.groups], axis=0)
            return np.column_stack(choices), np.where(has_options, status, NO_OPTION)
        if "curve" in steps:
            value = _along_curve(value, steps["output_low"].astype(np.int64), steps["output_high"].astype(np.int64))
        elif "output_low" in steps:
            value = value.clip(steps["output_low"], steps["output_high"])
        y, is_beyond = saturated(value)
        return y, np.where(is_saturated, status, OUTPUT_SATURATED * is_beyond)

    def _read(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What the tree clips itself does not count as saturated."""
        if "input_low" in self.steps:
            counts = counts.clip(self.steps["input_low"], self.steps["input_high"])
        return saturated(counts.astype(np.int64))

    def tables(self) -> Tables:
        sums = self.sums
        numbers: Tables = {
            "threshold": sums.split_threshold.astype(np.int32),
            "split_weight": sums.split_weight.astype(np.int16),
            "bias": sums.leaf_bias.astype(np.int16 if sums.leaf_weight is None else np.int32),
            "leaf_weight": np.empty(0) if sums.leaf_weight is None else sums.leaf_weight.astype(np.int16),
        }
        return tables_of(sums, numbers | self.steps)

    def moved_rows(self) -> np.ndarray:
        """(rows,) which reach another leaf than in floats."""
        x, _ = self._read(self.inputs.encode(self.rows))
        return np.asarray(self.sums.leaf_index(x) != self.tree.leaf_index(self.rows))

    def error(self) -> Error:
        y, _ = self(self.inputs.encode(self.rows))
        chooses = kind_of(self.tree) == "argmax"
        return Error.of(self.tree.predict(self.rows), y, self.outputs, self.moved_rows(), chooses)

    def blame(self, is_off: np.ndarray) -> np.ndarray:
        """(features,) their parts in the rows that are off, by how far one count moves the sum that went wrong."""
        rows, sums = self.rows[is_off], self.sums
        leaves = self.tree.leaf_index(rows), sums.leaf_index(self._read(self.inputs.encode(rows))[0])
        passing = zip(*(topology.rows_by_node(sums.children, leaf) for leaf in leaves), strict=True)
        n_rows = np.array([len(np.intersect1d(*both)) for both in passing])  # that pass a node in floats and integers
        n_rows[: len(sums.left)] -= n_rows[sums.children].sum(axis=1)  # at a split, those that part there
        weights = np.abs(sums.split_weight)
        if sums.leaf_weight is not None:
            weights = np.vstack([weights, np.abs(sums.leaf_weight).sum(axis=1)])
        return n_rows[: len(weights)] @ (weights / weights.sum(axis=1, keepdims=True).clip(min=1))

    def self_test(self) -> Tables:
        """A masked tree's cases end with their masks."""
        given = fixed_point.self_test_counts(self.inputs.encode(self.rows))
        if not self.tree.masked:
            return fixed_point.exact_test_tables(given, *self(given))
        mask = np.random.default_rng(0).integers(2, size=(len(given), self.tree.leaf_bias.shape[1]))
        return fixed_point.exact_test_tables(np.hstack([given, mask]), *self(given, mask))


def _in_simplest_form(tree: FrozenTree) -> FrozenTree:
    if not is_linear(tree):
        tree = tree.replace(leaf_weight=None)
    if kind_of(tree) == "log_softmax":
        choice = OutputMap("argmax", groups=(tree.leaf_bias.shape[1],))
        names = tree.class_names or tree.output_names
        return tree.replace(output_map=choice, output_names=["class"], class_names=names)
    if kind_of(tree) == "exp" and tree.leaf_weight is not None:
        raise ValueError(
            "dtype='int16' has no exponential for linear leaves, whose outputs 16 bits would not hold: "
            "export tree.replace(output_map=None), which gives their logarithms"
        )
    return tree


def _points_on_far_splits(tree: FrozenTree, rows: np.ndarray) -> np.ndarray:
    """Of each split that misses the rows' box, the nearest point. A scale must hold it, or an alarm never sounds."""
    low, high = rows.min(axis=0), rows.max(axis=0)
    center, half = low / 2 + high / 2, high / 2 - low / 2
    gap = tree.split_threshold - tree.split_weight @ center
    is_far = (np.abs(gap) > np.abs(tree.split_weight) @ half) & tree.split_weight.any(axis=1)
    weight = tree.split_weight[is_far]
    direction = np.sign(weight) * np.where(half > 0, half, 1)
    points = center + direction * (gap[is_far] / (weight * direction).sum(axis=1))[:, None]
    return clipped_rows(tree, np.where(fixed_point.are_whole(rows), np.rint(points), points))


def _output_bounds(tree: FrozenTree) -> np.ndarray | None:
    mapping = tree.output_map
    if kind_of(tree) == "sigmoid":
        return np.repeat([[0.0], [1.0]], tree.n_outputs, axis=1)
    return None if mapping is None or mapping.low is None else np.array([mapping.low, mapping.high])


def _output_scale(tree: FrozenTree, rows: np.ndarray) -> Scale:
    """It holds all that the tree can give, or for linear leaves their constants and what it gives on the rows."""
    mapping = tree.output_map
    bounds = _output_bounds(tree)
    if mapping is not None and mapping.groups:
        outputs = np.array([(options[0], options[-1]) for _, options in option_groups(mapping)]).T
    elif tree.leaf_weight is None:
        outputs = constant_outputs(tree)
    elif bounds is not None and kind_of(tree) != "clip":
        outputs = bounds
    else:
        given = tree.predict(rows)
        outputs = np.vstack([given, np.where(tree.leaf_weight.any(axis=2), given[0], constant_outputs(tree))])
    checks.finite("the tree's outputs", outputs)
    if mapping is None or not (mapping.groups or mapping.rounded):
        return Scale.around(outputs, bounds)
    if (largest := np.abs(outputs).max(axis=0)).max() > LIMIT:
        name = output_names(tree)[largest.argmax()]
        raise ValueError(f"dtype='int16' holds whole outputs up to ±{LIMIT}, but {name!r} reaches {largest.max():g}")
    return Scale.uniform(1, tree.n_outputs)


def _splits(
    tree: FrozenTree, inputs: Scale, rows: np.ndarray, counts: np.ndarray, rows_at: list[Any], centers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Whole weights and thresholds. Each split is exact at its point that is nearest to the centre of its rows."""
    weight = tree.split_weight / inputs.scale
    constant = tree.split_weight @ inputs.offset - tree.split_threshold
    norm = np.linalg.norm(weight, axis=1)
    norm[norm == 0] = 1
    distance = ((weight * centers).sum(axis=1) + constant) / norm
    anchor = (centers - distance[:, None] * (weight / norm[:, None])).clip(-LIMIT, LIMIT)
    weight, constant, _ = whole_sums(weight, constant, anchor, max_factor=np.finfo(float).max)
    threshold = np.floor(_TIE - constant)

    # Many rows can lie right on a split that reads one feature, or only whole ones. It is moved to keep their sides.
    is_read = tree.split_weight != 0
    can_tie = (is_read.sum(axis=1) == 1) | ~is_read[:, ~fixed_point.are_whole(rows)].any(axis=1)
    for split in np.flatnonzero(can_tie):
        left, right = (counts[rows_at[child]] @ weight[split] for child in tree.children[split])
        low, high = left.max(initial=-np.inf), right.min(initial=np.inf) - 1
        if low <= high:
            threshold[split] = threshold[split].clip(low, high)
    return weight, threshold


def _constant_leaves(tree: FrozenTree, outputs: Scale) -> np.ndarray:
    """(leaves, values) their outputs, or for a masked tree the ranks of its scores, which choose as the scores do."""
    if tree.masked:
        scores = constant_outputs(without_output_map(tree))
        return np.array([np.unique(own, return_inverse=True)[1] for own in scores])
    counts = outputs.encode(constant_outputs(tree))
    bounds = _output_bounds(tree)
    return counts if bounds is None else counts.clip(*outputs.inward(bounds))


def _linear_leaves(
    tree: FrozenTree, inputs: Scale, outputs: Scale, rows: np.ndarray, centers: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Tables]:
    """Whole biases and weights, and the steps from their sums to the outputs."""
    assert tree.leaf_weight is not None
    kind = kind_of(tree)
    n_values = tree.leaf_bias.shape[1]
    steps = {}
    if kind == "argmax":
        scores = np.abs(without_output_map(tree).predict(rows))
        typical = np.median(scores[scores > 0]) if scores.any() else 1
        values = Scale.uniform(float(fixed_point.power_of_two_below(_SCORE_COUNTS / typical)), n_values)
    elif kind in ("tanh", "sigmoid"):
        values = Scale.uniform(_TANH_SCALE if kind == "tanh" else _TANH_SCALE / 2, n_values)
        steps["curve"] = _CURVE
    else:
        values = outputs
    if tree.leaf_bounds is not None:
        steps["leaf_low"], steps["leaf_high"] = values.encode(tree.leaf_bounds, np.int32)
    if (bounds := _output_bounds(tree)) is not None:
        steps["output_low"], steps["output_high"] = outputs.inward(bounds)

    weight = tree.leaf_weight / inputs.scale * values.scale[:, None]
    bias = (tree.leaf_bias + tree.leaf_weight @ inputs.offset - values.offset) * values.scale + 0.5  # a shift floors
    anchor = np.repeat(centers, n_values, axis=0)
    whole, constant, factor = whole_sums(weight.reshape(anchor.shape), bias.ravel(), anchor, 2.0**_MAX_SHIFT)
    # A sum that is too large even with no shift stays scaled down. It keeps its sign, and saturates nearly everywhere.
    steps["shift"] = np.log2(factor).clip(min=0).astype(np.uint8).reshape(bias.shape)
    return np.rint(constant).reshape(bias.shape), whole.reshape(weight.shape), steps


def _along_curve(value: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    entry, rest = np.divmod(value.clip(-LIMIT, LIMIT) + LIMIT + 1, 2**CURVE_STEP_BITS)
    below, above = _CURVE[entry].astype(np.int64), _CURVE[entry + 1].astype(np.int64)
    share = below + ((above - below) * rest >> CURVE_STEP_BITS)
    return np.asarray(low + ((high - low) * share + 2 ** (CURVE_BITS - 1) >> CURVE_BITS))
