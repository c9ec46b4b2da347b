"""The sentences around the rules: what happens before the splits, what after a leaf, and what rounding changed."""

from itertools import compress
from typing import Any

import numpy as np

from ...frozen.columns import Column
from ...frozen.tree import FrozenTree, summed_features
from ..input_stage import columns_with_features
from ..names import kind_of, level_text, printable
from ..samples import sample_rows
from .wording import Wording

_MAX_CATEGORIES_IN_NOTE = 8  # a pool is described by the categories that it lacks, if they are no more than this
_SAME = 1e-12  # a relative difference below this comes of float64's arithmetic, and not of the printed digits

_AFTER_A_FORMULA = {
    "log_softmax": "The highest score wins; the probabilities are the softmax of the scores.",
    "argmax": "The action with the highest score wins.",
    "sigmoid": "A formula gives a logit; the output is its sigmoid.",
    "exp": "A formula gives a natural logarithm; the output is e to that power.",
}


def on_columns(words: Wording) -> list[str]:
    """What the rules do not say in place: the order of ranks, what a pool holds, what a gap counts as."""
    tree = words.tree
    if tree.columns is None:
        return []
    tested, summed = _printed_features(words)
    sentences = []
    fills = []
    fills_in_sums = []
    for measure in words.measures:
        column = measure.column
        is_used = tested[measure.value] or summed[measure.value]
        if column.kind == "ordered" and is_used:
            sentences.append(_order_note(column, with_ranks=summed[measure.value]))
        fill = f"{printable(column.name)} = {measure.fill_text(words.cell_value)}"
        if measure.gap is None and is_used:
            fills.append(fill)
        elif summed[measure.value]:  # a test of this column alone says "or missing"
            fills_in_sums.append(fill)
    for column, features in columns_with_features(tree):
        if column.has_pool and (tested[features[-1]] or summed[features[-1]]):
            sentences.append(_pool_note(column))
    if fills:
        sentences.append(f"A missing value counts as: {'; '.join(fills)}.")
    if fills_in_sums:
        sentences.append(f"In a sum, a missing value counts as: {'; '.join(fills_in_sums)}.")
    return sentences


def _printed_features(words: Wording) -> tuple[np.ndarray, np.ndarray]:
    """(features,) each: which are printed as a test of one column, and which as a term of a sum."""
    tree, splits = words.tree, words.splits
    tested = np.zeros(tree.n_features, bool)
    summed = np.zeros(tree.n_features, bool)
    for split, weight in enumerate(splits.weight):
        is_test = splits.tested_measure(split) is not None or splits.tested_category(split) is not None
        (tested if is_test else summed)[weight != 0] = True
    for place in () if tree.leaf_weight is None else np.ndindex(tree.leaf_bias.shape):
        summed |= words.linear_value(*place)[0] != 0
    return tested, summed


def _order_note(column: Column, with_ranks: bool) -> str:
    name = printable(column.name)
    if with_ranks:
        ranks = ", ".join(f"{rank} for {level_text(value)}" for rank, value in enumerate(column.categories))
        return f"rank({name}) is {ranks}; any other value is missing."
    return f"The order of {name} is {' < '.join(map(level_text, column.categories))}; any other value is missing."


def _pool_note(column: Column) -> str:
    pool = column.feature_levels[-1]
    assert pool is not None
    if len(column.categories) > _MAX_CATEGORIES_IN_NOTE:
        meaning = "a value that was rare or absent in training"
    elif column.categories:
        meaning = f"any value but {', '.join(map(level_text, column.categories))}"
    else:
        meaning = "any value"
    gaps = ", unless it is missing" if column.marks_gaps else ", or a missing one"
    return f"In {printable(column.name)}, {pool[1]} means {meaning}{gaps}."


def on_clip(words: Wording) -> list[str]:
    """What happens to a row before the splits. A clip against drift covers many features, so it gets one sentence."""
    if words.tree.input_clip is None:
        return []
    low, high = words.tree.input_clip
    is_clipped = (low > words.box[0]) | (high < words.box[1])
    against_drift = _has_drift_clip(words.tree)
    if against_drift or words.tree.columns is not None:
        is_clipped &= ~(words.is_binary & (low <= 0) & (high >= 1))
    spans = []
    for feature in np.flatnonzero(is_clipped):
        span = f"{words.feature_value(feature, low[feature])} to {words.feature_value(feature, high[feature])}"
        spans.append((words.features[feature], span))
    if against_drift and spans:
        limits = "; ".join(f"{name} from {span}" for name, span in spans)
        return [f"An extreme value is capped at these limits, which are not the range of the data: {limits}."]
    return [f"A value of {name} outside {span} counts as the nearer end." for name, span in spans]


