"""What writer and reader share of the function: its arguments, the lines that encode raw columns, and its helper.

Those lines follow from the table `TREE` at the end of the text. So the reader need not understand them: it writes them
anew, and compares.
"""

import keyword
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...frozen.output_map import OutputMap, option_groups
from ...frozen.tree import FrozenTree
from ..inputs import Input, inputs_of

INDENT = "    "
TABLE = "TREE"
# The fields of a tree that the table may hold.
INPUT_PARTS = ("feature_names", "feature_levels", "columns", "feature_center", "feature_scale", "feature_bounds")
OUTPUT_PARTS = ("output_names", "class_names", "output_map", "masked")
# By the kind of an output map. A "clip" needs a helper only if it rounds.
HELPERS = {kind: kind for kind in ("log_softmax", "sigmoid", "exp")}
HELPERS |= {"tanh": "squash", "clip": "nearest", "argmax": "best"}
USED_WORDS = (TABLE, *"abs all float len mask math max min range repr sum tuple ValueError __debug__".split())  # noqa: SIM905


class Argument(NamedTuple):
    """An input as the function takes it."""

    name: str  # a Python identifier
    input: Input
    options: list[Any] | None  # of a category, the value that stands for each of its features
    gap: str | None  # the name of the variable that marks its gaps, if a feature does


def arguments_of(tree: FrozenTree, names: Sequence[str] | None = None) -> list[Argument]:
    """In the order of the features. They get these `names`, one for each, or else identifiers of their own."""
    inputs = inputs_of(tree)
    names = names or _identifiers([own.name for own in inputs])
    gaps = _identifiers([*names, *(f"{name}_missing" for name in names)])[len(names) :]
    return [
        Argument(name, own, _options(tree, own) if own.value is None else None, None if own.gap is None else gap)
        for name, own, gap in zip(names, inputs, gaps, strict=True)
    ]


def _options(tree: FrozenTree, own: Input) -> list[Any]:
    """Whole numbers are written as such, since that is how an environment gives them."""
    pairs: Any = tree.feature_levels
    levels = [pairs[feature][1] for feature in own.features]
    if own.column:
        return [*own.column.categories, *levels[len(own.column.categories) :]]
    if len(set(levels)) < len(levels):
        return list(range(len(levels)))
    return [int(level) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", level) else level for level in levels]


def _identifiers(texts: list[str]) -> list[str]:
    """Distinct names that Python takes as they are. A text that is one already stays."""

    def is_free(word: str) -> bool:
        is_name = word.isidentifier() and unicodedata.is_normalized("NFKC", word) and not keyword.iskeyword(word)
        return is_name and word not in taken

    taken = {*USED_WORDS, *HELPERS.values()}
    words = list(texts)
    for place in sorted(range(len(words)), key=lambda place: not is_free(words[place])):
        if not is_free(words[place]):
            word = "_".join(re.findall("[A-Za-z0-9]+", words[place]))
            words[place] = word if word[:1].isalpha() else f"x{word}"
        while not is_free(words[place]):
            words[place] += "_"
        taken.add(words[place])
    return words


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


def clipped(text: str, low: float, high: float) -> str:
    """The expression, kept within the bounds that are finite."""
    for function, bound in (("max", low), ("min", high)):
        if abs(bound) != float("inf"):
            text = f"{function}({text}, {repr(float(bound)).removesuffix('.0')})"
    return text


def encoding_lines(argument: Argument) -> list[str]:
    """They do what `Column.encode` does. A gap is None or NaN."""
    name, own, options, gap = argument
    if (column := own.column) is None:
        return []
    is_gap = f"{name} is None or {name} != {name}"
    if options:
        other = literal(options[-1] if column.has_pool else None)
        value = f"{name} if {name} in {{{listing(column.categories)}}} else {other}"
        if column.marks_gaps:
            value = f"{literal(options[len(column.categories)])} if {is_gap} else {value}"
        return [f"{name} = {value}"]
    ranks = ", ".join(f"{literal(category)}: {rank}" for rank, category in enumerate(column.categories))
    lines = [f"{name} = {{{ranks}}}.get({name})"] if own.kind == "ordered" else []
    lines += [f"{gap} = {is_gap}"] if gap else []
    return [*lines, f"{name} = {column.fill!r} if {gap or is_gap} else {name}"]


def guards(arguments: Sequence[Argument]) -> dict[str, str]:
    """For encoded arguments that the tree has no answer to: each test of the text, and the message that it raises."""
    found = {}
    if numbers := ", ".join(argument.name for argument in arguments if argument.options is None):
        found[f'not all(abs(number) < float("inf") for number in [{numbers}])'] = f'"{numbers} must be finite"'
    for name, _, options, _ in arguments:
        if options:
            message = literal(f"{name} must be one of {options}, got ")
            found[f"{name} not in [{listing(options)}]"] = f"{message} + repr({name})"
    return found


def action_options(mapping: OutputMap, class_names: Sequence[str] | None) -> list[list[Any]]:
    """For each output of an "argmax", what the function returns for its options: their names, or else their numbers."""
    groups = [(list((class_names or ())[values]), list(numbers)) for values, numbers in option_groups(mapping)]
    return [names if len(set(names)) == len(numbers) else numbers for names, numbers in groups]


def helper_lines(mapping: OutputMap, class_names: Sequence[str] | None, masked: bool | None) -> list[str]:
    """The inner function that takes a leaf's values through the output map."""
    parameters = "*scores"
    if mapping.kind == "log_softmax":
        body = [
            "top = max(scores)",
            "norm = math.log(sum(math.exp(score - top) for score in scores))",
            "return tuple(score - top - norm for score in scores)",
        ]
    elif mapping.groups:
        groups = zip(option_groups(mapping), action_options(mapping, class_names), strict=True)
        picks = [f"pick({values.start}, [{listing(options)}])" for (values, _), options in groups]
        allowed = [
            f"if mask is not None and len(mask) != {sum(mapping.groups)}:",
            f'{INDENT}raise ValueError("mask must have an entry for each of the {sum(mapping.groups)} options")',
            "allowed = [k for k in range(len(options)) if mask is None or mask[first + k]]",
            "if not allowed:",
            f'{INDENT}raise ValueError("mask must allow an option")',
        ]
        pick = allowed if masked else ["allowed = range(len(options))"]
        pick.append("return options[max(allowed, key=lambda k: scores[first + k])]")
        body = ["def pick(first, options):", *(INDENT + line for line in pick), f"return {', '.join(picks)}"]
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
