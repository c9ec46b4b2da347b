"""One contract for every kind of tree: each public method and tool, on each backend, against the literal oracle."""

import copy
import io
import pickle
from functools import cache, partial

import numpy as np
import onnxruntime
import oracle
import pytest
import safetensors.torch
import torch
from gymnasium.spaces import Box
from mpc_cases import distilled
from oracle import random_layer
from raddt_integrations.sb3 import TreePolicy
from torch.nn.functional import l1_loss
from torch.optim.swa_utils import AveragedModel

from raddt_layer import (
    AlphaScheduler,
    FrozenTree,
    HardObliqueTree,
    OutputMap,
    adjust_margins,
    agreement,
    parameter_groups,
    refit_leaves,
    sparsify,
)

WIDTH = 5
RAGGED = (((0, 1), 2), (0, (1, (2, (0, 1)))))
BACKENDS = ["auto", "dense", "frontier"]
assert_close = partial(torch.testing.assert_close, rtol=2e-4, atol=2e-4, check_dtype=False)


def chain(n_splits):
    shape = 0
    for split in range(n_splits):
        shape = (split % 3, shape) if split % 2 else (shape, split % 3)
    return shape


def bushy(n_leaves):
    """Ragged, and with too many leaves for the reference to sum its paths in one product."""
    return 0 if n_leaves == 1 else (bushy(n_leaves // 2), bushy(n_leaves - n_leaves // 2))


def plain(**options):
    tree = random_layer(WIDTH, 3, normalize="manual", alpha=2, **options)
    tree.update_statistics(2 * torch.randn(50, WIDTH) + 1)
    return tree


def sparse(*limits, max_leaf_nodes=None, **options):
    tree = plain(**options)
    sparsify(tree, *limits, max_leaf_nodes=max_leaf_nodes, x=2 * torch.randn(200, WIDTH) + 1)
    return tree


def limited():
    """A frozen tree with an input clip and leaf bounds."""
    frozen = plain(shape=RAGGED, leaves="linear").freeze()
    bounds = np.multiply.outer([-1, 1], np.full(frozen.leaf_bias.shape, 1.5))
    return frozen.replace(input_clip=[[-2] * WIDTH, [4] * WIDTH], leaf_bounds=bounds)


def of_a_policy():
    init = limited().replace(output_map=OutputMap("clip", [-9] * 3, [9] * 3), feature_scale=[2] * WIDTH)
    return TreePolicy(Box(-9, 9, (WIDTH,)), Box(-9, 9, (3,)), lambda _: 1e-3, init=init).tree


KINDS = {
    "complete": plain,
    "raw": partial(random_layer, WIDTH, 3, shape=RAGGED, normalize=False, alpha=2),
    "one leaf": partial(plain, shape=0, leaves="linear"),
    "ragged classifier": partial(plain, shape=RAGGED, task="classification"),
    "ragged linear classifier": partial(plain, shape=RAGGED, task="classification", leaves="linear"),
    "ragged shared": partial(plain, shape=RAGGED, leaves="shared"),
    "chain": partial(plain, shape=chain(50)),
    "bushy": partial(plain, shape=bushy(300)),
    "sparse": partial(sparse, 2, 2, shape=RAGGED, leaves="linear"),
    "pruned": partial(sparse, max_leaf_nodes=5, depth=4, task="classification"),
    "pruned, sparse and shared": partial(sparse, 3, 2, max_leaf_nodes=3, leaves="shared", task="classification"),
    "pruned to a leaf": partial(sparse, max_leaf_nodes=1, shape=RAGGED),
    "from a frozen tree": lambda: HardObliqueTree.from_frozen(limited(), 2, x=2 * torch.randn(50, WIDTH)),
    "a policy's": of_a_policy,
    "a controller's": lambda: distilled("soft").controller.trainable().trees[0].float(),
}
SMALL = [kind for kind in KINDS if kind not in ("chain", "bushy")]


@cache
def built(kind):
    torch.manual_seed(0)
    return KINDS[kind]()


@pytest.fixture(params=KINDS)
def tree(request):
    layer = copy.deepcopy(built(request.param))
    layer.alpha = 2
    return layer


def rows_for(tree, n_rows=40):
    mean, scale = tree.input_statistics()
    return mean + scale * torch.randn(n_rows, tree.in_features)


def targets_for(tree, x):
    return torch.randint(3, (len(x),)) if tree.task == "classification" else torch.randn(len(x), tree.out_features)


def with_gradients(function, tree, x):
    x = x.clone().requires_grad_()
    value = function(tree, x)
    probe = torch.cos(torch.arange(value.numel(), dtype=value.dtype)).reshape(value.shape)
    total = (value * probe).sum() + 0 * x.sum()
    return [value, *torch.autograd.grad(total, [x, *tree.parameters()], materialize_grads=True)]


def test_training_and_eval_on_each_backend(tree):
    x, weights = rows_for(tree), torch.rand(40) + 0.1
    y, exact = targets_for(tree, x), copy.deepcopy(tree).double()
    soft = with_gradients(oracle.blend, exact, x.double())
    loss = with_gradients(lambda tree, x: oracle.expected_loss(tree, x, y, weights), exact, x.double())
    hard = with_gradients(oracle.hard, exact, x.double())
    for tree.backend in BACKENDS:
        assert_close(with_gradients(HardObliqueTree.forward, tree.train(), x), soft, atol=1e-3)
        assert_close(with_gradients(lambda tree, x: tree.expected_loss(x, y, weights), tree, x), loss)
        assert_close(with_gradients(HardObliqueTree.forward, tree.eval(), x), hard)
        assert_close(tree.soft_outputs(x), soft[0])
        with torch.no_grad():
            assert_close([tree(x), tree(x[0])], [hard[0], hard[0][0]])


def test_looking_inside(tree):
    x = rows_for(tree)
    shares, outputs = oracle.per_leaf(tree, x)
    violations = oracle.violations(tree, x)
    assert (tree.n_leaves, tree.depth) == (shares.shape[1], max(len(path) for _, path in oracle.paths(tree)))
    assert_close(with_gradients(HardObliqueTree.margins, tree.eval(), x), with_gradients(oracle.margins, tree, x))
    assert_close([tree.violations(x), tree.routing_weights(x), tree.leaf_outputs(x)], [violations, shares, outputs])
    assert_close(tree.route_standardized(oracle.standardized(tree, x)).exp(), shares)
    assert torch.equal(tree.leaf_index(x), violations.argmin(dim=1))
    assert agreement(tree, x).routing == pytest.approx(shares.amax(dim=1).mean().item(), abs=1e-4)

    y = torch.rand(40, tree.out_features)
    expected = (shares * (outputs - y[:, None]).abs().mean(dim=2)).sum(dim=1).mean()
    assert_close(tree.expected_loss(x, y, loss=partial(l1_loss, reduction="none")), expected)


def test_freezing_and_back(tree):
    x = rows_for(tree)
    frozen, expected = tree.freeze(), oracle.hard(tree, x)
    assert (frozen.n_leaves, frozen.depth) == (tree.n_leaves, tree.depth)
    assert_close(torch.tensor(np.array([oracle.walk(frozen, row)[1] for row in x.numpy()])), expected)
    assert tree.freeze(x).n_leaves == len(tree.leaf_index(x).unique())
    for sample in (None, x + 1):
        again = HardObliqueTree.from_frozen(frozen, x=sample)
        assert len(again.leaf_bias) == tree.n_leaves
        assert np.array_equal([again.freeze().left, again.freeze().right], [frozen.left, frozen.right])
        assert_close(again.eval()(x), expected)


def test_saving_and_loading(tree):
    x, file = rows_for(tree), io.BytesIO()
    torch.save(tree, file)
    twins = [
        copy.deepcopy(tree),
        pickle.loads(pickle.dumps(tree)),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ]
    state = safetensors.torch.load(safetensors.torch.save(tree.state_dict()))
    options = {"leaves": tree.leaves, "task": tree.task, "normalize": tree.normalize}
    for device in ("cpu", "meta"):
        twins.append(HardObliqueTree(tree.in_features, tree.out_features, shape=chain(3), device=device, **options))
        twins[-1].load_state_dict(state, assign=device == "meta")
    for twin in twins:
        assert (twin.freeze(), twin.alpha) == (tree.freeze(), tree.alpha)
        assert torch.equal(twin.train()(x), tree.train()(x))


def test_moving_the_statistics_can_keep_the_tree(tree):
    if tree.normalize:
        x = rows_for(tree)
        expected = tree.eval()(x)
        mean, _ = tree.input_statistics()
        tree.update_statistics(3 * x - 2, keep_tree=True)
        assert not torch.allclose(tree.input_statistics()[0], mean)
        assert_close(tree(x), expected)
    else:
        with pytest.raises(ValueError, match="normalize"):
            tree.update_statistics(rows_for(tree))


def test_refitting_and_widening(tree):
    x = rows_for(tree, 200)
    y, leaf = targets_for(tree, x), tree.leaf_index(x)
    weights = torch.ones(200)
    tree.alpha = 1e6
    before = oracle.expected_loss(tree, x, y, weights)
    adjust_margins(tree, x, "svm")
    assert torch.equal(tree.leaf_index(x), leaf)
    refit_leaves(tree, x, y)
    assert oracle.expected_loss(tree, x, y, weights) < before
    if tree.task == "regression" and tree.leaf_bounds is None:  # least squares leaves no mean error in any leaf
        errors = torch.zeros(tree.n_leaves, tree.out_features).index_add(0, leaf, oracle.hard(tree, x) - y)
        assert_close(errors, torch.zeros_like(errors), atol=0.02)


@pytest.mark.parametrize("tree", SMALL, indirect=True)
def test_limits_last_through_training_that_began_before_them(tree):
    x = rows_for(tree, 200)
    y = targets_for(tree, x)
    optimizer, average = torch.optim.AdamW(parameter_groups(tree.train())), AveragedModel(tree)
    scheduler = AlphaScheduler(tree, 4)
    for step in range(4):
        if step == 2:
            sparsify(tree, 1, 1, max_leaf_nodes=2, x=x)
        optimizer.zero_grad()
        tree.expected_loss(x, y).backward()
        optimizer.step()
        scheduler.step()
        average.update_parameters(tree)
    frozen = tree.freeze()
    assert frozen.n_leaves == tree.n_leaves <= 2
    assert np.count_nonzero(frozen.split_weight) <= 1
    assert frozen.leaf_weight is None or frozen.leaf_weight.any(axis=1).sum(axis=1).max() <= 1
    assert_close(tree.eval()(x), oracle.hard(tree, x))
    assert average(x).isfinite().all()


@pytest.mark.parametrize("tree", ["bushy", "pruned, sparse and shared", "a policy's"], indirect=True)
def test_compiling_exporting_and_transforming(tree):
    torch.compiler.reset()
    x = rows_for(tree)
    compiled = torch.compile(tree.train(), fullgraph=True, backend="aot_eager")
    assert_close(with_gradients(lambda _, x: compiled(x), tree, x), with_gradients(oracle.blend, tree, x), atol=1e-3)
    assert_close(torch.func.vmap(tree)(x), oracle.blend(tree, x))
    program = torch.export.export(tree.eval(), (x[:4],), dynamic_shapes=({0: torch.export.Dim("rows")},))
    assert_close(program.module()(x), oracle.hard(tree, x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tree", ["ragged linear classifier", "chain", "pruned"], indirect=True)
def test_onnx(tree):
    x, file = rows_for(tree), io.BytesIO()
    torch.onnx.export(tree.eval(), (x[:4],), file, input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False)
    outputs = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})[0]
    assert_close(torch.tensor(outputs), oracle.hard(tree, x))


def test_a_shape_gives_each_leaf_its_class():
    for leaves in ("constant", "linear", "shared"):
        tree = HardObliqueTree(WIDTH, 4, shape=[[3, 1], (0, (2, 1))], task="classification", leaves=leaves)
        tree.reset_parameters()
        assert tree.leaf_outputs(torch.zeros(WIDTH)).argmax(dim=1).tolist() == [3, 1, 0, 2, 1]
        assert (tree.freeze().left.tolist(), tree.freeze().right.tolist()) == ([1, 4, 6, 7], [2, 5, 3, 8])


def test_a_tie_of_the_frozen_tree_still_goes_left():
    counts = torch.arange(1000.0).unsqueeze(1)
    for threshold in (0, 3, 77, 998):
        frozen = FrozenTree.from_arrays([[1.0]], [threshold], [[0.0], [1.0]])
        assert HardObliqueTree.from_frozen(frozen, x=counts).leaf_index(counts).sum() == 999 - threshold


def test_fewer_leaves_keep_the_splits_that_matter():
    x = torch.randn(500, 2)
    frozen = FrozenTree.from_arrays([[1, 0], [0, 1], [0, 1]], [0, 0, 1], [[0], [0.1], [5], [9]])
    tree = HardObliqueTree.from_frozen(frozen, x=x)
    sparsify(tree, max_leaf_nodes=3, x=x)
    assert tree.n_leaves == 3
    assert_close(tree.eval()(x), torch.tensor(frozen.predict(x)), atol=0.06)
    tree.reset_parameters()
    assert tree.n_leaves == 4


def test_the_state_of_a_complete_tree_loads_into_a_ragged_layer_and_not_into_another_depth():
    stored, ragged, x = plain(depth=3), plain(shape=RAGGED), torch.randn(9, WIDTH)
    ragged.load_state_dict(stored.state_dict())
    assert torch.equal(ragged(x), stored(x))
    with pytest.raises(RuntimeError, match="size mismatch"):
        plain(depth=2).load_state_dict(stored.state_dict())


@pytest.mark.parametrize("children", [[[1, 2], [3, 3]], [[2, 1], [4, 3]], [[1, 2]], None])
def test_a_damaged_shape_is_refused(children):
    state = plain(shape=(0, (1, 2))).state_dict()
    del state["split_children"]
    state |= {} if children is None else {"split_children": torch.tensor(children)}
    with pytest.raises(RuntimeError, match="split_children"):
        plain(shape=(0, (1, 2))).load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (0, 1, 2)}, r"nested pairs.*\(0, 1, 2\)"),
        ({"shape": 3}, "did you mean depth=3"),
        ({"shape": (0, "1")}, "each leaf of shape"),
        ({"shape": (0, (1, 3)), "task": "classification"}, "one of 3 classes.*got 3"),
        ({"shape": (0, 1), "depth": 1}, "not both"),
        ({"shape": chain(201)}, "at most 200 levels"),
    ],
)
def test_a_bad_shape_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        HardObliqueTree(WIDTH, 3, **options)
