"""The maths of RADDT as plain torch functions: the reference that every fast path is tested against.

Split j has the margin z_j = a_j · x - b_j. A row goes left if z_j ≤ 0, else right. Splits are numbered level by level,
and leaves from the left. Without a `shape` the tree is complete: 2**D - 1 splits, of which j has the children 2j + 1
and 2j + 2.

Shapes: `x` (..., features), `split_weight` (splits, features), `split_threshold` (splits,),
`leaf_bias` (leaves, outputs), `leaf_weight` (leaves, outputs, features) or None for constant leaves.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from . import topology

__all__ = [
    "Shape",
    "argmin",
    "blend",
    "expected_loss",
    "leaf_outputs",
    "log_blend",
    "margins",
    "softmin",
    "sum_violations",
    "violations",
]

# With up to so many leaves for each level, one matrix product sums the paths sooner than a few operators a level.
_LEAVES_PER_LEVEL = 32


class Shape:
    """The shape of a binary tree, with the tables by which torch follows it.

    With S splits, the splits are the nodes 0 to S - 1, and leaf t is node S + t. An *edge* leads from a split to a
    child, and edge 2j + 1 is the right one of split j.

    Args:
        children: (splits, 2) each split's left and right node, such as a `FrozenTree`'s `left` and `right`.
        device: where to keep the tables.
    """

    @torch.inference_mode(False)
    def __init__(self, children: np.ndarray, device: torch.device | str = "cpu") -> None:
        self.children = np.require(children, np.int64, ["C", "W"]).reshape(-1, 2)
        self.n_leaves = len(children) + 1
        self.level_sizes = [len(level) for level in topology.levels(self.children)]
        self.depth = len(self.level_sizes)
        self.is_complete = self.n_leaves == 2**self.depth

        self._child = self._edge_into = self._paths = None
        if not self.is_complete:
            self._child = torch.tensor(self.children.ravel(), device=device)
            self._edge_into = torch.tensor(np.append(0, self.children.ravel().argsort()), device=device)
        if self.n_leaves <= _LEAVES_PER_LEVEL * self.depth:
            first, stop = (bound[self.children.T.reshape(-1, 1)] for bound in topology.leaf_ranges(self.children))
            leaves = np.arange(self.n_leaves)
            self._paths = torch.tensor((first <= leaves) & (leaves < stop), dtype=torch.float32, device=device)


def margins(x: Tensor, split_weight: Tensor, split_threshold: Tensor) -> Tensor:
    """z, (..., splits): positive where a row goes right."""
    return linear(x, split_weight, -split_threshold)


def violations(x: Tensor, split_weight: Tensor, split_threshold: Tensor, shape: Shape | None = None) -> Tensor:
    """U, (..., leaves): how far a row is from being sent to each leaf.

    Going left at split j costs relu(z_j), going right relu(-z_j), and U_t sums these on the path to leaf t.

    >>> violations(torch.tensor([3.0]), torch.tensor([[1.0]]), torch.tensor([1.0]))
    tensor([2., 0.])
    """
    return sum_violations(margins(x, split_weight, split_threshold), shape)


def sum_violations(margins: Tensor, shape: Shape | None = None) -> Tensor:
    """`violations`, from the margins (..., splits)."""
    left = margins.relu()
    right = left - margins  # relu(-z), but with the left side's slope at z = 0, so that a split of zeros can train
    if shape is not None and shape._paths is not None:  # (edges, leaves), the left edges first: 1 on the leaf's path
        return torch.cat([left, right], dim=-1) @ shape._paths.to(margins)

    n_splits = int(margins.shape[-1])
    edge_into = None if shape is None or shape._edge_into is None else shape._edge_into.to(margins.device)
    sizes = [2**level for level in range(n_splits.bit_length())] if shape is None else shape.level_sizes
    total = margins.new_zeros((*margins.shape[:-1], 1))
    at_edges: list[Tensor] = []  # for each level, the sum down to the end of each of its edges
    first_split = first_edge = 0
    for size, *costs in zip(sizes, left.split(sizes, -1), right.split(sizes, -1), strict=True) if sizes else ():
        if size < total.shape[-1] and edge_into is not None:  # some edges of the level above end in leaves
            total = total.index_select(-1, edge_into[first_split : first_split + size] - first_edge)
        total = torch.stack([total + cost for cost in costs], dim=-1).flatten(-2)
        at_edges.append(total)
        first_split, first_edge = first_split + size, 2 * first_split
    return total if edge_into is None else torch.cat(at_edges, dim=-1).index_select(-1, edge_into[n_splits:])


def softmin(violations: Tensor, alpha: float | Tensor) -> Tensor:
    """S = softmax(-α U), (..., leaves)."""
    return torch.softmax(-alpha * violations, dim=-1)


def argmin(x: Tensor, split_weight: Tensor, split_threshold: Tensor, shape: Shape | None = None) -> Tensor:
    """The leaf with U = 0, (...,) int64; -1 where the row is not finite or a margin is NaN.

    Walks the tree, which costs O(depth) a row and settles ties: at z = 0 neither side has a violation.
    """
    n_splits = int(split_threshold.shape[0])
    node = torch.zeros_like(x[..., 0], dtype=torch.int64)
    valid = x.isfinite().all(dim=-1)
    for _ in range(n_splits.bit_length() if shape is None else shape.depth):
        split = node.clamp(max=n_splits - 1)  # a row that has reached its leaf stays there
        is_moving = node == split
        margin = (_take(split_weight, split) * x).sum(dim=-1) - _take(split_threshold, split)
        valid = valid & ~(is_moving & margin.isnan())
        edge = 2 * split + (margin > 0).long()
        child = edge + 1 if shape is None or shape._child is None else _take(shape._child.to(edge.device), edge)
        node = torch.where(is_moving, child, node)
    return torch.where(valid, node - n_splits, -1)


def leaf_outputs(x: Tensor, leaf_bias: Tensor, leaf_weight: Tensor | None = None, leaf: Tensor | None = None) -> Tensor:
    """Every leaf's value, (..., leaves, outputs); or, given `leaf` (...,), that leaf's alone, (..., outputs)."""
    if leaf is not None:
        bias = _take(leaf_bias, leaf)
        return bias if leaf_weight is None else bias + (_take(leaf_weight, leaf) * x.unsqueeze(-2)).sum(dim=-1)
    if leaf_weight is None:
        return leaf_bias.expand(*x.shape[:-1], *leaf_bias.shape)
    return linear(x, leaf_weight.flatten(0, 1), leaf_bias.flatten()).unflatten(-1, leaf_bias.shape)


def blend(weights: Tensor, outputs: Tensor) -> Tensor:
    """Σ_t S_t · output_t, (..., outputs). Constant leaves may be given as (leaves, outputs)."""
    return weights @ outputs if outputs.ndim == 2 else (weights.unsqueeze(-1) * outputs).sum(dim=-2)


def log_blend(violations: Tensor, alpha: float | Tensor, log_probabilities: Tensor) -> Tensor:
    """log Σ_t S_t · p_t, (..., classes), without leaving log space."""
    return torch.logsumexp(torch.log_softmax(-alpha * violations, dim=-1).unsqueeze(-1) + log_probabilities, dim=-2)


def expected_loss(weights: Tensor, losses: Tensor) -> Tensor:
    """Σ_t S_t · loss_t for each row, (...,), from S and the leaves' losses, both (..., leaves).

    This is the paper's objective. Unlike the loss of the blended output, it is low only if the leaves agree.
    """
    return (weights * losses).sum(dim=-1)


def _take(table: Tensor, index: Tensor) -> Tensor:
    if index.ndim == 1:
        return table.index_select(0, index)
    # Plain indexing with a 0-d index reads its value in Python, which vmap cannot do.
    return table.index_select(0, index.reshape(-1)).reshape((*index.shape, *table.shape[1:]))
