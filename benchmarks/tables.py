"""fit_tree and the estimators on public tables, beside the paper's figures and peers on the same split."""

import resource
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import peers
from common import ROOT, load, markdown, parser, publish, r2, remembered, set_names, split, timed, use_one_thread
from raddt_integrations.sklearn import ObliqueTreeClassifier, ObliqueTreeRegressor
from sklearn.metrics import f1_score

from raddt_layer import fit_tree
from raddt_layer.training.descent.descent import Coordinates
from raddt_layer.training.search.oblique_moves import ObliqueMoves
from raddt_layer.training.teacher import ensemble as teacher


def n_parameters(tree):
    """Non-zero weights, thresholds and leaf values."""
    slopes = 0 if tree.leaf_weight is None else np.count_nonzero(tree.leaf_weight)
    return int(np.count_nonzero(tree.split_weight) + tree.split_threshold.size + tree.leaf_bias.size + slopes)


def without(move):
    return patch.object(ObliqueMoves, move, lambda *_, **__: iter(()))


class Suites:
    """Each public method measures and publishes one table."""

    def __init__(self, folder, seed):
        self._folder, self._seed, self._names = folder, seed, set_names(folder, "regression")

    def _measure(self, label, names, fit, classify=False, context=None):
        """One row of figures for each set. `fit(X, y)` gives anything with `predict`."""

        def measure(name):
            X, y, X_test, y_test = split(*load(self._folder, name), self._seed)
            with context or nullcontext():
                model, seconds = timed(fit, X, y)
            out, tree = model.predict(X_test), getattr(model, "tree_", model)
            row = {"seconds": seconds, "leaves": int(getattr(tree, "n_leaves", 0))}
            row["parameters"] = n_parameters(tree) if hasattr(tree, "leaf_bias") else 3 * row["leaves"] - 2
            if classify:
                return row | {
                    "accuracy": 100 * np.mean(out == y_test),
                    "f1": 100 * f1_score(y_test, out, average="macro"),
                }
            return row | {"train": r2(y, model.predict(X)), "test": r2(y_test, out)}

        return pd.DataFrame([remembered((label, name, self._seed), partial(measure, name)) for name in names], names)

    def _fit_tree(self, label="", context=None, **options):
        def fit(X, y):
            return fit_tree(X, y, seed=self._seed, progress=False, **options).tree

        return self._measure(f"fit_tree {label} {options}", self._names, fit, context=context)

    def _estimator(self, names=None, classify=False, label="", context=None, **options):
        model = (ObliqueTreeClassifier if classify else ObliqueTreeRegressor)(
            random_state=self._seed, progress=False, **options
        )
        return self._measure(f"estimator {label} {options}", names or self._names, model.fit, classify, context)

    def _published(self, name):
        return pd.read_csv(self._folder / f"published/{name}.csv", index_col=0)

    def regression(self):
        ours = self._estimator()
        cart, boosted = (self._measure(fit.__name__, self._names, fit) for fit in (peers.cart, peers.XGBoost))
        table = pd.DataFrame(
            {"CART": cart.test, "XGBoost": boosted.test, "one tree": ours.test, "its leaves": ours.leaves}
        )
        table["its seconds"], table["XGBoost's"] = ours.seconds, boosted.seconds
        table = pd.concat([table, table.mean().to_frame("**mean**").T])
        rows = [[name, *map(format, row, (".2f", ".2f", ".2f", ".0f", ".1f", ".1f"))] for name, row in table.iterrows()]
        wins = (
            f"The tree beats XGBoost on {sum(ours.test > boosted.test)} sets and CART on {sum(ours.test > cart.test)}."
        )
        print(markdown(["set", *table.columns], rows))
        publish("regression", markdown(["", *table.columns], rows[-1:]) + "\n\n" + wins)

        order = (ours.test - boosted.test).sort_values().index
        figure, axes = plt.subplots(figsize=(8, 5), layout="constrained")
        axes.axvline(0, color="0.3", label="tuned XGBoost")
        axes.plot((cart.test - boosted.test)[order], order, "x", color="tab:orange", label="tuned CART")
        axes.plot((ours.test - boosted.test)[order], order, "o", label="ObliqueTreeRegressor()")
        axes.set_xlabel("test R², points above XGBoost")
        axes.grid(alpha=0.3)
        axes.legend(loc="lower left")
        figure.savefig(ROOT / "docs/images/regression.png", dpi=90)

    def classification(self):
        names = set_names(self._folder, "classification")
        fits = {
            "CART": partial(peers.cart, classify=True),
            "forest": peers.forest,
            "XGBoost": partial(peers.XGBoost, classify=True),
        }
        table = pd.DataFrame({label: self._measure(label, names, fit, True).f1 for label, fit in fits.items()})
        ours = self._estimator(names, True)
        table["the paper"], table["one tree"] = self._published("raddt_macro_f1").RADDT, ours.f1
        table["its leaves"] = ours.leaves
        means = {"**mean**": table.mean(skipna=False), "**mean, the paper's sets**": table.dropna().mean()}
        rows = [
            [name, *(format(v, f).replace("nan", "") for v, f in zip(row, [".1f"] * 5 + [".0f"], strict=True))]
            for name, row in [*table.iterrows(), *means.items()]
        ]
        publish("classification", markdown(["set", *table.columns], rows))
        published = {"landsat": (6, 87.55), "segment": (8, 96.10), "pendigits": (8, 97.02), "letter": (10, 89.19)}
        rows = [
            [name, depth, f"{figure:.2f}", f"{self._estimator([name], True, max_depth=depth).accuracy.item():.2f}"]
            for name, (depth, figure) in published.items()
        ]
        publish("dtsemnet", markdown(["set", "depth", "DTSemNet", "one tree"], rows))

    def fixed_depth(self):
        paper, rows = self._published("raddt_fixed_depth").set_index("depth", append=True).train_r2, []
        for leaves, depth in [("constant", d) for d in (2, 4, 8, 12)] + [("linear", 2), ("linear", 4)]:
            ours, theirs = (
                self._fit_tree(depth=depth, leaves=leaves),
                paper["RADDT" + "-Linear" * (leaves == "linear"), depth],
            )
            figures = (f"{v:.2f}" for v in (theirs, ours.train.mean(), ours.test.median()))
            rows.append([leaves, depth, *figures, f"{ours.seconds.mean():.1f}", f"{ours.seconds.max():.1f}"])
        header = [
            "leaves",
            "depth",
            "the paper, train R²",
            "`fit_tree`, train R²",
            "median test R²",
            "mean seconds",
            "most",
        ]
        publish("fixed depth", markdown(header, rows))

    def readable(self):
        cases = [
            {},
            {"max_leaf_nodes": 8},
            {"max_leaf_nodes": 8, "max_features_per_split": 2, "max_features_per_leaf": 3},
        ]
        cases += [{"max_features_per_split": 2}, {"max_leaf_nodes": 8, "leaves": "constant"}]
        rows = []
        for options in cases:
            ours, label = self._estimator(**options), ", ".join(f"`{k}={v!r}`" for k, v in options.items())
            rows.append([label or "defaults", f"{ours.test.mean():.2f}", f"{ours.parameters.median():.0f}"])
        publish("readable", markdown(["options", "mean test R²", "median parameters"], rows))

    def ablations(self):
        plain, whitening = partial(self._fit_tree, depth=4, effort=0), Coordinates.__init__
        quick = partial(self._fit_tree, depth=4, effort=1 / 3)  # two rounds
        cases = {
            "`effort=0`: the paper's algorithm, 6 starts": plain(),
            "with one α, 2, in all stages": plain(alphas=[2] * 5),
            "with one α, 20": plain(alphas=[20] * 5),
            "with one α, 200": plain(alphas=[200] * 5),
            "with 1 start": plain(starts=1),
            "with 20 starts": plain(starts=20),
            "with no margin adjustment": plain(margins=None),
            "without whitening": plain(
                "scaled", patch.object(Coordinates, "__init__", lambda s, p: whitening(s, p, False))
            ),
            "`effort=1/3`: with the structure search": quick(),
            "without regrowing": quick("no regrow", without("regrow")),
            "without new roots": quick("no reroot", without("reroot")),
            "without tuning": quick("no tune", without("tune")),
            "without polishing": quick("no polish", without("polish")),
        }
        rows = [
            [label, *(f"{v:.2f}" for v in ours[["train", "test", "seconds"]].mean())] for label, ours in cases.items()
        ]
        publish("ablations", markdown(["depth 4, constant leaves", "train R²", "test R²", "seconds"], rows))
        cases = {
            "the default regressor": self._estimator(),
            "with only soft trees in its teacher": self._estimator(
                label="soft", context=patch.object(teacher, "_MAX_BOOSTED_OUTPUTS", 0)
            ),
            "no teacher: `fit_tree`, linear leaves, depth 2": self._fit_tree(depth=2, leaves="linear"),
            "depth 4": self._fit_tree(depth=4, leaves="linear"),
        }
        rows = [
            [label, f"{ours.test.mean():.2f}", f"{ours.test.median():.2f}", f"{ours.seconds.mean():.1f}"]
            for label, ours in cases.items()
        ]
        publish("teacher", markdown(["", "mean test R²", "median", "seconds"], rows))

    def memory(self):
        """The peak of the whole process, so run it alone."""
        for task, model in (("regression", ObliqueTreeRegressor), ("classification", ObliqueTreeClassifier)):
            tables = [split(*load(self._folder, name), self._seed)[:2] for name in set_names(self._folder, task)]
            for size in (len, np.size):
                model(random_state=self._seed, progress=False).fit(*max(tables, key=lambda table: size(table[0])))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        publish(
            "memory",
            f"On the sets with the most rows and the most cells, the process peaks at {peak:.2f} GiB, with torch.",
        )

    def small(self):
        seconds = {}
        for task, model in (("regression", ObliqueTreeRegressor), ("classification", ObliqueTreeClassifier)):
            for name in set_names(self._folder, task):
                X, y = (part[:1000] for part in split(*load(self._folder, name), self._seed)[:2])
                fit = partial(model(random_state=self._seed, progress=False).fit, X, y)
                seconds[name] = remembered(("small", name, self._seed), lambda fit=fit: timed(fit)[1])
        slowest, median = max(seconds, key=seconds.get), np.median(list(seconds.values()))
        publish(
            "small",
            f"On at most 1,000 rows of each set, a default fit takes a median of {median:.1f} s, "
            f"and at most {seconds[slowest]:.1f} s ({slowest}).",
        )


def main():
    names = [name for name in vars(Suites) if not name.startswith("_")]
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=names, default=[name for name in names if name != "memory"])
    arguments.add_argument("--seed", type=int, default=0)
    options = arguments.parse_args()
    use_one_thread()
    x = np.random.default_rng(0).normal(size=(99, 2))
    for model in (ObliqueTreeRegressor, ObliqueTreeClassifier):  # compiling the kernels is not part of any figure
        model(progress=False).fit(x, x[:, 0] > 0).predict(x)
    for name in options.only:
        getattr(Suites(options.data, options.seed), name)()


if __name__ == "__main__":
    main()
