"""A tree as IF-THEN rules."""

from collections.abc import Mapping
from functools import cache
from itertools import compress
from typing import Any

import numpy as np

from ... import checks, topology
from ...frozen.regions import needed_conditions, reachable_nodes
from ...frozen.tree import FrozenTree
from ..inputs import sample_rows
from . import notes
from .classes import class_shares, classes_below
from .wording import Wording, comment

_INDENT = "    "

# What `print` shows should fit on a screen.
_SUMMARY_DEPTH = 3
_SUMMARY_DIGITS = 3
_SUMMARY_TERMS = 4
_SUMMARY_LINES_PER_LEAF = 5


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

    In a classifier's nested rules, `# Sandal, Sneaker` after THEN or ELSE names the classes on that side, the commonest
    first. It is left out where the split rules out no class, and before a constant leaf. Linear leaves need `x` for it.

    A branch that no row can reach is left out, and so is a limit that none can meet; rows lie within `feature_bounds`,
    if the tree has them. A flat rule also leaves out each condition that its others imply.

    A level that holds a comma, a brace or a quote also stands in double quotes. If a sum has weights for both levels of
    a column with only two, one term is shown and the rest goes into the constant. For a tree without `columns`, such
    shorter forms assume that a row has one of the known levels: for a category that the fit never saw, ask `predict`.

    Args:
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
    preamble = notes.on_columns(words) + notes.on_clip(words) + notes.on_output_map(words)
    is_reached = reachable_nodes(frozen, words.box)
    preamble += notes.on_dead_leaves(is_reached[len(frozen.left) :])
    preamble += ["Where a mask forbids a leaf's action, it takes its best allowed one."] * bool(frozen.masked)
    rules = _nested(words, is_reached, x) if style == "nested" else _flat(words, is_reached)
    paragraphs = ["\n".join(preamble), "\n".join(rules).rstrip(), notes.on_rounding(words, x)]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph)


def summary(frozen: FrozenTree) -> str:
    """What `print` shows: the size, and the top of the tree in short."""
    words = Wording(frozen, _SUMMARY_DIGITS, max_terms=_SUMMARY_TERMS)
    clips = [part for part in ("input_clip", "leaf_bounds") if getattr(frozen, part) is not None]
    left_out = f" and without its {' and '.join(clips)}" if clips else ""
    title = f"{frozen!r}, rounded{left_out}:"
    all_nodes = np.ones(2 * frozen.n_leaves - 1, bool)  # to find the dead ones would take too long for a glance
    return "\n".join([title, *_nested(words, all_nodes, in_short=True), *notes.on_output_map(words)[-1:]])


def _nested(words: Wording, is_reached: np.ndarray, x: Any = None, in_short: bool = False) -> list[str]:
    tree = words.tree
    shares = class_shares(tree, None if x is None else sample_rows(tree, x))
    n_leaves = topology.sum_up(tree.children, np.ones(tree.n_leaves, int))

    def lines(node: int, depth: int) -> list[str]:
        if node >= len(tree.left):
            return _conclusion(words, node, _SUMMARY_LINES_PER_LEAF if in_short else None)
        if not is_reached[tree.children[node]].all():
            return lines(max(tree.children[node], key=is_reached.__getitem__), depth)
        if in_short and depth == _SUMMARY_DEPTH:
            return [f"... {n_leaves[node]} leaves{comment(words.share(node))}"]
        condition = words.condition(node, right=False)
        gap = f"also if {condition[0]} is missing" if words.gap_goes_right(node) else ""
        on_the_left, on_the_right = (" ".join(classes_below(words, shares, child)) for child in tree.children[node])
        found = [f"IF {' '.join(condition)} THEN{comment(on_the_left)}"]
        found += [_INDENT + line for line in lines(tree.left[node], depth + 1)]
        found.append(f"ELSE{comment(gap, on_the_right)}")
        return found + [_INDENT + line for line in lines(tree.right[node], depth + 1)]

    return lines(0, 0)


def _flat(words: Wording, is_reached: np.ndarray) -> list[str]:
    @cache
    def condition(split: int, right: bool) -> str:
        text = " ".join(words.condition(split, right))
        has_or = words.gap_goes_right(split) == right and words.tree.depth > 1  # which must not run into an AND
        return f"({text})" if has_or else text

    lines = []
    for node, is_needed in enumerate(needed_conditions(words.tree, words.box), len(words.tree.left)):
        if is_reached[node]:
            path = [condition(*step) for step in compress(words.path_to(node), is_needed)]
            first, *others = _conclusion(words, node)
            lines += [f"{'AND' if index else 'IF'} {text}" for index, text in enumerate(path)]
            lines += [f"THEN {first}" if path else f"ALWAYS {first}", *(f"     {line}" for line in others), ""]
    return lines


def _conclusion(words: Wording, node: int, at_most: int | None = None) -> list[str]:
    """The lines of the leaf that is this node."""
    *lines, last = map(" ".join, words.leaf(node - len(words.tree.left), at_most))
    return [*lines, last + comment(words.share(node))]
