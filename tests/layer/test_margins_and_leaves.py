import copy
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import random_layer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import SVC
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

from raddt_layer import FrozenTree, HardObliqueTree, adjust_margins, refit_leaves


def layer(weight, threshold):
    frozen = FrozenTree.from_arrays(weight, threshold, np.zeros((len(threshold) + 1, 1)))
    return HardObliqueTree.from_frozen(frozen, dtype=torch.float64).eval()


@given(st.integers(0, 999), st.sampled_from(["midpoint", "svm"]), st.booleans(), st.booleans())
def test_no_row_changes_leaf(seed, method, normalize, on_a_grid):
    torch.manual_seed(seed)
    tree, x = random_layer(depth=4, normalize=normalize), 2 * torch.randn(3, 60, 5)
    x = x.round() if on_a_grid else x
    tree(x)
    before, thresholds = tree.leaf_index(x), tree.split_threshold.clone()
    adjust_margins(tree, x, method)
    assert torch.equal(tree.leaf_index(x), before)
    assert not torch.equal(tree.split_threshold, thresholds)


@pytest.mark.parametrize("method", ["midpoint", "svm"])
def test_zero_and_one_sided_splits_stay(method):
    tree = layer([[2.0], [0.0], [1.0]], [0.1, 0.0, 50.0])
    adjust_margins(tree, [[-1.0], [0.0], [3.0], [4.0]], method)
    assert_allclose(tree.split_weight.detach(), [[2], [0], [1]])
    assert_allclose(tree.split_threshold.detach(), [3, 0, 50])


def test_svm_is_the_plane_of_maximum_margin():
    tree, x = layer([[1.0, 0.0, 0.0]], [0.2]), np.random.default_rng(0).normal(size=(40, 3))
    peer = SVC(kernel="linear", C=1e9, tol=1e-8).fit(x, x[:, 0] > 0.2)
    adjust_margins(tree, x, "svm")
    plane = np.append(peer.coef_, -peer.intercept_) / np.linalg.norm(peer.coef_)
    assert_allclose([*tree.split_weight[0].tolist(), tree.split_threshold.item()], plane, atol=1e-4)


def test_weighted_means_and_empty_leaves():
    tree, x, y = layer([[1.0]] * 3, [0.0, -1.5, 9.0]), [[-2.0], [-1.0], [1.0], [2.0], [20.0]], [1, 2, 3, 7, 99]
    refit_leaves(tree, x, y, [1, 1, 3, 1, 0])
    assert_allclose(tree.leaf_bias.detach()[:, 0], [1, 2, 4, 4])


def test_shrinkage_pulls_toward_the_parent():
    tree = layer([[1.0]], [0.0])
    refit_leaves(tree, [[-1.0], [1.0]], [0, 12], shrinkage=2)
    assert_allclose(tree.leaf_bias.detach()[:, 0], [4, 8])


@pytest.mark.parametrize("normalize", [False, True])
def test_least_squares_with_awkward_columns(normalize):
    tree = HardObliqueTree(5, 2, 1, leaves="linear", normalize=normalize, dtype=torch.float64)
    x = torch.randn(400, 3, dtype=torch.float64) * torch.tensor([1, 1e-4, 1])
    x, y = torch.column_stack([x, x[:, 0], torch.full((400,), 5.0)]), torch.randn(400, 2) + 1e4 * x[:, 1:2]
    tree.split_threshold.data[:] = 5 * tree.split_weight[0, 4] * (not normalize)
    tree(x)
    refit_leaves(tree, x, y)
    for leaf in (0, 1):
        rows = tree.leaf_index(x) == leaf
        assert_allclose(
            tree.eval()(x[rows]).detach(),
            Ridge(0, solver="svd").fit(x[rows, :3], y[rows]).predict(x[rows, :3]),
            atol=1e-5,
        )


