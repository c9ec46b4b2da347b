"""The layer's computations, each sent down the fastest path that is valid.

| path | when |
|---|---|
| the kernel | float32 on the CPU, unless `costs` favours matrix products and many leaves matter for a row |
| the frontier | elsewhere, for a deep tree in which few leaves matter for a row |
| dense: `functional`, in chunks | any other case |

The first two are *pruned*: they skip the leaves whose weight is negligible. All functions take finite rows
(rows, features) and parameters of one dtype.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .. import functional, losses
from ..kernels import calls, frontier, lazy
from ..kernels.eligibility import is_ordinary, is_plain
from ..losses import Loss
from . import costs, grouped

if TYPE_CHECKING:
    from ..kernels.scaling import Scaling

LeafLosses = Callable[[Tensor, Tensor], Tensor]  # from outputs (rows, leaves, outputs) and targets to (rows, leaves)

BACKENDS = ("auto", "dense", "frontier")

_MAX_DROPPED_WEIGHT = 1e-5
MAX_LOG_SPREAD = 50.0  # pruned paths blend float32 probabilities, which underflow not far beyond e**-50
_DENSE_CELLS = 2**24  # rows × leaves × outputs, at a time
_FRONTIER_LEAVES = 256  # a tree with fewer is cheap on the dense path
_FRONTIER_SHARE = 0.08  # of live leaves, up to which the frontier is the faster on a CPU
_PROBED_ROWS = 16  # on which that share is estimated
_MIN_PROBED_BATCH = 256  # the estimate slows a smaller batch noticeably, so it is made only where α promises a gain
_MIN_PROBED_ALPHA = 10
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

    def parameters(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """A method, since torch 2.6 cannot compile a named tuple's property."""
        return self.split_weight, self.split_threshold, self.leaf_bias, self.leaf_weight


class Plan(NamedTuple):
    """How the kernel takes a batch. With a `scaling`, the rows and the splits that it is given are raw."""

    arrays: calls.Arrays
    alpha: float
    tau: float
    scaling: "Scaling | None" = None
    scale_in_torch: Callable[..., tuple[Tensor, Tensor, Tensor]] | None = None  # takes `scaling` and the raw tensors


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
    from ..kernels import hard

    dtype = torch.promote_types(split_weight.dtype, torch.float32)
    weight = split_weight.to(dtype).contiguous().numpy()
    threshold = split_threshold.to(dtype).contiguous().numpy()
    children = calls.heap_children(len(threshold))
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
    if spread <= MAX_LOG_SPREAD:
        tau = cutoff(len(tree.leaf_bias), float(tree.alpha)) + spread
        path = _pruned_path(x, tree, tau)
        if path == "kernel":
            return kernel_blend(x, tree, _unscaled_plan(x, tree, tau))
        if path == "frontier":
            return _frontier_blend(x, tree, tau)
        if tree.loss.has_classes:
            return _in_chunks(partial(_probability_blend, tree=tree, tau=tau), _cells_of_product(tree), x)
    cells = tree.leaf_bias.numel() if tree.loss.has_classes else _cells_of_product(tree)
    return _in_chunks(partial(_dense_blend, tree=tree), cells, x)


def expected_loss(
    x: Tensor, target: Tensor, row_weight: Tensor, tree: SoftTree, custom: LeafLosses | None = None
) -> Tensor:
    """Σ_rows weight · Σ_t S_t · loss, with the tree's own loss or a `custom` one."""
    dense = partial(_dense_losses, tree=tree, custom=custom)
    if not (_may_prune(x, tree) and is_ordinary(target, row_weight)):
        return (dense(x, target) * row_weight).sum()
    if custom is None:
        tau = cutoff(len(tree.leaf_bias), float(tree.alpha))
        path = _pruned_path(x, tree, tau)
        if path == "kernel" and (target.requires_grad or row_weight.requires_grad):  # the kernel gives these none
            path = "frontier" if _has_few_live_leaves(x, tree, tau) else None
        if path == "kernel":
            return kernel_loss(x, target, row_weight, tree, _unscaled_plan(x, tree, tau))
        if path == "frontier":
            live, outputs = _live_outputs(x, tree, tau)
            return live.total(tree.loss.tensor_value(outputs, target[live.row]), len(x)) @ row_weight
    cells = len(tree.leaf_bias) if custom is None and _is_inner_product(tree) else tree.leaf_bias.numel()
    return (_in_chunks(dense, cells, x, target) * row_weight).sum()


