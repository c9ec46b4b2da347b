"""The estimators: scikit-learn's conventions around `fit_tree`."""

import numbers
from typing import Any, Self

import numpy as np
from joblib import effective_n_jobs
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from raddt_layer import FrozenTree, checks, fit_tree

from . import columns

_IMPORTANCE_ROWS = 2000


class _ObliqueTree(BaseEstimator):
    _labels: list[str] | None = None  # of the fitted DataFrame's columns. scikit-learn keeps only those that are text.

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

    def encode(self, X: Any) -> np.ndarray:
        """The features that `tree_` takes: the columns of X, each categorical one expanded to `column=value`.

        A category that `fit` did not see is 0 in all of them.
        """
        check_is_fitted(self)
        table = columns.as_table(X, self)
        validate_data(self, X if hasattr(X, "columns") else table, reset=False, skip_check_array=True)
        if self._labels is not None:
            checks.column_order(X, self._labels)
        return columns.encode(table, self._names(), self.categories_)

    def apply(self, X: Any) -> np.ndarray:
        """Each row's leaf, as a node number of `tree_`: `tree_.leaf_index` plus the number of splits."""
        features = self.encode(X)
        return self.tree_.leaf_index(features) + len(self.tree_.left)

    def decision_path(self, X: Any) -> sparse.csr_matrix:
        """(rows, nodes): 1 for each node of `tree_` that the row passes. Node 0 is the root."""
        node, tree = self.apply(X), self.tree_
        parent = np.full(2 * tree.n_leaves - 1, -1)
        parent[tree.left] = parent[tree.right] = np.arange(len(tree.left))
        shape, row, passed = (len(node), len(parent)), np.arange(len(node)), []
        while len(row):
            passed.append([row, node])
            row, node = row[node > 0], parent[node[node > 0]]
        rows, nodes = np.concatenate(passed, axis=1)
        return sparse.csr_matrix((np.ones(len(rows), np.int64), (rows, nodes)), shape)

    def get_depth(self) -> int:
        check_is_fitted(self)
        return self.tree_.depth

    def get_n_leaves(self) -> int:
        check_is_fitted(self)
        return self.tree_.n_leaves

    def _names(self) -> list[str]:
        positions = [str(j) for j in range(self.n_features_in_)]
        unnamed = self._labels is None or self._labels == positions
        return list(getattr(self, "feature_names_in_", [f"x{j}" for j in positions] if unnamed else self._labels or ()))

    def _check_target(self, y: Any) -> None:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")

    def _fit(self, X: Any, y: np.ndarray, weight: np.ndarray, task: str, **names: Any) -> dict[str, Any]:
        """The fitted attributes. They are set only at the end, so that a failed fit leaves the last one whole."""
        depth = "auto" if self.max_depth is None else self.max_depth
        if depth != "auto" and (
            isinstance(depth, bool) or not isinstance(depth, numbers.Integral) or not 0 <= int(depth) <= 24
        ):
            raise ValueError(f"max_depth must be 'auto' or an integer from 0 to 24, got {depth!r}")
        if self.n_jobs is not None and not (isinstance(self.n_jobs, numbers.Integral) and self.n_jobs != 0):
            raise ValueError(f"n_jobs must be None or an integer other than 0, got {self.n_jobs!r}")
        table, draft = columns.as_table(X, self), _ObliqueTree()
        check_consistent_length(table, y)
        validate_data(draft, X if hasattr(X, "columns") else table, skip_check_array=True)
        draft._labels = [str(label) for label in table.columns] if columns.is_frame(table) else None
        categories = columns.find_categories(table, weight > 0)
        features = columns.encode(table, draft._names(), categories, warn=False)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        result = fit_tree(
            features,
            y,
            depth="auto" if depth == "auto" else int(depth),
            leaves=self.leaves,
            task=task,
            seed=seed,
            sample_weight=weight,
            feature_names=columns.feature_names(draft._names(), categories),
            regularize=True,
            effort=self.effort,
            max_features_per_split=self.max_features_per_split,
            max_features_per_leaf=self.max_features_per_leaf,
            max_leaf_nodes=self.max_leaf_nodes,
            n_jobs=effective_n_jobs(self.n_jobs),
            max_seconds=self.max_seconds,
            distributed=False,
            progress=self.progress,
        )
        importances = _importances(
            result.tree, features, weight, columns.sources(categories), np.random.default_rng(seed)
        )
        seen = {name: value for name, value in vars(draft).items() if name.endswith("_in_")}
        fitted = {"categories_": categories, "feature_importances_": importances, "history_": result.history}
        tree = result.tree.replace(feature_levels=columns.feature_levels(draft._names(), categories), **names)
        return seen | fitted | {"tree_": tree, "_labels": draft._labels}

    def _adopt(self, **fitted: Any) -> Self:
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(fitted)
        return self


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
        The most features that a split, or a linear leaf, may use. Each category is a feature.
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
        Takes the features that `encode` gives.
    feature_importances_ : ndarray
        For each column, its share of the change in the predictions when the columns are shuffled one at a time.
    categories_ : list
        For each column, its categories or None.
    history_ : tuple of Candidate
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        self._check_target(y)
        target = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        names = list(y.columns) if hasattr(y, "columns") else [getattr(y, "name", None)]
        names_or_none = names if all(isinstance(name, str) for name in names) and len(names) == target[0].size else None
        fitted = self._fit(X, target, _weights(sample_weight, len(target)), "regression", output_names=names_or_none)
        return self._adopt(**fitted, n_outputs_=target[0].size)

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
        self._check_target(y)
        y = y.to_numpy() if hasattr(y, "iloc") else y  # keeps pandas' nullable integers and booleans what they are
        checks.labels_present(y)
        labels = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        check_classification_targets(labels)
        classes, indices = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y must hold at least 2 classes, got 1 class: {classes.tolist()[0]!r}")
        weight = _weights(sample_weight, len(labels))
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            totals = np.bincount(indices, weight)
            weight = weight / np.where(totals > 0, totals, 1)[indices]
        elif self.class_weight is not None:
            factors = compute_class_weight(self.class_weight, classes=classes, y=labels)
            if not (np.isfinite(factors).all() and factors.min() >= 0):
                raise ValueError(f"class_weight must hold finite weights of at least 0, got {self.class_weight!r}")
            weight = weight * factors[indices]
        return self._adopt(**self._fit(X, indices, weight, "classification", class_names=classes), classes_=classes)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        features = self.encode(X)
        return self.tree_.predict(features)

    def predict_proba(self, X: Any) -> np.ndarray:
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        most_likely = self.predict_proba(X).argmax(axis=1)
        return self.classes_[most_likely]


