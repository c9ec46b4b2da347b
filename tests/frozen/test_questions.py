"""`output_range`, `counterfactual` and the regions under them, against brute force and known answers."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import frozen_trees, random_children
from raw_cases import random_tree

from raddt_layer import Column, FrozenTree, OutputMap
from raddt_layer.export import to_rules
from raddt_layer.frozen.regions import needed_conditions, reachable_nodes

fewer = settings(max_examples=12)  # each solves dozens of linear programs
seeds = st.integers(0, 2**32)
TWO_ACTIONS = OutputMap("argmax", groups=[2])
STUMP = FrozenTree.from_arrays([[1, 0]], [0.1], np.eye(2), output_map=TWO_ACTIONS, class_names=["off", "on"])
LINE = FrozenTree.from_arrays(np.zeros((0, 2)), [], [[0]], [[[1, 0]]], feature_names=["a", "b"])


def is_refused(tree):
    return kind(tree) == "log_softmax" and tree.leaf_weight is not None and tree.n_outputs > 2


def kind(tree):
    return tree.output_map and tree.output_map.kind


def choices(tree, rows):
    outputs = tree.predict(rows)
    if kind(tree) == "log_softmax":
        return outputs.argmax(axis=-1, keepdims=True)
    return (outputs >= 0.5).astype(int) if kind(tree) == "sigmoid" else outputs


def is_discrete(tree):
    return kind(tree) in ("argmax", "log_softmax", "sigmoid") or bool(tree.output_map and tree.output_map.rounded)


def box_and_rows(tree, seed):
    """A box, with some sides closed to a point, and rows in it, many of them on its faces."""
    rng = np.random.default_rng(seed)
    low = rng.uniform(-3, 1, tree.n_features)
    high = low + rng.choice([0, 1, 4, 4], tree.n_features)
    return low, high, (low + (high - low) * rng.uniform(-0.3, 1.3, (3000, tree.n_features))).clip(low, high)


def check_range(tree, low, high, rows):
    """No row passes an extreme, and a row of the box reaches it. So it is the extreme."""
    found = tree.output_range(low, high)
    outputs = tree.predict(rows)
    assert (found.low <= outputs.min(axis=0) + 1e-9).all()
    assert (found.high >= outputs.max(axis=0) - 1e-9).all()
    for values, at in [(found.low, found.low_at), (found.high, found.high_at)]:
        finite = np.isfinite(values)
        assert ((at >= low) & (at <= high))[finite].all()
        for dtype in (np.float64, np.float32):
            reached = tree.predict(at.astype(dtype)).diagonal()
            np.testing.assert_allclose(reached[finite], values[finite], rtol=1e-4, atol=1e-4)
    return found


def check_counterfactual(tree, row, low, high, rows):
    """Each choice that one of `rows` gets is found, and no further away."""
    scale = 1 if tree.feature_scale is None else tree.feature_scale
    made = choices(tree, rows)
    found = []
    for wanted in np.unique(made, axis=0)[:3]:
        nearest = tree.counterfactual(row, wanted, low, high)
        assert ((nearest >= low) & (nearest <= high)).all()
        assert (choices(tree, nearest) == wanted).all()
        assert (choices(tree, nearest.astype(np.float32)) == wanted).all()
        distances = (np.abs(rows - row) / scale).sum(axis=1)[(made == wanted).all(axis=1)]
        assert (np.abs(nearest - row) / scale).sum() <= distances.min() * (1 + 1e-5) + 1e-4
        found.append(nearest)
    return found


@given(frozen_trees().filter(lambda tree: not is_refused(tree)), seeds, st.booleans())
def test_range_agrees_with_brute_force(tree, seed, is_open):
    low, high, rows = box_and_rows(tree, seed)
    check_range(tree, *((-np.inf, np.inf, 10 * rows) if is_open else (low, high, rows)))


@given(frozen_trees().filter(is_discrete), seeds)
def test_counterfactual_is_no_further_than_brute_force(tree, seed):
    low, high, rows = box_and_rows(tree, seed)
    check_counterfactual(tree, rows[0] + (seed % 2), low, high, rows)


@fewer
@given(seeds)
def test_ties_and_touching_borders_agree_with_a_grid(seed):
    """Small whole numbers make planes meet on the box's faces, and values tie at their bounds."""
    rng = np.random.default_rng(seed)

    def whole(*shape):
        return rng.integers(-1, 2, shape).astype(float)

    maps = [OutputMap("argmax", groups=[3]), OutputMap("clip", [-9] * 3, [9] * 3, rounded=True)]
    arrays = whole(4, 2), whole(4), whole(5, 3) / 2, whole(5, 3, 2)
    bounds = np.sort(whole(2, 5, 3), axis=0) if seed % 3 else None
    tree = FrozenTree.from_nodes(*random_children(4, rng).T, *arrays, leaf_bounds=bounds, output_map=maps[seed % 2])
    grid = np.array(list(itertools.product(np.linspace(-1, 1, 33), repeat=2)))
    found = check_range(tree, -1, 1, grid)
    assert (tree.predict(found.high_at).diagonal() == found.high).all()
    check_counterfactual(tree, grid[rng.integers(len(grid))], -1, 1, grid)


