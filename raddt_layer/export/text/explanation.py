"""Why a row gets its prediction."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ... import topology
from ...frozen.cells import as_objects
from ...frozen.columns import raw_cells
from ...frozen.tree import FrozenTree, clipped_rows
from ..input_stage import Category, columns_with_features
from ..names import level_text, printable
from ..samples import sample_rows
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


class _Cell(NamedTuple):
    """What the row holds in one column, in words."""

    features: np.ndarray  # those that its column fills
    text: str  # such as `age = 30` or `age is missing`
    is_gap: bool = False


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
    cells = _cells(words, row, x, words.features)
    lines += [_step_line(words, step, cells) for step in path]
    for feature in np.flatnonzero(given != x):
        lines.append(f"{words.features[feature]} was clipped from {given[feature]:g} to {x[feature]:g}")
    where = "at 0" if frozen.feature_center is None else "for the average row"
    terms = _cells(words, row, x, np.where(words.origin != 0, words.features, words.variables).tolist())
    for value in np.flatnonzero(weight.any(axis=1)):
        lines.append(f"{words.values[value]} is {words.number(base[value])} {where}, and then")
        lines += _contribution_lines(words, _with_weight(terms, weight[value]), contributions[value])
        if frozen.leaf_bounds is not None:
            low, high = frozen.leaf_bounds[:, leaf, value]
            if not low <= base[value] + contributions[value].sum() <= high:
                lines.append(f"  and is kept within {words.interval(low, high)}")
    return Explanation(prediction, leaf, path, base, contributions, "\n".join(lines))


def path_notes(words: Wording, row: Any, rows: np.ndarray | None) -> tuple[int, dict[int, list[str]]]:
    """For a plot: the row's leaf, and what `explain` notes at each split on its path.

    Distances are in the standard deviations of `rows` (rows, features), if there are several.
    """
    tree = words.tree
    explanation = explain(tree, row)
    cells = _cells(words, row, clipped_rows(tree, _one_row(tree, row))[0], words.features)
    scale = tree.feature_scale if rows is None or len(rows) == 1 else clipped_rows(tree, rows).std(axis=0)
    return explanation.leaf, {step.split: _step_notes(words, step, cells, scale) for step in explanation.path}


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
    distance = _distance(margin, weight * words.scale)
    return Step(split, went_right, margin, distance, words.condition(split).text(went_right))


def _distance(margin: float, scaled_weight: np.ndarray) -> float:
    norm = float(np.linalg.norm(scaled_weight))
    return abs(margin) / norm if norm else np.inf


def _headline(words: Wording, prediction: np.ndarray, leaf: int) -> str:
    n_splits = len(words.tree.left)
    share = share_text(words.tree, n_splits + leaf)
    parts = words.outcome(prediction)
    parts.append(f"from leaf {leaf} ({share})" if share else f"from leaf {leaf}")
    if n_splits:
        parts.append("because")
    return ", ".join(parts)


def _step_line(words: Wording, step: Step, cells: list[_Cell]) -> str:
    notes = _step_notes(words, step, cells, words.tree.feature_scale)
    return f"  {step.condition}  # {', '.join(notes)}" if notes else f"  {step.condition}"


def _step_notes(words: Wording, step: Step, cells: list[_Cell], scale: np.ndarray | None) -> list[str]:
    """The row's values in the split's columns, and its distance in the standard deviations `scale`, if known."""
    weight = words.tree.split_weight[step.split]
    used = _with_weight(cells, weight)
    notes = [cell.text for cell in used] if len(used) <= _MAX_VALUES_SHOWN else []
    is_of_a_gap = len(used) == 1 and used[0].is_gap
    if is_of_a_gap and step.condition.endswith(" missing"):  # which says it all
        return []
    if words.splits.tested_category(step.split) is None and not is_of_a_gap:  # these are so or not, and never nearly so
        distance, unit = (step.distance, "") if scale is None else (_distance(step.margin, weight * scale), " sd")
        notes.append(f"{distance:.2g}{unit} from the split")
    return notes


def _contribution_lines(words: Wording, cells: list[_Cell], contributions: np.ndarray) -> list[str]:
    """One line for each of the `cells`, the largest sum of `contributions` (features,) first."""
    width = words.digits + 6  # room for a sign, a point and an exponent such as e-05
    amounts = [contributions[cell.features].sum() for cell in cells]
    return [
        f"  {amounts[index]:+{width}.{words.digits}g}  for {cells[index].text}"
        for index in np.argsort(-np.abs(amounts), kind="stable")
    ]


def _with_weight(cells: list[_Cell], weight: np.ndarray) -> list[_Cell]:
    return [cell for cell in cells if weight[cell.features].any()]


def _cells(words: Wording, row: Any, x: np.ndarray, names: list[str]) -> list[_Cell]:
    """One for each column. `x` (features,) is what the splits see of the `row`, and `names` are its features'."""
    if words.tree.columns is not None:
        return _raw_cells(words, row, x, names)
    cells = []
    for column in words.columns(np.arange(len(x))):
        features = column.features if isinstance(column, Category) else np.array([column])
        cells.append(_Cell(features, _cell_text(words, column, x, names)))
    return cells


def _cell_text(words: Wording, column: Category | int, x: np.ndarray, names: list[str]) -> str:
    """What the features `x` hold in this column."""
    if not isinstance(column, Category):
        return f"{names[column]} = {words.cell_value(column, x[column])}"
    own = column.features[x[column.features] != 0]
    if len(own) == 0:
        return f"{column.name} has none of the known levels"
    if len(own) == 1 and x[own[0]] == 1:
        return f"{column.name} = {words.level(own[0], in_set=True)}"
    return ", ".join(_cell_text(words, feature, x, names) for feature in own.tolist())


def _raw_cells(words: Wording, row: Any, x: np.ndarray, names: list[str]) -> list[_Cell]:
    """Of a tree with an input stage. If the `row` is raw, it also shows gaps that are not marked, and pooled values."""
    assert words.tree.columns is not None
    raw = raw_cells(words.tree.columns, row)
    measures = {measure.value: measure for measure in words.measures}
    categories = {category.features[0]: category for category in words.categories}
    cells = []
    for index, (column, features) in enumerate(columns_with_features(words.tree)):
        name = printable(column.name)
        given = "" if raw is None else as_objects(name, raw[index], allow_times=True)[0]
        measure = measures.get(features[0])
        is_gap = given is None or (measure is not None and measure.gap is not None and x[measure.gap] == 1)
        if column.kind == "ordered" and raw is not None and given is not None:
            is_gap = column.codes([given])[0] == len(column.categories)
        if is_gap:
            text = f"{name} is missing"
            if measure is not None:
                text += f" and counts as {measure.fill_text(words.cell_value)}"
        elif measure is not None:
            word = measure.word_for(x[measure.value])
            text = _cell_text(words, measure.value, x, names) if word is None else f"{name} = {word}"
        elif raw is None:
            text = _cell_text(words, categories[features[0]], x, names)
        else:
            text = f"{name} = {level_text(given)}"
        cells.append(_Cell(np.array(features), text, bool(is_gap)))
    return cells
