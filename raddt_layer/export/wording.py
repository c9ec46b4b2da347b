"""Splits and leaves as text, for rules, explanations and plots.

A formula is a list of *pieces*, such as `["2*a", "- b", "+ 1"]`. Spaces join them, and a plot may wrap between them.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .. import checks
from ..frozen.tree import FrozenTree, binary_features, check_frozen, leaf_outputs
from .names import choice_names, feature_names, output_names, printable

_FAR_FROM_ZERO = 30  # spreads. Such a feature is printed relative to a round value, or its digits would say nothing.
_MAX_DIGITS = 17  # enough to tell any two float64 apart
_MAX_PROBABILITY_DIGITS = 3
_MAX_ROUNDED_TO_HALVES = 1e15  # a little above this, float64 holds no halves


class Plane(NamedTuple):
    """Splits as they are printed, before rounding: `weight @ (x - origin) <= threshold`.

    Each is divided by the weight of its largest term. If that was negative, the sides are `swapped`.
    """

    weight: np.ndarray
    threshold: np.ndarray
    swapped: np.ndarray


class Condition(NamedTuple):
    """A split as text: the pieces of its sum, and what follows them for its left and for its right child."""

    pieces: list[str]
    left: str
    right: str


class Wording:
    """Writes a tree's splits and leaves with so many significant digits, largest terms first.

    A term's size is its weight times the feature's spread.

    Attributes:
        features, outputs: their names, with units.
        choices: as from `choice_names`.
        values: the names of a leaf's values.
        levels: (column, level) for each feature that stands for a level of a categorical column.
        is_binary: (features,) which hold just 0 and 1.
        scale: (features,) the spreads.
        origin: (features,) the round value from which a feature far from zero is counted; else 0.
        variables: each feature as it stands in a formula, such as `(year - 2020)`.
    """

    def __init__(
        self, tree: FrozenTree, digits: int, units: Mapping[str, str] | None = None, max_terms: int | None = None
    ) -> None:
        self.tree = check_frozen(tree)
        self.digits = checks.integer("digits", digits, 1, _MAX_DIGITS)
        self.max_terms = None if max_terms is None else checks.integer("max_terms", max_terms, 1)

        features = feature_names(tree)
        outputs = output_names(tree)
        suffixes = _unit_suffixes(units, features + outputs)
        self.features = [name + suffixes.get(name, "") for name in features]
        self.outputs = [name + suffixes.get(name, "") for name in outputs]
        self.choices = choice_names(tree)
        self.values = _value_names(self.outputs, self.choices)

        self.levels: dict[int, tuple[str, str]] = {}
        for feature, pair in enumerate(tree.feature_levels or ()):
            if pair is not None:
                self.levels[feature] = (printable(pair[0]), printable(pair[1]) + suffixes.get(features[feature], ""))
        self.is_binary = binary_features(tree)
        self.is_binary[list(self.levels)] = True

        self.scale = np.ones(tree.n_features) if tree.feature_scale is None else tree.feature_scale
        self.origin = _origins(tree.feature_center, self.scale)
        self.variables = list(map(_variable, self.features, self.origin.tolist()))

    def rounded(self, value: float) -> float:
        """To the significant digits, but at least to a half: 2023.5 as 2020 would pass for an exact year."""
        value = float(value) + 0.0  # turns -0.0 into 0.0
        if 10 ** (self.digits - 1) <= abs(value) < _MAX_ROUNDED_TO_HALVES:
            return round(2 * value) / 2
        return float(f"{value:.{self.digits}g}")

    def number(self, value: float) -> str:
        return repr(self.rounded(value)).removesuffix(".0")

    def feature_value(self, feature: int | np.integer, value: float) -> str:
        """A value of the feature itself. Its digits count from the feature's origin."""
        origin = self.origin[feature]
        return f"{origin + self.rounded(value - origin):.15g}" if origin else self.number(value)

    def interval(self, low: float, high: float) -> str:
        return f"{self.number(low)} to {self.number(high)}"

    def formula(self, weight: np.ndarray, constant: float = 0.0) -> list[str]:
        """The pieces of `weight @ (x - origin) + constant`."""
        by_size = np.argsort(-np.abs(weight * self.scale), kind="stable")
        used = by_size[: np.count_nonzero(weight)].tolist()
        shown = used[: self.max_terms]
        pieces = []
        for feature in shown:
            factor = self.number(abs(weight[feature]))
            term = self.variables[feature] if factor == "1" else f"{factor}*{self.variables[feature]}"
            pieces.append(f"{_sign(weight[feature])} {term}")
        if len(used) > len(shown):
            pieces.append(f"+ ({len(used) - len(shown)} more)")
        if constant or not pieces:
            pieces.append(f"{_sign(constant)} {self.number(abs(constant))}")
        sign, first = pieces[0].split(" ", 1)
        pieces[0] = first if sign == "+" else f"-{first}"
        return pieces

    def plane(self, split: int | slice = slice(None)) -> Plane:
        """Of one split, or by default of all, with a leading axis of splits."""
        weight = self.tree.split_weight[split]
        largest = np.abs(weight * self.scale).argmax(axis=-1)
        divisor = np.take_along_axis(weight, largest[..., None], axis=-1)[..., 0]
        divisor = np.where(divisor == 0, 1, divisor)
        threshold = self.tree.split_threshold[split] - weight @ self.origin
        return Plane(weight / divisor[..., None], threshold / divisor, swapped=divisor < 0)

    def condition(self, split: int) -> Condition:
        plane = self.plane(split)
        threshold = float(plane.threshold)
        if np.count_nonzero(plane.weight) == 1:
            feature = int(plane.weight.argmax())
            if self.is_binary[feature] and 0 < threshold < 1:
                return self._yes_or_no(feature, yes_goes_left=bool(plane.swapped))
            pieces = [_bracketed(self.features[feature])]
            limit = self.feature_value(feature, threshold + self.origin[feature])
        else:
            pieces = self.formula(plane.weight)
            limit = self.number(threshold)
        if plane.swapped:
            return Condition(pieces, f">= {limit}", f"< {limit}")
        return Condition(pieces, f"<= {limit}", f"> {limit}")

    def _yes_or_no(self, feature: int, yes_goes_left: bool) -> Condition:
        if feature in self.levels:
            name, level = self.levels[feature]
            yes = f"is {level}"
            no = f"is not {level}"
        else:
            name = self.features[feature]
            yes = "is true"
            no = "is false"
        pieces = [_bracketed(name)]
        return Condition(pieces, yes, no) if yes_goes_left else Condition(pieces, no, yes)

    def leaf(self, leaf: int, with_bounds: bool) -> list[list[str]]:
        """A leaf's statements, each in pieces: its outcome if it is constant, and else a formula for each value."""
        tree = self.tree
        if tree.leaf_weight is None or not tree.leaf_weight[leaf].any():
            prediction = leaf_outputs(tree, tree.leaf_bias[[leaf]], np.array([leaf]))[0]
            return [[statement] for statement in self.outcome(prediction)]
        statements = []
        for index, name in enumerate(self.values):
            weight = tree.leaf_weight[leaf, index]
            pieces = self.formula(weight, float(tree.leaf_bias[leaf, index] + weight @ self.origin))
            pieces[0] = f"{name} = {pieces[0]}"
            if with_bounds and tree.leaf_bounds is not None:
                low, high = tree.leaf_bounds[:, leaf, index]
                if np.isfinite(low) or np.isfinite(high):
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


def share_text(tree: FrozenTree, node: int) -> str:
    """The node's share of the training rows; empty if the tree does not know it."""
    if tree.node_share is None:
        return ""
    percent = 100 * tree.node_share[node]
    return f"{percent:.0f}% of rows" if percent >= 9.5 else f"{percent:.2g}% of rows"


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


def _variable(name: str, origin: float) -> str:
    if origin == 0:
        return _bracketed(name)
    return f"({_bracketed(name)} {_sign(-origin)} {abs(origin):.15g})"


def _bracketed(name: str) -> str:
    """In brackets if it could be read as part of the formula, as `zone=city` or `2020` could."""
    return f"[{name}]" if re.search(r"^[\d.]|^$|[=<>+*-]", name) else name


def _sign(value: float) -> str:
    return "-" if value < 0 else "+"
