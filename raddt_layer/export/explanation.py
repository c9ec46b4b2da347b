"""Why a row gets its prediction."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import topology
from ..frozen.tree import FrozenTree, children_of, clipped_rows
from .samples import sample_rows
from .wording import Wording, share_text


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
    """The path of one `row`, how far it lies from each split, and each feature's part in a linear leaf's value."""
    words = Wording(frozen, digits)
    rows = sample_rows(frozen, row.to_frame().T if hasattr(row, "to_frame") else np.nan if row is None else row)
    if len(rows) != 1:
        raise ValueError(f"row must be one row of {frozen.n_features} features, got {len(rows)} rows")
    x, leaf, prediction = clipped_rows(frozen, rows)[0], int(frozen.leaf_index(rows[0])), frozen.predict(rows[0])
    if leaf < 0:
        raise ValueError(f"row must not overflow a split's sum, got {rows[0]}")
    path: list[Step] = []
    parents, node = topology.parents(children_of(frozen)), len(frozen.left) + leaf
    while (split := int(parents[node])) >= 0:
        right, (terms, *sides) = bool(frozen.right[split] == node), words.condition(split)
        margin = float(frozen.split_weight[split] @ x - frozen.split_threshold[split])
        norm = float(np.linalg.norm(frozen.split_weight[split] * words.scale))
        path.insert(
            0, Step(split, right, margin, abs(margin) / norm if norm else np.inf, " ".join([*terms, sides[right]]))
        )
        node = split

    center = np.zeros(frozen.n_features) if frozen.feature_center is None else frozen.feature_center
    weight = np.zeros((frozen.leaf_bias.shape[1], len(x))) if frozen.leaf_weight is None else frozen.leaf_weight[leaf]
    base, contributions = frozen.leaf_bias[leaf] + weight @ center, weight * (x - center)

    share, unit = share_text(frozen, len(frozen.left) + leaf), "" if frozen.feature_scale is None else " sd"
    source = f"from leaf {leaf}" + (f" ({share})" if share else "") + (", because" if path else "")
    lines = [", ".join([*words.outcome(prediction), source])]
    for step in path:
        used = np.flatnonzero(frozen.split_weight[step.split])
        shown = [] if len(used) > 3 else [f"{words.features[j]} = {words.reading(j, x[j])}" for j in used]
        lines.append(f"  {step.condition}  # {', '.join([*shown, f'{step.distance:.2g}{unit} from the split'])}")
    lines += [f"{words.features[j]} was clipped from {rows[0, j]:g} to {x[j]:g}" for j in np.flatnonzero(rows[0] != x)]
    for k in np.flatnonzero(weight.any(axis=1)):
        where = "at 0" if frozen.feature_center is None else "for the average row"
        lines.append(f"{words.values[k]} is {words.number(base[k])} {where}, and then")
        for j in sorted(np.flatnonzero(weight[k]), key=lambda j: -abs(contributions[k, j])):
            name = words.features[j] if words.origin[j] else words.variables[j]
            lines.append(f"  {contributions[k, j]:+{digits + 6}.{digits}g}  for {name} = {words.reading(j, x[j])}")
        total = base[k] + contributions[k].sum()
        if frozen.leaf_bounds is not None and total != np.clip(total, *(bounds := frozen.leaf_bounds[:, leaf, k])):
            lines.append(f"  and is kept within {words.interval(*bounds)}")
    return Explanation(prediction, leaf, tuple(path), base, contributions, "\n".join(lines))
