"""The grouped product and the paths for wide leaves, against a literal loop over the rows."""

import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from raddt_layer import HardObliqueTree
from raddt_layer.layer.grouped import Groups

N_LEAVES = 5
LEAVES = {
    "mixed": [4, 0, 2, 4, 4, 0, 4, 2, 4, 4, 4, 4, 0],
    "every leaf": [3, 1, 0, 2, 4],
    "one leaf": [3] * 17,
    "one row": [1],
    "no rows": [],
}
each_batch = pytest.mark.parametrize("leaves", LEAVES.values(), ids=LEAVES)


def batch(leaves, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = [(len(leaves), 3), (N_LEAVES, 2, 3), (N_LEAVES, 2)]
    tensors = [torch.randn(shape, generator=generator, dtype=dtype, requires_grad=True) for shape in shapes]
    return torch.tensor(leaves, dtype=torch.int64), *tensors


def literal(leaf, x, weight, bias):
    nothing = x[:0] @ weight[0].T + bias[0]
    return torch.cat([nothing, *((weight[t] @ row + bias[t])[None] for t, row in zip(leaf, x, strict=True))])


def by_linear(leaf, x, weight, bias):
    groups = Groups(leaf, N_LEAVES)
    return groups.unsort(groups.linear(groups.sort(x), weight, bias))


def by_split(leaf, x, weight, bias):
    (groups,) = Groups.to_split(leaf.unsqueeze(1), N_LEAVES)
    parts = groups.split(x, keeps_empty=True)
    return groups.unsort(torch.cat([nn.functional.linear(part, weight[t], bias[t]) for t, part in parts.items()]))


each_product = pytest.mark.parametrize("product", [by_linear, by_split])


def assert_same_with_gradients(actual, expected, inputs):
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual.sin().sum(), inputs), torch.autograd.grad(expected.sin().sum(), inputs))


@each_product
@each_batch
def test_values_and_gradients_are_those_of_a_loop(product, leaves):
    leaf, *inputs = batch(leaves)
    assert_same_with_gradients(product(leaf, *inputs), literal(leaf, *inputs), inputs)


def test_second_batched_and_forward_derivatives():
    leaf, *inputs = batch(LEAVES["mixed"], torch.float64)

    def product(*inputs):
        return by_linear(leaf, *inputs)

    assert torch.autograd.gradcheck(product, inputs, check_batched_grad=True, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(product, inputs, fast_mode=True)


def test_autocast_acts_as_on_a_linear_layer():
    leaf, *inputs = batch(LEAVES["mixed"])
    with torch.autocast("cpu", torch.bfloat16):
        outputs = by_linear(leaf, *inputs)
        expected = by_split(leaf, *inputs)
    assert outputs.dtype == torch.bfloat16
    assert_same_with_gradients(outputs, expected, inputs)


@each_product
def test_it_compiles_to_one_graph(product):
    compiled = torch.compile(product, fullgraph=True, backend="aot_eager", dynamic=True)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):  # torch 2.6 does not infer it from fullgraph
        for name in ("mixed", "one leaf"):
            leaf, *inputs = batch(LEAVES[name])
            assert_same_with_gradients(compiled(leaf, *inputs), literal(leaf, *inputs), inputs)


