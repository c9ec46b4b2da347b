"""`to_python`: the rules, in Python's syntax."""

import keyword
import pprint
from fractions import Fraction

import numpy as np

from ... import topology
from ...frozen.regions import open_box
from ...frozen.tree import FrozenTree, check_frozen, leaf_outputs
from ..input_stage import Category
from ..names import kind_of
from ..text.classes import is_constant
from ..text.wording import MAX_DIGITS, Plane, Wording, comment, share_text, variable
from . import frame
from .frame import INDENT, TABLE, clipped, listing, literal

_MAX_INDENTS = 40  # Python allows 100. Below this level the smaller side comes first, and `elif` takes the other.
_MAX_TERMS = 500  # of one sum, since Python's compiler takes a recursive step for each
_TYPED_DIGITS = 6  # weights with no more were written by a person, whose rows may lie exactly on the split


def to_python(frozen: FrozenTree, *, name: str = "predict", digits: int | None = None) -> str:
    """The source of one plain function, with the conditions that the rules print. `from_python` reads it back.

    It needs nothing but Python, and for some output maps `math`. It takes an argument for each feature, but only one
    for all the levels of a category, or one for each raw column if the tree has `columns`. There a gap is None or NaN.
    A name that is no identifier gets one that is like it. The function returns what `predict` gives, as a number or a
    tuple, but an action by its name if it has one. The table `TREE` after it holds what the code does not show.
    It raises a ValueError for a number that is not finite, and for a value that is none of an argument's options.

    The function of a `masked` tree takes a last argument `mask`, which is true for each allowed option. It returns the
    best of those, and raises a ValueError if there is none.

    Args:
        frozen: the tree.
        name: of the function.
        digits: significant digits, as in `to_rules`. By default there are all, and the function takes the tree's side
            of a split wherever a row is farther from it than float64 rounds.

    >>> tree = FrozenTree.from_arrays([[1, -2]], [3], [[10], [20]], feature_names=["a", "b"])
    >>> print(to_python(tree), end="")
    def predict(a, b):
        if not all(abs(number) < float("inf") for number in [a, b]):
            raise ValueError("a, b must be finite")
        if b - 0.5*a >= -1.5:
            return 10
        else:
            return 20
    """
    if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name) or name in frame.USED_WORDS:
        raise ValueError(f"name must be a Python identifier that the text does not use otherwise, got {name!r}")
    words = _PythonWording(_without_clip_of_levels(check_frozen(frozen)), digits)
    tree = words.tree
    lines = [line for argument in words.arguments for line in frame.encoding_lines(argument)]
    if words.helper is not None and tree.output_map is not None:
        lines += [*frame.helper_lines(tree.output_map, tree.class_names, bool(tree.masked)), ""]
    lines += frame.guard_lines(words.arguments)
    clip = open_box(tree.n_features) if tree.input_clip is None else tree.input_clip
    for argument in words.arguments:
        value = clipped(argument.name, *clip[:, argument.features[0]])
        lines += [f"{argument.name} = {value}"] * (value != argument.name)
    lines += _branches(words)

    parameters = [
        f"{argument.name}: [{listing(argument.options)}]" if argument.options and not argument.column else argument.name
        for argument in words.arguments
    ]
    parameters += ["mask=None"] * bool(tree.masked)
    function = "\n".join([f"def {name}({', '.join(parameters)}):", *((INDENT + line).rstrip() for line in lines)])
    imports = "" if words.helper in (None, frame.HELPERS["argmax"]) else "import math"
    return "\n\n\n".join(filter(None, [imports, function, _table(tree, words.arguments)])) + "\n"


def _without_clip_of_levels(tree: FrozenTree) -> FrozenTree:
    """A clipped level is one of two numbers, which the weights and the constants can take up."""
    if tree.input_clip is None or tree.feature_levels is None:
        return tree
    is_level = np.array([level is not None for level in tree.feature_levels])
    off, on = np.where(is_level, np.clip([[0], [1]], *tree.input_clip), [[0], [1]])
    return tree.replace(
        split_weight=tree.split_weight * (on - off),
        split_threshold=tree.split_threshold - tree.split_weight @ off,
        leaf_weight=None if tree.leaf_weight is None else tree.leaf_weight * (on - off),
        leaf_bias=tree.leaf_bias if tree.leaf_weight is None else tree.leaf_bias + tree.leaf_weight @ off,
        leaf_share=tree.leaf_share,
        input_clip=np.where(is_level, open_box(tree.n_features), tree.input_clip),
    )


