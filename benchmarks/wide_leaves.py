"""Time and memory of wide linear leaves in eval(), beside the nn.Linear that they would replace."""

from itertools import accumulate

import numpy as np
import torch
from common import markdown, parser, publish, timed, use_one_thread
from torch import nn

from raddt_layer import HardObliqueTree

ROWS = 2048
FEATURES = 384
OUTPUTS = 200
DEPTHS = (2, 4, 6)
TASKS = ("regression", "classification")
REPEATS = 21


def spread_tree(x, depth, task):
    """A layer whose random splits send rows to every leaf, which is the slowest case."""
    tree = HardObliqueTree(FEATURES, OUTPUTS, depth, leaves="linear", task=task)
    tree.update_statistics(x)
    nn.init.normal_(tree.split_weight)
    nn.init.zeros_(tree.split_threshold)
    return tree.eval()


def milliseconds(layers, x):
    """Each layer's median processor time. They take turns, so that a busy machine slows all alike."""
    rounds = [[timed(layer, x)[1] for layer in layers] for _ in range(1 + REPEATS)]
    return 1000 * np.median(rounds[1:], axis=0)


def peak_megabytes(layer, x):
    """The most that the tensors made in one call hold at once."""
    with torch.profiler.profile(profile_memory=True) as profile:
        layer(x)
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return max(accumulate(event.self_cpu_memory_usage for event in events)) / 2**20


def table_row(x, depth, task):
    layers = [spread_tree(x, depth, task), nn.Linear(FEATURES, OUTPUTS)]
    with torch.no_grad():
        tree_time, linear_time = milliseconds(layers, x)
    tree_time_with_graph, linear_time_with_graph = milliseconds(layers, x)
    return [
        task,
        depth,
        f"{tree_time:.1f}",
        f"{linear_time:.1f}",
        f"{tree_time / linear_time:.1f}×",
        f"{tree_time_with_graph / linear_time_with_graph:.1f}×",
        *(f"{peak_megabytes(layer, x):.1f}" for layer in layers),
    ]


def main():
    parser(__doc__, data=False).parse_args()
    use_one_thread()
    torch.manual_seed(0)
    x = torch.randn(ROWS, FEATURES)
    header = [
        "task",
        "depth",
        "tree, ms",
        "`nn.Linear`, ms",
        "ratio",
        "without `no_grad`",
        "tree, MB",
        "`nn.Linear`, MB",
    ]
    publish("wide leaves", markdown(header, [table_row(x, depth, task) for task in TASKS for depth in DEPTHS]))


if __name__ == "__main__":
    main()
