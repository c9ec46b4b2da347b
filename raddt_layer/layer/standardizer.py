"""Standardisation of the layer's input, and buffers that keep their precision."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from ..kernels import lazy
from ..kernels.calls import LEAST_MEAN_VARIANCE, VARIANCE_FLOOR, contiguous
from ..kernels.eligibility import is_plain_single
from ..ranks import SumOverRanks, data_parallel_group

if TYPE_CHECKING:
    from ..kernels.scaling import Scaling

MAX_MAGNITUDE = 1e15  # a row beyond this could overflow a float32 variance, so it is left out of the statistics
REMEMBERED_BATCHES = 64  # calls of one layer that may wait for their backward pass under activation checkpointing

_MEMORY = 1152  # rows. With batches of 128 this is BatchNorm's momentum of 0.1.
_MIN_BATCH = 8  # standardising fewer rows by their own statistics erases the signal


class _Batch(NamedTuple):
    """What it takes to standardise a batch again as it was the first time."""

    column_sums: Tensor | None  # by which it is recognised; None for a batch that needs nothing but its own rows
    group: Any
    stored: tuple[Tensor, Tensor] | None  # the running mean and variance, if the batch may be too small for its own


class _Views(NamedTuple):
    """Arrays that share the memory of a standardiser's buffers."""

    statistics: tuple[np.ndarray, np.ndarray]  # the mean and the variance
    rows_seen: np.ndarray
    addresses: tuple[int, int, int]  # of the three, by which a buffer that was moved or replaced is noticed


_PLAIN_BATCH = _Batch(None, None, None)

# Kept outside the modules, as a process group can be neither copied nor pickled.
_recent_batches: WeakKeyDictionary[nn.Module, deque[_Batch]] = WeakKeyDictionary()
_known_views: WeakKeyDictionary[nn.Module, _Views] = WeakKeyDictionary()  # making them is a twentieth of a small step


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
        batch = self._first_pass(x)
        if batch is None:
            group = data_parallel_group()
            count, mean, var = self.update(x, counted, group)
            batch = self._remember(x, group, may_be_small=isinstance(count, Tensor) or count < _MIN_BATCH)
        else:
            count, mean, var = _moments(x, counted, batch.group)
        if batch.stored is not None:
            stored_mean, stored_var = batch.stored
            enough = torch.as_tensor(count >= _MIN_BATCH, device=x.device)
            mean = torch.where(enough, mean, stored_mean)
            var = torch.where(enough, var, stored_var)
        return (x - mean) / _scale(var)

    def update(self, x: Tensor, counted: Tensor | None, group: Any = None) -> tuple[Tensor | int, Tensor, Tensor]:
        """Add the `counted` rows (None: all, at least one) to the stored statistics. Returns the rows' own."""
        count, mean, var = _moments(x, counted, group)
        with torch.no_grad():
            seen = self.rows_seen + count
            rate = count / seen.clamp(min=1).to(self.running_mean.dtype)
            old_share = 1 - rate
            shift = mean - self.running_mean
            self.running_var.mul_(old_share).add_(rate * (var + old_share * shift.square()))
            self.running_mean.add_(rate * shift)
            self.rows_seen.copy_(seen.clamp(max=_MEMORY) if self.forgets else seen)
        return count, mean, var

    def views(self) -> _Views | None:
        """None unless the statistics are plain, contiguous float32."""
        buffers: Any = self._buffers  # quicker than the attributes
        mean = buffers.get("running_mean")
        var = buffers.get("running_var")
        rows_seen = buffers.get("rows_seen")
        if not type(mean) is type(var) is type(rows_seen) is Tensor or mean.requires_grad or var.requires_grad:
            return None
        addresses = (mean.data_ptr(), var.data_ptr(), rows_seen.data_ptr())
        views = _known_views.get(self)
        if views is not None and views.addresses == addresses:
            return views
        if not (is_plain_single(mean, var) and mean.is_contiguous() and var.is_contiguous()):
            return None
        views = _known_views[self] = _Views((mean.numpy(), var.numpy()), rows_seen.numpy(), addresses)
        return views

    def for_kernel(self, x: Tensor, by_batch: bool) -> "Scaling | None":
        """`forward` or `by_batch` of moderate rows that all count, for a kernel that must then run.

        None for a batch that needs torch, such as one of several ranks.
        """
        views = self.views()
        if views is None:
            return None
        stored = views.statistics
        kernels = lazy.module("scaling")
        if not by_batch:
            return kernels.Scaling(stored)
        first_pass = self._first_pass(x)
        if (data_parallel_group() if first_pass is None else first_pass.group) is not None:
            return None
        count = x.shape[0]
        if first_pass is not None:
            if count >= _MIN_BATCH:
                return kernels.Scaling(stored, share=0.0)
            return kernels.Scaling(stored if first_pass.stored is None else tuple(map(contiguous, first_pass.stored)))
        seen = views.rows_seen.item() + count
        views.rows_seen[()] = min(seen, _MEMORY) if self.forgets else seen
        scaling = kernels.Scaling(stored, count / seen)
        if count >= _MIN_BATCH:
            self._note(_PLAIN_BATCH)
            return scaling
        scaling.forward(contiguous(x))  # only to add the rows to the stored statistics
        self._remember(x, None, may_be_small=True)
        return kernels.Scaling(stored)

    def _remember(self, x: Tensor, group: Any, may_be_small: bool) -> _Batch:
        batch = _Batch(None, group, None)
        if may_be_small:  # so is any batch of several ranks, whose size Python does not know
            batch = _Batch(x.detach().sum(dim=0), group, (self.running_mean.clone(), self.running_var.clone()))
        if not torch.compiler.is_compiling():
            self._note(batch)
        return batch

    def _note(self, batch: _Batch) -> None:
        recent = _recent_batches.get(self)
        if recent is None:
            recent = _recent_batches[self] = deque(maxlen=REMEMBERED_BATCHES)
        recent.appendleft(batch)

    def _first_pass(self, x: Tensor) -> _Batch | None:
        """The call that this one repeats, if it comes in a backward pass, as those of activation checkpointing do.

        By then DistributedDataParallel's forward pass is over, and the running statistics have the batch already.
        """
        if not in_backward_pass() or self not in _recent_batches:
            return None
        recent = _recent_batches[self]
        sums = x.detach().sum(dim=0)
        for batch in recent:
            if batch.column_sums is not None and torch.equal(batch.column_sums.to(sums), sums):
                return batch
        return recent[0]  # a plain batch, or an encoder that does not give the same bits twice


