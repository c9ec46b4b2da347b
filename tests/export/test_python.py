"""Python's own run of the text is the oracle for the tree that is read from it."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import HOSTILE_NAMES, frozen_trees, rows_for
from raw_cases import COLUMNS, random_tree, raw_rows

from raddt_layer import FrozenTree, OutputMap
from raddt_layer.export import from_python, to_python, to_rules
from raddt_layer.frozen.output_map import option_groups


def executed(source, name="predict"):
    namespace = {}
    exec(source.removeprefix("\ufeff"), namespace)
    return namespace[name]


def as_numbers(tree, result):
    outputs = list(result) if isinstance(result, tuple) else [result]
    if isinstance(outputs[0], str):
        groups = zip(outputs, option_groups(tree.output_map), strict=True)
        return [options[tree.class_names[values].index(name)] for name, (values, options) in groups]
    return outputs


def assert_round_trip(tree, rows, calls=None):
    source = to_python(tree)
    back, function = from_python(source), executed(source)
    expected = tree.predict(rows)
    assert_allclose(back.predict(rows), expected, rtol=1e-9, atol=1e-9)
    results = [as_numbers(tree, function(*call)) for call in (rows.tolist() if calls is None else calls)]
    assert_allclose(results, expected, rtol=1e-9, atol=1e-9)
    assert back.n_leaves <= tree.n_leaves
    assert back.leaf_share is None
    for name in ("feature_names", "feature_levels", "output_names", "class_names", "columns"):
        assert getattr(tree, name) in (None, getattr(back, name))
    return source


@settings(max_examples=50)
@given(frozen_trees(), st.sampled_from(["as it is", "exp", "some constant leaves", "far from zero"]))
def test_any_tree_comes_back(tree, variant):
    rows = 2 * rows_for(tree)
    if variant == "exp":
        tree = tree.replace(output_map=OutputMap("exp"))
    if variant == "some constant leaves" and tree.leaf_weight is not None:
        tree = tree.replace(leaf_weight=tree.leaf_weight * (np.arange(tree.n_leaves) % 2)[:, None, None])
    if variant == "far from zero":
        tree, rows = tree.fold_input_scaling(2020, 3), 2020 + 3 * rows
    assert_round_trip(tree, rows)


@given(st.integers(0, 999), st.booleans(), st.booleans(), st.sampled_from([COLUMNS, COLUMNS[:1], COLUMNS[2::5]]))
def test_raw_columns_come_back(seed, linear, clipped, columns):
    frame = raw_rows(columns, 60)
    assert_round_trip(random_tree(columns, 8, 2, linear, clipped, seed), frame, frame.to_numpy(object).tolist())


@given(st.integers(0, 999), st.booleans())
def test_levels_come_back(seed, clipped):
    levels = [("gear", "0"), None, ("gear", "1"), ("gear", "2"), ("for", 'a "b"'), ("for", "c")]
    tree = random_tree(COLUMNS[:3] + COLUMNS[-1:], 6, 1, True, clipped, seed).replace(columns=None)
    tree = tree.replace(feature_names=list("uvwxyz"), feature_levels=levels)
    calls = list(itertools.product(range(3), [-1.0, 0.3], ['a "b"', "c"]))
    rows = np.array([[gear == 0, x, gear == 1, gear == 2, word != "c", word == "c"] for gear, x, word in calls])
    assert_round_trip(tree, rows, calls)


@pytest.mark.parametrize("deep_side", [0, 1])
def test_the_deepest_chain_comes_back(deep_side):
    children = np.column_stack([np.append(np.arange(1, 200), 400), np.arange(200, 400)])
    sign = 1 - 2 * deep_side
    left, right = children.T[::sign]
    tree = FrozenTree.from_nodes(left, right, np.full((200, 1), sign), -sign * np.arange(200), np.arange(201)[:, None])
    assert_round_trip(tree, np.arange(-205.0, 5, 0.5)[:, None])


def test_a_very_long_sum_comes_back():
    tree = FrozenTree.from_arrays(np.random.default_rng(0).normal(size=(1, 3100)), [0], [[0], [1]])
    assert_round_trip(tree, rows_for(tree, 5))


def test_names_stay_text():
    names = [*HOSTILE_NAMES, "class", "max", "a b", "a_b", "a_b", "", "2020", "ﬁ", "fi", "größe", '"""', "None"]
    weight = np.arange(1.0, len(names) + 1)
    parts = {"feature_names": names, "class_names": HOSTILE_NAMES[:3], "output_names": ["a\nimport os"]}
    mapping = OutputMap("argmax", groups=[3])
    tree = FrozenTree.from_arrays([weight], [0], np.eye(3)[1:], output_map=mapping, **parts)
    assert "größe," in assert_round_trip(tree, rows_for(tree))
    assert_round_trip(tree.replace(leaf_weight=np.ones((2, 3, 1)) * weight), rows_for(tree))


