"""Queries are run, in SQLite and in DuckDB."""

import sqlite3
from contextlib import closing

import duckdb
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal
from oracle import HOSTILE_NAMES, frozen_trees, rows_for
from raw_cases import COLUMNS, random_tree, raw_rows, run_duckdb, run_sqlite

from raddt_layer import Column, FrozenTree, OutputMap
from raddt_layer.export import to_sql

ENGINES = [run_sqlite, run_duckdb]
STUMP = FrozenTree.from_arrays([[1.0]], [40.0], [[10.0], [20.0]], columns=[Column("age", "number", fill=50)])
MAPS = [
    None,
    OutputMap("log_softmax"),
    OutputMap("sigmoid"),
    OutputMap("exp"),
    OutputMap("clip", [-1, -np.inf, 0], [1, 0, np.inf]),
    OutputMap("tanh", [-1, 0, 2], [1, 3, 4]),
    OutputMap("argmax", groups=[1, 2], offsets=[3, -1]),
]


def assert_agrees(tree, frame, engines=ENGINES):
    query = f"SELECT * FROM ({to_sql(tree, 'rows')}) AS users_own"
    for run in engines:
        assert_allclose(run(query, frame).to_numpy(float), tree.predict(frame), atol=1e-11, rtol=1e-11)


def feature_frame(tree, n_rows=50):
    names = tree.feature_names or [f"x{feature}" for feature in range(tree.n_features)]
    return pd.DataFrame(rows_for(tree, n_rows), columns=list(names))


@given(frozen_trees())
def test_a_tree_without_a_stage_reads_its_features(tree):
    frame = feature_frame(tree)
    frame.iloc[:3, -1] = np.nan, np.inf, -np.inf
    assert_agrees(tree, frame)


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("output_map", MAPS, ids=lambda mapping: getattr(mapping, "kind", None))
def test_raw_rows_under_every_output_map(output_map, linear):
    seed = MAPS.index(output_map)
    bounds = np.broadcast_to(np.reshape([-1.5, 1.5], (2, 1, 1)), (2, 7, 3)) if seed % 3 == 1 else None
    tree = random_tree(COLUMNS, 6, 3, linear, clipped=seed % 2, seed=seed, output_map=output_map, leaf_bounds=bounds)
    frame = raw_rows(COLUMNS, 100)
    assert_agrees(tree, frame)


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: column.name)
def test_splits_on_one_column(column):
    """Each output is its own stump's side, so that every row meets every split."""
    frame = raw_rows([column], 40)
    stumps = [random_tree([column], 1, clipped=seed % 2, seed=seed) for seed in range(12)]
    query = "SELECT * FROM " + " NATURAL JOIN ".join(
        f"({to_sql(stump.replace(output_names=[f'out{i}']), 'rows', keep='id')})" for i, stump in enumerate(stumps)
    )
    result = run_sqlite(f"{query} ORDER BY id", frame.assign(id=range(40)))
    assert_allclose(result.iloc[:, 1:], np.hstack([stump.predict(frame) for stump in stumps]))


@pytest.mark.parametrize("linear", [False, True])
def test_one_leaf_gives_a_row_for_each_row(linear):
    assert_agrees(random_tree(COLUMNS, 0, linear=linear), raw_rows(COLUMNS, 5))


def test_a_small_tree_reads_as_a_case():
    columns = [Column("color", "category", ("G", "H", "I"), has_pool=True), Column("carat", "number", fill=2)]
    weight = [[0, 1, 1, 0, 0], [0, 0, 0, 0, 2], [0, 0, 0, 0, -1]]
    tree = FrozenTree.from_arrays(weight, [0.5, 3, -1], [[1], [2], [3], [4]], columns=columns, output_names=["price"])
    assert to_sql(tree, "stones").endswith("""
SELECT
  CASE
    WHEN "is_invalid" = 1 THEN NULL
    WHEN "color" IN ('H', 'I') THEN
      CASE
        WHEN "carat" >= 1e0 OR "carat" IS NULL THEN 3e0
        ELSE 4e0
      END
    WHEN "carat" <= 1.5e0 THEN 1e0
    ELSE 2e0
  END AS "price"
FROM "checked"
""")


