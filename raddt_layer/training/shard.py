"""The user's rows, checked. Each rank holds one *shard* of the table; a single process holds it all."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..losses import Loss
from ..ranks import Ranks

_MAX_OUTPUTS = 10_000  # a fit holds matrices of outputs × outputs
_SHAPE_ERROR = "X must have shape (rows, features), with at least one of each, got {}"


class Layout(NamedTuple):
    """The size and the names of a shard, or of the whole table."""

    n_rows: int
    n_features: int
    n_outputs: int  # or classes
    has_class_indices: bool  # whether y is one column of them
    largest_weight: float
    feature_names: tuple[str, ...] | None
    output_names: tuple[str, ...] | None
    class_names: tuple[str, ...] | None  # the sorted text labels that the indices stand for, if the user gave text

    @property
    def cells_per_row(self) -> int:
        return self.n_features + self.n_outputs


class Shard:
    """One rank's rows as the user gave them. Arrays of numbers are neither copied nor converted.

    Attributes:
        x: (rows, features). It may have no rows, unless this rank is `alone`.
        y: (rows, outputs) of values or probabilities, or (rows, 1) of class indices.
        weight: (rows,), or None if all rows weigh the same.
    """

    def __init__(
        self, X: Any, y: Any, sample_weight: Any, loss: Loss, feature_names: Sequence[str] | None, alone: bool
    ) -> None:
        self.x = checks.numeric("X", X)
        if self.x.ndim != 2 or self.x.shape[1] == 0 or (alone and len(self.x) == 0):
            raise ValueError(_SHAPE_ERROR.format(self.x.shape))
        n_rows, n_features = self.x.shape
        checks.limited("X", n_features, "features", checks.MAX_WIDTH, 32 * n_features**2)
        names = checks.column_labels(X) if feature_names is None else feature_names
        names = None if names is None else checks.names("feature_names", names, n_features)
        checks.finite("X", self.x, names)

        labels, y = _number_text_labels(y) if loss.has_classes else (None, y)
        output_names = None if loss.has_classes else checks.target_names(y)
        if checks.to_numpy("y", y).dtype.kind in "UST" and not loss.has_classes:
            raise ValueError("y must hold real numbers, got text: for labels, pass task='classification'")
        self.y, n_classes = checks.targets(y, n_rows, loss.has_classes)
        loss.check_targets(self.y, output_names)
        n_outputs = n_classes or self.y.shape[1]
        checks.limited("y", n_outputs, "outputs or classes", _MAX_OUTPUTS, 8 * n_outputs * (n_rows + n_outputs))

        self.weight = None if sample_weight is None else checks.sample_weight(sample_weight, n_rows)
        heaviest = 1.0 if self.weight is None else float(self.weight.max(initial=0))
        has_indices = n_classes is not None
        self.layout = Layout(n_rows, n_features, n_outputs, has_indices, heaviest, names, output_names, labels)

    def joint_layout(self, ranks: Ranks) -> Layout:
        """That of all ranks' shards as one table. If they do not fit together, every rank raises the same error."""
        shards: list[Layout] = [layout for layout in ranks.gather(self.layout) if layout.n_rows]
        if not shards:
            raise ValueError(_SHAPE_ERROR.format(self.x.shape))
        shapes = {(own.n_features, 1 if own.has_class_indices else own.n_outputs, own.feature_names) for own in shards}
        if len(shapes) > 1:
            raise ValueError(f"X and y must have the same columns on all ranks, got {list(shapes)}")
        if len({own.class_names is None for own in shards}) > 1:
            raise ValueError("y must hold text labels on all ranks or on none, got text on some and numbers on others")
        largest_weight = max(own.largest_weight for own in shards)
        if largest_weight == 0:
            raise ValueError("sample_weight must be positive for some row, got only zero weights")
        labels = tuple(sorted({name for own in shards for name in own.class_names or ()}))  # a shard need not have all
        if len(labels) == 1:
            raise ValueError(f"y must hold at least 2 classes, got only {labels[0]!r}")
        return shards[0]._replace(
            n_rows=sum(own.n_rows for own in shards),
            n_outputs=len(labels) or max(own.n_outputs for own in shards),
            largest_weight=largest_weight,
            class_names=labels or None,
        )


def _number_text_labels(y: Any) -> tuple[tuple[str, ...] | None, Any]:
    """The sorted labels, and each row's index among them. If `y` is not a column of text: None, and `y` as it is."""
    labels = checks.to_numpy("y", y)
    if labels.ndim != 1 or labels.dtype.kind not in "OUST":
        return None, y
    checks.labels_present(y)
    for label in labels if labels.dtype == object else ():
        if not isinstance(label, str | bytes):
            raise ValueError(f"y must hold class indices of a numeric dtype, or text in every row, got {label!r}")
    names, indices = np.unique(labels, return_inverse=True)
    return tuple(map(str, names)), indices
