"""Categorical columns in rules, explanations and plots."""

import itertools
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raddt_layer import FrozenTree
from raddt_layer.export import explain, plot_tree, to_rules

LEVELS = [None, *[("color", level) for level in "DEFHI"], ("sex", "f"), ("sex", "m")]
NAMES = ["rate" if pair is None else "=".join(pair) for pair in LEVELS]


def stump(weight, threshold, slopes=None, **parts):
    parts = {"feature_names": NAMES, "feature_levels": LEVELS} | parts
    return FrozenTree.from_arrays([weight], [threshold], [[0], [1]], slopes, **parts)


def conditions(tree):
    return re.findall("IF (.*)", to_rules(tree, style="flat"))


@pytest.mark.parametrize(
    ("weight", "threshold", "left", "right"),
    [
        ([0, 0.1, -2, 0.3, 0.7, 5, 0, 0], 0.5, "color not in {H, I}", "color in {H, I}"),
        ([0, 1, 1, 1, 0, 0, 0, 0], 0.5, "color in {H, I}", "color not in {H, I}"),
        ([0, 1, 2, 3, 4, 5, 0, 0], 1.5, "color is D", "color is not D"),
        ([0, 0, 0, 0, 1, 1, 3, 3], 3.5, "color not in {H, I}", "color in {H, I}"),
        ([0, 1, 2, 3, 4, 5, 0, 0], 9, "color not in {}", "color in {}"),
        ([4, 0, 0, 0, 2, 2, 0, 0], 8, "rate + 0.5*[color in {H, I}] <= 2", "rate + 0.5*[color in {H, I}] > 2"),
        ([4, 2, 2, 2, 0, 0, 0, 0], 8, "rate - 0.5*[color in {H, I}] <= 1.5", "rate - 0.5*[color in {H, I}] > 1.5"),
        ([4, 0, 0, 0, 0, 0, 1, 3], 5, "rate + 0.5*[sex=m] <= 1", "rate + 0.5*[sex=m] > 1"),
    ],
)
def test_levels_read_as_sets(weight, threshold, left, right):
    tree = stump(weight, threshold)
    assert conditions(tree) == [left, right]
    assert "Rounding" not in to_rules(tree)


def test_the_side_of_rows_without_a_level_is_never_listed():
    tree = stump([0, 1, 1, 1, 1, 0, 0, 0], 0.5, feature_center=[0, 0.1, 0.1, 0.1, 0.1, 0.1, 0.5, 0.5])
    assert conditions(tree)[1] == "color in {D, E, F, H}"


def evaluate(text, rate, color, sex):
    """Reads a condition or a formula as a person would."""
    text = re.sub(r"\[(\w+)=(\w)\]", r"(\1 == \2)", text).replace("[", "(").replace("]", ")")
    text = text.replace(" is not ", " != ").replace(" is ", " == ")
    return eval(text, {level: level for level in "DEFHIfm"} | {"rate": rate, "color": color, "sex": sex})


WEIGHTS = st.lists(st.sampled_from([0, 0, 1, 1, -2, 3]), min_size=8, max_size=8)


@given(WEIGHTS, st.sampled_from([-1.4, 0.3, 2.6]), WEIGHTS)
def test_printed_sets_say_what_the_tree_does(weight, threshold, slopes):
    tree = stump(weight, threshold, [[slopes], [slopes]])
    text = to_rules(tree, style="flat", digits=12)
    assert not any("sex=f" in line and "sex=m" in line for line in text.splitlines())
    rules = re.findall("IF (.*)\nTHEN y = (.*)", text.replace("ALWAYS", "IF True\nTHEN"))
    for rate, color, sex in itertools.product([-1, 2], "DEFHI", "fm"):
        row = [rate, *[pair[1] in (color, sex) for pair in LEVELS[1:]]]
        values = [evaluate(formula, rate, color, sex) for test, formula in rules if evaluate(test, rate, color, sex)]
        assert values == pytest.approx(tree.predict(row).tolist())


def test_odd_levels_are_quoted():
    names = ["a, b", "{c}", 'd"', "not e", "", "plain text", *"123456"]
    parts = {"feature_names": None, "feature_levels": [("k", name) for name in names]}
    assert (
        conditions(stump([1] * 6 + [0] * 6, 0.5, **parts))[1] == r'k in {"a, b", "{c}", "d\"", "not e", "", plain text}'
    )
    assert conditions(stump(np.eye(12)[3], 0.5, **parts))[1] == 'k is "not e"'


def test_an_explanation_names_the_level_once():
    tree = stump([0, 0, 0, 0, 1, 1, 0, 0], 0.5, [[[1, 0, 0, 2, 4, 8, 0, 0]]] * 2)
    lines = str(explain(tree, [3, 0, 0, 0, 1, 0, 1, 0])).splitlines()
    assert lines[1] == "  color in {H, I}  # color = H"
    assert [" ".join(line.split()) for line in lines[3:]] == ["+4 for color = H", "+3 for rate = 3"]


def test_a_long_set_wraps_in_a_plot():
    levels = [("age", f"<={number}") for number in range(100)]
    ax = plot_tree(stump(np.arange(100) < 40, 0.5, feature_names=None, feature_levels=levels))
    text = next(label.get_text() for label in ax.texts if label.get_text().startswith("age"))
    assert max(map(len, text.splitlines())) <= 26
    assert " ".join(text.split()) == f"age not in {{{', '.join(level for _, level in levels[:30])}, … 10 more}}"
