"""The targets, weights and masks of a batch, checked and flattened to one entry per row."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels.eligibility import is_readable


def _flat(name: str, tensor: Tensor, shape: torch.Size) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.shape != shape:
        got = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor)
        raise ValueError(f"{name} must be a tensor of shape {tuple(shape)}, one entry per row of x, got {got}")
    return tensor.reshape(-1)


def row_mask(mask: Tensor | None, shape: torch.Size) -> Tensor | None:
    return None if mask is None else _flat("mask", mask, shape) != 0


def row_weights(weights: Tensor | None, shape: torch.Size, like: Tensor) -> tuple[Tensor, Tensor | None]:
    """Weights that sum to 1, or are all 0; and which rows count, or None if all do."""
    if weights is None:
        ones = like.new_ones(shape).reshape(-1)
        return ones / ones.shape[0], None
    weights = _flat("weights", weights, shape).to(like.dtype)
    if is_readable(weights) and len(bad := weights[~(weights.isfinite() & (weights >= 0))]):
        raise ValueError(f"weights must be finite and not negative, got {bad[0].item()}")
    return weights / weights.sum().clamp(min=torch.finfo(like.dtype).tiny), weights > 0


def rows(y: Tensor, shape: torch.Size, n_outputs: int, classify: bool, counted: Tensor | None, custom: bool) -> Tensor:
    """Class indices (rows,) or values (rows, outputs), with zeros in the rows that do not count.

    A custom loss may have targets of any shape per row.
    """
    if not isinstance(y, Tensor):
        raise TypeError(f"y must be a tensor, got {type(y)}")
    per_row = y.shape[len(shape) :]
    indices = classify and not y.is_floating_point() and per_row == ()
    one_output = n_outputs == 1 and per_row == ()
    if y.shape[: len(shape)] != shape or not (custom or indices or one_output or per_row == (n_outputs,)):
        other = f" or integer class indices {tuple(shape)}" if classify else ""
        raise ValueError(f"y must have shape {(*shape, n_outputs)}{other}, got {tuple(y.shape)} of {y.dtype}")
    y = y.reshape(-1, *((1,) if one_output else per_row))
    if counted is not None:
        y = torch.where(counted.reshape(-1, *[1] * (y.ndim - 1)), y, torch.zeros_like(y))
    if indices and not custom and is_readable(y) and len(bad := y[(y < 0) | (y >= n_outputs)]):
        raise ValueError(
            f"y must hold class indices from 0 to {n_outputs - 1}, got {bad[0].item()}: weight 0 ignores a row"
        )
    if classify and not (indices or custom) and is_readable(y) and len(bad := y[y < 0]):
        raise ValueError(f"y of shape {(*shape, n_outputs)} must hold class probabilities, got {bad[0].item()}")
    return y


def dense(y: Tensor, n_outputs: int, dtype: torch.dtype) -> Tensor:
    """(rows, outputs), with class indices made one-hot."""
    return (y.unsqueeze(-1) == torch.arange(n_outputs, device=y.device) if y.ndim == 1 else y).to(dtype)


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
        return (result.flatten(1).mean(dim=1) if result.ndim > 1 else result).reshape(n_rows, n_leaves)

    return losses
