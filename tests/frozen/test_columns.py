"""The input stage: finding columns, encoding raw rows, and keeping both right through copies and files."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from raddt_layer import Column, FrozenTree, HardObliqueTree, find_column, fit_tree, read_columns
from raddt_layer.frozen.columns import table_of

SAMPLE = Path(__file__).parent.parent / "samples/tree_v3.json"
TREE = FrozenTree.load(SAMPLE)
RAW = {
    "age": [40.0, None, 7.0],
    "member": [False, None, True],
    "size": ["S", None, "XXL"],
    "zone": ["other", None, "moon"],
    "floor": [2, None, 9],
}
FEATURES = [
    [40, 0, 0, 0, 0, 1, 0, 0, 0, 1],
    [30, 1, 1, 1, 0, 0, 1, 0, 0, 0],
    [7, 0, 1, 1, 0, 0, 0, 1, 0, 0],
]


def found(cells):
    frame = pl.DataFrame({"c": cells}) if isinstance(cells, pl.Series) else pd.DataFrame({"c": cells})
    return find_column("c", read_columns(frame)["c"])


def test_a_version_3_tree_opens_whole():
    assert TREE.to_dict() | {"version": 3} == json.loads(SAMPLE.read_text("utf-8"))
    assert TREE.predict(pd.DataFrame(RAW)).tolist() == [[30], [20], [10]]
    assert pickle.loads(pickle.dumps(TREE)) == TREE


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(RAW),
        pd.DataFrame(RAW, dtype=object).fillna(pd.NA),
        pd.DataFrame(RAW).convert_dtypes(),
        pd.DataFrame(RAW).astype({"zone": "category", "floor": "category", "size": "category"}),
        pd.DataFrame(RAW | {"floor": ["2", None, "9"], "more": pd.date_range("2020", periods=3)}).iloc[:, ::-1],
        pd.DataFrame(RAW | {"floor": ["2.0", np.nan, "9.0"]}, index=[5, 5, 1]),
        pd.DataFrame(RAW).convert_dtypes(dtype_backend="pyarrow"),
        pa.table(RAW),
        pa.table(RAW | {name: pa.array(RAW[name]).dictionary_encode() for name in ("age", "zone", "floor")}),
        pl.DataFrame(RAW),
        pl.DataFrame(RAW).cast({"age": pl.Int128, "floor": pl.Int128}),
        pl.DataFrame(RAW).cast({"age": pl.Decimal(9, 2), "floor": pl.Decimal(9, 2)}),
        pl.DataFrame(RAW | {"age": [40.0, np.nan, 7.0], "floor": [2.0, np.nan, 9.0]}).cast({"zone": pl.Categorical}),
    ],
)
def test_every_spelling_of_a_table_has_the_same_features(frame):
    assert_array_equal(TREE.encode(frame), FEATURES)


@pytest.mark.parametrize("form", [dict, pd.Series, lambda row: pd.DataFrame([row]), lambda row: pl.DataFrame([row])])
@pytest.mark.parametrize("index", range(3))
def test_one_row_even_if_it_is_all_gaps(form, index):
    row = form({name: cells[index] for name, cells in RAW.items()})
    assert_array_equal(TREE.encode(row).ravel(), FEATURES[index])


def test_encoded_features_are_still_taken():
    for X in (FEATURES, np.array(FEATURES), pd.DataFrame(FEATURES), pd.DataFrame(FEATURES, columns=TREE.feature_names)):
        assert TREE.leaf_index(X).tolist() == [2, 1, 0]


def test_the_table_of_a_column_lists_what_it_encodes():
    for column in TREE.columns[2:]:
        assert_array_equal(table_of(column), column.encode([*column.categories, "new", None]))


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame(RAW).drop(columns="zone"), "lacks the column 'zone'.*add or rename"),
        (pd.DataFrame(RAW)[[*RAW, "age"]], "more than one column named 'age': rename or drop"),
        (pd.DataFrame(RAW | {"age": [1, "n/a", 2]}), "'age' must hold numbers.*'n/a' in row 1.*to_numeric"),
        (pd.DataFrame(RAW | {"age": pd.date_range("2020", periods=3)}), "'age' holds dates.*into numbers"),
    ],
)
def test_bad_tables_name_the_column_and_the_remedy(frame, message):
    with pytest.raises(ValueError, match=message):
        TREE.predict(frame)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fill": None}, "fill"),
        ({"fill": True}, "fill"),
        ({"fill": [1]}, "fill"),
        ({"fill": 10**400}, "fill"),
        ({"kind": "date"}, "kind of column 'age'"),
        ({"marks_gaps": 1}, "marks_gaps"),
        ({"marks_gaps": False}, "must fill the tree's 10 features"),
        ({"categories": ["a"]}, "must be empty"),
        ({"kind": "ordered", "categories": [1, "1"]}, "must differ"),
        ({"kind": "ordered", "categories": ["a"]}, "from 0 to 0"),
        ({"name": "zone"}, "different names"),
        ({"name": "years"}, "feature_names must be None or those of columns"),
        ({"unit": "years"}, "unknown key"),
    ],
)
def test_a_damaged_column_names_the_cause(change, message):
    document = TREE.to_dict()
    document["columns"][0] |= change
    with pytest.raises(ValueError, match=message):
        FrozenTree.from_dict(document)


@pytest.mark.parametrize(
    ("cells", "column"),
    [
        ([1, 2, 9] * 100 + [None] * 10, Column("c", "number", fill=2, marks_gaps=True)),
        ([1, 2, 9] * 100 + [None] * 9, Column("c", "number", fill=2)),
        ([True, True, False, None], Column("c", "flag", fill=1, marks_gaps=True)),
        (["b", "a"] * 150 + [None], Column("c", "category", ["a", "b"], has_pool=True)),
        (["a", None] * 150 + ["z"] * 9, Column("c", "category", ["a"], marks_gaps=True, has_pool=True, pooled=["z"])),
        (pd.Categorical([1, 3], categories=[3, 2, 1]), Column("c", "category", [3, 1])),
        (pd.Categorical(["S", "L", "L"], [*"SML"], ordered=True), Column("c", "ordered", [*"SML"], fill=2)),
        (pl.Series(["S", "L", "L"], dtype=pl.Enum([*"SML"])), Column("c", "ordered", [*"SML"], fill=2)),
        ([None, None], Column("c", "category", has_pool=True)),
    ],
)
def test_finding_a_column(cells, column):
    assert found(cells) == column


def test_identifiers_and_very_many_categories_are_pooled():
    with pytest.warns(UserWarning, match="almost wholly pooled"):
        assert found([f"id{row}" for row in range(3000)]).feature_names == ("c=other",)
    assert len(found([f"id{row % 600}" for row in range(6000)]).categories) == 500


def test_copies_keep_the_stage_right_or_have_none():
    frame = pd.DataFrame(RAW)
    expected = TREE.predict(frame)
    renamed = TREE.replace(feature_names=["years", *TREE.feature_names[1:]])
    assert_array_equal(renamed.predict(frame.rename(columns={"age": "years"})), expected)
    assert TREE.replace(feature_names=[*"abcdefghij"]).columns is None
    assert TREE.prune([0]).columns == TREE.columns

    only_age = np.eye(10)[0]
    folded = TREE.fold_input_scaling(5 * only_age, 1 + 11 * only_age)
    assert_array_equal(folded.predict(frame.assign(age=5 + 12 * frame["age"])), expected)
    assert folded.columns[0].fill == 365
    assert TREE.fold_input_scaling(0, 2).columns is None


def test_layers_and_fits_start_from_the_features():
    x = TREE.encode(pd.DataFrame(RAW))
    assert_allclose(HardObliqueTree.from_frozen(TREE).freeze().predict(x), TREE.predict(x))
    refitted = fit_tree(x, [3.0, 2.0, 1.0], depth=2, init=TREE, effort=0, seed=0).tree
    assert_allclose(refitted.predict(x)[:, 0], [3, 2, 1])


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("in_pandas", [False, True])
@pytest.mark.parametrize("values", [("b", "a"), (2, 1)])
def test_an_arrow_dictionary_is_categorical(values, in_pandas, ordered):
    chunk = pa.DictionaryArray.from_arrays(pa.array([0, 1, None] * 10, pa.int8()), values, ordered=ordered)
    table = pa.table({"c": pa.chunked_array([chunk, chunk])})
    cells = read_columns(table.to_pandas(types_mapper=pd.ArrowDtype) if in_pandas else table)["c"]
    column = find_column("c", cells)
    assert (column.kind, column.categories) == (("ordered", values) if ordered else ("category", values[::-1]))
    assert column.codes(cells)[:3].tolist() == ([0, 1, 3] if ordered else [1, 0, 3])


@pytest.mark.parametrize("dtype", [pl.Int128, pl.UInt128, pl.Decimal(38, 0)])
def test_wide_integers_are_numbers(dtype):
    cells = pl.Series([1, None, 2**100], dtype=pl.Int128).cast(dtype)
    assert found(cells).encode(cells)[:, 0].tolist() == [1, 1, 2.0**100]


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("gap_in_fit", [[], [np.nan]])
@pytest.mark.parametrize("gap", [[], [np.nan]])
def test_a_gap_changes_no_other_cell_of_a_binned_column(gap, gap_in_fit, ordered):
    def binned(values):
        return pd.Series(pd.cut(values, [0, 10, 20])).cat.set_categories(pd.interval_range(0, 20, 2), ordered=ordered)

    column = found(binned([5, 15] * 20 + gap_in_fit))
    stored_with_a_gap = Column("c", "category", ("(0.0, 10.0]", "(10.0, 20.0]"))
    cells = binned([15, 5, *gap])
    for given in (cells, cells.astype(str), cells.to_numpy(), list(cells)):
        assert column.codes(given)[:2].tolist() == stored_with_a_gap.codes(given)[:2].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("categories", "cells", "codes"),
    [
        (("007", "A12", "2.50"), [7, 7.0, 2.5, "7", 8], [0, 0, 2, 3, 3]),
        (("no", "yes"), [True, False, 1], [1, 0, 2]),
        ((False, True), ["TRUE", 0, 1.0], [1, 0, 1]),
        ((0.1, 7), [np.float32(0.1), "0.10", "007", "seven"], [0, 0, 1, 2]),
        ((10**18, 10**18 + 1), [10**18 + 1, str(10**18)], [1, 0]),
    ],
)
def test_a_category_is_found_in_the_type_that_a_reader_gave_it(categories, cells, codes):
    assert Column("c", "category", categories).codes(cells).tolist() == codes


def test_a_number_that_could_be_two_codes_is_refused():
    with pytest.raises(ValueError, match=r"'c' holds 1.1, which could be any of its categories \['1.1', '1.10'\]"):
        Column("c", "category", ("1.1",), has_pool=True, pooled=("1.10",)).encode([1.1])


@pytest.mark.parametrize("n_rows", [21, 400])
@pytest.mark.parametrize("form", ["{0}", "{0},5", "${0:,.2f}", "{0} kg", "{1:%Y-%m-%d}", "{1:%d %b %y}", "id{0}"])
def test_a_column_that_is_almost_wholly_pooled_is_named(form, n_rows):
    with pytest.warns(UserWarning, match=f"'c' is almost wholly pooled or rare: {n_rows} of its {n_rows} values"):
        found([form.format(day, pd.Timestamp(day, unit="D")) for day in range(n_rows)] + [None] * 5)


@pytest.mark.parametrize(("n_rows", "n_days"), [(400, 365), (1000, 730), (5000, 1095), (60000, 3650)])
def test_dates_are_named_although_some_repeat(n_rows, n_days):
    days = np.datetime64("2020-01-01") + np.random.default_rng(0).integers(n_days, size=n_rows)
    with pytest.warns(UserWarning, match="'c' is almost wholly pooled"):
        found(days.astype(str).tolist())


@pytest.mark.filterwarnings("error")
def test_small_categories_that_keep_their_features_are_not_named():
    assert len(found([f"shop {row % 100}" for row in range(500)]).categories) == 100


@pytest.mark.filterwarnings("error")
def test_a_batch_in_another_case_is_named_but_a_long_tail_is_not():
    column = found(["North", "South"] * 50 + [f"village {number}" for number in range(100)])
    column.encode(["North", "village 1", "new", None] * 10)
    column.encode(["new"])
    with pytest.warns(UserWarning, match="'c' has 20 values that fit did not see, such as 'north', among 20"):
        column.encode(["north", "south", None] * 10)


@pytest.mark.parametrize("text", ["8:00", "01/02/2020", "2020-01-02T03:04:05", "2020-01-02 03:04:05+02:00"])
def test_a_category_that_a_reader_turned_into_a_time_is_not_pooled(text):
    column = Column("c", "category", ("never", text), has_pool=True)
    cells = pl.read_csv(f"c\n{text}\n".encode(), try_parse_dates=True)["c"]
    with pytest.raises(ValueError, match=r"'c' holds the date or time .* dtype=str"):
        column.encode(cells)


def test_a_new_day_in_the_notation_of_training_is_pooled():
    column = Column("c", "category", ("never", "2020-01-02"), has_pool=True)
    days = pd.to_datetime(["2020-01-02", "2021-11-12"])
    for cells in list(days), list(days.date):
        assert_array_equal(column.codes(cells), [1, 2])


def test_an_arrow_batch_is_read_by_name():
    assert_array_equal(TREE.encode(pa.record_batch(dict(reversed(RAW.items())))), FEATURES)


def test_a_lazy_frame_is_refused_with_the_remedy():
    with pytest.raises(ValueError, match=r"X.collect\(\)"):
        TREE.predict(pl.LazyFrame(RAW))


@pytest.mark.parametrize("frame", [pa.table, pa.record_batch, pl.DataFrame])
def test_a_tree_without_an_input_stage_refuses_swapped_columns(frame):
    tree = FrozenTree.from_arrays([[1, 0]], [0], [[0], [1]], feature_names=["a", "b"])
    assert tree.predict(frame({"a": [-1.0], "b": [1.0]})).tolist() == [[0]]
    with pytest.raises(ValueError, match="in this order"):
        tree.predict(frame({"b": [1.0], "a": [-1.0]}))
