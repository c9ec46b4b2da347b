"""The kernel, the frontier and the dense path against the literal per-leaf loop in float64."""

import copy
import math
import tracemalloc

import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import VARIANTS, random_layer, shapes

from raddt_layer import HardObliqueTree, functional, threads
from raddt_layer.layer.backends import reference


def value_and_gradients(function, tree, x):
    x = x.clone().requires_grad_()
    value = function(tree, x)
    probe = torch.cos(torch.arange(value.numel(), dtype=value.dtype)).reshape(value.shape)
    return [value, *torch.autograd.grad((value * probe).sum(), [x, *tree.parameters()], materialize_grads=True)]


def assert_agree(found, expected, alpha):
    """A float32 margin is off by about 1e-7, which moves a weight by α times that, and a gradient by α²."""
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm() + 2e-5 + 3e-8 * alpha**2


def compare(tree, x):
    weights, exact = torch.rand(len(x)) + 0.1, copy.deepcopy(tree).double()
    classify = tree.task == "classification"
    y = torch.randint(tree.out_features, (len(x),)) if classify else torch.randn(len(x), tree.out_features)
    assert_agree(
        value_and_gradients(HardObliqueTree.forward, tree, x),
        value_and_gradients(oracle.blend, exact, x.double()),
        tree.alpha,
    )
    assert_agree(
        value_and_gradients(lambda tree, x: tree.expected_loss(x, y, weights), tree, x),
        value_and_gradients(lambda tree, x: oracle.expected_loss(tree, x, y, weights), exact, x.double()),
        tree.alpha,
    )


@pytest.mark.parametrize("backend", ["auto", "dense", "frontier"])
@pytest.mark.parametrize(("leaves", "task"), VARIANTS)
@given(
    seed=st.integers(0, 999),
    size=st.fixed_dictionaries({"depth": st.integers(0, 5)}) | st.fixed_dictionaries({"shape": shapes}),
    n_rows=st.integers(1, 70),
    n_features=st.integers(1, 19),
    n_outputs=st.sampled_from([1, 2, 5, 70]),
    alpha=st.sampled_from([0.3, 2, 20, 100]),
)
def test_values_and_gradients(backend, leaves, task, seed, size, n_rows, n_features, n_outputs, alpha):
    torch.manual_seed(seed)
    n_outputs = max(n_outputs, 1 + (task == "classification"))
    options = {"leaves": leaves, "task": task, "alpha": alpha, "backend": backend, "normalize": False}
    compare(random_layer(n_features, n_outputs, **size, **options), torch.randn(n_rows, n_features))


@pytest.mark.parametrize(("leaves", "task"), VARIANTS)
def test_sorted_rows_on_several_threads(leaves, task, monkeypatch):
    monkeypatch.setattr(threads, "_MIN_WORK_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    compare(random_layer(depth=7, leaves=leaves, task=task, alpha=10, normalize=False), torch.randn(203, 5))


@pytest.mark.parametrize(("leaves", "task"), VARIANTS)
def test_the_reference_in_chunks(leaves, task, monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK_CELLS", 200)
    compare(random_layer(leaves=leaves, task=task, alpha=2, normalize=False, backend="dense"), torch.randn(30, 5))


@given(shapes)
def test_summing_level_by_level_equals_the_product(shape):
    tree, x = random_layer(shape=shape, normalize=False, dtype=torch.float64), torch.randn(9, 5).double()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(functional, "_LEAVES_PER_LEVEL", 0)
        by_levels = copy.deepcopy(tree)
    torch.testing.assert_close(by_levels.violations(x), oracle.violations(tree, x))


def test_the_frontier_has_second_derivatives():
    tree = random_layer(3, 2, 2, leaves="linear", alpha=1.5, normalize=False, backend="frontier", dtype=torch.float64)
    x = torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x, *_: tree(x), (x, *tree.parameters()))


@pytest.mark.parametrize("logit", [18.0, 200.0])
def test_a_distant_leaf_counts_for_a_class_that_the_own_leaf_rules_out(logit):
    tree = HardObliqueTree(1, 2, 1, task="classification", alpha=1, normalize=False)
    tree.load_state_dict(
        {"split_weight": torch.ones(1, 1), "split_threshold": torch.zeros(1), "leaf_bias": logit * torch.eye(2)},
        strict=False,
    )
    out = tree(torch.tensor([[-16.0]]))
    assert out[0, 1].item() == pytest.approx(math.log(math.exp(-16) + math.exp(-logit)), rel=1e-5)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(("leaves", "task"), VARIANTS)
def test_gradcheck(leaves, task, normalize):
    tree = random_layer(3, 2, 2, leaves=leaves, task=task, alpha=1.5, normalize=normalize, dtype=torch.float64)
    x, y = torch.randn(9, 3, dtype=torch.float64, requires_grad=True), torch.rand(9, 2).softmax(dim=1)
    assert torch.autograd.gradcheck(lambda x, *_: (tree(x), tree.expected_loss(x, y)), (x, *tree.parameters()))


@pytest.mark.parametrize("backend", ["auto", "dense", "frontier"])
def test_a_tie_goes_left_and_still_has_a_gradient(backend):
    tree = random_layer(2, 1, 1, normalize=False, backend=backend, alpha=2)
    with torch.no_grad():
        tree.split_weight.zero_(), tree.split_threshold.zero_()
    assert tree.leaf_index(torch.randn(4, 2)).tolist() == [0] * 4
    tree(torch.randn(1, 2)).backward()
    slope = -2 / 4 * (tree.leaf_bias[1] - tree.leaf_bias[0])  # of the sigmoid that a stump is
    torch.testing.assert_close(tree.split_threshold.grad, slope)


def test_argmin_is_the_leaf_without_violations():
    tree, x = random_layer(depth=6), torch.randn(300, 5)
    splits = tree.split_weight, tree.split_threshold
    assert torch.equal(functional.argmin(x, *splits), functional.violations(x, *splits).argmin(dim=1))


@pytest.mark.parametrize("crowded", [False, True])
@pytest.mark.parametrize("alpha", [4, 12, 40])
def test_the_kernel_drops_less_weight_than_its_bound(alpha, crowded):
    """Light leaves are worth 1, so the blend is what is left of them. A crowd of those is the worst case."""
    tree, x = random_layer(5, 1, 11, normalize=False, alpha=alpha), torch.randn(1, 5)
    with torch.no_grad():
        if crowded:
            tree.split_weight.zero_()
            tree.split_threshold.fill_(1e-3)[31:63] = 11.2 / alpha
        exact = copy.deepcopy(tree).double().routing_weights(x.double())[0]
        tree.leaf_bias[:, 0] = is_light = exact < 1e-5
        assert abs(exact[is_light].sum() - tree(x)) < 1e-5


def test_the_fast_path_does_not_hold_rows_by_leaves():
    tree, x = random_layer(8, 1, 12, normalize=False, alpha=50), torch.randn(4000, 8)
    tree(x[:100]).sum().backward()
    saved = []
    tracemalloc.start()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        tree(x).sum().backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(peak, 4 * sum(saved)) < 4000 * 4096 // 2
