"""The estimators: scikit-learn's conventions around `fit_tree`."""

import numbers
import warnings
from typing import Any, Self

import numpy as np
from joblib import effective_n_jobs
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from raddt_layer import Column, checks, find_column, fit_tree, read_columns

from . import columns, targets
from .importances import permutation_importances
from .reference_levels import with_reference_levels

_MAX_DEPTH = 24  # the limit of `fit_tree`
_SEED_LIMIT = 2**31 - 1  # what `RandomState.randint` takes on every platform


class _ObliqueTree(BaseEstimator):
    """What the regressor and the classifier share."""

    _labels: list[str] | None = None  # of the fitted DataFrame's columns. scikit-learn keeps only those that are text.
    _columns: tuple[Column, ...] | None = None

    def __init__(
        self,
        max_depth: int | str | None = "auto",
        leaves: str = "linear",
        random_state: Any = None,
        *,
        max_leaf_nodes: int | None = None,
        max_features_per_split: int | None = None,
        max_features_per_leaf: int | None = None,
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
        self.effort = effort
        self.max_seconds = max_seconds
        self.n_jobs = n_jobs
        self.progress = progress

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "tree_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def encode(self, X: Any) -> np.ndarray:
        """The features of `tree_`: the columns of X with their gaps filled, and categories as `column=value`."""
        check_is_fitted(self)
        if self._columns is None:
            self._columns = columns.of_first_release(self._column_names(), self.categories_, self.tree_)
        cells = self._cells(X)
        if not isinstance(cells, np.ndarray):
            columns.warn(columns.doubts_in_predict(self._columns, cells))
        return columns.encode(self._columns, cells)

    def _cells(self, X: Any) -> Any:
        """Those of each fitted column. A frame is matched by name, unless it or the fitted table has no names."""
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
        tree = self.tree_
        n_rows = len(node)
        parent = np.full(2 * tree.n_leaves - 1, -1)
        parent[tree.left] = np.arange(len(tree.left))
        parent[tree.right] = np.arange(len(tree.right))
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
        check_is_fitted(self)
        return self.tree_.depth

    def get_n_leaves(self) -> int:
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
        options = self._options()
        blank = _ObliqueTree()
        cells: Any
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
        columns.warn(columns.doubts_in_fit(found, cells))
        features = columns.encode(found, cells)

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
        self.categories_ = columns.categories(found)
        self.feature_importances_ = importances
        self.history_ = result.history
        self.tree_ = tree

    def _options(self) -> dict[str, Any]:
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
            "n_jobs": effective_n_jobs(self.n_jobs),
            "max_seconds": self.max_seconds,
            "distributed": False,
            "progress": self.progress,
        }

    def _take_columns_of(self, other: "_ObliqueTree") -> None:
        self._labels = other._labels
        self.n_features_in_: int = other.n_features_in_
        if hasattr(other, "feature_names_in_"):
            self.feature_names_in_: np.ndarray = other.feature_names_in_
        elif hasattr(self, "feature_names_in_"):  # of an earlier fit
            del self.feature_names_in_


class ObliqueTreeRegressor(MultiOutputMixin, RegressorMixin, _ObliqueTree):
    """One hard oblique regression tree, which chooses its own size and regularisation.

    Parameters
    ----------
    max_depth : "auto" or int
        The most levels. The tree is pruned to what helps on held-out rows.
    leaves : "linear" or "constant"
    random_state : int, RandomState or None
        None draws from NumPy's global generator, which `np.random.seed` sets.
    max_leaf_nodes : int or None
    max_features_per_split, max_features_per_leaf : int or None
        The most columns that a split, or a linear leaf, may use.
    effort : float
        Trades time for accuracy.
    max_seconds : float or None
        Stop then, and keep the best tree so far.
    n_jobs : int or None
        Threads. The tree does not depend on it.
    progress : bool or None
        Whether to show a bar. By default it appears after three seconds, on a terminal or in a notebook.

    Attributes
    ----------
    tree_ : FrozenTree
        Takes a raw frame, or an array of the features that `encode` gives.
    feature_importances_ : ndarray
        For each column, its share of the change in the predictions when the columns are shuffled one at a time.
    categories_ : list
        For each column, its categories or None.
    history_ : tuple of Candidate
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        self._require_target(y)
        target = targets.regression_target(y, "squared_error")
        n_outputs = target[0].size
        weight = _row_weights(sample_weight, len(target))
        self._fit(X, target, weight, "regression", output_names=targets.output_names(y, n_outputs))
        self.n_outputs_ = n_outputs
        return self

    def predict(self, X: Any) -> np.ndarray:
        features = self.encode(X)
        values = self.tree_.predict(features)
        return values[:, 0] if self.n_outputs_ == 1 else values


class ObliqueTreeClassifier(ClassifierMixin, _ObliqueTree):
    """One hard oblique classification tree, which chooses its own size and regularisation.

    The parameters and attributes are those of `ObliqueTreeRegressor`, with constant leaves by default, and:

    Parameters
    ----------
    class_weight : dict, "balanced" or None
        Multiplies the weight of each class's rows.

    Attributes
    ----------
    classes_ : ndarray
        The labels, in the order of the columns of `predict_proba`.
    """

    def __init__(
        self,
        max_depth: int | str | None = "auto",
        leaves: str = "constant",
        random_state: Any = None,
        *,
        max_leaf_nodes: int | None = None,
        max_features_per_split: int | None = None,
        max_features_per_leaf: int | None = None,
        class_weight: dict[Any, float] | str | None = None,
        effort: float = 1.0,
        max_seconds: float | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        super().__init__(
            max_depth,
            leaves,
            random_state,
            max_leaf_nodes=max_leaf_nodes,
            max_features_per_split=max_features_per_split,
            max_features_per_leaf=max_features_per_leaf,
            effort=effort,
            max_seconds=max_seconds,
            n_jobs=n_jobs,
            progress=progress,
        )
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        self._require_target(y)
        targets.refuse_gaps(y)
        if hasattr(y, "iloc"):
            y = y.to_numpy()  # keeps pandas' nullable integers and booleans what they are
        labels = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        check_classification_targets(labels)
        classes, indices = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y must hold at least 2 classes, got 1 class: {classes.tolist()[0]!r}")
        weight = self._with_class_weight(_row_weights(sample_weight, len(labels)), classes, indices)
        self._fit(X, indices, weight, "classification", class_names=classes)
        self.classes_ = classes
        return self

    def _with_class_weight(self, weight: np.ndarray, classes: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """The rows' weights times their classes'. `indices` (rows,) are places in `classes`."""
        if self.class_weight is None:
            return weight
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            totals = np.bincount(indices, weight)
            return weight / np.where(totals > 0, totals, 1)[indices]
        factors = compute_class_weight(self.class_weight, classes=classes, y=classes[indices])
        if not (np.isfinite(factors).all() and factors.min() >= 0):
            raise ValueError(f"class_weight must hold finite weights of at least 0, got {self.class_weight!r}")
        return weight * factors[indices]

    def predict_log_proba(self, X: Any) -> np.ndarray:
        features = self.encode(X)
        return self.tree_.predict(features)

    def predict_proba(self, X: Any) -> np.ndarray:
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        most_likely = self.predict_proba(X).argmax(axis=1)
        return self.classes_[most_likely]


def _row_weights(sample_weight: Any, n_rows: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(n_rows)
    weight = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    return checks.sample_weight(weight, n_rows)
