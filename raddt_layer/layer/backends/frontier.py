"""The frontier backend: pruned Softmin in torch operations, for any device.

Like the kernel, it skips the leaves with α U > τ, the *cutoff*; docs/method.md bounds the error. The walk keeps a list
of the pairs of a row and a node that still matter, so memory and time follow the live leaves and not rows × leaves.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..batch import Batch
from ..leaves import Leaves
from ..router import Router
from . import reference
from .reference import MAX_SPREAD

_MAX_DROPPED_WEIGHT = 1e-5
_USUAL_SPREAD = 20.0

# How many weights are gathered at a time: what stays in a processor's cache, or enough to fill an accelerator.
_CPU_CELLS = 2**17
_ACCELERATOR_CELLS = 2**26


def blend(batch: Batch, router: Router, leaves: Leaves) -> Tensor:
    batch = batch.standardized()

    def blend_at(tau: float) -> Tensor:
        row, share, outputs = live_leaves(batch.rows, router, leaves, tau)
        values = outputs.exp() if leaves.loss.has_classes else outputs
        return _sum_by_row(share.unsqueeze(1) * values, row, len(batch.rows))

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
    row, share, outputs = live_leaves(batch.standardized().rows, router, leaves, tau)
    total = _sum_by_row(share * leaves.loss.tensor_value(outputs, y[row]), row, len(y)) @ row_weight
    return reference.nan_unless_finite(total, router, leaves)


def cutoff(n_leaves: int, alpha: float) -> float:
    """A τ at which all dropped leaves together hold less than 1e-5: the row's own leaf has weight 1.

    A gradient's error is α times that of a weight, so τ is larger where that costs little: small trees, and large α.
    """
    return math.log(max(n_leaves, 256, 10 * alpha) / _MAX_DROPPED_WEIGHT)


def blend_probabilities(blend: Callable[[float], Any], tau: float, spread: float | None) -> Any:
    """A classifier's `blend(cutoff)`, an array or a tensor; or None if a probability is too small for float32.

    A probability of e**-spread needs an error that is as much smaller, so τ grows by that. For constant leaves, their
    logits give a bound on the `spread`. For linear ones it is None, and the result shows whether a guess was enough.
    """
    if spread is not None and spread <= MAX_SPREAD:
        return blend(tau + spread)
    for guess in (_USUAL_SPREAD, MAX_SPREAD):
        probabilities = blend(tau + guess)
        if probabilities.min() >= math.exp(-guess):
            return probabilities
    return None


def live_leaves(x: Tensor, router: Router, leaves: Leaves, tau: float) -> tuple[Tensor, Tensor, Tensor]:
    """For each pair of a row and a leaf with α U ≤ `tau`: the row, S, and the leaf's output."""
    alpha = float(router.alpha)
    row, leaf, violation = _walk(x, router.divided(), tau / alpha)
    weights = (-alpha * violation).exp()
    share = weights / _sum_by_row(weights, row, len(x)).index_select(0, row)
    return row, share, leaves.loss.tensor_link(_affine(x, leaves.slopes, leaves.bias, row, leaf))


def _walk(x: Tensor, router: Router, max_violation: float) -> tuple[Tensor, Tensor, Tensor]:
    """The row, the leaf and U of each live pair. A row's own leaf has U = 0, so it is always among them."""
    n_splits = router.shape.n_leaves - 1
    child_at_edge = torch.as_tensor(router.shape.children, device=x.device).reshape(-1)
    weight, bias = router.weight.unsqueeze(1), -router.threshold.unsqueeze(1)
    row = torch.arange(len(x), device=x.device)
    node, violation = torch.zeros_like(row), x.new_zeros(len(x))
    at_shallow_leaves = []
    while not (at_leaf := node >= n_splits).all():
        if at_leaf.any():
            at_shallow_leaves.append((row[at_leaf], node[at_leaf], violation[at_leaf]))
            row, node, violation = row[~at_leaf], node[~at_leaf], violation[~at_leaf]

        # Every pair goes on to its split's near child, and also to the far one if its violation there is small enough.
        margin = _affine(x, weight, bias, row, node)[:, 0]
        violation = torch.where(margin.isnan(), torch.nan, violation)  # or the row would just go left
        goes_right = margin > 0
        forks = (violation.detach() + margin.detach().abs() <= max_violation).nonzero()[:, 0]
        far_violation = torch.where(goes_right, margin, -margin) + violation
        near_edge = 2 * node + goes_right
        row = torch.cat([row, row.index_select(0, forks)])
        node = child_at_edge.index_select(0, torch.cat([near_edge, near_edge.index_select(0, forks) ^ 1]))
        violation = torch.cat([violation, far_violation.index_select(0, forks)])
    if at_shallow_leaves:
        row, node, violation = map(torch.cat, zip(*at_shallow_leaves, (row, node, violation), strict=True))
    return row, node - n_splits, violation


def _sum_by_row(per_pair: Tensor, row: Tensor, n_rows: int) -> Tensor:
    return per_pair.new_zeros((n_rows, *per_pair.shape[1:])).index_add(0, row, per_pair)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor, row: Tensor, node: Tensor) -> Tensor:
    """(pairs, outputs), for weights (nodes, outputs, features) or None, and a bias (nodes, outputs)."""
    values = bias.index_select(0, node)
    return values if weight is None else values + _PairProducts.apply(x, weight, row, node)


class _PairProducts(torch.autograd.Function):
    """weight[node] @ x[row] for each pair, (pairs, outputs). Only the indices are kept for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, row: Tensor, node: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, row, node)
        size = ctx.size = max((_CPU_CELLS if x.is_cpu else _ACCELERATOR_CELLS) // weight[0].numel(), 1)  # pairs
        products = []
        for rows, nodes in zip(row.split(size), node.split(size), strict=True):
            terms = weight.index_select(0, nodes).mul_(x.index_select(0, rows)[:, None])  # (pairs, outputs, features)
            products.append(terms.sum(dim=-1))
        return torch.cat(products)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, row, node = ctx.saved_tensors
        grad_x, grad_weight, size = torch.zeros_like(x), torch.zeros_like(weight), ctx.size
        for rows, nodes, grads in zip(row.split(size), node.split(size), grad.unsqueeze(-1).split(size), strict=True):
            if ctx.needs_input_grad[0]:
                terms = grads * weight.index_select(0, nodes)
                grad_x.index_add_(0, rows, terms[:, 0] if terms.shape[1] == 1 else terms.sum(dim=1))
            grad_weight.index_add_(0, nodes, grads * x.index_select(0, rows)[:, None])
        return grad_x, grad_weight, None, None
