"""The gradient of the expected loss on one thread's or device's minibatches."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ...kernels.layout import Parameters, Settings, SweepInputs, SweepOutputs, pad
from ...layer.backends import frontier
from ...losses import INNER_PRODUCT
from ...trees.problem import Problem
from .base import Descent, kernel_target


class Batches(Protocol):
    """Rows that are dealt into minibatches."""

    def add_gradient(self, index: int, parameters: Parameters, grads: Parameters) -> None:
        """Add to `grads` the gradient of the weighted loss, summed over minibatch number `index`."""

    def loss_and_mass(self) -> np.ndarray:
        """The sum of the weighted losses that `add_gradient` met, and that of the rows' weights."""


class KernelBatches:
    """`rows` dealt into `count` minibatches for the tree of `descent`, on the CPU."""

    def __init__(
        self, rows: Problem, count: int, descent: Descent, settings: Settings, rng: np.random.Generator
    ) -> None:
        target = kernel_target(rows.y.astype(np.float32), settings)
        self._inputs = SweepInputs(pad(rows.x), target, rows.weight.astype(np.float32))
        self._children = descent.children
        self._settings = settings
        self._losses = np.zeros((len(rows), 1), np.float32)
        self._batches = np.array_split(descent.grouped_order(self._inputs.x, rng), count)

    def add_gradient(self, index: int, parameters: Parameters, grads: Parameters) -> None:
        from ...kernels.softmin.sweep import sweep
        from ...kernels.softmin.walk import scratch_for

        outputs = SweepOutputs(self._losses, grads)
        scratch = scratch_for(parameters)
        sweep(self._batches[index], self._inputs, self._children, parameters, self._settings, outputs, scratch)

    def loss_and_mass(self) -> np.ndarray:
        return _loss_and_mass(self._losses[:, 0], self._inputs.row_weight)


class TorchBatches:
    """The same on any device, by the pruned frontier. The parameters and their gradients stay on the CPU."""

    def __init__(
        self,
        rows: Problem,
        count: int,
        descent: Descent,
        settings: Settings,
        rng: np.random.Generator,
        device: torch.device,
    ) -> None:
        self._x = torch.tensor(pad(rows.x), device=device)
        self._y = torch.tensor(rows.y.astype(np.float32), device=device)
        self._weight = torch.tensor(rows.weight.astype(np.float32), device=device)
        self._children = torch.tensor(descent.children, device=device)
        self._loss = rows.model.loss
        self._settings = settings
        self._losses = torch.zeros_like(self._weight)
        self._batches = np.array_split(rng.permutation(len(rows)), count)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def add_gradient(self, index: int, parameters: Parameters, grads: Parameters) -> None:
        device = self._x.device
        batch = torch.tensor(self._batches[index], device=device)
        tensors = [torch.tensor(array, device=device, requires_grad=True) for array in parameters]
        row_losses = self._row_losses(self._x[batch], self._y[batch], tensors)
        found = torch.autograd.grad(row_losses @ self._weight[batch], tensors, allow_unused=True)
        for total, gradient in zip(grads, found, strict=True):
            if gradient is not None:
                total += gradient.numpy(force=True)
        self._losses[batch] = row_losses.detach()

    def loss_and_mass(self) -> np.ndarray:
        return _loss_and_mass(self._losses.numpy(force=True), self._weight.numpy(force=True))

    def _row_losses(self, x: Tensor, y: Tensor, parameters: list[Tensor]) -> Tensor:
        """Each row's expected loss. `parameters` are in the order and the layout of `Parameters`."""
        split_weight, split_bias, leaf_weight, leaf_bias = parameters
        settings = self._settings
        live = frontier.walk(x, self._children, split_weight, -split_bias, settings.alpha, settings.cutoff)
        bias = leaf_bias.reshape(-1, y.shape[1])
        slopes = leaf_weight.reshape(*bias.shape, -1) if leaf_weight.numel() else None
        values = frontier.affine(x, slopes, bias, live.row, live.leaf)
        # For INNER_PRODUCT the leaves are stored with their link applied, and the optimiser's step sees to it.
        outputs = values if settings.objective == INNER_PRODUCT else self._loss.tensor_link(values)
        return live.total(self._loss.tensor_value(outputs, y[live.row]), len(x))


def _loss_and_mass(losses: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return np.array([weight @ losses, weight.sum()], np.float64)
