"""Tuned CART, random forests and XGBoost. Settings are chosen on the last third of the training rows."""

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from xgboost import DMatrix, train


def cart(X, y, classify=False):
    kind, cut = DecisionTreeClassifier if classify else DecisionTreeRegressor, len(X) * 2 // 3
    grid = [kind(max_depth=d, min_samples_leaf=n, random_state=0) for d in (3, 5, 8, 12, None) for n in (1, 3, 10, 30)]
    return max(grid, key=lambda tree: tree.fit(X[:cut], y[:cut]).score(X[cut:], y[cut:])).fit(X, y)


def forest(X, y):
    return RandomForestClassifier(300, random_state=0).fit(X, y)


class XGBoost:
    """Rate 0.05, subsample 0.8; depth 3, 6 or 9, and up to 1,500 rounds; then refitted on all rows."""

    def __init__(self, X, y, classify=False):
        self.classify, cut = classify, len(X) * 2 // 3
        task = {"objective": "multi:softprob", "num_class": int(y.max()) + 1} if classify else {}
        settings = [task | {"eta": 0.05, "subsample": 0.8, "max_depth": depth, "nthread": 1} for depth in (3, 6, 9)]
        fit, valid = DMatrix(X[:cut], y[:cut]), [(DMatrix(X[cut:], y[cut:]), "valid")]
        trials = [train(s, fit, 1500, evals=valid, early_stopping_rounds=50, verbose_eval=False) for s in settings]
        best = np.argmin([trial.best_score for trial in trials])
        self.booster = train(settings[best], DMatrix(X, y), trials[best].best_iteration + 1)

    def predict(self, X):
        out = self.booster.inplace_predict(X)
        return out.argmax(axis=1) if self.classify else out
