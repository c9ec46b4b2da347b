"""Trees with an input stage, raw rows for them, and ways to run their exports on those rows."""

import ctypes
import itertools
import sqlite3
import subprocess
from contextlib import closing

import duckdb
import numpy as np
import onnx
import onnxruntime
import pandas as pd
from oracle import STRICT_C, random_children

from raddt_layer import Column, FrozenTree
from raddt_layer.export import to_c, to_onnx

SERIAL = itertools.count()

COLUMNS = (
    Column("age", "number", fill=0.25, marks_gaps=True),
    Column("y", "number", fill=-1),
    Column("smoker", "flag", fill=1, marks_gaps=True),
    Column("color", "category", ("H", "h", "I"), marks_gaps=True, has_pool=True, pooled=("rare",)),
    Column("leaf", "category", ("a", "b")),
    Column("zip", "category", (1, 20, 0.1 + 0.2), has_pool=True),
    Column("owner", "category", (False, True), marks_gaps=True),
    Column("size", "ordered", ("S", "M", "L"), fill=1, marks_gaps=True),
    Column("v0", "ordered", (3, 1, 2), fill=0),
)


def random_tree(columns, n_splits=12, n_values=1, linear=False, clipped=False, seed=0, **parts):
    """Half of its splits are on one column."""
    rng = np.random.default_rng(seed)
    owner = np.repeat(np.arange(len(columns)), [len(column.feature_names) for column in columns])
    weight = rng.normal(size=(n_splits, len(owner))) * (rng.random((n_splits, len(owner))) < 0.7)
    weight[::2] *= owner == rng.integers(len(columns), size=(len(weight[::2]), 1))
    if clipped:  # also the features that are 0 or 1
        parts["input_clip"] = [rng.uniform(-1, 0.2, len(owner)), rng.uniform(0.8, 2, len(owner))]
    return FrozenTree.from_nodes(
        *random_children(n_splits, rng).T,
        weight,
        rng.normal(size=n_splits) / 2,
        rng.normal(size=(n_splits + 1, n_values)),
        rng.normal(size=(n_splits + 1, n_values, len(owner))) / 3 if linear else None,
        columns=columns,
        **parts,
    )


def raw_rows(columns, n_rows=300):
    """With gaps everywhere, and categories that are rare or were never seen."""
    rng = np.random.default_rng(0)
    cells = {}
    for column in columns:
        choices = [*column.categories, *column.pooled]
        if column.kind == "number":
            choices = rng.normal(size=n_rows).tolist()
        elif column.kind == "flag" or isinstance(choices[0], bool):
            choices = [False, True]
        else:
            choices.append("never seen" if isinstance(choices[0], str) else 77)
        drawn = [choices[place] for place in rng.integers(len(choices), size=n_rows)]
        cells[column.name] = [None if rng.random() < 0.2 else cell for cell in drawn]
    return pd.DataFrame(cells)


def run_sqlite(query, frame, table="rows"):
    with closing(sqlite3.connect(":memory:")) as database:
        frame.to_sql(table, database, index=False)
        cursor = database.execute(query)
        return pd.DataFrame(cursor.fetchall(), columns=[column[0] for column in cursor.description])


def run_duckdb(query, frame, table="rows"):
    with duckdb.connect(config={"threads": 1}) as database:
        database.register(table, frame)
        return database.execute(query).df()


def run_onnx_columns(folder, tree, frame, dtype="float32"):
    """The outputs and the leaves."""
    to_onnx(tree, folder / "columns.onnx", inputs="columns", dtype=dtype)
    onnx.checker.check_model(folder / "columns.onnx", full_check=True)
    session = onnxruntime.InferenceSession(folder / "columns.onnx")
    types = {given.name: object if given.type == "tensor(string)" else dtype for given in session.get_inputs()}
    return session.run(None, {name: frame[name].to_numpy(own) for name, own in types.items()})


def compile_columns(folder, source, *options):
    """The library of a model's C, with its self-test."""
    path = folder / f"columns{next(SERIAL)}.c"
    path.write_text(source, encoding="utf-8")
    options = [*STRICT_C, "-Dmodel_SELF_TEST", *options]
    subprocess.run(["g++", *options, "-fsyntax-only", "-x", "c++", path], check=True)
    subprocess.run(["gcc", "-std=c99", *options, "-fPIC", "-c", path, "-o", f"{path}.o"], check=True)
    # Linked apart, since -Ofast would add start-up code that changes this process's floating-point mode.
    subprocess.run(["gcc", "-shared", f"{path}.o", "-o", f"{path}.so", "-lm"], check=True)
    return ctypes.CDLL(f"{path}.so")


def c_cells(columns, frame):
    """(rows, columns) as C takes them. Unknown categories get all sorts of numbers that are no code."""
    cells = []
    for column in columns:
        if column.is_categorical:
            n_known = len(column.categories)
            unknown = np.resize([-1, n_known, n_known + 1, 0.5, 1e30, np.inf], len(frame))
            codes = column.codes(frame[column.name].to_numpy(object))
            cells.append(np.select([codes < n_known, codes == n_known], [codes, unknown], np.nan))
        else:
            cells.append(frame[column.name].to_numpy(float))
    return np.column_stack(cells)


def run_c_columns(folder, tree, frame, dtype="float32", optimise="-O0"):
    """The outputs and the statuses. The self-test must pass too."""
    library = compile_columns(folder, to_c(tree, "model", dtype=dtype), optimise)
    assert library.model_self_test() == 0
    rows = np.ascontiguousarray(c_cells(tree.columns, frame), dtype)
    out = np.full((len(rows), tree.n_outputs), np.nan, dtype)
    return out, [library.model_predict_columns(row.ctypes, y.ctypes) for row, y in zip(rows, out, strict=True)]
