"""The sentences around the rules: what happens before the splits, what after a leaf, and what rounding changed."""

from itertools import compress
from typing import Any

import numpy as np

from ...frozen.regions import clip_of
from ...frozen.tree import FrozenTree, summed_features
from ..inputs import sample_rows
from ..names import kind_of, level_text, printable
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
    is_used, is_summed = np.zeros((2, tree.n_features), bool)
    for split in map(words.split, range(len(tree.left))):
        (is_used if split.levels_of or split.value_of else is_summed)[split.weight != 0] = True
    for place in () if tree.leaf_weight is None else np.ndindex(tree.leaf_bias.shape):
        is_summed |= words.linear_value(*place)[0] != 0
    is_used |= is_summed

    orders, pools = [], []
    fills: dict[str, list[str]] = {"A missing value": [], "In a sum, a missing value": []}
    for own, column in zip(words.inputs, tree.columns, strict=True):
        name = printable(own.name)
        if own.pool is not None and is_used[own.pool]:
            known = ", ".join(map(level_text, column.categories))
            meaning = f"any value but {known}" if known else "any value"
            if len(column.categories) > _MAX_CATEGORIES_IN_NOTE:
                meaning = "a value that was rare or absent in training"
            gaps = "unless it is missing" if column.marks_gaps else "or a missing one"
            pools.append(f"In {name}, {words.levels[own.pool]} means {meaning}, {gaps}.")
        if own.value is None or not is_used[own.value]:
            continue
        if own.kind == "ordered":
            ranks = ", ".join(f"{rank} for {word}" for rank, word in enumerate(own.words))
            chain = " < ".join(own.words)
            order = f"rank({name}) is {ranks}" if is_summed[own.value] else f"The order of {name} is {chain}"
            orders.append(f"{order}; any other value is missing.")
        if own.gap is None or is_summed[own.value]:  # a test of a marked column alone says "or missing"
            subject = "A missing value" if own.gap is None else "In a sum, a missing value"
            fills[subject].append(f"{name} = {words.cell_value(own, own.fill)}")
    return orders + pools + [f"{subject} counts as: {'; '.join(own)}." for subject, own in fills.items() if own]


def on_clip(words: Wording) -> list[str]:
    """What happens to a row before the splits. A clip against drift covers many features, so it gets one sentence."""
    low, high = clip = clip_of(words.tree)
    is_clipped = (low > words.box[0]) | (high < words.box[1])
    against_drift = _has_drift_clip(words.tree)
    if against_drift or words.tree.columns is not None:
        is_clipped &= ~(words.is_binary & (low <= 0) & (high >= 1))
    spans = [
        (words.features[feature], " to ".join(words.feature_value(feature, end) for end in clip[:, feature]))
        for feature in np.flatnonzero(is_clipped).tolist()
    ]
    if against_drift and spans:
        limits = "; ".join(f"{name} from {span}" for name, span in spans)
        return [f"An extreme value is capped at these limits, which are not the range of the data: {limits}."]
    return [f"A value of {name} outside {span} counts as the nearer end." for name, span in spans]


def _has_drift_clip(tree: FrozenTree) -> bool:
    """Whether `input_clip` looks like the one that a regularised fit to a table adds.

    That clip bounds every summed feature, at or beyond the ends of the training rows. It changes no training row: it
    only keeps a value that drifts later from swamping a sum. A policy's clip, in contrast, is part of what it computes.
    """
    is_of_a_table = tree.leaf_share is not None and kind_of(tree) in (None, "log_softmax", "exp")
    summed = summed_features(tree)
    return bool(is_of_a_table and summed.any() and np.isfinite(clip_of(tree)[:, summed]).all())