def test_a_row_on_a_threshold_keeps_its_side():
    """0.3 / 0.1 is less than 3, and 0.1 * 3 is more than 0.3."""
    frame = pd.DataFrame({"x0": np.arange(-50, 51)})
    for weight, threshold in [(0.1, 0.3), (0.1, 0.1 * 3), (-0.1, 0.1 * 43), (1 / 49, 1 / 49 * 27), (3, 0)]:
        assert_agrees(FrozenTree.from_arrays([[weight]], [threshold], [[0], [1]]), frame, [run_sqlite])


def test_deep_lopsided_and_wide_trees_stay_within_the_engines_limits():
    rng = np.random.default_rng(0)
    n_splits = 200  # the deepest tree there is
    splits = np.arange(n_splits)
    onward = np.where(splits < n_splits - 1, splits + 1, 2 * n_splits)
    leaves = np.arange(n_splits + 1)[:, None]
    chain = FrozenTree.from_nodes(n_splits + splits, onward, np.ones((n_splits, 1)), splits / 50 - 2, leaves)
    full = FrozenTree.from_arrays(rng.normal(size=(511, 2)), rng.normal(size=511), np.arange(512)[:, None])
    for tree in (chain, full):
        assert_agrees(tree, feature_frame(tree, 200))
    wide = FrozenTree.from_arrays(rng.normal(size=(1, 1050)), [0], [[0], [1]])
    assert_agrees(wide, feature_frame(wide, 5), [run_sqlite])


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("run", ENGINES)
def test_probabilities_labels_and_kept_columns(run, linear):
    classes = np.array(["a", "A", "it's"])
    tree = random_tree(COLUMNS, 3, 3, linear, output_map=OutputMap("log_softmax"), class_names=classes.tolist())
    tree = tree.replace(leaf_bias=tree.leaf_bias + 1000)  # too large for a plain EXP
    frame = raw_rows(COLUMNS, 30).assign(id=np.arange(30))
    result = run(to_sql(tree, "rows", keep=["id", "age"], output="probability"), frame)
    assert list(result) == ["id", "age", "a", "A_2", "it's"]
    assert_array_equal(result[["id", "age"]].to_numpy(float), frame[["id", "age"]])
    assert_allclose(result.iloc[:, 2:], np.exp(tree.predict(frame)))
    labels = run(to_sql(tree, "rows", output="label"), frame)["label"]
    assert list(labels) == list(classes[tree.predict(frame).argmax(axis=1)])


@pytest.mark.parametrize("table", ["typed", 'x"; DROP TABLE t; --'])
def test_names_and_categories_stay_text(table):
    texts = (
        *HOSTILE_NAMES,
        "it's",
        "-- x",
        "select",
        "t",
        "true",
        "LEAF",
        "value0",
        "is_invalid",
        "É",
        "é",
        "a.b",
        "?",
    )
    columns = [Column(name, "number", fill=0.5) for name in texts] + [Column("NULL", "category", (*texts, "", "NULL"))]
    tree = random_tree(columns, 2, 2, linear=True, output_names=["from", 'say "hi"'])
    frame = raw_rows(columns, 150)
    for run in ENGINES:
        result = run(to_sql(tree, table, keep="true"), frame, table)
        assert_allclose(result.iloc[:, 1:], tree.predict(frame), atol=1e-12)


