"""A tree as IF-THEN rules."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import checks, topology
from ..frozen.tree import FrozenTree, has_drift_clip
from .samples import sample_rows
from .wording import Wording, share_text

_INDENT = "    "

# What `print` shows should fit on a screen.
_SUMMARY_DEPTH = 3
_SUMMARY_DIGITS = 3
_SUMMARY_TERMS = 4
_SUMMARY_LINES_PER_LEAF = 5

_SAME = 1e-12  # a relative difference below this comes of float64's arithmetic, and not of the printed digits

_AFTER_A_FORMULA = {
    "log_softmax": "The highest score wins; the probabilities are the softmax of the scores.",
    "argmax": "The action with the highest score wins.",
    "sigmoid": "A formula gives a logit; the output is its sigmoid.",
    "exp": "A formula gives a natural logarithm; the output is e to that power.",
}


def to_rules(
    frozen: FrozenTree,
    *,
    style: str = "nested",
    digits: int = 4,
    units: Mapping[str, str] | None = None,
    x: Any = None,
) -> str:
    """The whole tree as text, with each leaf's share of the training rows.

    Terms are ordered by their weight times the feature's spread, and a split is scaled so that its first term has the
    weight 1. In a sum, a feature far from zero, such as a timestamp, is written relative to a round value.

    | it reads | it means |
    |---|---|
    | `smoker is true` | a split on one boolean |
    | `zone is city`, `cell in {3, 7}`, `cell not in {3, 7}` | a split on one categorical column, by its shorter side |
    | `3.2*[color in {H, I}]` | the bracket is 1 if that holds, and else 0. Levels of equal weight share a term |
    | `area <= 150 or missing` | a gap takes this side too. It is left out where no gap can arrive |
    | `other`, `missing` | the pool of rare and new values, and a gap. Real categories of these names are in quotes |

    A level that holds a comma, a brace or a quote also stands in double quotes. If a sum has weights for both levels of
    a column with only two, one term is shown and the rest goes into the constant. For a tree without `columns`, such
    shorter forms assume that a row has one of the known levels: for a category that the fit never saw, ask `predict`.

    Args:
        frozen: the tree.
        style: "nested" IF and ELSE, or "flat" with one complete rule per leaf.
        digits: significant digits. A number with that many before its point, or more, is rounded to the nearest half. A
            last line says so if rounding makes the rules differ from the tree.
        units: a unit for any feature or output, by its name.
        x: sample rows, such as a raw frame, on which that line measures the difference. By default, random ones.

    >>> tree = FrozenTree.from_arrays([[1, -2]], [3], [[10], [20]], feature_names=["a", "b"])
    >>> print(to_rules(tree, style="flat"))
    IF b - 0.5*a >= -1.5
    THEN y = 10
    <BLANKLINE>
    IF b - 0.5*a < -1.5
    THEN y = 20
    """
    words = Wording(frozen, digits, units)
    checks.choice("style", style, ("nested", "flat"))
    preamble = words.notes() + _clip_sentences(words) + _output_map_sentences(words)
    rules = _nested(words) if style == "nested" else _flat(words)
    paragraphs = ["\n".join(preamble), "\n".join(rules).rstrip(), _rounding_note(words, x)]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph)


def summary(frozen: FrozenTree) -> str:
    """What `print` shows: the size, and the top of the tree in short."""
    words = Wording(frozen, _SUMMARY_DIGITS, max_terms=_SUMMARY_TERMS)
    clips = [part for part in ("input_clip", "leaf_bounds") if getattr(frozen, part) is not None]
    left_out = f" and without its {' and '.join(clips)}" if clips else ""
    title = f"{frozen!r}, rounded{left_out}:"
    return "\n".join([title, *_nested(words, in_short=True), *_output_map_sentences(words)[-1:]])


def _nested(words: Wording, in_short: bool = False) -> list[str]:
    tree = words.tree
    first_leaf, end_leaf = topology.leaf_ranges(tree.children)
    lines: list[str] = []

    def write(node: int, depth: int) -> None:
        indent = _INDENT * depth
        if node >= len(tree.left):
            lines.extend(indent + line for line in _conclusion(words, node, in_short))
        elif in_short and depth == _SUMMARY_DEPTH:
            lines.append(f"{indent}... {end_leaf[node] - first_leaf[node]} leaves{_share_comment(tree, node)}")
        else:
            condition = words.condition(node)
            gap = f"  # also if {' '.join(condition.pieces)} is missing" if condition.gap_goes_right else ""
            lines.append(f"{indent}IF {condition.text(right=False)} THEN")
            write(tree.left[node], depth + 1)
            lines.append(f"{indent}ELSE{gap}")
            write(tree.right[node], depth + 1)

    write(0, 0)
    return lines


def _flat(words: Wording) -> list[str]:
    tree = words.tree
    lines: list[str] = []

    def write(node: int, path: list[str]) -> None:
        if node >= len(tree.left):
            first, *others = _conclusion(words, node)
            lines.extend(path)
            lines.append(f"THEN {first}" if path else f"ALWAYS {first}")
            lines.extend(f"     {line}" for line in others)
            lines.append("")
        else:
            condition = words.condition(node)
            start = "AND" if path else "IF"
            for child, right in ((tree.left[node], False), (tree.right[node], True)):
                text = condition.text(right)
                if condition.gap_goes_right == right and tree.depth > 1:  # its "or" must not run into an AND
                    text = f"({text})"
                write(child, [*path, f"{start} {text}"])

    write(0, [])
    return lines


def _conclusion(words: Wording, node: int, in_short: bool = False) -> list[str]:
    """The lines of the leaf that is this node."""
    statements = words.leaf(node - len(words.tree.left), with_bounds=not in_short)
    lines = [" ".join(pieces) for pieces in statements]
    if in_short and len(lines) > _SUMMARY_LINES_PER_LEAF:
        n_shown = _SUMMARY_LINES_PER_LEAF - 1
        lines[n_shown:] = [f"... {len(lines) - n_shown} more"]
    lines[-1] += _share_comment(words.tree, node)
    return lines


def _share_comment(tree: FrozenTree, node: int) -> str:
    share = share_text(tree, node)
    return f"  # {share}" if share else ""


def _clip_sentences(words: Wording) -> list[str]:
    """What happens to a row before the splits. A clip against drift covers many features, so it gets one sentence."""
    if words.tree.input_clip is None:
        return []
    low, high = words.tree.input_clip
    is_clipped = np.isfinite(low) | np.isfinite(high)
    against_drift = has_drift_clip(words.tree)
    if against_drift or words.tree.columns is not None:
        never_outside = words.is_binary & (low <= 0) & (high >= 1)
        for measure in words.measures:
            if measure.n_values is not None:
                never_outside[measure.value] = low[measure.value] <= 0 and high[measure.value] >= measure.n_values - 1
        is_clipped &= ~never_outside
    spans = []
    for feature in np.flatnonzero(is_clipped):
        span = f"{words.feature_value(feature, low[feature])} to {words.feature_value(feature, high[feature])}"
        spans.append((words.features[feature], span))
    # One limit alone, in a tree without columns, is how release 0.1.0 clipped an outlier. Those rules keep their words.
    if against_drift and spans and (len(spans) > 1 or words.tree.columns is not None):
        limits = "; ".join(f"{name} from {span}" for name, span in spans)
        return [f"An extreme value is capped at these limits, which are not the range of the data: {limits}."]
    return [f"A value of {name} outside {span} counts as the nearer end." for name, span in spans]


def _output_map_sentences(words: Wording) -> list[str]:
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
    limits = zip(words.outputs, output_map.low, output_map.high, strict=True)
    return [f"The result of a formula for {name} {how} {words.interval(low, high)}{end}" for name, low, high in limits]


def _rounding_note(words: Wording, x: Any) -> str:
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