def test_the_conditions_are_those_of_the_rules():
    levels = [None, *[("color", level) for level in "DEFHI"]]
    weights = [[4, 0, 0, 0, 2, 2], [0, 0.1, -2, 0.3, 0.7, 5], [-2, 0, 0, 0, 0, 0]]
    parts = {"feature_levels": levels, "feature_names": ["rate", *(f"color={level}" for level in "DEFHI")]}
    assert to_python(FrozenTree.from_arrays(weights, [8, 0.5, -3], [[1], [2], [3], [4]], **parts)).splitlines()[5:] == [
        '    if rate + 0.5*(color in {"H", "I"}) <= 2:',
        '        if color not in {"H", "I"}:',
        "            return 1",
        "        else:",
        "            return 2",
        "    elif rate >= 1.5:",
        "        return 3",
        "    else:",
        "        return 4",
    ]


WRITTEN = [
    "if a >= 2: return 1\nreturn 0",
    "if a < 2: return 1\nelif 3*a + b > 7: return 2\nelif 10*a + b <= 19: return 3\nelse: return 4",
    "if -1 < a <= b < 3 and not (a == 0 or b != 2): return a\nreturn -b",
    "if 2*(a - 1) + LIMIT >= b/2 - a: return 1, a\nreturn 0, b",
    "return a in {1, 3} or b not in (0, -2)",
    "return abs(a - b) + max(a, b, 1) - min(abs(a), 2)",
    "gain = 2\na = min(max(a, -gain), gain)\nu = gain*a\nif b: u -= b\nreturn max(-LIMIT, min(LIMIT, u))",
    "c = a\na = min(a, 1)\nreturn a + c",
    "u, v = a + b, a - b\nreturn 3 - 2*min(u, 1) if u > v else int(b > 0) * a",
    "return (a or b) + (a and 2) + 2**2 * (a < math.inf)",
]


@pytest.mark.parametrize("body", WRITTEN)
def test_written_code_agrees_with_python_on_its_ties(body):
    lines = ["\ufeffimport math", "LIMIT = 3  # volts", "def predict(a, b: float):", '\t"""Mine."""']
    source = "\r\n".join(lines + [f"\t{line}" for line in body.splitlines()])
    rows = np.array(list(itertools.product(range(-4, 5), repeat=2)), float)
    tree, function = from_python(source), executed(source)
    assert_allclose(tree.predict(rows), [np.ravel(function(*row)) for row in rows.tolist()])
    assert_round_trip(tree, rows)


@pytest.mark.parametrize(
    ("body", "n_features", "names"),
    [
        ("return int(obs[2] + 0.5*obs[0] > 0)", None, ("obs[0]", "obs[1]", "obs[2]")),
        ("return GAINS[1] * obs[-2] + obs[0]", 3, ("obs[0]", "obs[1]", "obs[2]")),
        ("x, _, _ = obs\nx = np.clip(x, -1, 1)\nreturn x + obs[0] - obs[-1]", None, ("x", "obs[1]", "obs[2]")),
        (
            "x, v, spin = obs\npush = np.array([np.abs(x) - v, np.maximum(v, spin)], dtype=np.float32)\n"
            "return np.clip(push, -1, np.pi) if spin else [np.clip(x, v, 1), np.minimum(push[0], 0)]",
            3,
            ("x", "v", "spin"),
        ),
    ],
)
def test_a_function_of_one_vector(body, n_features, names):
    lines = ["import numpy as np", "GAINS = [2, 3]", "def predict(obs: np.ndarray):"]
    source = "\n".join(lines + [f" {line}" for line in body.splitlines()])
    rows = np.array(list(itertools.product(range(-2, 5), repeat=3)), float)
    tree, function = from_python(source, n_features=n_features), executed(source)
    assert tree.feature_names == names
    assert_allclose(tree.predict(rows), [np.ravel(function(row)) for row in rows], rtol=1e-6)
    assert_round_trip(tree, rows)


@pytest.mark.parametrize(
    ("result", "n_features", "message"),
    [("obs[-1]", None, "pass n_features"), ("obs[4]", 4, "4 entries"), ("obs", 4, "n_features must be None or the 1")],
)
def test_the_length_of_a_vector_must_be_known_and_fit(result, n_features, message):
    with pytest.raises(ValueError, match=message):
        from_python(f"def f(obs): return {result}", n_features=n_features)


