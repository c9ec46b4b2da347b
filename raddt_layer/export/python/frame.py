"""What writer and reader share of the function: its arguments, the lines that encode raw columns, and its helper.

Those lines follow from the table `TREE` at the end of the text. So the reader need not understand them: it writes them
anew, and compares.
"""

import keyword
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...frozen.columns import Column
from ...frozen.output_map import OutputMap, option_groups
from ...frozen.spellings import Value
from ...frozen.tree import FrozenTree
from ..input_stage import categories_of, columns_with_features

INDENT = "    "
TABLE = "TREE"
# The fields of a tree that the table may hold.
INPUT_PARTS = ("feature_names", "feature_levels", "columns", "feature_center", "feature_scale", "feature_bounds")
OUTPUT_PARTS = ("output_names", "class_names", "output_map", "masked")
# By the kind of an output map. A "clip" needs a helper only if it rounds.
HELPERS = {
    "log_softmax": "log_softmax",
    "sigmoid": "sigmoid",
    "exp": "exp",
    "tanh": "squash",
    "clip": "nearest",
    "argmax": "best",
}
USED_WORDS: tuple[str, ...] = (
    "abs",
    "min",
    "max",
    "sum",
    "len",
    "range",
    "tuple",
    "math",
    "mask",
    "ValueError",
    "__debug__",
    TABLE,
)
USED_WORDS += ("all", "float", "repr")  # by the guards


class Argument(NamedTuple):
    """An argument of the function: a number, or a discrete entry with one of `options` for each of its features.

    Attributes:
        name: a Python identifier.
        column: the raw column that it is, if any.
        gap: the name of the variable that marks a number's gaps, if the second of its features does.
        is_closed: whether it must be one of its `options`. Otherwise any other value has none of their features.
    """

    name: str
    features: list[int]
    options: list[Value] | None = None
    column: Column | None = None
    gap: str | None = None
    is_closed: bool = False


def arguments_of(tree: FrozenTree, names: Sequence[str] | None = None) -> list[Argument]:
    """In the order of the features. They get these `names`, if there are as many, and else identifiers of their own."""
    if tree.columns is not None:
        found = [_argument_of(column, list(features)) for column, features in columns_with_features(tree)]
    else:
        levels = tree.feature_levels or [None] * tree.n_features
        labels = tree.feature_names or [f"x{feature}" for feature in range(tree.n_features)]
        found = [Argument(label, [feature]) for feature, label in enumerate(labels) if levels[feature] is None]
        for category in categories_of(tree):
            features = category.features.tolist()
            options = _options([levels[feature][1] for feature in features])
            found.append(Argument(category.name, features, options, is_closed=category.is_complete))
        found.sort(key=lambda argument: argument.features[0])
    if names is None or len(names) != len(found):
        names = _identifiers([argument.name for argument in found])
    gaps = _identifiers([*names, *(f"{name}_missing" for name in names)])[len(names) :]
    return [
        argument._replace(name=name, gap=gap if argument.options is None and len(argument.features) > 1 else None)
        for argument, name, gap in zip(found, names, gaps, strict=True)
    ]


def _argument_of(column: Column, features: list[int]) -> Argument:
    if column.kind != "category":
        return Argument(column.name, features, None, column)
    gap_and_pool = [pair[1] for pair in column.feature_levels[len(column.categories) :] if pair]
    return Argument(column.name, features, [*column.categories, *gap_and_pool], column)


