"""FrozenTree: the finished tree, which everything that predicts, explains, saves or exports reads."""

import dataclasses
import os
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .. import checks, storage, topology
from . import fields, questions
from .cells import is_row
from .columns import Column, names_and_levels, raw_cells, renamed, rescaled
from .fields import SPLIT_FIELDS, Levels, Values
from .output_map import OutputMap, count_outputs
from .regions import statistics_of


@dataclass(frozen=True, eq=False, repr=False)
class FrozenTree:
    """An immutable oblique tree of any shape: read-only float64 arrays, in the user's own units.

    A prediction clips the row to `input_clip`, goes left at split j if `split_weight[j] @ x <= split_threshold[j]`,
    takes `leaf_bias[t] + leaf_weight[t] @ x` at leaf t, clips that to `leaf_bounds`, and applies `output_map`.

    With S splits, the nodes 0 … S - 1 are the splits, level by level from the root, and node S + t is leaf t, counted
    from the left. Build one with `from_arrays`, `from_nodes` or `load`.

    Attributes:
        left, right: (splits,) each split's children, as node numbers.
        split_weight: (splits, features).
        split_threshold: (splits,).
        leaf_bias: (leaves, values).
        leaf_weight: (leaves, values, features), or None for constant leaves.
        feature_names: one per feature. This and all that follows may be None.
        feature_levels: for each feature None, or the texts (column, level) if it is 1 where a categorical column
            has that level, and else 0. With it, rules can say `zone is city`.
        output_names: one per column of `predict`.
        class_names: one per value of a leaf: the classes, or the discrete actions.
        leaf_share: (leaves,) each leaf's share of the training rows.
        feature_center, feature_scale: (features,) a typical value and spread of each feature. They take no part in
            a prediction; they say which terms are large.
        feature_bounds: (2, features) low and high of the rows that can occur, such as an observation space's; may be
            infinite. They take no part in a prediction; rules leave out what lies beyond them.
        input_clip: (2, features) low and high; may be infinite.
        leaf_bounds: (2, leaves, values) low and high; may be infinite.
        output_map: an `OutputMap`.
        masked: True for a policy that chooses among the actions that a mask allows. Its C and Python take that mask.
        columns: the input stage: a `Column` for each column of a raw table. With it, the tree also takes frames as
            they come. `feature_names` and `feature_levels` then follow from it.

    >>> stump = FrozenTree.from_arrays([[1.0, -1.0]], [0.0], [[10.0], [20.0]])
    >>> stump.predict([[1.0, 2.0], [2.0, 1.0]])
    array([[10.],
           [20.]])
    """

    left: np.ndarray
    right: np.ndarray
    split_weight: np.ndarray
    split_threshold: np.ndarray
    leaf_bias: np.ndarray
    leaf_weight: np.ndarray | None = None
    _: KW_ONLY
    feature_names: tuple[str, ...] | None = None
    feature_levels: Levels | None = None
    output_names: tuple[str, ...] | None = None
    class_names: tuple[str, ...] | None = None
    leaf_share: np.ndarray | None = None
    feature_center: np.ndarray | None = None
    feature_scale: np.ndarray | None = None
    feature_bounds: np.ndarray | None = None
    input_clip: np.ndarray | None = None
    leaf_bounds: np.ndarray | None = None
    output_map: OutputMap | None = None
    masked: bool | None = None
    columns: tuple[Column, ...] | None = None

    def __post_init__(self) -> None:
        for name, value in fields.checked(self._values()).items():
            object.__setattr__(self, name, _read_only(value) if isinstance(value, np.ndarray) else value)

    def _values(self) -> Values:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @classmethod
    def from_nodes(
        cls,
        left: ArrayLike,
        right: ArrayLike,
        split_weight: ArrayLike,
        split_threshold: ArrayLike,
        leaf_bias: ArrayLike,
        leaf_weight: ArrayLike | None = None,
        **parts: Any,
    ) -> "FrozenTree":
        """A tree of any shape. `parts` are the optional attributes.

        Node 0 is the root and node S + t is the leaf in row t of `leaf_bias`. Splits and leaves may otherwise come in
        any order: the result has them in the standard one. A single leaf has a `split_weight` of shape (0, features).
        """
        arrays: tuple[Any, ...] = (left, right, split_weight, split_threshold, leaf_bias, leaf_weight)
        return cls(*arrays, **parts)

    @classmethod
    def from_arrays(
        cls,
        split_weight: ArrayLike,
        split_threshold: ArrayLike,
        leaf_bias: ArrayLike,
        leaf_weight: ArrayLike | None = None,
        **parts: Any,
    ) -> "FrozenTree":
        """A complete tree, in which split j has the children 2j + 1 and 2j + 2.

        The arguments are the attributes of the same names, and `parts` are the optional ones.
        """
        n_splits = checks.floats("split_threshold", split_threshold).size
        depth = n_splits.bit_length()
        if n_splits != 2**depth - 1:
            raise ValueError(f"split_threshold must have 2**depth - 1 entries, got {n_splits}: see from_nodes")
        left, right = topology.heap(depth).T
        return cls.from_nodes(left, right, split_weight, split_threshold, leaf_bias, leaf_weight, **parts)

    @property
    def n_features(self) -> int:
        """The number of features. With `columns`, that may be more than the table has columns."""
        return self.split_weight.shape[1]

    @cached_property
    def n_outputs(self) -> int:
        """The number of columns of `predict`."""
        return count_outputs(self.output_map, self.leaf_bias.shape[1])

    @property
    def n_leaves(self) -> int:
        """The number of leaves, which is one more than that of splits."""
        return len(self.leaf_bias)

    @cached_property
    def depth(self) -> int:
        """The number of splits on the longest path."""
        return len(topology.levels(self.children))

    @cached_property
    def node_share(self) -> np.ndarray | None:
        """(nodes,) each node's share of the training rows, if `leaf_share` is known."""
        return None if self.leaf_share is None else _read_only(topology.sum_up(self.children, self.leaf_share))

    @cached_property
    def children(self) -> np.ndarray:
        """(splits, 2) `left` and `right` side by side."""
        return _read_only(np.stack([self.left, self.right], axis=1))

    def encode(self, X: Any) -> np.ndarray:
        """(..., features): what the input stage makes of a raw frame, or of one row in a Series or a dict.

        Columns are matched by name. An array holds the features already, and so does a frame that has just their names.
        """
        has_labels = not isinstance(X, np.ndarray)  # asked first, as a single row would feel any further check
        if has_labels and self.columns is not None:
            cells = raw_cells(self.columns, X)
            if cells is not None:
                features = np.hstack([column.encode(own) for column, own in zip(self.columns, cells, strict=True)])
                return features[0] if is_row(X) else features
        array = checks.floats("X", X)
        checks.width("X", array.shape, self.n_features)
        if has_labels:
            names = self.feature_names or ()
            labels = checks.column_names(X) or tuple(getattr(X, "column_names", ()))  # the latter is Arrow's
            if names and labels and labels != names:
                raise ValueError(f"X must have the columns {list(names)}, in this order, got {list(labels)}")
            checks.column_order(X, names)
        return array

    def leaf_index(self, X: Any) -> np.ndarray:
        """(..., features) → (...,) int64: each row's leaf, 0 for the leftmost; -1 for a row that is not finite."""
        rows, batch_shape = self._rows(X)
        return _kernels().leaf_index(rows, self.children, self.split_weight, self.split_threshold).reshape(batch_shape)

    def predict(self, X: Any) -> np.ndarray:
        """(..., features) → (..., outputs) float64. A classifier gives log-probabilities, a non-finite row NaN.

        A tree with `columns` also takes a raw frame or row: see `encode`.
        """
        rows, batch_shape = self._rows(X)
        leaf = _kernels().leaf_index(rows, self.children, self.split_weight, self.split_threshold)
        if self.leaf_weight is None:
            outputs = self._constant_outputs.take(leaf, axis=0)
        else:
            values = self._padded_bias.take(leaf, axis=0)
            _kernels().add_linear_terms(rows, leaf, self.leaf_weight, values)
            outputs = _leaf_outputs(self, values, leaf)
        return outputs if len(batch_shape) == 1 else outputs.reshape(*batch_shape, self.n_outputs)

    @cached_property
    def _padded_bias(self) -> np.ndarray:
        """(leaves + 1, values) with a last row of NaN, which the leaf index -1 picks."""
        return np.vstack([self.leaf_bias, np.full_like(self.leaf_bias[:1], np.nan)])

    @cached_property
    def _constant_outputs(self) -> np.ndarray:
        """(leaves + 1, outputs) the prediction of each constant leaf, padded in the same way."""
        return _leaf_outputs(self, self._padded_bias, np.append(np.arange(self.n_leaves), -1))

    def _rows(self, X: Any) -> tuple[np.ndarray, tuple[int, ...]]:
        """X checked, flattened to (rows, features) and clipped; and the shape of its leading axes."""
        array = self.encode(X)
        rows = np.ascontiguousarray(array if array.ndim == 2 else array.reshape(-1, array.shape[-1]))
        if self.input_clip is not None:
            rows = _kernels().clip(rows, self.input_clip)
        return rows, array.shape[:-1]

    def output_range(self, low: Any = None, high: Any = None) -> questions.OutputRange:
        """The exact extremes of each output over all rows from `low` to `high`, and rows that reach them.

        A bound is one number, one for each feature, or a dict by feature name. None, or no entry, stands for the
        tree's `feature_bounds`, or else for an open side.
        Only rows with exactly one level of each categorical column count. Where a leaf ends just short of its extreme,
        the row lies a rounding error inside. The probabilities of more than two classes with linear leaves are refused.
        For a `masked` tree, this and `counterfactual` are about its choices where the mask allows everything.

        >>> stump = FrozenTree.from_arrays([[1.0]], [0.0], [[0.0], [5.0]], [[[1.0]], [[-1.0]]])
        >>> found = stump.output_range(-2, 3)
        >>> found.low, found.low_at, found.high
        (array([-2.]), array([[-2.]]), array([5.]))
        """
        return questions.output_range(self, low, high)

    def counterfactual(self, row: Any, output: Any, low: Any = None, high: Any = None) -> np.ndarray | None:
        """(features,) the nearest row that gets this class or action, within the bounds; None if there is none at all.

        The distance is the sum of the features' absolute changes, each divided by its `feature_scale` if the tree has
        one. `output` is a number or one of `class_names`. For several outputs, it is a list with None for those that do
        not matter, or a dict by output name. The bounds are as in `output_range`.
        """
        return questions.counterfactual(self, row, output, low, high)

    def replace(self, **changes: Any) -> "FrozenTree":
        """A copy with the given attributes changed, such as `feature_names`.

        A renamed feature loses its entry in `feature_levels`, which would hide the new name, unless that is given too.
        To rename the feature of a number or a flag is to rename its entry in `columns`. After any other change to the
        names or the levels, `columns` no longer describes the features, and the copy has none.
        Other splits send other rows to the leaves, so `leaf_share` goes with the old ones, unless it is given too.
        """
        if any(not np.array_equal(changes[name], getattr(self, name)) for name in changes.keys() & SPLIT_FIELDS):
            changes = {"leaf_share": None} | changes
        if "output_map" in changes and getattr(changes["output_map"], "groups", None) is None:
            changes = {"masked": None} | changes
        if changes.get("columns") is not None:
            changes = {"feature_names": None, "feature_levels": None} | changes
        if self.columns is not None and "columns" not in changes and changes.keys() & names_and_levels(self.columns):
            tree = self.replace(**changes, columns=None)
            columns = renamed(self.columns, tree.feature_names)
            same_levels = "feature_levels" not in changes or tree.feature_levels == self.feature_levels
            return tree.replace(columns=columns) if same_levels else tree
        tree = dataclasses.replace(self, **changes)
        if self.feature_levels is None or "feature_levels" in changes or tree.feature_names == self.feature_names:
            return tree
        same_name = np.array(tree.feature_names, object) == np.array(self.feature_names, object)
        return tree.replace(feature_levels=self._levels_where(same_name))

    def _levels_where(self, still_holds: np.ndarray) -> Levels | None:
        if self.feature_levels is None:
            return None
        return tuple(pair if holds else None for pair, holds in zip(self.feature_levels, still_holds, strict=True))

    def fold_input_scaling(self, center: ArrayLike, scale: ArrayLike) -> "FrozenTree":
        """The tree that gives for x what this one gives for `(x - center) / scale`.

        `center` and `scale` are single numbers, or have one entry per feature. A feature that is shifted or scaled
        loses its entry in `feature_levels`. The copy keeps its `columns` if only numeric columns are changed, and
        their `fill` is then scaled too.
        """
        center = self._per_feature("center", center)
        scale = self._per_feature("scale", scale)
        if scale.min() <= 0:
            raise ValueError(f"scale must be positive, got {scale.min()} for feature {scale.argmin()}")
        split_weight = self.split_weight / scale
        leaf_weight = None if self.leaf_weight is None else self.leaf_weight / scale
        return self.replace(
            split_weight=split_weight,
            split_threshold=self.split_threshold + split_weight @ center,
            leaf_weight=leaf_weight,
            leaf_bias=self.leaf_bias if leaf_weight is None else self.leaf_bias - leaf_weight @ center,
            leaf_share=self.leaf_share,
            feature_levels=self._levels_where((center == 0) & (scale == 1)),  # the others cease to be 0 or 1
            feature_center=center if self.feature_center is None else center + scale * self.feature_center,
            feature_scale=scale if self.feature_scale is None else scale * self.feature_scale,
            feature_bounds=None if self.feature_bounds is None else center + scale * self.feature_bounds,
            input_clip=None if self.input_clip is None else center + scale * self.input_clip,
            columns=None if self.columns is None else rescaled(self.columns, center, scale),
        )

    def _per_feature(self, name: str, value: ArrayLike) -> np.ndarray:
        entries = [value] * self.n_features if np.isscalar(value) else value
        return fields.checked_array(name, entries, (self.n_features,))

    def prune(self, leaves: Iterable[int]) -> "FrozenTree":
        """A copy without these leaves. A split that loses one side is replaced by the other, which takes its rows.

        `leaves` are counted from 0 at the left, as by `leaf_index`, and in the order in which the rules list them. Rows
        of the other leaves keep their predictions. A lost side's share is spread over the other in proportion.
        """
        keep = np.ones(self.n_leaves, bool)
        for leaf in leaves.tolist() if hasattr(leaves, "tolist") else leaves:
            keep[checks.integer("each of leaves", leaf, 0, self.n_leaves - 1)] = False
        if not keep.any():
            raise ValueError(f"leaves must spare at least one leaf, got all {self.n_leaves}")
        values = self._values()
        if self.node_share is not None:
            values["leaf_share"] = _shares_after_pruning(self.children, self.node_share, keep)
        return self.replace(**fields.select_nodes(values, keep))

    def to_dict(self) -> dict[str, Any]:
        """The content of the JSON file, for storing a tree inside another document."""
        return fields.encode(self._values())

    @classmethod
    def from_dict(cls, document: dict[str, Any]) -> "FrozenTree":
        """The inverse of `to_dict`. The first release's pickles call it too."""
        return cls(**fields.decode(document))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write versioned JSON, atomically: a failed save leaves what was at `path` as it was."""
        storage.write_json(path, self.to_dict())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "FrozenTree":
        """Read a file written by `save`. Raises ValueError, with the cause, if it is damaged or of a newer format."""
        return storage.load(path, "a tree", cls.from_dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle_tree, (self.to_dict(),)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FrozenTree) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash((self.left.tobytes(), self.leaf_bias.shape, self.n_features))

    def __repr__(self) -> str:
        kind = "constant" if self.leaf_weight is None else "linear"
        return (
            f"FrozenTree(n_features={self.n_features}, n_outputs={self.n_outputs}, depth={self.depth}, "
            f"n_leaves={self.n_leaves}, leaves={kind!r})"
        )

    def __str__(self) -> str:
        return DISPLAYS["text"](self)

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(str(self))

    def _repr_png_(self) -> bytes | None:
        return DISPLAYS["png"](self)


# How a tree shows itself, to `print` and in a notebook. `export` lies above this folder, and so enters its own.
DISPLAYS: dict[str, Callable[[FrozenTree], Any]] = {}


def unpickle_tree(document: dict[str, Any]) -> FrozenTree:
    """Pickles name this function. Of a method, cloudpickle would store the code, which ties it to one Python."""
    return FrozenTree.from_dict(document)


@cache
def _kernels() -> Any:
    """Imported on first use, as it imports numba; and cached, as a single row would feel an import statement."""
    from ..kernels import hard

    return hard


def check_frozen(frozen: Any, name: str = "frozen") -> FrozenTree:
    sources = "layer.freeze(), result.tree, estimator.tree_, policy.tree or FrozenTree.load(path)"
    return checks.instance(name, frozen, FrozenTree, f"a FrozenTree, such as {sources}")


def clipped_rows(tree: FrozenTree, X: ArrayLike) -> np.ndarray:
    """(rows, features) what the splits and leaves see: X, with its columns checked, clipped to `input_clip`."""
    return tree._rows(X)[0]


def without_output_map(tree: FrozenTree) -> FrozenTree:
    """The tree that predicts its leaves' values."""
    return tree.replace(output_map=None, output_names=None, class_names=None)


