"""The trees of one input, on a law whose pieces are known."""

import numpy as np
from numpy.testing import assert_allclose
from raddt_integrations.mpc.distill import exact_pieces
from raddt_integrations.mpc.distill.exact_pieces import Examples

X = np.column_stack([np.random.default_rng(0).uniform(-1, 1, (500, 2)), np.ones(500)])


def examples_of(values, limit):
    return Examples(X, values.clip(-limit, limit), np.full(len(X), -limit), np.full(len(X), limit))


def test_saturated_labels_do_not_bend_a_leaf():
    piece = np.array([1.0, -0.5, 0.1])
    _, (fitted,) = examples_of(X @ piece, limit=0.6).fit(guesses=0.8 * piece[None])
    assert_allclose(fitted, piece, atol=1e-3)  # the fit stops after a few steps


def test_differences_of_pieces_give_the_exact_law():
    pieces = np.array([[1.0, 0, 0], [-1, 0.5, 0], [0, -1, 0.1]])
    values = X @ pieces.T
    sizes = [1, 2, 8]
    trees = exact_pieces.trees(examples_of(values.max(axis=1), limit=9.0), pieces[values.argmax(axis=1)], sizes)
    errors = [np.square(tree.predict(X[:, :2])[:, 0] - values.max(axis=1)).mean() for tree in trees]
    assert all(tree.n_leaves <= size for tree, size in zip(trees, sizes, strict=True))
    assert errors[0] > errors[1] > 1e-18 > errors[2]
