"""Parameter groups and the agreement check."""

import math

import pytest
import torch
from torch import nn

from raddt_layer import FrozenTree, HardObliqueTree, agreement, parameter_groups


def test_agreement_of_a_stump():
    tree = HardObliqueTree.from_frozen(FrozenTree.from_arrays([[1.0]], [0.0], [[-1.0], [1.0]]), alpha=math.log(3))
    assert agreement(tree, torch.tensor([[-1.0], [1.0]])) == pytest.approx((0.75, 0.0, 2, 0.25), abs=1e-6)  # soft: ±0.5
    tree.alpha = 1000
    assert agreement(tree, torch.tensor([[1.0], [2.0]])) == pytest.approx((1, 1, 1, 0), abs=1e-6)


def test_agreement_changes_nothing():
    tree = HardObliqueTree(5, 3, task="classification")
    before = {key: value.clone() for key, value in tree.state_dict().items()}
    assert 0.5 < agreement(tree, 3 + torch.randn(4, 25, 5)).outputs <= 1
    torch.testing.assert_close(tree.state_dict(), before)


def test_a_wide_head_learns_at_a_fine_tuning_rate():
    labels = torch.arange(600) % 6
    x = torch.randn(600, 384) + 0.3 * torch.randn(6, 384)[labels]
    model = nn.Sequential(nn.LayerNorm(384), HardObliqueTree(384, 6, 4, task="classification"))
    groups = parameter_groups(model)
    assert sorted(id(p) for group in groups for p in group["params"]) == sorted(map(id, model.parameters()))
    optimizer = torch.optim.AdamW(groups, lr=2e-5)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.nll_loss(model(x), labels).backward()
        optimizer.step()
    assert (model.eval()(x).argmax(dim=1) == labels).float().mean() > 0.95


def test_too_few_leaves_for_the_classes_warn():
    with pytest.warns(UserWarning, match="cannot predict all 12 classes: use a depth above 4"):
        HardObliqueTree(4, 12, task="classification")
