"""The user's rows, checked. Each rank holds one *shard* of the table; a single process holds it all."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import checks
from ...losses import Loss
from ...ranks import Ranks

MAX_OUTPUTS = 10_000  # a fit holds matrices of outputs × outputs


class Shard:
    """One rank's rows as the user gave them. Arrays of numbers are neither copied nor converted.

    Attributes:
        x: (rows, features). It may have no rows, unless this rank is `alone`.
        y: (rows, outputs) of values or probabilities, or (rows, 1) of class indices.
        weight: (rows,), or None if all rows weigh the same.
        n_classes: None unless `y` holds class indices.
        labels: the sorted text labels that these indices stand for, if the user gave text.
    """

    def __init__(
        self, X: Any, y: Any, sample_weight: Any, loss: Loss, feature_names: Sequence[str] | None, alone: bool
    ) -> None:
        self.x = _checked_features(X, alone)
        n_rows, n_features = self.x.shape
        names = checks.column_labels(X) if feature_names is None else feature_names
        self.feature_names = None if names is None else checks.names("feature_names", names, n_features)
        checks.finite("X", self.x, self.feature_names)

        self.labels = None
        self.output_names = None
        if loss.has_classes:
            self.labels, y = _number_text_labels(y)
        else:
            _refuse_text(y)
            self.output_names = _output_names(y)
        self.y, self.n_classes = checks.targets(y, n_rows, loss.has_classes)
        loss.check_targets(self.y)
        n_outputs = self.n_classes or self.y.shape[1]
        checks.limited("y", n_outputs, "outputs or classes", MAX_OUTPUTS, 8 * n_outputs * (n_rows + n_outputs))

        self.weight = None if sample_weight is None else checks.sample_weight(sample_weight, n_rows)


class Layout(NamedTuple):
    """The size and the names of a table. For the shards of several ranks, `shared_layout` makes one."""

    n_rows: int
    n_features: int
    n_outputs: int  # or classes
    has_class_indices: bool  # whether `Shard.y` is one column of them
    largest_weight: float
    feature_names: tuple[str, ...] | None
    output_names: tuple[str, ...] | None
    class_names: tuple[str, ...] | None

    @property
    def cells_per_row(self) -> int:
        return self.n_features + self.n_outputs


def shared_layout(shard: Shard, ranks: Ranks) -> Layout:
    """The layout of all ranks' shards as one table. If they do not fit together, every rank raises the same error."""
    layouts: list[Layout] = [layout for layout in ranks.gather(_own_layout(shard)) if layout.n_rows]
    if not layouts:
        raise _shape_error(shard.x)
    _check_same_columns(layouts)
    largest_weight = max(layout.largest_weight for layout in layouts)
    if largest_weight == 0:
        raise ValueError("sample_weight must be positive for some row, got only zero weights")
    class_names = _all_class_names(layouts)
    return layouts[0]._replace(
        n_rows=sum(layout.n_rows for layout in layouts),
        n_outputs=max(layout.n_outputs for layout in layouts) if class_names is None else len(class_names),
        largest_weight=largest_weight,
        class_names=class_names,
    )


def _own_layout(shard: Shard) -> Layout:
    return Layout(
        n_rows=len(shard.x),
        n_features=shard.x.shape[1],
        n_outputs=shard.n_classes or shard.y.shape[1],
        has_class_indices=shard.n_classes is not None,
        largest_weight=1.0 if shard.weight is None else float(shard.weight.max(initial=0)),
        feature_names=shard.feature_names,
        output_names=shard.output_names,
        class_names=shard.labels,
    )


def _check_same_columns(layouts: list[Layout]) -> None:
    shapes = {
        (layout.n_features, 1 if layout.has_class_indices else layout.n_outputs, layout.feature_names)
        for layout in layouts
    }
    if len(shapes) > 1:
        raise ValueError(f"X and y must have the same columns on all ranks, got {list(shapes)}")
    if len({layout.class_names is None for layout in layouts}) > 1:
        raise ValueError("y must hold text labels on all ranks or on none, got text on some and numbers on others")


def _all_class_names(layouts: list[Layout]) -> tuple[str, ...] | None:
    """A shard need not hold every class."""
    if layouts[0].class_names is None:
        return None
    names = tuple(sorted({name for layout in layouts for name in layout.class_names or ()}))
    if len(names) < 2:
        raise ValueError(f"y must hold at least 2 classes, got only {names[0]!r}")
    return names


def _checked_features(X: Any, alone: bool) -> np.ndarray:
    x = checks.numeric("X", X)
    if x.ndim != 2 or x.shape[1] == 0 or (alone and len(x) == 0):
        raise _shape_error(x)
    n_features = x.shape[1]
    checks.limited("X", n_features, "features", checks.MAX_WIDTH, 32 * n_features**2)
    return x


def _shape_error(x: np.ndarray) -> ValueError:
    return ValueError(f"X must have shape (rows, features), with at least one of each, got {x.shape}")


def _number_text_labels(y: Any) -> tuple[tuple[str, ...] | None, Any]:
    """The sorted labels, and each row's index among them. If `y` is not a column of text: None, and `y` as it is."""
    labels = checks.to_numpy("y", y)
    if labels.ndim != 1 or labels.dtype.kind not in "OUST":
        return None, y
    checks.labels_present(y)
    if labels.dtype == object:
        for label in labels:
            if not isinstance(label, str | bytes):
                raise ValueError(f"y must hold class indices of a numeric dtype, or text in every row, got {label!r}")
    names, indices = np.unique(labels, return_inverse=True)
    return tuple(map(str, names)), indices


def _refuse_text(y: Any) -> None:
    if checks.to_numpy("y", y).dtype.kind in "UST":
        raise ValueError("y must hold real numbers, got text: for labels, pass task='classification'")


def _output_names(y: Any) -> tuple[str, ...] | None:
    """The name of a Series, or the column names of a DataFrame."""
    if getattr(y, "ndim", 0) == 1 and isinstance(getattr(y, "name", None), str):
        return (y.name,)
    return checks.column_names(y)
