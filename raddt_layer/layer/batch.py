"""A batch: its rows as the backends take them, and its targets, weights and mask, checked and flattened.

`shape` is that of the batch: x's, without its last axis. A bad value raises on the CPU. Elsewhere, to look at it
would mean waiting for the device or breaking the graph, so it makes the loss NaN.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..losses import Loss
from ..torch_state import is_on_host
from .standardizer import MAX_MAGNITUDE, Statistics

LeafLosses = Callable[[Tensor, Tensor], Tensor]  # from outputs (rows, leaves, outputs) and targets to (rows, leaves)


class Batch(NamedTuple):
    """Raw rows, and how to standardise them."""

    rows: Tensor  # (rows, features)
    statistics: Statistics | None  # None if the rows are to stay as they are
    finite: Tensor | None = None  # (rows,): which rows were finite, or None if all
    counted: Tensor | None = None  # (rows,): which may enter the statistics, or None if all
    adapts: bool = False  # whether they are standardised by the counted rows, which then join `statistics`
    group: Any = None  # the ranks that share the batch, or None

    def screened(self) -> "Batch":
        """With zeros for the rows that would make every gradient NaN. Those and huge ones do not count."""
        if is_on_host(self.rows) and self.rows.numel():
            cells = self.rows.numpy(force=True)
            if np.vdot(cells, cells) < MAX_MAGNITUDE**2:
                return self
        size = self.rows.detach().abs().amax(dim=-1)
        finite, moderate = size < math.inf, size < MAX_MAGNITUDE
        harmless = finite if self.counted is None else finite & (moderate | self.counted)  # padding may be huge
        counted = moderate if self.counted is None else moderate & self.counted
        return self._replace(rows=torch.where(harmless.unsqueeze(-1), self.rows, 0), finite=finite, counted=counted)

    def standardized(self) -> "Batch":
        """With the rows that the parameters act on."""
        if self.statistics is None:
            return self
        if self.adapts:
            return Batch(self.statistics.by_batch(self.rows, self.counted, self.group), None)
        mean, scale = self.statistics.stored(self.rows.dtype)
        return Batch((self.rows - mean) / scale, None)


def nan_where_not(is_defined: Tensor | None, per_row: Tensor) -> Tensor:
    """`per_row` (rows, ...), with NaN in the rows where `is_defined` (rows,) is False. None stands for all True."""
    if is_defined is None:
        return per_row
    return torch.where(is_defined.reshape(-1, *[1] * (per_row.ndim - 1)), per_row, math.nan)


def row_mask(mask: Tensor | None, shape: torch.Size) -> Tensor | None:
    if mask is None:
        return None
    mask = _flat("mask", mask, shape)
    if mask.dtype == torch.bool:
        return mask.clone()  # which the layer may keep
    if is_on_host(mask):  # an additive attention mask would be read the wrong way round
        _refuse(mask[mask < 0], "mask must be True or 1 for a row that counts, and False or 0 for padding, got {}")
    return (mask != 0) ^ (mask < 0).any()  # where it cannot be refused, it is read as what it is


def row_weights(weights: Tensor | None, shape: torch.Size, like: Tensor) -> tuple[Tensor, Tensor | None]:
    """Weights that sum to 1, or are all 0; and which rows count, or None if all do."""
    if weights is None:
        ones = like.new_ones(shape).reshape(-1)
        return ones / ones.shape[0], None
    weights = _flat("weights", weights, shape)
    if weights.dtype == torch.bool:
        return weights / weights.sum(dtype=like.dtype).clamp(min=1), weights.clone()
    weights = weights.to(like.dtype)
    weights = _checked(
        weights, (weights >= 0) & (weights < math.inf), "weights must be finite and not negative, got {}"
    )
    return weights / weights.sum().clamp(min=torch.finfo(like.dtype).tiny), weights > 0


def without_ignored(weights: Tensor | None, y: Tensor, shape: torch.Size, ignore_index: int) -> Tensor | None:
    """The weights, with 0 for each row whose class index is `ignore_index`."""
    if _shape_per_row(y, shape) != () or y.is_floating_point():
        return weights
    counts = y.long() != ignore_index
    if is_on_host(counts) and counts.all():
        return weights
    return counts if weights is None else _flat("weights", weights, shape).reshape(shape).masked_fill(~counts, 0)


def for_own_loss(y: Tensor, shape: torch.Size, n_outputs: int, loss: Loss, counted: Tensor | None) -> Tensor:
    """(rows, outputs), with class indices made one-hot."""
    per_row = _shape_per_row(y, shape)
    is_indices = loss.has_classes and not y.is_floating_point() and per_row == ()
    is_one_output = n_outputs == 1 and per_row == ()
    if not (is_indices or is_one_output or per_row == (n_outputs,)):
        raise _wrong_shape(y, shape, n_outputs, loss)
    y = _counted_only(y.reshape(-1) if is_indices else y.reshape(-1, n_outputs), counted)
    if is_indices:
        one_hot = y.unsqueeze(-1) == torch.arange(n_outputs, device=y.device)
        if not is_on_host(y):
            return one_hot / one_hot.any(dim=1, keepdim=True)  # 0 / 0 for an index that is no class
        message = f"y must hold class indices from 0 to {n_outputs - 1}, got {{}}: see ignore_index"
        _refuse(y[(y < 0) | (y >= n_outputs)], message)
        return one_hot
    if loss.has_classes:
        return _checked(y, ~(y < 0), f"y of shape {(*shape, n_outputs)} must hold class probabilities, got {{}}")
    return y


def for_custom_loss(y: Tensor, shape: torch.Size, n_outputs: int, loss: Loss, counted: Tensor | None) -> Tensor:
    """(rows, ...): a user's loss may take a target of any shape for each row."""
    per_row = _shape_per_row(y, shape)
    if per_row is None:
        raise _wrong_shape(y, shape, n_outputs, loss)
    if n_outputs == 1 and per_row == ():
        per_row = (1,)
    return _counted_only(y.reshape(-1, *per_row), counted)


