"""`to_python`: the rules, in Python's syntax."""

import keyword
import pprint
from fractions import Fraction

import numpy as np

from ... import topology
from ...frozen.regions import clip_of
from ...frozen.tree import FrozenTree, check_frozen, constant_outputs
from ..inputs import inputs_of, with_unclipped
from ..names import is_linear, kind_of
from ..text.shortest import Split
from ..text.wording import MAX_DIGITS, Wording, comment, variable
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
    levels = [feature for own in inputs_of(check_frozen(frozen)) for feature in own.levels]
    words = _PythonWording(with_unclipped(frozen, levels), digits)
    tree, arguments = words.tree, words.arguments
    lines = [line for argument in arguments for line in frame.encoding_lines(argument)]
    if words.helper and tree.output_map:
        lines += [*frame.helper_lines(tree.output_map, tree.class_names, tree.masked), ""]
    checked = [own for own in arguments if not own.options or (own.input.is_complete and tree.columns is None)]
    for test, message in frame.guards(checked).items():
        lines += [f"if {test}:", f"{INDENT}raise ValueError({message})"]
    clip = clip_of(tree)
    for argument in arguments:
        value = clipped(argument.name, *clip[:, argument.input.features[0]])
        lines += [f"{argument.name} = {value}"] * (value != argument.name)
    lines += words.branches(0, 0)

    options = {argument.name: None if tree.columns else argument.options for argument in arguments}
    parameters = [f"{own}: [{listing(listed)}]" if listed else own for own, listed in options.items()]
    parameters += ["mask=None"] * bool(tree.masked)
    function = "\n".join([f"def {name}({', '.join(parameters)}):", *((INDENT + line).rstrip() for line in lines)])
    imports = "import math" if words.helper and kind_of(tree) != "argmax" else ""
    return "\n\n\n".join(filter(None, [imports, function, _table(tree, frame.named_by_signature(options))])) + "\n"


def _table(tree: FrozenTree, in_signature: dict[str, object]) -> str:
    """The parts of the tree's document that neither the signature nor the branches show."""
    document = tree.to_dict()
    shown = [key for key, value in in_signature.items() if tree.columns or getattr(tree, key) == value]
    parts = {key: document[key] for key in frame.INPUT_PARTS + frame.OUTPUT_PARTS if key in document.keys() - shown}
    entries = pprint.pformat(parts, width=110, compact=True, sort_dicts=False)[1:-1]
    remark = "# What from_python needs beside the code. The function does not read it."
    return f"{remark}\n{TABLE} = {{\n {entries},\n}}" if parts else ""


