"""Finding the relevant columns: a shortlist, and a teacher without those that do nothing for it."""

from dataclasses import replace

import numpy as np

from ...trees.selection import forward_selection
from ..data.problem import Problem
from ..runner import Runner
from .boosting import Booster
from .ensemble import Teacher, deal_folds

MAX_COLUMNS = 1024  # of more, only a shortlist is used
MANY_COLUMNS = 48  # of more, a shortlist is tried
SAMPLE_ROWS = 5000  # on which it is drawn up
FEWER = 0.7  # keeping a larger share of the columns is not worth another fit

_TEST_CELLS = 50_000  # rows × columns of the shuffling test


def best_teacher(problem: Problem, runner: Runner, rng: np.random.Generator) -> Teacher:
    fold = deal_folds(problem, rng)
    too_wide = problem.n_features > MAX_COLUMNS
    columns = shortlist(problem.sample(SAMPLE_ROWS, rng), runner, rng) if too_wide else np.arange(problem.n_features)
    teacher = Teacher(problem, columns, fold, runner, rng)

    def offer(columns: np.ndarray) -> bool:
        nonlocal teacher
        if not 0 < len(columns) <= FEWER * len(teacher.columns):
            return False
        rival = Teacher(problem, columns, fold, runner, rng)
        teacher = rival if rival.error <= 1.01 * teacher.error else teacher
        return teacher is rival

    if not too_wide and problem.n_features > min(MANY_COLUMNS, len(problem) / 5):
        offer(shortlist(problem.sample(SAMPLE_ROWS, rng), runner, rng))
    while len(teacher.columns) <= 4 * MANY_COLUMNS and offer(_useful(teacher, rng)):
        pass
    return teacher


def shortlist(problem: Problem, runner: Runner, rng: np.random.Generator) -> np.ndarray:
    """The columns that boosting or a linear model prefers to every decoy, a copy of a column in shuffled order.

    Among very many irrelevant columns a soft tree learns nothing, so it cannot tell which they are.
    """
    width = problem.n_features
    both = replace(problem, x=np.hstack([problem.x, rng.permutation(problem.x)]))
    held_out = deal_folds(both, rng) == 0
    gains = Booster(both.subset(~held_out), both.subset(held_out), rng, runner.check, ranking=True).gains

    x = (both.x - both.weight @ both.x / both.weight.sum()) * both.weight[:, None] ** 0.5
    cross = x.T @ (both.y * both.weight[:, None] ** 0.5)
    top = np.argsort(-(cross**2).sum(axis=1))[:MAX_COLUMNS]
    steps = forward_selection((x[:, top].T @ x[:, top])[None], cross[top][None], min(len(x) // 4, 100))[0]
    first_decoy = steps[(top >= width) & (steps > 0)].min(initial=len(top) + 1)
    linear = top[(steps > 0) & (steps < first_decoy)]
    found = np.union1d(linear, np.flatnonzero(gains > gains[width:].max()))
    return found[:MAX_COLUMNS] if len(found) else top[top < width][:1]


def _useful(teacher: Teacher, rng: np.random.Generator) -> np.ndarray:
    """The columns whose shuffling raises the held-out error, by more than chance and by more than a trifle."""
    rises = []
    for k, rows in enumerate(teacher.held_out):
        x = rows.x[: min(_TEST_CELLS // rows.n_features, 2500) // len(teacher.held_out)]
        base, shuffled = teacher.row_errors(k, x), rng.permutation(x)
        rises.append(
            [teacher.row_errors(k, np.where(column, shuffled, x)) - base for column in np.eye(x.shape[1], dtype=bool)]
        )
    rise = np.concatenate(rises, axis=1)
    mean, spread = rise.mean(axis=1), rise.std(axis=1) / rise.shape[1] ** 0.5
    return teacher.columns[(mean > 1.5 * spread) & (mean > 1e-3 * teacher.error) | (mean > 0.05 * mean.max())]