def per_leaf(loss: Callable[[Tensor, Tensor], Tensor]) -> LeafLosses:
    """Apply a loss for a plain batch to leaf outputs (rows, leaves, outputs), giving (rows, leaves)."""

    def losses(outputs: Tensor, y: Tensor) -> Tensor:
        n_rows, n_leaves, _ = outputs.shape
        result = loss(outputs.flatten(0, 1), y.repeat_interleave(n_leaves, dim=0))
        if result.ndim == 0 or result.shape[0] != n_rows * n_leaves:
            raise ValueError(
                f"loss must return one result for each of its {n_rows * n_leaves} rows, "
                f"as with reduction='none', got shape {tuple(result.shape)}"
            )
        if result.ndim > 1:
            result = result.flatten(1).mean(dim=1)
        return result.reshape(n_rows, n_leaves)

    return losses


def _flat(name: str, tensor: Tensor, shape: torch.Size) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.shape != shape:
        got = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor)
        raise ValueError(f"{name} must be a tensor of shape {tuple(shape)}, one entry per row of x, got {got}")
    return tensor.reshape(-1)


def _shape_per_row(y: Tensor, shape: torch.Size) -> tuple[int, ...] | None:
    """None if `y` does not have one target for each row."""
    if not isinstance(y, Tensor):
        raise TypeError(f"y must be a tensor, got {type(y)}")
    return tuple(y.shape[len(shape) :]) if y.shape[: len(shape)] == shape else None


def _wrong_shape(y: Tensor, shape: torch.Size, n_outputs: int, loss: Loss) -> ValueError:
    other = f" or integer class indices {tuple(shape)}" if loss.has_classes else ""
    return ValueError(f"y must have shape {(*shape, n_outputs)}{other}, got {tuple(y.shape)} of {y.dtype}")


def _counted_only(y: Tensor, counted: Tensor | None) -> Tensor:
    """With zeros in the rows that do not count, which may hold anything."""
    if counted is None:
        return y
    return torch.where(counted.reshape(-1, *[1] * (y.ndim - 1)), y, torch.zeros_like(y))


def _checked(values: Tensor, is_valid: Tensor, message: str) -> Tensor:
    if not is_on_host(values):
        return torch.where(is_valid, values, math.nan)
    _refuse(values[~is_valid], message)
    return values


def _refuse(bad_values: Tensor, message: str) -> None:
    if len(bad_values):
        raise ValueError(message.format(bad_values[0].item()))
