import copy
import io

import onnxruntime
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import gelu, linear
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from raddt_layer import HardObliqueTree, TreeExperts, TreeFeedForward, sparsify

WIDTH = 6


def new_experts():
    return TreeExperts(WIDTH, [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(4)])


def new_feed_forward():
    return TreeFeedForward(WIDTH, 5, depth=2)


@pytest.fixture(params=[new_experts, new_feed_forward])
def make(request):
    return request.param


@pytest.fixture
def layer(make):
    """One whose statistics and balancing have left their start."""
    layer = make()
    for _ in range(3):
        layer(torch.randn(100, WIDTH).exp() - 1)
    return layer


@pytest.fixture
def both():
    """Both layers in one small model, since each trace takes seconds."""
    model = nn.Sequential(TreeExperts(WIDTH, [nn.Linear(WIDTH, WIDTH) for _ in range(2)]), new_feed_forward())
    for _ in range(3):
        model(torch.randn(100, WIDTH).exp() - 1)
    return model


def one_leaf(layer, leaf, row):
    if isinstance(layer, TreeExperts):
        return layer.experts[leaf](row)
    hidden = gelu(linear(row, layer.hidden_weight[leaf], layer.hidden_bias[leaf]))
    return linear(hidden, layer.output_weight[leaf], layer.output_bias[leaf])


def gradients(layer):
    return {name: parameter.grad for name, parameter in layer.named_parameters()}


@pytest.mark.parametrize("training", [True, False])
def test_each_row_gets_its_own_leaf_whatever_the_other_rows(layer, training):
    x = torch.randn(3, 7, WIDTH)
    rows = x.flatten(0, 1)
    leaves = layer.train(training).router.leaf_index(rows).tolist()
    expected = torch.stack([one_leaf(layer, leaf, row) for leaf, row in zip(leaves, rows, strict=True)])
    assert_close(copy.deepcopy(layer)(rows[0]), expected[0])
    assert_close(copy.deepcopy(layer)(torch.cat([rows, 100 + rows]))[:21], expected)
    assert_close(layer(x), expected.reshape(x.shape))
    assert layer(x[:0]).shape == (0, 7, WIDTH)


def test_the_splits_learn_from_the_two_best_leaves(layer):
    twin = copy.deepcopy(layer)
    x, direction = torch.randn(2, 20, WIDTH)
    (layer(x) * direction).sum().backward()
    leaves, weights = twin.router(x, k=2)
    for row, slope, pair, shares in zip(x, direction, leaves.tolist(), weights, strict=True):
        both = torch.stack([one_leaf(twin, leaf, row) for leaf in pair])
        ((both[0] + shares @ both.detach()) @ slope).backward(retain_graph=True)
    assert_close(gradients(layer), gradients(twin))


