from functools import partial

import pytest
import torch
from hypothesis import given
from oracle import VARIANTS, frozen_trees, random_layer, rows_for
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from raddt_layer import AlphaScheduler, FrozenTree, HardObliqueTree, OutputMap


@pytest.fixture(
    params=[
        (*variant, normalize)
        for variant in [*VARIANTS, ("shared", "classification")]
        for normalize in (True, False, "manual")
    ],
    ids=str,
)
def tree(request):
    leaves, task, normalize = request.param
    layer = random_layer(leaves=leaves, task=task, normalize=normalize)
    if normalize:
        layer.update_statistics(2 * torch.randn(100, 5) + 1)
    return layer


@pytest.mark.parametrize("shape", [(), (1,), (0,), (2, 0), (3, 4)])
@pytest.mark.parametrize("training", [True, False])
def test_any_leading_axes(tree, shape, training):
    x = torch.randn(*shape, 5)
    out = tree.train(training)(x)
    assert out.shape == (*shape, 3)
    assert out.isfinite().all()
    out.sum().backward()
    assert tree.leaf_index(x).shape == shape
    assert tree.violations(x).shape == tree.routing_weights(x).shape == (*shape, 8)
    assert tree.leaf_outputs(x).shape == (*shape, 8, 3)
    assert tree.expected_loss(x, torch.rand(*shape, 3)).isnan() == (0 in shape)


@pytest.mark.parametrize("backend", ["auto", "dense"])
def test_eval_is_one_leaf_and_freeze_agrees(tree, backend):
    x, tree.backend = torch.randn(500, 5), backend
    leaf, frozen = tree.eval().leaf_index(x), tree.freeze()
    assert torch.equal(leaf, tree.violations(x).argmin(dim=1))
    assert_close(tree(x), tree.leaf_outputs(x)[torch.arange(500), leaf])
    assert frozen.leaf_index(x).tolist() == leaf.tolist()
    assert_close(torch.tensor(frozen.predict(x)).float(), tree(x))


def test_eval_gradients_reach_the_chosen_leaf_and_the_input():
    tree, x = random_layer(leaves="linear", normalize=False).eval(), torch.randn(5, requires_grad=True)
    tree(x).sum().backward()
    assert tree.leaf_bias.grad.any(dim=1).nonzero().flatten().tolist() == [tree.leaf_index(x)]
    assert_close(x.grad, tree.leaf_weight[tree.leaf_index(x)].sum(dim=0))
    assert tree.split_weight.grad is None


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("training", [True, False])
def test_a_bad_row_gives_nan_and_harms_nothing_else(tree, bad, training):
    x, state = torch.randn(20, 5), {name: value.clone() for name, value in tree.state_dict().items()}
    expected = tree.train(training)(x[1:])
    after = {name: value.clone() for name, value in tree.state_dict().items()}
    tree.load_state_dict(state)
    x[0, 2] = bad
    out = tree(x)
    assert out[0].isnan().all()
    assert_close(out[1:], expected, atol=1e-4, rtol=1e-4)
    assert_close(tree.state_dict(), after)
    out[1:].sum().backward()
    assert all(p.grad is None or p.grad.isfinite().all() for p in tree.parameters())
    assert tree.leaf_index(x)[0] == -1
    assert tree.routing_weights(x)[0].isnan().all()
    assert tree.expected_loss(x, torch.rand(20, 3)).isnan()
    assert tree.expected_loss(x, torch.rand(20, 3), torch.arange(20)).isfinite()


def test_statistics_move_only_when_they_should():
    x = 3 * torch.randn(2000, 5) + 7
    batch, manual = HardObliqueTree(5), HardObliqueTree(5, normalize="manual")
    for method in (batch.violations, batch.routing_weights, batch.leaf_outputs, batch.leaf_index, manual):
        method(x)
    batch.eval()(x)
    batch.train()(x * 1e25)
    assert batch.standardizer.rows_seen == manual.standardizer.rows_seen == 0
    batch(torch.cat([x, torch.zeros(500, 5)]), mask=torch.arange(2500) < 2000)
    for part in x.split(7):
        manual.update_statistics(part)
    for layer in (batch, manual):
        assert_close(layer.standardizer.running_mean, x.mean(dim=0))
        assert_close(layer.standardizer.running_var, x.var(dim=0, correction=0), atol=1e-4, rtol=1e-4)


def test_huge_padding_harms_no_gradient(tree):
    x, mask = torch.randn(20, 5), torch.arange(20) > 0
    x[0] = torch.finfo().min
    (tree.expected_loss(x, torch.rand(20, 3), mask) + (tree(x, mask) * mask[:, None]).sum()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in tree.parameters())


def test_tiny_batches_keep_their_signal():
    tree = random_layer()
    tree(torch.randn(1000, 5))
    x = torch.randn(10, 5)
    assert torch.cat([tree(row[None]) for row in x]).std(dim=0).mean() > 0.1


