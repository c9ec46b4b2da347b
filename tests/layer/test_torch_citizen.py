import copy
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracle import VARIANTS, random_layer
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from raddt_layer import HardObliqueTree, threads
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


def test_meta_device():
    tree = HardObliqueTree(5, 3, device="meta", alpha=2)
    assert "depth=3" in repr(tree)
    assert tree(torch.empty(9, 5, device="meta")).shape == tree.eval()(torch.empty(9, 5, device="meta")).shape == (9, 3)
    assert tree.to_empty(device="cpu").train()(torch.randn(9, 5)).isnan().all()
    torch.manual_seed(1)
    tree.reset_parameters()
    torch.manual_seed(1)
    assert_close(tree.state_dict(), HardObliqueTree(5, 3, alpha=2).state_dict())


@pytest.mark.parametrize("normalize", [True, False, "manual"])
def test_from_pretrained_starts_what_the_checkpoint_lacks_and_keeps_the_rest(tmp_path, normalize):
    transformers = pytest.importorskip("transformers")

    def new_head(n_outputs=3):
        return HardObliqueTree(5, n_outputs, leaves="linear", alpha=2, normalize=normalize)

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config, make_head):
            super().__init__(config)
            self.encoder, self.head = torch.nn.Linear(5, 5), make_head()
            self.post_init()

    class Aware(Model):
        def _init_weights(self, module):
            if isinstance(module, HardObliqueTree):
                module.leaf_bias.data.fill_(7)

    def load(kind=Model, make_head=new_head):
        torch.manual_seed(0)
        return kind.from_pretrained(tmp_path, make_head, ignore_mismatched_sizes=True).head

    Model(Model.config_class(), lambda: None).save_pretrained(tmp_path)
    found, fresh = load().state_dict(), new_head().state_dict()
    assert_close(found, load().state_dict())
    assert_close(found.pop("split_weight").norm(dim=1), torch.ones(7))
    assert 0.02 < found.pop("leaf_weight").std() < 0.08
    assert 0.3 < found.pop("leaf_bias").std() < 2
    assert_close(found, {name: fresh[name] for name in found})
    assert (load(Aware).leaf_bias == 7).all()
    normed = load(make_head=lambda: parametrizations.weight_norm(new_head(), "split_weight"))
    assert 0.1 < normed.split_weight.abs().max() < 10

    trained = random_layer(leaves="linear", alpha=9, normalize=normalize)
    trained(torch.randn(20, 5))
    expected = copy.deepcopy(trained.state_dict())
    Model(Model.config_class(), lambda: trained).save_pretrained(tmp_path)
    for kind in (Model, Aware):
        assert_close(load(kind).state_dict(), expected, atol=0, rtol=0)
    wider = load(make_head=lambda: new_head(4))
    assert_close(wider.split_weight, expected["split_weight"])
    assert 0.3 < wider.leaf_bias.std() < 2

    frozen = trained.freeze().replace(input_clip=[[-1] * 5, [1] * 5], leaf_bounds=torch.arange(48).reshape(2, 8, 3))
    limited = HardObliqueTree.from_frozen(frozen, x=torch.randn(9, 5) if normalize else None)
    Model(Model.config_class(), lambda: limited).save_pretrained(tmp_path)
    assert_close(load().state_dict(), limited.state_dict(), check_dtype=False)


def test_pruned_parameters_are_current_outside_forward():
    tree, x, y = random_layer(normalize=False), torch.randn(50, 5), torch.randn(50, 3)
    prune.l1_unstructured(tree, "split_weight", 0.5)
    optimizer = torch.optim.Adam(tree.parameters(), lr=0.3)
    for _ in range(2):
        tree.expected_loss(x, y).backward()
        optimizer.step()
    assert_close(torch.tensor(tree.freeze().predict(x)).float(), tree.eval()(x))


@pytest.mark.parametrize("backend", ["auto", "dense", "frontier"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_parameter_that_is_not_finite_gives_nan_even_where_no_row_goes(tree, backend, bad):
    x, y = torch.randn(20, 5), torch.rand(20, 3).softmax(dim=1)
    tree.backend = backend
    tree.split_threshold.data[0] = 1e3  # every row goes left
    for name, _ in tree.named_parameters():
        broken = copy.deepcopy(tree)
        getattr(broken, name).data.view(-1)[-1] = bad
        assert broken(x).isnan().all()
        assert broken.expected_loss(x, y).isnan()


@pytest.mark.parametrize("backend", ["auto", "dense", "frontier"])
def test_nan_statistics_give_nan(backend):
    tree, x = random_layer(normalize="manual", backend=backend), torch.randn(20, 5)
    tree.standardizer.running_mean[0] = torch.nan
    assert tree(x).isnan().all()
    assert tree.expected_loss(x, x[:, :3]).isnan()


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
    monkeypatch.setattr(threads, "_MIN_WORK_PER_THREAD", 1)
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
frozen = raddt_layer.FrozenTree.from_arrays([[1.0]], [0.0], [[1.0, 0.0], [0.0, 1.0]])
raddt_layer.HardObliqueTree.from_frozen(frozen.replace(output_map=raddt_layer.OutputMap("log_softmax")), x=[[0], [1]])
assert not {"sympy", "torch._dynamo"} & set(sys.modules)  # each takes seconds
raddt_layer.fit_tree(numpy.eye(9), numpy.arange(9), depth=2, progress=False)
assert state() == before
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout == b""


def test_kernels_run_without_a_place_for_their_cache():
    namespace = {}
    exec("def double(x): return 2 * x", namespace)  # has no file, so numba finds no cache folder for it
    assert jit.kernel(namespace["double"])(4) == 8
