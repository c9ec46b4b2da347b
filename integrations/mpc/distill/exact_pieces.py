"""Trees whose splits are differences of the exact law's pieces.

A *piece* is an affine function of the state: a vector (states + 1,) of slopes, and last the constant. A controller
clips its leaf's piece to the input's limits, so a piece is judged by its error after clipping.

A linear MPC's law is continuous and made of pieces, so two neighbouring pieces meet where their difference is 0. The
tree grows at the leaf of largest error, by the difference that best parts the pieces among that leaf's rows.
"""

import heapq
from dataclasses import dataclass
from itertools import compress, count
from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from raddt_layer import FrozenTree
from raddt_layer.trees import stops_by_price

_EXACT = 1e-7  # of the input range: errors below this are rounding
_RIDGE = 1e-4  # damps a step, so that one exists even where few rows are unsaturated
_NEWTON_STEPS = 3  # one would do, but each step changes which rows are saturated
_MAX_DEPTH = 16  # bounds the worst-case time
_DECIMALS = 7  # pieces that agree this far are the same piece
_ALIKE = 0.1  # a piece stands for a row if it errs by less than this share of the leaf's RMSE

# These bound the work at each node. Larger numbers would search more widely, and take longer.
_COUNTED_ROWS = 3000  # among which the commonest pieces are found
_LEAF_GUESSES = 16  # commonest pieces, from which a leaf's fit starts
_GUESS_ROWS = 2000  # on which the best of those is chosen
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
_LOWEST_PRICE = 10 * _EXACT**2  # a split that gains only rounding is never worth a leaf
_TRACE = 1e-10  # what rounding leaves where an exact law has a zero. True zeros let the C store its tables sparsely


