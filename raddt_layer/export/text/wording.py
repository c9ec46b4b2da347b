"""Splits and leaves as text, for rules, explanations, plots and Python.

A text is a list of *pieces*, such as `["2*a", "- b", "<= 1"]`. Spaces join them, and a plot may wrap between them.
"""

import re
from collections.abc import Mapping
from functools import cache

import numpy as np

from ... import checks, topology
from ...frozen.regions import bounds_of, clip_of, open_box, span, statistics_of
from ...frozen.tree import FrozenTree, binary_features, check_frozen, constant_outputs
from ..inputs import Input, inputs_of
from ..names import choice_names, feature_names, is_linear, kind_of, output_names, printable, quoted_level
from .shortest import Split, shortest_split, shortest_sum

MAX_DIGITS = 17  # enough to tell any two float64 apart
_FAR_FROM_ZERO = 30  # spreads. Such a feature is printed relative to a round value, or its digits would say nothing.
_MEMBERS_PER_TERM = 10  # where the terms of a sum are limited, a set shows so many members for each
_MAX_PROBABILITY_DIGITS = 3
_MAX_ROUNDED_TO_HALVES = 1e15  # a little above this, float64 holds no halves


class Wording:
    """Writes a tree's splits and leaves with so many significant digits, largest terms first.

    A term's size is its weight times the feature's spread.

    Attributes:
        signs: the comparisons for the left and the right side; and the same for a split whose sides swap.
        features, outputs: their names, with units.
        choices: as from `choice_names`.
        values: the names of a leaf's values.
        has_log_odds: whether the first of two classes has the value 0 in every linear leaf, and so needs no formula.
        inputs, input_of: all of them, and that of each feature.
        levels: the name of each feature that stands for a level.
        is_binary: (features,) which hold just 0 and 1.
        box: (2, features) low and high of the rows that can occur; infinite where the tree does not say.
        scale: (features,) the spreads.
        origin: (features,) the round value from which a feature far from zero is counted; else 0.
    """

    def __init__(
        self, tree: FrozenTree, digits: int, units: Mapping[str, str] | None = None, max_terms: int | None = None
    ) -> None:
        self.signs = (("<=", ">"), (">=", "<"))
        self.tree = check_frozen(tree)
        self.digits = checks.integer("digits", digits, 1, MAX_DIGITS)
        self.max_terms = None if max_terms is None else checks.integer("max_terms", max_terms, 1)

        features, outputs = feature_names(tree), output_names(tree)
        suffixes = _unit_suffixes(units, features + outputs)
        self.features = [name + suffixes.get(name, "") for name in features]
        self.outputs = [name + suffixes.get(name, "") for name in outputs]
        self.choices = choice_names(tree)
        self.has_log_odds = _has_log_odds(tree)
        self.values = self._value_names()

        self.inputs = inputs_of(tree)
        self.input_of = {feature: own for own in self.inputs for feature in own.features}
        pairs = enumerate(tree.feature_levels or ())
        self.levels = {place: printable(pair[1]) + suffixes.get(features[place], "") for place, pair in pairs if pair}
        self._is_0_or_1 = np.isin(np.arange(tree.n_features), list(self.levels))
        self._is_0_or_1[[own.features[0] for own in self.inputs if own.kind == "flag"]] = True
        self.is_binary = binary_features(tree) | self._is_0_or_1
        self.box = bounds_of(tree)
        self.box[:, self._is_0_or_1] = [[0], [1]]
        center, self.scale = statistics_of(tree)
        center = np.where(self._is_0_or_1, 0, center)
        for rank in (own for own in self.inputs if own.kind == "ordered"):
            self.box[:, rank.value] = 0, len(rank.words) - 1
            self.is_binary[rank.value] = center[rank.value] = 0

        self.origin = np.zeros(tree.n_features)
        for feature in np.flatnonzero(np.abs(center) > _FAR_FROM_ZERO * self.scale):
            power = int(np.floor(np.log10(self.scale[feature]))) + 1  # the next above its spread
            self.origin[feature] = round(float(center[feature]), -power)
        self.parents = topology.parents(tree.children)
        self.split = cache(self._split)

    def _value_names(self) -> list[str]:
        """A leaf's values are the outputs, unless the tree makes choices: then each is an option's score."""
        if self.choices is None:
            return [f"log({name})" for name in self.outputs] if kind_of(self.tree) == "exp" else self.outputs
        if len(self.choices) == 1:
            return [f"{'log_odds' if self.has_log_odds else 'score'}({option})" for option in self.choices[0]]
        groups = zip(self.outputs, self.choices, strict=True)
        return [f"score({output}={option})" for output, options in groups for option in options]

    def rounded(self, value: float) -> float:
        """To the significant digits, but at least to a half: 2023.5 as 2020 would pass for an exact year."""
        value = float(value) + 0.0  # turns -0.0 into 0.0
        return round(2 * value) / 2 if self._goes_to_halves(value) else float(f"{value:.{self.digits}g}")

    def _goes_to_halves(self, value: float) -> bool:
        return bool(10 ** (self.digits - 1) <= abs(value) < _MAX_ROUNDED_TO_HALVES)

    def number(self, value: float) -> str:
        return repr(self.rounded(value)).removesuffix(".0")

    def interval(self, low: float, high: float) -> str:
        return f"{self.number(low)} to {self.number(high)}"

    def feature_value(self, feature: int, value: float) -> str:
        """A value of the feature itself. Its digits count from the feature's origin."""
        origin = self.origin[feature]
        return f"{origin + self.rounded(value - origin):.15g}" if origin else self.number(value)

    def cell_value(self, own: Input, value: float) -> str:
        """A value of the data. It goes to a tenth where a threshold goes to a half: 184.6 as 184.5 would be false."""
        if word := own.word_for(value):
            return word
        if self._goes_to_halves(value - self.origin[own.features[0]]):
            return repr(round(float(value), 1)).removesuffix(".0")
        return self.feature_value(own.features[0], value)

    def level(self, feature: int, in_set: bool) -> str:
        own = self.input_of[feature]
        is_real = own.kind == "category" and own.column and feature - own.features[0] < len(own.column.categories)
        return quoted_level(self.levels[feature], in_set, bool(is_real))

    def _set(self, features: list[int]) -> list[str]:
        """The pieces of `{a, b, c}`."""
        shown = features if self.max_terms is None else features[: _MEMBERS_PER_TERM * self.max_terms]
        members = [self.level(feature, in_set=True) for feature in shown]
        if len(shown) < len(features):
            members.append(f"… {len(features) - len(shown)} more")
        pieces = [f"{member}," for member in members[:-1]] + [f"{''.join(members[-1:])}}}"]
        return [f"{{{pieces[0]}", *pieces[1:]]

    def terms(self, weight: np.ndarray) -> list[list[int]]:
        """The features of each term, the largest first. Levels of an input whose weights print alike are one term."""
        terms: dict[object, list[int]] = {}
        for feature in np.flatnonzero(weight).tolist():
            key = (self.input_of[feature].name, self.rounded(weight[feature])) if feature in self.levels else feature
            terms.setdefault(key, []).append(feature)
        sizes = np.abs(weight * self.scale)
        return sorted(terms.values(), key=lambda term: -sizes[term].max())

    def factor(self, term: list[int]) -> list[str]:
        """The pieces of what a term's weight multiplies."""
        first, own = term[0], self.input_of[term[0]]
        name = bracketed(printable(own.name))
        if first in self.levels and (len(term) > 1 or '"' in self.level(first, in_set=True)):  # only a set quotes
            *members, last = self._set(term)
            return [f"[{name} in", *members, f"{last}]"]
        if own.column and own.column.marks_gaps and first == own.features[-1 - own.column.has_pool]:
            return [f"[{name} is {self.levels[first]}]"]
        return [variable(self.features[first], self.origin[first])]

    def formula(self, weight: np.ndarray, constant: float = 0.0) -> list[str]:
        """The pieces of `weight @ (x - origin) + constant`."""
        terms = self.terms(weight)
        pieces = []
        for term in terms[: self.max_terms]:
            first, *others = self.factor(term)
            size = self.number(abs(weight[term[0]]))
            pieces += [f"{_sign(weight[term[0]])} {first if size == '1' else f'{size}*{first}'}", *others]
        if self.max_terms and len(terms) > self.max_terms:
            pieces.append(f"+ ({len(terms) - self.max_terms} more)")
        if constant or not pieces:
            pieces.append(f"{_sign(constant)} {self.number(abs(constant))}")
        sign, first = pieces[0].split(" ", 1)
        return [first if sign == "+" else f"-{first}", *pieces[1:]]

    def _split(self, node: int) -> Split:
        weight, threshold = self.tree.split_weight[node], self.tree.split_threshold[node]
        return shortest_split(self.inputs, weight, threshold, self.scale, clip_of(self.tree))

    def plane(self, split: Split) -> tuple[np.ndarray, float]:
        """The split as it is printed, before rounding: `weight @ (x - origin)` and its limit."""
        return split.weight / split.unit, float((split.threshold - split.weight @ self.origin) / split.unit)

    def condition(self, node: int, right: bool) -> list[str]:
        """The pieces of what holds for the rows that take this side of a split."""
        split = self.split(node)
        weight, limit = self.plane(split)
        is_above = right != (split.unit < 0)
        sign = self.signs[int(split.unit < 0)][right]
        if own := split.levels_of:
            listed = np.flatnonzero(weight).tolist()
            first, *others = [self.level(listed[0], in_set=False)] if len(listed) == 1 else self._set(listed)
            verb = ("is not", "is") if len(listed) == 1 else ("not in", "in")
            return [bracketed(printable(own.name)), f"{verb[is_above]} {first}", *others]
        if not (own := split.value_of):
            return [*self.formula(weight), f"{sign} {self.number(limit)}"]
        feature = own.features[0]
        name, ending = self.features[feature], f"{sign} {self.feature_value(feature, limit + self.origin[feature])}"
        if self.is_binary[feature] and 0 < limit < 1:
            ending = "is true" if is_above else "is false"
        last_on_the_left = own.word_for(np.ceil(limit) if split.unit < 0 else np.floor(limit))
        if own.kind == "ordered" and last_on_the_left:
            name, ending = printable(own.name), f"{sign} {last_on_the_left}"
        return [bracketed(name), ending, *["or missing"] * (self.gap_goes_right(node) == right)]

    def path_to(self, node: int) -> list[tuple[int, bool]]:
        """From the root down, each split above the node, and whether the way goes right there."""
        path = []
        while node != 0:
            split = int(self.parents[node])
            path.append((split, bool(self.tree.right[split] == node)))
            node = split
        return path[::-1]

    def gap_goes_right(self, node: int) -> bool | None:
        """None unless the split tests just one value, whose gaps are marked and can arrive."""
        split = self.split(node)
        own = split.value_of
        return bool(split.weight[own.gap] > 0) if own and self.gap_can_reach(own, node) else None

    def gap_can_reach(self, own: Input, node: int) -> bool:
        """False if the input marks no gaps, or a split above the node sends all rows with one the other way."""
        if own.gap is None:
            return False
        box = np.where(self._is_0_or_1, [[0], [1]], open_box(self.tree.n_features))
        box[:, own.features] = own.fill, 1
        for above, right in self.path_to(node):
            least, most = span(self.split(above).weight[None], box)[:, 0] - self.split(above).threshold
            if most <= 0 if right else least > 0:
                return False
        return True

    def linear_value(self, leaf: int, index: int) -> tuple[np.ndarray, float]:
        """One value of a linear leaf as it is printed, before rounding: `weight @ (x - origin) + constant`."""
        assert self.tree.leaf_weight is not None
        weight, constant = shortest_sum(self.inputs, self.tree.leaf_weight[leaf, index])
        return weight, float(constant + self.tree.leaf_bias[leaf, index] + weight @ self.origin)

    def reach(self, leaf: int) -> np.ndarray:
        """(2, values) limits that a linear leaf's formulas pass for no row in `box`, wherever the splits send it."""
        assert self.tree.leaf_weight is not None
        box = self.box.clip(*clip_of(self.tree))
        return self.tree.leaf_bias[leaf] + span(self.tree.leaf_weight[leaf], box)

    def leaf(self, leaf: int, at_most: int | None = None) -> list[list[str]]:
        """Its statements in pieces: its outcome, or its formulas. Cut to `at_most` so many, they show no bounds."""
        if is_linear(self.tree, leaf):
            indices = [1] if self.has_log_odds else range(len(self.values))
            statements = [self._equation(leaf, index, with_bounds=not at_most) for index in indices]
        else:
            statements = [[statement] for statement in self.outcome(constant_outputs(self.tree)[leaf])]
        if at_most and len(statements) > at_most:
            statements[at_most - 1 :] = [[f"... {len(statements) - at_most + 1} more"]]
        return statements

    def _equation(self, leaf: int, index: int, with_bounds: bool) -> list[str]:
        first, *others = self.formula(*self.linear_value(leaf, index))
        if with_bounds and self.tree.leaf_bounds is not None:
            low, high = self.tree.leaf_bounds[:, leaf, index]
            least, most = self.reach(leaf)[:, index]
            if least < low or most > high:
                others.append(f"(kept within {self.interval(low, high)})")
        return [f"{self.values[index]} = {first}", *others]

    def outcome(self, prediction: np.ndarray) -> list[str]:
        """A row of `predict`, as statements."""
        mapping = self.tree.output_map
        if self.choices is None or mapping is None:
            return [f"{name} = {self.number(value)}" for name, value in zip(self.outputs, prediction, strict=True)]
        if mapping.kind == "log_softmax":
            probability = f"{np.exp(prediction.max()):.{min(self.digits, _MAX_PROBABILITY_DIGITS)}g}"
            return [f"{as_class(self.choices[0][prediction.argmax()])} (probability {probability})"]
        picks = zip(self.outputs, self.choices, prediction - np.array(mapping.offsets), strict=True)
        return [f"{name} = {options[int(pick)]}" for name, options, pick in picks]

    def share(self, node: int) -> str:
        """The node's share of the training rows; empty if the tree does not know it."""
        if self.tree.node_share is None:
            return ""
        percent = 100 * self.tree.node_share[node]
        return f"{percent:.0f}% of rows" if percent >= 9.5 else f"{percent:.2g}% of rows"


