"""Whether SQLite, DuckDB, ONNX and compiled C agree with Python on the test rows of raw tables."""

import ctypes
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import duckdb
import numpy as np
import onnxruntime
import pandas as pd
from common import markdown, parser, publish, use_one_thread
from raddt_integrations.sklearn import ObliqueTreeClassifier, ObliqueTreeRegressor
from sklearn.model_selection import train_test_split

from raddt_layer.export import to_c, to_onnx, to_sql
from raddt_layer.export.precision import in_band

QUICK = {"effort": 0.1}
SMALL = {"max_leaf_nodes": 6, "max_features_per_split": 2, **QUICK}
FITTED_BY_DEFAULT = "titanic"
# Of the largest output. A row that is further from Python counts as wrong.
TOLERANCES = {np.float32: 1e-4, np.float64: 1e-10}


def run_sqlite(tree, X, _folder):
    with closing(sqlite3.connect(":memory:")) as database:
        X.to_sql("raw", database, index=False)
        return pd.read_sql(to_sql(tree, "raw"), database).to_numpy(float)


def run_duckdb(tree, X, _folder):
    with duckdb.connect(config={"threads": 1}) as database:
        database.register("raw", X)
        return database.execute(to_sql(tree, "raw")).df().to_numpy(float)


def run_onnx(tree, X, folder):
    to_onnx(tree, folder / "tree.onnx", inputs="columns")
    feed = {column.name: X[column.name].to_numpy(object if column.is_categorical else "f4") for column in tree.columns}
    return onnxruntime.InferenceSession(folder / "tree.onnx").run(None, feed)[0]


def run_c(tree, X, folder):
    (folder / "tree.c").write_text(to_c(tree, "tree"), encoding="utf-8")
    subprocess.run(["cc", "-O2", "-ffast-math", "-Dtree_SELF_TEST", "-fPIC", "-c", "tree.c"], cwd=folder, check=True)
    subprocess.run(["cc", "-shared", "tree.o", "-o", "tree.so", "-lm"], cwd=folder, check=True)
    library = ctypes.CDLL(folder / "tree.so")
    rows = np.column_stack([c_cells(column, X[column.name]) for column in tree.columns]).astype(np.float32, order="C")
    out = np.empty((len(rows), tree.n_outputs), np.float32)
    failures = sum(library.tree_predict_columns(row.ctypes, y.ctypes) for row, y in zip(rows, out, strict=True))
    if failures or library.tree_self_test():
        raise SystemExit("the C reports a failure")
    return out


def c_cells(column, cells):
    if not column.is_categorical:
        return cells.to_numpy(float)
    codes = pd.Index(column.categories, dtype=object).get_indexer(cells.astype(object))  # -1 for any other
    return np.where(cells.isna(), np.nan, codes)


EXPORTS = {
    "SQLite": (run_sqlite, np.float64),
    "DuckDB": (run_duckdb, np.float64),
    "ONNX": (run_onnx, np.float32),
    "C": (run_c, np.float32),
}


def count_wrong_rows(tree, X):
    """For each export: the rows that differ from Python outside the rounding band, and those that differ inside it."""
    expected = tree.predict(X)
    counts = []
    for run, dtype in EXPORTS.values():
        with tempfile.TemporaryDirectory() as folder:
            errors = np.abs(run(tree, X, Path(folder)) - expected)
        is_wrong = ~(errors <= TOLERANCES[dtype] * np.abs(expected).max()).all(axis=1)
        is_near = in_band(tree, X, dtype)
        counts.append([np.sum(is_wrong & ~is_near), np.sum(is_wrong & is_near)])
    return np.array(counts)


def measure(path):
    X = pd.read_csv(path)
    y = X.pop(X.columns[-1])
    X, X_test, y, _ = train_test_split(X, y, random_state=0)
    estimator = ObliqueTreeRegressor if path.parent.name == "regression" else ObliqueTreeClassifier
    name = path.name.partition(".")[0]
    settings = [QUICK, SMALL, *([{}] if name == FITTED_BY_DEFAULT else [])]
    trees = [estimator(random_state=0, **options).fit(X, y).tree_ for options in settings]
    counts = sum(count_wrong_rows(tree, X_test) for tree in trees)
    return [
        name,
        f"{len(X_test):,}",
        ", ".join(str(tree.n_leaves) for tree in trees),
        *(f"{outside} ({inside})" if inside else outside for outside, inside in counts),
    ]


def main():
    folder = parser(__doc__).parse_args().data / "raw"
    paths = sorted(folder.glob("*/*.csv*"))
    if not paths:
        raise SystemExit(f"expected CSV files in the subfolders of {folder}, found none")
    use_one_thread()
    publish("raw exports", markdown(["table", "test rows", "leaves", *EXPORTS], map(measure, paths)))


if __name__ == "__main__":
    main()
