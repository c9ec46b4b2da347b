"""The layer's computations, each sent down the fastest path that is valid.

| path | when |
|---|---|
| the kernel | float32 on the CPU |
| the frontier | elsewhere, for a deep tree in which few leaves matter for a row |
| dense: `functional`, in chunks | any other case |

The first two are *pruned*: they skip the leaves whose weight is negligible. All functions take finite rows
(rows, features) and parameters of one dtype.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .. import functional, losses
from ..kernels import frontier
from ..kernels.eligibility import is_ordinary, is_plain
from ..losses import Loss

LeafLosses = Callable[[Tensor, Tensor], Tensor]  # from outputs (rows, leaves, outputs) and targets to (rows, leaves)

BACKENDS = ("auto", "dense", "frontier")

_MAX_DROPPED_WEIGHT = 1e-5
_MAX_LOG_SPREAD = 50.0  # pruned paths blend float32 probabilities, which underflow not far beyond e**-50
_DENSE_CELLS = 2**24  # rows × leaves × outputs, at a time
_FRONTIER_LEAVES = 256  # a tree with fewer is cheap on the dense path
_FRONTIER_SHARE = 0.08  # of live leaves, up to which the frontier is the faster on a CPU
_PROBED_ROWS = 16  # on which that share is estimated
_NO_LINK = losses.SquaredError()  # stands in where a tree's leaves have been through their link already


class SoftTree(NamedTuple):
    """All that a layer's soft output depends on. The tensors have the shapes of `functional`."""

    split_weight: Tensor
    split_threshold: Tensor
    leaf_bias: Tensor
    leaf_weight: Tensor | None
    alpha: Tensor
    loss: Loss
    backend: str

    @property
    def parameters(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        return self.split_weight, self.split_threshold, self.leaf_bias, self.leaf_weight


def cutoff(n_leaves: int, alpha: float) -> float:
    """A τ at which all dropped leaves together hold less than 1e-5: the row's own leaf has weight 1.

    A gradient's error is α times that of a weight, so τ is larger where that costs little: small trees, and large α.
    """
    return math.log(max(n_leaves, 256, 10 * alpha) / _MAX_DROPPED_WEIGHT)


def leaf_index(x: Tensor, split_weight: Tensor, split_threshold: Tensor, backend: str) -> Tensor:
    """As `functional.argmin`; `x` need not be finite, and may have a wider dtype than the parameters."""
    x, split_weight, split_threshold = x.detach(), split_weight.detach(), split_threshold.detach()
    if not (backend == "auto" and is_plain(x, split_weight, split_threshold)):
        return functional.argmin(x, split_weight.to(x.dtype), split_threshold.to(x.dtype))
    from ..kernels import autograd, hard

    dtype = torch.promote_types(split_weight.dtype, torch.float32)
    weight = split_weight.to(dtype).contiguous().numpy()
    threshold = split_threshold.to(dtype).contiguous().numpy()
    children = autograd.heap_children(len(threshold))
    return torch.from_numpy(hard.leaf_index(x.contiguous().numpy(), children, weight, threshold))


def leaf_outputs(
    x: Tensor, leaf_bias: Tensor, leaf_weight: Tensor | None, loss: Loss, leaf: Tensor | None = None
) -> Tensor:
    """As `functional.leaf_outputs`, after the loss's link."""
    if leaf is None and leaf_weight is None:  # the same for every row
        return functional.leaf_outputs(x, loss.tensor_link(leaf_bias))
    return loss.tensor_link(functional.leaf_outputs(x, leaf_bias, leaf_weight, leaf))


def blend(x: Tensor, tree: SoftTree) -> Tensor:
    """The Softmin-weighted output; for a classifier, the log of the weighted probabilities."""
    if not _may_prune(x, tree):
        return _dense_blend(x, tree)
    # A small probability needs a small absolute error, so prune less by the own leaf's least likely class.
    spread = _log_spread(x, tree) if tree.loss.has_classes else 0.0
    if spread <= _MAX_LOG_SPREAD:
        tau = cutoff(len(tree.leaf_bias), float(tree.alpha)) + spread
        if _takes_kernel(x, tree):
            return _kernel_blend(x, tree, tau)
        if _takes_frontier(x, tree, tau):
            return _frontier_blend(x, tree, tau)
    return _in_chunks(partial(_dense_blend, tree=tree), tree, x)


def expected_loss(
    x: Tensor, target: Tensor, row_weight: Tensor, tree: SoftTree, custom: LeafLosses | None = None
) -> Tensor:
    """Σ_rows weight · Σ_t S_t · loss, with the tree's own loss or a `custom` one."""
    dense = partial(_dense_losses, tree=tree, custom=custom)
    if not (_may_prune(x, tree) and is_ordinary(target, row_weight)):
        return (dense(x, target) * row_weight).sum()
    if custom is None:
        tau = cutoff(len(tree.leaf_bias), float(tree.alpha))
        if _takes_kernel(x, tree) and not (target.requires_grad or row_weight.requires_grad):
            return _kernel_loss(x, target, row_weight, tree, tau)
        if _takes_frontier(x, tree, tau):
            live, outputs = _live_outputs(x, tree, tau)
            return live.total(tree.loss.tensor_value(outputs, target[live.row]), len(x)) @ row_weight
    return (_in_chunks(dense, tree, x, target) * row_weight).sum()


def nan_unless_finite(result: Tensor, *parameters: Tensor | None) -> Tensor:
    """NaN, with NaN gradients, if any parameter is not finite: a pruned path may not have met the one that is not."""
    tensors = [tensor.detach() for tensor in parameters if tensor is not None]
    if is_plain(*tensors) and math.isfinite(sum(tensor.sum().item() for tensor in tensors)):  # the quick, usual case
        return result
    finite = torch.stack([tensor.isfinite().all() for tensor in tensors]).all()
    return result * torch.where(finite, 1.0, math.nan).to(result.dtype)


def _may_prune(x: Tensor, tree: SoftTree) -> bool:
    """The pruned paths look at values, and give α no gradient."""
    if tree.backend == "dense" or not is_ordinary(x, tree.alpha, *tree.parameters):
        return False
    return len(x) > 0 and not tree.alpha.requires_grad


def _takes_kernel(x: Tensor, tree: SoftTree) -> bool:
    return tree.backend == "auto" and x.is_cpu and x.dtype == torch.float32


@torch.no_grad()
def _takes_frontier(x: Tensor, tree: SoftTree, tau: float) -> bool:
    n_leaves = len(tree.leaf_bias)
    if tree.backend == "frontier":
        return n_leaves > 1
    if n_leaves < _FRONTIER_LEAVES:
        return False
    probed = x[:: math.ceil(len(x) / _PROBED_ROWS)]
    live = float(tree.alpha) * functional.violations(probed, tree.split_weight, tree.split_threshold) <= tau
    return float(live.float().mean()) < _FRONTIER_SHARE


@torch.no_grad()
def _log_spread(x: Tensor, tree: SoftTree) -> float:
    """Minus the least log-probability that any row's own leaf gives."""
    if tree.leaf_weight is None:
        return -float(tree.loss.tensor_link(tree.leaf_bias).min())
    own = leaf_index(x, tree.split_weight, tree.split_threshold, tree.backend).clamp(min=0)
    return -float(leaf_outputs(x, tree.leaf_bias, tree.leaf_weight, tree.loss, own).min())


def _dense_blend(x: Tensor, tree: SoftTree) -> Tensor:
    violations = functional.violations(x, tree.split_weight, tree.split_threshold)
    if tree.loss.has_classes:
        return functional.log_blend(
            violations, tree.alpha, leaf_outputs(x, tree.leaf_bias, tree.leaf_weight, tree.loss)
        )
    values = (
        tree.leaf_bias if tree.leaf_weight is None else functional.leaf_outputs(x, tree.leaf_bias, tree.leaf_weight)
    )
    return functional.blend(functional.softmin(violations, tree.alpha), values)


def _dense_losses(x: Tensor, y: Tensor, tree: SoftTree, custom: LeafLosses | None = None) -> Tensor:
    """(rows,): each row's expected loss."""
    shares = functional.softmin(functional.violations(x, tree.split_weight, tree.split_threshold), tree.alpha)
    outputs = leaf_outputs(x, tree.leaf_bias, tree.leaf_weight, tree.loss)
    leaf_losses = tree.loss.tensor_value(outputs, y.unsqueeze(-2)) if custom is None else custom(outputs, y)
    return functional.expected_loss(shares, leaf_losses)


def _in_chunks(function: Callable[..., Tensor], tree: SoftTree, *per_row: Tensor) -> Tensor:
    """Each chunk is computed again in the backward pass, so that only one is in memory at a time."""
    size = max(_DENSE_CELLS // tree.leaf_bias.numel(), 1)
    if len(per_row[0]) <= size:
        return function(*per_row)
    chunks = zip(*(tensor.split(size) for tensor in per_row), strict=True)
    return torch.cat([checkpoint(function, *chunk, use_reentrant=False) for chunk in chunks])


def _live_outputs(x: Tensor, tree: SoftTree, tau: float) -> tuple[frontier.Frontier, Tensor]:
    """The pairs of a row and a leaf that matter, and each pair's output."""
    children = torch.arange(1, 2 * len(tree.leaf_bias) - 1, device=x.device).reshape(-1, 2)
    live = frontier.walk(x, children, tree.split_weight, tree.split_threshold, float(tree.alpha), tau)
    return live, tree.loss.tensor_link(frontier.affine(x, tree.leaf_weight, tree.leaf_bias, live.row, live.leaf))


def _frontier_blend(x: Tensor, tree: SoftTree, tau: float) -> Tensor:
    live, outputs = _live_outputs(x, tree, tau)
    return live.total(outputs.exp(), len(x)).log() if tree.loss.has_classes else live.total(outputs, len(x))


def _kernel_blend(x: Tensor, tree: SoftTree, tau: float) -> Tensor:
    """A classifier's probabilities are blended. The kernel takes the softmax itself only for linear leaves."""
    from ..kernels import autograd

    has_classes = tree.loss.has_classes
    softmax = has_classes and tree.leaf_weight is not None
    if has_classes and not softmax:
        tree = tree._replace(leaf_bias=tree.leaf_bias.softmax(dim=-1), loss=_NO_LINK)

    def reference(x: Tensor, *parameters: Tensor) -> Tensor:
        blended = _dense_blend(x, _with_parameters(tree, parameters))
        return blended.exp() if softmax else blended

    job = autograd.Job(float(tree.alpha), tau, losses.BLEND, softmax, reference)
    blended = autograd.Blend.apply(job, x, *tree.parameters)
    return blended.log() if has_classes else blended


def _kernel_loss(x: Tensor, target: Tensor, row_weight: Tensor, tree: SoftTree, tau: float) -> Tensor:
    from ..kernels import autograd

    objective = tree.loss.objective(linear=tree.leaf_weight is not None)
    kernel_target, inner_product = target, None
    if objective == losses.INNER_PRODUCT:  # of the leaves' outputs and minus the target
        tree = tree._replace(leaf_bias=tree.loss.tensor_link(tree.leaf_bias), loss=_NO_LINK)
        kernel_target, inner_product = -target, _inner_product

    def reference(x: Tensor, *parameters: Tensor) -> Tensor:
        return _dense_losses(x, kernel_target, _with_parameters(tree, parameters), inner_product) @ row_weight

    job = autograd.Job(float(tree.alpha), tau, objective, objective == losses.CROSS_ENTROPY, reference)
    return autograd.WeightedLoss.apply(job, kernel_target, row_weight, torch.is_grad_enabled(), x, *tree.parameters)


def _inner_product(outputs: Tensor, target: Tensor) -> Tensor:
    return (outputs * target.unsqueeze(-2)).sum(dim=-1)


def _with_parameters(tree: SoftTree, parameters: tuple[Tensor, ...]) -> SoftTree:
    split_weight, split_threshold, leaf_bias, leaf_weight = parameters
    return SoftTree(split_weight, split_threshold, leaf_bias, leaf_weight, tree.alpha, tree.loss, tree.backend)
