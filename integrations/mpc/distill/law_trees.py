"""Trees whose splits are differences of exact laws.

The MPC's law is continuous, so two neighbouring affine pieces meet where their difference is 0. The tree grows at the
leaf of largest error, by the difference that best parts the pieces among its rows.
"""

import heapq

import numpy as np
from scipy.special import xlogy

from .fitting import EXACT, Node, Sheet

MAX_DEPTH = 16  # bounds the worst-case time, and the padding of `trainable()`

_ROWS = 600  # on which a split is chosen
_PIECES = 12  # whose differences are tried
_FINALISTS = 6
_ALIKE = 0.1  # a law stands for a row if it errs by less than this share of the leaf's RMSE


def grow(sheet: Sheet, laws: np.ndarray, max_leaves: int) -> list[Node]:
    """`laws` (rows, states + 1) are the exact ones. The rows must be in random order."""
    fingerprints = (laws @ np.sqrt(np.arange(2, laws.shape[1] + 2) + np.pi)).round(7)
    _, first, piece = np.unique(fingerprints, return_index=True, return_inverse=True)
    table, nodes = laws[first], list[Node]()
    pending: list[tuple[float, int, int, np.ndarray]] = []

    def add(rows: np.ndarray, depth: int) -> int:
        nodes.append(sheet.take(rows).leaf(table[_commonest(piece[rows], 16)]))
        if nodes[-1].error > EXACT**2 * len(rows) and depth < MAX_DEPTH:
            heapq.heappush(pending, (-nodes[-1].error, len(nodes) - 1, depth, rows))
        return len(nodes) - 1

    add(np.arange(len(piece)), 0)
    while pending and len(nodes) < 2 * max_leaves - 1:
        _, index, depth, rows = heapq.heappop(pending)
        node, own = nodes[index], sheet.take(rows)
        if (plane := _best_plane(own, node, table, piece[rows])) is not None:
            right = own.x @ plane > 0
            if 0 < right.sum() < len(rows):
                node.plane, node.children = plane, (add(rows[~right], depth + 1), add(rows[right], depth + 1))
    return nodes


def _commonest(piece: np.ndarray, count: int) -> np.ndarray:
    found, counts = np.unique(piece[:3000], return_counts=True)
    return found[np.argsort(-counts, kind="stable")[:count]]


def _best_plane(sheet: Sheet, node: Node, table: np.ndarray, piece: np.ndarray) -> np.ndarray | None:
    """Of the planes that leave the least entropy of pieces, the one that leaves the least error."""
    worst = np.argsort(-np.abs(sheet.errors(node.law)))[: _ROWS // 10]
    rows = np.union1d(np.arange(min(len(piece), _ROWS)), worst)  # a sample may miss all rows of a thin piece
    sample, weight = sheet.take(rows), np.where(rows < _ROWS, 1, _ROWS / len(piece))
    rivals = table[np.union1d(_commonest(piece[rows], 48), piece[worst[:8]])]
    tolerance = max(_ALIKE * (node.error / len(piece)) ** 0.5, EXACT)
    cover, groups = _cover(np.abs(sample.errors(rivals)) < tolerance, weight)

    laws = np.vstack([rivals[cover[:_PIECES]], table[piece[worst[:2]]]])
    first, second = np.triu_indices(len(laws), 1)
    planes = laws[first] - laws[second]
    sides = planes @ sample.x.T > 0
    usable = sides.any(axis=1) & ~sides.all(axis=1) & (np.abs(planes).max(axis=1) > EXACT)
    planes, sides = planes[usable], sides[usable]
    members = (np.eye(len(cover) + 1)[groups] * weight[:, None]).astype(np.float32)
    right = sides.astype(np.float32) @ members
    entropy = sum(xlogy(c.sum(1), c.sum(1)) - xlogy(c, c).sum(1) for c in (right, (members.sum(0) - right).clip(0)))
    if len(finalists := np.argsort(entropy, kind="stable")[:_FINALISTS]) == 0:
        return None
    errors = sample.fit(laws, np.vstack([sides[finalists], ~sides[finalists]]))[0]
    return planes[finalists[errors.reshape(2, -1).sum(axis=0).argmin()]]


def _cover(fits: np.ndarray, weight: np.ndarray) -> tuple[list[int], np.ndarray]:
    """Few laws that stand for many rows, given which fits which (laws, rows), and the one that each row is given to.

    A saturated row is fitted by every law that passes the limit there, so it seldom needs a piece of its own.
    """
    cover, groups, table = list[int](), np.full(len(weight), -1), fits.astype(np.float64)
    while len(cover) < 32 and (gains := table @ (weight * (groups < 0))).max() > 0:
        groups[(groups < 0) & fits[gains.argmax()]] = len(cover)
        cover.append(int(gains.argmax()))
    return cover, groups