@pytest.mark.parametrize("name", ["math", "sum", "tuple"])
def test_the_function_cannot_hide_what_its_helper_calls(name):
    with pytest.raises(ValueError, match="name must be"):
        to_python(FrozenTree.from_arrays([[1]], [0], np.eye(2), output_map=OutputMap("log_softmax")), name=name)


def test_flags_and_options_need_one_split():
    tree = from_python("""
        def policy(total: range(4, 22), ace: bool, gear: Literal["low", "high"]) -> Literal["stick", "hit"]:
            if total >= 17: return "stick"
            if not ace: return "hit"
            return "hit" if gear == "low" else "stick"
    """)
    assert (tree.n_leaves, tree.n_features, tree.class_names) == (4, 21, ("stick", "hit"))
    assert "IF total in {17, 18, 19, 20, 21} THEN\n    action = stick" in to_rules(tree)


def test_a_method_is_read_with_its_indentation_and_its_line_numbers():
    source = "\n    def f(a):\n# return 0\n        return {}\n"
    assert from_python(source.format("2*a")).predict([3]) == 6
    with pytest.raises(ValueError, match=r"line 4 .* not linear"):
        from_python(source.format("a*a"))


@pytest.mark.parametrize(
    ("test", "n_leaves"), [("age > 5", 2), ("age < 5", 2), ("age <= 1", 2), ("age", 4), ("2*age > 5", 3), ("y > 1", 3)]
)
def test_an_edited_test_with_or_missing_means_what_it_says(test, n_leaves):
    source = to_python(FrozenTree.from_arrays([[1, 0, 0]], [1], [[0], [1]], columns=COLUMNS[:2]))
    source = source.replace("age <= 1 or age_missing", f"{test} or age_missing")
    rows = list(itertools.product([None, -1, 0, 1, 3, 5, 9], [0, 2]))
    tree, function = from_python(source), executed(source)
    assert tree.n_leaves == n_leaves
    assert tree.predict(pd.DataFrame(rows, columns=["age", "y"])).tolist() == [[function(*row)] for row in rows]


def test_names_without_an_order_get_a_warning():
    source = 'def f(a):\n    return ("on", "up") if a <= 0 else ("off", "up")'
    with pytest.warns(UserWarning, match="pass action_names"):
        assert from_python(source).predict([[0], [1]]).tolist() == [[0, 0], [1, 0]]
    assert from_python(source, action_names=[["off", "on"], ["down", "up"]]).predict([0]).tolist() == [1, 1]
    with pytest.raises(ValueError, match=r"line 2 .* one of \['off', 'of'\]"):
        from_python(source, action_names=[["off", "of"], ["up"]])


