"""A tree as IF-THEN rules."""

from collections.abc import Mapping
from itertools import compress
from typing import Any

import numpy as np

from ... import checks, topology
from ...frozen.regions import needed_conditions, reachable_nodes
from ...frozen.tree import FrozenTree
from ..samples import sample_rows
from . import notes
from .classes import Classes
from .wording import Wording, comment, share_text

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
    classes = Classes(tree, None if x is None else sample_rows(tree, x))
    first_leaf, end_leaf = topology.leaf_ranges(tree.children)
    lines: list[str] = []

    def write(node: int, depth: int) -> None:
        indent = _INDENT * depth
        if node >= len(tree.left):
            lines.extend(indent + line for line in _conclusion(words, node, in_short))
        elif not is_reached[tree.children[node]].all():
            write(max(tree.children[node], key=is_reached.__getitem__), depth)
        elif in_short and depth == _SUMMARY_DEPTH:
            lines.append(f"{indent}... {end_leaf[node] - first_leaf[node]} leaves{comment(share_text(tree, node))}")
        else:
            condition = words.condition(node)
            gap = f"also if {' '.join(condition.pieces)} is missing" if condition.gap_goes_right else ""
            on_the_left, on_the_right = (" ".join(classes.pieces(child)) for child in tree.children[node])
            lines.append(f"{indent}IF {condition.text(right=False)} THEN{comment(on_the_left)}")
            write(tree.left[node], depth + 1)
            lines.append(f"{indent}ELSE{comment(gap, on_the_right)}")
            write(tree.right[node], depth + 1)

    write(0, 0)
    return lines


def _flat(words: Wording, is_reached: np.ndarray) -> list[str]:
    tree = words.tree
    is_needed = needed_conditions(tree, words.box)
    lines: list[str] = []

    def write(node: int, path: list[str]) -> None:
        if node >= len(tree.left):
            first, *others = _conclusion(words, node)
            path = list(compress(path, is_needed[node - len(tree.left)]))
            lines.extend(f"{'AND' if index else 'IF'} {text}" for index, text in enumerate(path))
            lines.append(f"THEN {first}" if path else f"ALWAYS {first}")
            lines.extend(f"     {line}" for line in others)
            lines.append("")
        else:
            condition = words.condition(node)
            for child, right in ((tree.left[node], False), (tree.right[node], True)):
                text = condition.text(right)
                if condition.gap_goes_right == right and tree.depth > 1:  # its "or" must not run into an AND
                    text = f"({text})"
                if is_reached[child]:
                    write(child, [*path, text])

    write(0, [])
    return lines


def _conclusion(words: Wording, node: int, in_short: bool = False) -> list[str]:
    """The lines of the leaf that is this node."""
    statements = words.leaf(node - len(words.tree.left), with_bounds=not in_short)
    lines = [" ".join(pieces) for pieces in statements]
    if in_short and len(lines) > _SUMMARY_LINES_PER_LEAF:
        n_shown = _SUMMARY_LINES_PER_LEAF - 1
        lines[n_shown:] = [f"... {len(lines) - n_shown} more"]
    lines[-1] += comment(share_text(words.tree, node))
    return lines
