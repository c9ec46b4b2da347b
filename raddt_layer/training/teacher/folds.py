"""Dealing rows into folds: parts of equal size, each of which is held out in turn."""

import numpy as np

from ...trees.problem import Problem

FOLDS = 5

_INSPECTED_ROWS = 2000  # on which the distinct values of each column are counted
_RARELY_REPEATED = 100  # with this many possible rows for each real one, few rows are equal by chance


def deal_folds(problem: Problem, rng: np.random.Generator) -> np.ndarray:
    """(rows,): each row's fold. Rows are dealt in the order of their targets, so that each class is spread evenly.

    Copies of a row share a fold, or memorising would look like learning. But where the columns allow few distinct rows,
    new data repeats them too, and they are dealt like any others.
    """
    originals, original_of_row = _group_copies(problem, rng)
    if len(originals) < 2 * FOLDS or _repeats_by_chance(problem.x, originals):
        originals = original_of_row = np.arange(len(problem))

    y = problem.y[originals]
    target = y.argmax(axis=1) if problem.model.loss.has_classes else y[:, 0]
    shuffled = rng.permutation(len(originals))  # breaks the ties between equal targets
    order = shuffled[np.argsort(target[shuffled], kind="stable")]
    fold = np.empty(len(originals), np.int64)
    fold[order] = np.arange(len(originals)) % FOLDS
    return fold[original_of_row]


def _group_copies(problem: Problem, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The first of each set of equal rows, and each row's place in that list. A random projection tells rows apart."""
    fingerprint = (problem.x * rng.normal(size=problem.n_features)).sum(axis=1)
    fingerprint += (problem.y * rng.normal(size=problem.y.shape[1])).sum(axis=1)
    _, originals, original_of_row = np.unique(fingerprint, return_index=True, return_inverse=True)
    return originals, original_of_row


def _repeats_by_chance(x: np.ndarray, originals: np.ndarray) -> bool:
    """Whether the columns' values allow few distinct rows.

    Columns with two values are not counted: they are often one-hot, and then allow far fewer rows than their product.
    """
    n_values = [len(np.unique(column)) for column in x[originals[:_INSPECTED_ROWS]].T]
    log_possible_rows = sum(np.log(count) for count in n_values if count > 2)
    return bool(log_possible_rows < np.log(_RARELY_REPEATED * len(originals)))
