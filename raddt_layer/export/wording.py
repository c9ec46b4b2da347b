"""Splits and leaves as text, for rules, explanations and plots."""

import re
from collections.abc import Mapping

import numpy as np

from .. import checks
from ..frozen.tree import FrozenTree, binary_features, check_frozen, has_drift_clip, leaf_outputs

_FAR_FROM_ZERO = 30  # spreads. Such a feature is printed relative to a round value, or its digits would say nothing.


def printable(text: str) -> str:
    """The text on one line, with control characters as escapes."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _as_variable(name: str) -> str:
    """In brackets if it could be read as part of the formula, as `zone=city` or `2020` could."""
    return f"[{name}]" if re.search(r"^[\d.]|^$|[=<>+*-]", name) else name


def feature_names(tree: FrozenTree) -> list[str]:
    return [printable(name) for name in tree.feature_names or (f"x{j}" for j in range(tree.n_features))]


def output_names(tree: FrozenTree) -> list[str]:
    names = tree.output_names or (tree.class_names if kind_of(tree) in ("log_softmax", "sigmoid") else None)
    prefix = {"log_softmax": "class ", "argmax": "action"}.get(kind_of(tree) or "", "y")
    return [
        printable(n) for n in names or (f"{prefix}{k if tree.n_outputs > 1 else ''}" for k in range(tree.n_outputs))
    ]


def kind_of(tree: FrozenTree) -> str | None:
    return None if tree.output_map is None else tree.output_map.kind


def choice_names(tree: FrozenTree) -> list[list[str]] | None:
    """For a tree that picks classes or actions: the names of the options, in each group."""
    if kind_of(tree) == "log_softmax":
        return [[printable(name) for name in tree.class_names or output_names(tree)]]
    if tree.output_map is None or not (tree.output_map.groups and tree.output_map.offsets):
        return None
    groups = zip(tree.output_map.groups, tree.output_map.offsets, strict=True)
    numbers = [[str(offset + k) for k in range(size)] for size, offset in groups]
    given = iter(tree.class_names or ())
    return [[printable(next(given, number)) for number in group] for group in numbers]


def share_text(tree: FrozenTree, node: int) -> str:
    if tree.node_share is None:
        return ""
    percent = 100 * tree.node_share[node]
    return f"{percent:.0f}% of rows" if percent >= 9.5 else f"{percent:.2g}% of rows"


class Wording:
    """Writes a tree's splits and leaves with so many significant digits, largest terms first.

    A term's size is its weight times the feature's spread. Each split is scaled so that its largest term has weight 1.
    """

    def __init__(
        self, tree: FrozenTree, digits: int, units: Mapping[str, str] | None = None, max_terms: int | None = None
    ) -> None:
        self.tree, self.digits = check_frozen(tree), checks.integer("digits", digits, 1, 17)
        self.max_terms = None if max_terms is None else checks.integer("max_terms", max_terms, 1)
        self.features, self.outputs, self.choices = feature_names(tree), output_names(tree), choice_names(tree)
        if units is not None and not isinstance(units, Mapping):
            raise ValueError(f"units must be a dict from names of features and outputs to units, got {units!r}")
        suffix = {printable(str(name)): f" [{printable(str(unit))}]" for name, unit in (units or {}).items()}
        if unknown := suffix.keys() - {*self.features, *self.outputs}:
            raise ValueError(f"units must have keys from {self.features + self.outputs}, got {min(unknown)!r}")
        self.levels = {
            j: (printable(pair[0]), printable(pair[1]) + suffix.get(self.features[j], ""))
            for j, pair in enumerate(tree.feature_levels or ())
            if pair is not None
        }
        self.features, self.outputs = (
            [name + suffix.get(name, "") for name in names] for names in (self.features, self.outputs)
        )
        self.values = self.outputs  # the names of a leaf's values
        if self.choices is not None:
            prefixes = [f"{output}=" for output in self.outputs] if len(self.choices) > 1 else [""]
            self.values = [
                f"score({p}{name})" for p, group in zip(prefixes, self.choices, strict=True) for name in group
            ]

        self.scale = np.ones(tree.n_features) if tree.feature_scale is None else tree.feature_scale
        self.origin, self.variables = np.zeros(tree.n_features), list(map(_as_variable, self.features))
        self.flags = binary_features(tree)
        self.flags[list(self.levels)] = True
        if tree.feature_center is not None:
            for j in np.flatnonzero(np.abs(tree.feature_center) > _FAR_FROM_ZERO * self.scale):
                self.origin[j] = round(float(tree.feature_center[j]), -int(np.floor(np.log10(self.scale[j]))) - 1)
                self.variables[j] = (
                    f"({self.variables[j]} {'-' if self.origin[j] > 0 else '+'} {abs(self.origin[j]):.15g})"
                )

    def number(self, value: float) -> str:
        return repr(self.rounded(value)).removesuffix(".0")

    def rounded(self, value: float) -> float:
        """To the significant digits, but at least to a half: 2023.5 as 2020 would pass for an exact year."""
        value = float(value) + 0.0
        return (
            round(2 * value) / 2 if 10 ** (self.digits - 1) <= abs(value) < 1e15 else float(f"{value:.{self.digits}g}")
        )

    def plane(self, split: int | slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The weights and threshold as they are printed, before rounding, and whether the sides are swapped."""
        weight = self.tree.split_weight[split]
        lead = np.take_along_axis(weight, np.abs(weight * self.scale).argmax(axis=-1)[..., None], axis=-1)[..., 0]
        lead = np.where(lead == 0, 1, lead)
        return weight / lead[..., None], (self.tree.split_threshold[split] - weight @ self.origin) / lead, lead < 0

    def condition(self, split: int) -> tuple[list[str], str, str]:
        """The terms of a split's left-hand side, and the rest of the condition for its left and its right child."""
        weight, threshold, swapped = self.plane(split)
        left, right = (">=", "<") if swapped else ("<=", ">")
        if np.count_nonzero(weight) != 1:
            terms, limit = self.terms(weight, None), self.number(float(threshold))
        elif self.flags[j := int(weight.argmax())] and 0 < threshold < 1:
            name, yes = self.levels.get(j, (self.features[j], "true"))
            no = f"not {yes}" if j in self.levels else "false"
            return [_as_variable(name)], f"is {yes if swapped else no}", f"is {no if swapped else yes}"
        else:
            terms, limit = [_as_variable(self.features[j])], self.reading(j, threshold + self.origin[j])
        return terms, f"{left} {limit}", f"{right} {limit}"

    def reading(self, feature: int | np.integer, value: float) -> str:
        """A value of the feature itself. Its digits count from the feature's origin."""
        origin = self.origin[feature]
        return f"{origin + self.rounded(value - origin):.15g}" if origin else self.number(value)

    def terms(self, weight: np.ndarray, constant: float | None) -> list[str]:
        """Pieces that, joined by spaces, read `weight @ (x - origin) + constant`."""
        order = np.argsort(-np.abs(weight * self.scale), kind="stable")[: np.count_nonzero(weight)].tolist()
        pieces = []
        for j, value in zip(order[: self.max_terms], weight[order].tolist(), strict=False):
            factor = self.number(abs(value))
            pieces.append(f"{'-' if value < 0 else '+'} {'' if factor == '1' else factor + '*'}{self.variables[j]}")
        if len(order) > len(pieces):
            pieces.append(f"+ ({len(order) - len(pieces)} more)")
        if constant or not pieces:
            pieces.append(f"{'-' if (constant or 0) < 0 else '+'} {self.number(abs(constant or 0))}")
        return [pieces[0][2:] if pieces[0][0] == "+" else "-" + pieces[0][2:], *pieces[1:]]

    def leaf(self, leaf: int, bounds: bool = True) -> list[list[str]]:
        """One statement per output, each in pieces."""
        tree = self.tree
        if tree.leaf_weight is None or not tree.leaf_weight[leaf].any():
            return [[text] for text in self.outcome(leaf_outputs(tree, tree.leaf_bias[[leaf]], np.array([leaf]))[0])]
        statements = []
        for k, (name, weight) in enumerate(zip(self.values, tree.leaf_weight[leaf], strict=True)):
            first, *rest = self.terms(weight, float(tree.leaf_bias[leaf, k] + weight @ self.origin))
            statements.append([f"{name} = {first}", *rest])
            if bounds and tree.leaf_bounds is not None and np.isfinite(tree.leaf_bounds[:, leaf, k]).any():
                statements[-1].append(f"(kept within {self.interval(*tree.leaf_bounds[:, leaf, k])})")
        return statements

    def outcome(self, prediction: np.ndarray) -> list[str]:
        """A row of `predict`, as statements."""
        mapping = self.tree.output_map
        if self.choices is None or mapping is None:
            return [
                f"{name} = {self.number(value)}" for name, value in zip(self.outputs, prediction.tolist(), strict=True)
            ]
        if mapping.offsets is None:
            name, probability = self.choices[0][prediction.argmax()], np.exp(prediction.max())
            return [f"{'class ' * name[:1].isdigit()}{name} (probability {probability:.{min(self.digits, 3)}g})"]
        picks = zip(self.outputs, self.choices, prediction - mapping.offsets, strict=True)
        return [f"{name} = {options[int(pick)]}" for name, options, pick in picks]

    def interval(self, low: float, high: float) -> str:
        return f"{self.number(low)} to {self.number(high)}"

    def steps_around(self) -> list[str]:
        """Sentences on what happens before the splits and after a linear leaf."""
        tree, mapping, lines = self.tree, self.tree.output_map, self._clip_sentences()
        if mapping is None or tree.leaf_weight is None:
            return lines
        if mapping.low is None or mapping.high is None:
            after = {
                "log_softmax": "The highest score wins; the probabilities are the softmax of the scores.",
                "argmax": "The action with the highest score wins.",
                "sigmoid": "A formula gives a logit; the output is its sigmoid.",
            }
            return [*lines, after[mapping.kind]]
        for name, low, high in zip(self.outputs, mapping.low, mapping.high, strict=True):
            how = "is kept within" if mapping.kind == "clip" else "goes through tanh, scaled to"
            lines.append(f"The result of a formula for {name} {how} {self.interval(low, high)}.")
        return lines

    def _clip_sentences(self) -> list[str]:
        if (clip := self.tree.input_clip) is None:
            return []
        clipped = np.isfinite(clip).any(axis=0)
        if fenced := has_drift_clip(self.tree):
            clipped &= ~(self.flags & (clip[0] <= 0) & (clip[1] >= 1))  # neither 0 nor 1 is outside
        spans = [
            (self.features[j], " to ".join(self.reading(j, end) for end in clip[:, j])) for j in np.flatnonzero(clipped)
        ]
        if fenced and len(spans) > 1:
            ranges = "; ".join(f"{name} from {span}" for name, span in spans)
            return [f"A value outside its range counts as the nearer end: {ranges}."]
        return [f"A value of {name} outside {span} counts as the nearer end." for name, span in spans]

    def as_printed(self) -> FrozenTree:
        """The tree that the text describes."""
        tree, round_all = self.tree, np.vectorize(self.rounded, otypes=[float])
        weight, threshold, swapped = self.plane(slice(None))
        weight, sign = round_all(weight), np.where(swapped, -1, 1)
        changes = {
            "split_weight": sign[:, None] * weight,
            "split_threshold": sign * (round_all(threshold) + weight @ self.origin),
        }
        if tree.leaf_weight is not None:
            changes["leaf_weight"] = round_all(tree.leaf_weight)
            changes["leaf_bias"] = (
                round_all(tree.leaf_bias + tree.leaf_weight @ self.origin) - changes["leaf_weight"] @ self.origin
            )
        elif tree.output_map is None:
            changes["leaf_bias"] = round_all(tree.leaf_bias)
        if tree.leaf_bounds is not None:
            changes["leaf_bounds"] = round_all(tree.leaf_bounds)
        if tree.input_clip is not None:
            changes["input_clip"] = round_all(tree.input_clip - self.origin) + self.origin
        return tree.replace(**changes)
