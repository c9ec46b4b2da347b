"""A better condition for one split, with the subtrees under it held fixed (as in TAO).

Each row then has a *gain*: what it saves by going right, which is negative if it is better off on the left. The best
condition sends the largest sum of gains right.
"""

from collections.abc import Sequence

import numpy as np

from ...trees.sparse_splits import Split, best_split
from .conditions import Condition, Term, positions
from .cuts import EXACT_PASSES, best_cuts
from .levels import best_set, level_means
from .rows import ColumnTable

_SAMPLE_ROWS = 1000  # on which new terms are chosen, drawn in proportion to their gains
_SLOPES = np.array([-2.4, -1.0, -0.4, -0.15, 0.15, 0.4, 1.0, 2.4])  # of a new term beside the others, in their spreads
_NUDGES = np.array([0.6, 0.8, 0.9, 0.96, 1.04, 1.11, 1.25, 1.67])  # factors on the weight of one term
_MAX_NUDGED_ROWS = 8000
_TIE = 1e-9  # as a share of all that is at stake
_LEAST_SPREAD = 1e-6  # a variable with less is constant in this node


class Improvement:
    """The search for one split's condition. Rows whose gain is 0 take no part."""

    def __init__(self, table: ColumnTable, rows: np.ndarray, saving: np.ndarray, rng: np.random.Generator) -> None:
        """`saving` is each row's gain without its weight."""
        matters = np.flatnonzero(saving)
        self.table = table
        self.rng = rng
        self.rows = rows[matters]
        self.saving = saving[matters]
        self.weight = table.weight[self.rows]
        self.gain = self.saving * self.weight
        self._tie = _TIE * np.abs(self.gain).sum()

    def best(self, current: Condition) -> Condition:
        """`current`, unless another condition gains more, or as much with fewer terms."""
        if len(self.rows) < 2:
            return current
        best = self._better(current, self._single_columns())
        if self.table.limit == 1:
            return best
        if self.table.codes:
            best = self._better(best, [self.regrouped(best)])
        if (best.goes_right(self.table, self.rows) != (self.gain > 0)).any():
            best = self._better(best, self._with_new_terms(best))
        if len(best.terms) > 1:
            best = self._better(best, self._nudged(best))
        return best

    def simplest(self, current: Condition) -> Condition:
        """`current`, unless a single column or fewer of its terms gain as much."""
        while len(current.terms) > 1 and len(self.rows) > 1:
            shorter = [self._placed(terms) for terms in _without_each(current.terms)]
            best = self._better(current, [*self._single_columns(), *shorter])
            if best is current:
                break
            current = best
        return current

    def _better(self, best: Condition, candidates: Sequence[Condition | None]) -> Condition:
        """Each candidate may face either way."""
        most = self.gain @ best.goes_right(self.table, self.rows)
        for candidate in candidates:
            if candidate is None:
                continue
            to_the_right = self.gain @ candidate.goes_right(self.table, self.rows)
            to_the_left = self.gain.sum() - to_the_right
            gained = max(to_the_right, to_the_left)
            is_shorter = len(candidate.terms) < len(best.terms)
            if gained > most + (-self._tie if is_shorter else self._tie):
                best = candidate if to_the_right >= to_the_left else candidate.mirrored()
                most = gained
        return best

    def _single_columns(self) -> list[Condition]:
        from ...kernels.fitting.binned_cuts import LARGEST_DIFFERENCE

        return best_cuts(self.table, self.rows, self.saving[:, None], self.weight, LARGEST_DIFFERENCE, count=1)

    def _placed(self, terms: Sequence[Term]) -> Condition | None:
        """With the best threshold. None if the terms tell no rows apart."""
        difference, threshold = _cuts(positions(terms, self.table, self.rows)[None], self.gain, EXACT_PASSES)
        return Condition(tuple(terms), threshold[0]) if difference[0] >= 0 else None

    def regrouped(self, condition: Condition) -> Condition:
        """With each level in or out of its set, whichever its shrunk mean gain favours."""
        terms = list(condition.terms)
        for index, term in enumerate(terms):
            if term.members is None:
                continue
            margin = positions(terms[:index] + terms[index + 1 :], self.table, self.rows) - condition.threshold
            decided = np.flatnonzero((margin > 0) != (margin + term.weight > 0))
            if len(decided):
                saving_inside = np.sign(term.weight) * self.saving[decided, None]
                levels = level_means(self.table, term.column, self.rows[decided], saving_inside, self.weight[decided])
                members = term.members.copy()
                members[levels.codes] = levels.means[:, 0] > 0
                terms[index] = term._replace(members=members)
        return Condition(tuple(terms), condition.threshold)

    def _with_new_terms(self, condition: Condition) -> list[Condition | None]:
        rows, gain = self._sample(_SAMPLE_ROWS)
        pool = self._pool(condition)
        variables = np.array([term.variable(self.table, rows) for term in pool], np.float64)
        variables -= variables.mean(axis=1, keepdims=True)
        spread = np.sqrt(np.square(variables).mean(axis=1))
        varies = spread > _LEAST_SPREAD
        if np.count_nonzero(varies) < 2:
            return []
        spread[~varies] = np.inf
        variables /= spread[:, None]
        start = np.zeros(len(pool))
        for term in condition.terms:
            start[term.column] = term.weight * spread[term.column] if varies[term.column] else 0
        directions = [_turned(variables, gain, start, self.table.limit)]
        if self.table.limit > 2:  # logistic regression moves all weights at once
            directions.append(best_split(variables.T, gain, Split(start, 0.0), varies, self.table.limit).weight)
        return [
            self._placed([term.times(weight) for term, weight in zip(pool, weights / spread, strict=True) if weight])
            for weights in directions
        ]

    def _pool(self, condition: Condition) -> list[Term]:
        """A term of weight 1 for each column. A category keeps its set, or gets the best one for the gains."""
        from ...kernels.fitting.binned_cuts import LEAST_SQUARES

        pool = [Term(column) for column in range(len(self.table.values))]
        sets = {term.column: term.members for term in condition.terms}
        for column in self.table.codes:
            if column not in sets:
                levels = level_means(self.table, column, self.rows, self.saving[:, None], self.weight)
                _, sets[column] = best_set(levels, self.table.n_codes(column), LEAST_SQUARES)
            pool.append(Term(column, 1.0, sets[column]))
        return pool

    def _nudged(self, condition: Condition) -> list[Condition | None]:
        """With each weight but the first in turn changed by the best of a few factors."""
        rows, gain = self._sample(_MAX_NUDGED_ROWS)
        terms = list(condition.terms)
        position = positions(terms, self.table, rows)
        factors = np.append(1.0, _NUDGES)
        for index in range(1, len(terms)):
            trials = position + np.outer(factors - 1, positions(terms[index : index + 1], self.table, rows))
            best = _cuts(trials, gain, passes=2)[0].argmax()
            position = trials[best]
            terms[index] = terms[index].times(factors[best])
        return [self._placed(terms)]

    def _sample(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """At most so many rows, and gains that stand for those of all."""
        if len(self.rows) <= size:
            return self.rows, self.gain
        stakes = np.abs(self.gain).cumsum()
        marks = (np.arange(size) + self.rng.random()) * stakes[-1] / size
        drawn = np.searchsorted(stakes[:-1], marks)
        return self.rows[drawn], np.sign(self.gain[drawn])


def _without_each(terms: tuple[Term, ...]) -> list[tuple[Term, ...]]:
    return [terms[:index] + terms[index + 1 :] for index in range(len(terms))]


def _cuts(values: np.ndarray, gain: np.ndarray, passes: int) -> tuple[np.ndarray, np.ndarray]:
    from ...kernels.fitting.binned_cuts import LARGEST_DIFFERENCE, binned_cuts

    return binned_cuts(values, np.column_stack([np.ones(len(gain)), gain]), LARGEST_DIFFERENCE, passes)


def _turned(variables: np.ndarray, gain: np.ndarray, weights: np.ndarray, limit: int) -> np.ndarray:
    """The weights with the best term added. At the limit, it takes the place of the smallest one."""
    weights = weights.copy()
    used = np.flatnonzero(weights)
    if len(used) >= limit:
        weights[used[np.abs(weights[used]).argmin()]] = 0
    position = weights @ variables
    slopes = _SLOPES * position.std()
    trials = position + slopes[:, None, None] * variables  # (slopes, columns, rows)
    differences, _ = _cuts(trials.reshape(-1, len(gain)), gain, passes=1)
    slope, column = divmod(int(differences.argmax()), len(variables))
    weights[column] += slopes[slope]
    return weights
