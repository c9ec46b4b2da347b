"""One rank's rows as the user gave them: checked, but neither copied nor converted."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import checks

MAX_OUTPUTS = 10_000


class Shard:
    """
    Attributes:
        y: (rows, outputs), or for a classifier perhaps (rows, 1) of class indices: see `n_classes`.
        labels: the sorted text labels that these indices stand for, if the user gave text.
        n_classes: None unless `y` holds class indices.
    """

    def __init__(
        self, X: Any, y: Any, sample_weight: Any, classify: bool, feature_names: Sequence[str] | None, alone: bool
    ) -> None:
        self.x = checks.numeric("X", X)
        if self.x.ndim != 2 or self.x.shape[1] == 0 or (alone and len(self.x) == 0):
            raise ValueError(f"X must have shape (rows, features), with at least one of each, got {self.x.shape}")
        n_rows, width = self.x.shape
        checks.limited("X", width, "features", checks.MAX_WIDTH, 32 * width**2)
        names = checks.column_labels(X) if feature_names is None else feature_names
        self.feature_names = None if names is None else checks.names("feature_names", names, width)
        checks.finite("X", self.x, self.feature_names)

        self.labels = self.output_names = None
        if classify and (text := checks.to_numpy("y", y)).ndim == 1 and text.dtype.kind in "OUST":
            checks.labels_present(y)
            self.labels, y = _encode(text)
        elif not classify:
            if checks.to_numpy("y", y).dtype.kind in "UST":
                raise ValueError("y must hold real numbers, got text: for labels, pass task='classification'")
            name = getattr(y, "name", None) if getattr(y, "ndim", 0) == 1 else None
            self.output_names = (name,) if isinstance(name, str) else checks.column_names(y)
        self.y, self.n_classes = checks.targets(y, n_rows, classify)
        n_outputs = self.n_classes or self.y.shape[1]
        checks.limited("y", n_outputs, "outputs or classes", MAX_OUTPUTS, 8 * n_outputs * (n_rows + n_outputs))
        self.weight = None if sample_weight is None else checks.sample_weight(sample_weight, n_rows)


def _encode(labels: np.ndarray) -> tuple[tuple[str, ...], np.ndarray]:
    if odd := [label for label in labels if not isinstance(label, str | bytes)] if labels.dtype == object else []:
        raise ValueError(f"y must hold class indices of a numeric dtype, or text in every row, got {odd[0]!r}")
    names, indices = np.unique(labels, return_inverse=True)
    return tuple(map(str, names)), indices
