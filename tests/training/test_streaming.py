"""Large tables, which small ones stand in for here; and stopping, saving and going on."""

import itertools
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from oracle import NEEDS_CUDA, VARIANTS
from raddt_integrations.sklearn import ObliqueTreeRegressor

from raddt_layer import FrozenTree, fit_tree
from raddt_layer.losses import for_task
from raddt_layer.training import fit, runner, table
from raddt_layer.training.descent import streamed as streamed_descent
from raddt_layer.training.descent.descent import Descent
from raddt_layer.trees.leaf_fits import LeafModel
from raddt_layer.trees.problem import Problem
from raddt_layer.trees.splits import Splits

QUICK = {"seed": 0, "effort": 0.2, "starts": 2, "progress": False}


@pytest.fixture
def streamed(monkeypatch):
    monkeypatch.setattr(fit, "_LARGE_ROWS", 1)
    monkeypatch.setattr(table, "_BLOCK_CELLS", 4000)
    monkeypatch.setattr(streamed_descent, "_ROWS_PER_THREAD", 100)


@pytest.fixture(params=["in memory", "streamed"])
def either(request):
    if request.param == "streamed":
        request.getfixturevalue("streamed")


def rows(n=3000, task="regression"):
    X = np.random.default_rng(0).normal(size=(n, 4))
    y = np.abs(X[:, 0] + X[:, 1]) + X[:, 2]
    return X * [1, 1e3, 1, 1] + [0, 5e4, 0, 0], y if task == "regression" else np.digitize(y, [0.5, 1.5])


@pytest.mark.parametrize("regularize", [False, True])
@pytest.mark.parametrize(("leaves", "task"), VARIANTS)
def test_streamed_fits_are_good_and_report_their_loss(streamed, leaves, task, regularize):
    X, y = rows(task=task)
    result = fit_tree(
        X, y, depth=6 if leaves == "constant" else 2, leaves=leaves, task=task, regularize=regularize, **QUICK
    )
    out = result.tree.predict(X)
    loss = np.mean((out[:, 0] - y) ** 2) if task == "regression" else -out[np.arange(len(y)), y].mean()
    assert result.loss == pytest.approx(loss, rel=1e-6)
    assert loss < (0.04 if task == "regression" else 0.15)


def test_irrelevant_columns_of_a_wide_table_are_dropped(streamed):
    X, y = rows()
    wide = np.hstack([np.ones((len(X), 1)), np.random.default_rng(1).normal(size=(len(X), 60)), X])
    result = fit_tree(wide, y, depth=6, **QUICK)
    used = np.flatnonzero(result.tree.split_weight.any(axis=0))
    assert {61, 62, 63} <= set(used)
    assert len(used) < 10
    assert result.loss == pytest.approx(np.mean((result.tree.predict(wide)[:, 0] - y) ** 2), rel=1e-6)
    assert result.loss < 0.04


def test_leaves_are_exact_weighted_means(streamed):
    (X, y), weight = rows(), np.random.default_rng(1).integers(3, size=3000)
    y[weight == 0] = 1e9
    tree = fit_tree(X, y, depth=5, sample_weight=weight, **QUICK).tree
    leaf = tree.leaf_index(X)
    assert_allclose(tree.leaf_bias[:, 0], np.bincount(leaf, weight * y) / np.bincount(leaf, weight), atol=1e-9)
    assert_allclose(tree.leaf_share, np.bincount(leaf, weight) / weight.sum())


def test_streamed_limits(streamed):
    options = {"max_features_per_split": 2, "max_features_per_leaf": 3, "max_leaf_nodes": 5}
    result = fit_tree(*rows(), depth=6, leaves="linear", **options, **QUICK)
    assert result.tree.n_leaves <= 5
    assert np.count_nonzero(result.tree.split_weight, axis=1).max() <= 2
    assert np.count_nonzero(result.tree.leaf_weight, axis=2).max() <= 3
    assert result.loss < 0.02


@pytest.mark.parametrize(
    ("X", "y", "depth"), [([[1.0]], [2.0], 3), ([[1.0], [1.0]], [0.0, 4.0], 2), ([[0], [1]], [1, 3], 0)]
)
def test_streamed_edge_cases(streamed, X, y, depth):
    assert fit_tree(X, y, depth=depth, **QUICK).tree.predict([[1.0]]) == pytest.approx(2)


def test_threads_do_not_change_the_tree(streamed):
    assert fit_tree(*rows(), depth=6, n_jobs=3, **QUICK).tree == fit_tree(*rows(), depth=6, **QUICK).tree