def test_it_learns_a_function_that_no_single_expert_can():
    layer = TreeExperts(2, [nn.Linear(2, 1) for _ in range(2)])
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0.03)
    for _ in range(200):
        x = torch.randn(128, 2)
        loss = (layer(x)[:, 0] - (x[:, 0] - x[:, 1]).abs()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.2  # one linear map leaves 0.73


def test_in_eval_an_expert_sees_its_own_rows_alone():
    layer = new_experts().eval()
    seen = {}
    for index, expert in enumerate(layer.experts):
        expert.register_forward_pre_hook(lambda _, inputs, index=index: seen.update({index: inputs[0]}))
    x = torch.randn(5, WIDTH)
    x[2] = torch.nan
    layer(x)
    leaves = layer.router.leaf_index(x)
    assert_close(seen, {leaf: x[leaves == leaf] for leaf in leaves.tolist() if leaf >= 0})


@pytest.mark.parametrize("training", [True, False])
def test_bad_rows_and_padding_harm_no_other_row(layer, training):
    twin = copy.deepcopy(layer.train(training))
    x = torch.randn(20, WIDTH)
    extra = torch.tensor([torch.nan, -torch.inf, 3e38 if training else 0.0, 9.0]).unsqueeze(1).expand(4, WIDTH)
    out = layer(torch.cat([x, extra]), mask=torch.arange(24) < 22)
    expected = twin(x)
    assert out[20:22].isnan().all()
    assert_close(out[:20], expected)
    out[:20].sum().backward()
    expected.sum().backward()
    assert_close(layer.state_dict(), twin.state_dict())
    assert all(grad.isfinite().all() for grad in gradients(layer).values() if grad is not None)
    assert_close(layer.router.split_weight.grad, twin.router.split_weight.grad)


def test_experts_may_give_any_one_shape():
    layer = TreeExperts(WIDTH, [nn.Unflatten(1, (2, 3)) for _ in range(2)])
    x = torch.randn(4, 5, WIDTH)
    assert torch.equal(layer(x), x.reshape(4, 5, 2, 3))
    assert torch.equal(TreeExperts(WIDTH, [nn.Identity()])(x), x)


@pytest.mark.parametrize(
    ("experts", "error", "message"),
    [
        ([], ValueError, "power of two.*got 0"),
        ([nn.Identity()] * 3, ValueError, "power of two.*got 3"),
        (nn.Identity(), TypeError, "list of modules"),
        ([nn.Identity(), abs], TypeError, "must all be modules.*index 1"),
        ([nn.Identity(), nn.Linear(WIDTH, 2)], ValueError, r"same output shape, got \(6,\).*\(2,\) from expert 1"),
        ([nn.Flatten(0)] * 2, ValueError, "one output for each row"),
        ([nn.GRU(WIDTH, 2)], TypeError, "one tensor, got tuple"),
    ],
)
def test_bad_experts_are_named(experts, error, message):
    with pytest.raises(error, match=message):
        TreeExperts(WIDTH, experts)(torch.randn(9, WIDTH))


@pytest.mark.parametrize("name", ["width", "hidden", "depth"])
def test_bad_sizes_are_named(name):
    with pytest.raises(ValueError, match=f"{name} must be an integer.*got -1"):
        TreeFeedForward(**{"width": 4, "hidden": 4, "depth": 2, name: -1})


def test_autocast_changes_the_experts_precision_but_not_the_routing(layer):
    twin = copy.deepcopy(layer)
    x = torch.randn(2000, WIDTH).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(x)
    out.sum().backward()
    assert out.dtype == torch.bfloat16
    assert_close(out.float(), twin(x.float()), atol=0.03, rtol=0.03)
    assert_close(layer.state_dict(), twin.state_dict())
    assert all(grad.abs().sum() > 0 for grad in gradients(layer).values())
    assert layer.bfloat16()(x).dtype == torch.bfloat16
    assert layer.router.balance_offset.dtype == torch.float32


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_changes_neither_gradients_nor_state(layer, reentrant):
    recomputed = copy.deepcopy(layer)
    first, second = torch.randn(2, 200, WIDTH, requires_grad=True) + 1
    batches = [first, second, first]
    sum(layer(x).square().sum() for x in batches).backward(retain_graph=True)
    sum(checkpoint(recomputed, x, use_reentrant=reentrant).square().sum() for x in batches).backward()
    assert_close(gradients(recomputed), gradients(layer), atol=1e-4, rtol=1e-4)
    assert_close(recomputed.state_dict(), layer.state_dict())


def test_saved_state(layer, make):
    with torch.device("meta"):
        loaded = make()
    loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(layer.state_dict())), assign=True)
    x = torch.randn(50, WIDTH)
    for _ in range(2):
        assert torch.equal(loaded(x), layer(x))


def test_from_pretrained_starts_what_the_checkpoint_lacks_and_keeps_the_rest(tmp_path, layer, make):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config, make_block):
            super().__init__(config)
            self.encoder = nn.Linear(WIDTH, WIDTH)
            self.block = make_block()
            self.post_init()

    Model(Model.config_class(), lambda: None).save_pretrained(tmp_path)
    started = Model.from_pretrained(tmp_path, make).block
    assert_close(started.router.split_weight.norm(dim=1), make().router.split_weight.norm(dim=1))
    assert_close(dict(started.named_buffers()), dict(make().named_buffers()))
    assert 1e-3 < started(torch.randn(50, WIDTH)).std() < 1

    saved = Model(Model.config_class(), lambda: layer)
    saved.save_pretrained(tmp_path)
    assert_close(Model.from_pretrained(tmp_path, make).state_dict(), saved.state_dict(), atol=0, rtol=0)


