"""Why a row gets its prediction."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import topology
from ..frozen.tree import FrozenTree, clipped_rows
from .row_cells import Cell, cells_of, cells_with_weight
from .samples import sample_rows
from .wording import Wording, share_text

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


def explain(frozen: FrozenTree, row: Any, *, digits: int = 4) -> Explanation:
    """The path of one `row`, how far it lies from each split, and each feature's part in a linear leaf's value.

    Args:
        frozen: the tree.
        row: its features. For a tree with `columns`, it may be raw: a pandas Series, a dict, or a frame of one row.
        digits: the significant digits of the text.
    """
    words = Wording(frozen, digits)
    given = _one_row(frozen, row)
    leaf = int(frozen.leaf_index(given))
    if leaf < 0:
        raise ValueError(f"row must not overflow a split's sum, got {given}")
    x = clipped_rows(frozen, given)[0]
    prediction = frozen.predict(given)
    path = _path(words, x, leaf)

    center = np.zeros(frozen.n_features) if frozen.feature_center is None else frozen.feature_center
    n_values = frozen.leaf_bias.shape[1]
    weight = np.zeros((n_values, frozen.n_features)) if frozen.leaf_weight is None else frozen.leaf_weight[leaf]
    base = frozen.leaf_bias[leaf] + weight @ center
    contributions = weight * (x - center)

    lines = [_headline(words, prediction, leaf)]
    cells = cells_of(words, row, x, words.features)
    lines += [_step_line(words, step, cells) for step in path]
    for feature in np.flatnonzero(given != x):
        lines.append(f"{words.features[feature]} was clipped from {given[feature]:g} to {x[feature]:g}")
    where = "at 0" if frozen.feature_center is None else "for the average row"
    terms = cells_of(words, row, x, np.where(words.origin != 0, words.features, words.variables).tolist())
    for value in np.flatnonzero(weight.any(axis=1)):
        lines.append(f"{words.values[value]} is {words.number(base[value])} {where}, and then")
        lines += _contribution_lines(words, cells_with_weight(terms, weight[value]), contributions[value])
        if frozen.leaf_bounds is not None:
            low, high = frozen.leaf_bounds[:, leaf, value]
            if not low <= base[value] + contributions[value].sum() <= high:
                lines.append(f"  and is kept within {words.interval(low, high)}")
    return Explanation(prediction, leaf, path, base, contributions, "\n".join(lines))


def _one_row(tree: FrozenTree, row: Any) -> np.ndarray:
    if hasattr(row, "to_frame") and tree.columns is None:  # a pandas row: as a table, it has its labels checked
        row = row.to_frame().T
    elif row is None:  # must be refused, but `sample_rows` would make up rows
        row = np.nan
    rows = sample_rows(tree, row)
    if len(rows) != 1:
        raise ValueError(f"row must be one row of {tree.n_features} features, got {len(rows)} rows")
    return rows[0]


def _path(words: Wording, x: np.ndarray, leaf: int) -> tuple[Step, ...]:
    """The steps from the root. They are found by climbing from the leaf, so they agree with `leaf_index` on a tie."""
    tree = words.tree
    parents = topology.parents(tree.children)
    steps = []
    node = len(tree.left) + leaf
    while node != 0:
        split = int(parents[node])
        steps.append(_step(words, x, split, went_right=bool(tree.right[split] == node)))
        node = split
    return tuple(reversed(steps))


def _step(words: Wording, x: np.ndarray, split: int, went_right: bool) -> Step:
    weight = words.tree.split_weight[split]
    margin = float(weight @ x - words.tree.split_threshold[split])
    norm = float(np.linalg.norm(weight * words.scale))
    distance = abs(margin) / norm if norm else np.inf
    return Step(split, went_right, margin, distance, words.condition(split).text(went_right))


def _headline(words: Wording, prediction: np.ndarray, leaf: int) -> str:
    n_splits = len(words.tree.left)
    share = share_text(words.tree, n_splits + leaf)
    parts = words.outcome(prediction)
    parts.append(f"from leaf {leaf} ({share})" if share else f"from leaf {leaf}")
    if n_splits:
        parts.append("because")
    return ", ".join(parts)


def _step_line(words: Wording, step: Step, cells: list[Cell]) -> str:
    used = cells_with_weight(cells, words.tree.split_weight[step.split])
    notes = [cell.text for cell in used] if len(used) <= _MAX_VALUES_SHOWN else []
    is_of_a_gap = len(used) == 1 and used[0].is_gap
    if is_of_a_gap and step.condition.endswith(" missing"):  # which says it all
        return f"  {step.condition}"
    if words.tested_category(step.split) is None and not is_of_a_gap:  # these are so or not, and never nearly so
        unit = "" if words.tree.feature_scale is None else " sd"
        notes.append(f"{step.distance:.2g}{unit} from the split")
    return f"  {step.condition}  # {', '.join(notes)}"


def _contribution_lines(words: Wording, cells: list[Cell], contributions: np.ndarray) -> list[str]:
    """One line for each of the `cells`, the largest sum of `contributions` (features,) first."""
    width = words.digits + 6  # room for a sign, a point and an exponent such as e-05
    amounts = [contributions[cell.features].sum() for cell in cells]
    return [
        f"  {amounts[index]:+{width}.{words.digits}g}  for {cells[index].text}"
        for index in np.argsort(-np.abs(amounts), kind="stable")
    ]
