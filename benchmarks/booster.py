"""What boosted trees add to the teacher, on raw tables with text columns and gaps."""

from unittest.mock import patch

import numpy as np
import pandas as pd
from common import markdown, parser, publish, use_one_thread
from raddt_integrations.sklearn import ObliqueTreeClassifier, ObliqueTreeRegressor
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

from raddt_layer.training.teacher import ensemble

TABLES = {
    "regression": ["bikeshare", "diamonds", "insurance", "nmes_visits"],
    "classification": ["adult", "german_credit", "lending_club", "titanic"],
}
SLOW = {"adult", "lending_club"}  # these get one split, and the others two


def score(table, task, seed):
    """The default estimator's test R² or AUC, in per cent."""
    X, X_test, y, y_test = train_test_split(table.iloc[:, :-1], table.iloc[:, -1], test_size=0.25, random_state=seed)
    if task == "regression":
        return 100 * ObliqueTreeRegressor(random_state=0, progress=False).fit(X, y).score(X_test, y_test)
    model = ObliqueTreeClassifier(random_state=0, progress=False).fit(X, y)
    return 100 * roc_auc_score(y_test, model.predict_proba(X_test)[:, 1])


def with_and_without(table, task, seed):
    boosted = score(table, task, seed)
    with patch.object(ensemble, "_MAX_BOOSTED_OUTPUTS", 0):
        return boosted, score(table, task, seed)


def report(scores):
    """`scores` has, for each table, the pair from `with_and_without` for each seed."""
    rows = []
    for name, pairs in scores.items():
        gains = ", ".join(f"{boosted - plain:+.1f}" for boosted, plain in pairs)
        rows.append([name, *(f"{mean:.1f}" for mean in np.mean(pairs, axis=0)), gains])
    boosted, plain = np.mean([np.mean(pairs, axis=0) for pairs in scores.values()], axis=0)
    rows.append(["**mean**", f"{boosted:.1f}", f"{plain:.1f}", f"{boosted - plain:+.1f}"])
    publish("booster", markdown(["table", "the default", "only soft trees", "gain on each split"], rows))


def main():
    folder = parser(__doc__).parse_args().data / "raw"
    use_one_thread()
    scores = {}
    for task, names in TABLES.items():
        for name in names:
            table = pd.read_csv(folder / task / f"{name}.csv.gz")
            seeds = [0] if name in SLOW else [0, 1]
            scores[name] = [with_and_without(table, task, seed) for seed in seeds]
    report(scores)


if __name__ == "__main__":
    main()
