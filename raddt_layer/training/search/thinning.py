"""Dropping the weights that do not earn their place. Each feature has a price, and must lower the loss by more."""

import numpy as np

from ... import topology
from ...trees.leaf_fits import LeafFits, center_sums
from ...trees.selection import backward_elimination
from ..data.problem import Problem
from ..data.splits import Node, Split, Splits

_RIDGE = 1e-6  # relative to a node's weight: settles collinear columns
_MOST_JUDGED_ROWS = 6000  # of one split
_SIZES = np.array([1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128])  # that a split is tried at
_SINGLE_FEATURES = 3  # those most like a split are each tried alone, with their best threshold


def thin_splits(splits: Splits, leaves: LeafFits, rows: Problem, prices: np.ndarray) -> Splits:
    """From the root down, each split is replaced by the likeness of it whose loss plus price is least.

    The leaves are held fixed, and some may be left without rows.
    """
    leftmost, _ = topology.leaf_ranges(splits.children)
    nodes = [Node() for _ in range(splits.n_splits + splits.n_leaves)]
    for index, (left, right) in enumerate(splits.children.tolist()):
        nodes[index].split = Split(splits.weight[index], splits.threshold[index], nodes[left], nodes[right])

    def losses(node: int, problem: Problem) -> np.ndarray:
        leaf = leftmost[node] + nodes[node].flatten(rows.n_features).route(problem.x)
        return problem.leaf_losses(problem.values(leaves, leaf))

    rows_at = {0: rows}
    for index, (left, right) in enumerate(splits.children.tolist()):
        problem = rows_at.pop(index)
        split = nodes[index].split
        assert split is not None
        if len(problem) > 1:
            stride = -(-len(problem) // _MOST_JUDGED_ROWS)
            judged = problem.subset(np.arange(0, len(problem), stride))
            cost_of_right = stride * (losses(right, judged) - losses(left, judged))
            split = nodes[index].split = _cheapest_likeness(split, judged, cost_of_right, prices)
        rows_at[left], rows_at[right] = problem.sides(split)
    return nodes[0].flatten(rows.n_features)


def thin_leaves(splits: Splits, rows: Problem, allowed: np.ndarray, prices: np.ndarray) -> np.ndarray:
    """(leaves, features): those of the `allowed` features that are worth their price to a linear leaf."""
    from ...kernels.fitting.sums import leaf_sums

    width = rows.n_features
    mass, mean, centered = center_sums(
        leaf_sums(rows.x, width, rows.y, rows.weight, splits.route(rows.x), len(allowed))
    )
    gram = centered[:, :, :width] + _RIDGE * (mass + 1) * np.eye(width)
    order, rises = backward_elimination(gram, centered[:, :, width:], allowed, prices / prices.min())
    if rows.model.loss.has_classes:  # from the squared error of probabilities to their log loss, to second order
        probabilities = mean[:, 0, width:]
        rises = rises / (2 * (probabilities * (1 - probabilities)).sum(axis=1, keepdims=True) + _RIDGE)
    saved = np.cumsum(np.take_along_axis(prices * allowed, order, axis=1) - rises, axis=1)
    n_dropped = np.where(saved.max(axis=1) > 0, saved.argmax(axis=1) + 1, 0)
    return allowed & (np.argsort(order, axis=1) >= n_dropped[:, None])


def _cheapest_likeness(split: Split, problem: Problem, cost_of_right: np.ndarray, prices: np.ndarray) -> Split:
    """The likenesses are least-squares fits of the split's margin on ever fewer features, and tests of one feature."""
    used = np.flatnonzero(split.weight)
    if len(used) < 2:
        return split
    center = problem.weight @ problem.x[:, used] / problem.mass
    x = problem.x[:, used] - center
    gram = (x.T * problem.weight) @ x + _RIDGE * problem.mass * np.eye(len(used))
    cross = gram @ split.weight[used]
    offset = split.threshold - center @ split.weight[used]

    order = backward_elimination(gram[None], cross[None, :, None], np.ones((1, len(used)), bool), prices[used])[0][0]
    weights = []
    offsets = []
    for feature in np.argsort(-np.abs(cross) / np.sqrt(gram.diagonal()))[:_SINGLE_FEATURES]:
        weights.append(np.sign(cross[feature]) * (np.arange(len(used)) == feature))
        offsets.append(_best_threshold(x @ weights[-1], cost_of_right))
    for size in _SIZES[(_SIZES > 1) & (len(used) > _SIZES)]:
        kept = order[-size:]
        weights.append(np.zeros(len(used)))
        weights[-1][kept] = np.linalg.solve(gram[np.ix_(kept, kept)], cross[kept])
        offsets.append(offset)
    weights.append(split.weight[used])
    offsets.append(offset)

    goes_right = x @ np.transpose(weights) > np.array(offsets)
    best = int((cost_of_right @ goes_right + (np.array(weights) != 0) @ prices[used]).argmin())
    weight = np.zeros(len(split.weight))
    weight[used] = weights[best]
    return split._replace(weight=weight, threshold=offsets[best] + center @ weights[best])


def _best_threshold(position: np.ndarray, cost_of_right: np.ndarray) -> float:
    """Midway between the two rows from which on going right costs least."""
    from ...kernels.fitting.cuts import MIN_GAP

    order = np.argsort(position)
    position = position[order]
    avoided = np.cumsum(cost_of_right[order])[:-1]
    cut = np.where(np.diff(position) > MIN_GAP, avoided, -np.inf).argmax()
    return float(position[cut : cut + 2].mean()) if position[cut + 1] - position[cut] > MIN_GAP else np.inf


def without_idle_terms(splits: Splits, real: Problem) -> Splits:
    """Each split without the columns that move no real row: those that could as well be held at their mean."""
    columns = np.arange(real.n_features) if real.categories is None else real.categories.column
    weight = splits.weight.copy()
    threshold = splits.threshold.copy()
    node_rows = topology.rows_by_node(splits.children, splits.route(real.x))
    for split in range(splits.n_splits):
        x = real.x[node_rows[split]]
        center = x.mean(axis=0)
        margin = x @ weight[split] - threshold[split]
        by_column = weight[split] * (columns == np.unique(columns[weight[split] != 0])[:, None])  # (terms, features)
        terms = by_column @ (x - center).T
        while True:
            is_idle = by_column.any(axis=1) & (np.sign(margin - terms) == np.sign(margin)).all(axis=1)
            if not is_idle.any():
                break
            term = np.where(is_idle, np.abs(terms).sum(axis=1), np.inf).argmin()  # the smallest first
            margin -= terms[term]
            threshold[split] -= by_column[term] @ center
            weight[split] -= by_column[term]
            by_column[term] = 0
    return Splits(splits.children, weight, threshold)
