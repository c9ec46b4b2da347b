import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from raddt_integrations.sklearn import ObliqueTreeClassifier, ObliqueTreeRegressor
from sklearn.datasets import make_blobs, make_friedman1
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from raddt_layer import fit_tree
from raddt_layer.export import to_rules

X, Y = make_friedman1(1500, 6, noise=1, random_state=0)
TRAIN, TEST = slice(400), slice(400, None)
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": (
        "a row of weight 2 and two equal rows have the same loss, but fall into different folds and minibatches"
    )
}


@pytest.fixture
def brief_training(monkeypatch):
    """Every stage of a fit runs, but for few steps. On a tiny table these loops take the time, whatever the effort."""
    monkeypatch.setattr("raddt_layer.training.teacher.members._ROUNDS", (3, 3))
    monkeypatch.setattr("raddt_layer.training.teacher.screening._RANKING_ROUNDS", 3)
    monkeypatch.setattr("raddt_layer.training.teacher.members._LONGEST_CYCLE", (25, 25))
    monkeypatch.setattr("raddt_layer.training.search.search._QUICK_STEPS", 10)


@pytest.mark.usefixtures("brief_training")
@parametrize_with_checks(
    [ObliqueTreeRegressor(effort=0.1), ObliqueTreeClassifier(effort=0.1)],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_estimator_checks(estimator, check):
    check(estimator)


def fitted(x=X[TRAIN], y=Y[TRAIN], **options):
    return ObliqueTreeRegressor(random_state=0, **options).fit(x, y)


@pytest.fixture(scope="module")
def model():
    return fitted()


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "size": rng.uniform(size=300),
            "colour": rng.choice(["red", "grün", "blue"], 300),
            "grade": pd.Categorical(rng.choice([3, 1], 300), categories=[3, 1, 2]),
            "sold": pd.array(rng.random(300) < 0.5, dtype="boolean"),
        }
    )
    return table, (table["size"] + 2 * (table["colour"] == "red") * table["sold"]).astype(float).rename("price")


def test_defaults_generalise_and_rank_the_columns(model):
    assert model.score(X[TEST], Y[TEST]) > 0.9
    assert model.feature_importances_.sum() == pytest.approx(1)
    assert model.feature_importances_.argmax() == 3
    assert model.feature_importances_[5] < 0.01


def test_units_do_not_matter(model):
    scale, shift = np.array([1e-8, 1e8, 1, 1, 3, 1]), np.array([0, 0, 1.7e9, -5, 0, 0])
    other = fitted((X * scale + shift)[TRAIN], np.column_stack([1e-6 * Y + 3, 1e6 * X[:, 0]])[TRAIN])
    prediction = (other.predict((X * scale + shift)[TEST])[:, 0] - 3) * 1e6
    assert 1 - np.mean((prediction - Y[TEST]) ** 2) / Y.var() > model.score(X[TEST], Y[TEST]) - 0.02


@pytest.mark.parametrize("wild", [60, 1e12])
def test_one_wild_cell(wild):
    x = X[TRAIN].copy()
    x[0, 3] = wild
    assert fitted(x).score(X[TEST], Y[TEST]) > 0.89


def test_linear_leaves_do_not_explode(model):
    far = model.predict(1e6 * (X - 0.5))
    assert Y.min() - 0.2 * np.ptp(Y) < far.min() < far.max() < Y.max() + 0.2 * np.ptp(Y)


@pytest.mark.parametrize("n_columns", [300, 1200])
def test_more_columns_than_rows(n_columns):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, n_columns))
    y = x[:, :3] @ [3, -2, 2] + rng.normal(size=600)
    model = fitted(x[:100], y[:100])
    assert model.score(x[100:], y[100:]) > 0.85
    assert np.count_nonzero(model.feature_importances_) < 8


def test_copies_of_rows_are_not_memorised():
    noisy = Y + np.random.default_rng(0).normal(0, 4, len(Y))
    once, thrice = (fitted(np.tile(X[:200], (n, 1)), np.tile(noisy[:200], n)).score(X[TEST], Y[TEST]) for n in (1, 3))
    assert thrice > once - 0.05


def test_rows_that_repeat_by_nature_are_learnt():
    x = np.random.default_rng(0).integers(2, size=(200, 2))
    assert ObliqueTreeClassifier(random_state=0).fit(x, x[:, 0] ^ x[:, 1]).score(x, x[:, 0] ^ x[:, 1]) == 1


def test_noise_is_not_fitted():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(600, 200)), rng.normal(size=600)
    assert fitted(x[:60], y[:60]).score(x[60:], y[60:]) > -0.25


