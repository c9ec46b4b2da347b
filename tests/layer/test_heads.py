"""Shared leaves, ignored labels, and the way between a layer and the estimators' trees."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from oracle import frozen_trees, random_layer, rows_for
from torch.nn import functional as F
from torch.testing import assert_close

from raddt_layer import (
    AlphaScheduler,
    FrozenTree,
    HardObliqueTree,
    TreeRouter,
    fit_tree,
    parameter_groups,
    refit_leaves,
)


def test_shared_leaves_start_as_one_linear_map():
    tree, x = HardObliqueTree(5, 3, leaves="shared", task="classification", normalize=False), torch.randn(40, 5)
    frozen = tree.freeze()
    expected = F.linear(x, *(torch.tensor(part[0]).float() for part in (frozen.leaf_weight, frozen.leaf_bias)))
    expected = expected.log_softmax(dim=1)
    assert_close(tree(x), expected, atol=1e-5, rtol=1e-5)
    assert_close(tree.eval()(x), expected)


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_shared_leaves_are_linear_ones(task):
    tree, x = random_layer(leaves="shared", task=task, normalize=False), torch.randn(40, 5, requires_grad=True)
    twin = HardObliqueTree.from_frozen(tree.freeze())
    assert twin.leaves == "linear"
    for layer in (tree, twin):
        layer(x).square().sum().backward()
    assert_close(tree(x), twin(x))
    assert_close(tree.shared_weight.grad, tree.leaf_weight.grad.sum(dim=0))
    assert_close(tree.split_weight.grad, twin.split_weight.grad)
    assert_close(tree.eval()(x), twin.eval()(x))


@pytest.mark.parametrize("options", [{}, {"loss": torch.nn.NLLLoss(reduction="none")}, {"ignore_index": 7}])
def test_ignored_labels_count_for_nothing(options):
    tree, x, y = random_layer(task="classification"), torch.randn(4, 10, 5), torch.randint(3, (4, 10))
    y[:, 6:], x[:, 6:] = options.get("ignore_index", -100), 1e4
    weights = torch.rand(4, 10)
    assert_close(tree.expected_loss(x, y, **options), tree.expected_loss(x[:, :6], y[:, :6]))
    assert_close(tree.expected_loss(x, y, weights, **options), tree.expected_loss(x[:, :6], y[:, :6], weights[:, :6]))


def test_freezing_on_rows_keeps_the_leaves_that_they_reach():
    tree, x = random_layer(depth=6).eval(), torch.randn(3, 10, 5)
    frozen, (_, counts) = tree.freeze(x), tree.leaf_index(x).unique(return_counts=True)
    assert frozen.leaf_share.tolist() == pytest.approx((counts / 30).tolist())
    assert_close(torch.tensor(frozen.predict(x)).float(), tree(x))


@given(frozen_trees())
def test_a_layer_takes_a_tree_with_a_clip_and_bounds(frozen):
    frozen = frozen.replace(output_map=None)
    x = 2 * torch.tensor(rows_for(frozen))
    for sample in (None, x + 1):
        tree = HardObliqueTree.from_frozen(frozen, 1e9, torch.float64, x=sample)
        options = {"leaves": tree.leaves, "normalize": tree.normalize, "dtype": torch.float64}
        loaded = HardObliqueTree(tree.in_features, tree.out_features, tree.depth, **options)
        loaded.load_state_dict(tree.state_dict())
        assert_close(loaded.eval()(x), torch.tensor(frozen.predict(x)))
        assert np.allclose(tree.freeze().predict(x), frozen.predict(x))


def test_bounds_hold_in_training_too():
    frozen = FrozenTree.from_arrays(
        [[1.0]], [0.0], [[0.0], [1.0]], [[[1.0]], [[1.0]]], leaf_bounds=[[[-1], [0]], [[0], [2]]]
    )
    tree, x = HardObliqueTree.from_frozen(frozen, alpha=100), torch.tensor([[-5.0], [-0.5], [5.0]])
    assert_close(tree(x), torch.tensor([[-1.0], [-0.5], [2.0]]))
    assert_close(tree.expected_loss(x, torch.zeros(3)), torch.tensor(5.25 / 3))


def test_a_fitted_tree_is_fine_tuned_past_its_bounds():
    x = torch.randn(300, 2)
    y = x[:, :1].abs()
    frozen = fit_tree(x, y, depth=1, leaves="linear", regularize=True, effort=0.1, seed=0).tree
    assert frozen.leaf_bounds is not None
    tree = HardObliqueTree.from_frozen(frozen, x=x)
    optimizer = torch.optim.Adam(tree.parameters(), lr=0.05)
    for _ in range(200):
        optimizer.zero_grad()
        tree.expected_loss(x, y + 3).backward()
        optimizer.step()
    assert F.mse_loss(tree.eval()(x), y + 3) < 0.1


def test_refitting_ignores_the_same_label():
    tree, x, y = random_layer(task="classification", normalize=False), torch.randn(60, 5), torch.randint(3, (60,))
    twin = copy.deepcopy(tree)
    refit_leaves(tree, x, y.where(torch.arange(60) < 40, -100))
    refit_leaves(twin, x[:40], y[:40])
    assert_close(tree.leaf_bias, twin.leaf_bias)


@pytest.mark.parametrize(("n_outputs", "depth"), [(2, 3), (8, 5), (64, 5), (32, 7)])
def test_leaves_start_at_full_rank(n_outputs, depth):
    singular_values = torch.linalg.svdvals(HardObliqueTree(16, n_outputs, depth).leaf_bias.detach())
    assert singular_values[-1] > 0.05 * singular_values[0]


@pytest.fixture(scope="module")
def wide_head():
    """Trained on few noisy rows, which it can learn by heart; with fresh rows and their labels."""
    torch.manual_seed(0)
    y = torch.arange(2600) % 6
    x = torch.randn(2600, 200) + 0.17 * torch.randn(6, 200)[y]
    tree = HardObliqueTree(200, 6, 5, task="classification")
    optimizer, scheduler = torch.optim.AdamW(parameter_groups(tree)), AlphaScheduler(tree, 150)
    for _ in range(150):
        batch = torch.randint(600, (128,))
        optimizer.zero_grad()
        F.cross_entropy(tree(x[batch]), y[batch]).backward()
        optimizer.step()
        scheduler.step()
    return tree.eval(), x[600:], y[600:]


def test_a_wide_head_is_about_as_sure_as_it_is_right(wide_head):
    tree, x, y = wide_head
    probability, predicted = tree(x).exp().max(dim=1)
    accuracy = (predicted == y).float().mean()
    assert accuracy > 0.5
    assert abs(probability.mean() - accuracy) < 0.15
    assert_close(torch.tensor(tree.freeze().predict(x)).float(), tree(x))
    assert_close(tree.leaf_outputs(x)[torch.arange(len(x)), tree.leaf_index(x)], tree(x))


def test_a_state_without_calibration_predicts_by_its_leaves_alone(wide_head):
    tree, x, _ = copy.deepcopy(wide_head)
    tree.load_state_dict({key: value for key, value in tree.state_dict().items() if key != "leaf_calibration"})
    assert torch.equal(tree(x), tree.leaf_bias.log_softmax(dim=1)[tree.leaf_index(x)])


def test_a_routers_alpha_follows_only_a_range_that_is_given():
    router = TreeRouter(4, 2)
    model, before = torch.nn.ModuleList([router, HardObliqueTree(4)]), router.alpha
    AlphaScheduler(model, 1).step()
    assert (router.alpha, model[1].alpha) == (before, 30)
    AlphaScheduler(model, 1, end=7).step()
    assert router.alpha == 7
