"""Optimal pruning: to a number of leaves, to what helps on held-out rows, or to leaves of a least size.

All but the last go by the loss that each node would have as a leaf. A pruning is written as its *stops*: for each
split, whether it becomes a leaf. Whatever lies under a stop is cut off.
"""

import numpy as np

from .. import topology
from ..kernels.layout import MIN_GAP
from .leaf_fits import LeafFits
from .nodes import Dataset, Node, Split, as_leaves
from .problem import Problem, RowSource
from .search import MIN_GAIN
from .splits import Splits

# The weight, in rows, with which a node's fit is shrunk.
_SHRINKAGE = 3.0
_SLIGHT_SHRINKAGE = 1e-4  # nearly collinear columns can carry a signal that any real ridge erases

_LEAF_PRICES = np.geomspace(1e-4, 10, 40)  # in units of the tolerance: from hardly any pruning to more than is wanted


def best_pruning(children: np.ndarray, losses: np.ndarray, max_leaves: int) -> np.ndarray:
    """The nodes that are the leaves of the pruned tree of least loss, from left to right. A tie prunes.

    A node's *budget* is the most leaves that its subtree may have. Going up the tree finds the best use of every
    budget at every node, so parents must come before their children. Going down then hands out the root's.
    """
    if len(children) < max_leaves:  # the same, in far less time
        return leaves_after_pruning(children, stops_by_price(children, losses, np.zeros(1))[0][0])

    # For each node and a budget of i + 1: its least loss, and its left child's part of the budget, or 0 if it stops.
    least = [losses[node : node + 1] for node in range(len(losses))]
    left_budgets = [np.zeros(1, int)] * len(losses)
    for split, (left, right) in reversed(list(enumerate(children.tolist()))):
        n_budgets = min(len(least[left]) + len(least[right]), max_leaves)
        least[split], left_budgets[split] = np.full(n_budgets, losses[split]), np.zeros(n_budgets, int)
        for left_budget, left_loss in enumerate(least[left][: n_budgets - 1], start=1):
            totals = left_loss + least[right][: n_budgets - left_budget]
            better = np.flatnonzero(totals < least[split][left_budget : left_budget + len(totals)])
            least[split][left_budget + better] = totals[better]
            left_budgets[split][left_budget + better] = left_budget

    def leaves_under(node: int, budget: int) -> list[int]:
        left_budget = left_budgets[node][budget - 1]
        if left_budget == 0:
            return [node]
        return leaves_under(children[node, 0], left_budget) + leaves_under(children[node, 1], budget - left_budget)

    return np.array(leaves_under(0, len(least[0])))


def prune(root: Node, max_leaves: int) -> None:
    """In place, to at most so many leaves, and to the splits that gain more than a rounding error."""
    children, nodes = root.numbered()
    for splits in topology.levels(children):  # the nodes of one level have each row once, which bounds the memory
        as_leaves([nodes[split] for split in splits])
    losses = np.array([leaf.loss for leaf in as_leaves(nodes)])
    losses[: len(children)] *= 1 - MIN_GAIN
    for leaf in best_pruning(children, losses, max_leaves):
        nodes[leaf].fork = None


def limit_leaves(splits: Splits, rows: RowSource, limit: int | None) -> Splits:
    """The pruned tree of least loss with at most `limit` leaves. It takes only sums, so the rows may be a stream."""
    if limit is None or splits.n_leaves <= limit:
        return splits
    losses = rows.node_losses(splits, rows.fit_nodes(splits, 0.0))
    return _cut_at(splits, best_pruning(splits.children, losses, limit))


