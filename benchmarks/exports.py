"""The speed and size of generated C, and the time that exporting takes."""

import json
import tempfile
from pathlib import Path

import numpy as np
from c_timing import mlp_c, run_c, table
from common import load, markdown, parser, publish, r2, split, timed, use_one_thread
from sklearn.neural_network import MLPRegressor
from xgboost import XGBRegressor

from raddt_layer import FrozenTree, fit_tree
from raddt_layer.export import c_cost, to_c, to_onnx, to_rules


def xgboost_c(model):
    trees = json.loads(model.get_booster().save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    roots = np.cumsum([0, *(len(tree["left_children"]) for tree in trees)])[:-1]
    left = np.concatenate(
        [np.where((c := np.array(t["left_children"])) < 0, 0, c + root) for t, root in zip(trees, roots, strict=True)]
    )
    feature, value = (np.concatenate([tree[key] for tree in trees]) for key in ("split_indices", "split_conditions"))
    source = (
        table("root", roots, "int")
        + table("left", left, "int")
        + table("feature", feature, "char")
        + table("value", value)
    )
    body = f"""float sum = 0;
        for (int t = 0; t < {len(roots)}; ++t) {{
            int node = root[t];
            while (left[node]) node = left[node] + (x[(int)feature[node]] >= value[node]);
            sum += value[node];
        }}"""
    return f"{source}int model_predict(const float *x, float *y) {{ {body} *y = sum; return 0; }}", 9 * len(left)


def speed_rows(folder):
    X, y = load(folder, "kin8nm")
    X, y, X_test, y_test = split(X, (y - y.mean()) / y.std(), 0)

    def row(label, source, size):
        nanoseconds, out = run_c(source, X_test)
        return [label, f"{r2(y_test, out):.1f}", f"{nanoseconds:,.0f}", f"{size:,}"]

    def first_to_match(models, target):
        return next((model for model in models if model.fit(X, y).score(X_test, y_test) >= target / 100), models[-1])

    for leaves in ("constant", "linear"):
        tree = fit_tree(X, y, depth=6, leaves=leaves, regularize=True, seed=0, progress=False).tree
        yield row(f"**tree, depth 6, {leaves} leaves**", to_c(tree, "model"), c_cost(tree).table_bytes)
        target = r2(y_test, tree.predict(X_test))
        mlp = first_to_match(
            [
                MLPRegressor(hidden_layer_sizes=n, max_iter=500, learning_rate_init=0.01, random_state=0)
                for n in (8, 16, 32, 64)
            ],
            target,
        )
        yield row(f"MLP, {mlp.hidden_layer_sizes} hidden units", *mlp_c(mlp))
        settings = {"max_depth": 9, "learning_rate": 0.05, "subsample": 0.8, "base_score": 0, "n_jobs": 1}
        boosted = first_to_match([XGBRegressor(n_estimators=n, **settings) for n in (50, 100, 400)], target)
        yield row(f"XGBoost, {boosted.n_estimators} rounds", *xgboost_c(boosted))


def export_rows(folder):
    rng = np.random.default_rng(0)
    to_onnx(FrozenTree.from_arrays([[1]], [0], [[0], [1]]), folder / "tree.onnx")  # imports onnx
    for depth in (12, 14, 16):
        tree = FrozenTree.from_arrays(
            rng.normal(size=(2**depth - 1, 8)), rng.normal(size=2**depth - 1), rng.normal(size=(2**depth, 1))
        )
        calls = [
            (to_c, tree, "model"),
            (to_onnx, tree, folder / "tree.onnx"),
            (to_rules, tree),
            (tree.save, folder / "tree.json"),
        ]
        yield [depth, *(f"{timed(*call)[1]:.2f}" for call in calls)]


def main():
    data = parser(__doc__).parse_args().data
    use_one_thread()
    publish("c speed", markdown(["model", "test R²", "ns a row", "table bytes"], speed_rows(data)))
    with tempfile.TemporaryDirectory() as folder:
        publish("export time", markdown(["depth", "C", "ONNX", "rules", "JSON"], export_rows(Path(folder))))


if __name__ == "__main__":
    main()
