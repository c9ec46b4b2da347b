"""The few leaves of least violation, found without visiting the others."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ... import functional
from ..backends.reference import MAX_LEAVES_AT_ONCE
from ..router import Router

# A margin costs about this many times more when its split is fetched for one row than in a product with all splits.
_COST_OF_FETCHING = 32

_Margins = Callable[[Tensor], Tensor]  # from splits (rows, n) to each row's margins at them


class Path(NamedTuple):
    """The way of each row to its own leaf. Each field is (rows, depth)."""

    splits: Tensor
    sides: Tensor  # 0 for left, 1 for right
    margins: Tensor


def search(rows: Tensor, router: Router, own_leaf: Tensor, k: int) -> tuple[Tensor, Tensor, Path]:
    """The `k` leaves of least violation for each of the `rows`, their violations, and the way to the first.

    That is `own_leaf` (rows,), whatever rounding or ties say. The search is exact because under every node lies a leaf
    with the node's own violation, and none with less. The tree must have a split.
    """
    depth = router.shape.depth
    margins_at = _margins_of(rows, router.weight, router.threshold, visits=k * depth)
    # Counted from 1, a node's parent has half its number.
    numbers = (own_leaf.unsqueeze(1) + 2**depth) // 2 ** torch.arange(depth, -1, -1, device=rows.device)
    splits, sides = numbers[:, :-1] - 1, numbers[:, 1:] - 2 * numbers[:, :-1]
    path = Path(splits, sides, margins_at(splits))

    leaves, violations = own_leaf.unsqueeze(1), torch.zeros_like(rows[:, :1])
    if k == 1:
        return leaves, violations, path
    if not rows.is_cpu and router.shape.n_leaves <= MAX_LEAVES_AT_ONCE:
        missed_by, others = router.violations(rows).scatter(1, leaves, torch.inf).topk(k - 1, largest=False)
    else:
        nodes, missed_by = _best_other(path, margins_at) if k == 2 else _best_others(path, margins_at, k - 1)
        others = nodes - (2**depth - 1)
    return torch.cat([leaves, others], dim=1), torch.cat([violations, missed_by], dim=1), path


def _best_others(path: Path, margins_at: _Margins, count: int) -> tuple[Tensor, Tensor]:
    """The nodes of the best `count` leaves off the `path`, and their violations. It keeps so many nodes a level."""
    turn_offs, distances = _other_side(*path)
    nodes, violations = turn_offs[:, :1], distances[:, :1]
    for level in range(1, path.splits.shape[1]):
        margins = margins_at(nodes)
        sides = (margins > 0).long()
        far_children, added = _other_side(nodes, sides, margins)
        here = slice(level, level + 1)
        nodes = torch.cat([2 * nodes + 1 + sides, far_children, turn_offs[:, here]], dim=1)
        violations = torch.cat([violations, violations + added, distances[:, here]], dim=1)
        violations, kept = violations.topk(min(count, nodes.shape[1]), dim=1, largest=False)
        nodes = nodes.gather(1, kept)
    return nodes, violations


def _best_other(path: Path, margins_at: _Margins) -> tuple[Tensor, Tensor]:
    """`_best_others` for one leaf, in far fewer operations: cross the nearest split, and follow the tree from there."""
    depth = path.splits.shape[1]
    turn_offs, distances = _other_side(*path)
    violation, level = distances.min(dim=1, keepdim=True)
    node = turn_offs.gather(1, level)
    with torch.no_grad():
        for _ in range(depth - 1):
            split = node.clamp(max=2**depth - 2)
            child = 2 * split + 1 + (margins_at(split) > 0)
            node = torch.where(node == split, child, node)
    return node, violation


def _other_side(splits: Tensor, sides: Tensor, margins: Tensor) -> tuple[Tensor, Tensor]:
    """The children that the rows do not take, and the violation of taking them."""
    distances = torch.where(sides == 1, margins, -margins).clamp(min=0)  # unlike abs, this has a slope at 0
    return 2 * splits + 2 - sides, distances


def _margins_of(rows: Tensor, weight: Tensor, threshold: Tensor, visits: int) -> _Margins:
    """The cheaper way to find margins, for so many `visits` by each row."""
    if threshold.shape[0] <= _COST_OF_FETCHING * visits:
        table = functional.margins(rows, weight, threshold)
        return lambda splits: table.gather(1, splits)
    return lambda splits: (weight[splits] * rows.unsqueeze(1)).sum(dim=-1) - threshold[splits]
