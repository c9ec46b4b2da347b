"""From the user's table to a scaled problem, and from a tree on that problem back to the user's units."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import checks
from ..frozen import FrozenTree
from ..leaf_fits import Fits, moments
from .nodes import Splits
from .problem import LOG_SOFTMAX

_WILD = 100  # a cell is wild if it lies this many times its column's central range outside of that range


class Table:
    """Checked rows of positive weight, standardised, without the constant columns."""

    def __init__(
        self, X: Any, y: Any, sample_weight: Any, task: str, feature_names: Sequence[str] | None, regularize: bool
    ) -> None:
        x = checks.floats("X", X)
        if x.ndim != 2 or x.size == 0:
            raise ValueError(f"X must have shape (rows, features), with at least one of each, got {x.shape}")
        checks.integer("the number of features", x.shape[1], 1, checks.MAX_WIDTH)
        names = checks.column_names(X) if feature_names is None else feature_names
        self.feature_names = None if names is None else checks.names("feature_names", names, x.shape[1])
        checks.finite("X", x, self.feature_names)
        self.classify = task == "classification"
        self.class_names = self.output_names = None
        if self.classify and (labels := checks.to_numpy("y", y)).ndim == 1 and labels.dtype.kind in "OUST":
            self.class_names, y = _encode(labels)
        elif not self.classify:
            name = getattr(y, "name", None) if getattr(y, "ndim", 0) == 1 else None
            self.output_names = (name,) if isinstance(name, str) else checks.column_names(y)
        target, weight = checks.targets(y, len(x), task), checks.sample_weight(sample_weight, len(x))

        x, target, self.weight = x[weight > 0].astype(np.float64), target[weight > 0], weight[weight > 0]
        self.input_clip = _tame(x)
        self.center, self.scale = moments(x, self.weight)
        x = (x - self.center) / self.scale
        varies = np.ptp(x, axis=0) > 1e-13
        self.columns = np.flatnonzero(varies) if varies.any() else np.zeros(1, np.int64)
        self.x = np.ascontiguousarray(x[:, self.columns] * varies[self.columns])

        self.y_center, self.y_scale = np.zeros(target.shape[1]), np.ones(target.shape[1])
        if not self.classify:
            if regularize:
                _tame(target)
            self.y_center, self.y_scale = moments(target, self.weight)
            if not regularize:  # one scale for all outputs keeps the loss the mean squared error
                self.y_scale[:] = max(self.y_scale[np.ptp(target, axis=0) > 0], default=1.0)
        self.y = np.ascontiguousarray((target - self.y_center) / self.y_scale)

    def scaled_back(self, mean_loss: float) -> float:
        """A mean loss on the scaled problem, as the user's mean squared error or cross-entropy."""
        scales = self.y_scale.tolist()
        return mean_loss if self.classify else mean_loss * sum(scale * scale for scale in scales) / len(scales) ** 2

    def mean_squared_error(self, outputs: np.ndarray) -> float:
        errors = (self.weight @ (outputs - self.y) ** 2 / self.weight.sum()).tolist()
        return sum(e * scale * scale for e, scale in zip(errors, self.y_scale.tolist(), strict=True)) / len(errors)

    def freeze(
        self, splits: Splits, leaves: Fits, bounds: np.ndarray | None, columns: np.ndarray, leaf: np.ndarray
    ) -> FrozenTree:
        """The tree on the given `columns` of `x`, which sends the rows to `leaf`, in the user's units."""

        def all_columns(weight: np.ndarray) -> np.ndarray:
            full = np.zeros((*weight.shape[:-1], len(self.center)))
            full[..., self.columns[columns]] = weight
            return full

        norm = np.linalg.norm(splits.weight, axis=1).clip(1e-300)
        share = np.bincount(leaf, self.weight, len(leaves.bias)) / self.weight.sum()
        standardised = FrozenTree.from_nodes(
            splits.children[:, 0],
            splits.children[:, 1],
            all_columns(splits.weight / norm[:, None]),
            splits.threshold / norm,
            leaves.bias * self.y_scale + self.y_center,
            None if leaves.weight is None else all_columns(leaves.weight * self.y_scale[:, None]),
            feature_names=self.feature_names,
            output_names=self.output_names,
            class_names=self.class_names,
            leaf_share=share,
            leaf_bounds=None if bounds is None else bounds * self.y_scale + self.y_center,
            output_map=LOG_SOFTMAX if self.classify else None,
        )
        return standardised.fold_input_scaling(self.center, self.scale).replace(input_clip=self.input_clip)


def _encode(labels: np.ndarray) -> tuple[tuple[str, ...], np.ndarray]:
    """Text labels as their sorted names and indices."""
    if odd := [label for label in labels if not isinstance(label, str | bytes)]:
        raise ValueError(f"y must hold class indices of a numeric dtype, or text in every row, got {odd[0]!r}")
    names, indices = np.unique(labels, return_inverse=True)
    if len(names) < 2:
        raise ValueError(f"y must hold at least 2 classes, got only {names[0]!r}")
    return tuple(map(str, names)), indices


def _tame(x: np.ndarray) -> np.ndarray | None:
    """Clip wild cells, in place, to the range of the others in their column. Returns the clip, if any was needed.

    One such cell would flatten the rest of its column under scaling, and ruin every least-squares fit that it enters.
    """
    trim = max(1, len(x) // 200)
    if len(x) < 20:
        return None
    clip = np.array([[-np.inf], [np.inf]]).repeat(x.shape[1], axis=1)
    for j, column in enumerate(x.T):
        low, high = np.partition(column, (trim, -1 - trim))[[trim, -1 - trim]].tolist()
        wild = (column < low - _WILD * (high - low)) | (column > high + _WILD * (high - low))
        if high > low and wild.any():
            clip[:, j] = column[~wild].min(), column[~wild].max()
            column[:] = column.clip(*clip[:, j])
    return clip if np.isfinite(clip).any() else None
