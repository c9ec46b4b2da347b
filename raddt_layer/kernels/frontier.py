"""Pruned Softmin in torch operations, for any device.

The walk keeps a list of the pairs of a row and a node that still matter, so memory and time follow the live leaves and
not rows × leaves. Trees may have any shape: see `raddt_layer.topology` for `children`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

_CELLS = {"cpu": 2**17}  # gathered at a time: what stays in the cache, or else enough to fill an accelerator


class Frontier(NamedTuple):
    """One entry for each live pair of a row and a leaf."""

    row: Tensor
    leaf: Tensor
    share: Tensor  # S

    def total(self, values: Tensor, n_rows: int) -> Tensor:
        """Σ_t S_t · value_t for each row, from values (pairs, ...)."""
        weighted = self.share.reshape(-1, *[1] * (values.ndim - 1)) * values
        return weighted.new_zeros((n_rows, *values.shape[1:])).index_add(0, self.row, weighted)


class _PairProducts(torch.autograd.Function):
    """weight[node] @ x[row] for each pair, (pairs, outputs). Only the indices are kept for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, row: Tensor, node: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, row, node)
        blocks = zip(row.split(size := _block(weight)), node.split(size), strict=True)
        return torch.cat([weight.index_select(0, j).mul_(x.index_select(0, i)[:, None]).sum(-1) for i, j in blocks])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, row, node = ctx.saved_tensors
        grad_x, grad_weight, size = torch.zeros_like(x), torch.zeros_like(weight), _block(weight)
        for i, j, g in zip(row.split(size), node.split(size), grad.unsqueeze(-1).split(size), strict=True):
            if ctx.needs_input_grad[0]:
                terms = g * weight.index_select(0, j)
                grad_x.index_add_(0, i, terms[:, 0] if terms.shape[1] == 1 else terms.sum(dim=1))
            grad_weight.index_add_(0, j, g * x.index_select(0, i)[:, None])
        return grad_x, grad_weight, None, None


def _block(weight: Tensor) -> int:
    return max(_CELLS.get(weight.device.type, 2**26) // (weight.shape[1] * weight.shape[2]), 1)


def affine(x: Tensor, weight: Tensor | None, bias: Tensor, row: Tensor, node: Tensor) -> Tensor:
    """(pairs, outputs), for weights (nodes, outputs, features) or None, and a bias (nodes, outputs)."""
    values = bias.index_select(0, node)
    return values if weight is None else values + _PairProducts.apply(x, weight, row, node)


def walk(x: Tensor, children: Tensor, weight: Tensor, threshold: Tensor, alpha: float, cutoff: float) -> Frontier:
    """The leaves with α U ≤ `cutoff`. A row's own leaf has U = 0, so it is always among them."""
    n_splits, row = len(children), torch.arange(len(x), device=x.device)
    node, violation, ended = torch.zeros_like(row), x.new_zeros(len(x)), []
    weight, bias = weight.unsqueeze(1), -threshold.unsqueeze(1)
    while not (at_leaf := node >= n_splits).all():
        if at_leaf.any():
            ended.append((row[at_leaf], node[at_leaf], violation[at_leaf]))
            row, node, violation = row[~at_leaf], node[~at_leaf], violation[~at_leaf]
        margin = affine(x, weight, bias, row, node)[:, 0]
        violation = torch.where(margin.isnan(), torch.nan, violation)  # or the row would just go left
        right = margin > 0
        far = (violation.detach() + margin.detach().abs() <= cutoff / alpha).nonzero()[:, 0]
        cost = torch.where(right, margin, -margin) + violation
        near = 2 * node + right
        node = children.reshape(-1).index_select(0, torch.cat([near, near.index_select(0, far) ^ 1]))
        row, violation = torch.cat([row, row.index_select(0, far)]), torch.cat([violation, cost.index_select(0, far)])
    if ended:
        row, node, violation = map(torch.cat, zip(*ended, (row, node, violation), strict=True))
    weights = (-alpha * violation).exp()
    return Frontier(row, node - n_splits, weights / x.new_zeros(len(x)).index_add(0, row, weights).index_select(0, row))