def test_class_frequencies_are_smoothed():
    tree = HardObliqueTree(1, 3, 0, task="classification").eval()
    refit_leaves(tree, torch.randn(100, 1), torch.arange(100) < 25)
    assert_close(tree(torch.zeros(1)).exp(), torch.tensor([0.75, 0.25, 0]), atol=1e-3, rtol=0)
    assert tree.leaf_bias.isfinite().all()


def test_logistic_regression():
    tree, x = HardObliqueTree(3, 3, 0, leaves="linear", task="classification").eval(), torch.randn(2000, 3)
    y = (x + torch.randn(2000, 3)).argmax(dim=1)
    refit_leaves(tree, x, y)
    assert_allclose(tree(x).exp().detach(), LogisticRegression(C=10).fit(x, y).predict_proba(x), atol=3e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda tree: adjust_margins(tree, [[0.0]], "mean"), "method must be one of"),
        (lambda tree: adjust_margins(tree, [[np.inf]]), "x must be finite, got infinity in row 0"),
        (lambda tree: adjust_margins(tree, np.zeros((0, 1))), "at least one row"),
        (lambda tree: refit_leaves(tree, [[0.0], [1.0]], [0, np.nan]), "y must be finite, got NaN in row 1"),
        (lambda tree: refit_leaves(tree, [[0.0], [1.0]], [0]), r"y must have shape \(2,\)"),
        (lambda tree: refit_leaves(tree, [[0.0]], [0], [0]), "sample_weight must be positive"),
    ],
)
def test_bad_input_changes_nothing(call, message):
    tree = layer([[1.0]], [0.5])
    before = tree.freeze()
    with pytest.raises(ValueError, match=message):
        call(tree)
    assert tree.freeze() == before


WRAPPERS = {
    "full mask": prune.identity,
    "weight norm": parametrizations.weight_norm,
    "pruned": partial(prune.l1_unstructured, amount=0.5),
    "no inverse": lambda tree, name: parametrize.register_parametrization(tree, name, torch.nn.Tanh()),
    "hooked weight norm": torch.nn.utils.weight_norm,
}


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", ["split_weight", "split_threshold", "leaf_bias", "leaf_weight"])
@pytest.mark.parametrize(
    ("call", "written"),
    [
        (lambda tree, x: refit_leaves(tree, x, x[:, :3].square()), "leaf_"),
        (adjust_margins, "split_threshold"),
        (partial(adjust_margins, method="svm"), "split_"),
    ],
)
def test_pruned_and_parametrised_layers_are_fitted_as_plain_ones_or_refused(wrapper, name, call, written):
    tree, x = random_layer(depth=2, leaves="linear", normalize=False), 3 * torch.randn(200, 5)
    WRAPPERS[wrapper](tree, name)
    for parameter in tree.parameters():  # as an optimiser's step does, after the last forward pass
        parameter.data += 0.1 * torch.randn_like(parameter)
    if name.startswith(written) and wrapper not in ("full mask", "weight norm"):
        before = copy.deepcopy(tree.state_dict())
        with pytest.raises(ValueError, match=f"{name} is pruned or parametrised"):
            call(tree, x)
        assert_close(tree.state_dict(), before, atol=0, rtol=0)
        return
    plain = HardObliqueTree.from_frozen(tree.freeze())
    call(plain, x)
    call(tree, x)
    assert_close(tree(x), plain(x), atol=1e-3, rtol=1e-3)


def test_a_refit_after_a_custom_loss_says_what_it_fits():
    tree, x = HardObliqueTree(2), torch.randn(50, 2)
    absolute_error = partial(torch.nn.functional.l1_loss, reduction="none")
    with warnings.catch_warnings(action="error"), torch.no_grad():  # a score is not training
        tree.expected_loss(x, x[:, 0], loss=absolute_error)
        refit_leaves(tree, x, x[:, 0])
    tree.expected_loss(x, x[:, 0], loss=absolute_error).backward()
    with pytest.raises(ValueError, match="fits means with loss=None"):
        refit_leaves(tree, x, x[:, 0])
