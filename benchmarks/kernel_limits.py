"""How far the Softmin kernel is from its limits: one hard path a row, and the multiply-adds that it cannot avoid."""

import time
from functools import partial

import numpy as np
from common import markdown, parser, publish, use_one_thread

from raddt_layer import topology
from raddt_layer.kernels import hard
from raddt_layer.kernels.layout import LANES, NO_ROWS, UNIT_WEIGHTS, Parameters, Settings, SweepInputs, SweepOutputs
from raddt_layer.kernels.softmin import ordering
from raddt_layer.kernels.softmin.sweep import sweep
from raddt_layer.kernels.softmin.walk import scratch_for
from raddt_layer.layer.backends.frontier import cutoff
from raddt_layer.losses import BLEND, INNER_PRODUCT

ROWS = 4096
FEATURES = 16
MATRIX_SIZE = 512


def least_seconds(function, repeats=7):
    """In processor time, so that other work on the machine matters little."""
    times = []
    for _ in range(repeats):
        start = time.thread_time()
        function()
        times.append(time.thread_time() - start)
    return min(times)


def random_tree(depth, rng):
    n_leaves = 2**depth
    weight = rng.standard_normal((n_leaves - 1, FEATURES), np.float32)
    weight /= np.linalg.norm(weight, axis=1, keepdims=True)
    bias = 0.1 * rng.standard_normal(n_leaves - 1, np.float32)
    return Parameters(weight, bias, np.zeros((n_leaves, 0), np.float32), rng.standard_normal(n_leaves, np.float32))


def count_splits(tree, x, depth, max_violation):
    """The mean numbers of splits that are live for a row, that have both children live, and that a group visits."""
    margins = x @ tree.split_weight.T + tree.split_bias
    violations = np.zeros((len(x), 1), np.float32)
    live = branching = visited = 0
    for level in range(depth):
        z = margins[:, 2**level - 1 : 2 ** (level + 1) - 1]
        is_live = violations <= max_violation
        live += is_live.sum() / len(x)
        branching += (violations + np.abs(z) <= max_violation).sum() / len(x)
        visited += is_live.reshape(-1, LANES, 2**level).any(axis=1).sum(axis=1).mean()
        violations = np.stack([violations + z.clip(0), violations + (-z).clip(0)], axis=-1).reshape(len(x), -1)
    return live, branching, visited


def step_seconds(tree, children, x, order, alpha):
    """Forward, and backward with the input's gradient. There is no budget, so that `count_splits` counts the same."""
    forward = Settings(FEATURES, alpha, cutoff(len(tree.leaf_bias), alpha), BLEND, softmax=False, backward=False)
    backward = forward._replace(objective=INNER_PRODUCT, backward=True)
    inputs = SweepInputs(x, np.ones((ROWS, 1), np.float32), UNIT_WEIGHTS)
    outputs = SweepOutputs(np.empty((ROWS, 1), np.float32), tree.zeros(), np.empty_like(x))

    def step():
        sweep(order, inputs, children, tree, forward, outputs._replace(grad_x=NO_ROWS), scratch_for(tree))
        sweep(order, inputs, children, tree, backward, outputs, scratch_for(tree))

    return least_seconds(step)


def depth_rows(depth, seconds_per_multiply_add, rng):
    tree = random_tree(depth, rng)
    children = topology.heap(depth)
    x = rng.standard_normal((ROWS, FEATURES), np.float32)
    order = ordering.by_leaf(x, children, tree, np.arange(ROWS))
    splits = np.float64(tree.split_weight), np.float64(-tree.split_bias)
    hard_path = least_seconds(partial(hard.leaf_index, x, children, *splits)) / ROWS
    for alpha in (2.0, 20.0, 200.0):
        live, branching, visited = count_splits(tree, x[order], depth, cutoff(2**depth, alpha) / alpha)
        arithmetic = FEATURES * (live + 2 * branching) * seconds_per_multiply_add
        step = step_seconds(tree, children, x, order, alpha) / ROWS
        figures = [live, visited, 1e9 * step, 1e9 * hard_path, 1e9 * arithmetic]
        yield [depth, f"{alpha:g}", *(f"{n:,.0f}" for n in figures), f"{step / max(hard_path, arithmetic):.1f}×"]


def main():
    parser(__doc__, data=False).parse_args()
    use_one_thread()
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((MATRIX_SIZE, MATRIX_SIZE), np.float32)
    seconds_per_multiply_add = least_seconds(lambda: matrix @ matrix, repeats=30) / MATRIX_SIZE**3
    header = [
        "depth",
        "α",
        "live splits",
        "visited",
        "kernel, ns",
        "hard path, ns",
        "multiply-adds, ns",
        "over its limit",
    ]
    rows = [row for depth in (4, 8, 12) for row in depth_rows(depth, seconds_per_multiply_add, rng)]
    publish("kernel limits", markdown(header, rows))


if __name__ == "__main__":
    main()