def with_scaled_values(tree: FrozenTree, factor: Any, shift: Any = None) -> FrozenTree:
    """The tree whose leaves give `shift + factor * values`. Both broadcast against (leaves, values)."""

    def scaled(values: np.ndarray) -> np.ndarray:
        return factor * values if shift is None else shift + factor * values

    return tree.replace(
        leaf_bias=scaled(tree.leaf_bias),
        leaf_weight=None if tree.leaf_weight is None else np.expand_dims(factor, -1) * tree.leaf_weight,
        leaf_bounds=None if tree.leaf_bounds is None else scaled(tree.leaf_bounds),
    )


def with_shares(tree: FrozenTree, rows: np.ndarray, *, prune: bool = False) -> FrozenTree:
    """With each leaf's share of the rows (rows, features), and with `prune` only the leaves that they reach."""
    shares = np.bincount(tree.leaf_index(rows), minlength=tree.n_leaves) / len(rows)
    tree = tree.replace(leaf_share=shares)
    return tree.prune(np.flatnonzero(shares == 0)) if prune else tree


def constant_outputs(tree: FrozenTree) -> np.ndarray:
    """(leaves, outputs) what each leaf predicts, if it is constant."""
    with np.errstate(over="ignore"):  # a linear leaf's bias alone can be a huge exponent
        return tree._constant_outputs[:-1]