def test_names_that_differ_only_in_case_need_other_names_in_the_table():
    tree = FrozenTree.from_arrays([[1, -1]], [0], [[0], [1]], feature_names=["age", "Age"])
    with pytest.raises(ValueError, match=r"'age' and 'Age' for the same one.*column_names=\{'Age'"):
        to_sql(tree, "rows")
    query = to_sql(tree, ("main", "rows"), column_names={"Age": "other"})
    assert run_sqlite(query, pd.DataFrame({"age": [1, 2], "other": [2, 1]}))["y"].tolist() == [0, 1]


def test_the_tables_own_types_do_not_matter(tmp_path):
    """DuckDB reads yes and no as booleans, and the last column, which has only gaps, as text."""
    columns = [
        Column("smoker", "category", ("no", "yes")),
        Column("floor", "category", ("1", "2", "top")),
        Column("count", "number", fill=3),
        Column("ratio", "number", fill=2, marks_gaps=True),
        Column("empty", "number", fill=4),
    ]
    tree = random_tree(columns, 0, linear=True)
    path = tmp_path / "rows.csv"
    path.write_text("smoker,floor,count,ratio,empty\nyes,1.0,1,NaN,\nno,2.0,2,0.5,\n,,,,\n")
    with duckdb.connect() as database:
        database.read_csv(path).create("rows")
        assert_allclose(database.execute(to_sql(tree, "rows")).fetchall(), tree.predict(pd.read_csv(path)))
    assert_agrees(tree, pd.read_csv(path).astype({"smoker": "category", "count": "Int64"}))