def by_own_statistics(x: Tensor) -> Tensor:
    """Rows (rows, features), standardised by their own mean and variance."""
    _, mean, var = _moments(x, None, None)
    return (x - mean) / _scale(var)


def in_backward_pass() -> bool:
    return not torch.compiler.is_compiling() and backward_pass_number() != -1


def backward_pass_number() -> int:
    """Each call of `backward` has its own. It is -1 outside one."""
    return torch._C._current_graph_task_id()


def _moments(x: Tensor, counted: Tensor | None, group: Any) -> tuple[Tensor | int, Tensor, Tensor]:
    """The number, mean and variance of the `counted` rows of all ranks in `group`."""
    if counted is None and group is None:
        mean = x.mean(dim=0)
        return len(x), mean, (x - mean).square().mean(dim=0)

    def total(tensor: Tensor) -> Tensor:
        return tensor.sum(dim=0) if group is None else SumOverRanks.apply(tensor.sum(dim=0), group)

    counted = x.new_ones(len(x), dtype=torch.bool) if counted is None else counted
    count = total(counted)
    counted = counted.unsqueeze(-1)
    mean = total(torch.where(counted, x, 0)) / count.clamp(min=1)
    return count, mean, total(torch.where(counted, x - mean, 0).square()) / count.clamp(min=1)


def _scale(var: Tensor) -> Tensor:
    """The floor keeps a dead feature from being amplified without limit. It shrinks with inputs that are all small."""
    return (var + VARIANCE_FLOOR * var.detach().mean().clamp(LEAST_MEAN_VARIANCE, 1.0)).sqrt()
