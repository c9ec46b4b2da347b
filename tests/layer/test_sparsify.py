"""`sparsify` keeps what a tree gives, within its limits, and its zeros last."""

import copy
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn.utils import parametrizations
from torch.testing import assert_close

from raddt_layer import HardObliqueTree, TreeRouter, adjust_margins, refit_leaves, sparsify

WIDTH = 6


def new_tree(leaves="linear", **options):
    torch.manual_seed(0)
    return HardObliqueTree(WIDTH, 3, depth=2, leaves=leaves, **options)


def rows(n=200, seed=1):
    return torch.randn(n, WIDTH, generator=torch.Generator().manual_seed(seed)) * 2 + 1


def train(tree, optimizer, steps=3):
    x = rows()
    for _ in range(steps):
        optimizer.zero_grad()
        (tree.train()(x) - x[:, :3] * x[:, 3:]).square().mean().backward()
        optimizer.step()


def sparse_tree(leaves="linear", **options):
    tree = new_tree(leaves, **options)
    train(tree, torch.optim.Adam(tree.parameters(), lr=0.05))
    sparsify(tree, 2, 3)
    return tree


def used(tree):
    """The features of each split, and below them those of each leaf, as the rules show them."""
    frozen = tree.freeze()
    leaves = [] if frozen.leaf_weight is None else frozen.leaf_weight.any(axis=1).tolist()
    return np.array((frozen.split_weight != 0).tolist() + leaves)


def used_after_training(tree):
    train(tree, torch.optim.Adam(tree.parameters(), lr=0.05))
    return used(tree)


@pytest.mark.parametrize("leaves", ["constant", "linear", "shared"])
@pytest.mark.parametrize("normalize", [True, False])
def test_zeros_last_under_an_older_optimiser_with_momentum(leaves, normalize):
    tree = new_tree(leaves, normalize=normalize)
    optimizer = torch.optim.AdamW(tree.parameters(), lr=0.05, weight_decay=0.1)
    train(tree, optimizer)
    identities = [id(parameter) for parameter in tree.parameters()]
    sparsify(tree, 2, 3)
    features = used(tree)
    assert features[:3].sum(axis=1).max() == 2
    assert (features[3:].sum(axis=1) == 3).all()
    before = tree.freeze()

    train(tree, optimizer)
    assert [id(parameter) for parameter in tree.parameters()] == identities
    assert ((tree.state_dict()["split_weight"] != 0).numpy() == features[:3]).all()
    assert (used(tree) == features).all()
    assert (tree.freeze().split_weight != before.split_weight).any()
    assert_close(tree.eval()(rows()), torch.tensor(tree.freeze().predict(rows())).float(), atol=1e-4, rtol=1e-4)


def test_no_computation_reads_a_masked_weight():
    tree = sparse_tree().eval()
    state = copy.deepcopy(tree.state_dict())
    expected = tree(rows())
    log_shares = tree.route_standardized(rows())
    state["split_weight"].masked_fill_(~tree.split_mask, 9)
    state["leaf_weight"].masked_fill_(~tree.leaf_mask, 9)
    assert_close(torch.func.functional_call(tree, state, rows()), expected)
    tree.split_weight.data.copy_(state["split_weight"])
    assert_close(tree.route_standardized(rows()), log_shares)


def test_a_further_call_chooses_among_the_features_left():
    tree = sparse_tree()
    features = used(tree)
    outputs = tree.eval()(rows())
    sparsify(tree, 5, 5)
    assert torch.equal(tree(rows()), outputs)
    assert (used_after_training(tree) == features).all()
    sparsify(tree, 1, 1)
    tighter = used_after_training(tree)
    assert (tighter.sum(axis=1) == 1).all()
    assert (tighter <= features).all()


@pytest.mark.parametrize("leaves", ["linear", "shared"])
def test_masks_travel_with_the_state(leaves):
    tree = sparse_tree(leaves)
    features = used(tree)
    dense = new_tree(leaves).state_dict()
    assert set(tree.state_dict()) - set(dense) == {"split_mask", "leaf_mask"}

    model = torch.nn.Sequential(new_tree(leaves))
    model.load_state_dict(safetensors.torch.load(safetensors.torch.save(torch.nn.Sequential(tree).state_dict())))
    model.load_state_dict({}, strict=False)
    empty = new_tree(leaves, device="meta")
    empty.load_state_dict(copy.deepcopy(tree.state_dict()), assign=True)
    for other in (model[0], empty, copy.deepcopy(tree).double().float(), pickle.loads(pickle.dumps(tree))):
        assert (used_after_training(other) == features).all()

    tree.load_state_dict(dense)
    assert_close(tree.state_dict(), dense)
    model[0].reset_parameters()
    assert used(model[0]).all()


