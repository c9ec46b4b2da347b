"""The short way through `train()`: a usual batch is checked, scaled and blended in one node of torch's graph.

Usual means float32 on the CPU, finite, with every row counted. For any other batch these functions give None, having
changed nothing, and the layer takes the steps one by one.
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
from .standardizer import MAX_MAGNITUDE, Standardizer, by_own_statistics

if TYPE_CHECKING:
    from ..kernels.scaling import Scaling

_MAX_SCALED_CELLS = 2**16  # rows × features, and splits × features. Torch scales more than that as quickly


def plan(x: Tensor, tree: SoftTree, standardizer: Standardizer | None, by_batch: bool, is_blend: bool) -> Plan | None:
    """How the kernels take raw rows `x` and a `tree` with raw splits. `by_batch` adds the rows to the statistics."""
    weight, threshold, bias, slopes, alpha, loss, _ = tree
    if not is_plain_single(x, weight, threshold, bias, slopes) or alpha.requires_grad:
        return None
    blends_classes = is_blend and loss.has_classes
    if blends_classes and slopes is not None:  # the cutoff then depends on the standardised rows
        return None
    arrays = calls.arrays_of(x, weight, threshold, bias, slopes)
    sizes = (*arrays.x.shape, *arrays.leaf_bias.shape)
    if len(arrays.x) == 0 or not costs.suits_kernel(*sizes, slopes is not None, is_fused=True):
        return None
    if standardizer is not None and max(arrays.x.size, arrays.split_weight.size) > _MAX_SCALED_CELLS:
        return None
    if not _is_moderate(arrays):
        return None
    sharpness = alpha.item()
    tau = dispatch.cutoff(len(arrays.leaf_bias), sharpness)
    if blends_classes:
        spread = _log_spread(arrays.leaf_bias)
        if spread > dispatch.MAX_LOG_SPREAD:
            return None
        tau += spread
    if standardizer is None:
        return Plan(arrays, sharpness, tau)
    scaling = standardizer.for_kernel(x, by_batch)
    return None if scaling is None else Plan(arrays, sharpness, tau, scaling, _scale_in_torch)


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


def _is_moderate(arrays: calls.Arrays) -> bool:
    """Whether all entries together are small enough for the statistics. NaN is not."""
    total = 0.0
    for array in arrays:
        if array is not None:
            total += float(np.vdot(array, array))
    return total < MAX_MAGNITUDE**2


def _log_spread(logits: np.ndarray) -> float:
    """A bound on minus the least log-probability that any constant leaf gives."""
    return float(logits.max() - logits.min()) + math.log(logits.shape[1])


def _scale_in_torch(scaling: "Scaling", x: Tensor, weight: Tensor, threshold: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if scaling.by_batch:
        return by_own_statistics(x), *unit_splits(weight, threshold)
    mean, inverse_scale = torch.from_numpy(scaling.used).float()
    return (x - mean) * inverse_scale, *unit_splits(weight, threshold)


def _log_shares_in_torch(alpha: float, x: Tensor, weight: Tensor, threshold: Tensor, *_: None) -> Tensor:
    return torch.log_softmax(-alpha * functional.violations(x, *unit_splits(weight, threshold)), dim=-1)
