"""Coordinates of its own for each split, in which the rows that reach it are uncorrelated and of unit variance."""

import numpy as np

from ...kernels.layout import Parameters, pad

_VARIANCE_FLOOR = 1e-3  # of the scaled features. It limits how far the thin directions of a node's rows are stretched.


class SplitWhitening:
    """Holds the splits twice: the optimiser steps on `whitened`, and the kernel reads the original `parameters`.

    Let L Lᵀ be the covariance of a node's rows. Then a row x becomes L⁻¹ x, and the split's weights w become Lᵀ w,
    which leaves the margins as they are. Each split is scaled so that its whitened weights have length 1.

    Args:
        parameters: the tree, whose splits are changed in place.
        mass: (splits, 1, 1), the summed weight of each split's rows.
        grams: (splits, features, features), their centred sums of squares.
    """

    def __init__(self, parameters: Parameters, mass: np.ndarray, grams: np.ndarray) -> None:
        width = grams.shape[1]
        floor = _VARIANCE_FLOOR + 1 / (mass + 1)  # a node with few rows stays near the original coordinates
        roots = np.linalg.cholesky(grams / (mass + 1e-9) + floor * np.eye(width))
        self._inverse_roots = np.linalg.inv(roots)
        self._to_original = _pad_matrices(self._inverse_roots)
        self._to_whitened = _pad_matrices(self._inverse_roots.mT)

        weight = (parameters.split_weight[:, None, :width] @ roots)[:, 0]
        norm = np.linalg.norm(weight, axis=1).clip(1e-30)
        parameters.split_bias[:] /= norm
        self._original = parameters
        self.whitened = parameters._replace(split_weight=pad(weight / norm[:, None]))  # the other arrays are shared
        self._gradient = np.zeros_like(self.whitened.split_weight)
        self.update_original()

    def whiten_points(self, points: np.ndarray) -> np.ndarray:
        """One point for each split, (splits, 1, features), in that split's coordinates."""
        return points @ self._inverse_roots.mT

    def whiten_gradients(self, grads: Parameters) -> Parameters:
        """From gradients by the original parameters to gradients by `whitened`."""
        from ...kernels.fitting.descent import change_basis

        change_basis(self._to_whitened, grads.split_weight, self._gradient)
        return grads._replace(split_weight=self._gradient)

    def update_original(self) -> None:
        """To be called after each change of `whitened`."""
        from ...kernels.fitting.descent import change_basis

        change_basis(self._to_original, self.whitened.split_weight, self._original.split_weight)


def _pad_matrices(matrices: np.ndarray) -> np.ndarray:
    """From (splits, features, features) to (splits, features, stride)."""
    n_splits, width, _ = matrices.shape
    return pad(matrices.reshape(-1, width)).reshape(n_splits, width, -1)
