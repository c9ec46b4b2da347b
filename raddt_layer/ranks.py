"""Sums over the processes of a `torch.distributed` job."""

import atexit
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


class Ranks:
    """The processes that fit one tree: all of the default group, or this one alone. All must make the same calls."""

    device = torch.device("cpu")  # on which sums are taken

    def __init__(self, together: bool = False) -> None:
        self.count, self.index = (dist.get_world_size(), dist.get_rank()) if together else (1, 0)

    @classmethod
    def of_job(cls, distributed: bool | None, accelerator: torch.device | None) -> "Ranks":
        """Under torchrun this starts the default group, if the script has not."""
        ready = dist.is_available() and dist.is_initialized()
        if distributed is not False and not ready and dist.is_available() and dist.is_torchelastic_launched():
            dist.init_process_group("cpu:gloo,cuda:nccl" if accelerator and accelerator.type == "cuda" else "gloo")
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
            ready = True
        if distributed and not ready:
            raise ValueError("distributed=True needs torchrun, or torch.distributed.init_process_group() before it")
        ranks = cls(ready and distributed is not False)
        if ranks.count > 1:
            ranks.device = _device_of_sums(dist.get_backend_config(), accelerator)
        return ranks

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If one rank refuses its input, all do, and none is left waiting."""
        try:
            yield
        except Exception as error:
            kind = type(error) if type(error) in (TypeError, FileExistsError, MemoryError) else ValueError
            self.gather(kind(f"rank {self.index}: {error}"))
            raise
        if errors := [refusal for refusal in self.gather(None) if refusal]:
            raise errors[0]

    def agree(self, options: dict[str, Any]) -> None:
        first, *others = self.gather(options)
        for rank, theirs in enumerate(others, 1):
            for name, value in first.items():
                if theirs[name] != value:
                    raise ValueError(
                        f"{name} must be the same on all ranks, but rank 0 has {value!r}, and rank {rank} has another: "
                        f"{theirs[name]!r}"
                    )

    def total(self, array: Any) -> np.ndarray:
        """The same bits on every rank."""
        if self.count == 1:
            return np.asarray(array)
        tensor = torch.tensor(np.asarray(array), device=self.device)
        with _naming_the_dead():
            dist.all_reduce(tensor)
        return tensor.numpy(force=True)

    def gather(self, value: Any) -> list[Any]:
        """Each rank's small Python value."""
        values = [value] * self.count
        if self.count > 1:
            with _naming_the_dead():
                dist.all_gather_object(values, value)
        return values


def _device_of_sums(config: str, accelerator: torch.device | None) -> torch.device:
    """A device that the group can sum on. `config` reads like "cpu:gloo,cuda:nccl"."""
    backends = dict(pair.split(":") for pair in config.split(","))
    if accelerator is not None and backends.get(accelerator.type, "gloo") != "gloo":  # gloo would copy to the CPU
        return accelerator
    return torch.device("cpu" if "cpu" in backends else next(iter(backends)))


@contextmanager
def _naming_the_dead() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(f"fit_tree stops, as another rank has died or does not answer: {error}") from None


def data_parallel_group() -> Any:
    """The process group of the DistributedDataParallel whose forward pass is running, if all its ranks take part."""
    if torch.compiler.is_compiling() or (wrapper := DistributedDataParallel._get_active_ddp_module()) is None:
        return None
    return None if wrapper._join_config.enable else wrapper.process_group  # under join(), a rank may have left


class SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on the sum, so its gradient is summed too."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return SumOverRanks.apply(grad, ctx.group), None
