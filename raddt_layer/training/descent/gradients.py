"""The gradient of the expected loss on one thread's or device's minibatches."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from ...kernels import frontier
from ..data.problem import Problem
from .annealing import Descent, grouped_order

if TYPE_CHECKING:
    from ...kernels.softmin import Parameters, Settings


class KernelBatches:
    """`rows` dealt into `count` minibatches for the tree of `descent`."""

    def __init__(
        self, rows: Problem, count: int, descent: Descent, settings: "Settings", rng: np.random.Generator
    ) -> None:
        from ...kernels import softmin

        self.x, self.y, self.weight = softmin.pad(rows.x), rows.y.astype(np.float32), rows.weight.astype(np.float32)
        self.y *= -1 if settings.objective == softmin.INNER_PRODUCT else 1
        self.children, self.settings, self.losses = descent.children, settings, np.zeros((len(rows), 1), np.float32)
        self.batches = np.array_split(self._order(descent, rng), count)

    def _order(self, descent: Descent, rng: np.random.Generator) -> np.ndarray:
        return grouped_order(self.x, self.children, descent.parameters, rng)

    def add_gradient(self, index: int, parameters: "Parameters", grads: "Parameters") -> None:
        from ...kernels import softmin

        rows = (self.batches[index], self.x, self.y, self.weight, self.children)
        softmin.sweep(*rows, parameters, self.settings, self.losses, grads, self.x[:0], softmin.scratch_for(parameters))

    def loss_and_mass(self) -> np.ndarray:
        return np.array([self.weight @ self.losses[:, 0], self.weight.sum()], np.float64)


class TorchBatches(KernelBatches):
    """The same on any device, by the pruned frontier."""

    def __init__(
        self,
        rows: Problem,
        count: int,
        descent: Descent,
        settings: "Settings",
        rng: np.random.Generator,
        device: torch.device,
    ) -> None:
        super().__init__(rows, count, descent, settings, rng)
        arrays = (self.x, self.y, self.weight, self.children, self.losses[:, 0])
        self.tensors = [torch.tensor(array, device=device) for array in arrays]

    def _order(self, descent: Descent, rng: np.random.Generator) -> np.ndarray:
        return rng.permutation(len(self.x))

    @torch.inference_mode(False)
    @torch.enable_grad()
    def add_gradient(self, index: int, parameters: "Parameters", grads: "Parameters") -> None:
        from ...kernels import softmin

        (*per_row, children, losses), settings = self.tensors, self.settings
        batch = torch.tensor(self.batches[index], device=losses.device)
        x, y, weight = (tensor[batch] for tensor in per_row)
        tensors = [torch.tensor(array, device=x.device, requires_grad=True) for array in parameters]
        split_weight, split_bias, slopes, bias = tensors
        live = frontier.walk(x, children, split_weight, -split_bias, settings.alpha, settings.cutoff)
        bias = bias.reshape(-1, y.shape[1])
        values = frontier.affine(
            x, slopes.reshape(*bias.shape, -1) if slopes.numel() else None, bias, live.row, live.leaf
        )
        values = -values.log_softmax(dim=1) if settings.softmax else values
        costs = (values - y[live.row]).square() if settings.objective == softmin.SQUARED_ERROR else values * y[live.row]
        row_losses = live.total(costs.sum(dim=1), len(x))
        for total, part in zip(
            grads, torch.autograd.grad(row_losses @ weight, tensors, allow_unused=True), strict=True
        ):
            total += 0 if part is None else part.numpy(force=True)
        losses[batch] = row_losses.detach()

    def loss_and_mass(self) -> np.ndarray:
        self.losses[:, 0] = self.tensors[-1].numpy(force=True)
        return super().loss_and_mass()
