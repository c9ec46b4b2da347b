"""The estimators on tables with text and gaps, beside peers on the same three splits."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
from common import markdown, parser, publish, remembered, timed, use_one_thread
from interpret.glassbox import ExplainableBoostingClassifier, ExplainableBoostingRegressor
from raddt_integrations.sklearn import ObliqueTreeClassifier, ObliqueTreeRegressor
from sklearn import metrics
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from raddt_layer.export import to_rules

REGRESSION = ["ames", "bikeshare", "diamonds", "insurance", "nmes_visits"]
BINARY = ["adult", "german_credit", "lending_club", "titanic"]
SEEDS = range(3)
NUMBERS = make_column_selector(dtype_include="number")
TEXT = make_column_selector(dtype_exclude="number")
RARE = 10  # rows: the peers pool rarer categories too
LOSSES = {
    "poisson": (["bikeshare", "nmes_visits"], partial(metrics.d2_tweedie_score, power=1)),
    "gamma": (["diamonds", "insurance"], partial(metrics.d2_tweedie_score, power=2)),
    "absolute_error": (["ames", "insurance"], metrics.d2_absolute_error_score),
    "quantile": (REGRESSION, partial(metrics.d2_pinball_score, alpha=0.9)),
}


def one_hot():
    return OneHotEncoder(min_frequency=RARE, handle_unknown="infrequent_if_exist", sparse_output=False)


def tree(classify, seed, **options):
    return (ObliqueTreeClassifier if classify else ObliqueTreeRegressor)(random_state=seed, **options)


def hgb(classify, seed, **options):
    """With its own handling of categories and gaps, and early stopping at half the default rate."""
    codes = OrdinalEncoder(min_frequency=RARE, handle_unknown="use_encoded_value", unknown_value=np.nan)
    columns = make_column_transformer((codes, TEXT), remainder="passthrough").set_output(transform="pandas")
    kind = HistGradientBoostingClassifier if classify else HistGradientBoostingRegressor
    booster = kind(learning_rate=0.05, max_iter=1000, early_stopping=True, random_state=seed, **options)
    return make_pipeline(columns, FunctionTransformer(codes_as_categories), booster)


def codes_as_categories(table):
    coded = [name for name in table if name.startswith("ordinalencoder")]
    return table.astype(dict.fromkeys(coded, "category"))


def linear(classify, seed):
    """With the penalty chosen by cross-validation."""
    numbers = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
    columns = make_column_transformer((one_hot(), TEXT), (numbers, NUMBERS))
    if classify:
        return make_pipeline(columns, LogisticRegressionCV(Cs=np.geomspace(0.01, 10, 7), scoring="neg_log_loss"))
    return make_pipeline(columns, RidgeCV(np.geomspace(0.1, 1000, 9)))


def ebm(classify, seed):
    kind = ExplainableBoostingClassifier if classify else ExplainableBoostingRegressor
    return kind(outer_bags=1, interactions=5, n_jobs=1, random_state=seed)


def cart(classify, seed, max_leaf_nodes):
    """With its own handling of gaps in numbers, and the least size of a leaf chosen by cross-validation."""
    kind = partial(DecisionTreeClassifier, criterion="log_loss") if classify else DecisionTreeRegressor
    grown = kind(max_leaf_nodes=max(max_leaf_nodes, 2), random_state=seed)
    search = GridSearchCV(grown, {"min_samples_leaf": [1, 10, 30]}, scoring="roc_auc" if classify else None, cv=3)
    return make_pipeline(make_column_transformer((one_hot(), TEXT), remainder="passthrough"), search)


def run(folder, name, make, seed, **options):
    classify = name in BINARY
    table = pd.read_csv(folder / "raw" / ("classification" if classify else "regression") / f"{name}.csv.gz")
    X, X_test, y, y_test = train_test_split(table.iloc[:, :-1], table.iloc[:, -1], test_size=0.25, random_state=seed)
    model, seconds = timed(make(classify, seed, **options).fit, X, y)
    result = {"seconds": seconds}
    if make is tree:
        result |= {"leaves": model.get_n_leaves(), "characters": len(to_rules(model.tree_))}
    if classify:
        probability = model.predict_proba(X_test)[:, 1]
        return result | {
            "score": metrics.roc_auc_score(y_test, probability),
            "log loss": metrics.log_loss(y_test, probability),
        }
    prediction = model.predict(X_test)
    score = LOSSES[options["loss"]][1] if "loss" in options else metrics.r2_score
    return result | {"score": score(y_test, prediction), "covered": float(np.mean(y_test <= prediction))}


def runs(folder, name, make, seeds=SEEDS, **options):
    """A row for each split."""
    key = ("raw", make.__name__, name, *options.items())
    return pd.DataFrame([remembered((*key, seed), partial(run, folder, name, make, seed, **options)) for seed in seeds])


def publish_with_mean(mark, columns):
    """`columns` has a dict from each table to its figure, under a heading and a format."""
    frame = pd.DataFrame({heading: figures for (heading, _), figures in columns.items()})
    frame.loc["**mean**"] = frame.mean()
    rows = [[name, *map(format, row, (form for _, form in columns))] for name, row in frame.iterrows()]
    publish(mark, markdown(["table", *frame], rows))


def defaults(folder):
    for mark, names in (("raw regression", REGRESSION), ("raw classes", BINARY)):

        def means(make, figure, names=names):
            return {name: runs(folder, name, make)[figure].mean() for name in names}

        models = {"one tree": tree, "HGB": hgb, "linear": linear, "EBM": ebm}
        columns = {(heading, ".3f"): means(make, "score") for heading, make in models.items()}
        if names is BINARY:
            columns |= {("log loss", ".3f"): means(tree, "log loss"), ("HGB's", ".3f"): means(hgb, "log loss")}
        columns[("leaves", ".0f")] = means(tree, "leaves")
        columns[("characters of rules", ",.0f")] = means(tree, "characters")
        columns[("seconds", ".1f")] = means(tree, "seconds")
        publish_with_mean(mark, columns)


def small(folder):
    def scores(names, make, figure="score", **options):
        return {name: runs(folder, name, make, **options)[figure].mean() for name in names}

    for mark, names in (("small regression", REGRESSION), ("small classes", BINARY)):
        limits = {"leaves": "constant", "max_leaf_nodes": 6, "max_features_per_split": 2}
        longest = {name: runs(folder, name, tree, **limits)["characters"].max() for name in names}
        single = {"leaves": "constant", "max_leaf_nodes": 16, "max_features_per_split": 1}
        columns = {
            ("6 leaves, 2 columns a split", ".3f"): scores(names, tree, **limits),
            ("CART of 6", ".3f"): scores(names, cart, max_leaf_nodes=6),
            ("most characters", ",.0f"): longest,
            ("16 leaves, 1 column a split", ".3f"): scores(names, tree, **single),
            ("CART of 16", ".3f"): scores(names, cart, max_leaf_nodes=16),
        }
        publish_with_mean(mark, columns)


def losses(folder):
    rows = []
    for loss, (names, _) in LOSSES.items():
        for name in names:
            options = {"loss": loss, "quantile": 0.9, "seeds": SEEDS if loss == "quantile" else SEEDS[:1]}
            ours, theirs = (runs(folder, name, make, **options).mean() for make in (tree, hgb))
            covered = [f"{100 * each['covered']:.1f} %" if loss == "quantile" else "" for each in (ours, theirs)]
            rows.append([loss, name, f"{ours['score']:.3f}", f"{theirs['score']:.3f}", *covered])
    publish("losses", markdown(["loss", "table", "one tree", "HGB", "rows covered", "by HGB"], rows))


def main():
    suites = {suite.__name__: suite for suite in (defaults, small, losses)}
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=suites, default=list(suites))
    given = arguments.parse_args()
    use_one_thread()
    warnings.simplefilter("ignore")  # of unseen categories, and the peers' own
    x = np.random.default_rng(0).normal(size=(99, 2))
    for limit in (None, 1):  # compiling the kernels is not part of any figure
        tree(False, 0, max_features_per_split=limit).fit(x, x[:, 0])
    for name in given.only:
        suites[name](given.data)


if __name__ == "__main__":
    main()
