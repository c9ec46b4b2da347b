"""What the benchmark scripts share: data sets, the split, timing and tables."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits


def use_one_thread():
    torch.set_num_threads(1)
    threadpool_limits(1)


def parser(description, data=True):
    result = argparse.ArgumentParser(description=description)
    if data:
        result.add_argument("data", type=Path, help="the data folder; docs/benchmarks.md gives its layout")
    return result


def load(folder, name):
    """Features and target of `name`.csv.gz, whose last column is the target."""
    paths = list(Path(folder).glob(f"*/{name}.csv.gz"))
    if len(paths) != 1:
        raise SystemExit(f"expected one {name}.csv.gz in the subfolders of {folder}, found {len(paths)}")
    table = np.loadtxt(paths[0], delimiter=",", skiprows=1)
    return table[:, :-1], table[:, -1]


def split(X, y, seed):
    """X_train, y_train, X_test, y_test: three quarters of the rows train."""
    order = np.random.default_rng(seed).permutation(len(X))
    train, test = order[: len(X) * 3 // 4], order[len(X) * 3 // 4 :]
    return X[train], y[train], X[test], y[test]


def r2(y, prediction):
    return float(100 * (1 - np.mean((y - np.ravel(prediction)) ** 2) / np.var(y)))


def median_seconds(function, budget=0.3):
    """The median of at least three calls, after one to warm up."""
    function()
    times = []
    while len(times) < 3 or sum(times) < budget:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def markdown(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])
