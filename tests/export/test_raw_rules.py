"""Rules, explanations and plots of trees that take raw rows."""

import re

import numpy as np
import pandas as pd
import pytest

from raddt_layer import Column, FrozenTree, OutputMap
from raddt_layer.export import explain, plot_regions, plot_tree, to_rules

COLUMNS = [
    Column("age", "number", fill=28, marks_gaps=True),
    Column("fare", "number", fill=14),
    Column("sold", "flag", fill=0, marks_gaps=True),
    Column("cut", "ordered", ["Fair", "Good", "Ideal"], fill=1, marks_gaps=True),
    Column("color", "category", ["D", "E", "F", "G", "H", "I"], has_pool=True, pooled=["Z"]),
    Column("port", "category", ["C", "Q", "missing"], marks_gaps=True),
    Column("sex", "category", ["f", "m"]),
]
NAMES = [name for column in COLUMNS for name in column.feature_names]
CELLS = {
    "age": [5, 28, 29, 70, None],
    "sold": [True, False, None],
    "cut": ["Fair", "Good", "Ideal", "new", None],
    "color": [*"DEFGHIZ", "new", None],
    "port": ["C", "Q", "missing", "new", None],
    "sex": ["f", "m", "new", None],
}
ROW = {"age": None, "fare": None, "sold": True, "cut": "Good", "color": "Z", "port": "C", "sex": "f"}


def stump(weights, threshold):
    weight = [weights.get(name, 0) for name in NAMES]
    return FrozenTree.from_arrays([weight], [threshold], [[0], [1]], columns=COLUMNS)


def conditions(tree):
    return re.findall(r"^IF (.*)$", to_rules(tree, style="flat", digits=12, x=np.zeros(len(NAMES))), re.MULTILINE)


@pytest.mark.parametrize(
    ("weights", "threshold", "left", "right"),
    [
        ({"age": 2}, 60, "age <= 30 or missing", "age > 30"),
        ({"age": 1, "age=missing": 900}, 30, "age <= 30", "age > 30 or missing"),
        ({"age=missing": -3}, -1, "age is missing", "age is not missing"),
        ({"sold": 1}, 0.5, "sold is false or missing", "sold is true"),
        ({"sold": 1, "sold=missing": 5}, 2, "sold is not missing", "sold is missing"),
        ({"rank(cut)": 1}, 1.7, "cut <= Good or missing", "cut > Good"),
        ({"rank(cut)": -1}, -2, "cut >= Ideal", "cut < Ideal or missing"),
        ({"color=H": 1, "color=I": 2}, 0.5, "color not in {H, I}", "color in {H, I}"),
        ({"color=other": 1}, 0.5, "color is not other", "color is other"),
        ({"port=missing": 1}, 0.5, 'port is not "missing"', 'port is "missing"'),
        ({"fare": 2, "age=missing": 1}, 8, "fare + 0.5*[age is missing] <= 4", "fare + 0.5*[age is missing] > 4"),
    ],
)
def test_conditions_in_words(weights, threshold, left, right):
    assert conditions(stump(weights, threshold)) == [left, right]


@pytest.mark.parametrize(
    ("above", "threshold", "on_the_left", "on_the_right"),
    [
        ({"age": 1}, 20, "age <= 10", "age <= 50 or missing"),
        ({"age": 1}, 60, "age <= 50 or missing", "age <= 70"),
        ({"age=missing": 1}, 0.5, "age <= 50", "age <= 50 or missing"),
        ({"age=missing": 2, "sex=f": -1, "sold": 1}, 0.5, "age <= 50", "age <= 50 or missing"),
        ({"age=missing": 1, "sex=f": -1}, 0.5, "age <= 50 or missing", "age <= 50 or missing"),
        ({"age=missing": 9, "fare": 1}, 0.5, "age <= 50 or missing", "age <= 50 or missing"),
    ],
)
def test_or_missing_stands_only_where_a_gap_can_arrive(above, threshold, on_the_left, on_the_right):
    weights = [[split.get(name, 0) for name in NAMES] for split in (above, {"age": 1}, {"age": 1})]
    limits = [int(text.split()[2]) for text in (on_the_left, on_the_right)]
    tree = FrozenTree.from_arrays(weights, [threshold, *limits], [[0], [1], [2], [3]], columns=COLUMNS)
    assert re.findall(r"^    IF (.*) THEN$", to_rules(tree), re.MULTILINE) == [on_the_left, on_the_right]