def _table(tree: FrozenTree, arguments: list[frame.Argument]) -> str:
    """The parts of the tree's document that neither the signature nor the branches show."""
    document = tree.to_dict()
    shown = frame.named_by_signature({argument.name: argument.options for argument in arguments})
    parts = {key: document[key] for key in frame.INPUT_PARTS + frame.OUTPUT_PARTS if key in document}
    for key, value in shown.items():
        if tree.columns is not None or getattr(tree, key) == value:
            parts.pop(key, None)
    if not parts:
        return ""
    entries = pprint.pformat(parts, width=110, compact=True, sort_dicts=False)
    return (
        f"# What from_python needs beside the code. The function does not read it.\n{TABLE} = {{\n {entries[1:-1]},\n}}"
    )


def _branches(words: "_PythonWording") -> list[str]:
    tree = words.tree
    n_splits = len(tree.left)
    n_leaves_below = topology.sum_up(tree.children, np.ones(tree.n_leaves))
    lines: list[str] = []

    def write(node: int, level: int) -> None:
        indent = INDENT * level
        start = "if"
        while node < n_splits:
            sides = tree.children[node]
            right = words.gap_goes_right(node) or False  # the side with "or missing" comes first
            if level >= _MAX_INDENTS:
                right = n_leaves_below[sides[1]] < n_leaves_below[sides[0]]
            lines.append(f"{indent}{start} {words.test(node, bool(right))}:")
            write(sides[int(right)], level + 1)
            node, start = sides[1 - int(right)], "elif"
        if start == "elif":
            lines.append(f"{indent}else:")
            indent += INDENT
        lines.extend(indent + line for line in words.returning(node - n_splits))

    write(0, 0)
    return lines


