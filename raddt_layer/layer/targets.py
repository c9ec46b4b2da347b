"""The targets, weights and masks of a batch, checked and flattened to one entry per row.

`shape` is that of the batch: x's, without its last axis. Values are checked only where Python may read them.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels.eligibility import is_readable
from ..losses import Loss


def row_mask(mask: Tensor | None, shape: torch.Size) -> Tensor | None:
    if mask is None:
        return None
    mask = _flat("mask", mask, shape)
    if mask.dtype != torch.bool and is_readable(mask):  # an additive attention mask would be read the wrong way round
        _refuse(mask[mask < 0], "mask must be True or 1 for a row that counts, and False or 0 for padding, got {}")
    return mask != 0


def row_weights(weights: Tensor | None, shape: torch.Size, like: Tensor) -> tuple[Tensor, Tensor | None]:
    """Weights that sum to 1, or are all 0; and which rows count, or None if all do."""
    if weights is None:
        ones = like.new_ones(shape).reshape(-1)
        return ones / ones.shape[0], None
    weights = _flat("weights", weights, shape).to(like.dtype)
    if is_readable(weights):
        _refuse(weights[~(weights.isfinite() & (weights >= 0))], "weights must be finite and not negative, got {}")
    return weights / weights.sum().clamp(min=torch.finfo(like.dtype).tiny), weights > 0


def without_ignored(weights: Tensor | None, y: Tensor, shape: torch.Size, ignore_index: int) -> Tensor | None:
    """The weights, with 0 for each row whose class index is `ignore_index`."""
    if _shape_per_row(y, shape) != () or y.is_floating_point():
        return weights
    ignored = y.long() == ignore_index
    if is_readable(ignored) and not ignored.any():
        return weights
    return ~ignored if weights is None else _flat("weights", weights, shape).reshape(shape).masked_fill(ignored, 0)


def for_own_loss(y: Tensor, shape: torch.Size, n_outputs: int, loss: Loss, counted: Tensor | None) -> Tensor:
    """(rows, outputs), with class indices made one-hot."""
    per_row = _shape_per_row(y, shape)
    is_indices = loss.has_classes and not y.is_floating_point() and per_row == ()
    is_one_output = n_outputs == 1 and per_row == ()
    if not (is_indices or is_one_output or per_row == (n_outputs,)):
        raise _wrong_shape(y, shape, n_outputs, loss)
    y = _counted_only(y.reshape(-1) if is_indices else y.reshape(-1, n_outputs), counted)
    if is_indices:
        if is_readable(y):
            message = f"y must hold class indices from 0 to {n_outputs - 1}, got {{}}: see ignore_index"
            _refuse(y[(y < 0) | (y >= n_outputs)], message)
        return y.unsqueeze(-1) == torch.arange(n_outputs, device=y.device)
    if loss.has_classes and is_readable(y):
        _refuse(y[y < 0], f"y of shape {(*shape, n_outputs)} must hold class probabilities, got {{}}")
    return y


def for_custom_loss(y: Tensor, shape: torch.Size, n_outputs: int, loss: Loss, counted: Tensor | None) -> Tensor:
    """(rows, ...): a user's loss may take a target of any shape for each row."""
    per_row = _shape_per_row(y, shape)
    if per_row is None:
        raise _wrong_shape(y, shape, n_outputs, loss)
    if n_outputs == 1 and per_row == ():
        per_row = (1,)
    return _counted_only(y.reshape(-1, *per_row), counted)


def per_leaf(loss: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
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


def _refuse(bad_values: Tensor, message: str) -> None:
    if len(bad_values):
        raise ValueError(message.format(bad_values[0].item()))