class _PythonWording(Wording):
    """The same splits and leaves, in Python's syntax."""

    def __init__(self, tree: FrozenTree, digits: int | None) -> None:
        super().__init__(tree, MAX_DIGITS if digits is None else digits)
        self.arguments = frame.arguments_of(tree)
        self._argument_of = {feature: own for own in self.arguments for feature in own.input.features}
        self._n_leaves = topology.sum_up(tree.children, np.ones(tree.n_leaves))
        self._shows_scores = kind_of(tree) == "log_softmax" or bool(tree.masked)
        self.helper = ""  # the name of the inner function for the output map; empty if no leaf needs it
        mapping = tree.output_map
        if mapping and (mapping.kind != "clip" or mapping.rounded) and (is_linear(tree) or self._shows_scores):
            self.helper = frame.HELPERS[mapping.kind]

    def branches(self, node: int, level: int) -> list[str]:
        """The lines of the subtree at this node, which lies within so many blocks."""
        lines: list[str] = []
        while node < len(self.tree.left):
            sides = self.tree.children[node]
            first = int(self.gap_goes_right(node) or 0)  # the side with "or missing" comes first
            if level >= _MAX_INDENTS:
                first = int(self._n_leaves[sides].argmin())
            lines.append(f"{'elif' if lines else 'if'} {self._test(node, bool(first))}:")
            lines += [INDENT + line for line in self.branches(sides[first], level + 1)]
            node = sides[1 - first]
        leaf = self._returning(node - len(self.tree.left))
        return [*lines, "else:", *(INDENT + line for line in leaf)] if lines else leaf

    def factor(self, term: list[int]) -> list[str]:
        argument = self._argument_of[term[0]]
        if term[0] not in self.levels:
            return [variable(argument.name, self.origin[term[0]])]
        return [argument.gap or f"({self._is_among(term, True)})"]

    def _is_among(self, features: list[int], yes: bool) -> str:
        """The test of whether one of these levels of an input is 1; or, unless `yes`, of whether none is."""
        if not features:
            return str(not yes)
        name, own, options, gap = self._argument_of[features[0]]
        if options is None:
            return f"{'' if yes else 'not '}{gap}"
        listed = listing([options[own.features.index(feature)] for feature in features])
        if len(features) == 1:
            return f"{name} {'==' if yes else '!='} {listed}"
        return f"{name} {'in' if yes else 'not in'} {{{listed}}}"

    def _sum(self, weight: np.ndarray, constant: float = 0.0) -> str:
        pieces = self.formula(weight, constant)
        if len(pieces) <= _MAX_TERMS:
            return " ".join(pieces)
        return " + ".join(f"({' '.join(pieces[i : i + _MAX_TERMS])})" for i in range(0, len(pieces), _MAX_TERMS))

    def _test(self, node: int, right: bool) -> str:
        """What holds for the rows that take this side."""
        split, gap_goes_right = self.split(node), self.gap_goes_right(node)
        is_above = right != (split.unit < 0)
        sign = self.signs[int(split.unit < 0)][right]
        if split.levels_of:
            return self._is_among(np.flatnonzero(split.weight).tolist(), is_above)
        if gap_goes_right not in (None, right):
            return f"not ({self._test(node, not right)})"
        if not split.value_of:
            weight, limit = self._plane_with_its_ties(split)
            return f"{self._sum(weight)} {sign} {self.number(limit)}"
        feature, limit = split.value_of.features[0], split.threshold / split.unit
        name, own, _, gap = self._argument_of[feature]
        shown = self.number(limit) if self.digits == MAX_DIGITS else self.feature_value(feature, limit)
        text = f"{name} {sign} {shown}"
        if own.kind == "flag" and 0 < limit < 1:
            text = name if is_above else f"not {name}"
        return text if gap_goes_right is None else f"{text} or {gap}"

    def _plane_with_its_ties(self, split: Split) -> tuple[np.ndarray, float]:
        """`3*a + b <= 7` keeps its scale, since with rounded thirds some of the rows on it would change sides."""
        divided, whole = self.plane(split), self.plane(split._replace(unit=np.sign(split.unit)))
        if any(float(f"{value:.{_TYPED_DIGITS}g}") != value for value in split.weight):
            return divided
        pairs = zip(np.append(*divided), np.append(*whole), strict=True)
        return divided if all(Fraction(a) * Fraction(abs(split.unit)) == Fraction(b) for a, b in pairs) else whole

    def _returning(self, leaf: int) -> list[str]:
        tree, mapping = self.tree, self.tree.output_map
        share = self.share(len(tree.left) + leaf)
        outputs = constant_outputs(tree)[leaf]
        if not (is_linear(tree, leaf) or self._shows_scores):
            texts = [self.number(value) for value in outputs]
            if mapping and mapping.groups:
                picks = (outputs - np.array(mapping.offsets)).astype(int)
                options = frame.action_options(mapping, tree.class_names)
                texts = [literal(own[pick]) for own, pick in zip(options, picks, strict=True)]
            return [f"return {', '.join(texts)}{comment(share)}"]
        texts, call = [self._value(leaf, index) for index in range(len(self.values))], self.helper
        if call and (len(texts) == 1 or kind_of(tree) in ("sigmoid", "exp")):  # these take one value at a time
            texts, call = [f"{call}({text})" for text in texts], ""
        if len(texts) == 1:
            return [f"return {texts[0]}{comment(share)}"]
        outcome = [] if is_linear(tree, leaf) else self.outcome(outputs)
        values = [f"{INDENT}{text},{comment(name)}" for text, name in zip(texts, self.values, strict=True)]
        return [f"return {call}({comment(*outcome, share)}", *values, ")"]

    def _value(self, leaf: int, index: int) -> str:
        tree, mapping = self.tree, self.tree.output_map
        bounds = np.array([-np.inf, np.inf]) if tree.leaf_bounds is None else tree.leaf_bounds[:, leaf, index]
        if not self.helper and mapping and mapping.low and mapping.high:
            bounds = bounds.clip(mapping.low[index], mapping.high[index])
        if tree.leaf_weight is None or not tree.leaf_weight[leaf, index].any():
            return self.number(tree.leaf_bias[leaf, index].clip(*bounds))
        return clipped(self._sum(*self.linear_value(leaf, index)), *bounds)
