"""Optimal pruning, given the loss that each node would have as a leaf.

A pruning is written as its *stops*: for each split, whether it becomes a leaf. Whatever lies under a stop is cut off.
"""

import numpy as np

from .. import topology


def stops_by_price(children: np.ndarray, losses: np.ndarray, prices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each price, the pruning with the least loss plus that price for each leaf, as in CART.

    Args:
        children: (splits, 2), each split's left and right node. With S splits, these are the nodes 0 to S - 1, the
            root first and the others in any order. The leaves are the nodes S to 2S.
        losses: (nodes,), the loss of each node as a leaf.
        prices: (prices,).

    Returns:
        `stops` (prices, splits), true where a split should be a leaf, which a tie makes it; and `n_leaves` (prices,),
        the size of each pruned tree.
    """
    # Both are (nodes, prices), and describe the best pruning of the subtree under each node.
    cost = np.add.outer(losses, prices)
    n_leaves = np.ones(cost.shape, np.int64)
    stops = np.zeros((len(children), len(prices)), bool)
    for splits in reversed(topology.levels(children)):
        left, right = children[splits].T
        cost_of_splitting = cost[left] + cost[right]
        stops[splits] = cost[splits] <= cost_of_splitting
        cost[splits] = np.minimum(cost[splits], cost_of_splitting)
        n_leaves[splits] = np.where(stops[splits], 1, n_leaves[left] + n_leaves[right])
    return stops.T, n_leaves[0]


def stops_by_count(children: np.ndarray, losses: np.ndarray, max_leaves: int) -> np.ndarray:
    """(splits,): the pruning of least loss with at most `max_leaves` leaves. Parents must come before their children.

    A node's *budget* is the most leaves that its subtree may have. Going up the tree finds the best use of every
    budget at every node. Going down then hands out the root's.
    """
    least_losses = [losses[node : node + 1] for node in range(len(losses))]
    left_budgets = {}
    for split in reversed(range(len(children))):
        left, right = children[split]
        least_losses[split], left_budgets[split] = _share_budgets(
            losses[split], least_losses[left], least_losses[right], max_leaves
        )

    stops = np.ones(len(children), bool)
    budgets = {0: len(least_losses[0])}
    for split, (left, right) in enumerate(children.tolist()):
        if split not in budgets:  # under a stop
            continue
        left_budget = left_budgets[split][budgets[split] - 1]
        if left_budget > 0:
            stops[split] = False
            budgets[left] = left_budget
            budgets[right] = budgets[split] - left_budget
    return stops


def _share_budgets(
    loss_as_leaf: float, left_losses: np.ndarray, right_losses: np.ndarray, max_leaves: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each budget of a split: its least loss, and its left child's part of the budget, or 0 if it should stop.

    Entry i of each array is for a budget of i + 1 leaves.
    """
    n_budgets = min(len(left_losses) + len(right_losses), max_leaves)
    least_losses = np.full(n_budgets, loss_as_leaf)
    left_budgets = np.zeros(n_budgets, int)
    for left_budget, left_loss in enumerate(left_losses[: n_budgets - 1], start=1):
        totals = left_loss + right_losses[: n_budgets - left_budget]
        better = np.flatnonzero(totals < least_losses[left_budget : left_budget + len(totals)])
        least_losses[left_budget + better] = totals[better]
        left_budgets[left_budget + better] = left_budget
    return least_losses, left_budgets


def leaves_after_pruning(children: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The nodes that are the pruned tree's leaves, from left to right."""
    n_splits = len(children)
    reached = np.zeros(2 * n_splits + 1, bool)
    reached[0] = True
    for splits in topology.levels(children):
        passed = splits[reached[splits] & ~stops[splits]]
        reached[children[passed]] = True
    is_leaf = np.append(stops, np.ones(n_splits + 1, bool))
    leaves = np.flatnonzero(reached & is_leaf)
    leftmost, _ = topology.leaf_ranges(children)
    return leaves[np.argsort(leftmost[leaves])]
