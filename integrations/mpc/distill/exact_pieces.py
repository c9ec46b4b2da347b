"""Trees whose splits are differences of the exact law's pieces.

A linear MPC's law is continuous and made of affine pieces, so two neighbouring pieces meet where their difference is 0.
The tree grows at the leaf of largest error, by the difference that best parts the pieces among that leaf's rows.
"""

import heapq
from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from raddt_layer import FrozenTree
from raddt_layer.trees import stops_by_price

from .fitting import EXACT, Examples, Node, fit_leaf, fit_subsets

_MAX_DEPTH = 16  # bounds the worst-case time
_DECIMALS = 7  # pieces that agree this far are the same piece
_ALIKE = 0.1  # a piece stands for a row if it errs by less than this share of the leaf's RMSE

# These bound the work at each node. Larger numbers would search more widely, and take longer.
_COUNTED_ROWS = 3000  # among which the commonest pieces are found
_LEAF_GUESSES = 16  # commonest pieces, from which a leaf's fit starts
_RANDOM_ROWS = 600  # on which a split is chosen, with
_WORST_ROWS = 60  # those of largest error, since a random sample may miss all rows of a thin piece
_COMMON_CANDIDATES = 48  # commonest pieces that may stand for those rows, with
_WORST_CANDIDATES = 8  # the pieces of the worst rows
_MAX_COVER = 32  # candidates that are chosen to stand for rows
_COVER_PAIRED = 12  # of those, whose differences are tried as planes, with
_WORST_PAIRED = 2  # the pieces of the worst rows
_FINALISTS = 6  # planes whose two sides are fitted

_SPARE_LEAVES = 4  # a tree grows one leaf more for every so many, which gives pruning a choice
_N_PRICES = 400  # of a leaf, that are tried: with more, the tree would come nearer to its limit
_LOWEST_PRICE = 10 * EXACT**2  # a split that gains only rounding is never worth a leaf
_TRACE = 1e-10  # what rounding leaves where an exact law has a zero. True zeros let the C store its tables sparsely


class _OpenLeaf(NamedTuple):
    """A leaf that may yet be split. In a heap, that of largest error comes first."""

    negative_error: float
    node: int
    depth: int
    rows: np.ndarray