def holds(condition, column, cell):
    """A reader's understanding of a test of one column, with the notes in mind."""
    known = {str(value) for value in column.categories}
    if column.kind == "ordered" and cell not in known:
        cell = None
    if condition.endswith(" or missing") and cell is None:
        return True
    verb, rest = re.match(r"\S+ (is not|is|not in|in|[<>]=?) (.*)", condition.removesuffix(" or missing")).groups()
    if verb[0] in "<>":
        place = column.categories.index if column.categories else float
        return cell is not None and eval(f"{place(cell)} {verb} {place(rest)}")
    if cell is None and column.marks_gaps:
        word = "(missing)" if "missing" in known else "missing"
    elif column.has_pool and cell not in known:
        word = "other"
    else:
        word = {True: "true", False: "false", "missing": '"missing"'}.get(cell, cell)
    return (word in rest.strip("{}").split(", ")) != ("not" in verb)


@pytest.mark.parametrize("column", [column for column in COLUMNS if column.name in CELLS], ids=list(CELLS))
def test_a_test_of_one_column_is_true_of_every_value_that_it_can_meet(column):
    rng = np.random.default_rng(0)
    rows = stump({}, 0).encode(pd.DataFrame([ROW | {column.name: cell} for cell in CELLS[column.name]]))
    for _ in range(25):
        weights = rng.normal(size=len(column.feature_names)) * (50 if column.name == "age" else 1) ** rng.integers(2)
        tree = stump(
            dict(zip(column.feature_names, weights, strict=True)), rng.normal() + weights[0] * (column.fill or 0)
        )
        leaves = tree.leaf_index(rows)
        if len(set(leaves)) == 2:
            printed = conditions(tree)
            for cell, leaf in zip(CELLS[column.name], leaves, strict=True):
                assert [holds(text, column, cell) for text in printed] == [leaf == 0, leaf == 1], (printed, cell)


def test_notes_are_only_for_the_columns_that_need_them():
    assert to_rules(stump({"age": 1}, 30)).startswith("IF")
    assert to_rules(stump({"fare": 1}, 30)).startswith("A missing value counts as: fare = 14.\n\n")
    assert to_rules(stump({"age": 1, "rank(cut)": 1, "color=other": 1}, 30)).startswith(
        "rank(cut) is 0 for Fair, 1 for Good, 2 for Ideal; any other value is missing.\n"
        "In color, other means any value but D, E, F, G, H, I, or a missing one.\n"
        "In a sum, a missing value counts as: age = 28; cut = Good.\n\n"
    )


def test_nested_rules_say_on_which_side_a_gap_goes():
    assert "IF age <= 20 THEN\n    y = 0\nELSE  # also if age is missing\n" in to_rules(stump({"age": 1}, 20))
    assert "IF age <= 30 or missing THEN\n    y = 0\nELSE\n" in to_rules(stump({"age": 1}, 30))


def test_values_of_the_data_are_not_rounded_to_halves():
    tree = FrozenTree.from_arrays([[1]], [200], [[0], [1]], columns=[Column("size", "number", fill=125.3)])
    assert to_rules(tree, digits=3).startswith("A missing value counts as: size = 125.3.")
    assert "# size = 184.6," in str(explain(tree, {"size": 184.62}, digits=3))
    assert "size is missing and counts as 125.3" in str(explain(tree, {"size": None}, digits=3))


@pytest.mark.parametrize("form", [dict, pd.Series, lambda row: pd.DataFrame([row])])
def test_an_explanation_shows_the_raw_cells(form):
    assert str(explain(stump({"age": 1}, 30), form(ROW))).endswith("age <= 30 or missing")
    text = str(explain(stump({"fare": 1, "sold": 1, "color=other": 1}, 30), form(ROW)))
    assert "fare is missing and counts as 14, sold = true, color = Z" in text


def test_a_formula_under_the_log_link_is_named_as_a_logarithm():
    tree = FrozenTree.from_arrays([[1]], [0], [[0], [1]], [[[2]], [[0]]], output_map=OutputMap("exp"))
    assert "log(y) = 2*x0\nELSE\n    y = 2.718" in to_rules(tree)


def test_plots_take_raw_rows():
    tree = stump({"age": 1}, 30)
    assert any("age ≤ 30 or missing" in text.get_text() for text in plot_tree(tree).texts)
    in_a_sum = plot_tree(stump({"age": 1, "fare": 1}, 30))
    assert any("(missing age counts as 28)" in text.get_text() for text in in_a_sum.texts)
    rows = pd.DataFrame([ROW | {"age": age, "cut": cut} for age, cut in [(5, "Fair"), (None, "Good"), (60, "Ideal")]])
    ax = plot_regions(tree, rows, features=("age", "cut"))
    assert [label.get_text() for label in ax.get_yticklabels()] == ["Fair", "Good", "Ideal"]
    assert ax.collections[-1].get_offsets().tolist() == [[5, 0], [60, 2]]