def on_output_map(words: Wording) -> list[str]:
    """What happens after a linear leaf's formula. A constant leaf is printed with that step already taken."""
    tree, mapping = words.tree, words.tree.output_map
    if mapping is None or tree.leaf_weight is None:
        return []
    if words.has_log_odds:
        return ["The probability of that class is 1 / (1 + exp(-log_odds))."]
    if mapping.low is None or mapping.high is None:
        return [_AFTER_A_FORMULA[mapping.kind]]
    how = "is kept within" if mapping.kind == "clip" else "goes through tanh, scaled to"
    end = ", and is rounded to a whole number." if mapping.rounded else "."
    matters = np.full(len(words.outputs), mapping.kind != "clip" or mapping.rounded)
    for leaf in np.flatnonzero(tree.leaf_weight.any(axis=(1, 2))).tolist():
        reach = words.reach(leaf) if tree.leaf_bounds is None else words.reach(leaf).clip(*tree.leaf_bounds[:, leaf])
        matters |= (mapping(reach) != reach).any(axis=0)
    limits = compress(zip(words.outputs, mapping.low, mapping.high, strict=True), matters)
    return [f"The result of a formula for {name} {how} {words.interval(low, high)}{end}" for name, low, high in limits]


def on_dead_leaves(is_reached: np.ndarray) -> list[str]:
    """`is_reached` is (leaves,). With this sentence, a reader can still count the leaves as `leaf_index` does."""
    dead = np.flatnonzero(~is_reached).tolist()
    which = f"leaf {dead[0]}, which is" if len(dead) == 1 else f"the leaves {', '.join(map(str, dead))}, which are"
    return [f"No row can reach {which} left out."] if dead else []


def on_rounding(words: Wording, x: Any) -> str:
    """How far the printed rules differ from the tree on the rows `x`; empty if rounding changed nothing."""
    tree = words.tree
    printed, same_splits = _tree_as_printed(words)
    rows = sample_rows(tree, x)
    same_leaf = tree.leaf_index(rows) == printed.leaf_index(rows)
    error = np.abs(tree.predict(rows[same_leaf]) - printed.predict(rows[same_leaf])).max(initial=0)
    if same_splits and same_leaf.all() and error <= _SAME * np.abs(tree.leaf_bias).max():
        return ""
    which = "random rows of typical size" if x is None else "rows" if len(rows) > 1 else "row"
    n_moved = np.count_nonzero(~same_leaf)
    outputs = f", and the others' outputs differ by at most {error:.2g}" if error else ""
    return (
        f"Rounding to {words.digits} significant digits can make these rules differ from the tree: of {len(rows):,} "
        f"{which}, {n_moved:,} {'reaches' if n_moved == 1 else 'reach'} another leaf{outputs}."
    )


def _tree_as_printed(words: Wording) -> tuple[FrozenTree, bool]:
    """The tree that the text describes, with its numbers as they stand there; and whether its splits are the same."""
    tree, origin = words.tree, words.origin
    rounded = np.vectorize(words.rounded, otypes=[float])
    changes = {name: getattr(tree, name).copy() for name in ("split_weight", "split_threshold", "leaf_bias")}
    same_splits = True
    for node in range(len(tree.left)):
        split = words.split(node)
        weight, limit = words.plane(split)
        shown = weight if split.value_of else rounded(weight)  # the weight that steers a gap is not printed
        same_splits &= np.allclose([*weight, limit], [*shown, words.rounded(limit)], rtol=_SAME, atol=0)
        changes["split_weight"][node] = np.sign(split.unit) * shown
        changes["split_threshold"][node] = np.sign(split.unit) * (words.rounded(limit) + shown @ origin)
    if tree.leaf_weight is not None:
        changes["leaf_weight"] = slopes = tree.leaf_weight.copy()
        for place in np.ndindex(tree.leaf_bias.shape):
            slopes[place], constant = map(rounded, words.linear_value(*place))
            changes["leaf_bias"][place] = constant - slopes[place] @ origin
    elif tree.output_map is None:
        changes["leaf_bias"] = rounded(tree.leaf_bias)
    if tree.leaf_bounds is not None:
        changes["leaf_bounds"] = rounded(tree.leaf_bounds)
    if tree.input_clip is not None:
        changes["input_clip"] = rounded(tree.input_clip - origin) + origin
    return tree.replace(**changes), same_splits
