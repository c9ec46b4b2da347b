"""Ways of training that once gave a wrong tree in silence."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from raddt_layer import AlphaScheduler, HardObliqueTree, TreeFeedForward, refit_leaves, sparsify
from raddt_layer.layer.state import calls

MODULES = {
    "regressor": lambda: HardObliqueTree(40, 3, leaves="linear"),
    "wide classifier": lambda: HardObliqueTree(40, 3, task="classification"),
    "block": lambda: TreeFeedForward(40, 4, depth=2),
}


def train(tree, loss, steps=150):
    optimizer = torch.optim.Adam(tree.parameters(), lr=0.05)
    scheduler = AlphaScheduler(tree, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        scheduler.step()
    return tree.eval()


@pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)
def test_a_frozen_tree_keeps_its_state_and_still_passes_gradients(make):
    module = make()
    module(torch.randn(64, 40))
    before = copy.deepcopy(module.requires_grad_(False).state_dict())
    x = (torch.randn(64, 40) + 3).requires_grad_()
    outputs = module(x)
    outputs[:, 0].sum().backward()
    assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert x.grad.any()
    assert_close(module(x[:10]), outputs[:10])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("kind", "n_rows"), [("regressor", 3), ("regressor", 20), ("block", 3)])
def test_many_checkpointed_calls_give_the_plain_gradients_and_state(kind, reentrant, n_rows):
    plain = MODULES[kind]()
    checkpointed = copy.deepcopy(plain)
    steps = (torch.randn(70, n_rows, 40) + torch.linspace(0, 3, 70)[:, None, None]).requires_grad_()
    sum(plain(x).square().mean() for x in steps).backward()
    sum(checkpoint(checkpointed, x, use_reentrant=reentrant).square().mean() for x in steps).backward()
    assert_close(checkpointed.state_dict(), plain.state_dict())
    assert_close(
        [p.grad for p in checkpointed.parameters()], [p.grad for p in plain.parameters()], atol=1e-4, rtol=1e-4
    )


def test_a_checkpointed_call_that_is_forgotten_is_refused(monkeypatch):
    monkeypatch.setattr(calls, "_MAX_CALLS", 70)
    tree = HardObliqueTree(2)
    total = sum(checkpoint(tree, x, use_reentrant=False).sum() for x in torch.randn(71, 4, 2))
    with pytest.raises(RuntimeError, match="last 70 calls"):
        total.backward()


@pytest.mark.parametrize("backend", ["auto", "dense"])
@pytest.mark.parametrize("scales", [(1e-5, 1), (1e-9, 1e6), (1e-12, 1e-12)])
def test_the_units_of_a_feature_do_not_matter(scales, backend):
    x = torch.randn(100, 2)
    tree = HardObliqueTree(2, backend=backend)
    twin = copy.deepcopy(tree)
    assert_close(twin(x * torch.tensor(scales)), tree(x), atol=1e-3, rtol=0)
    assert torch.equal(twin.leaf_index(x * torch.tensor(scales)), tree.leaf_index(x))


@pytest.mark.parametrize("backend", ["auto", "dense"])
def test_a_constant_or_dead_feature_is_not_amplified(backend):
    tree = HardObliqueTree(3, backend=backend)
    x = torch.randn(1000, 3)
    x[:, 0] = 0.1
    tree(x)
    x[:, 1] = 0
    for _ in range(60):
        tree(x)
    assert tree.input_statistics()[1].min() > 1e-3


def test_a_deep_regressor_starts_finite_and_in_order():
    tree = HardObliqueTree(1, depth=21)
    assert tree.split_threshold.isfinite().all()
    assert (tree.leaf_bias.diff(dim=0) >= 0).all()
    assert tree.leaf_bias.isfinite().all()


@pytest.mark.parametrize("use_buffers", [False, True])
def test_a_weight_average_follows_a_tree_through_sparsify(use_buffers):
    x = torch.randn(100, 6)
    tree = HardObliqueTree(6, leaves="linear", depth=2, normalize=False)
    average = AveragedModel(tree, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=use_buffers)
    average.update_parameters(tree)
    sparsify(tree, 2, 2, x=x)
    for _ in range(40):
        average.update_parameters(tree)
    assert_close(average.eval()(x), tree.eval()(x))


def pinball(outputs, y):
    return torch.maximum(0.9 * (y - outputs), 0.1 * (outputs - y))


OTHER_LOSSES = {
    "logits": (
        partial(F.binary_cross_entropy_with_logits, reduction="none"),
        lambda z: (3 * z - 2).sigmoid().bernoulli(),
    ),
    "logarithms": (partial(F.poisson_nll_loss, reduction="none"), lambda z: torch.poisson(z.clamp(-1, 1).exp())),
    "quantiles": (pinball, lambda z: z + 0.5 * torch.randn_like(z)),
}


@pytest.mark.parametrize("leaves", ["constant", "linear"])
@pytest.mark.parametrize("meaning", OTHER_LOSSES)
def test_a_refit_takes_the_loss_and_refuses_to_go_without(meaning, leaves):
    loss, draw = OTHER_LOSSES[meaning]
    x = torch.randn(1000, 2)
    y = draw(x[:, :1])
    trained = HardObliqueTree(2, depth=2, leaves=leaves)
    tree = copy.deepcopy(trained).eval()
    tree.load_state_dict(train(trained, lambda: loss(trained(x), y).mean()).state_dict())
    with pytest.raises(ValueError, match=meaning):
        refit_leaves(tree, x, y)
    assert torch.equal(tree(x), trained(x))
    refit_leaves(tree, x, y, loss=loss)
    assert loss(tree(x), y).mean() < loss(trained(x), y).mean()


@pytest.mark.parametrize("steps", [1, 10, 150])
@pytest.mark.parametrize("meaning", OTHER_LOSSES)
def test_a_tree_trained_by_squared_error_is_refitted(meaning, steps):
    x = torch.randn(1000, 2)
    y = OTHER_LOSSES[meaning][1](x[:, :1])
    tree = HardObliqueTree(2, depth=2)
    train(tree, lambda: F.mse_loss(tree(x), y), steps)
    refit_leaves(tree, x, y)
    assert_close(tree(x).mean(), y.mean())


@pytest.mark.parametrize("leaves", ["constant", "linear", "shared"])
def test_a_refit_by_squared_error_as_a_loss_is_the_usual_one(leaves):
    x, weight = torch.randn(400, 3), torch.rand(400)
    y = x[:, :2].sin()
    tree = HardObliqueTree(3, 2, depth=1, leaves=leaves).eval()
    twin = copy.deepcopy(tree)
    refit_leaves(tree, x, y, weight)
    refit_leaves(twin, x, y, weight, loss=nn.MSELoss(reduction="none"))
    assert_close(twin(x), tree(x), atol=2e-3, rtol=0)


@pytest.mark.filterwarnings("error")
def test_a_refit_of_wide_leaves_on_few_rows_warns():
    tree, x = HardObliqueTree(40, leaves="shared", depth=1), torch.randn(60, 40)
    with pytest.warns(UserWarning, match="60 rows for 80 slopes") as caught:
        refit_leaves(tree, x, x[:, 0])
    assert caught[0].filename == __file__
    refit_leaves(tree, x, x[:, 0], shrinkage=10)


@pytest.mark.parametrize("leaves", ["constant", "linear"])
def test_means_are_not_taken_for_quantiles_beside_a_shrunk_fit(leaves):
    tree, x = HardObliqueTree(1, leaves=leaves).eval(), torch.randn(200, 1)
    refit_leaves(tree, x, x.square())
    exact = F.mse_loss(tree(x), x.square())
    refit_leaves(tree, x, x.square(), shrinkage=50)
    assert F.mse_loss(tree(x), x.square()) > 1.2 * exact
