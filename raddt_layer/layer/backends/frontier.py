"""The frontier backend: pruned Softmin in torch operations, for any device.

The walk keeps a list of the pairs of a row and a node that still matter, so memory and time follow the live leaves and
not rows × leaves.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..batch import Batch
from ..leaves import Leaves
from ..router import Router
from . import reference
from .cutoff import blend_probabilities, cutoff

# How many weights are gathered at a time: what stays in a processor's cache, or enough to fill an accelerator.
_CPU_CELLS = 2**17
_ACCELERATOR_CELLS = 2**26


# A row's one hard path leaves nothing to skip.
leaf_index = reference.leaf_index
predict = reference.predict


def blend(batch: Batch, router: Router, leaves: Leaves) -> Tensor:
    batch = batch.standardized()

    def blend_at(tau: float) -> Tensor:
        live, outputs = _live_outputs(batch.rows, router, leaves, tau)
        return live.total(outputs.exp() if leaves.loss.has_classes else outputs, len(batch.rows))

    tau = cutoff(router.shape.n_leaves, float(router.alpha))
    if not leaves.loss.has_classes:
        return reference.nan_unless_finite(blend_at(tau), router, leaves)
    spread = -float(leaves.loss.tensor_link(leaves.bias.detach()).min()) if leaves.slopes is None else None
    probabilities = blend_probabilities(blend_at, tau, spread)
    if probabilities is None:
        return reference.blend(batch, router, leaves)
    return reference.nan_unless_finite(probabilities.log(), router, leaves)


def expected_loss(batch: Batch, router: Router, leaves: Leaves, y: Tensor, row_weight: Tensor) -> Tensor:
    tau = cutoff(router.shape.n_leaves, float(router.alpha))
    live, outputs = _live_outputs(batch.standardized().rows, router, leaves, tau)
    total = live.total(leaves.loss.tensor_value(outputs, y[live.row]), len(y)) @ row_weight
    return reference.nan_unless_finite(total, router, leaves)


def _live_outputs(rows: Tensor, router: Router, leaves: Leaves, tau: float) -> tuple["Frontier", Tensor]:
    """The pairs of a row and a leaf that matter, and each pair's output."""
    router = router.divided()
    children = torch.as_tensor(router.shape.children, device=rows.device)
    live = walk(rows, children, router.weight, router.threshold, float(router.alpha), tau)
    return live, leaves.loss.tensor_link(affine(rows, leaves.slopes, leaves.bias, live.row, live.leaf))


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
        size = _pairs_per_block(weight)
        products = []
        for rows, nodes in zip(row.split(size), node.split(size), strict=True):
            terms = weight.index_select(0, nodes).mul_(x.index_select(0, rows)[:, None])  # (pairs, outputs, features)
            products.append(terms.sum(dim=-1))
        return torch.cat(products)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, row, node = ctx.saved_tensors
        grad_x = torch.zeros_like(x)
        grad_weight = torch.zeros_like(weight)
        size = _pairs_per_block(weight)
        for rows, nodes, grads in zip(row.split(size), node.split(size), grad.unsqueeze(-1).split(size), strict=True):
            if ctx.needs_input_grad[0]:
                terms = grads * weight.index_select(0, nodes)
                grad_x.index_add_(0, rows, terms[:, 0] if terms.shape[1] == 1 else terms.sum(dim=1))
            grad_weight.index_add_(0, nodes, grads * x.index_select(0, rows)[:, None])
        return grad_x, grad_weight, None, None


def _pairs_per_block(weight: Tensor) -> int:
    cells = _CPU_CELLS if weight.is_cpu else _ACCELERATOR_CELLS
    return max(cells // (weight.shape[1] * weight.shape[2]), 1)


def affine(x: Tensor, weight: Tensor | None, bias: Tensor, row: Tensor, node: Tensor) -> Tensor:
    """(pairs, outputs), for weights (nodes, outputs, features) or None, and a bias (nodes, outputs)."""
    values = bias.index_select(0, node)
    return values if weight is None else values + _PairProducts.apply(x, weight, row, node)


class _Pairs(NamedTuple):
    """Rows on their way down, each at a node. A row may be at several."""

    row: Tensor
    node: Tensor
    violation: Tensor  # U so far

    def select(self, mask: Tensor) -> "_Pairs":
        return _Pairs(self.row[mask], self.node[mask], self.violation[mask])


def walk(x: Tensor, children: Tensor, weight: Tensor, threshold: Tensor, alpha: float, cutoff: float) -> Frontier:
    """The leaves with α U ≤ `cutoff`. A row's own leaf has U = 0, so it is always among them."""
    n_splits = len(children)
    weight = weight.unsqueeze(1)
    bias = -threshold.unsqueeze(1)
    rows = torch.arange(len(x), device=x.device)
    pairs = _Pairs(rows, node=torch.zeros_like(rows), violation=x.new_zeros(len(x)))
    at_shallow_leaves = []
    while True:
        at_leaf = pairs.node >= n_splits
        if at_leaf.all():
            break
        if at_leaf.any():
            at_shallow_leaves.append(pairs.select(at_leaf))
            pairs = pairs.select(~at_leaf)
        margin = affine(x, weight, bias, pairs.row, pairs.node)[:, 0]
        pairs = _next_level(pairs, margin, children, cutoff / alpha)
    if at_shallow_leaves:
        pairs = _Pairs(*map(torch.cat, zip(*at_shallow_leaves, pairs, strict=True)))

    weights = (-alpha * pairs.violation).exp()
    row_sums = x.new_zeros(len(x)).index_add(0, pairs.row, weights)
    return Frontier(pairs.row, pairs.node - n_splits, weights / row_sums.index_select(0, pairs.row))


def _next_level(pairs: _Pairs, margin: Tensor, children: Tensor, max_violation: float) -> _Pairs:
    """Every pair goes on to its split's near child, and also to the far one if its violation there is small enough."""
    violation = torch.where(margin.isnan(), torch.nan, pairs.violation)  # or the row would just go left
    goes_right = margin > 0
    forks = (violation.detach() + margin.detach().abs() <= max_violation).nonzero()[:, 0]
    far_violation = torch.where(goes_right, margin, -margin) + violation
    near_edge = 2 * pairs.node + goes_right  # an index into the flat `children`
    far_edge = near_edge.index_select(0, forks) ^ 1
    return _Pairs(
        row=torch.cat([pairs.row, pairs.row.index_select(0, forks)]),
        node=children.reshape(-1).index_select(0, torch.cat([near_edge, far_edge])),
        violation=torch.cat([violation, far_violation.index_select(0, forks)]),
    )
