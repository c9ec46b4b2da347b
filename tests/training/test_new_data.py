"""Fits for new data: other losses, scores of categories, and weights that earn their place."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize_scalar

from raddt_layer import fit_tree
from raddt_layer.export import to_rules
from raddt_layer.losses import Gamma, Poisson, Quantile
from raddt_layer.trees.selection import backward_elimination

NEW_DATA = {"depth": "auto", "regularize": True, "seed": 0, "effort": 0.1}
RNG = np.random.default_rng(0)
X, X_NEW = RNG.uniform(-1, 1, (2, 1500, 3))


@pytest.mark.parametrize("loss", [Poisson(), Gamma(), Quantile(0.5), Quantile(0.9)], ids=repr)
def test_the_best_shift_has_the_least_loss_and_newton_points_to_it(loss):
    rng = np.random.default_rng(0)
    values = rng.normal(0, 0.3, (2000, 1))
    y = rng.gamma(4, 0.3, (2000, 1))
    weight = rng.uniform(0.5, 2, 2000)
    shift = loss.best_shift(values, y, weight)
    least = minimize_scalar(lambda shift: weight @ loss.value(values + shift, y)).fun
    assert weight @ loss.value(values + shift, y) == pytest.approx(least)
    slope, curvature = loss.newton_step(values + shift - 0.1, y)
    assert weight @ slope / (weight @ curvature) == pytest.approx(0.1, abs=0.025)


@pytest.mark.parametrize("loss", ["poisson", "gamma"])
def test_a_log_link_recovers_the_mean(loss):
    def mean(x):
        return np.exp(2 * x[:, 0] - (x[:, 1] > 0))

    rng = np.random.default_rng(1)
    y = rng.poisson(mean(X)) if loss == "poisson" else mean(X) * rng.gamma(4, 1 / 4, len(X))
    tree = fit_tree(X, y, leaves="linear", loss=loss, **NEW_DATA).tree
    assert np.abs(np.log(tree.predict(X_NEW)[:, 0] / mean(X_NEW))).mean() < 0.25
    assert tree.predict(X).mean() == pytest.approx(y.mean(), rel=0.06)
    assert tree.predict(-100 * X_NEW).min() > 0


def test_a_quantile_covers_its_share_where_errors_are_small_and_where_they_are_large():
    rng = np.random.default_rng(2)
    y, y_new = (3 * x[:, 0] + (1.1 + x[:, 0]) * rng.normal(size=len(x)) for x in (X, X_NEW))
    tree = fit_tree(X, y, leaves="linear", loss="quantile", quantile=0.9, **NEW_DATA).tree
    is_covered = y_new <= tree.predict(X_NEW)[:, 0]
    assert_allclose([is_covered[X_NEW[:, 0] < 0].mean(), is_covered[X_NEW[:, 0] > 0].mean()], 0.9, atol=0.045)


def test_wild_rows_do_not_bend_the_median():
    y = X[:, 0] + 0.1 * np.random.default_rng(3).normal(size=len(X))
    y[::30] = 1000
    tree = fit_tree(X, y, leaves="linear", loss="absolute_error", **NEW_DATA).tree
    assert np.abs(tree.predict(X_NEW)[:, 0] - X_NEW[:, 0]).mean() < 0.05


@pytest.mark.parametrize("loss", ["poisson", "gamma", "absolute_error"])
@pytest.mark.parametrize("n_rows", [1, 5, 30])
def test_a_constant_target_is_predicted_by_any_loss(loss, n_rows):
    tree = fit_tree(X[:n_rows], np.full((n_rows, 2), 3.0), leaves="linear", loss=loss, **NEW_DATA).tree
    assert_allclose(tree.predict(X_NEW[:5]), 3)


def test_many_levels_fall_into_few_sets():
    rng = np.random.default_rng(4)
    level = rng.integers(60, size=len(X))
    features = np.column_stack([X[:, 0], np.eye(60)[level]])
    truth = X[:, 0] + 2.0 * (level % 3 == 0)
    levels = [None, *(("shop", str(number)) for number in range(60))]
    y = truth + 0.3 * rng.normal(size=len(X))
    tree = fit_tree(features, y, leaves="linear", feature_levels=levels, **NEW_DATA).tree
    assert np.abs(tree.predict(features)[:, 0] - truth).mean() < 0.1
    assert max(len(np.unique(weight[0, 1:])) for weight in tree.leaf_weight) <= 15


def test_a_test_of_one_column_wins_and_every_leaf_has_its_rows():
    y = (X[:, 0] > 0.3) + 0.1 * np.random.default_rng(5).normal(size=len(X))
    tree = fit_tree(X, y, **NEW_DATA).tree
    assert_array_equal(np.flatnonzero(tree.split_weight[0]), [0])
    for options in (NEW_DATA, {"depth": 4, "effort": 0, "starts": 1}):
        tree = fit_tree(X, X[:, 0] * X[:, 1], min_samples_leaf=120, **options).tree
        assert np.bincount(tree.leaf_index(X), minlength=tree.n_leaves).min() >= 120
        assert tree.n_leaves >= 4


def test_two_classes_get_calibrated_log_odds_on_few_columns():
    truth, truth_new = (1 / (1 + np.exp(2 - 3 * x[:, 0])) for x in (X, X_NEW))
    y = np.random.default_rng(6).random(len(X)) < truth
    tree = fit_tree(X, y, task="classification", leaves="linear", **NEW_DATA).tree
    assert np.abs(np.exp(tree.predict(X_NEW)[:, 1]) - truth_new).mean() < 0.03
    rules = to_rules(tree)
    assert "log_odds(class 1) = " in rules
    assert "score" not in rules


@given(seed=st.integers(0, 1000))
def test_backward_elimination_drops_the_cheapest_column_each_time(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(20, 5)) @ rng.normal(size=(5, 5))
    y = rng.normal(size=(20, 2))
    start = rng.random(5) < 0.8
    costs = rng.uniform(1, 3, 5)

    def error(columns):
        return np.square(y - x[:, columns] @ np.linalg.lstsq(x[:, columns], y)[0]).sum()

    order, rises = backward_elimination((x.T @ x)[None], (x.T @ y)[None], start[None], costs)
    left = set(np.flatnonzero(start))
    for column, rise in zip(order[0, 5 - len(left) :], rises[0, 5 - len(left) :], strict=True):
        expected = {each: error(sorted(left - {each})) - error(sorted(left)) for each in left}
        assert column == min(left, key=lambda each: expected[each] / costs[each])
        assert rise == pytest.approx(expected[column], rel=1e-4, abs=1e-7)
        left.remove(column)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "huber"}, "loss must be one of"),
        ({"loss": "quantile"}, "quantile must be a number between 0 and 1"),
        ({"loss": "poisson"}, "at least 0"),
        ({"loss": "gamma"}, "must be positive"),
        ({"loss": "gamma", "task": "classification"}, "loss must be None"),
        ({"loss": "absolute_error", "regularize": False}, "regularize must be True"),
        ({"min_samples_leaf": 0}, "min_samples_leaf"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        fit_tree(X, X[:, 0], **NEW_DATA | options)


def test_a_least_size_moves_a_threshold_rather_than_losing_the_split():
    x = np.arange(500.0)[:, None]
    limits = {"max_leaf_nodes": 2, "max_features_per_split": 1, "min_samples_leaf": 50}
    tree = fit_tree(x, 10.0 * (x[:, 0] >= 460), **NEW_DATA | limits).tree
    assert sorted(np.bincount(tree.leaf_index(x))) == [50, 450]


def test_leaves_in_a_long_tail_of_counts_stay_near_their_rows():
    rng = np.random.default_rng(7)
    x = np.append(rng.normal(size=497), [3.4, 3.7, 4.0])[:, None]
    y = rng.poisson(np.exp(x[:, 0]))
    predictions = fit_tree(x, y, leaves="linear", loss="poisson", **NEW_DATA).tree.predict(x)
    assert predictions.max() <= y.max() + 1e-9
    assert predictions.sum() == pytest.approx(y.sum(), rel=0.1)
    medians = fit_tree(x, y, loss="absolute_error", max_leaf_nodes=6, **NEW_DATA).tree.predict(x)
    assert medians.min() == pytest.approx(0, abs=0.25)
    assert medians.max() > 5


def test_leaves_between_the_rows_stay_only_without_a_limit():
    x = X[:60]
    y = np.column_stack([x[:, 0] + x[:, 1], x[:, 2]])  # so plain that the teacher is right between the rows
    options = NEW_DATA | {"effort": 0.2}
    free, limited = (fit_tree(x, y, min_samples_leaf=least, **options).tree for least in (None, 1))
    assert free.leaf_share.min() == 0 < limited.leaf_share.min()
    errors = [np.square(tree.predict(X_NEW)[:, 1] - X_NEW[:, 2]).mean() for tree in (free, limited)]
    assert errors[0] < errors[1]
