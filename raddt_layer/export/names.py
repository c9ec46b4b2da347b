"""What kind of tree it is, and what its features, outputs, classes and actions are called in any export."""

import re

from ..frozen.output_map import option_groups
from ..frozen.tree import FrozenTree

_OUTPUT_PREFIXES: dict[str | None, str] = {"log_softmax": "class ", "argmax": "action"}


def printable(text: str) -> str:
    """The text on one line, with control characters as escapes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def quoted_level(level: str, in_set: bool, is_real: bool = False) -> str:
    """In quotes if it could be read as something else: as several members of a set, or as part of `is not`.

    `is_real` says that the level is a value of a raw column, which must not pass for a gap or for the pool.
    """
    ambiguous = r"""^$|^\s|\s$|^not\b|^["']""" + (r"""|[,{}"'\]…]""" if in_set else "")
    if is_real:
        ambiguous += r"|^\(*other\)*$|(^|\bor )\(*missing\)*$"
    if not re.search(ambiguous, level):
        return level
    return '"' + re.sub(r'(["\\])', r"\\\1", level) + '"'


def level_text(value: object) -> str:
    """A category of a raw column."""
    return quoted_level(printable(str(value)), in_set=True, is_real=True)


def kind_of(tree: FrozenTree) -> str | None:
    """The kind of its output map."""
    return None if tree.output_map is None else tree.output_map.kind


def is_linear(tree: FrozenTree, leaves: int | slice = slice(None)) -> bool:
    """Whether this leaf, or by default any, depends on the row."""
    return tree.leaf_weight is not None and bool(tree.leaf_weight[leaves].any())


def feature_names(tree: FrozenTree) -> list[str]:
    if tree.feature_names is None:
        return [f"x{feature}" for feature in range(tree.n_features)]
    return [printable(name) for name in tree.feature_names]


def output_names(tree: FrozenTree) -> list[str]:
    given = tree.output_names
    if given is None and kind_of(tree) in ("log_softmax", "sigmoid"):  # these have one output per class
        given = tree.class_names
    if given is not None:
        return [printable(name) for name in given]
    prefix = _OUTPUT_PREFIXES.get(kind_of(tree), "y")
    if tree.n_outputs == 1:
        return [prefix]
    return [f"{prefix}{output}" for output in range(tree.n_outputs)]


def choice_names(tree: FrozenTree) -> list[list[str]] | None:
    """For a tree that picks classes or actions, the names of the options of each choice; else None.

    A classifier makes one choice, and a discrete policy one for each group of its output map.
    """
    if kind_of(tree) == "log_softmax":
        return [[printable(name) for name in tree.class_names or output_names(tree)]]
    if tree.output_map is None or not tree.output_map.groups:
        return None
    groups = option_groups(tree.output_map)
    if tree.class_names is None:
        return [[str(option) for option in options] for _, options in groups]
    return [[printable(name) for name in tree.class_names[values]] for values, _ in groups]
