"""The short way through `train()`: a usual batch is checked, scaled and blended in one node of torch's graph.

Usual means float32 on the CPU, finite, with every row counted. Where matrix products blend sooner, the kernels only
scale. For any other batch these functions give None, having changed nothing, and the layer takes the steps one by one.
"""

import math
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from .. import functional
from ..kernels import calls, lazy
from ..kernels.eligibility import is_plain_single
from . import costs, dispatch
from .dispatch import Plan, SoftTree
from .replay import Call
from .standardizer import MAX_MAGNITUDE, MEMORY, MIN_BATCH, Standardizer, Statistics, moments

if TYPE_CHECKING:
    from ..kernels.scaling import Scaling

# The kernels scale on one thread, so with more than a few, torch takes a large batch or tree.
_FEW_THREADS = 2
_MAX_SCALED_CELLS = 2**16  # rows × features, and leaves × features


def blend(x: Tensor, tree: SoftTree, standardizer: Standardizer | None, call: Call | None) -> Tensor | None:
    """`dispatch.blend` of raw rows `x` and a `tree` with raw splits. A `call` adds the rows to the statistics."""
    route = _route(x, tree, standardizer, call, tree.loss.has_classes)
    if route is None:
        return None
    if isinstance(route, Plan):
        return dispatch.kernel_blend(x, tree, route)
    with torch.autocast("cpu", enabled=False):
        return dispatch.blend(*_scale_by_kernels(route, x, tree))


def expected_loss(
    x: Tensor, target: Tensor, row_weight: Tensor, tree: SoftTree, standardizer: Standardizer | None, call: Call | None
) -> Tensor | None:
    """`dispatch.expected_loss` in the same way. Autocast must be off."""
    route = _route(x, tree, standardizer, call, is_log_blend=False)
    if route is None:
        return None
    if isinstance(route, Plan):
        return dispatch.kernel_loss(x, target, row_weight, tree, route)
    rows, tree = _scale_by_kernels(route, x, tree)
    return dispatch.expected_loss(rows, target, row_weight, tree)


def log_shares(x: Tensor, weight: Tensor, threshold: Tensor, alpha: float) -> Tensor | None:
    """log S, (rows, leaves), with the splits scaled to unit norm, for a small batch. It checks no values."""
    if not is_plain_single(x, weight, threshold):
        return None
    rows = calls.contiguous(x)
    weights = calls.contiguous(weight)
    n_leaves = len(weights) + 1
    if (
        rows.shape[1:] != weights.shape[1:]
        or n_leaves == 1
        or not calls.is_small(len(rows), rows.shape[1], n_leaves, 0, False)
    ):
        return None
    kernels = lazy.module("autograd")
    arrays = calls.Arrays(rows, weights, calls.contiguous(threshold), np.empty((n_leaves, 0), np.float32), None)
    job = calls.Job(alpha, calls.UNPRUNED, calls.LOG_SHARES, False)
    step = kernels.Step(arrays, job, lazy.module("scaling").Scaling(), partial(_log_shares_in_torch, alpha))
    return kernels.for_each_row(step, x, weight, threshold, None, None)


def split_norms(weight: Tensor) -> Tensor:
    """What each split is divided by to have unit norm: 1 for a split of zeros."""
    norm = torch.linalg.vector_norm(weight, dim=1)
    return torch.where(norm > 0, norm, 1)


def unit_splits(weight: Tensor, threshold: Tensor) -> tuple[Tensor, Tensor]:
    norm = split_norms(weight)
    return weight / norm.unsqueeze(1), threshold / norm


def _route(
    x: Tensor, tree: SoftTree, standardizer: Standardizer | None, call: Call | None, is_log_blend: bool
) -> "Plan | Scaling | None":
    """A plan if the kernels take the whole step, and a scaling if they only scale. The sizes are judged first."""
    weight, threshold, bias, slopes, alpha, _, _ = tree
    if not is_plain_single(x, weight, threshold, bias, slopes) or alpha.requires_grad:
        return None
    n_rows, n_features = x.shape
    n_leaves, n_outputs = bias.shape
    sizes = (n_rows, n_features, n_leaves, n_outputs, slopes is not None)
    is_small_log_blend = is_log_blend and calls.is_small(*sizes, is_log_blend=True)
    cutoff_needs_rows = is_log_blend and slopes is not None and not is_small_log_blend
    takes_kernel = not cutoff_needs_rows and costs.suits_kernel(*sizes, is_fused=True)
    if n_rows == 0 or not (takes_kernel if standardizer is None else _suits_scaling(n_rows, n_features, n_leaves)):
        return None

    arrays = calls.arrays_of(x, weight, threshold, bias, slopes)
    if not _is_moderate(arrays):
        return None
    spread = 0.0  # by which τ grows: see `dispatch.blend`
    if is_log_blend and takes_kernel:
        spread = math.log(n_outputs) if is_small_log_blend else _log_spread(arrays.leaf_bias)
    scaling = None
    if standardizer is not None:
        scaling = _scaling(arrays.x, standardizer, call)
        if scaling is None:
            return None
    if not takes_kernel or spread > dispatch.MAX_LOG_SPREAD:
        return scaling
    sharpness = alpha.item()
    tau = dispatch.cutoff(n_leaves, sharpness) + spread
    return Plan(arrays, sharpness, tau, scaling, None if scaling is None else _scale_in_torch)


