"""Sums over the processes of a `torch.distributed` job. Each process is a *rank*."""

import atexit
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

_ERRORS_PASSED_ON = (TypeError, FileExistsError, MemoryError)  # any other reaches the other ranks as a ValueError


class Ranks:
    """The processes that fit one tree: all of the default group, or this one alone. All must make the same calls."""

    def __init__(self, together: bool = False) -> None:
        self.count = dist.get_world_size() if together else 1
        self.index = dist.get_rank() if together else 0  # this process's place among them, from 0
        self.device = torch.device("cpu")  # where sums are taken

    @classmethod
    def of_job(cls, distributed: bool | None, accelerator: torch.device | None) -> "Ranks":
        """The ranks that `fit_tree`'s arguments ask for. Under torchrun this starts the group if the script has not."""
        if distributed is False:
            return cls()
        if dist.is_available() and not dist.is_initialized() and dist.is_torchelastic_launched():
            on_cuda = accelerator is not None and accelerator.type == "cuda"
            dist.init_process_group("cpu:gloo,cuda:nccl" if on_cuda else "gloo")
            atexit.register(_end_default_group)
        has_group = dist.is_available() and dist.is_initialized()
        if distributed and not has_group:
            raise ValueError("distributed=True needs torchrun, or torch.distributed.init_process_group() before it")
        ranks = cls(together=has_group)
        if ranks.count > 1:
            ranks.device = _device_of_sums(dist.get_backend_config(), accelerator)
        return ranks

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block raises on one rank, it raises on all, and none is left waiting."""
        try:
            yield
        except Exception as error:
            kind = type(error) if type(error) in _ERRORS_PASSED_ON else ValueError
            self.gather(kind(f"rank {self.index}: {error}"))
            raise
        for error_elsewhere in self.gather(None):
            if error_elsewhere is not None:
                raise error_elsewhere

    def agree(self, options: dict[str, Any]) -> None:
        """Raise on all ranks unless all have the same value under each name."""
        first, *others = self.gather(options)
        for rank, other in enumerate(others, start=1):
            for name, value in first.items():
                if other[name] != value:
                    raise ValueError(
                        f"{name} must be the same on all ranks, but rank 0 has {value!r}, and rank {rank} has another: "
                        f"{other[name]!r}"
                    )

    def total(self, array: Any) -> np.ndarray:
        """The sum of all ranks' arrays, with the same bits on every rank."""
        if self.count == 1:
            return np.asarray(array)
        tensor = torch.tensor(np.asarray(array), device=self.device)
        with _explaining_a_lost_rank():
            dist.all_reduce(tensor)
        return tensor.numpy(force=True)

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, in the order of the ranks. Values are pickled, so they should be small."""
        values = [value] * self.count
        if self.count > 1:
            with _explaining_a_lost_rank():
                dist.all_gather_object(values, value)
        return values


def _end_default_group() -> None:
    if dist.is_initialized():  # the script may have ended it
        dist.destroy_process_group()


def _device_of_sums(config: str, accelerator: torch.device | None) -> torch.device:
    """A device that the group can sum on. `config` reads like "cpu:gloo,cuda:nccl"."""
    backends = dict(pair.split(":") for pair in config.split(","))
    if accelerator is not None and backends.get(accelerator.type, "gloo") != "gloo":  # gloo would copy to the CPU
        return accelerator
    return torch.device("cpu" if "cpu" in backends else next(iter(backends)))


@contextmanager
def _explaining_a_lost_rank() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(f"fit_tree stops, as another rank has died or does not answer: {error}") from None


class SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on the sum, so its gradient is summed too."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return SumOverRanks.apply(grad, ctx.group), None