@pytest.mark.parametrize(("fitter", "width"), [(ObliqueTreeRegressor, 48), (None, 100)])  # the wide one is shortlisted
def test_a_memory_map_is_not_copied(fitter, width, tmp_path, monkeypatch):
    X = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (200_000, width))
    X[:] = np.random.default_rng(0).random(X.shape, np.float32)
    X, y = np.load(tmp_path / "x.npy", mmap_mode="r"), (X[:, 0] > 0.5).astype(np.float32)
    monkeypatch.setattr(table, "_BLOCK_CELLS", 2**17)
    monkeypatch.setattr(streamed_descent, "_WINDOW_CELLS", 2**17)
    with mock.patch.object(fit, "_LARGE_ROWS", 1):
        fit_tree(X[:500, :3], y[:500], depth=1, **QUICK | {"effort": 0})  # loads the kernels
    tracemalloc.start()
    tree = fitter(1, effort=0).fit(X, y).tree_ if fitter else fit_tree(X, y, depth=1, **QUICK | {"effort": 0}).tree
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 2
    assert np.mean((tree.predict(X[:1000])[:, -1] > (0.5 if tree.output_map is None else -0.7)) == y[:1000]) > 0.97


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
@pytest.mark.parametrize(("leaves", "task"), VARIANTS)
def test_device_gradients_equal_the_kernels(leaves, task, device):
    rng, model = np.random.default_rng(0), LeafModel(for_task(task), leaves == "linear")
    problem = Problem(rng.normal(size=(64, 5)), rng.dirichlet([1, 1, 1], 64), rng.random(64), model)
    splits = Splits(np.array([[1, 2], [3, 4]]), rng.normal(size=(2, 5)), rng.normal(size=2))
    descent, found = Descent(problem, problem, splits, rng), []
    for where in (None, torch.device(device)):
        part = streamed_descent.Part(problem, 1, descent, descent.settings(2.0), rng, where)
        part.add_gradient(0, grads := descent.parameters.zeros())
        found.append(np.concatenate([array.ravel() for array in (*grads, part.loss_and_mass())]))
    assert_allclose(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
def test_a_fit_on_a_device(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(fit, "_accelerator", torch.device)
    with torch.no_grad():
        result = fit_tree(*rows(), depth=6, device=device, **QUICK)
    assert result.loss < 0.04


class TickingClock:
    """A second passes at each reading. A fit that goes on reading it past the limit fails."""

    def __init__(self, limit):
        self.limit = limit
        self.seconds = itertools.count()

    def monotonic(self):
        now = next(self.seconds)
        assert now < self.limit, "the fit went on after max_seconds"
        return now


@pytest.mark.parametrize("regularize", [False, True])
def test_max_seconds(either, regularize, monkeypatch):
    X, y = rows()
    options = {"depth": 10, "regularize": regularize, "effort": 20, "starts": 2, "seed": 0, "n_jobs": 2}

    clock = TickingClock(limit=60)
    monkeypatch.setattr(runner, "time", clock)
    result = fit_tree(X, y, max_seconds=40, **options)
    assert clock.monotonic() > 40  # so the limit ended the fit
    assert result.loss == pytest.approx(np.mean((result.tree.predict(X)[:, 0] - y) ** 2))

    monkeypatch.setattr(runner, "time", TickingClock(limit=20))
    untrained = fit_tree(X, y, max_seconds=0.5, **options)
    assert {candidate.step for candidate in untrained.history} == {"start"}
    assert untrained.loss < np.var(y) / 2


@pytest.mark.parametrize("regularize", [False, True])
def test_checkpoints_and_going_on(either, regularize, tmp_path, monkeypatch):
    (X, y), saved, save = rows(600), [], FrozenTree.save
    monkeypatch.setattr(FrozenTree, "save", lambda tree, path: saved.append(tree) or save(tree, path))
    first = fit_tree(X, y, depth=3, checkpoint=tmp_path / "tree.json", regularize=regularize, **QUICK)
    assert len(saved) > 1
    assert (
        FrozenTree.load(tmp_path / "tree.json")
        == first.tree
        == fit_tree(X, y, depth=3, regularize=regularize, **QUICK).tree
    )
    assert [path.name for path in tmp_path.iterdir()] == ["tree.json"]
    for init in (None, first.tree.replace(split_threshold=first.tree.split_threshold + 1)):
        with pytest.raises(FileExistsError, match="pass init="):
            fit_tree(X, y, depth=3, init=init, checkpoint=tmp_path / "tree.json")
    assert FrozenTree.load(tmp_path / "tree.json") == first.tree
    assert fit_tree(X, y, depth=3, init=first.tree, checkpoint=tmp_path / "tree.json", **QUICK).loss <= first.loss * (
        1 + 1e-9
    )
    assert fit_tree(X, y, depth=6, init=first.tree, regularize=regularize, **QUICK).loss < first.loss / 2


def test_a_checkpoint_does_not_lose_its_linear_leaves(tmp_path):
    (X, y), path = rows(200), tmp_path / "tree.json"
    tree = fit_tree(X, y, depth=1, leaves="linear", checkpoint=path, **QUICK).tree
    with pytest.raises(FileExistsError, match="pass leaves='linear'"):
        fit_tree(X, y, depth=1, init=tree, checkpoint=path)
    assert FrozenTree.load(path) == tree


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": ["a", "b"] * 25}, "for labels, pass task='classification'"),
        ({"X": np.zeros((50, 3))}, "init must fit the data, whose number of features is 3, got a tree with 4"),
        ({"y": np.zeros((50, 2))}, "number of outputs or classes is 2"),
        ({"task": "classification"}, "task is 'classification'"),
        ({"feature_names": list("abdc")}, "feature_names is"),
        ({"depth": 0}, "depth must be at least that of init, 1, got 0"),
        ({"max_features_per_split": 1}, "init must keep to max_features_per_split=1"),
        ({"checkpoint": "no/such/folder.json"}, "checkpoint must be the path of a file that can be written"),
        ({"max_seconds": 0}, "max_seconds must be a positive"),
        ({"device": "gpu"}, "device must be one that torch can use"),
        ({"distributed": True}, "distributed=True needs torchrun"),
        ({"y": np.zeros((50, 10_001))}, "y must have at most 10,000 outputs or classes, got 10,001: a fit would need"),
        ({"X": np.broadcast_to(0.0, (50, 10**6)), "init": None}, r"would need [\d,.]+ GiB"),
    ],
)
def test_refusals(options, message):
    init = FrozenTree.from_arrays([[1, 1, 0, 0]], [0], [[0], [1]], feature_names=list("abcd"))
    with pytest.raises(ValueError, match=message):
        fit_tree(**{"X": rows(50)[0], "y": np.arange(50) % 2, "depth": 2, "init": init} | options)
