"""The few leaves of least violation, found without visiting the others."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

# A margin costs about this many times more when its split is fetched for one row than in a product with all splits.
_COST_OF_FETCHING = 32


class Path(NamedTuple):
    """The way of each row to its own leaf. Each field is (rows, depth)."""

    splits: Tensor
    sides: Tensor  # 0 for left, 1 for right
    margins: Tensor


class Beam(NamedTuple):
    """What the search finds."""

    leaves: Tensor  # (rows, k): the row's own, then by rising violation
    violations: Tensor  # (rows, k)
    path: Path


def search(rows: Tensor, weight: Tensor, threshold: Tensor, own_leaf: Tensor, k: int) -> Beam:
    """The `k` leaves of least violation for each of the `rows` (rows, features), in a tree with at least one split.

    It goes down level by level and keeps the k nodes of least violation. That is exact: under every node lies a leaf
    with the node's own violation, and none with less. `own_leaf` (rows,) comes first, whatever rounding or ties say.
    """
    depth = int(threshold.shape[0]).bit_length()
    margins_at = _margins_of(rows, weight, threshold, visits=k * depth)
    own_splits, own_sides = _steps_to(own_leaf, depth)
    own_margins = []

    nodes = own_splits[:, :1]
    violations = torch.zeros_like(rows[:, :1])
    for level in range(depth):
        margins = margins_at(nodes)
        own_margins.append(margins[:, :1].detach())
        sides = torch.cat([own_sides[:, level : level + 1], (margins[:, 1:] > 0).long()], dim=1)
        distances = (margins * (2 * sides - 1)).clamp(min=0)  # unlike abs, this has a slope at 0

        # The child on the row's side adds no violation, and the other adds the row's distance from the split.
        left_children = 2 * nodes + 1
        nodes = torch.cat([left_children + sides, left_children + 1 - sides], dim=1)
        violations = torch.cat([violations, violations + distances], dim=1)
        kept = _first_and_least(violations.detach(), min(k, 2 ** (level + 1)))
        nodes = nodes.gather(1, kept)
        violations = violations.gather(1, kept)

    path = Path(own_splits, own_sides, torch.cat(own_margins, dim=1))
    return Beam(nodes - (2**depth - 1), violations, path)


def _margins_of(rows: Tensor, weight: Tensor, threshold: Tensor, visits: int) -> Callable[[Tensor], Tensor]:
    """A function from splits (rows, n) to their margins, the cheaper way for so many `visits` by each row."""
    if threshold.shape[0] <= _COST_OF_FETCHING * visits:
        table = linear(rows, weight, -threshold)
        return lambda splits: table.gather(1, splits)
    return lambda splits: (weight[splits] * rows.unsqueeze(1)).sum(dim=-1) - threshold[splits]


def _steps_to(leaf: Tensor, depth: int) -> tuple[Tensor, Tensor]:
    """The splits above each `leaf`, and the side taken at each. Counted from 1, a node's parent has half its number."""
    leaves_below = leaf.new_tensor([2**height for height in range(depth, -1, -1)])
    numbers = (leaf.unsqueeze(1) + 2**depth) // leaves_below
    return numbers[:, :-1] - 1, numbers[:, 1:] - 2 * numbers[:, :-1]


def _first_and_least(violations: Tensor, count: int) -> Tensor:
    """(rows, count): column 0, then the other columns of least violation."""
    first = torch.zeros_like(violations[:, :1], dtype=torch.int64)
    if count == 1:
        return first
    others = violations[:, 1:]
    least = others.min(dim=1, keepdim=True) if count == 2 else others.topk(count - 1, dim=1, largest=False)
    return torch.cat([first, least.indices + 1], dim=1)
