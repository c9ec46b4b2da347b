"""Which few columns to use in a least-squares fit."""

import numpy as np


def forward_selection(gram: np.ndarray, cross: np.ndarray, size: int) -> np.ndarray:
    """For each of many problems, add the column that lowers the squared error most, `size` times.

    Takes XᵀX (problems, features, features) and XᵀY (problems, features, outputs). Returns (problems, features):
    the step at which each column was chosen, counted from 1, or 0.
    """
    problems, chosen = np.arange(len(gram)), np.zeros(gram.shape[:2], np.int64)
    variance, cross = gram.diagonal(axis1=1, axis2=2).copy(), cross.copy()
    floor, factors = 1e-9 * variance + 1e-200, np.zeros((*gram.shape[:2], size))
    for step in range(size):
        usable = (chosen == 0) & (variance > floor)
        best = np.where(usable, (cross**2).sum(axis=2) / np.maximum(variance, floor), -1).argmax(axis=1)
        found = usable[problems, best]
        chosen[problems, best] += found * (step + 1)
        # One step of a Cholesky factorisation takes the chosen column out of the others and out of the target.
        inverse = (found / np.sqrt(np.maximum(variance, floor)[problems, best]))[:, None]
        column = (gram[problems, best] - (factors @ factors[problems, best, :, None])[:, :, 0]) * inverse
        cross -= column[:, :, None] * (cross[problems, best] * inverse)[:, None, :]
        variance -= column**2
        factors[:, :, step] = column
    return chosen


def solve_sparse(gram: np.ndarray, cross: np.ndarray, size: int | None) -> np.ndarray:
    """Solve gram @ result = cross with at most `size` rows of each result not zero, by `forward_selection`."""
    if size is None or size >= gram.shape[1]:
        return np.linalg.solve(gram, cross)
    chosen = forward_selection(gram, cross, size)[:, :, None] > 0
    return np.linalg.solve(np.where(chosen & chosen.transpose(0, 2, 1), gram, np.eye(gram.shape[1])), cross * chosen)
