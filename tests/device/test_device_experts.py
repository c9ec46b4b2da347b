"""What the experts and their router ask of a device: how often they wait for it, and how many operators they launch."""

import copy

import pytest
import stand_in
import torch
from torch import nn
from torch.testing import assert_close

from raddt_layer import TreeExperts, TreeFeedForward, TreeRouter

WIDTH = 6
MODULES = {
    "router": lambda depth: TreeRouter(WIDTH, depth),
    "feed-forward": lambda depth: TreeFeedForward(WIDTH, 4, depth),
    "experts": lambda depth: TreeExperts(WIDTH, [nn.Identity() for _ in range(2**depth)]),  # they launch nothing
}
WAITS = {"router": 0, "feed-forward": 0, "experts": 1}
each_mode = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])


def outputs_of(module, x, **options):
    outputs = module(x, **options)
    return outputs[1] if isinstance(outputs, tuple) else outputs


def activity_of(name, depth, training):
    module = MODULES[name](depth).to(stand_in.DEVICE).train(training)
    x = torch.randn(600, WIDTH).to(stand_in.DEVICE).requires_grad_(training)
    mask = (torch.arange(600) < 500).to(stand_in.DEVICE)
    with stand_in.watched() as activity, torch.set_grad_enabled(training):
        outputs = outputs_of(module, x, mask=mask)
        if training:
            outputs.sum().backward()
    return activity


@each_mode
@pytest.mark.parametrize("name", MODULES)
def test_waits_and_operators_do_not_grow_with_the_leaves(name, training):
    few, many = (activity_of(name, depth, training) for depth in (2, 8))
    assert few.waits.total() == many.waits.total() == WAITS[name]
    assert many.operators.total() <= few.operators.total()


@each_mode
def test_a_deep_router_never_waits(training):
    assert not activity_of("router", 11, training).waits


@pytest.mark.parametrize("k", [2, 5, 16])
def test_the_router_finds_the_leaves_that_it_finds_on_the_cpu(k, device):
    router = TreeRouter(WIDTH, 4).eval()
    x = torch.randn(30, WIDTH)
    assert_close(copy.deepcopy(router).to(device)(x.to(device), k=k), router(x, k=k), check_device=False)


def test_ties_and_values_that_are_not_finite_go_where_they_go_on_the_cpu(device):
    router = TreeRouter(WIDTH, 3).eval()
    router.split_weight.data[2] = torch.nan  # only the rows that go right at the root meet it
    x = torch.randn(40, WIDTH)
    x[0], x[1, 0], x[2, 0] = 0, torch.inf, torch.nan
    expected = router.leaf_index(x)
    assert expected[:3].tolist() == [0, -1, -1]
    with torch.autocast(device.type, torch.float16):
        assert router.to(device).leaf_index(x.to(device)).tolist() == expected.tolist()


@pytest.mark.parametrize("n_rows", [0, 1, 15, 16, 100])
@pytest.mark.parametrize("shift", [0, 100], ids=["even", "lopsided"])
def test_blocks_give_the_outputs_and_gradients_of_the_cpu(n_rows, shift, device):
    on_cpu = TreeFeedForward(WIDTH, 4, depth=3)
    x = torch.randn(n_rows, WIDTH) + shift
    results = []
    for block, place in ((copy.deepcopy(on_cpu).to(device), device), (on_cpu, "cpu")):
        rows = x.to(place, copy=True).requires_grad_()
        outputs = block(rows)
        results.append([outputs, torch.autograd.grad(outputs.sum(), [rows, *block.parameters()])])
    assert_close(*results, check_device=False, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("n_rows", [1, 2000])
def test_memory_stays_near_rows_plus_leaves_when_one_leaf_has_all_rows(n_rows):
    width, n_leaves = 32, 16
    block = TreeFeedForward(width, width, depth=4).to(stand_in.DEVICE).eval()
    x = torch.ones(n_rows, width).to(stand_in.DEVICE)
    sizes = []

    def note(tensor):
        sizes.append(tensor.numel())

    with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        block(x.requires_grad_())
    assert max(sizes) <= 2.1 * n_rows * width + min(n_rows, 2 * n_leaves) * width * width
