import copy

import onnxruntime
import pytest
import torch
from torch.testing import assert_close

from raddt_layer import TreeRouter


def used_router(in_features=6, depth=4, **options):
    """One whose statistics and balancing have left their start."""
    router = TreeRouter(in_features, depth, **options)
    router.split_threshold.data.normal_(std=0.5)
    router.split_weight.data.mul_(3)
    for _ in range(3):
        router(2 * torch.randn(300, in_features) + 1, k=1)
    return router


def leaves_in_use(router, x):
    shares = torch.bincount(router.leaf_index(x)) / len(x)
    return float(torch.special.entr(shares).sum().exp())


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("depth", "k"), [(0, 1), (1, 2), (4, 1), (4, 2), (4, 5), (4, 16), (11, 3)])
def test_the_search_equals_a_sort_of_all_violations(depth, k, training):
    router = used_router(depth=depth, dtype=torch.float64).train(training)
    x = torch.randn(3, 7, 6, dtype=torch.float64, requires_grad=True)
    least = router.violations(x).topk(k, largest=False)
    expected = torch.softmax(-router.alpha * least.values, dim=-1)
    own = router.leaf_index(x)
    inputs = x, router.split_weight, router.split_threshold
    expected_grads = torch.autograd.grad(expected[..., 0].sum(), inputs) if k > 1 else None

    leaves, weights = router(x, k=k)
    assert torch.equal(leaves, least.indices)
    assert torch.equal(leaves[..., 0], own)
    assert_close(weights, expected)
    if k > 1:
        assert_close(torch.autograd.grad(weights[..., 0].sum(), inputs), expected_grads)


def test_ties_go_left_and_no_leaf_comes_twice():
    leaves, weights = TreeRouter(4, 3)(torch.zeros(4), k=8)
    assert leaves[0] == 0
    assert sorted(leaves.tolist()) == list(range(8))
    assert_close(weights, torch.full((8,), 1 / 8))


@pytest.mark.parametrize("k", [0, 9, 1.5])
def test_k_must_be_within_the_leaves(k):
    with pytest.raises(ValueError, match=f"k, in a tree of 8 leaves, must be an integer from 1 to 8, got {k}"):
        TreeRouter(4, 3)(torch.randn(2, 4), k=k)


def test_masked_and_bad_rows_change_nothing():
    router = used_router()
    twin = copy.deepcopy(router)
    x = torch.randn(40, 6)
    extra = torch.tensor([torch.nan, torch.inf, 1e30, 50.0]).unsqueeze(1).expand(4, 6)
    leaves, weights = router(torch.cat([x, extra]), mask=torch.arange(44) < 43)
    assert_close((leaves[:40], weights[:40]), twin(x))
    assert (leaves[40:42] == -1).all()
    assert weights[40:42].isnan().all()
    router(x[:0])
    router(x, mask=torch.zeros(40, dtype=torch.bool))
    assert_close(router.state_dict(), twin.state_dict())


def test_leaves_stay_in_use_on_skewed_rows_that_drift():
    router = TreeRouter(16, 4)
    mixing = torch.randn(3, 16)

    def batch(step, n_rows):
        return 1000 + step / 20 + torch.randn(n_rows, 3).exp() @ mixing

    for step in range(100):
        router(batch(step, 256))
    assert leaves_in_use(router, batch(100, 4000)) > 14


def test_the_inherited_tools_see_the_balancing():
    router = used_router().eval()
    x = torch.randn(200, 6)
    mean, scale = router.input_statistics()
    assert_close(router.route_standardized((x - mean) / scale).exp(), router.routing_weights(x))
    before = router.leaf_index(x)
    router.update_statistics(5 * x - 3, keep_tree=True)
    assert torch.equal(router.leaf_index(x), before)


class TwoLeaves(TreeRouter):
    def forward(self, x):  # the tracing exporter would make an input of `k`
        return super().forward(x, k=2)


@pytest.mark.filterwarnings("ignore")  # the exporters' own
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_finds_the_runner_up_too(dynamo, tmp_path):
    router, x = TwoLeaves(6, 2).eval(), torch.randn(9, 6)
    axes = {"dynamic_shapes": ({0: "rows"},)} if dynamo else {"dynamic_axes": {"x": [0]}}
    torch.onnx.export(router, (x[:3],), tmp_path / "router.onnx", input_names=["x"], dynamo=dynamo, **axes)
    results = onnxruntime.InferenceSession(tmp_path / "router.onnx").run(None, {"x": x.numpy()})
    assert_close([torch.tensor(result) for result in results], list(router(x)))