def test_from_pretrained_brings_the_masks_only_if_there_are_some(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.heads = torch.nn.ModuleList([new_tree(), new_tree()])
            self.post_init()

    model = Model(Model.config_class())
    sparsify(model.heads[1], 2, 3)
    model.save_pretrained(tmp_path)
    loaded, report = Model.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_close(loaded.state_dict(), model.state_dict())
    assert (used_after_training(loaded.heads[1]) == used(model.heads[1])).all()


@pytest.mark.parametrize("leaves", ["linear", "shared"])
def test_refit_is_least_squares_within_each_leafs_features(leaves):
    tree = sparse_tree(leaves, dtype=torch.float64).eval()
    features = used(tree)
    x = rows(600).double()
    y = x[:, :3] * x[:, 3:]
    refit_leaves(tree, x, y)
    leaf = tree.leaf_index(x)
    for index in leaf.unique():
        own = leaf == index
        design = np.column_stack([np.ones(int(own.sum())), x[own][:, features[3 + index]]])
        assert_close(
            tree(x[own]).detach().numpy(), design @ np.linalg.lstsq(design, y[own].numpy())[0], atol=1e-5, rtol=0
        )


def test_refit_of_a_classifier_ignores_the_features_that_a_leaf_lacks():
    x = rows(400)
    tree = HardObliqueTree(WIDTH, 2, depth=0, leaves="linear", task="classification")
    sparsify(tree, max_features_per_leaf=2)
    kept = tree.leaf_mask.flatten()
    narrow = HardObliqueTree(2, 2, depth=0, leaves="linear", task="classification")
    labels = (x.sum(dim=1) > WIDTH).long()
    refit_leaves(tree, x, labels)
    refit_leaves(narrow, x[:, kept], labels)
    assert_close(tree.eval()(x), narrow.eval()(x[:, kept]), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("method", ["midpoint", "svm"])
def test_margins_widen_within_each_splits_features(method):
    tree = sparse_tree()
    x = rows(40)
    features = used(tree)
    leaf = tree.leaf_index(x)
    before = tree.freeze()
    adjust_margins(tree, x, method)
    assert (tree.freeze().split_threshold != before.split_threshold).any()
    assert (tree.freeze().split_weight != before.split_weight).any() == (method == "svm")
    tree.update_statistics(x * 3, keep_tree=True)
    assert (used(tree) == features).all()
    assert torch.equal(tree.leaf_index(x), leaf)


def tree_with_cancelling_weights():
    """Its largest weights are on two columns that are equal, and cancel."""
    tree = HardObliqueTree(WIDTH, 1, depth=1, normalize=False)
    tree.split_weight.data = torch.tensor([[5.0, -5.0, 1.0, 1.0, 0.0, 0.01]])
    x = rows(500)
    x[:, 1] = x[:, 0]
    return tree, x


def test_features_are_chosen_on_the_rows_last_trained_on_or_on_those_given():
    tree, x = tree_with_cancelling_weights()
    blind = copy.deepcopy(tree)
    given = copy.deepcopy(tree)
    leaf = tree.leaf_index(x)
    tree(x)
    remembering = copy.deepcopy(tree)
    sparsify(remembering, 2)
    sparsify(given, 2, x=x)
    with pytest.warns(UserWarning, match="no rows to fit on"):
        sparsify(blind, 2)
    for sparse in (remembering, given):
        assert used(sparse)[0].nonzero()[0].tolist() == [2, 3]
        assert (sparse.leaf_index(x) == leaf).float().mean() > 0.98
    assert used(blind)[0].nonzero()[0].tolist() == [0, 1]


def test_a_routers_rows_keep_their_leaves_whatever_its_balance_added():
    router = TreeRouter(WIDTH, 1)
    router.split_weight.data = torch.tensor([[5.0, -5.0, 1.0, 1.0, 0.0, 0.01]])
    _, x = tree_with_cancelling_weights()
    router(x)
    router.balance_offset.fill_(0.1)
    leaf = router.leaf_index(x)
    sparsify(router, 2)
    assert router.split_mask[0].nonzero().flatten().tolist() == [2, 3]
    assert (router.leaf_index(x) == leaf).float().mean() > 0.98
    with pytest.raises(ValueError, match="max_features_per_leaf must be None"):
        sparsify(router, 2, 2)


def test_unused_leaves_take_over_what_a_split_cannot_say():
    """x0 + x1 > 0 is best told by a staircase of single features, and the dense tree uses only its root."""
    tree = HardObliqueTree(2, 1, depth=3, normalize=False).eval()
    tree.split_weight.data.fill_(1)
    tree.split_threshold.data.fill_(100)[0] = 0
    tree.leaf_bias.data = (torch.arange(8.0) >= 4).float().unsqueeze(1)
    x = rows(500)[:, :2] - 1
    dense = tree(x)
    sparsify(tree, 1, x=x)
    assert (tree(x).round() == dense).float().mean() > 0.9  # one such split gets 0.75


def test_the_sample_of_rows_is_bounded_private_and_free_of_padding():
    tree = new_tree()
    size = len(pickle.dumps(tree))
    x = rows(1000)
    x[::2] = 777
    x[1] = torch.nan
    generator = torch.get_rng_state()
    for _ in range(40):
        tree(x, mask=x[:, 0] != 777)
    tree.eval()(x)
    kept = tree.recent_rows.rows()
    assert 1000 < len(kept) <= 4096
    assert len(kept.unique(dim=0)) == 499
    assert kept.max() < 777
    sparsify(copy.deepcopy(tree), 2)
    assert torch.equal(torch.get_rng_state(), generator)
    assert len(pickle.dumps(tree)) < size + 100


@pytest.mark.parametrize("name", ["max_features_per_split", "max_features_per_leaf"])
@pytest.mark.parametrize("limit", [0, -1, 1.5, True])
def test_a_bad_limit_is_named(name, limit):
    with pytest.raises(ValueError, match=f"{name}, unless it is None, must be an integer of at least 1, got {limit}"):
        sparsify(new_tree(), **{name: limit})


def test_a_call_that_fails_changes_nothing():
    tree = parametrizations.spectral_norm(new_tree(), "leaf_weight").eval()
    before = copy.deepcopy(tree.state_dict())
    with pytest.raises(ValueError, match="leaf_weight is pruned or parametrised"):
        sparsify(tree, 2, 2)
    with pytest.raises(ValueError, match="x must"):
        sparsify(tree, 2, x=torch.zeros(5, WIDTH + 1))
    with pytest.raises(TypeError, match="tree must be a HardObliqueTree or a TreeRouter"):
        sparsify(torch.nn.Sequential(tree), 2)
    assert_close(tree.state_dict(), before)


def test_a_model_is_refused_with_the_names_of_its_trees():
    model = torch.nn.ModuleDict({"router": TreeRouter(WIDTH, 1), "head": new_tree()})
    with pytest.raises(TypeError, match=r"got ModuleDict: pass one of its submodules \['router', 'head'\]"):
        sparsify(model, 2)
    with pytest.raises(TypeError, match=r"submodules \['head'\]"):
        adjust_margins(model, rows())
    with pytest.raises(TypeError, match=r"HardObliqueTree itself, got TreeRouter$"):
        adjust_margins(model.router, rows())


@pytest.mark.filterwarnings("error")
def test_no_limit_needs_no_rows():
    tree = new_tree()
    sparsify(tree)
    assert_close(tree.state_dict(), new_tree().state_dict())


def test_bounds_travel_with_the_state_as_masks_do():
    frozen = new_tree().freeze().replace(input_clip=[[-1] * WIDTH, [1] * WIDTH], leaf_bounds=np.zeros((2, 4, 3)))
    state = HardObliqueTree.from_frozen(frozen).state_dict()
    tree = new_tree(normalize=False)
    plain = copy.deepcopy(tree.state_dict())
    with pytest.raises(RuntimeError, match="size mismatch for input_clip"):
        tree.load_state_dict(state | {"input_clip": torch.zeros(2, 1)})
    tree.load_state_dict(state)
    tree.load_state_dict({}, strict=False)
    assert_close(tree.state_dict(), state)
    tree.load_state_dict(plain)
    assert_close(tree.state_dict(), plain)