def _has_drift_clip(tree: FrozenTree) -> bool:
    """Whether `input_clip` looks like the one that a regularised fit to a table adds.

    That clip bounds every summed feature, at or beyond the ends of the training rows. It changes no training row: it
    only keeps a value that drifts later from swamping a sum. A policy's clip, in contrast, is part of what it computes.
    """
    is_policy = kind_of(tree) not in (None, "log_softmax", "exp")
    if tree.input_clip is None or tree.leaf_share is None or is_policy:
        return False
    summed = summed_features(tree)
    return bool(summed.any() and np.isfinite(tree.input_clip[:, summed]).all())


def on_output_map(words: Wording) -> list[str]:
    """What happens after a linear leaf's formula. A constant leaf is printed with that step already taken."""
    output_map = words.tree.output_map
    if output_map is None or words.tree.leaf_weight is None:
        return []
    if words.has_log_odds:
        return ["The probability of that class is 1 / (1 + exp(-log_odds))."]
    if output_map.low is None or output_map.high is None:
        return [_AFTER_A_FORMULA[output_map.kind]]
    how = "is kept within" if output_map.kind == "clip" else "goes through tanh, scaled to"
    end = ", and is rounded to a whole number." if output_map.rounded else "."
    matters = np.full(len(words.outputs), output_map.kind != "clip" or output_map.rounded)
    for leaf in np.flatnonzero(words.tree.leaf_weight.any(axis=(1, 2))).tolist():
        reach = words.reach(leaf)
        if words.tree.leaf_bounds is not None:
            reach = reach.clip(*words.tree.leaf_bounds[:, leaf])
        matters |= (output_map(reach) != reach).any(axis=0) if output_map.kind == "clip" else True
    limits = compress(zip(words.outputs, output_map.low, output_map.high, strict=True), matters)
    return [f"The result of a formula for {name} {how} {words.interval(low, high)}{end}" for name, low, high in limits]


def on_dead_leaves(is_reached: np.ndarray) -> list[str]:
    """`is_reached` is (leaves,). With this sentence, a reader can still count the leaves as `leaf_index` does."""
    dead = np.flatnonzero(~is_reached).tolist()
    which = f"leaf {dead[0]}, which is" if len(dead) == 1 else f"the leaves {', '.join(map(str, dead))}, which are"
    return [f"No row can reach {which} left out."] if dead else []


def on_rounding(words: Wording, x: Any) -> str:
    """How far the printed rules differ from the tree on the rows `x`; empty if rounding changed nothing."""
    tree = words.tree
    printed = _tree_as_printed(words)
    rows = sample_rows(tree, x)
    same_leaf = tree.leaf_index(rows) == printed.leaf_index(rows)
    error = np.abs(tree.predict(rows[same_leaf]) - printed.predict(rows[same_leaf])).max(initial=0)
    same_outputs = error <= _SAME * np.abs(tree.leaf_bias).max()
    if same_leaf.all() and same_outputs and _same_splits(words, Wording(printed, words.digits)):
        return ""
    which = f"{len(rows):,} row{'s' * (len(rows) > 1)}"
    if x is None:
        which = f"{len(rows):,} random rows of typical size"
    n_moved = np.count_nonzero(~same_leaf)
    outputs = f", and the others' outputs differ by at most {error:.2g}" if error else ""
    return (
        f"Rounding to {words.digits} significant digits can make these rules differ from the tree: of {which}, "
        f"{n_moved:,} {'reaches' if n_moved == 1 else 'reach'} another leaf{outputs}."
    )


def _same_splits(words: Wording, other: Wording) -> bool:
    plane = words.plane()
    other_plane = other.plane()
    same_weights = np.allclose(plane.weight, other_plane.weight, rtol=_SAME, atol=0)
    return same_weights and np.allclose(plane.threshold, other_plane.threshold, rtol=_SAME, atol=0)


def _tree_as_printed(words: Wording) -> FrozenTree:
    """The tree that the text describes. Its numbers are rounded as they stand there, counted from `words.origin`."""
    tree = words.tree
    origin = words.origin
    rounded = np.vectorize(words.rounded, otypes=[float])
    plane = words.plane()
    weight = rounded(plane.weight)
    sign = np.where(plane.swapped, -1, 1)
    changes = {
        "split_weight": sign[:, None] * weight,
        "split_threshold": sign * (rounded(plane.threshold) + weight @ origin),
    }
    if tree.leaf_weight is not None:
        slopes, constants = zip(
            *(words.linear_value(*place) for place in np.ndindex(tree.leaf_bias.shape)), strict=True
        )
        changes["leaf_weight"] = rounded(np.reshape(slopes, tree.leaf_weight.shape))
        changes["leaf_bias"] = rounded(np.reshape(constants, tree.leaf_bias.shape)) - changes["leaf_weight"] @ origin
    elif tree.output_map is None:
        changes["leaf_bias"] = rounded(tree.leaf_bias)
    if tree.leaf_bounds is not None:
        changes["leaf_bounds"] = rounded(tree.leaf_bounds)
    if tree.input_clip is not None:
        changes["input_clip"] = rounded(tree.input_clip - origin) + origin
    return tree.replace(**changes)
