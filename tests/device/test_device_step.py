"""A step of `HardObliqueTree` on a device never waits, launches few operators, and hides no bad value."""

import copy
from functools import partial

import pytest
import stand_in
import torch
from torch.testing import assert_close

from raddt_layer import AlphaScheduler, HardObliqueTree, sparsify
from raddt_layer.layer.backends import reference

WIDTH, ROWS = 6, 40
TASKS = ["regression", "classification"]
METHODS = ["forward", "expected_loss"]
# By the docstring of `torch.use_deterministic_algorithms`, these have no deterministic form on CUDA, or not always.
NONDETERMINISTIC = {"bincount", "cumsum", "histc", "median", "nll_loss2d_forward", "put_", "scatter_reduce"}


def example(task, device, depth=2, **options):
    tree = HardObliqueTree(WIDTH, 2, depth, task=task, **options).to(device)
    y = torch.randint(2, (ROWS,)) if task == "classification" else torch.randn(ROWS, 2)
    return tree, torch.randn(ROWS, WIDTH).to(device).requires_grad_(), y.to(device)


def step(tree, method, x, y, *weights):
    """The result and its gradients. The result stands in for the gradient from above, which then costs no operator."""
    result = tree(x, *weights) if method == "forward" else tree.expected_loss(x, y, *weights)
    inputs = [tensor for tensor in (x, *tree.parameters()) if tensor.requires_grad]
    return result.detach(), *torch.autograd.grad(result, inputs, result.detach())


def activity_of(function, *arguments):
    with stand_in.watched() as activity:
        function(*arguments)
    return activity


@pytest.mark.parametrize("depth", [1, 8])
@pytest.mark.parametrize(
    ("task", "method", "most"),
    [
        ("regression", "forward", [91, 80]),
        ("regression", "expected_loss", [106, 95]),
        ("classification", "forward", [140, 129]),
        ("classification", "expected_loss", [116, 105]),
    ],
)
def test_a_step_has_few_operators_and_never_waits(task, method, most, depth):
    tree, x, y = example(task, stand_in.DEVICE, depth)
    for rows, limit in zip((x, x.detach()), most, strict=True):
        activity = activity_of(step, tree, method, rows, y)
        assert not activity.waits
        assert activity.operators.total() <= limit
        assert not NONDETERMINISTIC & activity.operators.keys()


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    "options", [{}, {"leaves": "linear", "normalize": False}, {"leaves": "shared", "depth": None, "shape": (0, (1, 0))}]
)
def test_no_option_makes_a_step_or_a_prediction_wait(task, options, monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK_CELLS", 100)
    tree, x, y = example(task, stand_in.DEVICE, **options)
    sparsify(tree, 2, max_leaf_nodes=3, x=x)
    weights = torch.arange(ROWS).to(x.device)
    for method in METHODS:
        assert not activity_of(step, tree, method, x, y, weights).waits
    assert not activity_of(AlphaScheduler(tree, 2).step).waits
    assert not activity_of(tree.eval(), x).waits


def test_wide_linear_leaves_predict_without_waiting():
    tree = HardObliqueTree(64, 64, depth=2, leaves="linear").to(stand_in.DEVICE).eval()
    assert not activity_of(tree, torch.randn(300, 64).to(stand_in.DEVICE)).waits


def test_a_deep_tree_waits_only_for_more_than_a_chunk_of_rows(monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK_CELLS", ROWS * 2**9)
    tree, x, _ = example("regression", stand_in.DEVICE, depth=9, alpha=200.0)
    assert not activity_of(tree, x).waits
    assert activity_of(tree, x.repeat(2, 1)).waits["nonzero"]  # the frontier


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("n_counted", [0, 3, 30])
def test_rows_that_do_not_count_are_left_out_as_on_the_cpu(task, n_counted, device):
    on_cpu, x, y = example(task, "cpu")
    moved, mask = copy.deepcopy(on_cpu).to(device), torch.arange(ROWS) < n_counted
    x.detach()[-1], x.detach()[-2, 0] = torch.finfo().min, torch.nan
    there = step(moved, "expected_loss", x.to(device), y.to(device), mask.to(device))
    here = step(on_cpu, "expected_loss", x, y, mask)
    assert_close([there, moved.state_dict()], [here, on_cpu.state_dict()], check_device=False, rtol=2e-3, atol=2e-4)


def test_bad_values_give_nan_and_an_additive_mask_is_understood(device):
    if device.type == "cpu":
        pytest.skip("the CPU raises")
    tree, x, y = example("classification", device)
    first, ones = (torch.arange(ROWS) == 0).to(device), x.new_ones(ROWS)
    assert tree.expected_loss(x, y.masked_fill(first, -100), ones).isfinite()
    for index in (-1, 2):
        assert tree.expected_loss(x, y.masked_fill(first, index)).isnan()
    for weight in (-0.5, torch.inf, torch.nan):
        assert tree.expected_loss(x, y, ones.masked_fill(first, weight)).isnan()
    assert tree.expected_loss(x, x[:, :2].detach()).isnan()
    assert_close(tree(x, -1e9 * first), tree(x, ~first))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("name", ["split_weight", "split_threshold", "leaf_bias"])
def test_a_parameter_that_is_not_finite_spoils_every_output(task, name, device):
    tree, x, y = example(task, device)
    getattr(tree, name).detach().view(-1)[-1] = torch.inf
    for method in METHODS:
        assert step(tree, method, x, y)[0].isnan().all()


@pytest.mark.parametrize("task", TASKS)
def test_the_same_seed_gives_the_same_tree(task, device, request):
    request.addfinalizer(partial(torch.use_deterministic_algorithms, False))
    torch.use_deterministic_algorithms(True)

    def trained():
        torch.manual_seed(0)
        tree, x, y = example(task, device)
        for method in METHODS[::-1]:
            for parameter, grad in zip(tree.parameters(), step(tree, method, x, y)[2:], strict=True):
                parameter.detach().sub_(grad, alpha=0.01)
        return tree.state_dict()

    assert_close(trained(), trained(), rtol=0, atol=0)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("method", METHODS)
def test_a_cuda_graph_holds_a_step_and_follows_alpha(task, method, device):
    if device.type != "cuda":
        pytest.skip("needs CUDA")
    tree, x, y = example(task, device, depth=8)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(tree, method, x, y)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(tree, method, x, y)
    tree.alpha = 2 * tree.alpha
    x.detach().normal_()
    eager = copy.deepcopy(tree)
    graph.replay()
    assert_close([captured, tree.state_dict()], [step(eager, method, x, y), eager.state_dict()], rtol=2e-3, atol=2e-4)
