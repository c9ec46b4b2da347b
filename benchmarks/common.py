"""What the benchmark scripts share: data sets, the split, timing and tables."""

import argparse
import json
import re
import time
import timeit
from functools import cache
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits

ROOT = Path(__file__).parent.parent


def use_one_thread():
    torch.set_num_threads(1)
    threadpool_limits(1)


def parser(description, data=True):
    result = argparse.ArgumentParser(description=description)
    if data:
        result.add_argument("data", type=Path, help="the data folder; docs/benchmarks.md gives its layout")
    return result


@cache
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


def median_seconds(function, budget=0.3, clock=time.process_time):
    """The median of at least three calls, after one to warm up."""
    function()
    times = []
    while len(times) < 3 or sum(times) < budget:
        start = clock()
        function()
        times.append(clock() - start)
    return float(np.median(times))


def least_cpu_seconds(functions, turns=3, calls=1):
    """Each function's least CPU time a call. They take turns of 20 ms, so that a busy machine slows all alike."""
    least = [np.inf] * len(functions)
    for _ in range(turns):
        for index, function in enumerate(functions):
            times = []
            while sum(times) < 0.02:
                times.append(timeit.timeit(function, number=calls, timer=time.process_time))
            least[index] = min(least[index], min(times) / calls)
    return least


def publish(name, text):
    """Print a table. If docs/benchmarks.md has the marks `<!-- name -->` and `<!-- end -->`, put it between them."""
    print(text, end="\n\n", flush=True)
    page = ROOT / "docs/benchmarks.md"
    before, mark, rest = page.read_text(encoding="utf-8").partition(f"<!-- {name} -->")
    if mark:
        page.write_text(f"{before}{mark}\n{text}\n{rest[rest.index('<!-- end -->') :]}", encoding="utf-8")


def remembered(key, measure):
    """The result of `measure()`, kept in benchmarks/results so that a stopped run resumes. Delete it to start anew."""
    path = ROOT / "benchmarks/results" / (re.sub(r"[^\w.=-]+", "_", " ".join(map(str, key))) + ".json")
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        path.with_suffix(".part").write_text(json.dumps(measure()))
        path.with_suffix(".part").replace(path)
    return json.loads(path.read_text())


def timed(function, *arguments, clock=time.process_time, **options):
    start = clock()
    return function(*arguments, **options), clock() - start


def set_names(folder, task):
    """Concrete is not one of the paper's 17 regression sets."""
    return sorted({path.name.removesuffix(".csv.gz") for path in Path(folder, task).glob("*.csv.gz")} - {"concrete"})


def percent(share):
    return f"{100 * round(share, 6) + 0:.3g} %"  # adding 0 turns a negative zero into 0


def markdown(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])