def nan_unless_finite(result: Tensor, *parameters: Tensor | None) -> Tensor:
    """NaN, with NaN gradients, if any parameter is not finite: a pruned path may not have met the one that is not."""
    tensors = [tensor.detach() for tensor in parameters if tensor is not None]
    if is_plain(*tensors) and math.isfinite(sum(tensor.sum().item() for tensor in tensors)):  # the quick, usual case
        return result
    finite = torch.stack([tensor.isfinite().all() for tensor in tensors]).all()
    return result * torch.where(finite, 1.0, math.nan).to(result.dtype)


def _may_prune(x: Tensor, tree: SoftTree) -> bool:
    """The pruned paths look at values, and give α no gradient."""
    if tree.backend == "dense" or not is_ordinary(x, tree.alpha, *tree.parameters()):
        return False
    return len(x) > 0 and not tree.alpha.requires_grad


def _pruned_path(x: Tensor, tree: SoftTree, tau: float) -> Literal["kernel", "frontier"] | None:
    """None if the dense path is the fastest."""
    if tree.backend == "frontier":
        return "frontier" if len(tree.leaf_bias) > 1 else None
    if not _has_kernel(x):
        return "frontier" if _has_few_live_leaves(x, tree, tau) else None
    if costs.suits_kernel(*x.shape, *tree.leaf_bias.shape, tree.leaf_weight is not None, is_fused=False):
        return "kernel"
    is_worth_probing = len(x) >= _MIN_PROBED_BATCH or float(tree.alpha) >= _MIN_PROBED_ALPHA
    return "kernel" if is_worth_probing and _has_few_live_leaves(x, tree, tau) else None