@pytest.mark.usefixtures("brief_training")
@pytest.mark.parametrize("n_rows", [1, 2, 5, 10])
@pytest.mark.parametrize("leaves", ["constant", "linear"])
def test_few_rows_in_a_reversed_view(n_rows, leaves):
    prediction = fitted(X[:n_rows][::-1, ::-1], Y[:n_rows][::-1], leaves=leaves).predict(X[:, ::-1])
    assert np.abs(prediction - Y[:n_rows].mean()).max() <= 1.2 * np.ptp(Y[:n_rows]) + 1e-9


@pytest.mark.usefixtures("brief_training")
def test_constant_target_and_depth_zero():
    assert_allclose(fitted(y=np.full(400, 7.0)).predict(X), 7)
    assert fitted(max_depth=0).get_n_leaves() == 1


def test_rows_of_weight_zero_count_for_nothing(model):
    x, y, weight = X[:500].copy(), Y[:500].copy(), np.arange(500) < 400
    x[400:], y[400:] = 1e9, -1e9
    weighted = ObliqueTreeRegressor(random_state=0).fit(x, y, weight)
    assert weighted.tree_ == model.tree_
    assert_array_equal(weighted.feature_importances_, model.feature_importances_)


def test_apply_and_decision_path(model):
    node, path, tree = model.apply(X), model.decision_path(X).toarray(), model.tree_
    assert path[:, 0].all()
    assert_array_equal(path[:, tree.n_leaves - 1 :].argmax(axis=1), tree.leaf_index(X))
    assert path[np.arange(len(X)), node].all()
    assert_array_equal(path[:, tree.left] + path[:, tree.right], path[:, : tree.n_leaves - 1])


def test_a_pickle_predicts_the_same(model):
    saved = pickle.dumps(model)
    assert_array_equal(pickle.loads(saved).predict(X), model.predict(X))


def test_dataframes(frame):
    table, price = frame
    model = fitted(table, price)
    names = ("size", "colour=blue", "colour=grün", "colour=red", "grade=3", "grade=1", "sold")
    assert (model.tree_.feature_names, model.tree_.output_names) == (names, ("price",))
    assert model.score(table, price) > 0.99
    assert model.feature_importances_.shape == (4,)
    assert_array_equal(model.tree_.predict(model.encode(table))[:, 0], model.predict(table))
    with pytest.warns(UserWarning, match="'colour' has 300 values that fit did not see, such as 'new'"):
        assert not model.encode(table.assign(colour="new"))[:, 1:4].any()
    assert_array_equal(model.predict(table.iloc[:, ::-1].assign(more=1)), model.predict(table))
    with pytest.raises(ValueError, match=r"inf in column 'size', first in row 5.*NaN for a gap"):
        model.fit(table.assign(size=table["size"].mask(table.index == 5, np.inf), more=1), price)
    assert model.score(table, price) > 0.99  # the failed fit changed nothing


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pd.date_range("2020", periods=1500), "dates or times.*turn it into numbers"),
        ([*map(str, range(1499)), "n/a"], "also text such as 'n/a'.*to_numeric"),
        ([*range(1499), "n/a"], "only one of these.*to_numeric"),
    ],
)
def test_columns_that_cannot_be_used(column, message):
    with pytest.raises(ValueError, match=f"column 'odd'.*{message}"):
        fitted(pd.DataFrame({"odd": column}), Y)


def test_twelve_classes_with_text_labels_and_a_rare_one():
    x, y = make_blobs(360, 4, centers=12, random_state=0)
    x, labels = np.vstack([x, [[30] * 4]]), np.array([*(f"class {k}" for k in y), "rare"])
    model = ObliqueTreeClassifier(random_state=0).fit(x, labels)
    assert model.tree_.class_names == tuple(model.classes_) == tuple(sorted(set(labels)))
    assert model.score(x, labels) > 0.97
    assert_array_equal(model.predict(x), model.classes_[model.predict_proba(x).argmax(axis=1)])
    assert model.predict(x[-1:]) == ["rare"]


def test_class_weight():
    rare = Y + np.random.default_rng(0).normal(0, 5, len(Y)) > 23
    plain, balanced = (
        ObliqueTreeClassifier(2, random_state=0, class_weight=weight).fit(X[TRAIN], rare[TRAIN]).predict(X[TEST])
        for weight in (None, "balanced")
    )
    assert balanced[rare[TEST]].mean() > plain[rare[TEST]].mean() + 0.2


@pytest.mark.usefixtures("brief_training")
def test_pipeline_and_grid_search():
    x = np.where(np.eye(400, 6), np.nan, X[TRAIN])
    pipeline = make_pipeline(SimpleImputer(), ObliqueTreeRegressor(random_state=0, effort=0.2, n_jobs=-1))
    search = GridSearchCV(pipeline, {"obliquetreeregressor__max_depth": np.array([0, 3])}, cv=2).fit(x, Y[TRAIN])
    assert search.best_params_ == {"obliquetreeregressor__max_depth": 3}