def prune_on_held_out(
    splits: Splits, rows: RowSource, held_out: RowSource, tolerance: float, leaf_price: float = 0.0
) -> tuple[Splits, LeafFits, float]:
    """The smallest of the optimally pruned trees whose score is within `tolerance` of their best, and its shrinkage.

    The score is the mean held-out loss, plus `leaf_price` for each leaf. Least-squares slopes are cheap, so they are
    fitted with two shrinkages, and the unpruned tree's better one is used.
    """

    def fitted(shrinkage: float) -> tuple[np.ndarray, LeafFits, float]:
        fits = rows.fit_nodes(splits, shrinkage)
        return held_out.node_losses(splits, fits) / held_out.mass, fits, shrinkage

    shrinkages = [_SHRINKAGE, _SLIGHT_SHRINKAGE] if rows.model.linear and rows.model.fits_by_sums else [_SHRINKAGE]
    held_out_losses, fits, shrinkage = min(map(fitted, shrinkages), key=lambda fit: fit[0][splits.n_splits :].sum())
    losses = rows.node_losses(splits, fits) / rows.mass
    prunings, _ = stops_by_price(splits.children, losses, tolerance * _LEAF_PRICES)
    candidates = [leaves_after_pruning(splits.children, stops) for stops in prunings]  # the largest first
    scores = np.array([held_out_losses[leaves].sum() + leaf_price * len(leaves) for leaves in candidates])
    leaves = candidates[np.flatnonzero(scores <= scores.min() + tolerance)[-1]]
    return _cut_at(splits, leaves), fits.take(leaves), shrinkage


def _cut_at(splits: Splits, nodes: np.ndarray) -> Splits:
    """The tree whose leaves are these nodes. Keeping just one leaf under each of them removes the splits below it."""
    leftmost, _ = topology.leaf_ranges(splits.children)
    return splits.keep(np.isin(np.arange(splits.n_leaves), leftmost[nodes]))


def with_room_for_leaves(splits: Splits, problem: Problem, least: int) -> Splits:
    """The tree whose leaves all have `least` rows. From the root down, thresholds are moved as far as that takes.

    A split that cannot give both sides so many, as a test of a rare level cannot, is replaced by its larger side.
    """

    def with_room(node: Node, split: Split, rows: np.ndarray) -> Split:
        position = np.sort(node.data.positions(split, rows))
        n_left = int(np.searchsorted(position, split.threshold, side="right"))
        if least <= n_left <= len(rows) - least:
            return split
        cuts = 1 + np.flatnonzero(np.diff(position) > MIN_GAP)  # each as the number of rows to its left
        cuts = cuts[(cuts >= least) & (cuts <= len(rows) - least)]
        if len(cuts) == 0 or n_left in (0, len(rows)):
            return split._replace(threshold=-np.inf if n_left < least else np.inf)  # which sends all one way
        cut = cuts[np.abs(cuts - n_left).argmin()]
        return split._replace(threshold=position[cut - 1 : cut + 1].mean())

    if least <= 1:
        return splits.keep(np.bincount(splits.route(problem.x), minlength=splits.n_leaves) > 0)
    return Node.from_splits(splits, Dataset(problem)).resplit(with_room).to_splits()


def without_small_leaves(splits: Splits, rows: RowSource, least: int) -> Splits:
    """As `with_room_for_leaves`, for a stream: a small leaf is removed, and its rows go to the other side."""

    def count_rows(block: Problem) -> np.ndarray:
        return np.bincount(splits.route(block.x), minlength=splits.n_leaves)

    while splits.n_splits:
        counts = rows.total(count_rows)
        sides = topology.sum_up(splits.children, counts)[splits.children]
        smaller = splits.children[np.arange(splits.n_splits), sides.argmin(axis=1)]  # the other may then have enough
        doomed = smaller[(sides.min(axis=1) < least) & (smaller >= splits.n_splits)] - splits.n_splits
        if len(doomed) == 0 and counts.min() >= least:
            break
        keep = np.ones(splits.n_leaves, bool)
        keep[doomed if len(doomed) else counts.argmin()] = False
        splits = splits.keep(keep)
    return splits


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


def leaves_after_pruning(children: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The nodes that are the pruned tree's leaves, from left to right."""
    is_leaf = np.append(stops, np.ones(len(children) + 1, bool))
    reached = np.arange(len(is_leaf)) == 0
    for splits in topology.levels(children):
        reached[children[splits]] = (reached[splits] & ~stops[splits])[:, None]
    leaves = np.flatnonzero(reached & is_leaf)
    leftmost, _ = topology.leaf_ranges(children)
    return leaves[np.argsort(leftmost[leaves])]