def test_compile(both):
    torch.compiler.reset()
    eager = copy.deepcopy(both)
    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    for step in range(2):
        x = torch.randn(32, WIDTH) + step
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            compiled(x).square().sum().backward()
        eager(x).square().sum().backward()
    assert_close(gradients(both), gradients(eager), atol=1e-4, rtol=1e-4)
    assert_close(both.state_dict(), eager.state_dict())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_takes_any_rows(both, dynamo):
    example = (torch.randn(3, WIDTH),)
    if dynamo:
        program = torch.onnx.export(both.eval(), example, dynamic_shapes=({0: "rows"},), verbose=False)
        model = program.model_proto.SerializeToString()
    else:
        file = io.BytesIO()
        torch.onnx.export(both.eval(), example, file, input_names=["input"], dynamic_axes={"input": [0]}, dynamo=False)
        model = file.getvalue()
    session = onnxruntime.InferenceSession(model)
    for n_rows in (1, 50):
        x = torch.randn(n_rows, WIDTH)
        x[5:6] = torch.nan
        assert_close(torch.tensor(session.run(None, {"input": x.numpy()})[0]), both(x), equal_nan=True)


def train_on_one_rank(rank, folder):
    """Each rank has one row, so most experts have none."""
    dist.init_process_group("gloo", init_method=(folder / "group").as_uri(), rank=rank, world_size=2)
    model, batches = torch.load(folder / "start", weights_only=False)
    parallel = nn.parallel.DistributedDataParallel(model)
    for batch in batches:
        parallel(batch[rank : rank + 1]).sum().backward()
    torch.save((model.state_dict(), gradients(model)), folder / str(rank))
    del parallel  # if it outlived the group, it would wait for gloo's threads while it holds the GIL that they need
    dist.destroy_process_group()


def test_two_ranks_train_as_one_process_does(tmp_path):
    ragged = HardObliqueTree(WIDTH, 2, shape=((0, 1), (2, (3, 4))), leaves="linear")
    sparsify(ragged, max_leaf_nodes=4, x=torch.randn(200, WIDTH))
    model = nn.Sequential(new_experts(), new_feed_forward(), ragged).double()
    batches = torch.randn(4, 2, WIDTH, dtype=torch.float64)
    torch.save((model, batches), tmp_path / "start")
    torch.multiprocessing.spawn(train_on_one_rank, (tmp_path,), nprocs=2)  # a CUDA build's autograd refuses a fork
    for batch in batches:
        model(batch).sum().div(2).backward()
    for rank in range(2):
        assert_close(torch.load(tmp_path / str(rank)), (model.state_dict(), gradients(model)))


@pytest.mark.parametrize("n_rows", [1, 32])
def test_an_expert_may_work_in_place(n_rows):
    layer = TreeExperts(WIDTH, [nn.Sequential(nn.ReLU(inplace=True), nn.Linear(WIDTH, 1)) for _ in range(2)])
    x = (torch.randn(n_rows, 1) * torch.linspace(-1, 1, WIDTH)).requires_grad_()
    layer(x).sum().backward()
    assert x.grad.abs().sum() > 0
    with torch.no_grad():
        layer.eval()(x)
    assert (x < 0).any()


@torch.inference_mode()
def test_one_token_follows_autocast_and_may_be_bad(layer):
    token = torch.randn(1, 1, WIDTH)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer.eval()(token).dtype == torch.bfloat16
    assert_close(layer(token / 0), token * torch.nan, equal_nan=True)


def test_one_outlier_leaves_the_routing_as_it_was():
    torch.manual_seed(0)
    block = new_feed_forward()
    for _ in range(20):
        block(torch.randn(128, WIDTH))
    x = torch.randn(400, WIDTH)
    before = block.router.leaf_index(x)
    block(torch.cat([torch.full((1, WIDTH), 1e6), torch.randn(127, WIDTH)]))
    assert (block.router.leaf_index(x) == before).float().mean() > 0.9


def test_an_additive_attention_mask_is_refused(make):
    with pytest.raises(ValueError, match=r"mask must be True or 1 .* got -1"):
        make()(torch.randn(3, WIDTH), mask=torch.tensor([0, 0, -1e9]))


@pytest.mark.filterwarnings("error")
def test_one_module_in_every_leaf_is_warned_about():
    expert = nn.Linear(WIDTH, 1)
    with pytest.warns(UserWarning, match="the same module 4 times") as caught:
        TreeExperts(WIDTH, [expert] * 4)
    assert caught[0].filename == __file__
    TreeExperts(WIDTH, [expert])
    TreeExperts(WIDTH, [expert, expert, expert, nn.Linear(WIDTH, 1)])
