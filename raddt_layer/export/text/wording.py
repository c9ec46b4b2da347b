"""Splits and leaves as text, for rules, explanations and plots.

A formula is a list of *pieces*, such as `["2*a", "- b", "+ 1"]`. Spaces join them, and a plot may wrap between them.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ... import checks
from ...frozen.regions import open_box
from ...frozen.tree import FrozenTree, binary_features, check_frozen, leaf_outputs
from ..input_stage import Category, Measure, categories_of, columns_with_features, measures_of
from ..names import choice_names, feature_names, kind_of, output_names, printable, quoted_level
from .classes import is_constant
from .shortest import ShortestSplits, shortest_sum

_FAR_FROM_ZERO = 30  # spreads. Such a feature is printed relative to a round value, or its digits would say nothing.
MAX_DIGITS = 17  # enough to tell any two float64 apart
_MEMBERS_PER_TERM = 10  # where the terms of a sum are limited, a set shows so many members for each
_MAX_PROBABILITY_DIGITS = 3
_NEVER_LARGEST = 1e-100  # shrinks the mark of a gap, so that a split is in the units of a value if it has one
_MAX_ROUNDED_TO_HALVES = 1e15  # a little above this, float64 holds no halves


class Plane(NamedTuple):
    """Splits as they are printed, before rounding: `weight @ (x - origin) <= threshold`.

    Each is divided by the weight of its largest term. If that was negative, the sides are `swapped`.
    """

    weight: np.ndarray
    threshold: np.ndarray
    swapped: np.ndarray


class Condition(NamedTuple):
    """A split as text: the pieces of its sum, the comparison for each child, and the pieces of its limit or set.

    `gap_goes_right` is None unless the text is to say where a gap goes.
    """

    pieces: list[str]
    left: str
    right: str
    limit: list[str]
    gap_goes_right: bool | None = None

    def ending(self, right: bool) -> list[str]:
        """The pieces after the comparison."""
        return [*self.limit, "or missing"] if self.gap_goes_right == right else self.limit

    def text(self, right: bool) -> str:
        return " ".join([*self.pieces, self.right if right else self.left, *self.ending(right)])


class Wording:
    """Writes a tree's splits and leaves with so many significant digits, largest terms first.

    A term's size is its weight times the feature's spread.

    Attributes:
        features, outputs: their names, with units.
        choices: as from `choice_names`.
        values: the names of a leaf's values.
        has_log_odds: whether the first of two classes has the value 0 in every linear leaf, and so needs no formula.
        categories: the categorical columns.
        measures: the raw columns that become one number.
        levels: the name of each feature that stands for a level of one.
        is_binary: (features,) which hold just 0 and 1.
        box: (2, features) low and high of the rows that can occur; infinite where the tree does not say.
        scale: (features,) the spreads.
        origin: (features,) the round value from which a feature far from zero is counted; else 0.
        variables: each feature as it stands in a formula, such as `(year - 2020)`.
        splits: the splits in the form in which they are written.
    """

    def __init__(
        self, tree: FrozenTree, digits: int, units: Mapping[str, str] | None = None, max_terms: int | None = None
    ) -> None:
        self.tree = check_frozen(tree)
        self.digits = checks.integer("digits", digits, 1, MAX_DIGITS)
        self.max_terms = None if max_terms is None else checks.integer("max_terms", max_terms, 1)

        features = feature_names(tree)
        outputs = output_names(tree)
        suffixes = _unit_suffixes(units, features + outputs)
        self.features = [name + suffixes.get(name, "") for name in features]
        self.outputs = [name + suffixes.get(name, "") for name in outputs]
        self.choices = choice_names(tree)
        self.values = _value_names(self.outputs, self.choices)
        self.has_log_odds = _has_log_odds(tree)
        if self.has_log_odds:
            self.values[1] = self.values[1].replace("score", "log_odds", 1)
        if kind_of(tree) == "exp":
            self.values = [f"log({name})" for name in self.outputs]

        self.categories = categories_of(tree)
        self.levels: dict[int, str] = {}
        for feature, pair in enumerate(tree.feature_levels or ()):
            if pair is not None:
                self.levels[feature] = printable(pair[1]) + suffixes.get(features[feature], "")
        self.is_binary = binary_features(tree)
        self.is_binary[list(self.levels)] = True
        self.measures = measures_of(tree)
        for measure in self.measures:
            if measure.n_values is not None:
                self.is_binary[measure.value] = measure.column.kind == "flag"
        self._real_levels: set[int] = set()  # features that stand for a value of a raw column
        self._gaps: dict[int, str] = {}  # features that mark the gaps of a raw column, and its name
        for column, own in columns_with_features(tree):
            n_before_gap = len(column.categories) if column.kind == "category" else 1
            self._real_levels.update(own[:n_before_gap])
            if column.marks_gaps:
                self._gaps[own[n_before_gap]] = printable(column.name)

        box = open_box(tree.n_features) if tree.feature_bounds is None else tree.feature_bounds
        self.box = checks.numbers_in("feature_bounds", box, missing=np.inf)  # a bound such as 1e30 is none
        self.box[:, list(self.levels)] = [[0], [1]]
        for measure in self.measures:
            if measure.n_values is not None:
                self.box[:, measure.value] = 0, measure.n_values - 1

        self.scale = np.ones(tree.n_features) if tree.feature_scale is None else tree.feature_scale
        self.splits = ShortestSplits(tree, self.scale)
        self.origin = _origins(tree.feature_center, self.scale)
        self.origin[list(self.levels)] = 0
        self.origin[[measure.value for measure in self.measures if measure.n_values is not None]] = 0
        self.variables = list(map(variable, self.features, self.origin.tolist()))
        for feature, name in self._gaps.items():
            self.variables[feature] = f"[{_bracketed(name)} is {self.levels[feature]}]"

    def rounded(self, value: float) -> float:
        """To the significant digits, but at least to a half: 2023.5 as 2020 would pass for an exact year."""
        value = float(value) + 0.0  # turns -0.0 into 0.0
        if self._goes_to_halves(value):
            return round(2 * value) / 2
        return float(f"{value:.{self.digits}g}")

    def _goes_to_halves(self, value: float) -> bool:
        return bool(10 ** (self.digits - 1) <= abs(value) < _MAX_ROUNDED_TO_HALVES)

    def number(self, value: float) -> str:
        return repr(self.rounded(value)).removesuffix(".0")

    def feature_value(self, feature: int | np.integer, value: float) -> str:
        """A value of the feature itself. Its digits count from the feature's origin."""
        origin = self.origin[feature]
        return f"{origin + self.rounded(value - origin):.15g}" if origin else self.number(value)

    def cell_value(self, feature: int, value: float) -> str:
        """A value of the data. It goes to a tenth where a threshold goes to a half: 184.6 as 184.5 would be false."""
        if self._goes_to_halves(value - self.origin[feature]):
            return repr(round(float(value), 1)).removesuffix(".0")
        return self.feature_value(feature, value)

    def interval(self, low: float, high: float) -> str:
        return f"{self.number(low)} to {self.number(high)}"

    def columns(self, features: np.ndarray) -> list[Category | int]:
        """These features in their order, with all the levels of a category as that one category."""
        category_of = {feature: found for found in self.categories for feature in found.features.tolist()}
        by_key = {category_of[f].name if f in category_of else f: category_of.get(f, f) for f in features.tolist()}
        return list(by_key.values())

    def formula(self, weight: np.ndarray, constant: float = 0.0) -> list[str]:
        """The pieces of `weight @ (x - origin) + constant`."""
        used = self._terms(weight)
        shown = used[: self.max_terms]
        pieces = []
        for category, features in shown:
            first, *others = self.factor(category, features)
            size = self.number(abs(weight[features[0]]))
            pieces += [f"{_sign(weight[features[0]])} {first if size == '1' else f'{size}*{first}'}", *others]
        if len(used) > len(shown):
            pieces.append(f"+ ({len(used) - len(shown)} more)")
        if constant or not pieces:
            pieces.append(f"{_sign(constant)} {self.number(abs(constant))}")
        sign, first = pieces[0].split(" ", 1)
        pieces[0] = first if sign == "+" else f"-{first}"
        return pieces

    def factor(self, category: Category | None, features: np.ndarray) -> list[str]:
        """The pieces of what a term's weight multiplies: a feature, or these levels of a category."""
        members = [] if category is None else self._set(features)
        if category is not None and (len(features) > 1 or '"' in members[0]):  # only a set quotes its levels
            return [f"[{_bracketed(category.name)} in", *members[:-1], f"{members[-1]}]"]
        return [self.variables[features[0]]]

    def _terms(self, weight: np.ndarray) -> list[tuple[Category | None, np.ndarray]]:
        """The features of each term, the largest first. Levels of a column whose weights print alike are one term."""
        terms: list[tuple[Category | None, np.ndarray]] = [
            (None, np.array([feature])) for feature in np.flatnonzero(weight) if feature not in self.levels
        ]
        for category in self.categories:
            printed = np.array([self.rounded(value) for value in weight[category.features]])
            terms += [(category, category.features[printed == value]) for value in np.unique(printed) if value]
        sizes = np.abs(weight * self.scale)
        return sorted(terms, key=lambda term: (-sizes[term[1]].max(), term[1][0]))

    def level(self, feature: int, in_set: bool) -> str:
        return quoted_level(self.levels[feature], in_set, is_real=feature in self._real_levels)

    def _set(self, features: np.ndarray) -> list[str]:
        """The pieces of `{a, b, c}`."""
        shown = features if self.max_terms is None else features[: _MEMBERS_PER_TERM * self.max_terms]
        members = [self.level(feature, in_set=True) for feature in shown.tolist()]
        if len(shown) < len(features):
            members.append(f"… {len(features) - len(shown)} more")
        pieces = [f"{member}," for member in members[:-1]] + [f"{''.join(members[-1:])}}}"]
        pieces[0] = f"{{{pieces[0]}"
        return pieces

    def plane(self, split: int | slice = slice(None)) -> Plane:
        """Of one split, or by default of all, with a leading axis of splits."""
        weight = self.splits.weight[split]
        sizes = np.abs(weight * self.scale)
        sizes[..., [found.gap for found in self.measures if found.gap is not None]] *= _NEVER_LARGEST
        largest = sizes.argmax(axis=-1)
        divisor = np.take_along_axis(weight, largest[..., None], axis=-1)[..., 0]
        divisor = np.where(divisor == 0, 1, divisor)
        threshold = self.splits.threshold[split] - weight @ self.origin
        return Plane(weight / divisor[..., None], threshold / divisor, swapped=divisor < 0)

    def condition(self, split: int) -> Condition:
        category = self.splits.tested_category(split)
        if category is not None:
            listed = np.flatnonzero(self.splits.weight[split])
            return self._membership(category, listed, yes_goes_left=self.splits.threshold[split] < 0)
        plane = self.plane(split)
        measure = self.splits.tested_measure(split)
        if measure is not None:
            return self._test_of_measure(measure, split, plane)
        if np.count_nonzero(plane.weight) == 1:
            return self._test_of_feature(int(plane.weight.argmax()), plane)
        return _comparison(self.formula(plane.weight), self.number(float(plane.threshold)), plane)

    def _test_of_feature(self, feature: int, plane: Plane) -> Condition:
        threshold = float(plane.threshold)
        pieces = [_bracketed(self.features[feature])]
        if self.is_binary[feature] and 0 < threshold < 1:
            return _yes_or_no(pieces, "is true", "is false", [], yes_goes_left=bool(plane.swapped))
        return _comparison(pieces, self.feature_value(feature, threshold + self.origin[feature]), plane)

    def _test_of_measure(self, measure: Measure, split: int, plane: Plane) -> Condition:
        condition = self._test_of_feature(measure.value, plane)
        if measure.column.kind == "ordered":
            last_on_the_left = measure.word_for(
                np.ceil(plane.threshold) if plane.swapped else np.floor(plane.threshold)
            )
            if last_on_the_left is not None:
                condition = _comparison([_bracketed(printable(measure.column.name))], last_on_the_left, plane)
        return condition._replace(gap_goes_right=self.splits.gap_goes_right(measure, split))

    def gaps_in_sum(self, split: int) -> list[str]:
        """For a plot: what a gap counts as in the terms shown of a split's sum, for columns that often have one."""
        marked = [measure for measure in self.measures if measure.gap is not None]
        if not marked or self.splits.tested_measure(split) is not None:
            return []
        shown = {features[0] for _, features in self._terms(self.plane(split).weight)[: self.max_terms]}
        return [
            f"(missing {printable(measure.column.name)} counts as {measure.fill_text(self.cell_value)})"
            for measure in marked
            if measure.value in shown and self.splits.gap_can_reach(measure, split)
        ]

    def _membership(self, category: Category, listed: np.ndarray, yes_goes_left: bool) -> Condition:
        pieces = [_bracketed(category.name)]
        if len(listed) == 1:
            return _yes_or_no(pieces, "is", "is not", [self.level(listed[0], in_set=False)], yes_goes_left)
        return _yes_or_no(pieces, "in", "not in", self._set(listed), yes_goes_left)

    def linear_value(self, leaf: int, index: int) -> tuple[np.ndarray, float]:
        """One value of a linear leaf as it is printed, before rounding: `weight @ (x - origin) + constant`."""
        assert self.tree.leaf_weight is not None
        weight, constant = shortest_sum(self.categories, self.tree.leaf_weight[leaf, index])
        return weight, float(constant + self.tree.leaf_bias[leaf, index] + weight @ self.origin)

    def reach(self, leaf: int) -> np.ndarray:
        """(2, values) limits that a linear leaf's formulas pass for no row in `box`, wherever the splits send it."""
        tree = self.tree
        assert tree.leaf_weight is not None
        ends = self.box if tree.input_clip is None else self.box.clip(*tree.input_clip)
        weight = tree.leaf_weight[leaf]
        terms = weight * np.where(weight == 0, 0, ends[:, None])
        return tree.leaf_bias[leaf] + np.sort(terms, axis=0).sum(axis=2)

    def leaf(self, leaf: int, with_bounds: bool) -> list[list[str]]:
        """A leaf's statements, each in pieces: its outcome if it is constant, and else a formula for each value."""
        tree = self.tree
        if is_constant(tree, leaf):
            prediction = leaf_outputs(tree, tree.leaf_bias[[leaf]], np.array([leaf]))[0]
            return [[statement] for statement in self.outcome(prediction)]
        statements = []
        for index, name in enumerate(self.values):
            if index == 0 and self.has_log_odds:
                continue
            pieces = self.formula(*self.linear_value(leaf, index))
            pieces[0] = f"{name} = {pieces[0]}"
            if with_bounds and tree.leaf_bounds is not None:
                low, high = tree.leaf_bounds[:, leaf, index]
                least, most = self.reach(leaf)[:, index]
                if least < low or most > high:
                    pieces.append(f"(kept within {self.interval(low, high)})")
            statements.append(pieces)
        return statements

    def outcome(self, prediction: np.ndarray) -> list[str]:
        """A row of `predict`, as statements."""
        output_map = self.tree.output_map
        if self.choices is None or output_map is None:
            values = zip(self.outputs, prediction.tolist(), strict=True)
            return [f"{name} = {self.number(value)}" for name, value in values]
        if output_map.kind == "log_softmax":
            name = self.choices[0][prediction.argmax()]
            if name[:1].isdigit():  # a bare number would pass for a predicted value
                name = f"class {name}"
            probability = np.exp(prediction.max())
            return [f"{name} (probability {probability:.{min(self.digits, _MAX_PROBABILITY_DIGITS)}g})"]
        picks = zip(self.outputs, self.choices, prediction - np.array(output_map.offsets), strict=True)
        return [f"{name} = {options[int(pick)]}" for name, options, pick in picks]


