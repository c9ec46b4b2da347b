"""What the regressor and the classifier share: their parameters, their columns, and the call of `fit_tree`."""

import copy
import numbers
import warnings
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from joblib import effective_n_jobs
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from raddt_layer import checks, find_column, fit_tree, topology
from raddt_layer.frozen.cells import by_name
from raddt_layer.frozen.columns import names_and_levels

from . import inputs, migrations
from .after_fit import permutation_importances, with_reference_levels

_SEED_LIMIT = 2**31 - 1  # what `RandomState.randint` takes on every platform
_LIMITS = ("max_leaf_nodes", "max_features_per_split", "max_features_per_leaf", "min_samples_leaf", "max_seconds")


@dataclass(eq=False, repr=False)
class BaseObliqueTree(BaseEstimator):
    """The fields are the parameters. One that an older pickle lacks has its default."""

    max_depth: int | str | None = "auto"
    leaves: str = "linear"
    random_state: Any = None
    _: KW_ONLY
    max_leaf_nodes: int | None = None
    max_features_per_split: int | None = None
    max_features_per_leaf: int | None = None
    min_samples_leaf: int | None = None
    effort: float = 1.0
    max_seconds: float | None = None
    n_jobs: int | None = None
    progress: bool | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrations.estimator_state(state))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "tree_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _fit(self, X: Any, y: np.ndarray, weight: np.ndarray, options: dict[str, Any], **target_names: Any) -> None:
        """Fit, and set the attributes that both estimators have. `target_names` go to the tree."""
        fitted = copy.copy(self)  # so that a failed fit leaves the last one whole
        X, by_label = inputs.read_table(X, self)
        check_consistent_length(X, y)
        validate_data(fitted, X, skip_check_array=True)
        if not weight.any():
            raise ValueError("sample_weight must be positive for some row, got weights that are all zero")
        labels = None if by_label is None else list(by_label)
        cells = X.T if by_label is None else list(by_label.values())
        names = inputs.column_names(labels, len(cells), hasattr(fitted, "feature_names_in_"))
        columns = tuple(find_column(name, own, weight > 0) for name, own in zip(names, cells, strict=True))
        features = inputs.encode(columns, cells, warn=False)  # `find_column` has judged them

        seed = int(check_random_state(self.random_state).randint(_SEED_LIMIT))
        options = options | names_and_levels(columns)
        result = fit_tree(features, y, sample_weight=weight, seed=seed, regularize=True, distributed=False, **options)
        takes_the_array = labels is None and len(columns) == features.shape[1]  # so it needs no input stage
        tree = with_reference_levels(result.tree, columns)
        tree = tree.replace(columns=None if takes_the_array else columns, **target_names)
        importances = permutation_importances(result.tree, columns, features, weight, seed)

        self.__dict__ = fitted.__dict__
        self._labels = labels  # as text. scikit-learn keeps only those that were text
        self._columns = columns
        self.categories_ = [list(own.categories + own.pooled) if own.is_categorical else None for own in columns]
        self.feature_importances_ = importances
        self.history_ = result.history
        self.tree_ = tree

    def _options(self) -> dict[str, Any]:
        """The parameters as arguments of `fit_tree`, which checks those that it takes unchanged."""
        depth = "auto" if self.max_depth is None else self.max_depth
        if depth != "auto":
            depth = checks.integer("max_depth, unless it is 'auto',", depth, 0, checks.MAX_COMPLETE_DEPTH)
        if self.n_jobs is not None and not (isinstance(self.n_jobs, numbers.Integral) and self.n_jobs != 0):
            raise ValueError(f"n_jobs must be None or an integer other than 0, got {self.n_jobs!r}")
        options = {name: getattr(self, name) for name in ("leaves", "effort", "progress", *_LIMITS)}
        return options | {"depth": depth, "n_jobs": effective_n_jobs(self.n_jobs)}

    def encode(self, X: Any) -> np.ndarray:
        """The features of `tree_`: the columns of X with their gaps filled, and categories as `column=value`."""
        check_is_fitted(self)
        return inputs.encode(self._columns, self._cells(X))

    def _cells(self, X: Any) -> Any:
        """Those of each fitted column. A frame is matched by name, unless it or the fitted table has no names."""
        X, by_label = inputs.read_table(X, self)
        if by_label is not None and self._labels is not None:
            had_names = hasattr(self, "feature_names_in_")
            has_names = any(isinstance(cells.name, str) for cells in by_label.values())
            if by_label.keys() >= set(self._labels) or (had_names and has_names):
                return by_name(by_label, self._labels)
            checks.column_order(X, self._labels)
            if not had_names:  # else scikit-learn warns
                given = list(by_label)
                warnings.warn(f"X has the columns {given}, which are taken for fit's {self._labels}", stacklevel=4)
        validate_data(self, X, reset=False, skip_check_array=True)
        if by_label is None and any(self.categories_):
            raise ValueError("X must be a DataFrame, as it was in fit with categorical columns, got an array or a list")
        return X.T if by_label is None else list(by_label.values())

    def apply(self, X: Any) -> np.ndarray:
        """Each row's leaf, as a node number of `tree_`: `tree_.leaf_index` plus the number of splits."""
        features = self.encode(X)
        return self.tree_.leaf_index(features) + len(self.tree_.left)

    def decision_path(self, X: Any) -> sparse.csr_matrix:
        """(rows, nodes): 1 for each node of `tree_` that the row passes. Node 0 is the root."""
        leaf = self.apply(X) - len(self.tree_.left)
        rows = topology.rows_by_node(self.tree_.children, leaf)
        nodes = np.repeat(np.arange(len(rows)), list(map(len, rows)))
        return sparse.csr_matrix((np.ones_like(nodes), (np.concatenate(rows), nodes)), (len(leaf), len(rows)))

    def get_depth(self) -> int:
        """The number of splits on the fitted tree's longest path."""
        check_is_fitted(self)
        return self.tree_.depth

    def get_n_leaves(self) -> int:
        """The number of the fitted tree's leaves."""
        check_is_fitted(self)
        return self.tree_.n_leaves
