"""What `fit_tree` returns."""

from dataclasses import dataclass, field

from ..frozen.tree import FrozenTree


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