def _has_log_odds(tree: FrozenTree) -> bool:
    """Whether the leaves are linear for two classes, with 0 for the first. The second's value is then its log-odds."""
    if kind_of(tree) != "log_softmax" or tree.leaf_weight is None or tree.n_outputs != 2:
        return False
    return not (tree.leaf_bias[:, 0].any() or tree.leaf_weight[:, 0].any())


def share_text(tree: FrozenTree, node: int) -> str:
    """The node's share of the training rows; empty if the tree does not know it."""
    if tree.node_share is None:
        return ""
    percent = 100 * tree.node_share[node]
    return f"{percent:.0f}% of rows" if percent >= 9.5 else f"{percent:.2g}% of rows"


def comment(*remarks: str) -> str:
    return f"  # {'; '.join(filter(None, remarks))}" if any(remarks) else ""


def _comparison(pieces: list[str], limit: str, plane: Plane) -> Condition:
    return Condition(pieces, ">=", "<", [limit]) if plane.swapped else Condition(pieces, "<=", ">", [limit])


def _yes_or_no(pieces: list[str], yes: str, no: str, limit: list[str], yes_goes_left: bool) -> Condition:
    return Condition(pieces, yes, no, limit) if yes_goes_left else Condition(pieces, no, yes, limit)


def _unit_suffixes(units: Mapping[str, str] | None, names: list[str]) -> dict[str, str]:
    """The text that follows each name that has a unit."""
    if units is None:
        return {}
    if not isinstance(units, Mapping):
        raise ValueError(f"units must be a dict from names of features and outputs to units, got {units!r}")
    suffixes = {printable(str(name)): f" [{printable(str(unit))}]" for name, unit in units.items()}
    unknown = suffixes.keys() - set(names)
    if unknown:
        raise ValueError(f"units must have keys from {names}, got {min(unknown)!r}")
    return suffixes


