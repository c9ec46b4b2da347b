"""A training step with `backend="auto"` beside `backend="dense"`, over the range of sizes in which layers are used."""

import copy
import itertools
import math
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch
from common import ROOT, least_cpu_seconds, markdown, parser, publish, use_one_thread
from matplotlib.colors import TwoSlopeNorm

from raddt_layer import HardObliqueTree

LEAVES = ("constant", "linear")
FEATURES = (4, 64, 768)
OUTPUTS = (1, 32, 512)
DEPTHS = (2, 4, 8, 12)
ROWS = (1, 64, 4096)
CLOSE = 1.1

# Beyond any of these a dense step takes a large part of a second, and the cell is skipped.
MAX_PARAMETERS = 2**24
MAX_VALUES = 2**23
MAX_PRODUCTS = 2**31


class Cell(NamedTuple):
    leaves: str
    features: int
    outputs: int
    depth: int
    rows: int

    def is_affordable(self):
        is_linear = self.leaves == "linear"
        parameters = 2**self.depth * (self.features + self.outputs * (self.features if is_linear else 1))
        values = self.rows * 2**self.depth * (self.outputs if is_linear else 1)
        if self.features == min(FEATURES) and self.outputs == 1:  # the deepest tree on the most rows is worth its time
            return True
        return parameters <= MAX_PARAMETERS and values <= MAX_VALUES and self.rows * parameters <= MAX_PRODUCTS


def steps(cell):
    """The step of a default layer, and that of its dense twin."""
    torch.manual_seed(0)
    tree = HardObliqueTree(cell.features, cell.outputs, cell.depth, leaves=cell.leaves)
    tree.update_statistics(torch.randn(256, cell.features))
    dense = copy.deepcopy(tree)
    dense.backend = "dense"
    x = torch.randn(cell.rows, cell.features, requires_grad=True)
    grad = torch.randn(cell.rows, cell.outputs)
    return [
        lambda layer=layer: torch.autograd.grad(layer(x), [x, *layer.parameters()], grad) for layer in (tree, dense)
    ]


def speed_up(cell):
    both = steps(cell)
    auto, dense = least_cpu_seconds(both, turns=2)
    if dense < CLOSE * auto:  # noise matters most here
        auto, dense = np.minimum((auto, dense), least_cpu_seconds(both, turns=2 if auto > 0.02 else 5))
    print(*cell, f"{1e3 * auto:.3g} ms, {dense / auto:.2f}×", flush=True)
    return dense / auto


def draw(speed_ups):
    widths = list(itertools.product(FEATURES, OUTPUTS))
    sizes = list(itertools.product(DEPTHS, ROWS))
    figure, axes = plt.subplots(2, 1, figsize=(9, 7.5), sharex=True, layout="constrained")
    for axis, leaves in zip(axes, LEAVES, strict=True):
        grid = np.array([[speed_ups.get(Cell(leaves, *width, *size), np.nan) for size in sizes] for width in widths])
        axis.imshow(np.log2(grid), cmap="RdBu", norm=TwoSlopeNorm(0, -2, 6), aspect="auto")
        for (row, column), value in np.ndenumerate(grid):
            text = "–" if math.isnan(value) else f"{value:.2f}" if value < 1 else f"{value:.1f}"
            axis.text(column, row, text, ha="center", va="center", color="white" if value > 16 else "black")
        axis.set_yticks(range(len(widths)), [f"{features} → {outputs}" for features, outputs in widths])
        axis.set_xticks(range(len(sizes)), [f"{rows:,}" for _, rows in sizes])
        axis.set(title=f"{leaves} leaves", ylabel="features → outputs")
        for boundary in range(len(ROWS), len(sizes), len(ROWS)):
            axis.axvline(boundary - 0.5, color="black", linewidth=1)
    depth_axis = axes[-1].secondary_xaxis(-0.1)
    depth_axis.set_xticks(range(1, len(sizes), len(ROWS)), [f"rows, at depth {depth}" for depth in DEPTHS])
    depth_axis.tick_params(length=0)
    depth_axis.spines["bottom"].set_visible(False)
    figure.suptitle('How many times as fast a training step is as with backend="dense"')
    figure.savefig(ROOT / "docs/images/layer_range.png", dpi=100)


def summary_row(leaves, speed_ups):
    values = np.array([value for cell, value in speed_ups.items() if cell.leaves == leaves])
    return [leaves, len(values), f"{values.min():.2f}×", f"{np.median(values):.1f}×", f"{values.max():.1f}×"]


def main():
    parser(__doc__, data=False).parse_args()
    use_one_thread()
    torch.set_flush_denormal(True)  # the dense path's best setting
    cells = itertools.starmap(Cell, itertools.product(LEAVES, FEATURES, OUTPUTS, DEPTHS, ROWS))
    speed_ups = {cell: speed_up(cell) for cell in cells if cell.is_affordable()}
    draw(speed_ups)
    header = ["leaves", "cells", "least", "median", "most"]
    publish("range", markdown(header, [summary_row(leaves, speed_ups) for leaves in LEAVES]))


if __name__ == "__main__":
    main()
