"""A head that can be read: `from_linear`, true probabilities, and splits and leaves on chosen features."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

from raddt_layer import AlphaScheduler, HardObliqueTree, agreement, refit_leaves, sparsify, topology
from raddt_layer.layer.tools import hierarchy

FAMILIES = [{0, 3, 4}, {1, 2, 5}]


@pytest.fixture(autouse=True)
def _short_fit(monkeypatch):
    monkeypatch.setattr(hierarchy, "_STEPS", 40)


@pytest.fixture(scope="module")
def blobs():
    """Two families of three overlapping classes, far from the origin, and the best linear head."""
    generator = torch.Generator().manual_seed(0)
    centers = 1.5 * torch.eye(8)[:6] + 20
    centers[[0, 3, 4], 7] += 5
    y = torch.arange(3000) % 6
    x = centers[y] + 0.7 * torch.randn(3000, 8, generator=generator)
    head = nn.Linear(8, 6)
    head.load_state_dict({"weight": centers / 0.49, "bias": -centers.square().sum(dim=1) / 0.98})
    return head, x, y


def accuracy(module, x, y):
    return float((module.eval()(x).argmax(dim=1) == y).float().mean())


def groups(tree):
    classes = tree.freeze().leaf_bias.argmax(axis=1)
    return [set(classes[first:stop]) for first, stop in zip(*topology.leaf_ranges(tree.nodes.children), strict=True)]


def train(tree, x, y, steps=100):
    optimizer, scheduler = torch.optim.Adam(tree.train().parameters(), 0.05), AlphaScheduler(tree, steps)
    for _ in range(steps):
        batch = torch.randint(len(x), (128,))
        optimizer.zero_grad()
        F.cross_entropy(tree(x[batch]), y[batch]).backward()
        optimizer.step()
        scheduler.step()
    return tree.eval()


def test_classes_that_the_head_confuses_stand_together(blobs):
    head, x, y = blobs
    random_state = torch.get_rng_state()
    with torch.inference_mode():
        tree = HardObliqueTree.from_linear(head, x)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert tree.n_leaves == 6
    assert sorted(groups(tree)[1:3], key=min) == FAMILIES
    assert accuracy(tree, x, y) > accuracy(head, x, y) - 0.03
    assert accuracy(train(tree, x, y), x, y) > accuracy(head, x, y) - 0.03

    loaded = HardObliqueTree(8, 6, 3, task="classification").eval()
    loaded.load_state_dict(tree.state_dict())
    assert torch.equal(loaded(x), tree(x))


def test_a_dead_feature_gets_no_weight(blobs):
    head, x, _ = blobs
    tree = HardObliqueTree.from_linear(head, x.index_fill(1, torch.tensor(6), 20.1))
    assert tree.freeze().split_weight.any(axis=0).tolist() == [True] * 6 + [False, True]


@pytest.mark.parametrize("leaves", ["constant", "shared"])
def test_a_feature_that_the_encoder_switched_off_stays_out_of_the_splits(blobs, leaves):
    """One that is as small, but which the head amplifies, is only in other units."""
    head, x, y = blobs
    head, units = copy.deepcopy(head), torch.tensor([1e-7, 1, 1, 1, 1, 1, 1e-7, 1])
    with torch.no_grad():
        head.weight[:, 0] /= units[0]
    tree = HardObliqueTree.from_linear(head, x * units, leaves)
    F.cross_entropy(tree(x * units), y).backward()
    torch.optim.Adam(tree.parameters(), lr=0.01).step()
    assert tree.freeze().split_weight.any(axis=0).tolist() == [True] * 6 + [False, True]
    assert accuracy(tree, x * units, y) > accuracy(head, x * units, y) - 0.03


def test_a_taxonomy_is_kept(blobs):
    head, x, y = blobs
    tree = HardObliqueTree.from_linear(head, x, shape=((5, (1, 2)), ((0, 4), 3)))
    assert tree.freeze().leaf_bias.argmax(axis=1).tolist() == [5, 1, 2, 0, 4, 3]
    assert accuracy(tree, x, y) > accuracy(head, x, y) - 0.03


def test_more_leaves_come_closer_to_the_head(blobs):
    head, x, _ = blobs
    small, large = (HardObliqueTree.from_linear(head, x, max_leaf_nodes=limit) for limit in (6, 10))
    assert large.n_leaves == 10
    assert accuracy(large, x, head(x).argmax(dim=1)) > accuracy(small, x, head(x).argmax(dim=1))


@pytest.mark.parametrize(("leaves", "limit", "n_leaves"), [("shared", None, 6), ("shared", 1, 1), ("linear", 3, 3)])
def test_other_leaves_start_equal_to_the_head(blobs, leaves, limit, n_leaves):
    head, x, _ = blobs
    head, x = copy.deepcopy(head).double(), x.double()
    tree = HardObliqueTree.from_linear(head, x.reshape(30, 100, 8), leaves, limit).eval()
    assert tree.n_leaves == len(tree.leaf_index(x).unique()) == n_leaves
    assert_close(tree(x), head(x).log_softmax(dim=1))


def test_the_tree_takes_the_heads_mode_and_ignores_autocast(blobs):
    head, x, _ = blobs
    with torch.autocast("cpu"):
        tree = HardObliqueTree.from_linear(copy.deepcopy(head).eval(), x, "shared")
    assert not tree.training
    assert_close(tree(x), head(x).log_softmax(dim=1), atol=0.01, rtol=0)


def test_many_rows_whose_classes_come_in_turn_keep_every_class(blobs, monkeypatch):
    head, x, y = blobs
    monkeypatch.setattr(hierarchy, "_MAX_ROWS", len(x) // 6)
    assert accuracy(HardObliqueTree.from_linear(head, x), x, y) > accuracy(head, x, y) - 0.04


def test_many_classes_that_are_all_far_apart_make_no_chain(monkeypatch):
    monkeypatch.setattr(hierarchy, "_STEPS", 1)
    torch.manual_seed(0)
    head = nn.Linear(128, 400, bias=False)
    x = head.weight.detach().repeat(2, 1)
    assert HardObliqueTree.from_linear(head, x).depth < 30
    monkeypatch.setattr(topology, "MAX_DEPTH", 8)
    with pytest.raises(ValueError, match="400 classes equally alike"):
        HardObliqueTree.from_linear(head, x)


def test_a_class_without_rows_and_a_head_of_zeros_give_a_tree(blobs):
    head, x, y = blobs
    tree = HardObliqueTree.from_linear(head, x[y != 2])
    assert groups(tree)[0] == set(range(6))
    assert accuracy(tree, x[y != 2], y[y != 2]) > 0.8
    blank = nn.Linear(8, 6, bias=False)
    nn.init.zeros_(blank.weight)
    assert HardObliqueTree.from_linear(blank, x).eval()(x).isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": torch.zeros(9, 7)}, r"\(\.\.\., 8\), got shape \(9, 7\)"),
        ({"x": torch.full((9, 8), torch.nan)}, "x must"),
        ({"shape": (0, 1, 2)}, "nested pairs"),
        ({"shape": ((0, 1), 6)}, "from 0 to 5, got 6"),
        ({"shape": ((0, 1), (2, 3))}, r"got none of \[4, 5\]"),
        ({"shape": (0, 1), "max_leaf_nodes": 9}, "not both"),
        ({"max_leaf_nodes": 5}, "at least 6, got 5"),
        ({"linear": nn.Linear(8, 1)}, "number of classes"),
        ({"linear": nn.Sequential()}, "nn.Linear"),
    ],
)
def test_bad_input(blobs, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        HardObliqueTree.from_linear(**{"linear": blobs[0], "x": blobs[1]} | options)


@pytest.fixture(scope="module")
def trained(blobs):
    torch.manual_seed(0)
    return train(HardObliqueTree(8, 6, 3, task="classification"), *blobs[1:], steps=200)


def assert_calibrated(tree, x, y):
    assert abs(tree.eval()(x).exp().amax(dim=1).mean().item() - accuracy(tree, x, y)) < 0.04


def test_a_leaf_gives_the_soft_trees_mean_on_its_rows(trained, blobs):
    _, x, y = blobs
    leaf, soft = trained.leaf_index(x), trained.soft_outputs(x).exp()
    assert_close(trained(x).exp(), torch.stack([soft[leaf == own].mean(dim=0) for own in leaf]), atol=0.1, rtol=0)
    assert_calibrated(trained, x, y)
    assert trained.leaf_bias.softmax(dim=1).amax(dim=1)[leaf].mean() > accuracy(trained, x, y) + 0.06
    assert_close(torch.tensor(trained.freeze().predict(x)).float(), trained(x))
    assert torch.equal(pickle.loads(pickle.dumps(trained))(x), trained(x))


def test_the_tools_leave_it_calibrated(trained, blobs):
    _, x, y = blobs
    tree = copy.deepcopy(trained)
    sparsify(tree, 3, max_leaf_nodes=6, x=x)
    assert_close(tree(x).exp().amax(dim=1).mean(), trained(x).exp().amax(dim=1).mean(), atol=0.04, rtol=0)
    train(tree, x, y, steps=60)
    assert_close(tree(x).exp().amax(dim=1).mean(), tree.soft_outputs(x).exp().amax(dim=1).mean(), atol=0.04, rtol=0)
    refit_leaves(tree, x, y)
    assert not tree.leaf_calibration.any()


@pytest.mark.parametrize("by_expected_loss", [False, True])
def test_leaves_that_train_under_frozen_splits_stay_calibrated(trained, blobs, by_expected_loss):
    _, x, y = blobs
    y = (y + 1) % 6
    tree = copy.deepcopy(trained).train().requires_grad_(False)
    tree(x)
    assert torch.equal(tree.leaf_calibration, trained.leaf_calibration)
    optimizer = torch.optim.Adam([tree.leaf_bias.requires_grad_()], 0.5, betas=(0.8, 0.9))
    for _ in range(80):
        optimizer.zero_grad()
        (tree.expected_loss(x, y) if by_expected_loss else F.nll_loss(tree(x), y)).backward()
        optimizer.step()
    leaf, soft = tree.leaf_index(x), tree.soft_outputs(x).exp()
    if by_expected_loss:
        assert not tree.leaf_calibration.any()
    else:
        assert_close(tree.eval()(x[leaf == leaf[0]]).exp()[0], soft[leaf == leaf[0]].mean(dim=0), atol=0.02, rtol=0)


def test_padding_and_bad_rows_do_not_count(trained, blobs):
    x = blobs[1][:64]
    clean, padded = copy.deepcopy(trained).train(), copy.deepcopy(trained).train()
    clean(x)
    padded(torch.cat([x, 3 * x, torch.full((1, 8), torch.nan)]), mask=(torch.arange(129) % 128 < 64))
    assert not torch.equal(clean.leaf_calibration, trained.leaf_calibration)
    assert_close(padded.leaf_calibration, clean.leaf_calibration, atol=1e-4, rtol=0)


def test_a_pass_in_train_mode_mends_a_weight_average(trained, blobs):
    _, x, y = blobs
    average = AveragedModel(HardObliqueTree(8, 6, 3, task="classification"))
    average.module.load_state_dict(dict(trained.named_parameters()) | {"softmin_alpha": trained.softmin_alpha}, False)
    assert accuracy(average, x, y) < 0.5
    for batch in x.repeat(3, 1).split(128):
        average.train()(batch)
    assert accuracy(average, x, y) > accuracy(trained, x, y) - 0.01
    assert_calibrated(average, x, y)


def test_agreement_has_the_gap_in_loss(trained, blobs):
    _, x, y = blobs
    soft, hard = trained.soft_outputs(x).detach(), trained(x).detach()
    y = y.masked_fill(torch.arange(len(y)) < 50, -100)
    assert agreement(trained, x, y).loss == pytest.approx(float(F.nll_loss(hard - soft, y)), abs=1e-5)
    backwards = pd.Series(y.numpy()[::-1], index=range(1, len(y) + 1))
    assert agreement(trained, x.flip(0), backwards).loss == pytest.approx(agreement(trained, x, y).loss, abs=1e-5)
    expected = F.kl_div(hard, soft, reduction="batchmean", log_target=True)
    assert agreement(trained, x).loss == pytest.approx(float(expected), abs=1e-5)


@pytest.mark.parametrize("leaves", ["linear", "shared"])
def test_splits_and_leaves_keep_to_their_features(leaves):
    torch.manual_seed(0)
    x = torch.randn(500, 5)
    target = torch.where(x[:, :1] > 0.3, x[:, 2:3], -x[:, 3:4])
    options = {"leaves": leaves, "split_features": np.array([1, 0]), "leaf_features": range(2, 5), "device": "meta"}
    tree = HardObliqueTree(5, 1, 1, **options).to_empty(device="cpu")
    tree.reset_parameters()
    optimizer, scheduler = torch.optim.Adam(tree.parameters(), 0.2), AlphaScheduler(tree, 100)
    for _ in range(100):
        optimizer.zero_grad()
        tree.expected_loss(x, target).backward()
        optimizer.step()
        scheduler.step()
    assert F.mse_loss(tree.eval()(x), target) < 0.15
    for change in (lambda: refit_leaves(tree, x, target), lambda: sparsify(tree, 1, 1, x=x), tree.reset_parameters):
        change()
        frozen = tree.freeze()
        assert not frozen.split_weight[:, 2:].any()
        assert not frozen.leaf_weight[..., :2].any()
    assert frozen.split_weight[:, :2].all()
    tree.load_state_dict(tree.state_dict())
    with pytest.raises(RuntimeError, match=r"split_features=\(0, 1\)"):
        tree.load_state_dict(HardObliqueTree(5, 1, 1, leaves=leaves).state_dict())


@pytest.mark.parametrize("features", [[], [5], [-1], [0.5], [True], "ab", 2])
def test_bad_features(features):
    with pytest.raises(ValueError, match="split_features"):
        HardObliqueTree(5, split_features=features)
    with pytest.raises(ValueError, match="leaf_features"):
        HardObliqueTree(5, leaf_features=features or [0])
