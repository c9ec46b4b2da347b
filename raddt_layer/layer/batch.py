"""A batch of rows as the backends take it, the running statistics that standardise it, and the dtypes of the work.

Half precision would flip splits, so all routing is in float32 at least.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import threshold

from ..kernels.layout import LEAST_MEAN_VARIANCE, LEAST_VARIANCE, MEMORY, MIN_BATCH, ROUNDING_NOISE, VARIANCE_FLOOR
from ..ranks import SumOverRanks
from ..torch_state import is_on_host, is_ordinary

MAX_MAGNITUDE = 1e15  # a row beyond this could overflow a float32 variance, so it is left out of the statistics


class Batch(NamedTuple):
    """Raw rows, and how to standardise them."""

    rows: Tensor  # (rows, features)
    statistics: "Statistics | None"  # None if the rows are to stay as they are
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
        return self._replace(rows=only_rows(harmless, self.rows, 0), finite=finite, counted=counted)

    def standardized(self) -> "Batch":
        """With the rows that the parameters act on."""
        if self.statistics is None:
            return self
        if self.adapts:
            return Batch(self.statistics.by_batch(self.rows, self.counted, self.group), None)
        mean, scale = self.statistics.stored(self.rows.dtype)
        return Batch((self.rows - mean) / scale, None)


class Statistics(NamedTuple):
    """The running statistics of the features. They change in place."""

    mean: Tensor
    var: Tensor
    peak_var: Tensor  # the most that `var` has been, up to 1. It is 0 for a feature that has never varied
    rows_seen: Tensor

    def scale(self, var: Tensor) -> Tensor:
        """What features of this variance are divided by.

        The floor keeps a feature that has died from being amplified without limit. It shrinks with inputs that are
        all small, and for a feature that has always been small, whose units are then to blame.
        """
        typical = var.detach().mean().clamp(LEAST_MEAN_VARIANCE, 1.0)
        peak = one_for_zero(self.peak_var.to(var.dtype))  # 1 for a feature that has never varied
        return var.add(peak.minimum(typical), alpha=VARIANCE_FLOOR).sqrt()

    def stored(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The running mean and scale."""
        return self.mean.to(dtype), self.scale(self.var.to(dtype))

    def add(self, x: Tensor, counted: Tensor | None, group: Any, forgets: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Take in the `counted` rows (None: all, at least one) of the ranks in `group`. Returns their `moments`."""
        count, mean, var = moments(x, counted, group)
        with torch.no_grad():
            rate = count / self.rows_seen.add_(count.long()).clamp(min=1)
            shift = mean - self.mean
            move = rate * shift
            self.mean.add_(move)
            self.var.addcmul_(move, shift).lerp_(var, rate)
            has_varied = self.var.addcmul(self.mean, self.mean, value=-(ROUNDING_NOISE**2)) > LEAST_VARIANCE
            self.peak_var.clamp_(self.var * has_varied, self.rows_seen.clamp(max=1))  # so 0 before the first row
            if forgets:
                self.rows_seen.clamp_(max=MEMORY)
        return count, mean, var

    def by_batch(self, x: Tensor, counted: Tensor | None, group: Any) -> Tensor:
        """Standardise (rows, features) by the statistics of the `counted` rows, which are added to the running ones."""
        is_by_hand = counted is not None and group is None and is_ordinary(x)
        count, mean, var = self.add(x.detach() if is_by_hand else x, counted, group, forgets=True)
        if counted is not None or group is not None or len(x) < MIN_BATCH:
            is_enough = count >= MIN_BATCH
            mean, var = mean.where(is_enough, self.mean), var.where(is_enough, self.var)
        if is_by_hand:
            return _ByCountedRows.apply(x, mean, self.scale(var), counted, count)
        return (x - mean) / self.scale(var)


class _ByCountedRows(torch.autograd.Function):
    """(x - mean) / scale, with BatchNorm's gradient for statistics of the `counted` rows only.

    torch's own takes no mask, and autograd needs three times the operators, each of which a device must launch.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, mean: Tensor, scale: Tensor, counted: Tensor, count: Tensor) -> Tensor:
        rows = (x - mean).div_(scale)
        ctx.save_for_backward(x, rows, scale, counted, count)
        return rows

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, rows, scale, counted, count = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative, the scale must follow x
            _, _, var = moments(x, counted, None)
            scale = (scale.square() + (var - var.detach()) * (count >= MIN_BATCH)).sqrt()
        divisor = threshold(count, MIN_BATCH - 1, math.inf)  # too few rows gave no statistics
        by_statistics = grad.sum(dim=0).addcmul(rows, (grad * rows).sum(dim=0))  # may overflow for a huge row
        of_counted = grad.addcdiv(by_statistics, divisor, value=-1)
        return of_counted.where(counted.unsqueeze(1), grad) / scale, None, None, None, None


class Standardizer(nn.Module):
    """Holds the `Statistics` by which a tree's rows become (x - mean) / scale."""

    running_mean: Tensor
    running_var: Tensor
    running_peak_var: Tensor
    rows_seen: Tensor  # not "running_": SB3 averages such buffers into target networks, which fails for integers

    def __init__(self, n_features: int, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(n_features, device=device, dtype=dtype))
        self.register_buffer("running_var", torch.ones(n_features, device=device, dtype=dtype))
        self.register_buffer("running_peak_var", torch.zeros(n_features, device=device, dtype=dtype))
        self.register_buffer("rows_seen", torch.zeros((), device=device, dtype=torch.int64))

    def reset_parameters(self) -> None:
        self.running_mean.zero_()
        self.running_var.fill_(1)
        self.running_peak_var.zero_()
        self.rows_seen.zero_()

    @property
    def running(self) -> Statistics:
        own: Any = self._buffers  # as attributes, they would take a thirtieth of a small step
        return Statistics(own["running_mean"], own["running_var"], own["running_peak_var"], own["rows_seen"])


def moments(x: Tensor, counted: Tensor | None, group: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The number, mean and variance of the `counted` rows of all ranks in `group`. All rows must be finite."""
    if counted is None and group is None:
        mean = x.mean(dim=0)
        return x.new_full((), len(x)), mean, (x - mean).square().mean(dim=0)

    def total(tensor: Tensor) -> Tensor:
        own = tensor.sum(dim=0, dtype=x.dtype)
        return own if group is None else SumOverRanks.apply(own, group)

    counted = x.new_ones(len(x), dtype=torch.bool) if counted is None else counted
    count = total(counted)
    counted, divisor = counted.unsqueeze(-1), count.clamp(min=1)
    mean = total(x * counted) / divisor
    return count, mean, total(((x - mean) * counted).square()) / divisor


def only_rows(kept: Tensor | None, per_row: Tensor, otherwise: float = math.nan) -> Tensor:
    """`per_row` (rows, ...), with `otherwise` in the rows that are not `kept` (rows,). None keeps all."""
    return per_row if kept is None else torch.where(kept.reshape(-1, *[1] * (per_row.ndim - 1)), per_row, otherwise)


def one_for_zero(sizes: Tensor) -> Tensor:
    """`threshold` is a single operator, but the tracing ONNX exporter cannot write it."""
    return torch.where(sizes > 0, sizes, 1) if torch.jit.is_tracing() else threshold(sizes, 0.0, 1.0)


def single(tensor: Tensor) -> Tensor:
    """In float32, if it is in half precision."""
    return tensor if tensor.dtype.itemsize >= 4 else tensor.float()


def keeping_single(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """`convert(tensor)`, in float32 if that would be in half precision."""
    converted = convert(tensor)
    is_half = converted.is_floating_point() and converted.dtype.itemsize < 4
    return tensor.float().to(converted.device) if is_half else converted


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def full_precision(x: Tensor) -> AbstractContextManager[Any]:
    """Turns autocast off."""
    kind = "cpu" if x.is_cpu else x.device.type
    return torch.autocast(kind, enabled=False) if kind != "meta" and torch.is_autocast_enabled(kind) else nullcontext()
