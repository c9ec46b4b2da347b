"""A better split for one node, with the subtrees under it held fixed, as in tree alternating optimisation (TAO).

Each row then has a *gain*: what it saves by going right, which is negative if it is better off on the left. The best
split sends the largest sum of gains right. A *term* is one column of a split, with its weight.
"""

from collections.abc import Callable, Iterable

import numpy as np

from ..kernels.layout import LARGEST_DIFFERENCE, LEAST_SQUARES, MIN_GAP
from .cuts import EXACT_PASSES, best_cuts, best_set, binned_cuts, level_means
from .nodes import Dataset, Node, Split, as_leaves
from .search import Subtree
from .selection import backward_elimination, solve_sparse

_WORTH_A_PASS = 0.003  # a pass that gains less than this share of the loss is the last
_TIE = 1e-9  # as a share of all that is at stake

# New terms.
_SAMPLE_ROWS = 1000  # on which they are chosen, drawn in proportion to their gains,
_SAMPLE_ROWS_PER_TERM = 20  # or more for a long split
_SLOPES = np.array([-2.4, -1.0, -0.4, -0.15, 0.15, 0.4, 1.0, 2.4])  # of a new term beside the others, in their spreads
_LEAST_SPREAD = 1e-6  # a variable with less is constant in this node

# Logistic regression.
_NEWTON_STEPS = 8
_LOGISTIC_RIDGE = 1e-3  # settles collinear columns, and nodes with few rows
_LEAST_CURVATURE = 1e-3  # of a row's loss. Without it, one row far on the wrong side makes a step overshoot.
_SPARE_COLUMNS = 64  # that it looks at beyond the limit. Its time grows with their square.

_NUDGES = np.array([1.0, 0.6, 0.8, 0.9, 0.96, 1.04, 1.11, 1.25, 1.67])  # factors on the weight of one term
_MAX_NUDGED_ROWS = 8000
_MAX_NUDGED_TERMS = 32  # each takes a pass over those rows

_NEAR_ROWS = 512  # a line search sorts only the rows nearest to the plane, which a small step carries across first
_MIN_MARGIN = 1e-11  # a row that is closer to the plane could change sides by rounding

# Terms at a price.
_SIZES = np.array([2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128])  # that a split is tried at
_SINGLE_COLUMNS = 3  # those most like a split are each tried alone, with their best threshold
_LIKENESS_RIDGE = 1e-6  # relative to the rows' weight: settles collinear columns