def _scaling(x: np.ndarray, standardizer: Standardizer, call: Call | None) -> "Scaling | None":
    """`Statistics.by_batch`, or without a `call` the stored statistics, for a kernel that must then run.

    None for a batch that needs torch, such as one of several ranks.
    """
    statistics = standardizer.running if call is None else Statistics(*call.state)
    stored = stored_arrays(statistics)
    if stored is None or (call is not None and call.group is not None):
        return None
    kernels = lazy.module("scaling")
    if call is None:
        return kernels.Scaling(stored)
    seen = int(statistics.rows_seen) + len(x)
    statistics.rows_seen.fill_(min(seen, MEMORY))
    scaling = kernels.Scaling(stored, len(x) / seen)
    if len(x) >= MIN_BATCH:
        return scaling
    scaling.forward(x)  # only to add the rows to the stored statistics
    return kernels.Scaling(stored)


def stored_arrays(statistics: Statistics) -> tuple[np.ndarray, ...] | None:
    """Views of the mean, the variance and its peak. None unless they are plain, contiguous float32."""
    tensors = statistics[:3]
    if is_plain_single(*tensors) and all(tensor.is_contiguous() and not tensor.requires_grad for tensor in tensors):
        return tuple(tensor.numpy() for tensor in tensors)
    return None


def _suits_scaling(n_rows: int, n_features: int, n_leaves: int) -> bool:
    return max(n_rows, n_leaves) * n_features <= _MAX_SCALED_CELLS or torch.get_num_threads() <= _FEW_THREADS


def _is_moderate(arrays: calls.Arrays) -> bool:
    """Whether all entries together are small enough for the statistics. NaN is not."""
    sum_of_squares = lazy.module("scaling").sum_of_squares
    total = 0.0
    for array in arrays:
        if array is not None:
            total += sum_of_squares(array.ravel())
    return total < MAX_MAGNITUDE**2


def _log_spread(logits: np.ndarray) -> float:
    """A bound on minus the least log-probability that any constant leaf gives."""
    return float(logits.max() - logits.min()) + math.log(logits.shape[1])


def _scale_by_kernels(scaling: "Scaling", x: Tensor, tree: SoftTree) -> tuple[Tensor, SoftTree]:
    kernels = lazy.module("scaled")
    rows = kernels.StandardizedRows.apply(partial(_standardize_in_torch, scaling), scaling, x)
    weight, threshold = kernels.UnitSplits.apply(unit_splits, tree.split_weight, tree.split_threshold)
    alpha = tree.alpha.clone()  # a scheduler may change it before the backward pass
    return rows, tree._replace(split_weight=weight, split_threshold=threshold, alpha=alpha)


def _scale_in_torch(scaling: "Scaling", x: Tensor, weight: Tensor, threshold: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _standardize_in_torch(scaling, x), *unit_splits(weight, threshold)


def _standardize_in_torch(scaling: "Scaling", x: Tensor) -> Tensor:
    if scaling.by_batch:
        _, mean, var = moments(x, None, None)
        floor = (torch.from_numpy(scaling.used[1] ** -2) - x.detach().double().var(dim=0, correction=0)).clamp(min=0)
        return (x - mean) / (var + floor.float()).sqrt()
    mean, inverse_scale = torch.from_numpy(scaling.used).float()
    return (x - mean) * inverse_scale


def _log_shares_in_torch(alpha: float, x: Tensor, weight: Tensor, threshold: Tensor, *_: None) -> Tensor:
    return torch.log_softmax(-alpha * functional.violations(x, *unit_splits(weight, threshold)), dim=-1)