def test_sqlite_hides_neither_text_among_numbers_nor_a_missing_column():
    query = to_sql(STUMP, "rows")
    result = run_sqlite(query, pd.DataFrame({"age": ["41", "0.0", "", "n/a", "1,5", None]}))
    assert_array_equal(result["y"], [20, 10, np.nan, np.nan, np.nan, 20])
    assert run_sqlite(query, pd.DataFrame({"age": [2**60 + 1]}))["y"].tolist() == [20]
    with pytest.raises(sqlite3.OperationalError, match=r"no such column: t\.age"):
        run_sqlite(query, pd.DataFrame({"years": [1]}))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"table": ""}, "table must be a name"),
        ({"table": ()}, "table must be a name"),
        ({"table": "a\0b"}, "NUL"),
        ({"keep": [1]}, "keep must be a name"),
        ({"output": "proba"}, "output must be one of"),
        ({"output": "label"}, "is for a classifier"),
        ({"column_names": {"years": "age"}}, "each key of column_names"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        to_sql(STUMP, **{"table": "rows"} | arguments)


def places_in(connect, categories, declaration, cells, setting=None):
    """What the query takes each cell for: its place in `categories`, -1 for any other value, or None."""
    n = len(categories)
    column = Column("c", "category", categories, has_pool=True)
    tree = FrozenTree.from_arrays(np.zeros((0, n + 1)), [], [[0]], [[[*range(n), -1]]], columns=[column])
    with closing(connect(":memory:")) as database:
        if setting:
            database.execute(setting)
        database.execute(f"CREATE TABLE s (c {declaration})")
        database.executemany("INSERT INTO s VALUES (?)", [(cell,) for cell in cells])
        return [row[0] for row in database.execute(to_sql(tree, "s")).fetchall()]


BOTH = (sqlite3.connect, duckdb.connect)
SQLITE, DUCKDB = BOTH[:1], BOTH[1:]
UUID = "0a1b2c3d-0000-4000-8000-00000000000f"


@pytest.mark.parametrize(
    ("engines", "categories", "declaration", "cells", "places"),
    [
        (SQLITE, (0, 1), "INTEGER", ["unknown", "", "1st", 0, 1.0, 5], [-1, -1, -1, 0, 1, -1]),
        (BOTH, (7, 7.5), "TEXT", ["007", "7.0", "7.50", "8", None], [0, 0, 1, -1, -1]),
        (BOTH, ("007", "12", "top"), "INTEGER", ["007", "12", "9"], [0, 1, -1]),
        (BOTH, ("007", "7", "8"), "INTEGER", ["007", "8"], [None, 2]),
        (BOTH, ("007", "7"), "TEXT", ["007", "7", "07"], [0, 1, -1]),
        (BOTH, ("1.1", "1.10", "2.50", "1e3"), "DOUBLE", ["1.10", "2.50", "1e3"], [None, 2, 3]),
        (BOTH, ("1.5", "2"), "DECIMAL(5, 2)", ["1.5", "2"], [0, 1]),
        (BOTH, (0.1, 0.123456789), "FLOAT", [0.1, 0.123456789, 0.3], [0, 1, -1]),
        (BOTH, (float(np.float32(0.1)), 1.0), "DOUBLE", [0.1], [0]),
        (DUCKDB, (2**24, 2**24 + 1), "FLOAT", [2**24 + 1], [None]),
        (BOTH, (10**18, 10**18 + 1), "BIGINT", [10**18 + 1, 10**18], [1, 0]),
        (BOTH, (10**18, 10**18 + 1), "DOUBLE", [10**18 + 1], [None]),
        (BOTH, ("1,5", "2,5"), "DOUBLE", [1.5], [None]),
        (BOTH, ("1", "inf"), "DOUBLE", [1.0, np.inf], [0, None]),
        (BOTH, (False, True), "BOOLEAN", [True, False], [1, 0]),
        (BOTH, (False, True), "TEXT", [True, "FALSE"], [1, 0]),
        (BOTH, (0, 1), "BOOLEAN", [True, False], [1, 0]),
        (DUCKDB, ("M", "F"), "BOOLEAN", ["F"], [1]),
        (DUCKDB, ("yes", "Y", "no"), "BOOLEAN", ["Y", "no"], [None, 2]),
        (DUCKDB, ("1", "nan"), "DOUBLE", ["1", "nan", None], [0, None, -1]),
        (DUCKDB, ("08:00:00", "12:30:00"), "TIME", ["08:00", "12:30:00", "13:00"], [0, 1, None]),
        (DUCKDB, ("08:00", "08:00:00"), "TIME", ["08:00"], [None]),
        (DUCKDB, ("2024-01-31", "2024-01-31 08:00:00"), "DATE", ["2024-01-31 08:00:00"], [None]),
        (DUCKDB, ("31/1/2024", "30/1/2024"), "DATE", ["2024-01-31"], [None]),
        (BOTH, ("2024-01-31", "x"), "TIMESTAMP", ["2024-01-31 00:00:00"], [0]),
        (DUCKDB, (UUID.upper(), "x"), "UUID", [UUID], [None]),
        (DUCKDB, ("a", "b"), "BLOB", [b"a", None], [None, -1]),
        (SQLITE, ("a", "é"), "BLOB", ["é".encode(), None], [1, -1]),
        (DUCKDB, ("a", "b"), "JSON", ['"a"'], [None]),
        (DUCKDB, ("b", "a"), "ENUM('a', 'b', 'c')", ["a", "b", "c"], [1, 0, -1]),
        (BOTH, ("a", "A"), "TEXT COLLATE NOCASE", ["a", "A"], [0, 1]),
        (SQLITE, ("a", "a "), "TEXT COLLATE RTRIM", ["a", "a ", "a  "], [0, 1, -1]),
        (DUCKDB, ("e", "é", "1"), "TEXT COLLATE NOACCENT", ["e", "é", "è"], [0, 1, -1]),
        (BOTH, ("(other)", "(unreadable)"), "TEXT", ["(other)", "(unreadable)"], [0, 1]),
    ],
)
def test_a_retyped_or_collated_category_is_itself_or_null(engines, categories, declaration, cells, places):
    for connect in engines:
        assert places_in(connect, categories, declaration, cells) == places


def test_duckdbs_default_collation_merges_no_categories():
    assert places_in(duckdb.connect, ("a", "A"), "TEXT", ["a", "A"], "SET default_collation = 'nocase'") == [0, 1]
