"""The estimators: scikit-learn's conventions around `fit_tree`."""

import copy
import numbers
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from joblib import effective_n_jobs
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from raddt_layer import checks, find_column, fit_tree, losses, topology
from raddt_layer.frozen.cells import by_name
from raddt_layer.frozen.columns import names_and_levels, warn_user

from . import inputs, migrations
from .after_fit import permutation_importances, with_reference_levels

_SEED_LIMIT = 2**31 - 1  # what `RandomState.randint` takes on every platform
_LIMITS = ("max_leaf_nodes", "max_features_per_split", "max_features_per_leaf", "min_samples_leaf", "max_seconds")


@dataclass(eq=False, repr=False)
class BaseObliqueTree(BaseEstimator):
    """What both estimators share. The fields are the parameters: one that an older pickle lacks has its default."""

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
                warn_user(f"X has the columns {list(by_label)}, which are taken for fit's {self._labels}")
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


@dataclass(eq=False, repr=False)
class ObliqueTreeRegressor(MultiOutputMixin, RegressorMixin, BaseObliqueTree):
    """One hard oblique regression tree, which chooses its own size and regularisation.

    `X` may be a pandas or polars frame, with text, categories and gaps, or an array of numbers in which NaN is a gap.
    It needs no scaling. After `fit`, a frame's columns are found by name.

    Parameters
    ----------
    max_depth : "auto", None or int
        The most levels, up to 24. With "auto" or None the fit chooses. In either case, the tree is then pruned to what
        helps on held-out rows.
    leaves : "linear" or "constant"
        Whether a leaf holds a linear formula, or one number for each output.
    random_state : int, RandomState or None
        The same integer gives the same tree. None draws from NumPy's global generator, which `np.random.seed` sets.
    max_leaf_nodes, max_features_per_split, max_features_per_leaf, min_samples_leaf : int or None
        Limits on the tree's size, as in `raddt_layer.fit_tree`. A categorical column counts as one feature.
    loss : "squared_error", "absolute_error", "gamma", "poisson" or "quantile"
        What is minimised. "absolute_error" predicts the median. "poisson" is for targets of at least 0, such as counts,
        and "gamma" for positive amounts. With these two, leaves hold a logarithm, so that predictions are positive.
    quantile : float or None
        With loss="quantile", which one to predict, between 0 and 1.
    effort, max_seconds, n_jobs, progress
        The work of the fit, its time limit, its threads and its progress bar, as in `raddt_layer.fit_tree`.

    Attributes
    ----------
    tree_ : FrozenTree
        The fitted tree, with all weights in your units. It takes a raw frame, or the features that `encode(X)` gives.
        `apply(X)` and `decision_path(X)` give each row's leaf and path as its node numbers, and `get_depth()` and
        `get_n_leaves()` give its size.
    feature_importances_ : ndarray
        For each column, its share of the change in the predictions when the columns are shuffled one at a time.
    categories_ : list
        For each column, its categories with the pooled ones last, or None if it has none.
    history_ : tuple of Candidate
        The trees that the fit tried.

    Notes
    -----
    `raddt_layer.find_column` says how a column's kind, its rare categories and the filling of its gaps are decided.

    A linear leaf's output is bounded to the range of its training targets, plus a tenth on each side. With another
    loss than squared error the bound may be looser, but it never passes the largest target.

    `tree_.input_clip` clips extreme cells. It also bounds each feature of an oblique split or a linear leaf, so that a
    drift in a column that hardly matters cannot outweigh the others. That bound is the training range, plus a margin in
    proportion to the feature's squared weights: the whole range again for the strongest feature, and next to nothing
    for an irrelevant one.

    With fewer than 10 rows the tree is one linear leaf, or as few constant ones as can tell the classes, or high and
    low, apart.

    The estimators pass scikit-learn's checks, except `check_sample_weight_equivalence_on_dense_data`. A row of weight 2
    and two equal rows have the same loss, but they fall into different folds and minibatches.
    """

    _: KW_ONLY
    loss: str = "squared_error"
    quantile: float | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss in ("poisson", "gamma")
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the tree to `y`, of shape (rows,) or (rows, outputs) and without gaps.

        Of `sample_weight` only the ratios matter. With it, "% of rows" in the rules is a share of the weight.
        """
        inputs.check_target(y, self)
        try:
            target = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        except ValueError as error:
            raise ValueError(f"y must hold finite numbers; for labels, use ObliqueTreeClassifier. {error}") from None
        names = checks.target_names(y)
        losses.for_regression(self.loss, self.quantile).check_targets(target, names)
        options = self._options() | {"loss": self.loss, "quantile": self.quantile}
        self._fit(X, target, inputs.row_weights(sample_weight, len(target)), options, output_names=names)
        self.n_outputs_ = target[0].size
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The predictions, of shape (rows,) for one output and else (rows, outputs)."""
        features = self.encode(X)
        values = self.tree_.predict(features)
        return values[:, 0] if self.n_outputs_ == 1 else values


@dataclass(eq=False, repr=False)
class ObliqueTreeClassifier(ClassifierMixin, BaseObliqueTree):
    """One hard oblique classification tree, which chooses its own size and regularisation.

    The parameters and attributes are those of `ObliqueTreeRegressor`, without `loss` and `quantile`, and:

    Parameters
    ----------
    leaves : "auto", "constant" or "linear"
        A linear leaf is a logistic regression. "auto" is linear for two classes, where that ranks better with far fewer
        leaves. It is constant for more classes, and if any limit on the tree's size is set.
    class_weight : dict, "balanced" or None
        Multiplies the weight of each class's rows. The probabilities then describe the weighted rows.

    Attributes
    ----------
    classes_ : ndarray
        The labels, in the order of the columns of `predict_proba`.
    """

    leaves: str = "auto"
    _: KW_ONLY
    class_weight: dict[Any, float] | str | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the tree to the labels `y`, which must have no gaps.

        Of `sample_weight` only the ratios matter. With it or `class_weight`, "% of rows" in the rules is a share of
        the weight.
        """
        inputs.check_target(y, self)
        if hasattr(y, "iloc"):
            y = y.to_numpy()  # keeps pandas' nullable integers and booleans what they are
        labels = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        check_classification_targets(labels)
        classes, indices = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y must hold at least 2 classes, got 1 class: {classes.tolist()[0]!r}")
        weight = self._with_class_weight(inputs.row_weights(sample_weight, len(labels)), classes, indices)
        options = self._options() | {"task": "classification", "leaves": self._kind_of_leaves(len(classes))}
        self._fit(X, indices, weight, options, class_names=classes)
        self.classes_ = classes
        return self

    def _kind_of_leaves(self, n_classes: int) -> str:
        if checks.choice("leaves", self.leaves, ("auto", "constant", "linear")) != "auto":
            return self.leaves
        limits = (self.max_leaf_nodes, self.max_features_per_split, self.max_features_per_leaf)
        is_unlimited = self.max_depth in ("auto", None) and all(limit is None for limit in limits)
        return "linear" if is_unlimited and n_classes == 2 else "constant"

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
        """The logarithm of `predict_proba`."""
        features = self.encode(X)
        return self.tree_.predict(features)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's probability, of shape (rows, classes) and in the order of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """Each row's most probable label."""
        most_likely = self.predict_proba(X).argmax(axis=1)
        return self.classes_[most_likely]
