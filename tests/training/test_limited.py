"""Splits of a few columns, and categorical columns as sets of levels."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.tree import DecisionTreeRegressor

from raddt_layer import fit_tree, topology
from raddt_layer.export import to_rules
from raddt_layer.kernels.fitting.rollouts import BinnedRows, greedy_worth
from raddt_layer.kernels.layout import LARGEST_DIFFERENCE, LEAST_ENTROPY, LEAST_SQUARES
from raddt_layer.training import fit
from raddt_layer.trees.cuts import binned_cuts
from raddt_layer.trees.selection import select_columns

RNG = np.random.default_rng(0)
NUMBERS = RNG.normal(size=(600, 2))
STATE = RNG.integers(11, size=600)  # the twelfth level never occurs
COLOR = RNG.integers(3, size=600)
X = np.column_stack([NUMBERS, np.eye(12)[STATE], np.eye(3)[COLOR]])
LEVELS = [None, None, *[("state", str(level)) for level in range(12)], *[("color", level) for level in "rgb"]]
COLUMN = np.repeat(np.arange(4), [1, 1, 12, 3])
IN_SET = np.isin(STATE, [3, 7, 10])
Y = NUMBERS[:, 0] * IN_SET + 2 * (COLOR == 1) + (NUMBERS[:, 1] + IN_SET > 0.5)


def fitted(y=Y, x=X, **options):
    defaults = {"depth": 8, "max_features_per_split": 2, "max_leaf_nodes": 4, "effort": 0.1, "feature_levels": LEVELS}
    return fit_tree(x, y, seed=0, **(defaults | options))


def n_columns(weight):
    return max(len(set(COLUMN[row != 0])) for row in weight)


def side_score(y, weight, criterion):
    mean = weight @ y / weight.sum()
    return weight.sum() * (mean @ mean if criterion == LEAST_SQUARES else mean @ np.log(mean))


@given(st.integers(0, 1000), st.sampled_from([LEAST_SQUARES, LEAST_ENTROPY, LARGEST_DIFFERENCE]))
def test_binned_cuts_are_those_of_a_literal_search(seed, criterion):
    rng = np.random.default_rng(seed)
    values, y, weight = rng.integers(30, size=40), rng.dirichlet([1, 1], 40), rng.random(40)

    def gain(threshold):
        left = values <= threshold
        if criterion == LARGEST_DIFFERENCE:
            return abs(np.where(left, weight, -weight) @ y[:, 0])
        sides = sum(side_score(y[side], weight[side], criterion) for side in (left, ~left))
        return sides - side_score(y, weight, criterion)

    (found,), (threshold,) = binned_cuts(values[None], np.column_stack([weight, y * weight[:, None]]), criterion, 2)
    assert_allclose([found, gain(threshold)], max(map(gain, np.unique(values)[:-1])))


@pytest.mark.parametrize("price", [0.5, 5.0])
def test_a_rollout_is_worth_what_pruned_cart_saves(price):
    bins = np.random.default_rng(1).integers(16, size=(600, 3), dtype=np.uint8)
    y = np.sin(bins[:, 0] / 3) * bins[:, 1] / 4 + NUMBERS[:, 0] / 10
    rows = BinnedRows(bins, np.zeros(3, bool), np.column_stack([np.ones(600), y]), y**2)
    cart = DecisionTreeRegressor(max_depth=4, ccp_alpha=price / 600).fit(bins, y)
    n_splits = cart.get_n_leaves() - 1
    saved = 600 * y.var() - np.sum((cart.predict(bins) - y) ** 2)
    assert_allclose(greedy_worth(rows, np.arange(600), price, 4), (saved - price * n_splits, n_splits))


def test_columns_are_selected_whole():
    x = X - X.mean(axis=0)
    y = (Y - Y.mean())[:, None]
    chosen = np.zeros(len(COLUMN), bool)
    for size in (1, 2, 3):
        trials = [chosen | (column == COLUMN) for column in range(4)]
        chosen = min(trials, key=lambda used: np.sum((x[:, used] @ np.linalg.lstsq(x[:, used], y)[0] - y) ** 2))
        assert_array_equal(select_columns((x.T @ x)[None], (x.T @ y)[None], size, COLUMN)[0], chosen)


def test_one_split_finds_the_best_of_all_sets():
    y = np.random.default_rng(2).normal(size=11)[STATE]
    sides = (np.array([*members, False])[STATE] for members in itertools.product([False, True], repeat=10))
    least = min(side.mean() * y[side].var() + (~side).mean() * y[~side].var() for side in sides if side.any())
    assert fitted(y, depth=1, max_features_per_split=1).loss == pytest.approx(least)


def test_a_set_enters_a_sum_as_one_term():
    result = fitted(NUMBERS[:, 0] + 1.5 * IN_SET > 0.5, depth=1, effort=0.3)
    assert result.loss < 0.005
    assert "*[state in {3, 7, 10}]" in to_rules(result.tree)


def test_a_rare_level_is_not_placed_by_noise():
    state = np.append(np.repeat([0, 1], [450, 149]), 2)
    y = np.append((state[:-1] == 1) + NUMBERS[:-1, 0], 1.2)  # the one row of level 2 lies on the side of level 1
    tree = fitted(y, np.eye(3)[state], depth=1, max_features_per_split=1, feature_levels=LEVELS[-3:]).tree
    first, second, rare = tree.leaf_index(np.eye(3))
    assert rare == first != second


def test_many_levels_of_noise_lose_to_a_weak_number():
    x = np.column_stack([NUMBERS[:, 0], np.eye(200)[np.arange(600) % 200]])
    levels = [None, *[("name", str(level)) for level in range(200)]]
    y = (NUMBERS[:, 0] > 0) + 1.5 * NUMBERS[:, 1]
    tree = fitted(y, x, depth=1, max_features_per_split=1, feature_levels=levels).tree
    assert np.flatnonzero(tree.split_weight[0]).tolist() == [0]


@pytest.mark.parametrize(
    "options",
    [
        {"leaves": "linear"},
        {"leaves": "linear", "task": "classification"},
        {"task": "classification", "sample_weight": COLOR},
        {"regularize": True},
        {"leaves": "linear", "streamed": True},
    ],
)
def test_limits_count_columns(options, monkeypatch):
    options = dict(options)
    if options.pop("streamed", False):
        monkeypatch.setattr(fit, "_is_large", lambda *_: True)
    tree = fitted(Y > 1.5 if "task" in options else Y, max_features_per_leaf=2, **options).tree
    assert tree.feature_levels == tuple(LEVELS)
    assert 2 <= tree.n_leaves <= 4
    assert n_columns(tree.split_weight) <= 2
    assert all(len(set(row[column == COLUMN]) - {0}) <= 1 for row in tree.split_weight for column in (2, 3))
    assert tree.leaf_weight is None or n_columns(tree.leaf_weight.any(axis=1)) == 2


def test_every_term_moves_a_row():
    tree = fitted(max_leaf_nodes=10, max_features_per_split=3).tree
    rows = topology.rows_by_node(np.column_stack([tree.left, tree.right]), tree.leaf_index(X))
    for split, feature in np.argwhere(tree.split_weight):
        x = X[rows[split]]
        margin = x @ tree.split_weight[split] - tree.split_threshold[split]
        assert ((margin > 0) != (margin - x[:, feature] * tree.split_weight[split, feature] > 0)).any()


@pytest.mark.parametrize("max_leaf_nodes", [4, None])
def test_one_column_wins_a_tie(max_leaf_nodes):
    y = (NUMBERS > 0.3) @ [1, 2]
    result = fitted(y, NUMBERS, max_leaf_nodes=max_leaf_nodes, feature_levels=None)
    assert result.loss < 1e-12
    assert np.count_nonzero(result.tree.split_weight, axis=1).max() == 1


@pytest.mark.parametrize("seed", range(3))
def test_a_lopsided_tree_is_at_least_cart(seed):
    rng = np.random.default_rng(seed)
    x, weight = rng.normal(size=(400, 4)), rng.random(400)
    y = np.column_stack([np.exp(2 * x[:, 0]), x[:, 1] * x[:, 2]])
    cart = DecisionTreeRegressor(max_leaf_nodes=12).fit(x, y, weight)
    result = fitted(
        y, x, depth=12, max_leaf_nodes=12, max_features_per_split=1, sample_weight=weight, feature_levels=None
    )
    assert result.loss <= np.average((cart.predict(x) - y) ** 2, axis=0, weights=weight).mean() * (1 + 1e-9)


def test_looking_ahead_finds_what_no_single_cut_shows():
    selector, first, second, hint = np.array(list(itertools.product([0.0, 1.0], repeat=4))).T
    x = np.column_stack([selector, first, second, hint])
    y = np.where(selector, first, second)  # a cut on the selector gains nothing at once
    assert fitted(y, x, max_features_per_split=1, effort=1e-3, feature_levels=None).loss < 1e-12


def test_linear_leaves_are_cut_at_the_kink():
    y = np.abs(NUMBERS[:, 0] - 0.4) + 5 * NUMBERS[:, 1]
    tree = fitted(y, leaves="linear", max_leaf_nodes=2, max_features_per_split=1, max_features_per_leaf=2).tree
    assert tree.split_threshold[0] / tree.split_weight[0, 0] == pytest.approx(0.4, abs=0.02)


def test_a_fit_goes_on_from_its_sets():
    first = fitted()
    again = fitted(init=first.tree, effort=0)
    assert again.history[0].exact_loss == pytest.approx(first.loss)
    with pytest.raises(ValueError, match="init must keep to max_features_per_split=1"):
        fitted(init=first.tree, max_features_per_split=1)


@pytest.mark.parametrize(
    ("levels", "message"),
    [
        (LEVELS[1:], "feature_levels must be a list of 17 entries"),
        ([("rate", "high"), *LEVELS[1:]], "levels of 'rate', so they must be 0 or 1"),
        ([*LEVELS[:-1], ("state", "blue")], "levels of 'state', so they must be 0 or 1, with at most one 1"),
    ],
)
def test_levels_must_describe_the_features(levels, message):
    with pytest.raises(ValueError, match=message):
        fitted(feature_levels=levels)
