"""The maths of RADDT as plain torch functions: the reference that every fast path is tested against.

A complete tree of depth D has 2**D - 1 splits in heap order (the children of j are 2j + 1 and 2j + 2) and 2**D leaves,
numbered from the left. Split j has the margin z_j = a_j · x - b_j. A row goes left if z_j ≤ 0, else right.

Shapes: `x` (..., features), `split_weight` (splits, features), `split_threshold` (splits,),
`leaf_bias` (leaves, outputs), `leaf_weight` (leaves, outputs, features) or None for constant leaves.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

__all__ = ["argmin", "blend", "expected_loss", "leaf_outputs", "log_blend", "softmin", "violations"]


def violations(x: Tensor, split_weight: Tensor, split_threshold: Tensor) -> Tensor:
    """U, (..., leaves): how far a row is from being sent to each leaf.

    Going left at split j costs relu(z_j), going right relu(-z_j), and U_t sums these on the path to leaf t.

    >>> violations(torch.tensor([3.0]), torch.tensor([[1.0]]), torch.tensor([1.0]))
    tensor([2., 0.])
    """
    margins = linear(x, split_weight, -split_threshold)
    total = x.new_zeros((*x.shape[:-1], 1))
    sizes = [2**level for level in range(int(split_threshold.shape[0]).bit_length())]
    for margin in margins.split(sizes, dim=-1) if sizes else ():
        left = margin.relu()
        right = left - margin  # relu(-z), but with the left side's slope at z = 0, so that a split of zeros can train
        total = torch.stack([total + left, total + right], dim=-1).flatten(-2)
    return total


def softmin(violations: Tensor, alpha: float | Tensor) -> Tensor:
    """S = softmax(-α U), (..., leaves)."""
    return torch.softmax(-alpha * violations, dim=-1)


def argmin(x: Tensor, split_weight: Tensor, split_threshold: Tensor) -> Tensor:
    """The leaf with U = 0, (...,) int64; -1 where the row is not finite or a margin is NaN.

    Walks the tree, which costs O(depth) a row and settles ties: at z = 0 neither side has a violation.
    """
    n_splits = int(split_threshold.shape[0])
    node = torch.zeros_like(x[..., 0], dtype=torch.int64)
    valid = x.isfinite().all(dim=-1)
    for _ in range(n_splits.bit_length()):
        margin = (_take(split_weight, node) * x).sum(dim=-1) - _take(split_threshold, node)
        valid = valid & ~margin.isnan()
        node = 2 * node + 1 + (margin > 0).long()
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