def _weights(sample_weight: Any, n_rows: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(n_rows)
    weight = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weight.shape != (n_rows,):
        raise ValueError(f"sample_weight must have shape ({n_rows},), one entry per row, got {weight.shape}")
    return weight


def _importances(
    tree: FrozenTree, features: np.ndarray, weight: np.ndarray, sources: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Weights alone would mislead: those of correlated columns can be large and cancel."""

    def predict(rows: np.ndarray) -> np.ndarray:
        return tree.predict(rows) if tree.output_map is None else np.exp(tree.predict(rows))

    counted = weight > 0
    rows, others = features[
        rng.choice(np.flatnonzero(counted), (2, _IMPORTANCE_ROWS), p=weight[counted] / weight.sum())
    ]
    used = tree.split_weight.any(axis=0) | (tree.leaf_weight is not None and tree.leaf_weight.any(axis=(0, 1)))
    base, changes = predict(rows), np.zeros(sources[-1] + 1)
    spread = np.ptp(base, axis=0) if tree.output_map is None else np.ones(1)
    for column in np.unique(sources[used]):
        change = predict(np.where(sources == column, others, rows)) - base
        changes[column] = np.mean((change / np.where(spread > 0, spread, 1)) ** 2)
    return changes / changes.sum() if changes.any() else changes