class Examples(NamedTuple):
    """Labelled states in units of the sample box's half-widths, and one input in units of its range."""

    x: np.ndarray  # (rows, states + 1), ending in 1
    u: np.ndarray  # (rows,): the exact controller's input
    low: np.ndarray  # (rows,): the limits that the controller clips to at each state
    high: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Examples":
        return Examples(*(column[rows] for column in self))

    def errors(self, pieces: np.ndarray) -> np.ndarray:
        """After clipping: (rows,) for one piece, or (pieces, rows)."""
        return np.minimum(np.maximum(pieces @ self.x.T, self.low), self.high) - self.u

    def saturated(self, values: np.ndarray) -> np.ndarray:
        """Where label and value (..., rows) are both at or beyond the same limit, so that clipping hides the error."""
        above = np.minimum(self.u + _EXACT, values) >= self.high
        below = np.maximum(self.u - _EXACT, values) <= self.low
        return above | below

    def fit(self, guesses: np.ndarray, subsets: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """For each of the subsets (subsets, rows), or for all rows: the least summed squared error, and its piece.

        From the best of the `guesses`, it takes steps of least squares on the rows that are not saturated.
        """
        subsets = np.ones((1, len(self.u)), bool) if subsets is None else subsets
        guess_errors = subsets @ np.square(self.errors(guesses)).T
        best_errors = guess_errors.min(axis=1)
        best_pieces = pieces = guesses[guess_errors.argmin(axis=1)]
        for _ in range(_NEWTON_STEPS if best_errors.max() > _EXACT**2 * len(self.u) else 0):
            values = pieces @ self.x.T
            counted_x = self.x.T * (subsets & ~self.saturated(values))[:, None]  # (subsets, states + 1, rows)
            gram = counted_x @ self.x + _RIDGE * np.eye(self.x.shape[1])
            pieces = pieces + np.linalg.solve(gram, counted_x @ (self.u - values)[..., None])[..., 0]
            errors = (subsets * np.square(self.errors(pieces))).sum(axis=1)
            best_pieces = np.where((errors < best_errors)[:, None], pieces, best_pieces)
            best_errors = np.minimum(best_errors, errors)
        return best_errors, best_pieces


@dataclass(eq=False)
class _Node:
    """With the summed squared error and the piece that it has as a leaf. Rows with plane @ x > 0 go right."""

    error: float
    piece: np.ndarray
    plane: np.ndarray | None = None
    children: tuple["_Node", ...] = ()


def trees(examples: Examples, exact_pieces: np.ndarray, sizes: list[int]) -> list[FrozenTree]:
    """One for each of the `sizes`, its most leaves, given the exact law's piece at each row, (rows, states + 1).

    The rows must be in random order: the first ones serve as a sample. Each tree is the pruning of least error plus a
    price for each leaf, at the lowest price that keeps to its size.
    """
    root = _grow(examples, exact_pieces, max(sizes) + max(sizes) // _SPARE_LEAVES + _SPARE_LEAVES)
    nodes, children = _numbered(root, set())
    prices = np.geomspace(_LOWEST_PRICE, max(2 * root.error, 1), _N_PRICES)  # at the highest no split pays
    stops, n_leaves = stops_by_price(children, np.array([node.error for node in nodes]), prices)
    return [_frozen(root, set(compress(nodes, stops[np.argmax(n_leaves <= size)]))) for size in sizes]


def _grow(examples: Examples, exact_pieces: np.ndarray, max_leaves: int) -> _Node:
    # One number for each piece sorts far faster than whole rows. With irrational weights, two pieces hardly share one.
    weights = np.sqrt(np.arange(2, exact_pieces.shape[1] + 2) + np.pi)
    fingerprints = (exact_pieces @ weights).round(_DECIMALS)
    _, first_rows, piece_of_row = np.unique(fingerprints, return_index=True, return_inverse=True)
    pieces = exact_pieces[first_rows]
    open_leaves: list[tuple[float, int, _Node, np.ndarray, int]] = []  # a heap, in which the largest error leads
    order = count()

    def new_leaf(rows: np.ndarray, depth: int) -> _Node:
        guesses = pieces[_commonest(piece_of_row[rows], _LEAF_GUESSES)]
        guess_errors = np.square(examples.take(rows[:_GUESS_ROWS]).errors(guesses)).sum(axis=1)
        (error,), (piece,) = examples.take(rows).fit(guesses[guess_errors.argmin(keepdims=True)])
        leaf = _Node(error, piece)
        if error > _EXACT**2 * len(rows) and depth < _MAX_DEPTH:
            heapq.heappush(open_leaves, (-error, next(order), leaf, rows, depth))
        return leaf

    root, n_leaves = new_leaf(np.arange(len(piece_of_row)), depth=0), 1
    while open_leaves and n_leaves < max_leaves:
        *_, node, rows, depth = heapq.heappop(open_leaves)
        own = examples.take(rows)
        node.plane = _best_plane(own, node, pieces, piece_of_row[rows])
        if node.plane is not None and 0 < np.sum(goes_right := own.x @ node.plane > 0) < len(rows):
            node.children = new_leaf(rows[~goes_right], depth + 1), new_leaf(rows[goes_right], depth + 1)
            n_leaves += 1
    return root


def _commonest(piece_of_row: np.ndarray, most: int) -> np.ndarray:
    found, counts = np.unique(piece_of_row[:_COUNTED_ROWS], return_counts=True)
    return found[np.argsort(-counts, kind="stable")[:most]]


def _best_plane(examples: Examples, leaf: _Node, pieces: np.ndarray, piece_of_row: np.ndarray) -> np.ndarray | None:
    """The plane (states + 1,) by which to split a leaf, given its rows; None if no difference of pieces parts them."""
    n_rows = len(piece_of_row)
    worst = np.argsort(-np.abs(examples.errors(leaf.piece)))[:_WORST_ROWS]
    rows = np.union1d(np.arange(min(n_rows, _RANDOM_ROWS)), worst)
    sample = examples.take(rows)
    weight = np.where(rows < _RANDOM_ROWS, 1, _RANDOM_ROWS / n_rows)  # a worst row stands for itself alone

    # Group the rows by a few pieces that fit them.
    common = _commonest(piece_of_row[rows], _COMMON_CANDIDATES)
    candidates = pieces[np.union1d(common, piece_of_row[worst[:_WORST_CANDIDATES]])]
    tolerance = max(_ALIKE * (leaf.error / n_rows) ** 0.5, _EXACT)
    cover, groups = _cover(np.abs(sample.errors(candidates)) < tolerance, weight)

    # Of the planes that part those groups best, take the one that leaves the least error.
    paired = np.vstack([candidates[cover[:_COVER_PAIRED]], pieces[piece_of_row[worst[:_WORST_PAIRED]]]])
    first, second = np.triu_indices(len(paired), 1)
    planes = paired[first] - paired[second]
    goes_right = planes @ sample.x.T > 0
    is_usable = goes_right.any(axis=1) & ~goes_right.all(axis=1) & (np.abs(planes).max(axis=1) > _EXACT)
    if not is_usable.any():
        return None
    planes, goes_right = planes[is_usable], goes_right[is_usable]
    memberships = np.eye(len(cover) + 1)[groups] * weight[:, None]  # the last column is for the group -1
    finalists = np.argsort(_entropy_after_split(goes_right, memberships), kind="stable")[:_FINALISTS]
    errors, _ = sample.fit(paired, np.vstack([goes_right[finalists], ~goes_right[finalists]]))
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


def _entropy_after_split(goes_right: np.ndarray, memberships: np.ndarray) -> np.ndarray:
    """(planes,): how mixed the groups are on the two sides, given each row's weight in each group, (rows, groups)."""
    memberships = memberships.astype(np.float32)  # enough for a ranking, and faster
    right = goes_right.astype(np.float32) @ memberships
    sides = np.stack([right, (memberships.sum(axis=0) - right).clip(0)])
    totals = sides.sum(axis=2)
    return np.asarray((xlogy(totals, totals) - xlogy(sides, sides).sum(axis=2)).sum(axis=0))


def _numbered(root: _Node, stops: set[_Node]) -> tuple[list[_Node], np.ndarray]:
    """The nodes of the tree that ends at the `stops`, with its splits first; and their children, (splits, 2)."""
    reached, splits, leaves = [root], [], []
    for node in reached:  # the list grows as it is read
        if node.children and node not in stops:
            reached += node.children
            splits.append(node)
        else:
            leaves.append(node)
    numbers = {node: number for number, node in enumerate(splits + leaves)}
    children = [numbers[child] for node in splits for child in node.children]
    return splits + leaves, np.array(children, np.int64).reshape(-1, 2)


def _frozen(root: _Node, stops: set[_Node]) -> FrozenTree:
    nodes, children = _numbered(root, stops)
    pieces = np.array([node.piece for node in nodes[len(children) :]])
    planes = np.array([node.plane for node in nodes[: len(children)]]).reshape(-1, pieces.shape[1])
    planes /= np.abs(planes).max(axis=1, keepdims=True)
    planes, pieces = (array * (np.abs(array) > _TRACE) for array in (planes, pieces))
    left, right = children.T
    return FrozenTree.from_nodes(left, right, planes[:, :-1], -planes[:, -1], pieces[:, -1:], pieces[:, None, :-1])
