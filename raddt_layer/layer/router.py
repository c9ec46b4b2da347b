"""The router of a tree: the part that sends rows to leaves."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import functional
from ..functional import Shape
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
        weight = parameters.masked(parameters.single(tree.split_weight), tree.split_mask)
        threshold = parameters.single(tree.split_threshold)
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
    norm = torch.linalg.vector_norm(split_weight, dim=1)
    return torch.where(norm > 0, norm, 1)
