"""The layer's forward and backward pass against dense torch and an MLP, and frozen prediction against scikit-learn."""

import os
import subprocess
import sys
import tempfile
from functools import partial, reduce

import numpy as np
import torch
from common import least_cpu_seconds, markdown, median_seconds, parser, publish, use_one_thread
from sklearn.tree import DecisionTreeRegressor
from torch import nn

from raddt_layer import HardObliqueTree

ALPHAS = (2, 6.3, 20, 63, 200)
FEATURES = 16


def plain_dense(tree, x):
    """The peer: the paper's formulas in torch, level by level."""
    margins = x @ tree.split_weight.T - tree.split_threshold
    violations = x.new_zeros(len(x), 1)
    for level in range(tree.depth):
        z = margins[:, 2**level - 1 : 2 ** (level + 1) - 1]
        violations = torch.stack([violations + z.relu(), violations + (-z).relu()], dim=-1).flatten(1)
    shares = torch.softmax(-tree.softmin_alpha * violations, dim=-1)
    if tree.leaf_weight is None:
        return shares @ tree.leaf_bias
    return (shares * (x @ tree.leaf_weight[:, 0].T + tree.leaf_bias.T)).sum(dim=1, keepdim=True)


def random_tree(depth, leaves="constant"):
    tree = HardObliqueTree(FEATURES, depth=depth, leaves=leaves, normalize=False)
    with torch.no_grad():
        for parameter in tree.parameters():
            parameter.normal_()
        tree.split_weight /= tree.split_weight.norm(dim=1, keepdim=True)
        tree.split_threshold *= 0.1
    return tree


def step_of(forward, module, x, flush_denormals=False):
    """A function that runs forward and backward, with the input's gradient."""
    inputs = [x, *module.parameters()]
    grad = torch.randn_like(module(x))

    def step():
        torch.set_flush_denormal(flush_denormals)
        torch.autograd.grad(forward(x), inputs, grad)
        torch.set_flush_denormal(False)

    return step


def geometric_mean(values):
    return np.exp(np.log(values).mean())


def step_row(leaves, n_rows, depth):
    tree, x = random_tree(depth, leaves), torch.randn(n_rows, FEATURES, requires_grad=True)
    steps = [step_of(tree, tree, x), step_of(partial(plain_dense, tree), tree, x, flush_denormals=True)]
    times = []
    for alpha in ALPHAS:
        tree.alpha = alpha
        times.append(least_cpu_seconds(steps, turns=2 if depth > 8 else 4))
    fast, plain = 1e3 * np.array(times).T
    ratios = [f"{ratio:.1f}×" for ratio in (geometric_mean(plain / fast), min(plain / fast))]
    each = " / ".join(f"{float(f'{t:.2g}'):g}" for t in fast)
    return [leaves, n_rows, depth, each, f"{geometric_mean(plain):.2f}", *ratios]


def compiled_row(depth):
    """Geometric means over α. Compiled, the plain formulas are a second peer."""
    tree, x = random_tree(depth), torch.randn(4096, FEATURES, requires_grad=True)
    compiled, peer = (torch.compile(f, fullgraph=True, dynamic=False) for f in (tree, partial(plain_dense, tree)))
    steps = [step_of(tree, tree, x), step_of(compiled, tree, x), step_of(peer, tree, x, flush_denormals=True)]
    for step in steps:
        step()
    times = []
    for tree.alpha in ALPHAS:
        times.append(least_cpu_seconds(steps, turns=2 if depth > 8 else 6))
    eager, ours, theirs = (1e3 * geometric_mean(each) for each in np.transpose(times))
    return [depth, f"{eager:.2f}", f"{ours:.2f}", f"{ours / eager:.2f}", f"{theirs:.1f}", f"{theirs / eager:.1f}×"]


