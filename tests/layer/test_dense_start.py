import pickle
from copy import deepcopy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from raddt_layer import TreeFeedForward

from_dense = TreeFeedForward.from_dense


def new_dense(activation=None, neurons=12, bias=True):
    return nn.Sequential(nn.Linear(4, neurons, bias), activation or nn.ReLU(), nn.Linear(neurons, 4, bias))


@pytest.mark.parametrize("activation", [nn.ReLU(inplace=True), nn.PReLU(), nn.Sequential(nn.SiLU(), nn.Dropout())])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_leaves_with_all_neurons_are_the_dense_block(activation, dtype):
    dense = new_dense(deepcopy(activation), bias=dtype != torch.float64).to(dtype)
    block = from_dense(*dense, torch.randn(4, 50, 4), hidden=12, depth=2)
    assert block.training
    assert dense[1].training
    x = torch.randn(30, 4, dtype=dtype)
    block(x).sum().backward()
    assert all(parameter.grad is None for parameter in dense.parameters())
    assert_close(block.eval()(x), dense.eval()(x), rtol=0, atol=0.02 if dtype == torch.bfloat16 else 1e-3)


def test_a_block_that_was_made_in_inference_mode_trains():
    dense = new_dense()
    with torch.inference_mode():
        block = from_dense(*dense, torch.randn(100, 4), hidden=4, depth=1)
    block(torch.randn(30, 4)).sum().backward()
    assert block.hidden_weight.grad.any()


def test_the_splits_find_the_rows_that_share_neurons():
    """Half of the neurons fire where x0 > 0 and the others where x0 < 0, though the rows spread most along x1 = x2."""
    dense = new_dense()
    with torch.no_grad():
        dense[0].weight.mul_(0.3)[:, 0] = torch.tensor([2.0, -2.0]).repeat(6)
        dense[0].bias.zero_()
    x = torch.randn(600, 4)
    x[:, 0] = torch.tensor([1.0, -1.0]).repeat(300) * (1 + torch.rand(600))
    x[:, 2] = x[:, 1]
    tree, one = (from_dense(*dense.eval(), x, hidden=6, depth=depth) for depth in (1, 0))
    assert_close(tree(x), dense(x), rtol=0, atol=1e-3)
    assert (one(x) - dense(x)).abs().max() > 0.03


def test_kept_neurons_and_the_bias_take_over_from_the_dropped_ones():
    """Four neurons come twice, and four are constant."""
    dense, x = new_dense(nn.Tanh()), 3 * torch.randn(4000, 4)
    with torch.no_grad():
        dense[0].weight.copy_(torch.cat([torch.eye(4), torch.eye(4), torch.zeros(4, 4)]))
        dense[0].bias.copy_(torch.tensor([0.0] * 8 + [2.0] * 4))
        dense[2].weight.copy_(torch.cat([torch.diag(torch.tensor([1, 1.2, 1.4, 1.6]))] * 3, dim=1))
    assert_close(from_dense(*dense, x, hidden=4, depth=0)(x), dense(x), rtol=0, atol=0.01)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(1, 9), st.integers(1, 12), st.integers(0, 3))
def test_repeated_rows_give_a_block_no_worse_than_a_constant(n_different, hidden, depth):
    dense, x = new_dense(), torch.randn(n_different, 4).repeat(128, 1)
    block = from_dense(*dense.eval(), x, hidden=hidden, depth=depth)
    assert all(tensor.isfinite().all() for tensor in block.state_dict().values())
    assert (block(x) - dense(x)).square().mean() <= dense(x).var(dim=0).mean() + 1e-8


def test_the_conv1d_of_gpt2_is_read_transposed():
    from transformers.pytorch_utils import Conv1D

    dense, x = nn.Sequential(Conv1D(4, 4), nn.GELU(), Conv1D(4, 4)), 50 * torch.randn(100, 4)
    assert_close(from_dense(*dense, x, hidden=4, depth=1)(x), dense(x), rtol=0, atol=1e-4)


def test_the_activation_is_stored_and_exported():
    x = torch.randn(100, 4)
    block = from_dense(*new_dense(nn.PReLU(init=-0.7)).eval(), x, hidden=5, depth=2)
    loaded = TreeFeedForward(4, 5, 2, activation=nn.PReLU()).eval()
    loaded.load_state_dict(block.state_dict())
    for copy in loaded, pickle.loads(pickle.dumps(block)), torch.export.export(block, (x,)).module():
        assert_close(copy(x), block(x))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"first": nn.Conv1d(4, 12, 1)}, TypeError, "first must be an nn.Linear or a Conv1D, got Conv1d"),
        ({"second": nn.Linear(12, 5)}, ValueError, "12 outputs of first back to its 4 inputs, got .* 12 to 5"),
        ({"activation": torch.relu}, TypeError, "activation must be a module"),
        ({"activation": None}, TypeError, "activation must be a module"),
        ({"activation": nn.PReLU(12)}, ValueError, "each neuron alone"),
        ({"activation": nn.Softmax(-1)}, ValueError, "each neuron alone"),
        ({"x": torch.zeros(100, 5)}, ValueError, r"x must have shape \(..., 4\)"),
        ({"x": torch.zeros(63, 4)}, ValueError, "16 rows for each of the 4 leaves, got 63"),
        ({"x": torch.full((100, 4), torch.nan)}, ValueError, "x .*finite"),
        ({"hidden": 13}, ValueError, "hidden, for a block of 12 neurons"),
    ],
)
def test_bad_input_is_named(change, error, message):
    arguments = dict(zip(["first", "activation", "second"], new_dense(), strict=True))
    with pytest.raises(error, match=message):
        from_dense(**arguments | {"x": torch.randn(100, 4), "hidden": 3, "depth": 2} | change)
