"""Finding the relevant columns: a shortlist, and a teacher without those that do nothing for it."""

from dataclasses import replace

import numpy as np

from ...trees.problem import Problem
from ...trees.selection import forward_selection
from ..options import MAX_TAUGHT_COLUMNS
from ..runner import Runner
from .ensemble import Teacher, deal_folds
from .members import Booster

MANY_COLUMNS = 48  # of more, a shortlist is tried
SAMPLE_ROWS = 5000  # on which it is drawn up
FEWER = 0.7  # keeping a larger share of the columns is not worth another fit

_FEW_ROWS_PER_COLUMN = 5  # with fewer, a shortlist is tried however narrow the table is
_RANKING_ROUNDS = 50  # of boosting: the relevant columns show in the first trees
_ALLOWED_ERROR = 1.01  # a teacher on fewer columns wins with up to this many times the error

# Forward selection stops here, to bound its time and to stay far from an exact fit.
_MOST_LINEAR_COLUMNS = 100
_ROWS_PER_LINEAR_COLUMN = 4

# The shuffling test predicts all its rows once for each column, so its size is bounded.
_MOST_TESTED_COLUMNS = 4 * MANY_COLUMNS
_MOST_TESTED_CELLS = 50_000  # rows × columns
_MOST_TESTED_ROWS = 2500

# How much shuffling a useful column raises the error. Lower bars keep more weak columns, and more noise.
_STANDARD_ERRORS = 1.5
_SHARE_OF_ERROR = 1e-3
_SHARE_OF_LARGEST_RISE = 0.05


def best_teacher(problem: Problem, fold_of_row: np.ndarray, runner: Runner, rng: np.random.Generator) -> Teacher:
    """A teacher on as few columns as predict about as well as all of them."""

    def new_shortlist() -> np.ndarray:
        return shortlist(problem.sample(SAMPLE_ROWS, rng), runner, rng)

    def narrow(teacher: Teacher, columns: np.ndarray) -> Teacher:
        """A teacher on these columns if they are far fewer and do as well; else the given one."""
        if not 0 < len(columns) <= FEWER * len(teacher.columns):
            return teacher
        rival = Teacher(problem, columns, fold_of_row, runner, rng)
        return rival if rival.error <= _ALLOWED_ERROR * teacher.error else teacher

    if problem.n_features > MAX_TAUGHT_COLUMNS:
        teacher = Teacher(problem, new_shortlist(), fold_of_row, runner, rng)
    else:
        teacher = Teacher(problem, np.arange(problem.n_features), fold_of_row, runner, rng)
        if problem.n_features > min(MANY_COLUMNS, len(problem) / _FEW_ROWS_PER_COLUMN):
            teacher = narrow(teacher, new_shortlist())

    while len(teacher.columns) <= _MOST_TESTED_COLUMNS:
        narrower = narrow(teacher, _useful_columns(teacher, rng))
        if narrower is teacher:
            break
        teacher = narrower
    return teacher


def shortlist(problem: Problem, runner: Runner, rng: np.random.Generator) -> np.ndarray:
    """The columns that boosting or a linear model prefers to every *decoy*, a copy of a column in shuffled order.

    Among very many irrelevant columns a soft tree learns nothing, so it cannot tell which they are.
    """
    n_real = problem.n_features  # the columns from here on are the decoys
    with_decoys = replace(problem, x=np.hstack([problem.x, rng.permutation(problem.x)]))

    held_out = deal_folds(with_decoys, rng) == 0
    booster = Booster(with_decoys.subset(~held_out), with_decoys.subset(held_out), rng, runner.check, _RANKING_ROUNDS)
    by_boosting = np.flatnonzero(booster.gains > booster.gains[n_real:].max())

    candidates, steps = _select_linearly(with_decoys)
    is_decoy = candidates >= n_real
    first_decoy_step = steps[is_decoy & (steps > 0)].min(initial=len(candidates) + 1)
    by_linear_model = candidates[(steps > 0) & (steps < first_decoy_step)]

    found = np.union1d(by_linear_model, by_boosting)
    if len(found) == 0:  # a tree needs at least one column
        return candidates[~is_decoy][:1]
    return found[:MAX_TAUGHT_COLUMNS]


def _select_linearly(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """The columns that covary most with the target, best first, and the step of `forward_selection` for each."""
    root_weight = problem.weight[:, None] ** 0.5
    x = (problem.x - problem.weight @ problem.x / problem.weight.sum()) * root_weight
    cross = x.T @ (problem.y * root_weight)
    candidates = np.argsort(-(cross**2).sum(axis=1))[:MAX_TAUGHT_COLUMNS]
    gram = x[:, candidates].T @ x[:, candidates]
    size = min(len(x) // _ROWS_PER_LINEAR_COLUMN, _MOST_LINEAR_COLUMNS)
    return candidates, forward_selection(gram[None], cross[candidates][None], size)[0]


def _useful_columns(teacher: Teacher, rng: np.random.Generator) -> np.ndarray:
    """The columns whose shuffling raises the held-out error: clearly, or by much beside the other columns."""
    folds = range(len(teacher.held_out))
    rises = np.concatenate([_rises_in_error(teacher, fold, rng) for fold in folds], axis=1)
    mean_rise = rises.mean(axis=1)
    standard_error = rises.std(axis=1) / rises.shape[1] ** 0.5
    clear = (mean_rise > _STANDARD_ERRORS * standard_error) & (mean_rise > _SHARE_OF_ERROR * teacher.error)
    large = mean_rise > _SHARE_OF_LARGEST_RISE * mean_rise.max()
    return teacher.columns[clear | large]


def _rises_in_error(teacher: Teacher, fold: int, rng: np.random.Generator) -> np.ndarray:
    """(columns, rows): how much the error on some of the fold's rows rises when one column is shuffled."""
    n_columns = len(teacher.columns)
    n_rows = min(_MOST_TESTED_CELLS // n_columns, _MOST_TESTED_ROWS) // len(teacher.held_out)
    rows = teacher.held_out[fold].subset(slice(n_rows))

    def errors(x: np.ndarray) -> np.ndarray:
        return rows.weight * ((teacher.blend_of_fold(fold, x) - rows.y) ** 2).sum(axis=1)

    shuffled = rng.permutation(rows.x)
    changed = (np.where(np.arange(n_columns) == column, shuffled, rows.x) for column in range(n_columns))
    return np.array([*map(errors, changed)]) - errors(rows.x)
