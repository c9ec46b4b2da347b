"""Every public module and tool gives on a device what it gives on the CPU."""

import copy
import io
from functools import partial

import numpy as np
import pytest
import stand_in
import torch
from mpc_cases import distilled
from numpy.testing import assert_allclose
from torch import nn
from torch.nn.functional import l1_loss
from torch.utils.checkpoint import checkpoint

from raddt_layer import (
    AlphaScheduler,
    HardObliqueTree,
    TreeExperts,
    TreeFeedForward,
    TreeRouter,
    adjust_margins,
    agreement,
    fit_tree,
    parameter_groups,
    refit_leaves,
    sparsify,
)

WIDTH = 6
MODULES = {
    "regressor": partial(HardObliqueTree, WIDTH, 2),
    "linear classifier": partial(HardObliqueTree, WIDTH, 3, leaves="linear", task="classification"),
    "shared leaves": partial(HardObliqueTree, WIDTH, 3, depth=2, leaves="shared", task="classification"),
    "frontier": partial(HardObliqueTree, WIDTH, 2, leaves="linear", backend="frontier"),
    "deep": partial(HardObliqueTree, WIDTH, 3, depth=8, task="classification", alpha=50.0),
    "wide": partial(HardObliqueTree, 40, 3, depth=2, task="classification"),
    "raw": partial(HardObliqueTree, WIDTH, depth=2, normalize=False),
    "one leaf": partial(HardObliqueTree, WIDTH, depth=0),
    "router": partial(TreeRouter, WIDTH, 3),
    "experts": lambda device=None: TreeExperts(
        WIDTH, [nn.Linear(WIDTH, 2, device=device) for _ in "ab"], device=device
    ),
    "feed-forward": partial(TreeFeedForward, WIDTH, 4, 2),
}


def assert_close(on_device, on_cpu):
    torch.testing.assert_close(on_device, on_cpu, check_device=False, rtol=2e-3, atol=2e-4, equal_nan=True)


def outputs_of(module, x, **options):
    outputs = module(x, **options)
    return outputs[1] if isinstance(outputs, tuple) else outputs


def rows_for(module):
    return torch.randn(40, getattr(module, "in_features", WIDTH))


def test_the_stand_in_keeps_the_rules_of_a_gpu():
    there = torch.ones(3).to(stand_in.DEVICE)
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(3)
    with pytest.raises(RuntimeError, match="same device"):
        torch._foreach_add_([there], torch.tensor(1.0), alpha=1)
    with pytest.raises(TypeError):
        there.numpy()
    with stand_in.without_float64(), pytest.raises(TypeError, match="float64"):
        there.double()
    with stand_in.watched() as activity:
        assert (there * 2).sum().item() == 6
    assert (activity.operators["mul"], activity.waits.total()) == (1, 1)


@pytest.mark.parametrize("name", MODULES)
def test_a_module_trains_and_predicts_as_on_the_cpu(name, device):
    on_cpu = MODULES[name]()
    moved = copy.deepcopy(on_cpu).to(device)
    x, mask = rows_for(on_cpu), torch.arange(40) < 30
    results = []
    for module, place in ((moved, device), (on_cpu, "cpu")):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        scheduler = AlphaScheduler(module, 2)
        for options in ({}, {"mask": mask.to(place)}):
            rows = x.to(place, copy=True).requires_grad_()
            optimizer.zero_grad()
            checkpoint(outputs_of, module, rows, use_reentrant=False, **options).square().mean().backward()
            optimizer.step()
            scheduler.step()
        spoiled = x.index_fill(0, torch.tensor([3]), torch.nan).to(place)
        soft = outputs_of(module, spoiled)
        results.append([soft, outputs_of(module.eval(), spoiled), module.state_dict()])
    assert_close(*results)


@pytest.mark.parametrize("name", MODULES)
def test_a_module_is_built_and_loaded_on_the_device(name, device):
    built = MODULES[name](device=device)
    x = rows_for(built).to(device)
    outputs_of(built, x)
    file = io.BytesIO()
    torch.save({key: tensor.cpu() for key, tensor in built.state_dict().items()}, file)
    file.seek(0)
    loaded = MODULES[name](device="meta").to_empty(device=device)
    loaded.load_state_dict(torch.load(file, map_location=device))
    assert {tensor.device for tensor in loaded.state_dict().values()} == {device}
    assert_close(outputs_of(loaded.eval(), x), outputs_of(built.eval(), x))


