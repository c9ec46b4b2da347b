"""The driver keeps only what wins, and nodes are the trees that their arrays are."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import random_children

from raddt_layer import topology
from raddt_layer.losses import SquaredError
from raddt_layer.trees.leaf_fits import LeafModel
from raddt_layer.trees.nodes import Dataset, Node, Split
from raddt_layer.trees.problem import Categories, Problem
from raddt_layer.trees.pruning import prune
from raddt_layer.trees.search import Subtree, offer, sweep, wander
from raddt_layer.trees.splits import Splits

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 3))
WEIGHT = RNG.random(300)
STEP = (X[:, :1] > 0) * 1.0
CONSTANT = LeafModel(SquaredError(), linear=False)


def random_splits(rng, n_splits):
    children, _ = topology.renumber(random_children(n_splits, rng))
    return Splits(children, rng.normal(size=(n_splits, 3)), rng.normal(size=n_splits))


def random_stump(subtree):
    yield subtree.node.stump(Split(subtree.rng.normal(size=3), 0.0))


@pytest.mark.parametrize("n_splits", [0, 1, 12])
def test_a_nodes_loss_is_that_of_weighted_means_in_the_leaves_that_have_rows(n_splits):
    splits, y = random_splits(np.random.default_rng(n_splits), n_splits), X[:, 0] * X[:, 1]
    root = Node.from_splits(splits, Dataset(Problem(X, y[:, None], WEIGHT, CONSTANT)))
    _, leaf = np.unique(splits.route(X), return_inverse=True)
    means = np.bincount(leaf, WEIGHT * y) / np.bincount(leaf, WEIGHT)
    assert root.loss == pytest.approx(WEIGHT @ (y - means[leaf]) ** 2)
    assert (root.to_splits().route(X) == leaf).all()


@pytest.mark.parametrize("members", [[True, False, True, False], [False, True, False, True]])
def test_a_set_is_a_plane_even_with_the_rows_that_have_no_level(members):
    code = np.arange(300) % 4
    raw = np.column_stack([X[:, 0], np.eye(4)[code, :3]])
    center, scale = raw.mean(axis=0), raw.std(axis=0)
    x = (raw - center) / scale
    categories = Categories.of([None, *[("kind", name) for name in "abc"]], center, scale)
    data = Dataset(Problem(x, STEP, WEIGHT, CONSTANT, categories=categories), by_column=True)
    weight, threshold = data.to_plane(Split(np.array([2.0, -1.5]), 0.3, {1: np.array(members)}))
    margins = 2 * x[:, 0] - 1.5 * np.take(members, code) - 0.3
    assert_allclose(x @ weight - threshold, margins)
    again = data.from_plane(weight, threshold)
    assert_allclose(data.positions(again, np.arange(300)) - again.threshold, margins)


def test_a_proposal_wins_by_its_loss_or_by_fewer_leaves():
    root = Node(Dataset(Problem(X, STEP, WEIGHT, CONSTANT)), np.arange(300))
    top = Subtree(root, 3, 8, np.random.default_rng(0))
    exact, useless = (Split(weight, 0.0) for weight in np.eye(3)[:2])
    larger = root.stump(useless)
    larger.extend(2, lambda *_: exact)
    assert offer(lambda _: [larger], top)
    assert (root.n_leaves, root.loss) == (4, 0)
    assert not offer(lambda _: [root.stump(useless)], top)
    assert offer(lambda _: [root.stump(exact)], top)
    assert (root.n_leaves, root.loss) == (2, 0)


def test_any_move_lowers_the_loss_within_the_depth():
    root = Node(Dataset(Problem(X, X[:, :1], WEIGHT, CONSTANT)), np.arange(300))
    top = Subtree(root, 3, 8, np.random.default_rng(0))
    losses = [root.loss]
    sweep(random_stump, top, after_level=lambda: losses.append(root.loss))
    assert root.to_splits().depth == len(losses) - 1 == 3
    losses += [root.loss for _ in wander(random_stump, top, budget=100)]
    assert len(losses) > 4
    assert (np.diff(losses) < 0).all()


def test_pruning_drops_the_splits_that_gain_nothing():
    root = Node(Dataset(Problem(X, STEP, WEIGHT, CONSTANT)), np.arange(300))
    root.extend(3, lambda _, depth: Split(np.eye(3)[3 - depth], 0.0))
    assert root.n_leaves == 8
    prune(root, max_leaves=8)
    assert (root.n_leaves, root.loss) == (2, 0)
