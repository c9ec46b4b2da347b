"""The layer's computations, each sent down the fastest path that is valid.

The kernel takes float32 on the CPU. Elsewhere a deep tree with few live leaves takes the frontier, and any other the
dense `functional`, in chunks. All functions take finite rows (rows, features) and parameters of one dtype.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .. import functional
from ..kernels import frontier
from ..kernels.eligibility import is_ordinary, is_plain

Loss = Callable[[Tensor, Tensor], Tensor]  # from outputs (rows, leaves, outputs) and targets to (rows, leaves)

BACKENDS = ("auto", "dense", "frontier")

_MAX_DROPPED_WEIGHT = 1e-5
_MAX_LOG_SPREAD = 50.0  # pruned paths blend float32 probabilities, which underflow not far beyond e**-50
_DENSE_CELLS = 2**24  # rows × leaves × outputs, at a time
_FRONTIER_LEAVES = 256  # a tree with fewer is cheap on the dense path
_FRONTIER_SHARE = 0.08  # of live leaves, up to which the frontier is the faster on a CPU


class Weights(NamedTuple):
    split_weight: Tensor
    split_threshold: Tensor
    leaf_bias: Tensor
    leaf_weight: Tensor | None


def cutoff(n_leaves: int, alpha: float) -> float:
    """A τ at which all dropped leaves together hold less than 1e-5: the row's own leaf has weight 1.

    A gradient's error is α times that of a weight, so τ is larger where that costs little: small trees, and large α.
    """
    return math.log(max(n_leaves, 256, 10 * alpha) / _MAX_DROPPED_WEIGHT)


def leaf_index(x: Tensor, split_weight: Tensor, split_threshold: Tensor, backend: str) -> Tensor:
    """As `functional.argmin`; `x` need not be finite, and may be wider than the parameters."""
    x, split_weight, split_threshold = x.detach(), split_weight.detach(), split_threshold.detach()
    if not (backend == "auto" and is_plain(x, split_weight, split_threshold)):
        return functional.argmin(x, split_weight.to(x.dtype), split_threshold.to(x.dtype))
    from ..kernels import autograd, hard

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


def blend(x: Tensor, weights: Weights, alpha: Tensor, classify: bool, backend: str) -> Tensor:
    """The Softmin-weighted output; for a classifier, the log of the weighted probabilities."""
    if not _may_choose(x, weights, alpha, backend):
        return _dense_blend(x, weights, alpha, classify)
    # A small probability needs a small absolute error, so prune less by the own leaf's least likely class.
    value, spread = float(alpha), _log_spread(x, weights, backend) if classify else 0.0
    tau = cutoff(len(weights.leaf_bias), value) + spread
    if spread <= _MAX_LOG_SPREAD:
        if _takes_kernel(x, backend):
            return _kernel_blend(x, weights, value, classify, tau)
        if _takes_frontier(x, weights, value, tau, backend):
            live, outputs = _live_outputs(x, weights, value, tau, classify)
            return live.total(outputs.exp(), len(x)).log() if classify else live.total(outputs, len(x))
    return _in_chunks(lambda rows: _dense_blend(rows, weights, alpha, classify), weights, x)


def expected_loss(
    x: Tensor,
    target: Tensor,
    row_weight: Tensor,
    weights: Weights,
    alpha: Tensor,
    classify: bool,
    backend: str,
    loss: Loss | None = None,
) -> Tensor:
    """Σ_rows weight · Σ_t S_t · loss; by default squared error or cross-entropy, summed over the outputs."""
    own = partial(standard_loss, classify=classify) if loss is None else loss
    dense = partial(_dense_losses, weights=weights, alpha=alpha, classify=classify, loss=own)
    if not (_may_choose(x, weights, alpha, backend) and is_ordinary(target, row_weight)):
        return (dense(x, target) * row_weight).sum()
    tau = cutoff(len(weights.leaf_bias), value := float(alpha))
    if loss is None and _takes_kernel(x, backend) and not (target.requires_grad or row_weight.requires_grad):
        return _kernel_loss(x, target, row_weight, weights, value, classify, tau)
    if loss is None and _takes_frontier(x, weights, value, tau, backend):
        live, outputs = _live_outputs(x, weights, value, tau, classify)
        return live.total(own(outputs.unsqueeze(1), target[live.row])[:, 0], len(x)) @ row_weight
    return (_in_chunks(dense, weights, x, target) * row_weight).sum()


def nan_unless_finite(result: Tensor, weights: Weights) -> Tensor:
    """NaN, with NaN gradients, if any parameter is not finite: a pruned path may not have met the one that is not."""
    tensors = [tensor.detach() for tensor in weights if tensor is not None]
    if is_plain(*tensors) and math.isfinite(sum(tensor.sum().item() for tensor in tensors)):  # the quick, usual case
        return result
    finite = torch.stack([tensor.isfinite().all() for tensor in tensors]).all()
    return result * torch.where(finite, 1.0, math.nan).to(result.dtype)


def standard_loss(outputs: Tensor, target: Tensor, classify: bool) -> Tensor:
    labels = target.unsqueeze(-2)
    return -(outputs * labels).sum(dim=-1) if classify else (outputs - labels).square().sum(dim=-1)


def _may_choose(x: Tensor, weights: Weights, alpha: Tensor, backend: str) -> bool:
    return backend != "dense" and is_ordinary(x, alpha, *weights) and len(x) > 0 and not alpha.requires_grad


def _takes_kernel(x: Tensor, backend: str) -> bool:
    return backend == "auto" and x.is_cpu and x.dtype == torch.float32


@torch.no_grad()
def _takes_frontier(x: Tensor, weights: Weights, alpha: float, tau: float, backend: str) -> bool:
    if backend == "frontier" or len(weights.leaf_bias) < _FRONTIER_LEAVES:
        return backend == "frontier" and len(weights.leaf_bias) > 1
    probe = functional.violations(x[:: -(-len(x) // 16)], weights.split_weight, weights.split_threshold)
    return float((alpha * probe <= tau).float().mean()) < _FRONTIER_SHARE


@torch.no_grad()
def _log_spread(x: Tensor, weights: Weights, backend: str) -> float:
    if weights.leaf_weight is None:
        return -float(weights.leaf_bias.log_softmax(dim=-1).min())
    own = leaf_index(x, weights.split_weight, weights.split_threshold, backend).clamp(min=0)
    return -float(leaf_outputs(x, weights.leaf_bias, weights.leaf_weight, True, own).min())


def _dense_blend(x: Tensor, weights: Weights, alpha: float | Tensor, classify: bool) -> Tensor:
    violations = functional.violations(x, weights.split_weight, weights.split_threshold)
    if classify:
        return functional.log_blend(violations, alpha, leaf_outputs(x, weights.leaf_bias, weights.leaf_weight, True))
    bias, slopes = weights.leaf_bias, weights.leaf_weight  # torch 2.6 cannot compile a slice of a named tuple
    outputs = bias if slopes is None else functional.leaf_outputs(x, bias, slopes)
    return functional.blend(functional.softmin(violations, alpha), outputs)


def _dense_losses(x: Tensor, y: Tensor, weights: Weights, alpha: float | Tensor, classify: bool, loss: Loss) -> Tensor:
    shares = functional.softmin(functional.violations(x, weights.split_weight, weights.split_threshold), alpha)
    return functional.expected_loss(shares, loss(leaf_outputs(x, weights.leaf_bias, weights.leaf_weight, classify), y))


def _in_chunks(function: Callable[..., Tensor], weights: Weights, *per_row: Tensor) -> Tensor:
    """Each chunk is computed again in the backward pass, so that only one is in memory at a time."""
    if len(per_row[0]) <= (size := max(_DENSE_CELLS // weights.leaf_bias.numel(), 1)):
        return function(*per_row)
    chunks = zip(*(tensor.split(size) for tensor in per_row), strict=True)
    return torch.cat([checkpoint(function, *chunk, use_reentrant=False) for chunk in chunks])


def _live_outputs(
    x: Tensor, weights: Weights, alpha: float, tau: float, classify: bool
) -> tuple[frontier.Frontier, Tensor]:
    children = torch.arange(1, 2 * len(weights.leaf_bias) - 1, device=x.device).reshape(-1, 2)
    live = frontier.walk(x, children, weights.split_weight, weights.split_threshold, alpha, tau)
    outputs = frontier.affine(x, weights.leaf_weight, weights.leaf_bias, live.row, live.leaf)
    return live, outputs.log_softmax(dim=-1) if classify else outputs


def _kernel_blend(x: Tensor, weights: Weights, alpha: float, classify: bool, tau: float) -> Tensor:
    from ..kernels import autograd, softmin

    logits = classify and weights.leaf_weight is not None
    if classify and not logits:
        weights = weights._replace(leaf_bias=weights.leaf_bias.softmax(dim=-1))

    def reference(x: Tensor, *tensors: Tensor) -> Tensor:
        out = _dense_blend(x, Weights(*tensors), alpha, logits)
        return out.exp() if logits else out

    out = autograd.Blend.apply(autograd.Job(alpha, tau, softmin.BLEND, logits, reference), x, *weights)
    return out.log() if classify else out


def _kernel_loss(
    x: Tensor, target: Tensor, row_weight: Tensor, weights: Weights, alpha: float, classify: bool, tau: float
) -> Tensor:
    from ..kernels import autograd, softmin

    objective, labels = softmin.CROSS_ENTROPY if classify else softmin.SQUARED_ERROR, target
    if classify and weights.leaf_weight is None:  # one log-softmax of the table, in place of one for each row
        objective, labels = softmin.INNER_PRODUCT, -target
        weights = weights._replace(leaf_bias=weights.leaf_bias.log_softmax(dim=-1))
    logits, loss = objective == softmin.CROSS_ENTROPY, partial(standard_loss, classify=classify)

    def reference(x: Tensor, *tensors: Tensor) -> Tensor:
        return (_dense_losses(x, target, Weights(*tensors), alpha, logits, loss) * row_weight).sum()

    job = autograd.Job(alpha, tau, objective, logits, reference)
    return autograd.WeightedLoss.apply(job, labels, row_weight, torch.is_grad_enabled(), x, *weights)