@fewer
@given(seeds, st.booleans(), st.booleans())
def test_rows_are_those_that_a_table_can_give(seed, linear, clipped):
    columns = [
        Column("age", "number", fill=0.25, marks_gaps=True),
        Column("smoker", "flag", fill=1),
        Column("zone", "category", ("a", "b", "c")),
        Column("size", "ordered", ("S", "M", "L", "XL"), fill=1, marks_gaps=True),
    ]
    cells = [None, *np.linspace(-3, 3, 61)], [False, True], "abc", [None, "S", "M", "L", "XL"]
    tree = random_tree(columns, n_values=2, linear=linear, clipped=clipped, seed=seed)
    rows = tree.encode(pd.DataFrame(itertools.product(*cells), columns=[column.name for column in columns]))
    found = check_range(tree, -3, 3, rows)
    nearest = check_counterfactual(tree.replace(output_map=TWO_ACTIONS), rows[seed % len(rows)], -3, 3, rows)
    for row in [*found.low_at, *found.high_at, *nearest]:
        assert (rows[:, 1:] == row[1:]).all(axis=1).any()
        assert row[0] == 0.25 or not row[1]


@fewer
@given(frozen_trees().filter(lambda tree: not is_refused(tree)), seeds, st.booleans())
def test_units_do_not_matter(tree, seed, states_them):
    low, high, _ = box_and_rows(tree, seed)
    rng = np.random.default_rng(seed)
    scale = 10.0 ** rng.integers(-12, 13, tree.n_features)
    center = scale * rng.choice([0, 1e4], tree.n_features)
    scaled = tree.fold_input_scaling(center, scale)
    scaled = scaled if states_them else scaled.replace(feature_center=None, feature_scale=None)
    found = scaled.output_range(center + scale * low, center + scale * high)
    np.testing.assert_allclose(found[:2], tree.output_range(low, high)[:2], atol=1e-6)
    np.testing.assert_allclose(scaled.predict(found.high_at).diagonal(), found.high, atol=1e-2)


def test_a_box_that_only_touches_a_leaf_reaches_it_on_the_left_alone():
    assert STUMP.output_range(-1, 0.1).high == 0
    assert STUMP.counterfactual([0, 0], "on", high=0.1) is None
    assert STUMP.counterfactual([1, 0], "off", low=[0.1, None]).tolist() == [0.1, 0]
    assert STUMP.output_range(-1, 0.1 + 1e-9).high == 1


def test_a_counterfactual_changes_only_what_it_must():
    nearest = STUMP.counterfactual([0, 0.3], "on")
    assert nearest[1] == 0.3
    assert 0.1 < nearest[0] < 0.1 + 1e-7
    assert STUMP.counterfactual([0.1, 0.3], 0).tolist() == [0.1, 0.3]


def test_a_counterfactual_allows_for_a_feature_that_float32_holds_coarsely():
    tree = STUMP.replace(split_weight=[[1, 1e-3]], split_threshold=[1.7e6 + 1])
    nearest = tree.counterfactual([0, 1.7e9 + 60], "on")  # float32 rounds the 60 away
    assert tree.predict(nearest) == tree.predict(nearest.astype(np.float32)) == 1
    assert 1 < nearest[0] < 1.1


def test_coming_back_from_beyond_the_clip_counts_as_distance():
    tree = STUMP.replace(split_weight=[[2, 1]], split_threshold=[1], input_clip=[[-1, -5], [1, 5]])
    np.testing.assert_allclose(tree.counterfactual([1.2, 0], "off"), [0.5, 0])
    np.testing.assert_allclose(tree.counterfactual([9, 0], "off"), [9, -1])


def test_open_boxes_and_boxes_beyond_the_clip():
    found = LINE.output_range({"a": 2})
    assert (found.low, found.high) == (2, np.inf)
    assert np.isnan(found.high_at).all()
    found = LINE.replace(input_clip=[[-1, -1], [1, 1]]).output_range(5, pd.Series({"b": 6}))
    assert (found.low, found.high, found.high_at.tolist()) == (1, 1, [[5, 5]])
    assert LINE.replace(output_map=OutputMap("exp")).output_range()[:2] == (0, np.inf)


