"""The grouped product and the paths for wide leaves, against a literal loop over the rows."""

import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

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
    groups = Groups(leaf, N_LEAVES)
    parts = groups.split(groups.sort(x))
    return groups.unsort(torch.cat([nn.functional.linear(part, weight[t], bias[t]) for t, part in enumerate(parts)]))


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
    axes = {"dynamic_axes": {"leaf": {0: "rows"}, "x": {0: "rows"}}}
    dynamic = {"dynamic_shapes": (rows, rows)} if kind == "onnx" else axes
    torch.onnx.export(model, example, path, input_names=["leaf", "x"], dynamo=kind == "onnx", **dynamic)
    session = onnxruntime.InferenceSession(path)
    return lambda leaf, x: torch.from_numpy(session.run(None, {"leaf": leaf.numpy(), "x": x.numpy()})[0])


@pytest.mark.filterwarnings("ignore")  # the exporters' own
@each_product
@pytest.mark.parametrize("kind", ["export", "trace", "onnx", "traced onnx"])
def test_an_export_keeps_neither_the_batch_size_nor_the_counts(kind, product, tmp_path):
    model = Product(product).eval()
    leaf, x, *_ = batch([1, 1, 0])
    run = exported(kind, model, (leaf, x.detach()), tmp_path / "product.onnx")
    for leaves in LEAVES.values():
        leaf, x, *_ = batch(leaves)
        assert_close(run(leaf, x.detach()), literal(leaf, x, model.weight, model.bias))