def tools(tree, x, y):
    """What each tool gives, or leaves behind. The rows are tensors where the tree is, or arrays."""
    rows, targets = (torch.as_tensor(part).to(tree.leaf_bias.device) for part in (x, y))
    rows = rows.float()
    targets = targets if tree.task == "classification" else targets.float()
    yield tree.expected_loss(rows, targets, weights=rows[:, 0].abs())
    yield [tree.violations(rows), tree.routing_weights(rows), tree.leaf_index(rows), tree.leaf_outputs(rows)]
    tree.update_statistics(rows + 1, keep_tree=True)
    yield tree.soft_outputs(rows)
    yield list(agreement(tree, x))
    torch.optim.AdamW(parameter_groups(tree)).step()
    refit_leaves(tree, x, y)
    adjust_margins(tree, x)
    yield tree.eval()(rows)
    sparsify(tree, 2, 2, x=x)
    yield [tree(rows), tree.train()(rows)]
    frozen = tree.freeze(x)
    yield torch.tensor(frozen.predict(rows))
    yield HardObliqueTree.from_frozen(frozen, x=x).to(rows.device).eval()(rows)


@pytest.mark.parametrize(
    ("name", "as_arrays"), [("regressor", False), ("linear classifier", True), ("shared leaves", False)]
)
def test_the_tools_do_what_they_do_on_the_cpu(name, as_arrays, device):
    on_cpu = MODULES[name]()
    moved = copy.deepcopy(on_cpu).to(device)
    x = torch.randn(100, WIDTH)
    y = x[:, :3].argmax(dim=1) if on_cpu.task == "classification" else x[:, :2].abs()
    given = (x.numpy(), y.numpy()) if as_arrays else (x.to(device), y.to(device))
    for there, here in zip(tools(moved, *given), tools(on_cpu, x, y), strict=True):
        assert_close(there, here)


def test_trained_modules_become_trees_on_the_device(device, monkeypatch):
    monkeypatch.setattr("raddt_layer.layer.tools.hierarchy._STEPS", 2)
    x = torch.randn(100, WIDTH).to(device)
    first, second = (nn.Linear(WIDTH, WIDTH).to(device) for _ in "ab")
    tree = HardObliqueTree.from_linear(first, x, max_leaf_nodes=8)
    assert np.isfinite(agreement(tree, x, np.full((100, WIDTH), 1 / WIDTH)).loss)
    assert_close(HardObliqueTree.from_linear(first, x, "shared").eval()(x), first(x).log_softmax(dim=1))
    block = TreeFeedForward.from_dense(first, nn.ReLU(), second, x, hidden=WIDTH, depth=1)
    assert_close(block.eval()(x), second(first(x).relu()))


def test_a_loss_of_the_user_runs_on_the_device(device):
    tree = HardObliqueTree(WIDTH, depth=1, device=device)
    x, y = torch.randn(61, WIDTH).to(device), np.random.default_rng(0).exponential(size=61)
    loss = partial(l1_loss, reduction="none")
    assert tree.expected_loss(x, x[:, 0], loss=loss).device == device
    refit_leaves(tree, x, y, loss=loss)
    leaf = tree.leaf_index(x).numpy(force=True)
    medians = [np.median(y[leaf == index]) for index in (0, 1)]
    assert_allclose(tree.leaf_bias.numpy(force=True)[:, 0], medians, atol=0.1)


def test_float64_rows_and_a_router_are_sparsified_on_the_device(device):
    router = TreeRouter(WIDTH, 2, device=device)
    x = np.random.default_rng(0).normal(size=(100, WIDTH))
    sparsify(router, 2, x=x)
    assert router.split_mask.device == device
    assert (router.split_weight != 0).sum(dim=1).tolist() == [2, 2, 2]


def test_fit_tree_takes_its_gradients_on_the_device(device):
    x = np.random.default_rng(0).normal(size=(300, 3))
    y = (x[:, 0] > x[:, 1]).astype(float)
    with stand_in.watched() as activity:
        tree = fit_tree(torch.tensor(x, dtype=torch.float32).to(device), y, depth=1, effort=0.02, device=device).tree
    assert np.mean(abs(tree.predict(x)[:, 0] - y) < 0.5) > 0.95
    assert activity.operators or device != stand_in.DEVICE


def test_a_controller_is_tuned_on_the_device(device):
    controller = distilled("soft").controller
    x = torch.rand(20, 2) - 0.5
    law = controller.trainable().to(device)
    u = law.eval()(x.to(device))
    assert_close(u, controller(x))
    u.square().sum().backward()
    torch.optim.SGD(law.parameters(), lr=0.01).step()
    assert law.freeze()(x).square().sum() < controller(x).square().sum()
