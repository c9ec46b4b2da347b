"""Which few columns to use in a least-squares fit. The functions solve many problems at once.

A problem is given by `gram`, XᵀX (problems, features, features), and `cross`, XᵀY (problems, features, outputs).
"""

import numpy as np

_SPENT = 1e-9  # a column with this share of its variance left is a combination of the chosen ones, up to rounding
_TINY = 1e-200  # keeps a column of zeros from dividing by 0


def forward_selection(gram: np.ndarray, cross: np.ndarray, size: int) -> np.ndarray:
    """Add the column that lowers the squared error most, `size` times.

    Returns (problems, features): the step at which each column was chosen, counted from 1, or 0 if it never was.
    """
    n_problems, n_features, _ = gram.shape
    problems = np.arange(n_problems)
    chosen_at = np.zeros((n_problems, n_features), np.int64)
    cholesky = np.zeros((n_problems, n_features, size))
    # These two describe what is left of each column once the chosen ones are projected out.
    variance = gram.diagonal(axis1=1, axis2=2).copy()
    cross = cross.copy()
    least_variance = _SPENT * variance + _TINY

    for step in range(size):
        usable = (chosen_at == 0) & (variance > least_variance)
        safe_variance = np.maximum(variance, least_variance)
        gain = (cross**2).sum(axis=2) / safe_variance
        best = np.where(usable, gain, -1).argmax(axis=1)
        found = usable[problems, best]
        chosen_at[problems[found], best[found]] = step + 1

        # One step of a Cholesky factorisation takes the chosen column out of the others and out of the target.
        inverse_norm = np.where(found, 1 / np.sqrt(safe_variance[problems, best]), 0)[:, None]
        explained = (cholesky @ cholesky[problems, best, :, None])[:, :, 0]
        factor = (gram[problems, best] - explained) * inverse_norm
        cross -= factor[:, :, None] * (cross[problems, best] * inverse_norm)[:, None, :]
        variance -= factor**2
        cholesky[:, :, step] = factor
    return chosen_at


def backward_elimination(
    gram: np.ndarray, cross: np.ndarray, start: np.ndarray, costs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Drop the column whose loss raises the squared error least for its cost, until none is left.

    `start` (problems, features) marks the columns to begin with; the others count as dropped first, for nothing.
    `costs` is (features,), and `gram` must be regular.
    Returns the columns in the order of dropping, and each one's rise in the error. Both are (problems, features).
    """
    n_problems, n_features, _ = gram.shape
    problems = np.arange(n_problems)
    inverse = np.linalg.inv(np.where(start[:, :, None] & start[:, None, :], gram, np.eye(n_features)))
    coefficients = inverse @ (cross * start[:, :, None])
    barrier = np.where(start, 0.0, -1.0)  # added to a rise: it puts the unused columns first, and the dropped ones last
    order = np.empty((n_problems, n_features), np.int64)
    rises = np.empty((n_problems, n_features))
    for step in range(n_features):
        pivots = inverse.diagonal(axis1=1, axis2=2).clip(_TINY)
        rise = np.square(coefficients).sum(axis=2) / pivots
        weakest = np.where(barrier > 0, np.inf, rise / costs + barrier).argmin(axis=1)
        order[:, step] = weakest
        rises[:, step] = rise[problems, weakest]
        barrier[problems, weakest] = 1

        # The other columns take over what they can of its part.
        factor = (inverse[problems, weakest] / pivots[problems, weakest, None])[:, :, None]
        coefficients -= factor * coefficients[problems, weakest][:, None, :]
        inverse -= factor * inverse[problems, weakest][:, None, :]
    return order, rises


def select_columns(gram: np.ndarray, cross: np.ndarray, size: int, columns: np.ndarray | None = None) -> np.ndarray:
    """(problems, features): a mask of the features that forward selection takes, within `size` columns.

    Features with the same number in `columns` (features,) are one column, such as the levels of a category. They are
    taken together.
    """
    if columns is None:
        return forward_selection(gram, cross, size) > 0
    numbers, column_of, widths = np.unique(columns, return_inverse=True, return_counts=True)
    least_variance = _SPENT * gram.diagonal(axis1=1, axis2=2) + _TINY
    ridge = least_variance[:, :, None] * np.eye(len(columns))
    chosen = np.zeros(gram.shape[:2], bool)
    for _ in range(min(size, len(numbers))):
        # What is left of the features and the target once the chosen features are projected out.
        projection = gram @ solve_within(gram + ridge, np.concatenate([gram, cross], axis=2), chosen)
        left_gram = gram + ridge - projection[:, :, : len(columns)]
        left_cross = cross - projection[:, :, len(columns) :]
        gain = (left_cross**2).sum(axis=2) / np.maximum(left_gram.diagonal(axis1=1, axis2=2), least_variance)
        for column in np.flatnonzero(widths > 1):
            parts = np.flatnonzero(column_of == column)
            slopes = np.linalg.solve(left_gram[:, parts][:, :, parts], left_cross[:, parts])
            gain[:, parts] = (slopes * left_cross[:, parts]).sum(axis=(1, 2))[:, None]
        best = np.where(chosen, -np.inf, gain).argmax(axis=1)
        chosen |= column_of == column_of[best, None]
    return chosen


def solve_sparse(
    gram: np.ndarray, cross: np.ndarray, size: int | None, columns: np.ndarray | None = None
) -> np.ndarray:
    """Coefficients (problems, features, outputs) for the features of `select_columns`, and 0 for the rest."""
    if size is None or size >= gram.shape[1]:
        return np.linalg.solve(gram, cross)
    return solve_within(gram, cross, select_columns(gram, cross, size, columns))


def solve_within(gram: np.ndarray, cross: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Coefficients (problems, features, outputs) for the marked `columns` (problems, features), and 0 for the rest."""
    both_chosen = columns[:, :, None] & columns[:, None, :]  # the equation of any other becomes 1 · coefficient = 0
    return np.linalg.solve(np.where(both_chosen, gram, np.eye(gram.shape[1])), np.where(columns[:, :, None], cross, 0))
