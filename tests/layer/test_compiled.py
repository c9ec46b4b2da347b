"""The soft tree under `torch.compile`, where it is an operator."""

import copy

import pytest
import torch
from oracle import random_layer
from torch.testing import assert_close

from raddt_layer.layer.backends import operators
from raddt_layer.layer.batch import Batch
from raddt_layer.layer.leaves import Leaves
from raddt_layer.layer.router import Router


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def step(tree, x):
    target = x[:, : tree.out_features].detach().softmax(dim=1)
    return tree(x).cos().sum() + tree.expected_loss(x, target)


def test_opcheck():
    tree = random_layer(5, 3, shape=((0, 1), 2), leaves="linear", task="classification")
    batch = Batch(torch.randn(20, 5, requires_grad=True), None)
    arguments = operators._arguments(batch, Router.of(tree), Leaves.of(tree))
    operator = torch.ops.raddt_layer.soft_tree.default
    torch.library.opcheck(operator, (*arguments, None, None, None, None, False))
    torch.library.opcheck(operator, (*arguments, torch.rand(20, 3), torch.rand(20), None, None, True))


@pytest.mark.parametrize(
    ("leaves", "task", "logits", "dtype"),
    [
        ("constant", "classification", 1, torch.float32),
        ("linear", "regression", 1, torch.float32),
        ("constant", "classification", 100, torch.float64),
    ],
)
def test_a_compiled_step_is_the_eager_one(leaves, task, logits, dtype):
    """Also where the kernel hands over to the reference. α changes before the backward pass, and nothing recompiles."""
    eager = random_layer(5, 3, 4, leaves=leaves, task=task, alpha=20, dtype=dtype)
    eager.leaf_bias.data *= logits
    twin, x = copy.deepcopy(eager), torch.randn(50, 5, dtype=dtype, requires_grad=True)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for stance, next_alpha in ("default", 3), ("fail_on_recompile", 7):
        results = []
        for tree, function in (eager, step), (twin, compiled):
            with torch.compiler.set_stance(stance):
                loss = function(tree, x)
            tree.alpha = next_alpha
            results.append([loss, torch.autograd.grad(loss, [x, *tree.parameters()]), tree.state_dict()])
        assert_close(*results, rtol=1e-3, atol=1e-3)


def test_eval_compiles_and_exports_with_its_calibration():
    tree, x = random_layer(task="classification"), torch.randn(32, 5)
    tree(x)
    assert_close(torch.compile(tree.eval(), fullgraph=True, backend="eager")(x), tree(x))
    program = torch.export.export(tree, (x[:4],), dynamic_shapes=({0: torch.export.Dim("rows")},))
    assert_close(program.module()(x), tree(x))


def test_a_second_derivative_is_refused_and_not_zero():
    tree, x = random_layer(5, 1, 2), torch.randn(9, 5)
    loss = torch.compile(tree.expected_loss, fullgraph=True, backend="eager")(x, x[:, 0])
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, tree.leaf_bias, create_graph=True)


def test_a_compiled_graph_holds_nothing_of_rows_by_leaves():
    tree, x, sizes = random_layer(5, 1, 10), torch.randn(300, 5), []

    def note_sizes(graph, _inputs):
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        sizes.extend(value.numel() for value in values if isinstance(value, torch.Tensor))
        return graph

    torch.compile(step, fullgraph=True, backend=note_sizes)(tree, x).backward()
    assert max(sizes) <= tree.split_weight.numel()


def test_an_export_and_a_transform_take_the_plain_formulas():
    tree, x = random_layer(5, 2, 2, normalize=False), torch.randn(9, 5)
    for strict in (False, True):
        assert "raddt_layer" not in {
            getattr(node.target, "namespace", None)
            for node in torch.export.export(tree, (x,), strict=strict).graph.nodes
        }
    slopes = torch.func.vmap(torch.func.grad(lambda row: tree(row).sum()))
    assert_close(torch.compile(slopes, fullgraph=True, backend="aot_eager")(x), slopes(x))
