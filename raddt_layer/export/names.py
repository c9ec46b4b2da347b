"""What a tree's features, outputs, classes and actions are called in any export."""

from ..frozen.tree import FrozenTree

_OUTPUT_PREFIXES: dict[str | None, str] = {"log_softmax": "class ", "argmax": "action"}


def printable(text: str) -> str:
    """The text on one line, with control characters as escapes."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def kind_of(tree: FrozenTree) -> str | None:
    """The kind of its output map."""
    return None if tree.output_map is None else tree.output_map.kind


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
    if tree.output_map is None or not (tree.output_map.groups and tree.output_map.offsets):
        return None
    choices = []
    start = 0
    for size, offset in zip(tree.output_map.groups, tree.output_map.offsets, strict=True):
        if tree.class_names is None:
            choices.append([str(offset + option) for option in range(size)])
        else:
            choices.append([printable(name) for name in tree.class_names[start : start + size]])
        start += size
    return choices
