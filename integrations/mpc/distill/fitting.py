"""The labelled states of one input, and the fit of a leaf to them.

A *piece* is an affine function of the state: a vector (states + 1,) of slopes, and last the constant. A controller
clips its leaf's piece to the input's limits, so a piece is judged by its error after clipping.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

EXACT = 1e-7  # of the input range: errors below this are rounding

_RIDGE = 1e-4  # damps a step, so that one exists even where few rows are unsaturated
_NEWTON_STEPS = 3  # one would do, but each step changes which rows are saturated
_GUESS_ROWS = 2000  # on which the best first guess is chosen: more would only take longer


class Examples(NamedTuple):
    """Labelled states in units of the sample box's half-widths, and one input in units of its range."""

    x: np.ndarray  # (rows, states + 1), ending in 1
    u: np.ndarray  # (rows,): the exact controller's input
    low: np.ndarray  # (rows,): the limits that the controller clips to at each state
    high: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Examples":
        return Examples(self.x[rows], self.u[rows], self.low[rows], self.high[rows])

    def errors(self, pieces: np.ndarray) -> np.ndarray:
        """After clipping: (rows,) for one piece, or (pieces, rows)."""
        return np.minimum(np.maximum(pieces @ self.x.T, self.low), self.high) - self.u

    def saturated(self, values: np.ndarray) -> np.ndarray:
        """Where label and value (..., rows) are both at or beyond the same limit, so that clipping hides the error."""
        above = np.minimum(self.u + EXACT, values) >= self.high
        below = np.maximum(self.u - EXACT, values) <= self.low
        return above | below


@dataclass
class Node:
    """A node of a growing tree, with the piece and the summed squared error that it has as a leaf.

    A split also has a `plane` (states + 1,), and the places of its `children` in the tree's list of nodes. Rows for
    which plane @ x > 0 go to the second child.
    """

    error: float
    piece: np.ndarray
    plane: np.ndarray | None = None
    children: tuple[int, int] = (0, 0)


def fit_leaf(examples: Examples, guesses: np.ndarray) -> Node:
    """The leaf for all the rows, found from the best of the `guesses` (pieces, states + 1)."""
    guess_errors = np.square(examples.take(slice(_GUESS_ROWS)).errors(guesses)).sum(axis=1)
    best_guess = guesses[guess_errors.argmin(keepdims=True)]
    all_rows = np.ones((1, len(examples.u)), bool)
    errors, pieces = fit_subsets(examples, best_guess, all_rows)
    return Node(float(errors[0]), pieces[0])


def fit_subsets(examples: Examples, guesses: np.ndarray, subsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit a piece to each subset of the rows, starting from the guess that is best on that subset.

    Args:
        guesses: (pieces, states + 1).
        subsets: (subsets, rows), true for the rows that belong to each.

    Returns:
        The least summed squared errors that were met (subsets,), and their pieces (subsets, states + 1).
    """
    guess_errors = subsets @ np.square(examples.errors(guesses)).T
    best_errors = guess_errors.min(axis=1)
    best_pieces = guesses[guess_errors.argmin(axis=1)]
    if best_errors.max() <= EXACT**2 * len(examples.u):
        return best_errors, best_pieces

    pieces = best_pieces
    for _ in range(_NEWTON_STEPS):
        pieces = pieces + _gauss_newton_step(examples, pieces, subsets)
        errors = (subsets * np.square(examples.errors(pieces))).sum(axis=1)
        improved = errors < best_errors
        best_pieces[improved] = pieces[improved]
        best_errors = np.minimum(best_errors, errors)
    return best_errors, best_pieces


def _gauss_newton_step(examples: Examples, pieces: np.ndarray, subsets: np.ndarray) -> np.ndarray:
    """(subsets, states + 1): the least-squares correction of each piece, on its rows that are not saturated."""
    values = pieces @ examples.x.T
    counted = subsets & ~examples.saturated(values)
    counted_x = examples.x.T * counted[:, None]  # (subsets, states + 1, rows)
    gram = counted_x @ examples.x + _RIDGE * np.eye(examples.x.shape[1])
    residuals = examples.u - values
    return np.linalg.solve(gram, counted_x @ residuals[..., None])[..., 0]
