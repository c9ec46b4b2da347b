"""A tree as IF-THEN rules."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .. import checks, topology
from ..frozen.tree import FrozenTree, children_of
from .samples import sample_rows
from .wording import Wording, share_text


def to_rules(
    frozen: FrozenTree,
    *,
    style: str = "nested",
    digits: int = 4,
    units: Mapping[str, str] | None = None,
    x: Any = None,
) -> str:
    """The whole tree as text, with the largest terms first.

    Args:
        style: "nested" IF and ELSE, or "flat" with one complete rule per leaf.
        digits: significant digits. A last line says so if rounding makes the rules differ from the tree.
        units: a unit for any feature or output, by its name.
        x: sample rows, on which that line measures the difference.

    >>> tree = FrozenTree.from_arrays([[1, -2]], [3], [[10], [20]], feature_names=["a", "b"])
    >>> print(to_rules(tree, style="flat"))
    IF b - 0.5*a >= -1.5
    THEN y = 10
    <BLANKLINE>
    IF b - 0.5*a < -1.5
    THEN y = 20
    """
    words = Wording(frozen, digits, units)
    body = _nested(words, None) if checks.choice("style", style, ("nested", "flat")) == "nested" else _flat(words)
    paragraphs = ("\n".join(words.steps_around()), "\n".join(body).rstrip(), _rounding_note(words, x))
    return "\n\n".join(filter(None, paragraphs))


def summary(frozen: FrozenTree, max_depth: int = 3) -> str:
    """What `print` shows: the size, and the top of the tree in short."""
    words = Wording(frozen, 3, max_terms=4)
    clipped = [part for part in ("input_clip", "leaf_bounds") if getattr(frozen, part) is not None]
    left_out = f" and without its {' and '.join(clipped)}" if clipped else ""
    last = words.steps_around()[-1:] if frozen.output_map is not None and frozen.leaf_weight is not None else []
    return "\n".join([f"{frozen!r}, rounded{left_out}:", *_nested(words, max_depth), *last])


def _conclusion(words: Wording, node: int) -> list[str]:
    lines = [" ".join(pieces) for pieces in words.leaf(node - len(words.tree.left), bounds=words.max_terms is None)]
    if words.max_terms is not None and len(lines) > 5:
        lines[4:] = [f"... {len(lines) - 4} more"]
    return [*lines[:-1], lines[-1] + _comment(words, node)]


def _comment(words: Wording, node: int) -> str:
    return f"  # {share}" if (share := share_text(words.tree, node)) else ""


def _nested(words: Wording, max_depth: int | None) -> Iterator[str]:
    tree, pending = words.tree, [(0, 0)]
    first, last = topology.leaf_ranges(children_of(tree))
    while pending:
        node, depth = pending.pop()
        indent = "    " * depth
        if node < 0:
            yield f"{indent}ELSE"
        elif node >= len(tree.left):
            yield from (indent + line for line in _conclusion(words, node))
        elif depth == max_depth:
            yield f"{indent}... {last[node] - first[node]} leaves{_comment(words, node)}"
        else:
            terms, left, _ = words.condition(node)
            yield f"{indent}IF {' '.join(terms)} {left} THEN"
            pending += [(tree.right[node], depth + 1), (-1, depth), (tree.left[node], depth + 1)]


def _flat(words: Wording) -> Iterator[str]:
    tree = words.tree
    pending: list[tuple[int, list[str]]] = [(0, [])]
    while pending:
        node, path = pending.pop()
        if node < len(tree.left):
            terms, left, right = words.condition(node)
            start = f"{'AND' if path else 'IF'} {' '.join(terms)}"
            pending += [(tree.right[node], [*path, f"{start} {right}"]), (tree.left[node], [*path, f"{start} {left}"])]
        else:
            first, *rest = _conclusion(words, node)
            yield from (*path, f"{'THEN' if path else 'ALWAYS'} {first}", *(f"     {line}" for line in rest), "")


def _rounding_note(words: Wording, x: Any) -> str:
    tree, printed = words.tree, words.as_printed()
    rows = sample_rows(tree, x)
    same = tree.leaf_index(rows) == printed.leaf_index(rows)
    error = np.abs(tree.predict(rows[same]) - printed.predict(rows[same])).max(initial=0)
    planes = zip(words.plane(slice(None))[:2], Wording(printed, words.digits).plane(slice(None))[:2], strict=True)
    exact = all(np.allclose(ours, theirs, rtol=1e-12, atol=0) for ours, theirs in planes)
    if exact and same.all() and error <= 1e-12 * np.abs(tree.leaf_bias).max():
        return ""
    which = f"{len(rows):,} rows" if x is not None else f"{len(rows):,} random rows of typical size"
    outputs = f", and the others' outputs differ by at most {error:.2g}" if error else ""
    return (
        f"Rounding to {words.digits} significant digits can make these rules differ from the tree: of {which}, "
        f"{np.count_nonzero(~same):,} reach another leaf{outputs}."
    )
