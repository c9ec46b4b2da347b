"""The backward passes that are written by hand give autograd's first and second derivatives."""

import copy

import pytest
import torch
from oracle import random_layer


def derivatives(tree, x, mask):
    inputs = [x, *tree.parameters()]
    loss = tree(x, mask).sin().sum()
    first = torch.autograd.grad(loss, inputs, retain_graph=True)
    penalty = sum(grad.square().sum() for grad in torch.autograd.grad(loss, inputs, create_graph=True))
    return loss, first, torch.autograd.grad(penalty, inputs), tree.state_dict()


@pytest.mark.parametrize("n_counted", [0, 7, 8, 15])
def test_masked_statistics_and_unit_splits(n_counted, monkeypatch):
    tree = random_layer(5, 3, backend="dense").double()
    twin, mask = copy.deepcopy(tree), torch.arange(20) < n_counted
    x = (3 * torch.randn(20, 5, dtype=torch.float64) + 1).requires_grad_()
    by_hand = derivatives(tree, x, mask)
    for module in ("router", "batch"):
        monkeypatch.setattr(f"raddt_layer.layer.{module}.is_ordinary", lambda *tensors: False)
    torch.testing.assert_close(by_hand, derivatives(twin, x, mask))


def test_a_huge_row_that_does_not_count_keeps_its_gradient():
    tree, x = random_layer(5, 1, 3, leaves="linear", backend="dense"), torch.randn(40, 5)
    x[0] = 1e22
    (grad,) = torch.autograd.grad(tree(x.requires_grad_()).sum(), x)
    assert grad.isfinite().all()
