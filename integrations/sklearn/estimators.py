"""The estimators: scikit-learn's conventions around `fit_tree`."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from raddt_layer import checks, losses

from . import inputs
from .base import BaseObliqueTree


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
    max_leaf_nodes : int or None
        The most leaves.
    max_features_per_split, max_features_per_leaf : int or None
        The most columns that a split, or a linear leaf, may use. A categorical column counts once.
    min_samples_leaf : int or None
        The fewest training rows in a leaf. Splits are moved or removed for this after the search, so the tree may end
        with fewer than `max_leaf_nodes` leaves. With None and no other limit, a leaf may lie between the training rows.
    loss : "squared_error", "absolute_error", "gamma", "poisson" or "quantile"
        What is minimised. "absolute_error" predicts the median. "poisson" is for targets of at least 0, such as counts,
        and "gamma" for positive amounts. With these two, leaves hold a logarithm, so that predictions are positive.
    quantile : float or None
        With loss="quantile", which one to predict, between 0 and 1.
    effort : float
        Scales the work of the fit, and so trades time for accuracy. It is at most 1,000.
    max_seconds : float or None
        Stop after this time, and keep the best tree so far.
    n_jobs : int or None
        The number of threads. None means one, and -1 one per core. The tree does not depend on it.
    progress : bool or None
        Whether to show a bar. By default it appears after three seconds, on a terminal or in a notebook.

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
