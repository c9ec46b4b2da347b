"""The kernel's own scaling and its `eval()` on few rows, against the reference in float64."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import VARIANTS, random_layer
from torch.testing import assert_close

LOOSE = {"atol": 2e-4, "rtol": 2e-4}


def exact_twin(tree):
    twin = copy.deepcopy(tree).double()
    twin.backend = "dense"
    return twin


def with_gradients(value, x, tree, **options):
    probe = torch.cos(torch.arange(value.numel(), dtype=value.dtype)).reshape(value.shape)
    return [value, *torch.autograd.grad(value, [x, *tree.parameters()], probe, materialize_grads=True, **options)]


@pytest.mark.parametrize(("leaves", "task"), VARIANTS)
@given(
    seed=st.integers(0, 999),
    depth=st.sampled_from([0, 1, 3, 9]),
    n_rows=st.integers(1, 70),
    n_features=st.integers(2, 19),
    normalize=st.sampled_from([True, "manual"]),
    create_graph=st.booleans(),
)
def test_scaled_batches(leaves, task, seed, depth, n_rows, n_features, normalize, create_graph):
    torch.manual_seed(seed)
    tree = random_layer(n_features, 3, depth, leaves=leaves, task=task, normalize=normalize, alpha=2)
    tree.update_statistics(3 * torch.randn(50, n_features) + 5)
    tree.split_weight.data[1:2] = 0
    exact = exact_twin(tree)
    x, y = 2 * torch.randn(n_features, n_rows).T + 6, torch.rand(n_rows, 3).softmax(dim=1)

    def run(layer, x):
        x = x.clone().requires_grad_()
        blend = with_gradients(layer(x), x, layer, create_graph=create_graph)
        return blend + with_gradients(layer.expected_loss(x, y.to(x.dtype)), x, layer, create_graph=create_graph)

    assert_close(run(tree, x), run(exact, x.double()), check_dtype=False, **LOOSE)
    assert_close(tree.state_dict(), exact.state_dict(), check_dtype=False, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("leaves", "task"), VARIANTS)
def test_soft_outputs_use_the_stored_statistics_in_either_mode(leaves, task, dtype, training):
    tree, x = random_layer(leaves=leaves, task=task, dtype=dtype), torch.randn(2, 9, 5, dtype=dtype)
    tree(3 * x + 1)
    manual = exact_twin(tree)
    manual.normalize = "manual"
    assert_close(tree.train(training).soft_outputs(x), manual(x.double()), check_dtype=False, **LOOSE)
    assert_close(tree.state_dict(), manual.state_dict(), check_dtype=False, atol=0, rtol=0)


@pytest.mark.parametrize("frozen", ["split_weight", "split_threshold"])
def test_second_derivatives_with_a_frozen_parameter(frozen):
    tree, x = random_layer(task="classification", alpha=1), torch.randn(12, 5)
    getattr(tree, frozen).requires_grad_(False)

    def run(layer, x):
        inputs = [x.requires_grad_(), *(p for p in layer.parameters() if p.requires_grad)]
        first = torch.autograd.grad(layer(x)[:, 0].sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(grad.sin().sum() for grad in first), inputs)

    assert_close(run(tree, x.clone()), run(exact_twin(tree), x.double()), check_dtype=False, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("leaves", ["constant", "linear"])
def test_a_small_classifier_is_exact_for_classes_whose_probability_underflows(leaves):
    tree, x = random_layer(leaves=leaves, task="classification", alpha=30), torch.randn(20, 5, requires_grad=True)
    tree.leaf_bias.data[:, 0] -= 500
    tree.leaf_bias.data[::2, 1] -= 200
    exact, exact_x = exact_twin(tree), x.detach().double().requires_grad_()
    found, expected = with_gradients(tree(x), x, tree), with_gradients(exact(exact_x), exact_x, exact)
    assert_close(found, expected, check_dtype=False, atol=3e-3, rtol=1e-3)


def test_a_constant_column_and_a_far_mean_lose_no_precision():
    tree, x = random_layer(alpha=2), torch.randn(40, 5) + 1e4
    x[:, 0] = 12345.678
    assert_close(tree(x), exact_twin(tree)(x.double()).float(), **LOOSE)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(("leaves", "task"), VARIANTS)
def test_eval_on_one_row_is_as_in_a_batch(leaves, task, normalize):
    tree, x = random_layer(leaves=leaves, task=task, normalize=normalize), 3 * torch.randn(40, 5) + 1
    tree(x)
    x[7, 2] = torch.inf
    one_by_one = torch.cat([tree.eval()(row) for row in x.split(1)])
    assert_close(one_by_one, tree(x), atol=1e-6, rtol=1e-6, equal_nan=True)
    with torch.no_grad():
        assert_close(torch.cat([tree(rows) for rows in x.split(3)]), one_by_one, atol=2e-6, rtol=1e-6, equal_nan=True)
    gradients = (torch.autograd.grad(out[:5, 0].sum(), tree.leaf_bias) for out in (one_by_one[:5], tree(x)))
    assert_close(*gradients)


@pytest.mark.parametrize("move", ["share_memory", "double", "assign"])
def test_the_statistics_are_written_to_buffers_that_have_moved(move):
    tree, x = random_layer(), torch.randn(9, 5)
    tree(x)
    exact = exact_twin(tree)
    if move == "assign":
        tree.load_state_dict(copy.deepcopy(tree.state_dict()), assign=True)
    else:
        getattr(tree, move)().float()
    assert_close(tree(x[:3] + 2), exact(x[:3].double() + 2), check_dtype=False, **LOOSE)
    assert_close(tree.state_dict(), exact.state_dict(), check_dtype=False, atol=1e-5, rtol=1e-5)


def test_the_short_paths_follow_every_change_of_the_parameters():
    tree, other, x = random_layer(normalize="manual"), random_layer(normalize="manual"), torch.randn(9, 5)
    other.update_statistics(2 * x + 1)
    for training in (True, False):
        changed = copy.deepcopy(tree).train(training)
        changed(x)
        changed.double().float().load_state_dict(other.state_dict())
        assert torch.equal(changed(x), other.train(training)(x))