@pytest.mark.parametrize(
    ("kind", "old", "new", "rows", "expected"),
    [
        ("clip", "a <= 1", "a <= 5", [5, 5.5], [0.5, 2]),
        ("clip", "-2), 2)", "-2), 9)", [7], [7]),
        ("clip", "return 0.5", "return 4", [0], [4]),
        ("tanh", f"return {2 * math.tanh(0.5):.4}", "return -2", [0, 1.5], [-2, 2 * math.tanh(1.5)]),
    ],
)
def test_an_edit_means_what_it_says(kind, old, new, rows, expected):
    parts = {"feature_names": ["a"], "output_map": OutputMap(kind, [-2], [2]), "feature_scale": [7]}
    tree = FrozenTree.from_arrays([[3]], [3], [[0.5], [0]], [[[0]], [[1]]], **parts)
    source = to_python(tree, digits=4)
    assert old in source
    assert from_python(source).output_map == tree.output_map
    assert_allclose(from_python(source.replace(old, new)).predict(np.c_[rows])[:, 0], expected)
    if kind == "tanh":
        assert from_python(source.replace("squash(a)", "a")).predict([9]) == 9
        with pytest.raises(ValueError, match="agree with TREE"):
            from_python(source.replace("math.tanh", "math.sin"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return a*b", "line 2 .* not linear"),
        ("return 1/a", "line 2 .* not linear"),
        ("return a % 2", "line 2 .* not linear"),
        ("return a / 0", "line 2 .* zero"),
        ("return 9**9**9", "line 2 .* range"),
        ("return 1e999 * a", "line 2 .* finite"),
        ("return c", "line 2 .* 'c' is no argument"),
        ("return a[0]", "line 2 .* an index"),
        ("return (a, b)[a]", "line 2 .* an index"),
        ("u, v = a, b, 1\n return u", "line 2 .* 2 names"),
        ("return np.array([a], dtype=int)", "line 2 .* a call"),
        ("return np.tanh(a)", "line 2 .* a call"),
        ("return 1\n open('made', 'w')", "line 3 .* got Expr"),
        ("if 0: return __import__('os').mkdir('made')\n return 1", "line 2 .* a call"),
        ("while a: pass", "line 2 .* got While"),
        ("if a > 0:\n  return 1", "line 3 .* without a return"),
        ("if a > 0: return 1\n return 1, 2", "line 3 .* values"),
        ("return a == 'low'", "line 2 .* list its options"),
        ("return (", "line 2 .* not valid Python"),
        ("return 1\n@print\ndef g(): pass", "line 3 .* decorator"),
        ("if a > 0: raise ValueError\n return 1", "line 2 .* only to_python's checks"),
        ("return 1\nimport os", "line 3 .* only be constants"),
        ("return 1\nTREE = {'masked': open('made', 'w')}", "line 3 .* only plain"),
        ("return 1\nTREE = {'feature_scale': [1]}", "line 1 .* do not fit TREE"),
        ("return " + "-" * 150 + "a", "line 2 .* nested more than 100"),
        ("return " + "-" * 100_000 + "a", "nested at most 100"),
        ("return " + " and ".join(f"(a > {i} or b > {i})" for i in range(40)), "line 2 .* too large"),
        ("return " + " or ".join(f"a > {i}" for i in range(201)), "line 2 .* more than 200 conditions"),
        ("return 1" + " " * 2_000_000, "at most 2,000,000 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_what_is_no_tree_is_refused_and_not_run(body, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        from_python(f"def f(a, b):\n {body}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("call", [(1, "Low"), (1, 0), (math.nan, "low"), (-math.inf, "low")])
def test_the_text_raises_for_what_the_tree_cannot_take(call):
    source = to_python(from_python('def f(all, gear: ["low", "high"]): return all if gear == "low" else 0'))
    with pytest.raises(ValueError, match=r"all_ must be finite|gear must be one of \['low', 'high'\], got"):
        executed(source)(*call)


def test_a_value_may_be_none_of_the_levels_if_a_row_had_none():
    parts = {"feature_levels": [("g", "a"), ("g", "b")], "feature_center": [0.2, 0.3]}
    tree = FrozenTree.from_nodes([1, 2], [4, 3], np.eye(2), [0.5, 0.5], [[0], [1], [2]], **parts)
    assert_round_trip(tree, np.eye(3)[:, :2], ["a", "b", "c"])


@pytest.mark.parametrize(
    "body", ["if g == 0: return 5\n elif g >= 1: return a", "if g in {1, 2}: u = a\n elif g == 0: u = 5\n return u"]
)
def test_a_branch_for_each_option_needs_no_else(body):
    tree = from_python(f"def f(a, g: range(3)):\n {body}")
    assert (tree.n_leaves, tree.predict(np.c_[[7, 8, 9], np.eye(3)])[:, 0].tolist()) == (2, [5, 8, 9])
    with pytest.raises(ValueError, match=r"without a return|no value here"):
        from_python(f"def f(a, g: range(-1, 3)):\n {body}")


def test_a_masked_policy_must_leave_the_last_word_to_the_mask():
    names = {"heat": ["cool", "off"], "fan": ["off", "on"]}
    tree = from_python('def f(a): return "cool", "on"', action_names=names)
    assert tree.output_names == ("heat", "fan")
    source = to_python(tree.replace(masked=True))
    start, table = source[: source.index("return best(")], source[source.index("\nTREE") :]
    line = len(start.splitlines())
    with pytest.raises(ValueError, match=rf"line {line} .* return best\(0, 6, 6, 0\)"):
        from_python(f'{start}return "off", "off"{table}')
    with pytest.raises(ValueError, match=f"line {line} .* mask must stay"):
        from_python(f"{start}mask = [1, 1, 1, 1]; return best(0, 6, 6, 0){table}")
    assert from_python(f"{start}return best(0, 6, 6, 0){table}").predict([0]).tolist() == [1, 0]


def test_other_splits_drop_the_shares():
    tree = FrozenTree.from_arrays([[1]], [0], [[0], [1]], leaf_share=[0.3, 0.7])
    assert tree.replace(split_threshold=[5]).leaf_share is None
    for same_rows in tree.replace(split_threshold=[0], leaf_bias=[[2], [3]]), tree.fold_input_scaling(1, 2):
        assert same_rows.leaf_share.tolist() == [0.3, 0.7]


def test_an_edit_that_sets_a_name_and_never_returns_it_is_named():
    source = "def act(charge):\n    if charge <= 20:\n        action = 0\n    return 1\n"
    with pytest.warns(UserWarning, match="line 3: action is set but never used"):
        assert from_python(source).predict([10]).tolist() == [1]
    with pytest.raises(ValueError, match="source must be text that defines a function"):
        from_python("policy.py")
