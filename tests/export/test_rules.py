import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal
from oracle import HOSTILE_NAMES, frozen_trees, rows_for

from raddt_layer import FrozenTree, OutputMap
from raddt_layer.export import explain, to_rules

TREE = FrozenTree.from_nodes(
    [2, 3],
    [1, 4],
    [[2, 0], [0.5, -1]],
    [2e-7, 3],
    [[5], [0], [1]],
    [[[0, 0]], [[2, 3]], [[0, -1]]],
    feature_names=["a", "b"],
    output_names=["cost"],
    leaf_share=[0.5, 0.496, 0.004],
    feature_center=[1, 1],
    feature_scale=[10, 1],
)


def test_nested_rules():
    assert to_rules(TREE, units={"b": "kg", "cost": "€"}).splitlines() == [
        "IF a <= 1e-07 THEN",
        "    cost [€] = 5  # 50% of rows",
        "ELSE",
        "    IF a - 2*b [kg] <= 6 THEN",
        "        cost [€] = 2*a + 3*b [kg]  # 50% of rows",
        "    ELSE",
        "        cost [€] = -b [kg] + 1  # 0.4% of rows",
    ]


@pytest.mark.parametrize(
    ("name", "weight", "threshold", "center", "scale", "conditions"),
    [
        ("zone=city", 1, 0.5, 0.2, 0.4, ["[zone=city] is false", "[zone=city] is true"]),
        ("sex!=male", 1, 0.5, 0.2, 0.4, ["[sex!=male] is false", "[sex!=male] is true"]),
        ("paid", -2, -1, 0.5, 0.5, ["paid is true", "paid is false"]),
        ("share", 1, 0.5, 0.5, 0.3, ["share <= 0.5", "share > 0.5"]),
        ("year", 1, 2023.682, 2022, 2, ["year <= 2023.682", "year > 2023.682"]),
    ],
)
def test_a_split_on_one_feature_reads_plainly(name, weight, threshold, center, scale, conditions):
    parts = {"feature_names": [name], "feature_center": [center], "feature_scale": [scale]}
    tree = FrozenTree.from_arrays([[weight]], [threshold], [[0], [1]], **parts)
    assert re.findall("IF (.*)", to_rules(tree, style="flat")) == conditions
    assert f"# {name} = 1," in str(explain(tree, [1]))


def test_a_level_is_printed_while_it_describes_its_feature():
    tree = FrozenTree.from_arrays(
        [[1, 0]], [0.5], [[0], [1]], feature_names=["zone=city", "b"], feature_levels=[("zone", "city"), None]
    )
    for same in (tree.replace(feature_names=["zone=city", "c"]), tree.fold_input_scaling([0, 3], [1, 2])):
        assert to_rules(same).startswith("IF zone is not city THEN")
    assert tree.prune([0]).feature_levels == tree.feature_levels
    assert to_rules(tree.replace(feature_names=["urban", "b"])).startswith("IF urban <= 0.5 THEN")
    assert to_rules(tree.replace(feature_names=None)).startswith("IF x0 <= 0.5 THEN")
    assert to_rules(tree.fold_input_scaling(0, 1.5)).startswith("IF [zone=city] <= 0.75 THEN")


def test_the_ranges_of_a_fitted_tree_take_one_line():
    first = to_rules(TREE.replace(input_clip=[[-1, -2], [3, 4]])).splitlines()[0]
    assert first == (
        "An extreme value is capped at these limits, which are not the range of the data: "
        "a from -1 to 3; b from -2 to 4."
    )


def run_flat_rules(text, row):
    """Reads the text as a person would."""
    variables, fired = {f"x{j}": value for j, value in enumerate(row)}, []
    for rule in re.findall(r"^(?:IF|ALWAYS).*?(?=\n\n|\Z)", text, re.DOTALL | re.MULTILINE):
        if all(eval(condition, variables) for condition in re.findall(r"^(?:IF|AND) (.*)", rule, re.MULTILINE)):
            fired.append([eval(formula, variables) for formula in re.findall(r"y\d* = (.*)", rule)])
    (only,) = fired
    return only


@given(frozen_trees(plain=True))
def test_the_rules_are_the_tree(tree):
    x, text = rows_for(tree, 10), to_rules(tree, style="flat", digits=15)
    assert_allclose([run_flat_rules(text, row) for row in x], tree.predict(x), atol=1e-9)


