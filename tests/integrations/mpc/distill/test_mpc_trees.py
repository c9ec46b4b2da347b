"""The trees of one input, on a law whose pieces are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from raddt_integrations.mpc.distill import law_trees
from raddt_integrations.mpc.distill.fitting import Examples, Node, fit_leaf
from raddt_integrations.mpc.distill.pruning import pruned

X = np.column_stack([np.random.default_rng(0).uniform(-1, 1, (500, 2)), np.ones(500)])


def examples_of(values, limit):
    return Examples(X, values.clip(-limit, limit), np.full(len(X), -limit), np.full(len(X), limit))


def test_saturated_labels_do_not_bend_a_leaf():
    piece = np.array([1.0, -0.5, 0.1])
    leaf = fit_leaf(examples_of(X @ piece, limit=0.6), guesses=0.8 * piece[None])
    assert_allclose(leaf.piece, piece, atol=1e-3)  # the fit stops after a few steps


def test_differences_of_pieces_give_the_exact_law():
    pieces = np.array([[1.0, 0, 0], [-1, 0.5, 0], [0, -1, 0.1]])
    values = X @ pieces.T
    nodes = law_trees.grow(examples_of(values.max(axis=1), limit=9.0), pieces[values.argmax(axis=1)], max_leaves=8)
    assert_allclose(pruned(nodes, 8).predict(X[:, :2])[:, 0], values.max(axis=1), atol=1e-9)


@pytest.mark.parametrize(("max_leaves", "expected"), [(1, [0]), (2, [1, 2]), (3, [1, 5, 6]), (9, [3, 4, 5, 6])])
def test_pruning_keeps_the_splits_that_gain_most(max_leaves, expected):
    """Each node's constant is its place in the list. The split of node 1 gains 1, and that of node 2 gains 9."""
    nodes = [Node(error, np.array([0.0, place])) for place, error in enumerate([100, 1, 9, 0, 0, 0, 0])]
    for split, threshold, children in [(0, 0, (1, 2)), (1, -1, (3, 4)), (2, 1, (5, 6))]:
        nodes[split].plane = np.array([1.0, -threshold])
        nodes[split].children = children
    assert pruned(nodes, max_leaves).leaf_bias[:, 0].tolist() == expected
