import copy
import io
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from oracle import VARIANTS, random_layer
from torch.autograd import forward_ad
from torch.testing import assert_close

from raddt_layer import HardObliqueTree
from raddt_layer.kernels import jit

LOOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(params=VARIANTS, ids=str)
def tree(request):
    return random_layer(leaves=request.param[0], task=request.param[1], normalize="manual", alpha=2)


def dense(tree):
    twin = copy.deepcopy(tree)
    twin.backend = "dense"
    return twin


@pytest.mark.parametrize("training", [True, False])
def test_torch_func(tree, training):
    x = torch.randn(6, 5)
    assert_close(torch.func.vmap(tree.train(training))(x), tree(x), **LOOSE)
    assert_close(torch.func.vmap(tree.leaf_index)(x), tree.leaf_index(x))
    jacobian = torch.func.vmap(torch.func.jacrev(tree))(x)
    for vectorize in (False, True):
        assert_close(jacobian[0], torch.autograd.functional.jacobian(tree, x[0], vectorize=vectorize), **LOOSE)


def test_torch_func_explains_that_it_cannot_update_statistics():
    with pytest.raises(RuntimeError, match="use eval"):
        torch.func.vmap(HardObliqueTree(5))(torch.randn(3, 5))


def test_forward_mode(tree):
    x, direction = torch.randn(2, 6, 5)
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(tree(forward_ad.make_dual(x, direction))).tangent
    assert_close(found, torch.func.jvp(tree, (x,), (direction,))[1], **LOOSE)


@pytest.mark.parametrize("use_loss", [False, True])
def test_double_backward(tree, use_loss):
    x, y = torch.randn(6, 5, requires_grad=True), torch.rand(6, 3).softmax(dim=1)

    def penalty_gradient(tree):
        value = tree.expected_loss(x, y) if use_loss else tree(x).square().mean()
        (slope,) = torch.autograd.grad(value, x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(tree.parameters()))

    assert_close(penalty_gradient(tree), penalty_gradient(dense(tree)), **LOOSE)


@pytest.mark.parametrize(("leaves", "task"), VARIANTS[1:3])
def test_compile_does_not_recompile_when_alpha_changes(leaves, task):
    torch.compiler.reset()
    tree, x, y = random_layer(leaves=leaves, task=task), torch.randn(32, 5), torch.rand(32, 3).softmax(dim=1)
    eager = copy.deepcopy(tree)
    step = torch.compile(lambda: tree(x).mean() + tree.expected_loss(x, y), fullgraph=True, backend="aot_eager")
    for index, alpha in enumerate([1, 4, 16]):
        tree.alpha = eager.alpha = alpha
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            step().backward()
        (eager(x).mean() + eager.expected_loss(x, y)).backward()
    assert_close(tree.split_weight.grad, eager.split_weight.grad, **LOOSE)
    assert_close(tree.state_dict(), eager.state_dict())
    assert_close(torch.compile(tree.eval(), fullgraph=True, backend="aot_eager")(x), eager.eval()(x))


def test_export_with_any_batch_size(tree):
    program = torch.export.export(tree.eval(), (torch.randn(4, 5),), dynamic_shapes=({0: torch.export.Dim("rows")},))
    x = torch.randn(33, 5)
    assert_close(program.module()(x), tree(x))


@pytest.mark.parametrize("training", [True, False])
def test_autocast_changes_nothing(tree, training):
    x = torch.randn(500, 5).bfloat16()
    for layer in (tree.train(training), dense(tree)):
        with torch.autocast("cpu", torch.bfloat16):
            out = layer(x)
        assert torch.equal(out, layer(x.float()))


def test_half_precision_keeps_alpha_and_the_statistics():
    tree, x = random_layer(alpha=6.3), torch.randn(100, 5) + 1000.123
    tree(x)
    mean = tree.standardizer.running_mean.clone()
    tree.bfloat16()
    assert torch.equal(tree.standardizer.running_mean, mean)
    assert tree.eval()(x).dtype == torch.bfloat16
    assert tree.freeze().leaf_index(x).tolist() == tree.leaf_index(x).tolist()
    assert tree.double().float().alpha == 6.3
    assert tree.standardizer.running_mean.dtype == torch.float32


def test_copies_and_saved_state(tree):
    x, file = torch.randn(50, 5), io.BytesIO()
    tree.update_statistics(3 * x)
    tree.alpha = 7.7
    torch.save(tree, file)
    assert b"raddt_layer." not in file.getvalue()
    with torch.device("meta"):
        loaded = HardObliqueTree(5, 3, leaves=tree.leaves, task=tree.task, normalize="manual")
    loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(tree.state_dict())), assign=True)
    for twin in (copy.deepcopy(tree), torch.load(io.BytesIO(file.getvalue()), weights_only=False), loaded):
        assert twin.alpha == 7.7
        assert torch.equal(twin(x), tree(x))


def test_meta_device():
    tree = HardObliqueTree(5, 3, device="meta", alpha=2)
    assert "depth=3" in repr(tree)
    assert tree(torch.empty(9, 5, device="meta")).shape == tree.eval()(torch.empty(9, 5, device="meta")).shape == (9, 3)
    tree.to_empty(device="cpu")
    torch.manual_seed(1)
    tree.reset_parameters()
    torch.manual_seed(1)
    assert_close(tree.state_dict(), HardObliqueTree(5, 3, alpha=2).state_dict())


def test_non_contiguous_inputs_and_gradients(tree):
    x, grad = torch.randn(5, 40).T[::2].requires_grad_(), torch.randn(3, 20).T
    tree.split_weight.data = tree.split_weight.data.T.contiguous().T
    assert_close(*(torch.autograd.grad(layer(x), x, grad) for layer in (tree, dense(tree))), **LOOSE)
    assert_close(tree.leaf_index(x), dense(tree).leaf_index(x))


def test_changing_alpha_before_backward_is_safe(tree):
    x = torch.randn(9, 5, requires_grad=True)
    for layer in (dense(tree), tree):
        expected, out = torch.autograd.grad(layer(x)[:, 0].sum(), x), layer(x)
        layer.alpha = 50
        assert_close(torch.autograd.grad(out[:, 0].sum(), x), expected)


def test_concurrent_calls():
    tree, batches = random_layer(depth=8, normalize=False), torch.randn(8, 500, 5)
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(tree, batches)), [tree(x) for x in batches])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_thread_pool_survives_a_fork(monkeypatch):
    monkeypatch.setattr(jit, "_MIN_WORK_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    frozen, x = random_layer().freeze(), torch.randn(100, 5).numpy()
    expected = frozen.predict(x)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert (pool.apply_async(frozen.predict, (x,)).get(timeout=60) == expected).all()


def test_no_global_effects():
    code = """
import sys, random, numpy, torch
def state():
    generators = torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist(), random.getstate()
    return generators, torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), numpy.geterr()
torch.set_num_threads(3)
before = state()
import raddt_layer
assert not {"numba", "scipy", "sklearn", "matplotlib", "onnx"} & set(sys.modules)
raddt_layer.fit_tree(numpy.eye(9), numpy.arange(9), depth=2, progress=False)
assert state() == before
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout == b""


def test_kernels_run_without_a_place_for_their_cache():
    namespace = {}
    exec("def double(x): return 2 * x", namespace)  # has no file, so numba finds no cache folder for it
    assert jit.kernel(namespace["double"])(4) == 8