def test_rounding_is_measured_on_the_given_rows():
    tree, x = FrozenTree.from_arrays([[1]], [1.26], [[0], [1]]), [[1.0], [1.28], [2.0]]
    assert "of 3 rows, 1 reaches another leaf" in to_rules(tree, digits=2, x=x)
    assert "of 6 rows, 2 reach another leaf" in to_rules(tree, digits=2, x=x * 2)
    assert "of 1 row, 0 reach another leaf" in to_rules(tree, digits=2, x=x[:1])
    assert "Rounding" in to_rules(tree, digits=2)
    assert "Rounding" not in to_rules(tree, digits=3)


def test_timestamps_keep_their_digits():
    tree = FrozenTree.from_arrays([[1]], [0.5], [[0], [1]], [[[2]], [[0]]]).fold_input_scaling([1_700_000_123], [3600])
    text = to_rules(tree, style="flat")
    assert "IF x0 <= 1700001923\nTHEN y = 0.0005556*(x0 - 1700000000)" in text
    assert run_flat_rules(text, [1_700_001_023]) == pytest.approx([0.5], abs=1e-3)


def test_years_and_one_hot_names_cannot_be_misread():
    tree = FrozenTree.from_arrays(
        [[1, 0]], [2023.5], [[1700000100], [0]], [[[0, 0]], [[0, 2]]], feature_names=["year", "zone=a"]
    )
    assert str(tree).splitlines()[1:] == ["IF year <= 2023.5 THEN", "    y = 1700000100", "ELSE", "    y = 2*[zone=a]"]


def test_classes_and_actions():
    tree = FrozenTree.from_arrays(np.empty((0, 1)), [], [np.log([0.1, 0.2, 0.7])], class_names=["p", "q", "r"])
    assert to_rules(tree.replace(output_map=OutputMap("log_softmax"))) == "r (probability 0.7)"
    actions = tree.replace(output_map=OutputMap("argmax", groups=[2, 1], offsets=[-1, 5]))
    assert to_rules(actions) == "action0 = q\naction1 = r"
    assert to_rules(actions.replace(class_names=None), style="flat") == "ALWAYS action0 = 0\n     action1 = 5"


@given(frozen_trees())
def test_any_tree_prints_and_explains(tree):
    text = to_rules(tree)
    left_out = {int(leaf) for leaf in re.findall(r"\d+", "".join(re.findall("No row can reach .*", text)))}
    assert text.count("ELSE") == tree.n_leaves - len(left_out) - 1
    assert not left_out & set(tree.leaf_index(3 * rows_for(tree, 500)).tolist())
    assert str(tree).count("ELSE") <= 7
    row = rows_for(tree, 1)[0]
    explanation, bare = explain(tree, row), tree.replace(leaf_bounds=None, output_map=None)
    assert_array_equal(explanation.prediction, tree.predict(row))
    assert_allclose(explanation.base + explanation.contributions.sum(axis=1), bare.predict(row), atol=1e-12)
    node = 0
    for step in explanation.path:
        assert (step.split, step.right) == (node, step.margin > 0)
        node = tree.right[node] if step.right else tree.left[node]
    assert node == tree.n_leaves - 1 + explanation.leaf


def test_explanation():
    explanation = explain(TREE, pd.Series({"a": 4.0, "b": 3.0}))
    assert [step.distance for step in explanation.path] == pytest.approx([0.4, 4 / 26**0.5])
    assert explanation.contributions.tolist() == [[6, 6]]
    assert str(explanation).startswith("cost = 17, from leaf 1 (50% of rows), because\n  a > 1e-07  # a = 4, 0.4 sd")