def test_rules_take_a_columns_kind_from_the_data():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"sex!=male": rng.random(80) < 0.5, "a=b": rng.choice(["<=5", ">5"], 80)})
    y = 2.0 * table["sex!=male"] + (table["a=b"] == ">5")
    tree = fitted(table, y, leaves="constant", max_features_per_split=1, effort=0.1).tree_
    assert tree.feature_levels == (None, ("a=b", "<=5"), ("a=b", ">5"))
    assert tree.input_clip is None  # a split on one feature needs none
    assert "[sex!=male] is true" in to_rules(tree, style="flat")
    assert "[a=b] is not " in to_rules(tree, style="flat")


@pytest.mark.parametrize("missing", [np.nan, np.float32("nan"), None, pd.NA, pd.NaT])
@pytest.mark.parametrize("container", [list, tuple, pd.Series, lambda labels: np.array(labels, object)])
def test_a_missing_label_is_refused(missing, container):
    y = container(["a", "nan", missing] * 10)
    with pytest.raises(ValueError, match=r"missing value .* in row 2"):
        ObliqueTreeClassifier().fit(X[:30], y)
    with pytest.raises(ValueError, match=r"missing value .* in row 2"):
        fit_tree(X[:30], y, depth=1, task="classification")


@pytest.mark.parametrize("labels", [[2019, 2020, 2021], [0, 1, 2], [2, 0, 1]])
def test_reordered_columns_with_integer_labels_are_matched(labels):
    table = pd.DataFrame(X[:9, :3], columns=labels)
    model = fitted(table, Y[:9])
    assert_array_equal(model.predict(table), model.predict(X[:9, :3]))
    assert_array_equal(model.predict(table), model.tree_.predict(table)[:, 0])
    for predict in (model.predict, model.tree_.predict):
        assert_array_equal(predict(table.iloc[:, [1, 2, 0]]), predict(table))


@pytest.mark.parametrize("leaves", ["constant", "linear"])
def test_a_drift_in_a_nearly_constant_irrelevant_column(leaves):
    rng = np.random.default_rng(14)
    x = rng.normal(size=(150, 4))
    y = abs(x[:, 0]) + x[:, 1] + 0.3 * rng.normal(size=150)
    x[:, 3] = 0.49 + 0.001 * x[:, 3]
    model = fitted(x, y, leaves=leaves)
    for drifted in (0.6, -1e6):
        x[:, 3] = drifted
        assert model.score(x, y) > 0.8


@pytest.mark.usefixtures("brief_training")
def test_no_random_state_follows_numpys_seed():
    def tree(seed):
        np.random.seed(seed)  # noqa: NPY002
        return ObliqueTreeRegressor(max_depth=1, leaves="constant", effort=0.1).fit(X[:40], Y[:40]).tree_

    assert tree(0) == tree(0) != tree(1)


@pytest.mark.parametrize(
    ("parameters", "weight", "message"),
    [
        ({"max_depth": 25}, None, "max_depth, unless it is 'auto', must be an integer from 0 to 24, got 25"),
        ({"max_depth": True}, None, "max_depth.* got True"),
        ({"n_jobs": 0}, None, "n_jobs must be None or an integer other than 0, got 0"),
        ({}, [1, -1, 1], "sample_weight must not be negative, got -1.0 in row 1"),
    ],
)
def test_bad_parameters_are_named(parameters, weight, message):
    with pytest.raises(ValueError, match=message):
        ObliqueTreeRegressor(**parameters).fit(X[:3], Y[:3], weight)


@pytest.mark.usefixtures("brief_training")
def test_warnings_about_columns_point_at_the_callers_line():
    table = pd.DataFrame({"code": [str(row) for row in range(30)]})
    with pytest.warns(UserWarning, match="almost wholly pooled") as in_fit:
        model = ObliqueTreeRegressor(0, effort=0.1).fit(table, Y[:30])
    with pytest.warns(UserWarning, match="did not see") as in_predict:
        model.predict(pd.DataFrame({"code": ["new"]}))
    assert in_fit[0].filename == in_predict[0].filename == __file__
    classifier = ObliqueTreeClassifier(0, effort=0.1).fit(pd.DataFrame({2020: Y[:30]}), np.arange(30) % 2)
    with pytest.warns(UserWarning, match="taken for fit's") as relabelled:
        classifier.predict(pd.DataFrame({2021: [0.0]}))
    assert relabelled[0].filename == __file__
