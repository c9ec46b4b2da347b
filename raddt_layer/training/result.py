"""What `fit_tree` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..frozen.tree import FrozenTree
from ..trees.leaf_fits import LeafFits
from .data.problem import RowSource
from .data.splits import Splits
from .data.table import Table


@dataclass(frozen=True)
class Candidate:
    """A whole tree that a fit considered. Losses are mean squared error or cross-entropy, in the target's units.

    Attributes:
        start: the number of the start that it comes from. Start 0 is the greedy one.
        alpha: α of the stage that it ends; NaN if it does not end a stage of gradient descent.
        soft_loss: the expected loss at that α, over the stage's last pass through the rows; NaN likewise.
        exact_loss: the loss of the hard tree, with leaves fitted to it.
        step: "start" before any training, "anneal" after a stage, "search" after a step of the structure search,
            "prune" after the cut to `max_leaf_nodes`.
    """

    start: int
    alpha: float
    soft_loss: float
    exact_loss: float
    step: str


@dataclass(frozen=True)
class FitResult:
    """A fitted tree, and how the fit went.

    Attributes:
        tree: the best tree.
        loss: its mean squared error or cross-entropy on the training rows.
        history: every candidate, in order. With `regularize`, their losses are on the rows that the teacher labelled
            as well as the real ones.
    """

    tree: FrozenTree
    loss: float
    history: tuple[Candidate, ...] = field(repr=False)


def make_result(
    table: Table,
    real: RowSource,
    fitted: RowSource,
    splits: Splits,
    leaves: LeafFits,
    columns: np.ndarray | slice,
    history: Sequence[Candidate],
    regularize: bool,
) -> FitResult:
    """In the user's units. `fitted` are the rows that the tree was fitted to, and `real` the user's."""
    bounded = regularize and leaves.weight is not None and not table.classify
    bounds = fitted.leaf_bounds(splits) if bounded else None
    mass, errors = real.leaf_scores(splits, leaves, bounds)
    pairs = zip((errors / mass.sum()).tolist(), table.y_scale.tolist(), strict=False)
    candidates = (
        replace(c, soft_loss=table.scaled_back(c.soft_loss), exact_loss=table.scaled_back(c.exact_loss))
        for c in history
    )
    loss = sum(error * scale * scale for error, scale in pairs) / len(errors)
    return FitResult(table.freeze(splits, leaves, bounds, columns, mass), loss, tuple(candidates))
