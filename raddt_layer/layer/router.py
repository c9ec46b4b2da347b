"""The router of a tree: the part that sends rows to leaves."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import functional
from ..functional import Shape
from ..torch_state import is_ordinary
from .batch import one_for_zero, single
from .state import parameters


class Router(NamedTuple):
    """A layer's splits as they are in one call. They act on standardised rows (rows, features)."""

    weight: Tensor  # (splits, features)
    threshold: Tensor  # (splits,)
    shape: Shape
    alpha: Tensor
    divides_by_norm: bool  # whether Softmin sees each split at unit norm, so that α alone sets its sharpness

    @staticmethod
    def of(tree: Any) -> "Router":
        """That of a `HardObliqueTree` or a `TreeRouter`, apart from the latter's balance."""
        weight = parameters.masked(single(tree.split_weight), tree.split_mask)
        threshold = single(tree.split_threshold)
        if tree.rows_in_use is not None:
            rows = tree.rows_in_use.splits.to(weight.device)
            weight, threshold = weight.index_select(0, rows), threshold.index_select(0, rows)
        return Router(weight, threshold, tree.nodes, tree.softmin_alpha, bool(tree.normalize))

    def divided(self) -> "Router":
        """The same router, with the splits that Softmin sees."""
        if not self.divides_by_norm:
            return self
        norm = norms(self.weight)
        return Router(self.weight / norm.unsqueeze(1), self.threshold / norm, self.shape, self.alpha, False)

    def margins(self, rows: Tensor) -> Tensor:
        """z, (rows, splits)."""
        is_matrix = rows.ndim == 2 and rows.dtype == self.weight.dtype
        if self.divides_by_norm and is_matrix and is_ordinary(rows, self.weight, self.threshold):
            return _UnitMargins.apply(rows, self.weight, self.threshold)
        divided = self.divided()
        return functional.margins(rows, divided.weight, divided.threshold)

    def violations(self, rows: Tensor) -> Tensor:
        """U, (rows, leaves)."""
        return functional.sum_violations(self.margins(rows), self.shape)

    def shares(self, rows: Tensor) -> Tensor:
        """S, (rows, leaves)."""
        return functional.softmin(self.violations(rows), self.alpha)

    def log_shares(self, rows: Tensor) -> Tensor:
        return torch.log_softmax(-self.alpha * self.violations(rows), dim=-1)


def norms(split_weight: Tensor) -> Tensor:
    """What each split is divided by to have unit norm: 1 for a split of zeros."""
    return one_for_zero(torch.linalg.vector_norm(split_weight, dim=1))


class _UnitMargins(torch.autograd.Function):
    """The margins of splits at unit norm, in half of autograd's operators. The backward pass is differentiable too."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, threshold: Tensor) -> Tensor:
        norm = norms(weight)
        margins = torch.addmm(threshold, rows, weight.T, beta=-1).div_(norm)
        ctx.save_for_backward(rows, weight, norm, margins)
        return margins

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, norm, margins = ctx.saved_tensors
        norm = norms(weight) if torch.is_grad_enabled() else norm
        grad = grad / norm
        by_norm = weight * ((grad * margins).sum(dim=0) / norm).unsqueeze(1)
        grad_rows = grad @ weight if ctx.needs_input_grad[0] else None
        return grad_rows, torch.addmm(by_norm, grad.T, rows, beta=-1), -grad.sum(dim=0)
