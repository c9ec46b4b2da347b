"""Why a row gets its prediction."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...frozen.cells import as_objects
from ...frozen.columns import raw_cells
from ...frozen.tree import FrozenTree, clipped_rows
from ..inputs import Input, sample_rows
from ..names import level_text, printable
from .wording import Wording, bracketed

_MAX_VALUES_SHOWN = 3  # a split of more columns is shown without the row's values, which would crowd its line


@dataclass(frozen=True)
class Step:
    """One split on a row's path.

    Attributes:
        split: its node number.
        right: whether the row went right.
        margin: `split_weight @ x - split_threshold`.
        distance: from the row to the split's plane: in units of `feature_scale` if the tree has one, which for a fitted
            tree means standard deviations, and else in the features' own.
        condition: what holds for the row, as text with rounded numbers.
    """

    split: int
    right: bool
    margin: float
    distance: float
    condition: str


@dataclass(frozen=True, eq=False)
class Explanation:
    """Prints as text. `base + contributions.sum(axis=1)` is the leaf's value, before its bounds and the output map.

    Attributes:
        prediction: (outputs,) as from `predict`.
        leaf: as from `leaf_index`.
        path: the steps from the root.
        base: (values,) the leaf's value at `feature_center`, or at 0 if the tree has none.
        contributions: (values, features) each weight times the feature's difference from there; 0 for a constant leaf.
    """

    prediction: np.ndarray
    leaf: int
    path: tuple[Step, ...]
    base: np.ndarray
    contributions: np.ndarray
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


def explain(frozen: FrozenTree, row: Any, *, digits: int = 4, max_terms: int | None = None) -> Explanation:
    """The path of one `row`, how far it lies from each split, and each feature's part in a linear leaf's value.

    Args:
        row: its features. For a tree with `columns`, it may be raw: a pandas Series, a dict, or a frame of one row.
        digits: the significant digits of the text.
        max_terms: the most terms that the text shows of a split or a value, largest first.
    """
    words = Wording(frozen, digits, max_terms=max_terms)
    walk = Walk(words, row)
    leaf, x, given = walk.leaf, walk.x, walk.given
    prediction = frozen.predict(given)
    center = np.zeros(frozen.n_features) if frozen.feature_center is None else frozen.feature_center
    weight = np.zeros((len(words.values), len(x))) if frozen.leaf_weight is None else frozen.leaf_weight[leaf]
    base = frozen.leaf_bias[leaf] + weight @ center
    contributions = weight * (x - center)

    share = words.share(len(frozen.left) + leaf)
    source = f"from leaf {leaf} ({share})" if share else f"from leaf {leaf}"
    lines = [", ".join([*words.outcome(prediction), f"{source}, because" if walk.steps else source])]
    for step in walk.steps:
        notes = walk.notes(step, frozen.feature_scale)
        lines.append(f"  {step.condition}  # {', '.join(notes)}" if notes else f"  {step.condition}")
    for feature in np.flatnonzero(given != x):
        lines.append(f"{words.features[feature]} was clipped from {given[feature]:g} to {x[feature]:g}")
    where = "at 0" if frozen.feature_center is None else "for the average row"
    width = digits + 6  # room for a sign, a point and an exponent such as e-05
    for value in np.flatnonzero(weight.any(axis=1)):
        lines.append(f"{words.values[value]} is {words.number(base[value])} {where}, and then")
        amounts = [(contributions[value, own.features].sum(), own) for own in walk.inputs_in(weight[value])]
        for amount, own in sorted(amounts, key=lambda pair: -abs(pair[0]))[:max_terms]:
            lines.append(f"  {amount:+{width}.{digits}g}  for {walk.cell(own, as_term=True)}")
        if frozen.leaf_bounds is not None:
            low, high = frozen.leaf_bounds[:, leaf, value]
            if not low <= base[value] + contributions[value].sum() <= high:
                lines.append(f"  and is kept within {words.interval(low, high)}")
    return Explanation(prediction, leaf, walk.steps, base, contributions, "\n".join(lines))


class Walk:
    """One row's way through a tree."""

    def __init__(self, words: Wording, row: Any) -> None:
        self._words = words
        tree = words.tree
        if hasattr(row, "to_frame") and tree.columns is None:  # a pandas row: as a table, it has its labels checked
            row = row.to_frame().T
        rows = sample_rows(tree, np.nan if row is None else row)  # for None it would make up rows
        if len(rows) != 1:
            raise ValueError(f"row must be one row of {tree.n_features} features, got {len(rows)} rows")
        self.given, self.x = rows[0], clipped_rows(tree, rows)[0]  # (features,) before and after the input clip
        self.leaf = int(tree.leaf_index(self.given))
        if self.leaf < 0:
            raise ValueError(f"row must not overflow a split's sum, got {self.given}")
        # Found from the leaf, so that they agree with `leaf_index` on a tie.
        self.steps = tuple(self._step(*step) for step in words.path_to(len(tree.left) + self.leaf))
        # A raw row also shows gaps that are not marked, and pooled values.
        raw = zip(words.inputs, (tree.columns and raw_cells(tree.columns, row)) or (), strict=False)
        self._raw = {own.name: as_objects(own.name, cells, allow_times=True)[0] for own, cells in raw}

    def _step(self, split: int, right: bool) -> Step:
        words = self._words
        weight = words.tree.split_weight[split]
        margin = float(weight @ self.x - words.tree.split_threshold[split])
        condition = " ".join(words.condition(split, right))
        return Step(split, right, margin, _distance(margin, weight * words.scale), condition)

    def inputs_in(self, weight: np.ndarray) -> list[Input]:
        return [own for own in self._words.inputs if weight[own.features].any()]

    def notes(self, step: Step, scale: np.ndarray | None) -> list[str]:
        """The row's values in the split's inputs, and its distance in the standard deviations `scale`, if known."""
        weight = self._words.tree.split_weight[step.split]
        used = self.inputs_in(weight)
        notes = list(map(self.cell, used)) if len(used) <= _MAX_VALUES_SHOWN else []
        if len(used) == 1 and self._is_gap(used[0]):
            return [] if step.condition.endswith(" missing") else notes  # which says it all
        if self._words.split(step.split).levels_of:  # that is so or not, and never nearly so
            return notes
        distance, unit = (step.distance, "") if scale is None else (_distance(step.margin, weight * scale), " sd")
        return [*notes, f"{distance:.2g}{unit} from the split"]

    def _is_gap(self, own: Input) -> bool:
        if own.column is None or own.name not in self._raw:
            return own.gap is not None and self.x[own.gap] == 1
        cell = self._raw[own.name]
        return cell is None or (own.kind == "ordered" and own.column.codes([cell])[0] == len(own.words))

    def cell(self, own: Input, as_term: bool = False) -> str:
        """What the row holds in one input, like `age = 30` or `age is missing`; `as_term`, named as in a formula."""
        words, name = self._words, printable(own.name)
        if self._is_gap(own):
            counting = "" if own.value is None else f" and counts as {words.cell_value(own, own.fill)}"
            return f"{name} is missing{counting}"
        if own.value is None and own.name in self._raw:
            return f"{name} = {level_text(self._raw[own.name])}"
        if own.value is not None and (word := own.word_for(self.x[own.value])):
            return f"{name} = {word}"
        held = [own.value] if own.value is not None else [feature for feature in own.levels if self.x[feature]]
        if own.value is None and self.x[held].tolist() == [1]:
            return f"{name} = {words.level(held[0], in_set=True)}"
        shown = bracketed if as_term else str
        texts = [f"{shown(words.features[feature])} = {words.cell_value(own, self.x[feature])}" for feature in held]
        return ", ".join(texts) or f"{name} has none of the known levels"


def _distance(margin: float, scaled_weight: np.ndarray) -> float:
    norm = float(np.linalg.norm(scaled_weight))
    return abs(margin) / norm if norm else np.inf