def _leaf_outputs(tree: FrozenTree, values: np.ndarray, leaf: np.ndarray) -> np.ndarray:
    """The last steps of a prediction: the `values` (rows, values) of the leaves `leaf` (rows,), bounded and mapped."""
    if tree.leaf_bounds is not None:
        values = np.minimum(np.maximum(values, tree.leaf_bounds[0, leaf]), tree.leaf_bounds[1, leaf])
    return values if tree.output_map is None else tree.output_map(values)


def binary_features(tree: FrozenTree) -> np.ndarray:
    """(features,) which hold just 0 and 1, as the statistics show: with the mean m, the variance is m (1 - m)."""
    if tree.feature_center is None:
        return np.zeros(tree.n_features, bool)
    mean, scale = np.clip(statistics_of(tree), 0, 1)
    return np.isclose(scale**2, mean * (1 - mean), rtol=1e-9, atol=0)


def summed_features(tree: FrozenTree) -> np.ndarray:
    """(features,) which are a term of an oblique split or a linear leaf, where a far value outweighs the rest."""
    oblique = np.count_nonzero(tree.split_weight, axis=1) > 1
    in_splits = tree.split_weight[oblique].any(axis=0)
    return in_splits if tree.leaf_weight is None else in_splits | tree.leaf_weight.any(axis=(0, 1))


def _shares_after_pruning(children: np.ndarray, node_share: np.ndarray, keep: np.ndarray) -> np.ndarray:
    """(leaves,) from the root down, each split's share is divided among its surviving sides, in proportion."""
    survivor_floor = 1e-100  # a surviving side takes the rows of a lost one even if it had none itself
    lost_floor = 1e-200  # far smaller still: it only avoids 0 / 0 where both sides are lost
    negligible = 1e-50  # far above both floors, and far below any real share
    survives = topology.sum_up(children, keep)
    share = node_share.copy()
    for splits in topology.levels(children):
        sides = children[splits]
        parts = (share[sides] + survivor_floor) * survives[sides] + lost_floor
        share[sides] = share[splits, None] * parts / parts.sum(axis=1, keepdims=True)
    return np.where(share < negligible, 0, share)[len(children) :]


def _read_only(array: np.ndarray) -> np.ndarray:
    """A copy that lives in `bytes`, so that not even `setflags` can make it writable."""
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)
