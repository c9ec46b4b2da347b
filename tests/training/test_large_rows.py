"""Rare large rows count in full, and one wild cell does no harm."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from raddt_layer import fit_tree
from raddt_layer.training import fit
from raddt_layer.training.teacher.members import _bin_edges

NEW_DATA = {"depth": "auto", "regularize": True, "seed": 0, "effort": 0.1}
SMALL = {"leaves": "constant", "max_leaf_nodes": 4, "max_features_per_split": 1}


def claims():
    """Features and amounts. Only plants, which feature 0 marks, have large claims."""
    rng = np.random.default_rng(0)
    x = np.column_stack([np.arange(5000) % 25 == 0, rng.uniform(-1, 1, 5000)])
    mean = 200 + 150 * x[:, 1]
    y = mean * rng.gamma(2, 1 / 2, 5000)
    y[rng.choice(np.flatnonzero(x[:, 0]), 20, replace=False)] = rng.uniform(2e5, 4e5, 20)
    return x, y


def payments(n_rows):
    """Features, and which 20 rows are frauds. Those have amounts far above all others."""
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.gamma(2, 30, n_rows), rng.uniform(0, 24, n_rows)])
    is_fraud = np.arange(n_rows) % (n_rows // 20) == 0
    x[is_fraud, 0] = rng.uniform(5e4, 1e5, 20)
    return x, is_fraud


@pytest.mark.parametrize(
    "options",
    [{}, SMALL, {"loss": "poisson"}, {"loss": "gamma"}, {"sample_weight": 1 + np.arange(5000) % 3}],
    ids=lambda options: ",".join(options),
)
def test_a_heavy_tailed_group_gets_its_mean(options):
    x, y = claims()
    predicted = fit_tree(x, y, **NEW_DATA, **{"leaves": "linear"} | options).tree.predict(x)[:, 0]
    weight = x[:, 0] * options.get("sample_weight", 1)
    assert weight @ predicted == pytest.approx(weight @ y, rel=0.25)


def test_large_targets_leave_the_other_rows_their_own_trend():
    x, is_fraud = payments(5000)
    y = np.column_stack([x[:, 1], np.where(is_fraud, -x[:, 0], 10 * x[:, 1])])
    predicted = fit_tree(x, y, leaves="linear", **NEW_DATA).tree.predict(x)
    assert_allclose(predicted.sum(axis=0), y.sum(axis=0), rtol=0.1)
    assert np.median(np.abs(predicted - y), axis=0).max() < 30  # of a range of 240


def test_a_streamed_fit_keeps_large_targets_and_large_features(monkeypatch):
    monkeypatch.setattr(fit, "_LARGE_ROWS", 1000)
    x, is_fraud = payments(5000)
    y = np.where(is_fraud, 1e6, x[:, 1])
    assert_allclose(fit_tree(x, y, **NEW_DATA).tree.predict(x)[is_fraud], 1e6, rtol=0.25)


@pytest.mark.parametrize(("n_rows", "options"), [(5000, {"leaves": "linear"}), (24_000, SMALL)])
def test_a_split_sets_large_features_apart(n_rows, options):
    x, is_fraud = payments(n_rows)
    tree = fit_tree(x, is_fraud, task="classification", **NEW_DATA, **options).tree
    assert_array_equal(tree.predict(x).argmax(axis=1), is_fraud)


def test_boosting_has_a_bin_for_a_few_outliers():
    x, is_fraud = payments(5000)
    clipped = x[:, 0].clip(max=1000)
    bins = np.searchsorted(_bin_edges(clipped, 64), clipped)
    assert bins[~is_fraud].max() < bins[is_fraud].min() <= bins.max() < 64


@pytest.mark.parametrize(
    ("loss", "wild"),
    [("squared_error", [1e6]), ("squared_error", [1e20] * 3), ("gamma", [1e6]), ("absolute_error", [1e7] * 3)],
)
def test_a_wild_target_does_no_harm_to_the_other_rows(loss, wild):
    x = np.random.default_rng(0).uniform(-1, 1, (800, 2))
    truth = 5 + x[:, 0] + x[:, 1]
    y = np.append(wild, truth[len(wild) :])
    tree = fit_tree(x, y, leaves="linear", loss=loss, **NEW_DATA).tree
    assert np.abs(tree.predict(x)[:, 0] - truth).mean() < 0.1