def small_call_row(options):
    """A step on 64 rows and `eval()` on one, each in µs and as a multiple of an MLP's time."""
    tree = HardObliqueTree(FEATURES, depth=4, **options)
    n_outputs = tree.out_features
    link = [nn.LogSoftmax(dim=-1)] if tree.task == "classification" else []
    mlp = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, n_outputs), *link)
    x, row = torch.randn(64, FEATURES, requires_grad=True), torch.randn(1, FEATURES)
    times = [least_cpu_seconds([step_of(model, model, x) for model in (tree, mlp)], turns=15, calls=15)]
    with torch.no_grad():
        times.append(least_cpu_seconds([partial(model.eval(), row) for model in (tree, mlp)], turns=15, calls=50))
    name = ", ".join(f"`{key}={value!r}`".replace("'", '"') for key, value in options.items()) or "the defaults"
    cells = [(f"{1e6 * ours:.0f} ({1e6 * theirs:.0f})", f"{ours / theirs:.2f}") for ours, theirs in times]
    return [name, *cells[0], *cells[1]]


def shape_rows():
    chain = reduce(lambda below, leaf: (leaf, below), range(51))
    trees = [HardObliqueTree(FEATURES, shape=chain), HardObliqueTree(FEATURES, depth=6)]
    x = torch.randn(4096, FEATURES, requires_grad=True)
    for name, tree in zip(("a chain of 50 splits", "complete, of depth 6"), trees, strict=True):
        times = []
        for tree.backend in ("auto", "dense"):
            times += least_cpu_seconds([step_of(tree, tree, x)], turns=10)
        yield [name, tree.n_leaves, *(f"{1e3 * seconds:.1f}" for seconds in times)]


def prediction_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100_000, FEATURES))
    peer = DecisionTreeRegressor(max_depth=12, random_state=0).fit(X, np.sin(X).sum(axis=1))
    frozen = random_tree(12).freeze()
    for name, rows in (("float64", X), ("float32", X.astype(np.float32)), ("one row", X[:1])):
        ours, theirs = (1e9 * median_seconds(partial(model.predict, rows)) / len(rows) for model in (frozen, peer))
        yield [name, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"]


def first_call_rows():
    step = "r.HardObliqueTree(16, depth=8)(torch.randn({}, 16)).sum().backward()"
    calls = {
        "a training step at depth 8 on 4,096 rows": step.format(4096),
        "`fit_tree` with `regularize`, as the estimators call it": (
            "r.fit_tree(x, x[:, 0], depth=1, regularize=True, progress=False)"
        ),
    }
    for name, call in calls.items():
        code = "import time, torch, raddt_layer as r; x = torch.randn(99, 16); start = time.process_time(); "
        code += f"{call}; print(time.process_time() - start)"
        with tempfile.TemporaryDirectory() as cache:
            run = partial(
                subprocess.check_output, [sys.executable, "-c", code], env=os.environ | {"NUMBA_CACHE_DIR": cache}
            )
            row = [name, f"{float(run()):.1f}", f"{float(run()):.1f}"]
            print(*row, flush=True)
            yield row


def step_rows():
    cases = [("constant", 4096), ("constant", 64), ("linear", 4096)]
    return [step_row(*case, depth) for case in cases for depth in (4, 8, 12)]


def small_call_rows():
    classifier = {"out_features": 10, "task": "classification"}
    linear = {"leaves": "linear"}
    shared = classifier | {"leaves": "shared"}
    return map(small_call_row, [{}, linear, classifier, shared])


TABLES = {
    "step": (["leaves", "rows", "depth", "ms at each α", "plain torch, ms", "speed-up", "least"], step_rows),
    "compiled": (
        ["depth", "eager, ms", "compiled, ms", "ratio", "plain torch compiled, ms", "eager's speed-up"],
        partial(map, compiled_row, (4, 8, 12)),
    ),
    "small calls": (["layer", "step, µs (MLP)", "ratio", "`eval()`, µs (MLP)", "ratio"], small_call_rows),
    "shapes": (["shape", "leaves", "step, ms", 'with `backend="dense"`'], shape_rows),
    "prediction": (["input", "`FrozenTree`, ns a row", "scikit-learn", "ratio"], prediction_rows),
    "first call": (["first call of", "empty cache, s", "from the cache, s"], first_call_rows),
}


def main():
    arguments = parser(__doc__, data=False)
    arguments.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES), help="the tables to measure")
    use_one_thread()
    torch.manual_seed(0)
    for name in arguments.parse_args().only:
        header, rows = TABLES[name]
        publish(name, markdown(header, rows()))


if __name__ == "__main__":
    main()
