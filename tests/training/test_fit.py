import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from oracle import VARIANTS

from raddt_layer import fit_tree
from raddt_layer.training.descent.descent import MemoryDescent

RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 4))
LEAF = np.where(X[:, 0] > X[:, 1], 2 + (X[:, 2] + X[:, 0] > 0), X[:, 3] > 0.3)
Y = np.array([3.0, 0.0, 1.0, 2.0])[LEAF]
QUICK = {"depth": 2, "effort": 0.2, "starts": 2}


def r2(tree, x, y):
    return 1 - np.mean((tree.predict(x)[:, 0] - y) ** 2) / np.var(y)


@pytest.mark.parametrize(("leaves", "task"), VARIANTS)
def test_it_finds_a_planted_tree_and_reports_its_loss(leaves, task):
    classify = task == "classification"
    result = fit_tree(X, LEAF if classify else Y, depth=2, leaves=leaves, task=task, seed=0)
    out = result.tree.predict(X)
    loss = -out[np.arange(600), LEAF].mean() if classify else np.mean((out[:, 0] - Y) ** 2)
    assert loss < 0.05
    assert result.loss == pytest.approx(loss, abs=1e-9)
    assert result.loss == pytest.approx(min(candidate.exact_loss for candidate in result.history), abs=1e-4)
    assert_allclose(result.tree.leaf_share, np.bincount(result.tree.leaf_index(X)) / 600)


def test_history_has_every_stage_of_every_start():
    history = fit_tree(X, Y, depth=2, starts=2, alphas=[2, 200], seed=0).history
    stages = [candidate for candidate in history if candidate.step == "anneal"]
    assert [(stage.start, stage.alpha) for stage in stages] == [(0, 2), (0, 200), (1, 2), (1, 200)]
    assert stages[0].soft_loss > stages[0].exact_loss
    assert stages[1].soft_loss == pytest.approx(stages[1].exact_loss, abs=0.02)


def test_the_same_seed_gives_the_same_tree():
    tree = fit_tree(X, Y, seed=1, **QUICK).tree
    assert tree == fit_tree(torch.tensor(X), torch.tensor(Y), seed=1, **QUICK).tree
    assert tree != fit_tree(X, Y, seed=2, **QUICK).tree


def test_units_and_useless_columns_do_not_matter():
    x = np.column_stack([X * [1e-9, 1e9, 1, 1] + [0, 0, 1.7e9, 0], np.full(600, 0.1), X[:, 3]])
    tree = fit_tree(x, 1e-7 * Y + 1, depth=2, seed=0).tree
    assert r2(tree, x, 1e-7 * Y + 1) > 0.95
    assert not tree.split_weight[:, 4].any()


def test_one_wild_cell_does_not_ruin_its_column():
    x = X.copy()
    x[0, 0] = 1e30
    assert r2(fit_tree(x, Y, depth=2, leaves="linear", seed=0).tree, X, Y) > 0.95


def test_sample_weights():
    weight = np.arange(600) % 2
    spoilt = fit_tree(np.where(weight[:, None], X, 1e6), np.where(weight, Y, -9), sample_weight=weight, seed=0, **QUICK)
    assert spoilt.tree == fit_tree(X[1::2], Y[1::2], seed=0, **QUICK).tree
    mixed = np.where(weight, X[:, 0] > X[:, 1], X[:, 2] > 0)
    tree = fit_tree(X, mixed, depth=1, sample_weight=weight + 1e-3, seed=0).tree
    assert r2(tree, X[1::2], mixed[1::2]) > 0.95


def test_l1_gives_exact_zeros():
    x = np.random.default_rng(1).normal(size=(1000, 12))
    tree = fit_tree(x, (x[:, 0] > x[:, 1]) + 0.3 * np.cos(np.arange(1000)), depth=1, l1=0.1, seed=0).tree
    assert np.count_nonzero(tree.split_weight) < 8
    assert tree.split_weight[0, :2].all()


def test_names_and_text_labels():
    frame = pd.DataFrame(X, columns=list("abcd"))
    tree = fit_tree(frame, np.where(X[:, 0] > 0, "yes", "no"), depth=1, task="classification", seed=0).tree
    assert (tree.feature_names, tree.class_names) == (tuple("abcd"), ("no", "yes"))
    assert (tree.predict(frame).argmax(axis=1) == (X[:, 0] > 0)).all()


@pytest.mark.parametrize(("leaves", "task"), VARIANTS)
@pytest.mark.parametrize(
    ("x", "y", "depth"),
    [
        (X[:1], [1], 3),
        (X[4::-1], [0, 1, 1, 0, 1], 6),
        (X[:3].T, [0, 1, 0, 1], 2),
        (X[:9], [1] * 9, 2),
        (0 * X[:9], [1] * 9, 0),
    ],
)
def test_tiny_tables_are_fitted_exactly(x, y, depth, leaves, task):
    out = fit_tree(x, y, depth=depth, leaves=leaves, task=task, seed=0).tree.predict(x)
    assert_allclose(out.argmax(axis=1) if task == "classification" else out[:, 0], y, atol=1e-4)


def test_ctrl_c_is_raised_again_with_the_best_tree(monkeypatch):
    calls, run = iter(range(8)), MemoryDescent.run

    def interrupted(*arguments, **options):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return run(*arguments, **options)

    monkeypatch.setattr(MemoryDescent, "run", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        fit_tree(X, Y, depth=2, seed=0)
    result = caught.value.result
    assert result.loss == pytest.approx(min(candidate.exact_loss for candidate in result.history))


@pytest.mark.parametrize("progress", [True, False])
def test_progress(progress, capsys):
    fit_tree(X, Y, progress=progress, **QUICK)
    assert ("fit_tree" in capsys.readouterr().err) == progress


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": pd.DataFrame({"age": np.where(Y == 2, np.nan, 0)})}, r"got NaN in row \d+, column 'age'"),
        ({"X": X[:, 0]}, r"X must have shape \(rows, features\)"),
        ({"X": X[:0]}, "at least one of each"),
        ({"y": Y + np.inf}, "y must be finite, got infinity"),
        ({"y": Y[1:]}, r"y must have shape \(600,\)"),
        ({"y": Y + 0.5, "task": "classification"}, "class indices"),
        ({"depth": 40}, "depth must be at most 24"),
        ({"task": "ranking"}, "task must be one of"),
        ({"sample_weight": -Y}, "sample_weight must not be negative"),
        ({"l1": -1}, "l1 must be"),
        ({"alphas": [1, 0]}, "alphas must be a positive"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(ValueError, match=message):
        fit_tree(**{"X": X, "y": Y, "depth": 2} | changes)
