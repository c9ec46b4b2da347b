"""Optimal pruning, given the loss of each node as a leaf."""

import numpy as np

from ... import topology
from ...trees.leaf_fits import LeafFits
from ..data.problem import RowSource
from ..data.splits import Splits

_SHRINKAGES = (3.0, 1e-4)  # rows. Nearly collinear columns can carry a signal that any real ridge erases.


def prune_on_held_out(
    splits: Splits, rows: RowSource, held_out: RowSource, tolerance: float
) -> tuple[Splits, LeafFits]:
    """The smallest of the optimally pruned trees whose mean held-out loss is within `tolerance` of their best."""
    model = rows.leaf_model
    fits = [rows.fit_nodes(splits, shrinkage) for shrinkage in _SHRINKAGES[: 1 + (model.linear and not model.classify)]]
    scored = [(held_out.node_losses(splits, nodes) / held_out.mass, nodes) for nodes in fits]
    held_out_losses, nodes = min(scored, key=lambda pair: pair[0][len(splits.children) :].sum())
    losses = rows.node_losses(splits, nodes) / rows.mass
    prices = tolerance * np.geomspace(1e-4, 10, 40)
    path = [collapse(splits, stops_by_price(splits.children, losses, price)) for price in prices]
    scores = np.array([held_out_losses[ends].sum() for _, ends in path])
    pruned, ends = path[np.flatnonzero(scores <= scores.min() + tolerance)[-1]]
    return pruned, nodes.take(ends)


def limit_leaves(splits: Splits, rows: RowSource, limit: int | None) -> Splits:
    """The pruned tree of least loss with at most `limit` leaves."""
    if limit is None or len(splits.children) < limit:
        return splits
    losses = rows.node_losses(splits, rows.fit_nodes(splits, 0.0))
    return collapse(splits, stops_by_count(splits.children, losses, limit))[0]


def collapse(splits: Splits, stops: np.ndarray) -> tuple[Splits, np.ndarray]:
    """Turn the splits marked in `stops` into leaves. Also returns, for each new leaf, the node that it was."""
    children, n_splits = splits.children, len(splits.children)
    reached = np.arange(2 * n_splits + 1) == 0
    for level in topology.levels(children):
        reached[children[level[reached[level] & ~stops[level]]]] = True
    ends = np.flatnonzero(reached & np.append(stops, np.ones(n_splits + 1, bool)))
    first = topology.leaf_ranges(children)[0][ends]
    return splits.keep(np.isin(np.arange(n_splits + 1), first)), ends[np.argsort(first)]


def stops_by_price(children: np.ndarray, losses: np.ndarray, price: float) -> np.ndarray:
    """Where to stop for the least loss plus `price` per leaf, as in CART."""
    cost, stops = losses + price, np.zeros(len(children), bool)
    for level in reversed(topology.levels(children)):
        below = cost[children[level]].sum(axis=1)
        stops[level], cost[level] = cost[level] <= below, np.minimum(cost[level], below)
    return stops


def stops_by_count(children: np.ndarray, losses: np.ndarray, max_leaves: int) -> np.ndarray:
    """Where to stop for the least loss with at most `max_leaves` leaves."""
    least = [losses[node : node + 1] for node in range(len(losses))]  # least[node][i]: with at most i + 1 leaves
    left_leaves = {}
    for split in reversed(range(len(children))):
        left, right = (least[child] for child in children[split])
        best = np.full(min(len(left) + len(right), max_leaves), losses[split])
        left_leaves[split] = np.zeros(len(best), int)
        for count, loss in enumerate(left[: len(best) - 1], start=1):
            totals = loss + right[: len(best) - count]
            better = count + np.flatnonzero(totals < best[count : count + len(totals)])
            best[better], left_leaves[split][better] = totals[better - count], count
        least[split] = best
    budget, stops = {0: len(least[0])}, np.ones(len(children), bool)
    for split, (left_child, right_child) in enumerate(children.tolist()):
        if split in budget and (count := left_leaves[split][budget[split] - 1]):
            stops[split], budget[left_child], budget[right_child] = False, count, budget[split] - count
    return stops