def _has_kernel(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32


@torch.no_grad()
def _has_few_live_leaves(x: Tensor, tree: SoftTree, tau: float) -> bool:
    if len(tree.leaf_bias) < _FRONTIER_LEAVES:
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
    return -float(tree.loss.tensor_link(grouped.own_leaf_values(x, own, tree.leaf_bias, tree.leaf_weight)).min())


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


def _probability_blend(x: Tensor, tree: SoftTree, tau: float) -> Tensor:
    """`_dense_blend` for a classifier whose probabilities do not underflow. Constant leaves take one matrix product."""
    shares = functional.softmin(functional.violations(x, tree.split_weight, tree.split_threshold), tree.alpha)
    negligible = math.exp(-tau) / len(tree.leaf_bias)  # dropped, since products of denormal numbers are slow
    shares = torch.nn.functional.threshold(shares, negligible, 0.0)
    logits = tree.leaf_bias
    if tree.leaf_weight is not None:
        logits = functional.leaf_outputs(x, tree.leaf_bias, tree.leaf_weight)
    return functional.blend(shares, logits.softmax(dim=-1)).log()


def _dense_losses(x: Tensor, y: Tensor, tree: SoftTree, custom: LeafLosses | None = None) -> Tensor:
    """(rows,): each row's expected loss."""
    shares = functional.softmin(functional.violations(x, tree.split_weight, tree.split_threshold), tree.alpha)
    if custom is None and _is_inner_product(tree):  # one matrix product, and no rows × leaves × classes
        return functional.expected_loss(shares, -y @ tree.loss.tensor_link(tree.leaf_bias).T)
    outputs = leaf_outputs(x, tree.leaf_bias, tree.leaf_weight, tree.loss)
    leaf_losses = tree.loss.tensor_value(outputs, y.unsqueeze(-2)) if custom is None else custom(outputs, y)
    return functional.expected_loss(shares, leaf_losses)


def _is_inner_product(tree: SoftTree) -> bool:
    """Whether a leaf's loss is minus the inner product of the target and an output that is the same for every row."""
    return tree.loss.objective(linear=tree.leaf_weight is not None) == losses.INNER_PRODUCT


def _cells_of_product(tree: SoftTree) -> int:
    """The numbers that a row takes where constant leaves are blended by one matrix product."""
    return len(tree.leaf_bias) if tree.leaf_weight is None else tree.leaf_bias.numel()


def _in_chunks(function: Callable[..., Tensor], cells_per_row: int, *per_row: Tensor) -> Tensor:
    """Each chunk is computed again in the backward pass, so that only one is in memory at a time."""
    size = max(_DENSE_CELLS // cells_per_row, 1)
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


def kernel_blend(x: Tensor, tree: SoftTree, plan: Plan) -> Tensor:
    """A classifier's probabilities are blended. Unless the job is small, torch takes the logarithm of that, and the
    softmax of constant leaves."""
    if not tree.loss.has_classes:
        return _for_each_row(x, tree, plan, losses.BLEND, softmax=False)
    if calls.is_small(*plan.arrays.sizes, is_log_blend=True):
        return _for_each_row(x, tree, plan, calls.LOG_BLEND, softmax=True)
    if tree.leaf_weight is None:
        tree, plan = _with_leaves(tree.leaf_bias.softmax(dim=-1), tree, plan)
    return _for_each_row(x, tree, plan, losses.BLEND, softmax=tree.leaf_weight is not None).log()


def _for_each_row(x: Tensor, tree: SoftTree, plan: Plan, objective: int, softmax: bool) -> Tensor:
    kernels = lazy.module("autograd")
    job = calls.Job(plan.alpha, plan.tau, objective, softmax)
    step = kernels.Step(plan.arrays, job, plan.scaling, partial(_reference_blend, tree, plan, objective))
    return kernels.for_each_row(step, x, *tree.parameters())


def kernel_loss(x: Tensor, target: Tensor, row_weight: Tensor, tree: SoftTree, plan: Plan) -> Tensor:
    """`expected_loss` with the tree's own loss."""
    objective = tree.loss.objective(linear=tree.leaf_weight is not None)
    kernel_target, inner_product = target, None
    if objective == losses.INNER_PRODUCT:  # of the leaves' outputs and minus the target
        tree, plan = _with_leaves(tree.loss.tensor_link(tree.leaf_bias), tree, plan)
        kernel_target, inner_product = -target, _inner_product

    def reference(*tensors: Tensor) -> Tensor:
        rows, scaled_tree = _scaled(tree, plan, tensors)
        return _dense_losses(rows, kernel_target, scaled_tree, inner_product) @ row_weight

    kernels = lazy.module("autograd")
    job = calls.Job(plan.alpha, plan.tau, objective, objective == losses.CROSS_ENTROPY)
    step = kernels.Step(plan.arrays, job, plan.scaling, reference)
    return kernels.WeightedLoss.apply(step, kernel_target, row_weight, torch.is_grad_enabled(), x, *tree.parameters())


def _unscaled_plan(x: Tensor, tree: SoftTree, tau: float) -> Plan:
    return Plan(calls.arrays_of(x, *tree.parameters()), float(tree.alpha), tau)


def _with_leaves(outputs: Tensor, tree: SoftTree, plan: Plan) -> tuple[SoftTree, Plan]:
    """With constant leaves that have been through their link."""
    arrays = plan.arrays._replace(leaf_bias=calls.contiguous(outputs))
    return tree._replace(leaf_bias=outputs, loss=_NO_LINK), plan._replace(arrays=arrays)


def _reference_blend(tree: SoftTree, plan: Plan, objective: int, *tensors: Tensor) -> Tensor:
    blended = _dense_blend(*_scaled(tree, plan, tensors))
    return blended.exp() if tree.loss.has_classes and objective == losses.BLEND else blended


def _inner_product(outputs: Tensor, target: Tensor) -> Tensor:
    return (outputs * target.unsqueeze(-2)).sum(dim=-1)


def _scaled(tree: SoftTree, plan: Plan, tensors: tuple[Tensor, ...]) -> tuple[Tensor, SoftTree]:
    """The rows and the tree for the dense path, from the tensors that the kernel's function was given."""
    x, split_weight, split_threshold, leaf_bias, leaf_weight = tensors
    if plan.scale_in_torch is not None:
        x, split_weight, split_threshold = plan.scale_in_torch(plan.scaling, x, split_weight, split_threshold)
    alpha = x.new_tensor(plan.alpha)  # a scheduler may have changed the tree's by now
    return x, SoftTree(split_weight, split_threshold, leaf_bias, leaf_weight, alpha, tree.loss, tree.backend)
