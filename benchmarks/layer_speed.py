"""The layer's forward and backward pass against dense torch, and frozen prediction against scikit-learn."""

import os
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
import torch
from common import markdown, median_seconds, parser, publish, use_one_thread
from sklearn.tree import DecisionTreeRegressor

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
    shares = torch.softmax(-tree.alpha * violations, dim=-1)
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


def step_milliseconds(tree, x, forward):
    inputs, grad = [x, *tree.parameters()], torch.randn(len(x), 1)
    times = []
    for alpha in ALPHAS:
        tree.alpha = alpha
        times.append(1e3 * median_seconds(lambda: torch.autograd.grad(forward(x), inputs, grad), budget=0.15))
    return np.array(times)


def step_row(leaves, n_rows, depth):
    tree, x = random_tree(depth, leaves), torch.randn(n_rows, FEATURES, requires_grad=True)
    fast = step_milliseconds(tree, x, tree)
    torch.set_flush_denormal(True)
    plain = step_milliseconds(tree, x, partial(plain_dense, tree))
    tree.backend = "dense"
    own_dense = step_milliseconds(tree, x, tree)
    torch.set_flush_denormal(False)

    def mean(values):
        return np.exp(np.log(values).mean())

    ratios = [f"{ratio:.1f}×" for ratio in (mean(plain / fast), min(plain / fast), mean(own_dense / fast))]
    return [leaves, n_rows, depth, " / ".join(f"{float(f'{t:.2g}'):g}" for t in fast), f"{mean(plain):.2f}", *ratios]


def prediction_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100_000, FEATURES))
    peer = DecisionTreeRegressor(max_depth=12, random_state=0).fit(X, np.sin(X).sum(axis=1))
    frozen = random_tree(12).freeze()
    for name, rows in (("float64", X), ("float32", X.astype(np.float32)), ("one row", X[:1])):
        ours, theirs = (1e9 * median_seconds(partial(model.predict, rows)) / len(rows) for model in (frozen, peer))
        yield [name, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"]


def first_call_rows():
    calls = {
        "a training step and `eval()`": "t = r.HardObliqueTree(16, depth=8); t(x).sum().backward(); t.eval()(x)",
        "`fit_tree`": "r.fit_tree(x, x[:, 0], depth=1, progress=False).tree.predict(x)",
        "`fit_tree` with `regularize`": "r.fit_tree(x, x[:, 0], depth=1, regularize=True, progress=False)",
    }
    for name, call in calls.items():
        code = "import time, torch, raddt_layer as r; x = torch.randn(99, 16); start = time.time(); "
        code += f"{call}; print(time.time() - start)"
        with tempfile.TemporaryDirectory() as cache:
            run = partial(
                subprocess.check_output, [sys.executable, "-c", code], env=os.environ | {"NUMBA_CACHE_DIR": cache}
            )
            yield [name, f"{float(run()):.1f}", f"{float(run()):.1f}"]


def main():
    parser(__doc__, data=False).parse_args()
    use_one_thread()
    torch.manual_seed(0)
    cases = [("constant", 4096), ("constant", 256), ("constant", 64), ("linear", 4096)]
    header = [
        "leaves",
        "rows",
        "depth",
        "ms at each α",
        "plain torch, ms",
        "speed-up",
        "least",
        'over `backend="dense"`',
    ]
    publish("step", markdown(header, [step_row(*case, depth) for case in cases for depth in (4, 8, 12)]))
    publish("prediction", markdown(["input", "`FrozenTree`, ns a row", "scikit-learn", "ratio"], prediction_rows()))
    publish("first call", markdown(["first call of", "empty cache, s", "from the cache, s"], first_call_rows()))


if __name__ == "__main__":
    main()
