"""Structure search, sparsity, pruning and regularisation in fit_tree."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import VARIANTS
from sklearn.datasets import make_friedman1
from sklearn.tree import DecisionTreeRegressor

from raddt_layer import fit_tree
from raddt_layer.kernels.fitting.cuts import sorted_cuts
from raddt_layer.losses import SquaredError
from raddt_layer.training.teacher.members import Booster
from raddt_layer.training.teacher.taught_rows import mix_rows
from raddt_layer.trees.leaf_fits import LeafModel
from raddt_layer.trees.problem import Problem

X, Y = make_friedman1(600, 7, noise=1, random_state=0)


@pytest.mark.parametrize("depth", [3, 6])
def test_the_loss_never_rises_and_beats_plain_annealing(depth):
    result = fit_tree(X, Y, depth=depth, seed=0, starts=2)
    annealed = min(c.exact_loss for c in result.history if c.step != "search")
    losses = [annealed] + [c.exact_loss for c in result.history if c.step == "search"]
    assert (np.diff(losses) <= 1e-12).all()
    assert result.loss == pytest.approx(losses[-1])
    assert result.loss < fit_tree(X, Y, depth=depth, seed=0, starts=2, effort=0).loss
    assert result.tree.depth == depth


@pytest.mark.parametrize("regularize", [False, True])
def test_the_tree_does_not_depend_on_the_threads(regularize):
    one, three = (fit_tree(X, Y, depth=5, seed=0, regularize=regularize, effort=0.5, n_jobs=n).tree for n in (1, 3))
    assert one == three


@pytest.mark.parametrize("regularize", [False, True])
@pytest.mark.parametrize(("leaves", "task"), VARIANTS)
def test_limits_hold_exactly(leaves, task, regularize):
    x, y = X @ (np.eye(7) + 0.3), Y > 14  # correlated columns, which whitening would smear
    limits = {"max_features_per_split": 2, "max_features_per_leaf": 3, "max_leaf_nodes": 5}
    tree = fit_tree(x, y, depth=4, leaves=leaves, task=task, regularize=regularize, effort=0.1, seed=0, **limits).tree
    assert 2 <= tree.n_leaves <= 5
    assert np.count_nonzero(tree.split_weight, axis=1).max() == 2
    assert leaves == "constant" or tree.leaf_weight.any(axis=1).sum(axis=1).max() == 3
    assert (
        np.mean(y == (tree.predict(x).argmax(axis=1) if task == "classification" else tree.predict(x)[:, 0] > 0.5))
        > 0.75
    )


def test_one_feature_per_split_is_at_least_cart():
    result = fit_tree(X, Y, depth=3, max_features_per_split=1, seed=0)
    assert result.loss <= np.mean((DecisionTreeRegressor(max_depth=3).fit(X, Y).predict(X) - Y) ** 2) + 1e-9


def test_sorted_cuts_are_those_of_cart():
    weight = np.arange(600) % 3 + 0.5
    gains, thresholds = sorted_cuts(X.T, Y[:, None], weight)
    peer = DecisionTreeRegressor(max_depth=1).fit(X, Y, weight).tree_
    assert_allclose((gains.argmax(), thresholds[gains.argmax()]), (peer.feature[0], peer.threshold[0]), rtol=1e-6)


def test_boosting_fits_steps_and_ranks_their_columns():
    x = X.round(1)
    y = 2.0 * (x[:, [2]] > 0.5) * (x[:, [4]] > 0.2)
    problem = Problem(x, y, np.ones(600), LeafModel(SquaredError(), False))
    booster = Booster(*(problem.subset(np.arange(i, 600, 2)) for i in (0, 1)), np.random.default_rng(0), lambda: None)
    assert np.mean((booster(x) - y) ** 2) < 0.01
    assert set(np.argsort(booster.gains)[-2:]) == {2, 4}


def test_mixed_rows_keep_ranges_and_discrete_values():
    x = np.column_stack([X[:, 0], X[:, 1] > 0.5])
    mixed, source, _ = mix_rows(x, 1000, 0.3, np.random.default_rng(0))
    assert set(mixed[:, 1]) == {0, 1}
    assert x[:, 0].min() <= mixed[:, 0].min() < mixed[:, 0].max() <= x[:, 0].max()
    assert 0 < np.abs(mixed - x[source]).mean() < 0.05


def test_a_signal_in_nearly_collinear_columns_survives_regularisation():
    x = np.column_stack([X[:, 0], X[:, 0] + 1e-3 * X[:, 1]])
    assert fit_tree(x, X[:, 1], depth="auto", leaves="linear", regularize=True, seed=0).loss < 0.01 * X[:, 1].var()


@pytest.mark.parametrize(
    "options",
    [{"depth": "auto"}, {"effort": -1}, {"max_leaf_nodes": 0}, {"max_features_per_split": 0.5}, {"n_jobs": 0}],
    ids=str,
)
def test_bad_input(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}.* must be"):
        fit_tree(X, Y, **{"depth": 2} | options)
