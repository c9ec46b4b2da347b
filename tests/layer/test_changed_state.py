"""A layer stays right, and trains on, after its shape or its statistics were changed."""

import copy

import pytest
import torch
from torch.nn.utils import parametrizations, prune

from raddt_layer import HardObliqueTree, sparsify

RAGGED = ((0, 1), 2)


@pytest.fixture
def x():
    torch.manual_seed(0)
    return 3 * torch.randn(50, 4) + 1


def layer(**options):
    return HardObliqueTree(4, backend="dense", **options)


def assert_same_state(tree, state):
    torch.testing.assert_close(tree.state_dict(), state, rtol=0, atol=0)


def test_a_layer_trains_in_a_loaded_shape_while_an_earlier_loss_is_alive(x):
    tree = layer()
    earlier_loss = tree(x).sum()
    earlier_loss.backward()
    tree.load_state_dict(layer(shape=RAGGED).state_dict())
    tree(x).sum().backward()
    assert tree.leaf_bias.grad.shape == (3, 1)


@pytest.mark.parametrize("shape", [None, RAGGED])
def test_a_layer_that_was_loaded_in_inference_mode_trains(x, shape):
    stored, tree = layer(shape=shape), layer()
    with pytest.warns(UserWarning, match="no rows"):
        sparsify(stored, 2)
    with torch.inference_mode():
        tree.load_state_dict(stored.state_dict())
    tree(x).sum().backward()
    assert tree.split_weight.grad.any()


def test_a_state_of_another_shape_and_width_changes_no_parameter():
    tree = layer(normalize=False)
    before = copy.deepcopy(tree.state_dict())
    with pytest.raises(RuntimeError, match="size mismatch for split_weight"):
        tree.load_state_dict(HardObliqueTree(5, shape=RAGGED, normalize=False).state_dict())
    with pytest.raises(RuntimeError, match="size mismatch for leaf_kept"):
        tree.load_state_dict(layer(shape=RAGGED, normalize=False).state_dict() | {"leaf_kept": torch.ones(8)})
    assert_same_state(tree, before)


def test_a_parametrised_layer_refuses_another_size():
    tree, stored = (parametrizations.weight_norm(layer(shape=shape), "split_weight") for shape in (None, RAGGED))
    before = copy.deepcopy(tree.state_dict())
    with pytest.raises(RuntimeError, match="size mismatch for parametrizations"):
        tree.load_state_dict(stored.state_dict())
    assert_same_state(tree, before)


@pytest.mark.parametrize("name", ["split_weight", "leaf_weight"])
@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, lambda *where: prune.l1_unstructured(*where, 0.3)])
def test_keep_tree_writes_through_pruning_and_parametrisations(x, wrap, name):
    tree = wrap(layer(leaves="linear", normalize="manual").eval(), name)
    before = tree(x)
    tree.update_statistics(x, keep_tree=True)
    torch.testing.assert_close(tree(x), before)


def test_keep_tree_changes_nothing_if_a_parametrisation_cannot_follow(x):
    tree = parametrizations.spectral_norm(layer(normalize="manual"), "split_weight").eval()
    before = copy.deepcopy(tree.state_dict())
    with pytest.raises(ValueError, match="cannot take the fitted values"):
        tree.update_statistics(x, keep_tree=True)
    assert_same_state(tree, before)