def _options(levels: list[str]) -> list[Value]:
    """Whole numbers are written as such, since that is how an environment gives them."""
    if len(set(levels)) < len(levels):
        return list(range(len(levels)))
    return [int(level) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", level) else level for level in levels]


def _identifiers(texts: list[str]) -> list[str]:
    """Distinct names that Python takes as they are. A text that is one already stays."""

    def is_free(word: str) -> bool:
        is_name = word.isidentifier() and unicodedata.is_normalized("NFKC", word) and not keyword.iskeyword(word)
        return is_name and word not in taken

    taken = {*USED_WORDS, *HELPERS.values()}
    found = {}
    for place in sorted(range(len(texts)), key=lambda place: not is_free(texts[place])):
        word = texts[place]
        if not is_free(word):
            word = "_".join(re.findall("[A-Za-z0-9]+", word))
            word = word if word[:1].isalpha() else f"x{word}"
        while not is_free(word):
            word += "_"
        taken.add(word)
        found[place] = word
    return [found[place] for place in range(len(texts))]


def named_by_signature(options: Mapping[str, Sequence[Any] | None]) -> dict[str, Any]:
    """The `feature_names` and `feature_levels` of a function whose arguments have these options, or none."""
    pairs = [(name, option) for name, own in options.items() for option in own or [None]]
    levels = tuple(None if option is None else (name, str(option)) for name, option in pairs)
    names = tuple(name if option is None else f"{name}={option}" for name, option in pairs)
    return {"feature_names": names, "feature_levels": levels if any(levels) else None}


def literal(value: Any) -> str:
    """In double quotes where a text allows it."""
    text = repr(value)
    return f'"{text[1:-1]}"' if isinstance(value, str) and '"' not in text else text


def listing(values: Sequence[Any]) -> str:
    return ", ".join(map(literal, values))


def encoding_lines(argument: Argument) -> list[str]:
    """They do what `Column.encode` does. A gap is None or NaN."""
    name, column = argument.name, argument.column
    if column is None:
        return []
    is_gap = f"{name} is None or {name} != {name}"
    if argument.options is not None:
        other = literal(argument.options[-1] if column.has_pool else None)
        value = f"{name} if {name} in {{{listing(column.categories)}}} else {other}"
        if column.marks_gaps:
            value = f"{literal(argument.options[len(column.categories)])} if {is_gap} else {value}"
        return [f"{name} = {value}"]
    lines = []
    if column.kind == "ordered":
        ranks = ", ".join(f"{literal(category)}: {rank}" for rank, category in enumerate(column.categories))
        lines.append(f"{name} = {{{ranks}}}.get({name})")
    if argument.gap is not None:
        lines.append(f"{argument.gap} = {is_gap}")
    return [*lines, f"{name} = {column.fill!r} if {argument.gap or is_gap} else {name}"]


def guard_lines(arguments: Sequence[Argument]) -> list[str]:
    """They raise for the encoded arguments that the tree has no answer to."""
    lines = []
    if numbers := ", ".join(argument.name for argument in arguments if argument.options is None):
        lines.append(f'if not all(abs(number) < float("inf") for number in [{numbers}]):')
        lines.append(f'{INDENT}raise ValueError("{numbers} must be finite")')
    for name, _, options, *_ in (argument for argument in arguments if argument.is_closed):
        lines.append(f"if {name} not in [{listing(options or ())}]:")
        lines.append(f"{INDENT}raise ValueError({literal(f'{name} must be one of {options}, got ')} + repr({name}))")
    return lines


def action_options(mapping: OutputMap, class_names: Sequence[str] | None) -> list[list[Any]]:
    """For each output of an "argmax", what the function returns for its options: their names, or else their numbers."""
    found: list[list[Any]] = []
    for values, numbers in option_groups(mapping):
        names = list((class_names or ())[values])
        found.append(names if len(set(names)) == len(numbers) else list(numbers))
    return found


def helper_lines(mapping: OutputMap, class_names: Sequence[str] | None, masked: bool) -> list[str]:
    """The inner function that takes a leaf's values through the output map."""
    if mapping.kind == "log_softmax":
        parameters = "*scores"
        body = [
            "top = max(scores)",
            "norm = math.log(sum(math.exp(score - top) for score in scores))",
            "return tuple(score - top - norm for score in scores)",
        ]
    elif mapping.kind == "argmax":
        parameters = "*scores"
        body = _choosing_lines(mapping, class_names, masked)
    elif mapping.low is None or mapping.high is None:
        parameters = "value"
        sigmoid = "math.exp(min(value, 0)) / (1 + math.exp(-abs(value)))"  # in a form that cannot overflow
        body = [f"return {sigmoid if mapping.kind == 'sigmoid' else 'math.exp(value)'}"]
    else:
        parameters = ", ".join(f"y{index}" for index in range(len(mapping.low)))
        body = []
        for name, low, high in zip(parameters.split(", "), mapping.low, mapping.high, strict=True):
            value = f"{low!r} + (math.tanh({name}) + 1) / 2 * {high - low!r}" if mapping.kind == "tanh" else name
            body.append(f"{name} = {clipped(f'math.floor({value} + 0.5)' if mapping.rounded else value, low, high)}")
        body.append(f"return {parameters}")
    return [f"def {HELPERS[mapping.kind]}({parameters}):", *(INDENT + line for line in body)]


def _choosing_lines(mapping: OutputMap, class_names: Sequence[str] | None, masked: bool) -> list[str]:
    groups = zip(option_groups(mapping), action_options(mapping, class_names), strict=True)
    picks = [f"pick({values.start}, [{listing(options)}])" for (values, _), options in groups]
    allowed = ["allowed = range(len(options))"]
    if masked:
        allowed = [
            f"if mask is not None and len(mask) != {sum(mapping.groups or ())}:",
            f'{INDENT}raise ValueError("mask must have an entry for each of the {sum(mapping.groups or ())} options")',
            "allowed = [k for k in range(len(options)) if mask is None or mask[first + k]]",
            "if not allowed:",
            f'{INDENT}raise ValueError("mask must allow an option")',
        ]
    pick = [*allowed, "return options[max(allowed, key=lambda k: scores[first + k])]"]
    return ["def pick(first, options):", *(INDENT + line for line in pick), f"return {', '.join(picks)}"]


def clipped(text: str, low: float, high: float) -> str:
    """The expression, kept within the bounds that are finite."""
    for function, bound in (("max", low), ("min", high)):
        if abs(bound) != float("inf"):
            text = f"{function}({text}, {repr(float(bound)).removesuffix('.0')})"
    return text
