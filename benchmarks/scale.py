"""Large tables, beside scikit-learn's tree. Each fit runs in a process of its own, so that its memory can be told."""

import json
import os
import resource
import subprocess
import sys
import time

import numpy as np
from common import ROOT, markdown, parser, publish, r2, remembered, timed, use_one_thread

BASE = {"rows": 10**6, "features": 16, "depth": 12, "classes": 0, "model": "fit_tree", "threads": 1, "processes": 1}


def friedman(rows, features, classes, seed):
    rng = np.random.default_rng(seed)
    X = rng.random((rows, features), np.float32)
    y = 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2 + 10 * X[:, 3] + 5 * X[:, 4]
    if classes:  # the cells of a grid in two oblique directions
        side = round(classes**0.5)
        return X, np.int64((X[:, 0] + X[:, 1]) / 2.0001 * side) * side + np.int64((X[:, 2] + X[:, 3]) / 2.0001 * side)
    return X, y + rng.standard_normal(rows, np.float32)


def fit_here(rows, features, depth, classes, model, threads, processes):
    from raddt_integrations.sklearn import ObliqueTreeRegressor
    from sklearn.tree import DecisionTreeRegressor

    from raddt_layer import fit_tree

    use_one_thread()
    rank = int(os.environ.get("RANK", 0))
    (X, y), (X_test, y_test) = (
        friedman(rows // processes, features, classes, rank),
        friedman(50_000, features, classes, 99),
    )
    clock = time.process_time if threads == processes == 1 else time.perf_counter
    if model == "fit_tree":
        options = {"task": "classification" if classes else "regression", "seed": 0, "progress": False}
        fit_tree(X[:100_000, :2], y[:100_000], depth=1, effort=0, **options)  # loads the kernels
        result, seconds = timed(fit_tree, X, y, depth=depth, n_jobs=threads, clock=clock, **options)
        tree = result.tree
    else:
        tree = (
            DecisionTreeRegressor(max_depth=depth)
            if model == "CART"
            else ObliqueTreeRegressor(random_state=0, progress=False)
        )
        seconds = timed(tree.fit, X, y, clock=clock)[1]
    out = tree.predict(X_test)
    score = 100 * float(np.mean(out.argmax(axis=1) == y_test)) if classes else r2(y_test, out)
    if rank == 0:
        print(json.dumps([score, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20]))


def measure(**changes):
    case = BASE | changes
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={case['processes']}",
    ]
    command = [sys.executable, *(launcher if case["processes"] > 1 else []), __file__, "--case", json.dumps(case)]
    return remembered(("scale", *case.values()), lambda: json.loads(subprocess.check_output(command).splitlines()[-1]))


def table(name, cases):
    results = {label: measure(**changes) for label, changes in cases.items()}
    rows = [
        [label, f"{score:.2f}", f"{seconds:.1f}", f"{memory:.2f}"]
        for label, (score, seconds, memory) in results.items()
    ]
    publish(name, markdown(["", "test R²", "seconds", "peak GiB"], rows))


def plot(sizes):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 2, figsize=(7, 2.8), layout="constrained")
    results = np.array([measure(rows=rows) for rows in sizes])
    for axes, values, label in zip(panels, results.T[1:], ("seconds", "peak GiB"), strict=True):
        axes.loglog(sizes, values, "o-", label="fit_tree")
        axes.loglog(sizes, values[0] * np.array(sizes) / sizes[0], ":", color="0.5", label="as the rows")
        axes.set(xlabel="rows", ylabel=label)
    panels[0].legend()
    figure.savefig(ROOT / "docs/images/scaling.png", dpi=85)


def main():
    arguments = parser(__doc__, data=False)
    arguments.add_argument("--case", type=json.loads, help="fit this one case in this process")
    if case := arguments.parse_args().case:
        fit_here(**case)
        return
    cases = {"scikit-learn's tree": {"model": "CART"}, "`fit_tree`": {}, "`n_jobs=2`": {"threads": 2}}
    table(
        "million", cases | {"two processes, each": {"processes": 2}, "`ObliqueTreeRegressor()`": {"model": "estimator"}}
    )
    plot([10**5, 10**6, 10**7])
    cases = {"10⁵ rows": {"rows": 10**5}, "10⁷ rows": {"rows": 10**7}, "10⁶ rows, depth 14": {"depth": 14}}
    cases["10⁵ rows, 500 features, depth 8"] = {"rows": 10**5, "features": 500, "depth": 8}
    cases["the same with 16 features"] = {"rows": 10**5, "depth": 8}
    table("sizes", cases | {"10⁶ rows, 100 classes (accuracy)": {"classes": 100}})


if __name__ == "__main__":
    main()