def test_names_stay_on_their_line():
    n = len(HOSTILE_NAMES)
    tree = FrozenTree.from_arrays(np.ones((1, n)), [0], [[0], [1]], feature_names=HOSTILE_NAMES)
    first, *rest = to_rules(tree).splitlines()
    assert len(rest) == 3
    assert all(name in first for name in ('say "hi"', "two\\nlines", "größe 高"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: to_rules(TREE, style="tree"), "style must be one of"),
        (lambda: to_rules(TREE, digits=0), "digits must be"),
        (lambda: to_rules(TREE, units={"c": "kg"}), "units must have keys from .*got 'c'"),
        (lambda: explain(TREE, [[1, 2], [3, 4]]), "one row"),
        (lambda: explain(TREE, [1, np.nan]), "NaN in row 0, column 'b'"),
        (lambda: explain(TREE, pd.Series({"b": 1, "a": 2})), "in this order"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def classifier(classes, names, **parts):
    """A complete tree whose leaves have these classes and cover x0 = 0, 1, 2, … in turn."""
    depth = len(classes).bit_length() - 1
    limits = [(2 * i + 1) * 2 ** (depth - level - 1) - 0.5 for level in range(depth) for i in range(2**level)]
    leaves = np.eye(len(names))[classes]
    parts |= {"class_names": names, "output_map": OutputMap("log_softmax")}
    return FrozenTree.from_arrays(np.ones((len(limits), 1)), limits, leaves, **parts)


def sides(tree, **options):
    return re.findall(r"(?:THEN|ELSE)  # (.*)", to_rules(tree, **options))


def test_each_side_names_its_classes_unless_that_tells_nothing():
    names = ["a", "b, c", "d"]
    assert sides(classifier([0, 1, 1, 2], names, leaf_share=[0.1, 0.5, 0.4, 0])) == ['"b, c", a', '"b, c", d']
    assert sides(classifier([0, 1, 1, 0], names)) == []
    assert sides(classifier([0, 0, 1, 0], ["7", "8"])) == ["class 7"]


def test_many_classes_and_long_names_are_cut_short():
    tree = classifier(list(range(256)), [f"n{index}" for index in range(256)])
    shown, n_more = re.fullmatch(r"(n0, .*) and (\d+) more", sides(tree)[0]).groups()
    assert len(shown.split(", ")) + int(n_more) == 128
    tree = tree.replace(class_names=[name * 100 for name in tree.class_names])
    assert max(map(len, sides(tree))) < 100


def test_the_classes_of_linear_leaves_are_those_of_the_rows():
    tree = classifier([0, 1], ["a", "b", "c"]).replace(leaf_weight=[[[0], [0], [-1]], [[0], [0], [1e-3]]])
    assert sides(tree) == []
    assert sides(tree, x=[[0], [-5], [-6], [1]]) == ["c, a", "b"]
    assert sides(tree, x=[[1]] * 20 + [[1e6], [0]]) == ["a", "b"]


def test_what_the_path_implies_is_left_out():
    tree = FrozenTree.from_arrays([[1], [1], [1]], [5, 3, 4], [[0], [1], [2], [3]], feature_names=["a"])
    assert to_rules(tree, style="flat").split("\n\n") == [
        "No row can reach leaf 2, which is left out.",
        "IF a <= 3\nTHEN y = 0",
        "IF a <= 5\nAND a > 3\nTHEN y = 1",
        "IF a > 5\nTHEN y = 3",
    ]
    assert "a <= 4" not in to_rules(tree)
    assert "a <= 3" not in to_rules(tree.replace(feature_bounds=[[3.5], [9]]))


@pytest.mark.parametrize(("high", "limits"), [(1, []), (2.5, ["-2 to 2"]), (11, ["-10 to 10", "-2 to 2", "-3 to 3"])])
def test_limits_that_no_row_meets_are_left_out(high, limits):
    parts = {"input_clip": [[-10], [10]], "leaf_bounds": [[[-3]], [[3]]], "output_map": OutputMap("clip", [-2], [2])}
    tree = FrozenTree.from_arrays(np.empty((0, 1)), [], [[0]], [[[1]]], feature_bounds=[[-1], [high]], **parts)
    assert re.findall(r"-\d+ to \d+", to_rules(tree)) == limits


def test_a_linear_leafs_bias_is_not_taken_for_an_exponent():
    tree = FrozenTree.from_arrays([[1]], [2000], [[0], [1010]], [[[0]], [[-0.5]]], output_map=OutputMap("exp"))
    assert "    y = 1\n" in to_rules(tree, x=[[1990], [2020]])  # and warns of no overflow


def test_an_explanation_of_many_features_can_be_kept_short():
    weights = np.arange(1.0, 41)
    tree = FrozenTree.from_arrays([weights], [0], [[0], [0]], [[weights], [weights]])
    text = str(explain(tree, np.ones(40), max_terms=2))
    assert set(re.findall(r"x\d+", text)) == {"x39", "x38"}
    assert "(38 more)" in text
