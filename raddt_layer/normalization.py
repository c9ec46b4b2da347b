"""Standardisation of the layer's input, and buffers that keep their precision."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from .ranks import SumOverRanks, data_parallel_group

MAX_MAGNITUDE = 1e15  # a row beyond this could overflow a float32 variance, so it is left out of the statistics

_MEMORY = 1152  # rows. With batches of 128 this is BatchNorm's momentum of 0.1.
_MIN_BATCH = 8  # standardising fewer rows by their own statistics erases the signal


class PreciseBuffers(nn.Module):
    """A module whose own buffers follow it between devices, but are not rounded by `.half()` or `.bfloat16()`."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        buffers = list(self.buffers(recurse=False))

        def convert(tensor: Tensor) -> Tensor:
            if not (tensor.is_floating_point() and any(tensor is buffer for buffer in buffers)):
                return fn(tensor)
            probe = fn(torch.empty(0, device=tensor.device, dtype=torch.float32))
            if probe.device.type == "mps":  # has no float64
                return tensor.to(torch.float32).to(probe.device)
            converted = fn(tensor)
            if converted.dtype.itemsize >= tensor.dtype.itemsize:
                return converted
            return tensor.to(probe.device, torch.float64 if tensor.ndim == 0 else torch.float32)

        return super()._apply(convert, recurse)


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


class Standardizer(PreciseBuffers):
    """(x - mean) / scale per feature, without learned terms. With `forgets`, the statistics follow recent rows."""

    running_mean: Tensor
    running_var: Tensor
    rows_seen: Tensor  # not "running_": SB3 averages such buffers into target networks, which fails for integers

    def __init__(self, n_features: int, forgets: bool, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.forgets = forgets
        dtype = torch.promote_types(dtype, torch.float32)
        self.register_buffer("running_mean", torch.zeros(n_features, device=device, dtype=dtype))
        self.register_buffer("running_var", torch.ones(n_features, device=device, dtype=dtype))
        self.register_buffer("rows_seen", torch.zeros((), device=device, dtype=torch.int64))

    def reset_parameters(self) -> None:
        self.running_mean.zero_()
        self.running_var.fill_(1)
        self.rows_seen.zero_()

    def statistics(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The stored mean and scale."""
        return self.running_mean.to(dtype), _scale(self.running_var.to(dtype))

    def forward(self, x: Tensor) -> Tensor:
        mean, scale = self.statistics(x.dtype)
        return (x - mean) / scale

    def by_batch(self, x: Tensor, counted: Tensor | None) -> Tensor:
        """Standardise (rows, features) by the statistics of the `counted` rows, and add those to the stored ones.

        Inside DistributedDataParallel the batch is that of all ranks.
        """
        count, mean, var = self.update(x, counted, data_parallel_group())
        if isinstance(count, Tensor):
            enough = count >= _MIN_BATCH
            mean, var = torch.where(enough, mean, self.running_mean), torch.where(enough, var, self.running_var)
        elif count < _MIN_BATCH:
            return self(x)
        return (x - mean) / _scale(var)

    def update(self, x: Tensor, counted: Tensor | None, group: Any = None) -> tuple[Tensor | int, Tensor, Tensor]:
        """Add the `counted` rows (None: all, at least one) to the stored statistics. Returns the rows' own."""
        count: Tensor | int
        if counted is None and group is None:
            count, mean = len(x), x.mean(dim=0)
            var = (x - mean).square().mean(dim=0)
        else:

            def total(tensor: Tensor) -> Tensor:
                return tensor.sum(dim=0) if group is None else SumOverRanks.apply(tensor.sum(dim=0), group)

            counted = x.new_ones(len(x), dtype=torch.bool) if counted is None else counted
            count, counted = total(counted), counted.unsqueeze(-1)
            mean = total(torch.where(counted, x, 0)) / count.clamp(min=1)
            var = total(torch.where(counted, x - mean, 0).square()) / count.clamp(min=1)
        with torch.no_grad():
            seen = self.rows_seen + count
            rate, shift = count / seen.clamp(min=1).to(self.running_mean.dtype), mean - self.running_mean
            self.running_var.mul_(1 - rate).add_(rate * (var + (1 - rate) * shift.square()))
            self.running_mean.add_(rate * shift)
            self.rows_seen.copy_(seen.clamp(max=_MEMORY) if self.forgets else seen)
        return count, mean, var


def _scale(var: Tensor) -> Tensor:
    # The floor keeps a dead feature from being amplified without limit. It shrinks with inputs that are all small.
    return (var + 1e-5 * var.detach().mean().clamp(1e-10, 1.0)).sqrt()
