"""What the regressor and the classifier share: their parameters, their columns, and the call of `fit_tree`."""

import numbers
import warnings
from typing import Any

import numpy as np
from joblib import effective_n_jobs
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from raddt_layer import Column, checks, find_column, fit_tree, read_columns, topology

from . import columns, migrations
from .importances import permutation_importances
from .reference_levels import with_reference_levels

_MAX_DEPTH = 24  # the limit of `fit_tree`
_SEED_LIMIT = 2**31 - 1  # what `RandomState.randint` takes on every platform


class BaseObliqueTree(BaseEstimator):
    """What the regressor and the classifier share."""

    _labels: list[str] | None = None  # of the fitted DataFrame's columns. scikit-learn keeps only those that are text.
    _columns: tuple[Column, ...]
    min_samples_leaf: int | None

    def __init__(
        self,
        max_depth: int | str | None = "auto",
        leaves: str = "linear",
        random_state: Any = None,
        *,
        max_leaf_nodes: int | None = None,
        max_features_per_split: int | None = None,
        max_features_per_leaf: int | None = None,
        min_samples_leaf: int | None = None,
        effort: float = 1.0,
        max_seconds: float | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self.max_depth = max_depth
        self.leaves = leaves
        self.random_state = random_state
        self.max_leaf_nodes = max_leaf_nodes
        self.max_features_per_split = max_features_per_split
        self.max_features_per_leaf = max_features_per_leaf
        self.min_samples_leaf = min_samples_leaf
        self.effort = effort
        self.max_seconds = max_seconds
        self.n_jobs = n_jobs
        self.progress = progress

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrations.ADDED_PARAMETERS | state)
        if "tree_" in state and "_columns" not in state:
            self._columns = migrations.columns_from_categories(self._column_names(), self.categories_, self.tree_)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "tree_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def encode(self, X: Any) -> np.ndarray:
        """The features of `tree_`: the columns of X with their gaps filled, and categories as `column=value`."""
        check_is_fitted(self)
        return columns.encode(self._columns, self._cells(X))

    def _cells(self, X: Any) -> Any:
        """Those of each fitted column. A frame is matched by name, unless it or the fitted table has no names."""
        X = columns.as_table(X)
        if not columns.is_frame(X):
            array = columns.as_array(X, self)
            validate_data(self, array, reset=False, skip_check_array=True)
            if any(self.categories_):
                raise ValueError(
                    f"X must be a DataFrame, as it was in fit with categorical columns, got {type(X).__name__}"
                )
            return array.T
        by_label = read_columns(X)
        has_names = hasattr(self, "feature_names_in_")
        fitted_labels = list(self.feature_names_in_) if has_names else self._labels
        if fitted_labels is not None:
            if all(label in by_label for label in fitted_labels):
                return [by_label[label] for label in fitted_labels]
            if has_names and any(isinstance(cells.name, str) for cells in by_label.values()):
                read_columns(X, fitted_labels)  # raises, and says what is lacking
            checks.column_order(X, fitted_labels)
            if not has_names:  # else scikit-learn warns
                given = list(by_label)
                warnings.warn(f"X has the columns {given}, which are taken for fit's {fitted_labels}", stacklevel=4)
        validate_data(self, X, reset=False, skip_check_array=True)
        return list(by_label.values())

    def apply(self, X: Any) -> np.ndarray:
        """Each row's leaf, as a node number of `tree_`: `tree_.leaf_index` plus the number of splits."""
        features = self.encode(X)
        return self.tree_.leaf_index(features) + len(self.tree_.left)

    def decision_path(self, X: Any) -> sparse.csr_matrix:
        """(rows, nodes): 1 for each node of `tree_` that the row passes. Node 0 is the root."""
        node = self.apply(X)
        n_rows = len(node)
        parent = topology.parents(self.tree_.children)
        row = np.arange(n_rows)
        visits = []
        while len(row):  # all rows climb one level at a time, and drop out at the root
            visits.append([row, node])
            below_root = node > 0
            row = row[below_root]
            node = parent[node[below_root]]
        rows, nodes = np.concatenate(visits, axis=1)
        return sparse.csr_matrix((np.ones(len(rows), np.int64), (rows, nodes)), (n_rows, len(parent)))

    def get_depth(self) -> int:
        """The number of splits on the fitted tree's longest path."""
        check_is_fitted(self)
        return self.tree_.depth

    def get_n_leaves(self) -> int:
        """The number of the fitted tree's leaves."""
        check_is_fitted(self)
        return self.tree_.n_leaves

    def _column_names(self) -> list[str]:
        """The fitted table's labels as text, or x0, x1, … if it had none but the positions."""
        if hasattr(self, "feature_names_in_"):
            return list(self.feature_names_in_)
        positions = [str(position) for position in range(self.n_features_in_)]
        if self._labels is None or self._labels == positions:
            return [f"x{position}" for position in positions]
        return list(self._labels)

    def _require_target(self, y: Any) -> None:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")

    def _fit(self, X: Any, y: np.ndarray, weight: np.ndarray, task: str, **target_names: Any) -> None:
        """Fit, and set the attributes that both estimators have. `target_names` go to the tree.

        Nothing is set before the end, so that a failed fit leaves the last one whole. As `validate_data` records the
        columns on the estimator that it is given, it gets a blank one.
        """
        options = self._options(y)
        blank = BaseObliqueTree()
        cells: Any
        X = columns.as_table(X)
        if columns.is_frame(X):
            by_label = read_columns(X)
            blank._labels = list(by_label)
            cells = list(by_label.values())
        else:
            X = columns.as_array(X, self)
            cells = X.T
        check_consistent_length(X, y)
        validate_data(blank, X, skip_check_array=True)
        counted = weight > 0
        if not counted.any():
            raise ValueError("sample_weight must be positive for some row, got weights that are all zero")
        found = tuple(find_column(name, own, counted) for name, own in zip(blank._column_names(), cells, strict=True))
        features = columns.encode(found, cells, warn=False)  # `find_column` has judged them

        seed = int(check_random_state(self.random_state).randint(_SEED_LIMIT))
        result = fit_tree(
            features,
            y,
            task=task,
            seed=seed,
            sample_weight=weight,
            feature_names=[name for column in found for name in column.feature_names],
            feature_levels=[pair for column in found for pair in column.feature_levels],
            **options,
        )
        widths = [len(column.feature_names) for column in found]
        importances = permutation_importances(result.tree, features, weight, widths, np.random.default_rng(seed))
        takes_the_array = blank._labels is None and len(found) == features.shape[1]  # so it needs no input stage
        tree = with_reference_levels(result.tree, found)
        tree = tree.replace(columns=None if takes_the_array else found, **target_names)

        self._take_columns_of(blank)
        self._columns = found
        self.categories_ = [list(own.categories + own.pooled) if own.is_categorical else None for own in found]
        self.feature_importances_ = importances
        self.history_ = result.history
        self.tree_ = tree

    def _options(self, y: np.ndarray) -> dict[str, Any]:
        """The parameters as arguments of `fit_tree`, which checks those that it takes unchanged."""
        depth = "auto" if self.max_depth is None else self.max_depth
        if depth != "auto":
            depth = checks.integer("max_depth, unless it is 'auto',", depth, 0, _MAX_DEPTH)
        if self.n_jobs is not None and not (isinstance(self.n_jobs, numbers.Integral) and self.n_jobs != 0):
            raise ValueError(f"n_jobs must be None or an integer other than 0, got {self.n_jobs!r}")
        return {
            "depth": depth,
            "leaves": self.leaves,
            "regularize": True,
            "effort": self.effort,
            "max_features_per_split": self.max_features_per_split,
            "max_features_per_leaf": self.max_features_per_leaf,
            "max_leaf_nodes": self.max_leaf_nodes,
            "min_samples_leaf": self.min_samples_leaf,
            "n_jobs": effective_n_jobs(self.n_jobs),
            "max_seconds": self.max_seconds,
            "distributed": False,
            "progress": self.progress,
        }

    def _take_columns_of(self, other: "BaseObliqueTree") -> None:
        self._labels = other._labels
        self.n_features_in_: int = other.n_features_in_
        if hasattr(other, "feature_names_in_"):
            self.feature_names_in_: np.ndarray = other.feature_names_in_
        elif hasattr(self, "feature_names_in_"):  # of an earlier fit
            del self.feature_names_in_
