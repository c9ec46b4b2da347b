"""Categories as a few numbers, so that hundreds of levels cost no more than a numeric column.

A category's *score* is the effect of its level in an additive model of the target. It is linear in the one-hot
features, so a tree on scores is also a tree on those. Levels whose effects cannot be told apart share a score.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...trees.problem import Problem
from .ensemble import FOLDS, compress_tails

# A score shows what a level adds, but not how it changes the effect of other columns. So the narrowest categories also
# keep their one-hot features, for as long as the table has no more than so many.
_ROOMY_FEATURES = 48
_LEAST_SCORED_LEVELS = 4
_MOST_SCORES = 3  # of one category, where there are several outputs

_PRIOR_ROWS = (15.0, 4.0, 1.0)  # the pull of each effect toward 0. A weaker one is taken while it is clearly better.
_CLEARLY_BETTER = 0.95  # times the error out of fold
_NEGLIGIBLE_VARIANCE = 2e-5  # of the target's: levels whose difference explains less share a score, however many rows


class Coding(NamedTuple):
    """A linear map from a problem's features to those on which a model is fitted."""

    matrix: np.ndarray  # (features, coded features)
    column: np.ndarray  # (coded features,) as in `Categories`
    is_number: np.ndarray  # (coded features,) false for levels and scores

    @classmethod
    def plain(cls, problem: Problem) -> "Coding":
        """Every feature as it is."""
        is_number = np.ones(problem.n_features, bool) if problem.categories is None else ~problem.categories.is_level
        return cls(np.eye(problem.n_features, dtype=bool), problem.columns, is_number)

    def take(self, coded: np.ndarray) -> "Coding":
        return Coding(self.matrix[:, coded], self.column[coded], self.is_number[coded])

    def encode(self, x: np.ndarray) -> np.ndarray:
        """From (rows, features) to (rows, coded features)."""
        if self.matrix.dtype == bool:  # it only selects
            return x.take(self.matrix.argmax(axis=0), axis=1)
        return x @ self.matrix

    def decode(self, weight: np.ndarray) -> np.ndarray:
        """The weights (..., features) that do what these weights of the coded features do."""
        return weight @ self.matrix.T


def with_scores(problem: Problem, fold_of_row: np.ndarray) -> tuple[Coding, np.ndarray]:
    """The coding, and the problem's rows (rows, coded features) as a teacher should learn from them.

    A row's own target is part of its level's score, which a teacher would learn to overrate. So the scores in those
    rows come from the other folds.
    """
    plain = Coding.plain(problem)
    groups = [] if problem.categories is None else problem.categories.groups()
    groups = sorted((group for group in groups if len(group) >= _LEAST_SCORED_LEVELS), key=len, reverse=True)
    if problem.categories is None or not groups:
        return plain, problem.x
    categories = problem.categories
    design = np.where(categories.is_level, problem.x * categories.scale, compress_tails(problem.x))
    effects, fold_effects, negligible = _additive_model(problem, design, fold_of_row)
    n_scores = min(effects.shape[1] - problem.model.loss.has_classes, _MOST_SCORES)
    is_kept = np.ones(problem.n_features, bool)
    weights, columns, out_of_fold = [], [], []  # of each score
    for group in groups:
        is_kept[group] = np.count_nonzero(is_kept) + len(groups) <= _ROOMY_FEATURES
        share = categories.center[group]
        # A score for each main direction of the category's effects that tells levels apart.
        for direction in np.linalg.svd(effects[group] * np.sqrt(share)[:, None], full_matrices=False).Vh[:n_scores]:
            values = _merged(effects[group] @ direction, share * problem.mass, negligible)
            if np.ptp(values) == 0:
                continue
            spread = np.sqrt(share @ np.square(values - share @ values))
            weights.append(np.zeros(problem.n_features))
            weights[-1][group] = values * categories.scale[group] / spread
            columns.append(categories.column[group[0]])
            by_fold = design[:, group] @ np.column_stack([fold[group] @ direction for fold in fold_effects]) / spread
            out_of_fold.append(by_fold[np.arange(len(problem)), fold_of_row])

    kept = plain.take(np.flatnonzero(is_kept))
    matrix = np.column_stack([kept.matrix.astype(np.float64), *weights])
    coding = Coding(matrix, np.array([*kept.column, *columns]), np.append(kept.is_number, np.zeros(len(weights), bool)))
    return coding, np.column_stack([problem.x[:, is_kept], *out_of_fold])


def coded_problem(problem: Problem, coding: Coding, x: np.ndarray) -> Problem:
    """The problem with the coded rows `x`. Its limit on a leaf still counts columns."""
    columns = None if problem.model.max_features is None or coding.is_number.all() else coding.column
    return replace(problem, x=x, categories=None, model=problem.model._replace(columns=columns))


def _additive_model(
    problem: Problem, design: np.ndarray, fold_of_row: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray], float]:
    """Ridge regression of the target on all numbers and levels.

    Returns the effects (features, outputs) on all rows, those without each fold, and a negligible squared error.
    """
    y = problem.y - problem.weight @ problem.y / problem.mass
    grams, crosses = [], []
    for fold in range(FOLDS):
        rows = np.flatnonzero(fold_of_row == fold)
        weighted = design[rows].T * problem.weight[rows]
        grams.append(weighted @ design[rows])
        crosses.append(weighted @ y[rows])
    cross = sum(crosses)
    least_error = np.inf
    for prior_rows in _PRIOR_ROWS:
        gram = sum(grams) + prior_rows * np.eye(problem.n_features)
        by_fold = [np.linalg.solve(gram - own, cross - crosses[fold]) for fold, own in enumerate(grams)]
        predictions = (design @ np.array(by_fold))[fold_of_row, np.arange(len(y))]
        error = problem.weight @ np.square(y - predictions).sum(axis=1)
        if error > _CLEARLY_BETTER * least_error:
            break
        least_error, effects, fold_effects = error, np.linalg.solve(gram, cross), by_fold
    noise = problem.weight @ np.square(y - design @ effects).mean(axis=1) / problem.mass
    return effects, fold_effects, max(noise, _NEGLIGIBLE_VARIANCE * problem.weight @ np.square(y).mean(axis=1))


def _merged(effects: np.ndarray, mass: np.ndarray, negligible: float) -> np.ndarray:
    """The levels' effects, after neighbours were joined while that adds less squared error than `negligible`."""
    order = np.argsort(effects)
    means = effects[order]
    masses = mass[order]
    sizes = np.ones(len(effects), int)
    while len(means) > 1:
        joint_masses = masses[:-1] + masses[1:]
        costs = masses[:-1] * masses[1:] / joint_masses * np.square(np.diff(means))
        first = int(costs.argmin())
        if costs[first] > negligible:
            break
        pair = slice(first, first + 2)
        means[first] = masses[pair] @ means[pair] / joint_masses[first]
        masses[first] = joint_masses[first]
        sizes[first] = sizes[pair].sum()
        means, masses, sizes = (np.delete(array, first + 1) for array in (means, masses, sizes))
    merged = np.empty(len(effects))
    merged[order] = means.repeat(sizes)
    return merged
