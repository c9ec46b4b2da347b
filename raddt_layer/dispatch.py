"""The layer's computations, each sent to a kernel where one is valid and to `functional` elsewhere.

All functions take finite rows (rows, features) and parameters of one dtype.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from . import functional
from .kernels.eligibility import is_plain

_MAX_LOG_SPREAD = 50.0  # the kernel blends float32 probabilities, which underflow not far beyond e**-50


class Weights(NamedTuple):
    split_weight: Tensor
    split_threshold: Tensor
    leaf_bias: Tensor
    leaf_weight: Tensor | None


def leaf_index(x: Tensor, split_weight: Tensor, split_threshold: Tensor, fast: bool) -> Tensor:
    """As `functional.argmin`; `x` need not be finite, and may be wider than the parameters."""
    x, split_weight, split_threshold = x.detach(), split_weight.detach(), split_threshold.detach()
    if not (fast and is_plain(x, split_weight, split_threshold)):
        return functional.argmin(x, split_weight.to(x.dtype), split_threshold.to(x.dtype))
    from .kernels import autograd, hard

    dtype = torch.promote_types(split_weight.dtype, torch.float32)
    rows, weight, threshold = (t.contiguous().numpy() for t in (x, split_weight.to(dtype), split_threshold.to(dtype)))
    return torch.from_numpy(hard.leaf_index(rows, autograd.heap_children(len(threshold)), weight, threshold))


def leaf_outputs(
    x: Tensor, leaf_bias: Tensor, leaf_weight: Tensor | None, classify: bool, leaf: Tensor | None = None
) -> Tensor:
    """As `functional.leaf_outputs`, with logits turned into log-probabilities."""
    if classify and leaf is None and leaf_weight is None:
        return functional.leaf_outputs(x, leaf_bias.log_softmax(dim=-1))
    outputs = functional.leaf_outputs(x, leaf_bias, leaf_weight, leaf)
    return outputs.log_softmax(dim=-1) if classify else outputs


def blend(x: Tensor, weights: Weights, alpha: Tensor, classify: bool, fast: bool) -> Tensor:
    """The Softmin-weighted output; for a classifier, the log of the weighted probabilities."""
    if fast and _kernel_is_valid(x, weights, alpha):
        # A small probability needs a small absolute error, so prune less by the own leaf's least likely class.
        spread = _log_spread(x, weights) if classify else 0.0
        if spread <= _MAX_LOG_SPREAD:
            return _kernel_blend(x, weights, float(alpha), classify, spread)
    violations = functional.violations(x, weights.split_weight, weights.split_threshold)
    if classify:
        return functional.log_blend(violations, alpha, leaf_outputs(x, weights.leaf_bias, weights.leaf_weight, True))
    outputs = weights.leaf_bias if weights.leaf_weight is None else functional.leaf_outputs(x, *weights[2:])
    return functional.blend(functional.softmin(violations, alpha), outputs)


def expected_loss(
    x: Tensor, target: Tensor, row_weight: Tensor, weights: Weights, alpha: Tensor, classify: bool, fast: bool
) -> Tensor:
    """Σ_rows weight · Σ_t S_t · loss, for squared error or cross-entropy summed over `target` (rows, outputs)."""

    def loss(outputs: Tensor) -> Tensor:
        labels = target.unsqueeze(-2)
        return -(outputs * labels).sum(dim=-1) if classify else (outputs - labels).square().sum(dim=-1)

    learned_targets = target.requires_grad or row_weight.requires_grad
    if not (fast and not learned_targets and _kernel_is_valid(x, weights, alpha) and is_plain(target, row_weight)):
        return custom_loss(x, loss, row_weight, weights, alpha, classify)
    from .kernels import autograd, softmin

    objective, labels, value = softmin.CROSS_ENTROPY if classify else softmin.SQUARED_ERROR, target, float(alpha)
    if classify and weights.leaf_weight is None:  # one log-softmax of the table, in place of one for each row
        objective, labels = softmin.INNER_PRODUCT, -target
        weights = weights._replace(leaf_bias=weights.leaf_bias.log_softmax(dim=-1))
    logits = objective == softmin.CROSS_ENTROPY

    def reference(x: Tensor, *tensors: Tensor) -> Tensor:
        return custom_loss(x, loss, row_weight, Weights(*tensors), value, logits)

    job = autograd.Job(value, autograd.cutoff(len(weights.leaf_bias), value), objective, logits, reference)
    return autograd.WeightedLoss.apply(job, labels, row_weight, torch.is_grad_enabled(), x, *weights)


def custom_loss(
    x: Tensor,
    loss: Callable[[Tensor], Tensor],
    row_weight: Tensor,
    weights: Weights,
    alpha: float | Tensor,
    classify: bool,
) -> Tensor:
    """The same for any `loss` from leaf outputs (rows, leaves, outputs) to (rows, leaves)."""
    shares = functional.softmin(functional.violations(x, weights.split_weight, weights.split_threshold), alpha)
    losses = loss(leaf_outputs(x, weights.leaf_bias, weights.leaf_weight, classify))
    return (functional.expected_loss(shares, losses) * row_weight).sum()


def _kernel_is_valid(x: Tensor, weights: Weights, alpha: Tensor) -> bool:
    return is_plain(x, alpha, *weights) and x.dtype == torch.float32 and len(x) > 0 and not alpha.requires_grad


@torch.no_grad()
def _log_spread(x: Tensor, weights: Weights) -> float:
    if weights.leaf_weight is None:
        return -float(weights.leaf_bias.log_softmax(dim=-1).min())
    own = leaf_index(x, weights.split_weight, weights.split_threshold, fast=True).clamp(min=0)
    return -float(leaf_outputs(x, weights.leaf_bias, weights.leaf_weight, True, own).min())


def _kernel_blend(x: Tensor, weights: Weights, alpha: float, classify: bool, spread: float) -> Tensor:
    from .kernels import autograd, softmin

    logits = classify and weights.leaf_weight is not None
    if classify and not logits:
        weights = weights._replace(leaf_bias=weights.leaf_bias.softmax(dim=-1))

    def reference(x: Tensor, *tensors: Tensor) -> Tensor:
        out = blend(x, Weights(*tensors), torch.tensor(alpha), logits, fast=False)
        return out.exp() if logits else out

    job = autograd.Job(alpha, autograd.cutoff(len(weights.leaf_bias), alpha) + spread, softmin.BLEND, logits, reference)
    out = autograd.Blend.apply(job, x, *weights)
    return out.log() if classify else out