class Improver:
    """For the split of `node`, if `rows` reach it. Each public method is one way to seek a better one.

    `best`, `simplest` and `regrouped` are for a dataset `by_column`. Rows whose gain is 0 take no part.
    """

    def __init__(self, node: Node, rows: np.ndarray, rng: np.random.Generator | None = None) -> None:
        as_leaves(node.leaves())  # fits them together, where `losses` would fit them one by one
        left, right = node.children
        saving = left.losses(rows) - right.losses(rows)
        matters = np.flatnonzero(saving)
        self.data = node.data
        self.allowed = node.allowed
        self.rng = rng
        self.rows = rows[matters]
        self.saving = saving[matters]  # without the rows' weights
        self.weight = self.data.problem.weight.take(self.rows)
        self.gain = self.saving * self.weight

    def best(self, current: Split) -> Split:
        """`current`, unless another split within the limit gains more, or as much with fewer terms."""
        if len(self.rows) < 2:
            return current
        best = self._better(current, self._single_columns())
        if self.data.limit == 1:
            return best
        if self.data.codes:
            best = self._better(best, [self.regrouped(best)])
        if (self.data.goes_right(best, self.rows) != (self.gain > 0)).any():
            best = self._better(best, self._with_new_terms(best))
        if 1 < len(best.columns) <= _MAX_NUDGED_TERMS:
            best = self._better(best, [self._nudged(best)])
        return best

    def simplest(self, current: Split) -> Split:
        """`current`, unless a single column or fewer of its terms gain as much."""
        while len(current.columns) > 1 and len(self.rows) > 1:
            shorter = [self._placed(current.without(column)) for column in current.columns]
            best = self._better(current, [*self._single_columns(), *shorter])
            if best is current:
                break
            current = best
        return current

    def regrouped(self, split: Split) -> Split:
        """With each level in or out of its set, whichever its shrunk mean gain favours."""
        for column in sorted(self.data.codes.keys() & split.columns):
            decided = _decided_by_set(self.data, split, column, self.rows)
            if len(decided):
                saving_inside = np.sign(split.weight[column]) * self.saving[decided, None]
                levels = level_means(self.data, column, self.rows[decided], saving_inside)
                members = split.sets[column].copy()
                members[levels.codes] = levels.means[:, 0] > 0
                split = split._replace(sets={**split.sets, column: members})
        return split

    def along_lines(self, split: Split, lines: Iterable[Split]) -> Split:
        """Moved along each line in turn, to where it gains most, as in OC1. A line is a change of the split."""
        if len(self.rows) < 2:
            return split
        x = self.data.problem.x.take(self.rows, axis=0)
        margin = x @ split.weight - split.threshold
        for line in lines:
            slope = x @ line.weight - line.threshold
            # The gain changes only where a row crosses the plane. To the right of its crossing, the step is too short.
            near = np.argpartition(np.abs(margin), min(len(margin), _NEAR_ROWS) - 1)[:_NEAR_ROWS]
            crossings = -margin[near] / np.where(slope[near] == 0, 1e-12, slope[near])
            step = _best_threshold(crossings, -self.gain[near] * np.sign(slope[near]))
            if np.isinf(step):
                continue
            moved = margin + step * slope
            if self.gain @ (moved > 0) > self.gain @ (margin > 0) and np.abs(moved).min() > _MIN_MARGIN:
                margin = moved
                split = Split(split.weight + step * line.weight, split.threshold + step * line.threshold)
        return split

    def cheapest(self, split: Split, prices: np.ndarray) -> Split:
        """The likeness of the split that gains most beyond the `prices` (columns,) of its terms.

        The likenesses are least-squares fits of its margin on ever fewer columns, and cuts of one column.
        """
        used = np.flatnonzero(split.weight)
        if len(used) < 2 or len(self.rows) < 2:
            return split
        mass = self.weight.sum()
        x = self.data.problem.x.take(self.rows, axis=0)[:, used]
        center = self.weight @ x / mass
        x = x - center
        gram = (x.T * self.weight) @ x + _LIKENESS_RIDGE * mass * np.eye(len(used))
        cross = gram @ split.weight[used]
        offset = split.threshold - center @ split.weight[used]

        singles = np.argsort(-np.abs(cross) / np.sqrt(gram.diagonal()))[:_SINGLE_COLUMNS]
        weights = [np.sign(cross[column]) * (np.arange(len(used)) == column) for column in singles]
        offsets = [_best_threshold(x @ weight, self.gain) for weight in weights]
        everything = np.ones((1, len(used)), bool)
        (order,), _ = backward_elimination(gram[None], cross[None, :, None], everything, prices[used])
        for size in _SIZES[len(used) > _SIZES]:
            kept = order[-size:]
            weights.append(np.zeros(len(used)))
            weights[-1][kept] = np.linalg.solve(gram[np.ix_(kept, kept)], cross[kept])
        weights.append(split.weight[used])
        offsets += [offset] * (len(weights) - len(singles))

        goes_right = x @ np.transpose(weights) > np.array(offsets)
        best = int((self.gain @ goes_right - (np.array(weights) != 0) @ prices[used]).argmax())
        weight = np.zeros(len(split.weight))
        weight[used] = weights[best]
        return Split(weight, offsets[best] + center @ weights[best])

    def _better(self, best: Split, candidates: Iterable[Split | None]) -> Split:
        """Each candidate may face either way."""
        tie = _TIE * np.abs(self.gain).sum()
        most = self.gain @ self.data.goes_right(best, self.rows)
        for candidate in filter(None, candidates):
            to_the_right = self.gain @ self.data.goes_right(candidate, self.rows)
            to_the_left = self.gain.sum() - to_the_right
            gained = max(to_the_right, to_the_left)
            is_shorter = np.count_nonzero(candidate.weight) < np.count_nonzero(best.weight)
            if gained > most + (-tie if is_shorter else tie):
                best = candidate if to_the_right >= to_the_left else candidate.mirrored()
                most = gained
        return best

    def _single_columns(self) -> list[Split]:
        return best_cuts(self.data, self.rows, self.saving[:, None], LARGEST_DIFFERENCE, 1, self.allowed)

    def _placed(self, split: Split) -> Split | None:
        """With the best threshold. None if its terms tell no rows apart."""
        difference, threshold = _cuts(self.data.positions(split, self.rows)[None], self.gain, EXACT_PASSES)
        return split._replace(threshold=threshold[0]) if difference[0] >= 0 else None

    def _with_new_terms(self, split: Split) -> list[Split | None]:
        data = self.data
        rows, gain = self._sample(max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_TERM * data.limit))
        split = self._with_all_sets(split)
        variables = np.vstack([data.values.take(rows, axis=1), *(data.variable(split, c, rows) for c in data.codes)])
        variables -= variables.mean(axis=1, keepdims=True)
        spread = np.sqrt(np.square(variables).mean(axis=1))
        usable = np.flatnonzero((spread > _LEAST_SPREAD) & (True if self.allowed is None else self.allowed))
        if len(usable) < 2:
            return []
        variables = variables[usable] / spread[usable, None]
        directions = [_turned(variables, gain, (split.weight * spread)[usable], data.limit)]
        if data.limit > 2:  # logistic regression moves all weights at once
            directions.append(_logistic(variables, gain, data.limit))
        weights = np.zeros((len(directions), data.n_columns))
        weights[:, usable] = directions / spread[usable]
        return [self._placed(split._replace(weight=weight)) for weight in weights]

    def _with_all_sets(self, split: Split) -> Split:
        """The same split, with the best set for the gains in each category that it does not use."""
        sets = dict(split.sets)
        for column in self.data.codes:
            if split.weight[column] == 0:
                levels = level_means(self.data, column, self.rows, self.saving[:, None])
                _, sets[column] = best_set(levels, self.data.n_codes(column), LEAST_SQUARES)
        return split._replace(sets=sets)

    def _nudged(self, split: Split) -> Split | None:
        """With each weight but the first in turn changed by the best of a few factors."""
        rows, gain = self._sample(_MAX_NUDGED_ROWS)
        weight = split.weight.copy()
        position = self.data.positions(split, rows)
        for column in split.columns[1:]:
            trials = position + np.outer(_NUDGES - 1, weight[column] * self.data.variable(split, column, rows))
            best = _cuts(trials, gain, passes=2)[0].argmax()
            position = trials[best]
            weight[column] *= _NUDGES[best]
        return self._placed(split._replace(weight=weight))

    def _sample(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """At most so many rows, and gains that stand for those of all."""
        if len(self.rows) <= size:
            return self.rows, self.gain
        stakes = np.abs(self.gain).cumsum()
        marks = (np.arange(size) + (0.5 if self.rng is None else self.rng.random())) * stakes[-1] / size
        drawn = np.searchsorted(stakes[:-1], marks)
        return self.rows[drawn], np.sign(self.gain[drawn])


def one_pass(subtree: Subtree, way: Callable[[Improver, Split], Split]) -> Node:
    """A copy in which each split, from the top down, is improved in this way."""

    def choose(node: Node, split: Split, rows: np.ndarray) -> Split:
        subtree.check()
        return way(Improver(node, rows, subtree.rng), split)

    return subtree.node.resplit(choose)


def improve(subtree: Subtree, max_passes: int) -> Node:
    """Take turns at the splits and at the leaves, in place, for as long as that gains. Returns the subtree's node."""
    node = subtree.node
    for _ in range(max_passes):
        before = node.loss
        improved = one_pass(subtree, Improver.best)
        if improved.loss <= before:
            node.fork = improved.fork
        if improved.loss >= before * (1 - _WORTH_A_PASS):
            break
    return node


def simplified(node: Node) -> Node:
    """A copy that divides the rows alike, without the terms and the levels that move none of them."""
    return node.resplit(lambda _, split, rows: _simplified(node.data, split, rows))


def _simplified(data: Dataset, split: Split, rows: np.ndarray) -> Split:
    right = data.goes_right(split, rows)
    for column in split.columns[::-1]:
        others = split.without(column)
        position = data.positions(others, rows)
        highest_left = position[~right].max()
        lowest_right = position[right].min()
        if lowest_right - highest_left > MIN_GAP:
            return _simplified(data, others._replace(threshold=(highest_left + lowest_right) / 2), rows)
    for column in sorted(data.codes.keys() & split.columns):
        split = _with_shortest_set(data, split, column, rows)
    return split


def _with_shortest_set(data: Dataset, split: Split, column: int, rows: np.ndarray) -> Split:
    """A set and its complement divide rows alike. List the one with fewer levels that decide a row's side.

    Rows without any level have no feature to carry a weight, so they are best outside of the set.
    """
    members = split.sets[column]
    codes = data.codes[column][rows[_decided_by_set(data, split, column, rows)]]
    decides = np.bincount(codes, minlength=len(members)) > 0
    inside = decides & members
    outside = decides & ~members
    has_fewer_outside = 0 < outside.sum() < inside.sum()
    if inside[-1] or (has_fewer_outside and not outside[-1]):
        weight = split.weight.copy()
        weight[column] *= -1
        return Split(weight, split.threshold + weight[column], {**split.sets, column: outside})
    return split._replace(sets={**split.sets, column: inside})


def _decided_by_set(data: Dataset, split: Split, column: int, rows: np.ndarray) -> np.ndarray:
    """The places in `rows` of those whose side depends on whether their level is in this column's set."""
    margin = data.positions(split.without(column), rows) - split.threshold
    return np.flatnonzero((margin > 0) != (margin + split.weight[column] > 0))


def _best_threshold(position: np.ndarray, gain: np.ndarray) -> float:
    """Midway between the two rows from which on the most gain goes right. It is infinite if all rows are tied."""
    order = np.argsort(position)
    position = position[order]
    forgone = np.where(np.diff(position) > MIN_GAP, np.cumsum(gain[order])[:-1], np.inf)
    cut = forgone.argmin()
    return float(position[cut : cut + 2].mean()) if forgone[cut] < np.inf else np.inf


def _cuts(positions: np.ndarray, gain: np.ndarray, passes: int) -> tuple[np.ndarray, np.ndarray]:
    """For each row of `positions`: the largest difference between the gains of two sides, and its threshold."""
    return binned_cuts(positions, np.column_stack([np.ones(len(gain)), gain]), LARGEST_DIFFERENCE, passes)


def _turned(variables: np.ndarray, gain: np.ndarray, weights: np.ndarray, limit: int) -> np.ndarray:
    """The weights with the best term added. At the limit, it takes the place of the smallest one."""
    weights = weights.copy()
    used = np.flatnonzero(weights)
    if len(used) >= limit:
        weights[used[np.abs(weights[used]).argmin()]] = 0
    position = weights @ variables
    slopes = _SLOPES * position.std()
    differences = [_cuts(position + slope * variables, gain, passes=1)[0] for slope in slopes]
    slope, column = divmod(int(np.argmax(differences)), len(variables))
    weights[column] += slopes[slope]
    return weights


def _logistic(variables: np.ndarray, gain: np.ndarray, limit: int) -> np.ndarray:
    """The weights of the best step of a logistic regression of each row's better side, weighted by its stake.

    It is fitted by iteratively reweighted least squares, which selects its `limit` columns anew in each step.
    """
    right = gain > 0
    stake = np.abs(gain) / np.abs(gain).mean()
    centered = variables - (variables @ stake / stake.sum())[:, None]
    correlation = np.abs(centered @ (stake * right)) / np.sqrt(np.square(centered) @ stake + _LOGISTIC_RIDGE)
    columns = np.argsort(-correlation, kind="stable")[: limit + _SPARE_COLUMNS]
    x = variables[columns]

    steps = np.zeros((_NEWTON_STEPS, len(variables)))
    logit = np.zeros(len(gain))
    for weights in steps:
        probability = (1 + np.tanh(logit / 2)) / 2
        curvature = np.maximum(probability * (1 - probability), _LEAST_CURVATURE)
        response = logit + (right - probability) / curvature
        row_weight = stake * curvature
        centered = x - (x @ row_weight / row_weight.sum())[:, None]
        weighted = centered * row_weight
        gram = weighted @ centered.T + _LOGISTIC_RIDGE * np.eye(len(x))
        weights[columns] = solve_sparse(gram[None], (weighted @ response)[None, :, None], limit)[0, :, 0]
        logit = weights[columns] @ centered + row_weight @ response / row_weight.sum()
        if ((logit > 0) == right).all():
            break
    return steps[_cuts(steps @ variables, gain, passes=2)[0].argmax()]