class Product(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.product = product
        self.weight, self.bias = map(nn.Parameter, batch([])[2:])

    def forward(self, leaf, x):
        return self.product(leaf, x, self.weight, self.bias)


def exported(kind, model, example, path):
    rows = {0: torch.export.Dim("rows")}
    if kind == "export":
        return torch.export.export(model, example, dynamic_shapes=(rows, rows)).module()
    if kind == "trace":
        return torch.jit.trace(model, example)
    axes = {"leaf": {0: "rows"}, "x": {0: "rows"}}  # the other exporter starts from `torch.export`
    torch.onnx.export(model, example, path, input_names=["leaf", "x"], dynamo=False, dynamic_axes=axes)
    session = onnxruntime.InferenceSession(path)
    return lambda leaf, x: torch.from_numpy(session.run(None, {"leaf": leaf.numpy(), "x": x.numpy()})[0])


@pytest.mark.filterwarnings("ignore")  # the exporters' own
@each_product
@pytest.mark.parametrize("kind", ["export", "trace", "traced onnx"])
def test_an_export_keeps_neither_the_batch_size_nor_the_counts(kind, product, tmp_path):
    model = Product(product).eval()
    leaf, x, *_ = batch([1, 1, 0])
    run = exported(kind, model, (leaf, x.detach()), tmp_path / "product.onnx")
    for leaves in LEAVES.values():
        leaf, x, *_ = batch(leaves)
        assert_close(run(leaf, x.detach()), literal(leaf, x, model.weight, model.bias))


def wide_layer(width, depth=2, **options):
    torch.manual_seed(0)
    tree = HardObliqueTree(width, 70, depth, leaves="linear", **options)
    x = 3 * torch.randn(101, width) + 1
    tree.update_statistics(x)
    nn.init.normal_(tree.split_weight)
    nn.init.normal_(tree.leaf_weight, std=0.1)
    return tree.eval(), x


@pytest.mark.parametrize("width", [48, 50], ids=["whole vectors", "any width"])
def test_wide_leaves_in_eval_are_those_of_a_loop_and_of_freeze(width):
    tree, x = wide_layer(width)
    leaf = tree.leaf_index(x)
    assert leaf.tolist() == tree.freeze().leaf_index(x.numpy()).tolist()
    assert leaf.tolist() == [int(tree.leaf_index(row)) for row in x]
    mean, scale = tree.input_statistics()
    inputs = [x.requires_grad_(), tree.leaf_weight, tree.leaf_bias]

    def derivatives(outputs):
        first = torch.autograd.grad(outputs.sin().sum(), inputs, retain_graph=True)
        (slope,) = torch.autograd.grad(outputs.sin().sum(), x, create_graph=True)
        return outputs, first, torch.autograd.grad(slope.square().mean(), inputs)

    expected = literal(leaf, (x - mean) / scale, tree.leaf_weight, tree.leaf_bias)
    assert_close(derivatives(tree(x)), derivatives(expected), atol=1e-4, rtol=1e-4)
    assert_close(torch.vmap(tree)(x[:5]), expected[:5])

    spoilt = x.detach().clone()
    spoilt[3, 0] = torch.inf
    expected = expected.detach().index_fill(0, torch.tensor(3), torch.nan)
    assert_close(tree(spoilt), expected, equal_nan=True)
    with torch.no_grad():  # the kernels then take the leaves too: one for many rows, and one for few
        assert_close([tree(spoilt), tree(spoilt[:5])], [expected, expected[:5]], equal_nan=True, atol=1e-5, rtol=1e-5)


def largest_allocation(function):
    """In float32 numbers."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    return max(event.self_cpu_memory_usage for event in profile.events()) / 4


@pytest.mark.parametrize("mode", ["eval", "train", "traced"])
@pytest.mark.filterwarnings("ignore")  # the tracer's own
def test_no_tensor_holds_a_matrix_for_each_row(mode):
    tree, x = wide_layer(256, task="classification")
    run = torch.jit.trace(tree, x[:3]) if mode == "traced" else tree.train(mode == "train")
    assert largest_allocation(lambda: run(x).sum().backward()) < len(x) * tree.leaf_weight[0].numel() / 10


def test_many_classes_in_constant_leaves_blend_by_one_matrix_product():
    torch.manual_seed(0)
    tree = HardObliqueTree(6, 128, depth=7, task="classification", alpha=2)
    x = torch.randn(40, 6)
    y = torch.randint(128, (40,))

    def step():
        outputs = tree(x)
        loss = nn.functional.nll_loss(outputs, y) + tree.expected_loss(x, y)
        return outputs, loss, torch.autograd.grad(loss, list(tree.parameters()))

    assert largest_allocation(step) < len(x) * tree.leaf_bias.numel() / 10
    actual = step()

    tree.standardizer.reset_parameters()
    tree.update_statistics(x)  # the stored statistics are then the batch's
    shares = tree.routing_weights(x).unsqueeze(-1)
    log_probabilities = tree.leaf_outputs(x)
    outputs = (shares * log_probabilities.exp()).sum(dim=1).log()
    loss = nn.functional.nll_loss(outputs + (shares * log_probabilities).sum(dim=1), y)
    assert_close(actual, (outputs, loss, torch.autograd.grad(loss, list(tree.parameters()))), atol=1e-4, rtol=1e-4)