def _has_log_odds(tree: FrozenTree) -> bool:
    """Whether the leaves are linear for two classes, with 0 for the first. The second's value is then its log-odds."""
    if kind_of(tree) != "log_softmax" or tree.leaf_weight is None or tree.n_outputs != 2:
        return False
    return not (tree.leaf_bias[:, 0].any() or tree.leaf_weight[:, 0].any())


def _unit_suffixes(units: Mapping[str, str] | None, names: list[str]) -> dict[str, str]:
    """The text that follows each name that has a unit."""
    if not isinstance(units, Mapping | None):
        raise ValueError(f"units must be a dict from names of features and outputs to units, got {units!r}")
    suffixes = {printable(str(name)): f" [{printable(str(unit))}]" for name, unit in (units or {}).items()}
    if unknown := suffixes.keys() - set(names):
        raise ValueError(f"units must have keys from {names}, got {min(unknown)!r}")
    return suffixes


def as_class(name: str) -> str:
    """A bare number would pass for a predicted value."""
    return f"class {name}" if name[:1].isdigit() else name


def comment(*remarks: str) -> str:
    return f"  # {'; '.join(filter(None, remarks))}" if any(remarks) else ""


def variable(name: str, origin: float) -> str:
    """A feature as it stands in a formula, such as `(year - 2020)`."""
    return f"({bracketed(name)} {_sign(-origin)} {abs(origin):.15g})" if origin else bracketed(name)


def bracketed(name: str) -> str:
    """In brackets if it could be read as part of the formula, as `zone=city` or `2020` could."""
    return f"[{name}]" if re.search(r"^[\d.]|^$|[=<>+*-]", name) else name


def _sign(value: float) -> str:
    return "-" if value < 0 else "+"
