"""The estimators on tables as they come."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from raddt_integrations.sklearn import ObliqueTreeClassifier, ObliqueTreeRegressor
from raddt_integrations.sklearn.after_fit import with_reference_levels

from raddt_layer import Column, FrozenTree
from raddt_layer.export import to_rules

pytestmark = pytest.mark.filterwarnings("ignore:column 'id' is almost wholly pooled")

rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "age": np.where(rng.random(300) < 0.3, np.nan, rng.uniform(20, 60, 300)),
        "zone": rng.choice(["city", "rural", None], 300),
        "id": [f"row {row}" for row in range(300)],
    }
)
Y = 4.0 * TABLE["age"].isna() + (TABLE["zone"] == "city")


def plain(X, y):
    options = {"leaves": "constant", "max_leaf_nodes": 4, "max_features_per_split": 1, "effort": 0.1}
    return ObliqueTreeRegressor(random_state=0, **options).fit(X, y)


@pytest.fixture(scope="module")
def model():
    return plain(TABLE, Y)


def test_being_missing_is_learnt_and_said(model):
    assert model.score(TABLE, Y) > 0.99
    assert "age is missing" in to_rules(model.tree_, style="flat", x=TABLE)
    assert_array_equal(model.tree_.predict(TABLE)[:, 0], model.predict(TABLE))
    assert model.feature_importances_.argsort().tolist() == [2, 1, 0]


def test_polars_gives_the_same_tree(model):
    frame = pl.DataFrame({name: [None if pd.isna(cell) else cell for cell in cells] for name, cells in TABLE.items()})
    assert plain(frame, pl.Series(Y.to_numpy())).tree_ == model.tree_
    assert_array_equal(model.predict(frame), model.predict(TABLE))


def test_an_array_has_gaps_too():
    x = TABLE[["age"]].to_numpy()
    assert_allclose(plain(x, np.isnan(x[:, 0]) * 1.0).predict([[np.nan], [40]]), [1, 0], atol=0.05)
    without_gaps = plain([[1], [2], [9]] * 10, [1, 2, 9] * 10)
    assert without_gaps.predict([[np.nan]]) == without_gaps.predict([[2]])
    assert without_gaps.tree_.columns is None


def test_a_new_value_goes_with_most_levels_and_then_most_rows():
    columns = [Column("a", "category", [*"pqr"]), Column("b", "category", [*"st"])]
    weights = [[[1, 3, 3, 5, 7]], [[0, 0, 0, 0, 0]]]
    center = [0.8, 0.1, 0.1, 0.3, 0.7]
    fitted = FrozenTree.from_arrays([[1, 0, 1, 0, 0]], [0.5], [[0], [0]], weights, feature_center=center)
    fitted = fitted.replace(leaf_weight=[weights[0]] * 2, leaf_bias=[[0], [100]], columns=columns)
    tree = with_reference_levels(fitted, columns)
    known = pd.DataFrame({"a": [*"ppqqrr"], "b": [*"ststst"]})
    assert_array_equal(tree.predict(known), fitted.predict(known))
    assert tree.predict({"a": "new", "b": None}) == tree.predict({"a": "r", "b": "t"})


@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        (ObliqueTreeRegressor, [1.0, np.nan, 2.0]),
        (ObliqueTreeRegressor, pd.array([1, None, 2])),
        (ObliqueTreeClassifier, ["a", None, "b"]),
        (ObliqueTreeClassifier, pd.array([True, None, False])),
    ],
)
def test_a_gap_in_the_target_names_its_column(estimator, y):
    with pytest.raises(ValueError, match=r"'price'.*in row 1: drop the rows"):
        estimator().fit(TABLE[:3], pd.Series(y, name="price"))


@pytest.mark.parametrize(("loss", "bad", "message"), [("poisson", -1, "not be negative"), ("gamma", 0, "be positive")])
def test_a_target_outside_the_range_of_the_loss_names_its_column(loss, bad, message):
    with pytest.raises(ValueError, match=f"'visits', must {message}.*in row 1: correct or drop"):
        ObliqueTreeRegressor(loss=loss).fit(TABLE[:3], pd.Series([1, bad, 2], name="visits"))


def test_the_loss_and_the_least_leaf_reach_the_fit():
    x = np.arange(100.0)[:, None]
    upper = ObliqueTreeRegressor(0, "constant", loss="quantile", quantile=0.9, effort=0.1).fit(x, x[:, 0])
    assert 85 < upper.predict(x[:1])[0] < 95
    coarse = ObliqueTreeClassifier(min_samples_leaf=30, effort=0.1, random_state=0).fit(x, x[:, 0] > 89)
    assert np.unique(coarse.apply(x), return_counts=True)[1].min() >= 30


def test_an_arrow_batch_is_read_by_name_and_a_lazy_frame_is_refused():
    cells = {"size": np.arange(40.0), "zone": ["city", "rural"] * 20}
    y = [1.0, 5.0] * 20
    model = ObliqueTreeRegressor(max_leaf_nodes=2, effort=0.02, random_state=0).fit(pa.record_batch(cells), y)
    assert list(model.feature_names_in_) == ["size", "zone"]
    assert model.score(pa.record_batch(cells).select(["zone", "size"]), y) > 0.95
    with pytest.raises(ValueError, match=r"X.collect\(\)"):
        model.predict(pl.LazyFrame(cells))