def trees(examples: Examples, exact_pieces: np.ndarray, sizes: list[int]) -> list[FrozenTree]:
    """One for each of the `sizes`, its most leaves, given the exact law's piece at each row, (rows, states + 1).

    The rows must be in random order: the first ones serve as a sample.
    """
    nodes = _grow(examples, exact_pieces, max(sizes) + max(sizes) // _SPARE_LEAVES + _SPARE_LEAVES)
    return [_pruned(nodes, size) for size in sizes]


def _grow(examples: Examples, exact_pieces: np.ndarray, max_leaves: int) -> list[Node]:
    pieces, piece_of_row = _distinct(exact_pieces)
    nodes: list[Node] = []
    open_leaves: list[_OpenLeaf] = []

    def add_leaf(rows: np.ndarray, depth: int) -> int:
        index = len(nodes)
        node = fit_leaf(examples.take(rows), pieces[_commonest(piece_of_row[rows], _LEAF_GUESSES)])
        nodes.append(node)
        if node.error > EXACT**2 * len(rows) and depth < _MAX_DEPTH:
            heapq.heappush(open_leaves, _OpenLeaf(-node.error, index, depth, rows))
        return index

    add_leaf(np.arange(len(piece_of_row)), depth=0)
    while open_leaves and len(nodes) < 2 * max_leaves - 1:
        leaf = heapq.heappop(open_leaves)
        node = nodes[leaf.node]
        own = examples.take(leaf.rows)
        plane = _best_plane(own, node, pieces, piece_of_row[leaf.rows])
        if plane is None:
            continue
        goes_right = own.x @ plane > 0
        if goes_right.any() and not goes_right.all():
            left = add_leaf(leaf.rows[~goes_right], leaf.depth + 1)
            right = add_leaf(leaf.rows[goes_right], leaf.depth + 1)
            node.plane = plane
            node.children = (left, right)
    return nodes


def _distinct(exact_pieces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The different pieces (pieces, states + 1), and the index of each row's among them (rows,)."""
    # One number for each piece sorts far faster than whole rows. With irrational weights, two pieces hardly share one.
    weights = np.sqrt(np.arange(2, exact_pieces.shape[1] + 2) + np.pi)
    fingerprints = (exact_pieces @ weights).round(_DECIMALS)
    _, first_rows, piece_of_row = np.unique(fingerprints, return_index=True, return_inverse=True)
    return exact_pieces[first_rows], piece_of_row


def _commonest(piece_of_row: np.ndarray, count: int) -> np.ndarray:
    found, counts = np.unique(piece_of_row[:_COUNTED_ROWS], return_counts=True)
    return found[np.argsort(-counts, kind="stable")[:count]]


def _best_plane(examples: Examples, leaf: Node, pieces: np.ndarray, piece_of_row: np.ndarray) -> np.ndarray | None:
    """The plane (states + 1,) by which to split a leaf, given its rows; None if no difference of pieces parts them."""
    n_rows = len(piece_of_row)
    worst = np.argsort(-np.abs(examples.errors(leaf.piece)))[:_WORST_ROWS]
    rows = np.union1d(np.arange(min(n_rows, _RANDOM_ROWS)), worst)
    sample = examples.take(rows)
    weight = np.where(rows < _RANDOM_ROWS, 1, _RANDOM_ROWS / n_rows)  # a worst row stands for itself alone

    # Group the rows by a few pieces that fit them.
    common = _commonest(piece_of_row[rows], _COMMON_CANDIDATES)
    candidates = pieces[np.union1d(common, piece_of_row[worst[:_WORST_CANDIDATES]])]
    tolerance = max(_ALIKE * (leaf.error / n_rows) ** 0.5, EXACT)
    cover, groups = _cover(np.abs(sample.errors(candidates)) < tolerance, weight)

    # Of the planes that part those groups best, take the one that leaves the least error.
    paired = np.vstack([candidates[cover[:_COVER_PAIRED]], pieces[piece_of_row[worst[:_WORST_PAIRED]]]])
    planes, goes_right = _differences(paired, sample.x)
    if len(planes) == 0:
        return None
    memberships = np.eye(len(cover) + 1)[groups] * weight[:, None]  # the last column is for the group -1
    finalists = np.argsort(_entropy_after_split(goes_right, memberships), kind="stable")[:_FINALISTS]
    errors, _ = fit_subsets(sample, paired, np.vstack([goes_right[finalists], ~goes_right[finalists]]))
    right_errors, left_errors = errors.reshape(2, -1)
    return planes[finalists[np.argmin(right_errors + left_errors)]]


def _cover(fits: np.ndarray, weight: np.ndarray) -> tuple[list[int], np.ndarray]:
    """Choose, greedily, few pieces that stand for many rows, given which piece fits which row, (pieces, rows).

    A saturated row is fitted by every piece that passes the limit there, so it seldom needs a piece of its own.

    Returns:
        The chosen pieces, best first, and each row's group (rows,): the place of its piece among them, or -1 for none.
    """
    cover: list[int] = []
    groups = np.full(len(weight), -1)
    fits_as_numbers = fits.astype(np.float64)
    for group in range(_MAX_COVER):
        uncovered = groups < 0
        gains = fits_as_numbers @ (weight * uncovered)
        best = int(gains.argmax())
        if gains[best] <= 0:
            break
        groups[uncovered & fits[best]] = group
        cover.append(best)
    return cover, groups


def _differences(pieces: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The differences of two pieces that part the rows, (planes, states + 1), and who goes right, (planes, rows)."""
    first, second = np.triu_indices(len(pieces), 1)
    planes = pieces[first] - pieces[second]
    goes_right = planes @ x.T > 0
    parts_rows = goes_right.any(axis=1) & ~goes_right.all(axis=1)
    usable = parts_rows & (np.abs(planes).max(axis=1) > EXACT)
    return planes[usable], goes_right[usable]


def _entropy_after_split(goes_right: np.ndarray, memberships: np.ndarray) -> np.ndarray:
    """(planes,): how mixed the groups are on the two sides, given each row's weight in each group, (rows, groups)."""
    memberships = memberships.astype(np.float32)  # enough for a ranking, and faster
    right = goes_right.astype(np.float32) @ memberships
    left = (memberships.sum(axis=0) - right).clip(0)
    return _weighted_entropy(right) + _weighted_entropy(left)


def _weighted_entropy(counts: np.ndarray) -> np.ndarray:
    """The entropy of each row of `counts`, times the row's total."""
    totals = counts.sum(axis=1)
    return xlogy(totals, totals) - xlogy(counts, counts).sum(axis=1)


def _pruned(nodes: list[Node], max_leaves: int) -> FrozenTree:
    """The subtree of least error plus a price for each leaf, at the lowest price that keeps to `max_leaves`.

    The root is the first of the `nodes`.
    """
    splits = [i for i, node in enumerate(nodes) if node.plane is not None]
    leaves = [i for i, node in enumerate(nodes) if node.plane is None]
    errors = np.array([nodes[i].error for i in splits + leaves])
    highest_price = max(2 * nodes[0].error, 1)  # at which no split pays
    prices = np.geomspace(_LOWEST_PRICE, highest_price, _N_PRICES)
    stops, n_leaves = stops_by_price(_children(nodes, splits, leaves), errors, prices)
    lowest = np.argmax(n_leaves <= max_leaves)
    return _frozen(nodes, {split for split, stop in zip(splits, stops[lowest], strict=True) if not stop})


def _children(nodes: list[Node], splits: list[int], leaves: list[int]) -> np.ndarray:
    """(splits, 2): each split's children, with the nodes numbered anew: first the `splits`, then the `leaves`."""
    numbers = {i: number for number, i in enumerate(splits + leaves)}
    children = [[numbers[child] for child in nodes[i].children] for i in splits]
    return np.array(children, np.int64).reshape(-1, 2)


def _frozen(nodes: list[Node], splitting: set[int]) -> FrozenTree:
    """The tree in which the nodes in `splitting` are splits, and every other node that is reached is a leaf."""
    reached = [0]
    for i in reached:  # breadth first: the list grows as it is read
        if i in splitting:
            reached.extend(nodes[i].children)
    splits = [i for i in reached if i in splitting]
    leaves = [i for i in reached if i not in splitting]

    left, right = _children(nodes, splits, leaves).T
    pieces = _without_traces(np.array([nodes[i].piece for i in leaves]))
    planes = np.array([nodes[i].plane for i in splits]).reshape(-1, pieces.shape[1])
    planes = _without_traces(planes / np.abs(planes).max(axis=1, keepdims=True))
    return FrozenTree.from_nodes(left, right, planes[:, :-1], -planes[:, -1], pieces[:, -1:], pieces[:, None, :-1])


def _without_traces(array: np.ndarray) -> np.ndarray:
    return array * (np.abs(array) > _TRACE)