def test_outputs_by_name_and_in_part():
    mapping = OutputMap("argmax", groups=[2, 2], offsets=[0, 5])
    tree = LINE.replace(leaf_bias=[[0, 0, 0, 0]], leaf_weight=[[[0, 0], [1, 0], [0, 0], [0, 1]]], output_map=mapping)
    tree = tree.replace(output_names=["gas", "turn"], class_names=["no", "yes", "no", "yes"])
    for output in ({"turn": "yes"}, [None, 6], ["no", 6]):
        assert tree.predict(tree.counterfactual([-1, -1], output)).tolist() == [0, 6]
    with pytest.raises(ValueError, match="output must be an integer"):
        tree.replace(output_map=replace(mapping, offsets=[0, 0])).counterfactual([0, 0], [None, 6])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LINE.output_range([0, 2], [1, 1]), "feature 'b' must have low ≤ high"),
        (lambda: LINE.output_range([0], 1), "low must be one number or a list of 2"),
        (lambda: LINE.output_range(0, np.nan), "high must hold finite numbers"),
        (lambda: LINE.output_range({"c": 0}), "each key of low must be one of"),
        (lambda: LINE.replace(feature_levels=[("z", "a"), ("z", "b")]).output_range(1, 1), "empty box"),
        (lambda: LINE.counterfactual([0, 0], 1), "continuous"),
        (lambda: STUMP.counterfactual([0, 0], "up"), "output must be one of"),
        (lambda: STUMP.counterfactual([0, 0], [0, 1]), "output must be a class or an action"),
        (lambda: STUMP.counterfactual([[0, 0]], 1), "row must have"),
        (lambda: STUMP.counterfactual([0, np.nan], 1), "row"),
        (
            lambda: LINE.replace(
                leaf_bias=[[0, 0, 0]], leaf_weight=np.ones((1, 3, 2)), output_map=OutputMap("log_softmax")
            ).output_range(),
            "not exact for the probabilities of 3 classes",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_omitted_bounds_are_the_trees_own():
    tree = LINE.replace(feature_bounds=[[0, -1], [40, 1]])
    for box, ends in [((), (0, 40)), (({"a": 3}, [None, 0]), (3, 40)), ((-np.inf,), (-np.inf, 40))]:
        assert tree.output_range(*box)[:2] == ends
    assert STUMP.replace(feature_bounds=[[-1, -1], [0, 0]]).counterfactual([0, 0], "on") is None
    with pytest.raises(ValueError, match="feature_bounds"):
        tree.output_range({"a": 50})


def test_a_row_may_name_its_features_and_levels():
    parts = {"feature_names": ["x", "g=a", "g=b"], "feature_levels": [None, ("g", "a"), ("g", "b")]}
    tree = FrozenTree.from_arrays([[0, 1, 0]], [0.5], [[0], [1]], **parts)
    assert tree.counterfactual({"g": "b", "x": 3}, 1).tolist() == [3, 1, 0]
    for row in {"g": "c", "x": 3}, {"g": "b"}, [3, "b"]:
        with pytest.raises(ValueError, match=r"^row"):
            tree.counterfactual(row, 1)


@pytest.mark.parametrize("far", [1e12, 1e14, 1e17, 1e21, 1e40])
def test_a_leaf_beyond_the_solvers_reach_is_not_called_dead(far):
    tree = FrozenTree.from_nodes([4, 5, 6, 7], [1, 2, 3, 8], np.ones((4, 1)), [1, 2, 3, far], np.eye(5)[:, [4]])
    assert reachable_nodes(tree).all()
    assert needed_conditions(tree)[3][-1]
    assert not reachable_nodes(tree, np.array([[0.0], [9.0]]))[-1]
    assert tree.output_range(0, 9).high == 0
    if far < 1e15:
        assert tree.output_range().high == 1
    else:
        with pytest.raises(ArithmeticError, match="try a smaller box"):
            tree.output_range()


def test_implied_conditions_and_dead_nodes():
    tree = FrozenTree.from_nodes([1, 2], [4, 3], [[1], [2]], [2, 4], [[0], [1], [2]])  # the same split twice
    assert reachable_nodes(tree).tolist() == [True, True, True, False, True]
    assert reachable_nodes(tree, np.array([[0.0], [2.0]])).tolist() == [True, True, True, False, False]
    assert needed_conditions(tree)[0].tolist() == [False, True]


@pytest.mark.parametrize(
    ("edges", "side"), [([0, 1e-6, 1e5, 1e6, 1e7], np.inf), ([1.7e12, 1.7e12 + 60], np.inf), ([1, 1.001], 9e19)]
)
def test_a_leaf_that_is_thin_beside_the_others_or_the_box_is_reached(edges, side):
    n = len(edges)
    left, right = np.arange(n, 2 * n), [*range(1, n), 2 * n]
    tree = FrozenTree.from_nodes(left, right, np.ones((n, 1)), edges, np.eye(n + 1)[:, [1]])
    assert reachable_nodes(tree, np.array([[-side], [side]])).all()
    assert needed_conditions(tree, np.array([[-side], [side]]))[1].all()
    assert tree.output_range(-side, side).high == 1
    assert tree.predict(tree.counterfactual([0], 1, -side, side)) == 1
    assert "left out" not in to_rules(tree.replace(feature_bounds=[[-1e30], [1e30]]))


def test_an_answer_about_a_masked_policy_says_what_it_leaves_out():
    with pytest.warns(UserWarning, match="another mask may force any action"):
        assert STUMP.replace(masked=True).counterfactual([0, 0], "on", high=0) is None