def test_custom_loss_and_probability_targets():
    tree, x, y = random_layer(normalize=False), torch.randn(4, 6, 5), torch.randn(4, 6, 3)
    assert_close(tree.expected_loss(x, y, loss=partial(F.mse_loss, reduction="none")), tree.expected_loss(x, y))
    tree, y = random_layer(task="classification", normalize=False), torch.randint(3, (4, 6))
    assert_close(tree.expected_loss(x, y, loss=partial(F.nll_loss, reduction="none")), tree.expected_loss(x, y))
    assert_close(tree.expected_loss(x, F.one_hot(y, 3).float()), tree.expected_loss(x, y))


@given(frozen_trees(plain=True))
def test_from_frozen_predicts_the_same(frozen):
    x, state = torch.tensor(rows_for(frozen)), torch.get_rng_state()
    for sample in (None, 3 * x + 1):
        tree = HardObliqueTree.from_frozen(frozen, dtype=torch.float64, x=sample).eval()
        assert_close(tree(x), torch.tensor(frozen.predict(x)))
    assert torch.equal(state, torch.get_rng_state())


def test_from_frozen_keeps_the_arrays_of_a_complete_tree():
    tree = random_layer(leaves="linear", task="classification", normalize=False, alpha=3)
    assert_close(HardObliqueTree.from_frozen(tree.freeze(), alpha=3).state_dict(), tree.state_dict(), atol=0, rtol=0)


def test_it_does_not_collapse_behind_an_encoder():
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x, head = x.float(), HardObliqueTree(16, 10, 5, task="classification")
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16), head)
    optimizer, scheduler = torch.optim.Adam(model.parameters(), 3e-3), AlphaScheduler(model, 400)
    for _ in range(400):
        batch = 2 * torch.randint(len(x) // 2, (128,))
        optimizer.zero_grad()
        F.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
        scheduler.step()
    assert (model.eval()(x[1::2]).argmax(dim=1) == y[1::2]).float().mean() > 0.93


STUMP = FrozenTree.from_arrays([[1.0]], [0.0], [[0.0], [1.0]])
X = torch.zeros(4, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: HardObliqueTree(0), "in_features must be an integer from 1"),
        (lambda: HardObliqueTree(3, depth=2.0), "depth must be an integer"),
        (lambda: HardObliqueTree(3, depth=10**9), "depth must be at most 24"),
        (lambda: HardObliqueTree(10**6, depth=24), "GiB of memory"),
        (
            lambda: HardObliqueTree(3, leaves="lineal"),
            "leaves must be one of 'constant', 'linear', 'shared', got 'lineal'",
        ),
        (lambda: HardObliqueTree(3, normalize=1), "normalize must be one of"),
        (lambda: HardObliqueTree(3, backend="fast"), "backend must be one of"),
        (lambda: HardObliqueTree(3, task="classification"), "binary_cross_entropy_with_logits"),
        (lambda: HardObliqueTree(3, alpha=0), "alpha must be a positive"),
        (lambda: setattr(HardObliqueTree(3), "alpha", torch.nan), "alpha must be a positive"),
        (lambda: HardObliqueTree(2)(X), r"x must have shape \(..., 2\).*\(4, 3\)"),
        (lambda: HardObliqueTree(3)(X, mask=torch.ones(3)), "mask must be a tensor of shape"),
        (lambda: HardObliqueTree(3, 2).expected_loss(X, torch.zeros(4)), r"y must have shape \(4, 2\)"),
        (lambda: HardObliqueTree(3, 2, task="classification").expected_loss(X, torch.arange(4)), "0 to 1, got 2"),
        (lambda: HardObliqueTree(3).expected_loss(X, X[:, 0], -torch.ones(4)), "weights must be finite and not neg"),
        (lambda: HardObliqueTree(3).expected_loss(X, X[:, 0], loss=F.l1_loss), "reduction='none'"),
        (lambda: HardObliqueTree(3, 3, task="classification").expected_loss(X, X - 1), "class probabilities"),
        (lambda: HardObliqueTree(3, normalize=False).update_statistics(X), "needs normalize"),
        (lambda: HardObliqueTree.from_frozen(STUMP.replace(output_map=OutputMap("sigmoid"))), "output_map"),
        (lambda: HardObliqueTree.from_frozen(STUMP.replace(split_threshold=[1e300])), "split_threshold overflows"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("backend", ["auto", "dense"])
def test_a_row_that_is_not_finite_leaves_the_other_rows_gradients_of_the_expected_loss(backend):
    tree = HardObliqueTree(4, backend=backend)
    x = torch.randn(40, 4)
    y = torch.randn(40, 1)
    expected = torch.autograd.grad(tree.expected_loss(x[1:], y[1:]) * 39 / 40, tree.parameters())
    x[0, 0] = torch.nan
    loss = tree.expected_loss(x, y)
    assert loss.isnan()
    torch.testing.assert_close(torch.autograd.grad(loss, tree.parameters()), expected, atol=1e-4, rtol=1e-3)