def _value_names(outputs: list[str], choices: list[list[str]] | None) -> list[str]:
    """A leaf's values are the outputs, unless the tree makes choices: then each is an option's score."""
    if choices is None:
        return outputs
    if len(choices) == 1:
        return [f"score({option})" for option in choices[0]]
    return [f"score({output}={option})" for output, options in zip(outputs, choices, strict=True) for option in options]


def _origins(center: np.ndarray | None, scale: np.ndarray) -> np.ndarray:
    """For a feature far from zero, its centre, rounded at the next power of ten above its spread."""
    origin = np.zeros(len(scale))
    if center is not None:
        for feature in np.flatnonzero(np.abs(center) > _FAR_FROM_ZERO * scale):
            power = int(np.floor(np.log10(scale[feature]))) + 1
            origin[feature] = round(float(center[feature]), -power)
    return origin


def variable(name: str, origin: float) -> str:
    if origin == 0:
        return _bracketed(name)
    return f"({_bracketed(name)} {_sign(-origin)} {abs(origin):.15g})"


def _bracketed(name: str) -> str:
    """In brackets if it could be read as part of the formula, as `zone=city` or `2020` could."""
    return f"[{name}]" if re.search(r"^[\d.]|^$|[=<>+*-]", name) else name


def _sign(value: float) -> str:
    return "-" if value < 0 else "+"
