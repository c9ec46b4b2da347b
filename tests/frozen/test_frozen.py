import copy
import dataclasses
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal
from oracle import frozen_trees, rows_for, walk

from raddt_layer import FrozenTree, OutputMap, fit_tree
from raddt_layer.frozen.fields import FIELDS

STUMP = FrozenTree.from_arrays([[1.0, 2.0]], [3.0], [[10.0], [20.0]])


@given(frozen_trees())
def test_predict_is_the_literal_walk(tree):
    x = rows_for(tree)
    leaves, values = zip(*(walk(tree, row) for row in x), strict=True)
    assert_array_equal(tree.leaf_index(x), leaves)
    assert_allclose(tree.predict(x), values, atol=1e-12)
    assert_array_equal(tree.predict(x[::-1])[::-1], [tree.predict(row) for row in x])
    assert tree.predict(x[:0]).shape == (0, tree.n_outputs)


@given(frozen_trees())
def test_a_row_that_is_not_finite_gives_nan(tree):
    x = rows_for(tree, 4)
    x[:3, -1] = np.nan, np.inf, -np.inf
    assert (tree.leaf_index(x) == -1).tolist() == np.isnan(tree.predict(x)).all(axis=1).tolist() == [1, 1, 1, 0]


def test_ties_go_left():
    assert STUMP.leaf_index([[1, 1], [1, 1 + 1e-15], [1e200, 0]]).tolist() == [0, 1, 1]


def test_nodes_are_put_in_the_standard_order():
    tree = FrozenTree.from_nodes([1, 4], [2, 3], [[1], [1]], [5, 0], [[30], [20], [10]])
    assert (tree.left.tolist(), tree.right.tolist(), tree.depth) == ([1, 2], [4, 3], 2)
    assert tree.leaf_bias.tolist() == tree.predict([[-1], [1], [6]]).tolist() == [[10], [20], [30]]


@given(frozen_trees())
def test_fold_input_scaling(tree):
    x, center, scale = rows_for(tree), np.arange(tree.n_features) * 100.0, np.arange(tree.n_features) + 0.5
    assert_allclose(tree.fold_input_scaling(center, scale).predict(x * scale + center), tree.predict(x), atol=1e-9)


@given(frozen_trees())
def test_pruning_keeps_the_predictions_of_the_other_leaves(tree):
    x = rows_for(tree)
    pruned, spared = tree.prune(range(1, tree.n_leaves, 2)), tree.leaf_index(x) % 2 == 0
    assert pruned.n_leaves == (tree.n_leaves + 1) // 2
    assert_array_equal(pruned.predict(x[spared]), tree.predict(x[spared]))
    if tree.leaf_share is not None:
        assert pruned.node_share[0] == pytest.approx(1)
        assert (pruned.leaf_share >= tree.leaf_share[::2] - 1e-12).all()


@pytest.mark.parametrize("labels", [[2019, 2020, 2021], [0, 1, 2], [2, 0, 1], ["a", 1, 2.5], [("a", 1), ("a", 2), "b"]])
def test_reordered_columns_are_refused_whatever_their_labels(labels):
    x = np.random.default_rng(0).normal(size=(30, 3))
    table = pd.DataFrame(x, columns=labels)
    tree = fit_tree(table, x[:, 0], depth=0, leaves="linear", effort=0, seed=0).tree
    assert_array_equal(tree.predict(table), tree.predict(x))
    assert_array_equal(tree.predict(table.iloc[0]), tree.predict(x[0]))
    for reordered in (table.iloc[:, [1, 2, 0]], table.iloc[0, [1, 2, 0]]):
        with pytest.raises(ValueError, match="in this order"):
            tree.predict(reordered)


def test_labels_that_say_nothing_about_the_order_are_accepted():
    assert STUMP.predict(pd.DataFrame([[0, 0]], columns=[1, 2])) == 10
    assert STUMP.replace(feature_names=[1, 2]).predict(pd.DataFrame([[0, 0]])) == 10


def test_it_is_immutable_and_so_are_its_copies():
    weight = np.array([[1.0, 2.0]])
    tree = STUMP.replace(split_weight=weight)
    weight[:] = 0
    for twin in (tree, copy.deepcopy(tree), pickle.loads(pickle.dumps(tree))):
        assert twin == STUMP
        with pytest.raises(ValueError, match="WRITEABLE"):
            twin.left.flags.writeable = True
        with pytest.raises(AttributeError):
            twin.leaf_bias = weight


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: STUMP.predict([[1, 2, 3]]), r"X must have shape \(..., 2\)"),
        (lambda: STUMP.predict([["a", "b"]]), "X must hold real numbers"),
        (lambda: STUMP.replace(feature_names=["a", "b"]).predict(pd.DataFrame({"b": [1], "a": [2]})), "in this order"),
        (lambda: STUMP.replace(feature_names="ab"), "feature_names must be a sequence of 2 names"),
        (lambda: STUMP.replace(leaf_bias=[[np.nan], [0]]), "leaf_bias must be finite"),
        (lambda: STUMP.replace(left=[0]), "from 1 to 2, got 0"),
        (lambda: STUMP.replace(left=[2]), "each node once"),
        (lambda: STUMP.replace(input_clip=[[1, 1], [0, 2]]), "low ≤ high"),
        (lambda: STUMP.replace(output_map=OutputMap("log_softmax")), "at least 2 values"),
        (lambda: STUMP.replace(output_map=OutputMap("argmax", groups=[2])), "is for 2 values"),
        (lambda: STUMP.prune([0, 1]), "spare at least one"),
        (lambda: STUMP.fold_input_scaling([0, 0], [1, 0]), "scale must be positive"),
        (lambda: OutputMap("tanh"), "takes"),
        (lambda: FrozenTree.from_arrays(np.eye(2), [0, 0], np.eye(3)), r"2\*\*depth - 1"),
        (lambda: FrozenTree.from_nodes([2, 1], [3, 4], np.eye(2), [0, 0], np.eye(3)), "cycle"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_table_of_fields_matches_the_attributes():
    assert sorted(FIELDS) == sorted(field.name for field in dataclasses.fields(FrozenTree))