class _PythonWording(Wording):
    """
    Attributes:
        arguments: of the function.
        helper: the name of the inner function for the output map, if a leaf needs it.
    """

    def __init__(self, tree: FrozenTree, digits: int | None) -> None:
        super().__init__(tree, MAX_DIGITS if digits is None else digits)
        self.arguments = frame.arguments_of(tree)
        self._argument_of = {feature: argument for argument in self.arguments for feature in argument.features}
        mapping = tree.output_map
        self._shows_scores = kind_of(tree) == "log_softmax" or bool(tree.masked)
        has_formulas = tree.leaf_weight is not None and tree.leaf_weight.any()
        self.helper = None
        if mapping is not None and (mapping.kind != "clip" or mapping.rounded) and (has_formulas or self._shows_scores):
            self.helper = frame.HELPERS[mapping.kind]

    def factor(self, category: Category | None, features: np.ndarray) -> list[str]:
        if category is None:
            return [variable(self._argument_of[features[0]].name, self.origin[features[0]])]
        return [self._argument_of[features[0]].gap or f"({self._is_among(features, True)})"]

    def _is_among(self, features: np.ndarray, yes: bool) -> str:
        """The test of whether one of these levels of a column is 1; or, unless `yes`, of whether none is."""
        if len(features) == 0:
            return str(not yes)
        argument = self._argument_of[features[0]]
        if argument.options is None:
            return f"{'' if yes else 'not '}{argument.gap}"
        options = [argument.options[argument.features.index(feature)] for feature in features]
        if len(options) == 1:
            return f"{argument.name} {'==' if yes else '!='} {literal(options[0])}"
        return f"{argument.name} {'in' if yes else 'not in'} {{{listing(options)}}}"

    def _sum(self, weight: np.ndarray, constant: float = 0.0) -> str:
        pieces = self.formula(weight, constant)
        if len(pieces) <= _MAX_TERMS:
            return " ".join(pieces)
        return " + ".join(f"({' '.join(pieces[i : i + _MAX_TERMS])})" for i in range(0, len(pieces), _MAX_TERMS))

    def gap_goes_right(self, split: int) -> bool | None:
        """As in a `Condition`."""
        measure = self.splits.tested_measure(split)
        return None if measure is None else self.splits.gap_goes_right(measure, split)

    def test(self, split: int, right: bool) -> str:
        """What holds for the rows that take this side."""
        weight, threshold = self.splits.weight[split], self.splits.threshold[split]
        if self.splits.tested_category(split) is not None:
            return self._is_among(np.flatnonzero(weight), (threshold < 0) != right)
        gap_goes_right = self.gap_goes_right(split)
        if gap_goes_right not in (None, right):
            return f"not ({self.test(split, not right)})"
        plane = self.plane(split)
        comparison = [["<=", ">"], [">=", "<"]][int(plane.swapped)][right]
        measure = self.splits.tested_measure(split)
        if measure is None and np.count_nonzero(weight) != 1:
            plane = self._with_its_ties(split, plane)
            return f"{self._sum(plane.weight)} {comparison} {self.number(float(plane.threshold))}"
        feature = int(np.abs(weight).argmax()) if measure is None else measure.value
        argument = self._argument_of[feature]
        limit = threshold / weight[feature]
        if measure is not None and measure.column.kind == "flag" and 0 < limit < 1:
            text = argument.name if comparison[0] == ">" else f"not {argument.name}"
        else:
            limit_text = self.number(limit) if self.digits == MAX_DIGITS else self.feature_value(feature, limit)
            text = f"{argument.name} {comparison} {limit_text}"
        return text if gap_goes_right is None else f"{text} or {argument.gap}"

    def _with_its_ties(self, split: int, plane: Plane) -> Plane:
        """`3*a + b <= 7` keeps its scale, since with rounded thirds some of the rows on it would change sides."""
        sign = -1 if plane.swapped else 1
        weight = sign * self.splits.weight[split]
        if any(float(f"{value:.{_TYPED_DIGITS}g}") != value for value in weight):
            return plane
        own = Plane(weight, sign * self.splits.threshold[split] - weight @ self.origin, plane.swapped)
        divisor = Fraction(weight[plane.weight == 1].max(initial=0))
        pairs = zip([*plane.weight, plane.threshold], [*own.weight, own.threshold], strict=True)
        return plane if all(Fraction(float(part)) * divisor == Fraction(float(whole)) for part, whole in pairs) else own

    def returning(self, leaf: int) -> list[str]:
        """The lines of a leaf."""
        tree, mapping = self.tree, self.tree.output_map
        share = share_text(tree, len(tree.left) + leaf)
        outcome = []
        if is_constant(tree, leaf):
            prediction = leaf_outputs(tree, tree.leaf_bias[[leaf]], np.array([leaf]))[0]
            outcome = self.outcome(prediction)
            if not self._shows_scores:
                texts = [self.number(value) for value in prediction]
                if mapping is not None and mapping.groups:
                    picks = (prediction - np.array(mapping.offsets)).astype(int)
                    options = frame.action_options(mapping, tree.class_names)
                    texts = [literal(own[pick]) for own, pick in zip(options, picks, strict=True)]
                return [f"return {', '.join(texts)}{comment(share)}"]
        texts = [self._value(leaf, index) for index in range(len(self.values))]
        call = self.helper or ""
        if kind_of(tree) in ("sigmoid", "exp"):  # these take one value at a time
            texts, call = [f"{call}({text})" for text in texts], ""
        if len(texts) == 1:
            return [f"return {f'{call}({texts[0]})' if call else texts[0]}{comment(share)}"]
        values = [f"{INDENT}{text},{comment(name)}" for text, name in zip(texts, self.values, strict=True)]
        return [f"return {call}({comment(*outcome, share)}", *values, ")"]

    def _value(self, leaf: int, index: int) -> str:
        tree, mapping = self.tree, self.tree.output_map
        bounds = np.array([-np.inf, np.inf]) if tree.leaf_bounds is None else tree.leaf_bounds[:, leaf, index]
        if self.helper is None and mapping is not None and mapping.low and mapping.high:
            bounds = bounds.clip(mapping.low[index], mapping.high[index])
        if tree.leaf_weight is None or not tree.leaf_weight[leaf, index].any():
            return self.number(tree.leaf_bias[leaf, index].clip(*bounds))
        return clipped(self._sum(*self.linear_value(leaf, index)), *bounds)
