"""What comes with a batch's rows: its mask, its targets and their weights, checked and flattened.

`shape` is that of the batch: x's, without its last axis. A bad value raises on the CPU. Elsewhere, to look at it
would mean waiting for the device or breaking the graph, so it makes the loss NaN.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import checks, losses
from ..torch_state import is_on_host
from .batch import only_rows

IGNORE_INDEX = -100  # as in torch's own losses

CustomLoss = Callable[[Tensor, Tensor], Tensor]  # a user's: of outputs and targets, with a result for each row


def row_mask(mask: Tensor | None, shape: torch.Size) -> Tensor | None:
    if mask is None:
        return None
    mask = _flat("mask", mask, shape)
    if mask.dtype == torch.bool:
        return mask.clone()  # which the layer may keep
    if is_on_host(mask):  # an additive attention mask would be read the wrong way round
        _checked(mask, ~(mask < 0), "mask must be True or 1 for a row that counts, and False or 0 for padding, got {}")
    return (mask != 0) ^ (mask < 0).any()  # where it cannot be refused, it is read as what it is


def weighted_targets(
    tree: Any, shape: torch.Size, y: Tensor, weights: Tensor | None, ignore_index: int, is_custom: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The targets (rows, ...); weights that sum to 1, or are all 0; and which rows count, or None if all do.

    For the tree's own loss the targets are (rows, outputs), with class indices made one-hot. A custom loss may take a
    target of any shape for each row.
    """
    checks.instance("y", y, Tensor, "a tensor")
    n_outputs, has_classes, dtype = tree.out_features, losses.for_task(tree.task).has_classes, tree.softmin_alpha.dtype
    per_row = (1,) if n_outputs == 1 and y.shape == shape else tuple(y.shape[len(shape) :])
    is_indices = has_classes and per_row == () and not y.is_floating_point()
    if y.shape[: len(shape)] != shape or not (is_custom or is_indices or per_row == (n_outputs,)):
        other = f" or integer class indices {tuple(shape)}" if has_classes else ""
        raise ValueError(f"y must have shape {(*shape, n_outputs)}{other}, got {tuple(y.shape)} of {y.dtype}")
    y = y.reshape(-1, *per_row)

    weights = None if weights is None else _flat("weights", weights, shape)
    if is_indices:
        counts = y.long() != ignore_index
        if not (is_on_host(counts) and counts.all()):
            weights = counts if weights is None else weights.masked_fill(~counts, 0)
    row_weight, counted = _normalized(weights, y, dtype)
    y = only_rows(counted, y.to(dtype) if y.dtype == torch.bool else y, 0)  # the others may hold anything
    if is_custom:
        return y, row_weight, counted
    if is_indices:
        y = _one_hot(y, n_outputs)
    elif has_classes:
        y = _checked(y, ~(y < 0), f"y of shape {(*shape, n_outputs)} must hold class probabilities, got {{}}")
    return y.to(dtype), row_weight if has_classes else row_weight / n_outputs, counted


def leaf_losses(loss: CustomLoss, outputs: Tensor, y: Tensor) -> Tensor:
    """(rows, leaves): a loss for a plain batch, applied to the leaves' `outputs` (rows, leaves, outputs)."""
    n_rows, n_leaves, _ = outputs.shape
    result = loss(outputs.flatten(0, 1), y.repeat_interleave(n_leaves, dim=0))
    if result.ndim == 0 or result.shape[0] != n_rows * n_leaves:
        raise ValueError(
            f"loss must return one result for each of its {n_rows * n_leaves} rows, "
            f"as with reduction='none', got shape {tuple(result.shape)}"
        )
    return (result.flatten(1).mean(dim=1) if result.ndim > 1 else result).reshape(n_rows, n_leaves)


def _normalized(weights: Tensor | None, y: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    if weights is None:
        return y.new_ones(y.shape[0], dtype=dtype) / y.shape[0], None
    if weights.dtype == torch.bool:
        return weights / weights.sum(dtype=dtype).clamp(min=1), weights.clone()
    weights = weights.to(dtype)
    is_valid = (weights >= 0) & (weights < math.inf)
    weights = _checked(weights, is_valid, "weights must be finite and not negative, got {}")
    return weights / weights.sum().clamp(min=torch.finfo(dtype).tiny), weights > 0


def _one_hot(y: Tensor, n_classes: int) -> Tensor:
    one_hot = y.unsqueeze(-1) == torch.arange(n_classes, device=y.device)
    if not is_on_host(y):
        return one_hot / one_hot.any(dim=1, keepdim=True)  # 0 / 0 for an index that is no class
    message = f"y must hold class indices from 0 to {n_classes - 1}, got {{}}: see ignore_index"
    _checked(y, (y >= 0) & (y < n_classes), message)
    return one_hot


def _flat(name: str, tensor: Tensor, shape: torch.Size) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.shape != shape:
        got = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor)
        raise ValueError(f"{name} must be a tensor of shape {tuple(shape)}, one entry per row of x, got {got}")
    return tensor.reshape(-1)


def _checked(values: Tensor, is_valid: Tensor, message: str) -> Tensor:
    if not is_on_host(values):
        return torch.where(is_valid, values, math.nan)
    if not is_valid.all():
        raise ValueError(message.format(values[~is_valid][0].item()))
    return values
